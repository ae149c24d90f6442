"""benchmark/experiments/benchmark.py, on small programs and with stand-ins for Slurm's."""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ROOT, write_program

from benchmark.experiments import benchmark

TEMPLATE = f"--slurm-template-path={ROOT / 'benchmark/configs/sweep.slurm_template'}"
SWEEP = [sys.executable, benchmark.__file__]


@pytest.fixture(autouse=True)
def programs(workspace, monkeypatch):
    """`job` notes its words and tags, and fails while a file fail_<seed> exists."""
    write_program("job", 'for seed; do :; done; echo "$* [$WANDB_TAGS]" >> log; test ! -e "fail_$seed"')
    write_program("lmhp-policy", 'mkdir -p "$2"; exec job "$@"')
    write_program("sbatch", 'echo "$1" >> submitted; test ! -e fail_sbatch')
    write_program("srun", 'exec "$@"')
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(Path.cwd().parent))
    monkeypatch.delenv("WANDB_TAGS", raising=False)


def sweep(command, flags="--workers 1", *words):
    return subprocess.run([*SWEEP, "--command", command, *flags.split(), *words], capture_output=True, text=True)


def take_log():
    lines = Path("log").read_text().splitlines()
    Path("log").unlink()
    return lines


def test_by_default_three_seeds_are_only_printed():
    assert sweep("job --a 'b c'", "").stdout.splitlines()[:3] == [f"job --a 'b c' --seed {n}" for n in (1, 2, 3)]
    assert not Path("log").exists() and not Path("runs").exists()


def test_a_failed_run_is_named_and_is_the_only_one_to_run_again():
    Path("fail_6").touch()
    flags = "--workers 1 --start-seed 5 --num_seeds 3"
    result = sweep("job out_{seed}", flags)
    assert (result.returncode, result.stderr) == (1, "error: seed 6 ended with status 1: job out_6 --seed 6\n")
    assert take_log() == [f"out_{n} --seed {n} []" for n in (5, 6, 7)]
    Path("fail_6").unlink()
    assert (sweep("job out_{seed}", flags).returncode, take_log()) == (0, ["out_6 --seed 6 []"])
    assert (sweep("job other", flags).returncode, len(take_log())) == (0, 3)


@pytest.mark.parametrize("workers", [1, 2])
def test_so_many_runs_go_at_once(workers):
    """Each waits some seconds at most for that many to start, and notes how many are under way."""
    wait = f"for _ in $(seq 500); do [ $(ls seen_* | wc -l) -lt {workers} ] || break; sleep 0.01; done"
    write_program("count", f"touch on_$2 seen_$2; {wait}; ls on_* | wc -l >> log; sleep 0.2; rm on_$2")
    assert sweep("count", f"--workers {workers} --num-seeds 4").returncode == 0
    assert max(map(int, take_log())) == workers


def test_a_signal_reaches_the_run_and_starts_no_other():
    write_program("slow", "trap 'echo saved >> log; exit 143' TERM; touch started; while :; do sleep 0.01; done")
    with subprocess.Popen([*SWEEP, "--command", "slow", "--workers", "1"]) as process:
        while process.poll() is None and not Path("started").exists():
            time.sleep(0.01)
        time.sleep(0.1)
        process.terminate()
    assert (process.returncode, take_log(), list(Path("runs").rglob("seed_*"))) == (143, ["saved"], [])


def test_a_trainers_seeds_get_a_folder_each_and_one_that_is_deleted_runs_again():
    sweep("lmhp-policy")
    folders = sorted(Path("models").glob("sweeps/*/*"))
    assert ([folder.name for folder in folders], len(take_log())) == (["seed_1", "seed_2", "seed_3"], 3)
    folders[1].rmdir()
    sweep("lmhp-policy")
    assert take_log() == [f"--save_path {folders[1]} --seed 2 []"]


@pytest.mark.parametrize(
    ("flags", "tags"), [("", "mine,v1,pr-19"), ("--no-auto-tag", "mine"), ("--auto-tag False", "mine")]
)
def test_tags(monkeypatch, flags, tags):
    steps = "init -q; -c user.name=a -c user.email=a commit -q --allow-empty -m a; tag v1; remote add origin ."
    for step in f"{steps}; update-ref refs/pull/19/head HEAD".split(";"):
        subprocess.run(["git", *step.split()], check=True)
    monkeypatch.setenv("WANDB_TAGS", "mine")
    sweep("job", f"--workers 1 --num-seeds 1 {flags}")
    assert take_log() == [f"--seed 1 [{tags}]"]


def take_script():
    (path,) = Path("slurm").glob("*.slurm")
    return path.rename("script").read_text()


def test_the_slurm_fields():
    sweep("job", f"{TEMPLATE} --workers 2 --slurm-gpus-per-task 4 --slurm-ntasks 2 --slurm-nodes 2")
    expected = "array=0-2%2 ntasks=2 gpus-per-task=4 cpus-per-gpu=7 nodes=2"
    assert set(expected.split()) <= set(re.findall("#SBATCH --(.*)", take_script()))
    assert re.fullmatch(r"slurm/[0-9a-f-]{36}\.slurm\n", Path("submitted").read_text())
    Path("fail_sbatch").touch()
    assert sweep("job", f"{TEMPLATE} --workers 1").returncode == 1


def test_the_array_runs_its_seeds_as_typed_and_a_rerun_holds_only_those_that_failed():
    command = shlex.join(["job", "$(touch oops); `x` {{array}} 'a'", "", "out/{seed}"])
    sweep(command, TEMPLATE)
    Path("fail_2").touch()
    assert "--nodes" not in take_script() and not Path("submitted").exists()
    tasks = (subprocess.run(["bash", "script"], env=os.environ | {"SLURM_ARRAY_TASK_ID": n}) for n in "012")
    assert [task.returncode for task in tasks] == [0, 1, 0]
    assert take_log() == [f"$(touch oops); `x` {{{{array}}}} 'a'  out/{n} --seed {n} []" for n in (1, 2, 3)]
    sweep(command, TEMPLATE)
    assert {"#SBATCH --array=0-0", "seeds=(2)"} <= set(take_script().splitlines())


def test_a_template_from_windows_reads_like_the_clean_one():
    Path("template").write_bytes(b"\xef\xbb\xbf#!/bin/bash\r\n{{ command }} {{len_seeds}}\r\n")
    sweep("job", "--slurm-template-path template")
    take_script()
    assert Path("script").read_bytes() == b"#!/bin/bash\njob 3\n"


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("", "", "give a --command"),
        ("job 'a", "", "quotes"),
        ("job && job", "", "no shell"),
        ("job --seed=4", "", "--start-seed"),
        ("absent", "--workers 1", "no program"),
        ("job", "--workers -1", "at least 0"),
        ("job", "--num-seeds many", "invalid int"),
        ("job", "--slurm-nodes 2", "--slurm-template-path"),
        ("job", "--slurm-template-path absent", "cannot read the template"),
        ("job", "--slurm-template-path job", "no {{command}}"),
        ("job", "--slurm-template-path odd", "unknown fields ['env_ids']"),
        ("python a/train_sft_accelerate.py --save_path=x", "", "put {seed} in --save_path"),
    ],
)
def test_bad_input(command, flags, message):
    Path("odd").write_text("{{command}} {{env_ids}}")
    result = sweep(command, flags)
    assert (result.returncode, message in result.stderr, Path("runs").exists()) == (2, True, False)
    assert re.fullmatch(r"error: .+; .+\n", result.stderr)
