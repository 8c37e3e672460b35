"""The device has the last word: it vets each request, and charges its own ledger before it replies."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import MutableMapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.accounting import events
from fedpriv.core.randomness import SecretStream
from fedpriv.data.base import Examples
from fedpriv.deploy.device import budget
from fedpriv.deploy.device.admission import Installed, Terms, vetted
from fedpriv.deploy.device.ledger import Entry, open_ledger
from fedpriv.deploy.device.own_data import OwnClient
from fedpriv.deploy.device.policy import Policy
from fedpriv.federation.client import ClientJob, ClientStep
from fedpriv.federation.messages import Reply, Request
from fedpriv.mechanisms.noise.correlated import Correlated
from fedpriv.runs.workload import Workload
from fedpriv.runtimes.flower.declines import Declined
from fedpriv.runtimes.flower.records import OFFER
from fedpriv.secagg import protocol
from fedpriv.secagg.base import Answer

_log = logging.getLogger("fedpriv")


class Device:
    def __init__(self, folder: Path, policy: Policy, installed: Installed) -> None:
        self.folder, self.policy, self.installed = folder, policy, installed
        self._latest: Engagement | None = None

    def step(self, brief: str) -> "Engagement":
        """Raises `Declined` if the policy refuses this briefing."""
        digest = hashlib.sha256(brief.encode(errors="replace")).digest()
        if self._latest is None or self._latest.briefing != digest:
            self._latest = Engagement(self, vetted(brief, self.policy, self.installed), digest)
        return self._latest


@dataclass
class Engagement:
    """A device's part in one run."""

    device: Device
    terms: Terms
    briefing: bytes

    def handle(self, request: Request, memory: MutableMapping[int, bytes] | None = None) -> Reply:
        """`memory` is not used: Flower saves it after the reply has gone, and loses it on a restart."""
        plan, policy, client = self.terms.plan, self.device.policy, int(request.clients[0])
        training, digest = self._checked(request), self._digest(request)
        with open_ledger(self.device.folder, writing=True) as ledger:
            if (before := ledger.reply_to(digest)) is not None:
                return _unpacked(before, request.clients)
            if ledger.was_charged(digest):
                raise Declined("repeat")
            if training:
                self._check_turn(request.round, ledger.rounds(self._run))
            after = ledger.costs() + Counter([self.terms.cost])
            # The last stage finishes a sum that is already paid for.
            if request.stage != protocol.STAGES[-1] and not budget.share_used(policy, after) <= 1:
                raise Declined("budget", f"policy.epsilon={policy.epsilon:g}")
            if request.stage == OFFER:
                _log.info(
                    "Accepted a run with privacy=%s, on %d examples.", self._mode, len(self._examples.y)
                )
                return Reply(Answer(request.clients))
            state = ledger.memory(self.briefing)
            reply, state = self._answer(request, {} if state is None else {client: state}, training)
            if reply.answer.total is None and not reply.answer.personal:
                _log.warning(
                    "Round %d: refused the %s stage of secure aggregation.", request.round, request.stage
                )
                return Reply(reply.answer)
            if training:
                if reply.events != plan.client_events:
                    raise AssertionError(f"The noise drawn, {reply.events}, is not the noise to be charged.")
                ledger.charge(digest, Entry(self._run, request.round, self._mode, self.terms.cost))
            ledger.keep(digest, packed := _packed(reply), self.briefing, state)
        if training:
            _log.info("Round %d: sending an update. %s", request.round, budget.standing(policy, after))
        return _unpacked(packed, request.clients)

    @property
    def _mode(self) -> str:
        return self.terms.plan.settings.name("privacy")

    @property
    def _run(self) -> str:
        return self.briefing.hex()[:8]

    @property
    def _schema(self) -> dict[str, Any] | None:
        """The server's, or `None` for the owner's.

        One row that does not fit a schema makes the whole file unreadable. DP-SGD's guarantee does not allow one
        record such a say, so there the schema must be the owner's, by which the data was checked at start.
        """
        source = self.device.installed.settings["data"]
        by_record = self.device.policy.unit == "record" and self.terms.cost.record is not None
        if not (by_record and "schema" in source):
            return self.terms.schema
        if not source["schema"]:
            raise Declined("schema")
        return None

    def _check_turn(self, number: int, taken: set[int]) -> None:
        """What a turn costs under correlated noise rests on the gap and the cap."""
        noise, others = self.terms.plan.placement.process, taken - {number}
        if isinstance(noise, Correlated) and (
            len(others) >= noise.turns or any(abs(number - other) < noise.gap for other in others)
        ):
            raise Declined("turn")

    def _checked(self, request: Request) -> bool:
        """Whether the request is for an update."""
        plan, weights = self.terms.plan, request.weights
        training = request.stage == plan.summation.training_stage
        masked = plan.summation.training_stage in protocol.STAGES
        valid = (
            (training or request.stage == OFFER or (masked and request.stage in protocol.STAGES))
            and 0 <= request.round <= plan.schedule.rounds
            and 0 <= request.clients[0] < plan.schedule.population
            and all(isinstance(message, bytes) for message in request.personal.values())
        )
        if valid and training:
            valid = weights is not None and (weights.shape, weights.dtype) == (
                (plan.layout.dimension,),
                np.float32,
            )
        if not valid:
            raise Declined("invalid", "its stage, round, client or weights")
        return training

    def _digest(self, request: Request) -> bytes:
        client = int(request.clients[0])
        parts = [self.briefing, f"{request.round} {request.stage} {client}".encode()]
        parts += [
            request.personal.get(client, b""),
            b"" if request.weights is None else request.weights.tobytes(),
        ]
        parts += [name.encode() + value.tobytes() for name, value in sorted(request.state.items())]
        return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()

    def _answer(
        self, request: Request, memory: dict[int, bytes], training: bool
    ) -> tuple[Reply, bytes | None]:
        plan = self.terms.plan
        if not training:
            question = request.question(memory, plan.context(request.round))
            answer = plan.summation.answer(question, lambda _: iter(()))
            return Reply(answer), memory.get(int(request.clients[0]))
        examples = self._examples
        try:
            return self._train(request, dict(memory), examples)
        except Exception:
            _log.exception("Training failed, so this update is that of no data.")
            return self._train(request, dict(memory), self._nothing)

    def _train(
        self, request: Request, memory: dict[int, bytes], examples: Examples
    ) -> tuple[Reply, bytes | None]:
        plan, load = self.terms.plan, self._workloads[examples.x.shape[1:]]
        clients = OwnClient(examples, plan.schedule.population)
        # New entropy each time: noise used twice would cancel, whatever rounds the two requests claim.
        job = ClientJob(
            plan, load.model, load.loss, clients, load.example, SecretStream.create(), load.device
        )
        reply = ClientStep(job).handle(request, memory)
        for cause in reply.diagnostics.failures.values() if reply.diagnostics else ():
            _log.error("Training failed, so this update is that of no data: %s", cause)
        return reply, memory.get(int(request.clients[0]))

    @cached_property
    def _examples(self) -> Examples:
        """A failure would tell the server, which writes the schema, something of the data at no charge."""
        schema = self._schema
        try:
            examples = self.device.installed.read(schema)
            if (shape := examples.x.shape[1:]) not in self._workloads:
                raise ValueError(
                    f"its examples have shape {shape}, and the run's {self._nothing.x.shape[1:]}"
                )
        except Exception as error:
            _log.error(
                "This device's data cannot be read for this run: %s It will answer, and be charged, as a device "
                "with no data. Stop it to mend that.",
                f"{str(error).rstrip('.')}.",
            )
            return self._nothing
        return examples

    @property
    def _workloads(self) -> dict[tuple[int, ...], Workload]:
        """By the shape of an example."""
        return {load.example[0].shape[1:]: load for load in reversed(self.terms.workloads)}

    @property
    def _nothing(self) -> Examples:
        x, y = self.terms.workloads[0].example
        return Examples(x[:0], y[:0])


def _packed(reply: Reply) -> bytes:
    """A line of JSON, then the vector or the protocol's message. Diagnostics are left behind."""
    total = reply.answer.total
    head = {
        "events": {account: events.to_json(event) for account, event in reply.events.items()},
        "type": None if total is None else total.dtype.str,
    }
    body = b"".join(reply.answer.personal.values()) if total is None else total.tobytes()
    return json.dumps(head).encode() + b"\n" + body


def _unpacked(packed: bytes, clients: np.ndarray) -> Reply:
    line, _, body = packed.partition(b"\n")
    head = json.loads(line)
    drawn = {account: events.from_json(text) for account, text in head["events"].items()}
    if head["type"] is None:
        return Reply(Answer(clients, personal={int(clients[0]): body}), drawn)
    return Reply(Answer(clients, np.frombuffer(body, head["type"])), drawn)
