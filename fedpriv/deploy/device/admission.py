"""Reads the server's briefing as hostile, and rebuilds the plan from it and from what the owner installed."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from fedpriv.accounting.events import Together
from fedpriv.core.components import parse
from fedpriv.core.errors import InputError
from fedpriv.core.task import TaskSpec
from fedpriv.core.vectors import Layout
from fedpriv.data.base import ArrayClients, Examples, FederatedData
from fedpriv.deploy.device.budget import Cost
from fedpriv.deploy.device.own_data import blank_example
from fedpriv.deploy.device.policy import Policy
from fedpriv.models import MODELS
from fedpriv.models.base import Loss
from fedpriv.planning.plan import Plan
from fedpriv.planning.planner import make_plan
from fedpriv.planning.settings import Settings
from fedpriv.runs.workload import Workload, load_workload
from fedpriv.runtimes.flower.declines import Declined
from fedpriv.runtimes.flower.records import without_paths
from fedpriv.secagg.base import Summation
from fedpriv.secagg.masked_sum import MaskedSum

MOST_BRIEFING_BYTES = 1 << 24
MOST_CLIENTS = 1_000_000
MOST_ROUNDS = 100_000
MOST_EPOCHS = 100
MOST_STEPS = 100_000
MOST_INPUT_VALUES = 1 << 22
_SELF_CONTAINED = (
    *("auto", "linear", "mlp", "cnn", "resnet", "vit"),
    *("transformer", "lstm", "bag", "recommender"),
)
"""The models that a server may ask for: they import, read and download nothing. The owner names any other."""
_PINNED = ("digest", "pixel_mean", "pixel_std")
"""All that a server may fill in of a model that the owner has named."""
FROM_SERVER = (
    *("client", "cohort", "rounds", "public_seed", "convert_batchnorm", "privacy", "dpsgd", "sampler"),
    *("codec", "clip", "noise", "secagg", "train", "server", "spending", "tiers", "weight_cap"),
)
"""Every other setting is the device's own."""


@dataclass(frozen=True)
class Installed:
    """What the owner has put on the device."""

    settings: Mapping[str, Any]
    """Composed from the owner's own keys."""
    read: Callable[[dict[str, Any] | None], Examples]
    """The device's examples, prepared by a run's schema."""
    source: str | None = None
    """The kind of `data` that a run must name, if any."""
    model: nn.Module | None = None
    """Trained in place of any that the server names, on batches shaped like `example`."""
    loss: Loss | None = None
    example: tuple[np.ndarray, np.ndarray] | None = None


@dataclass(frozen=True)
class _OwnersPlan(Plan):
    policy: Policy = field(default_factory=Policy)

    @cached_property
    def summation(self) -> Summation:
        """The protocol then holds the server to the owner's minimum, in every stage."""
        planned = Plan(self.settings, self.layout).summation
        if not isinstance(planned, MaskedSum):
            return planned
        fewest = max(planned.policy.min_survivors, self.policy.min_cohort)
        stricter = dataclasses.replace(planned.policy, min_cohort=fewest, min_survivors=fewest)
        return dataclasses.replace(planned, policy=stricter)


@dataclass(frozen=True)
class Terms:
    """A run that the policy accepts, if the budget allows."""

    plan: Plan
    workloads: tuple[Workload, ...]
    """Around blank examples. A model with frozen first layers has a second, for examples that are its features."""
    schema: dict[str, Any] | None
    cost: Cost
    """Of each update."""


def vetted(brief: str, policy: Policy, installed: Installed) -> Terms:
    """Raises `Declined`. Nothing here looks at the device's data."""
    _insist(len(brief) <= MOST_BRIEFING_BYTES, "size", "the briefing")
    try:
        given = json.loads(brief)
        task = parse(TaskSpec, given["task"], "task")
        _insist(installed.source in (None, given["source"]), "data", f"it has data={installed.source}")
        settings = _settings(given["settings"], installed)
        _check_policy(settings, policy)
        workloads = _workloads(settings, task, policy, installed)
        layout, population = Layout.of(workloads[0].model), settings.top.client or 0
        plan = _OwnersPlan(make_plan(settings, layout, population, population).settings, layout, policy)
        _insist(not plan.dpsgd or plan.dpsgd.steps <= MOST_STEPS, "size", "dpsgd.steps")
        cost = _cost(plan)
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
        AssertionError,
    ) as error:
        raise Declined("invalid", repr(str(error)[:300])) from None
    _insist(
        policy.epsilon is None or cost.event(policy.unit) is not None, "unit", f"policy.unit={policy.unit}"
    )
    return Terms(plan, workloads, given["schema"], cost)


def _insist(holds: bool, code: str, detail: str) -> None:
    if not holds:
        raise Declined(code, detail)


def _settings(proposed: Mapping[str, Any], installed: Installed) -> Settings:
    own = installed.settings
    values = {**own, **{key: proposed[key] for key in FROM_SERVER}}
    if installed.model is None:
        _insist(proposed["loss"] in (None, own["loss"]), "model", "loss")
        values["loss"] = proposed["loss"]
        values["model"] = _model(proposed["model"], own["model"])
    # The noise must be stated. The server's own budget, accountant and claim to a secret sample count for nothing.
    unclaimed = {"epsilon": None, "delta": None}
    values["privacy"] = {**values["privacy"], **unclaimed, "accountant": "rdp", "amplification": False}
    values["dpsgd"] = {**values["dpsgd"], **unclaimed}
    settings = Settings(values)
    if None in (settings.top.client, settings.top.cohort, settings.top.public_seed):
        raise InputError("The briefing leaves settings to be chosen.")
    return settings


def _model(proposed: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    if proposed["name"] in _SELF_CONTAINED:
        MODELS.build(proposed)  # refuses `_target_`, as it does any key that is not the part's
        return proposed
    pinned = {key: proposed.get(key) for key in _PINNED if own.get(key, "") is None}
    chosen = {**own, **pinned}
    _insist(without_paths(chosen) == proposed, "model", "start it with the run's model keys")
    _insist(bool(chosen.get("digest", True)), "invalid", "no model.digest to check the installed weights by")
    return chosen


def _check_policy(settings: Settings, policy: Policy) -> None:
    mode, secagg = settings.name("privacy"), settings.secagg
    _insist(mode in policy.modes, "mode", f"privacy={mode} is not in policy.modes")
    _insist(
        settings.top.rounds <= MOST_ROUNDS and settings.train.epochs <= MOST_EPOCHS,
        "size",
        "rounds or epochs",
    )
    _insist((settings.top.client or 0) <= MOST_CLIENTS, "size", "client")
    minimum = f"policy.min_cohort={policy.min_cohort}"
    if settings.name("secagg") == "protocol":
        _insist((settings.top.cohort or 0) >= policy.min_cohort, "cohort", minimum)
        within = secagg.dropout is not None and secagg.dropout <= policy.max_dropout
        _insist(within, "tolerance", f"policy.max_dropout={policy.max_dropout}")
        _insist(
            secagg.collusion >= policy.min_collusion,
            "tolerance",
            f"policy.min_collusion={policy.min_collusion}",
        )
    else:
        _insist(mode != "distributed", "invalid", "a share of the noise hides nothing without the protocol")
        _insist(
            mode in ("local", "local_dpsgd") or policy.min_cohort == 1,
            "cohort",
            f"{minimum}, and no protocol",
        )


def _workloads(
    settings: Settings, task: TaskSpec, policy: Policy, installed: Installed
) -> tuple[Workload, ...]:
    sizes = (*task.input_shape, task.outputs)
    _insist(min(sizes) > 0 and task.vocabulary >= 0, "invalid", "the task")
    logits = task.outputs * (math.prod(task.input_shape) if task.kind == "next_token" else 1)
    _insist(max(math.prod(task.input_shape), logits // 16) <= MOST_INPUT_VALUES, "size", "one example")
    if installed.model is None and settings.name("model") in _SELF_CONTAINED:
        with torch.device("meta"):  # counts the weights without making them
            weights = sum(weight.numel() for weight in settings.model.build(task).parameters())
        _insist(weights <= policy.max_weights, "size", f"{weights:,} weights, over policy.max_weights")
    x, y = installed.example or blank_example(task)
    blank = FederatedData(ArrayClients.from_owners(x, y, np.zeros(len(x), np.int64), 1), None, task)
    load = load_workload(settings, blank, installed.model, installed.loss)
    if load.whole is None:
        return (load,)
    return dataclasses.replace(load, model=load.whole, example=(x, y)), load


def _cost(plan: Plan) -> Cost:
    """What the device will draw itself, or else what the server has declared that it will."""
    drawn, mode = plan.client_events, plan.settings.privacy
    adjacency = mode.adjacency(plan.settings.sampler)
    own, declared = drawn.get("user"), plan.server_event
    if declared is None:
        trust = "protocol" if plan.summation.terms.min_survivors else "nobody"
        return Cost(own, adjacency, trust, drawn.get("record"))
    return Cost(Together((own, declared)) if own else declared, adjacency, "server", drawn.get("record"))
