"""runs/<name>/, TensorBoard, wandb and the terminal."""

import contextlib
import itertools
import json
import re
import time
from pathlib import Path

import wandb
from support import both_trainers, dpo, ppo, rm, run, sft, spy, write_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from watching import live_numbers, with_dpo_too

from lm_human_preference_details.engine.logs import RunLog
from lm_human_preference_details.settings.origins import flatten

METRICS = {
    rm: {"train": "loss accuracy lr kl", "test": "accuracy"},
    ppo: {
        "objective": "scores kl kl_coef entropy non_score_reward score_total",
        "ppo/loss": "policy value total policy_avg value_avg",
        "ppo/policy": "entropy approxkl clipfrac entropy_avg approxkl_avg clipfrac_avg",
        "ppo/val": "mean var vpred error clipfrac clipfrac_avg ratio ratio_var ratio_hist advantage advantage_var "
        "num_eos_tokens",
        "ppo": "returns/mean returns/var lr episode",
    },
}
COLUMNS = {rm: ["query", "response", "kl"], ppo: ["query", "response", "kl", "score", "reward"]}


@both_trainers
def test_every_published_metric_reaches_every_log(script, monkeypatch):
    names = {f"{group}/{name}" for group, members in METRICS[script].items() for name in members.split()}
    started, summaries, finish = spy(monkeypatch, wandb, "init"), [], wandb.Run.finish

    def finishing(run, *args, **kwargs):
        summaries.append((run.entity, run.project, run.config["seed"], set(run.summary.keys())))
        finish(run, *args, **kwargs)

    monkeypatch.setattr(wandb.Run, "finish", finishing)
    result = run(script, "--track --wandb_project_name trial --wandb_entity lab --exp_name demo --seed 7")
    wandb.teardown()

    assert re.fullmatch(r"demo__7__\d{10}", result.folder.name)
    assert [row["step"] for row in result.metrics] == list(range(1, len(result.metrics) + 1))
    assert names <= result.metrics[-1].keys()
    assert list(result.samples[0]) == ["step", *COLUMNS[script]]
    record = json.loads((result.folder / "args.json").read_text())
    assert (record["format_version"], record["seed"], "torch" in record["versions"]) == (2, 7, True)
    tags = EventAccumulator(str(result.folder)).Reload().Tags()
    assert names <= {*tags["scalars"], *tags["histograms"]}

    assert len(started) == 1
    assert summaries[0][:3] == ("lab", "trial", 7)
    (stored,) = Path("wandb").glob("offline-run-*/*.wandb")
    settings = {part for name, _ in flatten(record) for part in name.split(".")}
    assert [name for name in names | settings if name.encode() not in stored.read_bytes()] == []
    table = next(stored.parent.rglob("query_responses*.table.json"))
    assert json.loads(table.read_text())["columns"] == COLUMNS[script]


def test_samples_stay_text_even_in_an_ascii_terminal():
    write_rows("odd.jsonl", [{"query": "[/b]\x1b[2Jé"}])
    with open("terminal", "w", encoding="ascii") as terminal, contextlib.redirect_stdout(terminal):
        run(ppo, "--task.query_dataset odd.jsonl --task.query_length 16")
    output = Path("terminal").read_text()
    assert r"[/b]\x1b[2J\xe9" in output
    assert "\x1b[2J" not in output


@with_dpo_too
def test_each_step_logs_what_it_cost(script, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    steps = spy(monkeypatch, RunLog, "trained")
    row, sequences = run(script).rows[-1], steps[-1][0][1]
    phases = ["sample", "score", "train"] if script is ppo else ["train"]
    assert [name for name in row if name.startswith("time/")] == [f"time/{name}" for name in (*phases, "other")]
    seconds = sum(row[f"time/{name}"] for name in phases)
    assert row["speed/episodes_per_second"] == {sft: 6, rm: 4 * 2, ppo: 16, dpo: 4 * 2}[script] / seconds
    assert row["speed/tokens_per_second"] == sum(token >= 0 for ids in sequences for token in ids) / seconds
    assert 0.1 < row["memory/gib"] < 1.05 * row["memory/peak_gib"] < 20


def test_no_tensor_outlives_its_update(monkeypatch):
    counts = live_numbers(monkeypatch, RunLog, "metrics", steps=(3, 20))
    run(ppo, "--ppo.total_episodes 320 --task.query_length 1 --critic.separate")
    assert counts[0] == counts[1] > 0
