"""What each trust model costs in accuracy, on the built-in Fashion-MNIST images and a linear model.

    python simulations/local_vs_central.py OUTPUT [--only STUDY] [key=value ...]

frontier     central, distributed and local DP at ε = 1, 2, 4 and 8 with 1,000 clients, and the same search for each;
             then a run-off for local DP, and OUTPUT/frontier.png
clients      central and local DP at ε = 4 as the same images are shared among more clients, untuned
distributed  16-bit distributed DP beside central and local DP with the same participation, untuned

Each is a comparison in its own folder under OUTPUT. Running it again does only what is missing.
"""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from fedpriv.cli.sweep import arm_for, arms_for
from fedpriv.console.comparison import CompareDisplay
from fedpriv.console.exits import guarded
from fedpriv.experiments import report_figures
from fedpriv.experiments.arms import Arm
from fedpriv.experiments.comparison import Comparison, compare
from fedpriv.experiments.results import ArmResult, Results
from fedpriv.experiments.space import Choice, Search, Span
from fedpriv.experiments.stats import estimate
from fedpriv.report import figures

SCHEDULES = ((100, 100), (1000, 100), (1000, 25), (300, 100), (200, 25))
"""The cohorts and rounds that a search may choose. Each arm starts from its own mode's default."""
SPACE = (
    Span("train.lr", 1 / 3, 3, relative=True),
    Span("server.lr", 1 / 3, 3, relative=True),
    Choice(("cohort", "rounds"), SCHEDULES),
)
"""Each arm's clip norm or quantile is searched too."""
START = ("client=1000", "cohort=100", "rounds=100", "privacy.epsilon=4", "eval.every=100")
POPULATIONS = (300, 1000, 3000, 10_000)


def run(
    name: str,
    arms: Sequence[Arm],
    given: argparse.Namespace,
    search: Search | None = None,
    first_seed: int = 0,
) -> Results:
    command = f"python simulations/local_vs_central.py --only {name.partition('-')[0]}"
    design = Comparison(
        arms, range(first_seed, first_seed + given.seeds), command, search=search, run_reports=False
    )
    with CompareDisplay() as display:
        results = compare(design, given.output / name, display)
        display.summary(results)
    return results


def frontier(given: argparse.Namespace) -> None:
    sweep = ["privacy=none,central,distributed,local", "privacy.epsilon=1,2,4,8", "cohort=null"]
    results = run("frontier", arms_for(settings(given, *sweep)), given, Search(given.trials, SPACE))
    steady = [arm for arm in results.arms if arm.labels["privacy"] != "local"]
    noisy = [arm for arm in results.arms if arm.labels["privacy"] == "local"]
    with figures.canvas(8.4, 4.0) as drawing:
        axes = drawing.add_subplot()
        combined = dataclasses.replace(results, arms=[*steady, *run_off(noisy, given).arms])
        report_figures.frontier(axes, combined, "user", legend_beside=True)
        axes.set_title("User-level privacy", fontweight="bold")
        figures.save(drawing, given.output / "frontier")


def run_off(searched: Sequence[ArmResult], given: argparse.Namespace) -> Results:
    """One run says little of local DP's settings, so its finalists are compared over several validation seeds."""

    def candidate(arm: ArmResult, number: int, *own: str, **labels: str) -> Arm:
        assert arm.search is not None
        chosen = arm.labels | arm.search["trials"][number]["settings"]
        return arm_for(arm.labels | labels, settings(given, *(f"{k}={v}" for k, v in chosen.items()), *own))

    heats = [
        candidate(arm, number, "eval.split=validation", trial=str(number))
        for arm in searched
        for number in finalists(arm)
    ]
    scored = run("frontier-run-off", heats, given, first_seed=100).arms
    winners = []
    for arm in searched:
        rivals = [heat for heat in scored if arm.labels.items() <= heat.labels.items()]
        best = max(rivals, key=lambda heat: estimate(heat.scores("accuracy").values()).mean)
        winners.append(candidate(arm, int(best.labels["trial"])))
    return run("frontier-local", winners, given)


def finalists(arm: ArmResult) -> list[int]:
    """The arm as given, and the three best of its other trials."""
    assert arm.search is not None
    trials = arm.search["trials"]
    return [0, *sorted(range(1, len(trials)), key=lambda number: -(trials[number]["score"] or 0))[:3]]


def clients(given: argparse.Namespace) -> None:
    sweep = ["privacy=central,local", f"client={','.join(map(str, POPULATIONS))}"]
    results = run("clients", arms_for(settings(given, *sweep)), given)
    with figures.canvas(5.6, 3.6) as drawing:
        axes = drawing.add_subplot()
        for mode, label, colour, style in (
            ("central", "central (server trusted)", figures.BLUE, "o-"),
            ("local", "local (against the server)", figures.RED, "D-"),
        ):
            arms = [arm for arm in results.distinct if arm.labels["privacy"] == mode]
            points = [estimate(arm.scores("accuracy").values()) for arm in arms]
            means, reach = [p.mean for p in points], [(p.high or p.mean) - p.mean for p in points]
            sizes = [int(arm.labels["client"]) for arm in arms]
            axes.errorbar(sizes, means, reach, fmt=style, color=colour, capsize=3, label=label)
        figures.log_scale(axes, "x")
        figures.percent(axes.yaxis)
        axes.set(xticks=POPULATIONS, xlabel="clients, who share 60,000 images", ylabel="accuracy")
        axes.set_title("ε = 4 and δ = 1e-05 for each user", fontweight="bold")
        axes.legend(loc="lower right")
        figures.save(drawing, results.folder / "figures" / "population")


def distributed(given: argparse.Namespace) -> None:
    shared = settings(given, "sampler=min_separation")
    modes = {"central": [], "distributed": ["secagg.bits=16"], "local": []}
    arms = [arm_for({"privacy": mode}, [f"privacy={mode}", *own, *shared]) for mode, own in modes.items()]
    run("distributed", arms, given)


def settings(given: argparse.Namespace, *own: str) -> list[str]:
    """The last value of each key wins, and takes its place in the order."""
    last: dict[str, str] = {}
    for text in reversed((*START, *own, *given.overrides)):
        last.setdefault(text.partition("=")[0], text)
    return list(reversed(last.values()))


def main() -> int:
    studies = {study.__name__: study for study in (frontier, distributed, clients)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("overrides", nargs="*", help="for every arm, such as runtime=inprocess")
    parser.add_argument("--only", choices=studies)
    parser.add_argument("--trials", type=int, default=12, help="for each arm")
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_intermixed_args()
    for name in [given.only] if given.only else studies:
        studies[name](given)
    return 0


if __name__ == "__main__":
    sys.exit(guarded(main))
