"""The two scripts on two real ranks."""

import functools
import importlib
from pathlib import Path

import pytest
from launching import DDP, assert_same_weights, in_full, short_name
from support import close, ppo, ppo_script, rm, rm_script

# Four updates each. Under the published eps, Adam would magnify rounding in gradients that are nearly 0.
FLAGS = {
    ppo_script: "--ppo.total_episodes 128 --ppo.eps 1e-3 --ppo.gradient_accumulation_steps 2 "
    "--rewards.adaptive_kl.horizon 20",
    rm_script: "--label_dataset more --labels.num_train 32 --lr 1e-2 --eps 1e-3 --gradient_accumulation_steps 2",
}
AS_IN_2020 = {
    ppo_script: "--task.stop_at_eos --critic.separate --weight_decay 0.1 --gradient_checkpointing",
    rm_script: "--task.stop_at_eos --normalize_to references --weight_decay 0.1",
}
both_scripts = pytest.mark.parametrize("script", FLAGS, ids=short_name)


@in_full("year", [2019, 2020], quick=[2019])
@in_full("stage", [DDP, 1, 2], quick=[DDP, 2])
@both_scripts
def test_a_script_equals_its_command(ranks, early_ends, script, stage, year):
    flags, command = f"{FLAGS[script]} {AS_IN_2020[script] * (year == 2020)}", ppo if script is ppo_script else rm
    ours, other_rank = ranks.train(stage, script, f"{flags} --save_path by_script")
    theirs, _ = ranks.train(stage, command, f"{flags} --save_path by_command")
    for name in ours.rows[0].keys() & {"objective/scores", "objective/kl", "objective/kl_coef", "train/loss"}:
        close(*([row[name] for row in result.rows] for result in (ours, theirs)))
    assert_same_weights("by_script", "by_command", 2e-5)
    assert other_rank.printed == ""


def crash(name, patch):
    """After the third update, before it is saved."""
    script = importlib.import_module(name)
    checkpoint = script.Run.checkpoint

    def unless_third(run, step, **state):
        script.require(step != 3, "a; crash")
        checkpoint(run, step, **state)

    patch.setattr(script.Run, "checkpoint", unless_third)


@in_full("more", ["--dtype bf16", "--dtype fp32 as in 2020"], quick=slice(1))
@in_full("stage", [DDP, 1, 2], quick=[2])
@both_scripts
def test_four_updates_equal_two_a_restart_and_two_more(ranks, script, stage, more):
    flags = f"{FLAGS[script]} {more.replace('as in 2020', AS_IN_2020[script])} --checkpoint_every 2 --save_path"
    assert "crash" in ranks.attempt(stage, script, f"{flags} out", functools.partial(crash, script.__name__))[0].error
    resumed, _ = ranks.train(stage, script, f"{flags} out --resume")
    whole, _ = ranks.train(stage, script, f"{flags} whole --exp_name whole")
    assert (resumed.updates, whole.updates) == ([3, 4], [1, 2, 3, 4])
    assert_same_weights("out", "whole")
    assert whole.rows[0].get("objective/kl", 0) == 0 and not Path("out.checkpoints").exists()
