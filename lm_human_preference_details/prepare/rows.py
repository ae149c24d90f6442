"""What passes from a file to a layout, the limits on it, and how its values are read."""

import ast
import contextlib
import functools
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..settings.errors import require

MAX_ROW_CHARACTERS = 2**24
MAX_DEPTH = 100
MAX_ANSWERS = 1000  # in one row
MAX_GROWTH, ALWAYS_UNPACKED_BYTES = 100, 2**26  # a packed file may grow so many times, or else to this size
MAX_SHARED_BYTES = 2**28  # of the parts of a workbook that are read whole
HEAD_CHARACTERS = 2**18  # by which a text file is judged


class Row(NamedTuple):
    place: str  # such as "line 3"
    fields: dict[str, Any]
    fault: str = ""  # why it is skipped unread


class Table(NamedTuple):
    """A file, a sheet or a split."""

    name: str
    container: str
    rows: Callable[[], Iterator[Row]]  # from the start, each time
    flags: str = ""  # those that have a bearing on it
    side: str = ""  # the side that its name gives


class Example(NamedTuple):
    """A comparison has two responses or more, a demonstration or a rated text has one, and a bare query has none."""

    query: str
    responses: list[str]
    best: int | None = 0  # None is a tie
    reference: str = ""  # a model answer that comes with a comparison
    rating: float | None = None
    post: str = ""  # what must stay on one side, if that is more than the query
    is_news: bool = False
    groups: dict[str, str] | None = None  # for the reward model's accuracy by group
    each: dict[str, list[Any]] | None = None  # what describes the responses, with an item for each
    shares: list[float] | None = None  # of the votes, for each response, if they were split
    messages: list[dict[str, Any]] | None = None  # the turns before the responses, if they come from a conversation
    columns: dict[str, Any] | None = None  # the row's others, which travel with it


Fields = dict[str, Any]  # a row's values, by `key_of` their column


class Layout(NamedTuple):
    description: str
    read: Callable[[Fields], list[Example]]
    flags: str = ""  # those that have a bearing on it
    others: Callable[[dict[str, Any]], dict[str, Any]] = lambda fields: {}  # the columns that travel with a row
    mapping: dict[str, Any] = {}  # what was read as what


class Skip(Exception):
    """A row that cannot be used. Its message is the reason, by which such rows are counted."""


def expect(condition: object, reason: str) -> None:
    if not condition:
        raise Skip(reason)


def readable(read: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        with contextlib.suppress(Skip):
            yield read(item)


@functools.lru_cache(4096)
def key_of(name: str) -> str:
    """`Response A`, `response_a` and ` responseA ` are one name."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def by_key(value: Any) -> Fields:
    return {key_of(str(name)): item for name, item in value.items()} if isinstance(value, dict) else {}


def side_of(name: str) -> str:
    words = {"train": "train(ing)?", "valid": "val|valid|validation|dev|eval", "test": "test(ing)?"}
    parts = re.findall("[a-z]+", name.casefold())
    return next((side for part in parts for side, word in words.items() if re.fullmatch(word, part)), "")


def opening(text: str, words: int) -> str:
    return " ".join(text.split()[:words])


def plain(text: str) -> str:
    """What looks alike must tokenise alike."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def check_growth(path: Path, size: int) -> None:
    require(
        size <= max(MAX_GROWTH * path.stat().st_size, ALWAYS_UNPACKED_BYTES),
        f"{path} unpacks to over the limit of {MAX_GROWTH} times its size; if that is meant, give it as plain text",
    )


def check_length(size: int, place: str) -> None:
    require(size <= MAX_ROW_CHARACTERS, f"{place} is over the limit of 16 Mi characters; write one short row a line")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, list | dict)]
        if not level:
            return False
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return True


TEXT_FIELDS = ("content", "value", "text", "response", "answer", "completion", "output", "fulltext", "body")
RATING_WORDS = {
    **dict.fromkeys(["true", "yes", "positive", "pos", "good", "thumbsup", "up", "upvote", "like", "liked", "👍"], 1.0),
    **dict.fromkeys(["false", "no", "neutral"], 0.0),
    **dict.fromkeys(["negative", "neg", "bad", "thumbsdown", "down", "downvote", "dislike", "disliked", "👎"], -1.0),
}


def is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {}) and value == value  # or NaN


def value_of(row: Fields, key: str) -> Any:
    expect(row.get(key) is not None, f"no `{key}`")
    return row[key]


def as_text(value: Any, join: bool = False) -> str:
    """Text, a number, or an object that wraps text. With `join`, a list gives a line for each item."""
    if isinstance(value, str):
        is_whole = value.isascii() or not re.search("[\ud800-\udfff]", value)
        expect(is_whole, "bytes that are not text in the file's encoding, or half of a surrogate pair")
        return value
    if isinstance(value, dict):
        fields = by_key(value)
        wrapped = [fields[key] for key in TEXT_FIELDS if fields.get(key) is not None]
        expect(wrapped, "a message or object without text")
        return as_text(wrapped[0], join=True)
    if isinstance(value, list) and join:
        return "\n".join(as_text(item, join=True) for item in value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    expect(isinstance(value, int | float), "something other than text where text belongs")
    return json.dumps(value)


GROUPED = r"[1-9]\d{0,2}([, '’]\d{3})+|[1-9]\d?(,\d\d)+,\d{3}"  # the second as in India
NUMBER = re.compile(rf"[+-]?((\d{{1,15}}(\.\d*)?|\.\d+)([eE][+-]?\d\d?)?|({GROUPED})(\.\d+)?)")


class Exact(str):
    """A workbook's number, which is spelt here and so has a decimal point."""


@functools.lru_cache(4096)
def text_readings(text: str) -> tuple[Any, ...]:
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    spellings = text, text.translate(str.maketrans(",.", ".,"))
    return tuple(float(re.sub("[, '’]", "", one)) if NUMBER.fullmatch(one) else None for one in spellings)


def readings(value: Any) -> tuple[Any, ...]:
    """What it is with a decimal point, and with a decimal comma. None where it is no such number."""
    if isinstance(value, bool | list | dict) or len(text := str(value).strip()) > 100:
        return None, None
    return text_readings(text) if type(value) is str else text_readings(text)[:1] * 2


def to_number(value: Any) -> float | None:
    """Where both readings fit, a `Notation` must have chosen first."""
    point, comma = readings(value)
    return comma if point is None else point


def described(answers: list[Any]) -> dict[str, list[Any]]:
    """The fields of answers that are objects, such as the model that wrote each."""
    objects = [
        answer if isinstance(answer, dict) and not answer.keys() & {"role", "from"} else {} for answer in answers
    ]
    names = (name for answer in objects for name in answer if key_of(name) not in (*TEXT_FIELDS, "messages"))
    return {name: [answer.get(name) for answer in objects] for name in names}


def to_rating(value: Any) -> float | None:
    number, text = to_number(value), str(value).strip()[:100]
    return RATING_WORDS.get(key_of(text) or text[:1]) if number is None else number  # a thumb may have a skin tone


def as_number(value: Any, what: str) -> float:
    number = to_rating(value)
    if number is None:
        raise Skip(f"{what} that is not a number")
    return number


def literal(text: str) -> Any:
    """A list or an object that a table holds as JSON, or as Python or NumPy prints it. Other text stays as it is."""
    for parse in (json.loads, ast.literal_eval) if len(text) < 2**20 else (json.loads,):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):
                value = parse(text.strip().replace("}\n {", "}, {"))
            if not is_too_deep(value):
                return json.loads(json.dumps(value))  # only what JSON can hold
    return text


def is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def as_list(value: Any) -> list[Any]:
    if isinstance(value, str):
        value = literal(value) if is_list(value) else value
        if isinstance(value, str) and re.fullmatch(r"\[?[\w\s.,;-]*\]?", value.strip()):  # such as "3, 1, 2"
            items = re.findall(r"[\w.-]+", value)
            value = items if all(len(item) == 1 or to_number(item) is not None for item in items) else value
    expect(isinstance(value, list), "something other than a list where a list belongs")
    return value
