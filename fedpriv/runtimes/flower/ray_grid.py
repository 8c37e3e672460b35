"""A Flower `Grid` whose nodes are played by Ray workers, a batch of messages to a call.

Flower has no public way to write a Grid, so this module touches its internals: `TaskIdentity`, `Run`,
and a message's id.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedpriv.federation.client import ClientJob, ClientStep
from fedpriv.runtimes.flower.client_app import make_client_app

if TYPE_CHECKING:
    from fedpriv.runtimes.ray.pool import WorkerPool

RUN_ID = SERVER_NODE = 1
_FIRST_NODE = 2
_BATCH = 64

Delivery = tuple[Message, Context]


class NodeHandler:
    """Runs the ClientApp on a worker. A node's context travels with its message."""

    def __init__(self, job: ClientJob) -> None:
        step = ClientStep(job)
        self._app = make_client_app(lambda configuration, context: step)
        self.description = step.query.description

    def __call__(self, batch: list[Delivery]) -> list[Delivery]:
        return [(self._app(message, context), context) for message, context in batch]


class RayGrid(Grid):
    def __init__(self, pool: "WorkerPool", population: int) -> None:
        self._pool, self._run = pool, Run.create_empty(RUN_ID)
        self._states: dict[int, RecordDict] = {}
        self._replies: dict[str, Message] = {}
        self._ids = map(str, itertools.count())
        self.nodes = range(_FIRST_NODE, _FIRST_NODE + population)

    @property
    def description(self) -> str:
        return self._pool.description

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return self.nodes

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        replies = {reply.metadata.reply_to_message_id: reply for reply in self.send_and_receive(messages)}
        self._replies.update(replies)
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(name) for name in message_ids if name in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """A wave of batches at a time, so that memory follows the batch and not the cohort."""
        deliveries = [self._address(message) for message in messages]
        width = self._pool.width
        for start in range(0, len(deliveries), width * _BATCH):
            wave = deliveries[start : start + width * _BATCH]
            for batch in self._pool.map([wave[index::width] for index in range(min(width, len(wave)))]):
                for reply, context in batch:
                    if context.state:
                        self._states[context.node_id] = context.state
                    yield reply

    def _address(self, message: Message) -> Delivery:
        message.metadata.__dict__["_message_id"] = next(self._ids)
        node = message.metadata.dst_node_id
        config = {"partition-id": node - _FIRST_NODE, "num-partitions": len(self.nodes)}
        return message, Context(RUN_ID, node, {**config}, self._states.get(node, RecordDict()), {})


@contextlib.contextmanager
def server_identity(run_id: int = RUN_ID, task_id: int = 1) -> Iterator[None]:
    """`Message` cannot be built until the process has one."""
    names = ("_task_id", "_run_id", "_node_id")
    before = [getattr(TaskIdentity, name) for name in names]
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = task_id, run_id, SERVER_NODE
    try:
        yield
    finally:
        for name, value in zip(names, before, strict=True):
            setattr(TaskIdentity, name, value)
