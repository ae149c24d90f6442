"""The mock-sentiment experiment, with tiny models, and its commands run in this process."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import Command, call, ppo, rm, save_classifier

from benchmark.recipes import mock_sentiment
from lm_human_preference_details.settings.policy import settle


def test_every_arm_runs_once_and_the_picture_is_drawn(monkeypatch, held_out, capsys):
    def run(command):
        monkeypatch.setattr(sys, "argv", command[2:])
        Command(command[2]).main()
        return SimpleNamespace(returncode=0)

    save_classifier("truth", "distilbert", ["NEGATIVE", "POSITIVE"])
    monkeypatch.setattr(mock_sentiment, "subprocess", SimpleNamespace(run=run))
    flags = "--base_model base --data data --classifier truth --labels 8 24 32 --count 8"
    flags += " --seeds 1 --members 2 --relabel_at 1"
    words = (
        "--policy_flags=--ppo.total_episodes 16 --ppo.local_batch_size 8",
        "--reward_flags=--local_rollout_batch_size 8 --local_normalize_samples 8",
    )
    call(mock_sentiment, flags, *words)
    monkeypatch.setattr(mock_sentiment, "subprocess", None)
    capsys.readouterr()
    call(mock_sentiment, flags, *words)
    names = [line.split(" | ")[0][2:] for line in capsys.readouterr().out.splitlines()[2:8]]
    assert names == [
        "8 labels",
        "24 labels",
        "32 labels",
        "direct access",
        "least of 2, 24 labels",
        "online, 24 labels",
    ]
    folder = Path("models/mock_sentiment")
    assert (folder / "frontier.png").stat().st_size > 10000
    reward, policy = (
        json.loads((folder / f"seed1/{stage}_online1/training.json").read_text()) for stage in ("reward", "policy")
    )
    assert (reward["labels"]["num_train"], reward["base_model"], policy["reference_model"]) == (24, "base", "base")
    assert policy["base_model"].endswith("policy_online0")


def test_the_papers_size_has_only_real_flags():
    size = mock_sentiment.SIZES["paper"]
    assert rm.parse_args(f"{size['task']} {size['reward']}".split()).task.query_length == 64
    settle(ppo.parse_args(f"{size['task']} {mock_sentiment.UNPRICED} {size['policy']}".split()))
    assert all(count % 32 == 0 for count in size["labels"])


def test_a_score_is_read_off_between_checks_and_not_beyond_them():
    curve = [{"kl": kl, "true": true} for kl, true in ((2, 1), (10, 9), (6, 3), (12, 4))]
    assert (
        mock_sentiment.table({"arm": [curve]}).splitlines()[-1] == "| arm | 2.0 | 6.0 | - | 9.0 | 10.0 | 4.0 | 12.0 |"
    )
    assert mock_sentiment.at_kl(curve, "true", 11) == pytest.approx(6.5)
