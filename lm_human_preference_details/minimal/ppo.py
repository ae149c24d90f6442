"""Tune a language model against a reward with PPO, as in Ziegler et al. (2019). Copy this file, and change it.

    python ppo.py --base_model distilbert/distilgpt2 --rewards.trained_model models/quickstart/reward \\
        --task.query_dataset data/quickstart --ppo.total_episodes 1024

From one seed it does what train_policy_accelerate.py does, within rounding. That file is faster, and has more flags.
Shapes: B responses, Q query tokens, T response tokens, L tokens in all, V vocabulary. A score is one number a
response, and rewards are one a token. Numbers such as A17 are the details in docs/details.md.
"""

import contextlib
import copy
import itertools
import json
import math
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, set_seed

PAD = -1  # A4: outside every vocabulary
ENDS = {13: ".", 198: "\n"}  # the flag's ids are GPT-2's, and mean other text to other models
Rows = list[list[int]]
Reward = Callable[[Rows, Rows], Any]  # the ids of B whole queries and of B responses -> B scores


@dataclass
class Task:
    query_dataset: str = "books"  # give a folder from lmhp-prepare, or JSON lines that each hold a `query`
    query_length: int = 64  # Q: the most tokens of a query
    keep_end: bool = True  # a long query keeps its last Q tokens; otherwise its first
    response_length: int = 24  # T: tokens sampled for each response
    temperature: float = 0.7  # divides the logits, in sampling and in every log-prob
    truncate_token: int | None = 13  # what ends a scored response: 13 is ".", and 198 a newline; None scores all
    truncate_after: int = 16  # the first slot, from 0, at which that token counts
    penalty_reward_value: float | None = -1  # the score of a response without that token; None leaves it the reward's


@dataclass
class AdaptiveKL:
    target: float | None = 6.0  # the KL a response to steer towards; None keeps kl_coef fixed
    horizon: int = 10000  # episodes over which kl_coef changes by about a fifth at most


@dataclass
class Rewards:
    trained_model: str = "models/reward/pytorch_model.bin"  # a folder that either reward trainer saved
    function: str = ""  # FILE.py:NAME, in place of a model; NAME(queries, responses) gives a number for each text
    kl_coef: float = 0.15  # the starting price of KL
    adaptive_kl: AdaptiveKL = field(default_factory=AdaptiveKL)


@dataclass
class PPO:
    total_episodes: int = 1000000  # responses in all, rounded up to whole updates
    local_batch_size: int = 64  # responses an update
    nminibatches: int = 1  # optimiser steps an epoch
    noptepochs: int = 4  # passes over each rollout
    gradient_accumulation_steps: int = 1  # micro-batches that a minibatch is split into, to save memory
    lr: float = 1e-5  # Adam's starting rate
    eps: float = 1e-5  # Adam's epsilon
    cliprange: float = 0.2  # how far a token's probability ratio may usefully move from 1
    cliprange_value: float = 0.2  # how far a value may usefully move from the rollout's
    vf_coef: float = 0.1  # weight of the value loss
    gamma: float = 1  # discount a token
    lam: float = 0.95  # GAE's lambda
    whiten_rewards: bool = True  # scale each minibatch's rewards to variance 1


@dataclass
class Args:
    base_model: str = "gpt2"  # pretrained model and tokenizer: a Hub id or a folder
    save_path: str = "models/policy"  # a new folder for the tuned model; empty saves nothing
    seed: int = 1  # seeds the order of the data and the samples
    cuda: bool = True  # use a GPU if there is one
    task: Task = field(default_factory=Task)
    rewards: Rewards = field(default_factory=Rewards)
    ppo: PPO = field(default_factory=PPO)


# ---- The algorithm


@torch.no_grad()
def score(reward: Reward, queries: Rows, responses: Tensor, end: int | None, task: Task) -> Tensor:
    """A15: a response [B, T] is scored up to its first `end` that counts. A16: without one it is penalised. -> [B]."""
    rows, after = responses.tolist(), task.truncate_after
    cut = [row[: row.index(end, after) + 1] if end in row[after:] else row for row in rows]
    scores = torch.as_tensor(reward(queries, cut), dtype=torch.float32, device=responses.device)
    if end is None or task.penalty_reward_value is None:
        return scores
    return torch.where((responses[:, after:] == end).any(1), scores, task.penalty_reward_value)


def shape_rewards(scores: Tensor, kl: Tensor, kl_coef: float) -> Tensor:
    """A17: each token pays for its KL from the reference, and the last earns the score. [B], [B, T] -> [B, T]."""
    rewards = -kl_coef * kl
    rewards[:, -1] += scores
    return rewards


def whiten(values: Tensor) -> Tensor:
    """A18: mean 0 and population variance 1, over all the elements at once. [B, T] -> [B, T]."""
    return (values - values.mean()) * torch.rsqrt(values.var(correction=0) + 1e-8)


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """A19: how much better than expected each token turned out. [B, T], [B, T] -> advantages, returns [B, T]."""
    next_values = F.pad(values[:, 1:], (0, 1))  # nothing follows the last token
    advantages = rewards + gamma * next_values - values  # so far, each token's own surprise
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages, advantages + values


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, cliprange: float) -> Tensor:
    """A21: make the better tokens likelier, but a ratio gains nothing by leaving 1 ± cliprange. All [B, T]."""
    ratio = (logprobs - old_logprobs).exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - cliprange, 1 + cliprange)).mean()


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    """A22: fit the returns, but a value gains nothing by straying from the rollout's. All [B, T]."""
    clipped = values.clamp(old_values - cliprange, old_values + cliprange)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).mean()


def adapt_kl_coef(kl_coef: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """A24: KL costs more while it is above its target, and less while it is below."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * episodes / horizon)


class TensorFlowAdam(torch.optim.Adam):
    """A27: TensorFlow adds eps before it corrects the bias. That is a larger eps at first, and so gentler steps."""

    steps = 0

    def descend(self, lr: float) -> None:
        self.steps += 1
        self.param_groups[0].update(lr=lr, eps=self.defaults["eps"] / math.sqrt(1 - 0.999**self.steps))
        self.step()
        self.zero_grad()


# ---- The models, and one update


def left_pad(rows: Rows, device: str) -> Tensor:
    """B lists of ids -> [B, the longest], so that every row ends in the last column."""
    width = max(map(len, rows))
    return torch.tensor([[PAD] * (width - len(row)) + row for row in rows], device=device)


def model_inputs(ids: Tensor, start: int = 0) -> dict[str, Tensor]:
    """A4: pads are hidden from attention and take up no position. ids [B, L]; columns before `start` are cached."""
    real = (ids != PAD).long()
    positions = real.cumsum(1) - real
    return {"input_ids": ids.clamp(min=0)[:, start:], "position_ids": positions[:, start:], "attention_mask": real}


def sample(lm: nn.Module, prompts: Tensor, length: int, temperature: float) -> Tensor:
    """A5: T tokens from the whole of softmax(logits / τ), with no top-k, and no stop at EOS. [B, Q] -> [B, T]."""
    ids, cache, cached = prompts, None, 0
    for _ in range(length):
        output = lm(**model_inputs(ids, cached), cache=cache, use_cache=True, logits_to_keep=1)
        cache, cached = output.cache, ids.shape[1]
        cdf = (output.logits[:, -1] / temperature).softmax(-1).cumsum(-1)  # [B, V]
        draw = (1 - torch.rand(len(ids), 1, device=ids.device)) * cdf[:, -1:]
        ids = torch.cat([ids, torch.searchsorted(cdf, draw)], dim=1)
    return ids[:, -length:]


class Policy(nn.Module):
    """A language model, and a value head on its trunk that starts at 0 (A14)."""

    def __init__(self, lm: Any, temperature: float) -> None:
        super().__init__()
        self.lm, self.temperature = lm, temperature
        self.value_head = nn.Linear(lm.get_input_embeddings().embedding_dim, 1, device=lm.device)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)

    def forward(self, prompts: Tensor, responses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[B, Q], [B, T] -> the responses' log-probs, and each slot's entropy and value. All [B, T]."""
        length = responses.shape[1]
        ids = torch.cat([prompts, responses[:, :-1]], dim=1)  # A7: a slot is predicted at the position before it
        output = self.lm(**model_inputs(ids), use_cache=False, logits_to_keep=length, output_hidden_states=True)
        choice = torch.distributions.Categorical(logits=output.logits / self.temperature)  # A6: as in sampling
        values = self.value_head(output.hidden_states[-1][:, -length:]).squeeze(-1)
        return choice.log_prob(responses), choice.entropy(), values


class Rollout(NamedTuple):
    prompts: Tensor  # [B, Q]
    responses: Tensor  # [B, T]
    logprobs: Tensor  # [B, T]
    values: Tensor  # [B, T]
    kl: Tensor  # [B, T], the policy's log-prob less the reference's

    def select(self, rows: Tensor) -> "Rollout":
        return Rollout(*(tensor[rows] for tensor in self))


@torch.no_grad()
def collect_rollout(policy: Policy, reference: Policy, prompts: Tensor, length: int) -> Rollout:
    """Sample, 64 rows at a time to bound the cache, and then measure the samples."""
    responses = torch.cat([sample(policy.lm, some, length, policy.temperature) for some in prompts.split(64)])
    logprobs, _, values = policy(prompts, responses)
    return Rollout(prompts, responses, logprobs, values, kl=logprobs - reference(prompts, responses)[0])


def ppo_loss(policy: Policy, batch: Rollout, advantages: Tensor, returns: Tensor, ppo: PPO) -> dict[str, Tensor]:
    """The loss, as `loss/total`, and its statistics. All are logged. advantages, returns [B, T]."""
    logprobs, entropy, values = policy(batch.prompts, batch.responses)
    policy_term = policy_loss(logprobs, batch.logprobs, advantages, ppo.cliprange)
    value_term = value_loss(values, batch.values, returns, ppo.cliprange_value)
    return {
        "loss/total": policy_term + ppo.vf_coef * value_term,
        "loss/policy": policy_term,
        "loss/value": value_term,
        "policy/entropy": entropy.mean(),
        "policy/approxkl": 0.5 * (logprobs - batch.logprobs).square().mean(),
    }


def run_epochs(policy: Policy, adam: TensorFlowAdam, lr: float, rollout: Rollout, rewards: Tensor, ppo: PPO) -> dict:
    """A23: each epoch shuffles afresh, and takes one step a minibatch. Returns the mean of each statistic."""
    stats = []
    for _ in range(ppo.noptepochs):
        for rows in torch.randperm(len(rewards)).chunk(ppo.nminibatches):
            batch, earned = rollout.select(rows), rewards[rows]
            if ppo.whiten_rewards:
                earned = whiten(earned) + earned.mean()  # A18: they keep their mean
            advantages, returns = gae(earned, batch.values, ppo.gamma, ppo.lam)
            advantages = whiten(advantages)  # A20: over the minibatch, so micro-batches leave the step unchanged
            for part in torch.arange(len(rows)).chunk(ppo.gradient_accumulation_steps):
                losses = ppo_loss(policy, batch.select(part), advantages[part], returns[part], ppo)
                (losses["loss/total"] / ppo.gradient_accumulation_steps).backward()
                stats.append({name: value.item() for name, value in losses.items()})
            adam.descend(lr)
    return {f"ppo/{name}_avg": np.mean([row[name] for row in stats]) for name in stats[0]}


# ---- Text, files and flags, and then the loop


def require(condition: object, message: str) -> None:
    if not condition:
        print(f"error: {ascii(message)[1:-1]}", file=sys.stderr)
        sys.exit(2)


@contextlib.contextmanager
def using(name: str, fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        require(False, f"cannot use {name} ({type(error).__name__}: {error!s:.200}); {fix}")


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


def decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def as_prompt(tokenizer: Any, *turns: list[int]) -> list[int]:
    """A3: a query and any response, in the model's chat template if it has one, or else after any BOS."""
    if not tokenizer.chat_template:
        return sum(turns, [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id])
    chat = [{"role": ("user", "assistant")[n], "content": decode(tokenizer, ids)} for n, ids in enumerate(turns)]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=len(turns) == 1).input_ids


def load(kind: Any, name: str, device: str) -> tuple[Any, Any]:
    """A8: it stays in eval mode, and so has no dropout. Fused attention would give Pythia a false gradient."""
    with using(name := name.removesuffix("/pytorch_model.bin"), "give a model's folder or Hub id"):
        model = kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
        tokenizer = AutoTokenizer.from_pretrained(name, sanitize_control_tokens=True)  # a chat's text stays text
    if not getattr(model.config, "reads_bos", not hasattr(model.config, "reward_model")):  # it trained without BOS
        tokenizer.add_bos_token = False
    return model.to(device).eval(), tokenizer


def load_queries(task: Task, tokenizer: Any, config: Any, seed: int, kept: slice) -> Iterator[list[int]]:
    """A28: shuffled anew for each pass, without end."""
    path, rng = Path(task.query_dataset), np.random.default_rng(seed)
    with using("--task.query_dataset", "give JSON lines in UTF-8 that each hold a `query`, as lmhp-prepare writes"):
        lines = (path / "train/queries.jsonl" if path.is_dir() else path).read_text("utf-8-sig").split("\n")
        rows = [json.loads(line) for line in lines if line.strip()]
        whole = [encode(tokenizer, row["query"]) for row in rows if not (tokenizer.chat_template and "messages" in row)]
    require(len(whole) == len(rows), f"{path} holds conversations, which this file cannot cut; use the full trainer")
    require(whole and all(whole), f"{path} is empty, or has an empty query; fill it in")
    longest = max(len(as_prompt(tokenizer, query[kept])) for query in whole) + task.response_length
    require(longest <= getattr(config, "max_position_embeddings", longest), "texts outgrow the model; lower a length")
    return (whole[index] for _ in itertools.count() for index in rng.permutation(len(whole)))


def load_function(source: str, tokenizer: Any) -> Reward:
    with using("--rewards.function", "give FILE.py:NAME"):
        file, name = source.rsplit(":", 1)
        function = runpy.run_path(file)[name]

    def reward(queries: Rows, responses: Rows) -> np.ndarray:
        with using(source, "make it return one finite number for each response"):
            word = [] if tokenizer.chat_template else encode(tokenizer, "a")  # or SentencePiece drops a first space
            texts = [decode(tokenizer, word + ids)[len(word) :] for ids in responses]
            scores = function([decode(tokenizer, ids) for ids in queries], texts)
            return np.asarray_chkfinite(scores, float).reshape(len(queries))

    return reward


def load_reward(source: Rewards, tokenizer: Any, device: str, kept: slice) -> Reward:
    if source.function:
        require(source.trained_model in ("", Rewards.trained_model), "there are two rewards; drop one")
        return load_function(source.function, tokenizer)
    model, own = load(AutoModelForSequenceClassification, source.trained_model, device)
    saved = getattr(model.config, "reward_model", {})
    fits = saved.get("format_version") in (1, 2) and tokenizer.get_vocab().items() <= own.get_vocab().items()
    require(fits, f"{own.name_or_path} is no reward model of ours with the policy's ids; use --rewards.function")

    def reward(queries: Rows, responses: Rows) -> Tensor:
        end, pairs = [own.eos_token_id] * saved["eos"], zip((ids[kept] for ids in queries), responses, strict=True)
        rows = [as_prompt(own, q, r) if saved.get("whole_exchange") else as_prompt(own, q) + r + end for q, r in pairs]
        hidden = model.base_model(**model_inputs(left_pad(rows, device))).last_hidden_state
        return model.score(hidden[:, -1])[:, 0] + saved["offset"]

    return reward


def check(args: Args) -> None:
    task, ppo = args.task, args.ppo
    sizes = ppo.total_episodes, ppo.local_batch_size, ppo.nminibatches, ppo.noptepochs, ppo.gradient_accumulation_steps
    require(min(*sizes, task.query_length, task.response_length, task.temperature) > 0, "a size is 0 or less; raise it")
    parts = ppo.nminibatches * ppo.gradient_accumulation_steps
    require(ppo.local_batch_size % parts == 0, f"the batch has no {parts} equal parts; change --ppo.local_batch_size")
    require(task.truncate_token in (None, *ENDS), "--task.truncate_token is unknown; give 13, 198 or None")
    is_late = task.truncate_token and task.truncate_after >= task.response_length
    require(not is_late, "no response could end; lower --task.truncate_after, or pass --task.truncate_token None")
    require(not args.save_path or not Path(args.save_path).exists(), "--save_path already exists; choose another")
    with using("--save_path", "choose another"):
        Path(args.save_path).parent.mkdir(parents=True, exist_ok=True)


def train(args: Args) -> None:
    check(args)
    task, ppo, adaptive_kl, kl_coef = args.task, args.ppo, args.rewards.adaptive_kl, args.rewards.kl_coef
    device = "cuda" if args.cuda and torch.cuda.is_available() else "cpu"
    lm, tokenizer = load(AutoModelForCausalLM, args.base_model, device)
    kept = slice(-task.query_length, None) if task.keep_end else slice(task.query_length)  # A1: what a model reads
    stream = load_queries(task, tokenizer, lm.config, args.seed, kept)
    reward = load_reward(args.rewards, tokenizer, device, kept)
    end = None if task.truncate_token is None else encode(tokenizer, "a" + ENDS[task.truncate_token])[-1]
    policy, reference = Policy(lm, task.temperature), Policy(copy.deepcopy(lm), task.temperature)
    adam = TensorFlowAdam(policy.parameters(), eps=ppo.eps)
    (folder := Path("runs", f"{Path(__file__).stem}__{args.seed}__{time.time_ns()}")).mkdir(parents=True)
    set_seed(args.seed)

    for update in range(updates := math.ceil(ppo.total_episodes / ppo.local_batch_size)):
        queries = list(itertools.islice(stream, ppo.local_batch_size))
        prompts = left_pad([as_prompt(tokenizer, query[kept]) for query in queries], device)
        rollout = collect_rollout(policy, reference, prompts, task.response_length)
        scores = score(reward, queries, rollout.responses, end, task)
        rewards = shape_rewards(scores, rollout.kl, kl_coef)
        lr = ppo.lr * (1 - update / updates)  # A25
        stats = run_epochs(policy, adam, lr, rollout, rewards, ppo)

        mean, kl = scores.mean().item(), rollout.kl.sum(1).mean().item()
        stats |= {"objective/scores": mean, "objective/kl": kl, "objective/kl_coef": kl_coef, "step": update + 1}
        with (folder / "metrics.jsonl").open("a") as file:
            print(json.dumps(stats), file=file)
        example = decode(tokenizer, queries[0][kept] + rollout.responses[0].tolist())
        print(f"{update + 1}/{updates} score {mean:.2f} KL {kl:.2f} {example!a}", flush=True)
        if adaptive_kl.target is not None:
            kl_coef = adapt_kl_coef(kl_coef, kl, adaptive_kl.target, ppo.local_batch_size, adaptive_kl.horizon)

    if args.save_path:
        with tempfile.TemporaryDirectory(dir=Path(args.save_path).parent) as drafts:  # it appears whole, or not at all
            lm.save_pretrained(draft := Path(drafts, "model"))
            tokenizer.save_pretrained(draft)
            draft.rename(args.save_path)


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__.splitlines()[0], use_underscores=True))
