"""Local SGD for a whole block of clients at once: the `vmap` and `layerwise` engines."""

import contextlib
import dataclasses
import math

import numpy as np
import torch
from torch import Tensor

from fedpriv.algorithms.minibatches import Epochs, schedule
from fedpriv.algorithms.settings import LocalTraining
from fedpriv.core.randomness import PublicStream, SecretStream
from fedpriv.data.base import ClientBlock
from fedpriv.engines.base import Trained
from fedpriv.engines.feed import to_device
from fedpriv.engines.local import LocalModel
from fedpriv.engines.loop import LoopTrainer
from fedpriv.engines.survey import Survey
from fedpriv.engines.vectorised import costs
from fedpriv.engines.vectorised.backbone import Backbone
from fedpriv.engines.vectorised.dense import Copies, TappedCopies
from fedpriv.engines.vectorised.factored import Factored
from fedpriv.engines.vectorised.stack import Stack, quiet_vmap
from fedpriv.engines.vectorised.updates import JoinedUpdates, PieceUpdates


@dataclasses.dataclass(frozen=True)
class Design:
    """What the block trainer knows about a model."""

    survey: Survey
    layerwise: bool
    backbone: Backbone | None = None
    features: int = 0
    """The numbers that the backbone gives for each example."""

    @classmethod
    def of(cls, local: LocalModel, x: Tensor, *, layerwise: bool) -> "Design":
        backbone = Backbone.find(local, x) if layerwise else None
        if backbone is None:
            return cls(Survey.of(local, x), layerwise)
        features = backbone.features(x.clone())
        with backbone.skipped():
            return cls(Survey.of(local, features), layerwise, backbone, features[0].numel())


class BlockTrainer:
    """Under `vmap` each client has a copy of every weight. `layerwise` picks each weight's form by cost."""

    def __init__(
        self,
        local: LocalModel,
        design: Design,
        settings: LocalTraining,
        *,
        factor: bool | None = None,
        recover: bool = True,
    ) -> None:
        """`factor` overrules the cost model. Without `recover`, one client's error stops the block."""
        self.description = ""
        self._local = local
        self._design = design
        self._settings = settings
        self._factor = factor
        self._loop = LoopTrainer(local, settings) if recover else None
        self._stack = Stack(local, settings, fast=design.layerwise)
        self._budget = costs.Budget.of(design.survey, local.device)
        self._tappable = [
            index
            for index, use in enumerate(design.survey.uses)
            if design.layerwise and use.kind in ("linear", "embedding")
        ]

    def _factoring(self, sizes: np.ndarray) -> dict[int, np.ndarray]:
        """For each weight that can be tapped, whether clients of these sizes keep it factored.

        The forms round differently, so a client's must follow from its own size: otherwise one client could
        change the others' updates, and move the sum by more than its clip norm.
        """
        uses, epochs = self._design.survey.uses, self._settings.epochs
        if self._factor is not None:
            return {i: np.full(len(sizes), self._factor and uses[i].calls == 1) for i in self._tappable}
        batches, shapes = -(-sizes // self._settings.batch_size), self._local.layout.shapes
        padded = batches * np.minimum(sizes, self._settings.batch_size)
        return {
            i: costs.factoring_pays(uses[i], shapes[i], padded * epochs, batches * epochs)
            for i in self._tappable
        }

    def alone(self, sizes: np.ndarray) -> np.ndarray:
        """Whether clients of these sizes are left to the loop. Like the forms, it follows from a client's own size."""
        design, widths = self._design, np.minimum(sizes, self._settings.batch_size)
        free = design.layerwise and design.backbone is None and self._loop is not None
        return free & costs.loop_pays(design.survey, self._budget, widths)

    def blocks(self, sizes: np.ndarray) -> list[np.ndarray]:
        layout, survey, settings = self._local.layout, self._design.survey, self._settings
        widths = np.clip(sizes, 1, settings.batch_size)
        kinds = [costs.width_class(widths), self.alone(sizes)]
        copied = np.full(len(sizes), float(layout.dimension))
        state = sizes * float(self._design.features)
        for index, factored in self._factoring(sizes).items():
            floats = costs.factor_floats(survey.uses[index], layout.shapes[index], sizes * settings.epochs)
            copied -= factored * layout.sizes[index]
            state += factored * floats
            kinds.append(factored)
        gradients = layout.dimension - sum(layout.sizes[index] for index in self._tappable)
        room = np.minimum(
            self._budget.step / (widths * survey.activations + gradients),
            self._budget.state / (state + copied + 1),
        )
        return costs.pack(sizes, np.stack(kinds, axis=1), room)

    @torch.enable_grad()
    def train(
        self, weights: Tensor, block: ClientBlock, public: PublicStream, secret: SecretStream
    ) -> Trained:
        if self._loop is None:
            return self._together(weights, block, public)
        if self.alone(block.sizes).all():
            return self._loop.train(weights, block, public, secret)
        with contextlib.suppress(Exception):
            return self._together(weights, block, public)
        # Halving the block ends with the culprit alone on the loop, which reports the error.
        if len(block.clients) <= 1:
            return self._loop.train(weights, block, public, secret)
        first, second = (self.train(weights, half, public, secret) for half in _halves(block))
        return Trained(
            JoinedUpdates(first.updates, second.updates),
            torch.cat([first.losses, second.losses]),
            failures=first.failures | second.failures,
        )

    def _together(self, weights: Tensor, block: ClientBlock, public: PublicStream) -> Trained:
        local, settings, backbone = self._local, self._settings, self._design.backbone
        device = local.device
        positions = dataclasses.replace(block, rows=np.arange(len(block.rows))) if backbone else block
        plan = schedule(positions, public, settings.epochs, settings.batch_size)
        forms = self._forms(weights.detach().to(device), block.sizes, plan)
        copies = {index: form for index, form in enumerate(forms) if type(form) is Copies}
        taps = {index: form for index, form in enumerate(forms) if isinstance(form, TappedCopies | Factored)}
        totals = torch.zeros(len(block.clients), device=device)
        with quiet_vmap(), contextlib.ExitStack() as context:
            features = None
            if backbone and plan.steps:
                features = backbone.block_features(local, block, settings)
                context.enter_context(backbone.skipped())
            for step in plan.steps:
                if features is None:
                    x, y = local.inputs(block, step.rows), local.targets(block, step.rows)
                else:
                    x, y = features[to_device(step.rows, device)], local.targets(block, block.rows[step.rows])
                k, real = len(step.counts), step.real.astype(np.float32)
                shares = to_device(real / step.counts[:, None].astype(np.float32), device)
                own = {index: form.values[:k] for index, form in copies.items()}
                done = self._stack.run((x, y, to_device(step.keys, device)), shares, own, taps)
                for index, form in copies.items():
                    form.descend(done.gradients[index])
                for index, tap in taps.items():
                    tap.learn(done.tapped[index], k)
                totals[:k] += (done.losses * to_device(real, device)).sum(1)
        seen = to_device((block.sizes * settings.epochs).astype(np.float32), device)
        losses = totals[to_device(np.argsort(plan.order), device)] / seen
        return Trained(PieceUpdates([form.finish() for form in forms], local.layout, plan.order), losses)

    def _forms(self, weights: Tensor, sizes: np.ndarray, plan: Epochs) -> list[Copies | Factored]:
        clients, settings = len(sizes), self._settings
        factoring = self._factoring(sizes.max(keepdims=True, initial=0))
        slots = sum(step.rows.shape[1] for step in plan.steps)
        forms: list[Copies | Factored] = []
        for index, start in enumerate(self._local.split(weights)):
            if index not in factoring:
                forms.append(Copies(start, clients, settings))
            elif factoring[index][0]:
                rows = math.ceil(slots * self._design.survey.uses[index].rows)
                forms.append(Factored(start, clients, rows, settings))
            else:
                forms.append(TappedCopies(start, clients, settings))
        return forms


def _halves(block: ClientBlock) -> list[ClientBlock]:
    at = len(block.clients) // 2
    row = int(block.starts[at])
    return [
        ClientBlock(block.clients[part], block.sizes[part], block.rows[rows], block.x, block.y)
        for part, rows in ((slice(at), slice(row)), (slice(at, None), slice(row, None)))
    ]
