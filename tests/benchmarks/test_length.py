"""The experiments on length."""

import gzip
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, call, comparisons, read_rows, write_rows

from benchmark.experiments import length, length_ppo
from benchmark.recipes import tldr_posts
from lm_human_preference_details.prepare.published import POST_TEMPLATE


def test_each_pair_is_tested_once_by_a_seed_that_never_saw_its_query():
    rows = [row | {"query": f"query {n // 3}"} for n, row in enumerate(comparisons(108))]
    length.split(rows, Path("out"))
    queries = {path.stem: [row["query"] for row in read_rows(path)] for path in Path("out").iterdir()}
    tested = [query for seed in length.SEEDS for query in queries[f"test{seed}"]]
    assert sorted(tested + queries["valid"]) == sorted(row["query"] for row in rows)
    for seed in length.SEEDS:
        assert not set(queries[f"train{seed}"]) & {*queries[f"test{seed}"], *queries["valid"]}


def test_summevals_pairs_follow_the_mean_of_its_scales():
    summaries = {
        text: {"sys_summ": text, "scores": {"a": a, "b": b}} for text, a, b in [("x", 5, 1), ("y", 3, 4), ("z", 4, 3)]
    }
    write_rows("ratings.jsonl", [{"src": "An article", "sys_summs": summaries}])
    rows = length.prepared(Path("ratings.jsonl"), Path("out"))
    assert [(row["responses"][row["best"]], row["responses"][1 - row["best"]]) for row in rows] == [
        (" y", " x"),
        (" z", " x"),
    ]


@pytest.mark.full
def test_the_table_is_made():
    write_rows("pairs.jsonl", [row | {"query": f"query {n}"} for n, row in enumerate(comparisons(72))])
    command = [sys.executable, ROOT / "benchmark/experiments/length.py", "pairs.jsonl", "--base_model", "base"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.split(" | ")[1:3] for line in lines[2:]] == [["plain", "60"], ["controlled", "60"]]


def test_a_gain_is_read_between_snapshots():
    snapshots = {kl: {"kl": {"mean": kl}, "characters": {"mean": size}} for kl, size in [(2, 110), (6, 150)]}
    report = {"models": {"sft": {"characters": {"mean": 100}}, **snapshots, "references": {}}}
    assert [length_ppo.gain_at(report, "characters", kl) for kl in (1, 3)] == [5, 20]
    assert math.isnan(length_ppo.gain_at(report, "characters", 7))


def test_both_samples_of_posts_get_one_template_and_share_no_post():
    files = {
        "references": [
            {"subreddit": "a", "title": "b", "instruction": "the film\n" + "is " * 99, "gold_response": "good"}
        ],
        "prompts": [{"prompt": f"SUBREDDIT: r/a\nTITLE: {title}\nPOST: the film\nTL;DR:"} for title in "bc"],
    }
    for name, rows in files.items():
        Path(f"{name}.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    call(tldr_posts, ". . --tokenizer base --query_length 64")
    one, other = ("the film".join(POST_TEMPLATE).format(subreddit="a", title=title) for title in "bc")
    assert read_rows("references.jsonl") == [{"query": one, "response": " good"}]
    assert read_rows("prompts.jsonl") == [{"query": other}]
