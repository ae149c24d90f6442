"""Whole runs of the reward trainer."""

import pytest
import torch
from support import (
    close,
    comparisons,
    load_reward_model,
    record_gradients,
    rm,
    run,
    series,
    spy,
    write_rows,
)


def test_it_learns_a_toy_preference():
    write_rows("many.jsonl", comparisons(240))
    result = run(rm, "--label_dataset many.jsonl --lr 3e-3 --print_sample_output_freq 100")
    assert result.metrics[-1]["test/accuracy"] == 1
    assert result.metrics[-1]["train/kl"] != 0


def test_one_epoch_at_a_falling_rate(monkeypatch):
    steps, checks = spy(monkeypatch, rm, "train_step"), spy(monkeypatch, rm, "evaluate")
    loaded = spy(monkeypatch, rm, "read_items")
    result = run(rm, "--labels.num_train 20 --lr 1e-3")
    items, trained = loaded[0][1], [item for args, _ in steps for item in args[2]]
    assert trained != items[:20]
    assert sorted(trained) == sorted(items[:20])
    assert checks[0][0][1] == items[20:]  # less than a batch
    assert series(result, "train/lr") == pytest.approx([1e-3, 8e-4, 6e-4, 4e-4, 2e-4])


def test_every_held_out_item_counts_once():
    rows = comparisons(7)
    rows[0]["responses"].append(" the film")  # items may differ in their number of responses
    write_rows("held_out.jsonl", rows)
    last = run(rm, "--eval_dataset held_out.jsonl --no_normalize_after --save_path saved").metrics[-1]
    model, tokenizer = load_reward_model("saved"), rm.open_pretrained("saved", "", False)[1]
    losses, wins = [], []
    for row in rows:
        texts = [rm.encode(tokenizer, row["query"]) + rm.encode(tokenizer, text) for text in row["responses"]]
        scores = torch.cat([model(torch.tensor([ids])) for ids in texts])
        losses.append(-scores.log_softmax(0)[row["best"]].item())
        wins.append(scores.argmax().item() == row["best"])
    close([last["test/loss"], last["test/accuracy"]], [sum(losses) / 7, sum(wins) / 7])


def test_accumulation_leaves_the_gradient_unchanged(monkeypatch):
    steps = record_gradients(monkeypatch, rm)
    run(rm)
    run(rm, "--gradient_accumulation_steps 4")
    close(torch.stack(steps[4:]), torch.stack(steps[:4]))


def test_scores_are_normalised_before_and_after(monkeypatch):
    samples, streams = spy(monkeypatch, rm, "sample"), spy(monkeypatch, rm.QueryStream, "take")
    run(rm, "--local_normalize_samples 9 --print_sample_output_freq 0 --lr 1e-2 --save_path saved")
    assert [len(responses) for _, responses in samples] == [8] * 4  # twice, each rounded up to two batches
    assert not any(weight.requires_grad for args, _ in samples for weight in args[0].parameters())  # the reference
    model = load_reward_model("saved")
    scores = torch.cat([model(torch.cat([streams[n][1][0], samples[n][1]], dim=1)) for n in (2, 3)])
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
