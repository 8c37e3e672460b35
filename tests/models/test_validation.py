import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedpriv.core.errors import InputError
from fedpriv.models.tasks import cross_entropy
from fedpriv.models.validation import check_model
from tests.engines.zoo import FAST, Net

EXAMPLE = (np.zeros((1, 6), np.float32), np.zeros(1, np.int64))


def around_linear(forward, **buffers):
    net = Net(forward, layer=nn.Linear(6, 3))
    for name, buffer in buffers.items():
        net.register_buffer(name, buffer)
    return net


def counting(net, x):
    net.calls += 1
    return net.layer(x)


def instance_norm():
    norm = nn.InstanceNorm1d(2, track_running_stats=True)
    return nn.Sequential(nn.Unflatten(1, (2, 3)), norm, nn.Flatten(), nn.Linear(6, 3))


@pytest.mark.parametrize("dpsgd", [False, True])
@pytest.mark.parametrize("name", FAST)
def test_sound_models_pass_untouched(name, dpsgd):
    model, data = FAST[name].model().eval(), FAST[name].clients([2])
    check_model(model, cross_entropy, (data.x, data.y), dpsgd=dpsgd)
    assert not model.training
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)).eval(),
            "convert_batchnorm=true.*GroupNorm",
        ),
        (instance_norm, "changes the model's 1.running_mean"),
        (lambda: around_linear(counting, calls=torch.tensor(0)), "changes the model's calls"),
        (lambda: nn.Linear(6, 3).requires_grad_(False), "no trainable weights"),
        (lambda: nn.LazyLinear(3), "no shape yet"),
        (lambda: nn.Linear(6, 3).double(), "must be float32"),
        (lambda: nn.Linear(5, 3), r"fails on a batch of shape \(3, 6\)"),
        (lambda: around_linear(lambda net, x: (net.layer(x), x)), "loss fails on the model's outputs"),
        (lambda: around_linear(lambda net, x: net.layer(x).detach()), "does not depend"),
        (lambda: around_linear(lambda net, x: net.layer(x).sigmoid().mul_(2)), "in-place"),
    ],
)
def test_unsound_models_are_refused_with_the_remedy(build, message):
    with pytest.raises(InputError, match=message):
        check_model(build(), cross_entropy, EXAMPLE, dpsgd=False)


def test_a_loss_must_give_a_number_for_each_example():
    with pytest.raises(InputError, match="reduction='none'"):
        check_model(nn.Linear(6, 3), functional.cross_entropy, EXAMPLE, dpsgd=False)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: around_linear(lambda net, x: net.layer(x - x.mean(0))), "depends on the others"),
        (lambda: around_linear(lambda net, x: net.layer(x).squeeze()[:, :3]), "batch of one"),
        (
            lambda: Net(lambda net, x: net.table(x.long()).sum(1), table=nn.Embedding(2, 3, max_norm=1)),
            "max_norm",
        ),
    ],
)
def test_dpsgd_refuses_more(build, message):
    check_model(build(), cross_entropy, EXAMPLE, dpsgd=False)
    with pytest.raises(InputError, match=message):
        check_model(build(), cross_entropy, EXAMPLE, dpsgd=True)
