"""The files of a PATE run: those of any run, with the vote as its one round."""

import dataclasses
import json
from typing import Any

from fedpriv.accounting.ledger import Ledger
from fedpriv.federation.checkpoint import Checkpoint
from fedpriv.pate.plan import PatePlan
from fedpriv.pate.statement import statement
from fedpriv.planning.statement import as_json
from fedpriv.runs import folder as files
from fedpriv.runs import outputs
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.workload import Workload


def write_config(folder: RunFolder, plan: PatePlan, workload: Workload) -> None:
    outputs.write_description(folder, plan.settings.values, workload, statement(plan, workload.data.caveats))


def write_results(folder: RunFolder, plan: PatePlan, workload: Workload, failed: bool) -> dict[str, Any]:
    """Write the model and the summary from the ledger as it is on disk, and return the summary."""
    settings = plan.settings
    with Ledger(folder.ledger) as ledger:
        weights = Checkpoint.from_bytes(ledger.checkpoint()).server["weights"]
        guarantees, history = as_json(ledger.guarantees()), ledger.metrics()
    vote, measured = (next(iter(rows), {}) for rows in (history, folder.lines(files.DIAGNOSTICS)))
    scores, experiment = workload.score(weights), settings.top.seed is not None
    outputs.write_model(folder, workload, weights, guarantees, experiment)
    folder.write_lines(files.METRICS, history)
    summary = {
        "format": files.FORMAT,
        "status": "failed" if failed else _status(vote),
        "experiment": experiment,
        "rounds": len(history),
        "abandoned_rounds": 0,
        "accuracy": scores.get("accuracy"),
        "scores": scores,
        "split": settings.eval.split,
        "guarantees": guarantees,
        "privacy": "pate",
        "sampler": None,
        "population": plan.population,
        "cohort": plan.population,
        "noise_multiplier": plan.mechanism.noise_std,
        "max_participations": None,
        "seconds_per_round": measured.get("seconds"),
        "bytes_up": measured.get("bytes_up"),
        "bytes_down": measured.get("bytes_down"),
        "statement": dataclasses.asdict(statement(plan, workload.data.caveats)),
        "pate": {
            "teachers": plan.teachers,
            "queries": plan.mechanism.queries,
            "answer_cap": plan.mechanism.answer_cap,
            "answered": vote.get("answered", 0),
        },
    }
    outputs.write_profile(folder, workload, weights, len(history))
    folder.write(files.SUMMARY, json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
    return summary


def _status(vote: dict[str, Any]) -> str:
    if vote.get("student_trained"):
        return "completed"
    return "budget_exhausted" if vote.get("answered") == 0 else "interrupted"
