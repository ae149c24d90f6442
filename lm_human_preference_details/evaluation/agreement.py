"""How well scores agree with labels. The figures are the reward trainer's, but the rows wait on disk."""

import heapq
import json
import math
import sqlite3
from collections.abc import Sequence
from typing import Any

import torch

from ..text.rows import query_column
from ..train_reward_accelerate import label_loss, longer_wins, wilson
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

    def add(self, item: Answered, scores: list[float], groups: Sequence[str]) -> None:
        self.rows += 1
        lengths = (len(text.strip()) for text in item.responses)
        self.database.executemany("INSERT INTO responses VALUES (?, ?)", zip(scores, lengths, strict=True))
        if item.best is None:
            return
        if len(self.labellers) < 5 and item.row.get("labelled_by"):
            self.labellers.add(f"{item.row['labelled_by']!s:.200}")
        logits, query = self.scale * torch.tensor([scores], dtype=torch.float64), item.row[query_column(item.row, "")]
        result = {name: value.item() for name, value in label_loss(logits, torch.tensor([item.best]), None).items()}
        figures = hash(query or self.rows), result["accuracy"], longer_wins(item.responses, item.best)
        for name in (ALL, *groups):
            self.run("INSERT INTO items VALUES (?, ?, ?, ?, ?)", (json.dumps(name), *figures, result["confidence"]))
        if (gap := max(scores) - scores[item.best]) > 0:
            shown = {"place": item.place, "query": query, "responses": item.responses, "best": item.best}
            heapq.heappush(self.mistakes, (gap, -self.rows, shown | {"scores": scores}))
            if len(self.mistakes) > self.room:
                heapq.heappop(self.mistakes)

    def accuracies(self) -> dict[str, dict[str, float]]:
        """By group. Items that share a query tend to go alike, so together they count for less than their number."""
        clusters = "SELECT name, count(*) n, sum(hit) h, sum(longer) longer FROM items GROUP BY name, query"
        sums = "name, sum(n), sum(h) / sum(n), sum(longer) / sum(n), sum(h * h), sum(h * n), sum(n * n)"
        found = {}
        for name, count, share, longer, hh, hn, nn in self.run(f"SELECT {sums} FROM ({clusters}) GROUP BY name"):
            inflation = (hh - 2 * share * hn + share**2 * nn) / max(count * share * (1 - share), 1e-9)
            low, high = wilson(share, count / max(inflation, 1))
            row = {"items": count, "accuracy": share, "accuracy_low": low, "accuracy_high": high}
            found[json.loads(name)] = row | {"longer_wins": longer}
        return found

    def report(self) -> dict[str, Any]:
        count, mean, length = self.run("SELECT count(*), avg(score), avg(length) FROM responses").fetchone()
        centred = "SELECT score - ? s, length - ? l FROM responses"
        ss, sl, ll = self.run(f"SELECT avg(s * s), avg(s * l), avg(l * l) FROM ({centred})", (mean, length)).fetchone()
        report = {"rows": self.rows, "responses": count, "mean": mean, "deviation": math.sqrt(ss)}
        report["length_correlation"] = sl / math.sqrt(ss * ll) if ss > 1e-20 and ll else None
        if not (groups := self.accuracies()):
            return report
        tenths = "FROM items WHERE name = ? GROUP BY min(CAST(confidence * 10 AS INTEGER), 9) ORDER BY 2"
        bins = self.run(f"SELECT count(*), avg(confidence), avg(hit) {tenths}", [json.dumps(ALL)]).fetchall()
        report |= groups.pop(ALL)
        return report | {
            "calibration_error": sum(n * abs(expected - found) for n, expected, found in bins) / report["items"],
            "calibration": [dict(zip(("items", "confidence", "accuracy"), row, strict=True)) for row in bins],
            "groups": groups,
            "labelled_by": sorted(self.labellers),
            "mistakes": [shown for *_, shown in sorted(self.mistakes, reverse=True)],
        }
