"""What columns with no usual name may be. A guess is only ever offered, as a command."""

from __future__ import annotations

from typing import Any

from .codes import code_of, is_code, is_short, is_side
from .columns import Columns, Meanings, is_most
from .looks import (
    NAMES_PROMPT,
    NAMES_VERDICT,
    as_verdict,
    both_ways,
    quoted,
    spare,
    words_of,
)
from .records import follow, scalars, steps_of
from .rows import to_rating


def is_quote(values: list[Any], *others: list[Any]) -> bool:
    """Whether a column gives its verdict by repeating, now from one column and now from another."""
    texts = [set(map(str, other)) for other in others]
    sources = [{n for n, own in enumerate(texts) if str(value) in own} for value in values if not is_side(value)]
    return is_most(sources) and len(set().union(*sources)) > 1


def verdict_guesses(columns: Columns, answer_keys: list[str]) -> Meanings:
    """For answers with no verdict of a usual name."""
    meanings: Meanings = {}
    found = spare(columns, nested=True)
    for keys in columns.for_each(answer_keys).values():
        if columns.holds(keys[0], lambda value: to_rating(value) is not None):
            meanings |= both_ways(f"{columns.listing(keys)} rate the answers", {"verdict_column": columns.names(keys)})
            found = {name: values for name, values in found.items() if name not in columns.names(keys)}
    for path in columns.nested if len(answer_keys) == 1 else ():
        values = scalars([follow(row, steps_of(path)) for row in columns.rows])
        is_inside = path.startswith(f"{columns.written[answer_keys[0]]}.")
        if is_inside and is_most(to_rating(value) is not None for value in values):
            meanings |= both_ways(f"`{path}` rates each answer", {"verdict_column": (path,)})
    texts = list(map(columns.values, answer_keys))
    coded = {name: them for name, them in found.items() if is_most(map(is_short, them)) or is_quote(them, *texts)}
    coded = {name: values for name, values in coded.items() if len(set(map(str, values))) > 1 or is_code(values[0])}
    sides = tuple(name for name, values in coded.items() if is_most(map(is_side, values)))
    likely = [*sides, *(name for name in coded if NAMES_VERDICT.search(words_of(name)))]
    people = sides if len(sides) > 1 else tuple(coded)
    if len(people) > 1 and len({code_of(value) for name in people for value in coded[name]}) < 9:
        flags = {"verdict_column": people, "verdict_kind": "ballots"}
        meanings[f"{quoted(people)} are people's votes for the better"] = flags
    for name in [*likely, *coded]:
        meanings |= as_verdict(name, coded[name])
    return meanings if likely else meanings | in_order(columns.names(answer_keys))


def in_order(names: tuple[str, ...]) -> Meanings:
    return {
        f"the {end} answer comes first": {"answer_columns": names, "verdict_kind": f"{end}_first"}
        for end in ("best", "worst")
    }


def layout_guesses(columns: Columns) -> Meanings:
    """For columns with no usual names: the texts are a prompt and its answers, and the codes are verdicts."""
    found = spare(columns, nested=True)
    questions = [name for name in columns.written.values() if len(name.split()) > 2 or name.endswith("?")]
    if len(questions) > len(found) / 2 and "prompt" not in columns.mapping:
        others = tuple(name for name in columns.written.values() if name not in questions)
        return {"each column is a question of a form": {"form": True} | ({"ignore_columns": others} if others else {})}
    taken = [name for role in ("prompt", "responses") for name in columns.mapping.get(role, [])[:1]]
    found = {name: columns.values(columns.key(name)) for name in taken} | found
    texts = {
        name: values
        for name, values in found.items()
        if is_most(isinstance(value, str) and not is_code(value) for value in values)
    }
    texts = {name: values for name, values in texts.items() if not is_most(map(is_short, values))} or texts
    names = [
        name
        for name in texts
        if not is_quote(texts[name], *(texts[other] for other in texts if other != name)) or len(texts) < 4
    ]
    if not names:
        return {}
    prompt = min(
        names,
        key=lambda name: (
            not NAMES_PROMPT.search(words_of(name)),
            name in columns.mapping.get("responses", []),
            not str(texts[name][0]).endswith("?"),
        ),
    )
    answers = tuple(name for name in names if name != prompt)
    meanings: Meanings = {f"the answers are in {quoted(answers)}": {"answer_columns": answers}} if answers else {}
    for name in answers if len(answers) < 3 else ():
        meanings[f"`{name}` is the one answer"] = {"response_column": name}
    meanings["only it is wanted"] = {"ignore_columns": tuple(taken[1:])}
    return {
        f"`{prompt}` is the prompt, and {text}": {"prompt_column": (prompt,)} | flags
        for text, flags in meanings.items()
    }
