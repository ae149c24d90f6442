"""Plot the runs in runs/: each metric's mean over the seeds with a band for their range, and score against KL.

    python benchmark/experiments/plot.py full_method fixed_beta --output runs/curves.png

Runs of one --exp_name make one curve. Of those with the same seed that logged a plotted metric, the latest counts.
A run of a published preset is drawn and printed beside the published figures.
"""

import argparse
import importlib.util
import json
import math
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the clone need not be installed

from benchmark.experiments.benchmark import refuse
from lm_human_preference_details.settings.errors import printable
from lm_human_preference_details.settings.origins import flatten

SCORE, KL = "objective/scores", "objective/kl"
MARK = "Curves of lm-human-preference-details"  # in each picture, so that no other is replaced
USUAL = [[SCORE, KL, "objective/kl_coef", "objective/ended", "objective/variety"], ["train/loss", "test/accuracy"]]
PER_RUN = {"seed", "save_path", "rewards.trained_model", "base_model", "resume", "overwrite", "track", "run", "id"}
Series = dict[int, float]  # by update


class LoggedRun(NamedTuple):
    folder: Path
    flags: dict[str, Any]
    metrics: dict[str, Series]
    published: dict[str, dict[str, list[float]]] = {}  # by source and metric: the last value, and any range over seeds


# ---- The curves


def smooth(series: Series, window: int) -> Series:
    """Each value becomes the mean of itself and those just before it, up to `window` in all."""
    values = list(series.values())
    return {step: fmean(values[max(index + 1 - window, 0) : index + 1]) for index, step in enumerate(series)}


def band(runs: list[LoggedRun], metric: str, window: int) -> dict[int, tuple[float, float, float]]:
    """The lowest, the mean and the highest at each update, over the seeds that got so far."""
    by_step = defaultdict(list)
    for run in runs:
        for step, value in smooth(run.metrics.get(metric, {}), window).items():
            by_step[step].append(value)
    return {step: (min(values), fmean(values), max(values)) for step, values in sorted(by_step.items())}


def draw_published(groups: dict[str, list[LoggedRun]], panels: dict[str, Any], window: int) -> list[str]:
    """A dashed line in its curve's colour, and a bar for any range. Returns the sources."""
    sources = []
    for number, (name, runs) in enumerate(groups.items()):
        for source, figures in runs[0].published.items():
            for metric in (metric for metric in figures if metric in panels and metric in runs[0].metrics):
                (value, *seeds), (step, (_, own, _)) = figures[metric], band(runs, metric, window).popitem()
                panels[metric].axhline(value, color=f"C{number % 10}", linestyle="--", linewidth=0.9)
                panels[metric].plot([step] * len(seeds), seeds, "_-", color="black")
                print(printable(f"{name} ends with {metric} at {own:.3g}; about {value:g} in {source}"))
                sources.append(printable(source))
    return list(dict.fromkeys(sources))


def draw(groups: dict[str, list[LoggedRun]], args: argparse.Namespace) -> None:
    import matplotlib  # slow to import, and an extra
    from matplotlib.figure import Figure

    matplotlib.rcParams["text.parse_math"] = False  # a name with a $ stays text
    has_frontier = {SCORE, KL} <= set(args.metrics)
    count = len(args.metrics) + has_frontier
    columns = count if count <= 4 else 3
    rows = math.ceil(count / columns)
    figure = Figure((4 * columns, 3 * rows + 0.3 * math.ceil(len(groups) / columns)), layout="constrained")
    panels = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for axes, metric in zip(panels, args.metrics, strict=False):
        axes.set(title=metric, xlabel="update", yscale="symlog" if metric in args.log else "linear")
    if has_frontier:
        panels[-1].set(title="score against KL", xlabel=KL, xscale="symlog" if KL in args.log else "linear")
    for axis in (axis for axes in panels for axis in (axes.xaxis, axes.yaxis) if axis.get_scale() == "symlog"):
        axis.set_major_formatter("{x:g}")  # its own labels are written as maths
    handles = []
    for number, runs in enumerate(groups.values()):
        color = f"C{number % 10}"
        style: Any = {"color": color, "linestyle": ("-", "--", ":")[number // 10 % 3], "linewidth": 1.4}
        handles += panels[0].plot([], [], **style)
        bands = {metric: band(runs, metric, args.smooth) for metric in args.metrics}
        for axes, points in zip(panels, bands.values(), strict=False):
            low, mean, high = ([point[part] for point in points.values()] for part in range(3))
            axes.plot(list(points), mean, marker="o" if len(points) == 1 else "", **style)
            axes.fill_between(list(points), low, high, color=color, alpha=0.15, linewidth=0)
        if has_frontier:  # the mean's path, and a dot where each seed ends
            steps = sorted(bands[KL].keys() & bands[SCORE].keys())
            panels[-1].plot(*([bands[metric][step][1] for step in steps] for metric in (KL, SCORE)), **style)
            for run in runs:
                ends = (list(smooth(run.metrics.get(name, {}), args.smooth).values())[-1:] for name in (KL, SCORE))
                panels[-1].plot(*ends, "o", color=color, markeredgecolor="white", zorder=3)
    labels = [f"{printable(name)} ({len(runs)} seed{'s' if len(runs) > 1 else ''})" for name, runs in groups.items()]
    if sources := draw_published(groups, dict(zip(args.metrics, panels, strict=False)), args.smooth):
        figure.suptitle("\n".join(f"Dashed: {source}" for source in sources), fontsize="small")
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.output.parent) as drafts:
        figure.savefig(draft := Path(drafts, args.output.name), dpi=110, metadata={"Title": MARK})
        draft.replace(args.output)


# ---- Reading the runs


def read_metrics(path: Path) -> dict[str, Series]:
    metrics: dict[str, Series] = defaultdict(dict)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line) if line.strip() else {}
                for name, value in row.items():
                    if not isinstance(value, dict):  # a histogram
                        metrics[name][int(row["step"])] = float(value)
                        if not math.isfinite(float(value)):
                            refuse(f"{path} line {number} has a {name} of {value}; mend it, or leave that run out")
            except (ValueError, LookupError, TypeError, AttributeError):
                if line.endswith("\n"):
                    refuse(f"{path} line {number} is not a step's metrics in JSON; mend it, or leave that run out")
                print(printable(f"Left out line {number} of {path}, which is cut off."))  # by a kill, or still going
    return dict(metrics)


def read_runs(folder: Path, names: list[str]) -> list[LoggedRun]:
    """Oldest first."""
    runs = []
    for path in sorted(folder.glob("*/args.json"), key=lambda path: path.parent.name.rpartition("__")[2]):
        try:
            record = json.loads(path.read_bytes())
            flags = dict(flatten(record | {"origins": {}, "published": {}}))  # which are no settings
            if flags.get("format_version", 1) > 2:
                refuse(f"{path} is in a newer format; upgrade the script")
            flags["seed"], flags["exp_name"] = int(flags["seed"]), str(flags["exp_name"])
            if not names or flags["exp_name"] in names:
                runs.append(
                    LoggedRun(
                        path.parent, flags, read_metrics(path.with_name("metrics.jsonl")), record.get("published", {})
                    )
                )
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            refuse(f"cannot read the run {path.parent} ({error!r:.200}); mend it, or move it out of {folder}")
    return runs


def group_runs(runs: list[LoggedRun], names: list[str]) -> dict[str, list[LoggedRun]]:
    by_name: dict[str, dict[int, LoggedRun]] = {name: {} for name in names}
    for run in runs:
        seeds = by_name.setdefault(run.flags["exp_name"], {})
        if earlier := seeds.get(run.flags["seed"]):
            print(printable(f"Left out {earlier.folder}, for the later {run.folder}."))
        seeds[run.flags["seed"]] = run
    groups = {name: [seeds[seed] for seed in sorted(seeds)] for name, seeds in by_name.items()}
    for name, group in groups.items():
        if not group:
            refuse(f"no run named {name} has these metrics; check its --exp_name, --runs and --metrics")
        first = group[0].flags
        differing = {flag for run in group for flag in first if run.flags.get(flag) != first[flag]} - PER_RUN
        if differing:
            print(printable(f"The seeds of {name} differ in {', '.join(sorted(differing))}."))
        if len({max(run.metrics["step"]) for run in group}) > 1:
            print(printable(f"The seeds of {name} differ in length, so its curve ends on fewer of them."))
    return groups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    vars(parser)["error"] = lambda message: refuse(f"{message}; see --help")
    parser.add_argument("names", nargs="*", help="the --exp_name of each curve; without any, all")
    parser.add_argument("--runs", type=Path, default="runs", help="the folder that holds the runs (default: runs)")
    parser.add_argument("--metrics", nargs="+", help="a panel for each; by default the main ones, of PPO if it ran")
    parser.add_argument("--log", nargs="+", default=[], help="metrics whose axis is logarithmic beyond ±1")
    parser.add_argument("--smooth", type=int, default=1, help="average each curve over so many updates (default: 1)")
    parser.add_argument("--output", type=Path, default="runs/curves.png", help="a .png, .svg or .pdf (%(default)s)")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier plot in that file")
    args = parser.parse_args()
    for is_wrong, message in [
        (args.smooth < 1, f"--smooth is {args.smooth}; give at least 1"),
        (
            args.output.suffix.lower() not in (".png", ".svg", ".pdf"),
            "unknown format; end --output in .png, .svg, .pdf",
        ),
        (
            args.output.is_file() and MARK.encode() not in args.output.read_bytes(),
            f"{args.output} exists, and is no plot of this script's; change --output",
        ),
        (args.output.exists() and not args.overwrite, f"{args.output} exists; change --output, or pass --overwrite"),
        (not importlib.util.find_spec("matplotlib"), "the plots need matplotlib; run `pip install matplotlib`"),
    ]:
        if is_wrong:
            refuse(message)
    runs = read_runs(args.runs, args.names)
    known = {name for run in runs for name in run.metrics}
    usual = ([name for name in names if name in known] for names in USUAL)
    args.metrics = list(dict.fromkeys(args.metrics or next(filter(None, usual), [])))
    if not known or not args.metrics:
        refuse(f"{args.runs} holds no such run with metrics; check the names and --runs")
    for name in args.metrics:
        if name not in known:
            refuse(f"no run has the metric {name}; choose from docs/running.md")
    if stray := set(args.log) - set(args.metrics):
        refuse(f"--log {min(stray)} is not plotted; add it to --metrics")
    groups = group_runs([run for run in runs if run.metrics.keys() & set(args.metrics)], args.names)
    try:
        draw(groups, args)
    except OSError as error:
        refuse(f"cannot write {args.output} ({error}); choose another --output")
    print(printable(f"Saved {args.output}"))


if __name__ == "__main__":
    main()
