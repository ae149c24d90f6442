"""What a reward model learns besides length: its accuracy on people's comparisons, with and without --control_length.

    python benchmark/experiments/length.py harmless_base_test.jsonl.gz summeval/ratings.jsonl.gz batch13.jsonl.gz

A sixth of each source's queries are for validation, and the rest make one fold for each seed. A seed trains on the
other folds and is tested on its own, so the seeds together test each of those pairs once. What is done is kept, so a
stopped experiment goes on.
"""

import argparse
import gzip
import itertools
import json
import math
import os
import random
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

SCRIPTS = Path(__file__).resolve().parents[2] / "lm_human_preference_details"
ARMS = {"plain": [], "controlled": ["--control_length"]}
SEEDS = 1, 2, 3
MOST_PAIRS = 20  # of one query; SummEval has 120 for each article
QUERY_END = 300  # characters of a query that are kept, to save time; responses stay whole
REWARD = "--local_batch_size 8 --task.stop_at_eos --task.no_chat_template --task.query_dataset dummy"
NO_SAMPLES = "--no_normalize_before --no_normalize_after --print_sample_output_freq 0"
Row = dict[str, Any]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("sources", nargs="+", type=Path, help="files for lmhp-prepare, or SummEval's ratings with an article a line")
    add("--base_model", default="distilbert/distilgpt2", help="where the reward models start")
    add("--reward_flags", default="", help="more flags for lmhp-reward; give them after an = sign")
    add("--side", choices=["test", "valid"], default="test", help="which pairs to report; choose settings on valid")
    add("--output_dir", type=Path, default=Path("models/length"), help="folder for everything that is made")
    return parser


if __name__ == "__main__":  # --help and a wrong flag need not wait seconds for the libraries below
    make_parser().parse_args()

from lm_human_preference_details.evaluation.pages import whole_file
from lm_human_preference_details.settings.errors import as_command, explained, require
from lm_human_preference_details.train_reward_accelerate import Item, held_out_report, share_text


def run(name: str, result: Path, *flags: Any) -> None:
    command = [sys.executable, SCRIPTS, name, *flags]
    if not result.exists() and (status := subprocess.run(list(map(str, command)), stdout=sys.stderr).returncode):
        sys.exit(status)


def read(path: Path) -> list[Row]:
    with (
        explained(f"read {path}", "give JSON lines"),
        (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file,
    ):
        return list(map(json.loads, file))


def write(path: Path, rows: Iterable[Row]) -> None:
    with whole_file(path) as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def prepared(source: Path, folder: Path) -> list[Row]:
    """SummEval's summaries are compared by the mean of their four scales."""
    flags: list[Any] = ["--test_fraction", 0, "--output_dir", folder / "prepared"]
    if "sys_summs" in (rows := read(source))[0]:
        rated = (
            {"prompt": row["src"] + "\n\nTL;DR:", "response": one["sys_summ"], "score": fmean(one["scores"].values())}
            for row in rows
            for one in row["sys_summs"].values()
        )
        write(source := folder / "rated.jsonl", rated)
        flags += ["--min_gap", 0.01]
    run("prepare", folder / "prepared", source, *flags)
    return read(folder / "prepared/train/comparisons.jsonl")


def split(rows: list[Row], folder: Path) -> None:
    by_query, rng = defaultdict(list), random.Random(0)
    for row in rows:
        query = row["query"][-QUERY_END:].partition(" ")[2] if row["query"][QUERY_END:] else row["query"]
        by_query[row.get("id", row["query"])].append(
            {"query": query, "responses": row["responses"], "best": row["best"]}
        )
    queries = [rng.sample(pairs, min(len(pairs), MOST_PAIRS)) for pairs in by_query.values()]
    rng.shuffle(queries)
    valid, rest = queries[: len(queries) // 6], queries[len(queries) // 6 :]
    write(folder / "valid.jsonl", (row for pairs in valid for row in pairs))
    for seed in SEEDS:
        for side, is_own in (("train", False), ("test", True)):
            chosen = (pairs for number, pairs in enumerate(rest) if (SEEDS[number % len(SEEDS)] == seed) == is_own)
            write(folder / f"{side}{seed}.jsonl", (row for pairs in chosen for row in pairs))


def scored(folder: Path, arm: str, seed: int, args: argparse.Namespace) -> list[tuple[Item, list[float]]]:
    """The pairs of `args.side`, with the scores of that seed's model."""
    model, scores = folder / f"{arm}{seed}", folder / f"{arm}{seed}_{args.side}"
    data = ["--label_dataset", folder / f"train{seed}.jsonl", "--eval_dataset", folder / "valid.jsonl"]
    flags = [*f"{REWARD} {NO_SAMPLES} {args.reward_flags}".split(), *ARMS[arm], "--seed", seed, "--resume"]
    run("reward", model, "--base_model", args.base_model, "--save_path", model, *data, *flags)
    pairs = folder / (f"test{seed}.jsonl" if args.side == "test" else "valid.jsonl")
    run(
        "score", scores / "scores.jsonl", pairs, "--rewards.trained_model", model, "--output_dir", scores, "--overwrite"
    )
    return [
        (Item([], row["best"], tuple(len(text.strip()) for text in row["responses"]), (), row["query"]), row["scores"])
        for row in read(scores / "scores.jsonl")
    ]


def table_row(name: str, arm: str, seeds: list[list[tuple[Item, list[float]]]]) -> list[str]:
    report = held_out_report([pair for pairs in seeds for pair in pairs], None)
    balanced = "length_balanced_accuracy"

    sides = (f"{report.get(f'accuracy_chosen_{side}', math.nan):.1%}" for side in ("longer", "shorter"))
    each = ", ".join(f"{held_out_report(pairs, None).get(balanced, math.nan):.1%}" for pairs in seeds)
    plain = f"{report['accuracy']:.1%}", f"{report['longer_wins']:.1%}"
    return [name, arm, f"{report['items']:,}", *plain, *sides, share_text(report, balanced), each]


def main() -> None:
    args = make_parser().parse_args()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages spare a CPU run many page faults
    folders = [args.output_dir / source.name.partition(".")[0] for source in args.sources]
    require(len(set(folders)) == len(folders), "two sources have one name; rename one")
    for source, folder in zip(args.sources, folders, strict=True):
        split(prepared(source, folder), folder)
    header = [
        "",
        "",
        "Pairs",
        "Accuracy",
        "Longer wins",
        "Chosen longer",
        "Chosen shorter",
        "Length-balanced",
        "By seed",
    ]
    lines = [header, ["---"] * len(header)]
    for folder, arm in itertools.product(folders, ARMS):
        lines.append(table_row(folder.name, arm, [scored(folder, arm, seed, args) for seed in SEEDS]))
    print("\n".join(f"| {' | '.join(line)} |" for line in lines))


if __name__ == "__main__":
    with as_command("run the command again to go on"):
        main()
