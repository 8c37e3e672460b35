"""What every side is asked to run, and the clock. It needs only torch and numpy until a network is built."""

import contextlib
import ctypes
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

LR, CLIP_NORM, NOISE_MULTIPLIER = 0.1, 1.0, 1.0
WARM_UP = 2


@dataclass(frozen=True)
class Job:
    """One measurement: Fashion-MNIST under central DP, unless `dpsgd` or `overrides` say otherwise."""

    side: str
    network: str = "mlp"
    partition: str = "shards"
    clients: int = 1000
    cohort: int = 100
    batch_size: int = 20
    dpsgd: bool = False
    overrides: str = ""
    """Further settings for fedpriv."""
    standard: bool = True
    """If not, `overrides` are all of them."""

    @property
    def federation(self) -> str:
        return f"{self.partition}-{self.clients}"


@dataclass(frozen=True)
class Bench:
    """What all jobs share."""

    scratch: str
    device: str
    seconds: float
    """Each job is timed for about this long, after its warm-up."""
    fewest_rounds: int


class Clock:
    """The median time between the ends of rounds."""

    def __init__(self, bench: Bench, warm_up: int = WARM_UP) -> None:
        self._bench, self._warm_up = bench, warm_up
        self._stamps: list[float] = []

    def tick(self) -> bool:
        """Ends a round, and says whether enough have been timed."""
        if self._bench.device != "cpu":
            torch.cuda.synchronize()
        self._stamps.append(time.perf_counter())
        timed = self._stamps[self._warm_up - 1 :]
        return len(timed) > self._bench.fewest_rounds and timed[-1] - timed[0] >= self._bench.seconds

    def run(self, one_round: Callable[[], object]) -> float:
        one_round()
        while not self.tick():
            one_round()
        return self.milliseconds

    @property
    def milliseconds(self) -> float:
        return 1000 * statistics.median(np.diff(self._stamps[self._warm_up - 1 :]).tolist())


class Peak:
    """The most memory that this process holds from now on, on Linux, or on the GPU."""

    def __init__(self, device: str) -> None:
        self._gpu = device != "cpu"
        self._start = float("nan")
        if self._gpu:
            torch.cuda.reset_peak_memory_stats()
            self._start = self.megabytes()
            return
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            self._start = self.megabytes()

    def megabytes(self) -> float:
        return torch.cuda.max_memory_allocated() / 1e6 if self._gpu else peak_resident_megabytes()

    def growth(self) -> float:
        return self.megabytes() - self._start


def peak_resident_megabytes() -> float:
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return float("nan")


@functools.cache
def clients_of(scratch: str, federation: str, device: str) -> list[tuple[Tensor, Tensor]]:
    """The clients that fedpriv trains, each already gathered into tensors of its own on the device."""
    with np.load(Path(scratch) / f"{federation}.npz") as stored:
        x, y = (torch.from_numpy(stored[name]).to(device) for name in "xy")
        sizes = stored["sizes"].tolist()
    return list(zip(x.split(sizes), y.split(sizes), strict=True))


def lenet() -> nn.Module:
    """LeNet-5, as tutorials write it."""
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def network(name: str) -> nn.Module:
    from fedpriv.core.task import TaskSpec
    from fedpriv.models import MODELS

    torch.manual_seed(0)
    task = TaskSpec("classification", (1, 28, 28), 10)
    return lenet() if name == "lenet" else MODELS.build({"name": name}).build(task)
