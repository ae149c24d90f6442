"""What the rule for settings leaves to the model and the data, once the flags and the records have had their say."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tqdm import tqdm

from ..settings.common import open_lengths
from ..settings.errors import require
from ..settings.inheriting import as_begun, inherit, names_its_end
from ..settings.origins import DATA, MODEL
from ..text.chat import Prompter
from ..text.codec import Codec
from ..text.fields import read_query
from ..text.queries import is_own_data
from ..text.rows import held_out_name, read_rows, require_text
from ..train_policy_accelerate import LONGEST_RESPONSE, fitting_lengths, needs_fp32, rows_that_fit
from .pretrained import Pretrained, find_ends
from .resuming import earlier_run, run_conventions


class Source(NamedTuple):
    """The arguments of `read_rows`."""

    name: str
    layout: str
    flag: str
    held_out: bool = False


def both_sides(name: str, layout: str, flag: str, eval_dataset: str | None) -> list[Source]:
    held_out = held_out_name(eval_dataset, name, layout)
    return [Source(name, layout, flag), *([Source(held_out, layout, "--eval_dataset", True)] if held_out else [])]


def from_records(args: Any) -> Any:
    """A trainer's own record, if it goes on with a run, and then the earlier stage's."""
    if run := earlier_run(args):
        args = as_begun(args, run["settings"])
    return inherit(args) if run_conventions(args).inherits else args


def with_precision(args: Any, model: Pretrained) -> Any:
    """A launch's bf16 gives way where it would make the gradient false, and a flag's is refused."""
    was_bf16 = earlier_run(args).get("settings", {}).get("dtype") == "bf16"
    if args.dtype != "bf16" or not needs_fp32(model.config) or was_bf16:
        return args
    require(args.origin("dtype") == "launch", f"in bf16 the gradient of {model.name} is false; give --dtype fp32")
    return args.decide({"dtype": "fp32"}, MODEL)


def token_counts(sources: Sequence[Source], codec: Codec, task: Any) -> tuple[int, list[int]]:
    """Of the longest query in any of them, and of each reference or response in the first."""
    prompter, longest, references = Prompter(codec, task.query_prefix, task.query_suffix), 1, []
    for source in sources:
        for place, row in tqdm(read_rows(*source), desc="measuring the data", unit="row", leave=False, delay=10):
            query = read_query(row, place, codec)
            longest = max(longest, len(codec.encode(query.text)))
            if codec.has_template:
                longest = max(longest, len(prompter(query)) - prompter.overhead)
            if source is sources[0]:
                answers = [row[name] for name in ("reference", "response", "completion", "chosen") if row.get(name)]
                texts = row.get("responses") or answers[:1]
                references += [len(codec.encode(require_text(text, place))) + 1 for text in texts]
    return longest, references


def from_model_and_data(
    args: Any, model: Pretrained, sources: Sequence[Source], other_readers: Sequence[Codec] = ()
) -> tuple[Any, Pretrained]:
    """Where a response ends, and the lengths. The published ones are for the published data, on a plain model.

    Returns the model too, which now knows its end tokens. `sources` are the run's data, its main source first.
    """
    codec, is_own = model.codec, bool(sources) and is_own_data(sources[0].name)
    at_eos = {} if names_its_end(args) else {"task.stop_at_eos": True}
    if codec.in_turns:
        args = args.offer(at_eos | {"learn_from": "assistant"}, MODEL)
    if is_own and open_lengths(args) and not args.task.lengths_from_data:
        args = args.offer({"task.lengths_from_data": True}, DATA)
    room = model.context - Prompter(codec, args.task.query_prefix, args.task.query_suffix).overhead - 2
    if args.task.lengths_from_data and (names := open_lengths(args)):
        published = f"no lengths are measured on {sources[0].name if sources else 'the published data'}"
        require(is_own, f"{published}; give --task.query_length and --task.response_length")
        given = {name: getattr(args.task, name) for name in ("query_length", "response_length") if name not in names}
        own = [source for source in sources if is_own_data(source.name)]
        longest, references = token_counts(own, codec, args.task)
        longest = max([longest, *(token_counts(own, other, args.task)[0] for other in other_readers)])
        lengths = fitting_lengths(longest, references, room, **given)
        args = args.decide({f"task.{name}": lengths[name] for name in names}, DATA)
        if "response_length" in names and codec.tokenizer.eos_token:  # such a length is only a bound
            args = args.offer(at_eos, DATA)
    elif codec.in_turns and args.is_open("task.lengths_from_data") and "dataset" not in args.values():
        args = args.offer({"task.response_length": min(LONGEST_RESPONSE, room // 2)}, MODEL)
    if getattr(args.task, "stop_at_eos", False):
        model = replace(model, codec=replace(codec, ends=find_ends(model.config, codec)))
    return args, model


def in_smaller_passes(args: Any, rollout_flag: str, minibatch: int = 0) -> Any:
    """Measured lengths may be many times the published ones, so as few rows pass at once as take the same memory."""
    values, length = args.values(), args.task.query_length + args.task.response_length
    if not (args.task.lengths_from_data and run_conventions(args).inherits):
        return args
    sizes = {rollout_flag: rows_that_fit(values[rollout_flag], length, 512)}
    if minibatch:
        sizes["ppo.gradient_accumulation_steps"] = math.ceil(minibatch / rows_that_fit(minibatch, length, 64))
    return args.offer({flag: size for flag, size in sizes.items() if size != values[flag]}, DATA)
