"""Running a copy of a script, alone and perhaps edited."""

import importlib.util
import sys
import uuid
from pathlib import Path

import pytest
from support import SMALL, ppo_script, rm_script

both_scripts = pytest.mark.parametrize("script", [rm_script, ppo_script], ids=["reward", "policy"])


def fork(script, *edits):
    """The module of a copy in the working folder. Each edit is (old, new), where old stands once in the file."""
    text = Path(script.__file__).read_text(encoding="utf-8")
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (copy := Path(f"fork_{uuid.uuid4().hex}.py").resolve()).write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(copy.stem, copy)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    SMALL[module] = SMALL[script]
    return module
