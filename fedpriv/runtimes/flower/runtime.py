"""A real Flower ServerApp and ClientApp, on Ray."""

from dataclasses import dataclass

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedpriv.runs.run import Run
from fedpriv.runtimes.base import Watcher
from fedpriv.runtimes.flower import ray_grid
from fedpriv.runtimes.flower.strategy import PrivateStrategy
from fedpriv.runtimes.flower.transport import GridTransport
from fedpriv.runtimes.ray.runtime import RayRuntime


@dataclass(frozen=True)
class FlowerRuntime(RayRuntime):
    def execute(self, run: Run, watcher: Watcher) -> None:
        def connect(grid: Grid) -> GridTransport:
            pool.load(ray_grid.NodeHandler, run.client_job())
            return GridTransport(grid, run, simulated.nodes, timeout=None, remote=False, simulated=True)

        with self._pool(run) as pool, ray_grid.server_identity():
            simulated, app = (
                ray_grid.RayGrid(pool, max(plan.schedule.population for plan in run.job.plans)),
                ServerApp(),
            )

            @app.main()
            def main(grid: Grid, context: Context) -> None:
                PrivateStrategy(run, watcher, connect).start(grid)

            app(simulated, Context(ray_grid.RUN_ID, ray_grid.SERVER_NODE, {}, RecordDict(), {}))
