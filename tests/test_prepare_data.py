"""From a table of ratings to comparisons and queries."""

import random
from pathlib import Path

import pytest
from support import call, read_rows, sentence, snapshot

from lm_human_preference_details import prepare_data

CLEAN = '1\t2.5\tA café, "quoted"; fine\n2\t-1.5\tDull film\n3\t0.25\tSo so\n'
RATINGS = {'A café, "quoted"; fine': 2.5, "Dull film": -1.5, "So so": 0.25}
QUOTED = '"A café, ""quoted""; fine"'


def check_prepared(ratings, flags=""):
    """Pairs follow the ratings, no text is lost, and nothing is on both sides."""
    call(prepare_data, f"--output_dir out {flags}")
    texts, queries = {}, {}
    for side in ("train", "test"):
        pairs, rows = read_rows(f"out/{side}/comparisons.jsonl"), read_rows(f"out/{side}/queries.jsonl")
        for pair in pairs:
            assert ratings[pair["responses"][pair["best"]]] - ratings[pair["responses"][1 - pair["best"]]] > 0.999
        assert 0.3 < sum(pair["best"] for pair in pairs) / len(pairs) < 0.7
        texts[side] = {text for pair in pairs for text in pair["responses"]}
        queries[side] = {row["query"] for row in rows}
        assert len(rows) == len(texts[side])
    assert texts["train"] | texts["test"] == ratings.keys()
    assert not texts["train"] & texts["test"]
    assert not queries["train"] & queries["test"]
    return len(texts["test"]) / len(ratings)


@pytest.mark.parametrize("seed", range(3))
def test_texts_are_split_before_they_are_paired(seed):
    rng = random.Random(seed)
    ratings = {sentence(rng): rng.randint(-8, 8) / 2 for _ in range(500)}
    Path("in.tsv").write_text("".join(f"{rating}\t{text}\n" for text, rating in ratings.items()))
    held_out = check_prepared(ratings, f"in.tsv --seed {seed} --test_fraction 0.3 --query_words 2")
    assert held_out == pytest.approx(0.3, abs=0.03)


def test_the_real_ratings(movie_ratings):
    ratings = prepare_data.read_ratings(movie_ratings)
    assert ratings.keys() == {line.split("\t")[2].strip() for line in movie_ratings.read_text().splitlines()}
    assert check_prepared(ratings, str(movie_ratings)) == pytest.approx(0.1, abs=0.01)


def test_no_test_fraction_keeps_the_order(capsys):
    Path("in.tsv").write_text(CLEAN + "4\t0.75\tSo so\n", encoding="utf-8")
    call(prepare_data, "in.tsv --output_dir out --test_fraction 0 --query_words 1 --min_gap 4")
    rows = read_rows("out/train/queries.jsonl")
    assert [row["query"] + row["reference"] for row in rows] == list(RATINGS)
    assert [row["query"] for row in rows] == ["A", "Dull", "So"]
    assert not Path("out/test").exists()
    output = capsys.readouterr().out
    assert "1 repeats were merged" in output
    assert "2 comparisons; 1 texts have no partner" in output


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}").encode("utf-16"),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}").encode("cp1252"),
        CLEAN.replace("\n", "\r\n\t\t\r\n").encode(),
        f"My ratings\n\nID\t Rating \tTEXT\n{CLEAN}".encode(),
        f"text,score\n{QUOTED},2.5\nDull film\t,-1.5\nSo so,.25".encode(),
        f"rating;text\n2,5;{QUOTED}\n\N{MINUS SIGN}1,5;Dull film\n0,25;So so\n".encode(),
    ],
    ids=["clean", "BOM", "UTF-16", "Windows-1252", "CRLF and empty rows", "title", "CSV", "decimal commas"],
)
def test_a_saved_form_reads_like_the_clean_file(data):
    Path("in.txt").write_bytes(data)
    assert prepare_data.read_ratings(Path("in.txt")) == RATINGS


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (None, "", "there is no file"),
        ("", "", "is empty"),
        ("rating,text\n", "", "is empty below its header"),
        ("Just some prose.\n", "", "unknown layout"),
        (CLEAN + "4\tgood\tA film\n", "", "line 4 has 'good' for a rating"),
        (CLEAN + "4\t1\n", "", "line 4 has too few cells"),
        ("rating,text\n1,Good, very\n", "", "line 2 has too many cells"),
        (CLEAN, "--min_gap 9", "lower --min_gap"),
        (CLEAN, "--test_fraction 1", "--test_fraction is 1"),
        (CLEAN, "--output_dir data", "data already exists"),
        (CLEAN, "--output_dir base --overwrite", "base already exists and holds"),
    ],
)
def test_bad_input(refused, text, flags, message):
    if text is not None:
        Path("in.tsv").write_text(text, encoding="utf-8")
    refused(prepare_data, f"in.tsv --output_dir out {flags}", message)


def test_overwrite_gives_what_a_fresh_run_gives():
    Path("in.tsv").write_text(CLEAN, encoding="utf-8")
    for flags in ("--output_dir data --overwrite", "--output_dir fresh"):
        call(prepare_data, f"in.tsv --test_fraction 0 {flags}")
    assert sorted(map(str, snapshot("data").values())) == sorted(map(str, snapshot("fresh").values()))
