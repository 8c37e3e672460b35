"""Models in float64, bfloat16 or float16. They train in float32, and are handed back in their own types."""

import itertools
import warnings

import torch
from torch import Tensor, nn


def in_float32(model: nn.Module) -> nn.Module:
    """Converts `model` in place, unless all its trainable weights are float32 already."""
    types = {each.dtype for each in model.parameters() if each.requires_grad and each.is_floating_point()}
    if others := sorted(map(str, types - {torch.float32})):
        warnings.warn(
            f"The model's {' and '.join(others)} weights are trained in float32, which clipping and noise need. "
            "Call model.float() first to say so yourself; train.precision=bfloat16 gives faster layers.",
            stacklevel=2,
        )
        model.float()
    return model


def in_types_of(given: nn.Module, trained: nn.Module) -> nn.Module:
    """Converts `trained` in place. What training left alone gets back every digit."""
    originals = _tensors(given)
    for name, tensor in _tensors(trained).items():
        original = originals.get(name)
        if original is not None and original.dtype != tensor.dtype:
            original = original.detach().to(tensor.device, copy=True)
            unchanged = torch.equal(original.to(tensor.dtype), tensor)
            tensor.data = original if unchanged else tensor.data.to(original.dtype)
    return trained


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))
