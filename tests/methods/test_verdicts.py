"""Ties, split votes, margins, weights, epochs and length, in the reward trainer and in DPO."""

import itertools
import math
import random
from pathlib import Path

import pytest
import torch
from launching import assert_same_weights
from support import (
    call,
    close,
    comparisons,
    convert,
    dpo,
    judged_comparisons,
    record_gradients,
    rm,
    rm_script,
    run,
    series,
    spy,
    stop_after,
    write_rows,
)

from lm_human_preference_details.methods import reward
from lm_human_preference_details.methods.dpo import dpo_loss
from lm_human_preference_details.methods.length_control import fit_length_coef
from lm_human_preference_details.methods.preferences import choice_loss, targets
from lm_human_preference_details.settings.records import training_record
from lm_human_preference_details.text.comparisons import Item, label_rows
from lm_human_preference_details.text.verdicts import Verdict

each_trainer = pytest.mark.parametrize("trainer", [rm, dpo], ids=["reward", "dpo"])
PLAIN_SCALE = "--no_normalize_before --no_normalize_after --print_sample_output_freq 0"
TRUE = {" the film": 1.0, " the plot": 0.0, " the cast": -0.5, " the story": -1.5}


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


@pytest.mark.parametrize("seed", range(5))
def test_the_losses_are_the_naive_ones(seed):
    rng = random.Random(seed)
    first, second, share, margin = rng.gauss(0, 2), rng.gauss(0, 2), rng.random(), rng.random()
    gap = first - second - margin
    naive = -share * math.log(sigmoid(gap)) - (1 - share) * math.log(sigmoid(-gap))
    verdict, turned = Verdict((share, 1 - share), margin=margin), Verdict((1 - share, share), margin=margin)
    scores = torch.tensor([[first, second, -math.inf], [second, first, -math.inf]], requires_grad=True)
    losses = choice_loss(scores, *targets([0, 1], [verdict, turned], 3))
    close(losses, [naive] * 2)
    close(torch.autograd.grad(losses[0], scores)[0][0], [sigmoid(gap) - share, share - sigmoid(gap), 0])
    ratios = torch.tensor([first, second]) * 10
    close(dpo_loss(ratios, torch.ones(2), 0.1, verdict=verdict), naive)
    lead = (first - second) * 10
    squares = share * (lead - 5) ** 2 + (1 - share) * (-lead - 5) ** 2
    close(dpo_loss(ratios, torch.ones(2), 0.1, "ipo", verdict=Verdict(verdict.shares)), squares)


def made_up(kind):
    """Every pair of four responses, labelled so that the best fit is `TRUE`."""
    for one, other in ((one, other) for one in TRUE for other in TRUE if TRUE[one] > TRUE[other]):
        row, gap = {"query": "a", "responses": [one, other]}, TRUE[one] - TRUE[other]
        share = sigmoid(gap)
        if kind == "shares":
            yield row | {"best": 0, "vote_shares": [share, 1 - share]}
        elif kind == "weights":
            yield from (row | {"best": 0, "weight": share}, row | {"best": 1, "weight": 1 - share})
        elif kind == "ties":  # half of a tie's weight goes to each side
            yield from (
                row | {"best": 0, "weight": 2 * share - 1},
                row | {"vote_shares": [1, 1], "weight": 2 - 2 * share},
            )
        else:  # judges who are split evenly once the margin is overcome
            yield row | {"best": 0, "vote_shares": [1, 1], "margin": gap}


@each_trainer
@pytest.mark.parametrize("kind", ["shares", "weights", "ties", "margins"])
def test_known_scores_are_recovered(trainer, kind, monkeypatch):
    write_rows("rows.jsonl", rows := list(made_up(kind)))
    write_rows("pairs.jsonl", [{"query": "a", "responses": [text, " the plot"], "best": 0} for text in TRUE])
    flags = f"--label_dataset rows.jsonl --eval_dataset pairs.jsonl --local_batch_size {len(rows)} --epochs 120"
    flags += " --no_keep_best --no_use_tensorflow_adam --lr 2e-3"
    if trainer is rm:
        checks = spy(monkeypatch, reward, "held_out_report")
        run(rm, f"{flags} {PLAIN_SCALE}")
        gaps = sorted(one - other for _, (one, other) in checks[-1][0][0])
    else:
        gaps = sorted(row["chosen_score"] - row["rejected_score"] for row in run(dpo, f"{flags} --beta 1").samples)
    close(gaps, sorted(TRUE.values()), 0.03)


@each_trainer
def test_a_weight_is_as_many_copies_however_the_batch_is_split(trainer, monkeypatch):
    rows, steps = comparisons(4), record_gradients(monkeypatch)
    write_rows(
        "weighted.jsonl", [row | {"weight": weight} for row, weight in zip(rows, ["3", 0, None, 2], strict=True)]
    )
    write_rows("copies.jsonl", [rows[0]] * 3 + [rows[2]] + [rows[3]] * 2)
    held_out = f"--eval_dataset {{0}}.jsonl --label_dataset {{0}}.jsonl {PLAIN_SCALE * (trainer is rm)}"
    weighted = run(trainer, f"{held_out.format('weighted')} --gradient_accumulation_steps 4 --eps 1")
    copies = run(trainer, f"{held_out.format('copies')} --local_batch_size 6 --eps 1")
    close(*steps)
    close(*([series(result, f"{side}/loss") for side in ("train", "test")] for result in (weighted, copies)))


@each_trainer
def test_ties_count_in_the_loss_and_in_no_accuracy(trainer, held_out):
    write_rows("ties.jsonl", ties := [row | {"best": None, "vote_shares": [1, 1]} for row in held_out])
    write_rows("mixed.jsonl", held_out + ties)
    alone, mixed, tied = (
        run(trainer, f"--eval_dataset {name}").metrics[-1] for name in ("data", "mixed.jsonl", "ties.jsonl")
    )
    assert alone["test/accuracy"] == mixed["test/accuracy"] and "test/accuracy" not in tied
    close(mixed["test/loss"], (alone["test/loss"] + tied["test/loss"]) / 2)


def test_a_prepared_folders_ties_train_where_they_stood(capsys):
    winners = ["tie", "A", "B", "tie", "tie", "A", "tie"]
    convert([{"prompt": f"q{n}", "response_a": "x", "response_b": "y", "winner": it} for n, it in enumerate(winners)])
    assert [row["query"] for _, row in label_rows("out", "--label_dataset")] == [f"q{n}" for n in range(7)]
    call(rm, "--label_dataset out --eval_dataset more")
    call(rm_script, "--label_dataset out --eval_dataset more --overwrite")
    printed = capsys.readouterr().out
    assert "7 train" in printed and "3 train" in printed and "no use for ties" in printed


@pytest.mark.parametrize("trainer", [rm, rm_script], ids=["command", "script"])
def test_the_last_rows_of_a_small_set_train(trainer, monkeypatch):
    write_rows("eleven.jsonl", comparisons(11))
    dealt = spy(monkeypatch, reward if trainer is rm else rm_script, "deal_batches")
    assert len(run(trainer, "--label_dataset eleven.jsonl --eval_dataset more").metrics) == 3
    assert {index for batch in dealt[0][1] for index in batch} == set(range(11))


@each_trainer
def test_the_best_epoch_is_saved_even_across_a_stop(trainer):
    """The held-out labels are the opposite of what is learnt, so the first epoch is best."""
    write_rows("rows.jsonl", judged_comparisons(12))
    write_rows("opposite.jsonl", [row | {"best": 1 - row["best"]} for row in comparisons(12)])
    flags = (
        "--label_dataset rows.jsonl --eval_dataset opposite.jsonl --scheduler constant --lr 2e-4 --local_batch_size 6"
    )
    flags += f" {PLAIN_SCALE * (trainer is rm)} --save_path"
    call(trainer, f"{flags} one")
    stop_after(3, lambda: call(trainer, f"{flags} three --epochs 3"))
    call(trainer, f"{flags} three --epochs 3 --resume")
    call(trainer, f"{flags} last --epochs 3 --no_keep_best")
    assert_same_weights("three", "one")
    one, three, last = (training_record(Path(name)) for name in ("one", "three", "last"))
    assert (three["kept_epoch"], last["kept_epoch"], three.get("held_out")) == (1, 3, one.get("held_out"))
    assert three["last_metrics"]["test/loss"] == last["last_metrics"]["test/loss"] > one["last_metrics"]["test/loss"]


def test_an_epoch_that_was_best_on_other_data_is_forgotten(held_out):
    write_rows("weightless.jsonl", [row | {"weight": 0} for row in held_out])  # whose loss of 0 none could beat
    stop_after(7, lambda: call(rm, "--epochs 2 --eval_dataset weightless.jsonl --save_path out"))
    call(rm, "--epochs 2 --save_path out --resume")
    assert training_record(Path("out"))["kept_epoch"] == 2


@each_trainer
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"weight": "heavy"}, 'line 1 has `weight` "heavy"'),
        ({"weight": math.nan}, "line 1 has `weight` NaN"),
        ({"margin": -1}, "line 1 has `margin` -1"),
        ({"weight": 0}, "every `weight` in rows.jsonl is 0"),
        *(({"vote_shares": odd}, "odd `vote_shares`") for odd in ([1], [0, 0], [2, -1], "1,1")),
    ],
)
def test_odd_verdicts_are_refused(refused, trainer, columns, message):
    write_rows("rows.jsonl", [row | columns for row in comparisons(8)])
    refused(trainer, "--label_dataset rows.jsonl", message)


@pytest.mark.parametrize(
    ("trainer", "flags", "message"),
    [
        (dpo, "--loss ipo", "no use for a `margin`"),
        (rm, "--labels.type scalar_compare", "need a choice"),
        (rm_script, "", "lmhp-reward"),
    ],
)
def test_a_margin_that_would_be_ignored_is_refused(refused, trainer, flags, message):
    write_rows("rows.jsonl", [row | {"margin": 1, "difference": 1} for row in comparisons(8)])
    refused(trainer, f"--label_dataset rows.jsonl {flags}", message)


def with_a_taste_for_length():
    """Each of two words at each of two lengths. Judges add 0.8 × log length to a word's `TRUE` score."""
    answers = {word + " and" * count: TRUE[word] for word in (" the film", " the plot") for count in (0, 6)}
    for pair in itertools.combinations(answers, 2):
        one, other = (answers[text] + 0.8 * math.log(1 + len(text.strip())) for text in pair)
        yield {
            "query": "a",
            "responses": pair,
            "best": int(other > one),
            "vote_shares": [sigmoid(one - other), sigmoid(other - one)],
        }


def test_the_length_coefficient_is_the_best_on_a_grid():
    rng = random.Random(0)
    rows = [([rng.randrange(200) for _ in range(rng.randint(2, 4))], rng.random()) for _ in range(60)]
    items = [
        Item([], lengths.index(max(lengths)) * (n % 2), tuple(lengths), verdict=Verdict(weight=weight))
        for n, (lengths, weight) in enumerate(rows)
    ]

    def likelihood(coef):
        chances = ((1 + it.lengths[it.label]) ** coef / sum((1 + one) ** coef for one in it.lengths) for it in items)
        return sum(weight * math.log(chance) for (_, weight), chance in zip(rows, chances, strict=True))

    close(fit_length_coef(items), max((n / 200 for n in range(-600, 600)), key=likelihood), 5e-3)
    assert fit_length_coef([Item([], 0, (5, 5))]) == 0


def test_the_control_leaves_the_taste_for_length_out_of_the_score(monkeypatch):
    write_rows("rows.jsonl", with_a_taste_for_length())
    flags = f"--label_dataset rows.jsonl --eval_dataset rows.jsonl --local_batch_size 6 --epochs 120 {PLAIN_SCALE}"
    checks, gaps = spy(monkeypatch, reward, "held_out_report"), {}
    for control in ("", "--control_length"):
        run(rm, f"{flags} --no_keep_best --no_use_tensorflow_adam --lr 2e-3 {control}")
        gaps[control] = sorted(abs(one - other) for _, (one, other) in checks[-1][0][0])
    taste = 0.8 * math.log(33 / 9)
    close(gaps[""], sorted([taste, taste, 1, 1, 1 + taste, taste - 1]), 0.05)
    close(gaps["--control_length"], [0, 0, 1, 1, 1, 1], 0.2)
