"""The loss that uses all that labellers said, for reward models and DPO. Shapes: B comparisons, N responses each."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from ..engine.packing import send
from ..text.verdicts import Verdict


def targets(best: Sequence[int], verdicts: Sequence[Verdict], count: int) -> Tensor:
    """Each response's share of the judges, and the margin that it must overcome. -> [2, B, N], on the host."""
    table = torch.zeros(2, len(best), count)
    for shares, margins, index, verdict in zip(*table, best, verdicts, strict=True):
        shares[index], margins[index] = 1, 0 if verdict.is_tie else verdict.margin
        shares[: len(verdict.shares)] = torch.tensor(verdict.shares)
    return table


def choice_loss(logits: Tensor, shares: Tensor, margins: Tensor) -> Tensor:
    """H1, H2: the mean, over the judges, of -log softmax at the response that each chose. Each [B, N] -> [B]."""
    logprobs = (logits - margins).log_softmax(1)
    return -(shares * logprobs.masked_fill(shares == 0, 0)).sum(1)  # a missing response's logit is -inf


def weight_shares(micro_batches: Sequence[Sequence[Verdict]], accelerator: Accelerator) -> list[Tensor]:
    """H3: what to multiply each micro-batch's losses by, so that the step is a weighted mean over all ranks."""
    weights = torch.tensor([[verdict.weight for verdict in part] for part in micro_batches], dtype=torch.float32)
    weights = send(weights, accelerator.device)
    usual = accelerator.reduce(weights.sum(1).mean(), "mean")  # since gradients are averaged over both
    return list(weights / usual.clamp(min=1e-30))


def weighted_mean(values: Iterable[float], verdicts: Sequence[Verdict]) -> float:
    total = math.fsum(verdict.weight for verdict in verdicts)
    return float(np.dot(list(values), [verdict.weight for verdict in verdicts]) / total) if total else 0.0
