"""Samplers, and the mechanism that turns updates into a private estimate: codec → clipper → noise."""

from typing import TYPE_CHECKING

from fedpriv.core.parts import Registry

if TYPE_CHECKING:
    from fedpriv.mechanisms.clippers import ClipRule
    from fedpriv.mechanisms.noise import Noise
    from fedpriv.mechanisms.samplers import Sampler
    from fedpriv.mechanisms.spending import Even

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
        "adaptive": "fedpriv.mechanisms.clippers:Adaptive",
        "fixed": "fedpriv.mechanisms.clippers:Fixed",
        "per_layer": "fedpriv.mechanisms.clippers:PerLayer",
        "none": "fedpriv.mechanisms.clippers:Fixed",
    },
)

NOISES: "Registry[Noise]" = Registry(
    "noise",
    {
        "gaussian": "fedpriv.mechanisms.noise:GaussianNoise",
        "laplace": "fedpriv.mechanisms.noise:LaplaceNoise",
        "blt": "fedpriv.mechanisms.correlated:Blt",
        "skellam": "fedpriv.mechanisms.noise:SkellamNoise",
        "discrete_gaussian": "fedpriv.mechanisms.noise:DiscreteGaussianNoise",
    },
)

SPENDINGS: "Registry[Even]" = Registry(
    "spending",
    {
        "even": "fedpriv.mechanisms.spending:Even",
        "schedule": "fedpriv.mechanisms.spending:Scheduled",
        "adaptive": "fedpriv.mechanisms.spending:Adaptive",
    },
)
