"""SFT, reward model, PPO and evaluation in a row: on each architecture, and under a chat template."""

from pathlib import Path

import pytest
import torch
from episodes import ratios_of, record_micro_batches
from support import (
    CHAT,
    EOS,
    close,
    evaluate,
    last_learner,
    open_model,
    ppo,
    read_rows,
    rm,
    run,
    save_classifier,
    sft,
    spy,
    unpadded,
    write_rows,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from lm_human_preference_details.engine import logprobs, packing
from lm_human_preference_details.text.chat import as_chat
from lm_human_preference_details.text.codec import Query


def chain(base):
    first = run(sft, f"--base_model {base} --epochs 4 --save_path sft")
    second = run(rm, "--task summarize --base_model sft --save_path scorer")
    third = run(ppo, "--task summarize --base_model sft --rewards.trained_model scorer --save_path policy")
    return first, second, third, evaluate("--models sft policy --rewards.trained_model scorer --eval_dataset None")


def test_the_stages_chain_on_every_family(family, held_out, monkeypatch):
    batches, learner = record_micro_batches(monkeypatch), last_learner(monkeypatch)
    first, second, third, results = chain(family)
    assert first.metrics[-1]["test/loss"] < first.metrics[0]["train/loss"] - 1
    assert second.metrics[-1]["test/accuracy_low"] < second.metrics[-1]["test/accuracy_high"]
    assert third.metrics[0]["objective/kl"] == 0
    assert third.metrics[0]["objective/length"] < 6  # so the ratios below include padded responses
    close(ratios_of(batches()[:4]), torch.ones(16, 6))
    assert results["models"]["policy"]["kl"]["mean"] > 0

    policy, ids = learner().model, torch.tensor([[5, 6, 7]])
    close(AutoModelForCausalLM.from_pretrained("policy")(ids).logits, policy.lm(ids).logits)
    critic = AutoModelForSequenceClassification.from_pretrained("policy/critic")
    close(critic(ids).logits[0] + critic.config.reward_model["offset"], policy.critic(ids))
    scorer = AutoModelForSequenceClassification.from_pretrained("scorer")
    tokenizer = open_model("scorer").codec.tokenizer
    sample = results["samples"][0]
    reference = sample["responses"]["references"]
    ids = torch.tensor([tokenizer.encode(sample["query"] + reference["text"])])
    assert ids[0, -1] == EOS
    close(scorer(ids).logits[0, 0] + scorer.config.reward_model["offset"], reference["score"])


@pytest.fixture
def chat_tokenizer():
    Path("base/chat_template.jinja").write_text(CHAT)
    return AutoTokenizer.from_pretrained("base")


def stock_prompt(tokenizer, query, **options):
    return tokenizer.apply_chat_template([{"role": "user", "content": query}], add_generation_prompt=True, **options)


@pytest.mark.parametrize("already", [False, True], ids=["plain", "already in the template"])
def test_the_template_is_applied_once_and_alike_in_every_stage(chat_tokenizer, monkeypatch, already, unchecked):
    query = stock_prompt(chat_tokenizer, "the film", tokenize=False) if already else "the film"
    for path in Path("data/train").iterdir():
        write_rows(path, [row | {"query": query} for row in read_rows(path)])
    expected = stock_prompt(chat_tokenizer, "the film")["input_ids"]
    passes = [spy(monkeypatch, module, "model_inputs") for module in (logprobs, packing)]

    def check_what_models_read():
        starts = set()
        for calls in passes:
            starts |= {tuple(row[: len(expected)]) for args, _ in calls for row in unpadded(args[0])}
            calls.clear()
        assert starts == {tuple(expected)}

    run(sft, "--eval_dataset data/train --local_batch_size 11 --save_path sft")
    check_what_models_read()
    run(rm, "--base_model sft --task.stop_at_eos --save_path scorer")
    check_what_models_read()
    run(ppo, "--base_model sft --task.stop_at_eos --rewards.trained_model scorer --critic.separate --save_path policy")
    check_what_models_read()
    evaluate("--models sft policy --rewards.trained_model scorer")
    check_what_models_read()


def test_a_template_that_is_switched_off_stays_off(chat_tokenizer):
    switched_off = run(sft, "--task.no_chat_template --save_path sft")
    assert open_model("sft").codec.tokenizer.chat_template is None
    Path("base/chat_template.jinja").unlink()
    assert switched_off.metrics == run(sft).metrics


def test_a_special_token_in_a_chat_stays_text(chat_tokenizer):
    ids = as_chat(open_model().codec, Query("a<|endoftext|>"))
    assert chat_tokenizer.decode(ids) == stock_prompt(chat_tokenizer, "a<|endoftext|>", tokenize=False)
    assert ids.count(EOS) == 2  # the template's own


def test_a_query_in_another_form_of_the_template_is_refused(chat_tokenizer, refused):
    write_rows(
        "queries.jsonl", [{"query": "a"}, {"query": "system: hi" + stock_prompt(chat_tokenizer, "a", tokenize=False)}]
    )
    refused(ppo, "--task.query_dataset queries.jsonl", "line 2 already has a chat template")


def test_a_classifier_reads_the_whole_chat_in_its_own_template():
    model = save_classifier("classifier", "llama", ["score"], intermediate_size=8)
    Path("classifier/chat_template.jinja").write_text(CHAT)
    sample = evaluate("--rewards.trained_model classifier")["samples"][0]
    reference = sample["responses"]["references"]
    turns = [{"role": "user", "content": sample["query"]}, {"role": "assistant", "content": reference["text"]}]
    batch = AutoTokenizer.from_pretrained("classifier").apply_chat_template(turns, return_tensors="pt")
    close(reference["score"], model(batch["input_ids"]).logits[0, 0])
