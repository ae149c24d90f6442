"""The usual names of columns, and which of a table's columns have been given a meaning."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from lm_human_preference_details.prepare.flags import Args, flagged
from lm_human_preference_details.prepare.rows import MAX_ROW_CHARACTERS, Fields, Table, by_key, key_of, readable
from lm_human_preference_details.prepare.terminal import abridged
from lm_human_preference_details.tool_basics import InputError, require

if TYPE_CHECKING:
    pass

# The usual names, as `key_of` spells them. The first that a source has is taken.
NAMES = {
    "prompt": "prompt query question instruction prompts instructions problem input inputs context",
    "messages": "messages conversations conversation dialogue dialog chat",
    "input": "input context",
    "system": "system systemprompt",
    "history": "history",
    "chosen": "chosen chosenresponse responsechosen chosenanswer answerchosen textchosen preferred preferredresponse "
    "preferredoutput accepted responsej winner better good",
    "rejected": "rejected rejectedresponse responserejected rejectedanswer answerrejected textrejected dispreferred "
    "nonpreferredoutput reject responsek loser worse bad",
    "response": "response completion output answer reply target reference summary highlights",
    "text": "text sentence review snippet reviewtext content comment tweet document article post body",
    "rating": "rating score label stars sentiment reward polarity rank",
    "reference": "reference gold goldanswer referenceanswer",
    "answers": "responses answers completions outputs candidates generations samples choices options predictions",
    "ranked": "ranked rankedresponses rankedanswers rankedcompletions rankedoutputs responsesranked answersranked",
}
VERDICTS = {
    "winner": "winner best choice preference preferred better chosen selected verdict vote bestindex bestanswer "
    "bestresponse winnerindex betterresponseid betterabortie",
    "pairs": "preferences verdicts pairwise",
    "votes": "votes vote winnermodel",
    "scores": "scores score ratings rating rewards reward overallscore pmscore",
    "ranks": "ranks rank ranking rankings",
    "order": "order",
    "label": "label labels",
}
NUMBERED = re.compile(
    "(response|answer|prediction|completion|output|sample|summary|text|conversation|humanref|option|candidate|reply"
    "|generation|choice)([0-9]{1,2}|[a-h])"
)
METADATA = re.compile(r".*id|\d*|idx|index|split|source|category|topic|type|lang(uage)?|url|title|date|meta(data)?")
# Names that the trainers give a meaning. A column that has one and merely travels along is renamed.
RESERVED = re.compile(r"query|prompt|messages|reference|responses?|best|chosen|rejected|groups|sample\d*")


class Columns:
    """A table's first rows, and which of its columns have been given a meaning."""

    def __init__(self, table: Table, args: Args, note: Callable[..., None]) -> None:
        self.table, self.args, self.note = table, args, note
        self.written: dict[str, str] = {}  # each column's name, by its key
        self.sample: list[Fields] = []
        self.repeated: set[str] = set()
        self.used: list[str] = []
        self.kept: set[str] = set()  # used, and travelling too
        size, fault = 0, "has no rows, or only a header"
        for row in table.rows():
            if row.fault:
                fault = f"has no usable row ({row.place}: {row.fault})"
                continue
            self.sample.append(by_key(row.fields))
            self.written |= {key_of(name): name.strip() for name in row.fields}
            self.repeated |= {key for key, count in Counter(map(key_of, row.fields)).items() if count > 1}
            size += len(str(row.fields))
            if len(self.sample) == 200 or size > MAX_ROW_CHARACTERS:
                break
        require(self.sample, f"{table.name} {fault}; check SOURCE")
        for name in flagged(args):
            require(key_of(name) in self.written, f"{table.name} has no column `{name}`; choose from {self.listing()}")

    def listing(self, keys: Iterable[str] | None = None) -> str:
        return abridged(", ".join(f"`{self.written[key]}`" for key in (self.written if keys is None else keys)), 500)

    def find(self, kinds: str, flag: str = "", names: dict[str, str] = NAMES) -> list[str]:
        """The columns that the flag names, or else the first free one that has a usual name."""
        if flag and getattr(self.args, flag) not in (None, ()):
            return list(map(key_of, flagged(self.args, flag)))
        taken = {*self.used, *map(key_of, flagged(self.args))}
        usual = (name for kind in kinds.split() for name in names[kind].split())
        return [name for name in usual if name in self.written and name not in taken][:1]

    def take(self, keys: list[str]) -> list[str]:
        twice = self.repeated.intersection(keys)
        require(not twice, f"{self.table.name} has two columns named {self.listing(twice)}; rename one")
        self.used += keys
        return keys

    def others(self) -> list[str]:
        """The columns without a meaning, apart from ids and the like."""
        return [key for key in self.written if key not in self.used and not METADATA.fullmatch(key)]

    def travelling(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A row's columns that have no meaning here, for a reward function to name."""
        spent = {"", "split", *self.used} - self.kept
        kept = {name.strip(): value for name, value in fields.items() if key_of(name) not in spent}
        return {"source_" * bool(RESERVED.fullmatch(name)) + name: value for name, value in kept.items()}

    def mostly(self, test: Callable[[Fields], object]) -> bool:
        """Whether it holds for over half of the first rows, of those that it can read."""
        results = list(map(bool, readable(test, self.sample)))
        return 2 * sum(results) > len(results)

    def unknown(self, fix: str) -> InputError:
        return InputError(f"{self.table.name} has an unknown layout, with the columns {self.listing()}; {fix}")


def find_answers(columns: Columns) -> list[str]:
    """Numbered columns, or one that holds a list."""
    matches = list(filter(None, map(NUMBERED.fullmatch, columns.written)))
    stem = [stem for stem, _ in Counter(match[1] for match in matches).most_common(1)]
    numbered = sorted((match[0] for match in matches if match[1] in stem), key=lambda key: (len(key), key))
    if len(numbered) > 1 and not columns.args.answer_columns:
        return numbered
    return columns.find("ranked answers", "answer_columns")
