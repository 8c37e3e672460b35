"""PATE against central DP at the same user-level ε, on the built-in images with the same public split.

    python simulations/pate_study.py OUTPUT [--epsilons 0.5 2 8] [--seeds 5]

Each method gets nine trials at each ε, on validation data and on a seed of their own: its defaults, then two
other values of each of four settings in turn, keeping the best so far. The winners are scored on the test set
over paired seeds. It writes trials.csv, runs.csv and table.md.
"""

import argparse
import csv
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from fedpriv.cli.pate import pate_settings
from fedpriv.config.compose import compose, flattened
from fedpriv.config.launch import settings_for
from fedpriv.core.vectors import Layout
from fedpriv.experiments.stats import estimate
from fedpriv.planning.settings import Settings
from fedpriv.runs.pate import PateRun
from fedpriv.runs.run import Run
from fedpriv.runs.workload import load_workload, with_public_seed
from fedpriv.runtimes.base import Unwatched
from fedpriv.runtimes.inprocess import InProcess

Row = dict[str, Any]

COMMON = ("data=fashion_mini", "client=1000", "public.fraction=0.1", "runtime=inprocess")
TUNING_SEED = 100
# For each setting, the values to try, given the one that the best trial so far was planned with.
SEARCH: dict[str, dict[str, Callable[[Any], Sequence[float]]]] = {
    "pate": {
        "train.lr": lambda _: (0.3, 1.0),
        "pate.answers": lambda answers: (answers // 2, answers * 2),
        "pate.teachers": lambda _: (200, 500),
        "pate.threshold": lambda _: (0.3, 0.45),
    },
    "central": {
        "train.lr": lambda _: (0.03, 0.3),
        "rounds": lambda _: (50, 150),
        "cohort": lambda _: (50, 250),
        "server.lr": lambda rate: (rate / 2, rate * 2),
    },
}


def measured(method: str, overrides: Mapping[str, Any]) -> tuple[Row, dict[str, Any]]:
    """One run's figures, and its planned settings. Bytes are a client's expected total over the run."""
    with tempfile.TemporaryDirectory() as folder:
        asked = [*COMMON, *(f"{key}={value}" for key, value in overrides.items()), f"output={folder}"]
        run = (
            PateRun.from_values(*pate_settings(asked))
            if method == "pate"
            else Run.from_values(*settings_for(asked))
        )
        started = time.process_time()
        with run:
            InProcess(1).execute(run, Unwatched())
        seconds = time.process_time() - started
    summary = run.summary
    turns = summary["rounds"] * summary["cohort"] / summary["population"]
    figures = {
        "spent": summary["guarantees"][0]["epsilon"],
        "accuracy": summary["accuracy"],
        "bytes_up": round(summary["bytes_up"] * turns),
        "bytes_down": round(summary["bytes_down"] * turns),
        "cpu_seconds": round(seconds, 2),
    }
    return figures, flattened(run.plan.settings.values)


def tuned(method: str, epsilon: float, trials: list[Row]) -> dict[str, Any]:
    def trial(chosen: dict[str, Any]) -> tuple[float, dict[str, Any], dict[str, Any]]:
        fixed = {"privacy.epsilon": epsilon, "seed": TUNING_SEED, "eval.split": "validation"}
        figures, planned = measured(method, fixed | chosen)
        trials.append({"method": method, "epsilon": epsilon, "settings": spelt(chosen), **figures})
        print(trials[-1], flush=True)
        return figures["accuracy"], chosen, planned

    best = trial({})
    for key, others in SEARCH[method].items():
        _, chosen, planned = best
        tried = [trial(chosen | {key: value}) for value in others(planned[key])]
        best = max(best, *tried, key=lambda outcome: outcome[0])
    return best[1]


def public_labels_alone(seed: int) -> float:
    """For scale: the same model trained on the public split with its true labels, and no private data."""
    load = load_workload(with_public_seed(Settings(compose([*COMMON, "public.epochs=5", f"seed={seed}"]))))
    return load.score(Layout.of(load.model).read(load.model))["accuracy"]


def spelt(chosen: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value:g}" for key, value in chosen.items()) or "defaults"


def points(values: Sequence[float], sign: str = "") -> str:
    found = estimate(100 * value for value in values)
    return f"{found.mean:{sign}.1f}" + ("" if found.high is None else f" ± {found.high - found.mean:.1f}")


def table(runs: Sequence[Row]) -> str:
    lines = [
        "| ε | Method | Accuracy, % | Against central | kB up | kB down | CPU s | Chosen |",
        "|---|---|---|---|---|---|---|---|",
    ]
    arms: dict[tuple[float, str], list[Row]] = {}
    for row in runs:
        arms.setdefault((row["epsilon"], row["method"]), []).append(row)
    for (epsilon, method), rows in arms.items():
        gaps = [a["accuracy"] - b["accuracy"] for a, b in zip(rows, arms[epsilon, "central"], strict=True)]
        cells = [
            f"{epsilon:g}",
            method,
            points([row["accuracy"] for row in rows]),
            "" if method == "central" else points(gaps, "+"),
            *(f"{mean(row[key] for row in rows) / 1000:.1f}" for key in ("bytes_up", "bytes_down")),
            f"{mean(row['cpu_seconds'] for row in rows):.1f}",
            f"`{rows[0]['settings']}`",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def write(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="PATE against central DP.")
    parser.add_argument("output", type=Path, help="a folder for the tables")
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.5, 2.0, 8.0])
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    given.output.mkdir(parents=True, exist_ok=True)
    trials: list[Row] = []
    runs: list[Row] = []
    for epsilon in given.epsilons:
        for method in ("central", "pate"):
            chosen = tuned(method, epsilon, trials)
            for seed in range(given.seeds):
                figures, _ = measured(method, {"privacy.epsilon": epsilon, "seed": seed, **chosen})
                runs.append(
                    {"method": method, "epsilon": epsilon, "seed": seed, "settings": spelt(chosen), **figures}
                )
            write(given.output / "trials.csv", trials)
            write(given.output / "runs.csv", runs)
    alone = points([public_labels_alone(seed) for seed in range(given.seeds)])
    text = f"{table(runs)}\nThe public split alone, with its true labels: {alone}%.\n"
    (given.output / "table.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
