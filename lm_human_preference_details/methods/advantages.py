"""How much better than expected each token turned out: by a critic's values, or within a group of K responses."""

import torch
from torch import Tensor

from ..settings.policy import PPO
from ..train_policy_accelerate import gae, whiten


def rloo(returns: Tensor) -> Tensor:
    """G2: each return less the mean of the others in its group. [groups, K] -> [groups, K]."""
    return returns - (returns.sum(1, keepdim=True) - returns) / (returns.shape[1] - 1)


def grpo(returns: Tensor, scale: bool = True) -> Tensor:
    """G3: each return less its group's mean, in units of the group's deviation. [groups, K] -> [groups, K]."""
    deviation, mean = torch.std_mean(returns, dim=1, keepdim=True)
    return (returns - mean) / (deviation + 1e-4 if scale else 1)


def within_groups(rewards: Tensor, ppo: PPO) -> Tensor:
    """G6: each response's advantage, while its group still stands together. [B, T] -> [B]."""
    returns = rewards.sum(1).view(-1, ppo.group_size)
    return (rloo(returns) if ppo.advantage == "rloo" else grpo(returns, ppo.whiten_advantages)).flatten()


def above_their_group(scores: Tensor, ppo: PPO) -> Tensor:
    """G6: in PPO, a group tells how its query scores, which a critic would take long to learn. [B] -> [B]."""
    has_baseline = ppo.advantage == "gae" and ppo.group_size > 1
    return rloo(scores.view(-1, ppo.group_size)).flatten() if has_baseline else scores


def by_values(
    rewards: Tensor, values: Tensor, has_action: Tensor, has_value: Tensor, ppo: PPO
) -> tuple[Tensor, Tensor]:
    """A18 to A20: a minibatch's advantages and returns. Whitening never spans just a micro-batch. All [B, T]."""
    if ppo.whiten_rewards:
        rewards = whiten(rewards, has_value, keep_mean=True)
    advantages, returns = gae(rewards, values, ppo.gamma, ppo.lam)
    return whiten(advantages, has_action) if ppo.whiten_advantages else advantages.where(has_action, 0), returns
