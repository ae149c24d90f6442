"""What labellers said of a comparison, beyond which response is best."""

import contextlib
import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..settings.errors import require


class Verdict(NamedTuple):
    shares: tuple[float, ...] = ()  # H1: of the judges who chose each response; empty if all chose the best
    is_tie: bool = False  # none is best, so it counts in no accuracy
    margin: float = 0  # H2: by which the best should lead
    weight: float = 1  # H3: multiplies the loss

    def mark(self) -> str:
        """For the checksum of an item's `repr`, which a plain verdict leaves alone."""
        return "" if self == PLAIN else repr(self)


PLAIN = Verdict()


def as_amount(value: Any) -> float | None:
    """A finite number of 0 or more, which an export may have quoted."""
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if not isinstance(value, bool) and 0 <= float(value) < 1e9:
            return float(value)
    return None


def read_verdict(row: dict[str, Any], count: int, place: str) -> Verdict:
    """Of a row with so many responses. A blank is the same as no column."""
    given = {name: row[name] for name in ("margin", "weight") if row.get(name) not in (None, "")}
    amounts: dict[str, Any] = {name: as_amount(value) for name, value in given.items()}
    for name, amount in amounts.items():
        shown = f"{place} has `{name}` {json.dumps(given[name], default=str)[:40]}"
        require(
            amount is not None, f"{shown}; give a number of 0 or more, or rename it (or lmhp-prepare --ignore_columns)"
        )
    if (votes := row.get("vote_shares")) is None:
        return Verdict(**amounts)
    shares: list[Any] = list(map(as_amount, votes)) if isinstance(votes, list) else []
    is_valid = len(shares) == count and None not in shares and any(shares)
    require(is_valid, f"{place} has odd `vote_shares`; give a number of 0 or more for each of its {count} responses")
    return Verdict(tuple(share / math.fsum(shares) for share in shares), row.get("best") is None, **amounts)


def require_weight(verdicts: Iterable[Verdict], name: str) -> None:
    require(any(verdict.weight for verdict in verdicts), f"every `weight` in {name} is 0; raise some, or rename it")
