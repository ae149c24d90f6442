"""Each value knows where it came from, and gives way only if nobody asked for it."""

import json
from dataclasses import replace
from operator import attrgetter

import pytest
from support import call, dpo, ppo, report, rm, sampler, sft

from lm_human_preference_details.settings.common import open_lengths
from lm_human_preference_details.settings.policy import PPO, Args, PolicyTask, Rewards, settle


def parsed(flags, script=ppo):
    return script.parse_args(flags.split())


@pytest.mark.parametrize(
    ("flags", "value", "origin"),
    [
        ("", 0.15, "default"),
        ("--task summarize", 0.05, "preset"),
        ("--rewards.kl_coef 1", 1, "flag"),
        ("--task summarize --rewards.kl_coef 1", 1, "flag"),
        ("--rewards.kl_coef 1 --task summarize", 1, "flag"),
        ("--task summarize --rewards.kl_coef 0.05", 0.05, "flag"),
    ],
)
def test_a_flag_beats_a_preset_and_a_preset_the_default(flags, value, origin):
    args = parsed(flags)
    assert (args.rewards.kl_coef, args.origin("rewards.kl_coef")) == (value, origin)
    assert args.is_given("rewards.kl_coef") == (origin == "flag")


@pytest.mark.parametrize(
    ("flags", "kl_coef", "epochs"),
    [
        ("", 0.04, 1),
        ("--task tldr --ppo.local_batch_size 8", 0.03, 1),
        ("--task tldr --ppo.local_batch_size 8 --rewards.kl_coef 1", 1, 1),
        ("--rewards.kl_coef 0.15 --ppo.noptepochs 4", 0.15, 4),
    ],
    ids=["neither", "preset", "preset and flag", "flags that equal the defaults"],
)
def test_a_preset_or_a_flag_beats_a_methods_default(flags, kl_coef, epochs):
    args = settle(parsed(f"--ppo.advantage grpo {flags}"))
    assert (args.rewards.kl_coef, args.ppo.noptepochs) == (kl_coef, epochs)


@pytest.mark.parametrize(
    ("flags", "flag"),
    [
        ("--task.query_length 64", "task.query_length"),
        ("--task.query_length=64", "task.query_length"),
        ("--task.query-length 64", "task.query_length"),
        ("--rewards.adaptive_kl.target 6", "rewards.adaptive_kl.target"),
        ("--rewards.weight 1", "rewards.weight"),
        ("--ppo.whiten_rewards", "ppo.whiten_rewards"),
        ("--task.no_stop_at_eos", "task.stop_at_eos"),
        ("--no-track", "track"),
    ],
)
def test_a_typed_value_that_equals_the_default_counts_as_given(flags, flag):
    args = parsed(flags)
    assert args == Args()
    assert [name for name in args.values() if args.is_given(name)] == [flag]


@pytest.mark.parametrize("flags", ["", "--task tldr"])
def test_a_value_that_a_program_changed_counts_as_given(flags):
    args = parsed(flags)
    replaced = replace(args, task=replace(args.task, query_length=9))
    assert not args.is_given("task.query_length")
    args.task.query_length = 9
    for changed in (args, replaced, Args(task=PolicyTask(query_length=9))):
        assert changed.origin("task.query_length") == "flag"
        assert not changed.is_given("task.response_length")


def test_a_programs_value_beats_a_methods_default():
    args = settle(Args(ppo=PPO(advantage="grpo"), rewards=Rewards(kl_coef=1)))
    assert (args.rewards.kl_coef, args.ppo.group_size) == (1, 8)


def test_settling_changes_neither_its_input_nor_a_settled_run():
    flags = "--ppo.advantage rloo --task.stop_at_eos"
    args = parsed(flags)
    settled = settle(args)
    assert settled != args == parsed(flags)
    assert args.origin("rewards.kl_coef") == "default"
    assert settle(settled) == settled


@pytest.mark.parametrize(("flags", "token"), [("", None), ("--task tldr", None), ("--task.truncate_token 13", 13)])
def test_a_truncate_token_gives_way_to_eos_unless_it_is_typed(flags, token):
    assert settle(parsed(f"--task.stop_at_eos {flags}")).task.truncate_token == token


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("", ["query_length", "response_length"]),
        ("--task tldr", []),
        ("--task chat", ["query_length", "response_length"]),
        ("--task chat --task.query_length 64", ["response_length"]),
        ("--task chat --task.response_length 256", ["query_length"]),
    ],
)
def test_only_a_length_that_is_not_given_is_measured(flags, names):
    assert open_lengths(parsed(flags)) == names


@pytest.mark.parametrize("script", [sft, rm, ppo, dpo, report, sampler], ids=attrgetter("name"))
def test_origins_are_no_flag(script, refused, capsys):
    refused(script, "--origins a flag", "--origins")
    call(script, "--seed 2 --print_flags")
    printed = json.loads(capsys.readouterr().out)
    assert printed["seed"] == 2
    assert "origins" not in printed
