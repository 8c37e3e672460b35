"""The floor: one plain forward and backward pass over a round's examples, in its fastest batch size and layout."""

import dataclasses
import functools
from typing import Any

import torch
from torch.nn import functional

from speed.workloads import Bench, Clock, Job, clients_of, network

_BATCH_SIZES = (60, 200, 500, 1000, 6000)
_LAYOUTS = (torch.channels_last, torch.contiguous_format)


def measure(job: Job, bench: Bench) -> dict[str, Any]:
    cohort = clients_of(bench.scratch, job.federation, bench.device)[: job.cohort]
    x, y = (torch.cat(parts) for parts in zip(*cohort, strict=True))
    model: Any = network(job.network)

    def one_pass(batch_size: int) -> None:
        for inputs, targets in zip(x.split(batch_size), y.split(batch_size), strict=True):
            torch.autograd.grad(functional.cross_entropy(model(inputs), targets), list(model.parameters()))

    brief = dataclasses.replace(bench, seconds=bench.seconds / len(_BATCH_SIZES))
    times = {}
    for layout in _LAYOUTS:
        model.to(bench.device, memory_format=layout)
        for size in _BATCH_SIZES:
            times[f"batches of {size}, {layout}"] = Clock(brief).run(functools.partial(one_pass, size))
    best = min(times, key=times.__getitem__)
    return {"ms": times[best], "how": best}
