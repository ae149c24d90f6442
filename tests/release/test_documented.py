"""The first promise: what a release's user docs show still works, or CHANGELOG.md gives the upgrade step."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from support import BENCHMARK, PARSERS, ROOT, SOURCES

from lm_human_preference_details.settings.parsing import typed_flags

SHOWN = json.loads(Path(__file__).with_name("38eff25.json").read_text())
UPGRADES = "\n".join(re.findall(r"(?m)^\|.*", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")))


@pytest.mark.parametrize("line", SHOWN["commands"], ids=lambda line: line[:40])
def test_each_command_parses(line):
    program, *words = shlex.split(line)
    assert PARSERS[program.removeprefix("lmhp-")](words)


@pytest.mark.parametrize("words", SHOWN["defaults"])
def test_each_flag_keeps_its_default(words):
    """Of a preset, only what it changes is pinned."""
    name, *preset = words.split()
    expected = SHOWN["defaults"][name] | SHOWN["defaults"][words]
    found = json.loads(json.dumps(PARSERS[name](preset).values()))
    if "chat" in preset:  # it measures T, and takes 256 only where there is nothing to measure
        expected.pop("task.response_length", None)
    assert {flag: found[flag] for flag in expected} == expected


def test_the_flags_of_the_other_programs_are_still_there():
    trainers = {flag for flags in SHOWN["defaults"].values() for flag in flags}
    text = "".join(path.read_text(encoding="utf-8") for path in {*SOURCES, *BENCHMARK} if path.suffix in (".py", ".sh"))
    others = {flag[2:].replace("-", "_") for flag in SHOWN["flags"] if not typed_flags([flag]) & trainers}
    assert others and [flag for flag in others if not re.search(rf'--{flag}\b|\b{flag}:|"{flag}"', text)] == []


def test_each_program_and_target_is_still_offered():
    assert set(SHOWN["programs"]) <= tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"].keys()
    makefile = (ROOT / "Makefile").read_text().replace("$(DATA)", "data/quickstart")
    assert set(SHOWN["targets"]) <= set(re.findall(r"(?m)^([\w/-]+):", makefile))


def test_each_path_and_import_is_still_there_or_has_an_upgrade_step():
    modules = [line.split()[1].replace(".", "/") + ".py" for line in SHOWN["imports"]]
    for path in (path for path in SHOWN["paths"] + modules if not (ROOT / path).exists()):
        module = ".".join(Path(path).with_suffix("").parts[1:])
        assert f"`{path}`" in UPGRADES or f"`{module}`" in UPGRADES, path
