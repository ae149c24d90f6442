"""How well scores agree with labels. The figures are the reward trainer's, but the rows wait on disk."""

import heapq
import json
import math
import sqlite3
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..text.rows import query_column
from ..train_reward_accelerate import label_loss, length_report, longer_wins, share_figures, wins_by_length
from .scores import Answered

ALL = "all"


class Agreement:
    def __init__(self, scale: float, mistakes: int) -> None:
        """`scale` turns scores into the logits of a label."""
        self.scale, self.room, self.rows = scale, mistakes, 0
        self.mistakes: list[tuple[float, int, dict[str, Any]]] = []  # a heap, with the least confident first
        self.labellers: set[str] = set()  # the first few that rows name
        self.database = sqlite3.connect("")  # a file that SQLite removes
        self.run = self.database.execute
        self.run("CREATE TABLE responses (score, length)")
        self.run("CREATE TABLE items (name, query, hit, longer, confidence)")
        self.run("CREATE TABLE pairs (query, longer_won, longer, shorter_won, shorter)")

    def add(self, item: Answered, scores: list[float], groups: Sequence[str]) -> None:
        self.rows += 1
        lengths = [len(text.strip()) for text in item.responses]
        self.database.executemany("INSERT INTO responses VALUES (?, ?)", zip(scores, lengths, strict=True))
        if item.best is None:
            return
        if len(self.labellers) < 5 and item.row.get("labelled_by"):
            self.labellers.add(f"{item.row['labelled_by']!s:.200}")
        logits, query = self.scale * torch.tensor([scores], dtype=torch.float64), item.row[query_column(item.row, "")]
        result = {name: value.item() for name, value in label_loss(logits, torch.tensor([item.best]), None).items()}
        figures = hash(query or self.rows), result["accuracy"], longer_wins(lengths, item.best)
        self.run("INSERT INTO pairs VALUES (?, ?, ?, ?, ?)", (figures[0], *wins_by_length(scores, lengths, item.best)))
        for name in (ALL, *groups):
            self.run("INSERT INTO items VALUES (?, ?, ?, ?, ?)", (json.dumps(name), *figures, result["confidence"]))
        if (gap := max(scores) - scores[item.best]) > 0:
            shown = {"place": item.place, "query": query, "responses": item.responses, "best": item.best}
            heapq.heappush(self.mistakes, (gap, -self.rows, shown | {"scores": scores}))
            if len(self.mistakes) > self.room:
                heapq.heappop(self.mistakes)

    def table(self, select: str, columns: int, *values: Any) -> np.ndarray:
        return np.fromiter(self.run(select, values), (float, columns))

    def accuracies(self) -> dict[str, dict[str, float]]:
        """By group."""
        found = {}
        self.run("CREATE INDEX by_name ON items (name, query)")
        for name, count, longer in self.run("SELECT name, count(*), avg(longer) FROM items GROUP BY name").fetchall():
            hits, trials = self.table("SELECT sum(hit), count(*) FROM items WHERE name = ? GROUP BY query", 2, name).T
            found[json.loads(name)] = {"items": count, **share_figures("accuracy", hits, trials), "longer_wins": longer}
        return found

    def score_by_length(self) -> list[dict[str, float]]:
        """For each tenth of the responses, from the shortest."""
        tenths = "SELECT *, ntile(10) OVER (ORDER BY length) tenth FROM responses"
        select = f"SELECT avg(length), avg(score), avg(score * score) FROM ({tenths}) GROUP BY tenth"
        return [
            {"characters": length, "mean": mean, "deviation": math.sqrt(max(square - mean**2, 0))}
            for length, mean, square in self.run(select)
        ]

    def report(self) -> dict[str, Any]:
        count, mean, length = self.run("SELECT count(*), avg(score), avg(length) FROM responses").fetchone()
        centred = "SELECT score - ? s, length - ? l FROM responses"
        ss, sl, ll = self.run(f"SELECT avg(s * s), avg(s * l), avg(l * l) FROM ({centred})", (mean, length)).fetchone()
        report = {"rows": self.rows, "responses": count, "mean": mean, "deviation": math.sqrt(ss)}
        report["length_correlation"] = sl / math.sqrt(ss * ll) if ss > 1e-20 and ll else None
        report["score_by_length"] = self.score_by_length()
        if not (groups := self.accuracies()):
            return report
        tenths = "FROM items WHERE name = ? GROUP BY min(CAST(confidence * 10 AS INTEGER), 9) ORDER BY 2"
        bins = self.run(f"SELECT count(*), avg(confidence), avg(hit) {tenths}", [json.dumps(ALL)]).fetchall()
        sums = "sum(longer_won), sum(longer), sum(shorter_won), sum(shorter)"
        report |= groups.pop(ALL) | length_report(self.table(f"SELECT {sums} FROM pairs GROUP BY query", 4))
        return report | {
            "calibration_error": sum(n * abs(expected - found) for n, expected, found in bins) / report["items"],
            "calibration": [dict(zip(("items", "confidence", "accuracy"), row, strict=True)) for row in bins],
            "groups": groups,
            "labelled_by": sorted(self.labellers),
            "mistakes": [shown for *_, shown in sorted(self.mistakes, reverse=True)],
        }
