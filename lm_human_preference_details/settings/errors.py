"""Errors of one line, and warnings."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

PENDING_WARNINGS: dict[str, str] = {}  # by kind; one that has been shown is empty


class InputError(Exception):
    """A fault in the flags or the files. Its message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def first_line(error: BaseException) -> str:
    return str(error).strip().split("\n")[0][:200] or type(error).__name__


@contextlib.contextmanager
def explained(what: str, fix: str) -> Iterator[None]:
    """Libraries fail in many ways on a wrong name or a damaged file. Each becomes one line."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # a user's code may call sys.exit
        raise InputError(f"cannot {what} ({first_line(error)}); {fix}") from error


def printable(text: str) -> str:
    """Text for one line of a terminal. Newlines, control codes and what its encoding lacks are spelt out."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return text.encode(encoding := sys.stdout.encoding or "utf-8", "backslashreplace").decode(encoding)


def is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def tell(message: str) -> None:
    """Print one line, on the main rank."""
    if is_main_rank():
        print(printable(message))


def warn(message: str) -> None:
    if is_main_rank():
        print(f"warning: {printable(message)}", file=sys.stderr)


def warn_later(kind: str, message: str) -> None:
    """Keep the first warning of each kind for `show_warnings`, so that bad input still ends in one line."""
    PENDING_WARNINGS.setdefault(kind, message)


def show_warnings() -> None:
    for kind, message in PENDING_WARNINGS.items():
        if message:
            warn(message)
            PENDING_WARNINGS[kind] = ""


@contextlib.contextmanager
def as_command(if_interrupted: str = "pass --resume to go on from any checkpoint") -> Iterator[None]:
    """Bad input ends in one line, and status 2."""
    try:
        yield
    except InputError as error:
        if not is_main_rank():
            time.sleep(5)  # if the main rank fails too, only it is heard
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print(f"\nInterrupted; {if_interrupted}.", file=sys.stderr)
        sys.exit(130)
