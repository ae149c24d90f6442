"""The report: its tables, its plots and its page."""

import base64
import contextlib
import io
import itertools
import json
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import torch
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lm_human_preference_details.evaluation.measures import LENGTH_EDGES
from lm_human_preference_details.train_policy_accelerate import explained, printable

MEASURES = {  # the label, and how to print a value
    "score": ("score", ".2f"),
    "gain": ("gain in score, in deviations", "+.2f"),
    "kl": ("KL from the base, nats", ".2f"),
    "tokens": ("tokens", ".1f"),
    "characters": ("characters", ".0f"),
    "ended": ("ended with EOS", ".1%"),
    "distinct_word_pairs": ("distinct word pairs", ".3f"),
    "rouge1": ("ROUGE-1", ".3f"),
    "rouge2": ("ROUGE-2", ".3f"),
    "rougeL": ("ROUGE-L", ".3f"),
}
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Held-out comparison</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 80rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; width: 100%; table-layout: fixed; margin-bottom: 1.5rem; min-width: 36rem; }
th, td { border-bottom: 1px solid #ccc; padding: .4rem .6rem; text-align: left; vertical-align: top; }
th, td, p { overflow-wrap: anywhere; }
thead th, .query { background: #f2f4f7; }
.text { white-space: pre-wrap; unicode-bidi: plaintext; }
section { overflow-x: auto; }
small { color: #555; }
img { width: 38rem; max-width: 100%; }
</style>
<h1>Held-out comparison</h1>
<p>{{ report.samples | length }} queries. Brackets and error bars give 95% intervals.
{% if report.matches %}Verdicts are model-labelled, by {{ report.judge }}.{% endif %}</p>
{% for title, rows in tables.items() %}
<h2>{{ title }}</h2>
<section><table>
<thead><tr>{% for cell in rows[0] %}<th>{{ cell }}</th>{% endfor %}</tr></thead>
{% for row in rows[1:] %}<tr><th>{{ row[0] }}</th>{% for cell in row[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table></section>
{% endfor %}
<h2>Plots</h2>
{% for title, svg in plots.items() %}<img alt="{{ title }}" src="data:image/svg+xml;base64,{{ svg }}">{% endfor %}
<h2>Samples</h2>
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
</html>
"""


def with_interval(figure: dict[str, Any] | None, style: str) -> str:
    if not figure or figure["mean"] is None:
        return "-"
    interval = "" if figure.get("low") is None else f" ({figure['low']:{style}} to {figure['high']:{style}})"
    return f"{figure['mean']:{style}}{interval}"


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
    return {"Figures": [["", *models], *figures], **wins}


def make_plots(report: dict[str, Any]) -> dict[str, str]:
    """SVG in base64, by title."""
    import matplotlib  # an extra
    from matplotlib.figure import Figure

    plots = {}

    @contextlib.contextmanager
    def plot(title: str, x: str, y: str) -> Iterator[Any]:
        with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "fixed"}):
            figure, svg = Figure((6.4, 4.2), layout="constrained"), io.BytesIO()
            axes = figure.add_subplot(title=title, xlabel=x, ylabel=y)
            yield axes
            figure.legend(loc="outside lower center", frameon=False)
            figure.savefig(svg, format="svg", metadata={"Date": None})
        plots[title] = base64.b64encode(svg.getvalue()).decode()

    def short(name: str) -> str:
        return " " + printable(name if len(name) < 36 else f"...{name[-32:]}")  # a leading _ would hide a label

    samples = [sample["responses"] for sample in report["samples"]]
    by_model = {name: [sample[name] for sample in samples if name in sample] for name in report["models"]}
    has_scores = "score" in next(iter(report["models"].values()))
    for measure in ["score"] * has_scores + ["characters"]:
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
                mean, low, high = (
                    torch.tensor([math.nan if rate[key] is None else rate[key] for rate in rates]).numpy()
                    for key in ("mean", "low", "high")
                )
                x = [index + 0.06 * number for index in range(len(rates))]
                label = f"{short(match['model'])} against{short(match['against'])}"
                axes.errorbar(x, mean, [abs(mean - low), abs(high - mean)], fmt="o-", capsize=3, label=label)
    return plots


def visible(value: Any) -> Any:
    """Control codes and changes of direction are spelt out, so that a page shows all of a text, in its own order."""
    hidden = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(hidden, lambda code: ascii(code[0])[1:-1], value) if isinstance(value, str) else value


def publish(report: dict[str, Any], folder: Path) -> None:
    tables = make_tables(report)
    for title, (header, *rows) in tables.items():
        table = Table(*(Column(Text(printable(cell)), overflow="fold") for cell in header), title=title)
        for row in rows:
            table.add_row(*row)
        Console().print(table)
    if report["matches"]:
        print(f"Verdicts are model-labelled, by {printable(report['judge'])}.")
    template = jinja2.Environment(autoescape=True, finalize=visible).from_string(PAGE)
    page = template.render(report=report, tables=tables, plots=make_plots(report))
    with explained(f"write to {folder}", "choose another --output_dir"):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in {"report.json": json.dumps(report, indent=2), "report.html": page}.items():
            with tempfile.TemporaryDirectory(dir=folder) as drafts:
                Path(drafts, name).write_text(text, encoding="utf-8", errors="backslashreplace")
                Path(drafts, name).replace(folder / name)
    print(f"Saved {printable(str(folder / 'report.html'))} and report.json beside it")
