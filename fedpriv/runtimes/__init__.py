"""Runtimes move messages between the one coordinator and the one client step."""

import os
from typing import TYPE_CHECKING

from fedpriv.core.components import Registry

if TYPE_CHECKING:
    from fedpriv.runtimes.base import Runtime

# Flower and Ray read these on import, and only modules of this package import either.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    RAY_USAGE_STATS_ENABLED="0",
)

RUNTIMES: "Registry[Runtime]" = Registry(
    "runtime",
    {
        "ray": "fedpriv.runtimes.ray.runtime:RayRuntime",
        "inprocess": "fedpriv.runtimes.inprocess:InProcess",
        "flower": "fedpriv.runtimes.flower.runtime:FlowerRuntime",
    },
)
