"""Turning a doubt about a source into a whole command for each meaning. Each is tried on the first rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..settings.errors import InputError
from .columns import Ambiguous
from .flags import GENERAL, Args, as_command_line, as_flags
from .layouts import read_table
from .rows import by_key, readable
from .terminal import abridged, say

MAX_COMMANDS, MAX_QUESTIONS = 12, 4
ADDING = ("ignore_columns", "skip_rows", "verdict_values")  # an answer adds to what these held


def answers_to(
    ambiguity: Ambiguous, args: Args, added: tuple[str, ...] = (), depth: int = 1
) -> Iterator[tuple[str, Args]]:
    """A meaning that raises another doubt gives way to that one's, and one that converts no row is left out."""
    for text, flags in itertools.islice(ambiguity.meanings.items(), 2 * MAX_COMMANDS):
        changes: dict[str, Any] = {
            name: getattr(args, name) + value if name in ADDING else value for name, value in flags.items()
        }
        if (settled := replace(args, **changes)) == args:
            continue
        try:
            columns, layout = read_table(ambiguity.columns.first_table(), settled)
            has_use = {*added, *flags} <= {*layout.flags.split(), *GENERAL}
            if has_use and any(list(readable(layout.read, map(by_key, columns.rows)))):
                yield text, settled
        except Ambiguous as further:
            for more, last in (
                answers_to(further, settled, (*added, *flags), depth + 1) if depth < MAX_QUESTIONS else ()
            ):
                yield f"{text}, and {more}", last
        except InputError:
            pass


def with_commands(ambiguity: Ambiguous, args: Args) -> InputError:
    """Print the commands, and return the error that follows them."""
    choices = []
    for text, settled in itertools.islice(answers_to(ambiguity, args), MAX_COMMANDS):
        say(f"If {abridged(text)}:")
        say(f"  {as_command_line(settled)}")
        choices.append(as_flags({name: value for name, value in vars(settled).items() if value != getattr(args, name)}))
    if not choices:
        return ambiguity
    fix = "pass " + " or ".join(choices if len(choices) <= 6 else [*choices[:6], "the like"])
    if ambiguity.fix:
        fix = f"{ambiguity.fix}; or {fix}"
    return InputError(f"{ambiguity.cause}; {fix}, as in the {'commands' if len(choices) > 1 else 'command'} above")
