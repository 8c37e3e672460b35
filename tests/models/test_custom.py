import sys

import pytest
import torch
from torch import nn

from fedpriv.core.errors import InputError
from fedpriv.core.task import TaskSpec
from fedpriv.models import MODELS, model_from_config
from fedpriv.models.batchnorm import replace_batchnorm

TASK = TaskSpec("classification", (5,), 3)


def build(target, **keys):
    return model_from_config({"name": "custom", "_target_": target, **keys}).build(TASK)


def test_a_class_gets_the_other_keys_and_lazy_layers_get_their_size():
    assert build("torch.nn.LazyLinear", out_features=3).weight.shape == (3, 5)


def test_a_factory_in_the_current_folder_is_given_the_task(tmp_path, monkeypatch):
    code = "import torch\ndef make(task, bias): return torch.nn.Linear(*task.input_shape, task.outputs, bias)"
    (tmp_path / "own_network.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    model = build("own_network:make", bias=False)
    assert (model.weight.shape, model.bias, model.training) == ((3, 5), None, True)


@pytest.mark.parametrize(
    ("target", "keys", "message"),
    [
        (None, {}, "set model._target_"),
        ("absent_module.Net", {}, "could not be imported"),
        ("torch.nn.Linear", {}, "could not be built"),
        ("argparse.Namespace", {}, "must return a torch.nn.Module"),
        ("torch.nn.Linear", {"in_features": 4, "out_features": 3}, r"fails on a batch of shape \[2, 5\]"),
        ("torch.nn.Linear", {"in_features": 5, "out_features": 2}, "3 outputs"),
    ],
)
def test_refusals(target, keys, message):
    with pytest.raises(InputError, match=message):
        build(target, **keys)


def test_the_registry_of_built_in_models_runs_no_named_code():
    for name in ("custom", "linear"):
        with pytest.raises(InputError, match=r"not known|not a setting"):
            MODELS.build({"name": name, "_target_": "torch.nn.Identity"})


def test_batchnorm_becomes_groupnorm_in_a_copy():
    shared = nn.BatchNorm2d(6).requires_grad_(False)
    shared.weight.fill_(2)
    model = nn.Sequential(nn.Conv2d(1, 6, 3), shared, nn.Sequential(shared), nn.Flatten(), nn.BatchNorm1d(24))
    converted = replace_batchnorm(model)
    assert model[1] is shared
    assert converted[1] is converted[2][0]
    assert not list(converted.buffers())
    assert converted[1].weight.tolist() == [2] * 6
    assert [weight.requires_grad for weight in converted.parameters()] == [
        True,
        True,
        False,
        False,
        True,
        True,
    ]
    x = torch.randn(3, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(converted(x)[:1], converted(x[:1]), atol=1e-4, rtol=1e-4)


def test_groups_after_a_dense_layer_keep_the_signal():
    outputs = replace_batchnorm(nn.BatchNorm1d(32, affine=False))(torch.arange(32.0).square()[None])
    assert len(outputs.round(decimals=2).unique()) > 8


def test_a_batchnorm_that_cannot_be_converted_is_refused():
    class WithActivation(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    for layer, message in ((WithActivation(4), "nn.GroupNorm"), (nn.LazyBatchNorm1d(), "one batch")):
        with pytest.raises(InputError, match=message):
            replace_batchnorm(layer)
