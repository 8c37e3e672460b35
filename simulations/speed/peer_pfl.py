"""pfl-research's federated averaging with its central Gaussian mechanism, in one process."""

import os
from typing import Any

import torch
from torch.nn import functional

from speed.workloads import CLIP_NORM, LR, NOISE_MULTIPLIER, Bench, Clock, Job, clients_of, network


def measure(job: Job, bench: Bench) -> dict[str, Any]:
    """With one thread and with all, whichever is faster."""
    os.environ["PFL_PYTORCH_DEVICE"] = bench.device
    most = torch.get_num_threads()
    times = {}
    for threads in sorted({1, most} if bench.device == "cpu" else {most}):
        torch.set_num_threads(threads)
        times[threads] = _milliseconds(job, bench)
    best = min(times, key=times.__getitem__)
    return {"ms": times[best], "how": f"threads: {best}"}


def _milliseconds(job: Job, bench: Bench) -> float:
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset, get_user_sampler
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics, Weighted
    from pfl.model.pytorch import PyTorchModel
    from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism

    clients, clock = clients_of(bench.scratch, job.federation, bench.device), Clock(bench, warm_up=1)
    model: Any = network(job.network)
    model.loss = lambda x, y: functional.cross_entropy(model(x), y)
    model.metrics = lambda x, y: {"examples": Weighted(len(y), 1)}

    class Timer(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Any]:
            return clock.tick(), Metrics()

    users = get_user_sampler("random", [user for user, (_, y) in enumerate(clients) if len(y)])
    data = FederatedDataset(lambda user: Dataset(clients[user], user_id=str(user)), users)
    privacy = CentrallyAppliedPrivacyMechanism(GaussianMechanism(CLIP_NORM, NOISE_MULTIPLIER))
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=10**6,
            evaluation_frequency=10**6,
            train_cohort_size=job.cohort,
            val_cohort_size=None,
        ),
        backend=SimulatedBackend(data, None, [privacy]),
        model=PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), lr=1.0)),
        model_train_params=NNTrainHyperParams(
            local_learning_rate=LR, local_num_epochs=1, local_batch_size=job.batch_size
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[Timer()],
    )
    return clock.milliseconds
