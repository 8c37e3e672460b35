"""The libraries of the `data` extra. Importing this module without them says how to install them."""

from fedpriv.core.errors import InputError

try:
    import clevercsv
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv as pa_csv
except ImportError as error:
    raise InputError(f"A table needs {error.name}: install it with `pip install 'fedpriv[data]'`.") from None

__all__ = ["clevercsv", "pa", "pa_csv", "pc"]
