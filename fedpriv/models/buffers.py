"""The tensors that training changes without a gradient: running statistics, and what follows from the weights.

A model carries marks that say which it has, so that `Layout` and the engines agree wherever it is copied to.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from fedpriv.core.vectors import CLIENT_COUNT, DERIVED
from fedpriv.models.copies import has_fixed_statistics, jittered, seeded, training_copy

_SETTLING_PASSES = 15
"""As many power iterations as torch's spectral norm starts with."""


def held_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The buffers, the frozen weights and the tensors that modules hold as plain attributes."""
    held: dict[str, Tensor] = dict(model.named_buffers())
    held |= {name: p for name, p in model.named_parameters() if not p.requires_grad}
    for prefix, module in model.named_modules():
        held |= {
            f"{prefix}.{name}".lstrip("."): v for name, v in vars(module).items() if isinstance(v, Tensor)
        }
    return held


def assign(model: nn.Module, name: str, value: Tensor) -> None:
    """Sets one of those to a copy of `value`."""
    path, _, own = name.rpartition(".")
    module = model.get_submodule(path)
    held = getattr(module, own)
    value = value.detach().to(held.device, copy=True)
    if isinstance(held, nn.Parameter):
        held.data = value
    else:
        setattr(module, own, value)


def uses_batch_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None)


def unmark(model: nn.Module) -> nn.Module:
    vars(model).pop(DERIVED, None)
    for layer in model.modules():
        if isinstance(layer, _NormBase) and CLIENT_COUNT in layer._buffers:
            delattr(layer, CLIENT_COUNT)
    return model


def average_statistics(model: nn.Module) -> None:
    """Makes the running statistics that training changes part of the vector that clients send."""
    if not any(isinstance(layer, _NormBase) for layer in model.modules()):
        return
    in_training = dict(training_copy(model, torch.device("cpu")).named_modules())
    for name, layer in model.named_modules():
        tracks = isinstance(layer, _NormBase) and layer.running_mean is not None
        if tracks and in_training[name].training and not has_fixed_statistics(layer, model):
            layer.register_buffer(CLIENT_COUNT, torch.zeros(()), persistent=False)


@dataclass(frozen=True)
class DerivedTensors:
    """Tensors that a forward pass works out from the weights alone, such as spectral norm's singular vectors.

    They are never sent. Whoever is given new weights works them out again, on an input that is no one's.
    """

    first: dict[str, Tensor]
    first_weights: list[Tensor]
    blank: Tensor

    @classmethod
    def find(cls, model: nn.Module, names: list[str], batches: list[Tensor]) -> "DerivedTensors":
        """Those of `names` that are the same after any of `batches`, and differ for other weights."""

        def after(x: Tensor) -> dict[str, Tensor]:
            own = training_copy(model, x.device)
            with seeded(0, x.device), torch.no_grad():
                own(x.clone())
            return held_tensors(own)

        blank = torch.ones_like(batches[0][:2])
        usual, on_data = after(blank), [after(x) for x in batches]
        with jittered(model):
            moved = after(blank)
        held = held_tensors(model)
        first = {
            name: held[name].detach().clone()
            for name in names
            if all(torch.equal(usual[name], other[name]) for other in on_data)
            and not torch.equal(usual[name], moved[name])
        }
        return cls(first, [each.detach().clone() for each in model.parameters() if each.requires_grad], blank)

    @torch.no_grad()
    def __call__(self, model: nn.Module) -> None:
        """Brings them into line with the model's weights. With the first weights, they are as they were given."""
        for name, value in self.first.items():
            assign(model, name, value)
        weights = [each for each in model.parameters() if each.requires_grad]
        if all(torch.equal(now.cpu(), then) for now, then in zip(weights, self.first_weights, strict=True)):
            return
        device = weights[0].device
        own = training_copy(model, device)
        with seeded(0, device):
            for _ in range(_SETTLING_PASSES):
                own(self.blank.to(device, copy=True))
        settled = held_tensors(own)
        for name in self.first:
            assign(model, name, settled[name])
