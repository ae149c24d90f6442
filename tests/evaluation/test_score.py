"""Scoring a file: the scores, the figures and the page."""

import gc
import html
import json
import random
import re
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support import (
    MARKUP,
    as_saved_and_as_shown,
    call,
    close,
    comparisons,
    read_rows,
    rm,
    save_classifier,
    scorer,
    write_function,
    write_rows,
)
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lm_human_preference_details.evaluation import score as scoring
from lm_human_preference_details.evaluation.agreement import Agreement
from lm_human_preference_details.evaluation.scores import read_answered
from lm_human_preference_details.settings.evaluation import parse_score_args
from lm_human_preference_details.train_reward_accelerate import Item, held_out_report

BY_LENGTH = "return list(map(len, responses))"


def score(rows, flags=""):
    write_rows("in.jsonl", rows)
    call(scorer, f"in.jsonl --overwrite {flags}")
    return read_rows("scored/scores.jsonl"), json.loads(Path("scored/report.json").read_text())


def stock(folder, ids):
    return AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor([ids])).logits[0].detach()


@pytest.mark.parametrize("name", ["reward", "encoder", "chat"])
def test_scores_are_stocks_and_each_row_is_kept(name, monkeypatch, request):
    monkeypatch.setattr(scoring, "ROWS_AT_ONCE", 4)
    flags = f"--batch_size 3 --rewards.trained_model {name}"
    if name == "encoder":
        save_classifier(name, "distilbert", ["BAD", "GOOD"])
        flags += " --rewards.label GOOD"
    if name == "chat":
        request.getfixturevalue("chat")
        call(rm, "--save_path chat")
    rows = [row | {"note": [n, None]} for n, row in enumerate(comparisons(9))]
    found, _ = score(rows, flags)
    tokenizer = AutoTokenizer.from_pretrained(name)
    for row, scored in zip(rows, found, strict=True):
        for response, own in zip(row["responses"], scored.pop("scores"), strict=True):
            turns = [{"role": "user", "content": row["query"]}, {"role": "assistant", "content": response[1:]}]
            ids = tokenizer.apply_chat_template(turns) if name == "chat" else tokenizer(row["query"] + response)
            logits = stock(name, ids.input_ids)
            close(own, logits[-1] - logits[:-1].sum())
    assert found == rows


def test_every_layout_is_scored_and_earlier_scores_move_aside():
    rows = [
        {"prompt": "a", "chosen": " bb", "rejected": " c"},
        {"query": "a", "response": " bbb", "scores": "old", "source_scores": "older"},
        {"query": "a", "reference": " b"},
        {"query": "a", "responses": [" b", " bb", ""], "best": None},
        {"prompt": "a", "completion": " bbbb"},
    ]
    found, report = score(rows, write_function(BY_LENGTH))
    assert [row["scores"] for row in found] == [[3, 2], [4], [2], [2, 3, 0], [5]]
    assert (found[1]["source_scores"], found[1]["source_source_scores"]) == ("older", "old")
    assert (report["rows"], report["responses"], report["items"], report["accuracy"]) == (5, 8, 1, 1)


@pytest.mark.parametrize("seed", range(3))
def test_the_figures_are_the_trainers(seed):
    rng, agreement, items, scores = random.Random(seed), Agreement(1, 5), [], []
    for n in range(200):
        texts, group = ["a" * rng.randint(1, 4) for _ in range(2)], f"kind: {rng.randrange(3)}"
        scores.append([n // 4 % 3 + rng.random() + len(texts[0]), rng.random() + 3.0])
        agreement.add(read_answered(str(n), {"query": str(n // 4), "responses": texts, "best": 0}), scores[-1], [group])
        items.append(Item(texts, 0, tuple(map(len, texts)), (group,), str(n // 4)))
    expected, found = held_out_report(list(zip(items, scores, strict=True)), None), agreement.report()
    assert expected.pop("loss") and expected.pop("confidence") and "length_balanced_accuracy_low" in expected
    torch.testing.assert_close({name: found[name] for name in expected}, json.loads(json.dumps(expected)))
    lengths = [len(text) for item in items for text in item.sequences]
    close(found["length_correlation"], np.corrcoef(np.ravel(scores), lengths)[0, 1])
    tenths = found["score_by_length"]
    close([row["characters"] for row in tenths], np.sort(lengths).reshape(10, -1).mean(1))
    close(np.mean([row["mean"] for row in tenths]), np.mean(scores))
    assert [row["scores"] for row in found["mistakes"]] == sorted(scores, key=lambda pair: pair[0] - pair[1])[:5]


def test_normalising_does_not_spoil_the_calibration(held_out):
    call(rm, "--save_path fitted --lr 1e-2")
    call(scorer, "data --rewards.trained_model fitted")
    found, trained = (json.loads(Path(name).read_text()) for name in ("scored/report.json", "fitted/training.json"))
    assert found["items"] == len(held_out)
    for name in ("accuracy", "longer_wins", "calibration_error", "length_balanced_accuracy_low"):
        close(found[name], trained["held_out"][name])


def test_accuracy_by_any_column(capsys):
    pair = {"query": "a", "responses": [" long", " no"]}
    rows = [pair | {"best": n % 2, "who": {"id": 7.0 + n % 2}, "groups": {"batch": "[red]x"}} for n in range(6)]
    _, report = score([*rows, pair | {"best": 0}], f"{write_function(BY_LENGTH)} --by who.id batch")
    found = {name: (row["items"], row["accuracy"]) for name, row in report["groups"].items()}
    assert found == {
        **{"who.id: 7": (3, 1), "who.id: 8": (3, 0), "who.id: (none)": (1, 1)},
        **{"batch: [red]x": (6, 0.5), "batch: (none)": (1, 1)},
    }
    assert re.search(r"(?s)batch: \[red\]x.*A confident mistake, at in.jsonl line 2", capsys.readouterr().out)


def test_memory_holds_only_the_index_of_the_rows(monkeypatch):
    def measure(*_):  # while all that the run keeps is still there, less its garbage
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
        return []

    monkeypatch.setattr(scoring, "publish", measure)
    monkeypatch.setattr(scoring, "ROWS_AT_ONCE", 16)
    flags, held = write_function(BY_LENGTH), []
    for count in (20, 200, 3200):  # enough to outweigh some 40 kB of caches
        write_rows("in.jsonl", [{"query": f"{n:0300}", "responses": [" a", " bb"], "best": 0} for n in range(count)])
        args = parse_score_args(f"in.jsonl --output_dir out{count} {flags}".split())
        tracemalloc.start()
        scoring.score(args)
        tracemalloc.stop()
    assert (held[2] - held[1]) / 3000 < 64  # bytes a row


@as_saved_and_as_shown
def test_users_text_stays_text(show, capsys):
    row = {"query": MARKUP, "responses": [MARKUP, MARKUP + "\x1b[2J"], "best": 0, "kind": MARKUP}
    score([row], f"{write_function(BY_LENGTH)} --by kind")
    page = show(Path("scored/report.html"))
    assert html.unescape(page).count(MARKUP) == 4
    assert "<title>Scores</title>" in page and "<script" not in page and "\\x1b[2J" in page
    assert "\x1b[2J" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"best": 2}, "", "line 2 has `best` 2"),
        ({"responses": [" a", 1]}, "", "line 2 has 1 where text belongs"),
        ({"responses": []}, "", "line 2 has an unknown layout"),
        ({}, "--by batch", "no row has `batch`"),
        ({}, "--rewards.trained_model=", "there is no reward"),
        ({}, "--rewards.trained_model base", "not a reward model"),
        ({}, "--rewards.function reward.py:score", "names `answer`"),
        ({}, "--output_dir .", "scores.jsonl already exists, and is no report of ours"),
    ],
)
def test_bad_input(refused, row, flags, message):
    write_function(BY_LENGTH, "answer")
    write_rows("scores.jsonl", [{"mine": 1}])
    write_rows("in.jsonl", [usual := comparisons(1)[0], usual | row])
    refused(scorer, f"in.jsonl {flags}", message)


def test_a_result_is_replaced_only_on_request_and_never_by_scoring_it(refused):
    call(scorer, "data")
    refused(scorer, "data", "pass --overwrite")
    refused(scorer, "scored/scores.jsonl --overwrite", "choose another --output_dir")


def test_a_run_that_was_stopped_as_it_wrote_its_report_runs_again(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(scoring, "publish", mock.Mock(side_effect=KeyboardInterrupt))
        score(comparisons(4))
    call(scorer, "in.jsonl")
    assert len(read_rows("scored/scores.jsonl")) == 4


def test_choosing_the_longer_scores_a_half_when_length_is_balanced():
    rows = [{"query": str(n), "responses": [" longest", " long", " no"], "best": int(n < 5)} for n in range(40)]
    _, report = score(rows, write_function(BY_LENGTH))
    assert (report["accuracy"], report["length_balanced_accuracy"]) == (35 / 40, 0.5)
    assert (report["pairs_chosen_longer"], report["pairs_chosen_shorter"]) == (75, 5)
    page = Path("scored/report.html").read_text()
    assert page.index("is not shown to know more") < page.index('alt="Score against length"') < page.index("<table")
