"""Hugging Face networks as modules from one tensor to one tensor, which is what the trainers take."""

import contextlib
import inspect
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.core.task import PADDING

_NEVER = -1e4
"""The logit of the padding id, and what is added to the attention paid to a masked position."""
_TEXTS_AT_ONCE = 32


class _Wrapper(nn.Module):
    """The network always acts as it does in evaluation: no dropout, and BatchNorm keeps its statistics."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network.eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network.eval()
        return self


class _Text(_Wrapper):
    """Its inputs are the tokenizer's ids plus one, with `PADDING` on the right."""

    def __init__(self, network: Any, causal: bool) -> None:
        super().__init__(network)
        self.causal = causal
        self.padding = getattr(network.config, "pad_token_id", None) or 0
        # Building a mask, transformers branches on its values, which rules out the vmap engines. A finished
        # mask avoids that, where the network takes one.
        self.finished_mask = False
        x = torch.tensor([[2, 3, 4, 5], [3, 2, PADDING, PADDING]])
        with torch.no_grad():
            expected, agrees = self._run(x)[x != PADDING], False
            self.finished_mask = True
            with contextlib.suppress(Exception):
                agrees = torch.allclose(self._run(x)[x != PADDING], expected, rtol=1e-3, atol=1e-4)
        self.finished_mask = agrees

    def _run(self, x: Tensor) -> Tensor:
        real = x != PADDING
        mask = real.long()
        if self.finished_mask:
            seen = real[:, None, None, :].expand(-1, 1, x.shape[1], -1)
            mask = torch.where(seen.tril() if self.causal else seen, 0.0, _NEVER)
        return self.network(input_ids=torch.where(real, x - 1, self.padding), attention_mask=mask)[0]


class TextEncoder(_Text):
    """The mean of a text's last hidden states, standardised."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training or len(x) <= _TEXTS_AT_ONCE:
            return self._pooled(x)
        # Texts of like length go together, without the padding that they share.
        ends = ((x != PADDING) * torch.arange(1, x.shape[1] + 1, device=x.device)).amax(1).clamp(min=1)
        order = ends.argsort(stable=True)
        parts = [self._pooled(x[rows, : int(ends[rows[-1]])]) for rows in order.split(_TEXTS_AT_ONCE)]
        return torch.cat(parts)[order.argsort()]

    def _pooled(self, x: Tensor) -> Tensor:
        real = (x != PADDING).unsqueeze(-1)
        return _standardised((self._run(x) * real).sum(1) / real.sum(1).clamp(min=1))


class LanguageModel(_Text):
    """Logits for the next token at each position, numbered as the inputs are."""

    def __init__(self, network: Any, tokens: int) -> None:
        super().__init__(network, causal=True)
        self.tokens = tokens

    def forward(self, x: Tensor) -> Tensor:
        logits = self._run(x)
        return functional.pad(logits, (1, self.tokens - 1 - logits.shape[-1]), value=_NEVER)


class ImageEncoder(_Wrapper):
    """The class token's last state, or else the mean over positions, standardised."""

    gain: Tensor
    shift: Tensor

    def __init__(self, network: Any, side: int, gain: Tensor, shift: Tensor) -> None:
        """Images are scaled to `side` pixels, and each channel becomes `gain` × x + `shift`."""
        super().__init__(network)
        self.side = side
        self.register_buffer("gain", gain.view(-1, 1, 1))
        self.register_buffer("shift", shift.view(-1, 1, 1))
        names = [name.rpartition(".")[2] for name, _ in network.named_parameters()]
        self.class_token = "cls_token" in names or "class_embedding" in names
        stretches = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if stretches else {}

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] != (self.side, self.side):
            shrinks = max(x.shape[2:]) > self.side
            x = functional.interpolate(x, (self.side, self.side), mode="bilinear", antialias=shrinks)
        states = self.network(pixel_values=x * self.gain + self.shift, **self.options)[0]
        if states.dim() == 4:
            return _standardised(states.mean((2, 3)))
        return _standardised(states[:, 0] if self.class_token else states.mean(1))


def _standardised(features: Tensor) -> Tensor:
    """Within each example, so that one learning rate and one clip norm suit every backbone."""
    return functional.layer_norm(features, features.shape[1:])
