"""Small runs for tests."""

import contextlib
import functools
import json
import sqlite3
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from fedpriv.config.compose import compose
from fedpriv.runs.folder import Destination
from fedpriv.runs.run import Run
from fedpriv.runtimes import RUNTIMES
from fedpriv.runtimes.base import Unwatched

SMALL = ("data=synthetic", "data.test_examples=300", "client=200", "rounds=5", "runtime=inprocess")


@functools.cache
def _composed(overrides):
    return json.dumps({k: v for k, v in compose(overrides).items() if k not in ("output", "resume")})


def values(*overrides, base=SMALL):
    """Composed settings. Later overrides win."""
    latest = {text.partition("=")[0]: text for text in (*base, *overrides)}
    return json.loads(_composed(tuple(latest.values())))


def planned(folder, *overrides, base=SMALL):
    return Run.from_values(values(*overrides, base=base), Destination(Path(folder)))


def finish(run):
    with run:
        RUNTIMES.build(run.plan.settings.values["runtime"]).execute(run, Unwatched())
    return run


def simulate(folder, *overrides, base=SMALL):
    """A finished run, with its `summary`, `weights` and `folder`."""
    return finish(planned(folder, *overrides, base=base))


def ledger_table(folder, name):
    with contextlib.closing(sqlite3.connect(folder / "ledger.sqlite", timeout=60)) as db:
        return db.execute(f"SELECT * FROM {name}").fetchall()


def charges(folder):
    return ledger_table(folder, "charges")


def assert_same_model(*folders):
    torch.testing.assert_close(
        *(load_file(folder / "model.safetensors") for folder in folders), atol=1e-5, rtol=0
    )


def survivors(processes, patience=30):
    """Those that are still running once they have had time to end."""

    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + patience
    while (processes := list(filter(running, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return processes


@contextlib.contextmanager
def interrupted_after(rounds):
    """The run inside must get that far, and is then stopped as by Ctrl-C."""
    step = Run.step

    def stopping(self, transport):
        if self.ledger.rounds == rounds:
            raise KeyboardInterrupt
        return step(self, transport)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "step", stopping)
        yield
