"""The scripts stand alone, and what they share is identical."""

import ast
import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest
from support import SCRIPTS, SOURCES, command_line, definitions, ppo, read_rows, report, rm, sft

from lm_human_preference_details import prepare_data, train_both_accelerate

# Each script has its own.
OWN = {
    "Args",
    "check_sizes",
    "train",
    "main",
    "TASKS",
    "LESS_MEMORY",
    "make_parser",
    "FORMAT_VERSION",
    "settled",
    "SCRIPTS",
}


def test_copied_definitions_are_identical():
    copies = defaultdict(list)
    for path in SOURCES:
        for name, text in definitions(path):
            copies[name].append(text)
    assert len(copies["sample"]) == 5
    assert [name for name, texts in copies.items() if len(set(texts)) > 1 and name not in OWN] == []


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_no_trainer_imports_anything_of_ours_nor_any_script_a_private_name(path):
    ours = {SCRIPTS.name, "benchmark", "", *(source.stem for source in SOURCES)}
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            stem = f"{'.' * node.level}{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
            for name in (stem + alias.name for alias in node.names):
                assert name.split(".")[0] not in ours or not path.name.startswith("train_")
                assert "._" not in name
        if isinstance(node, ast.Attribute):
            assert not re.match("_[a-z]", node.attr)


@pytest.mark.parametrize(
    ("script", "flags", "result"),
    [
        (sft, "", "models/sft/model.safetensors"),
        (report, "", "out/report.html"),
        (rm, "", "models/reward/model.safetensors"),
        (ppo, "", "models/policy/model.safetensors"),
        (prepare_data, "in.csv --output_dir out --test_fraction 0", "out/train/comparisons.jsonl"),
    ],
    ids=["sft", "report", "reward", "policy", "prepare_data"],
)
def test_each_script_runs_when_copied_alone(script, flags, result):
    Path("in.csv").write_text("1,bad\n5,good\n")
    subprocess.run([sys.executable, shutil.copy(script.__file__, "alone.py"), *command_line(script, flags)], check=True)
    assert Path(result).exists()


def test_both_stages_in_one_command_that_is_stopped_and_resumed():
    flags = [
        re.sub("^--", f"--{stage}.", word)
        for stage, script in [("reward", rm), ("policy", ppo)]
        for word in " ".join(command_line(script)).replace("--rewards.trained_model reward", "").split()
    ]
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
