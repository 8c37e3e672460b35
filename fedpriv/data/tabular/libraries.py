"""The libraries of the `data` extra. Importing this module without them says how to install them."""

from fedpriv.core.errors import InputError


def not_installed(error: ImportError) -> InputError:
    return InputError(f"Reading this file needs {error.name}: install it with `pip install 'fedpriv[data]'`.")


try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv as pa_csv
except ImportError as error:
    raise not_installed(error) from None

__all__ = ["not_installed", "pa", "pa_csv", "pc"]
