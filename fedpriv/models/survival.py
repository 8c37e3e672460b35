"""The Cox model's loss and the concordance index. Targets are [n, 2]: the event (0 if censored), then the time."""

import math

import numpy as np
import torch
from torch import Tensor

_PAIRS = 2**22


def cox_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """The negative partial log-likelihood of a batch, per patient, with Breslow's rule for tied times (Cox 1972)."""
    order = targets[:, 1].argsort(descending=True)
    risks, events, times = outputs.reshape(len(targets))[order], targets[order, 0], targets[order, 1]
    last_at_risk = torch.searchsorted(-times, -times, right=True) - 1
    return ((risks.logcumsumexp(0)[last_at_risk] - risks) * events).mean()


def concordance(risks: np.ndarray, targets: np.ndarray) -> float:
    """Harrell's C: of the pairs in which one patient's event is known to come first, the share ranked that way."""
    events, times = targets[:, 0] > 0, targets[:, 1]
    observed, agreeing, pairs = np.flatnonzero(events), 0.0, 0
    step = max(1, _PAIRS // len(times))
    for start in range(0, len(observed), step):
        some = observed[start : start + step, None]
        later = (times > times[some]) | ((times == times[some]) & ~events)
        agreeing += float((np.sign(risks[some] - risks)[later] + 1).sum(dtype=np.float64)) / 2
        pairs += int(later.sum())
    return agreeing / pairs if pairs else math.nan
