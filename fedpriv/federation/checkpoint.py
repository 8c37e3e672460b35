"""The server's state between rounds, and its stored form: safetensors, inside the ledger."""

from dataclasses import dataclass

import numpy as np
import torch
from safetensors import numpy as safetensors

from fedpriv.core.vectors import Arrays
from fedpriv.federation.query import ServerState

_MOVED = {"mechanism.queries": "server.answered", "mechanism.labels": "server.labels"}
"""Format 1 kept PATE's answers under other names."""


@dataclass(frozen=True)
class Checkpoint:
    """It holds no random key. Its only secrets are the buffers of correlated noise, until the last round."""

    server: ServerState
    mechanism: Arrays
    phase: int = 0

    def to_bytes(self) -> bytes:
        arrays = {f"server.{name}": value.contiguous().numpy() for name, value in self.server.items()}
        arrays |= {
            f"mechanism.{name}": np.asarray(value, order="C") for name, value in self.mechanism.items()
        }
        return safetensors.save(arrays | ({"job.phase": np.array(self.phase)} if self.phase else {}))

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Checkpoint":
        groups: dict[str, dict[str, np.ndarray]] = {"server": {}, "mechanism": {}, "job": {}}
        for key, value in safetensors.load(stored).items():
            group, _, name = _MOVED.get(key, key).partition(".")
            groups[group][name] = value
        server = {name: torch.tensor(value) for name, value in groups["server"].items()}
        return cls(server, groups["mechanism"], int(groups["job"].get("phase", 0)))
