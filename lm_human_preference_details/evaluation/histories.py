"""What the models' records add to a report: how each was trained, and what its paper found."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from ..settings.inheriting import record_of
from ..text.rows import in_batches

CURVES = {"objective/scores": "score", "objective/kl": "KL", "objective/length": "tokens", "train/loss": "loss"}
MOST_POINTS = 200  # of a curve
WIN_RATES = {  # of summaries against the references, by stage; several values are seeds, or their range
    "Huang et al. 2024, Pythia 1B": {"SFT": [0.33], "PPO": [0.2, 0.22, 0.54, 0.62]},
    "Huang et al. 2024, Pythia 2.8B": {"SFT": [0.41], "PPO": [0.7, 0.75]},
    "Huang et al. 2024, Pythia 6.9B": {"SFT": [0.43], "PPO": [0.75, 0.78]},
    "Stiennon et al. 2020, 1.3B": {"PPO": [0.61]},
}
OF_WIN_RATES = "Huang et al.'s win rates are by GPT-3.5, and read off a plot. Stiennon et al.'s is by people."


def read_curves(log: Path) -> dict[str, list[tuple[float, float]]]:
    """By metric: an update and a value. Neighbours in a long run give their mean."""
    points = defaultdict(list)
    with log.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # a kill may cut a line
                row = json.loads(line)
                for metric in CURVES.keys() & row.keys():
                    points[metric].append((float(row["step"]), float(row[metric])))
    blocks = {metric: in_batches(curve, math.ceil(len(curve) / MOST_POINTS)) for metric, curve in points.items()}
    return {
        metric: [(fmean(step for step, _ in block), fmean(value for _, value in block)) for block in parts]
        for metric, parts in blocks.items()
    }


def histories(models: Sequence[str], preset: str) -> dict[str, Any]:
    """A run's curves go by the last of its models."""
    records = {name: record for name in models if (record := record_of(name))}
    last = {str(record.get("run")): name for name, record in records.items()}
    logs = {name: Path("runs", Path(run).name, "metrics.jsonl") for run, name in last.items()}
    found = {name: read_curves(log) for name, log in logs.items() if log.is_file()}
    presets = [preset, *(record.get("preset") for record in records.values())]
    return {
        "training": {name: {"curves": found[name], "published": records[name].get("published", {})} for name in found},
        "without_logs": [name for name in logs if name not in found],
        "best_snapshots": {
            name: it["step"] for name, it in records.items() if "step" in it and Path(name).name == "best"
        },
        "published": WIN_RATES if "summarize" in presets else {},
    }
