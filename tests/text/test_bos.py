"""Models as they ship: a tokenizer that puts BOS first, and weights in a .bin file."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import (
    CHAT,
    all_trainers,
    call,
    close,
    evaluate,
    open_model,
    ppo,
    read_rows,
    rm,
    run,
    save_model,
    sft,
    spy,
    unpadded,
    write_rows,
)
from text.reading import read_demonstrations, read_items
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from lm_human_preference_details.engine.resuming import fingerprint
from lm_human_preference_details.methods import reward
from lm_human_preference_details.text.chat import Prompter
from lm_human_preference_details.text.codec import Codec, Query
from lm_human_preference_details.text.pretraining import TextStream


def as_bin(folder):
    weights = Path(folder, "model.safetensors")
    torch.save(load_file(weights), Path(folder, "pytorch_model.bin"))
    weights.unlink()


@pytest.fixture(params=["opt", "llama"])
def tokenizer(request):
    """Make shipped/. OPT has a vocabulary, merges and a .bin, and its BOS is its EOS. Llama's is a token of its own."""
    folder = Path(save_model("shipped", request.param))
    if request.param == "opt":
        AutoTokenizer.from_pretrained(folder).backend_tokenizer.model.save(str(folder))
        (folder / "tokenizer.json").unlink()
        special = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
        settings = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, **special}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        as_bin(folder)
    else:
        own, lm = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
        own.add_special_tokens({"bos_token": "<s>"})
        own.add_bos_token = True
        lm.resize_token_embeddings(len(own), mean_resizing=False)
        own.save_pretrained(folder), lm.save_pretrained(folder)
    stock = AutoTokenizer.from_pretrained(folder)
    assert stock.encode("the")[0] == stock.bos_token_id
    return stock


def stock_logprobs(ids, temperature=1.0):
    lm, ids = AutoModelForCausalLM.from_pretrained("shipped"), torch.tensor(ids)
    return (lm(ids[None]).logits[0, :-1] / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def test_the_first_sft_loss_is_stocks(tokenizer):
    rows = read_rows("data/train/demonstrations.jsonl")[:8]
    write_rows("eight.jsonl", rows)
    loss = run(sft, "--base_model shipped --dataset eight.jsonl").metrics[0]["train/loss"]
    texts = [tokenizer.encode(row["query"] + row["response"]) + [tokenizer.eos_token_id] for row in rows]
    close(loss, -torch.cat(list(map(stock_logprobs, texts))).mean())


def test_ppos_log_probs_are_stocks_and_cutting_keeps_bos(tokenizer, rollouts):
    flags = "--base_model shipped --rewards.trained_model= --task.query_length 2 --ppo.total_episodes 16"
    samples = run(ppo, flags).samples
    (rollout,) = rollouts()
    rows = zip(samples, unpadded(rollout.prompts), rollout.responses, rollout.logprobs, strict=True)
    for sample, (first, *query), response, logprobs in rows:
        assert (first, tokenizer.decode(query)) == (tokenizer.bos_token_id, sample["query"])
        assert len(query) <= 2
        close(logprobs, stock_logprobs([tokenizer.bos_token_id, *query, *response], 0.7)[-6:])


def test_a_reward_model_is_trained_and_used_on_stocks_ids(tokenizer, monkeypatch):
    judged = spy(monkeypatch, reward, "judge")
    call(rm, "--base_model shipped --save_path scorer --lr 1e-2")
    rows = read_rows("data/train/comparisons.jsonl")
    expected = [[tokenizer.encode(row["query"] + text) for text in row["responses"]] for row in rows]
    assert judged and all(item.sequences in expected for given, _ in judged for item in given[1])

    own, stock = AutoTokenizer.from_pretrained("scorer"), AutoModelForSequenceClassification.from_pretrained("scorer")
    for sample in evaluate("--models shipped --rewards.trained_model scorer --count 3")["samples"]:
        reference = sample["responses"]["references"]
        score = stock(**own(sample["query"] + reference["text"], return_tensors="pt")).logits[0, 0]
        close(reference["score"], score + stock.config.reward_model["offset"])


@pytest.mark.parametrize("script", [sft, rm], ids=["sft", "reward"])
def test_a_row_that_is_cut_keeps_one_bos(tokenizer, script):
    if script is sft:
        rows = [row.ids for row in read_demonstrations("--base_model shipped --max_length 6")]
    else:
        rows = [ids for item in read_items("data", open_model("shipped"), limit=6) for ids in item.sequences]
    assert max(map(len, rows)) == 6
    assert all(row[0] == tokenizer.bos_token_id != row[1] for row in rows)


@pytest.mark.parametrize("start", ["{{ bos_token }}", "a"])
def test_a_chat_template_alone_decides(tokenizer, start):
    tokenizer.chat_template = start + CHAT
    stock = tokenizer.apply_chat_template([{"role": "user", "content": "the film"}], add_generation_prompt=True)
    assert Prompter(Codec(tokenizer))(Query("the film")) == stock.input_ids


def test_a_query_that_starts_with_bos_gets_no_second(tokenizer):
    ids, prompter = tokenizer.encode("the film"), Prompter(Codec(tokenizer))
    assert prompter.from_ids(ids) == prompter.from_ids(ids[1:]) == ids


def test_each_block_of_the_pretraining_mix_starts_with_bos(tokenizer):
    stream = TextStream("data", config="", codec=Codec(tokenizer), length=7, seed=1)
    blocks = torch.tensor(stream.take(20, rank=0, ranks=1))
    assert blocks.shape == (20, 7)
    assert set(blocks[:, 0].tolist()) == {tokenizer.bos_token_id}
    assert tokenizer.bos_token_id not in blocks[:, 1]


def test_what_is_saved_goes_on_reading_bos(tokenizer):
    call(ppo, "--base_model shipped --rewards.trained_model= --critic.separate --ema_decay 0.5 --save_path out")
    for name in ("out", "out/ema", "out/critic"):
        saved = open_model(name)
        assert saved.config.reads_bos
        assert Prompter(saved.codec)(Query("the")) == tokenizer.encode("the")


@all_trainers
def test_bin_weights_train_as_safetensors_do(script):
    as_bin(shutil.copytree("base", "old"))
    assert run(script, "--base_model old").metrics == run(script).metrics


def test_a_bin_file_is_known_by_its_contents():
    as_bin("base")
    before = fingerprint("base")
    torch.save({}, "base/pytorch_model.bin")
    assert fingerprint("base") != before


class Marker:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_bin_file_runs_no_code(refused):
    as_bin("base")
    torch.save({"weight": Marker()}, "base/pytorch_model.bin")
    refused(sft, "", "cannot load the weights of base")
