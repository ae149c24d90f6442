"""Run the trainers on random weights, and set their peak memory and speed beside the plan of plan_memory.py.

    python benchmark/measure_memory.py                  # the small settings
    python benchmark/measure_memory.py 1.3b-lora        # any by name

It uses the GPU if there is one. A setting whose plan would not leave a third of main memory free, or that would not fit
the GPU, is passed over. It fails if a first KL is not 0, or if a GPU's plan is over 15% off.
A shape that is not in shapes.json takes its config from the Hub.
"""

import argparse
import json
import os
import random
import string
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import psutil
from rich.console import Console
from rich.table import Table

SCRIPTS = Path(__file__).resolve().parent.parent / "lm_human_preference_details"


class Setting(NamedTuple):
    shape: str
    trainer: str
    batch: int
    query: int  # tokens
    response: int
    flags: str = ""
    updates: int = 2  # Adam's moments appear in the first


LEAN = "--dtype bf16 --lora_rank 16 --gradient_checkpointing"
SMALL = {
    "82m": Setting("distilbert/distilgpt2", "policy", 16, 64, 24),
    "82m-reward": Setting("distilbert/distilgpt2", "reward", 4, 256, 32),
    "82m-sft": Setting("distilbert/distilgpt2", "sft", 4, 192, 64),
    "125m-critic": Setting(
        "facebook/opt-125m", "policy", 4, 128, 16, "--critic.separate --ppo.gradient_accumulation_steps 2"
    ),
    "125m-bf16": Setting("facebook/opt-125m", "policy", 4, 112, 16, "--dtype bf16 --ema_decay 0.99"),
    "125m-lora": Setting("facebook/opt-125m", "policy", 8, 240, 16, "--lora_rank 16"),
    "350m-checkpointing": Setting("facebook/opt-350m", "policy", 4, 112, 16, "--gradient_checkpointing"),
    "350m-lora": Setting("facebook/opt-350m", "reward", 2, 96, 16, LEAN),
    # The plan was corrected with those above, and never with those below.
    "70m-rollout": Setting("EleutherAI/pythia-70m", "policy", 32, 96, 16, "--ppo.gradient_accumulation_steps 8"),
    "135m-sft": Setting("HuggingFaceTB/SmolLM2-135M", "sft", 2, 128, 64, "--lora_rank 8"),
    "135m-reward": Setting("HuggingFaceTB/SmolLM2-135M", "reward", 2, 96, 32, "--dtype fp16"),
    "410m-qlora": Setting("EleutherAI/pythia-410m", "sft", 4, 192, 64, "--load_in_4bit --save_path="),
    "410m-lora": Setting("EleutherAI/pythia-410m", "policy", 4, 48, 8, "--lora_rank 32 --critic.separate"),
}
PUBLISHED = "--critic.separate --ppo.noptepochs 4 --save_path= --ppo.gradient_accumulation_steps"
GRPO = (
    f"{LEAN} --ppo.advantage grpo --ppo.gradient_accumulation_steps 2 --rewards.function reward.py:score --save_path="
)
LARGE = {
    "1.3b-lora": Setting("facebook/opt-1.3b", "policy", 8, 64, 24, f"{LEAN} --critic.separate", 1),
    "6.7b-lora": Setting(
        "facebook/opt-6.7b", "policy", 2, 16, 8, f"{LEAN} --rewards.function reward.py:score --save_path=", 1
    ),
    # For a GPU, at the lengths of TL;DR.
    "1.3b-gpu": Setting("facebook/opt-1.3b", "policy", 16, 512, 53, f"--dtype bf16 {PUBLISHED} 8", 3),
    "6.7b-gpu": Setting("facebook/opt-6.7b", "policy", 8, 512, 53, f"{LEAN} {PUBLISHED} 2", 3),
    "1.5b-fp32": Setting("Qwen/Qwen2.5-1.5B", "sft", 4, 768, 256, "--lora_rank 16 --save_path="),  # grouped queries
    # For a GPU of 24 GB.
    "7b-lora": Setting("Qwen/Qwen2.5-7B", "policy", 16, 256, 256, GRPO),
    "7b-qlora": Setting("Qwen/Qwen2.5-7B", "policy", 16, 256, 256, f"{GRPO} --load_in_4bit"),
}


def run_python(script: Path, *words: str, folder: Path) -> str:
    result = subprocess.run([sys.executable, str(script), *words], cwd=folder, capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise ChildProcessError(f"{script.name} ended with status {result.returncode} ({cause[-300:]!r})")
    return result.stdout


def write_inputs(setting: Setting, folder: Path) -> list[str]:
    """Rows of exactly the setting's lengths, in a layout that all trainers read. Returns the trainer's flags."""
    rng, count = random.Random(1), setting.batch * setting.updates
    lengths = dict.fromkeys(("response", "chosen", "rejected"), setting.response - 1) | {"query": setting.query}
    with (folder / "rows.jsonl").open("w") as file:
        for _ in range(count):
            row = {name: " " + " ".join(rng.choices(string.ascii_lowercase, k=n)) for name, n in lengths.items()}
            file.write(json.dumps(row) + "\n")
    (folder / "reward.py").write_text("def score(queries, responses):\n    return list(map(len, responses))\n")
    own = {
        "policy": f"--task.query_dataset rows.jsonl --rewards.trained_model= --task.truncate_token None "
        f"--ppo.local_batch_size {setting.batch} --ppo.total_episodes {count} --ppo.noptepochs 1 "
        "--ppo.no_whiten_rewards",
        "reward": f"--task.query_dataset rows.jsonl --label_dataset rows.jsonl --labels.num_train {count} "
        f"--local_batch_size {setting.batch} --local_rollout_batch_size 4 --local_normalize_samples 4",
        "sft": f"--dataset rows.jsonl --local_batch_size {setting.batch}",
    }
    lengths_flags = f"--task.query_length {setting.query} --task.response_length {setting.response}"
    return f"{own[setting.trainer]} {lengths_flags} {setting.flags}".split()


def measure_setting(setting: Setting, gpu_gib: float, models: Path) -> dict[str, Any]:
    """Peak memory is a GPU's tensors or, without one, all that the process held up to its end."""
    here, model = Path(__file__).resolve().parent, models / setting.shape.replace("/", "--")
    with tempfile.TemporaryDirectory(dir=models) as place:
        folder = Path(place)
        flags = write_inputs(setting, folder)
        machine = f"--gpus 1 --gpu_gib {gpu_gib}" if gpu_gib else "--gpus 0"
        words = f"--json --trainer {setting.trainer} {machine} --base_model {setting.shape}".split()
        plan = json.loads(run_python(SCRIPTS / "plan_memory.py", *words, *flags, folder=folder))["given"]
        if (
            not plan["fits"]
            or plan["host_gib" if gpu_gib else "peak_gib"] > psutil.virtual_memory().total / 2**30 * 2 / 3
        ):
            return {"planned": plan["peak_gib"]}
        if not model.exists():
            run_python(here / "random_model.py", setting.shape, str(model), folder=folder)
        trainer = [sys.executable, str(SCRIPTS), setting.trainer, *flags]
        with (folder / "log").open("w+") as log:
            child = subprocess.Popen(
                [*trainer, "--base_model", str(model), "--checkpoint_every", "0"], cwd=folder, stdout=log, stderr=log
            )
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise ChildProcessError(f"the trainer failed ({(folder / 'log').read_text().strip()[-200:]!r})")
        rows = [json.loads(line) for line in next(folder.rglob("metrics.jsonl")).read_text().splitlines()]
    resident = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    context = plan["phases_gib"]["training"]["libraries"]  # torch does not count it
    return {
        "planned": plan["peak_gib"],
        "measured": rows[-1]["memory/gpu_peak_gib"] + context if gpu_gib else resident,
        "speed": fmean(row["speed/episodes_per_second"] for row in rows[1:] or rows),
        "seconds": [rows[-1].get(f"time/{phase}", 0) for phase in ("sample", "score", "train")],
        "first_kl": rows[0].get("objective/kl"),
    }


def find_gpu() -> tuple[str, float]:
    """Its name and GiB. A child asks, since on Linux a trainer's peak memory starts at this process's."""
    code = "import torch; g = torch.cuda.is_available() and torch.cuda.get_device_properties(0); "
    code += "print(g.name if g else 'CPU', g.total_memory / 2**30 if g else 0)"
    name, _, gib = subprocess.check_output([sys.executable, "-c", code], text=True).strip().rpartition(" ")
    return name, float(gib)


def main() -> None:
    settings = SMALL | LARGE
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(SMALL), help=f"any of {', '.join(settings)}")
    parser.add_argument("--shape", help="in place of each setting's own")
    names, shape = (args := parser.parse_args()).names, args.shape
    if unknown := [name for name in names if name not in settings]:
        parser.exit(2, f"error: there is no setting {unknown[0]!r}; give any of {', '.join(settings)}\n")
    device, gpu_gib = find_gpu()
    columns = "planned GiB", "measured GiB", "plan's error", "episodes a second", "sample, score, train s", "first KL"
    table = Table("setting", *columns, title=device)
    failed = False
    with tempfile.TemporaryDirectory() as models:
        for name in names:
            try:
                result = measure_setting(
                    settings[name]._replace(shape=shape or settings[name].shape), gpu_gib, Path(models)
                )
            except ChildProcessError as error:
                failed, result = True, {}
                print(f"error: {name}: {error}; check the free memory and disk", file=sys.stderr)
            cells = [f"{result['planned']:.2f}", "no room"] if result else ["", "failed"]
            if "measured" in result:
                miss, kl = result["planned"] / result["measured"] - 1, result["first_kl"]
                cells[1:] = f"{result['measured']:.2f}", f"{miss:+.1%}", f"{result['speed']:.3g}"
                cells += ", ".join(f"{part:.2f}" for part in result["seconds"]), "" if kl is None else f"{kl:g}"
                failed |= bool(kl or (gpu_gib and not shape and abs(miss) > 0.15))
            table.add_row(name, *cells)
            print(name, *cells, file=sys.stderr)
    Console(width=120).print(table)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
