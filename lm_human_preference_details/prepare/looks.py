"""What a spare column looks like, by its name and its values, and the flags that would put it to use."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from .codes import is_side
from .columns import METADATA, Columns, Meanings, is_most
from .records import follow, scalars, steps_of
from .rows import key_of, to_number, to_rating


def any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"\b(is)?({words})s?\b")


BETTER = "winner|win|best|better|choice|chosen|preference|preferred|prefer|selected|pick|picked|verdict|vote"
GRADE = "feedback|thumb|label|judge?ment|decision"
NAMES_BETTER = any_word(BETTER)
NAMES_WORSE = any_word("loser?|lost|worse|worst|least|less|not|rejected|dispreferred|bad")
NAMES_GRADE = any_word(f"{GRADE}|verdict|rating|quality|grade|evaluation|assessment")  # its values may be any words
NAMES_VERDICT = any_word(f"{BETTER}|{GRADE}|loser|worse|worst|tie|swap|swapped|flip|flipped|(annotator|rater) \\d+")
NAMES_RATING = any_word(
    "rating|score|rank|ranking|star|reward|helpful|helpfulness|useful|correct|correctness|good|bad|like|liked|dislike"
    "|upvote|downvote|accept|accepted|approved|reject|rejected|desirable|satisfaction|satisfied|pass|passed"
    "|accuracy|relevance|toxic|toxicity|flagged"
)
NAMES_RANK = any_word("rank|ranking|order|place|position")
NAMES_PROMPT = re.compile(
    r"\b(prompt|question|query|instruction|request|ask|(user|human|system|customer) (message|input|turn|text)|^user$)s?"
    r"( (text|body|content))?$"
)
# A name with one of these tells about a prompt or a verdict, or gives a model's guess at it.
NAMES_REMARK = re.compile(
    r"\b(id|uuid|time|timestamp|date|at|by|model|name|type|comment|note|reason|reasoning|rationale|explanation"
    r"|justification|email|confidence|correct answer)s?( \w| left| right)?$"
    r"|\b(annotator|worker|judge|rater)$|suggestion|prediction"
)
PERSON = re.compile(
    r"(annotator|rater|judge|worker|labell?er|reviewer|voter|person)(\d+|[a-h])(choice|vote|label|preference|verdict)?"
    r"|(vote|label|choice|preference|winner|verdict)\d+"
)


def words_of(name: str) -> str:
    return " ".join(re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name[:300]).casefold()))


def is_praise_or_blame(value: Any) -> bool:
    """Unlike a yes or a number, which may answer any question."""
    return bool(to_rating(value)) and to_number(value) is None and key_of(str(value)) not in ("true", "yes")


def spare(columns: Columns, nested: bool = False, wanted: str = "") -> dict[str, list[Any]]:
    """The values of each column with no meaning, or of the paths into it too. Of ids and remarks only if wanted."""
    free = [key for key in columns.free() if key not in columns.marks]
    found = {columns.written[key]: columns.values(key) for key in free}
    for path in columns.nested if nested and not (columns.export.item or columns.questions) else ():
        steps = steps_of(path)
        if steps[1:] and steps[0] in free and key_of(path) not in {*columns.ignored, *columns.used}:
            found[path] = scalars([follow(row, steps) for row in columns.rows])

    def is_aside(name: str) -> bool:
        is_remark = METADATA.fullmatch(key_of(name)) or NAMES_REMARK.search(words_of(name))
        return bool(is_remark) and key_of(name) not in wanted.split()

    return {
        name: values
        for name, values in found.items()
        if values and not isinstance(values[0], dict) and not is_aside(name.rstrip(".").rpartition(".")[2])
    }


def both_ways(text: str, flags: dict[str, Any]) -> Meanings:
    kinds = sorted({"higher": "scores", "lower": "ranks"}.items(), reverse=bool(NAMES_RANK.search(words_of(text))))
    return {f"{text}, and {end} is better": flags | {"verdict_kind": kind} for end, kind in kinds}


def as_rating(name: str, values: list[Any]) -> Meanings:
    text, flags = f"`{name}` rates the answer", {"rating_column": name}
    is_worded = is_most(is_praise_or_blame(value) or to_rating(value) is None for value in values)
    return {text: flags} if is_worded else both_ways(text, flags)


def as_verdict(name: str, values: list[Any], **flags: Any) -> Meanings:
    """Other codes leave their direction to the next question."""
    flags |= {"verdict_column": (name,)}
    meanings = {f"`{name}` says which is better": flags}
    if NAMES_WORSE.search(words_of(name)):
        return {f"`{name}` says which is worse": flags}
    is_plain = is_most(map(is_side, values)) or set(map(to_number, values)) == {1, 2}
    if is_plain and not NAMES_BETTER.search(words_of(name)):
        meanings[f"`{name}` says which is worse"] = flags | {"verdict_kind": "loser"}
    return meanings


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
