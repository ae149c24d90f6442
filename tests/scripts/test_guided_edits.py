"""The manual's three edits, applied to a copy of the PPO script."""

import re

from forks import fork
from support import ROOT, ppo_script, run, series, spy, write_function


def edited(number):
    diff = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/ppo.md").read_text(encoding="utf-8"), re.S)[number]
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != other) for other in "+-")
    return fork(ppo_script, (old, new))


def test_the_manuals_entropy_bonus_raises_the_entropy():
    plain, bonus = (series(run(script), "ppo/policy/entropy_avg") for script in (ppo_script, edited(0)))
    assert bonus[-1] > plain[-1]


def test_the_manuals_statistic_is_logged_and_changes_nothing_else():
    plain, more = (run(script).metrics[-1] for script in (ppo_script, edited(1)))
    assert 0 < more.pop("ppo/policy/clipped_avg") < 1 and 0 <= more.pop("ppo/policy/clipped") <= 1
    assert more == plain


def test_the_manuals_advantage_is_the_return_less_the_others_and_learns(monkeypatch):
    script = edited(2)
    losses = spy(monkeypatch, script, "ppo_loss")
    reward = write_function("return [float('e' in text) for text in responses]")
    scores = series(run(script, f"{reward} --ppo.total_episodes 320"), "objective/scores")
    advantages = losses[0][0][2]
    assert (advantages == advantages[:, :1]).all() and len(advantages.unique()) == 2  # no KL yet, and two scores
    assert scores[0] < 0.8 < scores[-1]
