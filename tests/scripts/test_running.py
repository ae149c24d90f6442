"""Each script by itself: its presets, its files, its checkpoints, and what it leaves to its command."""

import ast
import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch
from forks import both_scripts, fork
from launching import assert_same_rows, assert_same_weights, in_full
from support import (
    CHAT,
    SCRIPTS,
    call,
    close,
    command_line,
    comparisons,
    edit_json,
    load_reward_model,
    ppo,
    ppo_script,
    random_ids,
    read_rows,
    rm,
    rm_script,
    run,
    save_classifier,
    save_model,
    series,
    snapshot,
    stop_after,
    swap_two_ids,
    unpadded,
    write_data,
    write_function,
    write_rows,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

LONGER = {ppo_script: "--ppo.total_episodes 64 --critic.separate", rm_script: "--lr 1e-2"}


@both_scripts
def test_a_script_imports_nothing_of_ours_and_runs_when_copied_alone(script):
    for node in ast.walk(ast.parse(Path(script.__file__).read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert SCRIPTS.name not in ast.unparse(node) and not getattr(node, "level", 0)
    Path(SCRIPTS.name).mkdir()
    Path(SCRIPTS.name, "__init__.py").write_text("raise ImportError")  # in front of the installed one
    subprocess.run([sys.executable, shutil.copy(script.__file__, "alone.py"), *command_line(script)], check=True)
    assert Path(script.Args.save_path, "model.safetensors").exists()


@in_full("name", list(ppo_script.PRESETS), ["sentiment", "cnndm", "summarize"])
def test_a_copy_of_each_runs_every_preset_on_the_published_layouts(name, gpt2, local_hub, monkeypatch):
    """Only the model and the numbers of items and episodes are not the preset's."""
    save_model("models/sft", n_positions=640)
    document = "(CNN) -- the film was long. the plot is new. and the cast"
    local_hub([{"text": document, "content": document, "article": document}] * 4)
    samples = {f"sample{n}": gpt2.encode(" the film" * (n + 1)) + [50259] for n in range(4)}
    Path("labels.json").write_text(json.dumps([{"query": gpt2.encode("the plot"), "best": 3} | samples] * 10))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: "labels.json")
    write_data("data/summarize/posts/train", comparisons(8))
    write_data("data/summarize/comparisons/train", comparisons(10))
    for script, flags in (
        (rm_script, "--labels.num_train 8 --local_rollout_batch_size 4 --local_normalize_samples 4"),
        (ppo_script, "--ppo.total_episodes 8 --ppo.local_batch_size 8"),
    ):
        copy = fork(script)
        copy.train(copy.parse_args(f"--task {name} --base_model models/sft {flags}".split()))
    record = json.loads(Path("models/policy/training.json").read_text())
    assert record["task"]["response_length"] == ppo_script.PRESETS[name].task.response_length
    assert record["last_metrics"]["ppo/episode"] == 8 and record["last_metrics"]["objective/kl"] == 0


def test_a_saved_reward_model_gives_stock_the_same_scores(family):
    call(rm_script, f"--base_model {family} --save_path x/reward.pt --task.stop_at_eos")
    stock, ids = AutoModelForSequenceClassification.from_pretrained("x/reward.pt"), random_ids([3, 7])
    expected = torch.cat([stock(torch.tensor([row])).logits[:, 0] for row in unpadded(ids)])
    ours = ppo_script.load_reward_model(ppo_script.open_model("x/reward.pt", "", False)[0])
    for model in (ours, load_reward_model("x/reward.pt")):
        close(model(ids).detach(), expected.detach() + stock.config.reward_model["offset"])


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_frozen_models_may_wait_on_the_cpu(dtype):
    plain, offloaded = (
        run(ppo_script, f"--dtype {dtype} {more}") for more in ("", "--offload_reference --offload_reward")
    )
    assert series(offloaded, "objective/kl")[0] == 0
    close(series(offloaded, "objective/scores")[0], series(plain, "objective/scores")[0])


def test_the_gradient_is_true_where_keys_share_a_large_offset():
    """As Pythia's do. The truth is from unfused attention in fp64."""
    save_model("neox", "gpt_neox")
    lm = AutoModelForCausalLM.from_pretrained("neox")
    for layer in lm.gpt_neox.layers:
        layer.attention.query_key_value.bias.data.view(2, 3, 16)[:, :2, 4:] = 100  # past the part that rotates
    lm.save_pretrained("neox")
    config, ids = ppo_script.open_model("neox", "", False)[0], random_ids([9, 20])
    exact = AutoModelForCausalLM.from_pretrained("neox", dtype=torch.float64, attn_implementation="eager")
    ours = ppo_script.load_weights(AutoModelForCausalLM, config)
    ppo_script.hidden_states(ours.base_model, ids)[:, -5:, 0].sum().backward()
    for row in unpadded(ids):
        exact.base_model(torch.tensor([row])).last_hidden_state[:, -5:, 0].sum().backward()
    found, truth = (model.get_input_embeddings().weight.grad.double() for model in (ours, exact))
    assert (found - truth).norm() < 0.01 * truth.norm()


def stop_in(step, script, flags):
    """As Ctrl-C would, once that step has moved the weights and been logged."""
    checkpoint = script.Run.checkpoint

    def interrupted(run, number, **state):
        if number == step:
            raise KeyboardInterrupt
        checkpoint(run, number, **state)

    with mock.patch.object(script.Run, "checkpoint", interrupted), pytest.raises(SystemExit, match="130"):
        call(script, flags)


@both_scripts
def test_a_resumed_run_ends_as_an_unbroken_one(script, capsys):
    flags = f"{LONGER[script]} --checkpoint_every 1 --resume --print_sample_output_freq 1"
    whole = run(script, f"{flags} --save_path whole")
    stop_in(3, script, f"{flags} --save_path parts --exp_name parts")
    assert [path.name for path in Path("parts.checkpoints").glob("step_*")] == ["step_000000002"]
    call(script, f"{flags} --save_path parts")
    assert_same_weights("parts", "whole")
    (folder,) = Path("runs").glob("parts__*")
    assert_same_rows(read_rows(folder / "samples.jsonl"), whole.samples)
    assert len(read_rows(folder / "metrics.jsonl")) == 4
    assert not Path("parts.checkpoints").exists()
    before = snapshot()
    call(script, f"{flags} --save_path parts")
    assert "has finished" in capsys.readouterr().out and snapshot() == before


@both_scripts
def test_what_a_killed_save_left_is_cleared_away(script):
    """safetensors writes under a temporary name, in a checkpoint's folder or in the model's draft."""
    flags = f"{LONGER[script]} --checkpoint_every 1 --resume --save_path out"
    stop_in(2, script, flags)
    run_id = json.loads(Path("out.checkpoints/step_000000001/script.json").read_text())["record"]["id"]
    for folder in (Path("out.checkpoints/step_000000002"), Path(f"out.{run_id[:8]}.new")):
        folder.mkdir()
        (folder / ".tmpQpZwLa").write_bytes(b"half of the weights")
    call(script, flags)
    assert list(Path().glob("out*")) == [Path("out")] and not list(Path("out").glob(".tmp*"))


@both_scripts
def test_an_unfinished_run_is_neither_lost_nor_mixed_with_another(script, refused):
    flags = f"{LONGER[script]} --checkpoint_every 1 --save_path out"
    stop_in(2, script, flags)
    refused(script, flags, "pass --resume or --overwrite")
    refused(script, f"{flags} --resume --seed 2", "seed was 1, not 2")
    shutil.copytree("data", "kept")
    write_data("data/train", comparisons(40)[18:])
    refused(script, f"{flags} --resume", "checksums.")
    shutil.copytree("kept", "data", dirs_exist_ok=True)
    os.truncate("out.checkpoints/step_000000001/rank_0.safetensors", 999)
    refused(script, f"{flags} --resume", "cannot restore")
    call(script, f"{flags} --overwrite")


@pytest.mark.parametrize(("script", "command"), [(rm_script, rm), (ppo_script, ppo)], ids=["reward", "policy"])
def test_given_the_others_checkpoint_each_names_what_reads_it(script, command, refused):
    stop_in(2, script, "--checkpoint_every 1 --save_path scripts")
    stop_after(1, lambda: call(command, "--save_path commands"))
    for more in ("--resume", "--overwrite"):
        refused(command, f"--save_path scripts {more}", Path(script.__file__).name)
        refused(script, f"--save_path commands {more}", f"`{script.COMMAND} --base_model base")


def test_two_runs_cannot_share_a_save_path():
    Path("out.checkpoints").mkdir()
    with Path("out.checkpoints/lock").open("a") as held:
        fcntl.lockf(held, fcntl.LOCK_EX)
        command = [sys.executable, ppo_script.__file__, *command_line(ppo_script, "--save_path out")]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "wait for the run that uses it" in result.stderr


@both_scripts
def test_nothing_is_overwritten_unasked_nor_ever_a_users_file_or_an_input(script, refused):
    call(script, "--save_path out")
    refused(script, "--save_path out", "pass --overwrite")
    refused(script, "--save_path out --resume --seed 2", "pass --overwrite")
    refused(script, "--save_path data --overwrite", "did not save")
    refused(script, "--save_path data/train/queries.jsonl --overwrite", "cannot write")
    call(script, "--save_path out --overwrite --seed 2")
    assert json.loads(Path("out/training.json").read_text())["seed"] == 2
    if script is ppo_script:
        refused(script, "--save_path out --base_model out --overwrite", "would replace --base_model")
        refused(script, "--save_path reward --overwrite", "did not save")
    Path("out/notes.txt").write_text("mine")
    refused(script, "--save_path out --overwrite", "did not save")


def test_a_save_that_fails_leaves_the_old_model_whole(monkeypatch):
    call(ppo_script, "--save_path out")
    before = snapshot("out")
    monkeypatch.setattr(ppo_script, "save_file", mock.Mock(side_effect=OSError("No space left on device")))
    with pytest.raises(SystemExit, match="2"):
        call(ppo_script, "--save_path out --overwrite --seed 2")
    assert snapshot("out") == before


def test_a_run_that_diverges_saves_nothing(capsys):
    with pytest.raises(SystemExit, match="2"):
        call(ppo_script, "--ppo.lr 1e9 --ppo.total_episodes 160 --save_path out --checkpoint_every 0")
    assert "not finite" in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (ppo_script, "--ppo.advantage grpo"),
        (ppo_script, "--lora_rank 2"),
        (ppo_script, "--dtype fp16"),
        (ppo_script, "--task chat"),
        (ppo_script, "--base_model chat"),
        (ppo_script, "--base_model gemma"),
        (ppo_script, "--rewards.trained_model classifier"),
        (ppo_script, "--rewards.trained_model swapped"),
        (ppo_script, "--rewards.trained_model reward --rewards.trained_model reward"),
        (ppo_script, "--rewards.trained_model reward --rewards.function reward.py:score"),
        (ppo_script, "--rewards.function columns.py:score"),
        (ppo_script, "--task.query_dataset someone/queries"),
        (rm_script, "--base_model chat"),
        (rm_script, "--base_model reward"),
        (rm_script, "--label_dataset data more"),
        (rm_script, "--label_dataset long.jsonl"),
    ],
    ids=lambda case: getattr(case, "COMMAND", case),
)
def test_what_a_script_leaves_out_it_refuses_with_the_command_to_run(script, flags, refused):
    Path(shutil.copytree("base", "chat"), "chat_template.jinja").write_text(CHAT)
    edit_json(Path(shutil.copytree("base", "gemma"), "config.json"), model_type="gemma")
    swap_two_ids(shutil.copytree("reward", "swapped"))
    save_classifier("classifier", "gpt2", ["good"])
    write_function("return answer", "answer")
    shutil.copy("reward.py", "columns.py")
    write_rows("long.jsonl", [row | {"query": "the film " * 200} for row in comparisons(9)])
    refused(script, flags, f"`{script.COMMAND} {' '.join(command_line(script, flags))}`")


def test_a_chat_model_is_taken_without_its_template_on_request():
    Path("base/chat_template.jinja").write_text(CHAT)
    call(ppo_script, "--task.no_chat_template --save_path out")
    assert not Path("out/chat_template.jinja").exists()


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (ppo_script, "--ppo.lr -1", "--ppo.lr is -1.0"),
        (ppo_script, "--ppo.lam nan", "--ppo.lam is nan"),
        (ppo_script, "--task.temperature 0", "above 0"),
        (ppo_script, "--ppo.nminibatches 3", "do not divide"),
        (ppo_script, "--ppo.local_batch_size 4", "needs 8 responses"),
        (ppo_script, "--task.truncate_token 13", "past the response's end"),
        (ppo_script, "--task.end_text ?", "lack --task.start_text"),
        (ppo_script, "--task.query_length 200", "allows 128"),
        (ppo_script, "--rewards.trained_model models/none", "no model folder"),
        (ppo_script, "--rewards.function none.py:score", "cannot load"),
        (ppo_script, "--deepspeed", "needs a launch"),
        (rm_script, "--labels.num_train 100", "has 22 items"),
        (rm_script, "--labels.num_labels 4", "change --labels.num_labels"),
        (rm_script, "--labels.type best_of_4", "has no --labels.type"),
        (rm_script, "--label_dataset data/train/queries.jsonl", "row 1 of"),
        (rm_script, "--label_dataset base/model.safetensors", "lmhp-prepare"),
    ],
    ids=lambda case: getattr(case, "COMMAND", case),
)
def test_bad_input_ends_in_one_line(script, flags, message, refused):
    refused(script, flags, message)


@pytest.mark.parametrize(
    "change", [{"best": 2}, {"best": -1}, {"best": True}, {"best": None}, {"responses": "ab"}, {"query": 1}]
)
def test_no_label_is_guessed(change, refused):
    write_rows("bad.jsonl", [*comparisons(9), comparisons(1)[0] | change])
    refused(rm_script, "--label_dataset bad.jsonl", "row 10 of bad.jsonl")


def test_a_file_as_windows_saves_it_and_other_layouts_give_the_same_run():
    rows = comparisons(22)
    Path("windows.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8")
    pairs = ((row["query"], row["responses"][row["best"]], row["responses"][1 - row["best"]]) for row in rows)
    layout = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs]
    Path("array.json").write_text(json.dumps(layout, indent=1))
    clean, *others = (run(rm_script, f"--label_dataset {name}") for name in ("data", "windows.jsonl", "array.json"))
    for other in others:
        close(series(other, "train/loss"), series(clean, "train/loss"))


@pytest.mark.parametrize(
    ("kind", "size", "field"), [("scalar_rating", 1, "score"), ("scalar_compare", 2, "difference")]
)
def test_scalar_labels_are_the_commands(kind, size, field):
    write_rows("scalar.jsonl", [row | {"responses": row["responses"][:size], field: 0.5} for row in comparisons(10)])
    ours, theirs = (run(trainer, f"--label_dataset scalar.jsonl --labels.type {kind}") for trainer in (rm_script, rm))
    close(series(ours, "train/loss"), series(theirs, "train/loss"))


def test_the_users_own_comparisons_give_the_queries_and_the_count():
    rm_script.train(rm_script.Args(base_model="base", label_dataset="more", local_rollout_batch_size=256))
    record = json.loads(Path("models/reward/training.json").read_text())
    assert (record["task"]["query_dataset"], record["labels"]["num_train"]) == ("more", 36)
    assert record["held_out"]["items"] == 4


@both_scripts
def test_track_logs_to_wandb(script, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock())
    result = run(script, "--track")
    assert [call.kwargs["step"] for call in wandb.log.call_args_list] == [row["step"] for row in result.metrics]
    assert "query_responses" in wandb.log.call_args.args[0] and wandb.finish.called
    assert any(result.folder.glob("events.out.tfevents.*"))


def test_the_upload_is_checked_first_and_leaves_the_record_behind(monkeypatch, refused):
    hub = mock.Mock(**{"whoami.return_value": {"name": "me"}, "list_repo_files.return_value": ["model.safetensors"]})
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: hub)
    refused(ppo_script, "--upload_model", "on the Hub already")
    hub.repo_exists.return_value = False
    call(ppo_script, "--upload_model --hf_entity team")
    sent = hub.upload_folder.call_args.kwargs
    assert sent["repo_id"] == "team/train_policy_accelerate__data__seed1"
    written = {str(path.relative_to("models/policy")) for path in Path("models/policy").rglob("*")}
    assert set(sent["allow_patterns"]) == written - {"training.json"}
    assert [path.name for path in Path("models/policy").glob("*.safetensors")] == ["model.safetensors"]  # for vLLM
    Path("models/policy/.env").write_text("secret")
    call(ppo_script, "--upload_model --hf_entity team --resume")
    assert hub.upload_folder.call_args.kwargs == sent and hub.create_repo.call_args.kwargs["private"]
