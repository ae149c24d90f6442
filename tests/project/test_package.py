"""What is installed, and each script's --help."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from support import ROOT, SCRIPTS, SHELL_SCRIPTS, SOURCES, command_line, rm

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
RUNNABLE = [path for path in SOURCES if '__name__ == "__main__"' in path.read_text(encoding="utf-8")]
RUNNABLE = [path for path in RUNNABLE if path.stem != "__main__" and not path.stem.endswith("_side")]  # no flags


def installed(name):
    return Path(sys.executable).with_name(name)


@pytest.mark.parametrize(
    "path", [*RUNNABLE, *map(installed, ("lmhp-reward", "lmhp-policy", "lmhp-migrate"))], ids=lambda path: path.name
)
def test_help_explains_each_flag_and_waits_for_no_slow_library(path):
    command = [sys.executable, "-X", "importtime", path, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, env={"COLUMNS": "80"})
    assert not re.search(r"\| +(torch|transformers|datasets|matplotlib)$", result.stderr, re.M)
    lines = (re.sub(r"^[│|]|[│|]$|\((default: .*|required)\)", "", line).strip() for line in result.stdout.splitlines())
    entries = re.findall(r"^(--?[a-z].*?)(?: {2,}|\n)(.*)", "\n".join(lines).partition("\n-h")[2], re.M)
    assert [flag for flag, meaning in entries if not re.match(r"[^-╰+].*[a-z]", meaning)] == []
    assert "show this help" in result.stdout


@pytest.mark.parametrize("path", SHELL_SCRIPTS, ids=lambda path: path.name)
def test_a_recipes_help_is_its_opening_comment(path):
    output = subprocess.check_output([path, "--help"], text=True)
    assert output.splitlines()[0] == path.read_text().splitlines()[1].removeprefix("# ")
    assert str(path.relative_to(ROOT)) in output


def test_an_installed_command_helps_by_its_own_name_and_trains():
    assert "lmhp-reward [-h]" in subprocess.check_output([installed("lmhp-reward"), "--help"], text=True)
    subprocess.run([installed("lmhp-reward"), *command_line(rm)], check=True)
    assert [path.name.split("__")[0] for path in Path("runs").iterdir()] == ["train_reward_accelerate"]


def test_no_extra_names_the_package_itself_which_poetry_refuses():
    assert PROJECT["name"] not in str(PROJECT["optional-dependencies"])


def test_the_citation_names_this_version_and_licence():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text())
    assert (citation["version"], citation["license"]) == (PROJECT["version"], PROJECT["license"])


@pytest.mark.parametrize("name", PROJECT["scripts"])
def test_a_mistyped_flag_waits_for_no_slow_library(name):
    for module in ("torch", "transformers"):
        Path(f"{module}.py").write_text("raise SystemExit('a slow import')")
    result = subprocess.run([installed(name), "--sead", "2"], capture_output=True, text=True, env={"PYTHONPATH": "."})
    assert (result.returncode, result.stderr.count("\n"), "slow" in result.stderr) == (2, 1, False)


@pytest.mark.parametrize(
    "name", [path.stem for path in RUNNABLE if path.parent == SCRIPTS and not re.search("n_(policy|reward)", path.stem)]
)
def test_a_tool_runs_with_the_package_of_its_own_clone(name):
    clone = Path(shutil.copytree(SCRIPTS, f"clone/{SCRIPTS.name}"))
    (clone / "__init__.py").write_text("print('the clone')")
    assert subprocess.check_output([sys.executable, clone / f"{name}.py", "--help"], text=True).startswith("the clone")
