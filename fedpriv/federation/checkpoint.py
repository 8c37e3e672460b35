"""The server's state between rounds, and its stored form: safetensors, inside the ledger."""

from dataclasses import dataclass

import numpy as np
import torch
from safetensors import numpy as safetensors

from fedpriv.algorithms import server
from fedpriv.mechanisms import mechanism


@dataclass(frozen=True)
class Checkpoint:
    """It holds no random key. Its only secrets are the buffers of correlated noise, until the last round."""

    server: server.OptimiserState
    mechanism: mechanism.State

    def to_bytes(self) -> bytes:
        arrays = {f"server.{name}": value.contiguous().numpy() for name, value in self.server.items()}
        arrays |= {
            f"mechanism.{name}": np.asarray(value, order="C") for name, value in self.mechanism.items()
        }
        return safetensors.save(arrays)

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Checkpoint":
        groups: dict[str, dict[str, np.ndarray]] = {"server": {}, "mechanism": {}}
        for key, value in safetensors.load(stored).items():
            group, _, name = key.partition(".")
            groups[group][name] = value
        return cls(
            {name: torch.tensor(value) for name, value in groups["server"].items()}, groups["mechanism"]
        )
