"""The report: its tables, its plots and its page."""

import itertools
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..settings.errors import printable
from .measures import LENGTH_EDGES
from .pages import Plots, with_bars, with_interval, write_page

MEASURES = {  # the label, and how to print a value
    "score": ("score", ".2f"),
    "gain": ("gain in score, in deviations", "+.2f"),
    "judge_score": ("the judge's score", ".2f"),
    "kl": ("KL from the base, nats", ".2f"),
    "tokens": ("tokens", ".1f"),
    "characters": ("characters", ".0f"),
    "ended": ("ended with EOS", ".1%"),
    "distinct_word_pairs": ("distinct word pairs", ".3f"),
    "rouge1": ("ROUGE-1", ".3f"),
    "rouge2": ("ROUGE-2", ".3f"),
    "rougeL": ("ROUGE-L", ".3f"),
}
PAGE = """<h2>Samples</h2>
{% if report.samples[200:] %}<p>The first 200 queries; report.json holds all.</p>{% endif %}
{% for sample in report.samples[:200] %}
<section><table>
<tr><td class="query" colspan="{{ sample.responses | length }}"><div class="text">{{ sample.query }}</div></td></tr>
<tr>{% for name, response in sample.responses.items() %}<td><small><b>{{ name }}</b>
{% if "score" in response %} · score {{ "%.2f" | format(response.score) }}{% endif %}
{% if response.ended is false %} · no EOS{% endif %}</small>
<div class="text">{{ response.text }}</div></td>{% endfor %}</tr>
</table></section>
{% endfor %}
"""


def length_labels() -> list[str]:
    ratios = [f"{math.exp(edge):.2f}" for edge in LENGTH_EDGES]
    return [f"under {ratios[0]}", *map(" to ".join, itertools.pairwise(ratios)), f"over {ratios[-1]}"]


def make_tables(report: dict[str, Any]) -> dict[str, list[list[str]]]:
    """The same tables go to the terminal and to the page. The first row of each is its header."""
    models, matches = report["models"], report["matches"]
    figures = [
        [label, *(with_interval(model.get(name), style) for model in models.values())]
        for name, (label, style) in MEASURES.items()
        if any(name in model for model in models.values())
    ]
    rows = defaultdict(list)
    for match in matches:
        rows[""].append(f"{match['model']} against {match['against']}")
        labels = ["all", *(f"length ratio {label}" for label in length_labels())]
        for label, part in zip(labels, [match, *match["by_length"]], strict=True):
            rows[label].append(f"{with_interval(part['win_rate'], '.0%')}, n = {part['judged']}")
        rows["unreadable, and left out"].append(str(match["unreadable"]))
        rows["changed with the order"].append(str(match["order_dependent"]))
    wins = {"Win rates": [[label, *cells] for label, cells in rows.items()]} if matches else {}
    tables = {"Figures": [["", *models], *figures], **wins}
    if best := report.get("best_of"):
        names = [name for name in MEASURES if name in best[0]]
        cells = ([str(row["n"]), *(with_interval(row[name], ".2f") for name in names)] for row in best)
        tables["Best of n, whose KL is a bound"] = [["n", *(MEASURES[name][0] for name in names)], *cells]
    return tables


def frontiers(report: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """G9: the figures of the models that have a KL, by line. A run's snapshots share one, which starts at the base."""
    base = [row | {"kl": {"mean": 0}} for name, row in report["models"].items() if name == report.get("base")]
    lines = {report["base"]: base} if base else {}
    for name, figures in report["models"].items():
        if "kl" in figures and Path(name).parent.suffix == ".snapshots" and Path(name).name.isdigit():
            lines.setdefault(str(Path(name).parent), [*base]).append(figures)
        elif "kl" in figures:
            lines[name] = [figures]
    lines |= {"best of n (KL at most)": report["best_of"]} if report.get("best_of") else {}
    return lines if len(lines) > len(base) else {}


def make_plots(report: dict[str, Any]) -> dict[str, str]:
    """SVG in base64, by title."""
    plots = Plots()
    plot = plots.add

    def short(name: str) -> str:
        return " " + printable(name if len(name) < 36 else f"...{name[-32:]}")  # a leading _ would hide a label

    samples = [sample["responses"] for sample in report["samples"]]
    by_model = {name: [sample[name] for sample in samples if name in sample] for name in report["models"]}
    has_scores = "score" in next(iter(report["models"].values()))
    lines = frontiers(report)
    for measure in (name for name in MEASURES if "score" in name and lines and name in next(iter(lines.values()))[0]):
        label = MEASURES[measure][0]
        with plot(f"{label.capitalize()} against KL", MEASURES["kl"][0], label) as axes:
            for name, line in lines.items():
                with_bars(axes, [row["kl"]["mean"] for row in line], [row[measure] for row in line], short(name))
    for measure in ("score", "characters") if has_scores else ("characters",):
        with plot(f"Spread of {measure}", measure, "share of responses at or below") as axes:
            for name, rows in by_model.items():
                axes.ecdf([row[measure] for row in rows], label=short(name))
    if has_scores:
        with plot("Score by length", "characters", "score") as axes:
            for name, rows in by_model.items():
                points = [(row["characters"], row["score"]) for row in rows[:500]]
                axes.scatter(*zip(*points, strict=True), s=10, alpha=0.6, label=short(name))
    if report["matches"]:
        with plot("Win rate by length", "characters / the opponent's", "win rate") as axes:
            axes.axhline(0.5, color="grey", linestyle=":")
            axes.set(xticks=range(len(length_labels())), xticklabels=length_labels(), ylim=(-0.02, 1.02))
            for number, match in enumerate(report["matches"]):
                rates = [part["win_rate"] for part in match["by_length"]]
                label = f"{short(match['model'])} against{short(match['against'])}"
                with_bars(axes, [index + 0.06 * number for index in range(len(rates))], rates, label)
    return plots


def publish(report: dict[str, Any], folder: Path) -> None:
    notes = [f"{len(report['samples'])} queries. Brackets and error bars give 95% intervals."]
    if "data" in report:
        notes += [f"Data: {report['data']}. Reward: {report['reward'] or 'none'}."]
        notes += [f"Responses are sampled at temperature {report['temperature']}. The KL is from {report['base']}."]
    notes += [f"Verdicts are model-labelled, by {report['judge']}."] if report["matches"] else []
    notes += [f"The judge refused {report['refused']} request(s)."] if report.get("refused") else []
    write_page("Held-out comparison", notes, make_tables(report), make_plots(report), PAGE, report, folder)
