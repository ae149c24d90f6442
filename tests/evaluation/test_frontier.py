"""Score against KL: best of n, a run's snapshots, and what the report says of itself."""

import base64
import itertools
import math
import random
import re
import statistics
from pathlib import Path

import pytest
import torch
from support import call, close, evaluate, ppo, report, sampler, scorer, spy, stopped

from lm_human_preference_details.engine.pretrained import Pretrained
from lm_human_preference_details.evaluation import measures
from lm_human_preference_details.evaluation.plots import frontiers
from lm_human_preference_details.methods.reward_models import ScoringModel


@pytest.mark.parametrize("n", [1, 2, 3, 6])
def test_best_of_n_is_the_mean_over_every_choice_of_n(n):
    rng = random.Random(n)
    groups = [[{"score": rng.randrange(4), "judge_score": 0} for _ in range(6)] for _ in range(3)]
    for row in itertools.chain(*groups):
        row["judge_score"] = (row["score"] - 2) ** 2
    found = measures.best_of_n(groups, n)
    best = [max(some, key=lambda row: row["score"]) for group in groups for some in itertools.combinations(group, n)]
    for name in ("score", "judge_score"):
        close(found[name]["mean"], statistics.fmean(row[name] for row in best))
    chances = torch.linspace(0, 1, 100001, dtype=torch.float64).pow(n).diff()  # of as many equally likely responses
    close(found["kl"]["mean"], torch.xlogy(chances, chances * len(chances)).sum())


def test_a_runs_snapshots_make_a_line_beside_best_of_n(capsys):
    call(ppo, "--save_path policy --save_every 1 --ppo.total_episodes 64")
    found = evaluate("--models policy.snapshots --best_of 6")
    assert list(found["models"]) == ["base", *(f"policy.snapshots/{n}" for n in range(1, 5)), "references"]
    assert [row["n"] for row in found["best_of"]] == [1, 2, 4, 6]
    scores = [row["score"]["mean"] for row in found["best_of"]]
    assert scores == sorted(set(scores))
    line = frontiers(found)["policy.snapshots"]
    assert [row["kl"]["mean"] > 0 for row in line] == [False] + [True] * 4
    page = Path("out/report.html").read_text()
    plot = base64.b64decode(re.search('alt="Score against KL" src="[^,]*,([^"]*)', page)[1]).decode()
    assert "best of n" in plot and "policy.snapshots" in plot
    for text in (page, capsys.readouterr().out):
        assert "Data: data/train. Reward: reward." in text and "temperature 0.7" in text


def test_each_try_is_grouped_with_its_own_query():
    Path("reward.py").write_text("def score(queries, responses): return list(map(len, queries))")
    found = evaluate("--rewards.trained_model= --rewards.function reward.py:score --best_of 3")
    close([row["score"]["mean"] for row in found["best_of"]], [found["models"]["base"]["score"]["mean"]] * 3)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)], ids=["bf16", "fp16"])
def test_half_precision_gives_about_the_same_figures(name, dtype, monkeypatch):
    call(ppo, "--save_path policy")
    exact = evaluate("--models base policy")["models"]
    loads = spy(monkeypatch, Pretrained, "load")
    half = evaluate(f"--models base policy --dtype {name}")["models"]
    assert {given[2] for given, _ in loads} == {dtype}
    close(half["references"]["score"]["mean"], exact["references"]["score"]["mean"], 0.03)
    assert half["policy"]["kl"]["mean"] == pytest.approx(exact["policy"]["kl"]["mean"], rel=0.3)


@pytest.mark.parametrize(
    ("tool", "flags"), [(report, ""), (scorer, "data"), (sampler, "--rewards.trained_model reward")]
)
def test_running_out_of_memory_is_one_line(tool, flags, monkeypatch, capsys):
    monkeypatch.setattr(ScoringModel, "score", lambda *_: torch.empty(2**58))
    assert stopped(tool, flags, capsys) == (2, "error: out of memory; lower --batch_size, or give --dtype bf16")


def test_an_interval_stays_within_what_is_possible():
    values = [0.5] + [0] * 8
    rows = {n: {"rouge2": value, "rouge1": 1 - value, "score": value, "text": ""} for n, value in enumerate(values)}
    found = measures.summarise(rows, rows)
    assert (found["rouge2"]["low"], found["rouge1"]["high"]) == (0, 1)
    assert found["score"]["low"] == pytest.approx(0.5 / 9 - 1.96 / 6 / math.sqrt(9))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--best_of 2 --rewards.trained_model=", "chooses by a reward"),
        ("--best_of 2 --sample_temperature 0.1", "--sample_temperature None"),
        ("--judge.temperature 1", "does nothing alone"),
    ],
)
def test_bad_flags(refused, flags, message):
    refused(report, flags, message)
