"""Flower's Ray simulation of FedAvg with its server-side clipping and noise, one worker to a core."""

import functools
import os
from typing import Any

import torch
from torch.nn import functional

from fedpriv.runtimes.ray.session import ray_session  # also switches Flower's and Ray's telemetry off
from speed.workloads import CLIP_NORM, LR, NOISE_MULTIPLIER, WARM_UP, Bench, Clock, Job, clients_of, network

_network = functools.cache(network)


def _train(job: Job, bench: Bench, message: Any, context: Any) -> Any:
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

    x, y = clients_of(bench.scratch, job.federation, bench.device)[context.node_config["partition-id"]]
    model = _network(job.network).to(bench.device)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimiser = torch.optim.SGD(model.parameters(), lr=LR)
    for inputs, targets in zip(x.split(job.batch_size), y.split(job.batch_size), strict=True):
        optimiser.zero_grad()
        functional.cross_entropy(model(inputs), targets).backward()
        optimiser.step()
    arrays, metrics = ArrayRecord(model.state_dict()), MetricRecord({"num-examples": len(y)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def measure(job: Job, bench: Bench) -> dict[str, Any]:
    # Flower uses the Ray that is running, and this one asks no other host anything.
    with ray_session():
        return {"ms": _milliseconds(job, bench)}


def _milliseconds(job: Job, bench: Bench) -> float:
    from flwr.app import ArrayRecord
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg
    from flwr.simulation import run_simulation

    client, server, clock, trained = ClientApp(), ServerApp(), Clock(bench), []
    client.train()(functools.partial(_train, job, bench))

    def round_ended(number: int, arrays: Any) -> None:
        if number:
            clock.tick()

    @server.main()
    def main(grid: Any, context: Any) -> None:
        share = job.cohort / job.clients
        averaging = FedAvg(fraction_train=share, fraction_evaluate=0, min_available_nodes=job.clients)
        strategy = DifferentialPrivacyServerSideFixedClipping(
            averaging, NOISE_MULTIPLIER, CLIP_NORM, job.cohort
        )
        first, rounds = ArrayRecord(network(job.network).state_dict()), WARM_UP + bench.fewest_rounds
        result = strategy.start(grid, first, num_rounds=rounds, evaluate_fn=round_ended)
        trained.append(len(result.train_metrics_clientapp) == rounds)

    gpus = 0.0 if bench.device == "cpu" else int(1e4 / (os.cpu_count() or 1)) / 1e4
    resources = {"num_cpus": 1, "num_gpus": gpus}
    run_simulation(server, client, job.clients, backend_config={"client_resources": dict(resources)})
    if trained != [True]:
        raise RuntimeError("Flower's clients did not train in every round.")
    return clock.milliseconds
