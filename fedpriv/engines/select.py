"""Picks the fastest engine that gives the reference's updates for this model."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from fedpriv.algorithms.dpsgd import DpSgd
from fedpriv.algorithms.settings import LocalTraining
from fedpriv.core.errors import require
from fedpriv.engines.base import Trainer
from fedpriv.engines.local import LocalModel
from fedpriv.engines.loop import LoopTrainer
from fedpriv.engines.per_example.ghost import BlockGradients
from fedpriv.engines.per_example.opacus_hooks import OneByOne, OpacusHooks
from fedpriv.engines.per_example.trainer import ClippedGradients, DpSgdTrainer
from fedpriv.engines.probe import PROBE_DPSGD, Disagreement, Probe, probe_settings
from fedpriv.engines.survey import Survey
from fedpriv.engines.vectorised.block import BlockTrainer, Design
from fedpriv.models.base import Loss, brief
from fedpriv.models.validation import Example

_FASTEST_FIRST = ("layerwise", "vmap", "loop")


def make_trainer(
    model: nn.Module,
    loss: Loss,
    settings: LocalTraining,
    *,
    example: Example,
    device: torch.device,
    dpsgd: DpSgd | None = None,
) -> Trainer:
    """`example` is a small batch (x, y) of the right shapes and types. The caller's model is left alone.

    The search starts at `settings.engine` and moves to a slower engine whenever one fails its probe.
    """
    require(settings.lr is not None, "train.lr is not set: give a learning rate, such as train.lr=0.1.")
    require(len(example[0]) > 0, "There is no example to try the model on: give one.")
    local = LocalModel(model, loss, device)
    engines = _Sgd(local, settings, example) if dpsgd is None else _DpSgd(local, settings, example, dpsgd)
    refusals: dict[str, list[str]] = {}
    for name in engines.order:
        try:
            return engines.build(name, _reasons(refusals))
        except Exception as error:
            cause = str(error) if isinstance(error, Disagreement) else brief(error)
            refusals.setdefault(cause, []).append("Opacus's hooks" if name == "loop" else name)
    return engines.reference(_reasons(refusals))


def _reasons(refusals: dict[str, list[str]]) -> str:
    parts = [f"not {' or '.join(names)}: {cause}" for cause, names in refusals.items()]
    return f" ({'; '.join(parts)})" if parts else ""


def _from(engine: str) -> tuple[str, ...]:
    return _FASTEST_FIRST if engine == "auto" else _FASTEST_FIRST[_FASTEST_FIRST.index(engine) :]


def _try(probe: Probe, make: Callable[[LocalTraining], Trainer], settings: LocalTraining) -> None:
    """Agreement is judged in float32. In a shorter format the engine must then run at all."""
    trial = probe_settings(settings)
    probe.check(make(trial))
    if settings.precision != trial.precision:
        probe.updates(make(dataclasses.replace(trial, precision=settings.precision)))


def _sample(local: LocalModel, probe: Probe) -> Tensor:
    return local.inputs(probe.block, np.arange(2))


@dataclasses.dataclass
class _Sgd:
    local: LocalModel
    settings: LocalTraining
    example: Example

    @property
    def order(self) -> tuple[str, ...]:
        return _from(self.settings.engine)[:-1]

    @functools.cached_property
    def _probe(self) -> Probe:
        return Probe(self.local, LoopTrainer(self.local, probe_settings(self.settings)), self.example)

    def reference(self, reasons: str) -> Trainer:
        return LoopTrainer(self.local, self.settings, f"loop: one client after another{reasons}")

    def build(self, name: str, reasons: str) -> Trainer:
        local = self.local
        design = Design.of(local, _sample(local, self._probe), layerwise=name == "layerwise")
        _try(self._probe, lambda s: BlockTrainer(local, design, s, factor=True, recover=False), self.settings)
        how = _layers(design) if design.layerwise else "a copy of the weights for each client of a block"
        trainer = BlockTrainer(local, design, self.settings)
        if trainer.alone(np.array([self.settings.batch_size])).all():
            how = f"the loop for clients whose batches fill a block; for the rest, {how}"
        trainer.description = f"{name}: {how}{reasons}"
        return trainer


def _layers(design: Design) -> str:
    kinds = {use.kind for use in design.survey.uses}
    parts = {
        "frozen backbone run once": design.backbone is not None,
        "grouped convolutions": design.survey.convolves,
        "embeddings factored where it pays": "embedding" in kinds,
        "Linear layers factored where it pays": "linear" in kinds,
    }
    return ", ".join(["blocks of clients", *(part for part, present in parts.items() if present)])


@dataclasses.dataclass
class _DpSgd:
    local: LocalModel
    settings: LocalTraining
    example: Example
    dpsgd: DpSgd

    @property
    def order(self) -> tuple[str, ...]:
        return _from(self.settings.engine)

    @functools.cached_property
    def _probe(self) -> Probe:
        trial = probe_settings(self.settings)
        reference = DpSgdTrainer(self.local, trial, PROBE_DPSGD, OneByOne(self.local, trial), "")
        return Probe(self.local, reference, self.example)

    def reference(self, reasons: str) -> Trainer:
        description = f"loop: DP-SGD with a backward pass for each example{reasons}"
        return DpSgdTrainer(
            self.local, self.settings, self.dpsgd, OneByOne(self.local, self.settings), description
        )

    def build(self, name: str, reasons: str) -> Trainer:
        local = self.local
        engine: Callable[..., ClippedGradients]
        if name == "loop":
            engine, how = functools.partial(OpacusHooks, local), "Opacus's hooks, one client after another"
        else:
            survey = Survey.of(local, _sample(local, self._probe))
            engine = functools.partial(BlockGradients, local, survey, layerwise=name == "layerwise")
            how = f"{'ghost clipping' if name == 'layerwise' else 'per-example gradients'}, blocks of clients"
        _try(
            self._probe,
            lambda s: DpSgdTrainer(local, s, PROBE_DPSGD, engine(s, recover=False), ""),
            self.settings,
        )
        description = f"{name}: DP-SGD by {how}{reasons}"
        return DpSgdTrainer(local, self.settings, self.dpsgd, engine(self.settings), description)
