"""Refuses, before round one, a model that cannot be trained privately."""

import numpy as np
import torch
from torch import Tensor, nn

from fedpriv.core.errors import require
from fedpriv.models.base import Loss, explained
from fedpriv.models.copies import seeded, training_copy

Example = tuple[np.ndarray, np.ndarray]
"""A small batch of inputs and targets."""

_EXAMPLES = 3
_CPU = torch.device("cpu")


def made_up(example: Example, count: int) -> Example:
    """Inputs that differ even where the example's are all zeros, with the example's targets."""
    x, y = repeated(example, count)
    generator = np.random.default_rng(0)
    if np.issubdtype(x.dtype, np.floating):
        return generator.random(x.shape).astype(x.dtype), y
    return generator.integers(np.maximum(x.max(axis=0), 1) + 1, size=x.shape).astype(x.dtype), y


def repeated(example: Example, count: int) -> Example:
    x, y = (np.asarray(array) for array in example)
    rows = np.arange(count) % len(x)
    return x[rows], y[rows]


def check_model(model: nn.Module, loss: Loss, example: Example, *, dpsgd: bool) -> None:
    """Raises `InputError`, with the remedy. The model is left as it was."""
    require(len(example[0]) > 0, "There is no example to try the model on: give the clients some data.")
    _check_weights(model)
    model = training_copy(model, _CPU)
    _check_layers(model, dpsgd)
    before = _state(model)
    with torch.enable_grad():
        _check_step(model, loss, repeated(example, _EXAMPLES))
        varied = made_up(example, _EXAMPLES)
        usable = _runs(model, loss, varied)
        _check_state(before, _state(model))
        if dpsgd:
            _check_step(
                model, loss, repeated(example, 1), "DP-SGD needs a batch of one example to work too. "
            )
            _check_independence(model, loss, varied if usable else repeated(example, _EXAMPLES))


def _check_weights(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        require(
            not nn.parameter.is_lazy(parameter),
            f"The model's weight {name} has no shape yet: run the model once on an example first.",
        )
        require(
            not parameter.requires_grad or parameter.dtype == torch.float32,
            f"The model's weight {name} is {parameter.dtype}, and trainable weights must be float32: "
            "call model.float(), and set train.precision=bfloat16 for faster layers.",
        )
    require(
        any(p.requires_grad and p.numel() for p in model.parameters()),
        "The model has no trainable weights: set requires_grad=True on those that should learn.",
    )


def _check_layers(model: nn.Module, dpsgd: bool) -> None:
    for name, module in model.named_modules():
        layer = f"The model's layer {name or 'at the top'} ({type(module).__name__})"
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            require(
                not module.training and module.track_running_stats,
                f"{layer} is BatchNorm, whose statistics mix examples and would leave clients without noise: "
                "set convert_batchnorm=true, or use GroupNorm in its place.",
            )
        if dpsgd and isinstance(module, nn.Embedding | nn.EmbeddingBag):
            require(
                module.max_norm is None,
                f"{layer} rescales the rows that it looks up, which DP-SGD can neither clip nor noise: "
                "remove its max_norm.",
            )


def _losses(model: nn.Module, loss: Loss, batch: Example) -> Tensor:
    x, y = (torch.tensor(array) for array in batch)
    with seeded(0, _CPU):
        return loss(model(x), y)


def _runs(model: nn.Module, loss: Loss, batch: Example) -> bool:
    try:
        return bool(_losses(model, loss, batch).isfinite().all())
    except Exception:
        return False


def _check_step(model: nn.Module, loss: Loss, batch: Example, context: str = "") -> None:
    x, y = (torch.tensor(array) for array in batch)
    given = f"a batch of shape {tuple(x.shape)} and type {x.dtype}"
    trainable = [p for p in model.parameters() if p.requires_grad]
    with seeded(0, _CPU):
        with explained(f"{context}The model fails on {given}", "choose a model that fits the data"):
            outputs = model(x)
        shape = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        with explained(
            f"{context}The loss fails on the model's outputs, {shape}, and targets of shape {tuple(y.shape)}",
            "make the model return one tensor with an output for each class or target",
        ):
            losses = loss(outputs, y)
        require(
            isinstance(losses, Tensor) and losses.shape == (len(x),),
            f"{context}The loss must give one number for each example, shape ({len(x)},), "
            f"not {tuple(np.shape(losses))}: use reduction='none' and average over any other dimensions.",
        )
        require(
            losses.requires_grad,
            "The loss does not depend on the model's trainable weights: remove detach() or no_grad() from "
            "the forward pass, or unfreeze the layers that it uses.",
        )
        with explained(
            f"{context}The model's gradient cannot be computed",
            "look for an in-place operation in its forward pass",
        ):
            torch.autograd.grad(losses.sum(), trainable, allow_unused=True)


def _state(model: nn.Module) -> dict[str, Tensor]:
    """Copies of the buffers, the frozen weights and the tensors that modules hold as plain attributes."""
    state: dict[str, Tensor] = dict(model.named_buffers())
    state |= {name: p for name, p in model.named_parameters() if not p.requires_grad}
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and not value.requires_grad:
                state[f"{prefix}.{name}".lstrip(".")] = value
    return {name: tensor.detach().clone() for name, tensor in state.items()}


def _check_state(before: dict[str, Tensor], after: dict[str, Tensor]) -> None:
    for name, old in before.items():
        new = after.get(name)
        require(
            new is not None and torch.equal(old.to_dense().nan_to_num(), new.to_dense().nan_to_num()),
            f"Training changes the model's {name}, which is not a trainable weight, so it can be neither "
            "clipped nor noised: keep it constant (track_running_stats=False for a norm layer), "
            "or make it a parameter.",
        )


def _check_independence(model: nn.Module, loss: Loss, batch: Example) -> None:
    x, y = batch
    swapped = np.concatenate([x[:1], x[:1], x[2:]])
    first, second = (_losses(model, loss, (inputs, y)).detach()[::2] for inputs in (x, swapped))
    require(
        torch.allclose(first, second, rtol=1e-5, atol=1e-7, equal_nan=True),
        "One example's loss depends on the others in its batch, so DP-SGD cannot bound a record's influence: "
        "normalise within each example (GroupNorm, LayerNorm), and set batch_first=True on sequence layers.",
    )
