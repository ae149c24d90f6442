"""Rewards other than our own model: classifiers and functions."""

import os
import statistics
from pathlib import Path

import pytest
import torch
from chats import save_sentencepiece
from episodes import always_sample
from support import (
    EOS,
    PAD,
    WORDS,
    close,
    edit_json,
    evaluate,
    load_reward_model,
    open_model,
    ppo,
    run,
    save_classifier,
    series,
    stopped,
    swap_two_ids,
    write_function,
    write_rows,
)
from transformers import BertTokenizer

from lm_human_preference_details.settings.records import FORMAT_VERSION
from lm_human_preference_details.text.comparisons import ItemReader
from lm_human_preference_details.text.cutting import Cuts


def text_ids(sample):
    return open_model().codec.tokenizer.encode(sample["query"] + sample["response"], split_special_tokens=True)


@pytest.mark.parametrize("kind", ["distilbert", "gpt2"])
@pytest.mark.parametrize(("label", "index"), [("good", 2), ("0", 0)])
def test_a_classifier_gives_its_labels_log_odds(kind, label, index):
    model = save_classifier("classifier", kind, ["BAD", "SO-SO", "GOOD"])
    for sample in run(ppo, f"--rewards.trained_model classifier --rewards.label {label}").samples:
        close(sample["score"], model(torch.tensor([text_ids(sample)])).logits[0].softmax(0)[index].logit())


@pytest.mark.parametrize("flags", ["", "--rewards.label neutral"])
def test_a_classifiers_label_is_never_guessed(refused, flags):
    save_classifier("classifier", "distilbert", ["BAD", "GOOD"])
    refused(ppo, f"--rewards.trained_model classifier {flags}", "labels are ['BAD', 'GOOD']; give --rewards.label")


def test_a_stock_head_whose_pad_is_eos_still_scores_the_closing_eos(monkeypatch):
    model, tokenizer = save_classifier("classifier", "gpt2", ["score"]), open_model().codec.tokenizer
    responses = torch.tensor([tokenizer.encode("12345") + [EOS], [*tokenizer.encode("12"), EOS] + [PAD] * 3] * 8)
    always_sample(monkeypatch, responses)
    for sample in run(ppo, "--rewards.trained_model classifier --task.stop_at_eos --critic.separate").samples:
        ids = torch.tensor([tokenizer.encode(sample["query"] + sample["response"])])
        close(sample["score"], model.score(model.base_model(ids).last_hidden_state[0, -1])[0])


def test_an_encoder_is_no_critic(refused):
    save_classifier("classifier", "distilbert", ["score"])
    refused(ppo, "--rewards.trained_model classifier --critic.separate", "gives no single value at each token")


def test_a_vocabulary_with_two_ids_swapped_is_scored_from_text():
    swap_two_ids("reward")
    codec, model, samples = open_model("reward").codec, load_reward_model("reward"), run(ppo).samples
    assert any(" film" in sample["query"] for sample in samples)
    for sample in samples:
        ids = codec.encode(sample["query"]) + codec.encode(sample["response"])
        close(sample["score"], model(torch.tensor([ids]))[0])


def test_rewarding_one_word_makes_it_more_frequent():
    flags = write_function("return [text.count('film') for text in responses]")
    sizes = "--ppo.total_episodes 1280 --ppo.local_batch_size 64 --print_sample_output_freq 1"
    counts = [row["response"].count("film") for row in run(ppo, f"{flags} {sizes} --rewards.kl_coef 0.001").samples]
    assert statistics.fmean(counts[-64:]) > 1 > 10 * statistics.fmean(counts[:64])


def test_an_edited_function_runs_though_its_file_has_the_same_size_and_date(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    for score in (1, 2):
        flags = write_function(f"return [{score}] * len(responses)")
        os.utime("reward.py", (0, 0))
        assert set(series(run(ppo, flags), "objective/scores")) == {score}


def test_a_function_reads_bare_text_and_may_import_its_neighbours(monkeypatch):
    flags = write_function("import neighbour; return list(map(neighbour.measure, queries, responses))")
    Path("neighbour.py").write_text("measure = lambda query, response: query.count('1') + len(response)")
    responses = torch.tensor([[*open_model().codec.tokenizer.encode("23"), EOS] + [PAD] * 3] * 16)
    always_sample(monkeypatch, responses)
    assert {row["score"] for row in run(ppo, f"{flags} --task.stop_at_eos --task.query_prefix 1").samples} == {2}


def fails(capsys, flags, message):
    status, line = stopped(ppo, flags, capsys)
    assert (status, message in line, Path("models/policy").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [float('nan')] * 16", "reward.py:score returned nan for the response"),
        ("return [1e300] * 16", "returned inf"),
        ("return [1.0]", "returned 1 scores for 16 responses"),
        ("return None", "returned, None, as numbers"),
        ("return {}['word']", "reward.py:score raised KeyError('word') at"),
        ("raise SystemExit(0)", "raised SystemExit(0)"),
        ("pass\nraise SystemExit(0)", "cannot run reward.py"),
        ("return (", "cannot run reward.py"),
        ("pass\ndel score", "has no function score"),
    ],
)
def test_a_faulty_function_stops_the_run(capsys, body, message):
    fails(capsys, write_function(body) + " --task.stop_at_eos", message)  # though the penalty would hide most scores


def test_a_model_that_scores_nan_stops_the_run(capsys):
    edit_json("reward/config.json", reward_model={"format_version": FORMAT_VERSION, "offset": float("nan")})
    fails(capsys, "", "reward gave a score that is NaN")


@pytest.fixture
def encoder():
    """A BERT with one output, whose tokenizer marks the two parts of a pair."""
    model = save_classifier("encoder", "bert", ["score"], intermediate_size=8)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "good", "bad"]
    tokenizer = BertTokenizer({word: index for index, word in enumerate(words)})
    tokenizer.save_pretrained("encoder")
    return lambda *texts: model(**tokenizer(*texts, return_tensors="pt")).logits.item()


def test_an_encoder_with_one_output_reads_a_pair_unless_told_otherwise(encoder, capsys):
    for flags, read in (("", encoder), ("--rewards.pair False", lambda *texts: encoder("".join(texts)))):
        for sample in evaluate(f"--rewards.trained_model encoder {flags}")["samples"]:
            reference = sample["responses"]["references"]
            close(reference["score"], read(sample["query"], reference["text"]))
        assert ("reads a pair" in capsys.readouterr().err) == (not flags)


def test_only_an_encoder_reads_a_pair(refused):
    refused(ppo, "--rewards.pair True", "--rewards.pair is for an encoder")


def test_a_sentencepiece_policy_keeps_the_space_before_its_response(monkeypatch):
    tokenizer = save_sentencepiece("pieces")
    whole, query = tokenizer.encode("The film is good"), tokenizer.encode("The film is")
    write_rows("in.jsonl", [{"query": "The film is"}])
    always_sample(monkeypatch, torch.tensor([whole[len(query) :]] * 16))
    reward = write_function(f"return [q + r == {tokenizer.decode(whole)!r} for q, r in zip(queries, responses)]")
    sample = run(ppo, f"--base_model pieces --task.query_dataset in.jsonl {reward}").samples[0]
    assert (sample["response"], sample["score"]) == (" good", 1)


@pytest.mark.parametrize("response", [" good", ", good", "good"])
def test_a_sentencepiece_response_has_the_ids_of_the_whole_text(response):
    tokenizer, row = save_sentencepiece("pieces"), {"query": "The film is", "responses": [response] * 2, "best": 0}
    item = ItemReader(open_model("pieces").codec, with_eos=False, limit=99).item(row, "line 1", None, Cuts())
    assert item.sequences[0] == tokenizer.encode("The film is" + response)
