"""Converts BatchNorm, whose running statistics would leave a client without noise, to GroupNorm."""

import copy

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedpriv.core.errors import require
from fedpriv.models.copies import copied

_MOST_GROUPS = 32
_LEAST_GROUP_SIZE = 4
"""After a dense layer a channel is one number, and normalising a group of one or two erases it."""


def group_norm(channels: int, eps: float = 1e-5, affine: bool = True) -> nn.GroupNorm:
    most = max(1, min(_MOST_GROUPS, channels // _LEAST_GROUP_SIZE))
    return nn.GroupNorm(max(g for g in range(1, most + 1) if channels % g == 0), channels, eps, affine)


def replace_batchnorm(model: nn.Module) -> nn.Module:
    """A copy of `model` with GroupNorm for each BatchNorm. Scales and shifts are kept, frozen or not."""
    replacements = {
        id(layer): _converted(layer) for layer in model.modules() if isinstance(layer, _BatchNorm)
    }
    return copied(model, replacements)


def _converted(layer: _BatchNorm) -> nn.Module:
    require(layer.num_features > 0, "A lazy BatchNorm has no size yet: run the model on one batch first.")
    require(
        type(layer).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward),
        f"{type(layer).__name__} does more than BatchNorm and is not converted: use nn.GroupNorm there.",
    )
    norm = group_norm(layer.num_features, layer.eps, layer.affine).train(layer.training)
    if layer.affine:
        norm.weight, norm.bias = copy.deepcopy((layer.weight, layer.bias))
    return norm
