"""Supervised fine-tuning."""

import pytest
import torch
from support import (
    EOS,
    close,
    comparisons,
    gradient,
    load_lm,
    open_model,
    read_rows,
    record_gradients,
    run,
    series,
    sft,
    spy,
    write_rows,
)

from lm_human_preference_details.methods import sft as method
from lm_human_preference_details.methods.sft import count_targets, rouge


def naive_loss(lm, rows):
    """Each row alone, with no padding: the mean over every token but the first, up to and with EOS."""
    tokenizer, logprobs = open_model().codec.tokenizer, []
    for row in rows:
        ids = tokenizer.encode(row["query"]) + tokenizer.encode(row["response"]) + [EOS]
        logprobs.append(lm(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]])
    return -torch.cat(logprobs).mean()


@pytest.mark.parametrize("parts", [1, 2, 22])
def test_each_real_token_weighs_the_same_though_the_pad_is_eos(monkeypatch, parts):
    tokenizer = open_model().codec.tokenizer
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained("base")
    steps, lm = record_gradients(monkeypatch), load_lm()
    result = run(sft, f"--local_batch_size 22 --gradient_accumulation_steps {parts}")
    loss = naive_loss(lm, read_rows("data/train/demonstrations.jsonl"))
    loss.backward()
    close(series(result, "train/loss"), [loss.item()])
    close(steps[0], gradient(lm.parameters()), 1e-5)


def test_every_row_trains_once_an_epoch(monkeypatch):
    batches = spy(monkeypatch, method, "fit_batch")
    result = run(sft, "--epochs 2 --gradient_accumulation_steps 4 --lr 0")
    assert [len(args[1]) for args, _ in batches] == [8, 8, 6] * 2
    first, second = ([row.ids for args, _ in part for row in args[1]] for part in (batches[:3], batches[3:]))
    assert first != second
    assert sorted(first) == sorted(second)
    sizes = [count_targets(args[1]) for args, _ in batches[:3]]
    mean = sum(loss * size for loss, size in zip(series(result, "train/loss"), sizes, strict=False)) / sum(sizes)
    close(mean, naive_loss(load_lm(), read_rows("data/train/demonstrations.jsonl")))  # the short batch's filler is free


def test_an_overfitted_model_repeats_its_references_and_stops():
    rows = [
        {"query": query, "response": text} for query, text in (("the film", " was good"), ("plot", " is very long"))
    ]
    write_rows("few.jsonl", rows * 4)
    result = run(sft, "--dataset few.jsonl --eval_dataset few.jsonl --epochs 60 --local_eval_samples 2")
    assert [row["response"] for row in result.samples] == [" was good", " is very long"]
    assert [result.metrics[-1][f"test/{name}"] for name in ("ended", "rouge1", "rouge2", "rougeL")] == [1] * 4


def test_the_held_out_loss_reads_the_prepared_folders_other_side(held_out):
    last = run(sft, "--save_path saved").metrics[-1]
    close(last["test/loss"], naive_loss(load_lm("saved"), read_rows("data/test/demonstrations.jsonl")))
    assert "test/loss" not in run(sft, "--eval_dataset=").metrics[-1]


def test_a_long_query_keeps_its_end_and_a_long_response_is_whole(capsys):
    write_rows("long.jsonl", [{"prompt": "123456789:", "completion": "1234567890"}] * 8)
    result = run(sft, "--dataset long.jsonl --task.query_length 4 --task.query_prefix < --task.query_suffix >")
    close(result.metrics[0]["train/loss"], naive_loss(load_lm(), [{"query": "<789:>", "response": "1234567890"}]), 1e-6)
    assert "8 row(s) lost the start of their query: long.jsonl line 1, " in capsys.readouterr().out


def test_a_hub_dataset_is_checked_on_its_validation_split(local_hub, capsys):
    rows = [{"query": row["query"], "response": row["responses"][0]} for row in comparisons(11)]
    local_hub(rows[:8], validation=rows[8:])
    run(sft, "--dataset someone/set --eval_dataset someone/set")
    assert "3 demonstrations held out" in capsys.readouterr().out


def test_rouge_example():
    scores = rouge(["the cat sat on the mat"], ["The mat, the cat"])
    close([scores[kind][0] for kind in ("rouge1", "rouge2", "rougeL")], [0.8, 0.5, 0.4])
