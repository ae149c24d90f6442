"""The package has one of each thing, and its imports run one way."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import SCRIPTS, SOURCES, definitions, rm_script

LAYERS = "settings", "text", "engine", "methods", "evaluation", "migrate"  # each imports only those before it
PUBLIC = "_replace", "_asdict", "_fields", "_make"  # a named tuple's


def imports(path):
    """Their full names."""
    package = path.relative_to(SCRIPTS.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names)


def test_no_definition_is_copied_but_between_the_two_scripts_and_to_where_they_cannot_be_imported():
    """The flags are read without torch, and a peer is timed in an environment of its own."""
    allowed = {"InputError", "require", "printable", "flatten", "AdaptiveKL", "peak_memory_gib"}
    paths = set(SOURCES) - {Path(rm_script.__file__)}
    texts = Counter((name, text) for path in paths for name, text in definitions(path) if "\n" in text)
    assert {name for (name, _), count in texts.items() if count > 1} == allowed


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    later = tuple(f"{SCRIPTS.name}.{name}." for name in LAYERS[LAYERS.index(layer) + 1 :])
    found = [name for path in (SCRIPTS / layer).glob("*.py") for name in imports(path)]
    assert found and [name for name in found if name.startswith(later)] == []


def test_flags_and_preparing_need_no_torch():
    check = f"import sys, {SCRIPTS.name}.commands, {SCRIPTS.name}.prepare_data; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_no_private_name_is_used():
    for path in SOURCES:
        attributes = {node.attr for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Attribute)}
        names = attributes.union(*(name.split(".") for name in imports(path))) - set(PUBLIC)
        assert [name for name in names if re.match("_[a-z]", name)] == [], path
