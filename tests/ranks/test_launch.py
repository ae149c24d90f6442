"""Whole commands under `accelerate launch`, with two ranks, in a network of their own."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml
from launching import LIMIT, LOOPBACK, end, in_full, launch_variables
from support import (
    ROOT,
    Command,
    command_line,
    load_lm,
    load_reward_model,
    ppo,
    ppo_script,
    read_rows,
    rm,
    rm_script,
    save_model,
    sft,
    write_function,
    write_program,
)

from lm_human_preference_details import train_both_accelerate

pytestmark = pytest.mark.usefixtures("loopback")
CONFIGS = {"ddp": (None, 0, 0), "zero1": (1, 0, 0), "zero2_offload": (2, 1, 0), "zero3": (3, 0, 0)}
CONFIGS["zero3_offload"] = 3, 1, 1


@contextlib.contextmanager
def started(*command, **variables):
    with open("output", "w") as output:
        job = subprocess.Popen([LOOPBACK, *command], env=launch_variables() | variables, stdout=output, stderr=output)
    try:
        yield job
    finally:
        if job.poll() is None:
            end(job)
        print(Path("output").read_text())


def launcher(config="deepspeed.yaml"):
    small = "--num_processes", "2", "--main_process_ip", "127.0.0.1"
    return [sys.executable, "-m", "accelerate.commands.launch", "--config_file", ROOT / config, *small]


def program(script):
    return ["--no_python", *script.program] if isinstance(script, Command) else [script.__file__]


def launch(script, flags, config="deepspeed.yaml"):
    with started(*launcher(config), *program(script), *flags) as job:
        return job.wait(LIMIT)


def record(folder):
    return json.loads(Path(folder, "training.json").read_text())


def test_deepspeed_yaml_is_the_published_one():
    config = yaml.safe_load((ROOT / "deepspeed.yaml").read_text())
    zero = {"zero_stage": 2, "offload_optimizer_device": "none", "offload_param_device": "none"}
    assert config["deepspeed_config"] == zero | {"zero3_init_flag": False}
    names = "distributed_type mixed_precision num_machines num_processes rdzv_backend same_network use_cpu"
    assert [config[name] for name in names.split()] == ["DEEPSPEED", "bf16", 1, 8, "static", True, False]


SMALL_RUN = ["--task.query_dataset", "data", "--ppo.total_episodes", "128"]


def test_the_published_falcon_command_logs_one_wandb_run():
    flags = "--no_use_tensorflow_adam --ppo.gradient_accumulation_steps 64 --track"
    model = save_model("falcon", "falcon")
    assert launch(ppo_script, ["--rewards.trained_model", "", "--base_model", model, *flags.split(), *SMALL_RUN]) == 0
    run = record("models/policy")
    assert (run["world_size"], run["zero_stage"], run["dtype"]) == (2, 2, "bf16")
    assert run["last_metrics"]["objective/kl"] == 0  # of its only update
    (stored,), (folder,) = Path("wandb").glob("offline-run-*"), Path("runs").iterdir()
    table = json.loads(next(stored.rglob("query_responses*.table.json")).read_text())
    assert len(table["data"]) == len(read_rows(folder / "samples.jsonl")) == 128
    assert Path("output").read_text().count("the head is untrained") == 1


@pytest.mark.full
def test_the_published_cerebras_commands():
    """Cerebras-GPT is of GPT-2's family, as is base/."""
    shared = "--base_model base --no_use_tensorflow_adam --track"
    reward = "--gradient_accumulation_steps=4 --local_rollout_batch_size=4 --save_path=models/x/reward.pt"
    assert launch(rm_script, f"{shared} {reward} --label_dataset more --task.query_dataset data".split()) == 0
    policy = "--rewards.trained_model=models/x/reward.pt --deepspeed --ppo.gradient_accumulation_steps 64"
    assert launch(ppo_script, [*f"{shared} {policy}".split(), *SMALL_RUN]) == 0
    assert record("models/policy")["last_metrics"]["objective/kl"] == 0
    assert len(list(Path("wandb").glob("offline-run-*"))) == 2


@pytest.mark.full
def test_what_a_script_leaves_out_it_refuses_with_a_launch_line_that_works():
    assert launch(ppo_script, command_line(ppo_script), "benchmark/configs/zero3.yaml") != 0
    (line,) = re.findall("error: this script leaves out ZeRO stage 3; run `(.*)`", Path("output").read_text())
    shutil.copy(ROOT / "deepspeed.yaml", ".")
    with started("sh", "-c", line, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}") as job:
        assert job.wait(LIMIT) == 0
    assert [record("models/policy")[name] for name in ("world_size", "zero_stage", "dtype")] == [2, 3, "bf16"]


@pytest.mark.full
def test_the_scripts_take_an_offloaded_optimiser_from_the_launch():
    config = "benchmark/configs/zero2_offload.yaml"
    assert launch(rm_script, command_line(rm_script, "--save_path new"), config) == 0
    flags = command_line(ppo_script, "--rewards.trained_model new --ppo.total_episodes 640 --ppo.lr 2e-3")
    assert launch(ppo_script, flags, config) == 0
    first, *_, last = read_rows(next(Path("runs").glob("train_policy*/metrics.jsonl")))
    assert first["objective/kl"] == 0 and last["objective/scores"] > first["objective/scores"] + 0.3


@in_full("name", CONFIGS, quick=[])
def test_the_three_stages_chain_under_each_config(name, held_out):
    config, tuned = f"benchmark/configs/{name}.yaml", "--base_model models/sft --task.stop_at_eos"
    assert launch(sft, command_line(sft, "--epochs 20"), config) == 0
    assert launch(rm, command_line(rm, f"{tuned} --label_dataset more --lr 3e-3 --local_batch_size 2"), config) == 0
    flags = "--rewards.trained_model models/reward --critic.separate --ppo.total_episodes 640 --ppo.lr 2e-3"
    assert launch(ppo, command_line(ppo, f"{tuned} {flags}"), config) == 0
    runs = [record(f"models/{stage}") for stage in ("sft", "reward", "policy")]
    for run in runs:
        assert (run["zero_stage"], run["offload_optimizer"], run["offload_param"]) == CONFIGS[name]
        assert (run["world_size"], run["dtype"]) == (2, "bf16")
    assert runs[0]["last_metrics"]["test/loss"] < 3.5  # of 5.7 by chance
    assert runs[1]["held_out"]["accuracy"] > 0.7
    assert runs[2]["last_metrics"]["objective/scores"] > runs[2]["first_metrics"]["objective/scores"] + 0.3


@pytest.mark.full
def test_both_stages_in_one_launch():
    flags = [
        word.replace("--", f"--{stage}.")
        for stage, script in [("reward", rm), ("policy", ppo)]
        for word in " ".join(command_line(script)).replace("--rewards.trained_model reward", "").split()
    ]
    shutil.rmtree("reward")
    assert launch(train_both_accelerate, flags) == 0
    (folder,) = Path("models").iterdir()
    assert [record(folder / stage)["world_size"] for stage in ("reward", "policy")] == [2, 2]
    assert load_lm(folder / "policy") and load_reward_model(str(folder / "reward"))


@in_full(
    "fault, message",
    [("os.kill(os.getpid(), 9)", "SIGKILL"), ("1 / 0", "error: reward.py:score raised ZeroDivisionError")],
    quick=[],
)
def test_a_rank_that_dies_ends_the_job(fault, message):
    flags = write_function(f"import os; os.environ['RANK'] == '1' and {fault}; return list(map(len, responses))")
    assert launch(ppo, command_line(ppo, flags), "benchmark/configs/zero3.yaml") != 0
    assert message in Path("output").read_text()
    assert not Path("models/policy").exists()


@pytest.mark.full
def test_a_wrong_flag_is_reported_once():
    assert launch(sft, command_line(sft, "--offload_param")) != 0
    assert Path("output").read_text().count("error: DeepSpeed offloads weights only at stage 3") == 1


@pytest.mark.full
def test_a_launch_that_is_told_to_stop_saves_and_goes_on():
    flags = command_line(ppo, "--ppo.total_episodes 960 --checkpoint_every 1000 --resume --print_sample_output_freq 0")
    with started(*launcher("benchmark/configs/zero3.yaml"), *program(ppo), *flags) as job:
        while job.poll() is None and not any(path.stat().st_size for path in Path("runs").glob("*/metrics.jsonl")):
            time.sleep(0.02)
        ranks = psutil.Process(job.pid).children()
        job.send_signal(signal.SIGTERM)
        assert job.wait(LIMIT) == 128 + signal.SIGTERM
    assert len(ranks) == 2 and not any(rank.is_running() for rank in ranks)
    assert len(list(Path("models/policy.checkpoints").glob("step_*"))) == 1
    assert launch(ppo, flags, "benchmark/configs/zero3.yaml") == 0
    (folder,) = Path("runs").iterdir()
    assert [row["step"] for row in read_rows(folder / "metrics.jsonl")] == list(range(1, 31))


@pytest.mark.full
def test_the_slurm_recipe_joins_a_launcher_on_each_machine():
    """Stand-ins for Slurm's commands start both machines' launchers here."""
    Path("bin").mkdir()
    write_program("bin/scontrol", "echo 127.0.0.1; echo second")
    write_program("bin/srun", 'shift; SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!')
    slurm = {"SLURM_JOB_NODELIST": "two", "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "1", "PYTHON": sys.executable}
    slurm |= {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}
    slurm |= {"CONFIG": ROOT / "benchmark/configs/multi_node.yaml"}
    flags = command_line(ppo, "", "--task.query_prefix", "a $(b); c")
    with started("bash", ROOT / "benchmark/recipes/multi_node.slurm", *program(ppo), *flags, **slurm) as job:
        assert job.wait(LIMIT) == 0
    run = record("models/policy")
    assert (run["world_size"], run["zero_stage"], run["task"]["query_prefix"]) == (2, 3, "a $(b); c")
