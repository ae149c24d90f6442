"""The scripts stand alone, and what they share has one source."""

import ast
import re
import runpy
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from support import ROOT, SCRIPTS, SOURCES, all_trainers, command_line, ppo, read_rows, rm

from lm_human_preference_details import train_both_accelerate

SYNC = ROOT / ".ci/sync.py"
MINIMAL = SCRIPTS / "minimal"


def sync(*flags):
    return subprocess.run([sys.executable, SYNC, *flags], capture_output=True, text=True)


def test_the_copies_are_as_their_origins():
    assert sync("--check").returncode == 0


def test_no_definition_is_copied_by_hand():
    tool, texts = runpy.run_path(SYNC), Counter()
    for path in (path for path in SOURCES if path.parent != MINIMAL):
        text = path.read_text(encoding="utf-8")
        lines, copied = text.splitlines(), {line for span, *_ in tool["blocks"](text) for line in span}
        own = (span for span in tool["spans"](text).values() if span.start not in copied and len(span) > 1)
        texts.update("\n".join(lines[span.start : span.stop]) for span in own)
    assert [text for text, count in texts.items() if count > 1] == []


def test_sync_names_a_stale_copy_and_then_rewrites_it_alone():
    Path("benchmark").mkdir()
    block, mark = "# why\nA = 1\n\n\n@cache\ndef new(): ...\n\n\ndef b(): ...\n", "# Copied from origin.py: A to b\n"
    Path("benchmark/origin.py").write_text(f"FIRST = 0\n{block}LAST = 0\n")
    (copy := Path("benchmark/copy.py")).write_text(stale := f"OWN = 0\n{mark}A = 2\ndef b(): pass\nMINE = 0\n")
    result = sync("--root=.", "--check")
    assert (result.returncode, "copy.py" in result.stderr, copy.read_text()) == (1, True, stale)
    sync("--root=.")
    assert copy.read_text() == f"OWN = 0\n{mark}{block}MINE = 0\n"
    copy.write_text(mark.replace(" b", " gone"))
    assert "copies from 'gone', which does not exist" in sync("--root=.").stderr


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_no_trainer_imports_anything_of_ours_nor_any_script_a_private_name(path):
    ours = {SCRIPTS.name, "benchmark", "", *(source.stem for source in SOURCES)}
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            stem = f"{'.' * node.level}{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
            for name in (stem + alias.name for alias in node.names):
                assert name.split(".")[0] not in ours or not (path.name.startswith("train_") or path.parent == MINIMAL)
                assert "._" not in name
        if isinstance(node, ast.Attribute):
            assert not re.match("_[a-z]", node.attr)


@all_trainers
def test_each_trainer_runs_when_copied_alone(script):
    subprocess.run([sys.executable, shutil.copy(script.__file__, "alone.py"), *command_line(script)], check=True)
    assert Path(script.Args.save_path, "model.safetensors").exists()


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
