"""What lmhp-reward can open, and find wrong, without loading weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from accelerate import Accelerator

from ..engine.deciding import both_sides, from_model_and_data, from_records, in_smaller_passes, with_precision
from ..engine.launch import check_frozen, start
from ..engine.pretrained import UNRELATED, Pretrained, open_base, open_pretrained
from ..engine.run import Run
from ..engine.sampling import check_compile
from ..engine.saving import rehearse_saving
from ..settings.common import Task
from ..settings.errors import require, tell, warn_later
from ..settings.inheriting import lacks_its_folder, record_of
from ..settings.origins import DATA, GIVEN, RUN
from ..settings.reward import Args, Labels, settle
from ..text.comparisons import Item, ItemReader, label_rows
from ..text.cutting import SHORTEN
from ..text.queries import QueryStream, longest_episode, published_name
from ..text.rows import find_file, held_out_name, joined
from ..text.verdicts import require_weight
from ..train_reward_accelerate import is_published, nine_tenths, reads_eos


@dataclass
class Inputs:
    base: Pretrained
    reference: Pretrained | None  # the model that gives the samples, if that is not the base model's twin
    items: Sequence[Item]  # to train on
    held_out: Sequence[Item]
    transfer: Sequence[Item]
    references: Sequence[list[int]]  # B9, if the scores are normalised to them
    queries: QueryStream
    takes_samples: bool

    @property
    def has_head(self) -> bool:
        """Whether the base is a reward model already, which then goes on learning."""
        return self.base.is_classifier and self.base.config.num_labels == 1


def label_names(args: Args) -> Sequence[str]:
    given = args.labels.source or args.label_dataset
    names = [given] if isinstance(given, str) else given
    is_each_once = len({Path(name).resolve() for name in names}) == len(names) > 0
    require(is_each_once, "--label_dataset is empty, or repeats a source; name each once")
    return names


def label_sides(args: Args, read: Callable[[str, str], Sequence[Any]]) -> tuple[list[Any], list[Any]]:
    """What `read` makes of each source: the parts that may train, and those that are held out whatever num_train is."""
    names, flag = label_names(args), "--labels.source" if args.labels.source else "--label_dataset"
    parts, tests = [], []
    for name in names:
        part, own = read(name, flag), not args.eval_dataset and held_out_name(None, name, "comparisons")
        if own:
            tests.append(read(name, "--eval_dataset"))
        elif names[1:] and not args.eval_dataset:  # G11: or the last file, the newest labels, would all be held out
            tests.append(part[len(part) * 9 // 10 :])
            part = part[: len(part) * 9 // 10]
        parts.append(part)
    return parts, tests + ([read(args.eval_dataset, "--eval_dataset")] if args.eval_dataset else [])


def with_own_count(args: Args, batch_size: int) -> Args:
    """The published number of items to train on gives way to what the user's own comparisons hold."""
    name = " with ".join(label_names(args))
    if args.origin("labels.num_train") in (*GIVEN, RUN) or is_published(name):
        return args
    parts, tests = label_sides(args, label_rows)
    count = sum(map(len, parts))
    return args.decide({"labels.num_train": count if tests else nine_tenths(count, batch_size)}, DATA)


def load_labels(reader: ItemReader, args: Args) -> tuple[Sequence[Item], Sequence[Item], Sequence[Item]]:
    """The items to train on, to hold out and to transfer to. A10: the first num_train train."""

    def read(name: str, flag: str) -> Sequence[Item]:
        # A run's record holds the published number even where its items had others.
        is_asked = args.origin("labels.num_labels") == "flag" or args.labels.num_labels != Labels.num_labels
        num_labels = args.labels.num_labels if is_asked or is_published(name) else None
        return reader.items(name, flag, args.labels.type, num_labels)

    parts, tests = label_sides(args, read)
    items, name, count = joined(parts), " with ".join(label_names(args)), args.labels.num_train
    require(count, f"{name} has too few items to train on; add some")
    require(count <= len(items), f"--labels.num_train is {count}, but {name} has {len(items)} items; lower it")
    require_weight((item.verdict for item in items[:count]), name)
    held_out, unused = (joined(tests), len(items) - count) if tests else (items[count:], 0)
    transfer = read(args.transfer_dataset, "--transfer_dataset") if args.transfer_dataset else []
    shares = f"{count} train, {len(held_out)} held out, {unused} unused"
    tell(f"Comparisons: {shares} (past the first {count}).")
    return items[:count], held_out, transfer


def own_queries(args: Args) -> str:
    """Where the queries of the user's own comparisons are, unless others were asked for."""
    name, default, origin = label_names(args)[0], args.task.query_dataset, args.origin("task.query_dataset")
    gives_way = published_name(default) if origin == "default" else (origin, default) == ("preset", "data/chat")
    if not (gives_way or lacks_its_folder(args)) or is_published(name) or name.startswith(("http://", "https://")):
        return ""
    if Path(name).is_dir() and find_file(name, "queries", False).is_file():
        return name
    name = str(find_file(name, "comparisons", False)) if Path(name).is_dir() else name
    queries = (row.get("query", row.get("prompt")) for _, row in label_rows(name, "--label_dataset"))
    return name if any(query and isinstance(query, str) for query in queries) else ""  # 2019's files hold ids


def decide(args: Args) -> tuple[Args, Run, Pretrained]:
    """The final settings."""
    args, accelerator = start(settle(from_records(args)), args.gradient_accumulation_steps)
    run = Run(args, accelerator)
    base = open_base(args, run.conventions, stops=False, keeps_head=True)
    args = with_own_count(with_precision(args, base), args.local_batch_size * accelerator.num_processes)
    if name := own_queries(args):
        args = args.decide({"task.query_dataset": name}, DATA)
    sources = both_sides(args.task.query_dataset, "queries", "--task.query_dataset", None)
    args, base = from_model_and_data(args, base, sources)
    return in_smaller_passes(args, "local_rollout_batch_size"), run, base


def made_from(base: Pretrained) -> str:
    """The language model that a reward model started as, however many runs ago."""
    if not (saved := getattr(base.config, "reward_model", {})):
        return base.name
    return record_of(base.name).get("made_from", saved.get("base_model", base.name))


def open_reference(base: Pretrained, has_head: bool, takes_samples: bool, args: Args) -> Pretrained | None:
    idle = "--reference_model gives samples, and this run takes none; drop it"
    require(takes_samples or not args.reference_model, idle)
    saved = getattr(base.config, "reward_model", {})
    if saved and reads_eos(saved, False) != (args.task.stop_at_eos and not base.codec.in_turns):
        warn_later("eos", f"{args.base_model} was trained with another --task.stop_at_eos, so it starts on other text")
    if not (takes_samples and (args.reference_model or has_head)):
        return None
    name = args.reference_model or made_from(base)
    reference = open_pretrained(name, "--reference_model", args.trust_remote_code)
    require(base.reads_ids_of(reference), f"{name} {UNRELATED}")
    return reference


def open_inputs(args: Args, base: Pretrained, accelerator: Accelerator, with_verdicts: bool) -> Inputs:
    has_classifier = type(base.config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    unfit = f"transformers has no sequence classifier to save a {base.config.model_type} model as"
    require(has_classifier or args.trust_remote_code, f"{unfit}; choose another --base_model")
    rehearse_saving(base, bool(args.save_path), as_scorer=True)
    reader = ItemReader(base.codec, args.task.stop_at_eos, base.length_limit(args.max_length), with_verdicts)
    items, held_out, transfer = load_labels(reader, args)
    task = args.task
    references = reader.references(task.query_dataset) if args.normalize_to == "references" else []
    normalises = args.normalize_before or args.normalize_after
    takes_samples = (normalises and not references) or args.print_sample_output_freq > 0
    check_compile(args, base, normalises and not references)
    sampled = task if takes_samples else Task("dummy", 1, 1)
    base.require_fit(longest_episode(sampled, base.codec), "a prompt with its response", SHORTEN)
    queries = QueryStream(sampled, base.codec, args.seed, accelerator.process_index, accelerator.num_processes)
    inputs = Inputs(base, None, items, held_out, transfer, references, queries, takes_samples)
    inputs.reference = open_reference(base, inputs.has_head, takes_samples, args)
    is_held = takes_samples and (bool(inputs.reference) or not args.placement().lora.only_adapters)
    check_frozen("reference", is_held, args, accelerator)
    return inputs


def sources_read(inputs: Inputs, args: Args) -> dict[str, Any]:
    """The data and the models, by flag, by which a resumed run knows its own."""
    normalises = args.normalize_before or args.normalize_after
    return {
        "base_model": args.base_model,
        "reference_model": args.reference_model,
        "task.query_dataset": inputs.references or (inputs.queries.documents if normalises else []),
        "labels.source" if args.labels.source else "label_dataset": inputs.items,
    }
