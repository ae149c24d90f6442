"""Whole runs of the reward trainer."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    EOS,
    close,
    comparisons,
    load_reward_model,
    open_model,
    read_rows,
    record_gradients,
    rm,
    run,
    series,
    spy,
    write_rows,
)

from lm_human_preference_details.methods import normalizing
from lm_human_preference_details.methods import reward as method
from lm_human_preference_details.settings.records import load_record, training_record
from lm_human_preference_details.text.comparisons import ItemReader
from lm_human_preference_details.train_reward_accelerate import (
    Item,
    accuracy_interval,
    accuracy_report,
    length_report,
    wilson,
)


@pytest.fixture
def trained_items(monkeypatch):
    steps = spy(monkeypatch, method, "train_step")
    return lambda: [item for (_, micro_batches, *_), _ in steps for batch in micro_batches for item in batch]


def test_it_learns_a_toy_preference():
    write_rows("many.jsonl", comparisons(240))
    result = run(rm, "--label_dataset many.jsonl --lr 3e-3 --print_sample_output_freq 100")
    assert result.metrics[-1]["test/accuracy"] == 1
    assert result.metrics[-1]["train/kl"] != 0


def test_one_epoch_at_a_falling_rate(monkeypatch, trained_items):
    checks = spy(monkeypatch, method, "evaluate")
    result = run(rm, "--labels.num_train 20 --lr 1e-3")
    items = list(ItemReader(open_model().codec, with_eos=False, limit=128).items("data", "--label_dataset", None, None))
    assert trained_items() != items[:20]
    assert sorted(trained_items()) == sorted(items[:20])
    assert list(checks[0][0][1]) == items[20:]  # less than a batch
    assert series(result, "train/lr") == pytest.approx([1e-3, 8e-4, 6e-4, 4e-4, 2e-4])


def test_every_held_out_item_counts_once():
    rows = comparisons(7)
    rows[0]["responses"].append(" the film")  # items may differ in their number of responses
    write_rows("held_out.jsonl", rows)
    last = run(rm, "--eval_dataset held_out.jsonl --no_normalize_after --save_path saved").metrics[-1]
    model, codec = load_reward_model("saved"), open_model("saved").codec
    losses, wins = [], []
    for row in rows:
        texts = [codec.encode(row["query"]) + codec.encode(text) for text in row["responses"]]
        scores = torch.cat([model(torch.tensor([ids])) for ids in texts])
        losses.append(-scores.log_softmax(0)[row["best"]].item())
        wins.append(scores.argmax().item() == row["best"])
    close([last["test/loss"], last["test/accuracy"]], [sum(losses) / 7, sum(wins) / 7])


def test_accumulation_leaves_the_gradient_unchanged(monkeypatch):
    steps = record_gradients(monkeypatch)
    run(rm)
    run(rm, "--gradient_accumulation_steps 4")
    close(torch.stack(steps[4:]), torch.stack(steps[:4]))


def test_scores_are_normalised_before_and_after(monkeypatch):
    samples = spy(monkeypatch, normalizing, "sample")
    run(rm, "--local_normalize_samples 9 --print_sample_output_freq 0 --lr 1e-2 --save_path saved")
    assert [len(drawn.ids) for _, drawn in samples] == [8] * 4  # twice, each rounded up to two batches
    assert not any(weight.requires_grad for args, _ in samples for weight in args[0].parameters())  # the reference
    model = load_reward_model("saved")
    scores = torch.cat([model(torch.cat([prompts, drawn.ids], dim=1)) for (_, prompts, *_), drawn in samples[2:]])
    close(torch.std_mean(scores.detach(), correction=0), [1, 0])


@pytest.mark.parametrize(
    ("flags", "times"),
    [("", 2), ("--no_normalize_before", 1), ("--no_normalize_after", 1), ("--debug_normalize 5", 2)],
)
def test_normalisation_flags(capsys, flags, times):
    run(rm, flags)
    output = capsys.readouterr().out
    assert output.count("Normalised") == times
    assert ("On 5 fresh samples" in output) == ("debug" in flags)


@pytest.mark.parametrize(
    ("label_type", "field", "count"), [("scalar_rating", "score", 1), ("scalar_compare", "difference", 2)]
)
def test_scalar_labels_are_fitted(label_type, field, count):
    rows = [
        {"query": row["query"], "responses": row["responses"][:count], field: 2 * row["best"] - 1}
        for row in comparisons(400)
    ]
    write_rows("scalar.jsonl", rows)
    flags = f"--label_dataset scalar.jsonl --labels.type {label_type} --lr 3e-3 --print_sample_output_freq 100"
    assert run(rm, flags).metrics[-1]["test/loss"] < 0.3  # a constant scores 1


def test_2020_has_no_gain_and_centres_the_references_at_eos(trained_items):
    run(rm, "--task summarize --lr 1e-2 --save_path saved")
    assert {ids[-1] for item in trained_items() for ids in item.sequences} == {EOS}
    assert load_record(Path("saved/config.json"))["reward_model"]["gain"] == 1
    model, tokenizer = load_reward_model("saved"), open_model().codec.tokenizer
    rows = [tokenizer.encode(row["query"] + row["reference"]) + [EOS] for row in read_rows("data/train/queries.jsonl")]
    close(torch.cat([model(torch.tensor([ids])) for ids in rows]).mean(), 0)


def test_the_report_gives_groups_and_the_longer_wins_baseline(capsys):
    pairs = [([" a", " bb"], 1, "x"), ([" a", " bb"], 0, "x"), ([" a   ", "b"], 0, "[y]"), (["aaa", " b"], 0, None)]
    rows = [{"query": "q", "responses": texts, "best": best, "groups": {"batch": name}} for texts, best, name in pairs]
    write_rows("held_out.jsonl", rows)
    last = run(rm, "--eval_dataset held_out.jsonl --transfer_dataset data/train --save_path saved").metrics[-1]
    saved = training_record(Path("saved"))
    groups = saved["held_out"]["groups"]
    assert last["test/longer_wins"] == (1 + 0 + 0.5 + 1) / 4
    assert {name: (row["items"], row["longer_wins"]) for name, row in groups.items()} == {
        "batch: x": (2, 0.5),
        "batch: [y]": (1, 0.5),
    }
    assert groups["batch: x"]["accuracy"] == 0.5  # one pair, labelled both ways
    assert saved["transfer"]["items"] == 22
    assert "batch: [y]" in capsys.readouterr().out


def test_calibration_example():
    hits, confidence = np.array([1, 0, 1, 1, 1.0]), np.array([0.52, 0.58, 0.55, 0.9, 1])
    report = accuracy_report([Item([], 0)] * 5, hits, confidence)
    close([list(row.values()) for row in report["calibration"]], [[3, 0.55, 2 / 3], [2, 0.95, 1]])
    close(report["calibration_error"], (3 * (2 / 3 - 0.55) + 2 * 0.05) / 5)


@pytest.mark.parametrize(("queries", "worth"), [([""] * 100, 100), (range(1, 101), 100), (np.arange(100) // 5 + 1, 20)])
def test_items_that_go_alike_on_one_query_count_as_one(queries, worth):
    report = accuracy_interval([Item([], 0, query=str(query)) for query in queries], np.arange(100) // 50)
    close([report["accuracy_low"], report["accuracy_high"]], wilson(0.5, worth))


def test_length_balanced_example():
    """Two sides of 100 independent pairs."""
    counts = np.array([[n < 80, 1, 0, 0] for n in range(100)] + [[0, 0, n < 30, 1] for n in range(100)])
    report = length_report(counts)
    close([report[name] for name in ("accuracy_chosen_longer", "accuracy_chosen_shorter")], [0.8, 0.3])
    # Wilson's intervals are 0.7112 to 0.8666, and 0.2189 to 0.3959.
    ends = [0.55 - math.hypot(0.0888, 0.0811) / 2, 0.55, 0.55 + math.hypot(0.0666, 0.0959) / 2]
    close([report[f"length_balanced_accuracy{end}"] for end in ("_low", "", "_high")], ends)
    assert "length_balanced_accuracy" not in length_report(counts[:100])


def test_the_length_balanced_interval_covers_the_truth_where_a_querys_pairs_go_alike():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        skill, pairs = rng.uniform(-0.25, 0.25, (60, 1)), rng.integers(1, 20, (60, 2))
        report = length_report(np.stack([rng.binomial(pairs, [0.7, 0.4] + skill), pairs], 2).reshape(60, 4))
        covered += report["length_balanced_accuracy_low"] < 0.55 < report["length_balanced_accuracy_high"]
    assert 0.92 < covered / 400 < 0.98
