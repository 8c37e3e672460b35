"""One PATE run, new or resumed. Its ledger has one round, the vote; the student costs nothing more."""

import contextlib
import copy
import functools
import hashlib
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any

import numpy as np
from torch import Tensor

from fedpriv.accounting.ledger import Ledger
from fedpriv.core.errors import InputError, RunError, require
from fedpriv.core.progress import progress
from fedpriv.core.randomness import PublicStream, SecretStream
from fedpriv.core.vectors import Layout
from fedpriv.data.base import Examples
from fedpriv.federation.checkpoint import Checkpoint
from fedpriv.pate import outputs
from fedpriv.pate.plan import check, make_plan
from fedpriv.pate.tally import Tally
from fedpriv.pate.teachers import Teachers, assign
from fedpriv.planning.settings import Settings
from fedpriv.runs import folder as files
from fedpriv.runs.folder import Destination, RunFolder
from fedpriv.runs.pretraining import pretrain
from fedpriv.runs.public import PublicSplit
from fedpriv.runs.workload import Workload, load_workload, with_public_seed
from fedpriv.runtimes.base import Watcher


class PateRun:
    """Creating it plans the run and spends nothing. Enter it, then `execute`.

    Leaving it writes the model and the summary from the ledger, however the run ended.
    """

    def __init__(self, settings: Settings, workload: Workload, destination: Destination) -> None:
        check(settings)
        self.plan = make_plan(settings, workload)
        self.workload, self.destination = workload, destination
        self.folder = RunFolder(destination.path)
        self.summary: dict[str, Any] = {}
        self._layout = Layout.of(workload.model)
        # Never stored. A vote that was not committed was never seen, so holding it again is its first release.
        self._secret = SecretStream.create(settings.top.seed).child("pate")
        assert settings.top.public_seed is not None and workload.public is not None
        self._public = PublicStream.from_seed(settings.top.public_seed).child("pate")
        order = self._public.child("queries").generator().permutation(len(workload.public.x))
        self._queries = workload.public.x[order[: self.plan.mechanism.queries]]

    @classmethod
    def from_values(cls, values: Mapping[str, Any], destination: Destination) -> "PateRun":
        """`values` are composed settings, with a `pate` block."""
        settings = Settings(values)
        check(settings)
        settings = with_public_seed(settings)
        return cls(settings, load_workload(settings), destination)

    def __enter__(self) -> "PateRun":
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.folder.locked())
            self.ledger = stack.enter_context(
                Ledger(self.folder.ledger) if self.destination.resume else self._create()
            )
            self._require_unchanged()
            (self.folder.path / files.SUMMARY).unlink(missing_ok=True)  # an old one would understate ε
            outputs.write_config(self.folder, self.plan, self.workload)
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # The error that ended the run says more than one that follows from it.
        with self._stack, contextlib.suppress(*([Exception] if error else [])):
            failed = isinstance(error, Exception)
            self.summary = outputs.write_results(self.folder, self.plan, self.workload, failed)

    def execute(self, watcher: Watcher) -> None:
        """Carries on from wherever the ledger ends. A committed vote is never held again."""
        if not self.ledger.rounds:
            self._vote(watcher)
        (metrics,) = self.ledger.metrics()
        watcher.round(metrics)
        if metrics["answered"] and not metrics["student_trained"]:
            answers = Checkpoint.from_bytes(self.ledger.checkpoint()).mechanism
            weights = self._student(Examples(self._queries[answers["queries"]], answers["labels"]))
            metrics = {**self.workload.score(weights), **metrics, "student_trained": True}
            self.ledger.settle(metrics, Checkpoint({"weights": weights}, answers).to_bytes())

    def _vote(self, watcher: Watcher) -> None:
        plan, secret, started = self.plan, self._secret, time.perf_counter()
        if not self.ledger.allows(plan.charges(plan.mechanism.events)):
            raise RunError("The vote would pass the privacy budget, so it was not held.")
        counts, diagnostics = self._count(watcher)
        answers = plan.mechanism.release(counts, secret.child("noise"))
        if answers.events != plan.mechanism.events:
            raise RunError(
                f"The noise drawn ({answers.events}) is not the noise planned, so nothing was released."
            )
        charges = plan.charges(answers.events)
        spent = self.ledger.after(charges)[0].guarantees()[0]
        metrics = {
            "round": 1,
            **{key: getattr(spent, key) for key in ("epsilon", "delta", "unit", "observer")},
            "clip_norm": None,
            "answered": len(answers.labels),
            "student_trained": False,
            **({} if plan.settings.top.seed is None else {"experiment": True}),
        }
        state = self._state({"queries": answers.queries, "labels": answers.labels})
        self.ledger.commit(charges, None, metrics, state)
        self.folder.write_lines(files.METRICS, [metrics])
        diagnostics |= {
            "median_top_count": float(np.median(counts.max(1))),
            "answers_changed_by_noise": int(np.sum(counts[answers.queries].argmax(1) != answers.labels)),
            "seconds": time.perf_counter() - started,
            "outside_guarantee": True,
        }
        self.folder.write_lines(files.DIAGNOSTICS, [diagnostics], private=True)

    def _count(self, watcher: Watcher) -> tuple[np.ndarray, dict[str, Any]]:
        """The exact counts, [queries, classes], and what only a simulation knows of the vote."""
        plan, secret, count = self.plan, self._secret, self.plan.teachers
        assignment = assign(plan.population, plan.options.teachers, secret.child("assignment"))
        streams = self._public.child("teachers"), secret.child("teachers")
        teachers = Teachers(self.workload, plan.settings.train, assignment, count, self._queries, *streams)
        watcher.started(teachers.description)
        lost = np.flatnonzero(secret.child("faults").generator().random(count) < plan.settings.faults.dropout)
        with progress("Teachers", count - len(lost)) as advance:
            ballots = functools.partial(teachers.ballots, advance=advance)
            tally = Tally(plan.summation, ballots, lost, f"{plan.settings.top.public_seed}/pate".encode())
            counts = tally.count(count).reshape(-1, plan.classes)
        if not counts.any():
            cause = next(iter(teachers.failures.values()), "they hold no data, or dropped out")
            raise RunError(f"No teacher voted, so nothing was spent: {cause}")
        diagnostics: dict[str, Any] = {
            "round": 1,
            "sampled": count,
            "answered": tally.voted,
            "bytes_up": round(tally.bytes_up / tally.voted),
            "bytes_down": round(tally.bytes_down / count) + 4 * self._layout.dimension + self._queries.nbytes,
        }
        if failures := teachers.failures:
            diagnostics |= {"failed": len(failures), "failure": next(iter(failures.values()))[:500]}
        return counts, diagnostics

    def _student(self, answered: Examples) -> Tensor:
        """It sees public inputs and committed answers, and nothing else."""
        load, options = self.workload, self.plan.options
        recipe = PublicSplit(
            PublicSplit.of(self.plan.settings).fraction,
            epochs=options.student_epochs,
            lr=options.student_lr,
            batch_size=self.plan.settings.train.batch_size,
        )
        student = copy.deepcopy(load.model)
        try:
            pretrain(student, load.loss, answered, recipe, load.device, self._public.child("student"))
        except InputError as error:
            raise RunError(
                f"The student diverged at pate.student_lr={options.student_lr}: lower it."
            ) from error
        return self._layout.read(student)

    def _state(self, answers: dict[str, np.ndarray]) -> bytes:
        return Checkpoint({"weights": self._layout.read(self.workload.model).cpu()}, answers).to_bytes()

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        layout = self._layout
        return {
            "data": self.workload.data.clients.fingerprint(),
            "public data": hashlib.sha256(self._queries.tobytes()).hexdigest(),
            "model": [[name, *shape] for name, shape in zip(layout.names, layout.shapes, strict=True)],
        }

    def _create(self) -> Ledger:
        plan = self.plan
        self.folder.require_unused()
        about = {"settings": plan.settings.values, "origin": self.destination.origin, **self._identity}
        return Ledger.create(self.folder.ledger, plan.population, [plan.account], about, self._state({}))

    def _require_unchanged(self) -> None:
        path, stored = self.folder.path, self.ledger.run
        require(
            "pate" in stored["settings"], f"{path} is not a PATE run: use fedpriv simulate resume={path}."
        )
        for part, now in self._identity.items():
            require(
                stored[part] == now,
                f"The {part} has changed since {path} began: restore it, or start a new run.",
            )
        require(
            [balance.account for balance in self.ledger.balances.values()] == [self.plan.account],
            f"The privacy settings differ from those in {self.folder.ledger}: resume with no other key.",
        )
