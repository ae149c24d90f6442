"""The flags of prepare_data.py."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import tyro

from lm_human_preference_details.tool_basics import InputError

if TYPE_CHECKING:
    pass


@dataclass
class Args:
    # a file, a folder or a Hub id. Limits: a line or row of 16 Mi characters; JSON 100 levels deep; a packed file that
    # unpacks to 100 times its size or 64 MiB, whichever is more
    source: tyro.conf.Positional[str]
    output_dir: str  # receives {train,test}/{comparisons,demonstrations,queries}.jsonl
    test_fraction: float | None = None  # share to hold out; 0 keeps all in train; None is the source's split, or 0.1
    min_gap: float = 1.0  # ratings: the least difference between two texts that are compared
    query_words: int = 4  # ratings without prompts: words of a text that make its query
    seed: int = 1  # seeds the split and the pairing
    overwrite: bool = False  # replace data that this script wrote to output_dir before
    tokenizer: str = "openai-community/gpt2"  # summaries: the model whose tokens measure a query; a Hub id or a folder
    query_length: int = 512  # summaries: the most tokens of a Reddit post in its template
    article_length: int = 1919  # summaries: the most tokens of a news article in its template
    prompt_column: tuple[str, ...] = ()  # several are joined; a table without a header has the columns 1, 2 and so on
    chosen_column: str | None = None  # the better of two answers
    rejected_column: str | None = None  # the worse of two answers
    response_column: str | None = None  # the one answer, or the text that is rated
    rating_column: str | None = None  # higher is better; '' leaves the source's ratings unused
    answer_columns: tuple[str, ...] = ()  # several answers: a column each, or one that holds a list
    verdict_column: tuple[str, ...] = ()  # what says which of several answers is better: one column, or one each
    # what the verdict is; docs/data.md has an example of each
    verdict_kind: Literal["winner", "ballots", "votes", "scores", "ranks", "order", "pairs", "best_first"] | None = None
    count_from: Literal[0, 1] | None = None  # the number by which a verdict names the first answer
    transcript: bool = False  # write even a single turn as "Human: ... Assistant:", as longer dialogues are
    verbatim: bool = False  # add no space or cue between a prompt and its answer, and trim no cell
    read_as: Literal["json", "table", "lines", "paragraphs"] | None = None  # what a text file holds
    encoding: str | None = None  # of text files; None tells UTF-8, UTF-16 and Windows-1252 apart
    only: str = "*"  # a pattern for the files, sheets or splits to read, such as '*_prefs'
    hub_config: str | None = None  # the configuration of a Hub dataset that has several


COLUMN_FLAGS = "prompt_column chosen_column rejected_column response_column rating_column answer_columns verdict_column"


def flagged(args: Args, flags: str = COLUMN_FLAGS) -> list[str]:
    """The columns that these flags name."""
    values = (getattr(args, flag) for flag in flags.split())
    return [name for value in values if value for name in ([value] if isinstance(value, str) else value)]


# Copied from train_policy_accelerate.py: parse_flags
def parse_flags(argv: Sequence[str] | None, description: str, **options: Any) -> Any:
    """Parse the command line, with tyro's boxed complaints cut down to one line."""
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            kind, config = options.pop("kind", Args), (tyro.conf.AvoidSubcommands,)
            return tyro.cli(kind, args=argv, description=description, use_underscores=True, config=config, **options)
    except SystemExit as stop:
        if not stop.code:
            raise
        below_title = re.sub(r"\x1b\[[\d;]*m|│", "", complaint.getvalue()).partition("\n")[2]
        first_part = next(filter(str.strip, re.split(r"[╰─-]{4,}", below_title)), "the flags are wrong")
        raise InputError(" ".join(first_part.split()) + "; see --help") from None
