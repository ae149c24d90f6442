"""What the tools' reports share: tables for the terminal, plots, and one self-contained page."""

import base64
import contextlib
import importlib.util
import io
import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import jinja2
import numpy as np
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..engine.files import require_writable
from ..settings.errors import explained, printable, require
from ..text.basics import HIDDEN

Tables = dict[str, list[list[str]]]  # by title; the first row of each is its header
Shown = list[str | Table]  # what a report prints
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 80rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; width: 100%; margin-bottom: 1.5rem; min-width: 36rem; }
th, td { border-bottom: 1px solid #ccc; padding: .4rem .6rem; text-align: left; vertical-align: top; }
p, .text, small { overflow-wrap: anywhere; }
h1 { font-size: 1rem; color: #555; margin-bottom: 0; }
.verdict { font-size: 1.3rem; margin: .3rem 0 1rem; max-width: 60rem; }
thead th, .query { background: #f2f4f7; }
.text { white-space: pre-wrap; unicode-bidi: plaintext; }
th, td { min-width: 7rem; }
td:has(.text) { min-width: 14rem; width: 20rem; }
section { overflow-x: auto; }
small { color: #555; }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)); gap: 1rem; }
img { width: 100%; }
</style>
<h1>{{ title }}</h1>
<p class="verdict">{{ verdict }}</p>
<div class="plots">
{% for title, svg in plots.items() %}<img alt="{{ title }}" src="data:image/svg+xml;base64,{{ svg }}">{% endfor %}
</div>
<p>{{ notes | join(" ") }}</p>
{% for title, rows in tables.items() %}
<h2>{{ title }}</h2>
<section><table>
<thead><tr>{% for cell in rows[0] %}<th>{{ cell }}</th>{% endfor %}</tr></thead>
{% for row in rows[1:] %}<tr><th>{{ row[0] }}</th>{% for cell in row[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table></section>
{% endfor %}
"""


def with_interval(figure: dict[str, Any] | None, style: str) -> str:
    if not figure or figure["mean"] is None:
        return "-"
    interval = "" if figure.get("low") is None else f" ({figure['low']:{style}} to {figure['high']:{style}})"
    return f"{figure['mean']:{style}}{interval}"


class Plots(dict[str, str]):
    """SVG in base64, by title."""

    @contextlib.contextmanager
    def add(self, title: str, x: str, y: str) -> Iterator[Any]:
        import matplotlib  # an extra
        from matplotlib.figure import Figure

        with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "fixed"}):
            figure, svg = Figure((4.8, 3.4), layout="constrained"), io.BytesIO()
            axes = figure.add_subplot(title=title, xlabel=x, ylabel=y)
            yield axes
            count = len(axes.get_legend_handles_labels()[0])
            figure.set_figheight(3.1 + 0.2 * count)
            figure.legend(loc="outside lower center", frameon=False, fontsize="small")
            figure.savefig(svg, format="svg", metadata={"Date": None})
        self[title] = base64.b64encode(svg.getvalue()).decode()


def with_bars(axes: Any, x: Sequence[float], figures: Sequence[dict[str, Any]], **style: Any) -> None:
    mean, low, high = (
        np.array([figure[key] for figure in figures], float) for key in ("mean", "low", "high")
    )  # None is NaN
    axes.errorbar(x, mean, [abs(mean - low), abs(high - mean)], capsize=3, **{"marker": "o"} | style)


def visible(value: Any) -> Any:
    """Control codes and changes of direction are spelt out, so that a page shows all of a text, in its own order."""
    return re.sub(HIDDEN, lambda code: ascii(code[0])[1:-1], value) if isinstance(value, str) else value


def check_outputs(folder: Path, marks: dict[str, bytes], overwrite: bool, source: str, flag: str) -> None:
    """A file is replaced only if it holds its mark, and never if it is the `source` that a flag names."""
    require_writable(folder, "choose another --output_dir")
    for name, mark in marks.items():
        path = folder / name
        require(path.resolve() != Path(source).resolve(), f"{path} is the report; choose another {flag}")
        with explained(f"read {path}", "move it, or change --output_dir"):
            is_ours = not os.path.lexists(path) or (path.is_file() and holds(path, mark))
        require(is_ours, f"{path} already exists, and is no report of ours; move it, or change --output_dir")
        require(overwrite or not path.exists(), f"{path} already exists; change --output_dir, or pass --overwrite")
    require(importlib.util.find_spec("matplotlib"), "the plots need matplotlib; run `pip install matplotlib`")


def holds(path: Path, mark: bytes) -> bool:
    with path.open("rb") as file:
        return any(mark in line for line in file)


@contextlib.contextmanager
def whole_file(path: Path, encoding: str = "utf-8") -> Iterator[IO[str]]:
    """It appears whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        with Path(drafts, path.name).open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            yield file
        Path(drafts, path.name).replace(path)


def write_page(
    title: str, notes: list[str], tables: Tables, plots: dict[str, str], rest: str, report: dict[str, Any], folder: Path
) -> Shown:
    """Write report.json and report.html, and return what to `show`. `rest` is the template of the page's end."""
    template = jinja2.Environment(autoescape=True, finalize=visible).from_string(f"{HEAD}{rest}</html>")
    page = template.render(
        title=title, verdict=report["verdict"], notes=notes, tables=tables, plots=plots, report=report
    )
    for name, text in {"report.json": json.dumps(report, indent=2), "report.html": page}.items():
        with explained(f"write to {folder}", "choose another --output_dir"), whole_file(folder / name) as file:
            file.write(text)
    shown: Shown = [report["verdict"], *notes]
    for name, rows in tables.items():
        for start in range(1, len(rows[0]), 4):  # more columns would not fit a terminal
            header, *body = ([Text(printable(cell)) for cell in (row[0], *row[start : start + 4])] for row in rows)
            shown.append(table := Table(*(Column(cell, overflow="fold") for cell in header), title=name))
            for cells in body:
                table.add_row(*cells)
    return [*shown, f"Saved {folder / 'report.html'} and report.json beside it"]


def show(parts: Shown) -> None:
    """Call it when all is saved, since a closed pipe ends the command."""
    for part in parts:
        if isinstance(part, str):
            print(printable(part))
        else:
            Console().print(part)
