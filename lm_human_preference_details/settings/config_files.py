"""--config FILE: settings in YAML or JSON, written by hand, by --print_flags or by a run."""

import contextlib
import dataclasses
import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic
import yaml

from .errors import InputError, explained, require
from .naming import flag_types, no_such_flag
from .origins import Values, blank
from .records import check_version, trainer_of

MAX_BYTES = 2**24
# A run's record says what was allowed once. That is no request to do it again.
PERMISSIONS = "overwrite", "resume", "allow_changes", "upload_model", "hf_public", "trust_remote_code"
HOLD_JSON = r"task\.chat_template_kwargs|\w*rewards\.others"


class Loader(yaml.SafeLoader):
    """Unlike its parent, it reads 1e-5 as a number, and lets no second entry of a name hide the first."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        require_each_once([(name.value, value) for name, value in node.value])
        return super().construct_mapping(node, deep)


def require_each_once(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    found = {}
    for name, value in pairs:
        require(str(name) not in found, f"the --config file has {name!s:.40} twice; keep one")
        found[str(name)] = value
    return found


Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def load(path: Path) -> Any:
    with explained(f"read {path}", "give --config a file of YAML or JSON in UTF-8"), path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
        require(len(data) <= MAX_BYTES, f"{path} is over the limit of 16 MiB; give --config a file of settings")
        with contextlib.suppress(ValueError):  # YAML has no place for JSON's tabs and surrogate pairs
            return json.loads(data, object_pairs_hook=require_each_once)
        try:
            return yaml.load(data, Loader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InputError(f"{path} line {line} is not YAML ({error.problem}); mend it") from None


def entries(content: dict[Any, Any], types: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By dotted name. Groups may be nested, or written with dots."""
    for name, value in content.items():
        flag = prefix + str(name).replace("-", "_")
        if isinstance(value, dict) and any(known.startswith(f"{flag}.") for known in types):
            yield from entries(value, types, f"{flag}.")
        else:
            yield ("rewards.adaptive_kl.target" if (flag, value) == ("rewards.adaptive_kl", None) else flag), value


def as_type(value: Any, kind: Any, flag: str, path: Path) -> Any:
    wrong = f"{path} has {type(value).__name__ if isinstance(value, list | dict) else repr(value):.40} for {flag}"
    if re.fullmatch(HOLD_JSON, flag) and isinstance(value, list | dict):
        with explained(f"read {flag} in {path}", "write what JSON can hold"):
            return json.dumps(value)
    if kind == tuple[str, ...] and isinstance(value, str):
        return (value,)
    is_switch = bool in (kind, *typing.get_args(kind))
    require(is_switch or not isinstance(value, bool), f"{wrong}, which is no switch; give a number, or text in quotes")
    try:
        return pydantic.TypeAdapter(kind, config={"coerce_numbers_to_str": True}).validate_python(value)
    except pydantic.ValidationError as error:
        raise InputError(f"{wrong} ({error.errors()[0]['msg']}); see --help") from None


def read_config(path: Path, kind: Any) -> tuple[Values, str | None]:
    """Its values for a command with this `kind` of flags, and any preset that it names with `task: NAME`."""
    content, types = load(path), flag_types(kind)
    require(isinstance(content, dict), f"{path} holds no settings; write a line such as `seed: 2` for each")
    preset = content.pop("task") if isinstance(content.get("task"), str) else None
    if "format_version" in content:  # a record, which holds more than flags
        with explained(f"read {path}", "give --config a run's args.json"):
            check_version(content, path)
        is_own = trainer_of(content) and trainer_of(content) == trainer_of(dataclasses.asdict(blank(kind)))
        require(is_own, f"{path} is no record of this command's; give it to the one that wrote it")
        preset = content.get("preset") or None
        found = [(flag, value) for flag, value in entries(content, types) if flag in types and flag not in PERMISSIONS]
    else:
        found = list(entries(content, types))
    values = {}
    for flag, value in require_each_once(found).items():
        if flag not in types:
            raise InputError(no_such_flag(flag, types, f"{path} has "))
        values[flag] = as_type(value, types[flag], flag, path)
    return values, preset
