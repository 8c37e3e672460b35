"""The statistics of an audit: what an attack's success says about ε, and what ε says about any attack."""

import math
from collections.abc import Callable

import numpy as np
from scipy import optimize, special, stats

CONFIDENCE = 0.95
_LARGEST_SHIFT = 1e3  # standard deviations; an estimate beyond this is infinite


def one_run_p_value(canaries: int, guesses: int, correct: int, epsilon: float, delta: float) -> float:
    """At most the chance of so many correct guesses under (ε, δ)-DP (Steinke, Nasr and Jagielski 2023).

    Each canary must have been included by its own fair coin.
    """
    if not correct:
        return 1.0
    chances = stats.binom.pmf(np.arange(guesses + 1), guesses, special.expit(epsilon))
    nearly = np.cumsum(chances[correct - 1 :: -1]) / np.arange(1, correct + 1)
    return min(1.0, float(chances[correct:].sum() + 2 * canaries * delta * nearly.max()))


def one_run_bound(
    canaries: int, guesses: int, correct: int, delta: float, significance: float = 1 - CONFIDENCE
) -> float:
    """The largest ε that these guesses refute."""
    return _root(lambda epsilon: one_run_p_value(canaries, guesses, correct, epsilon, delta) - significance)


def gaussian_epsilon(shift: float, delta: float) -> float:
    """The exact ε between two normal distributions of one variance, `shift` standard deviations apart."""
    if shift <= 0:
        return 0.0
    if shift > _LARGEST_SHIFT:
        return math.inf

    def slack(epsilon: float) -> float:
        tails = special.log_ndtr([shift / 2 - epsilon / shift, -shift / 2 - epsilon / shift])
        return delta - (math.exp(tails[0]) - math.exp(epsilon + tails[1]))

    return _root(slack)


def allowed_rate(false_positives: np.ndarray, epsilon: float, delta: float) -> np.ndarray:
    """The highest true-positive rate that (ε, δ)-DP leaves to any test (Kairouz, Oh and Viswanath 2015)."""
    odds = math.exp(min(epsilon, 100))
    return np.minimum(odds * false_positives + delta, 1 - (1 - delta - false_positives) / odds).clip(0, 1)


def rate_interval(hits: np.ndarray, trials: int, significance: float) -> tuple[np.ndarray, np.ndarray]:
    """Clopper and Pearson's limits. Each fails with probability `significance`."""
    low = stats.beta.ppf(significance, np.maximum(hits, 1), trials - hits + 1)
    high = stats.beta.isf(significance, hits + 1, np.maximum(trials - hits, 1))
    return np.where(hits > 0, low, 0.0), np.where(hits < trials, high, 1.0)


def _root(rising: Callable[[float], float]) -> float:
    """Where a rising function of ε ≥ 0 passes zero."""
    if rising(0.0) >= 0:
        return 0.0
    high = 1.0
    while rising(high) < 0:
        high *= 2
    return float(optimize.brentq(rising, 0.0, high, xtol=1e-7))
