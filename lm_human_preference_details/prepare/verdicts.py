"""Reading a row's verdicts as votes on sets of answers, and pairing rated texts."""

import bisect
import contextlib
import itertools
import math
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from .codes import label_of
from .columns import Answers, Columns
from .conversations import Poll, leader
from .kinds import TICKS, Kinds, is_whole_verdict
from .records import opened, scalars
from .rows import (
    Fields,
    Skip,
    as_list,
    as_number,
    by_key,
    expect,
    is_filled,
    is_list,
    key_of,
    readable,
    readings,
    to_number,
    to_rating,
)
from .winners import NO_VERDICT, PLACES

Contest = tuple[list[int], int]  # the answers that were compared, and the one of them that won
ALL_PAIRS_UP_TO = 16  # answers to one prompt; beyond that, pairs would far outnumber the judgements behind them
NAMING_KINDS = ("winner", "loser", "ballots", "pairs")  # their values each name an answer
TIE_COUNT = re.compile(
    "(votes?|winner|model|choice|n|num|count)*(tie[sd]?|draws?|equal|same|both(bad|good)?|neither)(votes?|count)?"
)


def as_count(value: Any) -> Any:
    """A count has no decimals, so 1,200 and 1.200 are both thousands."""
    return max(filter(None, readings(value)), default=TICKS.get(key_of(str(value)), value))


def draw_partners(ratings: dict[int, float], gap: float, rng: random.Random) -> Iterator[Contest]:
    """One pair for each text that has a partner far enough away."""
    ranked = sorted(ratings, key=ratings.__getitem__)
    values = [ratings[text] for text in ranked]
    for text, rating in ratings.items():
        below = min(bisect.bisect_right(values, rating - gap), bisect.bisect_left(values, rating))
        above = len(values) - max(bisect.bisect_left(values, rating + gap), bisect.bisect_right(values, rating))
        if below + above:
            pair = rng.sample([text, ranked[rng.randrange(-above, below)]], 2)  # a negative index counts from the top
            yield pair, max(pair, key=ratings.__getitem__)


def pair_up(ratings: dict[int, float], gap: float, rng: random.Random, exhaustive: bool = True) -> list[Contest]:
    """Pairs whose ratings differ, by `gap` or more."""
    gap *= 1 - 1e-9  # in floating point, 1.4 - 0.4 falls short of 1
    if not exhaustive or len(ratings) > ALL_PAIRS_UP_TO:
        return list(draw_partners(ratings, gap, rng))
    pairs = ((a, b, ratings[a] - ratings[b]) for a, b in itertools.combinations(ratings, 2))
    return [([a, b], a if lead > 0 else b) for a, b, lead in pairs if lead and abs(lead) >= gap]


def pair_polls(people: list[dict[int, float]], rng: random.Random) -> list[Poll]:
    """Each person's scores give a vote on each pair of answers."""
    is_long = len(people[0]) > ALL_PAIRS_UP_TO
    pairs = (pair for pair, _ in pair_up(people[0], 0, rng)) if is_long else itertools.combinations(people[0], 2)
    return [
        ([a, b], Counter(leader({a: one[a], b: one[b]}) for one in people if a in one and b in one)) for a, b in pairs
    ]


class Verdicts(Kinds):
    """Finds what says which of a row's answers is better, and reads it."""

    def __init__(self, columns: Columns, answer_keys: list[str], answers: Answers) -> None:
        super().__init__(columns, answer_keys, answers)
        self.rng = random.Random(self.args.seed)
        given = self.args.verdict_kind or ""
        self.kind, self.keys = (given, []) if given.endswith("first") else self.find()
        columns.take(self.keys, "verdict")
        self.kind = given or self.refine(self.kind)
        ties = [key for key in columns.free() if TIE_COUNT.fullmatch(key)] if self.kind == "votes" else []
        self.tie_keys = columns.take(ties, "verdict")
        is_counted = self.kind in NAMING_KINDS
        has_judges = self.kind in ("winner", "ballots")
        judges = columns.find("", "judge_columns") or self.people()
        self.judge_keys = columns.take(judges if has_judges else [], "judges")
        applies = {"verdict_column": self.keys, "count_from": is_counted, "judge_columns": has_judges}
        applies["decimal_mark"] = self.rules or self.kind in ("scores", "ranks")
        self.flags = " ".join(flag for flag in applies if applies[flag])
        if is_counted or self.kind == "order":
            self.flags += " verdict_values name_columns"
            self.name_keys = columns.take(self.find_names(), "names")
            columns.kept |= set(self.name_keys)
        self.base: int | None = self.args.count_from
        if is_counted and self.base is None:
            self.base = self.find_base()
        columns.mapping |= {"kind": self.kind, "values": self.meanings() if is_counted else {}}

    def __str__(self) -> str:
        where = f"each one's `{self.inner}`" if self.inner else self.columns.listing(self.keys + self.tie_keys)
        values = ", ".join(f"{value} is {meaning}" for value, meaning in self.columns.mapping["values"].items())
        if self.name_keys:
            values = f"by the names in {self.columns.listing(self.name_keys)}"
        if not where:
            return self.kind.replace("_", " ")
        return f"{self.kind} in {where} ({values})" if values else f"{self.kind} in {where}"

    def meanings(self) -> dict[str, str]:
        """What the codes in the first rows are taken to mean."""

        def mean(mention: tuple[str, int]) -> tuple[str, str]:
            place = self.position(mention[0], [None] * mention[1], self.base)
            return mention[0], "a tie" if place is None else PLACES[place] if place < 4 else f"answer {place + 1}"

        rows = readable(self.mentions, [] if self.name_keys else self.columns.sample)
        mentions = sorted({(str(value).strip(), count) for values, count in rows for value in values})
        return dict(itertools.islice(readable(mean, mentions), 12))

    def judgements(self, row: Fields) -> list[Any]:
        """Each person's verdict on all the answers."""
        value = opened(self.value(row))
        if not isinstance(value, list) or not (given := list(filter(is_filled, value))):
            return [value]
        if self.kind != "order" and (self.inner or len(self.keys) > 1) and all(map(is_list, given)):
            people = [scalars(item) for item in value]  # each answer has a list of people's scores
            expect(len(set(map(len, people))) == 1, "not one verdict for each answer")
            return list(map(list, zip(*people, strict=True)))
        if not all(map(is_whole_verdict, given)):
            return [value]
        return [one[0] if isinstance(one, list) and len(one) == 1 else one for one in given]

    def ballots(self, values: list[Any], row: Fields) -> Counter[int | None]:
        """Those who gave no verdict do not count, while one that cannot be read spoils the row."""
        votes: Counter[int | None] = Counter()
        answers, names = self.answers(row), self.names(row)
        for value in values:
            try:
                votes[self.position(value, answers, self.base, names)] += 1
            except Skip as reason:
                expect(str(reason) == NO_VERDICT, str(reason))
        expect(votes, NO_VERDICT)
        return votes

    def polls(self, row: Fields) -> list[Poll]:
        """The sets of answers that were compared, each with its votes. None stands for a tie."""
        answers = self.answers(row)
        everyone = list(range(len(answers)))
        if self.kind in ("winner", "ballots"):  # like counts of votes, these name the best and say nothing of the rest
            return [(everyone, self.ballots(self.mentions(row)[0], row))]
        if self.kind == "votes":
            counts: Any = Counter({None: sum(to_rating(as_count(row.get(key))) or 0 for key in self.tie_keys)})
            for one in self.judgements(row):
                counts.update(self.scored(one, row, answers))
            return [(everyone, counts)]
        if self.kind == "pairs":
            verdicts = self.items(row)
            expect(len(verdicts) == math.comb(len(answers), 2), "not one verdict for each pair")
            pairs = zip(itertools.combinations(everyone, 2), verdicts, strict=True)
            sides = [(pair, self.position(verdict, [None, None], self.base)) for pair, verdict in pairs]
            return [(list(pair), Counter([None if side is None else pair[side]])) for pair, side in sides]
        polls = pair_polls(self.each_persons_scores(row, answers), self.rng)
        if self.kind == "loser" and len(answers) > 2:  # who names the worst does not say that the others are level
            return [(pair, Counter({side: votes[side] for side in pair if votes[side]})) for pair, votes in polls]
        return polls

    def each_persons_scores(self, row: Fields, answers: list[Any]) -> list[dict[int, float]]:
        everyone = range(len(answers))
        if self.kind.endswith("first"):
            return [{index: -index if self.kind == "best_first" else index for index in everyone}]
        if self.kind == "loser":
            losers = self.ballots(self.mentions(row)[0], row).elements()
            return [{index: index != loser for index in everyone} for loser in losers]
        return [self.scored(one, row, answers) for one in self.judgements(row)]

    def single_votes(self, row: Fields, polls: list[Poll]) -> list[Poll]:
        """Where a row gives both a verdict and the votes behind it, agreement is that of the votes."""
        with contextlib.suppress(Skip):
            if self.judge_keys:
                return [(polls[0][0], self.ballots(scalars([row.get(key) for key in self.judge_keys]), row))]
        return polls

    def scored(self, value: Any, row: Fields, answers: list[Any]) -> dict[Any, float]:
        """One person's verdict as scores. Votes may have one count more, of ties."""
        if self.kind == "order":
            return self.from_order(value, answers, self.names(row))
        items = self.listed(value, row)
        if self.kind == "votes":
            expect(any(map(is_filled, [*items, *map(row.get, self.tie_keys)])), NO_VERDICT)
        items = list(map(as_count if self.kind == "votes" else self.notation, items))
        ties = {None: as_number(items.pop(), "a verdict")} if self.kind == "votes" and items[len(answers) :] else {}
        expect(len(items) == len(answers), "not one verdict for each answer")
        # A row may have fewer answers than the table has columns.
        scores = {i: as_number(item, "a verdict") for i, item in enumerate(items) if answers[i] or is_filled(item)}
        if self.kind != "ranks":
            return scores | ties
        if "ranking" in "".join(self.keys) and not self.args.verdict_kind:  # a word that is used loosely
            ranks = [rank - min(scores.values()) for rank in scores.values()]
            order = sorted(range(len(ranks)), key=ranks.__getitem__)
            if ranks != order and sorted(ranks) == sorted(order) and self.keys[0].rstrip("s") == "ranking":
                raise self.ask_kind("ranks", "order")
            if max(scores.values(), default=0) > len(answers):
                raise self.ask_kind("ranks", "scores")
        return {index: -rank for index, rank in scores.items()}

    def from_order(self, value: Any, answers: list[Any], names: Sequence[str] = ()) -> dict[int, float]:
        """From [2, 0, 1], "C > A = B", or objects with a value and a rank."""
        entries: list[tuple[Any, float]] = []
        if isinstance(value, str) and not is_list(value) and re.search("[>=]", value):
            entries += [(name, place) for place, tier in enumerate(re.split(">+", value)) for name in tier.split("=")]
        else:
            for place, entry in enumerate(as_list(opened(value))):
                if by_key(entry):
                    entries.append((entry.get("value"), as_number(entry.get("rank"), "a rank")))
                else:
                    entries.append((entry, place))
        expect(len(entries) == len(answers), "an order that does not name each answer once")
        # Every answer is named, so the lowest number is the first answer's.
        base = int(not any(to_number(name) == 0 or label_of(str(name)) == "0" for name, _ in entries))
        found = ((self.position(name, answers, base, names), -place) for name, place in entries)
        scores = {index: float(score) for index, score in found if index is not None}
        expect(len(scores) == len(answers), "an order that does not name each answer once")
        return dict(sorted(scores.items()))
