"""What a runtime is asked to do."""

from collections.abc import Mapping
from typing import Any, Protocol

from fedpriv.federation.messages import Transport
from fedpriv.runs.run import Run


class Watcher(Protocol):
    """Follows a run. It is told of a round only after that round is committed."""

    def started(self, description: str) -> None: ...

    def round(self, metrics: Mapping[str, Any]) -> None: ...


class Unwatched:
    def started(self, description: str) -> None:
        pass

    def round(self, metrics: Mapping[str, Any]) -> None:
        pass


class Runtime(Protocol):
    """A part of the `runtime` group."""

    def execute(self, run: Run, watcher: Watcher) -> None:
        """Play the clients of an open run until it is over."""


def drive(run: Run, transport: Transport, watcher: Watcher) -> None:
    watcher.started(transport.description)
    while (metrics := run.step(transport)) is not None:
        watcher.round(metrics)
