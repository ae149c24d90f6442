"""Between text and token ids."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer

from ..settings.errors import require
from ..train_policy_accelerate import PAD
from .basics import encode

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Query:
    """A row's `query`, with any `messages` that a chat template reads in its place."""

    text: str
    messages: Messages | None = None
    place: str = "a query"  # for an error to name

    @property
    def turns(self) -> Messages:
        return self.messages or [{"role": "user", "content": self.text}]

    def __repr__(self) -> str:  # for the data's checksum
        return repr((self.text, self.messages) if self.messages else self.text)


def ids_after(to_ids: Callable[[str], list[int]], before: str, text: str) -> list[int]:
    """The ids of a text that goes on from another. SentencePiece would start it with a space if it stood alone."""
    start, both = to_ids(before) if before else [], to_ids(before + text)
    return both[len(start) :] if both[: len(start)] == start else to_ids(text)


def unescape(text: str) -> str:
    """Shells make a newline hard to type in a flag."""
    return text.replace("\\n", "\n")


@dataclass(frozen=True)
class Codec:
    """A tokenizer, and how one run or model reads text with it."""

    tokenizer: Tokenizer
    trusts_text: bool = False  # text that spells a special token is read as that token
    ends: tuple[int, ...] = ()  # the tokens at which a response stops, if it stops at any
    # A response is tokenised after its query, and a conversation with its response in the chat template. Otherwise
    # each stands alone, and only a query's own text goes into the template.
    in_context: bool = True

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @property
    def in_turns(self) -> bool:
        """Whether responses too go through a chat template."""
        return self.has_template and self.in_context

    @property
    def eos(self) -> int:
        name, eos = self.tokenizer.name_or_path, self.tokenizer.eos_token_id
        require(eos is not None, f"{name} has no EOS token to end a response; set one in its tokenizer")
        return eos

    @functools.cached_property
    def special_tokens(self) -> re.Pattern[str]:
        tokens = (re.escape(token.content) for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        return re.compile("|".join(tokens) or "(?!)")

    def encode(self, text: str) -> list[int]:
        return encode(self.tokenizer, text, self.trusts_text)

    def encode_response(self, text: str, query: str) -> list[int]:
        is_alone = self.has_template or not self.in_context
        return ids_after(self.encode, "" if is_alone else query[-32:], text)

    def decode(self, ids: Iterable[int]) -> str:
        return str(self.tokenizer.decode([token for token in ids if token != PAD], clean_up_tokenization_spaces=False))

    def decode_response(self, ids: Iterable[int]) -> str:
        """Outside a chat it goes on from its query, so it keeps the first space, which SentencePiece would drop."""
        word = [] if self.has_template else self.encode("a")
        return self.decode([*word, *ids]).removeprefix(self.decode(word))

    def single_token(self, text: str, flag: str) -> int | None:
        """The id of a text as it reads after a word, since some tokenizers add a space at the very start."""
        if not text:
            return None
        ids = ids_after(self.encode, "a", unescape(text))
        require(len(ids) == 1, f"{flag} {text!r} is {len(ids)} tokens for this model; choose a text that is one token")
        return ids[0]
