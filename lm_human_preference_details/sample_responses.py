"""Sample n responses to each query, and keep the best of them, labelled comparisons, or pairs for people to label.

  1. The models take turns at the n responses. Queries come in a seeded order, cut as in training.
  2. A reward source scores each response. Or a judge sees every pair in both orders, and a score is a count of wins.
  3. Rows go to samples.jsonl as they are made, so a stopped run goes on. --keep then makes a file for the next stage.

    python lm_human_preference_details/sample_responses.py --models models/quickstart/policy --count 64 --n 4 \\
        --rewards.trained_model models/quickstart/reward --keep best --output_dir data/best_of_4

The --task. flags default to those that the last model was trained with.
"""

import argparse
import contextlib
import copy
import fcntl
import functools
import itertools
import json
import math
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import IO, Any, Literal

if not __package__:  # run as a file, perhaps from a clone that is not installed
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from lm_human_preference_details.evaluation import flags
from lm_human_preference_details.evaluation.flags import Judge, RewardSource, Task, ToolArgs
from lm_human_preference_details.tool_basics import as_command, require


@dataclass
class Args(ToolArgs):
    models: tuple[str, ...] = ("models/policy",)  # Hub ids or folders, which share a query's responses equally
    output_dir: str = "data/samples"  # receives samples.jsonl, sampling.json and the file that keep asks for
    n: int = 2  # responses a query, in all
    count: int | None = None  # queries, which go round again if there are fewer; None takes each once
    # also write demonstrations.jsonl with the best of n; or comparisons.jsonl, model-labelled; or pairs.csv, for people
    keep: Literal["best", "comparisons", "pairs"] | None = None
    held_out: bool = False  # take the held-out queries of task.query_dataset, not those for training
    seed: int = 1  # seeds the order of the queries, the samples and the order within a pair
    resume: bool = False  # go on from the rows that are there, if any; count and keep may change
    task: Task = field(default_factory=Task)
    rewards: RewardSource = field(default_factory=lambda: RewardSource(""))
    judge: Judge = field(default_factory=Judge)


TASKS = {name: Args(task=it.task) for name, it in flags.TASKS.items()}
parse_flags = functools.partial(flags.parse_flags, kind=Args)


# Copied from train_policy_accelerate.py: parse_args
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

from accelerate import PartialState
from tqdm import tqdm

from lm_human_preference_details import train_policy_accelerate as trainer
from lm_human_preference_details.evaluation import models
from lm_human_preference_details.evaluation.judges import Replies, check_judge, judge_pairs, open_judge, say_refusals
from lm_human_preference_details.evaluation.keeping import EACH, FILES, Sampled, keep
from lm_human_preference_details.evaluation.pages import whole_file
from lm_human_preference_details.evaluation.scores import Answered, score_items
from lm_human_preference_details.train_policy_accelerate import QueryStream, Reward, printable

SPENT = {*EACH, "query", "prompt", "messages", "response", "chosen", "rejected", "best", "labelled_by"}  # do not travel


@models.as_trainers_error()
def sample(args: Args) -> None:
    settings = args.for_report()
    check_flags(args, settings)
    with models.running(settings), contextlib.ExitStack() as stack:
        settings = replace(settings, task=models.measured(settings))
        writers = [models.Model(name, settings) for name in args.models]
        labeller = models.open_reward(settings) or open_judge(settings)
        stream = open_queries(writers[0], labeller, args, settings.task)
        store = Store(args, settings.task, stream, labeller, stack)
        trainer.say_doubts()
        queries, size = itertools.islice(each_query(stream, args.count), store.rows, None), args.batch_size
        with tqdm(initial=store.rows, total=args.count or len(stream.documents), desc="sampling", unit="query") as bar:
            while batch := list(itertools.islice(queries, max(size * len(writers) // args.n, 1))):
                rows = answer(batch, writers, args.n, settings, store.rows)
                store.add(label(rows, [query.row for query in batch], labeller, settings) if labeller else rows)
                bar.update(len(rows))
        print(stream.report())
        models.say_shortened([labeller] if isinstance(labeller, Reward) else [])
        say_refusals(labeller)
        store.finish()


def each_query(stream: QueryStream, count: int | None) -> Iterator[Any]:
    if count:
        yield from itertools.islice(stream.queries, count)
        return
    for query in stream.cut_forever(drawn := Counter[str]()):
        if drawn.total() > len(stream.documents):  # it is from the second pass
            stream.counts["skipped"] = len(stream.documents) - stream.counts["whole"] - stream.counts["shortened"]
            return
        stream.counts.update(drawn - stream.counts)
        yield query


def answer(batch: list[Any], writers: list[models.Model], n: int, args: flags.Args, start: int) -> list[Sampled]:
    """A row for each query. Its responses are written as they follow it: after a space, if a template did that work."""
    rows, queries = list[Sampled](), [query.text for query in batch]
    for query in batch:
        turns = {"messages": query.text.messages} if isinstance(query.text, trainer.Query) else {}
        others = {name: value for name, value in query.row.columns.items() if name not in SPENT}
        rows.append({"query": str(query.text), **turns, **others, "responses": [], "models": []})
    drawn = []
    for number, model in enumerate(writers):
        own = replace(args, seed=zlib.crc32(f"{args.seed} {start} {number}".encode()))
        drawn.append(models.respond(model, model, queries * (n // len(writers)), own, quiet=True))
    for index, (model, responses) in itertools.product(drawn[0], zip(writers, drawn, strict=True)):
        row, response = rows[index % len(rows)], responses[index]
        needs_space = bool(model.tokenizer.chat_template and row["query"][-1:].strip())
        row["responses"].append(" " * needs_space + response["text"])
        row["models"].append(model.name)
        if "ended" in response:
            row.setdefault("ended", []).append(response["ended"])
    return rows


def label(
    rows: list[Sampled], sources: list[trainer.Row], labeller: Reward | Replies, args: flags.Args
) -> list[Sampled]:
    if isinstance(labeller, Reward):
        if not hasattr(labeller, "batch_size"):
            models.load_scorers([labeller], args)
        pairs = zip(rows, sources, strict=True)
        items = [Answered(it.place, it.columns | row, row["responses"], None, it.query) for row, it in pairs]
        scores: Sequence[list[float] | None] = score_items(labeller, items)
    else:
        scores = count_wins(rows, labeller, args)
    names = [it.name for it in getattr(labeller, "sources", [labeller])]
    mark = f"model-labelled, by {', '.join(names)}"
    return [row | {"scores": found, "labelled_by": mark} for row, found in zip(rows, scores, strict=True)]


def count_wins(rows: list[Sampled], judge: Replies, args: flags.Args) -> list[list[float] | None]:
    """B16, B17: a verdict that changes with the order counts half, and an unreadable one voids its row."""
    size = len(rows[0]["responses"])
    matches = list(itertools.product(range(len(rows)), itertools.combinations(range(size), 2)))
    pairs = [(rows[n]["query"], rows[n]["responses"][a], rows[n]["responses"][b]) for n, (a, b) in matches]
    wins = [[0.0] * size for _ in rows]
    for (n, (a, b)), orders in zip(matches, judge_pairs(judge, pairs, args, quiet=True), strict=True):
        share = fmean(math.nan if verdict is None else verdict for verdict in orders)
        wins[n][a] += share
        wins[n][b] += 1 - share
    return [None if math.isnan(sum(row)) else row for row in wins]


def check_flags(args: Args, settings: flags.Args) -> None:
    trainer.check_task(args)  # type: ignore[arg-type]
    trainer.require_range(args, 1, math.inf, "count")
    trainer.require_range(args, 2 if args.keep else 1, 2**16, "n")
    trainer.require_range(args, 0, 2**31, "seed")
    check_judge(settings)
    require(args.models and args.n % len(args.models) == 0, "--models do not share --n equally; change one of them")
    require(args.keep != "pairs" or args.n % 2 == 0, "--keep pairs leaves one response over; give an even --n")
    has_reward, has_judge = args.rewards != RewardSource(""), bool(args.judge.model or args.judge.reward_model)
    require(not (has_reward and has_judge), "there is a reward and a judge; give only one")
    require(
        not has_reward or args.rewards.trained_model or args.rewards.function,
        "the --rewards. flags need a source; give its trained_model or function",
    )
    needs = f"--keep {args.keep} needs labels; give a --rewards. source or a --judge."
    require(has_reward or has_judge or args.keep in (None, "pairs"), needs)
    require(args.n > 1 or not args.judge.model, "a judge compares responses; give an --n of 2 or more")


def open_queries(model: models.Model, labeller: Reward | Replies | None, args: Args, task: Any) -> QueryStream:
    state: Any = PartialState(cpu=not args.cuda)
    name = task.query_dataset
    if args.held_out and not (trainer.published_name(name) or trainer.is_hub_id(name)):
        require(trainer.held_out_name(None, name, "queries"), f"{name} has no held-out side; drop --held_out")
    stream = QueryStream(task, model.tokenizer, model.config, args.seed, state, args.held_out)
    if not stream.published and stream.documents != ["dummy"]:
        stream.columns = trainer.Lazy(itemgetter(1), trainer.read_rows(name, "queries", "it", args.held_out))
    if isinstance(labeller, Reward) and labeller.named:
        rows: Any = stream.columns or [{}]
        for number, row in enumerate(rows, 1):
            labeller.columns(f"{name} row {number}", row)
    return stream


class Store:
    """samples.jsonl, which grows a batch at a time, and sampling.json, which says how it was made."""

    FREE = r"output_dir|count|keep|resume|overwrite|batch_size|cuda|trust_.*code|judge\.(key_.*|retries|workers|cache)"

    def __init__(self, args: Args, task: Task, stream: QueryStream, labeller: Any, stack: contextlib.ExitStack) -> None:
        self.args, self.folder, self.rows, self.stack = args, Path(args.output_dir), 0, stack
        self.path, self.note = self.folder / "samples.jsonl", self.folder / "sampling.json"
        self.file: IO[bytes] | None = None
        settings = {
            name: it
            for name, it in trainer.flatten(asdict(replace(args, task=task)))
            if not re.fullmatch(self.FREE, name)
        }
        sources = getattr(labeller, "sources", [])
        settings |= {
            "models": [[name, trainer.fingerprint(name)] for name in args.models],
            "task.query_dataset": trainer.fingerprint(stream.documents),
            "rewards": [(trainer.function_code if it.function else trainer.fingerprint)(it.name) for it in sources],
        }
        trainer.require_writable(self.folder, "choose another --output_dir")
        before = trainer.load_record(self.note) if self.note.exists() else {}
        self.record = {"format_version": trainer.FORMAT_VERSION, "settings": json.loads(json.dumps(settings))}
        self.record["files"] = before.get("files", {}) if "settings" in before else {}
        self.check(before)

    def check(self, before: dict[str, Any]) -> None:
        """People fill in a sheet where it lies, so nothing that has changed since it was written is replaced."""
        args, fix = self.args, "move it, or choose another --output_dir"
        for path in filter(Path.exists, (self.path, self.note)):
            require("settings" in before, f"{path} already exists, and is not this tool's; {fix}")
        differing = [
            name for name, it in self.record["settings"].items() if before and before["settings"].get(name) != it
        ]
        self.goes_on = bool(before) and args.resume and not differing
        if before and not self.goes_on and not args.overwrite:
            require(
                args.resume, f"{self.path} already exists; pass --resume or --overwrite, or choose another --output_dir"
            )
            raise trainer.InputError(
                f"{self.path} was made with another --{differing[0]}; put that back, or pass --overwrite"
            )
        self.replaced = {FILES[args.keep]} if args.keep else set()
        self.replaced |= set() if self.goes_on else self.record["files"].keys() & set(FILES.values())
        source = trainer.find_file(args.task.query_dataset, "queries", args.held_out).resolve()
        is_apart = source not in [(self.folder / name).resolve() for name in (self.path.name, *self.replaced)]
        require(is_apart, f"sampling would replace its own queries, {source.name}; choose another --output_dir")
        for path in filter(Path.exists, map(self.folder.joinpath, self.replaced)):
            is_ours = path.is_file() and trainer.file_checksum(path) == self.record["files"].get(path.name)
            require(is_ours, f"{path} is not as this tool wrote it; {fix}")
        if self.goes_on and self.path.exists():
            self.open()
            require(self.rows <= (args.count or math.inf), f"{self.path} has {self.rows} rows already; raise --count")

    def open(self) -> IO[bytes]:
        """Not before there is something to write, so that bad input leaves an earlier result alone."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.file = file = self.stack.enter_context(self.path.open("a+b"))
        with trainer.explained(f"lock {self.path}", "wait for the run that is using it"):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.seek(size := 0)
        for line in file if self.goes_on else []:
            if line.endswith(b"\n"):  # or a run was killed as it wrote
                self.rows, size = self.rows + 1, size + len(line)
        file.truncate(size)
        for name in () if self.goes_on else self.replaced:
            (self.folder / name).unlink(missing_ok=True)
        trainer.write_json(self.note, self.record)
        return file

    def add(self, rows: list[Sampled]) -> None:
        file = self.file or self.open()
        file.write("".join(json.dumps(row, default=str) + "\n" for row in rows).encode())
        file.flush()
        self.rows += len(rows)

    def finish(self) -> None:
        print(printable(f"Saved {self.rows} queries with their responses in {self.path}"))
        if not (kind := self.args.keep):
            return
        rows = trainer.Lazy(itemgetter(1), trainer.index_lines(self.path))
        path, has_turns = self.folder / FILES[kind], kind == "pairs" and any("messages" in row for row in rows)
        with whole_file(path, "utf-8-sig" if kind == "pairs" else "utf-8") as file:  # Excel needs the mark
            count, left_out = keep(kind, rows, file, self.args.seed, has_turns)
        self.record["files"][path.name] = trainer.file_checksum(path)
        trainer.write_json(self.note, self.record)
        for reason, number in left_out.items():
            print(f"  {number} left out: {reason}")
        then = (
            "to be filled in with A, B or tie, and given to lmhp-prepare" if kind == "pairs" else rows[0]["labelled_by"]
        )
        print(printable(f"Saved {count} rows in {path}, {then}"))


def main() -> None:
    with models.tool_command("pass --resume to go on"):
        names = parse_args(flags.without_print_flags()).models
        sample(parse_args(default=Args(task=models.trained_task(names[-1]) if names else Task())))


if __name__ == "__main__":
    main()
