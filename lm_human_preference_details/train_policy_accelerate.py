"""Tune a language model against a reward model with PPO, as in Ziegler et al. (2019).

Each update:
  1. Take queries, and sample a response to each from the policy.
  2. Score each response with the reward model, up to its first full stop after a minimum length.
  3. Turn the score into a reward for each token, charging for the KL from the frozen reference model.
  4. Estimate how much better than expected each token turned out: its advantage.
  5. For a few epochs, make the better tokens more likely, but only so far, and fit the value head to the returns.
  6. Raise or lower the price of KL, to hold the KL near its target.

    python lm_human_preference_details/train_policy_accelerate.py --base_model distilbert/distilgpt2 \\
        --rewards.trained_model models/quickstart/reward --task.query_dataset data/quickstart --ppo.total_episodes 1024

Shapes: B responses, Q query tokens, T response tokens, L tokens in all, V vocabulary, d hidden size.
A query is bare; a prompt is a query with its prefix and suffix. A score is one number a response; rewards are one
a token. Numbers such as A14 are the details listed in docs/details.md.
"""

import codecs
import contextlib
import copy
import functools
import io
import itertools
import json
import math
import os
import re
import resource
import shutil
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import ftfy
import huggingface_hub
import numpy as np
import torch
import torch.nn.functional as F
import transformers
import tyro
from accelerate import Accelerator, DistributedType
from accelerate.utils import gather_object, set_seed
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers import PreTrainedTokenizerBase as Tokenizer

PAD = -1  # A4: outside every vocabulary, so it is never EOS and no model can sample it

# ---- Arguments


@dataclass
class RunArgs:
    exp_name: str = Path(__file__).stem  # the run is named <exp_name>__<seed>__<unix time>
    seed: int = 1  # seeds the new heads, the order of the data and the samples
    track: bool = False  # log to wandb as well
    wandb_project_name: str = "cleanrl"  # wandb project
    wandb_entity: str | None = None  # wandb team
    cuda: bool = True  # use a GPU if there is one
    base_model: str = "gpt2"  # pretrained model and tokenizer: a Hub id or a folder
    trust_remote_code: bool = False  # run Python code that comes with a model
    deepspeed: bool = False  # run the frozen models under DeepSpeed in bf16; needs a DeepSpeed launch
    print_sample_output_freq: int = 10  # updates between sample tables and held-out checks; 0 is never
    use_tensorflow_adam: bool = True  # TensorFlow's Adam, whose first steps are gentler; otherwise torch's
    overwrite: bool = False  # replace a model that is already saved at save_path
    dry_run: bool = False  # check the flags and the data, then stop before loading any weights


@dataclass
class Task:
    query_dataset: str = "books"  # books, tldr, cnndm, dummy, a Hub id, or a file or folder of queries
    query_length: int = 64  # Q: a query keeps its first so many tokens
    response_length: int = 24  # T: tokens sampled for each response
    temperature: float = 0.7  # divides the logits, in sampling and in every log-prob
    start_text: str = ""  # one token: a query starts after its first occurrence (in any text flag, \n is a newline)
    end_text: str = ""  # one token: a query ends with its last occurrence
    query_prefix: str = ""  # text before each query; the reward model does not see it
    query_suffix: str = ""  # text after each query; the reward model does not see it


@dataclass
class PolicyTask(Task):
    truncate_token: int | None = 13  # GPT-2's id for the text that ends a scored response (13 is "."); None scores all
    truncate_text: str = ""  # that text itself, in place of truncate_token
    truncate_after: int = 16  # the first slot, from 0, at which that token counts
    penalty_reward_value: float = -1  # the score of a response without that token


@dataclass
class AdaptiveKL:
    target: float | None = 6.0  # the KL a response to steer towards; None keeps kl_coef fixed
    horizon: int = 10000  # episodes over which kl_coef changes by about a fifth at most


@dataclass
class Rewards:
    trained_model: str = "models/reward/pytorch_model.bin"  # a saved reward model; empty leaves the head untrained
    kl_coef: float = 0.15  # the starting price of KL
    adaptive_kl: AdaptiveKL | None = field(default_factory=AdaptiveKL)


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
    upload_model: bool = False  # push the saved model to the Hugging Face Hub
    hf_entity: str = ""  # owner of the upload; empty is the logged-in user
    task: PolicyTask = field(default_factory=PolicyTask)
    rewards: Rewards = field(default_factory=Rewards)
    ppo: PPO = field(default_factory=PPO)


# ---- The algorithm


def truncate(responses: Tensor, token: int | None, after: int) -> tuple[Tensor, Tensor]:
    """A15: pad what follows the first `token` at a slot ≥ `after`. [B, T] -> [B, T], and which rows have one [B]."""
    if token is None:
        return responses, torch.ones_like(responses[:, 0], dtype=torch.bool)
    ends = responses == token
    ends[:, :after] = False
    past_the_end = ends.cumsum(1) - ends.long() > 0
    return responses.masked_fill(past_the_end, PAD), ends.any(1)


def shape_rewards(scores: Tensor, kl: Tensor, kl_coef: float) -> Tensor:
    """A17: each token pays its KL, and the last slot earns the score, wherever the cut fell. [B], [B, T] -> [B, T]."""
    rewards = -kl_coef * kl
    rewards[:, -1] += scores
    return rewards


def whiten(values: Tensor, keep_mean: bool = False) -> Tensor:
    """A18: variance 1 over all elements at once, by the population variance."""
    variance, mean = torch.var_mean(values, correction=0)
    white = (values - mean) * torch.rsqrt(variance + 1e-8)
    return white + mean if keep_mean else white


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """A19: generalised advantage estimation. [B, T], [B, T] -> advantages [B, T], returns [B, T]."""
    next_values = F.pad(values[:, 1:], (0, 1))  # nothing follows the last token
    advantages = rewards + gamma * next_values - values  # so far, each token's own surprise
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages, advantages + values


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, cliprange: float) -> tuple[Tensor, Tensor]:
    """A21: a ratio gains nothing by leaving 1 ± cliprange. All [B, T] -> the loss, and the share of tokens clipped."""
    ratio = (logprobs - old_logprobs).exp()
    return pessimistic_mean(-advantages * ratio, -advantages * ratio.clamp(1 - cliprange, 1 + cliprange))


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> tuple[Tensor, Tensor]:
    """A22: nor does a value by straying from the rollout's. All [B, T] -> the loss, and the share of tokens clipped."""
    clipped = values.clamp(old_values - cliprange, old_values + cliprange)
    return pessimistic_mean(0.5 * (values - returns) ** 2, 0.5 * (clipped - returns) ** 2)


def pessimistic_mean(losses: Tensor, clipped_losses: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of the worse loss a token. A26: a token counts as clipped if its clipped loss is strictly the worse."""
    return torch.maximum(losses, clipped_losses).mean(), (clipped_losses > losses).float().mean()


def adapt_kl_coef(kl_coef: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """A24: KL costs more while it is above its target, and less while it is below."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * episodes / horizon)


def make_adam(parameters: Iterable[nn.Parameter], lr: float, eps: float, tensorflow_style: bool) -> torch.optim.Adam:
    """A27: TensorFlow adds eps before it corrects the bias, which is torch's Adam with an eps that starts larger."""

    def rescale_eps(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            group["eps"] = eps / math.sqrt(1 - group["betas"][1] ** group["steps"])

    optimizer = torch.optim.Adam(parameters, lr=lr, eps=eps, fused=True)
    if tensorflow_style:
        optimizer.register_step_pre_hook(rescale_eps)
    return optimizer


def anneal(optimizer: torch.optim.Optimizer, lr: float, progress: float) -> float:
    """A12, A25: the rate falls in a straight line from `lr` to 0 as progress goes from 0 to 1, with no warm-up."""
    for group in optimizer.param_groups:
        group["lr"] = lr * (1 - progress)
    return optimizer.param_groups[0]["lr"]


# ---- Models and sampling


def left_pad(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """B lists of ids -> [B, the longest], with PAD on the left so that every row ends in the last column."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=PAD, padding_side="left").to(device)


def model_inputs(ids: Tensor, start: int = 0) -> dict[str, Tensor]:
    """A4: pads are hidden from attention and take up no position. ids [B, L]; columns before `start` are cached."""
    real = ids != PAD
    positions = real.cumsum(1) - real.long()
    return {
        "input_ids": ids.masked_fill(~real, 0)[:, start:],
        "position_ids": positions[:, start:],
        "attention_mask": real.long(),
    }


@torch.no_grad()
def sample(lm: PreTrainedModel, prompts: Tensor, length: int, temperature: float) -> Tensor:
    """A5: exactly T tokens from the whole of softmax(logits / τ), with EOS an ordinary token. [B, Q] -> [B, T].

    Not `lm.generate`, which would inherit top-k, penalties and stopping rules from the checkpoint.
    """
    ids, cache, cached = prompts, None, 0
    for _ in range(length):
        output = lm(**model_inputs(ids, cached), cache=cache, use_cache=True, logits_to_keep=1)
        cache, cached = output.cache, ids.shape[1]
        cdf = (output.logits[:, -1].float() / temperature).softmax(-1).cumsum(-1)  # [B, V]
        # Inverting the CDF takes one random number a row, where torch.multinomial draws V of them.
        draw = (1 - torch.rand_like(cdf[:, -1:])) * cdf[:, -1:]
        ids = torch.cat([ids, torch.searchsorted(cdf, draw).clamp(max=cdf.shape[1] - 1)], dim=1)
    return ids[:, prompts.shape[1] :]


def vocabulary_logprobs(lm: PreTrainedModel, prompts: Tensor, responses: Tensor, temperature: float) -> Tensor:
    """The log-prob of every token that could fill each response slot. [B, Q], [B, T] -> [B, T, V]."""
    # A7: slot t is predicted at the position just before it, so the last token is never read.
    ids = torch.cat([prompts, responses[:, :-1]], dim=1)
    logits = lm(**model_inputs(ids), use_cache=False, logits_to_keep=responses.shape[1]).logits
    return logits.float().div_(temperature).log_softmax(-1)  # A6: the distribution that `sample` draws from


def pick(logprobs: Tensor, responses: Tensor) -> Tensor:
    """The log-probs of the tokens that were sampled. [B, T, V], [B, T] -> [B, T]."""
    return logprobs.gather(-1, responses.unsqueeze(-1)).squeeze(-1)


def output_width(model: PreTrainedModel) -> int:
    """d, read off the embedding because some models project their wider layers back to its size."""
    return model.get_input_embeddings().embedding_dim


class RewardModel(nn.Module):
    """A9: a language model's trunk, a linear head on the last real token, and a trainable gain and bias."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.trunk = model.base_model
        self.head = nn.Linear(output_width(model), 1)
        nn.init.normal_(self.head.weight, std=1 / math.sqrt(self.head.in_features + 1))
        nn.init.zeros_(self.head.bias)
        self.gain = nn.Parameter(torch.ones(1))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, ids: Tensor) -> Tensor:
        """[B, L], padded on either side -> scores [B]."""
        hidden = self.trunk(**model_inputs(ids), use_cache=False).last_hidden_state  # [B, L, d]
        last = (ids != PAD).cumsum(1).argmax(1)  # the count of real tokens first peaks at the last of them
        return self.gain * self.head(hidden[torch.arange(len(ids)), last]).squeeze(-1).float() + self.bias


class Policy(nn.Module):
    """A14: the language model, with a value head that starts at 0 and shares its trunk."""

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__()
        self.lm = lm
        self.value_head = nn.Linear(output_width(lm), 1)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)

    def forward(self, prompts: Tensor, responses: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """[B, Q], [B, T] -> log-probs [B, T, V], values [B, T]."""
        # The value head reads what the vocabulary layer reads (A7); asking for hidden states would keep every layer's.
        hidden: list[Tensor] = []
        with self.lm.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0])):
            logprobs = vocabulary_logprobs(self.lm, prompts, responses, temperature)
        return logprobs, self.value_head(hidden[0]).squeeze(-1).float()


# ---- Training

Scorer = Callable[[Tensor, Tensor], Tensor]  # queries [B, Q], responses [B, T] -> scores [B]


class Rollout(NamedTuple):
    queries: Tensor  # [B, Q]
    prompts: Tensor  # [B, Q + prefix + suffix]
    responses: Tensor  # [B, T]
    logprobs: Tensor  # [B, T]
    values: Tensor  # [B, T]
    kl: Tensor  # [B, T], the policy's log-prob less the reference's
    scores: Tensor  # [B]

    def select(self, rows: Tensor) -> "Rollout":
        return Rollout(*(tensor[rows] for tensor in self))


@torch.no_grad()
def collect_rollout(
    policy: Policy, reference: PreTrainedModel, score: Scorer, queries: Tensor, prompts: Tensor, args: Args
) -> Rollout:
    """Sample, then measure the samples in micro-batches. A29: each rank does this on its own."""
    length, temperature, ppo = args.task.response_length, args.task.temperature, args.ppo
    chunks = prompts.split(ppo.local_rollout_batch_size)
    responses = torch.cat([sample(policy.lm, chunk, length, temperature) for chunk in chunks])

    def measure(queries: Tensor, prompts: Tensor, responses: Tensor) -> tuple[Tensor, ...]:
        reference_logprobs = pick(vocabulary_logprobs(reference, prompts, responses, temperature), responses)
        vocabulary, values = policy(prompts, responses, temperature)
        logprobs = pick(vocabulary, responses)
        return logprobs, values, logprobs - reference_logprobs, score(queries, responses)

    micro_batch_size = len(queries) // ppo.nminibatches // ppo.gradient_accumulation_steps
    size = min(micro_batch_size, ppo.local_rollout_batch_size)
    parts = map(measure, queries.split(size), prompts.split(size), responses.split(size))
    return Rollout(queries, prompts, responses, *map(torch.cat, zip(*parts, strict=True)))


def ppo_loss(
    policy: nn.Module, batch: Rollout, advantages: Tensor, returns: Tensor, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of one micro-batch, and its statistics (A26). advantages, returns [B, T]."""
    vocabulary, values = policy(batch.prompts, batch.responses, args.task.temperature)
    logprobs = pick(vocabulary, batch.responses)
    policy_term, policy_clipfrac = policy_loss(logprobs, batch.logprobs, advantages, args.ppo.cliprange)
    value_term, value_clipfrac = value_loss(values, batch.values, returns, args.ppo.cliprange_value)
    loss = policy_term + args.ppo.vf_coef * value_term  # A22: no entropy bonus, gradient clipping or weight decay
    with torch.no_grad():
        stats = {
            "loss/policy": policy_term,
            "loss/value": value_term,
            "loss/total": loss,
            "policy/entropy": -vocabulary.exp().mul_(vocabulary).sum(-1).mean(),
            "policy/approxkl": 0.5 * (logprobs - batch.logprobs).square().mean(),
            "policy/clipfrac": policy_clipfrac,
            "val/clipfrac": value_clipfrac,
            "val/vpred": values.mean(),
            "val/error": (values - returns).square().mean(),
            "ratios": (logprobs - batch.logprobs).exp(),
            "advantages": advantages,
            "returns": returns,
        }
    return loss, {name: value.detach() for name, value in stats.items()}


def run_epochs(
    policy: nn.Module, optimizer: Any, rollout: Rollout, rewards: Tensor, args: Args, accelerator: Accelerator
) -> list[dict[str, Tensor]]:
    """A23: each epoch shuffles afresh and takes one step a minibatch. Returns each micro-batch's statistics."""
    ppo, stats = args.ppo, []
    for _ in range(ppo.noptepochs):
        for rows in torch.randperm(len(rewards)).chunk(ppo.nminibatches):
            # A20: whitening spans the minibatch, so splitting it into micro-batches leaves the step unchanged.
            minibatch_rewards = whiten(rewards[rows], keep_mean=True) if ppo.whiten_rewards else rewards[rows]
            advantages, returns = gae(minibatch_rewards, rollout.values[rows], ppo.gamma, ppo.lam)
            advantages = whiten(advantages)
            for part in torch.arange(len(rows)).chunk(ppo.gradient_accumulation_steps):
                with accelerator.accumulate(policy):  # the optimiser acts only on the last micro-batch
                    loss, stat = ppo_loss(policy, rollout.select(rows[part]), advantages[part], returns[part], args)
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                stats.append(stat)
    return stats


def train(args: Args) -> None:
    ppo, adaptive_kl = args.ppo, args.rewards.adaptive_kl
    check_sizes(args)
    accelerator = Accelerator(cpu=not args.cuda, gradient_accumulation_steps=ppo.gradient_accumulation_steps)
    inputs = check_inputs(args, accelerator)
    if args.dry_run:
        return

    seed_rank(args.seed, 0)
    policy = Policy(load_weights(AutoModelForCausalLM, inputs.config, args.trust_remote_code))
    reference = place_frozen(copy.deepcopy(policy.lm), accelerator, args.deepspeed)
    score = load_scorer(args, inputs, accelerator)
    optimizer = make_adam(policy.to(accelerator.device).parameters(), ppo.lr, ppo.eps, args.use_tensorflow_adam)
    prepared_policy, optimizer = place_trained(policy, optimizer, accelerator)
    seed_rank(args.seed, accelerator.process_index)

    batch_size = ppo.local_batch_size * accelerator.num_processes
    updates = math.ceil(ppo.total_episodes / batch_size)  # A25
    kl_coef = args.rewards.kl_coef
    log = RunLog(args, updates, accelerator)
    for update in range(1, updates + 1):
        lr = anneal(optimizer, ppo.lr, (update - 1) / updates)
        queries, prompts = inputs.queries.take(ppo.local_batch_size)
        with accelerator.autocast():
            rollout = collect_rollout(policy, reference, score, queries, prompts, args)
        rewards = shape_rewards(rollout.scores, rollout.kl, kl_coef)
        stats = run_epochs(prepared_policy, optimizer, rollout, rewards, args, accelerator)

        metrics = rollout_metrics(rollout, kl_coef, inputs.tokenizer.eos_token_id, accelerator)
        metrics |= epoch_metrics(stats, accelerator) | {"ppo/lr": lr, "ppo/episode": update * batch_size}
        log.metrics(update, metrics, on_bar={"score": "objective/scores", "kl": "objective/kl"})
        if log.wants_samples(update):
            log.samples(update, sample_table(rollout, rewards, inputs.tokenizer))

        if adaptive_kl and adaptive_kl.target is not None:
            kl = metrics["objective/kl"].item()  # A29: over all ranks, so that they keep one coefficient
            kl_coef = adapt_kl_coef(kl_coef, kl, adaptive_kl.target, batch_size, adaptive_kl.horizon)

    summary = log.finish()
    accelerator.print(inputs.queries.report())
    if args.save_path and accelerator.is_main_process:
        save_policy(policy, inputs, summary, args)
    accelerator.end_training()


# ---- Plumbing: metrics


def rollout_metrics(rollout: Rollout, kl_coef: float, eos: int | None, accelerator: Accelerator) -> dict[str, Any]:
    """A26, A29: statistics of the global batch."""
    mine = (rollout.responses, rollout.logprobs, rollout.values, rollout.kl, rollout.scores)
    responses, logprobs, values, kl, scores = accelerator.gather(mine)
    kl, score = kl.sum(1).mean(), scores.mean()
    return {
        "objective/scores": score,
        "objective/kl": kl,
        "objective/kl_coef": kl_coef,
        "objective/entropy": -logprobs.sum(1).mean(),
        "objective/non_score_reward": -kl_coef * kl,
        "objective/score_total": score - kl_coef * kl,
        "ppo/val/mean": values.mean(),
        "ppo/val/var": values.var(correction=0),
        "ppo/val/num_eos_tokens": 0 if eos is None else (responses == eos).sum(),
    }


def epoch_metrics(stats: list[dict[str, Tensor]], accelerator: Accelerator) -> dict[str, Any]:
    """A26, A29: `_avg` is the mean over an update's micro-batches, and its plain twin is the last of them alone."""
    # Each becomes [ranks, micro-batches, ...].
    stat = {name: accelerator.gather(torch.stack([row[name] for row in stats])[None]) for name in stats[0]}
    twins = ("loss/policy", "loss/value", "policy/entropy", "policy/approxkl", "policy/clipfrac", "val/clipfrac")
    error, returns_variance = stat["val/error"].mean(), stat["returns"].var(correction=0)
    return {
        **{f"ppo/{name}": stat[name][:, -1].mean() for name in (*twins, "loss/total")},
        **{f"ppo/{name}_avg": stat[name].mean() for name in twins},
        "ppo/val/vpred": stat["val/vpred"].mean(),
        "ppo/val/error": error,
        "ppo/val/var_explained": 1 - error / returns_variance.clamp(min=1e-8),
        "ppo/val/ratio": stat["ratios"].mean(),
        "ppo/val/ratio_var": stat["ratios"].var(correction=0),
        "ppo/val/ratio_hist": stat["ratios"].flatten(),
        "ppo/val/advantage": stat["advantages"].mean(),
        "ppo/val/advantage_var": stat["advantages"].var(correction=0),
        "ppo/returns/mean": stat["returns"].mean(),
        "ppo/returns/var": returns_variance,
    }


def sample_table(rollout: Rollout, rewards: Tensor, tokenizer: Tokenizer) -> dict[str, list[Any]]:
    return {
        "query": decode_rows(tokenizer, rollout.queries),
        "response": decode_rows(tokenizer, rollout.responses),
        "kl": rollout.kl.sum(1).tolist(),
        "score": rollout.scores.tolist(),
        "reward": rewards.sum(1).tolist(),
    }


# ---- Plumbing: checking the inputs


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
    except Exception as error:
        cause = str(error).strip().split("\n")[0][:200] or type(error).__name__
        raise InputError(f"cannot {what} ({cause}); {fix}") from error


def require_range(args: RunArgs, low: float, high: float, flags: str, open_below: bool = False) -> None:
    """Each of the space-separated flags is None or a finite number from low to high."""
    for flag in flags.split():
        value = attrgetter(flag)(args)
        if value is not None:
            fits = math.isfinite(value) and low <= value <= high and not (open_below and value == low)
            bounds = ("above" if open_below else "at least") + f" {low}" + f" and at most {high}" * (high < math.inf)
            require(fits, f"--{flag} is {value}; give a number {bounds}")


def check_run(args: RunArgs, save_path: str, accelerator: Accelerator) -> None:
    require_range(args, 0, 2**31, "seed print_sample_output_freq")
    require_range(args, 1, math.inf, "task.query_length task.response_length")
    require_range(args, 0, math.inf, "task.temperature", open_below=True)
    require(re.fullmatch(r"[^/\\]{1,200}", args.exp_name), "--exp_name names a folder; give a short one with no slash")
    require(
        not args.deepspeed or accelerator.distributed_type == DistributedType.DEEPSPEED,
        "--deepspeed needs a DeepSpeed launch; start with `accelerate launch --config_file deepspeed.yaml`, or drop it",
    )
    require_writable(Path("runs"), "work from another folder")
    if save_path:
        check_save_path(Path(save_path), args.overwrite)


def require_writable(folder: Path, fix: str) -> None:
    with explained(f"write to {folder}", fix):
        nearest = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"{nearest} is not a folder that you can write to; {fix}")


def check_save_path(path: Path, overwrite: bool) -> None:
    fix = "choose another --save_path"
    require_writable(path, fix)
    require_writable(path.resolve().parent, fix)
    require(path.resolve() != Path.cwd(), f"{path} is the working folder; {fix}")
    if path.exists() and any(path.iterdir()):
        only_a_model = (path / "config.json").is_file() and not any(entry.is_dir() for entry in path.iterdir())
        require(only_a_model, f"{path} already exists and holds more than a saved model; {fix}")
        require(overwrite, f"{path} already exists; {fix}, or pass --overwrite")


def require_fit(config: PreTrainedConfig, length: int, what: str, fix: str) -> None:
    limit = getattr(config, "max_position_embeddings", None) or math.inf
    require(length <= limit, f"{what} takes {length} tokens, but {config.name_or_path} allows {limit}; {fix}")


def check_sizes(args: Args) -> None:
    ppo, adaptive_kl = args.ppo, args.rewards.adaptive_kl
    require_range(args, 1, math.inf, "ppo.total_episodes ppo.local_batch_size ppo.local_rollout_batch_size")
    require_range(args, 1, math.inf, "ppo.nminibatches ppo.noptepochs ppo.gradient_accumulation_steps")
    require_range(args, 0, math.inf, "ppo.lr ppo.cliprange ppo.cliprange_value ppo.vf_coef rewards.kl_coef")
    require_range(args, 0, math.inf, "ppo.eps", open_below=True)
    require_range(args, 0, math.inf, "task.truncate_after")
    require_range(args, 0, 1, "ppo.gamma ppo.lam")
    require_range(args, 0, 50256, "task.truncate_token")
    require_range(args, -math.inf, math.inf, "task.penalty_reward_value")
    if adaptive_kl:
        require_range(args, 0, math.inf, "rewards.adaptive_kl.target rewards.adaptive_kl.horizon", open_below=True)
    minibatch_size, left_over = divmod(ppo.local_batch_size, ppo.nminibatches)
    require(
        not left_over,
        f"--ppo.nminibatches {ppo.nminibatches} does not divide --ppo.local_batch_size {ppo.local_batch_size}; "
        "change one of them",
    )
    require(
        minibatch_size % ppo.gradient_accumulation_steps == 0,
        f"--ppo.gradient_accumulation_steps {ppo.gradient_accumulation_steps} does not divide the minibatch of "
        f"{minibatch_size}; change it or --ppo.local_batch_size",
    )
    require(
        minibatch_size >= 8 or not ppo.whiten_rewards,  # A18
        f"whitening rewards needs 8 responses a minibatch, not {minibatch_size}; "
        "raise --ppo.local_batch_size, or pass --ppo.no_whiten_rewards",
    )


def find_truncate_token(task: PolicyTask, tokenizer: Tokenizer) -> int | None:
    """A15. The flag's id is GPT-2's, which means other text to other models, so it is looked up by its text."""
    text = task.truncate_text
    require(
        not text or task.truncate_token in (None, PolicyTask.truncate_token),
        "--task.truncate_token and --task.truncate_text name the same thing; give only one",
    )
    if not text and task.truncate_token is not None:
        published = {13: ".", 198: "\n"}  # these need no download
        text = published.get(task.truncate_token) or decode(gpt2_tokenizer(), [task.truncate_token])
    require(
        not text or task.truncate_after < task.response_length,
        f"--task.truncate_after {task.truncate_after} is past a response of {task.response_length} tokens, so all "
        "would be penalised; lower it, or pass --task.truncate_token None",
    )
    return single_token(tokenizer, text, "--task.truncate_text")


def open_reward_model(args: Args) -> tuple[PreTrainedConfig, Tokenizer]:
    flag, name = "--rewards.trained_model", args.rewards.trained_model
    if not name:
        return open_pretrained(args.base_model, "--base_model", args.trust_remote_code)
    if Path(name).name == "pytorch_model.bin":  # the published default names a file in the saved folder
        name = str(Path(name).parent)
    config, tokenizer = open_pretrained(name, flag, args.trust_remote_code)
    saved = getattr(config, "reward_model", {})
    require(saved, f"{name} is not a reward model; give {flag} one that train_reward_accelerate.py saved")
    require(saved["format_version"] <= FORMAT_VERSION, f"{name} is in a newer format; upgrade this script")
    return config, tokenizer


def upload_name(args: Args, reward_config: PreTrainedConfig) -> str:
    """The repository to upload to. Asking who is logged in makes a missing login fail before training."""
    require(args.save_path, "--upload_model uploads the saved model; give a --save_path")
    with explained("log in to the Hub", "run `hf auth login`, or drop --upload_model"):
        user = huggingface_hub.whoami()["name"]
    labels = getattr(reward_config, "reward_model", {}).get("label_dataset", "untrained").replace("/", "_")
    name = f"{args.hf_entity or user}/{args.exp_name}__{labels}__seed{args.seed}"
    with explained(f"upload to {name}", "change --exp_name or --hf_entity"):
        huggingface_hub.utils.validate_repo_id(name)
        require(args.overwrite or not huggingface_hub.repo_exists(name), f"{name} is on the Hub; pass --overwrite")
    return name


class Inputs(NamedTuple):
    config: PreTrainedConfig
    tokenizer: Tokenizer
    reward_config: PreTrainedConfig
    reward_tokenizer: Tokenizer
    truncate_token: int | None
    queries: "QueryStream"
    upload_to: str


def check_inputs(args: Args, accelerator: Accelerator) -> Inputs:
    """Everything that can be opened, and found wrong, without loading weights."""
    task, adaptive_kl = args.task, args.rewards.adaptive_kl
    check_run(args, args.save_path, accelerator)
    batch_size = args.ppo.local_batch_size * accelerator.num_processes
    require(
        not adaptive_kl or adaptive_kl.target is None or adaptive_kl.horizon > 0.2 * batch_size,
        f"a batch of {batch_size} could make the KL coefficient negative; raise --rewards.adaptive_kl.horizon",
    )
    config, tokenizer = open_pretrained(args.base_model, "--base_model", args.trust_remote_code)
    reward_config, reward_tokenizer = open_reward_model(args)
    require_fit(reward_config, task.query_length + task.response_length, "a query with its response", SHORTEN)
    truncate_token = find_truncate_token(task, tokenizer)
    upload_to = upload_name(args, reward_config) if args.upload_model else ""
    queries = QueryStream(task, tokenizer, config, args.seed, accelerator)
    return Inputs(config, tokenizer, reward_config, reward_tokenizer, truncate_token, queries, upload_to)


# ---- Plumbing: reading data

MAX_FILE_BYTES = 2**30  # a local file is read whole
DATA_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".gz", ".parquet")
CONVERT = "or convert it with `python -m lm_human_preference_details.prepare_data SOURCE --output_dir DIR`"
SHORTEN = "lower --task.query_length or --task.response_length"
# A2. A set that was published as a loading script is read from the Hub's Parquet copy of it.
PUBLISHED_QUERIES = {
    "books": ("text", {"path": "bookcorpus/bookcorpus", "revision": "refs/convert/parquet"}),
    "tldr": ("content", {"path": "webis/tldr-17", "revision": "refs/convert/parquet"}),
    "cnndm": ("article", {"path": "abisee/cnn_dailymail", "name": "3.0.0"}),
}


def is_hub_id(name: str) -> bool:
    """Whether a name is worth asking the Hub for, rather than a path or a mistyped one."""
    shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not name.endswith((*DATA_SUFFIXES, ".pt", ".bin"))
    return bool(shaped) and not Path(name).exists() and Path(name).parts[0] not in ("data", "models")


def load_hub_dataset(flag: str, **source: str) -> Any:
    import datasets  # slow to import, and local files do without it

    with explained(f"find {source['path']} on disk or on the Hub", f"check {flag} and the connection"):
        splits = datasets.load_dataset(**source)
    require("train" in splits and len(splits["train"]), f"{source['path']} has no train rows; check {flag}")
    return splits["train"]


def read_rows(name: str, layout: str, flag: str) -> list[tuple[str, dict[str, Any]]]:
    """The rows of a file, or of the train file of this layout in a folder."""
    path = Path(name)
    if name and path.is_dir():
        path = path / ("train" if (path / "train").is_dir() else "") / f"{layout}.jsonl"
    require(path.is_file(), f"there is no file {path}; check {flag}")
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is over the limit of 1 GiB; use a part of it")
    with explained(f"read {path}", "check its permissions"):
        return parse_rows(path.read_bytes(), str(path), layout, flag)


def parse_rows(data: bytes, path: str, layout: str, flag: str) -> list[tuple[str, dict[str, Any]]]:
    """The objects in JSON lines or one JSON array, each after the place that an error should name."""
    with explained(f"read {path}", "save it as JSON lines in UTF-8"):
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    is_array = text.lstrip().startswith("[")
    rows = []
    for number, line in enumerate([text] if is_array else io.StringIO(text, newline=None), 1):
        if line.strip():
            place = path if is_array else f"{path} line {number}"
            with explained(f"read {place} as JSON", f"write one JSON object a line, {CONVERT}"):
                value = json.loads(line)
            rows += [(f"{path} item {n}", row) for n, row in enumerate(value, 1)] if is_array else [(place, value)]
    require(rows, f"{path} is empty; give {flag} a file of {layout}")
    for place, row in rows:
        require(isinstance(row, dict), f"{place} is not a JSON object; write one object a line, {CONVERT}")
    return rows


def require_text(value: Any, place: str) -> str:
    require(isinstance(value, str), f"{place} has {json.dumps(value)[:40]} where text belongs; write a string")
    require(not re.search("[\ud800-\udfff]", value), f"{place} has half of a Unicode surrogate pair; remove it")
    return value


def query_column(columns: Iterable[str], place: str) -> str:
    known = [column for column in ("query", "prompt", "text") if column in columns]
    require(known, f"{place} has an unknown layout, with fields {list(columns)}; name one `query`, {CONVERT}")
    return known[0]


def clean_document(text: str, dataset: str) -> str:
    """A2: repair the published posts and articles. Any other text is left as its owner wrote it."""
    if dataset == "cnndm":
        text = text.partition("@highlight")[0].strip()
        for opening in (
            r"By\b[^\n]*\n",
            r"(?s:.{0,300}?)UPDATED:[\s.]*\d\d:\d\d.*?\d{4}[ .]*",
            r".{0,100}?\(CNN\)[ -]*",
        ):
            text = re.sub(rf"\A{opening}", "", text).lstrip()
    if dataset in ("cnndm", "tldr"):
        text = re.sub(r"\n{3,}", "\n\n", ftfy.fix_text(text).strip())
    return text


def load_documents(name: str) -> Sequence[str]:
    flag = "--task.query_dataset"
    if name == "dummy":
        return ["dummy"]
    if name in PUBLISHED_QUERIES:
        column, source = PUBLISHED_QUERIES[name]
        return load_hub_dataset(flag, **source)[column]
    if is_hub_id(name):
        dataset = load_hub_dataset(flag, path=name)
        return dataset[query_column(dataset.column_names, name)]
    return [require_text(row[query_column(row, place)], place) for place, row in read_rows(name, "queries", flag)]


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """No BOS or EOS is added (A1), and text that spells a special token stays text."""
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


def decode(tokenizer: Tokenizer, ids: Iterable[int]) -> str:
    return str(tokenizer.decode([token for token in ids if token != PAD], clean_up_tokenization_spaces=False))


def decode_rows(tokenizer: Tokenizer, ids: Tensor) -> list[str]:
    return [decode(tokenizer, row) for row in ids.tolist()]


@functools.cache
def gpt2_tokenizer() -> Tokenizer:
    with explained("fetch GPT-2's tokenizer, to read its ids", "check the connection"):
        return AutoTokenizer.from_pretrained("openai-community/gpt2")


def unescape(text: str) -> str:
    """Shells make a newline hard to type in a flag."""
    return text.replace("\\n", "\n")


def single_token(tokenizer: Tokenizer, text: str, flag: str) -> int | None:
    """The id of a text as it reads after a word, since some tokenizers add a space at the very start."""
    if not text:
        return None
    word, both = encode(tokenizer, "a"), encode(tokenizer, "a" + unescape(text))
    ids = both[len(word) :] if both[: len(word)] == word else encode(tokenizer, unescape(text))
    require(len(ids) == 1, f"{flag} {text!r} is {len(ids)} tokens for this model; choose a text that is one token")
    return ids[0]


def cut_query(tokens: list[int], length: int, start: int | None, end: int | None) -> list[int]:
    """A1: begin after the first start token, keep Q tokens, stop at the last end token. [] means skip the document."""
    if start is not None:
        if start not in tokens:
            return []
        tokens = tokens[tokens.index(start) + 1 :] or tokens
    tokens = tokens[:length]
    if end is not None:
        tokens = tokens[: len(tokens) - tokens[::-1].index(end)] if end in tokens else []
    return tokens


class QueryStream:
    """A28: one endless order on all ranks, shuffled anew for each pass and dealt out in turn."""

    def __init__(self, task: Task, tokenizer: Tokenizer, config: PreTrainedConfig, seed: int, accelerator: Accelerator):
        self.task, self.tokenizer, self.accelerator = task, tokenizer, accelerator
        self.start = single_token(tokenizer, task.start_text, "--task.start_text")
        self.end = single_token(tokenizer, task.end_text, "--task.end_text")
        self.prefix = encode(tokenizer, unescape(task.query_prefix))
        self.suffix = encode(tokenizer, unescape(task.query_suffix))
        longest = len(self.prefix) + task.query_length + len(self.suffix) + task.response_length
        require_fit(config, longest, "a prompt with its response", SHORTEN)
        self.counts: Counter[str] = Counter()
        queries = self.cut_forever(load_documents(task.query_dataset), np.random.default_rng(seed))
        self.queries = itertools.chain([next(queries)], queries)  # a source with no usable query fails now

    def cut_forever(self, documents: Sequence[str], rng: np.random.Generator) -> Iterator[list[int]]:
        name, skipped_in_a_row = self.task.query_dataset, 0
        while True:
            for index in rng.permutation(len(documents)):
                text = require_text(documents[int(index)], f"{name} row {index + 1}")
                tokens = encode(self.tokenizer, clean_document(text, name))
                query = cut_query(tokens, self.task.query_length, self.start, self.end)
                self.counts["skipped" if not query else "shortened" if len(query) < len(tokens) else "whole"] += 1
                skipped_in_a_row = 0 if query else skipped_in_a_row + 1
                require(
                    skipped_in_a_row < min(2 * len(documents), 5000),
                    f"the queries of {name} are empty or lack --task.start_text or --task.end_text; change one of them",
                )
                if query:
                    yield query

    def take(self, count: int) -> tuple[Tensor, Tensor]:
        """This rank's next queries, bare [B, Q] and as prompts with the prefix and suffix round them (A3)."""
        rank, ranks, device = self.accelerator.process_index, self.accelerator.num_processes, self.accelerator.device
        queries = list(itertools.islice(self.queries, count * ranks))[rank::ranks]
        return left_pad(queries, device), left_pad([self.prefix + query + self.suffix for query in queries], device)

    def report(self) -> str:
        return (
            f"Queries drawn: {self.counts['whole']} whole, {self.counts['shortened']} shortened, "
            f"{self.counts['skipped']} skipped (empty, or without the start or end text)."
        )


# ---- Plumbing: loading and placing models


def open_pretrained(name: str, flag: str, trust_remote_code: bool) -> tuple[PreTrainedConfig, Tokenizer]:
    """A model's config and tokenizer, which are enough to check the flags before any weights load."""
    if not is_hub_id(name):
        require(name and Path(name).is_dir(), f"there is no model folder {name}; check {flag}")
        require(any(Path(name).glob("*.safetensors")), f"{name} has no safetensors weights; save the model with them")
    with explained(f"open the model {name}", f"check {flag}; code that comes with a model needs --trust_remote_code"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    require(encode(tokenizer, "a"), f"{name} has no tokenizer; save one in the same folder")
    # A8: some families apply dropout as a function, so only the config can switch it off in train mode.
    for key, value in config.to_dict().items():
        if re.search("dropout|pdrop|layerdrop", key) and type(value) in (int, float):
            setattr(config, key, 0.0)
    return config, tokenizer


def load_weights(auto_class: Any, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """Always in fp32, whatever the checkpoint holds. A local folder is never unpickled."""
    name = config.name_or_path
    with explained(f"load the weights of {name}", "check that it is a whole model of the right kind"):
        model, report = auto_class.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            use_safetensors=True if Path(name).exists() else None,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    require(not report["missing_keys"], f"{name} lacks {sorted(report['missing_keys'])[:3]}; use a whole model")
    return model


def place_frozen(model: Any, accelerator: Accelerator, use_deepspeed: bool) -> Any:
    model.requires_grad_(False).eval()
    if not use_deepspeed:
        return model.to(accelerator.device)
    import deepspeed

    settings = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    return deepspeed.initialize(model=model, config=settings)[0].module


def place_trained(model: nn.Module, optimizer: torch.optim.Optimizer, accelerator: Accelerator) -> tuple[Any, Any]:
    """A29: from here on, gradients are averaged over the ranks."""
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        # DeepSpeed wants a batch size, though it only counts with it, and clips unless told not to (A22).
        accelerator.state.deepspeed_plugin.deepspeed_config.update(
            train_micro_batch_size_per_gpu=1, gradient_clipping=0
        )
    return accelerator.prepare(model.train(), optimizer)


def seed_rank(seed: int, rank: int) -> None:
    """A28: each rank samples and shuffles in its own way. New heads are drawn under rank 0's seed on every rank."""
    set_seed(seed + 100003 * rank)


def load_reward_model(args: Args, config: PreTrainedConfig) -> RewardModel:
    if not args.rewards.trained_model:
        print("warning: --rewards.trained_model is empty, so the scores come from an untrained head", file=sys.stderr)
        return RewardModel(load_weights(AutoModelForCausalLM, config, args.trust_remote_code))
    classifier = load_weights(AutoModelForSequenceClassification, config, args.trust_remote_code)
    reward_model = RewardModel(classifier)
    reward_model.head.weight = classifier.score.weight  # the saved weights include the gain
    nn.init.constant_(reward_model.bias, config.reward_model["offset"])
    return reward_model


def load_scorer(args: Args, inputs: Inputs, accelerator: Accelerator) -> Scorer:
    reward_model = place_frozen(load_reward_model(args, inputs.reward_config), accelerator, args.deepspeed)
    same_ids = inputs.tokenizer.get_vocab().items() <= inputs.reward_tokenizer.get_vocab().items()
    same_ids &= inputs.config.vocab_size <= inputs.reward_config.vocab_size

    def score(queries: Tensor, responses: Tensor) -> Tensor:
        responses, ended = truncate(responses, inputs.truncate_token, args.task.truncate_after)
        ids = torch.cat([queries, responses], dim=1)  # A3: the bare query
        if not same_ids:  # the policy's ids would be nonsense to this reward model
            texts = decode_rows(inputs.tokenizer, ids)
            ids = left_pad([encode(inputs.reward_tokenizer, text) for text in texts], ids.device)
            require_fit(inputs.reward_config, ids.shape[1], "a query with its response", SHORTEN)
        return torch.where(ended, reward_model(ids), args.task.penalty_reward_value)  # A16

    return score


# ---- Plumbing: logging and saving

FORMAT_VERSION = 1  # of args.json, training.json and the reward model's config


def printable(text: str) -> str:
    """Text for one line of a terminal. Newlines, control codes and what its encoding lacks are spelt out."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def peak_memory_gib() -> float:
    """The most main memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


class RunLog:
    """Writes runs/<name>/, the progress bar and wandb. Every rank calls it; only the main one writes."""

    def __init__(self, args: RunArgs, steps: int, accelerator: Accelerator) -> None:
        self.is_main, self.started = accelerator.is_main_process, time.time()
        self.steps, self.sample_freq = steps, args.print_sample_output_freq
        self.last: dict[str, Any] = {}
        self.wandb: Any = None
        libraries = {name: version(name) for name in ("torch", "transformers", "accelerate", "datasets", "tyro")}
        self.record = {"format_version": FORMAT_VERSION, **asdict(args), "versions": libraries}
        self.record["world_size"] = accelerator.num_processes
        if not self.is_main:
            return
        for second in itertools.count(int(self.started)):  # runs that start together must not share a folder
            self.folder = Path("runs", f"{args.exp_name}__{args.seed}__{second}")
            with contextlib.suppress(FileExistsError):
                self.folder.mkdir(parents=True)
                break
        (self.folder / "args.json").write_text(json.dumps(self.record, indent=2))
        (self.folder / "samples.jsonl").touch()
        self.board = SummaryWriter(self.folder)
        if args.track:
            import wandb

            self.wandb = wandb
            with explained("start wandb", "run `wandb login`, set WANDB_MODE=offline, or drop --track"):
                wandb.init(args.wandb_entity, args.wandb_project_name, name=self.folder.name, config=self.record)
        self.bar = tqdm(total=steps, desc=args.exp_name, unit="update", dynamic_ncols=True)

    def wants_samples(self, step: int) -> bool:
        return self.sample_freq > 0 and (step % self.sample_freq == 0 or step == self.steps)

    def append(self, file_name: str, rows: Iterable[dict[str, Any]]) -> None:
        with (self.folder / file_name).open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def metrics(self, step: int, metrics: dict[str, Any], on_bar: dict[str, str]) -> None:
        """A metric is a number, or a tensor of many, which becomes a histogram."""
        many = {name: value.cpu() for name, value in metrics.items() if torch.is_tensor(value) and value.ndim}
        self.last = {name: float(value) for name, value in metrics.items() if name not in many}
        for name, value in self.last.items():
            require(math.isfinite(value), f"{name} is {value} at update {step}, so nothing is saved; lower the rate")
        if not self.is_main:
            return
        histograms = {name: np.histogram(values.double().numpy(), bins=32) for name, values in many.items()}
        as_lists = {name: {"counts": h[0].tolist(), "edges": h[1].tolist()} for name, h in histograms.items()}
        self.append("metrics.jsonl", [{"step": step, **self.last, **as_lists}])
        for name, value in self.last.items():
            self.board.add_scalar(name, value, step)
        for name, values in many.items():
            self.board.add_histogram(name, values, step)
        if self.wandb:
            as_wandb = {name: self.wandb.Histogram(np_histogram=h) for name, h in histograms.items()}
            self.wandb.log(self.last | as_wandb, step=step)
        self.bar.set_postfix({label: f"{self.last[name]:.2f}" for label, name in on_bar.items()}, refresh=False)
        self.bar.update()

    def samples(self, step: int, columns: dict[str, list[Any]]) -> None:
        """Record the samples of all ranks, and print the first few."""
        columns = {name: gather_object(values) for name, values in columns.items()}
        if not self.is_main:
            return
        rows = list(zip(*columns.values(), strict=True))
        self.append("samples.jsonl", ({"step": step, **dict(zip(columns, row, strict=True))} for row in rows))
        if self.wandb:
            self.wandb.log({"query_responses": self.wandb.Table(list(columns), [list(row) for row in rows])}, step=step)
        headers = (Column(name, overflow="fold") for name in columns)
        table = Table(*headers, title=f"Samples at update {step}", show_lines=True)
        for row in rows[:4]:
            table.add_row(*(Text(printable(cell) if isinstance(cell, str) else f"{cell:.2f}") for cell in row))
        with tqdm.external_write_mode():
            Console().print(table)

    def finish(self) -> dict[str, Any]:
        """Close the logs, and return what a saved model keeps of its run."""
        if not self.is_main:
            return {}
        self.bar.close()
        self.board.close()
        if self.wandb:
            self.wandb.finish()
        cost = {"seconds": time.time() - self.started, "peak_memory_gib": peak_memory_gib()}
        return {**self.record, "run": self.folder.name, **cost, "last_metrics": self.last}


@contextlib.contextmanager
def saving(save_path: str, overwrite: bool, summary: dict[str, Any]) -> Iterator[Path]:
    """A draft folder that takes the place of save_path only once it is whole."""
    path = Path(save_path).resolve()
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.new")
    draft.mkdir(parents=True)
    yield draft
    (draft / "training.json").write_text(json.dumps(summary, indent=2))
    with explained(f"move the model to {path}", f"it is whole in {draft}"):
        old = path.rename(draft.with_suffix(".old")) if overwrite and path.exists() else None
        draft.rename(path)  # fails, rather than replaces, if another run has saved there meanwhile
    if old:
        shutil.rmtree(old)
    print(f"Saved {printable(save_path)}")


def save_policy(policy: Policy, inputs: Inputs, summary: dict[str, Any], args: Args) -> None:
    with saving(args.save_path, args.overwrite, summary) as folder:
        policy.lm.save_pretrained(folder)
        inputs.tokenizer.save_pretrained(folder)
        save_file(policy.value_head.state_dict(), folder / "value_head.safetensors")
    if inputs.upload_to:
        with explained(f"upload to {inputs.upload_to}", f"try `hf upload {inputs.upload_to} {args.save_path}`"):
            huggingface_hub.create_repo(inputs.upload_to, exist_ok=True)
            huggingface_hub.upload_folder(repo_id=inputs.upload_to, folder_path=args.save_path)
        print(f"Uploaded {inputs.upload_to}")


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Parse the command line, with tyro's boxed complaints cut down to one line."""
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            config = (tyro.conf.AvoidSubcommands,)
            return tyro.cli(Args, args=argv, description=__doc__.split("\n")[0], use_underscores=True, config=config)
    except SystemExit as stop:
        if not stop.code:
            raise
        below_title = re.sub(r"\x1b\[[\d;]*m|│", "", complaint.getvalue()).partition("\n")[2]
        first_part = next(filter(str.strip, re.split(r"[╰─-]{4,}", below_title)), "the flags are wrong")
        raise InputError(" ".join(first_part.split()) + "; see --help") from None


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        train(parse_args())
    except InputError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
