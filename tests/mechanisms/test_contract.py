"""The contract of every mechanism: under worst-case updates, the measured sensitivity and noise are those
of the event that it emits. The combinations come from conf/, so a new part is covered once it is listed."""

import itertools
import math

import numpy as np
import pytest
import torch

from fedpriv.accounting import events as ev
from fedpriv.config.compose import groups
from fedpriv.core.errors import InputError
from fedpriv.core.randomness import SecretStream
from fedpriv.data.base import ArrayClients
from fedpriv.federation.client import ClientJob, ClientStep
from fedpriv.federation.messages import Request
from fedpriv.federation.planner import make_plan
from fedpriv.federation.settings import Settings
from fedpriv.mechanisms import bounded, clippers, noise
from tests.mechanisms.plans import FIXED_NOISE, layout_of, plan_of, streams_of, total_of
from tests.support import planned, values

SLOTS = ("sampler", "clip", "noise", "spending", "secagg", "codec")
USER_LEVEL = ("central", "local", "distributed")
SMALL = ("cohort=10", "rounds=10", "privacy.epsilon=1e4")
LAYOUT = layout_of((40, 50), (50,))


def accepted_plans(mode):
    """Every way to fill the slots that the planner does not refuse."""
    base = values(f"privacy={mode}", *SMALL, base=FIXED_NOISE)
    choices = [[values(f"{slot}={name}")[slot] for name in groups()[slot]] for slot in SLOTS]
    for parts in itertools.product(*choices):
        try:
            yield make_plan(Settings(base | dict(zip(SLOTS, parts, strict=True))), LAYOUT, 100, 6000)
        except InputError:
            continue


def hostile_updates(norm):
    generator = torch.Generator().manual_seed(0)
    dense = torch.randn(LAYOUT.dimension, generator=generator)
    dense /= dense.norm()
    spike = torch.zeros_like(dense)
    spike[0] = 1
    return [dense * 1e6, dense * norm * 0.999, spike * 1e15, dense.sign() * 1e3, dense * torch.nan]


def observed(plan, update, seed=0):
    """What the observer sees when one client has this update, and the event emitted. Only the noise of the
    clients that the guarantee counts on is included."""
    mechanism = plan.mechanism
    rows = torch.zeros(getattr(mechanism.placement, "honest", 1), LAYOUT.dimension)
    rows[0] = update
    streams = streams_of(plan, seed=seed)
    total, emitted = total_of(plan, rows, mechanism.initial_state(), streams)
    seen, _, event = mechanism.noisy_sum(total, mechanism.initial_state(), 1, streams)
    (event,) = (emitted | {event}) - {None}
    return seen, event


def claimed_multiplier(event):
    match event:
        case ev.Gaussian(z):
            return z
        case ev.Laplace(z):
            return z * math.sqrt(2)
        case ev.Skellam(variance, l2, _):
            return math.sqrt(variance) / l2
        case ev.DiscreteGaussianSum(scale, shares, l2, _):
            return scale * math.sqrt(shares) / l2
    raise AssertionError(f"Teach this test what {event} claims.")


def check_contract(plan):
    nothing, event = observed(plan, 0.0)
    assert event == (plan.placement.client_event or plan.placement.process.planned(1, {}))
    # The same seed gives the same noise, so a difference is the signal alone.
    updates = hostile_updates(plan.settings.clip.norm)
    seen = [observed(plan, update)[0] for update in updates]
    replaced = plan.accounts[0].adjacency == "replace_one"
    neighbours = [observed(plan, -update)[0] for update in updates] if replaced else [nothing]
    sensitivity = max(np.linalg.norm(one - other, plan.norm_order) for one in seen for other in neighbours)
    bound = getattr(getattr(plan.mechanism.placement, "shares", None), "l2_sensitivity", None)
    assert sensitivity <= (bound / plan.mechanism.placement.scale if bound else 2 if replaced else 1)
    std = np.concatenate([nothing, *(observed(plan, 0.0, seed)[0] for seed in (1, 2, 3))]).std()
    assert std / sensitivity == pytest.approx(claimed_multiplier(event), rel=0.04)


@pytest.mark.parametrize("mode", USER_LEVEL)
def test_every_user_level_mechanism_keeps_its_contract(mode):
    plans = list(accepted_plans(mode))
    assert len(plans) >= 20
    for plan in plans:
        try:
            check_contract(plan)
        except AssertionError as error:
            error.add_note(str({slot: plan.settings.name(slot) for slot in SLOTS}))
            raise


def test_no_private_mode_is_left_out():
    assert set(groups()["privacy"]) == {*USER_LEVEL, "local_dpsgd", "none"}


def weakened(real, factor):
    def draw(*arguments):
        drawn, event = real(*arguments)
        return (drawn * factor).astype(drawn.dtype), event

    return draw


@pytest.mark.parametrize(
    "choice", [*(f"privacy={mode}" for mode in USER_LEVEL), "noise=laplace", "noise=blt", "spending=adaptive"]
)
@pytest.mark.parametrize("bug", ["no noise", "nine tenths of the noise", "no clip"])
def test_the_contract_catches_a_planted_bug(monkeypatch, choice, bug):
    if bug == "no clip":
        monkeypatch.setattr(clippers, "_scales", lambda squared, limit: torch.ones_like(squared) / limit)
        monkeypatch.setattr(bounded, "_SLACK", math.inf)  # the backstop, which alone would keep the bound
    else:
        factor = 0.0 if bug == "no noise" else 0.9
        for cls, name in (
            (noise.GaussianNoise, "draw"),
            (noise.LaplaceNoise, "draw"),
            (noise.SkellamNoise, "draw_share"),
        ):
            monkeypatch.setattr(cls, name, weakened(getattr(cls, name), factor))
    with pytest.raises(AssertionError):
        check_contract(plan_of(choice, *SMALL, population=100))


@pytest.mark.parametrize("engine", ["auto", "loop"])
@pytest.mark.parametrize(
    "mode", [("privacy=local_dpsgd",), ("dpsgd.noise_multiplier=1.0", "clip=fixed", "clip.norm=1e3")]
)
def test_dp_sgd_keeps_its_contract(tmp_path, engine, mode):
    one_step = ("dpsgd.sample_rate=1.0", "dpsgd.steps=1", "data.features=1000", "secagg=none")
    run = planned(tmp_path, *FIXED_NOISE, *one_step, *mode, f"train.engine={engine}")
    plan, load = run.plan, run.workload
    x = np.random.default_rng(0).normal(size=(6, 1000)).astype(np.float32)
    x[-1] *= 1e4

    def sent(records):
        clients = ArrayClients.from_owners(
            x[:records], np.zeros(records, np.int64), np.zeros(records, np.int64), 1
        )
        job = ClientJob(
            plan, load.model, load.loss, clients, load.example, SecretStream.create(0), load.device
        )
        weights = plan.layout.read(load.model).numpy()
        reply = ClientStep(job).handle(
            Request(1, "train", np.array([0]), {}, weights, plan.mechanism.initial_state()), {}
        )
        assert reply.events == {"record": ev.Repeated(1, ev.PoissonSampled(1.0, ev.Gaussian(1.0)))}
        return reply.answer.total

    sensitivity = np.linalg.norm(sent(6) - sent(5))
    assert sent(0).std() / sensitivity == pytest.approx(1.0, rel=0.03)
