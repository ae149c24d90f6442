"""With no flags, each stage takes its settings from the one before, the model and the data."""

import json
import shutil
from pathlib import Path

import pytest
from chats import SYSTEM, save_chat_model, stock_ids, turns, write_talks
from launching import assert_same_weights, in_full
from stages import READING_RESPONSES, STAGES, recorded, run_stage, without_test_flags
from support import (
    call,
    comparisons,
    dpo,
    ppo,
    ppo_script,
    read_rows,
    report,
    rm,
    rm_script,
    sampler,
    save_model,
    sft,
    stop_after,
    write_data,
    write_function,
)
from transformers import AutoTokenizer
from watching import spy_everywhere

from lm_human_preference_details.evaluation import models

LONG = "the plot was long and " * 14 + "the cast is"  # over the published 64 tokens
SHORT_PPO = "--ppo.total_episodes 8 --ppo.local_batch_size 8 --ppo.noptepochs 1"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
either_kind = pytest.mark.parametrize(
    ("reward", "policy"), [(rm, ppo), (rm_script, ppo_script)], ids=["lmhp", "script"]
)


@pytest.fixture(autouse=True)
def no_other_flags():
    with without_test_flags():
        yield


@pytest.fixture
def final(capsys):
    def flags(command, words):
        capsys.readouterr()
        call(command, f"{words} --print_flags")
        return json.loads(capsys.readouterr().out)

    return flags


def lengths_and_end(record):
    return [record["task"][name] for name in ("query_length", "response_length", "stop_at_eos")]


@pytest.mark.parametrize("stage", STAGES)
@in_full("model", ["plain", "chat", "distilbert/distilgpt2", SMOLLM], slice(2))
def test_each_stage_reads_the_same_ids_and_stops_at_the_same_token(model, stage, monkeypatch):
    save_model("plain", "llama")
    save_chat_model(folder="chat")
    tokenizer, talk = AutoTokenizer.from_pretrained(model), turns(LONG)
    write_talks(talk)
    if tokenizer.chat_template:
        prompt, response = stock_ids(tokenizer, talk), tokenizer.encode("very good")
        (end,) = tokenizer.encode("<stop>" if model == "chat" else "<|im_end|>")
    else:
        prompt, response, end = tokenizer.encode(LONG), tokenizer.encode(" very good"), tokenizer.eos_token_id
    samples = spy_everywhere(monkeypatch, models.sample)
    hot = ["--task.temperature=2"] if stage == "reward" else []  # or its few samples may be the same
    has_read = run_stage(stage, *hot, model=model)
    assert len(prompt) > 64 and has_read(prompt)
    assert stage not in READING_RESPONSES or has_read(response)
    draws = [given for given, _ in samples if given[1].shape[1] == len(prompt)]
    assert bool(draws) == (stage != "dpo") and all(end in given[4] for given in draws)
    if stage == "dpo":  # its last token is predicted, and need not be read
        (folder,) = Path("runs").iterdir()
        assert read_rows(folder / "samples.jsonl")[0]["responses"][0] == tokenizer.decode([*response, end])
    assert stage != "reward" or has_read([*response, end])


def test_sft_learns_only_a_chat_models_own_turns(final):
    save_chat_model(folder="chat")
    write_talks([SYSTEM, *turns("a")])
    found = [final(sft, f"--base_model {model} --dataset talks")["learn_from"] for model in ("chat", "base")]
    assert found == ["assistant", "all"]


@either_kind
def test_later_stages_follow_the_record_and_say_so(reward, policy, held_out, capsys):
    lengths = "--task.query_length 96 --task.response_length 12 --task.query_suffix :"
    call(sft, f"--base_model base --dataset data --local_batch_size 8 {lengths}")
    call(reward, "--base_model models/sft --local_normalize_samples 4")
    call(policy, SHORT_PPO)
    said, record = capsys.readouterr().out.splitlines(), recorded("models/policy")
    assert lengths_and_end(recorded("models/reward")) == lengths_and_end(record) == [96, 12, True]
    assert (record["base_model"], record["task"]["query_suffix"]) == ("models/sft", ":")
    assert (record["task"]["truncate_token"], record["task"]["penalty_reward_value"]) == (None, -1)
    for model in ("sft", "reward"):
        assert any(line.startswith(f"From the record of models/{model}: ") and "length 96" in line for line in said)


def test_with_no_record_the_scripts_measure_as_the_commands_do(held_out):
    write_data("data/test", [*held_out, held_out[0] | {"query": (longest := LONG[110:])}])
    for kind, reward, policy in (("a", rm, ppo), ("b", rm_script, ppo_script)):
        call(reward, f"--base_model base --label_dataset data --local_normalize_samples 4 --save_path {kind}/reward")
        call(policy, f"{SHORT_PPO} --ppo.eps 1e-3 --rewards.trained_model {kind}/reward --save_path {kind}/policy")
        record = recorded(f"{kind}/policy")
        assert lengths_and_end(record) == [len(AutoTokenizer.from_pretrained("base").encode(longest)), 32, True]
        assert record["task"]["penalty_reward_value"] == "lowest"  # it was never taught to end
    assert_same_weights("a/policy", "b/policy", 2e-5)


def test_a_query_is_cut_only_to_fit_the_model(final):
    write_data("long", [row | {"query": LONG * 3} for row in comparisons(8)])
    query, response, _ = lengths_and_end(final(rm, "--base_model base --label_dataset long"))
    assert 126 <= query + response <= 128


def test_no_models_tokens_cut_a_query_that_another_measured(capsys):
    save_model("bytes", "llama", vocabulary=257)
    save_chat_model(folder="chat")
    write_talks([SYSTEM, *turns(LONG)])
    call(report, "--models bytes chat --task.query_dataset talks --count 1")
    assert "0 shortened" in capsys.readouterr().out


def test_a_measured_length_is_measured_again_on_other_data(final):
    write_data("long", [row | {"query": LONG} for row in comparisons(8)])
    call(sft, "--base_model base --dataset data --local_batch_size 8")
    found = final(ppo, "--base_model models/sft --task.query_dataset long --rewards.trained_model=")
    assert recorded("models/sft")["task"]["query_length"] < 64 < found["task"]["query_length"]


@pytest.mark.parametrize(
    ("config", "flags", "length"),
    [("", "", 8), ("", "--task tldr", 500), (7, "--task tldr", 7), (7, "--task tldr --task.query_length 64", 64)],
    ids=["record", "preset", "config", "flag"],
)
def test_the_first_that_gives_a_value_decides(final, config, flags, length):
    Path("c.yaml").write_text(f"task.query_length: {config}" if config else "seed: 1")
    found = final(ppo, f"--rewards.trained_model reward --task.query_dataset data --config c.yaml {flags}")
    assert found["task"]["query_length"] == length


@pytest.mark.parametrize("preset", ["", "--task sentiment", "--task tldr", "--task cnndm"])
@pytest.mark.parametrize("command", [rm, ppo], ids=["reward", "policy"])
def test_on_the_published_data_the_published_settings_hold(command, preset, final):
    flags = f"--base_model base {preset} {'--rewards.trained_model=' if command is ppo else ''}"
    published = json.loads(json.dumps(command.parse_args(flags.split()).record()))
    assert final(command, flags) == published | {"dtype": "fp32"}


@either_kind
def test_a_presets_absent_folder_gives_way_to_the_users_own(reward, policy):
    flags = "--task summarize --base_model base --task.query_length 8 --task.response_length 6"
    call(reward, f"{flags} --label_dataset data --local_batch_size 4 --gradient_accumulation_steps 1")
    assert recorded("models/reward")["task"]["query_dataset"] == "data"


@either_kind
def test_a_penalty_that_was_off_stays_off_with_the_text_that_it_was_off_for(reward, policy):
    flags = f"{SHORT_PPO} --rewards.trained_model reward"
    ending = "--task.truncate_text e --task.truncate_after 0 --task.penalty_reward_value None"
    call(policy, f"{flags} {ending} --save_path first")
    call(policy, f"{flags} --base_model first --save_path second")
    assert recorded("second")["task"] == recorded("first")["task"]


def test_the_tools_take_the_runs_reward_and_its_presets_temperature(held_out, final):
    function = write_function("return [3] * len(queries)")
    task = "--task.query_dataset data --task.query_length 8 --task.response_length 6"
    call(ppo, f"--task summarize --base_model base {task} {function} {SHORT_PPO}")
    call(report, "--models base models/policy --count 2")
    found = json.loads(Path("runs/report/report.json").read_text())
    assert (found["temperature"], found["models"]["base"]["score"]["mean"]) == (0.01, 3)
    functions = [final(sampler, flags)["rewards"]["function"] for flags in ("--keep best", "")]
    assert functions == ["reward.py:score", ""]


def test_a_reward_that_came_with_a_model_runs_only_on_request(held_out, refused):
    call(ppo, f"--base_model base --task.query_dataset data {write_function('return [0] * len(queries)')} {SHORT_PPO}")
    shutil.copy("reward.py", "models/policy")
    path = Path("models/policy/training.json")
    path.write_text(path.read_text().replace("reward.py:", "models/policy/reward.py:"))
    refused(report, "--models models/policy", "pass --trust_remote_code")


def test_a_stopped_run_keeps_what_it_began_with_though_the_record_has_changed():
    flags = f"{SHORT_PPO} --ppo.total_episodes 24 --rewards.trained_model reward --task.truncate_token None --resume"
    call(ppo, f"{flags} --save_path whole")
    stop_after(1, lambda: call(ppo, flags))
    record = recorded("reward")
    record["task"] |= {"response_length": 9, "temperature": 2}
    Path("reward/training.json").write_text(json.dumps(record))
    call(ppo, flags)
    assert_same_weights("whole", "models/policy", 0)


def test_a_model_from_dpo_is_known_to_end_at_eos(final):
    call(dpo, "--base_model base --label_dataset data")
    task = final(sampler, "--models models/dpo")["task"]
    assert (task["query_dataset"], task["stop_at_eos"]) == ("data", True)
