"""--config FILE, --print_flags, and the answer to a wrong name."""

import json
from operator import attrgetter
from pathlib import Path

import pytest
from launching import assert_same_weights
from stages import without_test_flags
from support import PARSERS, call, dpo, ppo, ppo_script, report, rm, run, sampler, sft, write_function

YAML = "# a comment\ntask: tldr\nppo:\n  lr: 1e-5\n  whiten_rewards: yes\nrewards.kl-coef: 2\ntask.query_suffix: é\n"
AS_FLAGS = "--task tldr --ppo.lr 1e-5 --ppo.whiten_rewards --rewards.kl_coef 2 --task.query_suffix é"
AS_JSON = {"task": "tldr", "ppo": {"lr": 1e-5, "whiten_rewards": True}, "rewards.kl_coef": 2, "task.query_suffix": "é"}


def parsed(content, flags="", name="policy"):
    Path("settings").write_bytes(content if isinstance(content, bytes) else content.encode())
    return PARSERS[name](["--config", "settings", *flags.split()])


@pytest.mark.parametrize(
    "content",
    [
        YAML,
        YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        YAML.encode("utf-16"),
        json.dumps(AS_JSON, indent="\t"),
        json.dumps(AS_JSON).encode("utf-8-sig"),
    ],
    ids=["yaml", "windows", "utf-16", "json", "json with a mark"],
)
def test_a_file_gives_what_its_flags_would(content):
    assert parsed(content) == ppo.parse_args(AS_FLAGS.split())


@pytest.mark.parametrize(
    ("name", "line", "flags"),
    [("prepare", "seed: 3", "in --output_dir out"), ("score", "mistakes: 3", "in --output_dir out")],
)
def test_the_tools_read_one_too(name, line, flags):
    assert getattr(parsed(line, flags, name), line.partition(":")[0]) == 3


@pytest.mark.parametrize("trainer", [sft, rm, ppo, dpo, ppo_script], ids=["sft", "reward", "policy", "dpo", "script"])
def test_a_runs_record_repeats_its_weights(trainer):
    more = f"{write_function('return list(map(len, responses))')} --ppo.advantage grpo" if trainer is ppo else ""
    folder = run(trainer, f"--seed 3 --save_path first {more}").folder
    with without_test_flags():
        call(ppo if trainer is ppo_script else trainer, f"--config {folder}/args.json --save_path second")
    assert_same_weights("first", "second", 1e-3 if trainer is ppo_script else 0)


def test_a_record_does_not_pass_its_permissions_on(refused):
    folder = run(sft, "--save_path first --overwrite").folder
    refused(sft, f"--config {folder}/args.json", "first already exists")
    refused(ppo, f"--config {folder}/args.json", "no record of this command's")


@pytest.mark.parametrize("command", [sft, rm, ppo, dpo, report, sampler], ids=attrgetter("name"))
def test_printed_flags_are_a_config_that_prints_the_same(command, capsys):
    call(command, "--seed 2 --print_flags")
    Path("printed.json").write_text(printed := capsys.readouterr().out)
    with without_test_flags():
        call(command, "--config printed.json --print_flags")
    assert json.loads(capsys.readouterr().out) == json.loads(printed)
    assert json.loads(printed)["seed"] == 2 and not Path("runs").exists()


def test_printed_flags_are_the_final_ones(capsys):
    with without_test_flags():
        call(ppo, "--ppo.advantage grpo --rewards.trained_model reward --print_flags")
    found = json.loads(capsys.readouterr().out)
    assert (found["ppo"]["group_size"], found["rewards"]["kl_coef"], found["task"]["query_length"]) == (8, 0.04, 8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr: 1", "write ppo.lr"),
        ("seed: one", "'one' for seed"),
        ("seed: yes", "no switch"),
        ("ppo:\n\tlr: 1", "line 2 is not YAML"),
        ("seed: !!python/object/apply:int [1]", "is not YAML"),
        ("seed: 1\nseed: 2", "seed twice"),
        ("- 1", "holds no settings"),
        ("task: other", "is unknown"),
        (" " * 2**24 + "seed: 1", "over the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused(refused, content, message):
    Path("settings").write_text(content)
    refused(ppo, "--config settings", message)


@pytest.mark.parametrize(
    ("command", "wrong", "right"),
    [
        (ppo, "lr", "ppo.lr"),
        (ppo, "dataset", "task.query_dataset"),
        (ppo, "response_length", "task.response_length"),
        (sft, "output_dir", "save_path"),
        (rm, "batch_size", "local_batch_size"),
        (dpo, "ppo.lr", "lr"),
        (report, "base_modl", "base_model"),
        (sampler, "save_path", "output_dir"),
    ],
    ids=lambda case: getattr(case, "name", case),
)
def test_a_wrong_name_is_answered_with_the_right_one(refused, command, wrong, right):
    refused(command, f"--{wrong} 1", f"there is no flag --{wrong}; write --{right}")
