"""How much longer PPO makes its summaries, at equal KL, against a reward model with and without --control_length.

    python benchmark/experiments/length_ppo.py batch13.jsonl.gz tldr/

It runs summarize_small.sh for each seed, twice, from one supervised model and with one judge. That recipe's variables
apply. What is done is kept, so a stopped experiment goes on.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

RECIPE = Path(__file__).resolve().parents[1] / "recipes/summarize_small.sh"
ARMS = {"plain": "", "controlled": "--control_length"}


def run(folder: Path, seed: int, reward_flags: str, args: argparse.Namespace) -> dict[str, Any]:
    """Returns its report, which has the run's snapshots."""
    first = args.output_dir / f"plain{args.seeds[0]}"
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("sft", "judge") if folder != first else ():
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(Path("..", first.name, name))
    more = {
        "REWARD_FLAGS": reward_flags,
        "PPO_FLAGS": f"--save_every {args.save_every} --eval_dataset=",
        "REPORT_FLAGS": f"--models {folder}/policy.snapshots",
    }
    variables = {name: f"{flags} {os.environ.get(name, '')}" for name, flags in more.items()}
    variables |= {"SEED": str(seed), "OUT": str(folder)}
    if status := subprocess.run([RECIPE, *args.sources], env=os.environ | variables, stdout=sys.stderr).returncode:
        sys.exit(status)
    return json.loads((folder / "report.json").read_bytes())


def gain_at(report: dict[str, Any], measure: str, kl: float) -> float:
    """Over the supervised model, between the snapshots on either side of that KL. NaN if the run ended before it."""
    start, *others = report["models"].values()
    points = sorted((row["kl"]["mean"], row[measure]["mean"] - start[measure]["mean"]) for row in others if "kl" in row)
    kls, gains = np.array([(0, 0), *points]).T
    return float(np.interp(kl, kls, gains, right=np.nan))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("sources", nargs="+", help="the recipe's arguments")
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="of the reward models and of PPO")
    add("--kls", nargs="+", type=float, default=[2, 4], help="at which to compare")
    add("--save_every", type=int, default=12, help="updates between the snapshots that are measured")
    add("--output_dir", type=Path, default=Path("models/length_ppo"), help="folder for the models; with no space")
    args = parser.parse_args()
    reports: dict[str, list[dict[str, Any]]] = {arm: [] for arm in ARMS}
    for seed in args.seeds:
        for arm, flags in ARMS.items():
            reports[arm].append(run(args.output_dir / f"{arm}{seed}", seed, flags, args))
    columns = [(measure, kl) for measure in ("characters", "score") for kl in args.kls]
    lines = [["Gain, by seed", *(f"In {measure}, at a KL of {kl:g}" for measure, kl in columns)]]
    lines.append(["---"] * len(lines[0]))
    for arm, seeds in reports.items():
        cells = (", ".join(f"{gain_at(report, *column):+.3g}" for report in seeds) for column in columns)
        lines.append([arm, *(cell.replace("+nan", "-") for cell in cells)])
    print("\n".join(f"| {' | '.join(line)} |" for line in lines))


if __name__ == "__main__":
    main()
