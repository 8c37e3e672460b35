import dataclasses

import numpy as np
import torch
from safetensors.torch import load_file

from fedpriv.data.base import ArrayClients
from fedpriv.deploy.device.admission import Installed, admit
from fedpriv.deploy.device.policy import Policy
from fedpriv.federation.client import ClientStep
from fedpriv.federation.messages import Request
from fedpriv.planning.settings import Settings
from fedpriv.runs.workload import build_model
from fedpriv.runtimes.flower.records import run_configuration
from tests.support import values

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


def on_a_device(run, *owners_keys):
    """The terms that a device started with these keys draws from the server's run configuration, and its examples."""
    own = values(base=owners_keys)
    installed = Installed(own, Settings(own).data.read)
    policy = Policy(unit=run.plan.settings.privacy.unit, min_cohort=1)
    terms = admit(run_configuration(run.job, run.workload.data), policy, installed)
    return terms, installed.read(terms.schema)


def simulated_and_device_updates(run, *owners_keys):
    """Client 0's, from the simulation's job, and from a device's whole model on that client's raw inputs."""
    job, (terms, examples) = run.client_job(), on_a_device(run, *owners_keys)
    assert terms.job.plan.layout == run.plan.layout
    rows = job.clients.block(np.arange(1)).rows
    x, y = examples.x[rows], examples.y[rows]
    own = ArrayClients.from_owners(x, y, np.zeros(len(y), np.int64), 1)
    query = terms.job.query(terms.job.main, terms.workloads[0])
    device = dataclasses.replace(job, phase=dataclasses.replace(job.phase, query=query), clients=own)
    jitter = torch.randn(run.plan.layout.dimension, generator=torch.Generator().manual_seed(0))
    weights = run.plan.layout.read(run.workload.model) + 0.05 * jitter
    state = run.plan.mechanism.initial_state()
    request = Request(
        1, run.plan.summation.vector_stage, np.arange(1), {}, {"weights": weights.numpy()}, state
    )
    return [ClientStep(each).handle(request, {}).answer.total for each in (job, device)]
