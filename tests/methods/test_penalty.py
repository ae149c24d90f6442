"""A16: the penalty is never a bonus, whatever the reward's scale."""

import json
import random
from statistics import fmean

import pytest
import torch
from support import ppo, ppo_script, run, save_classifier, series, write_function

from lm_human_preference_details.train_policy_accelerate import penalise

LEARNING = "--task.stop_at_eos --task.temperature 1 --ppo.local_batch_size 64 --ppo.total_episodes 384"


def test_nothing_unfinished_or_empty_beats_a_response_that_ended():
    rng = random.Random(0)
    for _ in range(200):
        shift = rng.choice([-50, 0, 50])
        rows = [(shift + rng.randint(-3, 3), rng.choice(["ended", "empty", "cut"])) for _ in range(rng.randint(1, 6))]
        ended = [score for score, kind in rows if kind != "cut"]
        expected = [score if kind == "ended" else min([score, *ended]) for score, kind in rows]
        columns = zip(*((float(score), kind != "cut", kind == "empty") for score, kind in rows), strict=True)
        assert penalise(*map(torch.tensor, columns), "lowest").tolist() == expected


@pytest.mark.parametrize("script", [ppo, ppo_script], ids=["command", "script"])
def test_scores_below_minus_1_do_not_teach_going_on(script, early_ends):
    flags = f"{LEARNING} {write_function('return [-5 - len(text) / 9 for text in responses]')}"
    ours, old = (
        series(run(script, flags + more), "objective/ended") for more in ("", " --task.penalty_reward_value -1")
    )
    assert old[-1] < old[0] / 2 and ours[-1] >= ours[0]


def test_a_checker_does_not_teach_silence(early_ends, rollouts):
    flags = f"{LEARNING} --ppo.advantage grpo " + write_function("return [text == 'never' for text in responses]")
    shares = []
    for more in ("", "--task.penalty_reward_value -1"):
        run(ppo, f"{flags} {more}")
        shares.append([fmean((rollout.responses[:, 0] == 0).tolist()) for rollout in rollouts()[-6:]])
    ours, old = shares
    assert old[-1] > old[0] + 0.3 and abs(ours[-1] - ours[0]) < 0.2


@pytest.mark.parametrize(
    ("flags", "penalty"),
    [
        ("--rewards.trained_model reward", -1),
        ("--rewards.trained_model reward --rewards.weight 9", "lowest"),
        ("--rewards.trained_model classifier", "lowest"),
        ("--rewards.trained_model classifier --task.penalty_reward_value -1", -1),
    ],
)
def test_the_default_follows_the_source(flags, penalty):
    save_classifier("classifier", "gpt2", ["score"])
    assert json.loads((run(ppo, flags).folder / "args.json").read_text())["task"]["penalty_reward_value"] == penalty
