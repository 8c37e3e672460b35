import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import fedpriv
from fedpriv import InputError
from fedpriv.cli import main
from tests.support import interrupted_after

X = torch.randn(800, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] + X[:, 1] > 0).long()
CLIENTS = [(X[start : start + 10], Y[start : start + 10]) for start in range(0, 600, 10)]
TEST = (X[600:], Y[600:])


@pytest.fixture(autouse=True)
def reports(monkeypatch):
    """The folders whose report was asked for. Drawing one takes longer than these runs."""
    asked = []
    for module in ("fedpriv.report", "fedpriv.console.display"):
        monkeypatch.setattr(f"{module}.write_run_report", asked.append)
    return asked


def linear(outputs=2):
    model = nn.Linear(4, outputs)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    return model


def run(folder, model=None, clients=CLIENTS, **keys):
    usual = {"test": TEST, "privacy": "none", "rounds": 5, "seed": 0, "verbose": False, "output": folder}
    return fedpriv.run(linear() if model is None else model, clients, **usual | keys)


def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, fedpriv; assert 'run' in dir(fedpriv); print({'torch', 'numpy', 'hydra'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert all(getattr(fedpriv, name) for name in fedpriv.__all__)
    assert not hasattr(fedpriv, "Run")


def test_a_private_run_returns_a_trained_copy_with_the_ledgers_guarantee(tmp_path, capsys, reports):
    model = linear()
    result = run(tmp_path, model, privacy={"name": "central", "epsilon": 6}, rounds=10, verbose=True)
    assert "ε = 6.00, δ = 1e-05 for each user" in capsys.readouterr().out
    assert not model.weight.any() and model.training and model.weight.grad is None
    assert result.scores["accuracy"] == pytest.approx(
        (result.model(TEST[0]).argmax(1) == TEST[1]).float().mean()
    )
    assert result.scores["accuracy"] > 0.8 and result.status == "completed" and reports == [tmp_path]
    assert [row["round"] for row in result.history] == list(range(1, 11))
    assert main(["ledger", str(tmp_path), "--json"]) == 0
    replayed = json.loads(capsys.readouterr().out)["guarantees"]
    assert result.guarantees == tuple(fedpriv.Guarantee(**entry) for entry in replayed)
    assert result.guarantees[0].epsilon == result.history[-1]["epsilon"]

    loaded = fedpriv.load(tmp_path, model)
    assert np.array_equal(loaded.predict(TEST[0]), result.model(TEST[0]).argmax(1))
    assert loaded.guarantees == result.guarantees and not model.weight.any()
    with pytest.raises(InputError, match=r"fedpriv\.load\(folder, model\)"):
        fedpriv.load(tmp_path)
    with pytest.raises(InputError, match="do not fit the model"):
        fedpriv.load(tmp_path, linear(3))


def test_rows_outside_a_subset_have_no_effect(tmp_path, reports):
    whole = TensorDataset(torch.cat([X[:600], torch.full((50, 4), torch.nan)]), Y[:650])
    subsets = [Subset(whole, range(start, start + 10)) for start in range(0, 600, 10)]
    assert torch.equal(run(tmp_path / "a", clients=subsets).model.weight, run(tmp_path / "b").model.weight)
    assert reports == [tmp_path / "a", tmp_path / "b"]


def test_an_interrupted_run_resumes_to_the_same_model(tmp_path, capsys):
    keys = {"privacy": "central", "loss": nn.CrossEntropyLoss()}
    unbroken = run(tmp_path / "a", **keys)

    with interrupted_after(2):
        run(tmp_path / "b", **keys)
    assert main(["simulate", f"resume={tmp_path / 'b'}"]) == 2
    assert "started from Python" in capsys.readouterr().err
    again = {"test": TEST, "resume": tmp_path / "b", "verbose": False}
    with pytest.raises(InputError, match="began with loss=CrossEntropyLoss"):
        fedpriv.run(linear(), CLIENTS, **again)
    with pytest.raises(InputError, match="data has changed"):
        fedpriv.run(linear(), CLIENTS[::-1], loss=keys["loss"], **again)
    resumed = fedpriv.run(linear(), CLIENTS, loss=keys["loss"], **again)
    assert torch.equal(resumed.model.weight, unbroken.model.weight)
    assert (resumed.guarantees, resumed.history) == (unbroken.guarantees, unbroken.history)


def test_regression_with_its_own_loss_and_metric(tmp_path):
    def mae(outputs, targets):
        return (outputs - targets).abs().mean()

    clients = {f"user {n}": (x.numpy(), 2 * x[:, 0].double().numpy()) for n, (x, _) in enumerate(CLIENTS)}
    keys = {"test": (X[600:], 2 * X[600:, 0]), "loss": nn.L1Loss(), "metrics": [mae], "train.lr": 0.1}
    result = run(tmp_path, linear(1), clients, rounds=40, server="sgd", **{"server.average": 0}, **keys)
    assert result.scores["mae"] == pytest.approx(result.scores["loss"]) and result.scores["rmse"] < 0.2


@pytest.mark.parametrize("loss", [None, nn.BCEWithLogitsLoss()])
def test_one_logit_is_two_classes(tmp_path, loss):
    assert run(tmp_path, linear(1), loss=loss).scores["accuracy"] > 0.9


def test_batchnorm_is_refused_or_converted_in_a_copy(tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match="convert_batchnorm"):
        run(tmp_path, model, privacy="central")
    result = run(tmp_path, model, convert_batchnorm=True, privacy="local_dpsgd", rounds=1)
    assert isinstance(result.model[1], nn.GroupNorm) and result.guarantees[0].unit == "record"
    assert result.model[1].bias.any()
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert torch.equal(fedpriv.load(tmp_path, model).module[1].bias, result.model[1].bias)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"epsilon": 2}, "privacy={'epsilon': 2}"),
        ({"round": 2}, "did you mean rounds"),
        ({"data": "table"}, "does not apply"),
        ({"model": nn.Linear}, "instance of torch.nn.Module"),
        ({"model": nn.Linear(5, 2)}, "fails on a batch of shape [2, 4]"),
        ({"clients": TensorDataset(X, Y)}, "a data set for each client"),
        ({"clients": [*CLIENTS, (X[:1], torch.tensor([2]))]}, "label 2 does not fit a model with 2 classes"),
        ({"metrics": {"rows": lambda outputs, targets: targets}}, "metric rows fails"),
        ({"metrics": {"epsilon": lambda outputs, targets: 0.0}}, "epsilon is taken"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, keys, words):
    with pytest.raises(InputError) as refusal:
        run(tmp_path / "run", **keys)
    assert words in str(refusal.value) and not (tmp_path / "run").exists()
