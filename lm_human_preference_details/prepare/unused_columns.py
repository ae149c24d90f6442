"""A column that looks like a verdict or a prompt, and would go unused, stops the run."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from .codes import code_of, is_code, is_short, is_side
from .columns import Ambiguous, Columns, Meanings, is_most
from .flags import flagged
from .looks import (
    NAMES_GRADE,
    NAMES_PROMPT,
    NAMES_RATING,
    NAMES_VERDICT,
    NAMES_WORSE,
    as_rating,
    is_praise_or_blame,
    quoted,
    spare,
    words_of,
)
from .records import follow, scalars, steps_of
from .rows import Fields, as_number, readable


def would_go_unused(columns: Columns, names: list[str], what: str, meanings: Meanings) -> Ambiguous:
    listing = quoted(names)
    meanings = meanings | {f"{listing} can be left aside": {"ignore_columns": tuple(names)}}
    return Ambiguous(columns, f"{listing} in {columns.table.name} may hold {what}, and would go unused", meanings)


def check_unrated(columns: Columns, query: Callable[[Fields], str]) -> None:
    """Every answer is about to become a demonstration, so anything that may condemn one counts."""
    if columns.args.rating_column is not None:
        return
    asked = list(readable(lambda row: (query(row), row), columns.sample))
    suspects = {}
    for name, values in spare(columns, nested=True).items():
        words, key = words_of(name), columns.key(name)
        # Under any name, codes that tell one prompt's answers apart may grade them.
        differs = len({(text, str(row.get(key))) for text, row in asked}) > len({text for text, _ in asked})
        is_likely = differs or NAMES_VERDICT.search(words) or NAMES_RATING.search(words) or key in columns.questions
        test = is_short if NAMES_GRADE.search(words) else is_code if is_likely else is_praise_or_blame
        if is_most(map(test, values)):
            suspects[name] = values
    if suspects:
        meanings = {text: flags for item in suspects.items() for text, flags in as_rating(*item).items()}
        raise would_go_unused(columns, list(suspects), "a verdict", meanings)


def rise_together(pairs: Iterable[tuple[float, float]]) -> float:
    """Of the couples of rows that differ in both numbers, the share in which these move the same way."""
    counts, moves = Counter(pairs), Counter[bool]()
    for (one, m), (other, n) in itertools.combinations(counts.items(), 2):
        if product := (one[0] - other[0]) * (one[1] - other[1]):
            moves[product > 0] += m * n
    return moves[True] / moves.total() if moves else 1 if len({first for first, _ in counts}) < 2 else 0.5


def check_rivals(
    columns: Columns,
    instead: Callable[[str, list[Any]], Meanings],
    outcome: Callable[[Fields], float] = lambda _: 0,
    place: Callable[[Any, Fields], int | None] | None = None,
) -> None:
    """A verdict that no flag chose may have a rival. One that says the same in other terms is none.

    `outcome` gives a row's rating or its winner's index, and `place` the index that some words name.
    """
    if flagged(columns.given, "chosen_column verdict_column rating_column") or columns.given.verdict_kind:
        return

    def agrees(key: str, words: str) -> bool:
        rows = list(readable(lambda row: (row, outcome(row)), columns.sample))
        said = [(value, row, result) for row, result in rows for value in scalars(row.get(key))]
        if columns.holds(key, is_side):
            is_loser = bool(NAMES_WORSE.search(words))
            return all(readable(lambda case: place and (place(*case[:2]) == case[2]) != is_loser, said))
        share = rise_together(readable(lambda case: (as_number(case[0], ""), case[2]), said))
        return share in (0, 1) if place else share >= 0.9  # a code may run either way, and two ratings differ a little

    suspects: list[str] = []
    meanings: Meanings = {}
    for name, values in spare(columns).items():
        words = words_of(name)
        is_named = NAMES_VERDICT.search(words) and not re.search("score|rating|reward|strength|margin|length", words)
        is_coded = is_most(map(is_code if is_named else is_praise_or_blame, values))
        if is_coded and len(set(map(code_of, values))) < 12 and not agrees(columns.key(name), words):
            suspects.append(name)
            meanings |= instead(name, values)
    if suspects:
        raise would_go_unused(columns, suspects, "another verdict", meanings)


def check_prompt(columns: Columns, query: Callable[[Fields], str], is_missing: bool) -> None:
    """Where the prompt is missing, any text may be it. Elsewhere only a name tells."""
    if columns.args.prompt_column:
        return
    found, suspects = columns.mapping.get("prompt", []), []
    for name, values in spare(columns, is_missing, "title topic comment" if is_missing else "").items():
        is_named = NAMES_PROMPT.search(words_of(name))
        may_be_short = is_named or len(set(map(str, values))) > max(3, len(values) / 3)  # a tag would repeat more
        is_text = not is_most(map(is_code if may_be_short else is_short, values))

        def is_inside(row: Fields, name: str = name) -> bool:
            texts = scalars(row.get(columns.key(name), follow(row, steps_of(name))))
            return all(" ".join(str(text).split()) in " ".join(query(row).split()) for text in texts)

        if (is_named or is_missing) and is_text and not columns.mostly(is_inside):
            suspects.append(name)
    meanings: Meanings = {f"`{name}` is the prompt": {"prompt_column": (name,)} for name in suspects}
    if found and not is_missing:
        meanings |= {f"`{name}` goes before the prompt": {"prompt_column": (name, *found)} for name in suspects}
    if suspects:
        raise would_go_unused(columns, suspects, "the prompt", meanings)
    if found and is_missing and not any(columns.values(columns.key(name)) for name in found):
        cause = f"{columns.listing(map(columns.key, found))} in {columns.table.name} is empty in every row"
        raise Ambiguous(columns, cause, {"these answers have no prompt": {"ignore_columns": tuple(found)}})
