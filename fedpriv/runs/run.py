"""One run from start to finish: its folder, its ledger and its coordinator, new or resumed."""

import contextlib
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from torch import Tensor

from fedpriv.accounting.ledger import Ledger
from fedpriv.core.errors import FedprivError, require
from fedpriv.core.randomness import SecretStream
from fedpriv.core.vectors import Layout
from fedpriv.federation.checkpoint import Checkpoint
from fedpriv.federation.client import ClientJob
from fedpriv.federation.coordinator import Coordinator
from fedpriv.federation.messages import Transport
from fedpriv.planning import hidden_state
from fedpriv.planning.planner import make_plan
from fedpriv.planning.settings import Settings
from fedpriv.runs import folder as files
from fedpriv.runs import outputs
from fedpriv.runs.folder import Destination, RunFolder
from fedpriv.runs.public_gradients import PublicGuide
from fedpriv.runs.workload import Workload, load_workload, with_public_seed


class Run:
    """Creating it plans the run and spends nothing. Enter it, then `step` until that returns `None`.

    Leaving it writes the model and the summary of the last committed round, however the run ended.
    """

    def __init__(self, settings: Settings, workload: Workload, destination: Destination) -> None:
        clients = workload.data.clients
        settings = settings.filled({"train.lr": getattr(workload.model, "local_lr", None)})
        self.plan = make_plan(settings, Layout.of(workload.model), clients.population, clients.examples)
        hidden_state.check(self.plan, workload)
        self._guide = PublicGuide(self.plan, workload)
        self.workload, self.destination = workload, destination
        self.folder = RunFolder(destination.path)
        self.summary: dict[str, Any] = {}
        # Drawn anew by each process and never stored. A round that was not committed was never seen, so
        # running it again with other noise is its first release.
        self._secret = SecretStream.create(settings.top.seed)
        self._spent = self.is_open = False

    @classmethod
    def from_values(cls, values: Mapping[str, Any], destination: Destination) -> "Run":
        """With the data and the model that composed settings name."""
        path = destination.path
        require("pate" not in values, f"{path} is a PATE run: continue it with `fedpriv pate resume={path}`.")
        settings = with_public_seed(Settings(values))
        return cls(settings, load_workload(settings), destination)

    def __enter__(self) -> "Run":
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.folder.locked())
            self.ledger = stack.enter_context(self._reopen() if self.destination.resume else self._create())
            self._coordinator = Coordinator(
                self.plan,
                self.ledger,
                self._secret,
                self.workload.score,
                self._guide,
            )
            self._refresh_files()
            self._stack = stack.pop_all()
        self.is_open = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.is_open = False
        if isinstance(error, Exception):
            status = "failed"
        elif self.ledger.rounds >= self.plan.schedule.rounds:
            status = "completed"
        else:
            status = "budget_exhausted" if self._spent else "interrupted"
        # The error that ended the run says more than one that follows from it.
        with self._stack, contextlib.suppress(*([Exception] if error else [])):
            self.summary = outputs.write_results(self.folder, self.plan, self.workload, status)

    @property
    def checkpoint(self) -> Checkpoint:
        """Of the last committed round."""
        return self._coordinator.checkpoint

    @property
    def weights(self) -> Tensor:
        """The result so far."""
        return self.plan.settings.server.result(self.checkpoint.server)

    def client_job(self) -> ClientJob:
        """For simulated clients, who share this process's secret. A device draws its own."""
        load = self.workload
        return ClientJob(
            self.plan, load.model, load.loss, load.data.clients, load.example, self._secret, load.device
        )

    def step(self, transport: Transport) -> dict[str, Any] | None:
        """Run and commit one round, and return its metrics. `None` when the run is over."""
        done = self._coordinator.step(transport)
        if done is None:
            self._spent = True
            return None
        self.folder.append(files.METRICS, done.metrics)
        self.folder.append(files.DIAGNOSTICS, {**done.diagnostics, "outside_guarantee": True})
        return done.metrics

    def _identity(self) -> dict[str, Any]:
        layout = self.plan.layout
        return {
            "data": self.workload.data.clients.fingerprint(),
            "model": [[name, *shape] for name, shape in zip(layout.names, layout.shapes, strict=True)],
        }

    def _create(self) -> Ledger:
        plan = self.plan
        self.folder.require_unused()
        server = plan.settings.server.initial_state(plan.layout.read(self.workload.model))
        state = Checkpoint(server, plan.mechanism.initial_state()).to_bytes()
        about = {"settings": plan.settings.values, "origin": self.destination.origin, **self._identity()}
        return Ledger.create(self.folder.ledger, plan.schedule.population, plan.accounts, about, state)

    def _reopen(self) -> Ledger:
        ledger = Ledger(self.folder.ledger)
        try:
            for part, now in self._identity().items():
                require(
                    ledger.run[part] == now,
                    f"The {part} has changed since {self.folder.path} began: restore it, or start a new run.",
                )
            require(
                tuple(balance.account for balance in ledger.balances.values()) == self.plan.accounts,
                f"The privacy settings differ from those in {self.folder.ledger}: resume with no other key.",
            )
        except FedprivError:
            ledger.close()
            raise
        return ledger

    def _refresh_files(self) -> None:
        """Bring the plain files into line with the ledger. An old summary would understate ε from here on."""
        (self.folder.path / files.SUMMARY).unlink(missing_ok=True)
        outputs.write_config(self.folder, self.plan, self.workload)
        self.folder.write_lines(files.METRICS, self.ledger.metrics())
        self.folder.write_lines(files.DIAGNOSTICS, self.folder.lines(files.DIAGNOSTICS), private=True)
