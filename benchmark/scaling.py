"""Check that loading grows in step with the data, and that a long PPO run's memory does not grow at all.

    python benchmark/scaling.py

Loading is the reward trainer's, which tokenises every row, and the PPO trainer's. Start-up is left out of the times.
"""

import argparse
import contextlib
import io
import json
import random
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

SCRIPTS = Path(__file__).resolve().parent.parent / "lm_human_preference_details"
WORDS = ["the", "film", "plot", "cast", "was", "is", "very", "quite", "and", "long", "new", "story"]


def write_pairs(path: Path, count: int) -> None:
    rng = random.Random(1)
    with path.open("w") as file:
        for _ in range(count):
            texts = (" " + " ".join(rng.choices(WORDS, k=rng.randint(4, most))) for most in (64, 24, 24))
            file.write(json.dumps(dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))) + "\n")


def time_loading(script: str, flags: list[str], rows: int) -> None:
    """A dry run, three times for each size in turn. The smallest file gives the cost that no row causes."""
    trainer, sizes = runpy.run_path(str(SCRIPTS / script)), (20, rows, 10 * rows)
    seconds: dict[int, list[float]] = {size: [] for size in sizes}
    for size in sizes:
        write_pairs(Path(f"{size}.jsonl"), size)
    for size in sizes * 3:
        args, started = trainer["parse_args"]([*flags, f"{size}.jsonl", "--dry_run"]), time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            trainer["train"](args)
        seconds[size].append(time.perf_counter() - started)
    fixed, small, large = map(median, seconds.values())
    print(
        f"{script}: {rows:,} rows load in {small - fixed:.2f} s and {10 * rows:,} in {large - fixed:.2f} s: "
        f"{(large - fixed) / (small - fixed):.1f} times as long. This process holds "
        f"{psutil.Process().memory_info().rss / 2**30:.2f} GiB."
    )


def watch_memory(model: str, updates: int) -> None:
    """Queries of many lengths, with samples and held-out checks on, as those are what could leave memory behind."""
    write_pairs(Path("queries.jsonl"), 2000)
    flags = (
        "--task.query_dataset queries.jsonl --eval_dataset queries.jsonl --local_eval_samples 8 --task.stop_at_eos "
        "--task.response_length 12 --rewards.trained_model= --critic.separate --save_path= --ppo.noptepochs 1 "
        f"--ppo.local_batch_size 8 --ppo.gradient_accumulation_steps 2 --ppo.total_episodes {8 * updates}"
    )
    command = [sys.executable, str(SCRIPTS / "train_policy_accelerate.py"), "--base_model", model, *flags.split()]
    if status := subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        sys.exit(status)
    steps = [json.loads(line) for line in next(Path("runs").rglob("metrics.jsonl")).read_text().splitlines()]
    for name in (name for name in steps[0] if name.startswith("memory/")):
        early, late = steps[9][name], steps[-1][name]
        print(f"{name}: {early:.3f} after 10 updates and {late:.3f} after {updates}: {late / early - 1:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base_model", default="EleutherAI/pythia-14m", help="a Hub id or a folder")
    parser.add_argument("--rows", type=int, default=5000, help="comparisons in the smaller file; PPO gets 20 times")
    parser.add_argument("--updates", type=int, default=200, help="length of the PPO run")
    args = parser.parse_args()
    if args.rows < 100 or args.updates < 10:
        parser.exit(2, "error: that is too small to measure; give at least 100 --rows and 10 --updates\n")
    model = str(Path(args.base_model).resolve()) if Path(args.base_model).exists() else args.base_model
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        watch_memory(model, args.updates)  # first, since on Linux a child's peak memory starts at its parent's
        common = ["--base_model", model, "--task.query_dataset"]
        time_loading("train_reward_accelerate.py", [*common, "dummy", "--label_dataset"], args.rows)
        time_loading("train_policy_accelerate.py", ["--rewards.trained_model=", *common], 20 * args.rows)


if __name__ == "__main__":
    main()
