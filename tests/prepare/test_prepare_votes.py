"""Ties, split votes, margins and weights reach the trainers' files."""

from pathlib import Path

import pytest
from support import convert

PAIR = {"prompt": "Why is that so?", "response_a": "x", "response_b": "y"}
DECIDED = PAIR | {"prompt": "And why this?"}


def outcomes(files):
    rows = [*files["train/comparisons"], *files.get("train/ties", [])]
    return [(row.get("best"), row.get("vote_shares")) for row in rows if row["query"] == PAIR["prompt"]]


@pytest.mark.parametrize(
    ("column", "value", "clear", "expected"),
    [
        ("winner", "tie", "A", (None, [0.5, 0.5])),
        ("winner", "B", "A", (1, None)),
        ("ballots", ["A", "B", "B", "B"], ["A", "A"], (1, [0.25, 0.75])),
        ("ballots", ["A", "A", "A", "tie"], ["A", "A"], (0, [0.875, 0.125])),
        ("ballots", ["A", "B"], ["A", "A"], (None, [0.5, 0.5])),
        ("ballots", ["A", "tie", "tie", "tie"], ["A", "A"], (None, [0.625, 0.375])),
        ("votes", [4, 1], [2, 0], (0, [0.8, 0.2])),
        ("votes", [4, -1], [2, 0], (0, None)),
        ("scores", [3, 3], [2, 1], (None, [0.5, 0.5])),
        ("scores", [3, 4], [2, 1], (1, None)),
    ],
)
def test_votes_become_shares(column, value, clear, expected):
    kind = f"--verdict_column {column} --verdict_kind {column}"
    files = convert([PAIR | {column: value}, DECIDED | {column: clear}], f"--test_fraction 0 {kind}")
    assert outcomes(files) == [expected]
    assert len(files["train/demonstrations"]) == 1 + (expected[0] is not None)


@pytest.mark.parametrize(("third", "expected"), [("tie", (None, [0.5, 0.5])), ("A", (1, [0.333333, 0.666667]))])
def test_merged_rows_keep_their_shares_whichever_answer_came_first(third, expected):
    turned = PAIR | {"response_a": "y", "response_b": "x"}
    rows = [PAIR | {"winner": "A"}, PAIR | {"winner": "B"}, turned | {"winner": third}, DECIDED | {"winner": "A"}]
    assert outcomes(convert(rows, "--test_fraction 0 --combine majority")) == [expected]


def test_naming_the_worst_of_three_makes_no_tie():
    files = convert([PAIR | {"response_c": "z", "worst": "B"}], "--test_fraction 0 --verdict_column worst")
    assert outcomes(files) == [(0, None), (1, None)]


def test_prepared_files_can_be_prepared_again():
    first = convert([PAIR | {"votes": votes} for votes in ([3, 1], [2, 2])])
    Path("out").rename("first")
    assert outcomes(convert("first")) == outcomes(first) == [(0, [0.75, 0.25]), (None, [0.5, 0.5])]


def test_a_tables_margins_and_weights_become_numbers(capsys):
    rows = convert(b"prompt;chosen;rejected;Weight;MARGIN\nWhy?;x;y;0,5;\nHow?;x;y;2;1\nWho?;x;y;1,200;\n")[
        "train/comparisons"
    ]
    assert [(row["weight"], row.get("margin")) for row in rows] == [(0.5, None), (2, 1), ("1,200", None)]
    assert "3 row(s) have `weight`" in capsys.readouterr().out


def test_the_public_ties_are_all_kept(public_data):
    assert len(convert(public_data / "qa_feedback")["train/ties"]) == 384
