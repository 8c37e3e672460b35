"""Times fedpriv's secure aggregation beside Flower's SecAgg+, and at growing cohorts.

    python simulations/bench_secagg.py

Both sides take the same float vectors, quantise them to 22 bits, sum modulo 2^32 over a ring of the same
degree and threshold, lose the same clients at the masking stage, and return a mean that is checked.
Times are process CPU time, server and clients together, without imports. Nothing opens a connection.
"""

import argparse
import copy
import logging
import os
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from fedpriv.secagg.protocol import ClientLimits, Graph, Server, derive_graph, respond, shamir

BITS = 32
LEVELS = 2**22
CLIP = 8.0
"""These three are Flower's defaults."""
DROPOUT = 0.1
COLLUSION = 0.05
TARGET_SPEEDUP = 3


@dataclass(frozen=True)
class Problem:
    vectors: np.ndarray
    dropped: frozenset[int]
    graph: Graph

    @classmethod
    def create(cls, cohort: int, dimension: int) -> "Problem":
        rng = np.random.default_rng(0)
        vectors = rng.random((cohort, dimension), np.float32)
        vectors -= 0.5
        dropped = rng.choice(cohort, int(DROPOUT * cohort), replace=False)
        return cls(vectors, frozenset(dropped.tolist()), derive_graph(cohort, DROPOUT, COLLUSION))

    def error(self, mean: np.ndarray) -> float:
        """The largest difference from the survivors' true mean. More than one quantisation step is fatal."""
        survivors = [vector for client, vector in enumerate(self.vectors) if client not in self.dropped]
        error = float(np.abs(mean - sum(survivors, np.zeros(len(mean))) / len(survivors)).max())
        if not error <= 2 * CLIP / LEVELS:
            raise SystemExit(f"The aggregated mean is wrong by {error}.")
        return error


@dataclass
class Cost:
    """Of one round, over all clients."""

    seconds: float = 0.0
    client_seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    error: float = 0.0


def quantise(vector: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    scaled = (np.clip(vector, -CLIP, CLIP).astype(np.float64) + CLIP) * (LEVELS / (2 * CLIP))
    return np.floor(scaled + rng.random(len(vector))).astype(np.int64)


def run_fedpriv(problem: Problem) -> Cost:
    cohort, dimension = problem.vectors.shape
    fewest = cohort - len(problem.dropped)
    policy, context = ClientLimits(cohort, fewest, DROPOUT, COLLUSION), b"benchmark"
    states: dict[int, bytes] = {}
    cost, rng, plain_sum = Cost(), np.random.default_rng(1), np.zeros(dimension, np.int64)

    start = time.process_time()
    server = Server(
        range(cohort),
        graph=problem.graph,
        dimension=dimension,
        bits=BITS,
        min_survivors=fewest,
        context=context,
    )
    while stage := server.stage:
        for client, message in server.outgoing().items():
            cost.bytes_down += len(message)
            if stage == "masked" and client in problem.dropped:
                continue
            began = time.process_time()
            vector = quantise(problem.vectors[client], rng) if stage == "masked" else None
            reply, states[client] = respond(
                client,
                stage,
                message,
                states.get(client),
                policy=policy,
                context=context,
                bits=BITS,
                vector=vector,
            )
            cost.client_seconds += time.process_time() - began
            cost.bytes_up += len(reply)
            server.receive(client, reply)
            if vector is not None:
                plain_sum += vector
        server.advance()
    total = server.total()
    mean = total * (2 * CLIP / LEVELS / len(server.survivors)) - CLIP
    cost.seconds = time.process_time() - start

    if not np.array_equal(total, (plain_sum % 2**BITS).astype(np.uint64)):
        raise SystemExit("The secure sum differs from the plain sum.")
    cost.error = problem.error(mean)
    return cost


class FlowerClients:
    """The two methods of a Flower `Grid` that its workflows call, over clients in this process."""

    FIRST_NODE = 2
    """Node 1 is the server."""

    def __init__(self, problem: Problem) -> None:
        from flwr.app import Context, RecordDict
        from flwr.client import NumPyClient
        from flwr.client.mod import secaggplus_mod
        from flwr.clientapp import ClientApp
        from flwr.supercore.run import Run

        class Constant(NumPyClient):
            def __init__(self, node: int) -> None:
                self.vector = problem.vectors[node - FlowerClients.FIRST_NODE]

            def fit(self, parameters: Any, config: Any) -> tuple[list[np.ndarray], int, dict[str, Any]]:
                return [self.vector], 1, {}

        def client_fn(context: Context) -> Any:
            return Constant(context.node_id).to_client()

        self.run = Run.create_empty(1)
        self.client_seconds = self.copy_seconds = 0.0
        self._app = ClientApp(client_fn, mods=[secaggplus_mod])
        self._dropped = {client + self.FIRST_NODE for client in problem.dropped}
        nodes = range(self.FIRST_NODE, self.FIRST_NODE + len(problem.vectors))
        self._contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in nodes}

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def send_and_receive(self, messages: Iterable[Any], *, timeout: float | None = None) -> list[Any]:
        replies = []
        for message in messages:
            node, stage = message.metadata.dst_node_id, message.content["secaggplus_configs"]["stage"]
            if stage == "collect_masked_vectors" and node in self._dropped:
                continue
            start = time.process_time()
            own_copy = copy.deepcopy(message)  # recipients share one record, and the mod edits it
            copied = time.process_time()
            replies.append(self._app(own_copy, self._contexts[node]))
            self.copy_seconds += copied - start
            self.client_seconds += time.process_time() - copied
        return replies


def run_flower(problem: Problem) -> Cost:
    """Flower is spared the grid's copying, serialisation, sending a model, and averaging after the sum."""
    from flwr.app import Context, RecordDict
    from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server import LegacyContext, ServerConfig
    from flwr.server.strategy import FedAvg
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
    from flwr.supercore.task_identity import TaskIdentity

    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    cost, grid, means = Cost(), FlowerClients(problem), []

    class KeepMean(FedAvg):
        def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
            means.extend(parameters_to_ndarrays(results[0][1].parameters))
            return None, {}

    # Flower counts a client's own share among `num_shares`.
    workflow = SecAggPlusWorkflow(
        problem.graph.degree + 1,
        problem.graph.threshold,
        max_weight=1.0,
        clipping_range=CLIP,
        quantization_range=LEVELS,
        modulus_range=2**BITS,
    )

    def timed(grid: Any, context: Context) -> None:
        start = time.process_time()
        workflow(grid, context)
        cost.seconds = time.process_time() - start - grid.copy_seconds

    strategy = KeepMean(fraction_evaluate=0.0, initial_parameters=ndarrays_to_parameters([np.zeros(1)]))
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(num_rounds=1), strategy)
    DefaultWorkflow(fit_workflow=timed)(cast(Any, grid), context)
    if not means:
        raise SystemExit("Flower's SecAgg+ halted without a sum.")
    cost.client_seconds, cost.error = grid.client_seconds, problem.error(means[0])
    return cost


def median_run(run: Callable[[Problem], Cost], problem: Problem, repeats: int) -> Cost:
    costs = sorted((run(problem) for _ in range(repeats)), key=lambda cost: cost.seconds)
    return costs[len(costs) // 2]


def compare(cohort: int, dimension: int, repeats: int) -> None:
    problem = Problem.create(cohort, dimension)
    print(f"{cohort} clients, {dimension:,} parameters, {len(problem.dropped)} dropped, {problem.graph}\n")
    print("| | Round (s) | Clients (s) | Server (s) | Largest error of the mean |\n|---|---|---|---|---|")
    flower, ours = (median_run(run, problem, repeats) for run in (run_flower, run_fedpriv))
    for name, cost in [("Flower SecAgg+", flower), ("fedpriv", ours)]:
        times = cost.seconds, cost.client_seconds, cost.seconds - cost.client_seconds
        print(f"| {name} | {' | '.join(f'{seconds:.2f}' for seconds in times)} | {cost.error:.1e} |")
    speedup = flower.seconds / ours.seconds
    verdict = "met" if speedup >= TARGET_SPEEDUP else "MISSED"
    print(f"\nfedpriv is {speedup:.1f} times as fast: the target of {TARGET_SPEEDUP} is {verdict}.\n")


def scale(cohorts: list[int], dimension: int, repeats: int) -> None:
    print("Milliseconds and kilobytes a client:\n")
    print("| Cohort | Degree | Threshold | Client | Server | Both ÷ ln cohort | Shamir alone | Up | Down |")
    print("|---" * 9 + "|")
    for cohort in cohorts:
        problem = Problem.create(cohort, dimension)
        cost = median_run(run_fedpriv, problem, repeats)
        client, both = 1000 * cost.client_seconds / cohort, 1000 * cost.seconds / cohort
        print(
            f"| {cohort:,} | {problem.graph.degree} | {problem.graph.threshold} | {client:.1f} "
            f"| {both - client:.1f} | {both / np.log(cohort):.1f} | {time_sharing(problem.graph):.1f} "
            f"| {cost.bytes_up / cohort / 1000:.0f} | {cost.bytes_down / cohort / 1000:.1f} |"
        )


def time_sharing(graph: Graph) -> float:
    """Milliseconds for one client's part of a round: two secrets split and one recovered."""
    secret, seconds = os.urandom(shamir.SECRET_BYTES), []
    for _ in range(9):
        start = time.process_time()
        dealt = [shamir.split(secret, graph.threshold, graph.degree + 1) for _ in range(2)]
        shamir.combine(dict(enumerate(dealt[0][: graph.threshold])))
        seconds.append(time.process_time() - start)
    return 1000 * statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clients", type=int, default=100, help="the cohort of the comparison with Flower")
    parser.add_argument("--cohorts", type=int, nargs="+", default=[100, 300, 1000], help="for fedpriv alone")
    parser.add_argument("--parameters", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=1, help="runs of each; the median is shown")
    args = parser.parse_args()
    if min(args.clients, *args.cohorts) < 10 or min(args.parameters, args.repeats) < 1:
        parser.error("cohorts need at least 10 clients; --parameters and --repeats must be at least 1")
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # read when Flower is imported
    compare(args.clients, args.parameters, args.repeats)
    scale(args.cohorts, args.parameters, args.repeats)


if __name__ == "__main__":
    main()
