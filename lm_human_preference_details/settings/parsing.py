"""From a command line to settings. A flag beats a preset, a preset a default, and each value keeps its origin."""

import argparse
import contextlib
import copy
import io
import json
import math
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from operator import attrgetter
from typing import Any, Self, TypeVar

import tyro

from .errors import InputError, require

Values = dict[str, Any]  # by dotted name, such as ppo.lr


def flatten(settings: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        yield from flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


@dataclass
class Settings:
    """The base of each command's flags."""

    # For each value that is not the default: "flag", "preset" or "record", and the value itself.
    origins: tyro.conf.Suppress[dict[str, Any]] = field(default_factory=dict, kw_only=True, compare=False, repr=False)

    def record(self) -> dict[str, Any]:
        """As nested JSON."""
        return {name: value for name, value in asdict(self).items() if name != "origins"}

    def values(self) -> Values:
        return dict(flatten(self.record()))

    def origin(self, flag: str) -> str:
        """A value that a program has changed counts as a flag."""
        origin, value = self.origins.get(flag) or ("default", attrgetter(flag)(type(self)()))
        return origin if attrgetter(flag)(self) == value else "flag"

    def is_given(self, flag: str) -> bool:
        """If not, the value only describes a published run, and may give way to the user's own data."""
        return self.origin(flag) not in ("default", "preset")

    def with_values(self, values: Values, origin: str) -> Self:
        changed = copy.deepcopy(self)
        for flag, value in values.items():
            *groups, name = flag.split(".")
            setattr(attrgetter(".".join(groups))(changed) if groups else changed, name, value)
            changed.origins[flag] = origin, value
        return changed


Args = TypeVar("Args", bound=Settings)


def require_range(args: object, low: float, high: float, flags: str, open_below: bool = False) -> None:
    """Each of the space-separated flags is None or a finite number from low to high."""
    bounds = f"above {low}" if open_below else f"at least {low}"
    if high < math.inf:
        bounds += f" and at most {high}"
    for flag in flags.split():
        if (value := attrgetter(flag)(args)) is not None:
            fits = math.isfinite(value) and low <= value <= high and not (open_below and value == low)
            require(fits, f"--{flag} is {value}; give a number {bounds}")


def gather_sources(words: Sequence[str]) -> list[str]:
    """Each model or function among the flags begins a source of reward. An empty one drops those of its kind before it.

    Returns the words with the first source's flags, and with the others as JSON.
    """
    parser, kinds = argparse.ArgumentParser(add_help=False, allow_abbrev=False), ("trained_model", "function")
    for name in (*kinds, "label", "pair", "weight"):
        spellings = {f"--rewards.{name}", f"--rewards.{name}".replace("_", "-")}
        named: Any = lambda text, name=name: (name, text)  # noqa: E731
        parser.add_argument(*spellings, dest="given", action="append", nargs="?", type=named)
    found, rest = parser.parse_known_args(words)
    require(all(found.given or []), "a --rewards. flag lacks its value; see --help")
    sources: list[dict[str, str]] = [{}]
    for name, text in found.given or []:
        if name in kinds and not text:
            sources = [source for source in sources if not source.get(name)] or [{}]
        elif name in kinds and any(map(sources[-1].get, kinds)):
            sources.append({})
        sources[-1][name] = text
    first, *others = sources
    if others:
        first["others"] = json.dumps(others)
    return rest + [f"--rewards.{name}={text}" for name, text in first.items()]


def parse_flags(kind: Any, words: Sequence[str], description: str, **options: Any) -> Any:
    """With tyro's boxed complaints cut down to one line."""
    if "rewards" in [part.name for part in fields(kind)]:
        words = gather_sources(words)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            config = (tyro.conf.AvoidSubcommands,)
            return tyro.cli(kind, args=words, description=description, use_underscores=True, config=config, **options)
    except SystemExit as stop:
        if not stop.code:
            raise
        below_title = re.sub(r"\x1b\[[\d;]*m|│", "", complaint.getvalue()).partition("\n")[2]
        first_part = next(filter(str.strip, re.split(r"[╰─-]{4,}", below_title)), "the flags are wrong")
        raise InputError(" ".join(first_part.split()) + "; see --help") from None


def typed_flags(words: Sequence[str]) -> set[str]:
    """By dotted name. A switch is named by its `no_` form too."""
    names = {word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")}
    return names | {re.sub(r"\bno_", "", name) for name in names}


def parse(
    kind: type[Args], argv: Sequence[str] | None, summary: str, presets: dict[str, Values], record: Values | None = None
) -> Args:
    """`--task NAME` chooses the defaults, so other flags override it wherever they stand. Else a `record` does."""
    parser, names = argparse.ArgumentParser(add_help=False, allow_abbrev=False), ", ".join(presets)
    parser.add_argument("--print_flags", "--print-flags", action="store_true")
    description = f"{summary}\n\n"
    if presets:
        parser.add_argument("--task", nargs="?", const="")
        description += f"--task NAME starts from ready settings: {names}. "
    description += "--print_flags prints every setting as JSON, and stops."
    chosen, words = parser.parse_known_args(argv, argparse.Namespace(task=None))
    if chosen.task is None:
        default = kind().with_values(record or {}, "record")
    else:
        require(chosen.task in presets, f"--task {chosen.task} is unknown; give one of {names}")
        default = kind().with_values(presets[chosen.task], "preset")
    args = parse_flags(kind, words, description, default=default)
    typed = typed_flags(words)
    args = args.with_values({flag: value for flag, value in args.values().items() if flag in typed}, "flag")
    if chosen.print_flags:
        print(json.dumps(args.record()))
        sys.exit(0)
    return args
