"""The losses of lmhp-policy: the PPO script's, and what the other methods and the options add to it.

Shapes: B responses, Q query tokens, T response tokens.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..engine.logprobs import read_responses
from ..engine.packing import send
from ..settings.policy import PPO
from ..train_policy_accelerate import Rollout, masks, policy_loss, value_loss


class Objective(NamedTuple):
    ppo: PPO
    temperature: float
    kl_coef: float
    has_sampled_logprobs: bool = False  # the rollout's are sampling's, which round otherwise than a pass's


def token_weights(has_action: Tensor, kind: str, usual_count: Tensor) -> Tensor:
    """G4: what each token weighs, against a plain mean over `usual_count` tokens. [B, T] -> [B, T], 0 at a pad."""
    rows, length = has_action.shape
    divisors: Any = {"response": rows * has_action.sum(1, keepdim=True), "constant": rows * length, "sum": rows}
    return has_action * usual_count / divisors.get(kind, usual_count)


def estimate_kl(log_ratio: Tensor, estimator: str, ratio: Tensor | float = 1) -> Tensor:
    """G5: each token's KL, from its log π - log ρ. `ratio` is π over the policy that sampled. All [B, T]."""
    if estimator in ("k1", "k2"):
        return log_ratio if estimator == "k1" else log_ratio.square() / 2
    return (torch.expm1(-log_ratio) + log_ratio) * (ratio if estimator == "k3_ratio" else 1)


def ppo_loss(
    policy: Callable[..., Any],
    batch: Rollout,
    advantages: Tensor,
    returns: Tensor,
    usual_counts: Tensor,
    objective: Objective,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of one micro-batch, and its statistics (A26), all of which are logged. advantages, returns [B, T].

    `usual_counts` [2] are the numbers of actions and of values in the minibatch's average micro-batch.
    The batch's ids are on the host, so that picking out the real tokens does not wait for the device.
    """
    ppo = objective.ppo
    logprobs, entropy, values = policy(batch.prompts, batch.responses, objective.temperature)
    actions, valued = (send(mask.nonzero(as_tuple=True), values.device) for mask in masks(batch.responses))
    responses = send(batch.responses, values.device)
    has_action, _ = masks(responses)
    drift = logprobs - batch.logprobs
    # G6: before the only step, a ratio is 1. Measured, it could be clipped by rounding alone.
    log_ratios = logprobs - logprobs.detach() if ppo.has_one_step() else drift
    weights = token_weights(has_action, ppo.token_weights, usual_counts[0])

    ratios, gains = log_ratios.exp(), weights * advantages
    if ppo.advantage == "rloo":  # G2: the whole response is one action, of which each token carries an equal part
        ratios = log_ratios.sum(1, keepdim=True).exp().expand_as(log_ratios)
        gains = gains / has_action.sum(1, keepdim=True)
    rise = ppo.cliprange if ppo.cliprange_high is None else ppo.cliprange_high
    policy_term, clipfrac = policy_loss(ratios[actions], gains[actions], 1 - ppo.cliprange, 1 + rise)  # B14: no pads
    value_term, value_clipfrac = value_loss(values[valued], batch.values[valued], returns[valued], ppo.cliprange_value)

    token_terms = policy_term
    if ppo.ent_coef:
        token_terms = token_terms - ppo.ent_coef * entropy[actions].mean()
    if ppo.kl_in == "loss" and objective.kl_coef:
        kl = estimate_kl(batch.kl + drift, ppo.kl_estimator, log_ratios.exp())
        token_terms = token_terms + objective.kl_coef * (weights * kl)[actions].mean()
    # B17: a micro-batch counts by its tokens, so that splitting a minibatch leaves its step unchanged.
    action_share, value_share = len(actions[0]) / usual_counts[0], len(valued[0]) / usual_counts[1]
    loss = action_share * token_terms + ppo.vf_coef * value_share * value_term

    change = log_ratios if objective.has_sampled_logprobs else drift  # sampling's rounding is no change of the policy
    stats = {
        "loss/policy": policy_term,
        "loss/value": value_term,
        "loss/total": loss / action_share,
        "policy/entropy": entropy,
        "policy/approxkl": 0.5 * change**2,
        "policy/clipfrac": clipfrac,
        "val/clipfrac": value_clipfrac,
        "val/vpred": values,
        "val/error": (values - returns) ** 2,
        "ratios": change.exp(),
        "advantages": advantages,
        "returns": returns,
        "responses": responses,
        "drift": drift,  # for `run_epochs`
    }
    return loss, {name: value.detach() for name, value in stats.items()}


def pretraining_loss(lm: PreTrainedModel, blocks: Tensor, coef: float) -> tuple[Tensor, dict[str, Tensor]]:
    """C2: the cross-entropy of plain text [B, Q + T], so that the policy stays a language model."""
    prompts, responses = blocks.cpu().tensor_split([1], dim=1)
    logprobs, *_ = read_responses(lm, prompts, responses, temperature=1)
    return -coef * logprobs.mean(), {"loss/pretraining": -logprobs.detach().mean()}
