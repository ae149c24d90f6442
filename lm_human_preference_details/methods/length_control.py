"""H4: a term c × log length joins the scores in the loss, so that they need only explain what length does not.

Shapes: B comparisons, N responses each.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..text.comparisons import Item
from .preferences import choice_loss, targets

LIMIT = 10.0  # of c, which would have none where the longer response always wins


def log_lengths(lengths: Sequence[Sequence[int]], count: int) -> Tensor:
    """-> [B, N]."""
    return torch.tensor([[*row, *[0] * (count - len(row))] for row in lengths]).log1p()


def fit_length_coef(items: Sequence[Item]) -> float:
    """The c with which the term alone best predicts the labels.

    It is fitted first. Beside a network, which can measure length too, it would get only what that left over.
    """
    lengths, best, verdicts = zip(*((item.lengths, int(item.label), item.verdict) for item in items), strict=True)
    counts, weights = torch.tensor(list(map(len, lengths))), torch.tensor([float(one.weight) for one in verdicts])
    logs, is_absent = log_lengths(lengths, int(counts.max())), torch.arange(int(counts.max())) >= counts[:, None]
    shares, margins = targets(best, verdicts, logs.shape[1])
    low, high = -LIMIT, LIMIT
    for _ in range(30):  # the loss is convex, so its slope says on which side the best c lies
        coef = torch.tensor((low + high) / 2, requires_grad=True)
        loss = weights @ choice_loss((coef * logs).masked_fill(is_absent, -math.inf), shares, margins)
        (slope,) = torch.autograd.grad(loss, coef)
        low, high = (coef.item() if slope <= 0 else low), (coef.item() if slope >= 0 else high)
    return (low + high) / 2
