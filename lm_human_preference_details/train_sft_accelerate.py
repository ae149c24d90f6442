"""Fine-tune a language model on demonstrations, as in Stiennon et al. (2020): the start of the other two stages.

  1. Join each query to its response, and close it with EOS, so that the model learns to stop.
  2. Minimise the cross-entropy of every token given those before it, the query's included.
  3. On held-out queries, measure that loss, and compare the model's likeliest responses with the references by ROUGE.

    python lm_human_preference_details/train_sft_accelerate.py --base_model distilbert/distilgpt2 \\
        --dataset data/summarize_small --lr 1e-4 --local_batch_size 8

Shapes: B sequences, Q query tokens, T response tokens, L tokens in all, V vocabulary. Numbers such as B6 are the
details listed in docs/details.md.
"""

import argparse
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
import weakref
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import psutil
import torch
import torch.nn.functional as F
import transformers
import tyro
from accelerate import Accelerator, DistributedType
from accelerate.utils import gather_object, set_seed
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel, StaticCache
from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.activations import NewGELUActivation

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
    weight_decay: float = 0  # AdamW's decay, on every trained weight
    scheduler: Literal["linear", "cosine"] = "linear"  # how the rate falls to 0
    overwrite: bool = False  # replace a model that is already saved at save_path
    dry_run: bool = False  # check the flags and the data, then stop before loading any weights


@dataclass
class DemonstrationTask:
    query_length: int = 512  # Q: a longer query keeps its last so many tokens, and so its closing question
    response_length: int = 53  # T: the most tokens sampled in a held-out check; a demonstration is never cut
    temperature: float = 0.01  # divides the logits in a held-out check
    query_prefix: str = ""  # text before each query (in any text flag, \n is a newline)
    query_suffix: str = ""  # text after each query
    chat_template: bool = True  # put each query in the tokenizer's chat template, if it has one


@dataclass
class Args(RunArgs):
    print_sample_output_freq: int = 200  # updates between sample tables and held-out checks; 0 is never
    use_tensorflow_adam: bool = False  # TensorFlow's Adam, whose first steps are gentler; otherwise torch's
    weight_decay: float = 0.01  # AdamW's decay, on every trained weight
    scheduler: Literal["linear", "cosine"] = "cosine"  # how the rate falls to 0
    save_path: str = "models/sft"  # folder for the tuned model; empty saves nothing
    dataset: str = "data/summarize/posts"  # demonstrations: a Hub id, or a file or folder
    eval_dataset: str | None = None  # held-out demonstrations; None is those of a prepared folder, and empty is none
    local_eval_samples: int = 64  # held-out responses that a rank samples for ROUGE; the loss reads all
    epochs: int = 1  # passes over the demonstrations
    local_batch_size: int = 16  # demonstrations a rank a step
    gradient_accumulation_steps: int = 1  # micro-batches that a batch is split into; must divide it
    lr: float = 3e-6  # Adam's starting rate
    eps: float = 1e-5  # Adam's epsilon
    task: DemonstrationTask = field(default_factory=DemonstrationTask)


# The published settings, which `--task NAME` makes the defaults. Sizes are for each of eight ranks.
TASKS = {"summarize": Args(task=DemonstrationTask(chat_template=False))}


# ---- The algorithm


class Demonstration(NamedTuple):
    prompt: list[int]
    response: list[int]  # B4: it closes with EOS

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.response


def summed_loss(lm: nn.Module, ids: Tensor) -> Tensor:
    """B6: the cross-entropy of each real token after the first, summed. B5: EOS is no pad, so it counts. ids [B, L]."""
    logits = lm(**model_inputs(ids), use_cache=False).logits.float()  # [B, L, V]
    targets = F.pad(ids[:, 1:], (0, 1), value=PAD).masked_fill(ids == PAD, PAD)  # a pad predicts nothing
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PAD, reduction="sum")


def count_targets(sequences: Iterable[Sequence[int]]) -> int:
    return sum(len(ids) - 1 for ids in sequences)


def shuffled_batches(count: int, batch_size: int, epochs: int, seed: int) -> list[np.ndarray]:
    """A28: one order on all ranks, new for each epoch. An epoch's last batch may be short, so that none is left out."""
    rng = np.random.default_rng(seed)
    orders = [rng.permutation(count) for _ in range(epochs)]
    return [order[start : start + batch_size] for order in orders for start in range(0, count, batch_size)]


def make_adam(parameters: Iterable[Any], lr: float, eps: float, args: RunArgs) -> torch.optim.Adam:
    """A27: TensorFlow adds eps before it corrects the bias, which is torch's Adam with an eps that starts larger."""

    def rescale_eps(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            group["eps"] = eps / math.sqrt(1 - group["betas"][1] ** group["steps"])

    optimizer = torch.optim.AdamW(parameters, lr=lr, eps=eps, weight_decay=args.weight_decay, fused=True)
    if args.use_tensorflow_adam:
        optimizer.register_step_pre_hook(rescale_eps)
    return optimizer


def anneal(optimizer: torch.optim.Optimizer, rates: Sequence[float], progress: float, scheduler: str) -> list[float]:
    """A12, A25: each group's rate falls from its start to 0 as progress goes from 0 to 1, with no warm-up."""
    left = (1 + math.cos(math.pi * progress)) / 2 if scheduler == "cosine" else 1 - progress
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate * left
    return [group["lr"] for group in optimizer.param_groups]


def rouge(references: Sequence[str], responses: Sequence[str]) -> dict[str, list[float]]:
    """B15: each response's F-measure against its reference, without stemming."""
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=DefaultTokenizer())
    scores = list(map(scorer.score, references, responses))
    return {kind: [float(score[kind].fmeasure) for score in scores] for kind in scorer.rouge_types}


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


def is_plain(model: PreTrainedModel) -> bool:
    """Whether this is one of the families whose tokens meet only in attention, and whose logits are a bare product."""
    families = "gpt2|opt|gpt_neox|bloom|falcon|llama|mistral|qwen2|qwen3"
    return bool(re.match(rf"transformers\.models\.({families})\.", type(model).__module__))


def has_plain_attention(model: PreTrainedModel) -> bool:
    """Whether, besides, its attention spans the whole row and goes through transformers' common interface."""
    return is_plain(model) and model.is_backend_compatible() and not getattr(model.config, "sliding_window", None)


@torch.no_grad()
def sample(lm: PreTrainedModel, prompts: Tensor, length: int, temperature: float, eos: int | None = None) -> Tensor:
    """A5: T tokens from the whole of softmax(logits / τ). B11: given an `eos`, PAD follows it. [B, Q] -> [B, T].

    Not `lm.generate`, which would inherit top-k, penalties and stopping rules from the checkpoint.
    """
    ids, cached = F.pad(prompts, (0, length), value=PAD), 0
    cache = StaticCache(lm.config, ids.shape[1]) if has_plain_attention(lm) else None  # the default is copied to grow
    going = torch.arange(len(ids), device=ids.device)  # the rows that have not ended
    for column in range(prompts.shape[1], ids.shape[1]):
        output = lm(**model_inputs(ids[going, :column], cached), cache=cache, use_cache=True, logits_to_keep=1)
        cache, cached = output.cache, column
        cdf = (output.logits[:, -1].float() / temperature).softmax(-1).cumsum_(-1)  # [rows going, V]
        # Inverting the CDF takes one random number a row, where torch.multinomial draws V of them.
        draw = (1 - torch.rand(len(ids), 1, device=ids.device)[going]) * cdf[:, -1:]
        ids[going, column] = tokens = torch.searchsorted(cdf, draw).clamp(max=cdf.shape[1] - 1)[:, 0]
        if eos is not None and len(kept := (tokens != eos).nonzero()[:, 0]) < len(going):
            if not len(kept):
                break
            going = going[kept]
            cache.reorder_cache(kept)
    return ids[:, prompts.shape[1] :]


# ---- Training


def fit_batch(lm: nn.Module, optimizer: Any, batch: list[list[int]], args: Args, accelerator: Accelerator) -> float:
    """One step on the global batch, of which this rank takes its share. Returns the mean loss of a token."""
    ranks, steps = accelerator.num_processes, args.gradient_accumulation_steps
    filler = [[0]] * (args.local_batch_size * ranks - len(batch))  # a lone token has no loss
    mine = sorted(batch + filler, key=len)[accelerator.process_index :: ranks]  # neighbours need little padding
    # B17: every token of the batch weighs the same, whichever rank and micro-batch it falls in.
    usual_count = count_targets(batch) / (ranks * steps)
    losses = []
    for micro_batch in in_micro_batches(mine, args):
        with accelerator.accumulate(lm):  # the optimiser acts only on the last micro-batch
            loss = summed_loss(lm, left_pad(micro_batch, accelerator.device)) / usual_count
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return float(np.mean(gather_object(losses)))


@torch.no_grad()
def check_held_out(
    lm: PreTrainedModel, held_out: Sequence[Demonstration], tokenizer: Tokenizer, args: Args, accelerator: Accelerator
) -> tuple[dict[str, float], dict[str, list[Any]]]:
    """B15: the metrics of all ranks, and this rank's samples."""
    mine, eos = held_out[accelerator.process_index :: accelerator.num_processes], find_eos(tokenizer)
    by_length = shortest_first(Lazy(attrgetter("ids"), mine), len)
    batches = progress(in_micro_batches(by_length, args), "held-out check", accelerator)
    losses = [summed_loss(lm, left_pad(batch, accelerator.device)).item() for batch in batches]
    sampled, responses = list(mine[: args.local_eval_samples]), []
    for start in range(0, len(sampled), args.local_batch_size):
        prompts = left_pad([row.prompt for row in sampled[start : start + args.local_batch_size]], accelerator.device)
        responses += unpadded(sample(lm, prompts, args.task.response_length, args.task.temperature, eos))
    table = {
        "query": [decode(tokenizer, row.prompt) for row in sampled],
        "response": [decode(tokenizer, ids[:-1] if ids[-1] == eos else ids) for ids in responses],
        "reference": [decode(tokenizer, row.response[:-1]) for row in sampled],
    }
    each = rouge(table["reference"], table["response"]) | {"ended": [float(ids[-1] == eos) for ids in responses]}
    metrics = {f"test/{name}": float(np.mean(gather_object(values))) for name, values in each.items()}
    return {"test/loss": sum(gather_object(losses)) / count_targets(row.ids for row in held_out), **metrics}, table


def train(args: Args) -> None:
    started = time.time()
    check_sizes(args)
    accelerator = Accelerator(cpu=not args.cuda, gradient_accumulation_steps=args.gradient_accumulation_steps)
    check_run(args, args.save_path)
    trust = args.trust_remote_code
    config, tokenizer = open_pretrained(args.base_model, "--base_model", trust, args.task.chat_template)
    demonstrations, held_out = load_demonstrations(args, tokenizer, config, accelerator)
    if args.dry_run:
        return report_dry_run(started, accelerator)

    lm = load_weights(AutoModelForCausalLM, config, trust).to(accelerator.device)
    prepared_lm, optimizer = place_trained(lm, make_adam(lm.parameters(), args.lr, args.eps, args), accelerator)
    seed_rank(args.seed, accelerator.process_index)
    batch_size = args.local_batch_size * accelerator.num_processes
    batches = shuffled_batches(len(demonstrations), batch_size, args.epochs, args.seed)
    log = RunLog(args, len(batches), accelerator)
    for step, batch in enumerate(batches, 1):
        (lr,) = anneal(optimizer, [args.lr], (step - 1) / len(batches), args.scheduler)
        sequences = [demonstrations[index].ids for index in batch]
        loss = fit_batch(prepared_lm, optimizer, sequences, args, accelerator)
        log.trained(sequences[accelerator.process_index :: accelerator.num_processes])
        metrics = {"train/loss": loss, "train/lr": lr}
        if held_out and log.wants_samples(step):
            with accelerator.autocast():
                figures, table = check_held_out(lm, held_out, tokenizer, args, accelerator)
            metrics |= figures
            log.samples(step, table)
        log.metrics(step, metrics, on_bar={"loss": "train/loss"})

    summary = log.finish()
    accelerator.print(
        ", ".join(f"{name} {value:.3f}" for name, value in log.last.items() if re.match("train/loss|test/", name))
    )
    if args.save_path and accelerator.is_main_process:
        summary["task"] |= {"query_dataset": args.dataset, "stop_at_eos": True, "keep_end": True}  # for evaluation
        with saving(args.save_path, args.overwrite, summary) as folder:
            lm.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
    accelerator.end_training()


# ---- Plumbing: batches


def shortest_first(items: Sequence[Any], length: Callable[[Any], int]) -> Sequence[Any]:
    """Neighbours then need little padding."""
    return Lazy(items.__getitem__, np.fromiter(map(length, items), int).argsort(stable=True).tolist())


def in_micro_batches(items: Sequence[Any], args: Args) -> list[Sequence[Any]]:
    size = args.local_batch_size // args.gradient_accumulation_steps
    return [items[start : start + size] for start in range(0, len(items), size)]


def progress(steps: Iterable[Any], label: str, accelerator: Accelerator) -> Iterable[Any]:
    return tqdm(steps, desc=label, leave=False, disable=not accelerator.is_main_process)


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


def require_range(args: object, low: float, high: float, flags: str, open_below: bool = False) -> None:
    """Each of the space-separated flags is None or a finite number from low to high."""
    for flag in flags.split():
        value = attrgetter(flag)(args)
        if value is not None:
            fits = math.isfinite(value) and low <= value <= high and not (open_below and value == low)
            bounds = ("above" if open_below else "at least") + f" {low}" + f" and at most {high}" * (high < math.inf)
            require(fits, f"--{flag} is {value}; give a number {bounds}")


def check_run(args: RunArgs, save_path: str) -> None:
    require_range(args, 0, 2**31, "seed print_sample_output_freq weight_decay")
    require(re.fullmatch(r"[^/\\]{1,200}", args.exp_name), "--exp_name names a folder; give a short one with no slash")
    require_writable(Path("runs"), "work from another folder")
    if save_path:
        check_save_path(Path(save_path), args.overwrite)


def check_task(args: Args) -> None:
    require_range(args, 1, math.inf, "task.query_length task.response_length")
    require_range(args, 0, math.inf, "task.temperature", open_below=True)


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
        folders = {entry.name for entry in path.iterdir() if entry.is_dir()}
        only_a_model = (path / "config.json").is_file() and folders <= {"critic", "additional_chat_templates"}
        require(only_a_model, f"{path} already exists and holds more than a saved model; {fix}")
        require(overwrite, f"{path} already exists; {fix}, or pass --overwrite")


def require_fit(config: PreTrainedConfig, length: int, what: str, fix: str) -> None:
    limit = getattr(config, "max_position_embeddings", None) or math.inf
    require(length <= limit, f"{what} takes {length} tokens, but {config.name_or_path} allows {limit}; {fix}")


def check_sizes(args: Args) -> None:
    check_task(args)
    check_steps(args)
    require_range(args, 1, math.inf, "epochs local_eval_samples")


def check_steps(args: Args) -> None:
    require_range(args, 1, math.inf, "local_batch_size gradient_accumulation_steps")
    require_range(args, 0, math.inf, "lr")
    require_range(args, 0, math.inf, "eps", open_below=True)
    require(
        args.local_batch_size % args.gradient_accumulation_steps == 0,
        f"--gradient_accumulation_steps {args.gradient_accumulation_steps} does not divide "
        f"--local_batch_size {args.local_batch_size}; change one of them",
    )


# ---- Plumbing: reading data

Rows = Sequence[tuple[str, dict[str, Any]]]  # each object, after the place that an error should name
MAX_FILE_BYTES = 2**30  # of a file that is read whole
MAX_LINE_BYTES = 2**26
DATA_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".gz", ".parquet")
CONVERT = "or convert it with `python -m lm_human_preference_details.prepare_data SOURCE --output_dir DIR`"


class Lazy(Sequence[Any]):
    """[make(key) for key in keys], with an item made each time it is asked for, so that they need not fit in memory."""

    def __init__(self, make: Callable[[Any], Any], keys: Sequence[Any]) -> None:
        self.make, self.keys = make, keys

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Any]:
        return map(self.make, self.keys)

    def __getitem__(self, index: Any) -> Any:
        return Lazy(self.make, self.keys[index]) if isinstance(index, slice) else self.make(self.keys[index])


def checked(make: Callable[[str, dict[str, Any]], Any], rows: Rows) -> Lazy:
    """Each row is made once now, so that a bad one stops the run at its start."""
    items = Lazy(lambda pair: make(*pair), rows)
    for _ in tqdm(items, desc="checking the data", unit="row", leave=False, delay=10):
        pass
    return items


def is_hub_id(name: str) -> bool:
    """Whether a name is worth asking the Hub for, rather than a path or a mistyped one."""
    shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not name.endswith((*DATA_SUFFIXES, ".pt", ".bin"))
    return bool(shaped) and not Path(name).exists() and Path(name).parts[0] not in ("data", "models")


def load_hub_dataset(flag: str, held_out: bool = False, **source: str) -> Any:
    import datasets  # slow to import, and local files do without it

    with explained(f"find {source['path']} on disk or on the Hub", f"check {flag} and the connection"):
        splits = datasets.load_dataset(**source)
    wanted = ("validation", "test") if held_out else ("train",)
    found = [splits[name] for name in wanted if len(splits.get(name, []))]
    require(found, f"{source['path']} has no {' or '.join(wanted)} rows; check {flag}")
    return found[0]


def find_file(name: str, layout: str, held_out: bool) -> Path:
    """A file itself, or the one of this layout and side in a folder from prepare_data.py."""
    if not name or not Path(name).is_dir():
        return Path(name)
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
        with explained(f"read {place}", "save it as JSON lines in UTF-8"):
            if (text := line.decode("utf-8-sig")).strip():
                as_row(parse_json(text, place), place)
                index.extend((number, start, len(line), zlib.crc32(line)))
        start += len(line)
    return Lazy(read, range(len(index) // 4))


def parse_rows(data: bytes, path: str, layout: str, flag: str) -> Rows:
    """JSON lines or one JSON array, read whole."""
    with explained(f"read {path}", "save it as JSON lines in UTF-8"):
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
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
    require(isinstance(value, str), f"{place} has {json.dumps(value)[:40]} where text belongs; write a string")
    require(not re.search("[\ud800-\udfff]", value), f"{place} has half of a Unicode surrogate pair; remove it")
    return value


def query_column(columns: Iterable[str], place: str) -> str:
    known = [column for column in ("query", "prompt", "text") if column in columns]
    require(known, f"{place} has an unknown layout, with fields {list(columns)}; name one `query`, {CONVERT}")
    return known[0]


def query_text(row: dict[str, Any], place: str, tokenizer: Tokenizer) -> str:
    return without_template(tokenizer, require_text(row[query_column(row, place)], place), place)


def load_demonstrations(
    args: Args, tokenizer: Tokenizer, config: PreTrainedConfig, accelerator: Accelerator
) -> tuple[Sequence[Demonstration], Sequence[Demonstration]]:
    """Those to train on, and those held out."""
    task, eos = args.task, find_eos(tokenizer)

    def read(name: str, flag: str, held_out: bool) -> Sequence[Demonstration]:
        shortened = 0

        def demonstration(place: str, row: dict[str, Any]) -> Demonstration:
            nonlocal shortened
            query = encode(tokenizer, query_text(row, place, tokenizer))
            fields = [field for field in ("response", "completion", "reference") if field in row]
            require(fields, f"{place} has an unknown layout, with fields {list(row)}; name one `response`, {CONVERT}")
            response = encode(tokenizer, require_text(row[fields[0]], place)) + [eos]
            prompt = as_prompt(tokenizer, query[-task.query_length :], task.query_prefix, task.query_suffix)
            require(prompt, f"{place} has an empty query; fill it in, or give a --task.query_prefix")
            longest = len(prompt) + max(len(response), task.response_length * held_out)
            require_fit(config, longest, place, "shorten it, or lower --task.query_length or --task.response_length")
            shortened += len(query) > task.query_length
            return Demonstration(prompt, response)

        demonstrations = checked(demonstration, read_rows(name, "demonstrations", flag, held_out))
        side = "held out" if held_out else "to train on"
        accelerator.print(f"{len(demonstrations)} demonstrations {side}; {shortened} lost the start of their query.")
        return demonstrations

    demonstrations = read(args.dataset, "--dataset", False)
    batch_size = args.local_batch_size * accelerator.num_processes
    require(
        len(demonstrations) >= batch_size,
        f"{args.dataset} has {len(demonstrations)} rows, under a batch of {batch_size}; lower --local_batch_size",
    )
    name = held_out_name(args.eval_dataset, args.dataset, "demonstrations")
    return demonstrations, read(name, "--eval_dataset", True) if name else []


# ---- Plumbing: text and tokens


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """No BOS or EOS is added (A1), and text that spells a special token stays text."""
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


def decode(tokenizer: Tokenizer, ids: Iterable[int]) -> str:
    return str(tokenizer.decode([token for token in ids if token != PAD], clean_up_tokenization_spaces=False))


def unpadded(ids: Tensor) -> list[list[int]]:
    return [[token for token in row if token != PAD] for row in ids.tolist()]


def find_eos(tokenizer: Tokenizer) -> int:
    name = tokenizer.name_or_path
    require(tokenizer.eos_token_id is not None, f"{name} has no EOS token to end a response; set one in its tokenizer")
    return tokenizer.eos_token_id


def render_chat(tokenizer: Tokenizer, *turns: str) -> str:
    """A user's turn, and then the assistant's or the cue for it."""
    messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), turns, strict=False)]
    with explained(f"apply the chat template of {tokenizer.name_or_path}", "pass --task.no_chat_template"):
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=len(turns) == 1))


def chat_frame(tokenizer: Tokenizer, turns: int) -> list[str]:
    """The template's own text: before, between and after so many turns."""
    return render_chat(tokenizer, *["\0"] * turns).split("\0")


def as_chat(tokenizer: Tokenizer, *turns: str) -> list[int]:
    """The ids that `apply_chat_template` gives, except that a turn which spells a special token stays text."""
    with_specials = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    if all(with_specials(text) == encode(tokenizer, text) for text in turns):
        return with_specials(render_chat(tokenizer, *turns))
    parts = itertools.zip_longest(chat_frame(tokenizer, len(turns)), turns, fillvalue="")
    return [token for frame, text in parts for token in with_specials(frame) + encode(tokenizer, text)]


def without_template(tokenizer: Tokenizer, query: str, place: str) -> str:
    """A query that is already in the chat template leaves it, so that the template is applied once."""
    if not tokenizer.chat_template:
        return query
    head, *_, tail = chat_frame(tokenizer, 1)
    is_exact = query.startswith(head) and query.endswith(tail)
    query = query.removeprefix(head).removesuffix(tail) if is_exact else query
    require(
        not tail.strip() or not query.rstrip().endswith(tail.strip()),
        f"{place} already has a chat template round it, but not this model's own; give the user's words alone",
    )
    return query


def as_prompt(tokenizer: Tokenizer, query: list[int], prefix: str = "", suffix: str = "") -> list[int]:
    """A3: the query between its prefix and suffix, all in the chat template if there is one."""
    ids = encode(tokenizer, unescape(prefix)) + query + encode(tokenizer, unescape(suffix))
    return as_chat(tokenizer, decode(tokenizer, ids)) if tokenizer.chat_template else ids


def unescape(text: str) -> str:
    """Shells make a newline hard to type in a flag."""
    return text.replace("\\n", "\n")


# ---- Plumbing: loading and placing models


def open_pretrained(
    name: str, flag: str, trust_remote_code: bool, chat_template: bool = True
) -> tuple[PreTrainedConfig, Tokenizer]:
    """A model's config and tokenizer, which are enough to check the flags before any weights load."""
    if not is_hub_id(name):
        require(name and Path(name).is_dir(), f"there is no model folder {name}; check {flag}")
        require(any(Path(name).glob("*.safetensors")), f"{name} has no safetensors weights; save the model with them")
    with explained(f"open the model {name}", f"check {flag}; code that comes with a model needs --trust_remote_code"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    require(encode(tokenizer, "a"), f"{name} has no tokenizer; save one in the same folder")
    if not chat_template:
        tokenizer.chat_template = None  # and so in the saved model, which makes the later stages do alike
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
    for path, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):  # the same function in one operation, not eight
            model.set_submodule(path, nn.GELU("tanh"))
    return model


def place_trained(model: nn.Module, optimizer: torch.optim.Optimizer, accelerator: Accelerator) -> tuple[Any, Any]:
    """A29: from here on, gradients are averaged over the ranks."""
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        # DeepSpeed wants a batch size, though it only counts with it, and clips unless told not to (A22).
        accelerator.state.deepspeed_plugin.deepspeed_config.update(
            train_micro_batch_size_per_gpu=1, gradient_clipping=0
        )
    elif accelerator.distributed_type == DistributedType.NO and accelerator.device.type == "cpu":
        keep_embedding_gradients_sparse(model, optimizer)
    return accelerator.prepare(model.train(), optimizer)


def keep_embedding_gradients_sparse(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Until the step. Otherwise each micro-batch clears a fresh [V, d] to fill a few rows, which is slow on a CPU."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    for table in tables:
        table.sparse = True

    def densify(*_: Any) -> None:
        for table in tables:
            if table.weight.grad is not None:
                table.weight.grad = table.weight.grad.to_dense()

    optimizer.register_step_pre_hook(densify)


def seed_rank(seed: int, rank: int) -> None:
    """A28: each rank samples and shuffles in its own way. New heads are drawn under rank 0's seed on every rank."""
    set_seed(seed + 100003 * rank)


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


def report_dry_run(started: float, accelerator: Accelerator) -> None:
    accelerator.print(
        f"The flags and data pass, checked in {time.time() - started:.2f} s, {peak_memory_gib():.2f} GiB."
    )


class RunLog:
    """Writes runs/<name>/, the progress bar and wandb. Every rank calls it; only the main one writes."""

    def __init__(self, args: RunArgs, steps: int, accelerator: Accelerator) -> None:
        self.is_main, self.started, self.device = accelerator.is_main_process, time.time(), accelerator.device
        self.costs: dict[str, float] = {}  # of the step under way
        self.lap_started = time.perf_counter()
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

    def lap(self, phase: str) -> None:
        """The time since the last lap went on this phase."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        then, self.lap_started = self.lap_started, time.perf_counter()
        self.costs[f"time/{phase}"] = self.lap_started - then

    def trained(self, sequences: Sequence[Sequence[int]]) -> None:
        """This rank has trained on these sequences. The speed leaves out the checks and the logs."""
        self.lap("train")
        seconds = sum(value for name, value in self.costs.items() if name != "time/setup")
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


def parse_args(argv: Sequence[str] | None = None, default: Args | None = None) -> Args:
    """`--task NAME` chooses the defaults, so other flags override it wherever they stand."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--task", nargs="?", const="")
    chosen, flags = parser.parse_known_args(argv)
    names = ", ".join(TASKS)
    require(chosen.task is None or chosen.task in TASKS, f"--task {chosen.task} is unknown; give one of {names}")
    description = f"{__doc__.splitlines()[0]}\n\n--task NAME starts from published settings: {names}."
    return parse_flags(flags, description, default=copy.deepcopy(TASKS.get(chosen.task, default or Args())))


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
