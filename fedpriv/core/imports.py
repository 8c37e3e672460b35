"""Imports the user's own code by name. A name must come from the user, never from another party."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from fedpriv.core.errors import InputError


def imported(key: str, target: str) -> Any:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # `python -m` looks there, and the `fedpriv` script should too
    try:
        return pkgutil.resolve_name(target)
    except Exception as error:
        raise InputError(
            f"{key}={target} could not be imported ({type(error).__name__}: {error}): "
            "give module.Name, with the module installed or in the current folder."
        ) from error
