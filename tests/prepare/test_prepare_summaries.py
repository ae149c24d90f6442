"""From OpenAI's demonstrations and comparisons to the trainers' files."""

import gzip
import json
import random
from statistics import fmean

import pytest
from support import (
    call,
    convert,
    open_model,
    queries_of,
    read_rows,
    rm_script,
    sentence,
    skipped,
    summary_rows,
    write_rows,
)

from lm_human_preference_details import prepare_data
from lm_human_preference_details.prepare.published import shorten
from lm_human_preference_details.text.codec import Codec
from lm_human_preference_details.text.comparisons import ItemReader
from lm_human_preference_details.text.cutting import Cuts

POST = {"id": "t3_a", "subreddit": "films", "title": "A {title}", "post": "One.\n\nTwo, at length.\nThree."}
HEAD = "SUBREDDIT: r/films\n\nTITLE: A {title}\n\nPOST: "
DEMONSTRATION = POST | {"summary": "Café."}
COMPARISON = summary_rows(1)[0] | {"info": POST}
NEWS = COMPARISON | {"info": {"id": "n", "article": "Rain.", "title": "Rain", "post": None}, "batch": "cnndm0"}


def prepare(source, flags=""):
    return convert(source, f"--tokenizer base {flags}")


def naive_shorten(text, excess):
    while text and excess(text) > 0:
        text = text[: text.rfind("\n")]  # with no newline, that is -1
    return text


def test_a_demonstration_in_the_template():
    query = HEAD + POST["post"] + "\n\nTL;DR:"
    asked = {"query": query} | {name: POST[name] for name in ("id", "subreddit", "title")}
    assert prepare([DEMONSTRATION], "--test_fraction 0") == {
        "train/demonstrations": [asked | {"response": " Café."}],
        "train/queries": [asked | {"reference": " Café."}],
    }


@pytest.mark.parametrize("kept", ["One.\n\nTwo, at length.", "One.\n", "One.", "On", ""])
def test_a_long_post_loses_paragraphs_and_then_characters(kept):
    query = HEAD + kept + "\n\nTL;DR:"
    files = prepare([DEMONSTRATION], f"--test_fraction 0 --query_length {len(open_model().codec.encode(query))}")
    assert queries_of(files, "train") == {query}


@pytest.mark.parametrize("seed", range(5))
def test_shortening_matches_the_naive_loop(seed):
    rng, tokenizer = random.Random(seed), open_model().codec.tokenizer
    text = "".join(sentence(rng) + rng.choices(" \né", [20, seed, 2])[0] for _ in range(30))
    for limit in range(0, 150, 13):

        def excess(part, limit=limit):
            return len(tokenizer.encode(part)) - limit

        assert shorten(text, excess) == naive_shorten(text, excess)


def test_comparisons_keep_their_order_choice_and_groups():
    rows = summary_rows(9)
    rows[0]["summaries"][0]["text"] = "No space. " + "1" * 200
    prepared = prepare(rows, "--test_fraction 0")["train/comparisons"]
    assert [row["best"] for row in prepared] == [row["choice"] for row in rows]
    assert prepared[0]["responses"][0] == " No space. " + "1" * 200
    assert prepared[0]["groups"] == {"batch": "batch3", "split": "valid1", "confidence": "7"}


def test_groups_survive_a_table_with_gaps():
    rows = [row | {"batch": float("nan"), "split": "valid1 ", "extra": {"confidence": 7.0}} for row in summary_rows(2)]
    assert prepare(rows, "--test_fraction 0")["train/comparisons"][0]["groups"] == {
        "split": "valid1",
        "confidence": "7",
    }


def test_the_reference_is_the_authors_summary_or_else_the_most_chosen(capsys):
    def row(post, winner, loser, policy="model"):
        summaries = [{"text": winner, "policy": "model"}, {"text": loser, "policy": policy}]
        return COMPARISON | {"info": POST | {"id": post, "post": post}, "summaries": summaries, "choice": 0}

    rows = [row("a", "1", "2"), row("a", "3", "1"), row("a", "3", "2"), row("b", "4", "5", "ref"), row("c", "", "6")]
    files = prepare(rows, "--test_fraction 0")
    assert [row.get("reference") for row in files["train/queries"]] == [" 3", " 5", None]
    output = capsys.readouterr().out
    for origin in ("a reference that the source gives", "their preferred answer as reference", "no reference"):
        assert f"1 judged queries have {origin}" in output


@pytest.mark.parametrize("seed", range(3))
def test_no_post_is_on_both_sides_even_across_files(seed):
    rows, flags = summary_rows(400), f"--seed {seed} --test_fraction 0.25"
    reposts = [row | {"info": row["info"] | {"id": f"again {n}"}} for n, row in enumerate(rows[:100])]
    files = prepare(rows + reposts, flags)
    assert len(files["train/comparisons"]) + len(files["test/comparisons"]) == 500
    assert len(files["test/queries"]) / 200 == pytest.approx(0.25, abs=0.08)
    assert not queries_of(files, "train") & queries_of(files, "test")
    demonstrations = prepare([row["info"] | {"summary": "a"} for row in rows[::4]], flags)
    assert queries_of(demonstrations, "train") <= queries_of(files, "train")
    assert queries_of(demonstrations, "test") <= queries_of(files, "test")


def test_the_sources_split_is_kept_and_news_is_set_apart():
    rows = [row | {"split": "train"} for row in summary_rows(8)]
    rows[1]["split"] = "valid2"  # and so its post's other row is held out too
    files = prepare([*rows, NEWS])
    assert [len(files[f"{side}/comparisons"]) for side in ("train", "test", "news")] == [6, 2, 1]
    assert queries_of(files, "news") == {"Article:\nRain.\n\nTL;DR:\n"}


def test_a_folder_and_a_hub_dataset_give_their_three_splits(local_hub):
    rows = [row["info"] | {"summary": "a"} for row in summary_rows(12)[::2]]
    local_hub(rows[:3], validation=rows[3:5], test=rows[5:])
    for name, part in {"train": rows[:3], "valid": rows[3:5], "test": rows[5:]}.items():
        write_rows(f"posts/{name}.jsonl", part)
    files = prepare("posts")
    assert [len(files[f"{side}/queries"]) for side in ("train", "valid", "test")] == [3, 2, 1]
    assert prepare("someone/posts") == files


LINE = json.dumps(DEMONSTRATION, ensure_ascii=False)


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(LINE.encode()),
        f"\r\n{LINE}\r\n".encode("utf-16"),
        LINE.encode("cp1252"),
        json.dumps([DEMONSTRATION], indent=2).encode("utf-8-sig"),
        json.dumps(DEMONSTRATION | {"subreddit": "r/films", "summary": "  Café.\n"}).encode(),
    ],
    ids=["gzip", "UTF-16 and CRLF", "Windows-1252", "array with a BOM", "r/ and spaces"],
)
def test_a_saved_form_reads_like_the_clean_file(data):
    assert prepare(data, "--test_fraction 0") == prepare([DEMONSTRATION], "--test_fraction 0")


def test_rows_that_cannot_be_used_are_listed():
    rows = [{"a": 1}, DEMONSTRATION | {"title": None}, COMPARISON | {"choice": 2}, COMPARISON | {"summaries": []}, NEWS]
    files = prepare([COMPARISON, *rows], "--test_fraction 0 --article_length 9")
    assert len(files["train/comparisons"]) == 1
    assert skipped() == [
        "line 2: no `post`",
        "line 3: no `title`",
        "line 4: a `choice` that is not 0 or 1",
        "line 5: not two `summaries`",
        "line 6: a template that is too long even with an empty text (raise --article_length)",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--query_length 9", "even with an empty text (raise --query_length)"),
        ("--test_fraction 0.999", "every query drew the test side"),
        ("--min_gap 2", "--min_gap has no use"),
        ("--tokenizer ./absent", "check --tokenizer"),
    ],
)
def test_bad_input(refused, flags, message):
    write_rows("in.jsonl", [DEMONSTRATION, COMPARISON])
    refused(prepare_data, f"in.jsonl --output_dir out --tokenizer base {flags}", message)


@pytest.mark.parametrize(
    ("name", "count", "longer_wins"), [("batch13.jsonl.gz", 1097, 0.709), ("batch0_cnndm.jsonl.gz", 437, 0.670)]
)
def test_the_real_comparisons(public_data, gpt2, name, count, longer_wins):
    call(prepare_data, f"{public_data / 'summarize_from_feedback' / name} --output_dir out --query_length 400")
    sides = [read_rows(f"out/{side}/comparisons.jsonl") for side in ("train", "test")]
    rows = sides[0] + sides[1]
    assert len(rows) == count
    assert not {row["query"] for row in sides[0]} & {row["query"] for row in sides[1]}
    assert all(row["query"].rstrip().endswith("\n\nTL;DR:") for row in rows)
    assert max(len(gpt2.encode(row["query"])) for row in rows) <= (400 if name == "batch13.jsonl.gz" else 1919)
    reader = ItemReader(Codec(gpt2), with_eos=False, limit=4096)
    items = [reader.item(row, "", None, Cuts()) for row in rows]
    assert fmean(rm_script.longer_wins(item.lengths, item.label) for item in items) == pytest.approx(
        longer_wins, abs=5e-4
    )
