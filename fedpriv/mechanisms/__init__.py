"""Samplers, and the mechanism that turns updates into a private estimate: codec → clipper → noise."""

from typing import TYPE_CHECKING

from fedpriv.core.parts import Registry

if TYPE_CHECKING:
    from fedpriv.mechanisms.clippers import ClipRule
    from fedpriv.mechanisms.codecs import Codec
    from fedpriv.mechanisms.noise import IntegerNoise, RealNoise
    from fedpriv.mechanisms.samplers import Sampler

SAMPLERS: "Registry[Sampler]" = Registry(
    "sampler",
    {
        "poisson": "fedpriv.mechanisms.samplers:Poisson",
        "fixed": "fedpriv.mechanisms.samplers:Fixed",
        "min_separation": "fedpriv.mechanisms.samplers:MinSeparation",
    },
)

CODECS: "Registry[Codec]" = Registry("codec", {"none": "fedpriv.mechanisms.codecs:Identity"})

CLIPS: "Registry[ClipRule]" = Registry(
    "clip",
    {
        "adaptive": "fedpriv.mechanisms.clippers:Adaptive",
        "fixed": "fedpriv.mechanisms.clippers:Fixed",
        "per_layer": "fedpriv.mechanisms.clippers:PerLayer",
        "none": "fedpriv.mechanisms.clippers:Fixed",
    },
)

NOISES: "Registry[RealNoise | IntegerNoise]" = Registry(
    "noise",
    {
        "gaussian": "fedpriv.mechanisms.noise:GaussianNoise",
        "skellam": "fedpriv.mechanisms.noise:SkellamNoise",
        "discrete_gaussian": "fedpriv.mechanisms.noise:DiscreteGaussianNoise",
    },
)
