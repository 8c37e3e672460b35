"""Ranges of settings, as types that pydantic enforces when `core.parts.parse` builds a component.

Any other range is `Annotated[int, Interval(ge=2, le=8)]`, and a choice is a `Literal`.
"""

from typing import Annotated

from annotated_types import Interval

LARGEST = 10**12  # products of a few settings stay within float32

Count = Annotated[int, Interval(ge=1, le=LARGEST)]
Whole = Annotated[int, Interval(ge=0, le=LARGEST)]
Positive = Annotated[float, Interval(ge=1 / LARGEST, le=LARGEST)]
NonNegative = Annotated[float, Interval(ge=0, le=LARGEST)]
Fraction = Annotated[float, Interval(gt=0, lt=1)]
FractionOrZero = Annotated[float, Interval(ge=0, lt=1)]
Seed = Annotated[int, Interval(ge=0, le=2**63)]
