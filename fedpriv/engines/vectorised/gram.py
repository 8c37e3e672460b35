"""Upper bounds on the norm of a sum of outer products, Σ gᵢ aᵢᵀ, from the Gram matrices of its factors.

The squared norm is Σ (aᵢ·aⱼ)(gᵢ·gⱼ). Its terms can cancel, and rounding could then make it far too small, so
a clip resting on it would fail. Every bound here therefore adds the worst case of the rounding. A float32 dot
product of n terms, summed in any order, is off by at most `rounding(n)`·|a|·|b|.
"""

import torch
from torch import Tensor

_UNIT = 2.0**-24
_TINY = torch.finfo(torch.float32).tiny
# A longer factor could overflow when a clip scales it up, even though its products are small or zero.
_LONGEST_FACTOR = 2.0**90


def rounding(terms: int) -> float:
    return terms * _UNIT / (1 - terms * _UNIT) if terms < 2**23 else float("inf")


def lengths(squared: Tensor) -> Tensor:
    """float64 lengths from float32 squared ones, with a floor that covers whatever underflowed."""
    return (squared.double() + 2 * _TINY / _UNIT).sqrt()


def inner(left: Tensor, right: Tensor) -> Tensor:
    """[..., n, m] dot products between rows. Ids, given as [..., n], stand for one-hot rows."""
    if left.is_floating_point():
        return left @ right.mT
    return (left[..., :, None] == right[..., None, :]).float()


def with_summing_error(squared: Tensor, mass: Tensor, terms: int | Tensor) -> Tensor:
    """Allows for the rounding of the float32 product that later adds the terms up. `mass` is Σ |aᵢ||gᵢ|."""
    return (squared.clamp(min=0).sqrt() + mass * (terms + 2) * _UNIT).square()


def precise_squared_norms(inputs: Tensor, gradients: Tensor, terms: int | Tensor) -> Tensor:
    """[...] from inputs [..., n, in] (or ids [..., n]) and gradients [..., n, out], in float64.

    Infinite where float32 could not safely scale the factors and multiply them out.
    """
    inputs, gradients = inputs.double() if inputs.is_floating_point() else inputs, gradients.double()
    products, of_inputs = inner(gradients, gradients), inner(inputs, inputs)
    longest = torch.maximum(*(each.diagonal(dim1=-2, dim2=-1) for each in (products, of_inputs)))
    products.mul_(of_inputs)
    mass = products.diagonal(dim1=-2, dim2=-1).sqrt().sum(-1)
    depth = inputs.shape[-1] + gradients.shape[-1] + 2 * gradients.shape[-2]
    bounds = with_summing_error(products.sum(-1).sum(-1) + depth * 2.0**-52 * mass.square(), mass, terms)
    return bounds.masked_fill((longest.double() > _LONGEST_FACTOR**2).any(-1), torch.inf)
