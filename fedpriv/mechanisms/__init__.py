"""Samplers, and the mechanism that turns updates into a private estimate: codec → clipper → noise."""

from typing import TYPE_CHECKING

from fedpriv.core.components import Registry

if TYPE_CHECKING:
    from fedpriv.mechanisms.clipping import ClipRule
    from fedpriv.mechanisms.noise.distributions import Noise
    from fedpriv.mechanisms.noise.spending import Even
    from fedpriv.mechanisms.samplers import Sampler

SAMPLERS: "Registry[Sampler]" = Registry(
    "sampler",
    {
        "poisson": "fedpriv.mechanisms.samplers:Poisson",
        "fixed": "fedpriv.mechanisms.samplers:Fixed",
        "min_separation": "fedpriv.mechanisms.samplers:MinSeparation",
    },
)

CLIPS: "Registry[ClipRule]" = Registry(
    "clip",
    {
        "adaptive": "fedpriv.mechanisms.clipping:Adaptive",
        "fixed": "fedpriv.mechanisms.clipping:Fixed",
        "per_layer": "fedpriv.mechanisms.clipping:PerLayer",
        "none": "fedpriv.mechanisms.clipping:Fixed",
    },
)

NOISES: "Registry[Noise]" = Registry(
    "noise",
    {
        "gaussian": "fedpriv.mechanisms.noise.distributions:GaussianNoise",
        "laplace": "fedpriv.mechanisms.noise.distributions:LaplaceNoise",
        "blt": "fedpriv.mechanisms.noise.correlated:Blt",
        "skellam": "fedpriv.mechanisms.noise.distributions:SkellamNoise",
        "discrete_gaussian": "fedpriv.mechanisms.noise.distributions:DiscreteGaussianNoise",
    },
)

SPENDINGS: "Registry[Even]" = Registry(
    "spending",
    {
        "even": "fedpriv.mechanisms.noise.spending:Even",
        "schedule": "fedpriv.mechanisms.noise.spending:Scheduled",
        "adaptive": "fedpriv.mechanisms.noise.spending:Adaptive",
    },
)
