"""What private inference and private scores cost, on Adult and the health panel at ε = 4.

    python simulations/private_inference.py DATA [--seeds 3]

DATA holds `adult/` and `german_health/`, as in docs/examples.md. Each seed runs the bare command, and the same with
`data.infer=exact eval.scores=exact`. Both models are then scored exactly, on the same held-out data.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from fedpriv.config.launch import settings_for
from fedpriv.runs.run import Run
from fedpriv.runs.staged import plan_run
from fedpriv.runtimes.base import Unwatched
from fedpriv.runtimes.inprocess import InProcess


def finished(*overrides: str) -> Run:
    with tempfile.TemporaryDirectory() as scratch:
        with plan_run(*settings_for([*overrides, "runtime=inprocess", f"output={scratch}/run"])) as run:
            InProcess().execute(run, Unwatched())
        return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    adult, health = (
        next(given.data.glob(name)) for name in ("adult/adult.data*", "german_health/rwm5yr.csv*")
    )
    cases = {
        "Adult": [f"data.path={adult}", "data.label=15"],
        "Health": [f"data.path={health}", "data.user=id", "data.label=outwork"],
    }
    for name, keys in cases.items():
        private, exact, inside = [], [], []
        for seed in range(1, given.seeds + 1):
            bare = ["data=table", *keys, f"seed={seed}"]
            run = finished(*bare)
            assert run.summary["guarantees"][0]["not_covered"] == [] and run.summary["scored"] == "private"
            scores = run.workload.score(run.weights)
            private.append(scores["accuracy"])
            intervals = run.summary["intervals"]
            inside += [intervals[key][0] <= scores[key] <= intervals[key][1] for key in ("accuracy", "auc")]
            exact.append(finished(*bare, "data.infer=exact", "eval.scores=exact").summary["accuracy"])
        share = sum(phase.budget_share or 0 for phase in run.job.phases)
        print(
            f"{name}: private {statistics.fmean(private):.2%}, exact {statistics.fmean(exact):.2%}; statistics took "
            f"{share:.0%} of the budget; {sum(inside)} of {len(inside)} intervals held the exact accuracy or AUC",
            flush=True,
        )


if __name__ == "__main__":
    main()
