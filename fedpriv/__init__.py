"""Differentially private federated learning.

The names in `__all__` are the public interface. Each loads on first use, so importing this loads no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fedpriv.core.errors import InputError, RunError
from fedpriv.core.version import __version__

if TYPE_CHECKING:
    from fedpriv.api import Guarantee, Result, TrainedModel, load, run

__all__ = ["Guarantee", "InputError", "Result", "RunError", "TrainedModel", "__version__", "load", "run"]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'fedpriv' has no attribute {name!r}")
        return getattr(importlib.import_module("fedpriv.api"), name)
