"""What is installed, and each script's --help."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import pytest
import yaml
from support import ROOT, SCRIPTS, SOURCES, command_line, ppo, rm

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
RUNNABLE = [path for path in SOURCES if "\ndef main(" in path.read_text(encoding="utf-8")]


def installed(name):
    return Path(sys.executable).with_name(name)


@pytest.mark.parametrize("path", RUNNABLE, ids=lambda path: path.name)
def test_help_explains_each_flag_and_waits_for_no_slow_library(path):
    command = [sys.executable, "-X", "importtime", path, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, env={"COLUMNS": "80"})
    assert not re.search(r"\| +(torch|transformers|datasets|matplotlib)$", result.stderr, re.M)
    lines = (re.sub(r"^[│|]|[│|]$|\((default: .*|required)\)", "", line).strip() for line in result.stdout.splitlines())
    entries = re.findall(r"^(--?[a-z].*?)(?: {2,}|\n)(.*)", "\n".join(lines).partition("\n-h")[2], re.M)
    assert [flag for flag, meaning in entries if not re.match(r"[^-╰+].*[a-z]", meaning)] == []
    assert "show this help" in result.stdout


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmark/*.sh")), ids=lambda path: path.name)
def test_a_recipes_help_is_its_opening_comment(path):
    output = subprocess.check_output([path, "--help"], text=True)
    assert output.splitlines()[0] == path.read_text().splitlines()[1].removeprefix("# ")
    assert f"benchmark/{path.name}" in output


def test_each_script_has_a_command():
    commands = [entry_points(group="console_scripts")[name].load() for name in PROJECT["scripts"]]
    assert {command.args[0] for command in commands} == {path.stem for path in RUNNABLE if path.parent == SCRIPTS}


def test_an_installed_command_helps_by_its_own_name_and_trains():
    assert "lmhp-reward [-h]" in subprocess.check_output([installed("lmhp-reward"), "--help"], text=True)
    subprocess.run([installed("lmhp-reward"), *command_line(rm)], check=True)
    assert [path.name.split("__")[0] for path in Path("runs").iterdir()] == ["train_reward_accelerate"]


def test_no_extra_names_the_package_itself_which_poetry_refuses():
    assert PROJECT["name"] not in str(PROJECT["optional-dependencies"])


def test_the_citation_names_this_version_and_licence():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text())
    assert (citation["version"], citation["license"]) == (PROJECT["version"], PROJECT["license"])


def test_help_parses_the_script_once_at_most():
    with mock.patch("ast.parse", wraps=ast.parse) as parse, pytest.raises(SystemExit):
        ppo.parse_args(["--help"])
    assert sum("def parse_args" in str(call.args[0]) for call in parse.call_args_list) <= 1
