"""The sheet of pairs that lmhp-sample writes for people to fill in, and the way back from it."""

import re

from ..text.basics import HIDDEN
from ..text.turns import as_tools
from .columns import Columns
from .conversations import Sampled, judged
from .rows import Example, Fields, Layout, as_list, as_text, expect, key_of, value_of
from .verdicts import Verdicts

SHEET = ["pair", "query", "response_a", "response_b", "better: A, B or tie"]
CODE = r"U\+(00[0189][0-9A-F]|007F|003C|20[26][0-9A-F])>"


def marked(text: str) -> str:
    """Within quotation marks, no spreadsheet takes a cell for a formula, a number or a date, or trims it.

    What it would hide or drop is spelt as <U+001B>, and so is a < that would be mistaken for that.
    """
    return "“" + re.sub(f"{HIDDEN}|<(?={CODE})", lambda found: f"<U+{ord(found[0]):04X}>", text) + "”"


def unmarked(row: Fields, key: str) -> str:
    text = as_text(value_of(row, key)).strip().replace("\r\n", "\n")
    expect((text[:1], text[1:][-1:]) == ("“", "”"), "a text that has lost its quotation marks")
    return re.sub(f"<{CODE}", lambda found: chr(int(found[1], 16)), text[1:-1])


def is_sheet(columns: Columns) -> bool:
    number, *texts, verdict = map(key_of, SHEET)
    has_names = set(texts) <= columns.written.keys() and bool({number, verdict} & columns.written.keys())
    return has_names and columns.mostly(lambda row: str(row.get("responsea")).lstrip().startswith("“"))


def filled_sheet(columns: Columns) -> Layout:
    """Its texts are as a model read and wrote them, so nothing is added or trimmed."""
    _, *keys = columns.take(["query"], "prompt") + columns.take(["responsea", "responseb"], "responses")
    turns = columns.take(columns.find("messages"))
    columns.take(columns.find("tools"))
    verdicts = Verdicts(columns, keys, lambda row: [Sampled(unmarked(row, key)) for key in keys])

    def read(row: Fields) -> list[Example]:
        polls = verdicts.polls(row)
        messages = [turn for key in turns for turn in as_list(row.get(key) or [])] or None
        query, texts, tools = unmarked(row, "query"), verdicts.answers(row), as_tools(row.get("tools"))
        examples = judged(columns, query, texts, texts, polls, verdicts.single_votes(row, polls))
        return [example._replace(messages=messages, columns={"tools": tools} if tools else {}) for example in examples]

    return Layout(f"pairs from lmhp-sample, {verdicts}", read, f"verdict_kind combine {verdicts.flags}")
