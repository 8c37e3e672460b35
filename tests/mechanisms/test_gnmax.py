"""The vote's privacy: its reference case, its contract, and an audit."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from fedpriv.accounting.accountant import epsilon
from fedpriv.accounting.events import Together
from fedpriv.core.randomness import SecretStream
from fedpriv.core.task import TaskSpec
from fedpriv.data.base import ArrayClients, Examples, FederatedData
from fedpriv.federation.coordinator import opening
from fedpriv.federation.exchange import RoundExchange
from fedpriv.federation.messages import Request
from fedpriv.mechanisms.gnmax import ConfidentGnMax
from fedpriv.mechanisms.noise.distributions import GaussianNoise
from fedpriv.models import tasks
from fedpriv.planning.settings import Settings
from fedpriv.queries.vote import PooledTeachers
from fedpriv.runs.folder import Destination
from fedpriv.runs.pate import PateRun
from fedpriv.runs.workload import Workload
from fedpriv.runtimes.inprocess import InProcessTransport
from tests.support import values

USERS, QUERIES, CLASSES = 12, 7, 3
SECRET = SecretStream.create(0)


def counts_with(label, size, teachers=None, secagg="simulated", lost=()):
    """The counts when user 0 holds `size` examples of one label, and everyone else 4 of label 0."""
    owners = np.repeat(np.arange(USERS), [size, *[4] * (USERS - 1)])
    x, y = np.ones((len(owners), 2), np.float32), np.where(owners == 0, label, 0)
    data = FederatedData(
        ArrayClients.from_owners(x, y, owners, USERS), None, TaskSpec("classification", (2,), CLASSES)
    )
    model = torch.nn.Linear(2, CLASSES)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    public = Examples(x[:QUERIES], y[:QUERIES])
    workload = Workload(data, model, tasks.cross_entropy, torch.device("cpu"), (x[:4], y[:4]), public=public)
    given = values(
        "seed=0",
        "public_seed=0",
        f"secagg={secagg}",
        *["secagg.dropout=0.2"] * (secagg != "none"),
        "public.fraction=0.1",
        "train.batch_size=100",
    )
    run = PateRun(
        Settings(given | {"pate": {"teachers": teachers, "answers": QUERIES}}), workload, Destination(Path())
    )
    phase, transport = run.phase, InProcessTransport(run.client_job())
    start, cohort = opening(phase, {}), np.arange(teachers or USERS)
    request = Request(1, phase.summation.vector_stage, cohort, {}, phase.query.broadcast(start.server))
    exchange = RoundExchange(phase, transport, request, SECRET)
    exchange._lost = np.array(lost, np.int64)
    return phase.summation.collect(cohort, phase.context(1), exchange).astype(float).reshape(QUERIES, CLASSES)


def release(mechanism, counts, stream):
    answers, _, event = mechanism.add(counts.ravel(), 1, {}, stream)
    return SimpleNamespace(labels=answers.reshape(counts.shape).nonzero()[1], events=event.events)


@pytest.fixture(scope="module")
def sensitivity():
    """How far a huge, contrary user moves one query's counts in L2 norm, and its top count."""
    pairs = [(counts_with(0, 4, teachers), counts_with(1, 400, teachers)) for teachers in (None, 4)]
    return (
        max(np.linalg.norm(before - after, axis=1).max() for before, after in pairs),
        max(np.abs(before.max(1) - after.max(1)).max() for before, after in pairs),
    )


def keeps_its_contract(sensitivity):
    """Whether the emitted events match the sensitivity, and the noise as it shows in the answers alone."""
    queries, cap, gap = 40_000, 10_000, 6.0
    mechanism = ConfidentGnMax(queries, cap, 4.0, 100.0, 7.0)
    counts = np.tile([100.0 - gap, 100.0 - 2 * gap], (queries, 1))
    capped = release(mechanism, counts + 100, SECRET.child("capped"))
    gated = release(mechanism, counts, SECRET.child("gated"))
    with np.errstate(divide="ignore"):
        threshold_std = gap / stats.norm.isf(len(gated.labels) / queries)
        answer_std = gap / math.sqrt(2) / stats.norm.isf(capped.labels.mean())
        measured = [
            (queries, abs(threshold_std) / sensitivity[1]),
            (len(capped.labels), answer_std / sensitivity[0]),
        ]
    emitted = [(event.count, event.event.noise_multiplier) for event in gated.events]
    same = gated.events == capped.events == mechanism.participation.events and len(emitted) == len(measured)
    return same and np.allclose(emitted, measured, rtol=0.05)


def silence(monkeypatch, left, only=None):
    """Shrinks the noise, or only that of one sensitivity, and leaves the event as it was."""
    draw = GaussianNoise.draw

    def quieter(self, size, std, sensitivity, stream):
        noise, event = draw(self, size, std, sensitivity, stream)
        return noise * (left if only in (None, sensitivity) else 1.0), event

    monkeypatch.setattr(GaussianNoise, "draw", quieter)


def test_reference_case():
    cases = json.loads((Path(__file__).parents[1] / "accounting" / "reference.json").read_text())
    case = next(case for case in cases if case["name"] == "pate_gnmax_sigma40")
    mechanism = ConfidentGnMax(case["steps"], case["steps"], case["noise_multiplier"], None, 0.0)
    events = release(mechanism, np.zeros((case["steps"], 10)), SECRET).events
    assert epsilon(events, case["delta"], "rdp") == pytest.approx(case["epsilon"], rel=case["rel_tol"])


def test_one_user_moves_one_vote_and_the_noise_matches_the_events(sensitivity):
    assert sensitivity == pytest.approx((math.sqrt(2), 1))
    assert keeps_its_contract(sensitivity)


@pytest.mark.parametrize(("left", "only"), [(0.0, None), (0.8, 1.0), (0.8, math.sqrt(2))])
def test_the_contract_notices_missing_noise(sensitivity, monkeypatch, left, only):
    silence(monkeypatch, left, only)
    assert not keeps_its_contract(sensitivity)


@pytest.mark.parametrize("kept", [slice(0, 1), slice(1, 2)])
def test_the_contract_notices_a_missing_charge(sensitivity, monkeypatch, kept):
    add, planned = ConfidentGnMax.add, ConfidentGnMax.participation

    def cheaper(*arguments):
        answers, state, event = add(*arguments)
        return answers, state, Together(event.events[kept])

    monkeypatch.setattr(ConfidentGnMax, "add", cheaper)
    monkeypatch.setattr(
        ConfidentGnMax, "participation", property(lambda self: Together(planned.fget(self).events[kept]))
    )
    assert not keeps_its_contract(sensitivity)


def audited(mechanism, runs=1200, delta=1e-5):
    """A 95% lower bound on ε. One teacher breaks a tie on every query, one way or the other."""
    hits = []
    for world, row in enumerate(([10.0, 11.0], [11.0, 10.0])):
        counts = np.tile(row, (mechanism.queries, 1))
        answers = [release(mechanism, counts, SECRET.child(world, run)).labels for run in range(runs)]
        hits.append(sum(labels.sum() > 0.7 * mechanism.answer_cap for labels in answers))
    caught = stats.binomtest(int(hits[0]), runs).proportion_ci().low
    mistaken = stats.binomtest(int(hits[1]), runs).proportion_ci().high
    return math.log(max(caught - delta, 1e-9) / mistaken)


def test_an_audit_stays_below_the_claim_unless_the_noise_is_cut(monkeypatch):
    mechanism = ConfidentGnMax(20, 10, 8.0, 5.0, 16.0)
    claimed = epsilon(mechanism.participation.events, 1e-5, "rdp")
    assert 0.2 < audited(mechanism) < claimed
    silence(monkeypatch, 0.1)
    assert audited(mechanism) > claimed


@pytest.mark.parametrize("secagg", ["none", "simulated", "protocol"])
def test_every_summation_counts_the_survivors_exactly(secagg):
    assert (counts_with(2, 4, secagg=secagg, lost=[5, 6]) == [USERS - 3, 0, 1]).all()


def test_the_protocol_still_counts_after_more_dropouts_than_it_planned_for():
    assert (counts_with(2, 4, secagg="protocol", lost=range(1, 10)) == [2, 0, 1]).all()


def test_a_teacher_without_data_abstains():
    assert (counts_with(1, 0) == [USERS - 1, 0, 0]).all()


def test_a_users_teacher_does_not_depend_on_who_else_there_is():
    def assign(users):
        pooled = PooledTeachers.draw(SimpleNamespace(population=users, sizes=np.ones_like), 10, SECRET)
        return np.repeat(np.arange(10), np.diff(pooled.offsets))[np.argsort(pooled.order)]

    few, many = assign(500), assign(5000)
    assert (few == many[:500]).all()
    assert stats.chisquare(np.bincount(many, minlength=10)).pvalue > 0.001
