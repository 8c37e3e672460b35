import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedpriv.core.components import parse
from fedpriv.core.task import TaskSpec
from fedpriv.data.base import Examples
from fedpriv.deploy.blank import blank_example
from fedpriv.models import tasks
from fedpriv.models.basic import Linear
from fedpriv.models.survival import concordance, cox_loss


def scores(outputs, y, task):
    return tasks.evaluate(nn.Identity(), Examples(outputs.numpy(), y.numpy()), task, "cpu")


@pytest.mark.parametrize(
    ("kind", "shape", "y_shape", "classes"),
    [
        ("classification", (1,), (), 2),
        ("classification", (3,), (), 3),
        ("multi_label", (3,), (3,), 2),
        ("segmentation", (3, 4, 4), (4, 4), 3),
        ("segmentation", (1, 4, 4), (4, 4), 2),
    ],
)
def test_probabilities_and_their_logarithms_score_as_the_logits_do(kind, shape, y_shape, classes):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(50, *shape, generator=generator)
    y = torch.randint(classes, (50, *y_shape), generator=generator)
    chances = logits.sigmoid() if classes == 2 else logits.softmax(1)
    width = 3 if kind == "multi_label" else classes
    expected = scores(logits, y, TaskSpec(kind, shape, width))
    assert "accuracy" in expected
    for form, outputs in (("probabilities", chances), ("log_probabilities", chances.log())):
        found = scores(outputs, y, TaskSpec(kind, shape, width, output_form=form))
        assert found == pytest.approx(expected, abs=1e-4)


def test_multi_label_metrics():
    logits, y = torch.tensor([[2.0, -1], [-2, -3], [1, 3]]), torch.tensor([[1.0, 1], [0, 0], [0, 1]])
    loss = float(functional.binary_cross_entropy_with_logits(logits, y))
    expected = {"loss": loss, "accuracy": 4 / 6, "exact_match": 1 / 3, "f1": 2 / 3, "auc": 1}
    assert scores(logits, y, TaskSpec("multi_label", (2,), 2)) == pytest.approx(expected)


def test_segmentation_metrics_leave_out_unscored_pixels():
    logits = functional.one_hot(torch.tensor([[0, 1, 1, 0, 1]])).movedim(-1, 1).float()
    y = torch.tensor([[0, 1, 0, 0, -100]])
    expected = {
        "loss": float(functional.cross_entropy(logits, y)),
        "accuracy": 3 / 4,
        "dice": 2 / 3,
        "iou": 7 / 12,
    }
    assert scores(logits, y, TaskSpec("segmentation", (2, 5), 2)) == pytest.approx(expected)
    last = TaskSpec("segmentation", (5, 2), 2, class_axis=-1)
    assert scores(logits.movedim(1, -1), y, last) == pytest.approx(expected)


def test_the_cox_loss_and_concordance_with_tied_and_censored_times():
    risks, y = torch.tensor([2.0, 0, 1, 1]), torch.tensor([[1.0, 1], [1, 2], [0, 2], [1, 3]])
    terms = [risks.logsumexp(0) - 2, risks[1:].logsumexp(0), torch.tensor(0.0)]
    assert float(cox_loss(risks, y)) == pytest.approx(float(sum(terms)) / 4)
    assert concordance(risks.numpy(), y.numpy()) == pytest.approx(3 / 5)
    assert math.isnan(concordance(risks.numpy(), np.zeros((4, 2))))


@pytest.mark.parametrize(
    ("kind", "outputs"), [("multi_label", 3), ("regression", 3), ("survival", 1), ("reconstruction", 4)]
)
def test_a_built_in_model_takes_a_blank_example(kind, outputs):
    task = TaskSpec(kind, (4,), outputs)
    x, y = map(torch.from_numpy, blank_example(task))
    losses = tasks.loss_for(task)(Linear().build(task)(x), y)
    assert losses.shape == (2,) and losses.isfinite().all()


def test_a_task_stored_by_the_first_release_opens():
    stored = {"kind": "regression", "input_shape": [3], "outputs": 1, "class_names": [], "vocabulary": 0}
    assert parse(TaskSpec, stored | {"sequence": False}, "task") == TaskSpec("regression", (3,), 1)
