import dataclasses

import numpy as np
import torch
from safetensors.torch import load_file

from fedpriv.core.vectors import Layout
from fedpriv.data.base import ArrayClients
from fedpriv.federation.client import ClientStep
from fedpriv.federation.messages import Request
from fedpriv.federation.settings import Settings
from fedpriv.federation.workload import build_model, load_data
from fedpriv.models import on_device

QUICK = (
    "runtime=inprocess",
    "seed=0",
    "rounds=2",
    "clip=fixed",
    "privacy.noise_multiplier=0.01",
    "privacy.epsilon=null",
)


def options(files, kind):
    """The data and the model of that kind."""
    images = ("data=npz", f"data.path={files}/images.npz", "client=8", "partition=iid")
    text = ("data=text", f"data.path={files}/reviews.jsonl", "data.user=user", "data.length=8")
    if kind == "scatter":
        return (*QUICK, *images, "model=scatter", "model.angles=2", "model.whiten=8")
    data = {"vision": images, "encoder": (*text, "data.label=label"), "language": text}[kind]
    return (*QUICK, *data, "model=pretrained", f"model.backbone={files / kind}")


def rebuilt(run):
    """As prediction does it."""
    model = build_model(run.plan.settings, run.workload.data.task)
    model.load_state_dict(load_file(run.folder.path / "model.safetensors"))
    return model.eval()


def simulated_and_device_updates(run, backbone):
    """Client 0's, from the simulation's job, and from the whole model on that client's raw inputs."""
    job, values = run.client_job(), run.plan.settings.values
    settings = Settings(values | {"model": on_device(values["model"], backbone=backbone)})
    model, block = (
        build_model(settings, run.workload.data.task),
        load_data(run.plan.settings).clients.block(np.arange(1)),
    )
    assert Layout.of(model) == run.plan.layout
    x, y = block.x[block.rows], block.y[block.rows]
    own = ArrayClients.from_owners(x, y, np.zeros(len(y), np.int64), 1)
    device = dataclasses.replace(job, model=model, clients=own, example=(x, y))
    weights = run.plan.layout.read(model) + 0.05 * torch.randn(run.plan.layout.dimension)
    state = run.plan.mechanism.initial_state()
    request = Request(1, run.plan.summation.training_stage, np.arange(1), {}, weights.numpy(), state)
    return [ClientStep(each).handle(request, {}).answer.total for each in (job, device)]
