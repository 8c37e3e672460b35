"""Intervals over seeds, and paired tests between arms."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from fedpriv.experiments.results import ArmResult, Results

CONFIDENCE = 0.95
LEVEL = 0.05


@dataclass(frozen=True)
class Estimate:
    """A mean with Student's 95% interval, which one value does not give."""

    count: int
    mean: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class PairedTest:
    """Of `first` minus `second`, on the seeds that both finished. Undefined where every seed differs alike."""

    first: ArmResult
    second: ArmResult
    difference: Estimate
    t: float | None = None
    p: float | None = None
    effect: float | None = None
    """Cohen's d for pairs: the mean difference over the differences' standard deviation."""
    p_holm: float | None = None

    @property
    def significant(self) -> bool:
        return self.p_holm is not None and self.p_holm < LEVEL

    @property
    def mixes_units(self) -> bool:
        units = {arm.guarantee["unit"] for arm in (self.first, self.second) if arm.guarantee}
        return len(units) > 1


def estimate(values: Iterable[float]) -> Estimate:
    sample = np.fromiter(values, float)
    mean = float(sample.mean())
    if len(sample) < 2:
        return Estimate(len(sample), mean, None, None)
    reach = float(
        stats.t.ppf((1 + CONFIDENCE) / 2, len(sample) - 1) * sample.std(ddof=1) / len(sample) ** 0.5
    )
    return Estimate(len(sample), mean, mean - reach, mean + reach)


def arm_estimate(arm: ArmResult, results: Results) -> Estimate:
    """Of the metric that the comparison is about."""
    return estimate(arm.scores(results.score).values())


def paired_tests(results: Results) -> list[PairedTest]:
    """Every two arms that differ in one swept key, corrected as one family."""
    pairs: dict[frozenset[str | None], PairedTest] = {}
    for first, second in itertools.combinations(results.arms, 2):
        names = frozenset((first.name, second.name))
        one_apart = sum(first.labels[key] != second.labels[key] for key in results.keys) == 1
        if one_apart and len(names) == 2 and names not in pairs:
            test = paired_test(first, second, results.score)
            pairs |= {names: test} if test else {}
    adjusted = iter(holm([test.p for test in pairs.values() if test.p is not None]))
    return [t if t.p is None else dataclasses.replace(t, p_holm=next(adjusted)) for t in pairs.values()]


def paired_test(first: ArmResult, second: ArmResult, score: str) -> PairedTest | None:
    ours, theirs = first.scores(score), second.scores(score)
    a, b = (np.array([scores[seed] for seed in ours if seed in theirs]) for scores in (ours, theirs))
    if not len(a):
        return None
    if np.ptp(a - b) <= 1e-12 * np.abs(a).max():
        return PairedTest(first, second, estimate(a - b))
    found, effect = stats.ttest_rel(a, b), np.mean(a - b) / np.std(a - b, ddof=1)
    return PairedTest(
        first, second, estimate(a - b), float(found.statistic), float(found.pvalue), float(effect)
    )


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down correction, which holds however the tests depend on each other."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()
