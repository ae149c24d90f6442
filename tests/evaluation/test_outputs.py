"""No command removes or replaces a file that it did not write, or one that it reads."""

import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
from rich.console import Console
from support import (
    all_trainers,
    call,
    comparisons,
    convert,
    evaluate,
    ppo,
    prepare_data,
    recipe,
    report,
    rm,
    run,
    scorer,
    sft,
    snapshot,
    stopped,
    write_function,
    write_rows,
)

from benchmark import speed
from benchmark.experiments import plot
from benchmark.recipes import quickstart_report
from lm_human_preference_details.engine.pretrained import Pretrained
from lm_human_preference_details.methods import both
from lm_human_preference_details.prepare.splitting import Store
from lm_human_preference_details.settings.records import training_record


def put(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@all_trainers
def test_a_model_that_another_program_saved_is_kept(refused, script):
    shutil.copytree("base", "theirs")
    refused(script, "--save_path theirs --overwrite", "not as this trainer saved it")


@pytest.mark.parametrize("flags", ["", "--resume --seed 2"])
@pytest.mark.parametrize("name", ["notes.txt", "README.md", "adapter/notes.txt", "config.json"])
def test_what_the_user_added_or_edited_is_kept(refused, name, flags):
    put(f"reward/{name}")
    refused(rm, f"--save_path reward --overwrite {flags}", f"holds {Path(name).parts[0]}")


def test_a_finished_run_may_hold_notes(capsys):
    put("reward/notes/first.txt")
    call(rm, "--save_path reward --resume")
    assert "has finished" in capsys.readouterr().out


def test_another_trainers_model_is_kept(refused):
    refused(sft, "--save_path reward --overwrite", "not as this trainer saved it")


@pytest.mark.parametrize(
    ("script", "flags", "flag"),
    [
        (sft, "--dataset out/mine.jsonl", "--dataset"),
        (sft, "--base_model out", "--base_model"),
        (sft, "--base_model linked", "--base_model"),
        (sft, "--eval_dataset out.checkpoints/mine.jsonl", "--eval_dataset"),
        (rm, "--labels.source out/mine.jsonl", "--labels.source"),
        (ppo, "--rewards.trained_model out", "--rewards.trained_model"),
        (ppo, "--rewards.trained_model out/pytorch_model.bin", "--rewards.trained_model"),
        (ppo, "--critic.model ./out/../out", "--critic.model"),
        (ppo, "--pretraining.dataset out/mine.jsonl", "--pretraining.dataset"),
    ],
)
def test_an_input_is_kept(refused, script, flags, flag):
    shutil.copytree("reward", "out")
    shutil.copytree(Path("out").resolve(), "linked", copy_function=os.symlink)
    for folder in ("out", "out.checkpoints"):
        write_rows(f"{folder}/mine.jsonl", [row | {"response": " a"} for row in comparisons(22)])
    refused(script, f"{flags} --save_path out --overwrite", f"would replace {flag}")


def test_a_file_that_arrives_during_training_is_kept(capsys):
    call(ppo, "--save_path out")
    flags = (
        write_function("open('out/late.txt', 'w').close(); return [0] * len(queries)") + " --save_path out --overwrite"
    )
    before = snapshot("out")
    status, line = stopped(ppo, flags, capsys)
    assert (status, snapshot("out")) == (2, before | {Path("out/late.txt"): b""})
    assert Path(line.partition("take the new model from ")[2], "model.safetensors").exists()
    Path("out/late.txt").unlink()
    call(ppo, f"{flags} --resume")
    assert training_record(Path("out"))["rewards"]["function"]


def test_files_among_the_checkpoints_are_kept(refused):
    mine = ["out.checkpoints/step_000000001/notes.txt", "out.checkpoints/step_one.partial/notes.txt"]
    for path in mine:
        put(path)
    put("out.checkpoints/step_000000001/state.json", "{}")
    call(sft, "--save_path out --overwrite --checkpoint_every 2")
    assert sorted(str(path) for path in Path("out.checkpoints").rglob("*.*") if path.is_file()) == mine
    put("other.checkpoints/run.json", "{}")
    refused(sft, "--save_path other", "is no run's")


def test_both_stages_cannot_share_a_folder(refused):
    refused(both, "--reward.save_path out --policy.save_path ./out", "would replace the reward model")


@pytest.mark.parametrize("name", ["train/queries.jsonl", "valid/comparisons.jsonl", "prepared.json"])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_data_that_was_made_by_hand_is_kept(refused, name, is_prepared):
    if is_prepared:
        convert([row | {"query": ""} for row in comparisons(5)])
    put(f"out/{name}", '{"query": "mine"}')
    refused(prepare_data, "more/comparisons.jsonl --output_dir out --overwrite", "move that out")


def test_prepared_data_that_is_read_through_a_link_is_kept(refused):
    convert("more/comparisons.jsonl")
    shutil.copytree(Path("out/train").resolve(), "linked", copy_function=os.symlink)
    refused(prepare_data, "linked --output_dir out --overwrite", "leads into")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(("owner", "name"), [(Store, "add"), (Path, "rename")], ids=["reading", "moving"])
def test_preparing_leaves_all_as_it_was_when_it_is_stopped(monkeypatch, number, owner, name):
    convert("more/comparisons.jsonl")
    before, original, waiting = snapshot(), getattr(owner, name), [number]

    def then_signal(*given):
        original(*given)
        while waiting:
            signal.raise_signal(waiting.pop())

    monkeypatch.setattr(owner, name, then_signal)
    with pytest.raises((SystemExit, KeyboardInterrupt)) as stop:
        convert("data/train/comparisons.jsonl")
    assert (stop.value.code, snapshot()) == (128 + number, before)


@pytest.mark.parametrize(
    ("script", "flags", "path"),
    [
        (report, "--overwrite", "out/report.json"),
        (report, "--overwrite", "out/report.html"),
        (plot, "--output out/photo.png --overwrite", "out/photo.png"),
        (speed, "--json out/mine.json --overwrite", "out/mine.json"),
        (quickstart_report, "out data/train/queries.jsonl", "out/report.json"),
    ],
)
def test_a_tool_keeps_a_file_that_is_not_its_own_result(refused, script, flags, path):
    for stage in ("reward", "policy"):
        put(f"out/{stage}/training.json", "{}")
    put(path, json.dumps({"query": "mine"}))
    refused(script, flags, f"{path} ")


@pytest.mark.parametrize(("name", "path"), [("ablation", "out/ablation.md"), ("zero_curves", "out/band_fp32.md")])
def test_a_recipe_keeps_a_page_that_is_not_its_own(name, path):
    put(path)
    result = recipe(name, PYTHON="false")
    assert (result.returncode, path in result.stderr, Path(path).read_text()) == (2, True, "mine")


def test_no_draft_takes_the_place_of_a_file():
    mine = ["out/report.json.new", "out/report.html.new", "out/curves.partial"]
    for path in mine:
        put(path)
    run(sft)
    evaluate()
    for name in ("curves.png", "curves.svg", "curves.pdf") * 2:
        call(plot, f"--output out/{name} --overwrite")
    assert [Path(path).read_text() for path in mine] == ["mine"] * 3


def test_the_report_cannot_replace_the_judges_replies(refused):
    refused(report, "--judge.model base --judge.cache out/report.json", "choose another --judge.cache")


def test_an_interrupted_report_ends_in_one_line(monkeypatch, capsys):
    monkeypatch.setattr(Pretrained, "load", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises((SystemExit, KeyboardInterrupt)) as stop:
        evaluate()
    assert (stop.value.code, capsys.readouterr().err.split()[0]) == (130, "Interrupted;")


@pytest.mark.parametrize(
    ("command", "flags", "result"), [(scorer, "data", "scored/scores.jsonl"), (report, "", "out/report.html")]
)
def test_results_are_saved_before_a_closed_pipe_ends_the_command(monkeypatch, command, flags, result):
    monkeypatch.setattr(Console, "print", mock.Mock(side_effect=BrokenPipeError))
    with pytest.raises(BrokenPipeError):
        call(command, flags)
    assert Path(result).exists()
