"""Fine-tune a language model on demonstrations, as in Stiennon et al. (2020): the start of the other two stages.

  1. Join each query to its response, and close it with EOS, so that the model learns to stop.
  2. Minimise the cross-entropy of every token given those before it: the query's too, or the assistant's alone.
  3. On held-out queries, measure that loss, and compare the model's likeliest responses with the references by ROUGE.

    python lm_human_preference_details/train_sft_accelerate.py --base_model distilbert/distilgpt2 \\
        --dataset data/summarize_small --lr 1e-4 --local_batch_size 8

Shapes: B sequences, Q query tokens, T response tokens, L tokens in all, V vocabulary. Numbers such as B6 are the
details listed in docs/details.md.
"""

import argparse
import atexit
import codecs
import contextlib
import copy
import ctypes
import errno
import fcntl
import functools
import io
import itertools
import json
import math
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
import uuid
import warnings
import weakref
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast
from unittest import mock

import tyro

# Copied from train_policy_accelerate.py: PAD to Published
PAD = -1  # A4, B5: outside every vocabulary, so it is never EOS and no model can sample it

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
    print_sample_output_freq: int = 10  # updates between sample tables and held-out checks; 0 is never
    use_tensorflow_adam: bool = True  # TensorFlow's Adam, whose first steps are gentler; otherwise torch's
    weight_decay: float = 0  # AdamW's decay, which spares biases and norms
    scheduler: Literal["linear", "cosine", "constant"] = "linear"  # how the rate falls after any warm-up
    checkpoint_every: int = 500  # updates between checkpoints in <save_path>.checkpoints; 0 writes none
    resume: bool = False  # go on from the last good checkpoint or, if there is none yet, start from the beginning
    allow_changes: bool = False  # resume although rates, the loss, the reward function or the episodes have changed
    overwrite: bool = False  # replace a model that is already saved at save_path and, without resume, its checkpoints
    dry_run: bool = False  # check the flags and the data, then stop before loading any weights
    dtype: Literal["fp32", "bf16", "fp16"] | None = None  # of the arithmetic and the frozen weights; None: accelerate's
    gradient_checkpointing: bool = False  # compute each layer again in the backward pass, to hold fewer activations
    lora_rank: int = 0  # train adapters of this rank in place of the weights; 0 uses none
    lora_targets: str = ""  # with commas between: parts of the names of the linear layers to adapt; empty is all
    lora_alpha: int = 1  # an adapter's output is multiplied by lora_alpha / lora_rank
    lora_lr: float = 5e-4  # the adapters' starting rate
    lora_train_rest: bool = False  # also train the embeddings, norms, biases and layers that have no adapter
    adam_beta1: float = 0.9  # the decay of Adam's mean gradient
    adam_beta2: float = 0.999  # the decay of its mean squared gradient
    decay_all: bool = False  # apply weight_decay to biases and norms too
    warmup_steps: int = 0  # optimiser steps over which the rates first rise from 0
    max_grad_norm: float = 0  # scale a model's gradient down to this norm; 0 never does
    dropout: float | None = 0  # the rate of every dropout while a model learns; None keeps the model's own rates
    zero_stage: Literal[1, 2, 3] | None = None  # under DeepSpeed, the trained model's; None is the launch's
    offload_optimizer: bool = False  # under DeepSpeed, keep Adam's state on the CPU, whatever the launch says
    offload_param: bool = False  # at stage 3, keep the trained model's weights there, whatever the launch says
    stay_sharded: bool = False  # at stage 3, gather a layer at a time to sample: slow, but no rank holds the model


class Published(int):
    """A default that describes the published runs. It gives way where the user's own data or flags differ."""


@dataclass
class DemonstrationTask:
    query_length: int = Published(512)  # Q: a longer query keeps its last so many tokens, and so its closing question
    response_length: int = Published(53)  # T: the most tokens sampled in a held-out check; it cuts no demonstration
    temperature: float = 0.01  # divides the logits in a held-out check
    query_prefix: str = ""  # text before each query (in any text flag, \n is a newline)
    query_suffix: str = ""  # text after each query
    chat_template: bool = True  # put each query in the tokenizer's chat template, if it has one
    chat_template_kwargs: str = ""  # arguments for that template, as JSON: '{"enable_thinking": false}'
    trust_special_tokens: bool = False  # text that spells a special token, such as <answer>, is read as that token
    lengths_from_data: bool = False  # unless they are given, Q and T are measured on the demonstrations


@dataclass
class Args(RunArgs):
    print_sample_output_freq: int = 200  # updates between sample tables and held-out checks; 0 is never
    use_tensorflow_adam: bool = False  # TensorFlow's Adam, whose first steps are gentler; otherwise torch's
    weight_decay: float = 0.01  # AdamW's decay, which spares biases and norms
    scheduler: Literal["linear", "cosine", "constant"] = "cosine"  # how the rate falls after any warm-up
    save_path: str = "models/sft"  # folder for the tuned model; empty saves nothing
    dataset: str = "data/summarize/posts"  # demonstrations: a Hub id, or a file or folder
    eval_dataset: str | None = None  # held-out demonstrations; None is those of a prepared folder, and empty is none
    local_eval_samples: int = 64  # held-out responses that a rank samples for ROUGE; the loss reads all
    max_length: int | None = None  # a query with its response is cut to so many tokens; None is the model's limit
    epochs: int = 1  # passes over the demonstrations
    local_batch_size: int = 16  # demonstrations a rank a step
    gradient_accumulation_steps: int = 1  # micro-batches that a batch is split into; must divide it
    lr: float = 3e-6  # Adam's starting rate
    eps: float = 1e-5  # Adam's epsilon
    task: DemonstrationTask = field(default_factory=DemonstrationTask)
    # the tokens in the loss: all, as in 2020; those of every assistant's turn; or those of the last alone
    learn_from: Literal["all", "assistant", "response"] = "all"


# The published settings, which `--task NAME` makes the defaults. Sizes are for each of eight ranks.
TASKS = {
    "summarize": Args(decay_all=True, task=DemonstrationTask(chat_template=False)),
    "chat": Args(
        base_model="HuggingFaceTB/SmolLM2-135M-Instruct",
        dataset="data/chat",
        learn_from="assistant",
        gradient_accumulation_steps=8,
        lr=2e-5,
        task=DemonstrationTask(lengths_from_data=True),
    ),
}


# Copied from train_policy_accelerate.py: InputError to parse_args
class InputError(Exception):
    """A fault in the flags or the files. Its message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def printable(text: str) -> str:
    """Text for one line of a terminal. Newlines, control codes and what its encoding lacks are spelt out."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return text.encode(encoding := sys.stdout.encoding or "utf-8", "backslashreplace").decode(encoding)


@contextlib.contextmanager
def as_command(if_interrupted: str = "pass --resume to go on from any checkpoint") -> Iterator[None]:
    """Bad input ends in one line, and status 2."""
    try:
        yield
    except InputError as error:
        time.sleep(5 * (os.environ.get("RANK", "0") != "0"))  # if the main rank fails too, only it is heard
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print(f"\nInterrupted; {if_interrupted}.", file=sys.stderr)
        sys.exit(130)


def parse_flags(argv: Sequence[str] | None, description: str, **options: Any) -> Any:
    """Parse the command line, with tyro's boxed complaints cut down to one line."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            kind, config = options.pop("kind", Args), (tyro.conf.AvoidSubcommands,)
            return tyro.cli(kind, args=argv, description=description, use_underscores=True, config=config, **options)
    except SystemExit as stop:
        if not stop.code:
            raise
        below_title = re.sub(r"\x1b\[[\d;]*m|│", "", complaint.getvalue()).partition("\n")[2]
        first_part = next(filter(str.strip, re.split(r"[╰─-]{4,}", below_title)), "the flags are wrong")
        raise InputError(" ".join(first_part.split()) + "; see --help") from None


def parse_args(argv: Sequence[str] | None = None, default: Args | None = None) -> Args:
    """`--task NAME` chooses the defaults, so other flags override it wherever they stand."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--task", nargs="?", const="")
    parser.add_argument("--print_flags", "--print-flags", action="store_true")
    chosen, flags = parser.parse_known_args(argv)
    names = ", ".join(TASKS)
    require(chosen.task is None or chosen.task in TASKS, f"--task {chosen.task} is unknown; give one of {names}")
    description = f"{__doc__.splitlines()[0]}\n\n--task NAME starts from ready settings: {names}."
    description += " --print_flags prints every setting as JSON, and stops."
    flags = source.gather(flags) if (source := getattr(Args(), "rewards", None)) else flags
    args = parse_flags(flags, description, default=copy.deepcopy(TASKS.get(chosen.task, default or Args())))
    if chosen.print_flags:
        print(json.dumps(asdict(args)))
        sys.exit(0)
    return args


if __name__ == "__main__":  # --help and a wrong flag need not wait seconds for the libraries below
    with as_command():
        parse_args()


import numpy as np
import psutil
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs, PartialState, init_empty_weights
from accelerate.utils import broadcast, gather_object, send_to_device, set_seed
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

# ---- The algorithm


class Demonstration(NamedTuple):
    prompt: list[int]
    response: list[int]  # B4: it closes with EOS, unless it was cut: the model must not learn to stop there

    @property
    def ids(self) -> list[int]:
        return Ids(self.prompt + self.response, targets=targets_of(self.prompt) + self.response)


def targets_of(ids: Any) -> list[int]:
    """The same ids, with PAD for each that is not to be learnt."""
    return getattr(ids, "targets", ids)


def summed_loss(lm: nn.Module, ids: Tensor, targets: Tensor | None = None) -> Tensor:
    """B6: the cross-entropy of each target after the first, summed. B5: EOS is no pad, so it counts. Both [B, L]."""
    targets = F.pad((ids if targets is None else targets)[:, 1:], (0, 1), value=PAD)
    return -target_logprobs(lm, ids, targets.masked_fill(ids == PAD, PAD)).sum()  # a pad predicts nothing


def batch_loss(lm: nn.Module, batch: Sequence[list[int]], device: torch.device) -> Tensor:
    return summed_loss(lm, left_pad(batch, HOST), left_pad(list(map(targets_of, batch)), HOST)).to(device)


def count_targets(sequences: Iterable[Sequence[int]]) -> int:
    return sum(token != PAD for ids in sequences for token in targets_of(ids)[1:])


def shuffled_batches(count: int, batch_size: int, epochs: int, seed: int) -> list[np.ndarray]:
    """A28: one order on all ranks, new for each epoch. An epoch's last batch may be short, so that none is left out."""
    rng = np.random.default_rng(seed)
    orders = [rng.permutation(count) for _ in range(epochs)]
    return [order[start : start + batch_size] for order in orders for start in range(0, count, batch_size)]


def rouge(references: Sequence[str], responses: Sequence[str]) -> dict[str, list[float]]:
    """B15: each response's F-measure against its reference, without stemming."""
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=DefaultTokenizer())
    scores = list(map(scorer.score, references, responses))
    return {kind: [float(score[kind].fmeasure) for score in scores] for kind in scorer.rouge_types}


# Copied from train_policy_accelerate.py: make_adam to pick
def make_adam(parameters: Iterable[Any], lr: float, eps: float, args: RunArgs) -> torch.optim.Adam:
    """A27: TensorFlow adds eps before it corrects the bias, which is torch's Adam with an eps that starts larger."""

    def rescale_eps(adam: torch.optim.Optimizer, *_: Any) -> None:
        moving = {n: it for n, group in enumerate(adam.param_groups) for it in group["params"] if it.grad is not None}
        steps = [adam.state[it].get("step", it.new_zeros(())) for it in moving.values()]  # not calls: ZeRO has parts
        for n, step in zip(moving, torch.stack(steps).tolist() if steps else [], strict=True):  # one wait for all
            adam.param_groups[n]["eps"] = eps / math.sqrt(1 - args.adam_beta2 ** (step + 1))

    adam = torch.optim.AdamW(parameters, lr, (args.adam_beta1, args.adam_beta2), eps, args.weight_decay, fused=True)
    if args.use_tensorflow_adam:
        adam.register_step_pre_hook(rescale_eps)
    return adam


def anneal(step: int, steps: int, warmup: int, scheduler: str, per_update: int = 1) -> float:
    """The share of its rate at an optimiser step, from 0. A12, A25: it falls between updates. C5: after a warm-up."""
    if step < warmup:
        return step / warmup
    progress = max(step - step % per_update - warmup, 0) / (steps - warmup)
    return {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1}[scheduler]


# ---- Models and sampling

HOST = torch.device("cpu")  # where ids stay, so that every shape is known without a wait for the device
# MPS corrupts a copy that does not wait (PyTorch's report 189690).
send = functools.partial(send_to_device, non_blocking=not torch.mps.is_available())  # from the host, with no wait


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


def is_plain(model: PreTrainedModel) -> bool:
    """Whether this is one of the families whose tokens meet only in attention, and whose logits are a bare product."""
    families = "gpt2|opt|gpt_neox|bloom|falcon|llama|mistral|qwen2|qwen3"
    return bool(re.match(rf"transformers\.models\.({families})\.", type(model).__module__))


def has_plain_attention(model: PreTrainedModel) -> bool:
    """Whether, besides, its attention spans the whole row and goes through transformers' common interface."""
    return is_plain(model) and model.is_backend_compatible() and not getattr(model.config, "sliding_window", None)


Ends = int | Sequence[int] | None  # the ids at which a response stops


def is_end(ids: Tensor, eos: Ends) -> Tensor:
    return torch.isin(ids, send(torch.tensor([] if eos is None else eos, dtype=ids.dtype), ids.device))


def next_logits(lm: PreTrainedModel, ids: Tensor, cached: int, cache: Any, room: int) -> tuple[Tensor, Any]:
    """[B, L] -> [B, V], and the cache. It holds the first `cached` columns, and a new one has `room` for so many."""
    if not cached and has_plain_attention(lm):
        cache = transformers.StaticCache(lm.config, room)  # never copied
    inputs = model_inputs(ids, cached)
    if not hasattr(lm.config.get_text_config(), "num_attention_heads"):  # Mamba masks only what it is given now
        inputs["attention_mask"] = inputs["attention_mask"][:, cached:]
    output = lm(**inputs, cache=cache, use_cache=True, logits_to_keep=1)
    return output.logits[:, -1].float(), output.cache


def keep_rows(lm: PreTrainedModel, cache: Any, rows: Tensor) -> None:
    """Those rows of the cache, of which any may be named twice."""
    if not has_plain_attention(lm):
        return cache.reorder_cache(rows)
    for layer in cache.layers:  # a static cache's own way waits for the device in each
        layer.keys, layer.values = layer.keys.index_select(0, rows), layer.values.index_select(0, rows)


def first_logits(lm: PreTrainedModel, prompts: Tensor, room: int) -> tuple[Tensor, Any]:
    """`next_logits` after each prompt. One that neighbouring rows share is read once."""
    distinct, rows = send(prompts.cpu().unique_consecutive(dim=0, return_inverse=True), prompts.device)
    if len(distinct) == len(prompts) or not is_plain(lm):
        return next_logits(lm, prompts, 0, None, room)
    logits, cache = next_logits(lm, distinct, 0, None, room)
    keep_rows(lm, cache, rows)
    return logits[rows], cache


@torch.no_grad()
def sample(lm: PreTrainedModel, prompts: Tensor, length: int, temperature: float, eos: Ends = None) -> Tensor:
    """A5: T tokens from the whole of softmax(logits / τ). B11: given an `eos`, PAD follows it. [B, Q] -> [B, T].

    Not `lm.generate`, which would inherit top-k, penalties and stopping rules from the checkpoint.
    """
    ids, start = F.pad(prompts, (0, length), value=PAD), prompts.shape[1]
    responses, logprobs = ids[:, start:], torch.zeros(len(ids), length, device=ids.device)
    going = torch.arange(len(ids), device=ids.device)  # the rows that are not known to have ended
    logits, cache = first_logits(lm, prompts, ids.shape[1])
    for slot in range(length):
        if slot:
            logits, cache = next_logits(lm, ids[going, : start + slot], start + slot - 1, cache, ids.shape[1])
        chances = (logits / temperature).softmax(-1)  # [rows going, V]
        # Inverting the CDF takes one random number a row, where torch.multinomial draws V of them.
        cdf = chances.cumsum(-1)
        draw = (1 - torch.rand(len(ids), 1, device=ids.device)[going]) * cdf[:, -1:]
        tokens = torch.searchsorted(cdf, draw).clamp(max=cdf.shape[1] - 1)
        responses[going, slot], logprobs[going, slot] = tokens[:, 0], chances.gather(1, tokens)[:, 0].log()
        if eos is not None and (ids.is_cpu or slot % 8 == 7):  # to see which rows have ended is to wait for the device
            if not len(kept := (~is_end(responses[going], eos).any(1)).nonzero()[:, 0]):
                break
            if len(kept) < len(going):
                going = going[kept]
                keep_rows(lm, cache, kept)
    is_past = F.pad(is_end(responses, eos), (1, -1)).cumsum(1) > 0
    drawn: Any = responses.masked_fill(is_past, PAD)
    drawn.logprobs = logprobs.masked_fill(is_past, 0)  # they come along, for a caller that can use them
    return drawn


def vocabulary_logprobs(lm: PreTrainedModel, prompts: Tensor, responses: Tensor, temperature: float) -> Tensor:
    """The log-prob of every token that could fill each response slot. [B, Q], [B, T] -> [B, T, V]."""
    # A7: slot t is predicted at the position just before it, so the last token is never read.
    ids = send(torch.cat([prompts, responses[:, :-1]], dim=1), lm.device)
    logits = lm(**model_inputs(ids), use_cache=False, logits_to_keep=responses.shape[1]).logits
    return logits.float().div_(temperature).log_softmax(-1)  # A6: the distribution that `sample` draws from


def pick(logprobs: Tensor, responses: Tensor) -> Tensor:
    """The log-probs of the tokens that were sampled, and 0 at the pads. [B, T, V], [B, T] -> [B, T]."""
    return logprobs.gather(-1, responses.clamp(min=0).unsqueeze(-1)).squeeze(-1).masked_fill(responses == PAD, 0)


# ---- Training


# Copied from train_policy_accelerate.py: UNDO to leaving_no_trace
UNDO = contextlib.ExitStack()  # takes back what a run changes in the whole process
DOUBTS: dict[str, str] = {}  # see `doubt`


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    DOUBTS.clear()
    with UNDO, warnings.catch_warnings():
        yield
        say_doubts()


def fit_batch(learner: "Learner", batch: list[list[int]], args: Args, accelerator: Accelerator) -> float:
    """One step on the global batch, of which this rank takes its share. Returns the mean loss of a token."""
    ranks, steps = accelerator.num_processes, args.gradient_accumulation_steps
    filler = [[0]] * (args.local_batch_size * ranks - len(batch))  # a lone token has no loss
    mine = sorted(batch + filler, key=len)[accelerator.process_index :: ranks]  # neighbours need little padding
    # B17: every token of the batch weighs the same, whichever rank and micro-batch it falls in.
    usual_count = count_targets(batch) / (ranks * steps)

    def loss_of(micro_batch: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        loss = batch_loss(learner.forward, micro_batch, accelerator.device) / usual_count
        return loss, loss.detach()

    losses = [learner.learn(loss_of, micro_batch) for micro_batch in in_micro_batches(mine, args)]
    return float(np.mean(gather_object(torch.stack(losses).tolist())))


@torch.no_grad()
def check_held_out(
    lm: PreTrainedModel, held_out: Sequence[Demonstration], tokenizer: Tokenizer, args: Args, accelerator: Accelerator
) -> tuple[dict[str, float], dict[str, list[Any]]]:
    """B15: the metrics of all ranks, and this rank's samples."""
    mine, ends = held_out[accelerator.process_index :: accelerator.num_processes], end_ids(tokenizer)
    by_length = shortest_first(Lazy(attrgetter("ids"), mine), len)
    batches = progress(in_micro_batches(by_length, args), "held-out check", accelerator)
    sampled, responses, device = list(mine[: args.local_eval_samples]), [], accelerator.device
    with on_its_own(lm, args):
        losses = [batch_loss(lm, list(batch), device).item() for batch in batches]
        for start in range(0, len(sampled), args.local_batch_size):
            prompts = left_pad([row.prompt for row in sampled[start : start + args.local_batch_size]], device)
            responses += unpadded(sample(lm, prompts, args.task.response_length, args.task.temperature, ends))

    def texts(rows: list[list[int]]) -> list[str]:
        return response_texts(tokenizer, left_pad(rows, device), ends) if rows else []

    table = {
        "query": [decode(tokenizer, row.prompt) for row in sampled],
        "response": texts(responses),
        "reference": texts([row.response for row in sampled]),
    }
    each = rouge(table["reference"], table["response"]) | {"ended": [float(ids[-1] in ends) for ids in responses]}
    metrics = {f"test/{name}": float(np.mean(gather_object(values))) for name, values in each.items()}
    return {"test/loss": sum(gather_object(losses)) / count_targets(row.ids for row in held_out), **metrics}, table


@leaving_no_trace()
def train(args: Args) -> None:
    started = time.time()
    check_sizes(args)
    args, accelerator = make_accelerator(args, args.gradient_accumulation_steps)
    check_run(args)
    config, tokenizer = open_base(args)
    args = replace(args, task=with_lengths(args.task, args.dataset, "demonstrations", config, tokenizer))
    demonstrations, held_out = load_demonstrations(args, tokenizer, config, accelerator)
    sources = {"base_model": args.base_model, "dataset": demonstrations}
    checkpoints = Checkpoints(args, sources, [count_weights(config, args, accelerator)], accelerator)
    check_saving(config, tokenizer, args)
    is_idle = trains_only_adapters(args) and args.lr != Args.lr
    warn_if(is_idle, "--lr has no weights to train: the adapters' rate is --lora_lr", accelerator)
    say_doubts()
    if args.dry_run:
        return report_dry_run(started, accelerator)
    if checkpoints.is_finished:
        return checkpoints.report_finished()

    seed_rank(args.seed, 0)
    setup = SetupClock()
    paths = {"training": padded_logprobs} | ({"sampling": sampled_logprobs} if held_out else {})
    lm = load_checked(config, args, accelerator, functools.partial(check_logprobs, **paths))
    make_trainable(lm, args, accelerator)
    to_device(lm, args, accelerator)
    setup.lap("policy")
    learner = make_learner(lm, weight_groups(lm, args.lr, args), args.eps, args, accelerator)
    setup.lap("optimiser")
    seed_rank(args.seed, accelerator.process_index)
    batch_size = args.local_batch_size * accelerator.num_processes
    batches = shuffled_batches(len(demonstrations), batch_size, args.epochs, args.seed)
    log = RunLog(args, len(batches), checkpoints, accelerator, setup)
    with checkpoints.guarding(learner, log):
        for step, batch in enumerate(batches[log.step :], log.step + 1):
            learner.begin(step, len(batches))
            sequences = [demonstrations[index].ids for index in batch]
            loss = fit_batch(learner, sequences, args, accelerator)
            log.trained(sequences[accelerator.process_index :: accelerator.num_processes])
            metrics = {"train/loss": loss, **learner.metrics("train")}
            if held_out and log.wants_samples(step):
                with autocast(args, accelerator):
                    figures, table = check_held_out(lm, held_out, tokenizer, args, accelerator)
                metrics |= figures
                log.samples(step, table)
            log.metrics(step, metrics, on_bar={"loss": "train/loss"})
            checkpoints.reached(step)

    summary = log.finish()
    figures = {name: value for name, value in log.last.items() if re.match("train/loss|test/", name)}
    accelerator.print(", ".join(f"{name} {value:.3f}" for name, value in figures.items()))
    if args.save_path:
        learner.make_whole()
    if args.save_path and accelerator.is_main_process:
        summary["task"] |= {"query_dataset": args.dataset, "stop_at_eos": True, "keep_end": True}  # for evaluation
        with saving(args.save_path, args.overwrite, summary) as folder:
            save_lm(lm, tokenizer, folder)
    checkpoints.remove()
    accelerator.end_training()


# ---- Speed: the same numbers with less work


def target_logprobs(lm: nn.Module, ids: Tensor, targets: Tensor) -> Tensor:
    """Of the N targets that are not PAD, with no [B, L, V] if logits are a bare product. [B, L], [B, L] -> [N]."""
    model = next(module for module in lm.modules() if isinstance(module, PreTrainedModel))  # DDP wraps it
    real, head = targets != PAD, model.get_output_embeddings()
    inputs, wanted, tokens = send((model_inputs(ids), real.nonzero(as_tuple=True), targets[real]), model.device)
    if not (is_plain(model) and isinstance(head, Vocabulary) and head.bias is None):
        return -F.cross_entropy(lm(**inputs, use_cache=False).logits[wanted].float(), tokens, reduction="none")
    weight = (
        head.weight if is_split(head.weight) else head.weight[...]
    )  # a tied embedding adds to its gradient in place

    def in_place_of_logits(hidden: Tensor) -> Tensor:
        return BlockwiseSoftmax.apply(hidden[wanted], weight, tokens, 1)[0]

    with head.register_forward_pre_hook(lambda _, given: (*given, in_place_of_logits)):
        return lm(**inputs, use_cache=False).logits


# Copied from train_policy_accelerate.py: BlockwiseSoftmax
class BlockwiseSoftmax(torch.autograd.Function):
    """The log-probs of N tokens and their entropies, a block of the vocabulary at a time, so [N, V] need not fit."""

    BLOCK = 2048  # few enough that a block's logits stay in a CPU's cache
    KEEP = 2**24  # up to so many logits are kept for the backward pass; more are computed again

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """[N, d], [V, d], [N] -> [N], [N]."""
        size, parts, kept = BlockwiseSoftmax.BLOCK, [], []
        hidden = as_autocast(hidden)
        for block in weight.split(size):
            logits = fp32_product(block.to(hidden.dtype), hidden).div_(temperature)  # [block, N]
            chosen, total = logits.gather(0, (tokens % size).clamp(max=len(block) - 1)[None])[0], logits.logsumexp(0)
            parts.append(torch.stack([chosen, total, (logits - total).exp_().mul_(logits).sum(0)]))
            kept += [logits] * (len(tokens) * len(weight) <= BlockwiseSoftmax.KEEP)
        chosen, totals, mean_logits = torch.stack(parts, dim=1)  # each [blocks, N]
        total = totals.logsumexp(0)
        entropy = (totals.softmax(0) * (total - mean_logits)).sum(0)
        ctx.save_for_backward(hidden, weight, tokens, torch.stack([total, entropy]), *kept)
        ctx.set_materialize_grads(False)  # an output that the loss leaves out costs nothing
        ctx.temperature = temperature
        return chosen.gather(0, tokens[None] // size)[0] - total, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        """To a logit of probability p, a log-prob's gradient is (1 if chosen) - p. An entropy's is -p (log p + H)."""
        hidden, weight, tokens, (total, entropy), *kept = ctx.saved_tensors
        size, (to_logprobs, to_entropy) = BlockwiseSoftmax.BLOCK, gradients
        scale = torch.zeros_like(total) if to_logprobs is None else to_logprobs / ctx.temperature
        to_hidden = scale[:, None] * weight[tokens]
        to_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        if to_weight is not None and weight.is_cpu and weight.dtype == torch.float32:
            to_weight = torch.from_numpy(np.empty(weight.shape, np.float32))  # in huge pages, so with few page faults
        for start in range(0, len(weight), size):
            block = weight[start : start + size].to(hidden.dtype)
            logprobs = (kept[start // size] if kept else fp32_product(block, hidden).div_(ctx.temperature)) - total
            pull = scale if to_entropy is None else scale + to_entropy / ctx.temperature * (logprobs + entropy)
            to_logits = logprobs.exp_().mul_(-pull).to(block.dtype)
            to_hidden += to_logits.T @ block
            if to_weight is not None:
                to_weight[start : start + size] = to_logits @ hidden
        if to_weight is not None:
            to_weight.index_add_(0, tokens, (scale[:, None] * hidden).to(weight.dtype))
        return to_hidden, to_weight, None, None


# ---- Plumbing: batches


# Copied from train_reward_accelerate.py: shortest_first to progress
def shortest_first(items: Sequence[Any], length: Callable[[Any], int]) -> Sequence[Any]:
    """Neighbours then need little padding."""
    return Lazy(items.__getitem__, np.fromiter(map(length, items), int).argsort(stable=True).tolist())


def in_micro_batches(items: Sequence[Any], args: Args) -> list[Sequence[Any]]:
    size = args.local_batch_size // args.gradient_accumulation_steps
    return [items[start : start + size] for start in range(0, len(items), size)]


def progress(steps: Iterable[Any], label: str, accelerator: Accelerator) -> Iterable[Any]:
    return tqdm(steps, desc=label, leave=False, disable=not accelerator.is_main_process)


# ---- Plumbing: checking the inputs


LESS_MEMORY = "raise --gradient_accumulation_steps"


# Copied from train_policy_accelerate.py: first_line to require_fit
def first_line(error: BaseException) -> str:
    return str(error).strip().split("\n")[0][:200] or type(error).__name__


@contextlib.contextmanager
def explained(what: str, fix: str) -> Iterator[None]:
    """Libraries fail in many ways on a wrong name or a damaged file. Each becomes one line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot {what} ({first_line(error)}); {fix}") from error


def require_range(args: object, low: float, high: float, flags: str, open_below: bool = False) -> None:
    """Each of the space-separated flags is None or a finite number from low to high."""
    for flag in flags.split():
        if (value := attrgetter(flag)(args)) is not None:
            fits = math.isfinite(value) and low <= value <= high and not (open_below and value == low)
            bounds = ("above" if open_below else "at least") + f" {low}" + f" and at most {high}" * (high < math.inf)
            require(fits, f"--{flag} is {value}; give a number {bounds}")


def listing(folder: Path) -> Iterator[tuple[str, int]]:
    """What it holds, with the size of each file."""
    for entry in folder.rglob("*"):
        yield entry.relative_to(folder).as_posix(), entry.lstat().st_size * (entry.is_symlink() or entry.is_file())


def peak_memory_gib() -> float:
    """The most main memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


@contextlib.contextmanager
def if_room_runs_out(less_memory: str = "", then: str = "pass --resume") -> Iterator[None]:
    """In memory or on the disk. torch has an exception for a GPU's memory, but only a message for a CPU's."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, InputError) else error
        is_full = isinstance(cause, MemoryError | torch.OutOfMemoryError)
        if is_full or re.search("out of memory|(can't|cannot) allocate memory", str(cause), re.I):
            fix = f"{LESS_MEMORY}, or add --gradient_checkpointing, and pass --resume (lmhp-plan finds what fits)"
            raise InputError(f"out of memory; {less_memory or fix}") from None
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise InputError(f"cannot write ({error}); make room on the disk, and {then}") from None
        raise


def check_run(args: Args) -> None:
    require_range(args, 0, 2**31, "seed print_sample_output_freq weight_decay checkpoint_every")
    require_range(args, 0, math.inf, "warmup_steps max_grad_norm")
    require_range(args, 0, 0.999999, "adam_beta1 adam_beta2 dropout")
    check_lora(args)
    require(re.fullmatch(r"[^/\\]{1,200}", args.exp_name), "--exp_name names a folder; give a short one with no slash")
    require_writable(Path("runs"), "work from another folder")
    require(args.resume or not args.allow_changes, "--allow_changes is for a run that is resumed; add --resume")
    wants_checkpoints = args.resume or args.checkpoint_every not in (0, Args.checkpoint_every)
    require(args.save_path or not wants_checkpoints, "checkpoints are kept beside the model; give a --save_path")
    if args.save_path:
        check_apart(args)
        check_save_path(Path(args.save_path), args.overwrite, args.resume)


def check_lora(args: Args, prefix: str = "") -> None:
    require_range(args, 0, 2**16, f"{prefix}lora_rank {prefix}lora_lr")
    require_range(args, 0, math.inf, f"{prefix}lora_alpha", open_below=True)
    own = attrgetter(prefix[:-1])(args) if prefix else args
    rank = args.lora_rank if own.lora_rank is None else own.lora_rank
    for name in ("lora_targets", "lora_alpha", "lora_lr", "lora_train_rest"):
        is_default = getattr(own, name) == getattr(type(own), name)
        require(rank or is_default, f"--{prefix}{name} is for adapters; give a --{prefix}lora_rank too, or drop it")


def warn(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"warning: {printable(message)}", file=sys.stderr)


def doubt(kind: str, message: str) -> None:
    """Keep the first warning of each kind for `say_doubts`, so that bad input still ends in one line."""
    DOUBTS.setdefault(kind, message)


def say_doubts() -> None:
    for message in filter(None, DOUBTS.values()):
        warn(message)
    DOUBTS.update(dict.fromkeys(DOUBTS, ""))


def warn_if(condition: object, message: str, accelerator: Accelerator) -> None:
    if condition and accelerator.is_main_process:
        warn(message)


def check_task(args: Args) -> None:
    require_range(args, 1, math.inf, "task.query_length task.response_length")
    require_range(args, 0, math.inf, "task.temperature", open_below=True)


def require_writable(folder: Path, fix: str) -> None:
    with explained(f"write to {folder}", fix):
        nearest = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"{nearest} is not a folder that you can write to; {fix}")


SUBFOLDERS = {"adapter", "critic", "ema", "additional_chat_templates"}  # that a saved model may have
FORMAT_1_FILES = (  # later formats list theirs
    r"((adapter_|generation_|tokenizer_)?config|tokenizer|special_tokens_map|added_tokens|vocab|offset)\.json|merges\.txt|"
    r"(model(-\d+-of-\d+)?|adapter_model|value_head)\.safetensors(\.index\.json)?|tokenizer\.model|\w+\.jinja"
)
INPUT_FLAGS = r"(base|reference)_model|.*dataset|labels\.source|\w*rewards\.(trained_model|function)|critic\.model"


def check_save_path(path: Path, overwrite: bool, resume: bool = False) -> None:
    fix = "choose another --save_path"
    require_writable(path, fix)
    require_writable(path.resolve().parent, fix)
    require(path.resolve() != Path.cwd(), f"{path} is the working folder; {fix}")
    if any(path.glob("*")) and not resume:  # `Checkpoints` sees whose model it is
        require_own(path, f"move that out, or {fix}")
        require(overwrite, f"{path} already exists; {fix}, or pass --overwrite")


def require_own(folder: Path, fix: str) -> None:
    """A folder is replaced only if it holds nothing but what this trainer saved there."""
    record = training_record(folder)
    marks = record.keys() & {"ppo", "labels", "epochs", "beta"}  # these flags tell the trainers apart
    is_ours = "world_size" in record and marks <= vars(Args()).keys()
    for name, size in listing(folder):
        is_usual = Path(name).name in SUBFOLDERS or re.fullmatch(FORMAT_1_FILES, Path(name).name)
        is_listed = record["files"].get(name) == size if "files" in record else is_usual
        stranger = f"{folder} already exists and holds {name}, which is not as this trainer saved it"
        require(is_ours and (is_listed or name == "training.json"), f"{stranger}; {fix}")


def listed(names: str | Sequence[str] | None) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or []


def check_apart(args: Args) -> None:
    """No input may lie in what the run replaces, itself or through a link."""
    outputs = [path for path in (Path(args.save_path).resolve(), checkpoint_folder(args)) if any(path.glob("*"))]
    for flag, names in flatten(asdict(args)):
        for name in filter(None, listed(names)) if re.fullmatch(INPUT_FLAGS, flag) and outputs else []:
            with explained(f"look at {name}", f"check --{flag}"):
                paths = [path.resolve() for path in (Path(name), *filter(Path.is_file, Path(name).glob("*")))]
            is_inside = any(path.is_relative_to(output) for path in paths for output in outputs)
            require(not is_inside, f"saving to {args.save_path} would replace --{flag}; choose another --save_path")


def check_version(record: dict[str, Any], path: Path | str) -> None:
    found, known = record.get("format_version", 1), 1 if Path(path).name == "prepared.json" else FORMAT_VERSION
    require(found <= known, f"{path} is in a newer format ({found}, not {known}); upgrade the script")


def context_length(config: PreTrainedConfig) -> int:
    """Sparse attention picks some of a longer text's tokens, and picks others in a batch, so its budget counts too."""
    sizes = vars(text := config.get_text_config())
    limits = [sizes.get(name) for name in ("index_topk", "indexer_budget", "keep_window_size")]
    limits += [sizes.get("index_topk_blocks", 0) * sizes.get("index_block_size", 0)]
    limits += [getattr(text, "max_position_embeddings", None)]
    return min((limit for limit in limits if limit and limit > 0), default=sys.maxsize)


def require_fit(config: PreTrainedConfig, length: int, what: str, fix: str) -> None:
    limit = context_length(config)
    require(length <= limit, f"{what} takes {length} tokens, but {config.name_or_path} allows {limit}; {fix}")


def padded_logprobs(lm: PreTrainedModel, prompts: Tensor, responses: Tensor) -> Tensor:
    """From a pass like that of `summed_loss`. [B, Q], [B, T] -> [B, T]."""
    logits = lm(**model_inputs(torch.cat([prompts, responses], dim=1)), use_cache=False).logits
    return pick(logits[:, prompts.shape[1] - 1 : -1].log_softmax(-1), responses)


def check_sizes(args: Args) -> None:
    check_task(args)
    check_steps(args)
    require_range(args, 1, math.inf, "epochs local_eval_samples")


# Copied from train_reward_accelerate.py: check_steps
def check_steps(args: Args) -> None:
    require_range(args, 1, math.inf, "local_batch_size gradient_accumulation_steps max_length")
    require_range(args, 0, math.inf, "lr")
    require_range(args, 0, math.inf, "eps", open_below=True)
    size, parts = args.local_batch_size, args.gradient_accumulation_steps
    uneven = f"--gradient_accumulation_steps {parts} does not divide --local_batch_size {size}"
    require(size % parts == 0, f"{uneven}; change one of them")


# ---- Plumbing: reading data

# Copied from train_policy_accelerate.py: Rows to with_lengths
Rows = Sequence[tuple[str, dict[str, Any]]]  # each object, after the place that an error should name
MAX_FILE_BYTES = 2**30  # of a file that is read whole
MAX_LINE_BYTES = 2**26
DATA_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".gz", ".parquet")
CONVERT = "or convert it with `python -m lm_human_preference_details.prepare_data SOURCE --output_dir DIR`"


class Lazy(Sequence[Any]):
    """[make(key) for key in keys], with an item made each time it is asked for, so that they need not fit in memory."""

    def __init__(self, make: Callable[[Any], Any], keys: Sequence[Any], checksum: int = 0) -> None:
        self.make, self.keys = make, keys
        self.checksum = checksum  # of the whole source, by which a resumed run knows it

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Any]:
        return map(self.make, self.keys)

    def __getitem__(self, index: Any) -> Any:
        keys = self.keys[index]
        return Lazy(self.make, keys, self.checksum) if isinstance(index, slice) else self.make(keys)


def checked(make: Callable[[str, dict[str, Any]], Any], rows: Rows) -> Lazy:
    """Each row is made once now, so that a bad one stops the run at its start."""
    items = Lazy(lambda pair: make(*pair), rows)
    for item in tqdm(items, desc="checking the data", unit="row", leave=False, delay=10):
        items.checksum = zlib.crc32(ascii(item).encode(), items.checksum)
    return items


def is_hub_id(name: str) -> bool:
    """Whether a name is worth asking the Hub for, rather than a path or a mistyped one."""
    shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not name.endswith((*DATA_SUFFIXES, ".pt", ".bin"))
    return bool(shaped) and not Path(name).exists() and Path(name).parts[0] not in ("data", "models")


def load_hub_dataset(flag: str, held_out: bool = False, **source: str) -> Any:
    import datasets  # slow to import, and local files do without it

    origin, texts = source.get("data_files", source["path"]), source.pop("features", "").split()
    features = datasets.Features({name: datasets.Value("string") for name in texts}) or None
    with explained(f"find {origin} on disk or on the Hub", f"check {flag} and the connection"):
        splits = datasets.load_dataset(**source, features=features)
    wanted = ("validation", "test") if held_out else ("train",)
    found = [splits[name] for name in wanted if len(splits.get(name, []))]
    require(found, f"{origin} has no {' or '.join(wanted)} rows; check {flag}")
    return found[0]


def find_file(name: str, layout: str, held_out: bool) -> Path:
    """A file itself, or the one of this layout and side in a folder from prepare_data.py."""
    if not name or not Path(name).is_dir():
        return Path(name)
    if Path(name, "prepared.json").exists():
        load_record(Path(name, "prepared.json"))  # a newer format is refused
    sides = [side for side in (("valid", "test") if held_out else ("train",)) if Path(name, side).is_dir()]
    if held_out and Path(name, "train").is_dir():
        sides.append("test")  # never the training side
    return Path(name, *sides[:1], f"{layout}.jsonl")


def held_out_name(eval_dataset: str | None, dataset: str, layout: str) -> str:
    """Unless the flag says otherwise, a prepared folder brings its own held-out side."""
    if eval_dataset is not None:
        return eval_dataset
    return dataset if Path(dataset, "train").is_dir() and find_file(dataset, layout, True).is_file() else ""


def read_rows(name: str, layout: str, flag: str, held_out: bool = False) -> Rows:
    """The rows of a Hub dataset, a file or a prepared folder."""
    if is_hub_id(name):
        dataset = load_hub_dataset(flag, held_out, path=name)
        return Lazy(lambda index: (f"{name} row {index + 1}", dataset[index]), range(len(dataset)))
    path = find_file(name, layout, held_out)
    require(path.is_file(), f"there is no file {path}; check {flag}")
    with explained(f"read {path}", "check its permissions"), path.open("rb") as file:
        if file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
            return index_lines(path)
        require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is over the limit of 1 GiB; write JSON lines in UTF-8")
        return parse_rows(path.read_bytes(), str(path), layout, flag)


def index_lines(path: Path) -> Rows:
    """JSON lines in UTF-8 stay on disk. Memory holds each row's line number, start, size and checksum."""
    index, start = array("q"), 0
    file = path.open(encoding="latin-1", newline="")  # any line ending, and a character a byte

    def read(row: int) -> tuple[str, dict[str, Any]]:
        number, start, size, checksum = index[4 * row : 4 * row + 4]
        place, line = f"{path} line {number}", os.pread(file.fileno(), size, start)
        require(zlib.crc32(line) == checksum, f"{place} has changed since the run began; train on a copy")
        return place, as_row(parse_json(line.decode("utf-8-sig"), place), place)

    weakref.finalize(read, file.close)
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), ""), 1):
        place, line = f"{path} line {number}", text.encode("latin-1")
        require(len(line) <= MAX_LINE_BYTES, f"{place} is over the limit of 64 MiB; write one JSON object a line")
        with explained(f"read {place}", f"save it as JSON lines in UTF-8, {CONVERT}"):
            if (text := line.decode("utf-8-sig")).strip():
                as_row(parse_json(text, place), place)
                index.extend((number, start, len(line), zlib.crc32(line)))
        start += len(line)
    return Lazy(read, range(len(index) // 4))


def as_unicode(data: bytes) -> str:
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")


def parse_rows(data: bytes, path: str, layout: str, flag: str) -> Rows:
    """JSON lines or one JSON array, read whole."""
    with explained(f"read {path}", f"save it as JSON lines in UTF-8, {CONVERT}"):
        text = as_unicode(data)
    if text.lstrip().startswith("["):
        rows = [(f"{path} item {n}", row) for n, row in enumerate(parse_json(text, path), 1)]
    else:
        lines = ((f"{path} line {n}", line) for n, line in enumerate(io.StringIO(text, newline=None), 1))
        rows = [(place, parse_json(line, place)) for place, line in lines if line.strip()]
    require(rows, f"{path} is empty; give {flag} a file of {layout}")
    return [(place, as_row(row, place)) for place, row in rows]


def parse_json(text: str, place: str) -> Any:
    with explained(f"read {place} as JSON", f"write one JSON object a line, {CONVERT}"):
        return json.loads(text)


def as_row(value: Any, place: str) -> dict[str, Any]:
    require(isinstance(value, dict), f"{place} is not a JSON object; write one object a line, {CONVERT}")
    return value


def require_text(value: Any, place: str) -> str:
    if not isinstance(value, str):
        shown = json.dumps(value, default=str)[:40]
        raise InputError(f"{place} has {shown} where text belongs; write a string, {CONVERT}")
    require(not re.search("[\ud800-\udfff]", value), f"{place} has half of a Unicode surrogate pair; remove it")
    return value


def query_column(columns: Iterable[str], place: str) -> str:
    known = [column for column in ("query", "prompt", "text") if column in columns]
    require(known, f"{place} has an unknown layout, with fields {list(columns)}; name one `query`, {CONVERT}")
    return known[0]


def query_text(row: dict[str, Any], place: str, tokenizer: Tokenizer) -> str:
    """A row that came from a conversation gives a `Query`."""
    text, messages = require_text(row[query_column(row, place)], place), row.get("messages")
    if messages and "query" in row and not getattr(tokenizer, "in_format_1", False):
        is_sound = isinstance(messages, list) and all(
            isinstance(turn, dict) and type(turn.get("role")) is type(turn.get("content")) is str for turn in messages
        )
        if is_sound and messages[-1]["role"] != "assistant":
            for turn in messages if tokenizer.chat_template else turns_of(text):
                users_text(turn["content"], place, tokenizer, turn["role"])
            return conversation(text or messages[-1]["content"], messages, place)
        odd = f"{place} has `messages` that are not the {{role, content}} turns before the response"
        require(is_sound or not tokenizer.chat_template, f"{odd}; mend them, {CONVERT}")
        doubt("messages", f"{odd}, so its `query` is read; end them with the user's turn")
    if in_turns(tokenizer) and re.match(r"\s*(System|Human):.*\nAssistant:\s*$", text, re.S):
        fix = "lmhp-prepare gives it `messages`"
        doubt("transcript", f"{place} is a transcript, which the template reads as one turn; {fix}")
    return users_text(without_template(tokenizer, text, place), place, tokenizer)


def users_text(value: Any, place: str, tokenizer: Tokenizer, role: str = "user") -> str:
    text = require_text(value, place)
    for token in shielded(tokenizer, text, role).split(SEAM)[1:2]:
        found = f"{place} spells the special token {token:.40}, which here and in any other row is read as plain text"
        doubt("special", f"{found}; if you trust the data, pass --task.trust_special_tokens")
    return text


def with_lengths(task: Any, name: str, layout: str, config: Any, tokenizer: Tokenizer, held_out: bool = False) -> Any:
    """Q holds the longest query that there is room for. T is twice what 95% of references take: models write more."""
    if not task.lengths_from_data or type(task.query_length) is type(task.response_length) is int:
        return task
    is_rows = name not in ("books", "tldr", "tldr_part", "cnndm", "dummy") or Path(name).exists()
    require(is_rows, f"no lengths are measured on {name}; give --task.query_length and --task.response_length")
    prompt = functools.partial(as_prompt, tokenizer, prefix=task.query_prefix, suffix=task.query_suffix)
    frame, queries, references = len(prompt([])), [1], []
    for place, row in read_rows(name, layout, "--task.query_dataset" if layout == "queries" else "--dataset", held_out):
        text = query_text(row, place, tokenizer)
        queries += len(prompt(text)) - frame, len(encode(tokenizer, text)) * (not hasattr(text, "messages"))
        texts = row.get("responses") or [row.get("reference", row.get("response", row.get("chosen")))]
        references += [len(encode(tokenizer, require_text(text, place))) + 1 for text in texts if text]
    room, length = context_length(config) - frame - 2, task.response_length
    if type(length) is not int:  # a default, and so of a type such as `Published`
        length = min(2 * max(math.ceil(np.quantile(references, 0.95)), 16) if references else length, room // 2)
    longest = max(min(max(queries), room - length, 4096), 1)
    longest = task.query_length if type(task.query_length) is int else longest
    if os.environ.get("RANK", "0") == "0":
        print(f"Lengths: queries of up to {longest} tokens, and responses of up to {length}.")
    return replace(task, query_length=int(longest), response_length=int(length))


# Copied from train_reward_accelerate.py: cut_to_fit to response_text
def cut_to_fit(query: list[int], responses: list[list[int]], room: int) -> tuple[list[int], list[list[int]]]:
    """Keep the query's end, in half of the room if it needs that, and the responses from just before they differ."""
    longest = max(map(len, responses))
    kept = min(len(query), max(room - longest, room // 2))
    room -= kept
    shared = len(os.path.commonprefix(responses)) if len(responses) > 1 else 0
    start = max(min(longest - room, shared - max(room // 4, 1)), 0)
    return query[len(query) - kept :], [response[start : start + room] for response in responses]


def fit(
    query: list[int], responses: list[list[int]], prompt: Callable[[list[int]], list[int]], limit: int
) -> tuple[list[int], list[list[int]]]:
    """The query and responses, cut until the prompt and any one response take `limit` tokens at most."""
    room = limit - len(prompt([]))
    while True:  # a chat template may tokenise the same words a little differently
        require(room >= 4, f"{limit} tokens leave no room for text; raise --max_length")
        kept, parts = cut_to_fit(query, responses, room)
        if len(prompt(kept)) + max(map(len, parts)) <= limit:
            return kept, parts
        room -= 1


def max_length(args: Args, config: PreTrainedConfig) -> int:
    require_fit(config, args.max_length or 0, "--max_length", "lower it")
    return args.max_length or context_length(config)


class Cuts:
    """Counts what cutting does to the rows of a source, and keeps the first few places of each kind."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.places: dict[str, list[str]] = {}

    def note(self, place: str, kind: str, happened: bool) -> None:
        if happened:
            self.counts[kind] += 1
            self.places[kind] = list(dict.fromkeys([*self.places.get(kind, []), place]))[:3]

    def report(self) -> None:
        for kind, count in self.counts.items():
            PartialState().print(printable(f"{count} {kind}: {', '.join(self.places[kind])}") + ", ..." * (count > 3))


def response_text(value: Any, query: str, place: str, tokenizer: Tokenizer, cuts: Cuts) -> str:
    """As written, except that a chat template does the work of the space that parts it from its query."""
    text = users_text(value, place, tokenizer, "assistant")
    is_glued = bool(query[-1:].strip()) and text[:1].isalpha() and not tokenizer.chat_template
    repeats = bool(query) and text.startswith(query)
    cuts.note(place, "response(s) repeat their query (prepare_data.py mends that)", repeats)
    cuts.note(place, "response(s) follow their query with no space (prepare_data.py mends that)", is_glued)
    return text.removeprefix(" ") if tokenizer.chat_template else text


def as_turn(tokenizer: Tokenizer, response: str) -> list[int]:
    """The tokens that follow the assistant's cue, up to the one that ends its turn.

    They are the template's own. But some cues open a think block, which a finished turn then lacks or has twice.
    """
    cue, (*_, closing) = chat_frame(tokenizer, 1)[-1], chat_frame(tokenizer, 2)
    thought, closed, answer = response.rpartition("</think>")
    thought, answer = thought.strip().removeprefix("<think>").strip(), answer.lstrip() if closed else answer
    if "</think>" in cue:
        thought, response = "", answer
    turn = render_chat(tokenizer, "\0", response, shield=True).partition("\0")[2]
    is_paired = "think>" not in cue or (turn.count("<think>") <= 1 and turn.count("</think>") == 1)
    if not (turn.startswith(cue) and is_paired and thought in turn.replace(SEAM, "")):
        if "<think>" in cue and "</think>" not in cue:
            response = f"{thought}\n</think>\n\n{answer.removeprefix('<think>')}"
        turn = cue + shielded(tokenizer, response, "assistant") + closing
    ids = following(functools.partial(template_ids, tokenizer), f"a{cue}", turn.removeprefix(cue))
    first = max(len(ids) - len(template_ids(tokenizer, closing)), 0)  # a trusted response may hold such a token itself
    ends = [index for index, token in enumerate(ids) if index >= first and token in end_ids(tokenizer)]
    return ids[: ends[0] + 1] if ends else [*ids, find_eos(tokenizer)]


def assistants_tokens(tokenizer: Tokenizer, query: str, prompt: Callable[[str], list[int]]) -> list[int]:
    """The prompt, with PAD for all but the assistant's earlier turns. A turn is what changes with its content."""
    ids, turns = prompt(query), turns_of(query)
    targets = [PAD] * len(ids)
    for index in (index for index, turn in enumerate(turns) if turn["role"] == "assistant"):
        other = prompt(conversation(query, [*turns[:index], turns[index] | {"content": "\0"}, *turns[index + 1 :]]))
        start, stop = (len(os.path.commonprefix(pair)) for pair in ([ids, other], [ids[::-1], other[::-1]]))
        stop = len(ids) - stop
        stop += next((n for n, token in enumerate(ids[stop : stop + 3], 1) if token in end_ids(tokenizer)), 0)
        targets[start:stop] = ids[start:stop]
    return targets


def load_demonstrations(
    args: Args, tokenizer: Tokenizer, config: PreTrainedConfig, accelerator: Accelerator
) -> tuple[Sequence[Demonstration], Sequence[Demonstration]]:
    """Those to train on, and those held out."""
    task, eos, limit = args.task, find_eos(tokenizer), max_length(args, config)
    prompt = functools.partial(as_prompt, tokenizer, prefix=task.query_prefix, suffix=task.query_suffix)

    def in_text(asked: str, answer: str, room: int) -> tuple[list[int], list[int], bool, bool]:
        """A prompt of at most `room` tokens, its response, and whether each was cut."""
        query = encode(tokenizer, asked)
        response = [*encode_response(tokenizer, answer, asked + unescape(task.query_suffix)), eos]
        kept, (part,) = fit(query[-task.query_length :], [response], prompt, limit)
        kept = kept[max(len(kept) - max(room - len(prompt([])), 1), 0) :]
        ids = prompt(kept)
        targets = ids if args.learn_from == "all" else [PAD] * len(ids)
        return Ids(ids, targets=targets), part, kept != query, part != response

    def in_chat(asked: str, answer: str, room: int) -> tuple[list[int], list[int], bool, bool]:
        """Likewise, under a chat template."""
        kept, query = asked, encode(tokenizer, asked)
        if isinstance(asked, Query):
            kept = cut_turns(tokenizer, asked, task)
        elif len(query) > task.query_length:
            kept = decode(tokenizer, query[-task.query_length :])
        turn = functools.cache(functools.partial(as_turn, tokenizer))
        kept, (part,) = fit_turns(kept, [answer], lambda it, text: prompt(it) + turn(text), limit, "raise --max_length")
        kept, _ = fit_turns(kept, [""], lambda it, _: prompt(it), room, "lower --task.response_length")
        ids, response = prompt(kept), turn(part)
        if part != answer:  # B4: it must not learn to stop there
            response = response[: len(os.path.commonprefix([response[:-1], turn(answer)]))]
        targets = [PAD] * len(ids) if args.learn_from == "response" else ids
        targets = assistants_tokens(tokenizer, kept, prompt) if args.learn_from == "assistant" else targets
        return Ids(ids, targets=targets), response, kept is not asked, part != answer

    def read(name: str, flag: str, held_out: bool) -> Sequence[Demonstration]:
        cuts = Cuts()

        def demonstration(place: str, row: dict[str, Any]) -> Demonstration:
            asked = query_text(row, place, tokenizer)
            fields = [field for field in ("response", "completion", "reference") if field in row]
            require(fields, f"{place} has an unknown layout, with fields {list(row)}; name one `response`, {CONVERT}")
            is_turned_down = fields[0] == "completion" and row.get("label", row.get("kto_tag")) is False  # as in KTO
            require(not is_turned_down, f"{place} is labelled as a bad answer; leave such rows out, {CONVERT}")
            answer = response_text(row[fields[0]], asked, place, tokenizer, cuts)
            room = context_length(config) - task.response_length if held_out else sys.maxsize  # to sample in
            ids, response, lost_start, lost_end = (in_chat if in_turns(tokenizer) else in_text)(asked, answer, room)
            require_fit(config, len(ids) + task.response_length * held_out, place, "lower --task.response_length")
            require(ids, f"{place} has an empty query; fill it in, or give a --task.query_prefix")
            cuts.note(place, "row(s) lost the start of their query", lost_start)
            cuts.note(place, f"row(s) lost the end of their response, and its EOS, at {limit} tokens", lost_end)
            is_mute = in_turns(tokenizer) and "</think>" in answer and "</think>" in chat_frame(tokenizer, 1)[-1]
            cuts.note(place, "row(s) lost their reasoning, since the cue has closed the think block", is_mute)
            is_edited = is_mute or lost_start or lost_end or task.query_prefix or task.query_suffix
            if in_turns(tokenizer) and not is_edited:
                whole = as_chat(tokenizer, asked, answer)
                kind = "row(s) go on from the assistant's cue, as in use, where the template's finished turn differs"
                cuts.note(place, kind, whole[: len(ids + response) - 1] != (ids + response)[:-1])
            return Demonstration(ids, response)

        demonstrations = checked(demonstration, read_rows(name, "demonstrations", flag, held_out))
        accelerator.print(f"{len(demonstrations)} demonstrations {'held out' if held_out else 'to train on'}.")
        cuts.report()
        return demonstrations

    demonstrations = read(args.dataset, "--dataset", False)
    batch_size = args.local_batch_size * accelerator.num_processes
    too_few = f"{args.dataset} has {len(demonstrations)} rows, under a batch of {batch_size}"
    require(len(demonstrations) >= batch_size, f"{too_few}; lower --local_batch_size")
    name = held_out_name(args.eval_dataset, args.dataset, "demonstrations")
    return demonstrations, read(name, "--eval_dataset", True) if name else []


# ---- Plumbing: text and tokens


# Copied from train_policy_accelerate.py: encode to unescape
def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """The text alone, with no BOS or EOS. Text that spells a special token stays text, unless it is trusted."""
    split = not getattr(tokenizer, "trusts_text", False)
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=split, verbose=False)


class Ids(list[int]):
    """Tokens, with what they cannot tell by themselves, such as the `text` that they stand for."""

    def __init__(self, ids: Iterable[int], **more: Any) -> None:
        super().__init__(ids)
        vars(self).update(more)


def text_of(tokenizer: Tokenizer, ids: list[int] | str) -> str:
    return ids if isinstance(ids, str) else getattr(ids, "text", None) or decode(tokenizer, ids)


def following(to_ids: Callable[[str], list[int]], before: str, text: str) -> list[int]:
    """The ids of a text that goes on from another. SentencePiece would start it with a space if it stood alone."""
    start, both = to_ids(before) if before else [], to_ids(before + text)
    return both[len(start) :] if both[: len(start)] == start else to_ids(text)


def encode_response(tokenizer: Tokenizer, text: str, query: str) -> list[int]:
    is_alone = tokenizer.chat_template or getattr(tokenizer, "in_format_1", False)
    return Ids(following(functools.partial(encode, tokenizer), "" if is_alone else query[-32:], text), text=text)


def decode(tokenizer: Tokenizer, ids: Iterable[int]) -> str:
    return str(tokenizer.decode([token for token in ids if token != PAD], clean_up_tokenization_spaces=False))


def decode_response(tokenizer: Tokenizer, ids: Iterable[int]) -> str:
    """Outside a chat it goes on from its query, so it keeps the first space, which SentencePiece would drop."""
    word = [] if tokenizer.chat_template else encode(tokenizer, "a")
    return decode(tokenizer, [*word, *ids]).removeprefix(decode(tokenizer, word))


def response_texts(tokenizer: Tokenizer, responses: Tensor, ends: Ends) -> list[str]:
    """What they say, without the end token or what a template puts before that. [B, T] -> B texts."""
    closing = template_ids(tokenizer, chat_frame(tokenizer, 2)[-1]) if in_turns(tokenizer) and ends is not None else []
    lead = decode(tokenizer, itertools.takewhile(lambda token: token not in end_ids(tokenizer), closing))
    rows = zip(unpadded(responses.masked_fill(stops := is_end(responses, ends), PAD)), stops.any(1), strict=True)
    return [decode_response(tokenizer, row).removesuffix(lead if has_ended else "") for row, has_ended in rows]


def unpadded(ids: Tensor) -> list[list[int]]:
    return [[token for token in row if token != PAD] for row in ids.tolist()]


def find_eos(tokenizer: Tokenizer) -> int:
    name = tokenizer.name_or_path
    require(tokenizer.eos_token_id is not None, f"{name} has no EOS token to end a response; set one in its tokenizer")
    return tokenizer.eos_token_id


def end_ids(tokenizer: Tokenizer) -> list[int]:
    """Every token at which a response stops. See `find_ends`."""
    return getattr(tokenizer, "ends", None) or [find_eos(tokenizer)]


Messages = list[dict[str, Any]]
SEAM = "\udfff"  # stands round a user's text in which special tokens are to be split. No text that we accept holds it.


class Query(str):
    """A row's `query`, with the `messages` that a chat template reads in its place."""

    messages: Messages
    place: str

    def __repr__(self) -> str:  # for the data's checksum
        return repr((str(self), self.messages))


def conversation(text: str, messages: Messages, place: str = "") -> Query:
    query = Query(text)
    query.messages, query.place = messages, place or getattr(text, "place", "a query")
    return query


def turns_of(query: str) -> Messages:
    return getattr(query, "messages", None) or [{"role": "user", "content": str(query)}]


def in_turns(tokenizer: Tokenizer) -> bool:
    """Whether responses too go through a chat template. In a run of format 1, only queries do."""
    return bool(tokenizer.chat_template) and not getattr(tokenizer, "in_format_1", False)


@functools.lru_cache(4)
def special_tokens(tokenizer: Tokenizer) -> re.Pattern[str]:
    tokens = (re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special)
    return re.compile("|".join(tokens) or "(?!)")


def shielded(tokenizer: Tokenizer, text: str, role: str) -> str:
    """With seams round each special token that it spells. Think marks are the assistant's to write."""
    if getattr(tokenizer, "trusts_text", False) or not special_tokens(tokenizer).search(text):
        return text
    if getattr(tokenizer, "in_format_1", False):
        return f"{SEAM}{text}{SEAM}"
    marks = ("<think>", "</think>") if role == "assistant" and "think>" in str(tokenizer.chat_template) else ()
    return special_tokens(tokenizer).sub(lambda found: found[0] if found[0] in marks else SEAM + found[0] + SEAM, text)


def template_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    ids: list[int] = []
    for index, part in enumerate(text.split(SEAM)):
        options = {"add_special_tokens": False, "split_special_tokens": index % 2 == 1, "verbose": False}
        ids += following(functools.partial(tokenizer.encode, **options), "\n" * (index > 0), part)
    return ids


def render_chat(tokenizer: Tokenizer, *turns: str, shield: bool = False) -> str:
    """A query, and then the assistant's and the user's turns by turns. After the user's comes the assistant's cue."""
    later = zip(itertools.cycle(("assistant", "user")), turns[1:], strict=False)
    messages = turns_of(turns[0]) + [{"role": role, "content": text} for role, text in later]
    if shield:
        messages = [turn | {"content": shielded(tokenizer, turn["content"], turn["role"])} for turn in messages]
    what = f"apply the chat template of {tokenizer.name_or_path} to {getattr(turns[0], 'place', 'a query')}"
    with explained(what, "mend its turns, or pass --task.no_chat_template"):
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=len(turns) % 2 > 0))


def chat_frame(tokenizer: Tokenizer, turns: int) -> list[str]:
    """The template's own text: before, between and after so many turns."""
    return render_chat(tokenizer, *["\0"] * turns).split("\0")


def as_chat(tokenizer: Tokenizer, *turns: str) -> list[int]:
    """The ids that `apply_chat_template` gives, except that a turn which spells a special token stays text."""
    return template_ids(tokenizer, render_chat(tokenizer, *turns, shield=True))


def without_template(tokenizer: Tokenizer, query: str, place: str) -> str:
    """A query or a whole dialogue that is already in the chat template leaves it, so that that is applied once."""
    head, *_, tail = chat_frame(tokenizer, 1) if tokenizer.chat_template else ("", "")
    has_head = head.strip() and query.startswith(head) and query.endswith(tail)
    if not (has_head or (tail.strip() and query.rstrip().endswith(tail.strip()))):
        return query
    for opening in ([], ["system"]):
        roles = [*opening, "user", "assistant", "user"] if in_turns(tokenizer) else ["user"]
        with contextlib.suppress(InputError):  # not every template has a place for a system message
            blank = conversation("", [{"role": role, "content": "\0"} for role in roles])
            head, *between, tail = render_chat(tokenizer, blank).split("\0")
            seams = "|".join(map(re.escape, between)) or "(?!)"
            texts = re.split(seams, query.removeprefix(head).removesuffix(tail))
            speakers = itertools.chain(roles[:-3], itertools.cycle(("user", "assistant")))
            turns = [{"role": role, "content": text} for role, text in zip(speakers, texts, strict=False)]
            if render_chat(tokenizer, found := conversation("\n\n".join(texts), turns, place)) == query:
                return found if len(texts) > 1 else texts[0]
    raise InputError(f"{place} already has a chat template round it, but not this model's own; give it as `messages`")


def fit_turns(
    query: str, responses: list[str], to_ids: Callable[[str, str], list[int]], limit: int, fix: str
) -> tuple[str, list[str]]:
    """Cut until `to_ids(query, response)` fits. The oldest turns go first, whole, and system messages never.

    Then whichever is longer loses words: the last turn at its start, or the responses at their end.
    """
    words = re.compile(r"\S{1,30}\s*|\s+").findall  # some scripts have no spaces
    while (size := max(len(to_ids(query, text)) for text in responses)) > limit:
        turns = turns_of(query)
        spoken = [index for index, turn in enumerate(turns) if turn["role"] != "system"]
        start = next((index for index in spoken[1:] if turns[index]["role"] == "user"), 0)
        asked, longest = words(turns[-1]["content"]), max(len(words(text)) for text in responses)
        if start:
            query = conversation(query, [turn for n, turn in enumerate(turns) if n >= start or n not in spoken])
        elif len(asked) > max(longest, 1):
            query = conversation(query, [*turns[:-1], turns[-1] | {"content": "".join(asked[len(asked) // 32 + 1 :])}])
        else:
            floor = f"takes {size} tokens with only its system message and last word, but {limit} are allowed"
            require(longest > 1, f"{getattr(query, 'place', 'a query')} {floor}; {fix}")
            kept = longest * 31 // 32
            responses = ["".join(words(it)[:kept]).rstrip() if words(it)[kept:] else it for it in responses]
    return query, responses


def bos_ids(tokenizer: Tokenizer) -> list[int]:
    """The ids that stock use puts before a text: BOS for OPT, Llama and Gemma, and none for GPT-2."""
    ids = tokenizer.encode("a")
    return ids[: ids.index(encode(tokenizer, "a")[0])]


def as_prompt(tokenizer: Tokenizer, query: list[int] | str, prefix: str = "", suffix: str = "") -> list[int]:
    """A3: the query between its prefix and suffix, after one BOS or in the chat template, as stock use has it."""
    prefix, suffix = unescape(prefix), unescape(suffix)
    if tokenizer.chat_template:
        *earlier, last = turns_of(text := text_of(tokenizer, query))
        return as_chat(tokenizer, conversation(text, [*earlier, last | {"content": prefix + last["content"] + suffix}]))
    ids = encode(tokenizer, prefix) + (encode(tokenizer, query) if isinstance(query, str) else query)
    ids += encode_response(tokenizer, suffix, decode(tokenizer, ids[-8:])) if suffix else []
    bos = bos_ids(tokenizer)
    return ids if ids[: len(bos)] == bos else bos + ids  # a query of 2019 may start with EOS, which is OPT's BOS


def cut_turns(tokenizer: Tokenizer, query: str, task: Any) -> str:
    """A conversation, cut so that its prompt is at most Q tokens longer than an empty query's."""

    def prompt(query: str, _: str = "") -> list[int]:
        return as_prompt(tokenizer, query, task.query_prefix, task.query_suffix)

    return fit_turns(query, [""], prompt, len(prompt("")) + task.query_length, "raise --task.query_length")[0]


def unescape(text: str) -> str:
    """Shells make a newline hard to type in a flag."""
    return text.replace("\\n", "\n")


# ---- Plumbing: loading and placing models


# Copied from train_policy_accelerate.py: centred_attention
def centred_attention(module: Any, query: Tensor, key: Tensor, *rest: Any, **options: Any) -> Any:
    """Fused attention with a true gradient. q, k and v are [B, heads, L, size].

    Pythia's keys share an offset that takes its logits to 1e5. The fused backward pass computes them again, rounded
    another way, and so finds other probabilities. Softmax is blind to an offset, so we take it out.
    """
    if query.shape[2] > 1 or torch.is_grad_enabled():  # sampling should not copy the cache for each token
        key = key - key[:, :, :1].detach()
    return transformers.AttentionInterface()["sdpa"](module, query, key, *rest, **options)


# Copied from train_policy_accelerate.py: weight_files to seed_rank
def weight_files(name: str) -> list[Path]:
    """Those of a local folder that transformers would load."""
    return (sorted(Path(name).glob("*.safetensors")) or sorted(Path(name).glob("pytorch_model*.bin"))) if name else []


def is_format_1(name: str, config: PreTrainedConfig) -> bool:
    """Whether we saved it before models recorded `reads_bos`. An upload has no training.json, but has our card."""
    folder, card = Path(name).resolve(), b""
    with contextlib.suppress(OSError):
        card = Path(transformers.utils.cached_file(name, "README.md")).read_bytes()
    record = training_record(folder.parent if folder.name == "ema" else folder)
    return hasattr(config, "reward_model") or "world_size" in record or b"with `lm_human_preference_details`" in card


def open_pretrained(
    name: str,
    flag: str,
    trust_remote_code: bool,
    chat_template: bool = True,
    dropout: float | None = 0,
    bos: bool = True,
) -> tuple[PreTrainedConfig, Tokenizer]:
    """A model's config and tokenizer, which are enough to check the flags before any weights load."""
    if not is_hub_id(name):
        require(name and Path(name).is_dir(), f"there is no model folder {name}; check {flag}")
        require(weight_files(name), f"{name} has no weights; put its .safetensors or pytorch_model.bin files there")
        is_whole = Path(name, "config.json").exists() or not Path(name, "adapter_config.json").exists()
        require(is_whole, f"{name} holds only an adapter; give {flag} the merged model, which we save one folder up")
    with explained(f"open the model {name}", f"check {flag}; code that comes with a model needs --trust_remote_code"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    require(encode(tokenizer, "a"), f"{name} has no tokenizer; save one in the same folder")
    unused = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}  # text yields none
    needed = max({*tokenizer.get_vocab().values()} - unused | {tokenizer.eos_token_id or 0}) + 1
    size = getattr(config.get_text_config(), "vocab_size", needed)
    require(needed <= size, f"{name} has a tokenizer of {needed} ids but embeds {size}; save the model's own with it")
    if not chat_template:
        tokenizer.chat_template = None  # and so in the saved model, which makes the later stages do alike
    has_bos = bool(bos_ids(tokenizer))
    if not hasattr(config, "reads_bos"):
        config.reads_bos = has_bos and not is_format_1(name, config)
    config.reads_bos &= bos
    if has_bos and not config.reads_bos:
        tokenizer.add_bos_token = False  # in the saved model too, so that its stock ids are those that it trained on
        if not tokenizer.chat_template:  # which has its own way
            doubt(name, f"{name} is read without BOS, as it or this run began in format 1; to have BOS, train anew")
    # A8: some families apply dropout as a function, so only the config can switch it off in train mode.
    for key, value in flatten(config.to_dict()):
        *parts, key = key.split(".")
        part = functools.reduce(lambda outer, name: getattr(outer, name, None), parts, config)
        is_rate = re.search("dropout|pdrop|layerdrop", key) and type(value) in (int, float) and hasattr(part, key)
        if is_rate and dropout is not None and value != (rate := 0 if "layerdrop" in key else dropout):
            with explained(f"set {key} of {name}", "pass --dropout None"):
                setattr(part, key, float(rate))
    config.get_text_config().reads_bos = config.reads_bos  # some families train and save their text model alone
    return config, tokenizer


def is_classifier(config: PreTrainedConfig) -> bool:
    return "ForSequenceClassification" in str(config.architectures)


UNRELATED = "is no language model with the tokens of --base_model; give --reference_model the one that it came from"


def reads_ids(
    reader: PreTrainedConfig, its_tokenizer: Tokenizer, writer: PreTrainedConfig, tokenizer: Tokenizer
) -> bool:
    """Whether every id that the writer can give means the same to the reader."""
    shared = tokenizer.get_vocab().items() <= its_tokenizer.get_vocab().items()
    return shared and writer.get_text_config().vocab_size <= reader.get_text_config().vocab_size


def open_base(args: Args) -> tuple[PreTrainedConfig, Tokenizer]:
    options, is_new = (args.trust_remote_code, args.task.chat_template, args.dropout), run_format(args) > 1
    config, tokenizer = open_pretrained(args.base_model, "--base_model", *options, bos=is_new)
    tokenizer.in_format_1 = not is_new
    adopt_task(config, tokenizer, args.task)
    if in_turns(tokenizer) and not args.task.lengths_from_data:
        doubt("chat", f"{args.base_model} is a chat model, but the defaults are for plain text; try --task chat")
    if is_classifier(config) and not (hasattr(args, "labels") and config.num_labels == 1):
        doubt("head", f"{args.base_model} is a classifier, and this run drops its head; check --base_model")
    return config, tokenizer


def adopt_task(config: PreTrainedConfig, tokenizer: Tokenizer, task: Any) -> None:
    """Tell the tokenizer how this run reads text."""
    tokenizer.trusts_text, flag = task.trust_special_tokens, "--task.chat_template_kwargs"
    with explained(f"read {flag}", """write JSON such as '{"enable_thinking": false}'"""):
        arguments = json.loads(task.chat_template_kwargs or "{}").items()
    for name, value in arguments:  # as defaults in the template itself, so that a saved model has them in stock use
        template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        is_known = name.isidentifier() and name in re.findall(r"\w+", template)
        require(is_known, f"{config.name_or_path} has no chat template that reads `{name}`; check {flag}")
        default = f"{{% set {name} = {name} if {name} is defined and {name} is not none else {value!a} %}}\n"
        tokenizer.chat_template = template if template.startswith(default) else default + template
    if getattr(task, "stop_at_eos", True) and not getattr(tokenizer, "in_format_1", False):
        tokenizer.ends = find_ends(config, tokenizer)


def generation_config(config: PreTrainedConfig) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(config.name_or_path)
    except OSError:  # as stock loading does
        return transformers.GenerationConfig.from_model_config(config)


def find_ends(config: PreTrainedConfig, tokenizer: Tokenizer) -> list[int]:
    """Where stock's `generate` stops. If no finished response would stop it, then also at the token that closes one."""
    with explained(f"read the generation config of {config.name_or_path}", "mend its generation_config.json"):
        listed = generation_config(config).eos_token_id
    ends = [] if listed is None else np.atleast_1d(listed).tolist()
    closing = template_ids(tokenizer, chat_frame(tokenizer, 2)[-1]) if tokenizer.chat_template else []
    marks = [token for token in closing if special_tokens(tokenizer).fullmatch(decode(tokenizer, [token]))]
    marks = marks or [find_eos(tokenizer)]
    if not set(marks) & set(ends):
        found = f"stock `generate` runs past {decode(tokenizer, marks[:1])}, which closes a response"
        doubt(found, f"{found} of {config.name_or_path}; this run stops there, and so will a model that it saves")
        ends += marks[:1]
    return ends


def load_weights(
    auto_class: Any, config: PreTrainedConfig, trust_remote_code: bool, dtype: torch.dtype = torch.float32
) -> PreTrainedModel:
    """On the CPU and in this dtype, whatever the checkpoint holds. A .bin file can give tensors, and run no code."""
    # Left on, kernels from the Hub would run unasked on a GPU, and round the policy otherwise than its reference.
    name, options = config.name_or_path, {"trust_remote_code": trust_remote_code, "use_kernels": False}
    with explained(f"load the weights of {name}", "check that it is a whole model of the right kind"):
        model, report = auto_class.from_pretrained(
            name, config=config, dtype=dtype, weights_only=True, output_loading_info=True, **options
        )
    require(not report["missing_keys"], f"{name} lacks {sorted(report['missing_keys'])[:3]}; use a whole model")
    return fuse_gelu(model)


def fuse_gelu(model: PreTrainedModel) -> PreTrainedModel:
    for path, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):  # the same function in one operation, not eight
            model.set_submodule(path, nn.GELU("tanh"))
    return model


class InFloat32(torch.overrides.TorchFunctionMode):
    """Arithmetic in fp32 on weights in half precision, with a copy of only one of them at a time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(it: Any) -> Any:
            if (it.dtype if isinstance(it, Tensor) else it if isinstance(it, torch.dtype) else None) in HALVES:
                return it.float() if isinstance(it, Tensor) else torch.float32
            return it

        return func(*map(widen, args), **{name: widen(value) for name, value in (kwargs or {}).items()})


HALVES = torch.bfloat16, torch.float16


def require_stock(model: PreTrainedModel, stock: Callable[[], Tensor], paths: dict[str, Any]) -> None:
    """Each of our paths must give for a padded batch what stock transformers gives for its rows alone."""
    name, fix = f"{model.name_or_path} ({model.config.model_type})", "choose another model"
    allowed = 1e-3 * max(getattr(model.config.get_text_config(), "hidden_size", 0) / 64, 1)  # rounding grows with size
    with torch.no_grad(), torch.random.fork_rng([]), InFloat32() if model.dtype in HALVES else contextlib.nullcontext():
        try:
            expected = stock()
        except Exception as error:  # its kernels may need a GPU
            return warn(f"{name} does not run on the CPU ({first_line(error)}), so it is not compared with stock")
        for path, ours in paths.items():
            with explained(f"use {name} in {path}", fix):
                gap = (ours() - expected).abs().max().item()
            shifted = f"in {path}, a padded batch of {name} is off by {gap:.2g} from what stock gives each row alone"
            require(not gap > allowed, f"{shifted}; {fix}")


def probe_rows(model: PreTrainedModel, lengths: Iterable[int]) -> list[list[int]]:
    """Arbitrary tokens from the middle of the vocabulary, where special ones are rare."""
    config, rng = model.config.get_text_config(), np.random.default_rng(0)
    size = min(config.vocab_size, 20000)
    return [rng.integers(size // 3, size // 2 + 2, min(n, context_length(config) // 2)).tolist() for n in lengths]


def sampled_logprobs(lm: PreTrainedModel, prompts: Tensor, responses: Tensor) -> Tensor:
    """As `sample` finds them, where the rows that end are the last. [B, Q], [B, T] -> [B, T]."""
    ids, logprobs, cached = torch.cat([prompts, responses], dim=1), torch.zeros(responses.shape), 0
    cache: Any = None
    for slot, tokens in enumerate(unpadded(responses.T)):
        going, column = torch.arange(len(tokens)), prompts.shape[1] + slot
        if cached and len(going) < len(ids):
            keep_rows(lm, cache, going)
        logits, cache = next_logits(lm, ids[going, :column], cached, cache, ids.shape[1])
        logprobs[going, slot], cached = logits.log_softmax(-1)[going, tokens], column
    return logprobs


def check_logprobs(lm: PreTrainedModel, **paths: Callable[..., Tensor]) -> None:
    """A path takes the model, prompts [B, Q] and responses [B, T], and gives log-probs [B, T]."""
    *prompts, long, short = probe_rows(lm, (2, 7, 3, 2))
    responses = nn.utils.rnn.pad_sequence([torch.tensor(long), torch.tensor(short)], True, PAD)

    def alone(prompt: list[int], response: list[int]) -> Tensor:
        logprobs = lm(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        return F.pad(logprobs[range(len(response)), response], (0, len(long) - len(response)))

    ours = {name: functools.partial(path, lm, left_pad(prompts, lm.device), responses) for name, path in paths.items()}
    require_stock(lm, lambda: torch.stack(list(map(alone, prompts, (long, short)))), ours)


def check_scores(
    classifier: PreTrainedModel, score: Callable[[Tensor], Tensor], tokenizer: Tokenizer, read: Any = None
) -> None:
    """`score` takes ids [B, L]. `read` turns stock's logits into scores, if there is more to do than take the first."""
    end = tokenizer.encode("a")[len(bos_ids(tokenizer)) + len(encode(tokenizer, "a")) :]  # BART's head looks for it
    rows = [row + end for row in probe_rows(classifier, (3, 8))]

    def alone() -> Tensor:
        logits = torch.cat([classifier(torch.tensor([row])).logits for row in rows])
        return read(logits) if read else logits[:, 0]

    require_stock(classifier, alone, {"scoring": lambda: score(left_pad(rows, classifier.device))})


def choose_attention(model: PreTrainedModel, args: Args) -> None:
    """One whose gradient is true. Other families act on the name of theirs, so in fp32 they get the unfused kind."""
    if is_plain(model) and model.get_correct_attn_implementation(None) == "sdpa":
        transformers.AttentionInterface.register("centred", centred_attention)
        transformers.AttentionMaskInterface.register("centred", transformers.AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation("centred")
    elif DTYPES[args.dtype] == torch.float32:
        model.set_attn_implementation("eager")


def make_trainable(model: PreTrainedModel, args: Args, accelerator: Accelerator) -> None:
    """Give a model, loaded in its `trained_dtype`, the adapters, checkpointing and precision that the flags ask for."""
    choose_attention(model, args)
    if args.lora_rank:
        add_adapters(model, args)
    if model.config.get_text_config() is not model.config:  # ranks would wait for the gradient of an image encoder
        parts = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
        used = {weight for part in parts if part is not None for weight in part.parameters()}
        for weight in set(model.parameters()) - used:
            weight.requires_grad_(False)
    if args.gradient_checkpointing:  # C8. It is not re-entrant, so frozen embeddings do not cut the adapters off.
        model.activation_checkpointing_enable()
    if args.lora_rank or args.gradient_checkpointing:
        return_freed_memory()
    mix_precision(model, args, accelerator)


def return_freed_memory() -> None:
    """Short-lived tensors leave holes in glibc's heap, which can undo all that LoRA saves. This costs page faults."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-3, 2**20)  # M_MMAP_THRESHOLD: from this size on, a block bypasses the heap
        UNDO.callback(mallopt, -3, 2**25)  # where glibc's own adjustment of it ends


def place_trained(model: nn.Module, optimizer: Any, args: Args, accelerator: Accelerator) -> tuple[Any, Any]:
    """A29: from here on, gradients are averaged over the ranks."""
    if accelerator.distributed_type == DistributedType.NO and accelerator.device.type == "cpu":
        for module in model.modules():
            if isinstance(module, nn.Embedding):  # or each micro-batch clears a fresh [V, d] to fill a few rows
                module.sparse = True
    return accelerator.prepare(model, optimizer)


def load_checked(config: PreTrainedConfig, args: Args, accelerator: Accelerator, check: Callable[..., None]) -> Any:
    """The language model to train. `check` compares it with stock, on every rank that holds its weights."""
    read = weight_reader(args, accelerator)
    lm = read(AutoModelForCausalLM, config, args.trust_remote_code, trained_dtype(args))
    if read is not build_hollow:
        check(lm)
    return lm


def seed_rank(seed: int, rank: int) -> None:
    """A28: each rank samples and shuffles in its own way. New heads are drawn under rank 0's seed on every rank."""
    set_seed(seed + 100003 * rank)


# ---- Plumbing: optimiser steps


# Copied from train_policy_accelerate.py: Groups to check_saving
Groups = list[dict[str, Any]]  # of weights, each with its settings for Adam
LOSS_SCALE_WINDOW = 100  # C8: fp16's loss scale halves at an overflow, and doubles after so many steps without one


def weight_groups(model: nn.Module, lr: float, args: Args, prefix: str = "") -> Groups:
    """C3: adapters have their own rate. C4: biases and norms, whatever their names, have no decay."""
    adapters, groups = adapter_weights(model), defaultdict(list)
    norms = (module for module in model.modules() if isinstance(module, nn.LayerNorm | nn.RMSNorm | nn.GroupNorm))
    spared = {weight for norm in norms for weight in norm.parameters()}
    for weight in filter(attrgetter("requires_grad"), model.parameters()):
        decays = args.decay_all or (len(shape_of(weight)) > 1 and weight not in spared)  # others' norms are vectors
        name, rate = ("lora_lr", args.lora_lr) if weight in adapters else ("lr", lr)
        groups[prefix + name, rate, args.weight_decay * decays].append(weight)
    keys = "name", "peak_lr", "weight_decay", "network", "params"
    return [dict(zip(keys, (*settings, prefix, weights), strict=True)) for settings, weights in groups.items()]


class Learner:
    """Turns the losses of micro-batches into optimiser steps, with the schedule, clipping and fp16's loss scale."""

    average_name = ""  # the moment under which `read` finds a moving average; here it is a tensor of its own

    def __init__(self, model: nn.Module, groups: Groups, eps: float, args: Args, accelerator: Accelerator) -> None:
        self.model, self.args, self.accelerator = model.eval().to(accelerator.device), args, accelerator
        is_on = args.dtype == "fp16"
        self.scaler = torch.GradScaler(accelerator.device.type, 2**12, growth_interval=LOSS_SCALE_WINDOW, enabled=is_on)
        self.steps = self.skipped = 0  # so far; a skipped step counts in both
        self.rate_of = {weight: group["name"] for group in groups for weight in group["params"]}
        self.place(groups, eps)

    def place(self, groups: Groups, eps: float) -> None:
        self.adam = make_adam(groups, groups[0]["peak_lr"], eps, self.args)
        self.forward, self.optimizer = place_trained(self.model, self.adam, self.args, self.accelerator)
        self.groups = self.optimizer.param_groups

    def begin(self, update: int, updates: int, per_update: int = 1, resting: Sequence[str] = ()) -> None:
        """Start an update of so many steps. The weights at the `resting` rates get no gradient and take no step."""
        self.steps, self.resting = (update - 1) * per_update, resting
        self.resting_weights = [weight for weight, rate in self.rate_of.items() if rate in resting]
        self.schedule = updates * per_update, self.args.warmup_steps, self.args.scheduler, per_update
        self.norms: dict[str, Any] = {}

    def learn(self, compute: Callable[..., tuple[Tensor, Any]], *inputs: Any) -> Any:
        """One micro-batch: `compute(*inputs)` gives its loss and what to return. A minibatch's last takes the step."""
        for group in self.groups:
            group["lr"] = group["peak_lr"] * anneal(self.steps, *self.schedule) * (group["name"] not in self.resting)
        self.model.train()  # only here: sampling, scoring and checks never have dropout
        with contextlib.ExitStack() as stack:
            for weight in self.resting_weights:
                stack.callback(weight.requires_grad_(False).requires_grad_)
            result, is_last = self.accumulate(compute, *inputs)
        self.model.eval()
        if is_last:
            self.steps += 1
            self.step()
        return result

    def accumulate(self, compute: Callable[..., tuple[Tensor, Any]], *inputs: Any) -> tuple[Any, bool]:
        """Add a micro-batch's share to the gradients. Returns its result, and whether it is the minibatch's last."""
        with self.accelerator.accumulate(self.forward):
            with autocast(self.args, self.accelerator, keep_casts=False):
                loss, result = compute(*inputs)
            self.accelerator.backward(self.scaler.scale(loss.requires_grad_()))  # all of its weights may be resting
        return result, self.accelerator.sync_gradients

    def step(self) -> None:
        """C5: each network's gradient is clipped by itself. C8: if any overflows, all skip the step."""
        networks, limit = defaultdict(list), self.args.max_grad_norm
        for group in self.adam.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight.grad = weight.grad.to_dense()
                networks[group["network"]].append(weight)
        self.scaler.unscale_(self.adam)
        norms = {}
        if limit or self.scaler.is_enabled():
            norms = {name: clip_grad_norm_(weights, limit or math.inf) for name, weights in networks.items()}
        if self.scaler.is_enabled() and not math.isfinite(sum(norms.values())):
            self.skip()
        else:
            self.optimizer.step()
            self.norms = norms
        self.scaler.update()
        self.optimizer.zero_grad()

    def skip(self) -> None:
        self.skipped += 1
        hopeless = "fp16 gradients are not finite even at a loss scale of 1, so nothing is saved from them"
        require(self.scaler.get_scale() > 1, f"{hopeless}; pass --dtype bf16, which --allow_changes accepts")

    def metrics(self, stage: str) -> dict[str, float]:
        """Those of the update's last step. A network that trains only adapters gives their rate as its own."""
        found = {group["name"].replace("lora_", ""): group["lr"] for group in self.groups}
        found |= {group["name"]: group["lr"] for group in self.groups}
        found |= {f"{network}grad_norm": float(norm) for network, norm in self.norms.items()}
        if self.scaler.is_enabled():
            found |= {"loss_scale": self.scaler.get_scale(), "skipped_steps": self.skipped}
        return {f"{stage}/{name}": value for name, value in found.items()}

    def doubts(self) -> Iterator[tuple[str, str]]:
        """At the end of a run: why it may have learnt less than was meant."""
        if 2 * self.skipped > self.steps:
            fix = "train longer, or try --dtype bf16"
            yield "skipped", f"fp16 overflowed in {self.skipped} of {self.steps} steps; {fix}"
        if self.args.warmup_steps >= self.steps:
            yield "warm-up", f"the run's {self.steps} steps ended before the full rate; try fewer --warmup_steps"

    # The rest reaches the weights and Adam's state, wherever they are held. All ranks must make the same calls.

    def is_finite(self, weights: Iterable[Tensor]) -> bool:
        return all(weight.isfinite().all() for weight in weights)

    def moments(self, weight: Tensor) -> list[str]:
        """The names of what Adam keeps for it."""
        return list(self.adam.state.get(weight, {}))

    def read(self, weight: Tensor, moment: str = "") -> Tensor:
        """The whole of a weight, or of one of its moments."""
        return self.adam.state[weight][moment] if moment else weight.detach()

    def write(self, weight: Tensor, value: Tensor, moment: str = "") -> None:
        if moment:
            self.adam.state[weight][moment] = value.to(weight.device, copy=True)
        else:
            weight.detach().copy_(value)

    def collect(self, wanted: dict[Any, tuple[Any, str]]) -> dict[Any, Tensor]:
        """`read` of each, on the main rank's CPU. The other ranks keep nothing."""
        each = ((key, self.read(*source)) for key, source in wanted.items())
        return {key: tensor.cpu().contiguous() for key, tensor in each if self.accelerator.is_main_process}

    def make_whole(self, average: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        """End the training, and leave the main rank an ordinary model to save. Returns the moving average likewise."""
        return average or {}


# ---- Plumbing: DeepSpeed. ZeRO splits among the ranks the optimiser (stage 1), gradients (2) and weights (3).

NEEDS_LAUNCH = "needs a DeepSpeed launch; start with `accelerate launch --config_file deepspeed.yaml`, or drop it"
PATIENCE = timedelta(hours=2)  # how long the others wait while the main rank reads or writes
# C7, in weights: a tensor of up to 10,000 stays whole, and at most 30 million are gathered ahead or kept for reuse.
STAGE_3 = {
    "stage3_param_persistence_threshold": 10**4,
    "stage3_max_live_parameters": 3 * 10**7,
    "stage3_prefetch_bucket_size": 3 * 10**7,
}
Networks = dict[str, tuple[Sequence[nn.Module], "Args"]]  # by the prefix of their groups: the parts, and their flags
ENGINES: dict[nn.Module, Any] = {}  # the one that each module runs under


def check_zero_flags(flags: Any, stage: int | None, prefix: str = "") -> None:
    """`stage` is that of their model, or None without DeepSpeed."""
    for name in ("zero_stage", "offload_optimizer", "offload_param", "stay_sharded"):
        require(stage or not getattr(flags, name, None), f"--{prefix}{name} {NEEDS_LAUNCH}")
    fix = f"pass --{prefix}zero_stage 3, or drop --{prefix}offload_param and the launch's offload_param_device"
    require(stage == 3 or not flags.offload_param, f"DeepSpeed offloads weights only at stage 3, not {stage}; {fix}")


def adopt_launch(args: Args, accelerator: Accelerator) -> Args:
    """The flags, completed from the launch's DeepSpeed settings. What cannot be served is refused."""
    import deepspeed

    transformers.integrations.unset_hf_deepspeed_config()  # `to_device` splits each model, at a stage of its own
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # DeepSpeed's calls, once a rank
    given = dict(flatten(launch_settings(accelerator)))
    stage = args.zero_stage or given.get("zero_optimization.stage", 0)
    require(stage in (1, 2, 3), f"ZeRO stage {stage} splits nothing; pass --zero_stage 1, or launch without DeepSpeed")
    places = {name: given.get(f"zero_optimization.{name}.device") for name in ("offload_optimizer", "offload_param")}
    require("nvme" not in places.values(), "checkpoints cannot read what DeepSpeed keeps on NVMe; offload to cpu")
    own = [name for name in ("optimizer", "scheduler") if f"{name}.type" in given]
    require(not own, f"the flags set the {' and '.join(own)}; remove that from the DeepSpeed config")
    has_fp16 = args.dtype != "fp16" or deepspeed.get_accelerator().is_fp16_supported()
    require(has_fp16, f"DeepSpeed has no fp16 on this {accelerator.device.type}; give --dtype bf16 or fp32")
    is_idle = args.stay_sharded and 3 not in (stage, getattr(args, "reference_zero_stage", None))
    warn_if(is_idle, f"--stay_sharded has nothing to do: stage {stage} splits no weights", accelerator)
    steps = accelerator.gradient_accumulation_steps
    for name, ours, unset in (("gradient_clipping", args.max_grad_norm, 0), ("gradient_accumulation_steps", steps, 1)):
        is_overruled = given.get(name, unset) not in (ours, unset)
        warn_if(is_overruled, f"the launch's {name} gives way to the flags, which make it {ours}", accelerator)
    offloads: dict[str, Any] = {name: getattr(args, name) or place == "cpu" for name, place in places.items()}
    return replace(args, zero_stage=stage, **offloads)


def launch_settings(accelerator: Accelerator) -> dict[str, Any]:
    """A copy of the launch's DeepSpeed config, less what it leaves to `auto`."""

    def settled(part: dict[str, Any]) -> dict[str, Any]:
        return {key: settled(it) if isinstance(it, dict) else it for key, it in part.items() if it != "auto"}

    return settled(accelerator.state.deepspeed_plugin.deepspeed_config)


def engine_settings(model: nn.Module, args: Args, accelerator: Accelerator) -> dict[str, Any]:
    """One model's DeepSpeed config: the launch's, with all that the flags decide."""
    settings, stage = launch_settings(accelerator), args.zero_stage or 0
    bucket = min(sum(shape_of(weight).numel() for weight in model.parameters()), 5 * 10**8)
    zero = {"reduce_bucket_size": bucket, **STAGE_3, **settings.get("zero_optimization", {}), "stage": stage}
    for name, is_on in (("offload_optimizer", args.offload_optimizer), ("offload_param", args.offload_param)):
        given = zero.pop(name, {})
        if is_on and (stage == 3 or name == "offload_optimizer"):
            zero[name] = given | {"device": "cpu"}
    if stage > 1:  # bf16 loses small terms in a long sum. At stage 1, fp32 would double what each rank holds.
        settings.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    settings.pop("train_batch_size", None)
    return settings | {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,  # it wants a size, though it only counts with it
        "gradient_accumulation_steps": accelerator.gradient_accumulation_steps,
        "gradient_clipping": args.max_grad_norm,  # A22: left unsaid, it would clip
        "bf16": {"enabled": args.dtype == "bf16"},
        "fp16": {"enabled": args.dtype == "fp16", "loss_scale": 1},  # `ZeroLearner` sets the scale
        "zero_force_ds_cpu_optimizer": False,  # torch's fused Adam serves on the CPU too, and needs no compiler
        "zero_allow_untested_optimizer": True,
    }


def start_engine(model: nn.Module, args: Args, accelerator: Accelerator, optimizer: Any = None) -> Any:
    import deepspeed

    settings = engine_settings(model, args, accelerator)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    engine.data_parallel_group.set_timeout(PATIENCE)  # DeepSpeed makes a group of its own, which inherits none
    ENGINES.update(dict.fromkeys(model.modules(), engine))
    UNDO.callback(ENGINES.clear)
    return engine


def is_split(weight: Tensor) -> bool:
    return hasattr(weight, "ds_shape")


def shape_of(weight: Tensor) -> torch.Size:
    """A split weight looks empty between its uses."""
    return getattr(weight, "ds_shape", weight.shape)


def weight_reader(args: Args, accelerator: Accelerator) -> Callable[..., PreTrainedModel]:
    """At stage 3 the main rank alone reads a model. The others get their shares from it, a tensor at a time."""
    return build_hollow if args.zero_stage == 3 and not accelerator.is_main_process else load_weights


def build_hollow(auto_class: Any, config: PreTrainedConfig, trust_remote_code: bool, dtype: torch.dtype) -> Any:
    """As `load_weights`, but nothing is written to the weights, so they take up no memory."""
    with init_empty_weights():
        model = auto_class.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code)
    replace_weights(model, lambda weight: torch.empty_like(weight, device="cpu"))
    model.tie_weights()
    return fuse_gelu(model)


def replace_weights(model: nn.Module, make: Callable[[Any], Tensor]) -> None:
    """With new parameters, which are tied where the old ones were."""
    new = {weight: nn.Parameter(make(weight), weight.requires_grad) for weight in model.parameters()}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, new[weight])


def to_device(model: Any, args: Args, accelerator: Accelerator) -> Any:
    """At stage 3, each rank's device gets its share of the main rank's model. A reward model's head stays whole."""
    if accelerator.distributed_type != DistributedType.DEEPSPEED:
        return model.to(accelerator.device)
    import deepspeed

    trunk = getattr(model, "trunk", model)
    if args.zero_stage == 3:
        counts = set(gather_object([len(list(trunk.parameters()))]))
        fix = "correct tie_word_embeddings in its config.json"
        require(len(counts) == 1, f"the weights of {trunk.name_or_path} are not tied as its config says; {fix}")
        for weight in trunk.parameters():
            weight.data = weight.data.to(DTYPES[args.dtype])
        deepspeed.zero.Init(trunk, config_dict_or_path=engine_settings(trunk, args, accelerator))
    model.to(accelerator.device)
    in_trunk = set(trunk.parameters())
    for tensor in (*model.buffers(), *(weight for weight in model.parameters() if weight not in in_trunk)):
        broadcast(tensor.data)  # A28
    return model


def as_pass_of(module: nn.Module, compute: Callable[..., Any], *inputs: Any) -> Any:
    """`compute(*inputs)`. Stage 3 gathers weights only for a call, so a vocabulary layer makes it a call of its own."""
    return module(*inputs, compute) if isinstance(module, Vocabulary) else compute(*inputs)


@contextlib.contextmanager
def on_its_own(model: nn.Module, args: Args) -> Iterator[None]:
    """C7: for this while, each rank may call the model as often as it likes, without gradients."""
    if not any(map(is_split, model.parameters())):
        yield
        return
    with in_step(model) if args.stay_sharded else gathered(model):
        yield


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Every rank holds the whole model. DeepSpeed's hooks come off, or they would split it again after each layer."""
    import deepspeed

    optimizer = next(filter(None, map(ENGINES.get, model.modules()))).optimizer
    owner = getattr(optimizer, "parameter_offload", optimizer)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        for hooks in ([owner.fwd_pre_hook], owner.forward_hooks, owner.backward_hooks):
            while hooks:
                hooks.pop().remove()
        yield
    owner.setup_zero_stage3_hooks()


@contextlib.contextmanager
def in_step(model: nn.Module) -> Iterator[None]:
    """A pass needs every rank's share, so one that has finished makes idle passes for as long as another is busy."""
    ids = torch.zeros(1, 1, dtype=torch.long, device=next(model.parameters()).device)

    def any_is_busy(is_busy: bool) -> bool:
        torch.distributed.all_reduce(count := torch.full_like(ids, is_busy))
        return bool(count)

    def announce(*_: Any) -> None:
        any_is_busy(True)

    with model.register_forward_pre_hook(announce, prepend=True):
        yield
    while any_is_busy(False):
        with torch.no_grad():
            model(ids)


@contextlib.contextmanager
def idling(adam: torch.optim.Optimizer, rates: Sequence[str] | None = None) -> Iterator[None]:
    """For this while, each of its steps finds no weights to move, or none at these `rates`."""
    groups = adam.param_groups

    def moving() -> Groups:
        return [group for group in adam.param_groups if rates is not None and group["name"] not in rates]

    hide = adam.register_step_pre_hook(lambda *_: setattr(adam, "param_groups", moving()))
    with hide, adam.register_step_post_hook(lambda *_: setattr(adam, "param_groups", groups)):
        yield


class Network(nn.ModuleList):
    """An engine's modules. Its pass is whatever computation with them it is given."""

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class ZeroLearner(Learner):
    """Under DeepSpeed, each network has an engine and an Adam. Its weights are in the run's dtype, and Adam steps this
    rank's flat share of their master copy in fp32.

    Not through `accelerator.prepare`, which holds one engine, and whose backward pass also steps.
    """

    average_name = "average"

    def __init__(self, *usual: Any, networks: Networks) -> None:
        self.networks, self.passes = networks, 0
        self.cuts: list[tuple[str, Tensor, Any]] = []  # from `aside`, in the micro-batch under way
        super().__init__(*usual)

    def place(self, groups: Groups, eps: float) -> None:
        self.engines, self.members, self.groups, self.forward = {}, {}, [], self.model
        for name, (parts, args) in self.networks.items():
            own, root = [group for group in groups if group["network"] == name], Network(parts)
            self.members[name] = [list(group["params"]) for group in own]  # DeepSpeed puts its shares in their place
            trained = set(itertools.chain(*self.members[name]))
            for weight in root.parameters():
                weight.requires_grad_(weight in trained)
                weight.data = weight.data.to(DTYPES[args.dtype])
            adam = make_adam(own, own[0]["peak_lr"], eps, args)
            self.engines[name] = start_engine(root, args, self.accelerator, adam)
            self.groups += adam.param_groups
            # Adam would make these at its first step, too late for a checkpoint to fill them.
            self.add_state(name, "step", lambda master: master.new_zeros(()))
            for moment in ("exp_avg", "exp_avg_sq"):
                self.add_state(name, moment, torch.zeros_like)
        self.adam = self.engines[""].basic_optimizer

    def masters(self, network: str) -> list[Tensor]:
        """This rank's shares."""
        engine = self.engines[network]
        if engine.zero_optimization_stage() == 3:
            return engine.optimizer.fp32_partitioned_groups_flat
        return [group["params"][0] for group in engine.basic_optimizer.param_groups]

    def add_state(self, network: str, name: str, start: Callable[[Tensor], Tensor]) -> None:
        """Give each share a tensor in Adam's state, where `read` and `write` find any weight's part of it."""
        from deepspeed.utils import lazy_init_hp_params_optimizer_state as link

        engine = self.engines[network]
        for index, master in enumerate(self.masters(network)):
            engine.basic_optimizer.state[master][name] = start(master)
            if engine.zero_optimization_stage() < 3:
                link(self.members[network][index], master, engine.basic_optimizer.state)

    def through(self, network: str, compute: Callable[..., Any], *inputs: Any) -> Any:
        engine = self.engines[network]
        engine.set_gradient_accumulation_boundary(self.passes == 0)
        if self.scaler.is_enabled():
            engine.optimizer.loss_scale = self.scaler.get_scale()
        return engine(lambda: compute(*inputs))

    def aside(self, network: str, module: nn.Module, compute: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """A pass of a second network. It is cut from the loss, since each engine must run its own backward pass."""
        if not torch.is_grad_enabled():
            return as_pass_of(module, compute, *inputs)
        output = self.through(network, as_pass_of, module, compute, *inputs)
        self.cuts.append((network, output, stand_in := output.detach().requires_grad_()))
        return stand_in

    def accumulate(self, compute: Callable[..., tuple[Tensor, Any]], *inputs: Any) -> tuple[Any, bool]:
        self.passes = (self.passes + 1) % self.accelerator.gradient_accumulation_steps
        results: list[Any] = []

        def loss_alone() -> Tensor:  # DeepSpeed's hooks look into whatever passes through them
            results.extend(compute(*inputs))
            return results[0]

        with contextlib.ExitStack() as stack:
            for weight in self.resting_weights[-1:]:  # an engine fails if it finds no gradient, so the last gets zeros
                stack.enter_context(weight.requires_grad_().register_hook(torch.zeros_like))
            self.engines[""].backward(self.through("", loss_alone))
        while self.cuts:
            network, output, stand_in = self.cuts.pop()
            loss = (output * stand_in.grad).sum() / self.scaler.get_scale()  # the gradient that the cut held back
            self.engines[network].backward(loss, scale_wrt_gas=False)
        return results[1], self.passes == 0

    def step(self) -> None:
        """C5: each engine clips by itself. C8: if any overflows, all skip the step."""
        optimizers = [engine.optimizer for engine in self.engines.values()]
        overflows = self.scaler.is_enabled() and sum(optimizer.has_overflow() for optimizer in optimizers) > 0
        for engine in self.engines.values():
            with idling(engine.basic_optimizer, None if overflows else self.resting):
                engine.step()  # which also clears the gradients
            is_fine = overflows or engine.was_step_applied()
            require(is_fine, f"a gradient is not finite at step {self.steps}, {DIVERGED}")
        if overflows:
            self.skip()
        elif self.args.max_grad_norm or self.scaler.is_enabled():
            self.norms = {name: float(engine.get_global_grad_norm()) for name, engine in self.engines.items()}
        # The scaler learns of an overflow only by finding one in a gradient.
        probe = nn.Parameter(self.scaler.scale(torch.zeros(1, device=self.accelerator.device)))
        probe.grad = torch.full_like(probe, math.inf if overflows else 0)
        self.scaler.unscale_(torch.optim.SGD([probe]))
        self.scaler.update()

    def is_finite(self, weights: Iterable[Tensor]) -> bool:
        mine = all(master.isfinite().all() for network in self.engines for master in self.masters(network))
        return all(gather_object([mine]))

    def states(self, weight: Tensor | None = None) -> list[dict[str, Tensor]]:
        """Of this rank's shares: all, or those of one weight's group, since a group that has rested is steps behind."""
        return [
            engine.basic_optimizer.state[master]
            for name, engine in self.engines.items()
            for n, master in enumerate(self.masters(name))
            if weight is None
            or weight in set(self.members[name][getattr(engine.optimizer, "sub_group_to_group_id", {}).get(n, n)])
        ]

    def moments(self, weight: Tensor) -> list[str]:
        return ["step", "exp_avg", "exp_avg_sq"] * weight.requires_grad

    def read(self, weight: Tensor, moment: str = "") -> Tensor:
        import deepspeed

        if moment == "step":
            return self.states(weight)[0]["step"].clone()
        if moment:
            return deepspeed.utils.safe_get_full_optimizer_state(weight, moment)
        if weight.requires_grad:
            return deepspeed.utils.safe_get_full_fp32_param(weight)
        with deepspeed.zero.GatheredParameters([weight]):
            return weight.detach().to(torch.float32, copy=True)

    def write(self, weight: Tensor, value: Tensor, moment: str = "") -> None:
        from deepspeed import utils, zero

        if moment == "step":
            for state in self.states(weight):
                state["step"].copy_(value)
            return
        if is_split(weight):  # DeepSpeed's own way fails for a size that the ranks do not divide
            ranks, rank = self.accelerator.num_processes, self.accelerator.process_index
            share = F.pad(value.flatten(), (0, -value.numel() % ranks)).chunk(ranks)[rank]
            utils.safe_set_local_optimizer_state(weight, share, moment or None)
        else:
            utils.safe_set_full_optimizer_state(weight, value, moment or None)
        if not moment:  # that was the master copy
            with zero.GatheredParameters([weight], modifier_rank=0):
                weight.data.copy_(value)

    def make_whole(self, average: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        whole = self.collect({name: (weight, self.average_name) for name, weight in (average or {}).items()})
        weights = self.collect({weight: (weight, "") for weight in self.model.parameters()})
        for engine in self.engines.values():
            engine.destroy()
        if self.accelerator.is_main_process:
            replace_weights(self.model, weights.__getitem__)
            self.model.cpu()
        return whole


def make_learner(
    model: nn.Module, groups: Groups, eps: float, args: Args, accelerator: Accelerator, networks: Networks | None = None
) -> Learner:
    """`networks` say how DeepSpeed divides the model among engines, if not all to one."""
    if not args.zero_stage:
        return Learner(model, groups, eps, args, accelerator)
    return ZeroLearner(model, groups, eps, args, accelerator, networks=networks or {"": ([model], args)})


# ---- Plumbing: half precision

DTYPES = {None: torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def make_accelerator(args: Args, accumulation_steps: int) -> tuple[Args, Accelerator]:
    """With the arguments, whose dtype and stage are now settled. `autocast` or DeepSpeed applies the dtype."""
    accelerator = join_ranks(args, accumulation_steps)
    avoid_cudnn_attention()
    is_deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if is_deepspeed and accelerator.mixed_precision != "no":  # from a JSON file of DeepSpeed's own
        launched = accelerator.mixed_precision
    dtype = args.dtype or launched.replace("no", "fp32")
    require(dtype in DTYPES, f"the precision {dtype} is not supported; give --dtype fp32, bf16 or fp16")
    prepare_precision(dtype, accelerator.device)
    args = replace(args, dtype=cast(Any, dtype))
    args = adopt_launch(args, accelerator) if is_deepspeed else args
    check_zero_flags(args, args.zero_stage if is_deepspeed else None)
    return args, accelerator


def prepare_precision(dtype: str, device: torch.device) -> None:
    lacks_bf16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    require(dtype != "bf16" or not lacks_bf16, "this GPU has no bf16; give --dtype fp16")
    is_half_on_cpu = device.type == "cpu" and dtype != "fp32"
    if is_half_on_cpu and not any(map(torch.cpu.get_capabilities().get, (f"avx512_{dtype}", dtype))):  # x86, ARM
        widen_products()


def avoid_cudnn_attention() -> None:
    """torch's choice on H100 and later gives NaN gradients under a mask, and corrupts samples."""
    UNDO.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)


def join_ranks(args: Args, accumulation_steps: int) -> Accelerator:
    """Left to itself, accelerate gives ranks without a GPU no way to talk, so each would believe that it is alone."""

    def is_set(name: str) -> bool:
        return os.environ.get(f"ACCELERATE_USE_{name}", "").lower() in ("true", "1")

    for name in ("FSDP", "MEGATRON_LM"):
        require(not is_set(name), f"a launch with {name} is not supported; use DeepSpeed or plain data parallel")
    has_gpu, is_launched = torch.accelerator.is_available(), "LOCAL_RANK" in os.environ
    on_cpu = not args.cuda or (is_launched and not has_gpu)
    if is_set("DEEPSPEED"):
        require(is_launched, "DeepSpeed is switched on, but this is no launched rank; start with `accelerate launch`")
        fix = "drop --no_cuda and use_cpu, and hide any GPU with CUDA_VISIBLE_DEVICES="
        require(not is_set("CPU") and (args.cuda or not has_gpu), f"asking for the CPU turns DeepSpeed off; {fix}")
    group = InitProcessGroupKwargs(timeout=PATIENCE)
    if is_launched and on_cpu:
        group.backend = "gloo"
    with explained("join the other ranks", "check the launch's config"), contextlib.ExitStack() as changes:
        if is_set("DEEPSPEED") and on_cpu:  # it has no switch against compiling an extension that only inference uses
            changes.enter_context(mock.patch("deepspeed.comm.torch.build_shm_op", lambda: None))
        accelerator = Accelerator(cpu=on_cpu and not is_set("DEEPSPEED"), mixed_precision="no", kwargs_handlers=[group])
    if torch.distributed.is_initialized():
        # Keep the group to the end. Freed along with DDP, it can wait for a thread that is waiting for Python's lock.
        atexit.register(lambda _: None, torch.distributed.group.WORLD)
    accelerator.gradient_accumulation_steps = accumulation_steps  # whatever the launch says
    launched = max(int(os.environ.get(name) or 1) for name in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))
    found = f"{launched} ranks were launched, but this one sees {accelerator.num_processes}"
    require(launched <= accelerator.num_processes, f"{found}; start them with `accelerate launch`")
    return accelerator


def widen_products() -> torch.library.Library:
    """Multiply half-precision matrices as hardware for them does: sum in fp32, and round once.

    On a CPU that lacks such hardware, torch's own way is up to 200 times slower.
    """

    def product(kernel: Any, *tensors: Tensor, **factors: float) -> Tensor:
        is_half = {tensor.dtype for tensor in tensors} in ({torch.bfloat16}, {torch.float16})
        wide = [tensor.float() if is_half else tensor for tensor in tensors]
        return kernel(*wide, **factors, out=wide[0].new_empty(0)).to(tensors[0].dtype)  # `out` is another kernel

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        for name in ("mm", "addmm", "bmm"):
            library.impl(name, functools.partial(product, getattr(torch, name)), "CPU", allow_override=True)
    UNDO.callback(id, library)  # the change lasts for as long as something holds this
    return library


def uses_autocast(args: Args, accelerator: Accelerator) -> bool:
    """DeepSpeed has no need: it casts a whole model, and keeps the fp32 master copy in its optimiser."""
    return DTYPES[args.dtype] != torch.float32 and accelerator.distributed_type != DistributedType.DEEPSPEED


def autocast(args: Args, accelerator: Accelerator, keep_casts: bool = True) -> torch.autocast:
    """C8: products run in half precision. The trained weights stay in fp32, and are their own master copy."""
    is_on = uses_autocast(args, accelerator)
    return torch.autocast(accelerator.device.type, DTYPES[args.dtype] if is_on else None, is_on, keep_casts)


def as_autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


def mix_precision(model: nn.Module, args: Args, accelerator: Accelerator) -> None:
    """Hold frozen matrices in half precision and the rest in fp32, so that no result depends on what is frozen.

    Autocast rounds the weights of a product, and a hook those of an embedding. Nothing rounds a norm's, or those of a
    table with arithmetic of its own, so they stay in fp32, as do the sums that pass from layer to layer.
    """
    if isinstance(model, PreTrainedModel) and type(head := model.get_output_embeddings()) is nn.Linear:
        model.set_output_embeddings(Vocabulary(head, DTYPES[args.dtype] != torch.float32))
    if not uses_autocast(args, accelerator):
        return
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    exact = {table.weight for table in tables if type(table) is not nn.Embedding}
    for weight in model.parameters():
        is_exact = weight.requires_grad or weight.squeeze().ndim < 2 or weight in exact
        weight.data = weight.data.to(torch.float32 if is_exact else DTYPES[args.dtype])
    for table in (table for table in tables if table.weight not in exact):
        table.register_forward_hook(lambda _, __, rows: as_autocast(rows).float())


def fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T, with no rounding of the result. Logits reach hundreds, where bf16 has steps of a whole nat."""
    with torch.autocast(left.device.type, enabled=False):
        if left.is_cuda and left.dtype != torch.float32:
            return torch.mm(left, right.T, out_dtype=torch.float32)
        return left.float() @ right.float().T


class Logits(torch.autograd.Function):
    """`fp32_product` of [N, d] and [V, d] under autocast, with a backward pass in half precision."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden := as_autocast(hidden), weight)
        return torch.cat([fp32_product(hidden, block.to(hidden.dtype)) for block in weight.split(2048)], dim=1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight = ctx.saved_tensors
        gradient = gradients[0].to(hidden.dtype)
        return gradient @ weight.to(hidden.dtype), gradient.T @ hidden if ctx.needs_input_grad[1] else None


def fp32_logits(head: nn.Linear, hidden: Tensor) -> Tensor:
    logits = Logits.apply(hidden.flatten(0, -2), head.weight).unflatten(0, hidden.shape[:-1])
    return logits if head.bias is None else logits + head.bias


class Vocabulary(nn.Linear):
    """Takes over a model's output layer, and gives logits in fp32. See `as_pass_of` for `compute`."""

    def __init__(self, head: nn.Linear, is_half: bool) -> None:
        super().__init__(head.in_features, head.out_features, device="meta")
        self.weight, self.bias, self.is_half = head.weight, head.bias, is_half

    def forward(self, hidden: Tensor, compute: Callable[[Tensor], Any] | None = None) -> Any:
        return (compute or (functools.partial(fp32_logits, self) if self.is_half else super().forward))(hidden)


# ---- Plumbing: LoRA


def trains_only_adapters(args: Args) -> bool:
    return args.lora_rank > 0 and not args.lora_train_rest


def trained_dtype(args: Args) -> torch.dtype:
    """The dtype in which to load a model that will train."""
    return DTYPES[args.dtype] if trains_only_adapters(args) or args.zero_stage else torch.float32


def adapter_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def adapter_weights(model: nn.Module) -> set[Tensor]:
    layers = adapter_layers(model).values()
    return {weight for layer in layers for part in (layer.lora_A, layer.lora_B) for weight in part.parameters()}


def find_targets(trunk: PreTrainedModel, wanted: str) -> list[str]:
    """The trunk's linear layers whose full name holds any of the wanted parts. GPT-2's are of the type Conv1D."""
    layers = ((name, module) for name, module in trunk.named_modules() if isinstance(module, nn.Linear | Conv1D))
    names = [name for name, layer in layers if "Router" not in type(layer).__name__]  # a router returns its choice too
    known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
    found: list[str] = []
    for part in wanted.replace(",", " ").split() or [""]:
        matches = [name for name in names if part in f"{trunk.base_model_prefix}.{name}"]
        require(matches, f"the LoRA target {part!r} is in no layer of {trunk.name_or_path}; give any of {known}")
        found += matches
    return list(dict.fromkeys(found))


def add_adapters(model: PreTrainedModel, args: Args) -> None:
    """C3: an adapted layer gives W x + (alpha / rank) B A x, where W is frozen and B starts at 0."""
    import peft  # slow to import, and most runs do without it

    trunk, targets = model.base_model, find_targets(model.base_model, args.lora_targets)
    is_transposed = isinstance(trunk.get_submodule(targets[0]), Conv1D)
    settings = peft.LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, fan_in_fan_out=is_transposed)
    peft.inject_adapter_in_model(replace(settings, target_modules=targets), trunk)
    adapters, adapted = adapter_weights(trunk), {layer.weight for layer in adapter_layers(trunk).values()}
    for weight in model.parameters():
        weight.requires_grad_(weight in adapters or (args.lora_train_rest and weight not in adapted))


def peft_name(name: str) -> str:
    return f"base_model.model.{name}".replace(".default.", ".")


def save_adapter(model: PreTrainedModel, tokenizer: Tokenizer, folder: Path, offset: float | None = None) -> None:
    """If the model has adapters: they and whatever else trained, as peft opens them. Only a scorer has an `offset`."""
    if not adapter_layers(model):
        return
    kind, source = "CAUSAL_LM" if offset is None else "SEQ_CLS", model.base_model.name_or_path
    settings = model.base_model.peft_config["default"]
    replace(settings, task_type=kind, base_model_name_or_path=source, inference_mode=True).save_pretrained(folder)
    trained = {name: weight.contiguous() for name, weight in model.named_parameters() if weight.requires_grad}
    save_file({peft_name(name): weight for name, weight in trained.items()}, folder / "adapter_model.safetensors")
    tokenizer.save_pretrained(folder)
    if offset is not None:
        write_json(folder / "offset.json", {"format_version": FORMAT_VERSION, "offset": offset})


@contextlib.contextmanager
def merged(model: nn.Module) -> Iterator[None]:
    """For this while, any adapters are part of the weights: in fp32, since half precision would round them away."""
    layers, dtypes = adapter_layers(model), {weight: weight.dtype for weight in model.parameters()}
    if layers:
        model.to("cpu", torch.float32)
    for name, layer in layers.items():
        layer.merge()
        model.set_submodule(name, layer.get_base_layer())
    yield
    for name, layer in layers.items():
        layer.unmerge()
        model.set_submodule(name, layer)
    for weight, dtype in dtypes.items():
        weight.data = weight.data.to(dtype)


# ---- Plumbing: logging and saving

FORMAT_VERSION = 2  # in every stored JSON record: of a run, a checkpoint, a model or a report


def report_dry_run(started: float, accelerator: Accelerator) -> None:
    accelerator.wait_for_everyone()
    cost = f"{time.time() - started:.2f} s, {peak_memory_gib():.2f} GiB"
    accelerator.print(f"The flags and data pass, checked in {cost}.")


class SetupClock:
    """How long each model takes to load and place."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.last = time.perf_counter()

    def lap(self, name: str) -> None:
        then, self.last = self.last, time.perf_counter()
        self.seconds[name] += self.last - then

    def report(self, args: Args, ranks: int) -> str:
        stage = f", ZeRO stage {args.zero_stage}" if args.zero_stage else ""
        mode = f"{ranks} rank{'s' * (ranks > 1)}, {args.dtype}{stage}"
        return f"Set up ({mode}): {', '.join(f'{name} {seconds:.1f} s' for name, seconds in self.seconds.items())}."


class RunLog:
    """Writes runs/<name>/, the progress bar and wandb. Every rank calls it; only the main one writes."""

    FILES = ("metrics.jsonl", "samples.jsonl")

    def __init__(
        self, args: Args, steps: int, checkpoints: "Checkpoints", accelerator: Accelerator, setup: SetupClock
    ) -> None:
        so_far = checkpoints.saved.get("log", {})  # what `state` gave at the checkpoint
        self.is_main, self.device = accelerator.is_main_process, accelerator.device
        self.started, self.lap_started = time.time() - so_far.get("seconds", 0), time.perf_counter()
        self.costs = {f"time/setup_{name}": it for name, it in setup.seconds.items()}  # of the step under way
        self.step, self.steps, self.sample_freq = so_far.get("step", 0), steps, args.print_sample_output_freq
        self.last: dict[str, float] = so_far.get("last", {})
        self.warnings: dict[str, str] = so_far.get("warnings", {})
        self.wandb: Any = None
        self.to_send: dict[str, Any] = {}  # to wandb, with the step's numbers
        libraries = {name: version(name) for name in ("torch", "transformers", "accelerate", "datasets", "tyro")}
        self.record = {"format_version": FORMAT_VERSION, **asdict(args), "versions": libraries}
        self.record["world_size"] = accelerator.num_processes
        if not self.is_main:
            return
        print(setup.report(args, accelerator.num_processes))
        self.run = checkpoints.begin()
        self.folder = Path("runs", self.run["run"])
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.folder / "args.json", self.record)
        for name in self.FILES:  # the steps after the checkpoint will be taken, and logged, again
            with (self.folder / name).open("ab") as file:
                file.truncate(min(file.tell(), so_far.get(name, 0)))
        self.board = SummaryWriter(self.folder, purge_step=self.step + 1)
        if args.track:
            self.start_wandb(args)
        self.bar = tqdm(total=steps, initial=self.step, desc=args.exp_name, unit="update", dynamic_ncols=True)

    def start_wandb(self, args: Args) -> None:
        import wandb

        self.wandb = wandb
        self.sent = self.folder / "wandb_step.json"  # wandb cannot take a step back, so none is sent again
        self.last_sent = json.loads(self.sent.read_text()) if self.sent.exists() else 0
        settings = wandb.Settings(finish_timeout=120)  # otherwise it waits for ever during an outage
        options: dict[str, Any] = {"id": self.run["id"], "name": self.folder.name, "config": self.record}
        start = functools.partial(wandb.init, args.wandb_entity, args.wandb_project_name, settings=settings, **options)
        with explained("start wandb", "run `wandb login`, set WANDB_MODE=offline, or drop --track"):
            try:
                start(resume="allow" if args.resume else None)
            except wandb.errors.CommError as error:
                self.warn("wandb", f"wandb is offline ({first_line(error)}); upload the run later with `wandb sync`")
                wandb.teardown()  # which frees the id
                start(mode="offline")

    @contextlib.contextmanager
    def sparing_the_run(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.wandb = None
            self.warn("wandb failed", f"wandb failed ({first_line(error)}); the logs go on in {self.folder}")

    def warn(self, kind: str, message: str) -> None:
        """Once for each kind."""
        if self.is_main and kind not in self.warnings:
            self.warnings[kind] = message
            tqdm.write(f"warning: {printable(message)}", file=sys.stderr)

    def wants_samples(self, step: int) -> bool:
        return self.sample_freq > 0 and (step % self.sample_freq == 0 or step == self.steps)

    def lap(self, phase: str) -> None:
        """The time since the last lap went on this phase."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        then, self.lap_started = self.lap_started, time.perf_counter()
        self.costs[f"time/{phase}"] = self.lap_started - then

    def trained(self, sequences: Sequence[Sequence[int]]) -> None:
        """This rank has trained on these sequences. The speed leaves out the checks and the logs."""
        self.lap("train")
        seconds = sum(value for name, value in self.costs.items() if not name.startswith("time/setup"))
        episodes, tokens = np.sum(gather_object([(len(sequences), sum(map(len, sequences)))]), axis=0)
        self.costs |= {"speed/episodes_per_second": episodes / seconds, "speed/tokens_per_second": tokens / seconds}

    def memory(self) -> dict[str, float]:
        """The figures of whichever rank holds the most."""
        mine = {"memory/gib": psutil.Process().memory_info().rss / 2**30, "memory/peak_gib": peak_memory_gib()}
        if self.device.type == "cuda":
            mine["memory/gpu_peak_gib"] = torch.cuda.max_memory_allocated(self.device) / 2**30
        everyone = gather_object([mine])
        return {name: max(rank[name] for rank in everyone) for name in mine}

    def append(self, file_name: str, rows: Iterable[dict[str, Any]]) -> None:
        with (self.folder / file_name).open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def metrics(self, step: int, metrics: dict[str, Any], on_bar: dict[str, str]) -> None:
        """A metric is a number, or a tensor of many, which becomes a histogram."""
        self.lap("other")
        metrics, self.costs = metrics | self.costs | self.memory(), {}
        many = {name: value.cpu() for name, value in metrics.items() if torch.is_tensor(value) and value.ndim}
        self.step, self.last = step, {name: float(value) for name, value in metrics.items() if name not in many}
        for name, value in self.last.items():
            require(math.isfinite(value), f"{name} is {value} at update {step}, {DIVERGED}")
        if not self.is_main:
            return
        histograms = {name: np.histogram(values.double().numpy(), bins=32) for name, values in many.items()}
        as_lists = {name: {"counts": h[0].tolist(), "edges": h[1].tolist()} for name, h in histograms.items()}
        self.append("metrics.jsonl", [{"step": step, **self.last, **as_lists}])
        for name, value in self.last.items():
            self.board.add_scalar(name, value, step)
        for name, values in many.items():
            self.board.add_histogram(name, values, step)
        if self.wandb and step > self.last_sent:
            write_json(self.sent, step)
            with self.sparing_the_run():
                self.to_send |= {name: self.wandb.Histogram(np_histogram=h) for name, h in histograms.items()}
                self.wandb.log(self.last | self.to_send, step=step, commit=True)
        self.to_send = {}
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
            self.to_send["query_responses"] = self.wandb.Table(list(columns), [list(row) for row in rows])
        headers = (Column(name, overflow="fold") for name in columns)
        table = Table(*headers, title=f"Samples at update {step}", show_lines=True)
        for row in rows[:4]:
            table.add_row(*(Text(printable(cell) if isinstance(cell, str) else f"{cell:.2f}") for cell in row))
        with tqdm.external_write_mode():
            Console().print(table)

    def state(self) -> dict[str, Any]:
        """Put the logs on the disk, and return how far they go."""
        self.board.flush()
        flush(*(self.folder / name for name in self.FILES))
        sizes = {name: (self.folder / name).stat().st_size for name in self.FILES}
        seconds = time.time() - self.started
        return {"step": self.step, "seconds": seconds, "last": self.last, "warnings": self.warnings, **sizes}

    def close(self, status: int = 0) -> None:
        if self.is_main:
            self.bar.close()
            with contextlib.suppress(OSError):  # a full disk must not hide the message that names it
                self.board.close()
        if self.wandb:
            with self.sparing_the_run():
                self.wandb.finish(status)

    def finish(self) -> dict[str, Any]:
        """Close the logs, and return what a saved model keeps of its run."""
        self.close()
        if not self.is_main:
            return {}
        cost = {"seconds": time.time() - self.started, "peak_memory_gib": peak_memory_gib()}
        return {**self.record, **self.run, **cost, "last_metrics": self.last, "warnings": self.warnings}


def flush(*paths: Path) -> None:
    """Wait until these files or folders would outlast a power cut."""
    for path in paths:
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            os.fsync(descriptor)


def write_json(path: Path, value: Any) -> None:
    """The file is the old one or the new one, never a part."""
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps(value, indent=2))
    flush(draft)
    draft.replace(path)


@contextlib.contextmanager
def drafting(draft: Path) -> Iterator[None]:
    """An empty folder, which ends up wholly on the disk or is removed."""
    shutil.rmtree(draft, ignore_errors=True)  # a killed run may have left it
    try:
        draft.mkdir(parents=True)
        yield
        flush(*draft.rglob("*"), draft)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def training_record(model: Path) -> dict[str, Any]:
    return load_record(model / "training.json") if (model / "training.json").exists() else {}


def load_record(path: Path) -> dict[str, Any]:
    with explained(f"read {path}", "restore it from a copy, or delete it"):
        record = json.loads(path.read_bytes())
        check_version(record, path)
    return record


@contextlib.contextmanager
def without_importing(name: str) -> Iterator[None]:
    """To Python, None in place of a module means that it is not installed."""
    module, sys.modules[name] = sys.modules.get(name), cast(Any, None)
    try:
        yield
    finally:
        sys.modules.update({name: module}) if module else sys.modules.pop(name)


@contextlib.contextmanager
def saving(save_path: str, overwrite: bool, summary: dict[str, Any]) -> Iterator[Path]:
    """A draft folder that takes the place of save_path only once it is whole."""
    path, run_id = Path(save_path).resolve(), summary.get("id") or uuid.uuid4().hex
    draft, old = (path.with_name(f"{path.name}.{run_id[:8]}.{age}") for age in ("new", "old"))
    with explained(f"save the model to {path}", "if the disk is full, make room, and pass --resume"), drafting(draft):
        with without_importing("deepspeed"):  # transformers would, and a faulty one would stop the save
            yield draft
        (draft / "training.json").write_text(json.dumps(summary | {"files": dict(listing(draft))}, indent=2))
    with explained(f"move the model to {path}", f"it is whole in {draft}"):
        if path.exists() and (overwrite or training_record(path).get("id") == run_id):  # or killed after saving it
            require_own(path, f"move that out, and pass --resume, or take the new model from {draft}")
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
        draft.rename(path)  # fails, rather than replaces, if another run has saved there meanwhile
        flush(path.parent)
    shutil.rmtree(old, ignore_errors=True)
    tqdm.write(f"Saved {printable(save_path)}")


def hollow_classifier(config: PreTrainedConfig, trust_remote_code: bool) -> Any:
    config.num_labels = 1
    with torch.device("meta"):
        return AutoModelForSequenceClassification.from_config(config, trust_remote_code=trust_remote_code).eval()


def stop_as_trained(lm: PreTrainedModel, tokenizer: Tokenizer) -> None:
    """Only if need be, since transformers is stricter in saving a generation config that has changed."""
    if (ends := getattr(tokenizer, "ends", [])) and ends != np.atleast_1d(lm.generation_config.eos_token_id).tolist():
        lm.generation_config.eos_token_id = ends


def check_saving(config: PreTrainedConfig, tokenizer: Tokenizer, args: Args, as_scorer: bool = False) -> None:
    """Rehearse the save without weights, so that no run finds out at its end that it cannot."""
    what = f"save a model made from {config.name_or_path}" + " as a sequence classifier" * as_scorer
    with explained(what, "mend its config files, or choose another model"), tempfile.TemporaryDirectory() as folder:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=args.trust_remote_code)
        if as_scorer:
            trunk, model = model.base_model, hollow_classifier(model.config, args.trust_remote_code)
            is_alike = isinstance(getattr(model, "score", None), nn.Linear) and type(model.base_model) is type(trunk)
            require(is_alike, f"{config.model_type}'s stock classifier is no head on its trunk; choose another model")
        else:
            model.generation_config = generation_config(config)
            stop_as_trained(model, tokenizer)
            opens = type(model.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or args.trust_remote_code
            unopened = f"transformers cannot open a saved {config.model_type}; choose another model"
            require(opens or not args.save_path, unopened)
        if args.save_path:
            with without_importing("deepspeed"):
                model.save_pretrained(folder, state_dict={})
            tokenizer.save_pretrained(folder)


# Copied from train_policy_accelerate.py: save_lm
def save_lm(lm: PreTrainedModel, tokenizer: Tokenizer, folder: Path) -> None:
    stop_as_trained(lm, tokenizer)
    save_adapter(lm, tokenizer, folder / "adapter")
    with merged(lm):
        lm.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


# ---- Plumbing: checkpoints

# Copied from train_policy_accelerate.py: DIVERGED to Checkpoints
DIVERGED = "so nothing is saved from it; lower the learning rate, which --resume accepts under --allow_changes"
Sizes = list[tuple[int, int]]  # `count_weights` of each model that a run saves
# A resumed run may differ in what it logs, and in how it fits in memory.
FREE_FLAGS = (
    r"exp_name|track|wandb_.*|cuda|trust_remote_code|print_sample_output_freq|checkpoint_every|resume|allow_changes|"
    r"overwrite|dry_run|save_path|upload_model|hf_entity|eval_dataset|transfer_dataset|local_eval_samples|"
    r"(ppo\.)?(gradient_accumulation_steps|local_rollout_batch_size)|stay_sharded|save_every|eval_rewards\..*|"
    r"(critic\.)?(gradient_checkpointing|offload_.*|\w*zero_stage)"
)
# On request it may also differ in these, which leave the stored weights and the place in the data meaningful.
TUNING_FLAGS = (
    r"(\w+\.)?(lr|eps|weight_decay|scheduler|total_episodes|noptepochs|cliprange|cliprange_value|vf_coef|gamma|lam|"
    r"penalty_reward_value|kl_coef|adaptive_kl.*|dtype|lora_lr|adam_beta.|decay_all|warmup_steps|max_grad_norm|dropout|"
    r"clip|coef|function|cliprange_high|ent_coef|token_weights|kl_estimator|kl_in|weight|ensemble|kl_budget)"
)


def flatten(settings: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        yield from flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def read_tensors(path: Path, names: Iterable[str] = ()) -> Iterator[tuple[str, Tensor]]:
    """These, or else all. One at a time and unmapped, so that memory never holds the file beside the model."""
    with safe_open(path, "pt", backend="pread") as file:
        yield from ((name, file.get_tensor(name)) for name in names or file.keys())


def fingerprint(source: Any) -> Any:
    """Data and model folders are known by what they hold, so that they may move but not change."""
    if isinstance(source, dict):
        return source
    if not isinstance(source, str):
        return {"rows": len(source), "checksum": getattr(source, "checksum", 0)}
    return {"weights": list(map(file_checksum, weights))} if (weights := weight_files(source)) else source


def count_weights(config: PreTrainedConfig, args: Args, accelerator: Accelerator) -> tuple[int, int]:
    """All of a model's weights, and those that train. It is built with none, to find what it cannot do in time."""
    name, fix = config.name_or_path, "drop --gradient_checkpointing or --lora_rank, or name other --lora_targets"
    with explained(f"build {name} as a language model", "choose a causal one"), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=args.trust_remote_code)
        with explained(f"train {name} so", fix):
            make_trainable(model, args, accelerator)
    usual = nn.Linear | Conv1D | nn.Embedding | nn.Conv1d | nn.Conv2d | nn.Conv3d
    parts = ((path.split(".")[-1], part) for path, part in model.named_modules() if not isinstance(part, usual))
    tables = ((path, it) for path, part in parts for it in part.parameters(False) if it.ndim > 1)  # such as experts
    frozen = [(path, it) for path, it in tables if not it.requires_grad]
    if args.lora_rank and (share := sum(it.numel() for _, it in frozen) / model.num_parameters()) > 0.05:
        found = f"`{'` and `'.join(dict(frozen))}` of {name}, {share:.0%} of its weights, stay frozen"
        doubt("frozen", f"LoRA adapts only linear layers, so {found}; --lora_train_rest trains them in full")
    if getattr(config.get_text_config(), "output_router_logits", False):
        doubt("router", f"stock training of {name} adds a loss that balances its experts; this run does not")
    return model.num_parameters(), model.num_parameters(only_trainable=True)


def random_state(device: torch.device) -> dict[str, Any]:
    """As plain JSON. A reward function may draw from Python's generator or numpy's."""
    modules = {"cpu": torch} | ({} if device.type == "cpu" else {device.type: torch.get_device_module(device)})
    return {
        **{name: module.get_rng_state().numpy().tobytes().hex() for name, module in modules.items()},
        "numpy": [part.tolist() if isinstance(part, np.ndarray) else part for part in np.random.get_state()],
        "python": random.getstate(),
    }


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    for name, module in ({device.type: torch.get_device_module(device)} | {"cpu": torch}).items():
        if name in state:
            module.set_rng_state(torch.frombuffer(bytearray.fromhex(state[name]), dtype=torch.uint8))
    np.random.set_state(tuple(state["numpy"]))
    random.setstate((state["python"][0], tuple(state["python"][1]), state["python"][2]))


def checkpoint_folder(args: Args) -> Path:
    return Path(f"{Path(args.save_path).resolve()}.checkpoints")


def run_format(args: Args) -> int:
    """That of the run which --resume goes on with. One of format 1 reads its data to the end as it began: no BOS."""
    if not (args.resume and args.save_path):
        return FORMAT_VERSION
    for path in checkpoint_folder(args).glob("step_*[0-9]/state.json"):
        with contextlib.suppress(ValueError, LookupError, TypeError):  # `Checkpoints` reports a damaged one
            return int(json.loads(path.read_bytes())["run"]["format_version"])
    return training_record(Path(args.save_path)).get("format_version", FORMAT_VERSION)


class Checkpoints:
    """Keeps the last two of <save_path>.checkpoints/step_N/, until the model is saved. Opening it changes nothing."""

    FILES = frozenset({"model.safetensors", "optimizer.safetensors", "state.json"})

    def __init__(self, args: Args, sources: dict[str, Any], sizes: Sizes, accelerator: Accelerator) -> None:
        """`sources` are the data and the models that the run reads, by flag."""
        self.args, self.accelerator, self.every = args, accelerator, args.checkpoint_every if args.save_path else 0
        self.folder, self.format = checkpoint_folder(args), run_format(args)
        self.saved: dict[str, Any] = {}  # the state.json of the checkpoint to go on from
        self.run: dict[str, Any] = {}  # the name, id and settings of the run to go on with
        self.last_good: Path | None = None
        self.changed: list[str] = []
        self.is_finished, self.signal, self.signalled_at = False, 0, 0.0
        self.unsaved: dict[str, Any] = {}  # the loop's state after the last finished step, until that is saved
        flags = flatten(asdict(args) | {"world_size": accelerator.num_processes})
        self.settings = {name: value for name, value in flags if not re.fullmatch(FREE_FLAGS, name)}
        if not args.save_path:
            return
        require_writable(self.folder, "choose another --save_path")
        unread = {flag for flag, it in sources.items() if args.dry_run and isinstance(it, str) and weight_files(it)}
        self.settings |= self.from_main(lambda: {flag: fingerprint(sources[flag]) for flag in sources.keys() - unread})
        self.settings = {flag: value for flag, value in self.settings.items() if flag not in unread}
        if self.folder.exists():
            note = self.folder / "run.json"
            require(not note.exists() or "settings" in load_record(note), f"{note} is no run's; move it away")
            self.lock()
        if args.resume:
            self.find_place()
        elif self.stored():
            fix = "pass --resume to go on from it, or --overwrite to start again"
            require(args.overwrite, f"{self.stored()[-1]} is the checkpoint of an unfinished run; {fix}")
        if not self.is_finished:
            self.check_space(*(4 * sum(counts) for counts in zip(*sizes, strict=True)))

    def from_main(self, compute: Callable[[], Any]) -> Any:
        """One rank reads the weights for all. A dry run reads none."""
        return gather_object([compute() if self.accelerator.is_main_process else None])[0]

    def stored(self) -> list[Path]:
        """Oldest first."""
        return sorted({path.parent for path in self.folder.glob(f"step_{'[0-9]' * 9}/*") if path.name in self.FILES})

    def lock(self) -> None:
        """Two runs would prune each other's checkpoints. The lock ends with the process, however that ends."""
        if self.accelerator.is_main_process:
            try:
                self.held = (self.folder / "lock").open("a")
                fcntl.lockf(self.held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # any other number means that this file system has no locks
                is_held = error.errno in (errno.EACCES, errno.EAGAIN)
                require(not is_held, f"another run is using {self.folder}; wait for it, or choose another --save_path")

    def find_place(self) -> None:
        """Go on from the newest whole checkpoint. Without any, the run has either finished or barely begun."""
        damaged = []
        for path in reversed(self.stored()):
            if state := self.from_main(functools.partial(self.read, path)):
                self.saved, self.run, self.last_good = state, state["run"], path
                break
            damaged.append(path.name)
        problem = f"{' and '.join(damaged)} in {self.folder} {'are' if damaged[1:] else 'is'} cut off or damaged"
        require(self.saved or not damaged, f"{problem}, and no other is left; start again with --overwrite alone")
        result, note = training_record(Path(self.args.save_path)), self.folder / "run.json"
        if self.saved:
            self.check_settings()
        elif "settings" in result and not self.differing(result["settings"]):
            self.is_finished = True
        elif note.exists() and not self.differing((run := load_record(note))["settings"]):
            self.run = run
        if not self.is_finished and any(Path(self.args.save_path).glob("*")):
            differences = self.describe(result["settings"]) if "settings" in result else ""
            taken = f"{self.args.save_path} holds another run's model{differences and ': '}{differences}"
            is_free = self.args.overwrite or result.get("id", "") == self.run.get("id")
            require(is_free, f"{taken}; choose another --save_path, or pass --overwrite")
            require_own(Path(self.args.save_path), "move that out, or choose another --save_path")
        if damaged:
            self.accelerator.print(printable(f"warning: {problem}; {self.status()}"), file=sys.stderr)

    def read(self, path: Path) -> dict[str, Any]:
        """Its state, or nothing if any part of it is not as it was written."""
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            state = json.loads((path / "state.json").read_bytes())
            check_version(state, path)
            written, found = state.pop("checksums"), self.checksums(path, state)
            return state if found == written[: len(found)] else {}
        return {}

    def checksums(self, path: Path, state: dict[str, Any]) -> list[int]:
        files = (path / f"{name}.safetensors" for name in ("model", "optimizer") if not self.args.dry_run)
        return [zlib.crc32(json.dumps(state).encode()), *map(file_checksum, files)]

    def completed(self, before: dict[str, Any]) -> dict[str, Any]:
        """A run from before a flag existed had its default, except that its decay spared no weight."""
        defaults = dict(flatten(asdict(Args(dtype="fp32", decay_all=bool(before.get("weight_decay"))))))
        is_new = (name for name in defaults if name.rpartition(".")[0] not in before)  # not in a group that was None
        return {name: defaults[name] for name in is_new} | before

    def differing(self, before: dict[str, Any]) -> list[str]:
        before = self.completed(before)
        return [name for name in self.settings if name not in before or before[name] != self.settings[name]]

    def describe(self, before: dict[str, Any]) -> str:
        before = self.completed(before)

        def phrase(name: str) -> str:
            flag, old, new = f"--{name}".replace("--world_size", "the ranks"), before.get(name), self.settings[name]
            is_source = dict in (type(old), type(new))
            return f"{flag} holds other contents" if is_source else f"{flag} was {old!r}, not {new!r}"

        return ", ".join(map(phrase, self.differing(before)))

    def check_settings(self, place: Path | None = None) -> None:
        self.changed = self.differing(self.run["settings"])
        changes = self.describe(self.run["settings"])
        is_tuning = all(re.fullmatch(TUNING_FLAGS, name) for name in self.changed)
        fix = "pass --allow_changes" if is_tuning else "start again with --overwrite alone"
        allowed = not self.changed or (is_tuning and self.args.allow_changes)
        require(allowed, f"the run in {place or self.folder} differs: {changes}; put that back, or {fix}")
        if self.changed:
            self.accelerator.print(printable(f"Changed since the checkpoint: {changes}."))

    def check_space(self, model_bytes: int, trained_bytes: int) -> None:
        """A checkpoint holds what trains, and Adam's two moments. Two stand beside the model as it is saved."""
        needed = model_bytes + 6 * trained_bytes * bool(self.every)
        needed -= sum(path.stat().st_size for path in self.folder.glob("step_*/*")) if self.every else 0
        free = shutil.disk_usage(next(path for path in (self.folder, *self.folder.parents) if path.exists())).free
        lack = f"saving to {self.args.save_path} needs {needed / 1e6:,.0f} MB, but {free / 1e6:,.0f} MB are free"
        fix = "make room, or choose another --save_path" + ", or pass --checkpoint_every 0" * bool(self.every)
        require(needed <= free, f"{lack}; {fix}")

    def begin(self) -> dict[str, Any]:
        """The run's name, id and settings. A new run claims a folder in runs/."""
        if self.every:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock()
        if self.args.save_path and not self.saved:
            self.prune(keep=None)
        seconds = itertools.count(int(time.time()))  # runs that start together must not share a folder
        while not self.run:
            with contextlib.suppress(FileExistsError):
                Path("runs", name := f"{self.args.exp_name}__{self.args.seed}__{next(seconds)}").mkdir(parents=True)
                self.run = {"run": name, "id": uuid.uuid4().hex}
        self.run |= {"format_version": self.format, "settings": self.settings}
        if self.every:
            write_json(self.folder / "run.json", self.run)
        return self.run

    def status(self) -> str:
        return f"the last good checkpoint is {self.last_good}"

    @contextlib.contextmanager
    def guarding(self, learner: Learner, log: RunLog, average: dict[str, Tensor] | None = None) -> Iterator[None]:
        """Restore the checkpoint, if any. Until the end, signals wait for `reached`, and errors name the checkpoint."""
        trained = ((name, weight) for name, weight in learner.model.named_parameters() if weight.requires_grad)
        self.weights: dict[str, tuple[Tensor, str]] = {name: (weight, "") for name, weight in trained}
        self.weights |= {f"ema.{name}": (weight, learner.average_name) for name, weight in (average or {}).items()}
        self.learner, self.log = learner, log
        if self.last_good:
            self.restore(self.last_good)
        can_catch = self.every and threading.current_thread() is threading.main_thread()
        usual = {number: signal.signal(number, self.note) for number in (signal.SIGINT, signal.SIGTERM) if can_catch}
        try:
            with if_room_runs_out():
                yield
        except BaseException as error:
            log.close(status=1)
            if isinstance(error, InputError) and self.last_good:
                raise InputError(f"{error}; {self.status()}") from error.__cause__
            raise
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)

    def note(self, number: int, _: Any) -> None:
        if not self.signal:
            self.signal, self.signalled_at = number, time.monotonic()
            if self.accelerator.is_main_process:
                os.write(2, b"\nStopping once this update is saved. Press Ctrl-C again to stop at once.\n")
        elif number == signal.SIGINT and time.monotonic() > self.signalled_at + 1:  # launchers repeat a signal at once
            raise KeyboardInterrupt

    def reached(self, step: int, **extra: Any) -> None:
        """This step is over. `extra` is the loop's own state, which a resumed run finds in `saved`."""
        stop, is_last = max(gather_object([self.signal])), step == self.log.steps
        self.unsaved = copy.deepcopy(extra) | {"random": random_state(self.accelerator.device)}
        for kind, message in self.learner.doubts() if is_last else []:
            self.log.warn(kind, message)
        if is_last or (self.every and (stop or step % self.every == 0)):
            self.keep()
        if stop:
            self.log.close(status=1)
            self.accelerator.print(f"Stopped; {printable(self.status())}; pass --resume to go on.", file=sys.stderr)
            self.accelerator.wait_for_everyone()
            sys.exit(128 + stop)

    def keep(self) -> None:
        """Check the last finished step, whose metrics were measured before it moved the weights, and save it."""
        extra, self.unsaved, step = self.unsaved, {}, self.log.step
        is_finite = self.learner.is_finite(weight for weight, _ in self.weights.values())
        require(is_finite, f"the weights are not finite after update {step}, {DIVERGED}")
        if extra and self.every:
            path = self.folder / f"step_{step:09d}"
            with explained(f"write a checkpoint to {self.folder}", "make room on the disk, and pass --resume"):
                self.save(path, extra | {"random": gather_object([extra["random"]])})
            self.accelerator.wait_for_everyone()
            self.last_good = path

    def save(self, path: Path, extra: dict[str, Any]) -> None:
        """Whole tensors, however the ranks hold them, so that a run can go on at any stage."""
        learner, draft = self.learner, path.with_suffix(".partial")
        weights = learner.model.named_parameters()
        moments = {f"{key}.{name}": (weight, name) for key, weight in weights for name in learner.moments(weight)}
        files = {"model": learner.collect(self.weights), "optimizer": learner.collect(moments)}
        if not self.accelerator.is_main_process:
            return
        self.prune(keep=self.last_good)  # first, so that the disk need never hold three
        state = {"format_version": FORMAT_VERSION, "run": self.run, "log": self.log.state(), **extra}
        state |= {"scaler": learner.scaler.state_dict(), "skipped_steps": learner.skipped}
        with drafting(draft):
            for name, tensors in files.items():
                save_file(tensors, draft / f"{name}.safetensors")
            (draft / "state.json").write_text(json.dumps(state | {"checksums": self.checksums(draft, state)}))
        draft.rename(path)
        flush(self.folder)

    def restore(self, path: Path) -> None:
        weights = dict(self.learner.model.named_parameters())
        if self.saved["format_version"] == 1:  # it numbered them
            weights = {str(index): weight for index, weight in enumerate(weights.values())}
        with explained(f"restore {path}", "check --base_model"):
            for name, tensor in read_tensors(path / "model.safetensors", self.weights):
                weight, moment = self.weights[name]
                self.learner.write(weight, tensor, moment)
            for name, tensor in read_tensors(path / "optimizer.safetensors"):
                key, _, moment = name.rpartition(".")
                self.learner.write(weights[key], tensor, moment)
        if self.saved.get("scaler"):
            self.learner.scaler.load_state_dict(self.saved["scaler"])
        self.learner.skipped = self.saved.get("skipped_steps", 0)
        set_random_state(self.saved["random"][self.accelerator.process_index], self.accelerator.device)
        if self.accelerator.is_main_process:
            tqdm.write(printable(f"Resuming after update {self.log.step}, from {path}"))

    def prune(self, keep: Path | None) -> None:
        for path in self.folder.glob(f"step_{'[0-9]' * 9}.partial"):
            shutil.rmtree(path)
        for path in set(self.stored()) - {keep}:
            if {entry.name for entry in path.iterdir()} <= self.FILES:
                shutil.rmtree(path.rename(path.with_suffix(".partial")))  # half of one must not pass for a checkpoint
            for name in self.FILES:  # or else the user has put something beside them, which stays
                (path / name).unlink(missing_ok=True)

    def remove(self) -> None:
        """The saved model has taken their place. No rank goes on before it is on the disk."""
        self.accelerator.wait_for_everyone()
        if self.args.save_path and self.accelerator.is_main_process and self.folder.exists():
            self.prune(keep=None)
            for name in ("run.json", "run.partial", "lock"):
                (self.folder / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # the user has put something else there
                self.folder.rmdir()

    def report_finished(self) -> None:
        self.remove()
        self.accelerator.print(printable(f"This run has finished, and its model is {self.args.save_path}"))


# ---- Plumbing: running as a command


# Copied from train_policy_accelerate.py: main
def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with as_command(), if_room_runs_out():
        train(parse_args())


if __name__ == "__main__":
    main()
