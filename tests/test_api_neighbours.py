"""One user's values, lengths or types change neither another's update nor what a run stores, or the run says so."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import fedpriv
from fedpriv import InputError
from fedpriv.data.sources.in_memory import gather
from fedpriv.models.custom_metrics import per_example
from fedpriv.models.validation import check_model, prepare
from fedpriv.runs.own_workload import Interface, OwnWorkload
from tests.engines.zoo import Net
from tests.test_api_inputs import Rows

EXAMPLE = np.ones((4, 4), np.float32), np.ones(4, np.float32)


def running_peak(net, x):
    net.state = max(net.state or 1.0, float(x.abs().max()))
    return net.layer(x / net.state)


def first_mean(net, x):
    net.state = x.mean() if net.state is None else net.state
    return net.layer(x - net.state)


def kept_to_look_at(net, x):
    net.state = x.detach()
    return net.layer(x * np.random.random())


def with_state(forward):
    net = Net(forward, layer=nn.Linear(4, 1))
    net.state = None
    return net


class RunningScale(nn.Module):
    scale = 1.0

    def forward(self, outputs, targets):
        loss = (outputs - targets).square().mean()
        self.scale = 0.9 * self.scale + 0.1 * loss.detach()
        return loss / self.scale


def collate(examples):
    return tuple(pad_sequence(part, batch_first=True) for part in zip(*examples, strict=True))


def series(longest, *channels, labels=torch.float32):
    return [[(torch.ones(size, *channels), torch.ones(size, dtype=labels))] for size in (2, longest, 2)]


def along_steps():
    return nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 1, 3, padding=1), nn.Flatten())


@pytest.mark.parametrize("forward", [running_peak, first_mean])
def test_a_model_that_carries_data_from_client_to_client_is_refused_under_dp(forward):
    check_model(with_state(forward), per_example(nn.MSELoss()), EXAMPLE, dpsgd=False, private=False)
    with pytest.raises(InputError, match="The model keeps state"):
        check_model(with_state(forward), per_example(nn.MSELoss()), EXAMPLE, dpsgd=False)


def test_a_value_that_is_only_kept_and_a_global_generator_are_no_state():
    check_model(with_state(kept_to_look_at), per_example(nn.MSELoss()), EXAMPLE, dpsgd=False)


def test_a_loss_with_state_is_refused_under_dp_and_trains_without(tmp_path):
    model, clients = nn.Linear(4, 1), [(torch.randn(8, 4), torch.randn(8)) for _ in range(3)]
    with pytest.raises(InputError, match="The loss keeps state"):
        check_model(model, per_example(RunningScale()), EXAMPLE, dpsgd=False)
    keys = {"privacy": "none", "rounds": 1, "verbose": False, "output": tmp_path}
    assert not torch.equal(
        fedpriv.run(model, clients, loss=RunningScale(), **keys).model.weight, model.weight
    )


def test_an_overflow_in_the_first_rows_does_not_choose_the_form_of_the_loss():
    example, loss = (EXAMPLE[0], 1e30 * EXAMPLE[1]), per_example(nn.MSELoss(reduction="sum"))
    assert prepare(nn.Linear(4, 1), loss, example, dpsgd=False, private=True) is loss


@pytest.mark.parametrize("task", [None, "reconstruction", "multi_label", "segmentation"])
def test_the_stored_task_holds_no_length(task):
    given = Interface(task, collate_fn=collate)
    first, second = (OwnWorkload.of(along_steps(), series(n), None, nn.MSELoss(), given) for n in (9, 37))
    assert (first.task, first.call) == (second.task, second.call)


def test_a_length_that_equals_the_classes_does_not_move_the_class_axis():
    given = Interface("segmentation", padding=0)
    tasks = {
        OwnWorkload.of(nn.Linear(4, 3), series(n, 4, labels=torch.long), None, None, given).task
        for n in (3, 9)
    }
    assert [task.class_axis for task in tasks] == [-1]


def test_a_class_for_each_position_is_listed_as_not_covered():
    clients = [[(torch.ones(size), 1)] for size in (5, 9)]
    own = OwnWorkload.of(along_steps(), clients, None, nn.CrossEntropyLoss(), Interface(padding=0))
    assert "longest example's length" in own.data.caveats[0]


def test_a_loss_on_several_outputs_of_varying_length_is_refused():
    def loss(outputs, targets):
        scores, hidden = outputs[0], outputs[1]
        return (scores - targets).square().mean() + hidden.square().mean()

    model = Net(lambda net, x: (net.layer(x), net.layer(x)), layer=along_steps())
    with pytest.raises(InputError, match="shapes change with an example's length"):
        OwnWorkload.of(model, series(9), None, loss, Interface(collate_fn=collate))


def test_mixed_types_and_a_data_set_with_state_are_listed_as_not_covered():
    assert not gather([[([1, 2], 0)], [([1, 2], 1)]], None).caveats
    assert "mix integers and floats" in gather([[([1, 2], 0)], [([1, 2], 1.5)]], None).caveats[0]
    counter = iter(range(99))
    assert "same seed" in gather([Rows(2, lambda row: (torch.ones(2) * next(counter), 0))], None).caveats[0]


def test_a_random_length_is_noticed():
    with pytest.raises(InputError, match="padding=0"):
        gather([Rows(4, lambda row: (torch.ones(int(torch.randint(2, 99, ()))), 0))], None)


def test_examples_of_fixed_shape_are_never_padded_to_each_other():
    sizes = [5, 5]
    x = gather([Rows(2, lambda row: (torch.rand(sizes[row]), 0))], None).train.x
    sizes[1] = 3
    with pytest.raises(ValueError, match="same shape"):
        np.asarray(x)
