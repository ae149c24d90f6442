"""Text that is too long is cut where it matters least, and counted."""

import random

import pytest
from support import CHAT, EOS, edit_json, open_model, ppo, run, save_classifier, spy, write_rows
from text.reading import read_demonstrations, read_items

from lm_human_preference_details.methods.reward_models import ScoringModel
from lm_human_preference_details.text.cutting import cut_to_fit


def read_texts(rows, **settings):
    write_rows("long.jsonl", rows)
    model = open_model()
    return [list(map(model.codec.decode, item.sequences)) for item in read_items("long.jsonl", model, **settings)]


def test_a_pair_keeps_the_end_of_its_prompt_and_where_its_answers_differ(capsys):
    row = {"query": "1" * 50 + "234?", "responses": ["5" * 200 + end * 200 for end in "67"], "best": 0}
    texts = read_texts([row], limit=17, with_eos=True)
    assert texts == [["1111234?55666666<|endoftext|>", "1111234?55777777<|endoftext|>"]]
    assert capsys.readouterr().out == "1 row(s) were cut to 17 tokens: long.jsonl line 1\n"


def test_responses_that_cutting_makes_identical_are_reported(capsys):
    late = {"query": "1", "responses": ["2", "3" * 200 + "4", "3" * 200 + "5"], "best": 1}
    read_texts([{"query": "1", "responses": ["2", "2"], "best": 0}, late])
    assert capsys.readouterr().out.splitlines() == [
        "1 row(s) have responses that were identical already: long.jsonl line 1",
        "1 row(s) were cut to 128 tokens: long.jsonl line 2",
        "1 row(s) have responses that cutting made identical (raise --max_length): long.jsonl line 2",
    ]


@pytest.mark.parametrize("seed", range(3))
def test_cutting_never_merges_a_pair_and_wastes_no_room(seed):
    rng = random.Random(seed)
    for _ in range(500):
        query, shared, *ends = ([rng.randrange(3) for _ in range(rng.randrange(20))] for _ in range(4))
        pair, room = [shared + end for end in ends], rng.randint(4, 50)
        kept, parts = cut_to_fit(query, pair, room)
        assert len(kept) + max(map(len, parts)) == min(room, len(query) + max(map(len, pair)))
        assert query[len(query) - len(kept) :] == kept and len(kept) >= min(len(query), room // 2)
        assert (parts[0] == parts[1]) == (pair[0] == pair[1])
        assert all(
            bytes(part) in bytes(whole) and bool(part) == bool(whole) for part, whole in zip(parts, pair, strict=True)
        )


def test_the_chat_template_survives_a_cut():
    edit_json("base/tokenizer_config.json", chat_template=CHAT)
    (texts,) = read_texts([{"query": "1" * 200 + "?", "responses": ["2", "3"], "best": 0}])
    assert texts[0].startswith("<|endoftext|>user:\n111") and texts[0].endswith("1?\n<|endoftext|>assistant:\n2\n")
    assert 128 - 30 < len(open_model().codec.tokenizer.encode(texts[0])) <= 128


def test_a_demonstration_that_is_cut_does_not_teach_stopping(capsys):
    write_rows("long.jsonl", [{"query": "123456?", "response": "7" * 20}] * 8)
    ids = read_demonstrations("--dataset long.jsonl --max_length 8")[0].ids
    assert (open_model().codec.decode(ids), EOS in ids) == ("456?7777", False)
    assert "8 row(s) lost the end of their response, and its EOS, at 8 tokens" in capsys.readouterr().out


def test_text_that_outgrows_the_rewards_context_is_cut_and_counted(monkeypatch, capsys):
    save_classifier("judge", "gpt2", ["score"], n_positions=14)
    edit_json("judge/tokenizer.json", normalizer={"type": "Replace", "pattern": {"String": "1"}, "content": "222"})
    write_rows("ones.jsonl", [{"query": "11111111"}])
    scored = spy(monkeypatch, ScoringModel, "score")
    run(ppo, "--rewards.trained_model judge --task.query_dataset ones.jsonl")
    assert max(len(ids) for (_, rows), _ in scored for ids, _ in rows) == 14
    assert "32 texts were shortened to fit the reward's tokens" in capsys.readouterr().out
