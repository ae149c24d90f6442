"""A user's function as a source of reward."""

import importlib.util
import inspect
import math
import re
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..engine.files import file_checksum
from ..engine.process import UNDO
from ..settings.common import RewardSource
from ..settings.errors import InputError, explained, require
from ..text.queries import Row

CALLING = threading.Event()  # set while a function runs


class NoAnswer(SystemExit):
    """Raised inside a function that keeps a run from stopping. Its `except Exception` lets this through."""


class RewardFunction:
    def __init__(self, source: RewardSource) -> None:
        is_alone = source.trained_model in ("", RewardSource.trained_model)
        require(is_alone, "a source is a model or a function; add `others`")
        require(source.pair is None, "--rewards.pair is for an encoder, not a function; drop it")
        require(not source.label, "--rewards.label is for a classifier, not a function; put it after one")
        self.name, self.source, self.function = source.function, source, load_function(source.function)
        self.columns = named_columns(self.function, self.name)

    def score(self, rows: Sequence[Row], responses: list[str]) -> dict[str, Tensor]:
        """What it returns, by name: each [B]. A plain list has the name ""."""
        name, parts = self.name, {}
        fix = "make it return one finite number for each response, or a dict of such lists"
        wanted = [key for key in self.columns if any(key in row.columns for row in rows)]
        columns = {key: [row.columns.get(key) for row in rows] for key in wanted}
        try:
            CALLING.set()
            result = self.function([row.query for row in rows], list(responses), **columns)
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = frames[-2 if isinstance(error, NoAnswer) else -1]  # the last is then the signal's handler
            raise InputError(f"{name} raised {error!r:.200} at {frame.filename} line {frame.lineno}; {fix}") from error
        finally:
            CALLING.clear()
        for key, values in result.items() if isinstance(result, dict) and result else [("", result)]:
            with explained(f"read what {name} returned, {values!r:.60}, as numbers", fix):
                parts[str(key)] = scores = torch.tensor([float(score) for score in values])
            found = f"{name} (in {key!r}) returned" if key else f"{name} returned"
            last = rows[min(len(scores), len(rows) - 1)].place
            miscounted = f"{found} {len(scores)} scores for {len(rows)} responses, at {last}"
            require(len(scores) == len(rows), f"{miscounted}; {fix}")
            for score, response, row in zip(scores.tolist(), responses, rows, strict=True):
                require(
                    math.isfinite(score), f"{found} {score} for the response {response!r:.60} to {row.place}; {fix}"
                )
        return parts

    def fingerprint(self) -> dict[str, Any]:
        """What a resumed run knows it by: its name, its file, and the neighbours that the file imports."""
        file_name, _, name = self.name.rpartition(":")
        files, folder = [Path(file_name)], Path(file_name).parent
        for file in files:  # which grows
            imports = re.findall(r"(?m)(?:^|;)\s*(?:from|import) (.*)", file.read_text("latin-1"))
            for word in re.findall(r"\w+", " ".join(imports)):
                files += {*folder.glob(f"{word}.py"), *folder.glob(f"{word}/**/*.py")} - set(files)
        return {"name": name, "code": sorted(map(file_checksum, files))}


def load_function(source: str) -> Any:
    file_name, _, name = source.rpartition(":")
    spec = importlib.util.spec_from_file_location("reward_function", file_name)
    if not spec or not Path(file_name).is_file():
        raise InputError(f"{source} names no Python file; give --rewards.function FILE.py:NAME")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(folder := str(Path(file_name).resolve().parent))  # so that it can import its neighbours
    UNDO.callback(sys.path.remove, folder)
    with explained(f"run {file_name}", "mend that file"):
        # Not an import, which takes cached bytecode for current if the file's size and second are the same.
        exec(compile(Path(file_name).read_bytes(), spec.origin or file_name, "exec"), vars(module))
    require(callable(getattr(module, name, None)), f"{file_name} has no function {name}; check --rewards.function")
    return getattr(module, name)


def named_columns(function: Any, name: str) -> dict[str, bool]:
    """Its arguments after the first two, and whether it needs each. One with a default other than None is its own."""
    with explained(f"call {name}", "give it the arguments (queries, responses), and then any columns"):
        given = (signature := inspect.signature(function)).bind_partial([], []).arguments
    columns = {}
    for argument in signature.parameters.values():
        is_needed, is_further = argument.default is argument.empty, argument.name not in given
        if is_further and "VAR" not in argument.kind.name and (is_needed or argument.default is None):
            columns[argument.name] = is_needed
    return columns
