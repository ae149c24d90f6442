"""What the report says first, and how it draws its models."""

import shutil
from collections import defaultdict
from pathlib import Path

import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from support import call, close, evaluate, ppo, read_rows, sampler, spy, write_function

from lm_human_preference_details.evaluation.report import verdict
from lm_human_preference_details.settings.records import training_record


def page():
    return Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("low", "high", "words"), [(0.51, 0.7, "beats"), (0.3, 0.49, "loses to"), (0.5, 0.7, "cannot be told from")]
)
def test_the_verdict_follows_the_interval_of_the_last_model(low, high, words):
    rates = {"mean": 0.1, "low": 0, "high": 0.2}, {"mean": (low + high) / 2, "low": low, "high": high}
    matches = [
        {"model": name, "against": "a", "judged": 9, "win_rate": rate} for name, rate in zip("bc", rates, strict=True)
    ]
    said = verdict({"models": dict.fromkeys("abc"), "matches": matches, "judge": "j"})
    assert said.startswith(f"c {words} a:") and f"{low:.0%} to {high:.0%}" in said


def test_the_verdict_and_the_plots_come_first_and_a_model_has_one_colour(monkeypatch, held_out):
    call(ppo, "--save_path policy --save_every 1")
    saves = spy(monkeypatch, Figure, "savefig")
    found, record = evaluate("--models policy.snapshots"), training_record(Path("policy.snapshots/best"))
    best = f"policy.snapshots/best (update {record['step']})"
    assert found["verdict"].startswith(best) and f"<th>{best}</th>" in page()
    assert page().index(found["verdict"]) < page().index("<img") <= page().rindex("<img") < page().index("<table")
    colours = defaultdict(set)
    for (figure, *_), _ in saves:
        for handle, label in zip(*figure.axes[0].get_legend_handles_labels(), strict=True):
            mark = handle.lines[0] if hasattr(handle, "lines") else handle
            colour = mark.get_color() if hasattr(mark, "get_color") else mark.get_facecolor()[0]
            colours[label.partition(" against")[0]].add(to_hex(colour))
    assert [len(some) for some in colours.values()] == [1] * 5
    assert len(set.union(*colours.values())) == 5
    logged = [(row["step"], row["objective/kl"]) for row in read_rows(f"runs/{record['run']}/metrics.jsonl")]
    close(found["training"]["policy.snapshots/best"]["curves"]["objective/kl"], logged)
    assert 'alt="In training: KL"' in page()


def test_a_model_without_its_log_is_still_compared():
    call(ppo, "--save_path policy")
    shutil.rmtree("runs")
    assert evaluate("--models base policy")["training"] == {}
    assert "runs/ has no log of policy" in page()


def test_only_a_models_verdicts_are_called_model_labelled():
    evaluate()
    assert "model-labelled" in page()
    evaluate(function := write_function("return list(map(len, responses))"))
    call(sampler, f"{function} --keep best")
    assert "model-labelled" not in page() + Path("drawn/samples.jsonl").read_text()
