"""Time this clone's trainers against another's, such as a release's, in turns and on the workloads of speed.py.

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

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path, help="the other clone")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 10), help="fresh processes a side")
    args = parser.parse_args()
    sides = {"this": ROOT, "other": args.clone.resolve()}
    if not (args.clone / "lm_human_preference_details").is_dir():
        parser.exit(2, f"error: {args.clone} holds no trainers; give a clone of this project\n")
    from benchmark import speed  # slow to import

    model = speed.make_parser().get_default("base_model")
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # see `speed.run_workloads`
            words = pool.submit(speed.prepare_model, model, Path(folder)).result()["words"]
        for name, workload in speed.WORKLOADS.items():
            bench = speed.Bench(workload, model, words, Path(folder))
            runs = [{side: bench.ours(side, sides[side]) for side in sides} for _ in range(args.repeats)]
            seconds, gib = (median(run["this"][it] / run["other"][it] for run in runs) for it in ("seconds", "gib"))
            print(f"{name}: {seconds:.3f} times the other's time, and {gib:.3f} times its memory", flush=True)


if __name__ == "__main__":
    main()
