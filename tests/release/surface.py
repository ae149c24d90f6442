"""What a checkout offers to programs: its public names, their arguments, its flags and their defaults."""

import argparse
import ast
import contextlib
import dataclasses
import importlib
import inspect
import json
import re
import tomllib
from unittest import mock

from support import ROOT, definitions, ppo

NEEDS_TRL = "benchmark.trl_peer"  # the benchmark's other side, which no program imports


def written(default):
    """The same on every run and machine."""
    if isinstance(default, int) and not isinstance(default, bool):
        return str(int(default))
    return "a function" if callable(default) else repr(default)


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "by name: "}
    return [
        marks.get(it.kind.name, "") + it.name + ("" if it.default is it.empty else f"={written(it.default)}")
        for it in parameters
    ]


def describe(module, name):
    """A function's or a class's arguments, in order. A constant or an attribute has none."""
    value = module
    for part in name.split("."):
        value = getattr(value, part)
    is_ours = getattr(value, "__module__", "").startswith(("lm_human_preference_details", "benchmark"))
    with contextlib.suppress(ValueError, TypeError):
        return arguments(value) if is_ours else []
    return []


def public_names(path):
    for name, text in definitions(path):
        names = re.findall(r"\w+", name)  # an assignment may unpack
        node = ast.parse(text).body[0]
        if isinstance(node, ast.ClassDef):
            names += [f"{name}.{part.name}" for part in node.body if isinstance(part, ast.FunctionDef)]
        yield from (name for name in names if not re.search(r"(^|\.)_", name))


def flags(module):
    """Each flag's default, and what a --task changes."""
    if hasattr(module, "TASKS"):
        plain, *tasks = (
            dict(ppo.flatten(dataclasses.asdict(module.parse_args(words))))
            for words in [[], *(["--task", name] for name in module.TASKS)]
        )
        changes = {
            f"task {name}: --{flag}": value
            for name, task in zip(module.TASKS, tasks, strict=True)
            for flag, value in task.items()
            if value != plain[flag]
        }
        return {f"--{flag}": written(value) for flag, value in (plain | changes).items()}
    if hasattr(module, "parse_flags"):
        found = vars(module.parse_flags(["SOURCE", "--output_dir", "DIR"], ""))
        return {f"--{flag}": written(value) for flag, value in found.items()}
    if not hasattr(module, "main"):
        return {}
    stop = mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=StopIteration)
    with stop as parse, contextlib.suppress(StopIteration):
        module.main()
    actions = parse.call_args.args[0]._actions
    return {flag: written(action.default) for action in actions for flag in action.option_strings or [action.dest]}


def commands():
    """Installed ones, make's targets, and the recipes and configs."""
    installed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    targets = re.search(r"\.PHONY: (.*)", (ROOT / "Makefile").read_text())[1].split()
    files = (path for pattern in ("*.sh", "*.yaml", "*.slurm*") for path in sorted(ROOT.glob(f"benchmark/{pattern}")))
    return [*installed, *(f"make {name}" for name in targets), *(f"benchmark/{path.name}" for path in files)]


def snapshot_of(sources):
    """As JSON lines: the module, what it offers, and the arguments or the default."""
    rows = [["commands", name, []] for name in commands()]
    for path in sources:
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        if name != NEEDS_TRL and path.stem != "__init__":
            module = importlib.import_module(name)
            rows += [[name, public, describe(module, public)] for public in public_names(path)]
            rows += [[name, flag, default] for flag, default in flags(module).items()]
    return "".join(json.dumps(row) + "\n" for row in rows)
