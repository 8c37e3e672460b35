"""The `fedpriv` command. A subcommand's module loads only when it runs, so `--help` answers at once."""

import atexit
import contextlib
import gc
import importlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

from fedpriv.core.errors import FedprivError
from fedpriv.core.version import __version__

INTERRUPTED = 130

COMMANDS = {
    "simulate": "train privately on simulated clients",
    "compare": "sweep settings over several seeds, with statistics and a report",
    "account": "find ε for some noise, or the noise for some ε, without training",
    "ledger": "replay a run's ledger and print its guarantees",
    "report": "rebuild the HTML report of a run or a comparison",
    "predict": "apply a run's model to new data",
    "personalise": "fine-tune a run's model on each client and score it there",
    "audit": "attack a configuration and measure what it leaks",
    "export": "bundle a run's statement, ledger, config and audit for a privacy officer",
    "pate": "train a student on public data from the noisy votes of private teachers",
    "deploy": "train on real devices",
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "help"):
        lines = "\n".join(f"  {command:<13}{job}" for command, job in COMMANDS.items())
        print(
            "Differentially private federated learning.\n\nusage: fedpriv COMMAND [arguments]\n\n"
            f"{lines}\n\nStart with `fedpriv simulate client=1000`. Each command has its own --help."
        )
        return 0
    if name == "--version":
        print(f"fedpriv {__version__}")
        return 0
    if name not in COMMANDS:
        print(f"error: `{name}` is not a command: choose one of {', '.join(COMMANDS)}.", file=sys.stderr)
        return 2
    return guarded(lambda: importlib.import_module(f"fedpriv.cli.{name}").main(rest))


def guarded(command: Callable[[], int]) -> int:
    """Run a command. An expected failure becomes a short message and an exit status."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):
            stream.reconfigure(errors="replace")  # type: ignore[union-attr]  # ε on a terminal without it
    atexit.register(gc.freeze)  # or the interpreter spends a second on torch's objects before it exits
    try:
        with _terminate_as_interrupt():
            return command()
    except FedprivError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
