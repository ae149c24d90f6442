"""Tune a language model on comparisons, with no reward model and no sampling: DPO, as in Rafailov et al. (2023).

  1. Measure, once, the log-prob that the starting model gives each response. That is the reference, ρ.
  2. Call β (log π - log ρ) a response's score. Any reward has an optimal policy for which this holds, up to a constant.
  3. Train those scores as a reward model's are trained: as logits that pick the response that people chose.

    python lm_human_preference_details/train_dpo_accelerate.py --base_model distilbert/distilgpt2 \\
        --label_dataset data/quickstart --lr 1e-4

Shapes: B comparisons, N responses each, L tokens in all. G7 is among the details in docs/details.md.
"""

import atexit
import codecs
import contextlib
import functools
import io
import itertools
import json
import math
import os
import re
import shutil
import sys
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from importlib.metadata import version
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
    query_length: int | None = (
        None  # a longer query loses its start, or its oldest turns; None is what there is room for
    )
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
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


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


def parse_flags(argv: Sequence[str] | None, description: str, **options: Any) -> Args:
    """Parse the command line, with tyro's boxed complaints cut down to one line."""
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            config = (tyro.conf.AvoidSubcommands,)
            return tyro.cli(Args, args=argv, description=description, use_underscores=True, config=config, **options)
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

import datasets
import huggingface_hub
import numpy as np
import peft
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import gather_object, set_seed
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.pytorch_utils import Conv1D

# ---- The algorithm


class Item(NamedTuple):
    prompt: list[int]
    responses: list[list[int]]  # the chosen one first; each ends with one EOS


def dpo_loss(log_ratios: Tensor, lengths: Tensor, args: Args) -> Tensor:
    """G7: one comparison's loss, from log π - log ρ and the tokens of each response, the chosen first. [N] -> []."""
    if args.loss == "ipo":
        a_token = log_ratios / lengths
        return (a_token[0] - a_token[1:] - 1 / (2 * args.beta)).square().mean()
    losses = -(args.beta * log_ratios).log_softmax(0)  # had each been the chosen one
    return (1 - args.label_smoothing) * losses[0] + args.label_smoothing * losses[1:].mean()


def response_logprobs(model: nn.Module, items: Sequence[Item], args: Args, device: torch.device) -> tuple[Tensor, ...]:
    """Each response's log-prob, summed over its tokens. -> B times [N]."""
    pairs = [(item.prompt, response) for item in items for response in item.responses]
    # Pads go on the right, where no causal model sees them.
    ids = pad_sequence([torch.tensor(prompt + response) for prompt, response in pairs], True).to(device)
    wanted = pad_sequence([torch.arange(len(p + r)) >= len(p) for p, r in pairs], True).to(device)[:, 1:]
    head = next(module for module in model.modules() if isinstance(module, Vocabulary))
    is_half = args.dtype != "fp32" and not args.zero_stage  # DeepSpeed casts the weights instead
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0][wanted][None]):  # a query needs no logits
        with torch.autocast(device.type, DTYPES[args.dtype] if is_half else None, is_half):
            logits = model(ids[:, :-1], use_cache=False).logits[0]
    a_token = -F.cross_entropy(logits, ids[:, 1:][wanted], reduction="none")
    sums = torch.stack([part.sum() for part in a_token.split([len(response) for _, response in pairs])])
    return sums.split([len(item.responses) for item in items])


def judge(logprobs: Tensor, reference: list[float], item: Item, args: Args) -> dict[str, Tensor]:
    """One comparison's loss and statistics. The chosen response's log-prob often falls too, so both are logged."""
    log_ratios = logprobs - logprobs.new_tensor(reference)
    return {
        "loss": dpo_loss(log_ratios, logprobs.new_tensor(list(map(len, item.responses))), args),
        "accuracy": (log_ratios[0] > log_ratios[1:]).all().float(),  # a tie is no win
        "chosen_score": args.beta * log_ratios[0],
        "rejected_score": args.beta * log_ratios[1:].mean(),
        "chosen_logprob": logprobs[0],
        "rejected_logprob": logprobs[1:].mean(),
    }


def deal(order: Any, args: Args, accelerator: Accelerator) -> list[list[list[int]]]:
    """This rank's micro-batches, by step. The order's start fills the last batch, so that no comparison is left out."""
    size, ranks = args.local_batch_size, accelerator.num_processes
    batches = np.resize(order, (math.ceil(len(order) / size / ranks), size, ranks))[..., accelerator.process_index]
    return batches.reshape(len(batches), args.gradient_accumulation_steps, -1).tolist()


@torch.no_grad()
def measure(model: nn.Module, items: list[Item], order: Any, args: Args, accelerator: Accelerator) -> list[Any]:
    """The log-probs of all the items, in the micro-batches that training uses, so that both round alike."""
    parts, found = list(itertools.chain(*deal(order, args, accelerator))), []
    for part in tqdm(parts, "log-probs", leave=False, delay=5, disable=not accelerator.is_main_process):
        logprobs = response_logprobs(model.eval(), [items[index] for index in part], args, accelerator.device)
        found += zip(part, (row.tolist() for row in logprobs), strict=True)
    return [row for _, row in sorted(dict(reversed(gather_object(found))).items())]


def means(group: str, results: list[dict[str, Tensor]]) -> dict[str, float]:
    return {f"{group}/{name}": float(np.mean([row[name].item() for row in results])) for name in results[0]}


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
    set_seed(args.seed, device_specific=True)
    # The reference is the model before its first step, so no second one is held.
    sides = (items, orders[0]), (held_out, range(len(held_out)))
    reference, held_reference = run.restore(scaler) or [measure(model, *side, args, accelerator) for side in sides]

    for step in run.steps(len(batches)):
        results = []
        for group in adam.param_groups:
            group["lr"] = group["peak_lr"] * anneal(step - 1, len(batches), args.warmup_steps, args.scheduler)
        for part in batches[step - 1]:
            with accelerator.accumulate(model.train()):
                logprobs = response_logprobs(model, [items[index] for index in part], args, accelerator.device)
                judged = [judge(row, reference[i], items[i], args) for row, i in zip(logprobs, part, strict=True)]
                accelerator.backward(scaler.scale(torch.stack([result["loss"] for result in judged]).mean()))
            results += [{name: value.detach().cpu() for name, value in result.items()} for result in judged]
        if not args.zero_stage:  # DeepSpeed has clipped and stepped in the backward pass
            scaler.unscale_(adam)
            nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm or math.inf)
            scaler.step(adam)
            scaler.update()
            adam.zero_grad()
        metrics, samples = means("train", gather_object(results)) | {"train/lr": adam.param_groups[0]["lr"]}, []
        if held_out and (every := args.print_sample_output_freq) and (step % every == 0 or step == len(batches)):
            rows = zip(measure(model, *sides[1], args, accelerator), held_reference, held_out, strict=True)
            metrics |= means("test", results := [judge(torch.tensor(row), *rest, args) for row, *rest in rows])
            samples = [as_sample(*pair, tokenizer) for pair in zip(held_out[:16], results, strict=False)]
        run.log(step, metrics, samples)
        if args.save_path and args.checkpoint_every and step % args.checkpoint_every == 0:
            run.checkpoint(step, scaler=scaler.state_dict(), reference=[reference, held_reference])

    weights = trained_weights(model, args, accelerator) if args.save_path else {}
    model, adam = accelerator.free_memory(model, adam)
    run.finish(lambda folder: save_model(weights, config, tokenizer, folder, args))


# Copied from train_policy_accelerate.py: make_adam to anneal
def make_adam(parameters: Iterable[Any], lr: float, eps: float, args: RunArgs) -> torch.optim.Adam:
    """A27: TensorFlow adds eps before it corrects the bias, which is torch's Adam with an eps that starts larger."""

    def rescale_eps(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            for weight in [weight for weight in group["params"] if weight.grad is not None][:1]:
                step = int(optimizer.state[weight].get("step", 0)) + 1  # not a count of calls: ZeRO steps in parts
                group["eps"] = eps / math.sqrt(1 - group["betas"][1] ** step)

    betas = args.adam_beta1, args.adam_beta2
    optimizer = torch.optim.AdamW(parameters, lr, betas, eps, args.weight_decay, fused=True)
    if args.use_tensorflow_adam:
        optimizer.register_step_pre_hook(rescale_eps)
    return optimizer


def anneal(step: int, steps: int, warmup: int, scheduler: str, per_update: int = 1) -> float:
    """The share of its rate at an optimiser step, from 0. A12, A25: it falls between updates. C5: after a warm-up."""
    if step < warmup:
        return step / warmup
    progress = max(step - step % per_update - warmup, 0) / (steps - warmup)
    return {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1}[scheduler]


# ---- Plumbing: reading comparisons

CONVERT = "or convert it with `lmhp-prepare SOURCE --output_dir DIR`"
Rows = Sequence[tuple[str, dict[str, Any]]]  # each object, after the place that an error should name


# Copied from train_policy_accelerate.py: first_line to explained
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


# Copied from train_policy_accelerate.py: as_unicode to require_text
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


def read_rows(name: str, flag: str, side: str) -> Rows:
    """Those of a file, which is read whole, of a prepared folder, or of the Hub."""
    with explained(f"read {name}", f"check {flag}, {CONVERT}"):
        if re.fullmatch(r"\w+/o(ff|n)line_\d+k\.json", name) and not Path(name).exists():
            name = huggingface_hub.hf_hub_download("vwxyzjn/lm-human-preferences", name, repo_type="dataset")
        if re.fullmatch(r"(?!data/)[\w-]+/[\w.-]+(?<!\.json)(?<!\.jsonl)", name) and not Path(name).exists():
            return [(f"{name} row {n}", row) for n, row in enumerate(datasets.load_dataset(name, split=side), 1)]
        places = [Path(name, folder, "comparisons.jsonl") for folder in ("valid",) * (side == "test") + (side, "")]
        path = next(filter(Path.exists, places), Path(name))
        require(path.stat().st_size <= 2**30, f"{path} is over the limit of 1 GiB; use a part of it")
        return parse_rows(path.read_bytes(), str(path), "comparisons", flag)


def read_comparison(row: dict[str, Any], place: str) -> tuple[str, list[dict[str, str]], list[str]]:
    """Its query, its turns, and its responses with the chosen one first."""
    if {"chosen", "rejected"} <= row.keys():
        row = row | {"responses": [row["chosen"], row["rejected"]], "best": 0}
    texts = [row.get("query", row.get("prompt")), *(it if isinstance(it := row.get("responses"), list) else [])]
    if "sample0" in row:  # A10: 2019's files hold GPT-2's ids, and 50259 is their pad
        with explained(f"read {place} as GPT-2's ids", "mend that item"):
            rows = (row[name] for name in ("query", *map("sample{}".format, range(len(row)))) if name in row)
            texts = [gpt2_tokenizer().decode([token for token in ids if token != 50259]) for ids in rows]
    layout = f"{place} has an unknown layout; give it `query`, two or more `responses` and `best`, {CONVERT}"
    require(texts[2:] and texts[0] is not None and "best" in row, layout)
    query, *responses = (require_text(text, place) for text in texts)
    best = re.sub(r"\.0+$", "", str(row["best"]).strip())  # exports quote numbers
    fix = f"give a whole number from 0 to {len(responses) - 1}"
    require(best in map(str, range(len(responses))), f"{place} has `best` {best:.40}, out of range; {fix}")
    turns = row.get("messages") or [{"role": "user", "content": query}]
    return query, turns, [responses.pop(int(best)), *responses]


# Copied from train_policy_accelerate.py: gpt2_tokenizer
@functools.cache
def gpt2_tokenizer() -> Tokenizer:
    with explained("fetch GPT-2's tokenizer, to read its ids", "check the connection"):
        return transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")


def tokenise(query: str, turns: list[dict[str, str]], responses: list[str], tokenizer: Any, args: Args) -> Item:
    """As stock transformers does, except that text which spells a special token stays text."""
    if tokenizer.chat_template:
        chat = functools.partial(tokenizer.apply_chat_template, **json.loads(args.task.chat_template_kwargs))
        assert turns[-1]["role"] != "assistant", "the last of its `messages` is the assistant's"
        prompt = chat(turns, add_generation_prompt=True).input_ids
        rows = [chat([*turns, {"role": "assistant", "content": it.removeprefix(" ")}]).input_ids for it in responses]
    else:
        encode = functools.partial(tokenizer.encode, add_special_tokens=False, split_special_tokens=True)
        prompt = tokenizer.encode("")[: tokenizer.reads_bos] + encode(query) or [tokenizer.eos_token_id]
        rows = [prompt + following(encode, query[-32:], text) + [tokenizer.eos_token_id] for text in responses]
    start = len(os.path.commonprefix([prompt, *rows]))
    ends = (next((n for n in range(start, len(row)) if row[n] in tokenizer.ends), len(row)) for row in rows)
    return Item(prompt[:start], [row[start : end + 1] for row, end in zip(rows, ends, strict=True)])


# Copied from train_policy_accelerate.py: following
def following(to_ids: Callable[[str], list[int]], before: str, text: str) -> list[int]:
    """The ids of a text that goes on from another. SentencePiece would start it with a space if it stood alone."""
    start, both = to_ids(before) if before else [], to_ids(before + text)
    return both[len(start) :] if both[: len(start)] == start else to_ids(text)


def read_item(place: str, row: dict[str, Any], tokenizer: Any, limit: int, cuts: Counter[str], args: Args) -> Item:
    (query, turns, texts), length = read_comparison(row, place), args.task.response_length or limit // 2
    with explained(f"tokenise {place}", "mend its `messages`, or raise --task.query_length"):
        item = whole = tokenise(query, turns, texts, tokenizer, args)
        responses = [ids if len(ids) <= length + 1 else ids[:length] for ids in item.responses]
        room = limit + 1 - max(map(len, responses))  # the last token is never read
        room = min(room, (args.task.query_length or room) + tokenizer.frame)
        while len(item.prompt) > room:  # the oldest exchange goes, but never a system message; then the query's start
            asks, last = [n for n, turn in enumerate(turns) if turn["role"] == "user"], turns[-1]["content"]
            assert query if not tokenizer.chat_template else last, f"it does not fit in {room} tokens"
            query, kept = query[len(query) // 32 + 1 :], turns[-1] | {"content": last[len(last) // 32 + 1 :]}
            turns = turns[: asks[0]] + turns[asks[1] :] if asks[1:] and tokenizer.chat_template else [*turns[:-1], kept]
            item = tokenise(query, turns, texts, tokenizer, args)
    cuts.update({"cut": (item.prompt, responses) != whole, "with equal responses": responses[0] in responses[1:]})
    return Item(item.prompt, responses)


def load_comparisons(args: Args, config: Any, tokenizer: Any, accelerator: Accelerator) -> list[list[Item]]:
    """The items to train on, and those to hold out."""
    name, limit = args.label_dataset, getattr(config.get_text_config(), "max_position_embeddings", 4096)
    require((args.task.response_length or 0) < limit, f"the model reads {limit} tokens; lower --task.response_length")
    rows, cuts = read_rows(name, "--label_dataset", "train"), Counter[str]()
    other = args.eval_dataset or name * Path(name, "test/comparisons.jsonl").exists()
    count = len(rows) - (0 if other else len(rows) // 10)
    sides = rows[:count], read_rows(other, "--eval_dataset", "test") if other else rows[count:]
    items = [[read_item(*row, tokenizer, limit, cuts, args) for row in side] for side in sides]
    counts = {"train": count, "held out": len(sides[1]), **cuts}
    accelerator.print(f"Comparisons: {', '.join(f'{count:d} {kind}' for kind, count in counts.items())}.")
    return items


def as_sample(item: Item, result: dict[str, Tensor], tokenizer: Any) -> dict[str, Any]:
    query, *responses = map(tokenizer.decode, (item.prompt, *item.responses))
    return {"query": query, "responses": responses} | {name: value.item() for name, value in result.items()}


# ---- Plumbing: the launch and the model

DTYPES = {None: torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


# Copied from train_policy_accelerate.py: PATIENCE
PATIENCE = timedelta(hours=2)  # how long the others wait while the main rank reads or writes


# Copied from train_policy_accelerate.py: join_ranks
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


# Copied from train_policy_accelerate.py: require_range
def require_range(args: object, low: float, high: float, flags: str, open_below: bool = False) -> None:
    """Each of the space-separated flags is None or a finite number from low to high."""
    for flag in flags.split():
        value = attrgetter(flag)(args)
        if value is not None:
            fits = math.isfinite(value) and low <= value <= high and not (open_below and value == low)
            bounds = ("above" if open_below else "at least") + f" {low}" + f" and at most {high}" * (high < math.inf)
            require(fits, f"--{flag} is {value}; give a number {bounds}")


def start(args: Args) -> tuple[Args, Accelerator]:
    """Check the flags, and complete them from the launch."""
    require_range(args, 1, math.inf, "epochs local_batch_size gradient_accumulation_steps")
    require_range(args, 0, math.inf, "beta eps lora_alpha task.query_length task.response_length", open_below=True)
    require_range(args, 0, 2**31, "seed lr lora_lr lora_rank weight_decay warmup_steps max_grad_norm checkpoint_every")
    require_range(args, 0, 0.999999, "label_smoothing adam_beta1 adam_beta2 dropout")
    is_even = args.local_batch_size % args.gradient_accumulation_steps == 0
    require(is_even, "--gradient_accumulation_steps does not divide --local_batch_size; change one of them")
    accelerator = join_ranks(args, args.gradient_accumulation_steps)
    plugin = accelerator.state.deepspeed_plugin
    needs = {
        "lora_": (args.lora_rank, "a --lora_rank"),
        "label_smoothing": (args.loss == "dpo", "--loss dpo"),
        "zero_stage|offload_|stay_sharded": (plugin, "`accelerate launch --config_file deepspeed.yaml`"),
        "allow_changes": (args.resume, "--resume"),
        "resume|checkpoint_every": (args.save_path, "a --save_path"),
    }
    for (name, value), (flags, (is_met, need)) in itertools.product(vars(args).items(), needs.items()):
        require(is_met or not re.match(flags, name) or value == getattr(Args, name), f"--{name} needs {need}; drop it")
    launched = accelerator.mixed_precision.replace("no", "") or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    dtype: Any = args.dtype or launched.replace("no", "fp32")
    transformers.integrations.unset_hf_deepspeed_config()  # the engine splits the model, once it has adapters
    torch.backends.cuda.enable_cudnn_sdp(False)  # it can give NaN gradients on H100 and later
    return replace(args, dtype=dtype, zero_stage=plugin and (args.zero_stage or plugin.zero_stage or 1)), accelerator


def open_base(args: Args) -> tuple[Any, Any]:
    """The config and the tokenizer, which are enough to check the data."""
    name, trust = args.base_model, {"trust_remote_code": args.trust_remote_code}
    with explained(f"open the model {name}", "check --base_model, and --task.chat_template_kwargs"):
        config = transformers.AutoConfig.from_pretrained(name, **trust)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, sanitize_control_tokens=True, **trust)
        tokenizer.chat_template = tokenizer.chat_template if args.task.chat_template else None
        # A model that we saved in format 1 has no such record, and was trained without BOS.
        reads_bos = getattr(config, "reads_bos", not Path(name, "training.json").exists())
        config.reads_bos = tokenizer.reads_bos = reads_bos and tokenizer.bos_token_id in tokenizer.encode("")[:1]
        tokenizer.ends = [int(tokenizer.eos_token_id), *np.atleast_1d(generation_config(config).eos_token_id)]
        tokenizer.frame = len(tokenise("", [{"role": "user", "content": ""}], [], tokenizer, args).prompt)
    for key, value in vars(text := config.get_text_config()).items():  # A8: some apply dropout as a function
        if re.search("dropout|pdrop", key) and type(value) in (int, float) and args.dropout is not None:
            setattr(text, key, float(args.dropout))
    return config, tokenizer


# Copied from train_policy_accelerate.py: generation_config
def generation_config(config: PreTrainedConfig) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(config.name_or_path)
    except OSError:  # as stock loading does
        return transformers.GenerationConfig.from_model_config(config)


class Vocabulary(nn.Linear):
    """The output layer, in fp32: logits reach hundreds, where bf16 has steps of a whole nat."""

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return F.linear(hidden.float(), self.weight.float(), None if self.bias is None else self.bias.float())


def load_model(args: Args, config: Any, dtype: str | None = None) -> Any:
    """With any adapters. Weights that train are in fp32, and frozen ones in the `dtype`."""
    options = {"attn_implementation": "eager"} if config.model_type == "gpt_neox" else {}  # see docs/memory.md
    options |= {"dtype": DTYPES[dtype if args.lora_rank and not args.lora_train_rest else None], "weights_only": True}
    with explained(f"load {args.base_model} to train", "check --base_model and --lora_targets"):
        load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, output_loading_info=True)
        lm, report = load(args.base_model, config=config, trust_remote_code=args.trust_remote_code, **options)
        assert not report["missing_keys"], f"it lacks {min(report['missing_keys'])}"
        head, own = lm.get_output_embeddings(), Vocabulary(1, 1)
        own.weight, own.bias = head.weight, head.bias
        lm.set_output_embeddings(own)
        if args.gradient_checkpointing:
            lm.activation_checkpointing_enable()
        if not args.lora_rank:
            return lm
        targets = find_targets(lm.base_model, args.lora_targets)
        is_transposed = isinstance(lm.base_model.get_submodule(targets[0]), Conv1D)
        settings = {"r": args.lora_rank, "lora_alpha": args.lora_alpha, "fan_in_fan_out": is_transposed}
        set_seed(args.seed)
        lm = peft.get_peft_model(lm, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, **settings))
    for name, weight in lm.named_parameters():
        weight.requires_grad |= args.lora_train_rest and not name.endswith("base_layer.weight")
    return lm


# Copied from train_policy_accelerate.py: find_targets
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


def trained_weights(model: nn.Module, args: Args, accelerator: Accelerator) -> dict[str, Tensor]:
    """Whole and in fp32, on the main rank's CPU. Under DeepSpeed they are its master copy."""
    read = sys.modules["deepspeed"].utils.safe_get_full_fp32_param if args.zero_stage else Tensor.detach
    each = ((name, read(it)) for name, it in accelerator.unwrap_model(model).named_parameters() if it.requires_grad)
    return {name: weight.cpu() for name, weight in each if accelerator.is_main_process}


def save_model(weights: dict[str, Tensor], config: Any, tokenizer: Any, folder: Path, args: Args) -> None:
    """The weights go into a fresh model in fp32, since half precision would round an adapter's work away."""
    lm = load_model(args, config)
    lm.load_state_dict(weights, strict=False)
    if args.lora_rank and not args.lora_train_rest:
        lm.save_pretrained(folder / "adapter", save_embedding_layers=False)
    (lm.merge_and_unload() if args.lora_rank else lm).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


# ---- Plumbing: logs, checkpoints and the saved model

FORMAT_VERSION = 2
# A resumed run may differ in what it logs and how it fits in memory, and on request in its rates and its loss.
FREE = r"exp_name|track|wandb_.*|cuda|print_.*|checkpoint_every|resume|allow_changes|overwrite|dry_run|gradient_.*"
TUNING = r"beta|loss|label_smoothing|(lora_)?lr|eps|adam_.*|scheduler|warmup_steps|max_grad_norm|epochs|dropout"


# Copied from train_policy_accelerate.py: listing
def listing(folder: Path) -> Iterator[tuple[str, int]]:
    """What it holds, with the size of each file."""
    for entry in folder.rglob("*"):
        yield entry.relative_to(folder).as_posix(), entry.lstat().st_size * (entry.is_symlink() or entry.is_file())


def own_record(folder: Path, fix: str = "") -> dict[str, Any]:
    """That of a model or a checkpoint, if the folder holds just what this trainer saved there."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads((folder / "training.json").read_bytes())
        require(record["format_version"] <= FORMAT_VERSION, f"{folder} is in a newer format; upgrade the script")
        if record["beta"] and record["files"].items() == {it for it in listing(folder) if it[0] != "training.json"}:
            return record
    require(not fix or not any(folder.glob("*")), f"{folder} is not as this trainer saved it; {fix}")
    return {}


class Run:
    """Writes runs/<name>/, the latest checkpoint and the model. Opening it changes nothing."""

    def __init__(self, args: Args, checksum: int, accelerator: Accelerator) -> None:
        self.args, self.accelerator, self.started = args, accelerator, time.time()
        self.path, fix = Path(args.save_path or "runs/none").resolve(), "choose another --save_path"
        self.store = Path(f"{self.path}.checkpoints")
        for folder in (Path("runs"), self.path, self.store):
            require_writable(folder, f"work from another folder, or {fix}")
        inputs = (Path(name).resolve() for name in (args.base_model, args.label_dataset, args.eval_dataset))
        require(not any(path.is_relative_to(self.path) for path in inputs), f"{self.path} holds an input; {fix}")
        settings = {name: it for name, it in asdict(args).items() if not re.fullmatch(FREE + "|.*(set|path)", name)}
        settings |= {"label_dataset": checksum, "world_size": accelerator.num_processes}
        done, stored = own_record(self.path, fix), sorted(self.store.glob("step_*[0-9]"))
        self.is_finished = args.resume and done.get("settings") == settings
        require(self.is_finished or args.overwrite or not done, f"{self.path} already exists; {fix}, or --overwrite")
        require(args.resume or args.overwrite or not stored, f"{self.store} is unfinished; --resume or --overwrite it")
        self.saved = own_record(stored[-1], "remove it, to start again") if stored and args.resume else {}
        for name in (name for name, old in self.saved.get("settings", {}).items() if old != settings[name]):
            fix = "pass --allow_changes" if (is_tuning := re.fullmatch(TUNING, name)) else "start anew by --overwrite"
            require(is_tuning and args.allow_changes, f"{stored[-1]} has another --{name}; put that back, or {fix}")
        name = self.saved.get("run", f"{args.exp_name}__{args.seed}__{time.time_ns()}")
        libraries = {name: version(name) for name in ("torch", "transformers", "accelerate", "peft")}
        self.record = {"format_version": FORMAT_VERSION, **asdict(args), "versions": libraries, "run": name}
        self.record |= {"world_size": accelerator.num_processes, "settings": settings}

    def restore(self, scaler: torch.GradScaler) -> Any:
        """Go on from any checkpoint, and return its reference log-probs. torch's switch keeps a file from running code."""
        if self.saved:
            path, types = self.store / f"step_{self.saved['step']:09d}", []
            with (
                explained(f"restore {path}", "remove it, to start again"),
                mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
                torch.serialization.safe_globals(types),
            ):
                self.accelerator.load_state(path)
            scaler.load_state_dict(self.saved["scaler"])
        return self.saved.get("reference")

    def steps(self, count: int) -> Iterable[int]:
        """Open the logs, as far as the checkpoint, and count the steps that are left."""
        self.folder, done, args = Path("runs", self.record["run"]), self.saved.get("step", 0), self.args
        if self.accelerator.is_main_process:
            self.prune(keep=done)
            self.board = SummaryWriter(self.folder, purge_step=done + 1)
            (self.folder / "args.json").write_text(json.dumps(self.record, indent=2))
            for name in ("metrics.jsonl", "samples.jsonl"):
                with (self.folder / name).open("ab") as file:
                    file.truncate(min(file.tell(), self.saved.get("sizes", {}).get(name, 0)))
            if args.track:
                with explained("start wandb", "run `wandb login`, set WANDB_MODE=offline, or drop --track"):
                    options = {"id": self.folder.name[-60:], "config": self.record, "resume": "allow"}
                    self.wandb = __import__("wandb").init(args.wandb_entity, args.wandb_project_name, **options)
        return tqdm(range(done + 1, count + 1), args.exp_name, disable=not self.accelerator.is_main_process)

    def log(self, step: int, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        require(math.isfinite(sum(metrics.values())), f"the loss is not finite at update {step}; lower the --lr")
        self.record["last_metrics"] = metrics
        if self.accelerator.is_main_process:
            for name, rows in (("metrics", [metrics]), ("samples", samples)):
                with (self.folder / f"{name}.jsonl").open("a") as file:
                    file.writelines(json.dumps({"step": step} | row) + "\n" for row in rows)
            for name, value in metrics.items():
                self.board.add_scalar(name, value, step)
            if self.args.track:
                self.wandb.log(metrics, step)

    def checkpoint(self, step: int, **state: Any) -> None:
        with explained(f"write a checkpoint to {self.store}", "make room on the disk, and pass --resume"):
            self.accelerator.save_state(draft := self.store / "partial")
            self.accelerator.wait_for_everyone()
            if self.accelerator.is_main_process:
                sizes = dict(listing(self.folder))
                self.publish(draft, self.store / f"step_{step:09d}", step=step, sizes=sizes, **state)
                self.prune(keep=step)
            self.accelerator.wait_for_everyone()

    def publish(self, draft: Path, path: Path, **more: Any) -> None:
        """The folder appears whole, or not at all."""
        (draft / "training.json").write_text(json.dumps(self.record | more | {"files": dict(listing(draft))}))
        flush(*draft.rglob("*"))
        if own_record(path, f"move it away, and take the new one from {draft}"):
            path.rename(self.store / "step_0")  # for `prune`
        draft.rename(path)

    def prune(self, keep: int = -1) -> None:
        shutil.rmtree(self.store / "partial", ignore_errors=True)
        for path in self.store.glob("step_*"):
            if path.name != f"step_{keep:09d}" and own_record(path):
                shutil.rmtree(path)

    def finish(self, save: Callable[[Path], None]) -> None:
        if self.accelerator.is_main_process:
            self.board.close()
            print(", ".join(f"{name} {value:.3g}" for name, value in self.record["last_metrics"].items()))
            if self.args.track:
                self.wandb.finish()
        if self.accelerator.is_main_process and self.args.save_path:
            with explained(f"save the model to {self.path}", "if the disk is full, make room, and pass --resume"):
                save(self.store / "partial")
                self.publish(self.store / "partial", self.path, seconds=time.time() - self.started)
            self.prune()
            with contextlib.suppress(OSError):  # the user has put something else there
                self.store.rmdir()
            print(f"Saved {printable(self.args.save_path)}")
        self.accelerator.end_training()


# Copied from train_policy_accelerate.py: require_writable
def require_writable(folder: Path, fix: str) -> None:
    with explained(f"write to {folder}", fix):
        nearest = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"{nearest} is not a folder that you can write to; {fix}")


# Copied from train_policy_accelerate.py: flush
def flush(*paths: Path) -> None:
    """Wait until these files or folders would outlast a power cut."""
    for path in paths:
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            os.fsync(descriptor)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with as_command():
        train(parse_args())


if __name__ == "__main__":
    main()
