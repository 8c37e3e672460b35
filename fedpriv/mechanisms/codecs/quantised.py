"""Uploads of a few bits a weight."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, cast

import numpy as np
from annotated_types import Interval

from fedpriv.accounting.events import Event
from fedpriv.core.capabilities import Capability, Need
from fedpriv.core.modular import reduced, signed
from fedpriv.mechanisms.bounded import Bounded
from fedpriv.mechanisms.codecs.base import Codec
from fedpriv.mechanisms.codecs.recoding import Rotation
from fedpriv.mechanisms.encodings import Floats
from fedpriv.mechanisms.noise.distributions import NoiseContext
from fedpriv.mechanisms.noise.server_noise import ServerNoise
from fedpriv.mechanisms.trust_models import Sent, Streams, TrustedServer, TrustModel
from fedpriv.secagg.base import Answer, Exchange, Question, Summation, SumTerms, Vectors
from fedpriv.secagg.protocol import masks

_FITTING_TRIES = 32


@dataclass(frozen=True)
class Quantised(Codec):
    """Rotates the bounded vector at random, and rounds it at random to 2^bits − 1 levels. A vector that rounding
    would lengthen past its bound is shortened until it fits, so the sensitivity is exactly what it was."""

    bits: Annotated[int, Interval(ge=2, le=8)] = 3

    def needs(self) -> Iterable[Need]:
        yield Need(
            Capability.UNDIVIDED_NOISE,
            "privacy={privacy} already rounds to integers: use codec=none, and lower secagg.bits.",
        )
        refusal = (
            "codec=quantised spreads its levels over the clip norm of whole updates: use privacy=central, local "
            "or none with clip=fixed, or codec=projection."
        )
        yield from (Need(Capability.UPDATE_CLIPPING, refusal), Need(Capability.BOUNDED_NORM, refusal))
        yield Need(
            Capability.L2_SENSITIVITY | Capability.LOCAL_NOISE | Capability.UNPROTECTED,
            "codec=quantised keeps the L2 norm and not the L1 norm that noise={noise} rests on: use noise=gaussian.",
        )

    def placed(self, trust_model: TrustModel, context: NoiseContext) -> TrustModel:
        most = context.sampler.largest_cohort(context.schedule)
        # A wrap before the noise is added would let one user move the sum by the whole modulus.
        modulus_bits = (most * _top_level(self.bits)).bit_length() + 1
        floats = replace(cast(TrustedServer, trust_model), encoding=Floats())
        return FewBits(floats, self.bits, modulus_bits, trust_model.bits is None)

    def summed(self, summation: Summation, trust_model: TrustModel) -> Summation:
        in_clear = cast(FewBits, trust_model).in_clear
        return PackedSum(summation.terms, self.bits, trust_model.sent_norm) if in_clear else summation


def _top_level(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def round_to_fit(rows: np.ndarray, dither: np.ndarray, top: int, limit: float) -> np.ndarray:
    """Integers up to `top` in size, in rows of norm up to `limit`. `dither` is uniform on [0, 1)."""
    fitted, pending = np.zeros(rows.shape, np.int8), np.arange(len(rows))
    for _ in range(_FITTING_TRIES):
        levels = np.floor(rows + dither).clip(-top, top)
        norms = np.sqrt(np.einsum("kd,kd->k", levels, levels, dtype=np.float64))
        fits = norms <= limit
        fitted[pending[fits]] = levels[fits]
        if fits.all():
            break
        shrink = (0.99 * limit / norms[~fits, None]).astype(rows.dtype)
        rows, dither, pending = rows[~fits] * shrink, dither[~fits], pending[~fits]
    return fitted


@dataclass(frozen=True)
class FewBits:
    """A trust model whose float vectors, with any local noise already in them, are rounded to few levels."""

    floats: TrustModel
    level_bits: int
    bits: int
    """Of a modulus in which the cohort's sum cannot wrap."""
    in_clear: bool

    too_coarse = False

    @property
    def client_event(self) -> Event | None:
        return self.floats.client_event

    @property
    def server_noise(self) -> ServerNoise | None:
        return self.floats.server_noise

    @property
    def length(self) -> int:
        return Rotation.padded(self.floats.length)

    @property
    def sent_norm(self) -> float:
        """The top level lies this many standard deviations out, which weighs saturation against rounding."""
        deviations = 0.5 + 0.5 * self.level_bits
        return math.sqrt(self.length) * _top_level(self.level_bits) / deviations

    def sum_noise_std(self, cohort: int) -> float:
        return self.floats.sum_noise_std(cohort)

    def send(self, bounded: Bounded, clients: np.ndarray, streams: Streams, summed: bool) -> Iterator[Sent]:
        rotation, top = Rotation(self.floats.length, streams.public), _top_level(self.level_bits)
        for sent in self.floats.send(bounded, clients, streams, False):
            # The bound holds for any dither, so it need not be secret.
            generators = (streams.public.child("dither", client).generator() for client in sent.clients)
            dither = np.stack([generator.random(self.length, np.float32) for generator in generators])
            levels = round_to_fit(rotation.forward(sent.values) * self._steps, dither, top, self.sent_norm)
            yield replace(sent, values=levels.sum(0, dtype=np.int64) if summed else levels)

    def read(self, total: np.ndarray, streams: Streams) -> np.ndarray:
        return Rotation(self.floats.length, streams.public).back(signed(total, self.bits) / self._steps)

    @property
    def _steps(self) -> float:
        """Levels per clip norm."""
        return self.sent_norm / self.floats.sent_norm


@dataclass(frozen=True)
class PackedSum:
    """Without secure aggregation a client needs no room for the others' sum, and sends `level_bits` a number."""

    terms: SumTerms
    level_bits: int
    sent_norm: float
    vector_stage = "train"
    stages = (vector_stage,)

    def answer(self, question: Question, vectors: Vectors) -> Answer:
        messages = {
            client: masks.pack(row.view(np.uint8), self.level_bits)
            for some, rows in vectors(False)
            for client, row in zip(some.tolist(), rows, strict=True)
        }
        return Answer(question.clients, personal=messages)

    def collect(self, cohort: np.ndarray, context: bytes, exchange: Exchange) -> np.ndarray | None:
        total, awaited = np.zeros(self.terms.length, np.int64), set(cohort.tolist())
        for answer in exchange(self.vector_stage, cohort, {}):
            for client, message in answer.personal.items():
                if client in awaited and (levels := self._levels(message)) is not None:
                    awaited.remove(client)
                    total += levels
        assert self.terms.bits is not None
        return reduced(total, self.terms.bits)

    def _levels(self, message: bytes) -> np.ndarray | None:
        """`None` for what no honest client could have sent."""
        if len(message) != masks.packed_size(self.terms.length, self.level_bits):
            return None
        residues = np.zeros(self.terms.length, np.uint8)
        masks.add_packed(residues, message, self.level_bits)
        levels = signed(residues, self.level_bits)
        honest = math.sqrt(levels @ levels) <= self.sent_norm and levels.min() >= -_top_level(self.level_bits)
        return levels if honest else None
