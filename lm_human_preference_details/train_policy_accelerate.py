"""Tune a language model against a reward with PPO, as in Ziegler et al. (2019) and Stiennon et al. (2020).

Each update:
  1. Take queries, and sample a response to each from the policy.
  2. Score each response up to its end: a full stop after a minimum length (2019), or EOS (2020).
  3. Turn the score into a reward for each token, charging for the KL from the frozen reference model.
  4. Estimate how much better than expected each token turned out: its advantage.
  5. For a few epochs, make the better tokens more likely, but only so far, and fit the values to the returns.
  6. Raise or lower the price of KL, to hold the KL near its target.

    python train_policy_accelerate.py --base_model distilbert/distilgpt2 --ppo.total_episodes 1024 \\
        --rewards.trained_model models/quickstart/reward --task.query_dataset data/quickstart

Shapes: B responses, Q query tokens, T response tokens, L tokens in all, V vocabulary, d hidden size.
A query is bare; a prompt is a query with its prefix and suffix. A score is one number a response; rewards are one
a token. Numbers such as A14 (2019) and B12 (2020) are the details listed in docs/details.md.
This file runs when copied alone. For chat models, LoRA, RLOO, GRPO and the rest, use `lmhp-policy`.
"""

import argparse
import atexit
import contextlib
import copy
import fcntl
import functools
import importlib
import inspect
import io
import itertools
import json
import math
import os
import re
import resource
import runpy
import shlex
import shutil
import sys
import time
import uuid
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

import tyro

# ---- Arguments


@dataclass
class RunArgs:
    exp_name: str = Path(__file__).stem  # the run is named <exp_name>__<seed>__<unix time>
    seed: int = 1  # seeds the new heads, the order of the data and the samples
    track: bool = False  # log to wandb as well, which then receives sample queries and responses
    wandb_project_name: str = "cleanrl"  # wandb project
    wandb_entity: str | None = None  # wandb team
    cuda: bool = True  # use a GPU if there is one
    base_model: str = "gpt2"  # pretrained model and tokenizer: a Hub id or a folder
    print_sample_output_freq: int = 10  # updates between samples and held-out checks; 0 checks only at the end
    use_tensorflow_adam: bool = True  # TensorFlow's Adam, whose first steps are gentler; otherwise torch's
    weight_decay: float = 0  # AdamW's decay, which spares biases and norms
    decay_all: bool = False  # apply weight_decay to biases and norms too
    scheduler: Literal["linear", "cosine", "constant"] = "linear"  # how the rate falls
    dtype: Literal["fp32", "bf16"] | None = None  # of the arithmetic and the frozen weights; None: accelerate's
    gradient_checkpointing: bool = False  # compute each layer again in the backward pass, to hold fewer activations
    deepspeed: bool = False  # hold the frozen models in bf16, whatever the dtype; needs a DeepSpeed launch
    offload_reference: bool = False  # keep the reference on the CPU between uses
    resume: bool = False  # go on from the checkpoint or, if there is none yet, start from the beginning
    overwrite: bool = False  # replace a model that is already saved at save_path and, without resume, its checkpoint
    argv: tyro.conf.Suppress[tuple[str, ...]] = ()  # what was typed: some defaults give way unless they were
    origins: tyro.conf.Suppress[dict[str, str]] = field(default_factory=dict)  # of what a record or the data decided


@dataclass
class Task:
    query_dataset: str = "books"  # a file or folder of queries, or books, tldr, tldr_part, cnndm or dummy
    query_length: int = 64  # Q: the most tokens of a query; on your own data, the default holds the longest
    response_length: int = 24  # T: tokens sampled for each response; on your own data, the default is measured
    temperature: float = 0.7  # divides the logits, in sampling and in every log-prob
    start_text: str = ""  # one token: a query starts after its first occurrence (in any text flag, \n is a newline)
    end_text: str = ""  # one token: a query ends with its last occurrence
    query_prefix: str = ""  # text before each query; the reward model does not see it
    query_suffix: str = ""  # text after each query; the reward model does not see it
    stop_at_eos: bool = False  # a response ends with EOS, as in 2020 and with a measured T; else it has T tokens
    keep_end: bool = True  # a long query keeps its last Q tokens; a document, as in 2019, always keeps its first
    chat_template: bool = True  # a model with a chat template is refused, unless this is off


@dataclass
class PolicyTask(Task):
    truncate_token: int | None = 13  # GPT-2's id for what ends a scored response (13 is "."); None scores all
    truncate_text: str = ""  # that text itself, in place of truncate_token
    truncate_after: int = 16  # the first slot, from 0, at which that token counts
    # the score of a response that does not end; None leaves it the reward's. For any reward but our normalised model,
    # the default is lowest: it, or an empty one, beats none in the batch that ended.
    penalty_reward_value: float | Literal["lowest"] | None = -1


@dataclass
class AdaptiveKL:
    target: float | None = 6.0  # the KL a response to steer towards; None keeps kl_coef fixed
    horizon: int = 10000  # episodes over which kl_coef changes by about a fifth at most


@dataclass
class Rewards:
    trained_model: str = "models/reward/pytorch_model.bin"  # a saved reward model; empty leaves the head untrained
    function: str = ""  # FILE.py:NAME, in place of a model; NAME(queries, responses) gives a number for each text
    kl_coef: float = 0.15  # the starting price of KL
    adaptive_kl: AdaptiveKL | None = field(default_factory=AdaptiveKL)


@dataclass
class Critic:
    separate: bool = False  # read values from a copy of the reward model, not from a head on the policy
    lr: float | None = None  # starting rate of the critic or the value head; None is ppo.lr


@dataclass
class PPO:
    total_episodes: int = 1000000  # responses in all, rounded up to whole updates
    local_batch_size: int = 64  # responses a rank an update
    local_rollout_batch_size: int = 64  # responses that a rank samples at once
    nminibatches: int = 1  # optimiser steps an epoch; must divide the batch
    noptepochs: int = 4  # passes over each rollout
    gradient_accumulation_steps: int = 1  # micro-batches that a minibatch is split into; must divide it
    lr: float = 1e-5  # Adam's starting rate
    eps: float = 1e-5  # Adam's epsilon
    cliprange: float = 0.2  # how far a token's probability ratio may usefully move from 1
    cliprange_value: float = 0.2  # how far a value may usefully move from the rollout's
    vf_coef: float = 0.1  # weight of the value loss
    gamma: float = 1  # discount a token
    lam: float = 0.95  # GAE's lambda
    whiten_rewards: bool = True  # scale each minibatch's rewards to variance 1


@dataclass
class Args(RunArgs):
    save_path: str = "models/policy"  # folder for the tuned model; empty saves nothing
    checkpoint_every: int = 50  # updates between checkpoints in <save_path>.checkpoints; 0 writes none
    upload_model: bool = False  # push the saved model to the Hugging Face Hub
    hf_public: bool = False  # let anyone see the upload
    hf_entity: str = ""  # owner of the upload; empty is the logged-in user
    offload_reward: bool = False  # keep the reward model on the CPU between uses
    task: PolicyTask = field(default_factory=PolicyTask)
    rewards: Rewards = field(default_factory=Rewards)
    critic: Critic = field(default_factory=Critic)
    ppo: PPO = field(default_factory=PPO)


# The published settings, which `--task NAME` makes the defaults. Sizes are for each of eight ranks.
BOOKS = Task("books", start_text=".", end_text=".", keep_end=False, chat_template=False)
TLDR = Task("tldr", 500, 75, query_suffix="\n\nTL;DR:", keep_end=False, chat_template=False)
CNNDM = replace(TLDR, query_dataset="cnndm", temperature=0.5, end_text="\n", query_prefix="Article:\n\n")
POSTS = Task("data/summarize/posts", 512, 53, stop_at_eos=True, chat_template=False)
PRESETS = {
    "sentiment": Args(task=PolicyTask(**asdict(BOOKS))),
    "descriptiveness": Args(task=PolicyTask(**asdict(BOOKS))),
    "tldr": Args(
        task=PolicyTask(**asdict(TLDR), truncate_token=198, truncate_after=55),
        rewards=Rewards(kl_coef=0.03, adaptive_kl=AdaptiveKL(target=None)),
        ppo=PPO(local_batch_size=4, lr=2e-6, whiten_rewards=False),
    ),
    "cnndm": Args(
        task=PolicyTask(**asdict(CNNDM), truncate_token=198, truncate_after=55),
        rewards=Rewards(kl_coef=0.01, adaptive_kl=AdaptiveKL(target=None)),
        ppo=PPO(local_batch_size=4, lr=2e-6, whiten_rewards=False),
    ),
    "summarize": Args(
        base_model="models/sft",
        use_tensorflow_adam=False,
        weight_decay=0.01,
        decay_all=True,
        task=PolicyTask(**asdict(POSTS)),
        rewards=Rewards(kl_coef=0.05, adaptive_kl=AdaptiveKL(target=None)),
        critic=Critic(separate=True),
        ppo=PPO(gradient_accumulation_steps=4, lr=3e-6, whiten_rewards=False),
    ),
}

if __name__ == "__main__" and {"-h", "--help"} & set(sys.argv):  # it need not wait seconds for the libraries below
    summary = f"{__doc__.splitlines()[0]}\n\n--task NAME starts from published settings: {', '.join(PRESETS)}."
    tyro.cli(tyro.conf.AvoidSubcommands[Args], args=["--help"], description=summary, use_underscores=True)

import ftfy
import huggingface_hub
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import gather, gather_object, set_seed
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

# ---- The algorithm

PAD = -1  # A4, B5: outside every vocabulary, so it is never EOS and no model can sample it


def truncate(responses: Tensor, token: int | None, after: int) -> tuple[Tensor, Tensor]:
    """A15: pad what follows the first `token` at a slot ≥ `after`. [B, T] -> [B, T], and which rows have one [B]."""
    if token is None:
        return responses, torch.ones_like(responses[:, 0], dtype=torch.bool)
    ends = responses == token
    ends[:, :after] = False
    past_the_end = ends.cumsum(1) - ends.long() > 0
    return responses.masked_fill(past_the_end, PAD), ends.any(1)


def penalise(scores: Tensor, ended: Tensor, is_empty: Tensor, penalty: float | str | None) -> Tensor:
    """A16, B11: a response that does not end gets a fixed score. All [B].

    That needs scores of a known scale. At any other, it scores no more than the lowest that ended, on any rank, so
    going on never pays. Nor does an empty one, or else saying nothing would be the safe way to end.
    """
    if isinstance(penalty, str):
        lowest = gather(scores.where(ended, math.inf)).min()
        return scores.where(ended & ~is_empty, scores.minimum(lowest))
    return scores if penalty is None else scores.where(ended, penalty)


def masks(responses: Tensor) -> tuple[Tensor, Tensor]:
    """B12: the slots that hold an action, and those that have a value. [B, T] -> [B, T], [B, T].

    The second is one slot longer, for the value of the finished response. Without pads, as in 2019, both are all true.
    """
    has_action = responses != PAD
    return has_action, F.pad(has_action[..., :-1], (1, 0), value=True)


def shape_rewards(scores: Tensor, kl: Tensor, kl_coef: float, has_value: Tensor) -> Tensor:
    """A17, B13: each token pays its KL, and the last slot with a value earns the score. [B], [B, T] -> [B, T]."""
    rewards = -kl_coef * kl
    rewards[torch.arange(len(scores)), has_value.sum(1) - 1] += scores
    return rewards


def whiten(values: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
    """A18, B14: population variance 1 over all the mask's elements at once, and 0 outside it. All [B, T]."""
    mean = values.where(mask, 0).sum() / mask.sum()
    variance = (values - mean).where(mask, 0).square().sum() / mask.sum()
    white = (values - mean) * torch.rsqrt(variance + 1e-8)
    return (white + mean if keep_mean else white).where(mask, 0)


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """A19: generalised advantage estimation. [B, T], [B, T] -> advantages [B, T], returns [B, T]."""
    next_values = F.pad(values[:, 1:], (0, 1))  # nothing follows the last token
    advantages = rewards + gamma * next_values - values  # so far, each token's own surprise
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages, advantages + values


def policy_loss(ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """A21: a probability ratio gains nothing by leaving low to high. Both [tokens] -> the loss, the share clipped."""
    return pessimistic_mean(-advantages * ratios, -advantages * ratios.clamp(low, high))


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> tuple[Tensor, Tensor]:
    """A22: nor does a value by straying from the rollout's. All [tokens] -> the loss, and the share clipped."""
    clipped = values.clamp(old_values - cliprange, old_values + cliprange)
    return pessimistic_mean(0.5 * (values - returns) ** 2, 0.5 * (clipped - returns) ** 2)


def pessimistic_mean(losses: Tensor, clipped_losses: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of the worse loss a token. A26: a token counts as clipped if its clipped loss is strictly the worse."""
    return torch.maximum(losses, clipped_losses).mean(), (clipped_losses > losses).float().mean()


def adapt_kl_coef(kl_coef: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """A24: KL costs more while it is above its target, and less while it is below."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * episodes / horizon)


def anneal(progress: float, scheduler: str) -> float:
    """A12, A25: the share of the starting rate that is left once this share of the run is done."""
    return {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1}[scheduler]


def as_in_tensorflow(adam: torch.optim.Optimizer, *_: Any) -> None:
    """A27: TensorFlow's Adam adds eps before it corrects the bias. So torch's gets a larger eps before each step."""
    moving = [(group, weight) for group in adam.param_groups for weight in group["params"] if weight.grad is not None]
    if not moving:
        return
    steps_taken = torch.stack([adam.state[weight].get("step", weight.new_zeros(())) for _, weight in moving])
    for (group, _), step in zip(moving, steps_taken.tolist(), strict=True):
        group["eps"] = adam.defaults["eps"] / math.sqrt(1 - group["betas"][1] ** (step + 1))


# ---- Models and sampling


def model_inputs(ids: Tensor, start: int = 0) -> dict[str, Tensor]:
    """A4: pads are hidden from attention and take up no position. ids [B, L]; columns before `start` are cached."""
    real = ids != PAD
    positions = real.cumsum(1) - real.long()
    return {
        "input_ids": ids.masked_fill(~real, 0)[:, start:],
        "position_ids": positions[:, start:],
        "attention_mask": real.long(),
    }


def hidden_states(trunk: PreTrainedModel, ids: Tensor) -> Tensor:
    """[B, L] -> [B, L, d]."""
    return trunk(**model_inputs(ids), use_cache=False).last_hidden_state


def in_fp32(layer: nn.Linear, hidden: Tensor) -> Tensor:
    """A last layer's output. bf16 would round away a gap between two scores, and a whole nat of a large logit."""
    with torch.autocast(hidden.device.type, enabled=False):
        return F.linear(hidden.float(), layer.weight.float(), None if layer.bias is None else layer.bias.float())


def draw(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Invert the CDF, which takes one random number a row where torch.multinomial draws V. [B, V], [B, 1] -> [B, 1]."""
    cdf = probabilities.cumsum(-1)
    return torch.searchsorted(cdf, (1 - uniform) * cdf[:, -1:]).clamp(max=cdf.shape[1] - 1)


@torch.no_grad()
def sample(lm: PreTrainedModel, prompts: Tensor, length: int, temperature: float, eos: int | None = None) -> Tensor:
    """A5: T tokens from the whole of softmax(logits / τ). B11: given an `eos`, PAD follows it. [B, Q] -> [B, T].

    Not `lm.generate`, which would inherit top-k, penalties and stopping rules from the checkpoint.
    """
    ids, cache, cached = F.pad(prompts, (0, length), value=PAD), None, 0
    ended = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    for column in range(prompts.shape[1], ids.shape[1]):
        output = lm.base_model(**model_inputs(ids[:, :column], cached), cache=cache, use_cache=True)
        cache, cached = output.cache, column
        logits = in_fp32(lm.get_output_embeddings(), output.last_hidden_state[:, -1])  # [B, V]
        tokens = draw((logits / temperature).softmax(-1), torch.rand(len(ids), 1, device=ids.device))[:, 0]
        ids[:, column] = tokens.masked_fill(ended, PAD)
        if eos is not None:
            ended |= tokens == eos
            if ended.all():
                break
    return ids[:, prompts.shape[1] :]


def pick(logprobs: Tensor, responses: Tensor) -> Tensor:
    """The log-probs of the tokens that were sampled, and 0 at the pads. [B, T, V], [B, T] -> [B, T]."""
    return logprobs.gather(-1, responses.clamp(min=0).unsqueeze(-1)).squeeze(-1).masked_fill(responses == PAD, 0)


def read_slots(lm: PreTrainedModel, prompts: Tensor, responses: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """[B, Q], [B, T] -> the log-prob of every token that could fill each slot [B, T, V], and its source [B, T, d]."""
    ids = torch.cat([prompts, responses[:, :-1]], dim=1)  # A7: a slot is predicted at the position just before it
    hidden = hidden_states(lm.base_model, ids)[:, -responses.shape[1] :]
    logits = in_fp32(lm.get_output_embeddings(), hidden) / temperature  # A6: the distribution that `sample` draws from
    return logits.log_softmax(-1), hidden


class Head(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        """One number for each hidden state. [..., d] -> [...]."""
        return in_fp32(self, hidden).squeeze(-1)


class RewardModel(nn.Module):
    """A9: a language model's trunk, a linear head on the last real token, and a trainable gain and bias."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.trunk = model.base_model
        width = model.get_input_embeddings().embedding_dim  # d; OPT projects its wider layers back to this size
        self.head = Head(width, 1)
        nn.init.normal_(self.head.weight, std=1 / math.sqrt(width + 1))
        nn.init.zeros_(self.head.bias)
        self.gain = nn.Parameter(torch.ones(1))
        self.bias = nn.Parameter(torch.zeros(1))

    def from_hidden(self, hidden: Tensor) -> Tensor:
        return self.gain * self.head(hidden) + self.bias

    def forward(self, ids: Tensor) -> Tensor:
        """B8: only the output at the last token, which in 2020 is EOS, is a score. [B, L], pads first -> [B]."""
        return self.from_hidden(hidden_states(self.trunk, ids)[:, -1])


class Policy(nn.Module):
    """The language model, with a value head on its trunk that starts at 0 (A14), or a separate critic (B10)."""

    def __init__(self, lm: PreTrainedModel, critic: RewardModel | None = None) -> None:
        super().__init__()
        self.lm, self.critic = lm, critic
        if critic is None:
            self.value_head = Head(lm.get_input_embeddings().embedding_dim, 1)
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)

    def forward(self, prompts: Tensor, responses: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """[B, Q], [B, T] -> log-probs, entropies and values, each [B, T]."""
        logprobs, hidden = read_slots(self.lm, prompts, responses, temperature)
        entropy = -(logprobs.exp() * logprobs).sum(-1)
        if self.critic is None:
            values = self.value_head(hidden)
        else:  # A7: a value is read where its slot's log-prob is
            ids = torch.cat([prompts, responses[:, :-1]], dim=1)
            values = self.critic.from_hidden(hidden_states(self.critic.trunk, ids)[:, -responses.shape[1] :])
        return pick(logprobs, responses), entropy, values


# ---- Training


class Rollout(NamedTuple):
    prompts: Tensor  # [B, Q + prefix + suffix]
    responses: Tensor  # [B, T], with PAD after EOS if that ends a response
    logprobs: Tensor  # [B, T]
    values: Tensor  # [B, T]
    kl: Tensor  # [B, T], the policy's log-prob less the reference's
    scores: Tensor  # [B]
    ended: Tensor  # [B], false where the score is the penalty

    def select(self, rows: Tensor) -> "Rollout":
        return Rollout(*(tensor[rows] for tensor in self))


@torch.no_grad()
def collect_rollout(models: "Models", queries: list["Query"], args: Args) -> Rollout:
    """Sample a response to each query, score it, and measure it under both models. A29: on each rank by itself."""
    task, ppo, policy, reference = args.task, args.ppo, models.policy, models.reference
    prompts = left_pad([query.prompt for query in queries], policy.lm.device)
    parts = prompts.split(ppo.local_rollout_batch_size)
    responses = torch.cat([sample(policy.lm, ids, task.response_length, task.temperature, models.eos) for ids in parts])

    scored, ended = truncate(responses, models.truncate_token, task.truncate_after)
    is_eos = responses == models.eos if models.eos is not None else torch.zeros_like(responses, dtype=torch.bool)
    if models.eos is not None:
        ended &= is_eos.any(1)
    scores = penalise(models.score(queries, scored), ended, is_eos[:, 0], task.penalty_reward_value)

    size = ppo.local_batch_size // ppo.nminibatches // ppo.gradient_accumulation_steps  # a micro-batch's
    passes = list(zip(prompts.split(size), responses.split(size), strict=True))
    logprobs, _, values = map(torch.cat, zip(*(policy(*ids, task.temperature) for ids in passes), strict=True))
    with on_device(reference, prompts.device):
        references = torch.cat([pick(read_slots(reference, *ids, task.temperature)[0], ids[1]) for ids in passes])
    _, has_value = masks(responses)
    return Rollout(prompts, responses, logprobs, values.where(has_value, 0), logprobs - references, scores, ended)


def ppo_loss(
    policy: nn.Module, batch: Rollout, advantages: Tensor, returns: Tensor, usual_counts: Tensor, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of one micro-batch, and its statistics (A26), all of which are logged. advantages, returns [B, T].

    `usual_counts` [2] are the numbers of actions and of values in the minibatch's average micro-batch.
    """
    ppo = args.ppo
    logprobs, entropy, values = policy(batch.prompts, batch.responses, args.task.temperature)
    actions, valued = masks(batch.responses)  # B14: a pad is in no mean
    ratios = (logprobs - batch.logprobs).exp()
    policy_term, clipfrac = policy_loss(ratios[actions], advantages[actions], 1 - ppo.cliprange, 1 + ppo.cliprange)
    value_term, value_clipfrac = value_loss(values[valued], batch.values[valued], returns[valued], ppo.cliprange_value)
    # B17: a micro-batch counts by its tokens, so that splitting a minibatch leaves its step unchanged.
    action_share, value_share = actions.sum() / usual_counts[0], valued.sum() / usual_counts[1]
    loss = action_share * policy_term + ppo.vf_coef * value_share * value_term
    stats = {
        "loss/policy": policy_term,
        "loss/value": value_term,
        "loss/total": loss / action_share,
        "policy/entropy": entropy,
        "policy/approxkl": 0.5 * (logprobs - batch.logprobs) ** 2,
        "policy/clipfrac": clipfrac,
        "val/clipfrac": value_clipfrac,
        "val/vpred": values,
        "val/error": (values - returns) ** 2,
        "ratios": ratios,
        "advantages": advantages,
        "returns": returns,
        "responses": batch.responses,
    }
    return loss, {name: value.detach() for name, value in stats.items()}


def run_epochs(learner: "Learner", rollout: Rollout, rewards: Tensor, args: Args) -> list[dict[str, Tensor]]:
    """A23: each epoch shuffles afresh and takes one step a minibatch. Returns each micro-batch's statistics."""
    ppo, all_stats = args.ppo, []
    for _ in range(ppo.noptepochs):
        for rows in torch.randperm(len(rewards)).chunk(ppo.nminibatches):
            minibatch = rollout.select(rows)
            has_action, has_value = masks(minibatch.responses)
            # A20: whitening spans the minibatch, never a micro-batch.
            earned = whiten(rewards[rows], has_value, keep_mean=True) if ppo.whiten_rewards else rewards[rows]
            advantages, returns = gae(earned, minibatch.values, ppo.gamma, ppo.lam)
            advantages = whiten(advantages, has_action)

            counts = torch.stack([has_action.sum(), has_value.sum()]) / ppo.gradient_accumulation_steps
            usual_counts = learner.accelerator.reduce(counts, "mean")
            for part in torch.arange(len(rows)).chunk(ppo.gradient_accumulation_steps):
                with learner.forward_pass() as policy:
                    loss, stats = ppo_loss(
                        policy, minibatch.select(part), advantages[part], returns[part], usual_counts, args
                    )
                learner.backward(loss)  # a minibatch's last also takes the step
                all_stats.append(stats)
    return all_stats


def train(args: Args) -> None:
    args, accelerator = start(settle(args), args.ppo.gradient_accumulation_steps)
    args, inputs = open_inputs(args, accelerator)
    ppo, adaptive_kl = args.ppo, args.rewards.adaptive_kl
    run = Run(args, inputs.checksums, accelerator)
    if run.is_finished:
        return upload(inputs.upload_to, args)

    set_seed(args.seed)  # A28: new heads are the same on all ranks
    models = load_models(inputs, args, accelerator)
    learner = Learner(models.policy, weight_groups(models.policy, args), ppo.eps, args, accelerator)
    set_seed(args.seed + 100003 * accelerator.process_index)  # A28: samples and shuffles are not

    batch_size = ppo.local_batch_size * accelerator.num_processes
    updates = math.ceil(ppo.total_episodes / batch_size)  # A25
    kl_coef = run.state.get("kl_coef", args.rewards.kl_coef)
    inputs.queries.counts.update(run.state.get("queries", {}))
    for update in run.begin(learner, updates):
        rate = anneal((update - 1) / updates, args.scheduler)
        learner.scale_rates(rate)
        queries = inputs.queries.take(ppo.local_batch_size)
        with learner.autocast():
            rollout = collect_rollout(models, queries, args)
        _, has_value = masks(rollout.responses)
        rewards = shape_rewards(rollout.scores, rollout.kl, kl_coef, has_value)
        stats = run_epochs(learner, rollout, rewards, args)

        metrics = rollout_metrics(rollout, kl_coef, [inputs.tokenizer.eos_token_id], accelerator)
        metrics |= epoch_metrics(stats, accelerator) | {"ppo/lr": rate * ppo.lr, "ppo/episode": update * batch_size}
        samples = sample_rows(queries, rollout, rewards, inputs.tokenizer) if run.wants_samples(update) else []
        run.log(update, metrics, samples)

        if adaptive_kl and adaptive_kl.target is not None:
            mean_kl = metrics["objective/kl"].item()  # A29: over all ranks, so that they keep one coefficient
            kl_coef = adapt_kl_coef(kl_coef, mean_kl, adaptive_kl.target, batch_size, adaptive_kl.horizon)
        run.checkpoint(update, kl_coef=kl_coef, queries=inputs.queries.counts)

    accelerator.print(f"Queries drawn: {dict(inputs.queries.counts)}")
    run.finish(functools.partial(save_policy, models.policy, inputs))
    upload(inputs.upload_to, args)
    accelerator.end_training()


# ---- The method ends here. Plumbing: metrics


def response_metrics(group: str, rollout: Rollout, accelerator: Accelerator) -> dict[str, Any]:
    """A26, A29: means over the responses of all ranks."""
    mine = {
        "scores": rollout.scores,
        "kl": rollout.kl.sum(1),
        "entropy": -rollout.logprobs.sum(1),
        "length": (rollout.responses != PAD).sum(1),
        "ended": rollout.ended,
    }
    return {f"{group}/{name}": accelerator.gather(values.float()).mean() for name, values in mine.items()}


def variety(responses: Tensor) -> float:
    """Different pairs of neighbouring tokens, as a share of all. Repeats within or across responses lower it."""
    pairs = [pair for row in unpadded(responses) for pair in itertools.pairwise(row)]
    return max(len(set(pairs)), 1) / max(len(pairs), 1)


def rollout_metrics(rollout: Rollout, kl_coef: float, ends: Sequence[int], accelerator: Accelerator) -> dict[str, Any]:
    """A26, A29: statistics of the global batch. `ends` are the tokens that count as EOS."""
    metrics = response_metrics("objective", rollout, accelerator)
    responses, values = accelerator.gather((rollout.responses, rollout.values))
    _, has_value = masks(responses)
    return metrics | {
        "objective/kl_coef": kl_coef,
        "objective/non_score_reward": -kl_coef * metrics["objective/kl"],
        "objective/score_total": metrics["objective/scores"] - kl_coef * metrics["objective/kl"],
        "objective/variety": variety(responses),
        "ppo/val/mean": values[has_value].mean(),
        "ppo/val/var": values[has_value].var(correction=0),
        "ppo/val/num_eos_tokens": np.isin(responses.cpu().numpy(), ends).sum(),
    }


def epoch_metrics(all_stats: list[dict[str, Tensor]], accelerator: Accelerator) -> dict[str, Any]:
    """A26, A29, B17: `_avg` is the mean over an update's real tokens, and its plain twin is the last micro-batch's."""
    shape = all_stats[0]["responses"].shape

    def gather(name: str) -> Tensor:
        """-> [ranks, micro-batches, B, T]. What is not given for each slot counts as its mean at every slot."""
        each = [stats[name] if stats[name].shape == shape else stats[name].float().mean() for stats in all_stats]
        return accelerator.gather(torch.stack([value.expand(shape) for value in each])[None])

    tables = {name: gather(name) for name in all_stats[0]}
    has_action, has_value = masks(tables.pop("responses"))
    first_ratios = tables["ratios"][:, 0][has_action[:, 0]]
    ratios, advantages = tables.pop("ratios")[has_action], tables.pop("advantages")[has_action]
    returns = tables.pop("returns")[has_value]
    metrics = {}
    for name, table in tables.items():
        real = has_value if "val" in name else has_action
        metrics[f"ppo/{name}_avg"] = table[real].float().mean()
        metrics[f"ppo/{name}"] = table[:, -1][real[:, -1]].float().mean()
    for name in tables.keys() & {"val/vpred", "val/error", "loss/pretraining"}:  # these have no such twin
        metrics[f"ppo/{name}"] = metrics[f"ppo/{name}_avg"]
    return metrics | {
        "ppo/val/var_explained": 1 - metrics["ppo/val/error"] / returns.var(correction=0).clamp(min=1e-8),
        "ppo/val/ratio": ratios.mean(),
        "ppo/val/ratio_var": ratios.var(correction=0),
        "ppo/val/ratio_hist": ratios,
        "ppo/val/first_ratio_error": (first_ratios - 1).abs().mean(),
        "ppo/val/advantage": advantages.mean(),
        "ppo/val/advantage_var": advantages.var(correction=0),
        "ppo/returns/mean": returns.mean(),
        "ppo/returns/var": returns.var(correction=0),
    }


def sample_rows(
    queries: list["Query"], rollout: Rollout, rewards: Tensor, tokenizer: Tokenizer
) -> list[dict[str, Any]]:
    columns = {
        "query": [decode(tokenizer, query.ids) for query in queries],
        "response": [decode(tokenizer, ids, after="a") for ids in unpadded(rollout.responses)],
        "kl": rollout.kl.sum(1).tolist(),
        "score": rollout.scores.tolist(),
        "reward": rewards.sum(1).tolist(),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


# ---- Plumbing: PPO's inputs and models

COMMAND = "lmhp-policy"  # which has what this script leaves out
MARK = "ppo"  # a flag that only this trainer's records have
ON_BAR = "objective/scores", "objective/kl"
REPLICATION = "Huang, Liu and von Werra's replication (GPT-2 124M, 1M episodes, ten seeds; read off a plot)"
PUBLISHED: dict[str, "Published"] = {  # by preset; a score is its own run's reward model's, so scores differ widely
    "sentiment": {
        REPLICATION: {
            "objective/scores": [1.8, 1.3, 2.3],
            "objective/kl": [6.0],
            "objective/kl_coef": [0.25],
            "objective/score_total": [0.35],
            "objective/entropy": [44],
            "ppo/loss/value": [0.65],
        }
    },
    "descriptiveness": {
        REPLICATION: {
            "objective/scores": [2.25, 1.6, 2.9],
            "objective/kl": [6.0],
            "objective/kl_coef": [0.32],
            "objective/score_total": [0.33],
            "objective/entropy": [51],
            "ppo/loss/value": [0.45],
        }
    },
    "tldr": {
        "Huang, Liu and von Werra's one run of OpenAI's code, which overfitted the reward (read off a plot)": {
            "objective/scores": [0.75],
            "objective/kl": [15],
        }
    },
}
Scorer = Callable[[list["Query"], Tensor], Tensor]  # queries, and their cut responses [B, T] -> scores [B]


class Inputs(NamedTuple):
    config: PreTrainedConfig
    tokenizer: Tokenizer
    reward_config: PreTrainedConfig  # the base model's, where no reward model is saved
    reward_tokenizer: Tokenizer
    function: Scorer | None
    truncate_token: int | None
    queries: "QueryStream"
    upload_to: str
    checksums: dict[str, Any]


class Models(NamedTuple):
    policy: Policy
    reference: PreTrainedModel
    score: Scorer
    eos: int | None  # if it ends a response
    truncate_token: int | None


def settle(args: Args) -> Args:
    """Check PPO's flags, and complete them from the records of its reward model and its base."""
    args, ppo = check_flags(args), args.ppo
    parts = ppo.nminibatches * ppo.gradient_accumulation_steps
    uneven = f"{parts} micro-batches do not divide --ppo.local_batch_size {ppo.local_batch_size}"
    require(ppo.local_batch_size % parts == 0, f"{uneven}; change it, --ppo.nminibatches or the accumulation steps")
    is_enough = ppo.local_batch_size // ppo.nminibatches >= 8 or not ppo.whiten_rewards  # A18
    require(is_enough, "whitening rewards needs 8 responses a minibatch; give more, or pass --ppo.no_whiten_rewards")
    for kind in ("trained_model", "function"):  # the command adds sources up, unless an empty value drops them
        is_repeated = sum(map(bool, typed(args, f"rewards.{kind}")[-2:])) == 2
        if is_repeated or (args.rewards.function and args.rewards.trained_model not in ("", Rewards.trained_model)):
            raise left_out("several sources of reward")
    reward = "" if args.rewards.function else args.rewards.trained_model.removesuffix("/pytorch_model.bin")
    if made_from := record_of(reward).get("made_from", record_of(reward).get("base_model")):
        args = offer(args, {"base_model": made_from}, f"the record of {reward}")
        args = inherit_task(args, reward, "(?!)" if made_from == args.base_model else "(?!query_dataset)")
    return with_one_end(inherit_task(inherit_task(args, args.base_model), reward, but="chat_template"))


def with_one_end(args: Args) -> Args:
    """The published full stop or newline gives way to EOS, and to a text of the user's own."""
    is_default = args.task.truncate_token in (13, 198) and not typed(args, "task.truncate_token")
    if is_default and (args.task.stop_at_eos or args.task.truncate_text):
        return replace(args, task=replace(args.task, truncate_token=None))
    return args


def complete(args: Args, config: PreTrainedConfig, tokenizer: Tokenizer) -> Args:
    """From the data and the reward.

    A15, A16: the full stop is for a model that has seen only such text, and -1 for scores of mean 0 and deviation 1.
    Even then, -1 for going on would teach silence to a model that was never taught to end.
    """
    args = with_precision(args, config)
    args = with_one_end(measure_lengths(args, config, tokenizer, "ppo.local_rollout_batch_size"))
    task, size = args.task, args.ppo.local_batch_size // args.ppo.nminibatches
    if "the data" in args.origins.values():
        steps = size // rows_that_fit(size, task.query_length + task.response_length, 64)
        args = offer(args, {"ppo.gradient_accumulation_steps": steps}, "the data")
    if args.rewards.function and find_file(task.query_dataset, "queries").is_file() and not names_its_end(args):
        args = offer(args, {"task.truncate_token": None}, "the reward")
    is_normalised = not args.rewards.function and record_of(args.rewards.trained_model).get("normalize_after", True)
    is_taught = record_of(args.base_model).get("task", {}).get("stop_at_eos")
    can_end = is_taught or not task.stop_at_eos or "task.stop_at_eos" not in args.origins
    return args if is_normalised and can_end else offer(args, {"task.penalty_reward_value": "lowest"}, "the reward")


def find_truncate_token(task: PolicyTask, tokenizer: Tokenizer) -> int | None:
    """A15. The flag's id is GPT-2's, which means other text to other models, so it is looked up by its text."""
    text = task.truncate_text
    if task.truncate_token is not None:
        require(not text, "--task.truncate_token and --task.truncate_text name the same thing; give only one")
        with explained("read --task.truncate_token", "give --task.truncate_text instead"):
            text = {13: ".", 198: "\n"}.get(task.truncate_token) or decode(gpt2_tokenizer(), [task.truncate_token])
    late = "--task.truncate_after is past the response's end, so all would be penalised"
    require(not text or task.truncate_after < task.response_length, f"{late}; lower it")
    return single_token(tokenizer, text)


def open_function(source: str, tokenizer: Tokenizer, eos: int | None) -> Scorer:
    file_name, _, name = source.rpartition(":")
    sys.path.append(str(Path(file_name).resolve().parent))  # so that it can import its neighbours
    with explained(f"load {source}", "give --rewards.function FILE.py:NAME, or mend that file"):
        function = runpy.run_path(file_name)[name]
        further = list(inspect.signature(function).parameters.values())[2:]
    if any(argument.default in (argument.empty, None) and "VAR" not in argument.kind.name for argument in further):
        raise left_out("a reward function that names columns")
    fix = f"make it return a finite number for each response or, for a dict of parts, run `{command_line()}`"

    def score(queries: list[Query], responses: Tensor) -> Tensor:
        texts = [decode(tokenizer, [token for token in ids if token != eos], after="a") for ids in unpadded(responses)]
        with explained(f"score with {source}", fix), torch.autocast(responses.device.type, enabled=False):
            scores = torch.tensor([float(score) for score in function([query.text for query in queries], texts)])
        require(len(scores) == len(texts) and scores.isfinite().all(), f"{source} gave {scores.tolist()!s:.60}; {fix}")
        return scores.to(responses.device)

    return score


def open_inputs(args: Args, accelerator: Accelerator) -> tuple[Args, Inputs]:
    """The final flags, and everything that can be opened, and found wrong, without loading weights."""
    config, tokenizer = open_model(args.base_model, "--base_model", args.task.chat_template)
    args = complete(args, config, tokenizer)
    accelerator.gradient_accumulation_steps = args.ppo.gradient_accumulation_steps
    task, rewards, adaptive_kl = args.task, args.rewards, args.rewards.adaptive_kl
    if adaptive_kl and adaptive_kl.target is not None:
        is_slow = adaptive_kl.horizon > 0.2 * args.ppo.local_batch_size * accelerator.num_processes
        require(is_slow, "one batch could make the KL coefficient negative; raise --rewards.adaptive_kl.horizon")
    queries = QueryStream(task, tokenizer, args.seed, accelerator)
    reward_config, reward_tokenizer, function = copy.deepcopy(config), tokenizer, None
    if rewards.function:
        function = open_function(rewards.function, tokenizer, queries.eos)
    elif name := rewards.trained_model.removesuffix("/pytorch_model.bin"):  # the published name of the saved folder
        reward_config, reward_tokenizer = open_model(name, "--rewards.trained_model", chat_template=False)
        if not hasattr(reward_config, "reward_model") or reward_config.reward_model.get("chat_template"):
            raise left_out(f"rewards such as {name}, which train_reward_accelerate.py did not fit")
        has_tokens = tokenizer.get_vocab().items() <= reward_tokenizer.get_vocab().items()
        if not has_tokens or config.vocab_size > reward_config.vocab_size:
            raise left_out("a reward model with another vocabulary than the policy's")
    truncate_token = find_truncate_token(task, tokenizer)
    require_fit(config, queries.longest)
    require_fit(reward_config, queries.longest)
    saved = getattr(reward_config, "reward_model", {})
    labels = saved.get("label_dataset", Path(rewards.function).name or "untrained")
    upload_to = upload_name(labels, args) if args.upload_model and accelerator.is_main_process else ""
    checksums = {"queries": queries.checksum, "reward_model": saved}
    return args, Inputs(
        config, tokenizer, reward_config, reward_tokenizer, function, truncate_token, queries, upload_to, checksums
    )


def load_reward_model(config: PreTrainedConfig, gradient_checkpointing: bool = False) -> RewardModel:
    """A saved one, whose head includes its gain; or else a new head on a language model."""
    if not hasattr(config, "reward_model"):
        return RewardModel(load_weights(AutoModelForCausalLM, config, gradient_checkpointing))
    classifier = load_weights(AutoModelForSequenceClassification, config, gradient_checkpointing)
    model = RewardModel(classifier)
    model.head.weight = classifier.score.weight
    nn.init.constant_(model.bias, config.reward_model.get("offset", 0))
    return model


def load_scorer(inputs: Inputs, args: Args, accelerator: Accelerator) -> Scorer:
    if not args.rewards.trained_model:
        accelerator.print("warning: --rewards.trained_model is empty, so the head is untrained", file=sys.stderr)
    model = freeze(load_reward_model(inputs.reward_config), args.offload_reward, args, accelerator)
    with_eos = reads_eos(getattr(inputs.reward_config, "reward_model", {}), args.task.stop_at_eos)

    def score(queries: list[Query], responses: Tensor) -> Tensor:
        rows = scored_rows(inputs.reward_tokenizer, queries, responses, inputs.queries.eos, with_eos)
        parts = left_pad(rows, responses.device).chunk(args.ppo.nminibatches * args.ppo.gradient_accumulation_steps)
        with on_device(model, responses.device):
            return torch.cat([model(ids) for ids in parts])

    return score


def load_models(inputs: Inputs, args: Args, accelerator: Accelerator) -> Models:
    """Each leaves the CPU as soon as it can, to make room for the next."""
    lm = load_weights(AutoModelForCausalLM, inputs.config, args.gradient_checkpointing).to(accelerator.device)
    reference = freeze(load_weights(AutoModelForCausalLM, inputs.config), args.offload_reference, args, accelerator)
    critic = None
    if args.critic.separate:  # B10: a copy of the reward model, which keeps its offset
        critic = load_reward_model(inputs.reward_config, args.gradient_checkpointing)
        critic.gain.requires_grad_(False)
        critic.bias.requires_grad_(False)
    policy = Policy(lm, critic).to(accelerator.device)
    score = inputs.function or load_scorer(inputs, args, accelerator)
    return Models(policy, reference, score, inputs.queries.eos, inputs.truncate_token)


def weight_groups(policy: Policy, args: Args) -> list[dict[str, Any]]:
    """B10: one optimiser trains the policy and what gives the values, each at its own rate."""
    critic_lr = args.ppo.lr if args.critic.lr is None else args.critic.lr
    critic = policy.value_head if policy.critic is None else policy.critic
    return decay_groups(policy.lm, args.ppo.lr, args) + decay_groups(critic, critic_lr, args)


def save_value_head(policy: Policy, folder: Path) -> None:
    """In a folder of its own, since vLLM takes every .safetensors beside the model's for a part of it."""
    (folder / "value_head").mkdir()
    save_file(policy.value_head.state_dict(), folder / "value_head" / "value_head.safetensors")


def save_policy(policy: Policy, inputs: Inputs, folder: Path) -> None:
    policy.lm.save_pretrained(folder)
    inputs.tokenizer.save_pretrained(folder)
    if policy.critic is None:
        return save_value_head(policy, folder)
    classifier, offset = as_classifier(policy.critic, copy.deepcopy(inputs.reward_config))
    saved = getattr(inputs.reward_config, "reward_model", {})
    classifier.config.reward_model = saved | {"format_version": FORMAT_VERSION, "offset": offset}
    classifier.save_pretrained(folder / "critic")
    inputs.reward_tokenizer.save_pretrained(folder / "critic")


def upload_name(labels: str, args: Args) -> str:
    """The repository to upload to. Whatever would stop the upload should do so before training."""
    require(args.save_path, "--upload_model uploads the saved model; give a --save_path")
    with explained("prepare the upload", "run `hf auth login`, and check --hf_entity and --exp_name"):
        hub, name = huggingface_hub.HfApi(), re.sub(r"[^\w.-]+", "_", f"{args.exp_name}__{labels}", flags=re.ASCII)
        user = hub.whoami()["name"]
        name = f"{args.hf_entity or user}/{name}__seed{args.seed}"
        is_taken = hub.repo_exists(name) and set(hub.list_repo_files(name)) - {".gitattributes"}
        is_open_to_all = hub.repo_exists(name) and not hub.repo_info(name).private
    require(args.overwrite or not is_taken, f"{name} is on the Hub already; change --exp_name, or pass --overwrite")
    require(args.hf_public or not is_open_to_all, f"{name} is public; change --exp_name, or pass --hf_public")
    return name


def upload(name: str, args: Args) -> None:
    """What the run wrote, less training.json, which holds paths. Another run's weights must not pass for its own."""
    if name:
        with explained(f"upload to {name}", "the model is saved, so run the same command with --resume"):
            hub, own = huggingface_hub.HfApi(), list(record_of(args.save_path)["files"])
            hub.create_repo(name, private=not args.hf_public, exist_ok=True)
            hub.upload_folder(
                repo_id=name, folder_path=args.save_path, allow_patterns=own, delete_patterns="*.safetensors*"
            )
        print(f"Uploaded {name}{'' if args.hf_public else ', which is private'}")


# ---- Plumbing from here on is the same in both scripts. First, text and tokens.


def left_pad(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """B lists of ids -> [B, the longest], with PAD on the left so that every row ends in the last column."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=PAD, padding_side="left").to(device)


def unpadded(ids: Tensor) -> list[list[int]]:
    return [[token for token in row if token != PAD] for row in ids.tolist()]


def encode(tokenizer: Tokenizer, text: str, after: str = "") -> list[int]:
    """Its ids `after` another text, where SentencePiece adds no space. Text that spells EOS or its like stays text."""
    split = any(str(token) in after + text for token in tokenizer.special_tokens_map.values())
    to_ids = functools.partial(tokenizer.encode, add_special_tokens=False, split_special_tokens=split, verbose=False)
    start, both = to_ids(after), to_ids(after + text)
    return both[len(start) :] if both[: len(start)] == start else to_ids(text)


def decode(tokenizer: Tokenizer, ids: list[int], after: str = "") -> str:
    """Their text `after` another, where SentencePiece drops no space."""
    return tokenizer.decode(encode(tokenizer, after) + ids, clean_up_tokenization_spaces=False).removeprefix(after)


def single_token(tokenizer: Tokenizer, text: str) -> int | None:
    ids = encode(tokenizer, text, after="a")
    require(len(ids) <= 1, f"{text!r} is {len(ids)} tokens for this model; start or end at a text that is one token")
    return ids[0] if ids else None


def bos_ids(tokenizer: Tokenizer) -> list[int]:
    """The ids that stock use puts before a text: BOS for OPT and Llama, and none for GPT-2."""
    ids = tokenizer.encode("a")
    return ids[: ids.index(encode(tokenizer, "a")[0])]


def with_bos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    bos = bos_ids(tokenizer)
    return ids if ids[: len(bos)] == bos else bos + ids  # a query of 2019 may start with EOS, which is OPT's BOS


def as_scored(tokenizer: Tokenizer, query: list[int], response: list[int], with_eos: bool) -> list[int]:
    """What the reward model reads: no prefix or suffix (A3), and in 2020 a closing EOS (B4)."""
    return with_bos(tokenizer, query) + response + ([tokenizer.eos_token_id] if with_eos else [])


def reads_eos(saved: dict[str, Any], default: bool) -> bool:
    """B8: whether a reward model with this record was trained on text that EOS closes."""
    return saved.get("adds_eos") or saved.get("eos", default)


def scored_rows(
    tokenizer: Tokenizer, queries: list["Query"], responses: Tensor, eos: int | None, with_eos: bool
) -> list[list[int]]:
    """`as_scored` of samples [B, T] that may have stopped at an `eos`."""
    bare = ([token for token in ids if token != eos] for ids in unpadded(responses))
    return [as_scored(tokenizer, query.ids, ids, with_eos) for query, ids in zip(queries, bare, strict=True)]


@functools.cache
def gpt2_tokenizer() -> Tokenizer:
    return transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")


# ---- Plumbing: queries

# A2. A set that was published as a loading script is read from the Hub's Parquet copy of it. TL;DR's copy is only a
# part, so the whole is read from its authors' archive, whose rows each have some of these fields.
TLDR_FIELDS = "author body normalizedBody content content_len summary summary_len id subreddit subreddit_id title"
TLDR_ARCHIVE = "hf://datasets/webis/tldr-17/data/corpus-webis-tldr-17.zip"
PUBLISHED_QUERIES = {
    "books": ("text", {"path": "bookcorpus/bookcorpus", "revision": "refs/convert/parquet"}),
    "tldr": ("content", {"path": "json", "data_files": TLDR_ARCHIVE, "features": TLDR_FIELDS}),
    "tldr_part": ("content", {"path": "webis/tldr-17", "revision": "refs/convert/parquet"}),
    "cnndm": ("article", {"path": "abisee/cnn_dailymail", "name": "3.0.0"}),
}
# What stands in those copies for 2019's start and end text. A row of BookCorpus is one sentence, and so is cut at full
# stops already. CNN/DM's paragraphs have been joined with spaces, so an article is cut at a sentence.
HUB_MARKS = {("books", "."): "", ("cnndm", "\n"): "."}


def load_hub_dataset(features: str = "", **source: str) -> Any:
    import datasets  # slow to import, and local files do without it

    texts = datasets.Features({name: datasets.Value("string") for name in features.split()})
    return datasets.load_dataset(**source, features=texts or None)


def find_file(name: str, layout: str, held_out: bool = False) -> Path:
    """A file itself, or the one of this layout and side in a folder from lmhp-prepare."""
    if not name or not Path(name).is_dir():
        return Path(name)
    sides = [side for side in (("valid", "test") if held_out else ("train",)) if Path(name, side).is_dir()]
    if held_out and Path(name, "train").is_dir():
        sides.append("test")  # never the training side
    return Path(name, *sides[:1], f"{layout}.jsonl")


def read_rows(path: Path, read: Callable[[dict[str, Any]], Any], needs: str) -> list[Any]:
    """`read` of each object in JSON lines, or in one JSON array. `needs` says what a row must have."""
    if not path.is_file():
        raise InputError(f"there is no file {path}; check that name or, for a Hub id, run `{command_line()}`")
    if path.stat().st_size > 2**30:
        raise left_out(f"files of over 1 GiB, such as {path}")
    fix = f"write JSON lines in UTF-8, each with {needs}, or convert it with `lmhp-prepare SOURCE --output_dir DIR`"
    with explained(f"read {path}", fix):
        text = path.read_text(encoding="utf-8-sig")
        rows = json.loads(text) if text.lstrip().startswith("[") else text.split("\n")
    items = []
    for number, row in enumerate(rows, 1):
        with explained(f"use row {number} of {path}", fix):
            if not isinstance(row, str) or row.strip():
                items.append(read(json.loads(row) if isinstance(row, str) else row))
    require(items, f"{path} is empty; {fix}")
    return items


def text_in(row: dict[str, Any], *fields: str) -> str:
    """The first of these fields that the row has. What is not Unicode text fails here."""
    name = next((name for name in fields if name in row), fields[0])
    return row[name].encode().decode()


def clean_document(text: str, dataset: str) -> str:
    """A2: repair the published posts and articles. Any other text is left as its owner wrote it."""
    if dataset == "cnndm":
        text = text.partition("@highlight")[0].strip()
        for opening in (
            r"By( \. .{1,100}? \. |\b[^\n]*\n)",  # the Hub's copy ends such a line with " ."
            r"(?s:.{0,300}?)UPDATED:[\s.]*\d\d:\d\d.*?\d{4}[ .]*",
            r".{0,100}?\(CNN\)[ -]*",
        ):
            text = re.sub(rf"\A{opening}", "", text).lstrip()
    if dataset in ("cnndm", "tldr", "tldr_part"):
        text = re.sub(r"\n{3,}", "\n\n", ftfy.fix_text(text).strip())
    return text


def cut_query(tokens: list[int], length: int, start: int | None, end: int | None, keep_end: bool = False) -> list[int]:
    """A1: begin after the first start token, keep Q tokens, stop at the last end token. [] means skip the document."""
    if start is not None:
        if start not in tokens:
            return []
        tokens = tokens[tokens.index(start) + 1 :] or tokens
    tokens = tokens[-length:] if keep_end else tokens[:length]
    if end is not None:
        tokens = tokens[: len(tokens) - tokens[::-1].index(end)] if end in tokens else []
    return tokens


def shuffled_forever(count: int, seed: int, skip: int) -> Iterator[int]:
    """A28: one order on all ranks, shuffled anew for each pass."""
    passes = map(np.random.default_rng(seed).permutation, itertools.repeat(count))
    return map(int, itertools.islice(itertools.chain.from_iterable(passes), skip, None))


class Query(NamedTuple):
    text: str  # whole, however the ids were cut
    ids: list[int]
    prompt: list[int]


class QueryStream:
    """Cuts documents into queries without end, and deals them out to the ranks in turn."""

    def __init__(self, task: Task, tokenizer: Tokenizer, seed: int, accelerator: Accelerator) -> None:
        self.task, self.tokenizer, self.seed, self.accelerator = task, tokenizer, seed, accelerator
        name, path = task.query_dataset, find_file(task.query_dataset, "queries")
        self.published = name if name in PUBLISHED_QUERIES and not path.is_file() else ""
        if self.published:
            column, source = PUBLISHED_QUERIES[name]
            with explained(f"fetch {name} from the Hub", "check the connection, or give another --task.query_dataset"):
                self.documents = load_hub_dataset(**source)["train"][column]
        elif name == "dummy" and not path.is_file():
            self.documents = ["dummy"]
        else:
            self.documents = read_rows(path, lambda row: text_in(row, "query", "prompt", "text"), "a `query`")
        self.checksum = len(self.documents) if self.published else zlib.crc32(ascii(self.documents).encode())
        marks = (HUB_MARKS.get((self.published, text), text) for text in (task.start_text, task.end_text))
        self.start, self.end = (single_token(tokenizer, text) for text in marks)
        self.keep_end = task.keep_end and not (task.start_text or task.end_text or self.published)
        self.eos = tokenizer.eos_token_id if task.stop_at_eos else None  # if it ends a response
        require(self.eos is not None or not task.stop_at_eos, "the tokenizer has no EOS; drop --task.stop_at_eos")
        self.longest = len(self.as_prompt([])) + task.query_length + task.response_length
        if task.stop_at_eos:  # a response that never ends is scored with an EOS after its T tokens
            self.longest += 1
        next(self.cut_forever(Counter()))  # a source with no usable query fails now
        self.counts: Counter[str] = Counter()  # of the documents drawn, and so the place in the order
        self.queries = self.cut_forever(self.counts)

    def as_prompt(self, query: list[int]) -> list[int]:
        """A3: the query between its prefix and suffix."""
        ids = encode(self.tokenizer, self.task.query_prefix) + query
        ids += encode(self.tokenizer, self.task.query_suffix, after=decode(self.tokenizer, ids[-8:]))
        return with_bos(self.tokenizer, ids)

    def cut_forever(self, counts: Counter[str]) -> Iterator[Query]:
        """It starts after the documents that `counts` holds when the first query is asked for."""
        for index in shuffled_forever(len(self.documents), self.seed, counts.total()):
            text = clean_document(self.documents[index] or "", self.published)
            tokens = encode(self.tokenizer, text)
            ids = cut_query(tokens, self.task.query_length, self.start, self.end, self.keep_end)
            if ids:
                counts["whole" if ids == tokens else "shortened"] += 1
                yield Query(text, ids, self.as_prompt(ids))
            else:
                counts["skipped"] += 1
                has_hope = counts["skipped"] < max(counts.total(), min(len(self.documents), 5000))
                require(has_hope, "the queries are empty, or lack --task.start_text or --task.end_text; change one")

    def take(self, count: int, queries: Iterator[Query] | None = None) -> list[Query]:
        """This rank's share of the next ones."""
        rank, ranks = self.accelerator.process_index, self.accelerator.num_processes
        return list(itertools.islice(queries or self.queries, count * ranks))[rank::ranks]


# ---- Plumbing: settings from the earlier stage's record, and from the data

LONGEST_RESPONSE = 256  # T, where the data has no response to measure
MAY_BE_OFF = "truncate_token", "penalty_reward_value"  # in a record, None is a value of these


def is_open(args: Args, *flags: str) -> bool:
    """Whether no flag, preset or record has set any of these. A preset sets the whole task, but for the penalty."""
    names = {word[2:].partition("=")[0].replace("-", "_") for word in args.argv if word.startswith("--")}
    names = {re.sub(r"\bno_", "", name) for name in names} | args.origins.keys()
    values, defaults = dict(flatten(asdict(args))), dict(flatten(asdict(Args())))
    if "task" in names:
        names |= {flag for flag in values if re.match(r"task\.(?!penalty)", flag)}
    return all(flag not in names and values.get(flag) == defaults.get(flag) for flag in flags)


def offer(args: Args, values: dict[str, Any], origin: str) -> Args:
    """Take those of the values that this script has a flag for, and that are still open, and say so."""
    own, args, news = dict(flatten(asdict(args))), copy.deepcopy(args), []
    for flag, value in values.items():
        if flag in own and is_open(args, flag):
            group, _, name = flag.rpartition(".")
            setattr(attrgetter(group)(args) if group else args, name, value)
            args.origins[flag] = origin
            if value != own[flag] or value not in ("", True, False):
                news.append(f"{flag} {value!r}")
    if news and os.environ.get("RANK", "0") == "0":
        print(printable(f"From {origin}: {', '.join(news)}"))
    return args


def record_of(model: str) -> dict[str, Any]:
    """If one of our trainers saved it. SFT and DPO close each response with EOS, and have no τ."""
    path = Path(model.removesuffix("/pytorch_model.bin"), "training.json")
    with explained(f"read {path}", "mend or remove it"):
        record = json.loads(path.read_bytes()) if model and path.is_file() else {}
        if "epochs" in record and "task" in record and "labels" not in record:
            data = record.get("dataset", record.get("label_dataset"))
            record["task"] |= {"query_dataset": data, "stop_at_eos": True, "temperature": None}
        return record if "world_size" in record else {}


def inherit_task(args: Args, model: str, but: str = "(?!)") -> Args:
    """From a model's record, less the flags that match `but`."""
    record = record_of(model)
    task = {name: value for name, value in record.get("task", {}).items() if value is not None or name in MAY_BE_OFF}
    if task.get("penalty_reward_value") is not None:  # it follows each run's reward
        but += "|penalty"
    if record.get("origins", {}).get("task.query_length") == "the data":  # it cut nothing then, and must not now
        but += "|query_length"
    if not is_open(args, "task.truncate_token", "task.truncate_text", "task.truncate_after"):  # they go together
        but += "|truncate|stop_at_eos" if names_its_end(args) else "|truncate"
    values = {f"task.{name}": task[name] for name in task if not re.match(but, name)}
    return offer(args, values, f"the record of {model}")


def names_its_end(args: Args) -> bool:
    """Whether a response is to end at some text, and so not at EOS."""
    texts = {name: value for name, value in vars(args.task).items() if name.startswith("truncate")}
    return any(value not in (None, "") and not is_open(args, f"task.{name}") for name, value in texts.items())


def fitting_lengths(
    longest: int, references: Sequence[int], room: int, query_length: int = 0, response_length: int = 0
) -> dict[str, int]:
    """Unless given: T is twice what 95% of references take, since models write more, and Q takes the longest query."""
    usual = 2 * max(math.ceil(np.quantile(references, 0.95)), 16) if references else LONGEST_RESPONSE
    response_length = response_length or max(min(usual, room - query_length if query_length else room // 2), 1)
    query_length = query_length or max(min(longest, room - response_length), 1)
    return {"query_length": query_length, "response_length": response_length}


def rows_that_fit(count: int, length: int, published: int) -> int:
    """The largest part of `count` rows of this length that has no more tokens than so many rows had in 2019."""
    most = max(published * (64 + 24) // length, 1)
    return max(rows for rows in range(1, most + 1) if count % rows == 0)


def measure_lengths(args: Args, config: PreTrainedConfig, tokenizer: Tokenizer, rollout_flag: str) -> Args:
    """The published lengths are for the published data. The user's own queries are cut only to fit the model."""
    task, name = args.task, args.task.query_dataset
    flags = "query_length", "response_length"
    given = {flag: getattr(task, flag) for flag in flags if not is_open(args, f"task.{flag}")}
    places = (find_file(name, "queries", held_out) for held_out in (False, True))
    paths = [path for path in places if path.is_file() and path.stat().st_size]
    if len(given) == 2 or not paths:
        return args

    def counts(row: dict[str, Any]) -> list[int]:
        """The query's tokens, and then each reference's."""
        answers = [row[field] for field in ("reference", "response", "completion", "chosen") if row.get(field)]
        texts = text_in(row, "query", "prompt", "text"), *(row.get("responses") or answers[:1])
        return [len(encode(tokenizer, text)) for text in texts]

    sides = [read_rows(path, counts, "a `query`") for path in dict.fromkeys(paths)]
    longest, references = max(row[0] for side in sides for row in side), [n + 1 for row in sides[0] for n in row[1:]]
    overhead = len(with_bos(tokenizer, encode(tokenizer, task.query_prefix) + encode(tokenizer, task.query_suffix)))
    room = getattr(config, "max_position_embeddings", sys.maxsize) - overhead - 2
    lengths = fitting_lengths(longest, references, room, **given)
    values: dict[str, Any] = {f"task.{flag}": length for flag, length in lengths.items()}
    if "response_length" not in given and tokenizer.eos_token and not names_its_end(args):  # such a T is only a bound
        values["task.stop_at_eos"] = True
    values[rollout_flag] = rows_that_fit(attrgetter(rollout_flag)(args), sum(lengths.values()), 512)
    return offer(args, values, "the data")


# ---- Plumbing: loading and placing models

FAMILIES = "gpt2", "opt", "gpt_neox", "falcon", "bloom", "llama", "qwen2", "qwen3"  # whose logits are a bare product


def transformers_is_new() -> tuple[bool, str]:
    """For `require`. An older one ignores the `cache` that it is given, and says nothing."""
    found = transformers.__version__
    is_new = tuple(map(int, found.split(".")[:2])) >= (5, 27)
    return is_new, f"transformers {found} is too old; run `pip install --upgrade 'transformers>=5.27,<6'`"


def open_model(name: str, flag: str, chat_template: bool) -> tuple[PreTrainedConfig, Tokenizer]:
    """A model's config and tokenizer, which are enough to check the flags before any weights load."""
    require(Path(name).is_dir() or not name.startswith("models/"), f"there is no model folder {name}; check {flag}")
    with explained(f"open the model {name}", f"check {flag}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        has_bos = bool(bos_ids(tokenizer))
    if config.model_type not in FAMILIES:
        raise left_out(f"{config.model_type} models, such as {name}")
    if chat_template and tokenizer.chat_template:
        raise left_out(f"the chat template of {name} (--task.no_chat_template ignores it)")
    is_ours = hasattr(config, "reward_model") or Path(name, "training.json").exists()
    if has_bos and not getattr(config, "reads_bos", not is_ours):
        raise left_out(f"models that we trained without their BOS, such as {name}")
    config.reads_bos, tokenizer.chat_template = has_bos, None  # the saved model tells the later stages so
    for key, value in config.to_dict().items():  # A8: some families apply dropout as a function, not as a module
        if re.search("dropout|pdrop|layerdrop", key) and type(value) in (int, float):
            setattr(config, key, 0.0)
    return config, tokenizer


def require_fit(config: PreTrainedConfig, length: int) -> None:
    limit, fix = getattr(config, "max_position_embeddings", length), "lower --task.query_length or the response's"
    require(length <= limit, f"an episode takes {length} tokens, but {config.name_or_path} allows {limit}; {fix}")


def centred_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    """Fused attention with a true gradient. q, k and v are [B, heads, L, size].

    Pythia's keys share an offset that takes its logits to 1e5. The fused backward pass computes them again, rounded
    another way, and so finds other probabilities. Softmax is blind to an offset, so we take it out.
    """
    if query.shape[2] > 1 or torch.is_grad_enabled():  # sampling should not copy the cache for each token
        key = key - key[:, :, :1].detach()
    if value.is_cuda and value.dtype == torch.float32 and mask is None and key.shape[1] < query.shape[1]:
        # In fp32, CUDA fuses no attention whose heads share their keys. Under a mask, transformers repeats them.
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    attend = functools.partial(transformers.AttentionInterface()["sdpa"], module, query, key, value, mask, **options)
    if not hasattr(module, "is_exact"):
        return attend()
    with torch.autocast(query.device.type, enabled=False):
        return attend()[0].to(module.dense.weight.dtype), None


transformers.AttentionInterface.register("centred", centred_attention)
transformers.AttentionMaskInterface.register("centred", transformers.AttentionMaskInterface()["sdpa"])


class ExactLinear(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        return in_fp32(self, hidden)


def with_exact_attention(model: PreTrainedModel) -> PreTrainedModel:
    """Pythia's q, k and attention stay in fp32. In half precision, logits of 1e5 make its gradient 20% to 95% off."""
    if model.config.model_type == "gpt_neox":
        model.set_attn_implementation("centred")
        for attention in (layer.attention for layer in model.base_model.layers):
            usual = attention.query_key_value
            exact = ExactLinear(usual.in_features, usual.out_features, device="meta")
            exact.weight, exact.bias = usual.weight, usual.bias
            attention.query_key_value, attention.is_exact = exact, True
    return model


def needs_fp32(config: PreTrainedConfig) -> bool:
    """Even so, bf16 leaves pythia-70m's gradient up to 24% off. -14m's and -410m's hold, so those between are out."""
    return config.model_type == "gpt_neox" and 128 < config.hidden_size < 1024


def fuse_gelu(model: PreTrainedModel) -> PreTrainedModel:
    for path, module in list(model.named_modules()):
        if isinstance(module, transformers.activations.NewGELUActivation):  # the same function in one operation
            model.set_submodule(path, nn.GELU("tanh"))
    return model


def load_weights(auto_class: Any, config: PreTrainedConfig, gradient_checkpointing: bool = False) -> PreTrainedModel:
    """On the CPU, in fp32. No code runs from a .bin file, nor a kernel from the Hub."""
    name, safely = config.name_or_path, {"weights_only": True, "use_kernels": False, "output_loading_info": True}
    with explained(f"load the weights of {name}", "check that it is a whole model of the right kind"):
        model, report = auto_class.from_pretrained(name, config=config, dtype=torch.float32, **safely)
    require(not report["missing_keys"], f"{name} lacks {sorted(report['missing_keys'])[:3]}; use a whole model")
    if model.get_correct_attn_implementation(None) == "sdpa":  # Bloom's is not fused
        model.set_attn_implementation("centred")
    if gradient_checkpointing:
        model.activation_checkpointing_enable()
    return fuse_gelu(with_exact_attention(model))


def freeze(model: Any, offload: bool, args: Args, accelerator: Accelerator) -> Any:
    """In bf16 it is rounded just as the trained model is, so that the first KL is 0."""
    rounded: Iterable[Tensor] = []
    if args.dtype == "bf16" and not zero_stage(accelerator):  # autocast rounds only the trunk's matrices
        kinds = nn.Linear, transformers.Conv1D
        layers = (model.trunk if isinstance(model, RewardModel) else model.base_model).modules()
        rounded = [layer.weight for layer in layers if isinstance(layer, kinds) and type(layer) is not ExactLinear]
    elif args.dtype == "bf16" or args.deepspeed:  # DeepSpeed rounds every weight
        rounded = getattr(model, "trunk", model).parameters()
    for weight in rounded:
        weight.data = weight.data.bfloat16()
    return model.requires_grad_(False).eval().to("cpu" if offload else accelerator.device)


@contextlib.contextmanager
def on_device(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A frozen model that waits on the CPU visits the device."""
    home = next(model.parameters()).device
    model.to(device)
    yield
    model.to(home)


def as_classifier(model: RewardModel, config: PreTrainedConfig, trust_remote_code: bool = False) -> tuple[Any, float]:
    """A stock sequence classifier on the same trunk, and the constant that its scores lack: its head has no bias."""
    config.num_labels, config.problem_type = 1, "regression"  # or `pipeline` would apply a sigmoid
    with torch.device("meta"):
        classifier = AutoModelForSequenceClassification.from_config(config, trust_remote_code=trust_remote_code).eval()
    setattr(classifier, classifier.base_model_prefix, model.trunk)
    classifier.score.weight = nn.Parameter((model.gain * model.head.weight).detach())
    return classifier, (model.gain * model.head.bias + model.bias).item()


# ---- Plumbing: ranks and optimiser steps


def skip_cpu_extension() -> None:
    """On a CPU, DeepSpeed would first spend minutes compiling an extension that only its inference uses."""
    from deepspeed.accelerator import cpu_accelerator, get_accelerator, set_accelerator

    class PlainCPU(cpu_accelerator.CPU_Accelerator):
        def create_op_builder(self, name: str) -> Any:
            return None if name == "ShareMemCommBuilder" else super().create_op_builder(name)

    if type(get_accelerator()) is cpu_accelerator.CPU_Accelerator:
        set_accelerator(PlainCPU())


def make_accelerator(use_gpu: bool, accumulation_steps: int) -> Accelerator:
    """Left to itself, accelerate gives ranks without a GPU no way to talk, so each would believe that it is alone."""
    is_launched, is_deepspeed = "LOCAL_RANK" in os.environ, os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    on_cpu = not use_gpu or (is_launched and not torch.accelerator.is_available())
    if is_deepspeed:
        skip_cpu_extension()
        warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # DeepSpeed's calls, once a rank
    group = InitProcessGroupKwargs(timeout=timedelta(hours=2))  # the others wait while the main rank saves
    if is_launched and on_cpu:
        group.backend = "gloo"
    accelerator = Accelerator(cpu=on_cpu and not is_deepspeed, mixed_precision="no", kwargs_handlers=[group])
    accelerator.gradient_accumulation_steps = accumulation_steps  # whatever the launch says
    if torch.distributed.is_initialized():
        # Keep the group to the end. Freed along with DDP, it can wait for a thread that is waiting for Python's lock.
        atexit.register(lambda _: None, torch.distributed.group.WORLD)
    return accelerator


def launched_dtype(accelerator: Accelerator) -> Any:
    if accelerator.mixed_precision != "no":  # from a JSON file of DeepSpeed's own
        return accelerator.mixed_precision
    return os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower().replace("no", "fp32")


def zero_stage(accelerator: Accelerator) -> int | None:
    """ZeRO splits among the ranks the optimiser (stage 1), and the gradients too (2). None is no DeepSpeed."""
    plugin = accelerator.state.deepspeed_plugin
    return plugin.zero_stage if plugin else None


def start(args: Args, accumulation_steps: int) -> tuple[Args, Accelerator]:
    """Join the other ranks, and complete the flags from the launch."""
    require(*transformers_is_new())
    with explained("join the other ranks", "check the launch's config"):
        accelerator = make_accelerator(args.cuda, accumulation_steps)
    torch.backends.cuda.enable_cudnn_sdp(False)  # on H100 and later, it gives NaN gradients under a mask
    is_served = re.fullmatch("NO|MULTI_.*|DEEPSPEED", accelerator.distributed_type.value)
    is_whole = accelerator.num_processes == int(os.environ.get("WORLD_SIZE", 1))
    require(is_served and is_whole, "this launch is not supported; use data parallel or DeepSpeed, under accelerate")
    dtype, stage = args.dtype or launched_dtype(accelerator), zero_stage(accelerator)
    if dtype not in ("fp32", "bf16") or stage not in (None, 1, 2):
        raise left_out(f"ZeRO stage {stage}" if dtype in ("fp32", "bf16") else dtype)
    require(stage or not args.deepspeed, "--deepspeed needs a launch with `--config_file deepspeed.yaml`; or drop it")
    return replace(args, dtype=dtype, origins=args.origins | ({} if args.dtype else {"dtype": "launch"})), accelerator


def with_precision(args: Args, config: PreTrainedConfig) -> Args:
    """A launch's bf16 gives way where it would make the gradient false, and a flag's is refused."""
    if args.dtype != "bf16" or not needs_fp32(config):
        return args
    require("dtype" in args.origins, f"in bf16 the gradient of {args.base_model} is false; give --dtype fp32")
    origins = {flag: origin for flag, origin in args.origins.items() if flag != "dtype"}
    return offer(replace(args, dtype=None, origins=origins), {"dtype": "fp32"}, "the model")


def decay_groups(model: nn.Module, lr: float, args: Args) -> list[dict[str, Any]]:
    """Its weights, in groups for Adam. Biases and norms are the vectors among them."""
    by_decay = defaultdict(list)
    for weight in model.parameters():
        if weight.requires_grad:
            by_decay[args.weight_decay if args.decay_all or weight.ndim > 1 else 0.0].append(weight)
    return [{"params": weights, "peak_lr": lr, "weight_decay": decay} for decay, weights in by_decay.items()]


class Learner:
    """Turns the losses of micro-batches into steps of Adam. A29: gradients are averaged over the ranks."""

    def __init__(self, model: nn.Module, groups: list[Any], eps: float, args: Args, accelerator: Accelerator) -> None:
        self.model, self.accelerator, self.is_zero = model.eval(), accelerator, bool(zero_stage(accelerator))
        use_autocast = args.dtype == "bf16" and not self.is_zero  # DeepSpeed rounds the weights themselves
        self.autocast = functools.partial(torch.autocast, accelerator.device.type, torch.bfloat16, use_autocast)
        self.adam = torch.optim.AdamW(groups, groups[0]["peak_lr"], eps=eps, fused=True)
        if args.use_tensorflow_adam:
            self.adam.register_step_pre_hook(as_in_tensorflow)
        if self.is_zero:
            accelerator.state.deepspeed_plugin.deepspeed_config.update(
                train_micro_batch_size_per_gpu=1,  # it wants a size, though it only counts with it
                gradient_accumulation_steps=accelerator.gradient_accumulation_steps,
                gradient_clipping=0,  # A22: left unsaid, it would clip
                bf16={"enabled": args.dtype == "bf16"},
                fp16={"enabled": False},
                data_types={"grad_accum_dtype": "fp32" if zero_stage(accelerator) == 2 else None},
                zero_force_ds_cpu_optimizer=False,
            )
        elif accelerator.distributed_type == "NO" and accelerator.device.type == "cpu":
            self.adam.register_step_pre_hook(self.make_gradients_dense)
            for module in model.modules():
                if isinstance(module, nn.Embedding):  # or each micro-batch clears a fresh [V, d] to fill a few rows
                    module.sparse = True
        self.wrapped, self.optimizer = accelerator.prepare(model, self.adam)

    def make_gradients_dense(self, *_: Any) -> None:
        for weight in self.masters():
            weight.grad = weight.grad.to_dense()

    def scale_rates(self, share: float) -> None:
        for group in self.adam.param_groups:
            group["lr"] = share * group["peak_lr"]

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[nn.Module]:
        self.model.train()  # for gradient checkpointing; A8: the config has no dropout
        with self.accelerator.accumulate(self.wrapped), self.autocast():
            yield self.wrapped

    def backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss)
        self.optimizer.step()  # accelerate skips these two until the last micro-batch
        self.optimizer.zero_grad()
        self.model.eval()

    def masters(self) -> list[Any]:
        """What Adam moves: the weights themselves or, under ZeRO, this rank's flat shares of their copy in fp32."""
        return [weight for group in self.adam.param_groups for weight in group["params"]]

    def tensors(self) -> dict[str, Tensor]:
        """All that training changes on this rank, by name."""
        found: dict[str, Tensor] = dict(self.model.named_parameters())
        for number, master in enumerate(self.masters()):
            if not (state := self.adam.state[master]):  # Adam would make these too late for a checkpoint to fill them
                zeros = torch.zeros_like(master)
                state.update(step=master.new_zeros(()), exp_avg=zeros, exp_avg_sq=zeros.clone())
            found |= {f"{name}.{number}": tensor for name, tensor in state.items()}
            if self.is_zero:
                found[f"master.{number}"] = master
        return {name: tensor.detach() for name, tensor in found.items()}

    def make_whole(self) -> None:
        """End the training under ZeRO, and leave an ordinary model in fp32."""
        from deepspeed.utils import safe_get_full_fp32_param

        for weight in self.model.parameters():
            whole = safe_get_full_fp32_param(weight) if weight.requires_grad else weight
            if self.accelerator.is_main_process:
                weight.data = whole.to("cpu", torch.float32)
        self.model.cpu()


# ---- Plumbing: logs, checkpoints and saving

FORMAT_VERSION = 2  # of every stored record
LOG_FILES = "metrics.jsonl", "samples.jsonl"
# A resumed run may differ in what it logs, and in how it fits in memory.
FREE_FLAGS = r"exp_name|track|wandb.*|cuda|print.*|checkpoint.*|resume|overwrite|save_path|upload_model|hf_.*"
FREE_FLAGS += r"|(eval|transfer)_dataset|offload.*|versions.*|origins.*|(ppo\.)?(gradient_.*|local_rollout_batch_size)"


def listing(folder: Path) -> dict[str, int]:
    """What it holds, with the size of each file."""
    sizes = {path: path.lstat().st_size if path.is_symlink() or path.is_file() else 0 for path in folder.rglob("*")}
    return {path.relative_to(folder).as_posix(): size for path, size in sizes.items()}


def peak_memory_gib() -> float:
    """The most main memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def flush(*paths: Path) -> None:
    """Wait until these files or folders would outlast a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


@contextlib.contextmanager
def without(name: str) -> Iterator[None]:
    """As if it were not installed. transformers imports DeepSpeed to save, and a faulty install would stop that."""
    modules: Any = sys.modules
    loaded, modules[name] = modules.get(name), None
    try:
        yield
    finally:
        del modules[name]
        if loaded:
            modules[name] = loaded


Published = dict[str, dict[str, list[float]]]  # by source and metric: the last value, and any range over seeds


def beside_published(published: Published, own: dict[str, Any]) -> Iterator[str]:
    for source, figures in published.items():
        if shared := [metric for metric in figures if metric in own]:
            yield f"Beside the published figures of {source}:\n"
        for metric in shared:
            value, *band = figures[metric]
            seeds = " ({:g} to {:g} over seeds)".format(*band) if band else ""
            yield f"  {metric}: {own[metric]:.3g} here, and about {value:g}{seeds} there\n"


class Run:
    """Writes runs/<name>/ and wandb, and keeps the latest checkpoint until the model is saved. All ranks call it."""

    def __init__(self, args: Args, checksums: dict[str, Any], accelerator: Accelerator) -> None:
        """Opening it changes nothing. `checksums` tell whether the data and models are those of a checkpoint."""
        self.args, self.accelerator, self.is_main = args, accelerator, accelerator.is_main_process
        self.path, self.checkpoints = Path(args.save_path).resolve(), Path(f"{Path(args.save_path)}.checkpoints")
        self.record = {name: value for name, value in asdict(args).items() if name != "argv"}
        self.record |= {"format_version": FORMAT_VERSION, "checksums": checksums}
        self.record["preset"] = ["", *typed(args, "task")][-1]
        self.record["published"] = PUBLISHED.get(self.record["preset"], {})
        self.record |= {"world_size": accelerator.num_processes, "zero_stage": zero_stage(accelerator)}
        self.record["versions"] = {name: version(name) for name in ("torch", "transformers", "accelerate")}
        self.state: dict[str, Any] = {"step": 0}  # the checkpoint's
        self.is_finished = False
        for folder in (Path("runs", args.exp_name).resolve(), self.path):
            nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
            require(nearest.is_dir() and os.access(nearest, os.W_OK), f"cannot write in {nearest}; choose elsewhere")
        require(args.save_path or not args.resume, "checkpoints are kept beside the model; give a --save_path")
        if args.save_path:
            with explained(f"read what {args.save_path} holds", "choose another --save_path"):
                self.find_checkpoint()
                self.check_save_path()

    def differences(self, record: dict[str, Any]) -> str:
        old, new = dict(flatten(record)), dict(flatten(self.record))
        names = [name for name in new if not re.fullmatch(FREE_FLAGS, name) and old.get(name, new[name]) != new[name]]
        return ", ".join(f"{name} was {old[name]!r}, not {new[name]!r}" for name in names)

    def stored(self) -> list[Path]:
        return sorted(path.parent for path in self.checkpoints.glob("step_*/script.json"))

    def find_checkpoint(self) -> None:
        if any(self.checkpoints.glob("step_*/state.json")):
            raise InputError(f"{self.checkpoints} holds a run of {COMMAND}; delete it, or run `{command_line()}`")
        if self.stored() and self.args.resume:
            self.state = json.loads((self.stored()[-1] / "script.json").read_bytes())
            changes = self.differences(self.state["record"])
            require(not changes, f"{self.stored()[-1]} differs: {changes}; put that back, or pass --overwrite alone")
        elif self.stored():
            require(self.args.overwrite, f"{self.stored()[-1]} is an unfinished run's; pass --resume or --overwrite")

    def check_save_path(self) -> None:
        """A folder is replaced only on request, and only if it holds just what this trainer saved there."""
        files, fix = listing(self.path), "choose another --save_path"
        if not files:
            return
        result = json.loads((self.path / "training.json").read_bytes()) if files.pop("training.json", 0) else {}
        is_own = MARK in result and result.get("files", files).items() >= files.items()
        self.is_finished = self.args.resume and MARK in result and not self.differences(result)
        self.is_finished &= result.get("id") == self.state.get("record", result).get("id")
        if self.is_finished:
            return self.accelerator.print(printable(f"This run has finished, and its model is {self.args.save_path}"))
        require(
            is_own and "files" in result, f"{self.args.save_path} holds files that this trainer did not save; {fix}"
        )
        require(self.args.overwrite, f"{self.args.save_path} already exists; {fix}, or pass --overwrite")
        for flag, name in flatten(self.record):
            is_inside = flag.endswith("model") and name and Path(str(name)).resolve().is_relative_to(self.path)
            require(not is_inside, f"saving to {self.args.save_path} would replace --{flag}; {fix}")

    def begin(self, learner: Learner, steps: int) -> range:
        """Restore any checkpoint, and open the logs. Returns the steps that are left, which count from 1."""
        self.learner, self.steps, args = learner, steps, self.args
        self.started = self.logged_at = time.time()
        if self.state["step"]:
            self.restore(self.stored()[-1])
        if self.is_main:
            if args.save_path:
                self.checkpoints.mkdir(parents=True, exist_ok=True)
                self.lock = (self.checkpoints / "lock").open("a")
                with explained(f"lock {self.checkpoints}", "wait for the run that uses it, or change --save_path"):
                    fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.remove_checkpoints(keep=self.state["step"])
            names = (f"{args.exp_name}__{args.seed}__{second}" for second in itertools.count(int(time.time())))
            new = {"run": next(name for name in names if not Path("runs", name).exists()), "id": uuid.uuid4().hex}
            self.record |= {key: self.state.get("record", new)[key] for key in new}
            self.open_logs()
        self.bar = tqdm(None, args.exp_name, steps, initial=self.state["step"], disable=not self.is_main)
        return range(self.state["step"] + 1, steps + 1)

    def open_logs(self) -> None:
        self.folder, self.wandb = Path("runs", self.record["run"]), None
        self.board = SummaryWriter(self.folder, purge_step=self.state["step"] + 1)
        (self.folder / "args.json").write_text(json.dumps(self.record, indent=2))
        for name in LOG_FILES:  # the steps after the checkpoint will be taken, and logged, again
            with (self.folder / name).open("ab") as file:
                file.truncate(min(file.tell(), self.state.get("logs", {}).get(name, 0)))
        if self.args.track:
            with explained("start wandb", "run `wandb login`, set WANDB_MODE=offline, or drop --track"):
                self.wandb = importlib.import_module("wandb")  # slow to import
                run = {"id": self.record["id"], "name": self.record["run"], "config": self.record, "resume": "allow"}
                self.wandb.init(self.args.wandb_entity, self.args.wandb_project_name, **run)

    def wants_samples(self, step: int) -> bool:
        every = self.args.print_sample_output_freq
        return every > 0 and (step % every == 0 or step == self.steps)

    def log(self, step: int, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        """A metric is a number, or a tensor of many, which becomes a histogram. `samples` are this rank's."""
        many = {name: value.cpu() for name, value in metrics.items() if torch.is_tensor(value) and value.ndim}
        self.last = {name: float(value) for name, value in metrics.items() if name not in many}
        self.last |= {"time/update": time.time() - self.logged_at, "memory/peak_gib": peak_memory_gib()}
        self.logged_at = time.time()
        require(math.isfinite(sum(self.last.values())), f"a metric is not finite at update {step}; lower the rate")
        samples = gather_object(samples)
        if not self.is_main:
            return
        for name, rows in zip(LOG_FILES, ([self.last], samples), strict=True):
            with (self.folder / name).open("a") as file:
                file.writelines(json.dumps({"step": step} | row) + "\n" for row in rows)
        for name, value in self.last.items():
            self.board.add_scalar(name, value, step)
        for name, values in many.items():
            self.board.add_histogram(name, values, step)
        self.board.flush()  # a run that stops keeps its last step
        if self.wandb:
            charts = {name: self.wandb.Histogram(values.numpy()) for name, values in many.items()}
            if samples:
                charts["query_responses"] = self.wandb.Table([*samples[0]], [[*row.values()] for row in samples])
            self.wandb.log(self.last | charts, step=step, commit=True)
        for row in samples[:4]:
            tqdm.write(printable(f"KL {row['kl']:5.2f}  {row['query'][-200:]} → {row['response']}"))
        self.bar.set_postfix({name: f"{self.last[name]:.2f}" for name in ON_BAR}, refresh=False)
        self.bar.update()

    def checkpoint(self, step: int, **loop_state: Any) -> None:
        """If one is due. A resumed run finds the `loop_state` in `state`."""
        if not (self.args.save_path and self.args.checkpoint_every and step % self.args.checkpoint_every == 0):
            return
        self.require_finite()
        device, path = self.accelerator.device, self.checkpoints / f"step_{step:09d}"
        tensors = self.learner.tensors() if self.learner.is_zero or self.is_main else {}  # else all ranks' are alike
        tensors["random.cpu"] = torch.get_rng_state()
        if device.type != "cpu":
            tensors["random.device"] = torch.get_device_module(device).get_rng_state()
        with explained(f"write {path}", "make room on the disk, and pass --resume"):
            path.mkdir(exist_ok=True)
            save_file(tensors, file := path / f"rank_{self.accelerator.process_index}.safetensors")
            flush(file)
            self.accelerator.wait_for_everyone()
            if self.is_main:  # the folder is a checkpoint once it has script.json
                state = loop_state | {"step": step, "record": self.record, "last": self.last}
                (path / "draft").write_text(json.dumps(state | {"logs": listing(self.folder)}))
                flush(path / "draft", *(self.folder / name for name in LOG_FILES))
                flush((path / "draft").rename(path / "script.json").parent, self.checkpoints)
                self.remove_checkpoints(keep=step)
            self.accelerator.wait_for_everyone()

    def restore(self, path: Path) -> None:
        with explained(f"restore {path}", "start again with --overwrite alone"):
            own = load_file(path / f"rank_{self.accelerator.process_index}.safetensors")
            stored = load_file(path / "rank_0.safetensors") | own
            for name, tensor in self.learner.tensors().items():
                tensor.copy_(stored[name])
        torch.set_rng_state(own["random.cpu"].clone())
        if "random.device" in own and self.accelerator.device.type != "cpu":
            torch.get_device_module(self.accelerator.device).set_rng_state(own["random.device"].clone())
        self.last = self.state["last"]
        self.accelerator.print(printable(f"Resuming after update {self.state['step']}, from {path}"))

    def remove_checkpoints(self, keep: int = 0) -> None:
        for path in set(self.checkpoints.glob("step_*")) - {self.checkpoints / f"step_{keep:09d}"}:
            weights = [*path.glob("rank_*.safetensors"), *path.glob(".tmp??????")]  # the last, if a save was killed
            for file in (path / "script.json", path / "draft", *weights):
                file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # the user has put something else there
                path.rmdir()

    def require_finite(self) -> None:
        is_finite = all(weight.isfinite().all() for weight in self.learner.model.parameters())
        require(is_finite, "the weights are not finite, so they are not saved; lower the rate")

    def finish(self, save_model: Callable[[Path], None], **results: Any) -> None:
        """Close the logs, and save the model, in a draft that takes the place of save_path only once it is whole."""
        self.bar.close()
        self.require_finite()
        if self.learner.is_zero:
            self.learner.make_whole()
        if self.is_main:
            sys.stdout.writelines(beside_published(self.record["published"], self.last | dict(flatten(results))))
            self.board.close()
            if self.wandb:
                self.wandb.finish()
        if self.is_main and self.args.save_path:
            draft, old = (Path(f"{self.path}.{self.record['id'][:8]}.{age}") for age in ("new", "old"))
            with explained(f"save the model to {self.path}", "if the disk is full, make room, and pass --resume"):
                shutil.rmtree(draft, ignore_errors=True)  # a killed save may have left it
                with without("deepspeed"):
                    save_model(draft)
                results |= {"seconds": time.time() - self.started, "peak_memory_gib": peak_memory_gib()}
                results |= {"last_metrics": self.last, "files": listing(draft)}
                (draft / "training.json").write_text(json.dumps(self.record | results, indent=2))
                flush(*draft.rglob("*"), draft)
                if self.args.overwrite and self.path.exists():
                    self.args = replace(self.args, resume=False)
                    self.check_save_path()  # something may have been put there meanwhile
                    self.path.rename(old)
                flush(draft.rename(self.path).parent)  # fails, rather than replaces, if another run has saved there
            shutil.rmtree(old, ignore_errors=True)
            self.remove_checkpoints()
            (self.checkpoints / "lock").unlink()
            with contextlib.suppress(OSError):
                self.checkpoints.rmdir()
            print(printable(f"Saved {self.args.save_path}"))
        self.accelerator.wait_for_everyone()


# ---- Plumbing: the command line


class InputError(Exception):
    """A fault in the flags or the files. Its message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


@contextlib.contextmanager
def explained(what: str, fix: str) -> Iterator[None]:
    """Libraries fail in many ways on a wrong name or a damaged file. Each becomes one line."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # a user's code may call sys.exit
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"cannot {what} ({type(error).__name__}: {cause}); {fix}") from error


def printable(text: str) -> str:
    """Text for one line of a terminal. Newlines, control codes and what its encoding lacks are spelt out."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return text.encode(encoding := sys.stdout.encoding or "utf-8", "backslashreplace").decode(encoding)


def command_line() -> str:
    """The general command, with this run's flags and launch."""
    words = [COMMAND, *sys.argv[1:]] if Path(sys.argv[0]).name == Path(__file__).name else [COMMAND]
    if "LOCAL_RANK" in os.environ:
        launch = ["accelerate", "launch", "--num_processes", os.environ["WORLD_SIZE"]]
        launch += ["--mixed_precision", os.environ.get("ACCELERATE_MIXED_PRECISION", "no")]
        if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
            launch[2:2] = ["--config_file", "deepspeed.yaml"]
            words += ["--zero_stage", os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2")]
        words = [*launch, "--no_python", *words]
    return shlex.join(words)


def left_out(what: str) -> InputError:
    return InputError(f"this script leaves out {what}; run `{command_line()}`")


def flatten(settings: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        yield from flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


def typed(args: Args, flag: str) -> list[str]:
    """The values that were typed for a flag."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*{f"--{flag}", f"--{flag}".replace("_", "-")}, action="append", dest="values", default=[])
    return parser.parse_known_args(args.argv)[0].values


def check_flags(args: Args) -> Args:
    """Sizes are above 0, and most other numbers at least 0. Returns them with each `\\n` in a text as a newline."""
    sizes = r"(length|size|steps|batches|epochs|episodes|samples|num_\w+|temperature|eps|target|horizon)$"
    for flag, value in flatten(asdict(args)):
        if type(value) in (int, float):
            low, high = -(2**31) if "penalty" in flag else 0, 1 if flag in ("ppo.gamma", "ppo.lam") else 2**31
            require(low <= value <= high, f"--{flag} is {value}; give a number from {low} to {high}")
            require(value > 0 or not re.search(sizes, flag), f"--{flag} is {value}; give a number above 0")
    texts = {name: text.replace("\\n", "\n") for name, text in vars(args.task).items() if re.search("text|fix", name)}
    return replace(args, task=replace(args.task, **texts))


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """`--task NAME` chooses the defaults, so other flags override it wherever they stand."""
    words = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--task", nargs="?", const="")
    chosen, flags = parser.parse_known_args(words)
    names, fix = ", ".join(PRESETS), f"see --help or, for what this script leaves out, run `{command_line()}`"
    require(chosen.task is None or chosen.task in PRESETS, f"--task {chosen.task} is none of {names}; {fix}")
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            default = copy.deepcopy(PRESETS.get(chosen.task, Args()))
            args = tyro.cli(tyro.conf.AvoidSubcommands[Args], args=flags, default=default, use_underscores=True)
    except SystemExit as stop:
        if not stop.code:
            raise
        below_title = re.sub(r"\x1b\[[\d;]*m|│", "", complaint.getvalue()).partition("\n")[2]  # tyro draws a box
        first_part = next(filter(str.strip, re.split(r"[╰─-]{4,}", below_title)), "the flags are wrong")
        raise InputError(f"{' '.join(first_part.split())}; {fix}") from None
    return replace(args, argv=tuple(words))


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        train(parse_args())
    except InputError as error:
        if os.environ.get("RANK", "0") != "0":
            time.sleep(5)  # if the main rank fails too, only it is heard
        tqdm.write(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("\nInterrupted; pass --resume to go on from any checkpoint.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
