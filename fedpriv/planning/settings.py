"""A run's settings as typed parts, read from the plain mapping that the config composes."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedpriv.algorithms.server import OPTIMISERS
from fedpriv.algorithms.settings import LocalTraining
from fedpriv.core.checks import between, fraction, positive
from fedpriv.core.components import parse
from fedpriv.core.errors import one_of
from fedpriv.data import PARTITIONS, SOURCES
from fedpriv.data.base import Partition, Source
from fedpriv.mechanisms import CLIPS, NOISES, SAMPLERS, SPENDINGS
from fedpriv.mechanisms.codecs import CODECS
from fedpriv.mechanisms.personal_budgets import Tiers
from fedpriv.mechanisms.trust_models import MODES, Budget
from fedpriv.models import ModelSpec, model_from_config
from fedpriv.secagg import AGGREGATIONS

MAX_CLIENTS = 100_000_000
MAX_ROUNDS = 10_000_000


@dataclass(frozen=True)
class Scalars:
    """The top-level keys."""

    client: int | None
    cohort: int | None
    rounds: int
    device: str
    seed: int | None
    public_seed: int | None
    convert_batchnorm: bool
    loss: str | None
    metrics: tuple[str, ...]
    tensorboard: bool
    weight_cap: int | None

    def __post_init__(self) -> None:
        between("client", self.client, 1, MAX_CLIENTS)
        between("cohort", self.cohort, 1, MAX_CLIENTS)
        between("rounds", self.rounds, 1, MAX_ROUNDS)
        between("weight_cap", self.weight_cap, 1)
        between("seed", self.seed, 0, 2**63)
        between("public_seed", self.public_seed, 0, 2**63)


@dataclass(frozen=True, kw_only=True)
class DpSgdSettings(Budget):
    """The budget and `clip_norm` are for DP-SGD beneath user-level DP; the rest is for `local_dpsgd` too."""

    clip_norm: float
    sample_rate: float | None
    steps: int | None
    expected_batch: float | None
    client_size: float | None = None

    key = "dpsgd"

    def __post_init__(self) -> None:
        super().__post_init__()
        between("dpsgd.clip_norm", self.clip_norm, 1e-9, 1e9)
        between("dpsgd.sample_rate", self.sample_rate, 1e-9, 1)
        between("dpsgd.steps", self.steps, 1, MAX_ROUNDS)
        positive("dpsgd.client_size", self.client_size)
        positive("dpsgd.expected_batch", self.expected_batch)


@dataclass(frozen=True)
class Faults:
    dropout: float

    def __post_init__(self) -> None:
        fraction("faults.dropout", self.dropout, zero=True)


@dataclass(frozen=True)
class HiddenState:
    feature_norm: float | None = None

    def __post_init__(self) -> None:
        positive("hidden_state.feature_norm", self.feature_norm)


@dataclass(frozen=True)
class Evaluation:
    every: int
    split: str
    validation_fraction: float

    def __post_init__(self) -> None:
        between("eval.every", self.every, 1)
        one_of("eval.split", self.split, ("test", "validation"))
        fraction("eval.validation_fraction", self.validation_fraction)


class Settings:
    """Checked on creation. Data and model settings are checked when first used: a device has its own."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = copy.deepcopy(dict(values))
        self.top = parse(Scalars, {key: values.get(key) for key in Scalars.__dataclass_fields__}, "")
        self.privacy = MODES.build(values.get("privacy"))
        self.dpsgd = parse(DpSgdSettings, values.get("dpsgd"), "dpsgd")
        self.sampler = SAMPLERS.build(values.get("sampler"))
        self.codec = CODECS.build(values.get("codec"))
        self.clip = CLIPS.build(values.get("clip"))
        self.noise = NOISES.build(values.get("noise"))
        self.spending = SPENDINGS.build(values.get("spending"))
        self.tiers = parse(Tiers, values.get("tiers"), "tiers")
        self.hidden_state = parse(HiddenState, values.get("hidden_state"), "hidden_state")
        self.secagg = AGGREGATIONS.build(values.get("secagg"))
        self.train = parse(LocalTraining, values.get("train"), "train")
        self.server = OPTIMISERS.build(values.get("server"))
        self.faults = parse(Faults, values.get("faults"), "faults")
        self.eval = parse(Evaluation, values.get("eval"), "eval")

    @cached_property
    def data(self) -> Source:
        return SOURCES.build(self.values.get("data"))

    @cached_property
    def partition(self) -> Partition:
        return PARTITIONS.build(self.values.get("partition"))

    @cached_property
    def model(self) -> ModelSpec:
        return model_from_config(self.values["model"])

    def name(self, group: str) -> str:
        """Which part fills a group."""
        return str(self.values[group]["name"])

    @property
    def user_budget(self) -> Budget | None:
        return self.privacy if self.privacy.unit == "user" else None

    @property
    def record_budget(self) -> Budget | None:
        if self.privacy.unit == "record":
            return self.privacy
        return self.dpsgd if self.dpsgd.given else None

    @property
    def accountant(self) -> str:
        needs_delta = self.privacy.delta is not None or self.record_budget is not None
        return self.privacy.accountant or self.noise.default_accountant(needs_delta)

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        """A copy with these dotted keys set."""
        values = copy.deepcopy(self.values)
        for key, value in changes.items():
            group, _, name = key.rpartition(".")
            (values[group] if group else values)[name] = value
        return Settings(values)

    def filled(self, defaults: Mapping[str, Any]) -> "Settings":
        """A copy with these dotted keys set where they are null."""
        return self.changed({key: value for key, value in defaults.items() if self._at(key) is None})

    def _at(self, key: str) -> Any:
        group, _, name = key.rpartition(".")
        return (self.values[group] if group else self.values).get(name)
