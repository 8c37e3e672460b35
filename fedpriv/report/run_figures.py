"""The figures of one run. Each is `None` where the run has nothing to show for it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from fedpriv.accounting.accounts import rounded_up
from fedpriv.report import figures
from fedpriv.report.figures import BLUE, COLOURS, GREEN, GREY, RED, figure
from fedpriv.report.page import is_share

Rows = Sequence[Mapping[str, Any]]

_MOST_POINTS = 400
_MOST_CLASSES = 20


def by_round(rows: Rows, key: str, label: str, colour: str, *, cap: float | None = None) -> Markup | None:
    rounds, values = _series(rows, key)
    if not len(rounds):
        return None

    def draw(axes: Any) -> None:
        axes.plot(*_thinned(rounds, values), color=colour, marker="o" if len(rounds) <= 25 else None)
        if cap is not None:
            axes.axhline(cap, color=GREY, linestyle="--", linewidth=1, label=f"budget, {cap:g}")
            axes.legend(loc="lower right")
        if is_share(key):
            figures.percent(axes.yaxis)
        elif key in ("epsilon", "clip_norm"):
            axes.set_ylim(0, 1.08 * max(values.max(), cap or 0) or 1)
        _rounds_axis(axes, label)

    return figure(draw, 3.7, 2.6)


def epsilon_delta(points: Sequence[tuple[float, float]], delta: float, spent: float) -> Markup | None:
    def draw(axes: Any) -> None:
        axes.plot(*zip(*points, strict=True), color=RED)
        if delta:
            axes.plot([delta], [spent], "o", color=RED, markersize=7, markeredgecolor="white")
            note = f"ε = {rounded_up(spent)}, δ = {delta:g}"
            axes.annotate(note, (delta, spent), (5, 7), textcoords="offset points")
        axes.set(xlabel="δ", ylabel="ε", ylim=(0, 1.1 * max(value for _, value in points) or 1))
        figures.log_scale(axes, "x")

    return figure(draw) if points else None


def signal_and_noise(rows: Rows) -> Markup | None:
    """Noise is independent of the signal, so the release's squared length is about the sum of theirs."""
    rounds, released = _series(rows, "estimate_norm")
    noise = _series([row for row in rows if "estimate_norm" in row], "noise_norm")[1]
    if not len(rounds) or len(noise) != len(rounds):
        return None

    def draw(axes: Any) -> None:
        if noise.any():
            signal = np.sqrt(np.maximum(_smoothed(released**2 - noise**2), 0))
            axes.plot(*_thinned(rounds, noise), color=RED, label="noise")
            axes.plot(*_thinned(rounds, signal), color=BLUE, label="signal, estimated")
        else:
            axes.plot(*_thinned(rounds, released), color=BLUE, label="average update")
        typical = _series(rows, "median_update_norm")
        if len(typical[0]):
            smooth = _thinned(typical[0], _smoothed(typical[1]))
            axes.plot(*smooth, color=GREY, linewidth=1.2, linestyle="--", label="median client")
        axes.set_ylim(bottom=0)
        axes.figure.legend(loc="outside upper center", ncols=3, columnspacing=1.2, handlelength=1.5)
        _rounds_axis(axes, "L2 norm")

    return figure(draw)


def partition(found: Mapping[str, Any]) -> Markup | None:
    if not found.get("counts"):
        return None
    counts = np.array(found["counts"])
    counts = counts[np.lexsort((-counts.max(1), counts.argmax(1)))]
    tops, edges = counts.cumsum(1), np.arange(len(counts) + 1)

    def draw(axes: Any) -> None:
        layers = [
            axes.stairs(top, edges, baseline=top - count, fill=True, color=colour, linewidth=0)
            for top, count, colour in zip(tops.T, counts.T, COLOURS, strict=False)
        ]
        axes.vlines(edges, 0, tops.max(), color="white", linewidth=0.6)
        axes.set(xlabel="clients, by commonest label", ylabel="examples", xticks=[], xlim=(0, len(counts)))
        axes.set_ylim(0, tops.max())
        axes.grid(False)
        names = [figures.short(name, 14) for name in found["labels"]]
        axes.figure.legend(layers, names, loc="outside right upper", fontsize=8, handlelength=0.8)

    return figure(draw)


def classes(found: Mapping[str, Any], overall: float | None) -> Markup | None:
    pairs = zip(found.get("accuracy", []), found.get("names", []), strict=False)
    scored = sorted((accuracy, name) for accuracy, name in pairs if accuracy is not None)[:_MOST_CLASSES]
    if not scored:
        return None

    def draw(axes: Any) -> None:
        values = [accuracy for accuracy, _ in scored]
        axes.barh(range(len(scored)), values, height=0.7, color=BLUE)
        axes.set_yticks(range(len(scored)), [figures.short(name, 18) for _, name in scored])
        if overall is not None:
            axes.axvline(overall, color=RED, linestyle="--", linewidth=1.2)
        axes.set(xlim=(0, 1), ylim=(len(scored) - 0.4, -0.6), xlabel="accuracy")
        axes.grid(False, axis="y")
        figures.percent(axes.xaxis)

    return figure(draw, height=max(2.9, 0.2 * len(scored)))


def clients(found: Mapping[str, Any]) -> Markup | None:
    def draw(axes: Any) -> None:
        share = is_share(found["score"])
        axes.stairs(*np.histogram(found["values"], 20, (0, 1) if share else None), fill=True, color=GREEN)
        axes.axvline(np.median(found["values"]), color=RED, linestyle="--", linewidth=1.2)
        axes.set(xlabel=found["score"], ylabel="clients")
        figures.whole_numbers(axes.yaxis)
        if share:
            figures.percent(axes.xaxis)

    return figure(draw) if found.get("values") else None


def _series(rows: Rows, key: str) -> tuple[np.ndarray, np.ndarray]:
    points = np.array([(row["round"], row[key]) for row in rows if row.get(key) is not None], float)
    points = points.reshape(-1, 2)
    rounds, values = points[np.isfinite(points[:, 1])].T
    return rounds, values


def _thinned(rounds: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    kept = np.linspace(0, len(rounds) - 1, min(len(rounds), _MOST_POINTS)).round().astype(int)
    return rounds[kept], values[kept]


def _smoothed(values: np.ndarray) -> np.ndarray:
    """A moving mean over a twentieth of the run."""
    reach, places = len(values) // 40, np.arange(len(values))
    low, high = np.maximum(places - reach, 0), np.minimum(places + reach + 1, len(values))
    sums = np.concatenate([[0], values.cumsum()])
    return (sums[high] - sums[low]) / (high - low)


def _rounds_axis(axes: Any, label: str) -> None:
    axes.set(xlabel="round", ylabel=label)
    axes.set_xlim(left=0)
    figures.whole_numbers(axes.xaxis)
