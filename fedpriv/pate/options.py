"""The `pate` settings."""

from dataclasses import dataclass

from fedpriv.core.checks import between, fraction

MAX_TEACHERS = 1_000_000
MAX_COUNTS = 10_000_000
"""Queries times classes: the length of one teacher's ballot."""


@dataclass(frozen=True)
class Options:
    teachers: int | None = None
    """`None`: each user is a teacher. With a number, each user is sent to one of them at random."""
    queries: int | None = None
    answers: int | None = None
    threshold: float | None = None
    """The share of all teachers that must agree."""
    threshold_noise: float = 2.0
    """Its standard deviation, as a multiple of that of the answers' noise."""
    student_epochs: int = 30
    student_lr: float = 0.003

    def __post_init__(self) -> None:
        between("pate.teachers", self.teachers, 2, MAX_TEACHERS)
        between("pate.queries", self.queries, 1, MAX_COUNTS)
        between("pate.answers", self.answers, 1, MAX_COUNTS)
        fraction("pate.threshold", self.threshold)
        between("pate.threshold_noise", self.threshold_noise, 0.01, 100)
        between("pate.student_epochs", self.student_epochs, 1, 100_000)
        between("pate.student_lr", self.student_lr, 1e-9, 1)
