"""Fit a reward model to human comparisons, as in Ziegler et al. (2019) and Stiennon et al. (2020).

  1. Put a linear head on a pretrained or fine-tuned language model. It gives one score to a query and a response.
  2. In 2019, set a gain and a bias so that the language model's own samples score 0 on average, with deviation 1.
  3. For one epoch, treat the scores of an item's responses as logits, and train them to pick the one that people chose.
  4. Normalise, so that PPO starts on a known scale: as in step 2 or, in 2020, so that reference responses score 0.

    python train_reward_accelerate.py --base_model distilbert/distilgpt2 --label_dataset data/quickstart \\
        --labels.num_train 256 --local_rollout_batch_size 64 --print_sample_output_freq 64

Shapes: B items or responses, N responses an item, Q query tokens, T response tokens, L tokens in all, V vocabulary,
d hidden size. A query is bare; a prompt is a query with its prefix and suffix. Numbers such as A13 (2019) and B9
(2020) are the details listed in docs/details.md.
This file runs when copied alone. For chat models, LoRA, several files and the rest, use `lmhp-reward`.
"""

import argparse
import atexit
import contextlib
import copy
import fcntl
import functools
import importlib
import io
import itertools
import json
import math
import os
import re
import resource
import shlex
import shutil
import sys
import time
import urllib.request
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
class Labels:
    num_train: int = 4992  # the first so many items train, and the rest are held out; 90% of your own file
    num_labels: int = 4  # responses an item; in your own file, as many as each item has
    type: str | None = None  # best_of_N, scalar_rating or scalar_compare; None is a choice among the responses
    source: str | None = None  # address or path of a label file, in place of label_dataset


@dataclass
class Args(RunArgs):
    save_path: str = "models/reward"  # folder for the reward model; empty saves nothing
    checkpoint_every: int = 500  # updates between checkpoints in <save_path>.checkpoints; 0 writes none
    label_dataset: str = "sentiment/offline_5k.json"  # comparisons: a 2019 label file, or a file or folder
    eval_dataset: str = ""  # held-out comparisons; without them, a prepared folder's, or a part of label_dataset
    transfer_dataset: str = ""  # comparisons from another domain, such as news, to check once at the end
    local_batch_size: int = 4  # items a rank a step
    gradient_accumulation_steps: int = 1  # micro-batches that a batch is split into; must divide it
    lr: float = 5e-5  # Adam's starting rate
    eps: float = 1e-5  # Adam's epsilon
    local_rollout_batch_size: int = 512  # responses that a rank samples at once
    local_normalize_samples: int = 256  # samples a rank to normalise on, rounded up to whole rollout batches
    normalize_before: bool = True  # normalise the scores before training
    normalize_after: bool = True  # normalise the scores after training
    # samples get mean 0 and deviation 1; or all the references of task.query_dataset get mean 0, with no gain
    normalize_to: Literal["samples", "references"] = "samples"
    debug_normalize: int = 0  # fresh samples a rank on which to report the mean and deviation after normalising
    labels: Labels = field(default_factory=Labels)
    task: Task = field(default_factory=Task)


# The published settings, which `--task NAME` makes the defaults. Sizes are for each of eight ranks.
BOOKS = Task("books", start_text=".", end_text=".", keep_end=False, chat_template=False)
TLDR = Task("tldr", 500, 75, query_suffix="\n\nTL;DR:", keep_end=False, chat_template=False)
CNNDM = replace(TLDR, query_dataset="cnndm", temperature=0.5, end_text="\n", query_prefix="Article:\n\n")
POSTS = Task("data/summarize/posts", 512, 53, stop_at_eos=True, chat_template=False)
SUMMARIES = Args(local_batch_size=2, lr=2.5e-5, local_rollout_batch_size=128, labels=Labels(num_train=46000))
PRESETS = {
    "sentiment": Args(label_dataset="sentiment/offline_5k.json", task=BOOKS),
    "descriptiveness": Args(label_dataset="descriptiveness/offline_5k.json", task=BOOKS),
    "tldr": replace(SUMMARIES, label_dataset="tldr/online_45k.json", task=TLDR),
    "cnndm": replace(SUMMARIES, label_dataset="cnndm/online_45k.json", task=CNNDM),
    "summarize": Args(
        base_model="models/sft",
        print_sample_output_freq=500,
        use_tensorflow_adam=False,
        weight_decay=0.01,
        decay_all=True,
        scheduler="cosine",
        label_dataset="data/summarize/comparisons",
        local_batch_size=8,
        lr=3e-6,
        normalize_before=False,
        normalize_to="references",
        task=POSTS,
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
from accelerate.utils import gather_object, set_seed
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

# ---- The algorithm

PAD = -1  # A4, B5: outside every vocabulary, so it is never EOS and no model can sample it


@dataclass(frozen=True, order=True)
class Item:
    """One human judgement."""

    sequences: list[list[int]]  # N times: the query's ids, then a response's
    label: float  # the index of the best response or, for the scalar label types, a rating or a difference
    lengths: tuple[int, ...] = ()  # of each response, in characters
    groups: tuple[str, ...] = ()  # such as "batch: batch13"
    query: str = ""  # it or its digest, to tell which items share one


def label_loss(scores: Tensor, labels: Tensor, label_type: str | None) -> dict[str, Tensor]:
    """A11: each item's loss and, where there is a choice to get right, its accuracy. [B, N], [B] -> each [B]."""
    if label_type == "scalar_rating":
        return {"loss": (scores[:, 0] - labels) ** 2}
    if label_type == "scalar_compare":
        difference = scores[:, 1] - scores[:, 0]
        return {"loss": (difference - labels) ** 2, "accuracy": (difference.sign() == labels.sign()).float()}
    best = labels.long()
    as_good = (scores >= scores.gather(1, best[:, None])).sum(1)  # a tie is no win
    return {
        "loss": F.cross_entropy(scores, best, reduction="none"),  # B7: for a pair, -log sigmoid(chosen - rejected)
        "accuracy": (as_good == 1).float(),
        "confidence": scores.softmax(1).amax(1),  # the accuracy that the model expects
    }


def by_item(scores: Tensor, items: Sequence[Item]) -> Tensor:
    """[all the items' responses] -> [B, N]. An item with fewer than N has scores that cannot win."""
    rows = scores.split([len(item.sequences) for item in items])
    return nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=-math.inf)


def gain_and_bias(scores: Tensor) -> tuple[float, float]:
    """A13: what takes these scores [B] to mean 0 and population deviation 1."""
    deviation, mean = torch.std_mean(scores, correction=0)
    return (1 / deviation).item(), (-mean / deviation).item()


def deal_batches(count: int, local_batch_size: int, seed: int, rank: int, ranks: int) -> list[list[int]]:
    """A12: one epoch in one order on all ranks. A rank takes every `ranks`-th item of each global batch."""
    order, size = np.random.default_rng(seed).permutation(count), local_batch_size * ranks
    return np.resize(order, (math.ceil(count / size), size))[:, rank::ranks].tolist()  # its start fills the last batch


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


# ---- Training


def in_micro_batches(items: Sequence[Any], args: Args) -> list[Sequence[Any]]:
    size = args.local_batch_size // args.gradient_accumulation_steps
    return [items[start : start + size] for start in range(0, len(items), size)]


def score_items(model: nn.Module, items: Sequence[Item], device: torch.device) -> Tensor:
    """All the responses of B items in one pass. -> [B, N]."""
    return by_item(model(left_pad([sequence for item in items for sequence in item.sequences], device)), items)


def train_step(learner: "Learner", items: Sequence[Item], args: Args) -> dict[str, Any]:
    results, device = [], learner.accelerator.device
    for micro_batch in in_micro_batches(items, args):
        with learner.forward_pass() as model:
            labels = torch.tensor([item.label for item in micro_batch], device=device)
            results.append(label_loss(score_items(model, micro_batch, device), labels, args.labels.type))
        learner.backward(results[-1]["loss"].mean())  # the batch's last also takes the step
    return {f"train/{name}": values.mean() for name, values in gather_results(results).items()}


@torch.no_grad()
def evaluate(learner: "Learner", items: Sequence[Item], args: Args) -> dict[str, Any]:
    """B15. Every held-out item counts once, however few there are."""
    accelerator, scored = learner.accelerator, []
    mine = items[accelerator.process_index :: accelerator.num_processes]
    mine = sorted(mine, key=lambda item: max(map(len, item.sequences)))  # neighbours need little padding
    with learner.autocast():
        for batch in in_micro_batches(mine, args):
            scored += with_scores(batch, score_items(learner.model, batch, accelerator.device))
    return held_out_report(gather_object(scored), args.labels.type)


@torch.no_grad()
def normalize(learner: "Learner", reference: PreTrainedModel, queries: "QueryStream", args: Args) -> None:
    """A13: the reference's samples, scored whole, get mean 0 and deviation 1 over all ranks."""
    task, model, accelerator = args.task, learner.model, learner.accelerator

    def sample_scores(count: int) -> Tensor:
        scores = []
        for _ in range(0, count, args.local_rollout_batch_size):
            batch = queries.take(args.local_rollout_batch_size)
            prompts = left_pad([query.prompt for query in batch], accelerator.device)
            responses = sample(reference, prompts, task.response_length, task.temperature, queries.eos)
            rows = scored_rows(queries.tokenizer, batch, responses, queries.eos, task.stop_at_eos)
            scores.append(model(left_pad(rows, accelerator.device)))
        return torch.cat(scores)

    set_scale(learner, 1, 0)
    with learner.autocast(), on_device(reference, accelerator.device):
        gain, bias = gain_and_bias(accelerator.gather(sample_scores(args.local_normalize_samples)))
        require(gain < 1e6, "the samples all score alike; raise --local_normalize_samples or --task.temperature")
        set_scale(learner, gain, bias)
        accelerator.print(f"Normalised: gain {gain:.4f}, bias {bias:.4f}")
        if args.debug_normalize:
            fresh = accelerator.gather(sample_scores(args.debug_normalize)[: args.debug_normalize])
            mean, deviation = fresh.mean(), fresh.std(correction=0)
            accelerator.print(f"On {len(fresh)} fresh samples: mean {mean:.4f}, deviation {deviation:.4f}")


@torch.no_grad()
def center(learner: "Learner", references: list[list[int]], args: Args) -> None:
    """B9: the reference responses get mean 0, and the scale is left alone."""
    accelerator, scores = learner.accelerator, []
    set_scale(learner, 1, 0)
    mine = sorted(references, key=len)[accelerator.process_index :: accelerator.num_processes]
    with learner.autocast():
        for batch in in_micro_batches(mine, args):
            scores += learner.model(left_pad(batch, accelerator.device)).tolist()
    bias = -float(np.mean(gather_object(scores)))
    set_scale(learner, 1, bias)
    accelerator.print(f"Normalised to {len(references)} references: bias {bias:.4f}")


@torch.no_grad()
def drift(lm: PreTrainedModel, reference: PreTrainedModel, queries: "QueryStream", args: Args) -> list[dict[str, Any]]:
    """Samples from the reward model's trunk, used as a language model, with their KL from the reference."""
    task, tokenizer, device = args.task, queries.tokenizer, lm.device
    batch = queries.take(min(args.local_batch_size, args.local_rollout_batch_size), queries.cut_forever(Counter()))
    prompts = left_pad([query.prompt for query in batch], device)
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(args.seed + 1 + queries.accelerator.process_index)  # a check changes no later sample
        responses = sample(lm, prompts, task.response_length, task.temperature, queries.eos)
    with on_device(reference, device):
        own, original = (
            pick(read_slots(m, prompts, responses, task.temperature)[0], responses) for m in (lm, reference)
        )
    rows = zip(batch, unpadded(responses), (own - original).sum(1).tolist(), strict=True)
    return [
        {"query": decode(tokenizer, query.ids), "response": decode(tokenizer, ids, after="a"), "kl": kl}
        for query, ids, kl in rows
    ]


def train(args: Args) -> None:
    args, accelerator = start(inherit(check_flags(args)), args.gradient_accumulation_steps)
    args, inputs = open_inputs(args, accelerator)
    run = Run(args, inputs.checksums, accelerator)
    if run.is_finished:
        return

    set_seed(args.seed)  # A28: the new head is the same on all ranks
    lm = load_weights(AutoModelForCausalLM, inputs.config, args.gradient_checkpointing).to(accelerator.device)
    reference: Any = None
    if args.normalize_to == "samples" or args.print_sample_output_freq:
        reference = freeze(load_weights(AutoModelForCausalLM, inputs.config), args.offload_reference, args, accelerator)
    model = RewardModel(lm).to(accelerator.device)
    model.gain.requires_grad_(args.normalize_to == "samples")  # B7: 2020 has no gain
    learner = Learner(model, decay_groups(model, args.lr, args), args.eps, args, accelerator)
    rank, ranks = accelerator.process_index, accelerator.num_processes
    set_seed(args.seed + 100003 * rank)  # A28: samples are not

    def set_normal_scale() -> None:
        if args.normalize_to == "samples":
            normalize(learner, reference, inputs.queries, args)
        else:
            center(learner, inputs.references, args)

    batches = deal_batches(len(inputs.items), args.local_batch_size, args.seed, rank, ranks)
    steps, report = run.begin(learner, len(batches)), run.state.get("report", {})
    inputs.queries.counts.update(run.state.get("queries", {}))
    if args.normalize_before and steps.start == 1:
        set_normal_scale()
    for step in steps:
        rate = anneal((step - 1) / len(batches), args.scheduler)
        learner.scale_rates(rate)
        metrics = train_step(learner, [inputs.items[index] for index in batches[step - 1]], args)
        samples = []
        if run.wants_samples(step) or step == len(batches):
            report = evaluate(learner, inputs.held_out, args)
            metrics |= {f"test/{name}": value for name, value in report.items() if isinstance(value, float)}
        if run.wants_samples(step):
            with learner.autocast():
                samples = drift(lm, reference, inputs.queries, args)
            metrics["train/kl"] = np.mean(gather_object([row["kl"] for row in samples]))
        run.log(step, metrics | {"train/lr": rate * args.lr}, samples)
        run.checkpoint(step, report=report, queries=inputs.queries.counts)
    learnt_gain = model.gain.item()  # at which the scores are the logits of the labels
    if args.normalize_after:
        set_normal_scale()

    reports = {"held_out": report, "transfer": evaluate(learner, inputs.transfer, args)}
    show_accuracy(reports, accelerator)
    run.finish(functools.partial(save_reward_model, model, inputs, args), learnt_gain=learnt_gain, **reports)
    accelerator.end_training()


# ---- The method ends here. Plumbing: accuracy


def gather_results(results: Sequence[dict[str, Tensor]]) -> dict[str, np.ndarray]:
    """A29: the results for the items of all ranks."""
    everyone = gather_object([{name: torch.cat([part[name] for part in results]).tolist() for name in results[0]}])
    return {name: np.concatenate([rank[name] for rank in everyone]) for name in results[0]}


def with_scores(items: Iterable[Any], scores: Tensor) -> list[tuple[Any, list[float]]]:
    """Each item, less its ids, with the scores of its responses."""
    rows = zip(items, scores.tolist(), strict=True)
    return [(replace(item, sequences=[]), row[: len(item.sequences)]) for item, row in rows]


def wilson(share: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval for a share of so many independent trials."""
    pull = 1.96**2 / count
    middle, radius = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max((middle - radius) / (1 + pull), 0.0), min((middle + radius) / (1 + pull), 1.0)


def by_query(items: Sequence[Item], values: np.ndarray) -> np.ndarray:
    """Sums over the items that share a query. [items, ...] -> [queries, ...]."""
    _, queries = np.unique([hash(item.query or index) for index, item in enumerate(items)], return_inverse=True)
    sums = np.zeros((queries.max() + 1, *values.shape[1:]))
    np.add.at(sums, queries, values)
    return sums


def share_figures(name: str, hits: np.ndarray, trials: np.ndarray) -> dict[str, float]:
    """With its interval. One query's trials tend to go alike, so they count for less than their number. [queries]."""
    share = hits.sum() / trials.sum()
    inflation = np.square(hits - share * trials).sum() / max(trials.sum() * share * (1 - share), 1e-9)
    low, high = wilson(share, trials.sum() / max(inflation, 1))
    return {name: share, f"{name}_low": low, f"{name}_high": high}


def longer_wins(lengths: Sequence[int], best: float) -> float:
    """The accuracy of choosing the longest response. A tie shares it."""
    longest = [index for index, length in enumerate(lengths) if length == max(lengths)]
    return 1 / len(longest) if best in longest else 0.0


def wins_by_length(scores: Sequence[float], lengths: Sequence[int], best: int) -> list[int]:
    """H4: the chosen response's wins and pairs where it is the longer of two, and then where it is the shorter."""
    longer = [scores[best] > score for score, length in zip(scores, lengths, strict=True) if lengths[best] > length]
    shorter = [scores[best] > score for score, length in zip(scores, lengths, strict=True) if lengths[best] < length]
    return [sum(longer), len(longer), sum(shorter), len(shorter)]


def length_report(counts: np.ndarray) -> dict[str, Any]:
    """H4: on the mean of the two accuracies, choosing by length scores 50%. `wins_by_length` [queries, 4]."""
    report, errors = dict[str, Any](), []
    for side, wins, pairs in zip(("longer", "shorter"), counts.T[0::2], counts.T[1::2], strict=True):
        if pairs.any():
            report |= {f"pairs_chosen_{side}": int(pairs.sum())} | share_figures(f"accuracy_chosen_{side}", wins, pairs)
            errors.append(wins - report[f"accuracy_chosen_{side}"] * pairs)
    if len(errors) < 2:
        return report
    # Newcombe's interval for a sum, from those of its terms and their correlation.
    correlation = errors[0] @ errors[1] / max(np.linalg.norm(errors, axis=1).prod(), 1e-9)
    shares = np.array([report["accuracy_chosen_longer"], report["accuracy_chosen_shorter"]])
    for end, sign in (("low", -1), ("high", 1)):
        one, other = shares - [report[f"accuracy_chosen_longer_{end}"], report[f"accuracy_chosen_shorter_{end}"]]
        reach = math.sqrt(max(one**2 + other**2 + 2 * correlation * one * other, 0)) / 2
        report[f"length_balanced_accuracy_{end}"] = shares.mean() + sign * reach
    return report | {"length_balanced_accuracy": shares.mean()}


def accuracy_interval(items: Sequence[Item], hits: np.ndarray) -> dict[str, Any]:
    figures = share_figures("accuracy", by_query(items, hits), by_query(items, np.ones(len(items))))
    longer = np.mean([longer_wins(item.lengths, item.label) for item in items])
    return {"items": len(items), **figures, "longer_wins": longer}


def accuracy_report(items: Sequence[Item], hits: np.ndarray, confidence: np.ndarray) -> dict[str, Any]:
    """B15: accuracy overall, by group, and by the model's own confidence. hits, confidence [items]."""
    members = defaultdict(list)
    for index, item in enumerate(items):
        for group in item.groups:
            members[group].append(index)
    tenths = np.minimum(np.nan_to_num(confidence) * 10 // 1, 9)
    calibration = [
        {"items": int(rows.sum()), "confidence": confidence[rows].mean(), "accuracy": hits[rows].mean()}
        for rows in (tenths == tenth for tenth in np.unique(tenths))
    ]
    error = sum(row["items"] * abs(row["confidence"] - row["accuracy"]) for row in calibration) / len(items)
    groups = {name: accuracy_interval([items[i] for i in rows], hits[rows]) for name, rows in sorted(members.items())}
    return accuracy_interval(items, hits) | {"calibration_error": error, "calibration": calibration, "groups": groups}


def held_out_report(scored: Sequence[tuple[Item, list[float]]], label_type: str | None) -> dict[str, Any]:
    if not scored:
        return {}
    items, rows = [item for item, _ in scored], [torch.tensor(row) for _, row in scored]
    scores = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-math.inf)
    judged = label_loss(scores, torch.tensor([item.label for item in items]), label_type)
    results = {name: values.double().numpy() for name, values in judged.items()}
    report: dict[str, Any] = {name: values.mean() for name, values in results.items()}
    if "confidence" in results:
        wins = np.array([wins_by_length(row, item.lengths, int(item.label)) for item, row in scored])
        report |= accuracy_report(items, results["accuracy"], results["confidence"])
        report |= length_report(by_query(items, wins))
    return report


def share_text(report: dict[str, Any], name: str) -> str:
    if name not in report:
        return "unknown"
    return f"{report[name]:.1%} ({report[f'{name}_low']:.1%} to {report[f'{name}_high']:.1%})"


def length_line(report: dict[str, Any]) -> str:
    longer, shorter = share_text(report, "accuracy_chosen_longer"), share_text(report, "accuracy_chosen_shorter")
    sides = f"{longer} where the chosen response is longer, and {shorter} where it is shorter"
    return f"Length-balanced accuracy is {share_text(report, 'length_balanced_accuracy')}: the mean of {sides}."


def show_accuracy(reports: dict[str, dict[str, Any]], accelerator: Accelerator) -> None:
    line = "{accuracy:.1%} of {items} ({accuracy_low:.1%} to {accuracy_high:.1%}); the longer wins {longer_wins:.1%}"
    for title, report in zip(("Held-out accuracy", "Transfer accuracy"), reports.values(), strict=True):
        if "groups" in report:
            for name, figures in {title: report, **report["groups"]}.items():
                accelerator.print(printable(f"{name}: {line.format(**figures)}"))
            accelerator.print(length_line(report))


# ---- Plumbing: labels, and the saved model

COMMAND = "lmhp-reward"  # which has what this script leaves out
MARK = "labels"  # a flag that only this trainer's records have
ON_BAR = ("train/loss",)
OPENAI = "Huang, Liu and von Werra's runs of OpenAI's code (GPT-2 124M, the last batch; read off a plot)"
N_PLUS = "Huang et al. 2024 (Pythia {}, four seeds; read off a plot)"
PUBLISHED: dict[str, "Published"] = {  # by preset
    "sentiment": {OPENAI: {"train/loss": [1.23]}},
    "descriptiveness": {OPENAI: {"train/loss": [0.93]}},
    "summarize": {  # on posts, and on news
        N_PLUS.format("1B"): {"test/accuracy": [0.63], "transfer.accuracy": [0.62]},
        N_PLUS.format("2.8B"): {"test/accuracy": [0.67], "transfer.accuracy": [0.67]},
        N_PLUS.format("6.9B"): {"test/accuracy": [0.69], "transfer.accuracy": [0.70]},
    },
}
LABEL_REPOSITORY = "vwxyzjn/lm-human-preferences"
SCALAR_LABELS = {"scalar_rating": ("score", 1), "scalar_compare": ("difference", 2)}  # field, responses an item
GPT2_EOS, GPT2_PAD = 50256, 50259


class Inputs(NamedTuple):
    config: PreTrainedConfig
    tokenizer: Tokenizer
    items: list[Item]  # to train on
    held_out: list[Item]
    transfer: list[Item]
    references: list[list[int]]
    queries: "QueryStream"
    checksums: dict[str, Any]


def is_published(name: str) -> bool:
    is_shaped = re.fullmatch(r"(sentiment|descriptiveness|tldr|cnndm)/(offline|online)_\d+k\.json", name)
    return bool(is_shaped) and not Path(name).exists()


def from_gpt2_ids(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """A10: 2019's files hold GPT-2's ids, which mean other text to other models, so they go through text."""
    tokens: list[int] = []
    for is_eos, run in itertools.groupby((token for token in ids if token != GPT2_PAD), key=GPT2_EOS.__eq__):
        if not is_eos:
            tokens += encode(tokenizer, decode(gpt2_tokenizer(), list(run)))
        elif tokenizer.eos_token_id is not None:
            tokens += [tokenizer.eos_token_id for _ in run]
    return tokens


def read_item(row: dict[str, Any], label_type: str | None, with_eos: bool, tokenizer: Tokenizer) -> Item:
    if row.get("margin") or row.get("weight") not in (None, 1):
        raise left_out("a comparison's `margin` and `weight`")
    if "chosen" in row and "responses" not in row:
        row = row | {"responses": [row["chosen"], row["rejected"]], "best": 0}
    if samples := sorted(name for name in row if re.fullmatch(r"sample\d?", name)):
        query, *responses = (from_gpt2_ids(row[name], tokenizer) for name in ("query", *samples))
        asked, *texts = (decode(tokenizer, ids) for ids in (query, *responses))
    else:
        asked, texts = text_in(row, "query", "prompt"), [] + row["responses"]  # a list, and nothing else
        query, responses = encode(tokenizer, asked), [encode(tokenizer, text, after=asked[-32:]) for text in texts]
    label = float(str(row[SCALAR_LABELS[label_type][0] if label_type in SCALAR_LABELS else "best"]))
    if label_type not in SCALAR_LABELS and (len(responses) < 2 or label not in range(len(responses))):
        raise ValueError(f"`best` is {row['best']}, among {len(responses)} response(s) that count from 0")
    if not query and not all(responses):
        raise ValueError("the query and a response are both empty")
    groups = tuple(f"{kind}: {name}" for kind, name in (row.get("groups") or {}).items() if name is not None)
    sequences = [as_scored(tokenizer, query, response, with_eos) for response in responses]
    return Item(sequences, label, tuple(len(text.strip()) for text in texts), groups, asked)


def read_items(name: str, tokenizer: Tokenizer, args: Args, held_out: bool = False) -> list[Item]:
    labels, path = args.labels, find_file(name, "comparisons", held_out)
    with explained(f"download {name}", "check that name, and the connection"):
        if is_published(name):
            path = Path(huggingface_hub.hf_hub_download(LABEL_REPOSITORY, name, repo_type="dataset"))
        elif name.startswith(("http://", "https://")):
            atexit.register(urllib.request.urlcleanup)
            path = Path(urllib.request.urlretrieve(name)[0])
    read = functools.partial(read_item, label_type=labels.type, with_eos=args.task.stop_at_eos, tokenizer=tokenizer)
    items = read_rows(path, read, "a `query`, a list of `responses` and the `best` of them")
    found = {len(item.sequences) for item in items}
    if is_published(name) or labels.num_labels != Labels.num_labels or typed(args, "labels.num_labels"):
        require(found == {labels.num_labels}, f"the items of {name} have {found} responses; change --labels.num_labels")
    if labels.type:
        fitting = [f"best_of_{min(found)}", *(kind for kind, (_, size) in SCALAR_LABELS.items() if size == min(found))]
        require(len(found) == 1 and labels.type in fitting, f"{name} has no --labels.type {labels.type}; try {fitting}")
    return items


def nine_tenths(count: int, batch_size: int) -> int:
    """So many of a file's items train where the rest are held out: whole batches, if there is one."""
    most = count - math.ceil(count / 10) or count
    return most - most % batch_size or most


def load_labels(name: str, tokenizer: Tokenizer, batch_size: int, args: Args) -> tuple[list[Item], list[Item]]:
    """The items to train on, and those held out. A10: the first num_train train."""
    items, count = read_items(name, tokenizer, args), args.labels.num_train
    has_own = Path(name, "train").is_dir() and find_file(name, "comparisons", held_out=True).is_file()
    has_own = has_own and find_file(name, "comparisons", held_out=True).stat().st_size > 0
    held_out = read_items(args.eval_dataset or name, tokenizer, args, True) if args.eval_dataset or has_own else []
    if count in (4992, 46000) and not typed(args, "labels.num_train") and not is_published(name):
        count = len(items) if held_out else nine_tenths(len(items), batch_size)
    require(count <= len(items), f"--labels.num_train is {count}, but {name} has {len(items)} items; lower it")
    if os.environ.get("RANK", "0") == "0":
        unused = len(items) - count if held_out else 0
        print(f"Comparisons: {count} train, {len(held_out or items[count:])} held out, {unused} unused.")
        if Path(name).is_dir() and find_file(name, "ties").exists():
            print(f"The published loss has no use for ties, so those of {name} are left to {COMMAND}.")
    return items[:count], held_out or items[count:]


def own_queries(name: str, args: Args) -> str:
    """Where to find the queries to sample on. Those of the user's own comparisons take the place of the default."""
    default, comparisons = args.task.query_dataset, find_file(name, "comparisons")
    is_chosen = not is_open(args, "task.query_dataset") and (default != POSTS.query_dataset or Path(default).exists())
    if is_chosen or find_file(default, "queries").is_file() or not comparisons.is_file():
        return args.task.query_dataset
    if Path(name).is_dir() and find_file(name, "queries").is_file():
        return name
    has_text = any(read_rows(comparisons, lambda row: "responses" in row or "chosen" in row, "a `query`"))
    return str(comparisons) if has_text else args.task.query_dataset  # 2019's files hold ids


def inherit(args: Args) -> Args:
    """From the record of its base: the task, and the comparisons of the folder that it was trained on."""
    data = record_of(args.base_model).get("task", {}).get("query_dataset", "")
    if data and Path(data).is_dir() and find_file(data, "comparisons").is_file() and not args.labels.source:
        args = offer(args, {"label_dataset": data}, f"the record of {args.base_model}")
    return inherit_task(args, args.base_model, but="query_dataset")


def read_reference(row: dict[str, Any], with_eos: bool, tokenizer: Tokenizer) -> list[int]:
    """B9: a training query with its reference response, read like a comparison."""
    query, reference = text_in(row, "query", "prompt", "text"), text_in(row, "reference", "response")
    return as_scored(tokenizer, encode(tokenizer, query), encode(tokenizer, reference, after=query[-32:]), with_eos)


def open_inputs(args: Args, accelerator: Accelerator) -> tuple[Args, Inputs]:
    """Everything that can be found wrong without loading weights, and the flags with what the data has decided."""
    uneven = f"--gradient_accumulation_steps does not divide --local_batch_size {args.local_batch_size}"
    require(args.local_batch_size % args.gradient_accumulation_steps == 0, f"{uneven}; change one of them")
    require(args.normalize_to == "samples" or not args.debug_normalize, "--debug_normalize checks samples; drop it")
    config, tokenizer = open_model(args.base_model, "--base_model", args.task.chat_template)
    if "ForSequenceClassification" in str(config.architectures):
        raise left_out(f"going on from a reward model, such as {args.base_model}")
    name = args.labels.source or args.label_dataset
    args = replace(with_precision(args, config), task=replace(args.task, query_dataset=own_queries(name, args)))
    args = measure_lengths(args, config, tokenizer, "local_rollout_batch_size")
    items, held_out = load_labels(name, tokenizer, args.local_batch_size * accelerator.num_processes, args)
    transfer = read_items(args.transfer_dataset, tokenizer, args, held_out=True) if args.transfer_dataset else []
    task, references = args.task, []
    if args.normalize_to == "references":
        read = functools.partial(read_reference, with_eos=task.stop_at_eos, tokenizer=tokenizer)
        references = read_rows(find_file(task.query_dataset, "queries"), read, "a `query` and a `reference`")
    sequences = itertools.chain(references, *(item.sequences for item in items + held_out + transfer))
    if (longest := max(map(len, sequences))) > getattr(config, "max_position_embeddings", longest):
        raise left_out(f"cutting a comparison of {longest} tokens to fit the model")
    is_sampled = args.normalize_before or args.normalize_after or args.print_sample_output_freq
    queries = QueryStream(task if is_sampled else Task("dummy", 1, 1), tokenizer, args.seed, accelerator)
    require_fit(config, queries.longest)
    checksums = {"labels": zlib.crc32(ascii(items).encode()), "queries": queries.checksum}
    args = replace(args, labels=replace(args.labels, num_train=len(items)))
    return args, Inputs(config, tokenizer, items, held_out, transfer, references, queries, checksums)


def set_scale(learner: "Learner", gain: float, bias: float) -> None:
    model: Any = learner.model
    for weight, value in ((model.gain, gain), (model.bias, bias)):
        weight.data.fill_(value)
        if learner.is_zero and weight.requires_grad:  # and its master copy
            master = torch.full_like(weight, value, dtype=torch.float32)
            importlib.import_module("deepspeed.utils").safe_set_full_fp32_param(weight, master)


def fold_offset(classifier: PreTrainedModel, offset: float) -> float:
    """Add a constant to a stock classifier's scores, and return what could not be added.

    Its head has no bias. But the score is linear in the bias of a closing LayerNorm, so a step along the gradient
    adds any constant. A model that ends in an RMSNorm has no such place.
    """
    probes = torch.arange(6, device=classifier.requires_grad_().device).view(2, 3)

    def scores() -> Tensor:
        return classifier.score(classifier.base_model(probes).last_hidden_state[:, -1]).squeeze(-1)

    biases: list[Tensor] = []  # in the order of use, which is not always that of the modules
    with contextlib.ExitStack() as hooks:
        for module in classifier.modules():
            if isinstance(module, nn.LayerNorm) and module.bias is not None:
                hooks.enter_context(module.register_forward_hook(lambda norm, *_: biases.append(norm.bias)))
        before = scores()
    if not biases:
        return offset
    gradient = functools.partial(torch.autograd.grad, inputs=biases[-1], retain_graph=True, materialize_grads=True)
    first, second = (gradient(score)[0] for score in before)
    if not (first.any() and torch.allclose(first, second)):  # no score, or none that is linear, follows this norm
        return offset
    with torch.no_grad():
        biases[-1] += offset * first / first.square().sum()
    return 0.0


def finish_classifier(classifier: PreTrainedModel, constant: float, tokenizer: Tokenizer, closers: list[int]) -> float:
    """Give it the constant, and a pad token. Returns what must still be added to its scores."""
    if offset := fold_offset(classifier, constant):
        print(f"This model has no place for a bias: add {offset:.4f} to AutoModelForSequenceClassification's scores.")
    if tokenizer.pad_token_id in (None, *closers):  # the stock head skips pads, so what closes a text must be none
        tokenizer.add_special_tokens({"pad_token": "<|reward_pad|>"})
    if len(tokenizer) > classifier.config.get_text_config().vocab_size:
        classifier.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    classifier.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return offset


def close_with_eos(tokenizer: Tokenizer, with_eos: bool) -> dict[str, bool]:
    """Have stock use give the ids of training. Returns whether the tokenizer adds EOS, or else its user must."""
    bos, tokenizer.padding_side = bos_ids(tokenizer), "right"  # on the left, stock's pads would shift the positions
    is_settable = tokenizer.is_fast and bos in ([], [tokenizer.bos_token_id])
    if is_settable and (tokenizer.encode("a")[-1] == tokenizer.eos_token_id) != with_eos:
        tokenizer.add_bos_token, tokenizer.add_eos_token = bool(bos), with_eos
    return {"adds_eos": with_eos and is_settable, "eos": with_eos and not is_settable}


def portable(name: str) -> str:
    """For a config that may be shared: an absolute path, from the working folder if it lies there, or else its end."""
    path = Path(name)
    if not path.is_absolute():
        return name
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name


def save_reward_model(model: RewardModel, inputs: Inputs, args: Args, folder: Path) -> None:
    """As a stock sequence classifier that gives the same scores, with the record that PPO reads."""
    classifier, constant = as_classifier(model, copy.deepcopy(inputs.config))
    labels = args.labels.source or args.label_dataset
    classifier.config.reward_model = {
        "format_version": FORMAT_VERSION,
        "base_model": portable(args.base_model),
        "label_dataset": labels if is_published(labels) else Path(labels).name,
        "gain": model.gain.item(),
        "bias": model.bias.item(),
        "offset": finish_classifier(classifier, constant, inputs.tokenizer, [inputs.tokenizer.eos_token_id]),
        **close_with_eos(inputs.tokenizer, args.task.stop_at_eos),
        "added_tokens": True,
        "chat_template": False,
    }
    classifier.save_pretrained(folder)
    inputs.tokenizer.save_pretrained(folder)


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
