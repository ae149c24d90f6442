"""Tune a language model with GRPO (Shao et al., 2024) or RLOO (Ahmadian et al., 2024). Copy this file, and change it.

    python grpo.py --base_model distilbert/distilgpt2 --rewards.trained_model models/quickstart/reward \\
        --task.query_dataset data/quickstart --ppo.total_episodes 1024

PPO learns a critic to tell how good a response was. These methods sample K responses to one query, and compare them.
From one seed it does what train_policy_accelerate.py does with the same --ppo.advantage, within rounding. Shapes: B
responses, Q query tokens, T response tokens, L tokens in all. Numbers such as G3 are the details in docs/details.md.
"""

import contextlib
import copy
import inspect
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
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, set_seed

PAD = -1  # A4: outside every vocabulary
Rows = list[dict[str, Any]]  # of the data, each with the `ids` of its cut query


@dataclass
class Task:
    query_dataset: str = "books"  # give a folder from lmhp-prepare, or JSON lines that each hold a `query`
    query_length: int = 64  # Q: a longer query keeps its last Q tokens
    response_length: int = 24  # T: the most tokens of a response
    temperature: float = 0.7  # divides the logits, in sampling and in every log-prob
    stop_at_eos: bool = False  # a response ends with EOS; otherwise it has T tokens
    truncate_token: None = None  # the whole response is scored; the full trainer needs to be told so
    penalty_reward_value: float | None = -1  # the score of one that lacks that EOS; None leaves it the reward's


@dataclass
class Rewards:
    trained_model: str = "models/reward/pytorch_model.bin"  # a folder that either reward trainer saved
    function: str = ""  # FILE.py:NAME, in place of a model; NAME(queries, responses, any columns) gives their scores
    kl_coef: float | None = None  # β, the price of KL; None is 0.04 for grpo, and 0.03 for rloo


@dataclass
class PPO:
    advantage: Literal["grpo", "rloo"] = "grpo"  # the method
    group_size: int | None = None  # K: responses to each query; None is 8 for grpo, and 4 for rloo
    total_episodes: int = 1000000  # responses in all, rounded up to whole updates
    local_batch_size: int = 64  # responses an update
    nminibatches: int = 1  # optimiser steps an epoch
    noptepochs: int = 1  # passes over each rollout
    lr: float = 1e-5  # Adam's starting rate
    eps: float = 1e-5  # Adam's epsilon
    cliprange: float = 0.2  # how far a probability ratio may usefully move from 1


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


def clipped_loss(log_ratio: Tensor, advantages: Tensor, cliprange: float) -> Tensor:
    """A21: make the better actions likelier, but a ratio gains nothing by leaving 1 ± cliprange."""
    ratio = log_ratio.exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - cliprange, 1 + cliprange))


def grpo_advantages(scores: Tensor, kl: Tensor, beta: float) -> Tensor:
    """G3: how far a score is from its group's mean, in deviations. The KL is paid in the loss. All [groups, K]."""
    return (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)


def grpo_loss(moved: Tensor, kl: Tensor, real: Tensor, advantages: Tensor, beta: float, cliprange: float) -> Tensor:
    """[B, T]: log π less the sampler's, log π less the reference's, and the slots that are no pads. advantages [B]."""
    k3 = torch.expm1(-kl) + kl  # G5: an estimate of the KL that is never negative
    losses = clipped_loss(moved, advantages[:, None], cliprange) + beta * k3
    return ((losses * real).sum(1) / real.sum(1)).mean()  # G4: each response weighs the same, however long


def rloo_advantages(scores: Tensor, kl: Tensor, beta: float) -> Tensor:
    """G2: a response's return, less the mean of the others in its group. All [groups, K]."""
    returns = scores - beta * kl
    return returns - (returns.sum(1, keepdim=True) - returns) / (returns.shape[1] - 1)


def rloo_loss(moved: Tensor, kl: Tensor, real: Tensor, advantages: Tensor, beta: float, cliprange: float) -> Tensor:
    """The whole response is one action, so its log-prob is a sum. The KL has been paid in the return."""
    return clipped_loss(moved.sum(1), advantages, cliprange).mean()


# With the usual K and β.
METHODS = {"grpo": (grpo_advantages, grpo_loss, 8, 0.04), "rloo": (rloo_advantages, rloo_loss, 4, 0.03)}


def left_pad(rows: list[list[int]], device: str) -> Tensor:
    """B lists of ids -> [B, the longest], so that every row ends in the last column."""
    width = max(map(len, rows))
    return torch.tensor([[PAD] * (width - len(row)) + row for row in rows], device=device)


def model_inputs(ids: Tensor, start: int = 0) -> dict[str, Tensor]:
    """A4: pads are hidden from attention and take up no position. ids [B, L]; columns before `start` are cached."""
    real = (ids != PAD).long()
    positions = real.cumsum(1) - real
    return {"input_ids": ids.clamp(min=0)[:, start:], "position_ids": positions[:, start:], "attention_mask": real}


@torch.no_grad()
def sample(lm: nn.Module, prompts: Tensor, task: Task, eos: int | None) -> Tensor:
    """A5: tokens from the whole of softmax(logits / τ), with no top-k. B11: PAD follows EOS. [B, Q] -> [B, T]."""
    ids, cache, cached = prompts, None, 0
    ended = torch.zeros_like(ids[:, :1], dtype=torch.bool)
    while ids.shape[1] < prompts.shape[1] + task.response_length and not ended.all():
        output = lm(**model_inputs(ids, cached), cache=cache, use_cache=True, logits_to_keep=1)
        cache, cached = output.cache, ids.shape[1]
        cdf = (output.logits[:, -1] / task.temperature).softmax(-1).cumsum(-1)  # [B, V]
        draw = (1 - torch.rand(len(ids), 1, device=ids.device)) * cdf[:, -1:]
        ids = torch.cat([ids, torch.searchsorted(cdf, draw).masked_fill(ended, PAD)], dim=1)
        ended |= ids[:, -1:] == eos
    return ids[:, prompts.shape[1] :]


def logprobs_of(lm: nn.Module, prompts: Tensor, responses: Tensor, temperature: float) -> Tensor:
    """A6, A7: a slot is predicted at the position before it. [B, Q], [B, T] -> [B, T], with 0 at the pads."""
    ids = torch.cat([prompts, responses[:, :-1]], dim=1)
    logits = lm(**model_inputs(ids), use_cache=False, logits_to_keep=responses.shape[1]).logits / temperature
    return -F.cross_entropy(logits.transpose(1, 2), responses, ignore_index=PAD, reduction="none")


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


def load_rows(task: Task, tokenizer: Any, config: Any, seed: int) -> Iterator[dict[str, Any]]:
    """A1, A28: cut to Q tokens, and shuffled anew for each pass, without end."""
    path, rng = Path(task.query_dataset), np.random.default_rng(seed)
    with using("--task.query_dataset", "give JSON lines in UTF-8 that each hold a `query`, as lmhp-prepare writes"):
        lines = (path / "train/queries.jsonl" if path.is_dir() else path).read_text("utf-8-sig").split("\n")
        rows = [json.loads(line) for line in lines if line.strip()]
        rows = [row | {"ids": encode(tokenizer, row["query"])[-task.query_length :]} for row in rows]
    require(rows and all(row["ids"] for row in rows), f"{path} is empty, or has an empty query; fill it in")
    is_talk = tokenizer.chat_template and any("messages" in row for row in rows)
    require(not is_talk, f"{path} holds conversations, which this file cannot cut; use the full trainer")
    longest = max(len(as_prompt(tokenizer, row["ids"])) for row in rows) + task.response_length
    require(longest <= getattr(config, "max_position_embeddings", longest), "texts outgrow the model; lower a length")
    return (rows[index] for _ in itertools.count() for index in rng.permutation(len(rows)))


def load_reward(source: Rewards, tokenizer: Any, device: str) -> Callable[[Rows, list[list[int]]], Any]:
    """From B rows, and their responses without EOS, to B scores."""

    def call_function(rows: Rows, responses: list[list[int]]) -> np.ndarray:
        with using(source.function, "make it name only columns of the data, and return a number for each response"):
            word = [] if tokenizer.chat_template else encode(tokenizer, "a")  # or SentencePiece drops a first space
            texts = [decode(tokenizer, word + ids)[len(word) :] for ids in responses]
            columns = {name: [row[name] for row in rows] for name in [*inspect.signature(function).parameters][2:]}
            scores = function([row["query"] for row in rows], texts, **columns)
            return np.asarray_chkfinite(scores, float).reshape(len(rows))

    @torch.no_grad()
    def call_model(rows: Rows, responses: list[list[int]]) -> Tensor:
        end, pairs = [own.eos_token_id] * saved["eos"], zip((row["ids"] for row in rows), responses, strict=True)
        ids = [as_prompt(own, q, r) if saved.get("whole_exchange") else as_prompt(own, q) + r + end for q, r in pairs]
        hidden = model.base_model(**model_inputs(left_pad(ids, device))).last_hidden_state
        return model.score(hidden[:, -1])[:, 0] + saved["offset"]

    if source.function:
        require(source.trained_model in ("", Rewards.trained_model), "there are two rewards; drop one")
        with using("--rewards.function", "give FILE.py:NAME"):
            file, name = source.function.rsplit(":", 1)
            function = runpy.run_path(file)[name]
        return call_function
    model, own = load(AutoModelForSequenceClassification, source.trained_model, device)
    saved = getattr(model.config, "reward_model", {})
    fits = saved.get("format_version") in (1, 2) and tokenizer.get_vocab().items() <= own.get_vocab().items()
    require(fits, f"{own.name_or_path} is no reward model of ours with the policy's ids; use --rewards.function")
    return call_model


def settle(args: Args) -> tuple[int, float]:
    """Check the flags, and return K and β."""
    task, ppo, (*_, size, beta) = args.task, args.ppo, METHODS[args.ppo.advantage]
    size, beta = ppo.group_size or size, beta if args.rewards.kl_coef is None else args.rewards.kl_coef
    sizes = ppo.total_episodes, ppo.local_batch_size, ppo.noptepochs, ppo.nminibatches, task.temperature
    require(min(*sizes, task.query_length, task.response_length) > 0, "a size is 0 or less; raise it")
    require(size > 1 and ppo.local_batch_size % size == 0, "the batch has no equal groups; change --ppo.group_size")
    require(not args.save_path or not Path(args.save_path).exists(), "--save_path already exists; choose another")
    return size, beta


def save(lm: Any, tokenizer: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:  # it appears whole, or not at all
        lm.save_pretrained(draft := Path(drafts, "model"))
        tokenizer.save_pretrained(draft)
        draft.rename(path)


def train(args: Args) -> None:
    task, ppo, device = args.task, args.ppo, "cuda" if args.cuda and torch.cuda.is_available() else "cpu"
    (size, beta), (advantages_of, loss_of, *_) = settle(args), METHODS[ppo.advantage]
    lm, tokenizer = load(AutoModelForCausalLM, args.base_model, device)
    stream, reward = load_rows(task, tokenizer, lm.config, args.seed), load_reward(args.rewards, tokenizer, device)
    reference, eos = copy.deepcopy(lm).requires_grad_(False), tokenizer.eos_token_id if task.stop_at_eos else None
    adam, steps = torch.optim.Adam(lm.parameters()), itertools.count(1)
    (folder := Path("runs", f"{Path(__file__).stem}__{args.seed}__{time.time_ns()}")).mkdir(parents=True)
    set_seed(args.seed)

    for update in range(updates := math.ceil(ppo.total_episodes / ppo.local_batch_size)):
        rows = [row for row in itertools.islice(stream, ppo.local_batch_size // size) for _ in range(size)]
        prompts = left_pad([as_prompt(tokenizer, row["ids"]) for row in rows], device)
        responses = sample(lm, prompts, task, eos)
        bare = [[token for token in ids if token not in (PAD, eos)] for ids in responses.tolist()]
        scores = torch.as_tensor(reward(rows, bare), dtype=torch.float32, device=device)
        if eos is not None and task.penalty_reward_value is not None:
            scores = torch.where((responses == eos).any(1), scores, task.penalty_reward_value)
        with torch.no_grad():
            old, start = (logprobs_of(model, prompts, responses, task.temperature) for model in (lm, reference))
        kl = (old - start).sum(1)
        advantages = advantages_of(scores.view(-1, size), kl.view(-1, size), beta).flatten()  # G6: before any shuffle
        for part in (part for _ in range(ppo.noptepochs) for part in torch.randperm(len(rows)).chunk(ppo.nminibatches)):
            new, real = logprobs_of(lm, prompts[part], responses[part], task.temperature), responses[part] != PAD
            loss = loss_of(new - old[part], new - start[part], real, advantages[part], beta, ppo.cliprange)
            loss.backward()
            eps = ppo.eps / math.sqrt(1 - 0.999 ** next(steps))  # A27: TensorFlow's Adam takes gentler first steps
            adam.param_groups[0].update(lr=ppo.lr * (1 - update / updates), eps=eps)  # A25
            adam.step()
            adam.zero_grad()

        mean, mean_kl = scores.mean().item(), kl.mean().item()
        stats = {"objective/scores": mean, "objective/kl": mean_kl, "ppo/loss/total": loss.item(), "step": update + 1}
        with (folder / "metrics.jsonl").open("a") as file:
            print(json.dumps(stats), file=file)
        print(f"{update + 1}/{updates} score {mean:.2f} KL {mean_kl:.2f} {decode(tokenizer, bare[0])!a}", flush=True)

    if args.save_path:
        save(lm, tokenizer, Path(args.save_path))


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__.splitlines()[0], use_underscores=True))
