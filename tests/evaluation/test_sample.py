"""Sampling, what is kept of it, and the way back into training."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest
from chats import TOOL
from support import (
    call,
    close,
    convert,
    ppo,
    read_rows,
    rm,
    sampler,
    save_model,
    scorer,
    sft,
    skipped,
    snapshot,
    stopped,
    write_function,
    write_rows,
)

from lm_human_preference_details.evaluation import keeping, models
from lm_human_preference_details.evaluation.store import Store
from lm_human_preference_details.prepare.sheets import SHEET

REWARD = "--rewards.trained_model reward"


def sample(flags="", name="samples"):
    call(sampler, flags)
    return read_rows(f"drawn/{name}.jsonl")


def say(monkeypatch, texts):
    """Each query's responses are these."""

    def respond(model, base, queries, args, quiet):
        return {n: {"text": texts[n * len(texts) // len(queries)]} for n in range(len(queries))}

    monkeypatch.setattr(models, "respond", respond)


def fill_in(choose, encoding="utf-8-sig", **dialect):
    """As a person would. Returns the rows as they were written."""
    with open("drawn/pairs.csv", encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    with open("drawn/pairs.csv", "w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(
            [header, *([*it[:4], choose(n, it), *it[5:]] for n, it in enumerate(rows))]
        )
    return rows


def test_models_take_turns_and_each_query_comes_once_with_its_columns():
    write_rows("in.jsonl", [{"prompt": "film " * n, "answer": n} for n in range(5)])
    save_model("other", "llama")
    rows = sample(
        "--models base other --n 4 --task.query_dataset in.jsonl --task.query_length 20 --count None --batch_size 4"
    )
    assert sorted((row["answer"], row["query"]) for row in rows) == [(n, "film " * n) for n in range(1, 5)]
    assert all(row["models"] == ["base", "other"] * 2 and len(set(row["responses"])) == 4 for row in rows)


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_best_of_n_is_a_demonstration_with_the_score_that_lmhp_score_gives(is_chat, request):
    if is_chat:
        request.getfixturevalue("chat")
    best = sample(f"{REWARD} --n 4 --keep best --task.no_stop_at_eos", "demonstrations")
    call(scorer, "drawn/samples.jsonl")
    for row, kept in zip(read_rows("scored/scores.jsonl"), best, strict=True):
        close(row["scores"], row["source_scores"])
        assert kept["response"] == max(zip(row["scores"], row["responses"], strict=True))[1]
        assert (kept["labelled_by"], "messages" in kept) == ("model-labelled, by reward", is_chat)
    call(sft, "--dataset drawn --local_batch_size 2 --save_path=")


def test_a_response_that_was_cut_off_is_no_demonstration():
    row = {"responses": ["a", "b", " "], "models": list("xyz"), "scores": [1, 2, 3], "ended": [True, False, True]}
    assert keeping.demonstration(row) == {"response": "a", "model": "x", "score": 1}


def test_a_comparison_holds_only_what_the_best_beat_and_ties_are_counted(monkeypatch, capsys):
    say(monkeypatch, [" 1", " 2", " +2", " 3"])
    write_rows("in.jsonl", [{"query": "sum", "answer": answer} for answer in (2, 9)])
    flags = write_function("return [int(r) == a for r, a in zip(responses, answer)]", "answer")
    (row,) = sample(f"{flags} --task.query_dataset in.jsonl --count 2 --n 4 --keep comparisons", "comparisons")
    assert (row["responses"], row["best"], row["scores"]) == ([" 1", " 2", " 3"], 1, [0, 1, 0])
    assert "1 left out: the responses are alike, or tie" in capsys.readouterr().out


def test_a_judge_labels_and_a_refusal_costs_one_row(endpoint, monkeypatch, capsys):
    say(monkeypatch, [" bad", " good", " poor"])
    endpoint.statuses = [200, 400]
    write_rows("in.jsonl", [{"query": word} for word in ("film", "plot", "cast", "story", "new")])
    rows = sample(f"{endpoint.flags} --task.query_dataset in.jsonl --n 3 --keep comparisons", "comparisons")
    assert [(row["best"], row["scores"]) for row in rows] == [(1, [0.5, 2, 0.5])] * 4
    assert rows[0]["labelled_by"] == "model-labelled, by wise"
    call(scorer, "drawn")
    assert "model-labelled, by wise" in Path("scored/report.html").read_text()
    assert "1 left out: the judge gave no readable verdict" in capsys.readouterr().out


HOSTILE = ["=1+1", "-2", " @x\n\ny ", "007", '1/2 "a", b', "“café” \x1b\r\\x1b <U+001B>\u202e", "", "\t+TRUE"]


@pytest.mark.parametrize(
    "saved_as", [{}, {"encoding": "cp1252", "delimiter": ";"}, {"encoding": "utf-16", "delimiter": "\t"}]
)
def test_a_filled_sheet_comes_back_exactly_and_no_cell_is_a_formula_or_a_number(monkeypatch, saved_as):
    say(monkeypatch, HOSTILE)
    sample("--n 8 --keep pairs")
    sheet = fill_in(lambda n, _: ["A", "b", "tie", ""][n] if n < 4 else "AB"[n % 2], **saved_as)
    assert all(cell[:1] in ("l", "“", "") for row in sheet for cell in row)
    files = convert("drawn/pairs.csv")
    rows, (tie,) = files["train/comparisons"], files["train/ties"]
    assert ([line.split(": ")[1] for line in skipped()], tie["pair"]) == (["no verdict"], sheet[2][0])
    for row, cells in zip(rows, sheet[:2] + sheet[4:], strict=True):
        _, line, _, a, _, b = cells[0].replace(",", "").split()
        assert row["query"] == read_rows("drawn/samples.jsonl")[int(line) - 1]["query"]
        assert (row["responses"], row["pair"]) == ([HOSTILE[int(a)], HOSTILE[int(b)]], cells[0])
    assert [row["best"] for row in rows] == [0, 1] * 11


@pytest.mark.parametrize(("header", "marked", "first"), [(SHEET[1:], 3, "a"), ([*SHEET[:4], "winner"], 1, " “a”")])
def test_a_sheet_is_known_by_its_header_and_most_of_its_cells(header, marked, first):
    cells = [["1", "“q”", "“a”", "“b”", "A"]] * marked + [["2", "q", "c", "d", "B"]] * 2
    rows = convert([dict(zip(header, row[-len(header) :], strict=True)) for row in cells])["train/comparisons"]
    assert rows[0]["responses"][0] == first


def test_a_sheet_is_blind_and_in_random_order():
    save_model("other", "llama")
    rows = sample(f"--models base other --count 60 --keep pairs {REWARD}")
    sheet = fill_in(lambda *_: "")
    assert 18 < Counter(row[0][-1] for row in sheet)["0"] < 42
    assert not any(word in Path("drawn/pairs.csv").read_text() for word in ("other", "base", str(rows[0]["scores"][0])))


def test_a_round_of_sampling_labelling_refitting_and_ppo_on_conversations(chat):
    turns = [{"role": role, "content": "the film"} for role in ("system", "user", "assistant", "user")]
    write_rows("in.jsonl", [{"query": f"plot {n}", "messages": turns, "tools": [TOOL]} for n in range(8)])
    task = "--task.query_length 60"
    sample(f"{task} --task.query_dataset in.jsonl --count 8 --keep pairs")
    fill_in(lambda _, row: "A" if len(row[2]) > len(row[3]) else "B")
    rows = convert("drawn/pairs.csv")["train/comparisons"]
    assert [(row["messages"], row["tools"]) for row in rows] == [(turns, [TOOL])] * 8
    call(rm, f"{task} --label_dataset data out --save_path refitted")
    call(ppo, f"{task} --rewards.trained_model refitted --reference_model base --save_path second")
    assert json.loads(Path("refitted/training.json").read_text())["labels"]["num_train"] == 19 + 7


def test_a_stopped_run_goes_on_to_the_same_files(monkeypatch, capsys):
    flags = f"{REWARD} --batch_size 4 --keep comparisons --resume"
    call(sampler, f"{flags} --output_dir whole")
    with monkeypatch.context() as patch:
        add = Store.add
        patch.setattr(Store, "add", lambda store, rows: interrupt() if store.rows == 4 else add(store, rows))
        assert stopped(sampler, flags, capsys) == (130, "Interrupted; pass --resume to go on.")
    with open("drawn/samples.jsonl", "a") as file:
        file.write('{"query": "cut o')
    first = sample(flags)
    assert sorted(snapshot("drawn").values()) == sorted(snapshot("whole").values())
    more = sample(f"{flags} --count 9 --batch_size 2")
    assert (more[:6], len(more), len(read_rows("drawn/comparisons.jsonl"))) == (first, 9, 9)


def interrupt():
    raise KeyboardInterrupt


def test_earlier_work_is_kept(refused):
    sample("--keep pairs")
    refused(sampler, "", "pass --resume or --overwrite")
    refused(sampler, "--resume --n 4", "another --n")
    refused(sampler, "--resume --count 2", "has 6 rows already")
    refused(sampler, "--overwrite --task.query_dataset drawn/samples.jsonl", "would replace")
    fill_in(lambda *_: "A")
    for flags in ("--overwrite", "--resume --keep pairs"):
        refused(sampler, flags, "pairs.csv is not as this tool wrote it")
    refused(sampler, f"{REWARD} --keep comparisons --output_dir more --overwrite", "comparisons.jsonl is not as this")


@pytest.mark.parametrize("flags", ["--resume --count 8", "--overwrite"])
def test_a_sheet_that_is_edited_during_a_run_is_kept(monkeypatch, capsys, flags):
    sample("--keep pairs")
    sheet, respond = Path("drawn/pairs.csv"), models.respond
    edited = sheet.read_bytes() + b"mine"
    monkeypatch.setattr(
        models, "respond", lambda *given, **named: sheet.write_bytes(edited) and respond(*given, **named)
    )
    assert stopped(sampler, f"--keep pairs {flags}", capsys)[0] == 2
    assert sheet.read_bytes() == edited


def test_overwriting_leaves_nothing_of_the_old_samples():
    sample("--keep pairs")
    assert len(sample("--overwrite --count 2")) == 2
    assert not Path("drawn/pairs.csv").exists()


def test_held_out_queries(held_out):
    assert {row["query"] for row in sample("--held_out --count None")} == {row["query"] for row in held_out}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--keep best", "needs labels"),
        ("--keep pairs --n 3", "even --n"),
        ("--models base base --n 3", "share --n equally"),
        (f"{REWARD} --judge.model base", "give only one"),
        ("--models reward", "writes no text"),
        ("--held_out", "no held-out side"),
        ("--rewards.function reward.py:score", "names `answer`"),
    ],
)
def test_bad_flags(refused, flags, message):
    write_function("return answer", "answer")
    refused(sampler, flags, message)
