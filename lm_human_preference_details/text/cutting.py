"""Making text fit, and counting what that costs."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..settings.errors import require, tell
from .chat import Prompter, cue_text
from .codec import Codec, Query

SHORTEN = "lower --task.query_length or --task.response_length"


class Cuts:
    """Counts what cutting does to the rows of a source, and keeps the first few places of each kind."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.places: dict[str, list[str]] = {}

    def note(self, place: str, kind: str, happened: bool) -> None:
        if happened:
            self.counts[kind] += 1
            self.places[kind] = list(dict.fromkeys([*self.places.get(kind, []), place]))[:3]

    def report(self) -> None:
        for kind, count in self.counts.items():
            tell(f"{count} {kind}: {', '.join(self.places[kind])}{', ...' if count > 3 else ''}")


def note_lost_reasoning(cuts: Cuts, place: str, codec: Codec, responses: Sequence[str]) -> bool:
    is_lost = any("</think>" in text for text in responses) and "</think>" in cue_text(codec)
    cuts.note(place, "row(s) lost their reasoning, since the cue has closed the think block", is_lost)
    return is_lost


def cut_to_fit(query: list[int], responses: list[list[int]], room: int) -> tuple[list[int], list[list[int]]]:
    """Keep the query's end, in half of the room if it needs that, and the responses from just before they differ."""
    longest = max(map(len, responses))
    kept = min(len(query), max(room - longest, room // 2))
    room -= kept
    shared = len(os.path.commonprefix(responses)) if len(responses) > 1 else 0
    start = max(min(longest - room, shared - max(room // 4, 1)), 0)
    return query[len(query) - kept :], [response[start : start + room] for response in responses]


def fit_ids(
    query: list[int], responses: list[list[int]], prompter: Prompter, limit: int
) -> tuple[list[int], list[list[int]]]:
    """The query and responses, cut until the prompt and any one response take `limit` tokens at most."""
    room = limit - prompter.overhead
    while True:  # a chat template may tokenise the same words a little differently
        require(room >= 4, f"{limit} tokens leave no room for text; raise --max_length")
        kept, parts = cut_to_fit(query, responses, room)
        if len(prompter.from_ids(kept)) + max(map(len, parts)) <= limit:
            return kept, parts
        room -= 1


def fit_turns(
    query: Query, responses: list[str], to_ids: Callable[[Query, str], list[int]], limit: int, fix: str
) -> tuple[Query, list[str]]:
    """Cut until `to_ids(query, response)` fits. The oldest turns go first, whole, and system messages never.

    Then whichever is longer loses words: the last turn at its start, or the responses at their end.
    """
    words = re.compile(r"\S{1,30}\s*|\s+").findall  # some scripts have no spaces
    while (size := max(len(to_ids(query, text)) for text in responses)) > limit:
        turns = query.turns
        spoken = [index for index, turn in enumerate(turns) if turn["role"] != "system"]
        start = next((index for index in spoken[1:] if turns[index]["role"] == "user"), 0)
        asked, longest = words(turns[-1]["content"]), max(len(words(text)) for text in responses)
        if start:
            query = replace(query, messages=[turn for n, turn in enumerate(turns) if n >= start or n not in spoken])
        elif len(asked) > max(longest, 1):
            last = turns[-1] | {"content": "".join(asked[len(asked) // 32 + 1 :])}
            query = replace(query, messages=[*turns[:-1], last])
        else:
            floor = f"takes {size} tokens with only its system message and last word, but {limit} are allowed"
            require(longest > 1, f"{query.place} {floor}; {fix}")
            kept = longest * 31 // 32
            responses = ["".join(words(text)[:kept]).rstrip() if words(text)[kept:] else text for text in responses]
    return query, responses


def fit_prompt(query: Query, prompter: Prompter, limit: int, fix: str = "raise --task.query_length") -> Query:
    """A conversation, cut until its prompt takes `limit` tokens at most."""
    return fit_turns(query, [""], lambda query, _: prompter(query), limit, fix)[0]
