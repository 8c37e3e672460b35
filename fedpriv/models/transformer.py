"""Small transformers for text and for images, of layers that Opacus and vmap can both differentiate."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedpriv.core.checks import between
from fedpriv.core.errors import require
from fedpriv.core.task import PADDING, TaskSpec
from fedpriv.models.base import ModelSpec, require_images, require_text, token_count
from fedpriv.models.lstm import mean_over_tokens

_PATCHES_A_SIDE = 4


@dataclass(frozen=True)
class Transformer(ModelSpec):
    """Causal for next-token prediction. Otherwise it attends to the whole text and averages it."""

    self_contained = True

    width: int = 48
    depth: int = 2
    heads: int = 4

    def __post_init__(self) -> None:
        _check_sizes(self.width, self.depth, self.heads)

    def build(self, task: TaskSpec) -> nn.Module:
        require_text("transformer", task)
        return TextTransformer(self, task)


@dataclass(frozen=True)
class Vit(ModelSpec):
    """A vision transformer (Dosovitskiy et al. 2021) that averages its patches."""

    self_contained = True

    patch: int | None = None
    width: int = 48
    depth: int = 2
    heads: int = 4

    def __post_init__(self) -> None:
        between("model.patch", self.patch, 1)
        _check_sizes(self.width, self.depth, self.heads)

    def build(self, task: TaskSpec) -> nn.Module:
        require_images("vit", task, smallest=2)
        side = min(task.input_shape[1:])
        between("model.patch", self.patch, 1, side)
        return VisionTransformer(self, self.patch or math.ceil(side / _PATCHES_A_SIDE), task)


def _check_sizes(width: int, depth: int, heads: int) -> None:
    between("model.width", width, 1, 4096)
    between("model.depth", depth, 1, 64)
    between("model.heads", heads, 1)
    require(width % heads == 0, f"model.width={width} must be a multiple of model.heads={heads}: change one.")


class Block(nn.Module):
    """Self-attention and a dense layer, each behind a LayerNorm and beside a skip connection."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.dense = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, states: Tensor, hidden: Tensor | None) -> Tensor:
        queries, keys, values = (
            self.attention_in(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        scores = queries / math.sqrt(queries.shape[-1]) @ keys.mT
        if hidden is not None:
            scores = scores.masked_fill(hidden, torch.finfo(scores.dtype).min)
        states = states + self.attention_out((scores.softmax(-1) @ values).transpose(1, 2).flatten(2))
        return states + self.dense(states)


class Encoder(nn.Module):
    def __init__(self, positions: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.positions = nn.Embedding(positions, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.positions.weight, std=0.1)

    def forward(self, states: Tensor, hidden: Tensor | None = None) -> Tensor:
        """`hidden` is true where a position may not attend to another."""
        places = torch.arange(states.shape[1], device=states.device)
        states = states + self.positions(places.repeat(len(states), 1))  # Opacus needs a row for each example
        for block in self.blocks:
            states = block(states, hidden)
        return self.norm(states)


class TextTransformer(nn.Module):
    def __init__(self, spec: Transformer, task: TaskSpec) -> None:
        super().__init__()
        self.causal = task.kind == "next_token"
        self.embedding = nn.Embedding(token_count(task), spec.width)
        self.encoder = Encoder(task.input_shape[0], spec.width, spec.depth, spec.heads)
        self.head = nn.Linear(spec.width, task.outputs)
        nn.init.normal_(self.embedding.weight, std=0.3)

    def forward(self, ids: Tensor) -> Tensor:
        states = self.embedding(ids)
        if self.causal:
            future = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool, device=ids.device).triu(1)
            return self.head(self.encoder(states, future))
        return self.head(mean_over_tokens(self.encoder(states, (ids == PADDING)[:, None, None, :]), ids))


class VisionTransformer(nn.Module):
    def __init__(self, spec: Vit, patch: int, task: TaskSpec) -> None:
        super().__init__()
        channels, height, width = task.input_shape
        self.patches = nn.Sequential(
            nn.ZeroPad2d((0, -width % patch, 0, -height % patch)),
            nn.Conv2d(channels, spec.width, patch, patch),
        )
        positions = math.ceil(height / patch) * math.ceil(width / patch)
        self.encoder = Encoder(positions, spec.width, spec.depth, spec.heads)
        self.head = nn.Linear(spec.width, task.outputs)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(self.patches(images).flatten(2).mT).mean(1))
