"""Where `conf/` is, and the defaults of the settings that belong to one command."""

from pathlib import Path
from typing import Any

import yaml

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""Inside the package in a wheel, and beside it in a checkout."""


def defaults_of(name: str) -> dict[str, Any]:
    """The section `name` of conf/`name`.yaml."""
    return dict(yaml.safe_load((CONF / f"{name}.yaml").read_bytes())[name])
