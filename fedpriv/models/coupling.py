"""Whether a model or a loss couples the examples of a batch, so that none has a gradient of its own.

Both are tried on made-up values of several kinds. The answer rests neither on the first rows, which may all be
censored or of one class, nor on the first weights, which may be zero.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fedpriv.models.copies import CPU, jittered, seeded
from fedpriv.models.own_loss import ClassMeans, OwnLoss

_ROWS = 6
_TRIALS = 24
_FEWEST_TRIALS = 4
_MOST_VALUES = 2**24
"""Over all the trials of a loss."""


def loss_couples(loss: OwnLoss, outputs: Tensor, targets: Tensor) -> bool:
    """Whether some examples' gradients move when the others change. Only the arguments' shapes and types count.

    Cross-entropy's own divisor, a count of targets or of their weights, is no coupling: an example has its own.
    """
    if loss.is_stock:
        return False
    shape = (_ROWS, *outputs.shape[1:])
    trials = min(_TRIALS, max(_FEWEST_TRIALS, _MOST_VALUES // (_ROWS * max(1, outputs[0].numel()))))
    generator = torch.Generator().manual_seed(0)
    for trial in range(trials):
        values, other_values = torch.rand(2, *shape, generator=generator) * 0.9 + 0.05
        if trial // 4 % 2:  # logits, and not probabilities
            values, other_values = values.logit(), other_values.logit()
        labels, other_labels = made_up_targets(targets, shape, trial, generator)
        kept = slice(trial % 3 % 2, None, 2)
        other_values[kept], other_labels[kept] = values[kept], labels[kept]
        with contextlib.suppress(Exception):  # these values are outside the loss's domain
            if differ(
                _gradient(loss, values, labels)[kept], _gradient(loss, other_values, other_labels)[kept]
            ):
                return True
    return False


def model_couples(model: nn.Module, x: Tensor) -> bool:
    """Whether some examples' outputs move when the others change. `model` is a copy, and is changed."""
    generator = torch.Generator().manual_seed(0)
    for layer in model.modules():  # masks would move with the longest sequence of a packed batch
        if isinstance(layer, nn.Dropout | nn.RNNBase):
            setattr(layer, "p" if isinstance(layer, nn.Dropout) else "dropout", 0.0)
    with torch.no_grad(), jittered(model):
        for trial, (inputs, others) in enumerate(_made_up_inputs(x, generator)):
            kept = slice(trial % 2, None, 2)
            others[kept] = inputs[kept]
            with contextlib.suppress(Exception):
                if differ(_outputs(model, inputs)[kept], _outputs(model, others)[kept]):
                    return True
    return False


def _gradient(loss: OwnLoss, outputs: Tensor, targets: Tensor) -> Tensor:
    """Unequal weights keep terms that move between examples, as in a softmax over the batch, from cancelling."""
    outputs = outputs.clone().requires_grad_()
    with seeded(0, CPU), torch.enable_grad(), ClassMeans(counts_ignored=True):
        losses = loss.written(outputs.clone(), targets.clone()).flatten()
        return torch.autograd.grad((losses * torch.linspace(1, 2, len(losses))).sum(), outputs)[0]


def _outputs(model: nn.Module, x: Tensor) -> Tensor:
    """From the same buffers each time."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with seeded(0, CPU):
        outputs = model(x.clone())
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)
    return outputs


def differ(first: Tensor, second: Tensor) -> bool:
    finite = first.isfinite() & second.isfinite()
    first, second = first[finite], second[finite]
    return bool((first - second).norm() > 1e-5 * first.norm() + 1e-12)


def made_up_targets(like: Tensor, outputs: tuple[int, ...], trial: int, generator: torch.Generator) -> Tensor:
    """Two batches: of flags, of fractions, of whole numbers, or with columns of both of the first kinds."""
    shape = (2, _ROWS, *like.shape[1:])
    fractions, kind = torch.rand(shape, generator=generator), trial % 4
    flags = torch.randint(2, shape, generator=generator)
    classes = max(2, outputs[1 if trial // 8 % 2 and len(outputs) > 1 else -1] if len(outputs) > 1 else 2)
    if not like.is_floating_point():
        most = (2, classes, 3, max(classes, 10))[kind]
        return torch.randint(most, shape, generator=generator).to(like.dtype)
    mixed = torch.where(torch.rand(like.shape[1:], generator=generator) < 0.5, flags, fractions)
    signed = (2 * flags - 1) * (1 + (10 * fractions).floor())
    return (flags, fractions, mixed, signed)[kind].to(like.dtype)


def _made_up_inputs(like: Tensor, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    shape = (2, 4, *like.shape[1:])
    given = like[torch.arange(4) % len(like)]
    yield given, given.roll(1, 0)
    if like.is_floating_point():
        for scale in (1.0, 1000.0):
            inputs, others = torch.randn(shape, generator=generator).to(like.dtype)
            yield inputs, others * scale
        yield tuple(torch.rand(shape, generator=generator).to(like.dtype))
    else:
        yield given, torch.ones_like(given)
    for _ in range(2):
        yield tuple(torch.randint(2, shape, generator=generator).to(like.dtype))
