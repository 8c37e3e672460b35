"""Standard normal noise from cryptographic bits, by the Box–Muller transform on the training device.

DP-SGD draws a number for every weight at every step of every client, and numpy's own sampler would take
most of the round. Each radius gets 63 bits, which carries the tails beyond 9 standard deviations.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

# The 64-bit words that are transformed at a time on a CPU, so that every pass stays in the cache.
_CHUNK_WORDS = 2**17


def standard_normals(
    generators: Sequence[np.random.Generator], count: int, device: torch.device
) -> torch.Tensor:
    """float32 [generators, count]. Each row depends on its own generator alone."""
    import torch

    quads = -(-count // 4)
    noise = torch.empty(len(generators), 2, 2 * quads, device=device)
    most = max(1, _CHUNK_WORDS // (3 * quads) if device.type == "cpu" else len(generators))
    for first in range(0, len(generators), most):
        drawn = [
            generator.bit_generator.random_raw(3 * quads) for generator in generators[first : first + most]
        ]
        bits = np.stack(drawn) if len(drawn) > 1 else drawn[0][None]
        words = torch.from_numpy(bits.view(np.int64)).to(device, non_blocking=True)
        uniform = words[:, : 2 * quads].float().abs_().add_(0.5).mul_(2.0**-63)
        radius = uniform.log_().mul_(-2.0).sqrt_()
        angle = words[:, 2 * quads :].view(torch.int32).float().mul_(math.pi * 2.0**-31)
        torch.mul(radius, angle.cos(), out=noise[first : first + most, 0])
        torch.mul(radius, angle.sin_(), out=noise[first : first + most, 1])
    return noise.flatten(1)[:, :count]
