"""What private inference and private scores cost, on Adult and the health panel at ε = 4.

    python simulations/private_inference.py DATA [--seeds 3]

DATA holds `adult/` and `german_health/`, as in docs/examples.md. Each seed runs the bare command, and the same with
`data.infer=exact eval.scores=exact`. Both models are then scored exactly, on the same held-out data. The private
evaluation is repeated with fresh noise, to count how often its intervals hold those exact per-example scores.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

from fedpriv.config.launch import settings_for
from fedpriv.planning.job import noise_scale
from fedpriv.runs.run import Run
from fedpriv.runs.staged import plan_run
from fedpriv.runtimes.base import Unwatched
from fedpriv.runtimes.inprocess import InProcess


def finished(*overrides: str) -> Run:
    with tempfile.TemporaryDirectory() as scratch:
        with plan_run(*settings_for([*overrides, "runtime=inprocess", f"output={scratch}/run"])) as run:
            InProcess().execute(run, Unwatched())
        return run


def coverage(run: Run, scores: dict[str, float], draws: int = 500) -> list[bool]:
    job, state = run.client_job(), run.checkpoint.server
    query, everyone = job.phase.query, job.clients.block(np.arange(job.clients.population))
    updates = query.compute(query.broadcast(state), everyone, {}, job.phase.streams(job.secret, 1)).updates
    total = updates.rows(torch.ones(len(everyone.sizes), 1), slice(None)).sum(0)
    denominator, noise_std = noise_scale(run.job.plans[-1])
    generator = torch.Generator().manual_seed(run.plan.settings.top.seed)
    noise = noise_std * torch.randn(draws, len(total), generator=generator)
    found = [query.apply(state, (total + each) / denominator, 1)[1]["intervals"] for each in noise]
    return [ends[key][0] <= scores[key] <= ends[key][1] for ends in found for key in ("accuracy", "auc")]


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
            inside += coverage(run, scores)
            exact.append(finished(*bare, "data.infer=exact", "eval.scores=exact").summary["accuracy"])
        share = sum(phase.budget_share or 0 for phase in run.job.phases if not phase.held_out)
        print(
            f"{name}: private {statistics.fmean(private):.2%}, exact {statistics.fmean(exact):.2%}; statistics took "
            f"{share:.0%} of the budget; the intervals held the exact accuracy {statistics.fmean(inside[::2]):.1%} of "
            f"the time, and the AUC {statistics.fmean(inside[1::2]):.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
