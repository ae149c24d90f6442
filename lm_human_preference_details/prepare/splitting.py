"""Holding the examples on disk, splitting them by query, and making the trainers' rows."""

import hashlib
import itertools
import json
import math
import random
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..settings.errors import require
from .flags import Args
from .names import RESERVED
from .rows import Example, is_filled, key_of, opening, readings
from .terminal import say
from .verdicts import Contest, pair_up

TEST_FRACTION = 0.1
SIDES = ("", "train", "valid", "test", "news")  # a post that the source has on two sides goes to the later one
DRAWS = 2**63
DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # JSON has no NaN
Lines = Iterator[tuple[str, str, dict[str, Any]]]  # side, file, object


def renamed(columns: dict[str, Any]) -> dict[str, Any]:
    return {f"source_{name}" if RESERVED.fullmatch(name) else name: value for name, value in columns.items()}


class Store:
    """The examples, on disk and in order. Texts are indexed by their draws, which are numbers below DRAWS."""

    def __init__(self, path: Path, seed: int) -> None:
        self.database, self.seed = sqlite3.connect(path), seed
        self.run = self.database.execute
        self.run("PRAGMA journal_mode = OFF")  # it is thrown away, so nothing need survive a crash
        self.run("PRAGMA synchronous = OFF")
        self.run("CREATE TABLE examples (query, answer, rating, answers, is_tie, post, side, body)")
        self.run("CREATE TABLE votes (pair, choice, count, number, place)")  # number is a comparison's, if it is one
        self.place = ""  # of the row that is being read

    def draw(self, text: str) -> int:
        """It comes from the text itself, so sources that are prepared apart still agree on a query's side."""
        return int.from_bytes(hashlib.sha256(f"{self.seed} {text!a}".encode()).digest()[:8]) // 2

    def add(self, examples: list[Example], side: str, columns: dict[str, Any]) -> None:
        for example in examples:
            query, responses, rating = example.query, example.responses, example.rating
            post = example.post or " ".join(query.casefold().split()) or "\n".join(sorted(responses))
            answer = None if rating is None else self.draw(responses[0])
            rank = SIDES.index("news" if example.is_news else side)
            others = renamed((example.columns or {}) | columns) | getattr(query, "tools", {})
            body = json.dumps([*example[:-2], getattr(query, "messages", example.messages), others], default=str)
            values = self.draw(query), answer, rating, len(responses), example.best is None, self.draw(post), rank, body
            number = self.run("INSERT INTO examples VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values).lastrowid
            if example.best is None:  # its votes have been counted
                self.vote(query, responses, None, 0, number)
            elif len(responses) > 1:
                self.vote(query, responses, responses[example.best], 1, number)

    def vote(self, query: str, texts: list[str], choice: str | None, count: float, number: int | None = None) -> None:
        """For one of these answers, in whatever order they were shown. None is for a tie."""
        pair = self.draw("\0".join([query, *sorted({text.strip() for text in texts} - {""})]))
        values = pair, None if choice is None else self.draw(choice.strip()), float(count), number, self.place
        self.run("INSERT INTO votes VALUES (?, ?, ?, ?, ?)", values)

    def get(self, number: int) -> Example:
        (body,) = self.run("SELECT body FROM examples WHERE rowid = ?", [number]).fetchone()
        return Example(*DECODER.decode(body))

    def put(self, number: int, example: Example) -> None:
        values = json.dumps(example), example.best is None, number
        self.run("UPDATE examples SET body = ?, is_tie = ? WHERE rowid = ?", values)

    def ratings(self, query: str) -> dict[int, float]:
        """By the number of each text's first row. Repeated texts merge at their mean."""
        merged = "SELECT min(rowid), avg(rating) FROM examples WHERE query = ? AND rating NOT NULL GROUP BY answer"
        return dict(self.run(f"{merged} ORDER BY 1", [self.draw(query)]))

    def gather_posts(self) -> None:
        """Join the posts that share a query, since neither may be on both sides, and list each one's sides."""
        self.run("CREATE INDEX by_query ON examples (query, post)")
        self.run("CREATE INDEX by_post ON examples (post, side)")
        shared = "SELECT query FROM examples WHERE query != ? GROUP BY query HAVING min(post) < max(post)"
        for (query,) in self.run(shared, [self.draw("")]).fetchall():
            posts = self.run("SELECT post FROM examples WHERE query = ? ORDER BY rowid", [query]).fetchall()
            joined = [(*posts[0], *post) for post in set(posts)]
            self.database.executemany("UPDATE examples SET post = ? WHERE post = ?", joined)
        self.run("CREATE TABLE posts (post INTEGER PRIMARY KEY, earliest, latest)")
        self.run("INSERT INTO posts SELECT post, min(side), max(side) FROM examples GROUP BY post")

    def with_sides(self) -> Iterator[tuple[int, int, str]]:
        """Each example's number, its post's draw, and the side that the source gives that post."""
        joined = "SELECT e.rowid, e.post, latest FROM examples e CROSS JOIN posts p ON p.post = +e.post ORDER BY 1"
        return ((number, post, SIDES[rank]) for number, post, rank in self.run(joined))


def own_sides(store: Store, args: Args) -> dict[str, str]:
    """Where each side of the source goes, if it has a split of its own to keep."""
    known = {SIDES[rank] for (rank,) in store.run("SELECT DISTINCT side FROM examples")} - {"news"}
    kept = {SIDES[rank] for (rank,) in store.run("SELECT DISTINCT latest FROM posts")} - {"news"}
    if args.test_fraction is not None or "" in known or "train" not in kept or len(kept) < 2:
        return {}
    (torn,) = store.run("SELECT count(*) FROM posts WHERE earliest < latest").fetchone()
    say(f"Kept the source's own split; {torn} queries that it has on two sides are held out.")
    return {"train": "train", "valid": "valid" if "test" in kept else "test", "test": "test"}


def choose_sides(store: Store, args: Args) -> Callable[[int, str], str]:
    """From a post's draw and its side in the source to its side here. The other posts have no say in it."""
    if args.test_fraction == 0:
        return lambda *_: "train"
    sides, limit = own_sides(store, args), (args.test_fraction or TEST_FRACTION) * DRAWS
    if store.run("SELECT min(latest) FROM posts").fetchone()[0] < SIDES.index("news"):
        sides["news"] = "news"  # B1: news beside Reddit posts is a validation set of its own

    def side_for(post: int, side: str) -> str:
        return sides.get(side) or ("test" if post < limit else "train")

    drawn = {side_for(post, SIDES[rank]) for post, rank in store.run("SELECT post, latest FROM posts")}
    require("train" in drawn, "every query drew the test side; lower --test_fraction, or change --seed")
    if "test" not in drawn:
        say("No query drew the test side, so nothing is held out; a higher --test_fraction would change that.")
    return side_for


def asking(query: str, example: Example) -> dict[str, Any]:
    return {"query": query} | ({"messages": example.messages} if example.messages else {}) | (example.columns or {})


def with_amounts(row: dict[str, Any]) -> dict[str, Any]:
    """A margin or a weight as the trainers read it, however it is spelt. One for each answer is neither."""
    for name in [name for name in row if key_of(name) in ("margin", "weight")]:
        value = row.pop(name)
        if isinstance(value, list):
            row[f"source_{name}"] = value
        elif is_filled(value):
            numbers = set(readings(value)) - {None}  # with two, such as 1,200, it stays text for the trainer to refuse
            row[key_of(name)] = numbers.pop() if len(numbers) == 1 else value
    return row


def verdict_of(example: Example, written: int) -> dict[str, Any]:
    """Ties have a file of their own, so that every comparison has a `best`. They say where among those they stood."""
    outcome = {"after_comparisons": written} if example.best is None else {"best": example.best}
    extras = {"vote_shares": example.shares, "groups": example.groups}
    return {"responses": example.responses} | outcome | {name: it for name, it in extras.items() if it is not None}


def as_comparison(store: Store, query: str, contest: Contest) -> dict[str, Any]:
    """Of two rows. A column in which they differ holds both values."""
    pair, winner = contest
    examples = list(map(store.get, pair))
    one, other = (example.columns or {} for example in examples)
    both = {name: [one.get(name), other.get(name)] for name in one | other if one.get(name) != other.get(name)}
    responses = [example.responses[0] for example in examples]
    return with_amounts(asking(query, examples[0]) | both) | {"responses": responses, "best": pair.index(winner)}


def from_examples(store: Store, args: Args) -> Lines:
    """Every row in order. What is drawn from all the judgements of one query comes at the first of them."""
    store.gather_posts()
    side_for, rng = choose_sides(store, args), random.Random(args.seed)
    counts: Counter[str] = Counter()
    written: Counter[str] = Counter()  # comparisons, by side
    # Where all ratings are alike, only their sign says whether they are good.
    lowest, highest = store.run("SELECT coalesce(min(rating), 0), coalesce(max(rating), 0) FROM examples").fetchone()
    middle = (lowest + highest) / 2 if lowest < highest or highest > 0 else math.inf
    store.run("CREATE TABLE firsts (number INTEGER PRIMARY KEY)")
    judged = "examples WHERE answers > 1 AND NOT is_tie OR rating NOT NULL"
    store.run(f"INSERT INTO firsts SELECT min(rowid) FROM {judged} GROUP BY query")
    for number, post, given in store.with_sides():
        example, side = store.get(number), side_for(post, given)
        query, references, asked = example.query, [], asking(example.query, example)
        if len(example.responses) > 1:
            row = with_amounts(asked | renamed(example.each or {})) | verdict_of(example, written[side])
            written[side] += example.best is not None
            for name in filter(row.get, ("margin", "weight", "vote_shares")):
                counts[f"row(s) have `{name}`, which lmhp-reward and lmhp-dpo put in the loss"] += 1
            yield side, "ties" if example.best is None else "comparisons", row
        elif example.rating is None:
            references = example.responses or [""]
        if query and store.run("SELECT 1 FROM firsts WHERE number = ?", [number]).fetchone():
            ratings = store.ratings(query)
            contests = pair_up(ratings, args.min_gap, rng)
            yield from ((side, "comparisons", as_comparison(store, query, contest)) for contest in contests)
            alone = ratings.keys() - {n for pair, _ in contests for n in pair}
            counts[f"rated answer(s) have no partner for their prompt at --min_gap {args.min_gap}"] += len(alone)
            # An answer that beat no other is worth imitating only if its rating is good.
            good = [n for n in ratings if n not in alone or ratings[n] >= middle]
            counts["of those are rated too low to be demonstrations"] += len(ratings) - len(good)
            references, origin = pick_references(store, query, sorted(good, key=lambda n: -ratings[n])[:1])
            counts[f"judged queries have {origin}"] += 1
        counts["queries are transcripts"] += len(references) if query.endswith("Assistant:") else 0
        counts["all"] += len(references)
        for text in references:
            yield side, "queries", asked | ({"reference": text} if text else {})
            if text:
                yield side, "demonstrations", asked | {"response": text}
    transcripts, total = counts.pop("queries are transcripts", 0), counts.pop("all", 0)
    if 0 < transcripts < total:
        say(f"{transcripts} of {total} queries are transcripts; --transcript would write the single turns alike.")
    for what, count in (+counts).items():
        say(f"{count} {what}.")


def pick_references(store: Store, query: str, best_rated: list[int]) -> tuple[list[str], str]:
    """A judged query's references, and where they come from."""
    given: dict[str, None] = {}
    chosen: Counter[str] = Counter()
    unrated = "SELECT rowid FROM examples WHERE query = ? AND rating IS NULL AND answers AND NOT is_tie ORDER BY 1"
    for (number,) in itertools.chain(store.run(unrated, [store.draw(query)]), zip(best_rated)):
        example = store.get(number)
        if len(example.responses) == 1 and example.rating is None:
            return [], "a demonstration in a row of its own"
        given[example.reference] = None
        chosen[example.responses[example.best or 0]] += 1
    if references := list(filter(str.strip, given)):
        return references, "a reference that the source gives"
    if references := [text for text, _ in chosen.most_common(2) if text][:1]:
        return references, "their preferred answer as reference and demonstration, which a model may have written"
    return [""], "no reference"


def from_ratings(store: Store, args: Args) -> Lines:
    """Texts without prompts are split first and paired afterwards. A query, and so a post, is a text's first words."""
    store.gather_posts()
    side_for, rng, ratings = choose_sides(store, args), random.Random(args.seed), store.ratings("")
    (count,) = store.run("SELECT count(*) FROM examples").fetchone()
    say(f"{count - len(ratings)} repeats were merged, at their mean rating.")
    parts = defaultdict(list)
    for number, post, given in store.with_sides():
        if number in ratings:
            parts[side_for(post, given)].append(number)
    for side, numbers in sorted(parts.items()):
        if args.test_fraction != 0:  # sources are often sorted by rating, and a trainer may take only the first rows
            rng.shuffle(numbers)
        contests = pair_up({number: ratings[number] for number in numbers}, args.min_gap, rng, exhaustive=False)
        require(
            contests or side != "train",
            f"no two of the {len(numbers)} train texts differ by {args.min_gap} in rating; "
            "lower --min_gap, or change --test_fraction",
        )
        if len(contests) < len(numbers):
            say(f"{len(numbers) - len(contests)} {side} texts have no partner at --min_gap {args.min_gap}.")
        yield from ((side, "comparisons", as_comparison(store, "", contest)) for contest in contests)
        for example in map(store.get, numbers):
            query = opening(text := " ".join(example.responses[0].split()), args.query_words)
            yield side, "queries", asking(query, example) | {"reference": text.removeprefix(query)}
