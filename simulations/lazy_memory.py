"""Trains on a data set of 8 GiB that is read on demand, and prints the peak memory of the process.

python simulations/lazy_memory.py
"""

import resource
import sys
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import Dataset

import fedpriv

CLIENTS, EXAMPLES_EACH, SHAPE = 512, 64, (1, 256, 256)


class Scans(Dataset[tuple[torch.Tensor, int]]):
    """Each image is made when it is asked for, as if decoded from a file. Those of class 1 are brighter."""

    def __init__(self, client: int) -> None:
        self.client = client

    def __len__(self) -> int:
        return EXAMPLES_EACH

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        generator = torch.Generator().manual_seed(self.client * EXAMPLES_EACH + index)
        return torch.rand(SHAPE, generator=generator) - 0.75 + 0.5 * (index % 2), index % 2


def main() -> int:
    began = time.process_time()
    model = nn.Sequential(nn.Conv2d(1, 4, 8, stride=8), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 32 * 32, 2))
    clients = [Scans(client) for client in range(CLIENTS)]
    with tempfile.TemporaryDirectory() as folder:
        keys = {"rounds": 5, "cohort": 50, "seed": 0, "output": f"{folder}/run", "verbose": False}
        result = fedpriv.run(model, clients, test=Scans(CLIENTS), **keys)
    size = CLIENTS * EXAMPLES_EACH * clients[0][0][0].nbytes
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"Data {size / 1e9:.1f} GB, peak memory {peak / 1e9:.2f} GB, {time.process_time() - began:.0f} CPU seconds, "
        f"accuracy {result.scores['accuracy']:.0%}."
    )
    return int(peak >= 2e9)


if __name__ == "__main__":
    sys.exit(main())
