"""lmhp-both: a reward model, and then a policy."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import SMALL, ppo, read_rows, rm

from lm_human_preference_details import train_both_accelerate


def test_both_stages_in_one_command_that_is_stopped_and_resumed():
    stages = {"reward": SMALL[rm], "policy": SMALL[ppo].partition("--rewards.trained_model reward")[2]}  # it inherits
    flags = [re.sub("^--", f"--{stage}.", word) for stage, line in stages.items() for word in line.split()]
    shutil.rmtree("reward")
    flags += ["--policy.ppo.total_episodes=480", "--policy.checkpoint_every=1", "--resume"]
    command = [sys.executable, train_both_accelerate.__file__, "--exp_name=two", "--seed", "3", *flags]
    with subprocess.Popen(command) as first:
        while first.poll() is None and not any(Path("models").glob("*/policy.checkpoints/step_*")):
            time.sleep(0.01)
        first.terminate()
    assert first.returncode == 143
    subprocess.run(command, check=True)
    (folder,) = Path("models").glob("two__3__*")
    assert sorted(path.parent.name for path in folder.glob("*/model.safetensors")) == ["policy", "reward"]
    assert sorted(len(read_rows(path)) for path in Path("runs").glob("two__3__*/metrics.jsonl")) == [4, 30]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr 1", "belongs to no stage"),
        ("--policy.ppo.lr fast", "--ppo.lr: could not convert"),
        ("--task x", "--task x is unknown"),
    ],
)
def test_a_wrong_flag_stops_both_stages_at_once(flags, message):
    command = [sys.executable, train_both_accelerate.__file__, *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n"), message in result.stderr) == (2, 1, True)
    assert not Path("runs").exists()
