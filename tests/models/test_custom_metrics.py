import json

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedpriv.core.errors import InputError
from fedpriv.core.task import TaskSpec
from fedpriv.data.base import Examples
from fedpriv.models import tasks
from fedpriv.models.custom_metrics import named_loss, named_metrics, per_example
from tests.support import planned, simulate

OUTPUTS, CLASSES = torch.tensor([[1.0, 0.0], [0.5, 2.0], [3.0, -1.0]]), torch.tensor([0, 1, 1])
ENTROPIES = functional.cross_entropy(OUTPUTS, CLASSES, reduction="none")
CODE = """
from torch import nn

def doubled(outputs, targets):
    return 2 * nn.functional.cross_entropy(outputs, targets)

def error(outputs, targets):
    return (outputs.argmax(1) != targets).float().mean()

def normed(task):
    return nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8), nn.Linear(8, task.outputs))
"""


def branching(outputs, targets):
    return functional.cross_entropy(outputs, targets) * (2 if targets.max() > 0 else 1)


@pytest.mark.parametrize(
    ("loss", "weights"),
    [
        (functional.cross_entropy, [1, 1, 1]),
        (nn.CrossEntropyLoss, [1, 1, 1]),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 5.0])), [1, 5, 5]),
        (branching, [1, 2, 2]),
    ],
)
def test_any_loss_gives_a_number_for_each_example(loss, weights):
    assert torch.allclose(per_example(loss)(OUTPUTS, CLASSES), ENTROPIES * torch.tensor(weights))
    assert not isinstance(loss, nn.Module) or loss.reduction == "mean"


def test_flat_targets_do_not_broadcast_against_a_column_of_outputs():
    assert per_example(nn.MSELoss())(OUTPUTS[:, :1], OUTPUTS[:, 1]).tolist() == [1, 2.25, 16]


def test_a_large_vocabulary_is_scored_a_few_rows_at_a_time(monkeypatch):
    model, sizes = nn.Embedding(50, 50), []
    model.register_forward_hook(lambda _, inputs, outputs: sizes.append(outputs.numel()))
    ids, task = torch.arange(40).reshape(10, 4).numpy(), TaskSpec("next_token", (4,), 50)
    whole = tasks.evaluate(model, Examples(ids, ids), task, "cpu")
    monkeypatch.setattr(tasks, "_BATCH_LOGITS", 600)
    assert tasks.evaluate(model, Examples(ids, ids), task, "cpu") == pytest.approx(whole)
    assert sizes == [2000, 600, 600, 600, 200]


def test_bad_names_are_refused():
    for name, words in (("math.pi", "not a function"), ("no.such", "imported"), ("torch.nn.Linear", "built")):
        with pytest.raises(InputError, match=words):
            named_loss(name)
    with pytest.raises(InputError, match="dist is taken"):
        named_metrics(["math.dist", "torch.dist"])


def test_the_keys_reach_training_and_the_run_folder(tmp_path, monkeypatch):
    (tmp_path / "own_scores_code.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    plain = simulate(tmp_path / "a", "privacy=none", "seed=0", "train.lr=0.1")
    keys = ("loss=own_scores_code.doubled", "metrics=[own_scores_code.error]")
    own = simulate(tmp_path / "b", "privacy=none", "seed=0", "train.lr=0.05", *keys)
    assert torch.allclose(own.weights, plain.weights, atol=1e-5)
    last = json.loads((tmp_path / "b" / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["error"] == pytest.approx(1 - last["accuracy"])
    assert last["loss"] == pytest.approx(2 * plain.summary["scores"]["loss"], rel=1e-4)

    with pytest.raises(InputError, match="convert_batchnorm=true"):
        planned(tmp_path / "c", "model._target_=own_scores_code.normed")
    converted = planned(tmp_path / "c", "model._target_=own_scores_code.normed", "convert_batchnorm=true")
    assert isinstance(converted.workload.model[1], nn.GroupNorm)
