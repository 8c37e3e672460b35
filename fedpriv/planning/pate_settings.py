"""The `pate.*` settings. conf/pate.yaml describes them and holds their defaults."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval

from fedpriv.core.bounds import Fraction
from fedpriv.core.defaults import defaults_of

MAX_TEACHERS = 1_000_000
MAX_COUNTS = 10_000_000
"""Queries times classes: the length of one teacher's vote vector."""

_DEFAULTS = defaults_of("pate")


@dataclass(frozen=True)
class PateSettings:
    teachers: Annotated[int, Interval(ge=2, le=MAX_TEACHERS)] | None = _DEFAULTS["teachers"]
    """With a number, each user is assigned to one of them at random."""
    queries: Annotated[int, Interval(ge=1, le=MAX_COUNTS)] | None = _DEFAULTS["queries"]
    answers: Annotated[int, Interval(ge=1, le=MAX_COUNTS)] | None = _DEFAULTS["answers"]
    threshold: Fraction | None = _DEFAULTS["threshold"]
    threshold_noise: Annotated[float, Interval(ge=0.01, le=100)] = _DEFAULTS["threshold_noise"]
    student_epochs: Annotated[int, Interval(ge=1, le=100_000)] = _DEFAULTS["student_epochs"]
    student_lr: Annotated[float, Interval(ge=1e-9, le=1)] = _DEFAULTS["student_lr"]
