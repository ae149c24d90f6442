"""Print, in Markdown, whether some policies' score curves lie in the band of others'. A star marks a mean outside it.

    python benchmark/experiments/within_band.py --band models/zero_curves/plain_fp32/? \\
        --models models/zero_curves/zero?_fp32/1

The last column is the largest gap, at any one update, from the first run of the band.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

ROUNDING = 0.001  # a run that repeats one at the band's edge is not outside it


def read_scores(model: Path) -> list[float]:
    run = json.loads((model / "training.json").read_bytes())["run"]
    lines = Path("runs", run, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["objective/scores"] for line in lines]


def span_means(scores: list[float], span: int) -> list[float]:
    return [fmean(scores[start : start + span]) for start in range(0, len(scores), span)]


def band_table(band: list[list[float]], curves: dict[str, list[float]], span: int) -> list[list[str]]:
    edges = [(min(means), max(means)) for means in zip(*(span_means(scores, span) for scores in band), strict=True)]
    starts = range(0, len(band[0]), span)
    rows = [
        ["Updates", *(f"{start + 1} to {min(start + span, len(band[0]))}" for start in starts), "Largest gap"],
        ["---"] * (len(edges) + 2),
        ["The band", *(f"{low:.2f} to {high:.2f}" for low, high in edges), ""],
    ]
    for name, scores in curves.items():
        gap = max(abs(own - first) for own, first in zip(scores, band[0], strict=True))
        cells = (
            f"{mean:.2f}" + ("" if low - ROUNDING <= mean <= high + ROUNDING else " \\*")
            for mean, (low, high) in zip(span_means(scores, span), edges, strict=True)
        )
        rows.append([name, *cells, f"{gap:.2g}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--band", type=Path, nargs="+", required=True, help="saved policies, one for each seed")
    parser.add_argument("--models", type=Path, nargs="+", required=True, help="those to place, each as NAME/SEED")
    parser.add_argument("--span", type=int, default=10, help="updates in a mean")
    options = parser.parse_args()
    if options.span < 1:
        parser.exit(2, f"error: --span is {options.span}; give a number at least 1\n")
    try:
        curves = {"/".join(model.parts[-2:]): read_scores(model) for model in options.models}
        rows = band_table(list(map(read_scores, options.band)), curves, options.span)
    except (OSError, ValueError, LookupError) as error:
        parser.exit(2, f"error: cannot compare the runs ({error!r:.200}); give policies of one length, trained here\n")
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
