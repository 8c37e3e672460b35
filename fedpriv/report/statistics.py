"""The page of `fedpriv stats`. All that it shows was released with noise."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from fedpriv.accounting.accounts import Guarantee
from fedpriv.data.statistics.findings import interval_text, number_text, summary, value_text
from fedpriv.report import figures
from fedpriv.report.page import REPORT, write_page

_MOST_PLOTS = 60
_MOST_BARS = 10


def write_statistics_report(
    folder: Path, findings: dict[str, Any], guarantees: Sequence[Guarantee], notes: Sequence[str] = ()
) -> Path:
    """Write `report.html` in `folder`. The page is meant to be handed out, so `notes` must quote no record."""
    variables = findings["variables"]
    numbers = [variable for variable in variables if "histogram" in variable]
    drawn = [variable for variable in variables if "histogram" in variable or variable.get("values")]
    return write_page(
        Path(folder) / REPORT,
        "statistics.html",
        name=Path(folder).resolve().name,
        findings=findings,
        guarantees=guarantees,
        exceptions=list(dict.fromkeys(line for one in guarantees for line in one.not_covered)),
        notes=notes,
        numbers=numbers,
        others=[variable for variable in variables if "histogram" not in variable],
        plots=[(variable, _plot(variable)) for variable in drawn[:_MOST_PLOTS]],
        undrawn=max(len(drawn) - _MOST_PLOTS, 0),
        most_bars=_MOST_BARS,
        interval=interval_text,
        number=number_text,
        summary=summary,
    )


def _plot(variable: dict[str, Any]) -> Markup | None:
    draw = _histogram if "histogram" in variable else _frequent_values
    return figures.figure(lambda axes: draw(axes, variable), 3.7, 2.5)


def _bars(shares: Sequence[dict[str, float]]) -> tuple[np.ndarray, np.ndarray]:
    """Heights, and how far each interval reaches below and above."""
    value, low, high = (np.array([share[key] for share in shares]) for key in ("value", "low", "high"))
    return value, np.array([value - low, high - value])


def _histogram(axes: Any, variable: dict[str, Any]) -> None:
    """The grey bars at the ends are what lies outside the range."""
    bins = variable["histogram"]
    start, width = bins[1]["low"], bins[1]["high"] - bins[1]["low"]
    single = variable["whole"] and width == 1
    middles = start + width * (np.arange(len(bins)) - (1 if single else 0.5))
    heights, errors = _bars([one["share"] for one in bins])
    colours = [figures.COLOURS[-1], *[figures.BLUE] * (len(bins) - 2), figures.COLOURS[-1]]
    whiskers = {"ecolor": figures.INK, "elinewidth": 0.8}
    axes.bar(middles, heights, 0.9 * width, yerr=errors, color=colours, error_kw=whiskers)
    if single:
        axes.set_xticks(middles[1 : -1 : -(-(len(bins) - 2) // 6)])
    else:
        axes.locator_params("x", nbins=3 if variable["kind"] == "date" else 4)
    axes.xaxis.set_major_formatter(lambda value, _: number_text(variable, value))
    axes.grid(False, axis="x")
    figures.percent(axes.yaxis)


def _frequent_values(axes: Any, variable: dict[str, Any]) -> None:
    values = variable["values"][:_MOST_BARS]
    names = [value_text(value) if value["value"] is None else value["value"] for value in values]
    heights, errors = _bars([*(value["share"] for value in values), variable["other"]])
    colours = [figures.SKY if value["value"] is None else figures.BLUE for value in values]
    whiskers = {"ecolor": figures.INK, "elinewidth": 0.8}
    places = np.arange(len(heights))
    axes.barh(places, heights, 0.7, xerr=errors, color=[*colours, figures.COLOURS[-1]], error_kw=whiskers)
    axes.set_yticks(places, [*(figures.short(name, 20) for name in names), "(rarer values)"])
    axes.set_ylim(max(len(places), 5) - 0.4, -0.6)
    axes.locator_params("x", nbins=4)
    axes.grid(False, axis="y")
    figures.percent(axes.xaxis)
