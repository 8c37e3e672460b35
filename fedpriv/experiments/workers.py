"""Does a comparison's jobs: side by side on Ray, which is started once and only if needed, or in turn."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from fedpriv.core.errors import require
from fedpriv.experiments.jobs import Problem, RunSpec, perform
from fedpriv.runtimes.ray.session import ray_session, restore_home

_RETRIES = 2


class Follower(Protocol):
    """Is told how a comparison goes."""

    def note(self, text: str) -> None: ...

    def stage(self, title: str, total: int) -> None: ...

    def skipped(self, count: int) -> None:
        """So many of the stage's runs had finished before."""

    def finished(self, job: RunSpec, problem: Problem | None) -> None: ...


class Workers(contextlib.ExitStack):
    """With `parallel`, the settings of `runtime=ray`, each run has one worker. Otherwise it has its own runtime."""

    def __init__(self, follower: Follower, parallel: Mapping[str, Any] | None) -> None:
        super().__init__()
        self._follower, self._parallel = follower, parallel
        self._on_ray = False

    def do(self, jobs: Sequence[RunSpec]) -> dict[Path, Problem]:
        """The problem of each job that had one, by its folder."""
        waiting, problems = [job for job in jobs if not job.done], {}
        self._follower.skipped(len(jobs) - len(waiting))
        for job, problem in self._side_by_side(waiting) if self._parallel else self._in_turn(waiting):
            self._follower.finished(job, problem)
            if problem:
                problems[job.folder] = problem
        return problems

    def _start_ray(self, runtime: Mapping[str, Any]) -> None:
        if not self._on_ray:
            self.enter_context(ray_session(runtime.get("address")))
            self._on_ray = True

    def _in_turn(self, jobs: Sequence[RunSpec]) -> Iterator[tuple[RunSpec, Problem | None]]:
        for job in jobs:
            if job.values["runtime"]["name"] != "inprocess":
                self._start_ray(job.values["runtime"])
            yield job, perform(job)

    def _side_by_side(self, jobs: Sequence[RunSpec]) -> Iterator[tuple[RunSpec, Problem | None]]:
        assert self._parallel is not None
        if not jobs:
            return
        self._start_ray(self._parallel)
        import ray

        on_cpu = all(job.values["device"] == "cpu" for job in jobs)
        width, share = _share_out(ray.cluster_resources(), self._parallel["workers"], on_cpu)
        runtime = {"name": "inprocess", "workers": max(1, int(share["num_cpus"]))}
        options: Any = {"max_retries": _RETRIES, "max_calls": 0, **share}
        task = ray.remote(**options)(_perform_on_worker)
        waiting = list(reversed(jobs))
        running: dict[Any, RunSpec] = {}
        while waiting or running:
            while waiting and len(running) < width:
                job = waiting.pop()
                sent = dataclasses.replace(job, values={**job.values, "runtime": runtime})
                running[task.remote(sent)] = job
            for call in ray.wait(list(running), timeout=1)[0]:
                try:
                    problem = ray.get(call)
                except ray.exceptions.RayError as error:
                    cause = (
                        f"Its worker died ({type(error).__name__}). If memory ran out, lower runtime.workers."
                    )
                    problem = Problem("failed", cause)
                yield running.pop(call), problem


def _perform_on_worker(job: RunSpec) -> Problem | None:
    restore_home()
    return perform(job)


def _share_out(
    cluster: Mapping[str, float], wanted: int | None, on_cpu: bool
) -> tuple[int, dict[str, float]]:
    """How many runs go at once, and what each may use."""
    cpus, gpus = cluster.get("CPU", 0), 0 if on_cpu else cluster.get("GPU", 0)
    require(cpus >= 1, "The Ray cluster has no CPU to work on: add a node, or use runtime=inprocess.")
    width = wanted or int(gpus or cpus)
    require(width <= 16 * cpus, f"runtime.workers={width} is too many for {cpus:g} CPUs: lower it.")

    def each(total: float) -> float:
        return int(1e4 / -(-width // total)) / 1e4

    return width, {"num_cpus": each(cpus), **({"num_gpus": each(gpus)} if gpus else {})}
