"""The query and the responses of one row, checked."""

import re
from typing import Any

from ..settings.errors import require, warn_later
from .chat import SEAM, shielded, without_template
from .codec import Codec, Query
from .cutting import Cuts
from .rows import CONVERT, query_column, require_text


def users_text(value: Any, place: str, codec: Codec, role: str = "user") -> str:
    text = require_text(value, place)
    for token in shielded(codec, text, role).split(SEAM)[1:2]:
        found = f"{place} spells the special token {token:.40}, which here and in any other row is read as plain text"
        warn_later("special", f"{found}; if you trust the data, pass --task.trust_special_tokens")
    return text


def read_query(row: dict[str, Any], place: str, codec: Codec) -> Query:
    text, messages = require_text(row[query_column(row, place)], place), row.get("messages")
    if messages and "query" in row and codec.in_context:
        is_sound = isinstance(messages, list) and all(
            isinstance(turn, dict) and type(turn.get("role")) is type(turn.get("content")) is str for turn in messages
        )
        if is_sound and messages[-1]["role"] != "assistant":
            for turn in messages if codec.has_template else Query(text).turns:
                users_text(turn["content"], place, codec, turn["role"])
            return Query(text or messages[-1]["content"], messages, place)
        odd = f"{place} has `messages` that are not the {{role, content}} turns before the response"
        require(is_sound or not codec.has_template, f"{odd}; mend them, {CONVERT}")
        warn_later("messages", f"{odd}, so its `query` is read; end them with the user's turn")
    if codec.in_turns and re.match(r"\s*(System|Human):.*\nAssistant:\s*$", text, re.S):
        fix = "lmhp-prepare gives it `messages`"
        warn_later("transcript", f"{place} is a transcript, which the template reads as one turn; {fix}")
    query = without_template(codec, text, place)
    users_text(query.text, place, codec)
    return query


def read_response(value: Any, query: Query, place: str, codec: Codec, cuts: Cuts) -> str:
    """As written, except that a chat template does the work of the space that parts it from its query."""
    text = users_text(value, place, codec, "assistant")
    is_glued = bool(query.text[-1:].strip()) and text[:1].isalpha() and not codec.has_template
    repeats = bool(query.text) and text.startswith(query.text)
    cuts.note(place, "response(s) repeat their query (lmhp-prepare mends that)", repeats)
    cuts.note(place, "response(s) follow their query with no space (lmhp-prepare mends that)", is_glued)
    return text.removeprefix(" ") if codec.has_template else text
