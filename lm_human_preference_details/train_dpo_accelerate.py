"""Tune a language model on comparisons, with no reward model and no sampling: DPO, as in Rafailov et al. (2023).

  1. Call β (log π - log ρ) a response's score, where ρ is the starting model. A reward's optimal policy makes it so.
  2. Train those scores as a reward model's are trained: as logits that pick the response that people chose.

    python train_dpo_accelerate.py --base_model distilbert/distilgpt2 --label_dataset data/quickstart --lr 1e-4

Shapes: B comparisons, N responses each, L tokens in all. G7 is among the details in docs/details.md.
"""

import contextlib
import functools
import io
import json
import math
import os
import re
import resource
import shutil
import sys
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from importlib import import_module, metadata
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest import mock

import tyro


# Copied from train_policy_accelerate.py: RunArgs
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


@dataclass
class Task:
    query_length: int | None = None  # a longer query loses its oldest turns, then its start; None is all that fits
    response_length: int | None = None  # a longer response is cut, and has no EOS; None is half of the model's limit
    chat_template: bool = True  # put each query in the tokenizer's chat template, if it has one
    chat_template_kwargs: str = "{}"  # arguments for that template, as JSON: '{"enable_thinking": false}'


@dataclass
class Args(RunArgs):
    save_path: str = "models/dpo"  # folder for the tuned model; empty saves nothing
    label_dataset: str = "data/chat"  # comparisons: a file, a prepared folder, a Hub id or a 2019 label file
    eval_dataset: str = ""  # held-out comparisons; without them, a prepared folder's, or else the last tenth
    beta: float = 0.1  # the price of KL that the scores imply
    loss: Literal["dpo", "ipo"] = "dpo"  # IPO pulls the gap a token to 1 / 2 beta, where DPO would widen it for ever
    label_smoothing: float = 0  # DPO's share of labels that are taken to be wrong
    lr: float = 5e-6  # Adam's starting rate
    eps: float = 1e-8  # Adam's epsilon
    epochs: int = 1  # passes over the comparisons
    local_batch_size: int = 8  # comparisons a rank a step
    gradient_accumulation_steps: int = 1  # micro-batches that a batch is split into; must divide it
    print_sample_output_freq: int = 500  # updates between held-out checks, of which the last update has one; 0 is never
    task: Task = field(default_factory=Task)


# Copied from train_policy_accelerate.py: InputError to parse_flags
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


def parse_args(argv: Sequence[str] | None = None) -> Args:
    return parse_flags(argv, __doc__.splitlines()[0])


if __name__ == "__main__":  # --help and a wrong flag need not wait seconds for the libraries below
    with as_command():
        parse_args()

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import gather_object, send_to_device, set_seed
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from transformers import Conv1D

# ---- The algorithm


class Item(NamedTuple):
    prompt: list[int]
    responses: list[list[int]]  # the chosen one first; each ends with one EOS

    def tokens(self) -> Tensor:
        """The query once, as part 0, and then each response after its last token. -> [n, 3]: id, position and part."""
        parts = [(self.prompt[:-1], 0), *(([self.prompt[-1], *it][:-1], len(self.prompt) - 1) for it in self.responses)]
        return torch.tensor([(it, n, k) for k, (ids, start) in enumerate(parts) for n, it in enumerate(ids, start)])


def dpo_loss(log_ratios: Tensor, lengths: Tensor, args: Args) -> Tensor:
    """G7: one comparison's loss, from log π - log ρ and the tokens of each response, the chosen first. [N] -> []."""
    if args.loss == "ipo":
        a_token = log_ratios / lengths
        return (a_token[0] - a_token[1:] - 1 / (2 * args.beta)).square().mean()
    losses = -(args.beta * log_ratios).log_softmax(0)  # had each been the chosen one
    return (1 - args.label_smoothing) * losses[0] + args.label_smoothing * losses[1:].mean()


def packed_attention(module: nn.Module, *inputs: Tensor, masks: list[Tensor], **rest: Any) -> tuple[Tensor, None]:
    """A comparison at a time, on [1, heads, n, size]. Keys lose their common offset, for Pythia's true gradient."""
    each = zip(*(it.split(list(map(len, masks)), dim=2) for it in inputs[:3]), masks, strict=True)
    return torch.cat([SDPA(module, q, k - k[:, :, :1].detach(), v, mask, **rest)[0] for q, k, v, mask in each], 1), None


def response_logprobs(model: nn.Module, items: Sequence[Item], args: Args, device: torch.device) -> tuple[Tensor, ...]:
    """Each response's log-prob, summed over tokens: in one row, or else each in its own, pads last. -> B times [N]."""
    model.train(torch.is_grad_enabled())  # any dropout is for training alone
    head, responses = next(it for it in model.modules() if isinstance(it, Vocabulary)), [it.responses for it in items]
    rows = [it.tokens() for it in (items if head.packs else (Item(p, [r]) for p, each in items for r in each))]
    ids, positions, parts = nn.utils.rnn.pad_sequence([torch.cat(rows)] if head.packs else rows, True).unbind(2)
    masks = (((row[:, 2] == 0) | (row[:, 2] == row[:, 2:])).tril() for row in rows)  # the query, and its own response
    more = {"position_ids": positions, "masks": list(masks)} if head.packs else {}
    targets = [torch.tensor(it) for each in responses for it in each]
    ids, more, wanted, tokens = send((ids, more, parts.nonzero(as_tuple=True), torch.cat(targets)), device)
    half = torch.autocast(device.type, DTYPES[args.dtype], args.dtype != "fp32" and not args.zero_stage)  # ZeRO casts
    with half, head.register_forward_pre_hook(lambda _, inputs: inputs[0][wanted][None]):  # a query needs no logits
        a_token = -F.cross_entropy(model(ids, **more, use_cache=False).logits[0], tokens, reduction="none")
    return torch.stack([it.sum() for it in a_token.split(list(map(len, targets)))]).split(list(map(len, responses)))


def judge(logprobs: Tensor, reference: list[float], item: Item, args: Args) -> Tensor:
    """One comparison's STATISTICS. The chosen response's log-prob often falls too, so both are logged. [N] -> [6]."""
    before, lengths = send(torch.tensor([reference, list(map(len, item.responses))]), logprobs.device)
    scores, loss = args.beta * (logprobs - before), dpo_loss(logprobs - before, lengths, args)
    is_right = scores[0] > scores[1:].max()  # a tie is no win
    return torch.stack([loss, scores[0], scores[1:].mean(), logprobs[0], logprobs[1:].mean(), is_right])


def deal(order: Any, args: Args, accelerator: Accelerator) -> list[list[list[int]]]:
    """This rank's micro-batches, by step. The order's start fills the last batch, so that no comparison is left out."""
    size, ranks = args.local_batch_size, accelerator.num_processes
    batches = np.resize(order, (math.ceil(len(order) / size / ranks), size, ranks))[..., accelerator.process_index]
    return batches.reshape(len(batches), args.gradient_accumulation_steps, -1).tolist()


@torch.no_grad()
def measure(model: nn.Module, items: list[Item], order: Any, args: Args, accelerator: Accelerator) -> list[Any]:
    """The log-probs of all the items, in the micro-batches that training uses, so that both round alike."""
    parts, found = [part for batch in deal(order, args, accelerator) for part in batch], list[Any]()
    for part in tqdm(parts, "log-probs", leave=False, delay=5, disable=not accelerator.is_main_process):
        logprobs = response_logprobs(model, [items[index] for index in part], args, accelerator.device)
        found += zip(part, (row.tolist() for row in logprobs), strict=True)
    return [row for _, row in sorted(dict(reversed(gather_object(found))).items())]


def train(args: Args) -> None:
    args, accelerator = start(args)
    config, tokenizer = open_base(args)
    items, held_out = load_comparisons(args, config, tokenizer, accelerator)
    run = Run(args, zlib.crc32(json.dumps([items, held_out]).encode()), accelerator)
    if args.dry_run or run.is_finished:
        return accelerator.print("This run has finished." if run.is_finished else "The flags and data pass.")

    model, adam = prepare(load_model(args, config, args.dtype), args, accelerator)
    scaler = torch.GradScaler(accelerator.device.type, 2**12, enabled=args.dtype == "fp16" and not args.zero_stage)
    orders = list(map(np.random.default_rng(args.seed).permutation, [len(items)] * args.epochs))
    batches = [batch for order in orders for batch in deal(order, args, accelerator)]
    # The reference is the model before its first step, so no second one is held.
    sides = (items, orders[0]), (held_out, np.arange(len(held_out)))
    reference, held_reference = run.start(scaler) or [measure(model, *side, args, accelerator) for side in sides]

    for step in tqdm(range(run.step + 1, len(batches) + 1), args.exp_name, disable=not accelerator.is_main_process):
        results: dict[str, list[list[float]]] = {"train": []}
        for group in adam.param_groups:
            group["lr"] = group["peak_lr"] * anneal(step - 1, len(batches), args.warmup_steps, args.scheduler)
        for part in batches[step - 1]:
            with accelerator.accumulate(model):
                logprobs = response_logprobs(model, [items[index] for index in part], args, accelerator.device)
                judged = [judge(row, reference[i], items[i], args) for row, i in zip(logprobs, part, strict=True)]
                accelerator.backward(scaler.scale(torch.stack(judged)[:, 0].mean()))
            results["train"] += gather_object([[*row, group["lr"]] for row in torch.stack(judged).tolist()])
        if not args.zero_stage:  # DeepSpeed has clipped and stepped in the backward pass
            scaler.unscale_(adam)
            nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm or math.inf)
            scaler.step(adam)
            scaler.update()
            adam.zero_grad()
        if held_out and (every := args.print_sample_output_freq) and (step % every == 0 or step == len(batches)):
            rows = zip(measure(model, *sides[1], args, accelerator), held_reference, held_out, strict=True)
            results["test"] = [judge(torch.tensor(row), before, item, args).tolist() for row, before, item in rows]
        run.log(step, results, (tokenizer.batch_decode([item.prompt, *item.responses]) for item in held_out[:16]))
        if args.save_path and args.checkpoint_every and step % args.checkpoint_every == 0:
            run.checkpoint(scaler=scaler.state_dict(), reference=[reference, held_reference])

    if args.save_path:
        save_model(model, config, tokenizer, run)
    accelerator.print(", ".join(f"{name} {value:.3g}" for name, value in run.last.items()))
    accelerator.end_training()


# Copied from train_policy_accelerate.py: make_adam to anneal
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


# ---- Plumbing: the comparisons, the launch, the model, and then logs and checkpoints

CONVERT = "or convert it with `lmhp-prepare SOURCE --output_dir DIR`"
open_tokenizer = functools.partial(transformers.AutoTokenizer.from_pretrained, sanitize_control_tokens=True)
gpt2_tokenizer = functools.cache(lambda: open_tokenizer("openai-community/gpt2"))
DTYPES = {None: torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SDPA = transformers.AttentionInterface()["sdpa"]
send = functools.partial(send_to_device, non_blocking=not torch.mps.is_available())  # MPS would corrupt such a copy
FORMAT_VERSION = 2
STATISTICS = "loss", "chosen_score", "rejected_score", "chosen_logprob", "rejected_logprob", "accuracy", "lr"
# A resumed run may differ in what it logs and how it fits in memory, and on request in its rates and its loss.
FREE = r"exp_name|track|wandb.*|cuda|print.*|checkpoint.*|resume|allow.*|overwrite|dry_run|gradient.*|.*(dataset|path)"
TUNING = r"beta|loss|label_smoothing|(lora_)?lr|eps|adam_.*|scheduler|warmup_steps|max_grad_norm|epochs|dropout"
NO_CODE = mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1")  # a checkpoint holds tensors, and only these:
ZERO_TYPES = ["runtime.zero.config.ZeroStageEnum", "utils.fragment_address"]
ZERO_TYPES += ["runtime.fp16.loss_scaler.LossScaler", "runtime.fp16.loss_scaler.DynamicLossScaler"]


# Copied from train_policy_accelerate.py: first_line to peak_memory_gib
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


def read_rows(name: str, side: str) -> dict[str, Any]:
    """By place: those of the Hub, a prepared folder or a file. A line stays text until its place can be named."""
    with explained(f"read {name}", f"check that name, and save the file as JSON lines in UTF-8, {CONVERT}"):
        if re.fullmatch(r"\w+/o(ff|n)line_\d+k\.json", name) and not Path(name).exists():
            name = transformers.utils.cached_file("vwxyzjn/lm-human-preferences", name, repo_type="dataset")
        if re.fullmatch(r"(?!data/)[\w-]+/(?!.*\.(json|csv))[\w.-]+", name) and not Path(name).exists():
            rows = import_module("datasets").load_dataset(name)[side]
            return {f"{name} row {number}": row for number, row in enumerate(rows, 1)}
        folders = ("train", "") if side == "train" else ("valid", "test", "")
        path = next(filter(Path.exists, (Path(name, it, "comparisons.jsonl") for it in folders)), Path(name))
        assert path.stat().st_size <= 2**30, "it is over the limit of 1 GiB"
        assert (text := (data := path.read_bytes()).decode(json.detect_encoding(data))).strip("[] \r\n"), "it is empty"
        kind, rows = ("item", json.loads(text)) if text.lstrip()[0] == "[" else ("line", re.split(r"\r\n?|\n", text))
        return {f"{path} {kind} {number}": row for number, row in enumerate(rows, 1) if str(row).strip()}


def read_comparison(row: Any) -> tuple[str, list[dict[str, str]], list[str]]:
    """Its query, its turns, and its responses with the chosen one first."""
    row = json.loads(row) if isinstance(row, str) else row
    if "chosen" in row:
        row = row | {"responses": [row["chosen"], row["rejected"]], "best": 0}
    query, responses = row.get("query", row.get("prompt")), row.get("responses")
    if "sample0" in row:  # A10: 2019's files hold GPT-2's ids, and 50259 is their pad
        ids = [query, *(row[f"sample{n}"] for n in range(len(row)) if f"sample{n}" in row)]
        query, *responses = gpt2_tokenizer().batch_decode([[it for it in text if it != 50259] for text in ids])
    assert isinstance(responses, list) and {*map(type, [query, *responses])} == {str}, f"a text is not in {list(row)}"
    best = re.sub(r"\.0+$", "", str(row.get("best")).strip())  # exports quote numbers
    assert responses[1:] and best in map(str, range(len(responses))), f"`best` is {best}, of {len(responses)} from 0"
    return query, row.get("messages") or [{"role": "user", "content": query}], [responses.pop(int(best)), *responses]


def tokenise(query: str, turns: list[dict[str, str]], responses: list[str], tokenizer: Any, args: Args) -> Item:
    """As stock transformers does, except that text which spells a special token stays text."""
    if tokenizer.chat_template:
        assert turns[-1]["role"] != "assistant", "the last of its `messages` is the assistant's"
        chat = functools.partial(tokenizer.apply_chat_template, **json.loads(args.task.chat_template_kwargs))
        prompt = chat(turns, add_generation_prompt=True).input_ids
        rows = [chat([*turns, {"role": "assistant", "content": it.removeprefix(" ")}]).input_ids for it in responses]
    else:  # an empty query is the start of a document
        prompt, *rows = tokenizer([query + text for text in ("", *responses)], split_special_tokens=True).input_ids
        opening = [] if os.path.commonprefix([prompt, *rows]) else [tokenizer.eos_token_id]
        prompt, rows = opening + prompt, [[*opening, *row, tokenizer.eos_token_id] for row in rows]
    start = len(os.path.commonprefix([prompt, *rows]))
    ends = (next((n for n in range(start, len(row)) if row[n] in tokenizer.ends), len(row)) for row in rows)
    return Item(prompt[:start], [row[start : end + 1] for row, end in zip(rows, ends, strict=True)])


def read_item(place: str, row: Any, tokenizer: Any, limit: int, counts: Counter[str], args: Args) -> Item:
    with explained(f"use {place}", f"give it a `query`, two or more `responses` and the `best` of them, {CONVERT}"):
        (query, turns, texts), length = read_comparison(row), args.task.response_length or limit // 2
        item = whole = tokenise(query, turns, texts, tokenizer, args)
    responses = [ids if len(ids) <= length + 1 else ids[:length] for ids in item.responses]
    room = min(limit - max(map(len, responses)), (args.task.query_length or limit) + tokenizer.frame)
    while len(item.prompt) > room:  # the oldest exchange goes, but never a system message; then the query's start
        asks, last = [n for n, turn in enumerate(turns) if turn["role"] == "user"], turns[-1]["content"]
        require(last if tokenizer.chat_template else query, f"{place} takes over {room} tokens; change a --task length")
        query, kept = query[len(query) // 32 + 1 :], turns[-1] | {"content": last[len(last) // 32 + 1 :]}
        turns = turns[: asks[0]] + turns[asks[1] :] if asks[1:] else [*turns[:-1], kept]
        item = tokenise(query, turns, texts, tokenizer, args)
    counts.update({"cut": int((item.prompt, responses) != whole), "identical": int(responses[0] in responses[1:])})
    return Item(item.prompt, responses)


def load_comparisons(args: Args, config: Any, tokenizer: Any, accelerator: Accelerator) -> list[list[Item]]:
    """The items to train on, and those to hold out."""
    name, limit = args.label_dataset, getattr(config.get_text_config(), "max_position_embeddings", 4096)
    require_range(args, 1, limit - 2, "task.response_length task.query_length")
    rows, other = [*read_rows(name, "train").items()], args.eval_dataset or name * Path(name, "test").is_dir()
    count = len(rows) - (0 if other else len(rows) // 10)
    sides = rows[:count], [*read_rows(other, "test").items()] if other else rows[count:]
    counts = Counter({"train": count, "held out": len(sides[1])})
    items = [[read_item(*row, tokenizer, limit, counts, args) for row in side] for side in sides]
    accelerator.print(f"Comparisons: {', '.join(f'{count} {kind}' for kind, count in counts.items())}.")
    return items


def start(args: Args) -> tuple[Args, Accelerator]:
    """Check the flags, join the other ranks, and complete the flags from the launch."""
    require_range(args, 1, math.inf, "epochs local_batch_size gradient_accumulation_steps")
    require_range(args, 0, math.inf, "beta eps lora_alpha", open_below=True)
    require_range(args, 0, 2**31, "seed lr lora_lr lora_rank weight_decay warmup_steps max_grad_norm checkpoint_every")
    require_range(args, 0, 0.999999, "label_smoothing adam_beta1 adam_beta2 dropout")
    is_zero, steps = os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true", args.gradient_accumulation_steps
    on_cpu = not args.cuda or not torch.accelerator.is_available()
    group = InitProcessGroupKwargs("gloo" if on_cpu and "RANK" in os.environ else "nccl", timeout=timedelta(hours=2))
    accelerator = Accelerator(cpu=on_cpu and not is_zero, mixed_precision="no", kwargs_handlers=[group])
    accelerator.gradient_accumulation_steps = steps
    transformers.integrations.unset_hf_deepspeed_config()  # the engine splits the model, once it has its adapters
    torch.backends.cuda.enable_cudnn_sdp(False)  # it can give NaN gradients on H100 and later
    dtype: Any = args.dtype or os.environ.get("ACCELERATE_MIXED_PRECISION", "no").replace("no", "fp32")
    stage = (args.zero_stage or accelerator.state.deepspeed_plugin.zero_stage or 1) if is_zero else None
    for flags, is_met, need in (
        ("gradient_acc", args.local_batch_size % steps == 0, "a --local_batch_size that it divides"),
        ("lora_", args.lora_rank, "a --lora_rank"),
        ("label_smoothing", args.loss == "dpo", "--loss dpo"),
        ("allow_changes", args.resume, "--resume"),
        ("offload_param|stay_sharded", stage == 3, "--zero_stage 3"),
        ("zero_stage|offload_", is_zero, "`accelerate launch --config_file deepspeed.yaml`"),
    ):
        for name in (name for name, it in vars(args).items() if re.match(flags, name) and it != getattr(Args, name)):
            require(is_met, f"--{name} needs {need}; add that, or drop it")
    return replace(args, dtype=dtype, zero_stage=stage), accelerator


def open_base(args: Args) -> tuple[Any, Any]:
    name, trust = args.base_model, {"trust_remote_code": args.trust_remote_code}
    with explained(f"open the model {name}", "check --base_model, and --task.chat_template_kwargs"):
        config, tokenizer = transformers.AutoConfig.from_pretrained(name, **trust), open_tokenizer(name, **trust)
        tokenizer.chat_template = tokenizer.chat_template if args.task.chat_template else None
        has_bos, is_ours = tokenizer.bos_token_id in tokenizer.encode("")[:1], Path(name, "training.json").exists()
        config.reads_bos = getattr(config, "reads_bos", has_bos and not is_ours)  # format 1 trained without it
        if has_bos and not config.reads_bos:
            tokenizer.add_bos_token = False
        tokenizer.ends = [int(tokenizer.eos_token_id)]
        with contextlib.suppress(OSError):  # Gemma's turns end with another token
            tokenizer.ends += np.atleast_1d(transformers.GenerationConfig.from_pretrained(name).eos_token_id).tolist()
        tokenizer.frame = len(tokenise("", [{"role": "user", "content": ""}], [], tokenizer, args).prompt)
    for key, value in vars(text := config.get_text_config()).items():  # A8: some apply dropout as a function
        if re.search("dropout|pdrop", key) and type(value) in (int, float) and args.dropout is not None:
            setattr(text, key, float(args.dropout))
    return config, tokenizer


class Vocabulary(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):  # logits reach hundreds, where bf16 steps by a nat
            return F.linear(hidden.float(), self.weight.float(), None if self.bias is None else self.bias.float())


def load_model(args: Args, config: Any, dtype: str | None = None) -> Any:
    """With any adapters. Weights that train are in fp32, and frozen ones in the `dtype`."""
    options = {"dtype": DTYPES[dtype if args.lora_rank and not args.lora_train_rest else None], "config": config}
    transformers.AttentionInterface.register("dpo", packed_attention)
    with explained(f"load {args.base_model} to train", "check --base_model and --lora_targets"):
        load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, output_loading_info=True)
        lm, report = load(args.base_model, trust_remote_code=args.trust_remote_code, use_kernels=False, **options)
        assert not report["missing_keys"], f"it lacks {min(report['missing_keys'])}"
        is_plain = re.match(r"transformers\.models\.(gpt2|opt|gpt_neox|llama|mistral|qwen[23])\.", type(lm).__module__)
        head, packs = lm.get_output_embeddings(), is_plain and not getattr(config, "sliding_window", None)
        head.__class__, head.packs = Vocabulary, packs  # see `response_logprobs`
        if packs:
            lm.set_attn_implementation("dpo")
        for name in [name for name, it in lm.named_modules() if type(it) is transformers.activations.NewGELUActivation]:
            lm.set_submodule(name, nn.GELU("tanh"))  # the same function in one operation, not eight
        set_seed(args.seed)
        if args.gradient_checkpointing:
            lm.activation_checkpointing_enable()
        if args.lora_rank:
            peft, wanted = import_module("peft"), "|".join(map(re.escape, args.lora_targets.replace(",", " ").split()))
            targets = [n for n, it in lm.named_modules() if type(it) in (nn.Linear, Conv1D) and re.search(wanted, n)]
            lora = peft.LoraConfig("CAUSAL_LM", r=args.lora_rank, fan_in_fan_out=config.model_type == "gpt2")
            lm = peft.get_peft_model(lm, replace(lora, lora_alpha=args.lora_alpha, target_modules=targets))
    for name, weight in lm.named_parameters():
        weight.requires_grad |= args.lora_train_rest and not name.endswith("base_layer.weight")
    return lm


def prepare(lm: nn.Module, args: Args, accelerator: Accelerator) -> tuple[Any, Any]:
    groups = defaultdict(list)  # C3: adapters have their own rate. C4: biases and norms have no decay.
    for name, weight in filter(lambda pair: pair[1].requires_grad, lm.named_parameters()):
        decay = args.weight_decay * (args.decay_all or weight.ndim > 1)
        groups[args.lora_lr if ".lora_" in name else args.lr, decay].append(weight)
    settings = [{"params": params, "peak_lr": lr, "weight_decay": decay} for (lr, decay), params in groups.items()]
    adam = make_adam(settings, args.lr, args.eps, args)
    if args.zero_stage:
        config = accelerator.state.deepspeed_plugin.deepspeed_config
        config |= {name: {"enabled": args.dtype == name} for name in ("bf16", "fp16")}
        config |= {"gradient_clipping": args.max_grad_norm, "zero_force_ds_cpu_optimizer": False}
        config |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": args.gradient_accumulation_steps}
        offloads = {name: {"device": "cpu"} for name in ("offload_optimizer", "offload_param") if getattr(args, name)}
        config["zero_optimization"] |= {"stage": args.zero_stage, **offloads}
    return accelerator.prepare(lm, adam)[0], adam


def save_model(model: nn.Module, config: Any, tokenizer: Any, run: "Run") -> None:
    """The trained weights, or DeepSpeed's master copy, go into a fresh model in fp32, which rounds none of it away."""
    args, named = run.args, run.accelerator.unwrap_model(model).named_parameters()
    read = import_module("deepspeed.utils").safe_get_full_fp32_param if args.zero_stage else Tensor.detach
    each = ((name, read(weight)) for name, weight in named if weight.requires_grad)
    if weights := {name: weight.cpu() for name, weight in each if run.is_main}:
        (lm := load_model(args, config)).load_state_dict(weights, strict=False)
        if args.lora_rank and not args.lora_train_rest:
            lm.save_pretrained(run.draft / "adapter", save_embedding_layers=False)
        (lm.merge_and_unload() if args.lora_rank else lm).save_pretrained(run.draft)
        tokenizer.save_pretrained(run.draft)
        run.publish(run.path, seconds=time.time() - run.started, peak_memory_gib=peak_memory_gib())
        print(f"Saved {printable(args.save_path)}")


def own_record(folder: Path, fix: str = "") -> dict[str, Any]:
    """A model's or a checkpoint's, if the folder holds just what this trainer saved there. With a `fix`, it must."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads((folder / "training.json").read_bytes())
        require(record["format_version"] <= FORMAT_VERSION, f"{folder} is in a newer format; upgrade the script")
        if record["beta"] and record["files"].items() == {it for it in listing(folder) if it[0] != "training.json"}:
            return record
    require(not fix or not (folder.is_file() or any(folder.glob("*"))), f"{folder} is not as DPO saved it; {fix}")
    return {}


class Run:
    """Writes runs/<name>/, and keeps the latest checkpoint until the model is saved. Opening it changes nothing."""

    def __init__(self, args: Args, checksum: int, accelerator: Accelerator) -> None:
        self.args, self.accelerator, self.is_main = args, accelerator, accelerator.is_main_process
        self.path, fix = Path(args.save_path or "runs/none").resolve(), "choose another --save_path"
        self.draft, self.started = Path(f"{self.path}.checkpoints", "partial"), time.time()
        nearest = next(filter(Path.exists, self.draft.parents))
        require(nearest.is_dir() and os.access(nearest, os.W_OK), f"you cannot write to {nearest}; {fix}")
        require(self.path != Path(args.base_model).resolve(), f"saving would replace --base_model; {fix}")
        settings = {name: it for name, it in asdict(args).items() if not re.fullmatch(FREE, name)}
        settings |= {"label_dataset": checksum, "world_size": accelerator.num_processes}
        done, stored = own_record(self.path, fix), sorted(self.draft.parent.glob("step_*"))
        self.is_finished = args.resume and done.get("settings") == settings
        require(self.is_finished or args.overwrite or not done, f"{self.path} already exists; {fix}, or --overwrite")
        require(args.resume or args.overwrite or not stored, f"{self.path} is unfinished; pass --resume or --overwrite")
        self.saved = own_record(stored[-1], "remove it, to start again") if stored and args.resume else {}
        for name in (name for name, old in self.saved.get("settings", {}).items() if old != settings[name]):
            fix = "pass --allow_changes" if (is_tuning := re.fullmatch(TUNING, name)) else "--overwrite alone"
            require(is_tuning and args.allow_changes, f"{stored[-1]} has another --{name}; put that back, or {fix}")
        self.folder = Path("runs", self.saved.get("run", f"{args.exp_name}__{args.seed}__{time.time_ns()}"))
        libraries = {name: metadata.version(name) for name in ("torch", "transformers", "accelerate", "peft")}
        self.record = {"format_version": FORMAT_VERSION, **asdict(args), "versions": libraries, "settings": settings}
        self.record |= {"world_size": accelerator.num_processes, "run": self.folder.name}
        self.step, self.last = self.saved.get("step", 0), self.saved.get("last_metrics", {})

    def start(self, scaler: torch.GradScaler) -> Any:
        """Open the logs, go on from any checkpoint, and return its reference log-probs."""
        if self.is_main:
            self.prune(keep=self.step)
            if self.args.track:
                with explained("start wandb", "run `wandb login`, set WANDB_MODE=offline, or drop --track"):
                    options = {"name": self.folder.name, "config": self.record, "sync_tensorboard": True}
                    import_module("wandb").init(self.args.wandb_entity, self.args.wandb_project_name, **options)
            self.board = SummaryWriter(self.folder, purge_step=self.step + 1)
            (self.folder / "args.json").write_text(json.dumps(self.record, indent=2))
            for name in ("metrics.jsonl", "samples.jsonl"):  # the steps after the checkpoint will be logged again
                with (self.folder / name).open("ab") as file:
                    file.truncate(min(file.tell(), self.saved.get("logs", {}).get(name, 0)))
        if self.saved:
            types = [attrgetter(name)(import_module("deepspeed")) for name in ZERO_TYPES if self.args.zero_stage]
            with explained("restore the checkpoint", "remove it"), torch.serialization.safe_globals(types), NO_CODE:
                self.accelerator.load_state(self.draft.with_name(f"step_{self.step:09d}"))
            scaler.load_state_dict(self.saved["scaler"])
        return self.saved.get("reference")

    def log(self, step: int, results: dict[str, list[list[float]]], texts: Iterable[list[str]]) -> None:
        """The mean of each statistic, and the first held-out comparisons with their own."""
        means = {f"{side}/{STATISTICS[n]}": it for side in results for n, it in enumerate(np.mean(results[side], 0))}
        require(math.isfinite(sum(means.values())), f"the loss is not finite at update {step}; lower the --lr")
        self.step, self.last = step, means
        if not self.is_main:
            return
        pairs = zip((dict(zip(STATISTICS, row, strict=False)) for row in results.get("test", [])), texts, strict=False)
        samples = [{"query": query, "responses": responses} | stats for stats, (query, *responses) in pairs]
        for name, rows in (("metrics", [means]), ("samples", samples)):
            with (self.folder / f"{name}.jsonl").open("a") as file:
                file.writelines(json.dumps({"step": step} | row) + "\n" for row in rows)
        for name, value in means.items():
            self.board.add_scalar(name, value, step)
        self.board.flush()

    def checkpoint(self, **state: Any) -> None:
        self.accelerator.save_state(self.draft)
        self.accelerator.wait_for_everyone()
        if self.is_main:
            self.publish(self.draft.with_name(f"step_{self.step:09d}"), logs=dict(listing(self.folder)), **state)
        self.accelerator.wait_for_everyone()

    def publish(self, path: Path, **more: Any) -> None:
        """The draft becomes this folder, whole or not at all, and takes the place of older checkpoints."""
        more |= {"step": self.step, "last_metrics": self.last, "files": dict(listing(self.draft))}
        (self.draft / "training.json").write_text(json.dumps(self.record | more))
        os.sync()
        if self.args.overwrite and own_record(path, f"move it away, and take the new one from {self.draft}"):
            path.rename(self.draft.with_name("step_"))  # for `prune`
        self.draft.rename(path)
        self.prune(keep=self.step * (path != self.path))

    def prune(self, keep: int) -> None:
        old = (path for path in self.draft.parent.glob("step_*") if path.name != f"step_{keep:09d}")
        for path in (self.draft, *filter(own_record, old)):
            shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.draft.parent.rmdir()  # if it is empty


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with as_command():
        train(parse_args())


if __name__ == "__main__":
    main()
