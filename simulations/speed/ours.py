"""fedpriv's whole rounds, through the runtime that a user gets, with the ledger on disk."""

import contextlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.config.compose import compose
from fedpriv.data.base import FederatedData
from fedpriv.planning.settings import Settings
from fedpriv.runs.folder import Destination
from fedpriv.runs.run import Run
from fedpriv.runs.workload import load_data, load_workload, with_public_seed
from fedpriv.runtimes import RUNTIMES
from speed.workloads import CLIP_NORM, LR, NOISE_MULTIPLIER, Bench, Clock, Job, Peak, peak_resident_megabytes

_MOST_ROUNDS = 200
_loaded: dict[str, FederatedData] = {}


def _overrides(job: Job, device: str) -> list[str]:
    text = f"runtime=inprocess device={device} public_seed=0 rounds={_MOST_ROUNDS} eval.every={_MOST_ROUNDS}"
    if job.standard:
        model = "custom model._target_=speed.workloads.lenet" if job.network == "lenet" else job.network
        partition = "shards partition.shards_per_client=4" if job.partition == "shards" else job.partition
        text += (
            f" data=fashion_mnist partition={partition} client={job.clients} cohort={job.cohort} sampler=fixed"
            f" model={model} train.lr={LR} train.batch_size={job.batch_size} server=sgd server.lr=1"
            f" clip=fixed clip.norm={CLIP_NORM} secagg=none"
            f" privacy.noise_multiplier={NOISE_MULTIPLIER} privacy.epsilon=10000"
        )
    if job.dpsgd:
        text += f" privacy=local_dpsgd dpsgd.client_size={60_000 // job.clients}"
    return list({each.partition("=")[0]: each for each in f"{text} {job.overrides}".split()}.values())


def _settings(job: Job, bench: Bench) -> Settings:
    values = compose(_overrides(job, bench.device))
    return with_public_seed(Settings({k: v for k, v in values.items() if k not in ("output", "resume")}))


def _data(settings: Settings) -> FederatedData:
    key = repr([settings.values[name] for name in ("data", "partition", "client")])
    if key not in _loaded:
        _loaded.clear()
        _loaded[key] = load_data(settings)
    return _loaded[key]


def export(job: Job, bench: Bench) -> None:
    """Writes the job's clients where the peers read them."""
    clients = _data(_settings(job, bench)).clients
    block = clients.block(np.arange(clients.population))
    path = Path(bench.scratch) / f"{job.federation}.npz"
    np.savez(path, x=block.x[block.rows], y=block.y[block.rows], sizes=block.sizes)


class _Enough(Exception):
    pass


class _Timer:
    def __init__(self, bench: Bench) -> None:
        self.clock, self.description = Clock(bench), ""

    def started(self, description: str) -> None:
        self.description = description

    def round(self, metrics: Mapping[str, Any]) -> None:
        if metrics.get("abandoned"):
            raise RuntimeError("A round was abandoned, so its time would mean nothing.")
        if self.clock.tick() or metrics["round"] == _MOST_ROUNDS - 1:
            raise _Enough


def measure(job: Job, bench: Bench) -> dict[str, Any]:
    settings, timer = _settings(job, bench), _Timer(bench)
    folder = Path(tempfile.mkdtemp(dir=bench.scratch))
    run = Run(settings, load_workload(settings, _data(settings)), Destination(folder))
    with run:
        peak = Peak(bench.device) if job.dpsgd else None
        with contextlib.suppress(_Enough):
            RUNTIMES.build(run.plan.settings.values["runtime"]).execute(run, timer)
        megabytes = peak.growth() if peak else peak_resident_megabytes()
    return {"ms": timer.clock.milliseconds, "mb": megabytes, "how": timer.description}
