"""What the tools need before they import a trainer, which takes seconds, or in place of importing one."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer


def offer_names(namespace: dict[str, Any], *modules: ModuleType) -> None:
    """Programs import these modules' names from the script that `namespace` belongs to. The first to have one wins."""
    for module in modules:
        for name, value in vars(module).items():
            if not name.startswith("_"):
                namespace.setdefault(name, value)


# Copied from train_policy_accelerate.py: InputError to as_command
class InputError(Exception):
    """A fault in the flags or the files. Its message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def printable(text: str) -> str:
    """Text for one line of a terminal. Newlines, control codes and what its encoding lacks are spelt out."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return text.encode(encoding := sys.stdout.encoding or "utf-8", "backslashreplace").decode(encoding)


@contextlib.contextmanager
def as_command(if_interrupted: str = "pass --resume to go on from any checkpoint") -> Iterator[None]:
    """Bad input ends in one line, and status 2."""
    try:
        yield
    except InputError as error:
        time.sleep(5 * (os.environ.get("RANK", "0") != "0"))  # if the main rank fails too, only it is heard
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print(f"\nInterrupted; {if_interrupted}.", file=sys.stderr)
        sys.exit(130)


# Copied from train_policy_accelerate.py: first_line to explained
def first_line(error: BaseException) -> str:
    return str(error).strip().split("\n")[0][:200] or type(error).__name__


@contextlib.contextmanager
def explained(what: str, fix: str) -> Iterator[None]:
    """Libraries fail in many ways on a wrong name or a damaged file. Each becomes one line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot {what} ({first_line(error)}); {fix}") from error


# Copied from train_policy_accelerate.py: flatten
def flatten(settings: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        yield from flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


# Copied from train_policy_accelerate.py: DATA_SUFFIXES
DATA_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".gz", ".parquet")


# Copied from train_policy_accelerate.py: is_hub_id
def is_hub_id(name: str) -> bool:
    """Whether a name is worth asking the Hub for, rather than a path or a mistyped one."""
    shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not name.endswith((*DATA_SUFFIXES, ".pt", ".bin"))
    return bool(shaped) and not Path(name).exists() and Path(name).parts[0] not in ("data", "models")


# Copied from train_policy_accelerate.py: encode
def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """The text alone, with no BOS or EOS. Text that spells a special token stays text, unless it is trusted."""
    split = not getattr(tokenizer, "trusts_text", False)
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=split, verbose=False)


# Copied from train_reward_accelerate.py: GPT2_EOS
GPT2_EOS, GPT2_PAD = 50256, 50259


# Copied from train_reward_accelerate.py: known_groups
def known_groups(groups: dict[str, Any]) -> dict[str, str]:
    """As text. A table with gaps, once saved, has 7.0 for 7 and NaN for null."""
    names = {kind: f"{name:.15g}" if isinstance(name, float) else name for kind, name in groups.items()}
    return {kind: str(name).strip() for kind, name in names.items() if name not in (None, "nan")}
