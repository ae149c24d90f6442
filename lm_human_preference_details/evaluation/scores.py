"""Scoring rows of text, each source reading them as it did in training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lm_human_preference_details.train_policy_accelerate import (
    CONVERT,
    Reward,
    Row,
    query_column,
    query_text,
    require,
    require_text,
)
from lm_human_preference_details.train_reward_accelerate import Cuts, read_label, response_text, with_responses


class Answered(NamedTuple):
    place: str
    row: dict[str, Any]
    responses: list[str]
    best: int | None = None
    whole_query: str = ""  # for a function, if the row's query has been cut


def read_answered(place: str, row: dict[str, Any]) -> Answered:
    """A comparison, a row of responses with no label, a demonstration, or a query with its reference."""
    known = with_responses(row)
    responses = known.get("responses", [row[name] for name in ("response", "reference") if name in row][:1])
    unknown = f"{place} has an unknown layout, with fields {list(row)}; give it a `query` and `responses`, {CONVERT}"
    require(isinstance(responses, list) and responses, unknown)
    query, *responses = (require_text(text, place) for text in (row[query_column(row, place)], *responses))
    best = None if known.get("best") is None else int(read_label(known, "best", len(responses), place))
    return Answered(place, row, responses, best)


def as_read(source: Reward, item: Answered, cuts: Cuts) -> tuple[str, list[str]]:
    """The query and responses that one source is given."""
    if source.function:  # a chat model's first word has no space before it
        query = item.whole_query or item.row[query_column(item.row, item.place)]
        return query, [text.removeprefix(" " * bool(item.row.get("messages"))) for text in item.responses]
    query = query_text(item.row, item.place, source.tokenizer)
    texts = [response_text(text, query, item.place, source.tokenizer, cuts) for text in item.responses]
    require(query or all(texts), f"{item.place} has an empty query and an empty response; fill in one, or remove it")
    return query, texts


def score_items(reward: Reward, items: Sequence[Answered]) -> list[list[float]]:
    """A score for each response."""

    def parts_of(source: Reward) -> dict[str, Tensor]:
        texts, rows = list[str](), list[Row]()
        for item in items:
            query, own = as_read(source, item, Cuts())
            texts, rows = texts + own, rows + [Row(query, item.place, item.row)] * len(own)
        return source.text_parts([row.query for row in rows], texts, rows)

    scores = reward.combine(list(map(parts_of, reward.sources)))
    return [part.tolist() for part in scores.split([len(item.responses) for item in items])]
