"""Check that converting and loading grow in step with the data, and that memory does not, nor in a long PPO run.

    python benchmark/scaling.py             # or only the converter: --only prepare
    python benchmark/scaling.py --only methods --base_model distilbert/distilgpt2   # a step of GRPO and of DPO

It loads with the reward trainer, which tokenises every row, and with the PPO trainer. The times leave out start-up.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

SCRIPTS = Path(__file__).resolve().parent.parent / "lm_human_preference_details"
WORDS = ["the", "film", "plot", "cast", "was", "is", "very", "quite", "and", "long", "new", "story"]


def write_pairs(path: Path, count: int) -> None:
    rng = random.Random(1)
    with path.open("w") as file:
        for _ in range(count):
            texts = (" " + " ".join(rng.choices(WORDS, k=rng.randint(4, most))) for most in (64, 24, 24))
            file.write(json.dumps(dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))) + "\n")


def run_command(command: str, *flags: str) -> str:
    result = subprocess.run([sys.executable, str(SCRIPTS), command, *flags], stdout=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit(result.returncode)
    return result.stdout


def measure(command: str, flags: str) -> tuple[float, float]:
    """Seconds, and peak MiB."""
    started, words = time.perf_counter(), [sys.executable, str(SCRIPTS), command, *flags.split()]
    _, status, usage = os.wait4(subprocess.Popen(words, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(os.waitstatus_to_exitcode(status))
    return time.perf_counter() - started, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def time_converting(rows: int) -> None:
    """Plain pairs; a table with a row for each of three people; and nested records that each hold three votes."""

    def shown(number: int) -> dict[str, str]:
        return {"prompt": f"Is film {number} long?", "answer1": "It is very long.", "answer2": "It is quite new."}

    def nested(number: int) -> str:
        results = ([{"from_name": "q", "value": {"selected": side}}] for side in ("left", "right", "left"))
        return json.dumps({"data": shown(number), "annotations": [{"result": result} for result in results]})

    def by_person(number: int) -> str:
        header = "worker,prompt,answer1,answer2,winner\n" if number == 0 else ""
        return header + ",".join([str(number % 3), *shown(number // 3).values(), "121"[number % 3]])

    sources = {
        "pairs.jsonl": lambda number: json.dumps({"prompt": f"Film {number}?", "chosen": "Long.", "rejected": "New."}),
        "people.csv": by_person,
        "nested.jsonl": nested,
    }
    for name, line in sources.items():
        figures: list[float] = []
        for size in (rows // 10, rows):
            with Path(name).open("w") as file:
                file.writelines(f"{line(number)}\n" for number in range(size))
            figures += measure("prepare", f"{name} --output_dir prepared --overwrite --combine majority")
        small, small_mib, large, large_mib = figures
        print(
            f"{name}: {rows:,} rows convert in {large:.0f} s and {large_mib:.0f} MiB, which is {large / small:.1f} "
            f"times the time and {large_mib / small_mib:.2f} times the memory of a tenth of them."
        )


def time_loading(command: str, flags: list[str], rows: int) -> None:
    """A dry run, three times for each size in turn. The smallest file gives the cost that no row causes."""
    runs: dict[int, list[list[float]]] = {size: [] for size in (20, rows, 10 * rows)}
    for size in runs:
        write_pairs(Path(f"{size}.jsonl"), size)
    for size in list(runs) * 3:
        report = run_command(command, *flags, f"{size}.jsonl", "--dry_run")
        runs[size].append(list(map(float, re.findall(r"checked in ([\d.]+) s, ([\d.]+) GiB", report)[0])))
    (fixed, _), (small, small_gib), (large, large_gib) = (
        map(median, zip(*each, strict=True)) for each in runs.values()
    )
    print(
        f"{command}: {rows:,} rows load in {small - fixed:.2f} s and {small_gib} GiB, and ten times as many in "
        f"{large - fixed:.2f} s and {large_gib} GiB: {(large - fixed) / max(small - fixed, 0.01):.1f} times as long."
    )


def watch_memory(model: str, updates: int) -> None:
    """Queries of many lengths, with samples and held-out checks on, as those are what could leave memory behind."""
    write_pairs(Path("queries.jsonl"), 2000)
    flags = (
        "--task.query_dataset queries.jsonl --eval_dataset queries.jsonl --local_eval_samples 8 --task.stop_at_eos "
        "--task.response_length 12 --rewards.trained_model= --critic.separate --save_path= --ppo.noptepochs 1 "
        f"--ppo.local_batch_size 8 --ppo.gradient_accumulation_steps 2 --ppo.total_episodes {8 * updates}"
    )
    run_command("policy", "--base_model", model, *flags.split())
    steps = [json.loads(line) for line in next(Path("runs").rglob("metrics.jsonl")).read_text().splitlines()]
    for name in (name for name in steps[0] if name.startswith("memory/")):
        early, late = steps[9][name], steps[-1][name]
        print(f"{name}: {early:.3f} after 10 updates and {late:.3f} after {updates}: {late / early - 1:+.1%}")


def watch_scoring(model: str, rows: int) -> None:
    write_pairs(Path("few.jsonl"), 40)
    flags = "--label_dataset few.jsonl --local_rollout_batch_size 8 --local_normalize_samples 8 --save_path reward"
    run_command("reward", "--base_model", model, *flags.split())
    for size in (rows // 10, rows):
        write_pairs(Path("pairs.jsonl"), size)
        flags = "pairs.jsonl --rewards.trained_model reward --output_dir scores --overwrite"
        print(f"Scoring {size:,} rows peaks at {measure('score', flags)[1]:.0f} MiB.")


def grow_methods(model: str, dialogues: str) -> None:
    """GRPO and DPO as speed.py runs them: a small step, and then one with ten times as much of one thing."""
    sys.path.insert(0, str(SCRIPTS.parent))
    from benchmark import method_bench  # slow to import, and large: every later child's peak would start from it

    short, long, Workload = range(30, 51), range(300, 501), method_bench.Workload
    series = [
        {
            "GRPO": Workload("grpo", short, 32, 8, 8, 8),
            "rows": Workload("grpo", short, 32, 80, 8, 8),
            "group size": Workload("grpo", short, 32, 80, 80, 80),
            "query length": Workload("grpo", long, 32, 8, 8, 8),
        },
        {
            "DPO": Workload("dpo", short, 100, 4, 1),
            "rows": Workload("dpo", short, 100, 40, 1),
            "query length": Workload("dpo", long, 100, 4, 1),
        },
    ]
    try:
        pairs = method_bench.read_pairs(dialogues)
    except method_bench.Unfit as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        weights = pool.submit(method_bench.prepare_policy, model, Path.cwd()).result()
    for workloads in series:
        runs = {
            name: method_bench.MethodBench(workload, pairs, weights, Path.cwd()).ours(name)
            for name, workload in workloads.items()
        }
        first, *_ = runs.values()
        for name, run in runs.items():
            growth = (
                f"{unit} {run[unit]:.3g} ({run[unit] / first[unit]:.2f}x)"
                for unit in ("seconds", "gib", "above_floor_gib")
            )
            print(f"{name if run is first else f'  ten times the {name}'}: {', '.join(growth)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base_model", default="EleutherAI/pythia-14m", help="a Hub id or a folder")
    parser.add_argument(
        "--rows",
        type=int,
        default=5000,
        help="comparisons in the smaller file; PPO and scoring get 20 times, prepare 200",
    )
    parser.add_argument("--updates", type=int, default=200, help="length of the PPO run")
    parser.add_argument("--only", choices=["prepare", "train", "methods"], help="one part; without it, the first two")
    parser.add_argument("--dialogues", default="", help="for --only methods, as in speed.py")
    args = parser.parse_args()
    if args.rows < 100 or args.updates < 10:
        parser.exit(2, "error: that is too small to measure; give at least 100 --rows and 10 --updates\n")
    model = str(Path(args.base_model).resolve()) if Path(args.base_model).exists() else args.base_model
    dialogues = str(Path(args.dialogues).resolve()) if Path(args.dialogues).is_file() else args.dialogues
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if args.only == "methods":
            return grow_methods(model, dialogues)
        if args.only != "train":
            time_converting(200 * args.rows)
        if args.only == "prepare":
            return
        watch_memory(model, args.updates)
        watch_scoring(model, 20 * args.rows)
        common = ["--base_model", model, "--task.query_dataset"]
        time_loading("reward", [*common, "dummy", "--label_dataset"], args.rows)
        time_loading("policy", ["--rewards.trained_model=", *common], 20 * args.rows)


if __name__ == "__main__":
    main()
