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
import functools
import itertools
import json
import math
import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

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
from lm_human_preference_details.evaluation import models, running
from lm_human_preference_details.evaluation.judges import Replies, check_judge, judge_pairs, open_judge, say_refusals
from lm_human_preference_details.evaluation.keeping import EACH, Sampled
from lm_human_preference_details.evaluation.scores import Answered, score_items
from lm_human_preference_details.evaluation.store import Store
from lm_human_preference_details.train_policy_accelerate import QueryStream, Reward

SPENT = {*EACH, "query", "prompt", "messages", "response", "chosen", "rejected", "best", "labelled_by"}  # do not travel


@running.as_trainers_error()
def sample(args: Args) -> None:
    settings = args.for_report()
    check_flags(args, settings)
    with running.running(settings), contextlib.ExitStack() as stack:
        settings = replace(settings, task=models.measured(settings))
        writers = [models.Model(name, settings) for name in args.models]
        labeller = running.open_reward(settings) or open_judge(settings)
        stream = open_queries(writers[0], labeller, args, settings.task)
        store = Store(args, settings.task, stream, labeller, stack)
        trainer.say_doubts()
        running.load_scorers(scorers := [labeller] if isinstance(labeller, Reward) else [], settings)
        queries, size = itertools.islice(each_query(stream, args.count), store.rows, None), args.batch_size
        with tqdm(initial=store.rows, total=args.count or len(stream.documents), desc="sampling", unit="query") as bar:
            while batch := list(itertools.islice(queries, max(size * len(writers) // args.n, 1))):
                rows = answer(batch, writers, args.n, settings, store.rows)
                store.add(label(rows, [query.row for query in batch], labeller, settings) if labeller else rows)
                bar.update(len(rows))
        print(stream.report())
        running.say_shortened(scorers)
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


def main() -> None:
    with running.tool_command("pass --resume to go on"):
        names = parse_args(flags.without_print_flags()).models
        sample(parse_args(default=Args(task=models.trained_task(names[-1]) if names else Task())))


if __name__ == "__main__":
    main()
