"""Print the ablation's tables in Markdown. ablation.sh makes what they are read from, and runs this.

    python benchmark/experiments/ablation_report.py models/ablation/report_on_3_seeds/report.json

A cell is the mean over the seeds, with their lowest and highest. A star marks one whose range lies wholly outside that
of the full method. With three seeds a side, one cell in ten would do so by chance.
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

SeedValues = dict[str, list[float]]  # each seed's value, by the column's title
# From "The N Implementation Details of RLHF with PPO": approxkl, clip fraction and largest ratio.
PUBLISHED_ADAMS = {
    "Published: TensorFlow": (0.00037, 0.0046, 1.23),
    "Published: TensorFlow's, in torch": (0.00037, 0.0052, 1.25),
    "Published: torch": (0.00237, 0.0202, 1.81),
}
OUR_ADAMS = {"one_batch_tensorflow_adam": "Ours: TensorFlow's", "one_batch_torch_adam": "Ours: torch"}
ADAM_STYLES = {"approxkl": ".5f", "Clip fraction": ".4f", "Largest ratio": ".2f"}
HELD_OUT_STYLES = {"Score": ".2f", "KL": ".1f", "Win rate": ".0%", "Word pairs": ".2f"}
TRAINING_STYLES = {"Peak KL": ".1f", "Last β": ".2f", "First approxkl": ".4f", "Value loss": ".2f", "Ended": ".0%"}


def cell(values: list[float], style: str, baseline: list[float] | None = None) -> str:
    text = f"{fmean(values):{style}}"
    if len(values) < 2:
        return text
    is_apart = baseline and (min(values) > max(baseline) or max(values) < min(baseline))
    return f"{text} ({min(values):{style}} to {max(values):{style}})" + (" \\*" if is_apart else "")


def markdown(rows: dict[str, SeedValues], styles: dict[str, str], starred: bool = True) -> str:
    """The first row is the one that the others are set against."""
    first = next(iter(rows.values())) if starred else {}
    lines = [["", *styles], ["---"] * (len(styles) + 1)]
    for name, row in rows.items():
        lines.append([name, *(cell(row[title], style, first.get(title)) for title, style in styles.items())])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def add_seed(row: SeedValues, styles: dict[str, str], *values: float) -> None:
    for title, value in zip(styles, values, strict=True):
        row.setdefault(title, []).append(value)


def read_steps(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]


def setting_tables(report: dict[str, Any]) -> list[str]:
    held_out: dict[str, SeedValues] = defaultdict(dict)
    training: dict[str, SeedValues] = defaultdict(dict)
    for match in report["matches"]:
        run = json.loads(Path(match["model"], "training.json").read_bytes())
        name, figures, steps = run["exp_name"], report["models"][match["model"]], read_steps(Path("runs", run["run"]))
        score, kl, pairs = (figures[figure]["mean"] for figure in ("score", "kl", "distinct_word_pairs"))
        add_seed(held_out[name], HELD_OUT_STYLES, score, kl, match["win_rate"]["mean"], pairs)
        last_tenth = steps[-max(len(steps) // 10, 1) :]
        add_seed(
            training[name],
            TRAINING_STYLES,
            max(step["objective/kl"] for step in steps),
            steps[-1]["objective/kl_coef"],
            steps[0]["ppo/policy/approxkl"],
            *(fmean(step[metric] for step in last_tenth) for metric in ("ppo/loss/value_avg", "objective/ended")),
        )
    base = next(iter(report["models"].values()))
    return [
        f"On {len(report['samples'])} held-out queries. The base model scores {base['score']['mean']:.2f}, with word "
        f"pairs of {base['distinct_word_pairs']['mean']:.2f}. Wins against it are model-labelled.",
        markdown(held_out, HELD_OUT_STYLES),
        "In training. The value loss and the share that end are means over the last tenth of the updates.",
        markdown(training, TRAINING_STYLES),
    ]


def adam_table() -> str:
    """The second epoch's figures, which show what the first step did. Each seed's latest whole run counts."""
    rows: dict[str, SeedValues] = defaultdict(dict)
    for name, values in PUBLISHED_ADAMS.items():
        add_seed(rows[name], ADAM_STYLES, *values)
    batches = []
    for run_name, name in OUR_ADAMS.items():
        runs = sorted(Path("runs").glob(f"{run_name}__*"))
        by_seed = {run.name.split("__")[1]: step for run in runs for step in read_steps(run)[:1]}
        batches.append({seed: step["objective/entropy"] for seed, step in by_seed.items()})
        for step in by_seed.values():
            largest = step["ppo/val/ratio_hist"]["edges"][-1]
            add_seed(rows[name], ADAM_STYLES, step["ppo/policy/approxkl"], step["ppo/policy/clipfrac"], largest)
    if not batches[0] or batches[0] != batches[1]:
        raise ValueError("the two Adams have not stepped on the same batches")
    return markdown(rows, ADAM_STYLES, starred=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", type=Path, help="evaluate_policy.py's report on the base model and all the policies")
    path = parser.parse_args().report
    try:
        parts = [*setting_tables(json.loads(path.read_bytes())), "One step of each Adam on one batch.", adam_table()]
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.exit(
            2,
            f"error: cannot read the results ({error!r:.200}); run `make ablation` from this folder\n",
        )
    sys.stdout.buffer.write(("\n\n".join(parts) + "\n").encode())


if __name__ == "__main__":
    main()
