"""`audit.json` and its page."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.audit import bounds, stored
from fedpriv.report import figures
from fedpriv.report.figures import BLUE, GREEN, GREY, INK, RED, Draw, figure
from fedpriv.report.page import REPORT, settings_rows, write_file, write_page
from fedpriv.runs.folder import DIAGNOSTICS_PAGE

OBSERVERS = {"final_model": "Sees the final model", "every_round": "Sees every round", "server": "The server"}
TESTS = {"loss_threshold": "Loss threshold", "reference_model": "Reference model"}
VIEWS = {
    "original": "Original",
    "none": "No protection",
    "clipping": "Clipping only",
    "secure_aggregation": "Secure aggregation",
    "local_dp": "Local DP",
}
TWINS = {"without_dp": "Without DP", "with_dp": "With DP"}

_TEMPLATE = Path(__file__).parent / "templates" / "audit.html"

Findings = Mapping[str, Any]


def write_audit(folder: Path, findings: Findings, pictures: Mapping[str, np.ndarray]) -> Path:
    """An audit of the user's own files is its owner's alone, and private pictures are kept out of any export."""
    private = findings["private_data"]
    text = json.dumps(findings, indent=1, ensure_ascii=False, allow_nan=False)
    write_file(folder / stored.FINDINGS, text, private=private)
    if pictures and findings["private_held_out"]:
        _write_page(folder / DIAGNOSTICS_PAGE, findings, pictures, private=True)
        pictures = {}
    return _write_page(folder / REPORT, findings, pictures, private=private)


def _write_page(path: Path, findings: Findings, pictures: Mapping[str, np.ndarray], *, private: bool) -> Path:
    canaries, membership, memory = (
        findings.get(key, {}) for key in ("canaries", "membership", "memorisation")
    )
    curves = {unit: found for unit in ("record", "user") if "members" in (found := membership.get(unit, {}))}
    return write_page(
        path,
        _TEMPLATE.read_text(encoding="utf-8"),
        private=private,
        audit=findings,
        observers=OBSERVERS,
        tests=TESTS,
        twins=TWINS,
        rows=settings_rows(findings["settings"]),
        bounds_figure=canaries.get("observers") and figure(epsilons(canaries["observers"]), 9.6, 2.3),
        roc_figures={unit: figure(roc(found), 4.8, 3.6) for unit, found in curves.items()},
        pictures_figure=pictures and figure(mosaic(pictures, findings["inversion"]), 9.6, 4.6),
        exposure_figure="most_bits" in memory and figure(exposure(memory), 9.6, 3.0),
    )


def epsilons(observers: Findings) -> Draw:
    marks = (
        ("epsilon_lower", "lower bound", ">", RED),
        ("epsilon_estimate", "estimate", "o", BLUE),
        ("epsilon_upper", "proven upper bound", "<", INK),
    )

    def draw(axes: Any) -> None:
        bounded = [
            found[key] or 0 for found in observers.values() for key in ("epsilon_lower", "epsilon_upper")
        ]
        for key, label, marker, colour in marks:
            points = [(f[key], row) for row, f in enumerate(observers.values()) if f[key] is not None]
            # An estimate can be astronomical where nothing is protected. The table has it.
            if points := [point for point in points if point[0] <= 4 * max(*bounded, 1)]:
                style = {"color": colour, "markersize": 9, "label": label, "clip_on": False}
                axes.plot(*zip(*points, strict=True), marker, **style)
        axes.set_yticks(range(len(observers)), [OBSERVERS[name] for name in observers])
        axes.set(xlabel="ε", xlim=(0, None), ylim=(len(observers) - 0.5, -0.5))
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)

    return draw


def roc(found: Findings) -> Draw:
    def draw(axes: Any) -> None:
        least = min(0.01, max(0.001, 1 / found["non_members"]))
        rates = np.geomspace(least, 1, 200)
        if allowed := found["allowed"]:
            most = bounds.allowed_rate(rates, allowed["epsilon"], allowed["delta"])
            axes.plot(rates, most, color=INK, linewidth=1.2, label="the most that ε allows")
            axes.fill_between(rates, most, 1, color=GREY, alpha=0.12, linewidth=0)
        axes.plot(rates, rates, color=GREY, linestyle="--", linewidth=1, label="chance")
        for (name, label), colour in zip(TESTS.items(), (BLUE, RED), strict=True):
            axes.plot(
                found[name]["fpr"],
                np.maximum(found[name]["tpr"], least / 2),
                color=colour,
                label=label.lower(),
            )
        axes.set(
            xlim=(least, 1), ylim=(least, 1.05), xlabel="false-positive rate", ylabel="true-positive rate"
        )
        for which in "xy":
            figures.log_scale(axes, which)
            figures.percent(getattr(axes, f"{which}axis"))
        axes.legend(loc="lower right")

    return draw


def mosaic(pictures: Mapping[str, np.ndarray], found: Findings) -> Draw:
    """A column for each protection, and a row for each picture."""

    def draw(axes: Any) -> None:
        count, _, height, width = pictures["original"].shape
        pitch, tall, labels = 1.7, height / width, []
        for column, (name, label) in enumerate(VIEWS.items()):
            for row, picture in enumerate(pictures[name].clip(0, 1)):
                left, top = column * pitch - 0.5, row * (tall + 0.06)
                colours = np.broadcast_to(picture.transpose(1, 2, 0), (height, width, 3))
                axes.imshow(colours, extent=(left, left + 1, top + tall, top), interpolation="none")
            similarity = found["similarity"].get(name)
            labels.append(label + ("\n" if similarity is None else f"\nsimilarity {similarity:.2f}"))
        axes.set(xlim=(-0.8, (len(VIEWS) - 1) * pitch + 0.8), ylim=(count * (tall + 0.06), -0.05), yticks=[])
        axes.set_xticks(np.arange(len(VIEWS)) * pitch, labels)
        axes.tick_params(length=0, labeltop=True, labelbottom=False, labelcolor=INK)
        axes.grid(False)
        axes.set_frame_on(False)

    return draw


def exposure(found: Findings) -> Draw:
    def draw(axes: Any) -> None:
        for (name, label), colour, offset in zip(TWINS.items(), (RED, GREEN), (-0.12, 0.12), strict=True):
            if groups := found.get(name, {}).get("groups"):
                places = np.arange(len(groups)) + offset
                each = np.array([group["exposures"] for group in groups])
                axes.plot(np.repeat(places, each.shape[1]), each.ravel(), ".", color=colour, alpha=0.4)
                axes.plot(
                    places, each.mean(1), "_", color=colour, markersize=26, markeredgewidth=2.5, label=label
                )
                axes.set_xticks(range(len(groups)), [str(group["holders"] or "none") for group in groups])
        axes.axhline(found["most_bits"], color=GREY, linestyle="--", linewidth=1, label="ranked first")
        axes.set(
            xlabel="users who hold the sequence", ylabel="exposure, bits", ylim=(0, found["most_bits"] + 0.6)
        )
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)

    return draw
