"""fedpriv's simulation as Flower apps, for `flwr run`. The run config's `overrides` holds the settings."""

import functools
import json
import shlex

import fedpriv.runtimes  # noqa: F401  # switches Flower's telemetry off, so it comes before flwr

# isort: split
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedpriv.cli.display import Display
from fedpriv.config.launch import settings_for
from fedpriv.core.randomness import SecretStream
from fedpriv.core.vectors import Layout
from fedpriv.federation.client import ClientJob, ClientStep
from fedpriv.federation.plan import Plan
from fedpriv.federation.run import Run
from fedpriv.federation.settings import Settings
from fedpriv.federation.workload import load_workload
from fedpriv.runtimes.flower.client_app import make_client_app
from fedpriv.runtimes.flower.strategy import PrivateStrategy

__all__ = ["client_app", "server_app"]

server_app = ServerApp()


@server_app.main()
def _serve(grid: Grid, context: Context) -> None:
    run = Run.from_values(*settings_for(_overrides(context)))
    with Display(run) as display, run:
        display.plan()
        PrivateStrategy(run, display).start(grid)


def _overrides(context: Context) -> tuple[str, ...]:
    return tuple(shlex.split(str(context.run_config.get("overrides", ""))))


@functools.lru_cache(maxsize=1)
def _step(brief: str, overrides: tuple[str, ...], run_id: int) -> ClientStep:
    """The server says what was planned. The data, the model's code and any seed come from the run config."""
    own, _ = settings_for([text for text in overrides if not text.startswith("output=")])
    settings = Settings(own | json.loads(brief)["settings"] | {"model": own["model"]})
    load = load_workload(settings)
    plan, secret = Plan(settings, Layout.of(load.model)), SecretStream.create(settings.top.seed)
    return ClientStep(
        ClientJob(plan, load.model, load.loss, load.data.clients, load.example, secret, load.device)
    )


client_app = make_client_app(lambda brief, context: _step(brief, _overrides(context), context.run_id))
