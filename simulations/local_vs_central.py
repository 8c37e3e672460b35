"""What each trust model costs in accuracy, on the built-in Fashion-MNIST images and a linear model.

    python simulations/local_vs_central.py OUTPUT [--only STUDY] [key=value ...]

frontier     central, distributed and local DP at ε = 1, 2, 4 and 8 with 1,000 clients, and the same search for each
clients      central and local DP at ε = 4 as the same images are shared among more clients, with that search too
distributed  16-bit distributed DP beside central DP with the same participation and accounting, untuned

Each is a comparison in its own folder under OUTPUT. Running it again does only what is missing.
"""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from fedpriv.cli import guarded
from fedpriv.cli.compare_display import CompareDisplay
from fedpriv.cli.sweep import arm_for, arms_for
from fedpriv.experiments import tables
from fedpriv.experiments.arms import Arm
from fedpriv.experiments.comparison import Design, compare
from fedpriv.experiments.results import Results
from fedpriv.experiments.space import Choice, Search, Span
from fedpriv.experiments.stats import estimate
from fedpriv.report import figures

SCHEDULES = {
    100: ((10, 100), (25, 40), (20, 25), (4, 100), (5, 40)),
    1000: ((100, 100), (250, 40), (200, 25), (40, 100), (50, 40)),
    10_000: ((200, 100), (500, 40), (800, 25), (100, 100), (250, 40)),
}
"""The (cohort, rounds) that a search may choose, by population. Every arm starts from the first."""
LINES = {
    "none": ("no privacy", figures.GREY, "x--"),
    "central": ("central (server trusted)", figures.BLUE, "o-"),
    "local": ("local (against the server)", figures.RED, "D-"),
}


def tuned(population: int, sweep: Sequence[str], given: argparse.Namespace) -> Design:
    cohort, rounds = SCHEDULES[population][0]
    start = [f"client={population}", f"cohort={cohort}", f"rounds={rounds}", "eval.every=100"]
    space = (
        Span("train.lr", 1 / 3, 3, relative=True),
        Span("server.lr", 1 / 3, 3, relative=True),
        Choice(("cohort", "rounds"), SCHEDULES[population]),
    )
    return design(arms_for([*start, *sweep, *given.overrides]), given, Search(given.trials, space))


def design(arms: Sequence[Arm], given: argparse.Namespace, search: Search | None = None) -> Design:
    command = "python simulations/local_vs_central.py"
    return Design(arms, range(given.seeds), command, search=search, run_reports=False)


def run(plan: Design, folder: Path) -> Results:
    with CompareDisplay() as display:
        results = compare(plan, folder, display)
        display.summary(results)
    return results


def frontier(given: argparse.Namespace) -> Results:
    sweep = ["privacy=none,central,distributed,local", "privacy.epsilon=1,2,4,8"]
    return run(tuned(1000, sweep, given), given.output / "frontier")


def clients(given: argparse.Namespace) -> None:
    sweep = ["privacy=none,central,local", "privacy.epsilon=4"]
    found, thousand = {}, frontier(given)
    for n in SCHEDULES:
        results = thousand if n == 1000 else run(tuned(n, sweep, given), given.output / f"clients-{n}")
        arms = [
            dataclasses.replace(arm, labels={"privacy": arm.labels["privacy"]})
            for arm in results.arms
            if arm.labels.get("privacy.epsilon", "4") == "4" and arm.labels["privacy"] in LINES
        ]
        found[n] = dataclasses.replace(results, arms=arms)
    rows = [{"client": n, **row} for n, results in found.items() for row in tables.arm_rows(results)]
    (given.output / "clients.csv").write_text(tables.as_csv(rows))
    with figures.canvas(5.6, 3.6) as drawing:
        axes = drawing.add_subplot()
        for mode, (label, colour, style) in LINES.items():
            arms = [
                arm for results in found.values() for arm in results.arms if arm.labels["privacy"] == mode
            ]
            points = [estimate(arm.scores("accuracy").values()) for arm in arms]
            reach = [(point.high or point.mean) - point.mean for point in points]
            axes.errorbar(
                list(found), [p.mean for p in points], reach, fmt=style, color=colour, capsize=3, label=label
            )
        figures.log_scale(axes, "x")
        figures.percent(axes.yaxis)
        axes.set(xticks=list(found), xlabel="clients, who share 60,000 images", ylabel="accuracy")
        axes.set_title("ε = 4 and δ = 1e-05 for each user", fontweight="bold")
        axes.legend(loc="lower right")
        figures.save(drawing, given.output / "clients")


def distributed(given: argparse.Namespace) -> None:
    modes = {"central": [], "distributed": ["secagg.bits=16"]}
    shared = [
        "client=1000",
        "privacy.epsilon=4",
        "sampler=min_separation",
        "eval.every=100",
        *given.overrides,
    ]
    arms = [
        arm_for({"privacy": mode, "cohort": cohort}, [f"privacy={mode}", f"cohort={cohort}", *own, *shared])
        for cohort in given.cohorts.split(",")
        for mode, own in modes.items()
    ]
    run(design(arms, given), given.output / "distributed")


def main() -> int:
    studies = {study.__name__: study for study in (frontier, clients, distributed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("overrides", nargs="*", help="for every arm, such as runtime=inprocess")
    parser.add_argument("--only", choices=studies)
    parser.add_argument("--trials", type=int, default=8, help="for each arm")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cohorts", default="100", help="for the distributed study, such as 100,1000")
    given = parser.parse_intermixed_args()
    for name in [given.only] if given.only else studies:
        studies[name](given)
    return 0


if __name__ == "__main__":
    sys.exit(guarded(main))
