"""The floor: one plain forward and backward pass over a round's examples, at the batch size that is fastest."""

import dataclasses
import functools
from typing import Any

import torch
from torch.nn import functional

from speed.workloads import Bench, Clock, Job, clients_of, network

_BATCH_SIZES = (200, 500, 1000, 6000)


def measure(job: Job, bench: Bench) -> dict[str, Any]:
    cohort = clients_of(bench.scratch, job.federation, bench.device)[: job.cohort]
    x, y = (torch.cat(parts) for parts in zip(*cohort, strict=True))
    model: Any = network(job.network)
    model.to(bench.device, memory_format=torch.channels_last)

    def one_pass(batch_size: int) -> None:
        for inputs, targets in zip(x.split(batch_size), y.split(batch_size), strict=True):
            torch.autograd.grad(functional.cross_entropy(model(inputs), targets), list(model.parameters()))

    brief = dataclasses.replace(bench, seconds=bench.seconds / len(_BATCH_SIZES))
    times = {size: Clock(brief).run(functools.partial(one_pass, size)) for size in _BATCH_SIZES}
    best = min(times, key=times.__getitem__)
    return {"ms": times[best], "how": f"batches of {best}"}
