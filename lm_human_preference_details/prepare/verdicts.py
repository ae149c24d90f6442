"""Reading which of several answers is better, and pairing rated texts."""

from __future__ import annotations

import bisect
import itertools
import math
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from lm_human_preference_details.prepare.columns import NAMES, NUMBERED, VERDICTS, Columns
from lm_human_preference_details.prepare.conversations import Contest
from lm_human_preference_details.prepare.rows import (
    Fields,
    as_list,
    as_number,
    by_key,
    expect,
    is_list,
    key_of,
    readable,
    to_number,
    value_of,
)
from lm_human_preference_details.prepare.terminal import counted
from lm_human_preference_details.tool_basics import InputError, require

if TYPE_CHECKING:
    pass

TIES = re.compile("tie.*|tied|draw|equal.*|same|both.*|neither|none|nopreference|")
POSITIONS = {"first": 0, "left": 0, "second": 1, "right": 1, "third": 2, "fourth": 3}
THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.]\d{3})+")
ALL_PAIRS_UP_TO = 16  # answers to one prompt; beyond that, pairs would far outnumber the judgements behind them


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


class Verdicts:
    """Finds what says which of a row's answers is better, and reads it."""

    def __init__(self, columns: Columns, answer_keys: list[str], answers: Callable[[Fields], list[Any]]) -> None:
        self.columns, self.answers, self.args = columns, answers, columns.args
        self.answer_keys, self.rng = answer_keys, random.Random(self.args.seed)
        self.labels = [match[2] if (match := NUMBERED.fullmatch(key)) else key for key in answer_keys]
        self.inner = ""  # the field, if each answer is an object that holds its own verdict
        kind, self.keys = ("best_first", []) if self.args.verdict_kind == "best_first" else self.find()
        columns.take(self.keys)
        self.kind = self.args.verdict_kind or self.refine(kind)
        self.base: int | None = self.args.count_from
        is_counted = self.kind in ("winner", "ballots", "pairs")
        self.flags = "verdict_column" * bool(self.keys) + " count_from" * is_counted
        if is_counted and self.base is None:
            self.base = self.find_base()

    def __str__(self) -> str:
        where = f"each one's `{self.inner}`" if self.inner else self.columns.listing(self.keys)
        counted = {None: "", 0: " (0 is the first answer)", 1: " (1 is the first answer, and 0 a tie)"}[self.base]
        return f"{self.kind} in {where}{counted}" if where else "best first"

    def find(self) -> tuple[str, list[str]]:
        """The kind of verdict that the columns' names suggest, and those columns."""
        columns = self.columns
        if given := list(map(key_of, self.args.verdict_column)):
            hints = [kind for kind in ("votes", "scores", "ranks", "order") if kind.rstrip("s") in given[0]]
            return (hints or ["scores" if len(given) > 1 else "winner"])[0], given
        inner = {key for answers in readable(self.answers, columns.sample) for key in by_key(answers[0])}
        for kind, names in VERDICTS.items():
            if keys := columns.find(kind, names=VERDICTS):
                return kind, keys
            for name in names.split() if kind in ("votes", "scores", "ranks") else []:
                for form, stems in itertools.product((name + "{}", "{}" + name), (self.labels, self.answer_keys)):
                    if columns.written.keys() >= set(keys := list(map(form.format, stems))):  # such as score_a, score_b
                        return kind, keys
                if name in inner:
                    self.inner = name
                    return kind, []
        if self.answer_keys[0] in NAMES["ranked"].split():
            return "best_first", []
        raise columns.unknown(
            f"say which of {columns.listing(self.answer_keys)} is better with --verdict_column, "
            "or with --verdict_kind best_first"
        )

    def refine(self, kind: str) -> str:
        """A column's values say more than its name."""
        mostly = self.columns.mostly
        if kind in ("winner", "label") and mostly(lambda row: is_list(self.value(row))):
            kind = "pairs"
        elif kind in ("winner", "label", "ranks") and mostly(lambda row: ">" in str(self.value(row))[:9]):
            return "order"
        if kind == "pairs" and not mostly(lambda row: len(self.items(row)) == math.comb(len(self.answers(row)), 2)):
            raise self.columns.unknown(f"say what {self.columns.listing(self.keys)} holds with --verdict_kind")
        if kind in ("votes", "ranks") and len(self.keys) == 1:
            if mostly(lambda row: None in map(to_number, self.items(row))):
                return "ballots" if kind == "votes" else "order"
            if kind == "votes" and mostly(lambda row: len(self.items(row)) != len(self.answers(row))):
                return "ballots"
        return "winner" if kind == "label" else kind

    def value(self, row: Fields) -> Any:
        if self.inner:
            return [by_key(answer).get(self.inner) for answer in self.answers(row)]
        return value_of(row, self.keys[0]) if len(self.keys) == 1 else [row.get(key) for key in self.keys]

    def items(self, row: Fields) -> list[Any]:
        value = self.value(row)
        return [value[name] for name in sorted(value)] if isinstance(value, dict) else as_list(value)

    def mentions(self, row: Fields) -> tuple[list[Any], int]:
        """The verdicts that each name a winner, and out of how many answers."""
        values = [self.value(row)] if self.kind == "winner" else self.items(row)
        return values, 2 if self.kind == "pairs" else len(self.answers(row))

    def find_base(self) -> int | None:
        """Whether numbers count from 0 or from 1. Any row may settle that, so all are read."""
        seen: set[str] = set()
        rows = (by_key(row.fields) for row in counted(self.columns.table.rows(), "checking") if not row.fault)
        for values, count in readable(self.mentions, rows):
            numbers = (number for number in map(to_number, values) if number is not None)
            seen |= {"0" if n == 0 else "top" if n == count else "negative" if n < 0 else "inner" for n in numbers}
        ends = seen - {"inner"}
        if not seen:
            return None
        if self.labels[0] == "0" or (self.answer_keys, self.keys) == (["responses"], ["best"]):  # these say so
            if "0" in ends or "top" not in ends:
                return 0
        elif ends == {"top"} or (self.kind == "pairs" and ends == {"0", "top"}):
            return 1
        elif ends == {"0"} and self.kind != "pairs" and "label" not in self.keys[0]:  # a label of 1 may mean "yes, A"
            return 0
        raise InputError(
            f"{self.columns.table.name} does not show whether {self.columns.listing(self.keys)} counts the answers "
            "from 0 or from 1; pass --count_from 0 or --count_from 1"
        )

    def position(self, verdict: Any, answers: list[Any], base: int | None) -> int | None:
        """The answer that a number, a letter, a column's name or the answer's own text names. None for a tie."""
        if (number := to_number(verdict)) is not None:
            index = number - (base or 0)
            if index % 1 == 0.5 or number == (0 if base else len(answers) if self.args.count_from == 0 else None):
                return None
            expect(index in range(len(answers)), "a winner that is not one of the answers")
            return int(index)
        expect(isinstance(verdict, str) and verdict.strip(), "no verdict")
        key, texts = key_of(verdict), [answer.strip() if isinstance(answer, str) else None for answer in answers]
        label = re.sub("(is)?(better|wins?)$", "", re.sub("^(model|assistant)", "", key))
        label = match[2] if (match := NUMBERED.fullmatch(label)) else label
        names = POSITIONS | {letter: index for index, letter in enumerate("abcdefgh")}
        if len(self.labels) == len(answers):
            names |= {name: index for own in (self.labels, self.answer_keys) for index, name in enumerate(own)}
        if label not in names and verdict.strip() in texts:
            return texts.index(verdict.strip())
        if TIES.fullmatch(key):
            return None
        expect(names.get(label, len(answers)) < len(answers), "a winner that is not one of the answers")
        return names[label]

    def read(self, row: Fields) -> list[Contest]:
        answers = self.answers(row)
        everyone = list(range(len(answers)))
        if self.kind == "pairs":
            verdicts = self.items(row)
            expect(len(verdicts) == math.comb(len(answers), 2), "not one verdict for each pair")
            pairs = zip(itertools.combinations(everyone, 2), verdicts, strict=True)
            sides = [(pair, self.position(verdict, [None, None], self.base)) for pair, verdict in pairs]
            contests = [(list(pair), pair[side]) for pair, side in sides if side is not None]
            self.columns.note("tied pair(s) were left out", len(sides) - len(contests))
            return contests
        scores = self.scores(row, answers)
        if self.kind in ("winner", "ballots", "votes"):  # these name the best, and say nothing of the rest
            top = max(scores.values(), default=0)
            leaders = [index for index, score in scores.items() if score == top]
            return [(everyone, leaders[0])] if len(leaders) == 1 else []
        ties = sum(math.comb(count, 2) for count in Counter(scores.values()).values())
        self.columns.note("tied pair(s) were left out", ties)
        return pair_up(scores, 0, self.rng)

    def scores(self, row: Fields, answers: list[Any]) -> dict[int, float]:
        """By answer. Higher is better."""
        if self.kind == "best_first":
            return {index: -index for index in range(len(answers))}
        if self.kind in ("winner", "ballots"):
            votes = Counter(self.position(verdict, answers, self.base) for verdict in self.mentions(row)[0])
            return {index: count for index, count in votes.items() if index is not None and count > votes[None]}
        if self.kind == "order":
            return self.from_order(self.value(row), answers)
        items = self.items(row)
        expect(len(items) == len(answers), "not one verdict for each answer")
        if self.kind == "votes":  # a count has no decimals, so 1,200 and 1.200 are thousands
            items = [re.sub("[,.]", "", n) if isinstance(n, str) and THOUSANDS.fullmatch(n) else n for n in items]
        # A row may have fewer answers than the table has columns.
        scores = {
            i: as_number(item, "a verdict") for i, item in enumerate(items) if answers[i] or item not in ("", None)
        }
        if self.kind != "ranks":
            return scores
        if self.keys in (["ranking"], ["rankings"]) and not self.args.verdict_kind:
            ranks = [rank - min(scores.values()) for rank in scores.values()]
            order = sorted(range(len(ranks)), key=ranks.__getitem__)
            require(
                ranks == order or sorted(ranks) != sorted(order),
                f"{self.columns.listing(self.keys)} in {self.columns.table.name} may give each answer's rank, or list "
                "the answers from best to worst; pass --verdict_kind ranks or --verdict_kind order",
            )
        return {index: -rank for index, rank in scores.items()}

    def from_order(self, value: Any, answers: list[Any]) -> dict[int, float]:
        """From [2, 0, 1] or "C > A = B". Every answer is named, so the lowest number is the first answer's."""
        is_written = isinstance(value, str) and not is_list(value) and re.search("[>=]", value)
        tiers = [tier.split("=") for tier in value.split(">")] if is_written else [[name] for name in as_list(value)]
        names = [(name, -place) for place, tier in enumerate(tiers) for name in tier]
        expect(len(names) == len(answers), "an order that does not name each answer once")
        base = int(0 not in (to_number(name) for name, _ in names))
        found = ((self.position(name, answers, base), score) for name, score in names)
        scores = {index: float(score) for index, score in found if index is not None}
        expect(len(scores) == len(answers), "an order that does not name each answer once")
        return dict(sorted(scores.items()))
