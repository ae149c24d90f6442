"""What lmhp-policy logs besides the PPO script's metrics, and what it leaves out of those."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from ..text.codec import Codec
from ..text.queries import CutQuery
from ..train_policy_accelerate import Rollout, masks, unpadded, variety


def group_metrics(rollout: Rollout, size: int, accelerator: Accelerator) -> dict[str, Any]:
    """G6: a group with equal scores teaches nothing. Its responses may well be alike, so one counts for variety."""
    groups, firsts = accelerator.gather((rollout.scores.view(-1, size), rollout.responses[::size].contiguous()))
    equal = (groups == groups[:, :1]).all(1).float().mean()
    return {"objective/equal_groups": equal, "objective/variety": variety(firsts)} if size > 1 else {}


def sampler_gap(rollout: Rollout, sampled: Any, accelerator: Accelerator) -> dict[str, Any]:
    """How far a token's log-prob in training is from the one with which it was drawn, in the mean."""
    has_action, _ = masks(rollout.responses)
    gaps = (rollout.logprobs - sampled).abs().where(has_action, 0)
    total, count = accelerator.reduce(torch.stack([gaps.sum(), has_action.sum()]))
    return {"objective/sampler_gap": total / count}


def measured(figures: dict[str, Any], has_values: bool, has_reference: bool) -> dict[str, Any]:
    """Without those of a critic or a reference that the run does not have."""
    absent = []
    if not has_values:
        absent.append(r"ppo/(loss/value|val/(clipfrac|vpred|error|mean|var)|returns/).*")
    if not has_reference:
        absent.append(r"(objective/|eval/)?kl")
    return {name: value for name, value in figures.items() if not re.fullmatch("|".join(absent), name)}


def sample_table(queries: Sequence[CutQuery], rollout: Rollout, rewards: Tensor, codec: Codec) -> dict[str, list[Any]]:
    return {
        "query": [codec.decode(query.ids) for query in queries],
        "response": [codec.decode_response(ids) for ids in unpadded(rollout.responses)],
        "kl": rollout.kl.sum(1).tolist(),
        "score": rollout.scores.tolist(),
        "reward": rewards.sum(1).tolist(),
    }
