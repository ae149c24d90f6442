"""benchmark/gpu_check.sh, without a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from launching import LOOPBACK, launch_variables
from support import ROOT, recipe, write_program

STEPS = "zero2 zero3 1.3b 6.7b tests optimum resume sampling qlora speed grpo dpo"


def verdicts():
    return re.findall(r"^(\S+) (passed|FAILED) on", Path("out/results.txt").read_text(), re.M)


def test_it_goes_on_after_a_failure_and_skips_what_passed():
    """A stand-in for Python launches nothing."""
    python = write_program("python", 'case "$*" in *6.7b-gpu*) echo why >&2; exit 1;; -c*) echo a card;; esac')
    first, second = (recipe("gpu_check", "6.7b", "qlora", PYTHON=python) for _ in range(2))
    assert verdicts() == [("6.7b", "FAILED"), ("qlora", "passed"), ("6.7b", "FAILED")]
    assert (first.returncode, second.returncode, second.stdout.count("Keeping")) == (1, 1, 1)
    assert sorted(os.listdir("out")) == ["log.txt", "results.txt"] and Path("out/log.txt").read_text().count("why") == 2


@pytest.mark.full
def test_every_step_passes_at_tiny_sizes(loopback):
    for release in ("1.12.0", "1.20.0"):  # the check itself has no network
        fetch = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", "wheels", f"trl=={release}"]
        subprocess.run(fetch, check=True)
    variables = {"PYTHON": sys.executable, "OUT": "out", "REPEATS": "1", "CUDA_VISIBLE_DEVICES": ""}
    variables |= {"PIP_FIND_LINKS": str(Path("wheels").resolve()), "PIP_NO_INDEX": "1"}
    subprocess.run([LOOPBACK, ROOT / "benchmark/gpu_check.sh"], env=launch_variables() | variables, timeout=900)
    assert verdicts() == [(step, "passed") for step in STEPS.split()], Path("out/log.txt").read_text()[-3000:]
