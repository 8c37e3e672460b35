"""Codecs change the space in which updates are clipped, noised and sent."""

from typing import TYPE_CHECKING

from fedpriv.core.parts import Registry

if TYPE_CHECKING:
    from fedpriv.mechanisms.codecs.base import Codec

CODECS: "Registry[Codec]" = Registry("codec", {"none": f"{__name__}.base:Codec"})
