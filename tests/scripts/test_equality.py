"""From one seed, a minimal file and its full trainer give the same samples, losses and weights."""

import dataclasses
import re
import shutil

import pytest
import torch
from forks import GRPO_FILE, PPO_FILE, PPO_FLAGS, REWARD_FILE, REWARD_FLAGS, fork, train
from support import (
    CHAT,
    close,
    load_reward_model,
    make_likely,
    open_model,
    ppo,
    random_ids,
    read_rows,
    rm,
    spy,
    weights_of,
    write_function,
)
from transformers import AutoTokenizer

from lm_human_preference_details.minimal import grpo as short_grpo
from lm_human_preference_details.minimal import ppo as short_ppo
from lm_human_preference_details.minimal import reward as short_rm

# Every detail acts: a large eps parts the Adams, both clips bite, and the KL coefficient moves fast.
BUSY = "--ppo.nminibatches 2 --ppo.eps 1e-3 --ppo.cliprange_value 0.01 --ppo.gamma 0.9 --rewards.adaptive_kl.horizon 16"
BUSY += " --task.truncate_token 13 --task.truncate_after 2 --task.query_length 3"


@pytest.fixture
def full_stops():
    make_likely(*ppo.encode(open_model()[1], "."))


def assert_same_ppo(monkeypatch, flags, short=short_ppo, full=ppo):
    samples = [spy(monkeypatch, script, "sample") for script in (short, full)]
    folders = [
        train(script, f"{PPO_FLAGS} {flags} --save_path {name}") for name, script in (("short", short), ("full", full))
    ]
    ours, theirs = ([row for _, responses in calls for row in ppo.unpadded(responses)] for calls in samples)
    assert ours == theirs and len(ours) >= 48
    own_rows, rows = (read_rows(folder / "metrics.jsonl") for folder in folders)
    for own, other in zip(own_rows, rows, strict=True):
        close(list(own.values()), [other[name] for name in own], 2e-4)
    torch.testing.assert_close(weights_of("short"), weights_of("full"), atol=1e-4, rtol=0)
    return rows


def assert_same_reward(monkeypatch, capsys, flags="", short=short_rm, full=rm):
    samples = [spy(monkeypatch, script, "sample") for script in (short, full)]
    capsys.readouterr()
    train(short, f"{REWARD_FLAGS} {flags} --save_path scorer")
    printed = capsys.readouterr().out
    rows = read_rows(train(full, f"{REWARD_FLAGS} {flags} --save_path full_scorer") / "metrics.jsonl")
    ours, theirs = (torch.cat([ids[:, -6:] for _, ids in calls if len(ids) == 8]) for calls in samples)
    assert torch.equal(ours, theirs) and len(ours) == 32
    close([float(loss) for loss in re.findall(r"loss (.*)", printed)], [row["train/loss"] for row in rows], 2e-4)
    assert f"accuracy: {rows[-1]['test/accuracy']:.1%}" in printed
    ids = random_ids([3, 9, 6])  # scores, since the full trainer folds its offset into the weights
    close(load_reward_model("scorer")(ids), load_reward_model("full_scorer")(ids), 1e-3)
    for name, weight in weights_of("scorer").items():
        if weight.ndim == 2:
            close(weight, weights_of("full_scorer")[name][: len(weight)], 2e-4)


def test_ppo_is_the_same_with_every_detail_at_work(monkeypatch, full_stops):
    first, *_ = assert_same_ppo(monkeypatch, BUSY)
    assert all(0 < first[name] < 1 for name in ("objective/ended", "ppo/policy/clipfrac_avg", "ppo/val/clipfrac_avg"))


def test_both_stages_are_the_same_on_each_architecture(monkeypatch, capsys, family):
    assert_same_reward(monkeypatch, capsys, f"--base_model {family}")
    assert_same_ppo(monkeypatch, f"--base_model {family} --rewards.trained_model scorer --ppo.eps 1e-3")


@pytest.mark.parametrize("form", [{"chat_template": CHAT}, {"bos_token": "<|endoftext|>"}], ids=["chat", "BOS"])
def test_both_stages_read_a_query_in_the_models_own_form(monkeypatch, capsys, held_out, form):
    tokenizer = AutoTokenizer.from_pretrained("base", **form)
    tokenizer.add_bos_token = "bos_token" in form
    tokenizer.save_pretrained("base")
    assert_same_reward(monkeypatch, capsys)
    shutil.rmtree("data/test")  # or the full trainer would sample on it too
    assert_same_ppo(monkeypatch, "--rewards.trained_model scorer --ppo.eps 1e-3")


@pytest.mark.parametrize(
    "flags",
    [
        "--ppo.gradient_accumulation_steps 4 --ppo.no_whiten_rewards --seed 2 --task.no_keep_end",
        "--ppo.local_batch_size 80 --ppo.total_episodes 81 --rewards.adaptive_kl.target None --task.temperature 1.3",
        "--task.penalty_reward_value None --rewards.trained_model= --rewards.function reward.py:score",
    ],
)
def test_ppo_is_the_same_under_other_flags(monkeypatch, full_stops, flags):
    write_function("return [len(query) / 5 - len(response) / 9 for query, response in zip(queries, responses)]")
    assert_same_ppo(monkeypatch, f"{BUSY} {flags}")


def test_ppo_is_the_same_for_a_reward_model_that_reads_eos(monkeypatch):
    train(rm, f"{REWARD_FLAGS} --task.stop_at_eos --save_path scorer")
    assert_same_ppo(monkeypatch, "--rewards.trained_model scorer --ppo.eps 1e-3")


# A detail: the text that carries it out in the minimal file and in the full one, and what is left without it.
PPO_DETAILS = {
    "A6 temperature": [
        ("output.logits / self.temperature", "output.logits"),
        ("x, weight, tokens, temperature", "x, weight, tokens, 1"),
    ],
    "A8 no dropout": [
        ("model.to(device).eval()", "model.to(device).train()"),
        ("    dropout: float | None = 0  #", "    dropout: float | None = None  #"),
    ],
    "A14 zero values": [("nn.init.zeros_(self.value_head.weight)", "pass")] * 2,
    "A15 truncation": [
        ("reward(queries, cut)", "reward(queries, rows)"),
        ("responses.masked_fill(past_the_end, PAD)", "responses"),
    ],
    "A16 penalty": [
        ("penalty_reward_value is None:", "temperature:"),
        ("penalty_reward_value is not None:", "temperature < 0:"),
    ],
    "A18 kept mean": [(" + earned.mean()", ""), ("keep_mean=True", "keep_mean=False")],
    "A21 policy clip": [(f"ratio.clamp(1 - cliprange, 1 + {high})", "ratio") for high in ("cliprange", "high")],
    "A22 value clip": [("values.clamp(old_values - cliprange, old_values + cliprange)", "values")] * 2,
    "A24 adaptive KL": [("error * episodes / horizon", "0")] * 2,
    "A25 falling rate": [(" * (1 - update / updates)", ""), ('"linear": 1 - progress', '"linear": 1')],
    "A27 Adam": [(" / math.sqrt(1 - 0.999**self.steps)", ""), ("if args.use_tensorflow_adam:", "if False:")],
}
REWARD_DETAILS = {
    "A9 head": [("nn.init.normal_(self.head.weight, std=", "dict(std=")] * 2,
    "A12 falling rate": [(" * (1 - step / len(batches))", ""), PPO_DETAILS["A25 falling rate"][1]],
    "A13 deviation": [
        ("/ model.gain, correction=0)", "/ model.gain)"),
        ("std_mean(scores, correction=0)", "std_mean(scores)"),
    ],
    "A27 Adam": [(" / math.sqrt(1 - 0.999 ** (step + 1))", ""), PPO_DETAILS["A27 Adam"][1]],
}
either_side = pytest.mark.parametrize("side", ["short", "full"])


def without(edits, side, short, full):
    return {side: fork(short, edits[0]) if side == "short" else fork(full.__file__, edits[1])}


@either_side
@pytest.mark.parametrize("detail", PPO_DETAILS)
def test_ppo_differs_without_a_detail(monkeypatch, full_stops, detail, side):
    edited = without(PPO_DETAILS[detail], side, PPO_FILE, ppo)
    with pytest.raises(AssertionError):
        assert_same_ppo(monkeypatch, BUSY, **edited)


@either_side
@pytest.mark.parametrize("detail", REWARD_DETAILS)
def test_the_reward_model_differs_without_a_detail(monkeypatch, capsys, detail, side):
    edited = without(REWARD_DETAILS[detail], side, REWARD_FILE, rm)
    with pytest.raises(AssertionError):
        assert_same_reward(monkeypatch, capsys, **edited)


# Responses end at different slots, the clip bites, and the KL counts.
GROUPS = "--task.stop_at_eos --task.query_length 3 --ppo.nminibatches 2 --ppo.eps 1e-3 --ppo.cliprange 0.05"
GROUPS += " --rewards.kl_coef 0.5 --ppo.advantage"
GROUP_DETAILS = {
    "grpo": [
        ("scores.std(1, keepdim=True)", "scores.std(1, keepdim=True, correction=0)"),
        ("torch.expm1(-kl) + kl", "kl.square() / 2"),
        ("((losses * real).sum(1) / real.sum(1)).mean()", "losses[real].mean()"),
    ],
    "rloo": [("scores - beta * kl", "scores"), ("moved.sum(1), advantages", "moved.mean(1), advantages")],
}


@pytest.mark.parametrize("method", GROUP_DETAILS)
def test_a_group_method_is_the_same_with_every_detail_at_work(monkeypatch, early_ends, method):
    first, *_ = assert_same_ppo(monkeypatch, f"{GROUPS} {method}", short_grpo)
    assert all(0 < first[name] < 1 for name in ("objective/ended", "ppo/policy/clipfrac_avg"))


@pytest.mark.parametrize("method", GROUP_DETAILS)
def test_a_group_method_is_the_same_by_default_and_with_a_function_of_columns(monkeypatch, method):
    reward = write_function(
        "return [len(q + a) * len(r) / 99 for q, r, a in zip(queries, responses, reference)]", "reference"
    )
    assert_same_ppo(monkeypatch, f"--ppo.advantage {method} --ppo.noptepochs 1 --ppo.eps 1e-3 {reward}", short_grpo)


def test_grpo_is_the_same_on_each_architecture(monkeypatch, family):
    reward = write_function("return [len(text) / 9 for text in responses]")
    assert_same_ppo(monkeypatch, f"--base_model {family} --ppo.advantage grpo --ppo.eps 1e-3 {reward}", short_grpo)


@pytest.mark.parametrize(("method", "edit"), [(name, edit) for name, edits in GROUP_DETAILS.items() for edit in edits])
def test_a_group_method_differs_without_a_detail(monkeypatch, early_ends, method, edit):
    edited = fork(GRPO_FILE, edit)
    with pytest.raises(AssertionError):
        assert_same_ppo(monkeypatch, f"{GROUPS} {method}", edited)


@pytest.mark.parametrize(("short", "full"), [(short_ppo, ppo), (short_rm, rm)], ids=["policy", "reward"])
def test_the_flags_and_their_defaults_are_the_full_trainers(short, full):
    own, all_flags = (dict(ppo.flatten(dataclasses.asdict(script.Args()))) for script in (short, full))
    assert own.items() <= all_flags.items()
