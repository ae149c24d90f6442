"""benchmark/experiments/plot.py."""

import json
import random
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from support import call, close, edit_json, ppo, rm, run, spy, write_rows

from benchmark.experiments import plot


def write_run(name, seed, scores, time=1, **flags):
    folder = Path("runs", f"{name}__{seed}__{time}")
    rows = ({"step": n, plot.SCORE: score, plot.KL: 10 * score} for n, score in enumerate(scores, 1))
    write_rows(folder / "metrics.jsonl", rows)
    (folder / "args.json").write_text(json.dumps({"exp_name": name, "seed": seed, **flags}))
    return folder / "metrics.jsonl"


@pytest.fixture
def draw(monkeypatch):
    saves = spy(monkeypatch, Figure, "savefig")

    def figure(flags=""):
        call(plot, f"--overwrite {flags}")
        return saves[-1][0][0]

    return figure


def lines(axes):
    return [line.get_xydata().tolist() for line in axes.lines if len(line.get_xydata())]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_the_curves_the_bands_and_score_against_kl(draw):
    write_run("a", 1, [0, 1])
    write_run("a", 2, [2, 7])
    write_run("_$b$", 1, [5, 6])
    figure = draw("a _$b$")
    scores, _, frontier = figure.axes
    assert lines(scores) == [[[1, 1], [2, 4]], [[1, 5], [2, 6]]]
    assert set(map(tuple, scores.collections[0].get_paths()[0].vertices)) == {(1, 0), (1, 2), (2, 1), (2, 7)}
    assert lines(frontier)[:3] == [[[10, 1], [40, 4]], [[10, 1]], [[70, 7]]]
    assert legend(figure) == ["a (2 seeds)", "_$b$ (1 seed)"]
    assert Path("runs/curves.png").read_bytes().startswith(b"\x89PNG")
    assert lines(draw("a --smooth 2").axes[0]) == [[[1, 1], [2, 2.5]]]
    _, kl, frontier = draw(f"--log {plot.KL}").axes
    for axis in (kl.yaxis, frontier.xaxis):
        assert axis.get_scale() == "symlog" and "10" in [label.get_text() for label in axis.get_ticklabels()]


@pytest.mark.parametrize("window", [1, 3, 50])
def test_smoothing_is_a_trailing_mean(window):
    rng = random.Random(window)
    series = {step: rng.random() for step in range(1, 20)}
    recent = ([series[n] for n in series if step - window < n <= step] for step in series)
    close(list(plot.smooth(series, window).values()), [sum(values) / len(values) for values in recent])


def test_real_runs_of_both_stages_under_one_name(draw):
    run(rm, "--exp_name both")
    assert [axes.get_title() for axes in draw().axes] == ["train/loss", "test/accuracy"]
    scores = [row[plot.SCORE] for row in run(ppo, "--exp_name both").metrics]
    assert [y for _, y in lines(draw().axes[0])[0]] == scores
    assert len(lines(draw("--metrics train/loss --output a.svg").axes[0])[0]) == 4


def test_what_is_left_out_or_unlike_is_said(draw, capsys):
    write_run("a", 1, [9, 9, 9])
    write_run("a", 1, [1, 1, 1], time=2, ppo={"lr": 1})
    path = write_run("a", 2, [3, 3, 3], ppo={"lr": 2})
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n")[:-9])
    assert lines(draw().axes[0]) == [[[1, 2], [2, 2], [3, 1]]]
    output = capsys.readouterr().out
    assert all(part in output for part in ("a__1__1, for the later", "line 3", "differ in ppo.lr", "differ in length"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("b", "no such run"),
        ("a b", "no run named b"),
        ("--runs data", "no such run"),
        ("--metrics kl", "no run has the metric kl"),
        ("--log ppo/lr", "not plotted"),
        ("--smooth 0", "at least 1"),
        ("--smooth x", "invalid int"),
        ("--output a.gif", "unknown format"),
        ("--output mine.png", "--overwrite"),
        ("--output other.png --overwrite", "no plot of this script's"),
        ("--output mine.png/a.png", "cannot write"),
    ],
)
def test_bad_flags(refused, flags, message):
    write_run("a", 1, [1])
    Path("mine.png").write_text(plot.MARK)
    Figure().savefig("other.png")
    refused(plot, flags, message)


def test_damaged_runs(refused):
    path = write_run("a", 1, [1])
    for text in ("step,score", '{"step": 1, "a": null}', '{"step": 1, "a": "n/a"}', '{"step": 1, "a": NaN}'):
        path.write_text(f"{text}\n")
        refused(plot, "", "metrics.jsonl line 1")
    path.write_text('{"step": "1", "a": "0.5"}')
    assert plot.read_metrics(path)["a"] == {1: 0.5}
    edit_json(path.with_name("args.json"), format_version=3)
    refused(plot, "", "newer format")
    path.with_name("args.json").write_text("{")
    refused(plot, "", "cannot read the run")
