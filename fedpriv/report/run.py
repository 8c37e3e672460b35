"""The report of one run.

It is meant to be shown around, so it holds no note on the data, no client's number, and nothing from which
a round's realised cohort size follows: not the counts, the share that was clipped, or a round's time.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.accounting.accounts import Balance, guarantees_of, pooled
from fedpriv.planning.statement import spending_lines
from fedpriv.report import budgets, run_figures
from fedpriv.report.figures import BLUE, GREEN, RED
from fedpriv.report.page import can_draw, settings_rows, write_page
from fedpriv.report.record import RunRecord
from fedpriv.runs.folder import REPORT

_SCORES = ("accuracy", "perplexity", "rmse", "loss")
_UNUSED_BY_PATE = ("server", "sampler", "codec", "clip", "noise", "dpsgd", "tiers", "spending", "cohort")
_STATUS = {
    "completed": "Completed",
    "budget_exhausted": "Stopped with its budget spent",
    "interrupted": "Interrupted",
    "failed": "Failed",
}


def write_run_report(folder: Path, *, diagnostics: bool = True) -> Path:
    """Write `report.html` in a run's folder. `diagnostics=False` leaves out what the guarantee does not cover."""
    record = RunRecord.read(Path(folder))
    return write_page(record.path / REPORT, "run.html", **run_context(record, diagnostics=diagnostics))


def run_context(record: RunRecord, *, diagnostics: bool = True) -> dict[str, Any]:
    """What `run.html` shows, for pages that extend it too."""
    scores = record.summary.get("scores") or _last_scores(record)
    name = next((name for name in _SCORES if name in scores), None)
    unused = _UNUSED_BY_PATE if "pate" in record.settings else ()
    balances = {balance.account: balance for balance in record.balances}
    headline = record.balances[0].account if record.balances else None
    return {
        "name": record.path.resolve().name,
        "status": _STATUS.get(record.summary.get("status", ""), "Unfinished"),
        "rounds": record.rounds,
        "abandoned": sum(bool(row.get("abandoned")) for row in record.metrics),
        "settings": record.settings,
        "rows": settings_rows({key: value for key, value in record.settings.items() if key not in unused}),
        "versions": record.versions,
        "statement": record.statement,
        "phases": spending_lines(record.phases),
        "scores": scores,
        "score_name": name,
        "accounts": [_account([balances[account] for account in group]) for group in pooled(balances)],
        "score_figure": name and run_figures.by_round(record.metrics, name, name, BLUE),
        "epsilon_figure": headline
        and run_figures.by_round(record.metrics, "epsilon", "ε", RED, cap=headline.cap),
        "clip_figure": run_figures.by_round(record.metrics, "clip_norm", "clip norm", GREEN),
        "diagnostics": _diagnostics(record, scores.get("accuracy")) if diagnostics else None,
    }


def _last_scores(record: RunRecord) -> dict[str, float]:
    last: dict[str, Any] = next((row for row in reversed(record.metrics) if "loss" in row), {})
    return dict(itertools.takewhile(lambda item: item[0] != "round", last.items()))  # scores come first


def _account(pools: Sequence[Balance]) -> dict[str, Any]:
    """Every reading is the largest among the pools."""
    terms, spent = pools[0].account, guarantees_of(pools)[0].epsilon
    # Under a filter the events are one path of many, and only the cap holds for all of them.
    filtered = any(pool.account.filter_order is not None for pool in pools)
    each = [] if filtered else [events for pool in pools if (events := pool.worst_events())]
    drawn_by, points = budgets.worst_curve(each if can_draw() else [], terms.delta, terms.accountant)
    readings = budgets.worst_by_accountant(each, terms.delta, terms.accountant)
    return {
        "terms": terms,
        "unit": terms.unit if terms.tier is None else f"{terms.unit} of tier {terms.tier}",
        "epsilon": spent,
        "drawn_by": drawn_by,
        "odds": math.exp(min(spent, 100)),
        "curve": run_figures.epsilon_delta(points, terms.delta, spent),
        "readings": readings,
        "loosest": max((value for value in readings.values() if value), default=1),
    }


def _diagnostics(record: RunRecord, accuracy: float | None) -> dict[str, Any]:
    partition, classes, clients = (
        record.profile.get(key) or {} for key in ("partition", "classes", "clients")
    )
    levels = np.quantile(clients["values"], [0.1, 0.5, 0.9]).tolist() if clients else None
    return {
        "bytes_up": record.summary.get("bytes_up"),
        "bytes_down": record.summary.get("bytes_down"),
        "seconds": record.median("seconds"),
        "noised": any(row.get("noise_norm") for row in record.diagnostics),
        "signal_figure": run_figures.signal_and_noise(record.diagnostics),
        "partition": partition,
        "partition_figure": run_figures.partition(partition),
        "classes_figure": run_figures.classes(classes, accuracy),
        "clients": clients,
        "client_levels": levels,
        "clients_figure": run_figures.clients(clients),
    }
