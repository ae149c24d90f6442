"""Each value keeps its origin, and one rule decides between them.

A flag beats a config file, which beats a preset. What is still open is then offered to the run that --resume goes on
with, the earlier stage's record, the model and the data, in that order. The rest keeps its published default.
"""

import copy
import functools
import shlex
from collections.abc import Iterator
from dataclasses import MISSING, asdict, dataclass, field, fields
from operator import attrgetter
from typing import Any, Self

import tyro

from .errors import tell

Values = dict[str, Any]  # by dotted name, such as ppo.lr
GIVEN = "flag", "config"
RUN, MODEL, DATA = "the run that goes on", "the model", "the data"


def flatten(settings: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        yield from flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


def blank(kind: Any) -> Any:
    """With every default, and tyro's mark where there is none."""
    required = (part.name for part in fields(kind) if part.default is part.default_factory is MISSING)
    return kind(**dict.fromkeys(required, tyro.MISSING))


def assign(args: Any, values: Values) -> None:
    for flag, value in values.items():
        *groups, name = flag.split(".")
        setattr(functools.reduce(getattr, groups, args), name, value)


def as_flag(flag: str, value: Any) -> str:
    """As it would be typed."""
    if isinstance(value, bool):
        group, dot, name = flag.rpartition(".")
        return f"--{flag}" if value else f"--{group}{dot}no_{name}"
    return shlex.join([f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])])


@dataclass(kw_only=True)
class Settings:
    """The base of each command's flags."""

    # For each value that is not the default: where it came from, and the value itself.
    origins: tyro.conf.Suppress[dict[str, Any]] = field(default_factory=dict, compare=False, repr=False)
    preset: tyro.conf.Suppress[str] = field(default="", compare=False)  # what --task named
    print_flags: bool = False  # print the final value of every setting as JSON, and stop

    def record(self) -> dict[str, Any]:
        """As nested JSON."""
        return {name: value for name, value in asdict(self).items() if name not in vars(Settings())}

    def values(self) -> Values:
        return dict(flatten(self.record()))

    def origin(self, flag: str) -> str:
        """A value that a program has changed counts as a flag."""
        origin, value = self.origins.get(flag) or ("default", attrgetter(flag)(blank(type(self))))
        return origin if attrgetter(flag)(self) == value else "flag"

    def is_given(self, flag: str) -> bool:
        return self.origin(flag) in GIVEN

    def is_open(self, *flags: str) -> bool:
        """Whether nothing has set any of these yet."""
        values = self.values()
        return all(self.origin(flag) == "default" for flag in flags if flag in values)

    def goes_on(self) -> bool:
        """Whether they are those of a run that has begun, and must be allowed to end."""
        return any(origin == RUN for origin, _ in self.origins.values())

    def with_values(self, values: Values, origin: str) -> Self:
        assign(changed := copy.deepcopy(self), values)
        changed.origins |= {flag: (origin, value) for flag, value in values.items()}
        return changed

    def decide(self, values: Values, origin: str) -> Self:
        """`with_values`, in the open. A switch or an empty text that stays as it was goes without saying."""
        before = self.values()
        news = [
            as_flag(flag, value)
            for flag, value in values.items()
            if value != before[flag] or (value and not isinstance(value, bool))
        ]
        if news:
            tell(f"From {origin}: {' '.join(news)}")
        return self.with_values(values, origin)

    def offer(self, values: Values, origin: str) -> Self:
        """Take those of the values that this command has a flag for, and that are still open."""
        own = self.values()
        return self.decide({flag: values[flag] for flag in values if flag in own and self.is_open(flag)}, origin)
