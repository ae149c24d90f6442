"""Time this clone's commands and scripts against another clone's commands, in turns, on the workloads of speed.py.

    git worktree add ../release COMMIT
    python benchmark/checks/speed_against.py ../release

Each figure is the median of the turns' ratios.
"""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))
WORKLOADS = ["short", "summaries", "reward", "grpo", "dpo"]


def race(name: str, bench: Any, clones: dict[str, Path], repeats: int) -> None:
    """The sides run in the opposite order in every second turn, so that a drifting machine favours none."""
    turns = []
    for turn in range(repeats):
        order = reversed(clones) if turn % 2 else clones
        turns.append({side: bench.ours(side, clones[side]) for side in order})
    for side in sorted(clones.keys() - {"other"}):
        seconds, gib = (median(turn[side][unit] / turn["other"][unit] for turn in turns) for unit in ("seconds", "gib"))
        print(f"{name}, the {side}: {seconds:.3f} times the other's time, and {gib:.3f} times its memory", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path, help="the other clone")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 10), help="fresh processes a side")
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, choices=WORKLOADS, help="those to run")
    parser.add_argument("--dialogues", default="", help="for GRPO and DPO, as in speed.py")
    args = parser.parse_args()
    if not (args.clone / "lm_human_preference_details").is_dir():
        parser.exit(2, f"error: {args.clone} holds no trainers; give a clone of this project\n")
    from benchmark import method_bench, speed  # slow to import

    methods = [name for name in args.workloads if name in method_bench.WORKLOADS]
    try:
        pairs = method_bench.read_pairs(args.dialogues) if methods else []
    except method_bench.Unfit as error:
        parser.exit(2, f"error: {error}\n")
    model, clones = speed.make_parser().get_default("base_model"), {"command": ROOT, "other": args.clone.resolve()}
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # see `speed.run_workloads`
            words = pool.submit(speed.prepare_model, model, folder).result()["words"]
            weights = pool.submit(method_bench.prepare_policy, model, folder).result()
        for name in args.workloads:
            if name in methods:
                bench = method_bench.MethodBench(method_bench.WORKLOADS[name], pairs, weights, folder)
                race(name, bench, clones, args.repeats)
            else:
                race(
                    name,
                    speed.Bench(speed.WORKLOADS[name], model, words, folder),
                    clones | {"script": ROOT},
                    args.repeats,
                )


if __name__ == "__main__":
    main()
