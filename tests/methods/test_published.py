"""A run of a published preset can be read against its paper."""

from pathlib import Path

import pytest
from matplotlib.figure import Figure
from support import call, close, evaluate, ppo, ppo_script, rm, rm_script, run, sft, spy

from benchmark.experiments import plot
from lm_human_preference_details.methods import rollouts

SENTIMENT = "--task sentiment --task.start_text= --task.end_text="


@pytest.mark.parametrize(
    ("trainers", "flags", "metric", "value"),
    [
        ((ppo, ppo_script), SENTIMENT, "objective/scores", 1.8),
        ((rm, rm_script), f"{SENTIMENT} --labels.num_train 8", "train/loss", 1.23),
        ((rm, rm_script), "--task summarize", "test/accuracy", 0.69),
        ((sft,), "--task summarize --gradient_accumulation_steps 1", "test/rougeL", 0.247),
    ],
)
def test_the_published_figure_is_printed_and_plotted(trainers, flags, metric, value, held_out, capsys, monkeypatch):
    saves = spy(monkeypatch, Figure, "savefig")
    for seed, trainer in enumerate(trainers):
        own = run(trainer, f"{flags} --exp_name try{seed}").metrics[-1][metric]
        printed = capsys.readouterr().out
        assert f"{metric}: {own:.3g} here, and about {value}" in printed and "read off a plot" in printed
        call(plot, f"try{seed} --metrics {metric} --overwrite")
        figure = saves[-1][0][0]
        assert [value] * 2 in [list(line.get_ydata()) for line in figure.axes[0].lines]
        assert "read off a plot" in figure.get_suptitle()


def test_its_record_still_serves_as_a_config_file():
    first = run(ppo, SENTIMENT)
    assert run(ppo, f"--config {first.folder}/args.json").metrics == first.metrics


def test_no_other_run_has_published_figures(capsys):
    run(ppo)
    assert "ublished" not in capsys.readouterr().out


def test_summaries_are_scored_at_the_papers_temperature_and_set_beside_its_win_rates(monkeypatch, held_out):
    samples = spy(monkeypatch, rollouts, "sample")
    flags = "--task summarize --print_sample_output_freq 0"
    cool = run(ppo, f"{flags} --save_path policy").metrics[-1]
    assert [given[3] for given, _ in samples[-2:]] == [0.7, 0.01]
    warm = run(ppo, f"{flags} --eval_temperature None").metrics[-1]
    assert cool["eval/scores"] != warm["eval/scores"]
    close(cool["eval/kl"], warm["eval/kl"])
    evaluate("--models base policy")
    page = Path("out/report.html").read_text()
    assert 'alt="Beside the published win rates"' in page and "read off a plot" in page
