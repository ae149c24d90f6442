"""Rewrite each copied block from its origin, or with --check only name those that differ.

A block starts below a line such as `# Copied from train_policy_accelerate.py: left_pad to sample`, and ends with the
last definition named. Whatever stands between the two at the origin comes along. To start a copy, write that line.
"""

import argparse
import ast
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = "lm_human_preference_details", "benchmark"
MARK = re.compile(r"# Copied from (\S+): (\w+)(?: to (\w+))?\n")


def spans(text: str) -> dict[str, range]:
    """Each definition's lines, from 0, with the comment above it and any plain statements that follow it."""
    lines, name = text.splitlines(keepends=True), ""
    found: dict[str, range] = {}
    for node in ast.parse(text).body:
        start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        while lines[start - 1].startswith("#") and not MARK.fullmatch(lines[start - 1]):
            start -= 1
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            name = node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = re.split(r"\W", lines[node.lineno - 1])[0]
        elif isinstance(node, ast.Import | ast.ImportFrom) or not name:
            name = ""
            continue
        else:
            start = found[name].start
        found[name] = range(start, node.end_lineno or 0)
    return found


def blocks(text: str) -> list[tuple[range, str, str, str]]:
    """Each copy's lines, its origin, and its first and last definitions."""
    own, marks = spans(text), enumerate(map(MARK.fullmatch, text.splitlines(keepends=True)), 1)
    found = []
    for start, mark in marks:
        if mark:
            last = mark[3] or mark[2]
            found.append((range(start, own[last].stop if last in own else start), mark[1], mark[2], last))
    return found


def synced(text: str, files: dict[str, Path]) -> str:
    lines = text.splitlines(keepends=True)
    origins = {origin: files[origin].read_text(encoding="utf-8") for _, origin, _, _ in blocks(text)}
    places = {origin: spans(source) for origin, source in origins.items()}
    for span, origin, first, last in reversed(blocks(text)):
        block = origins[origin].splitlines(keepends=True)[places[origin][first].start : places[origin][last].stop]
        lines[span.start : span.stop] = [line for line in block if not MARK.fullmatch(line)]
    return "".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if a copy differs")
    parser.add_argument("--root", type=Path, default=ROOT, help="the clone")
    args, stale = parser.parse_args(), {}
    paths = [path for name in FOLDERS for path in sorted(args.root.glob(f"{name}/**/*.py")) if not path.is_symlink()]
    for path in paths:
        text = path.read_text(encoding="utf-8")
        try:
            if (new := synced(text, {path.name: path for path in paths})) != text:
                stale[path] = new
        except KeyError as error:
            parser.exit(2, f"error: {path} copies from {error}, which does not exist; mend its mark\n")
    if stale and args.check:
        names = ", ".join(path.name for path in stale)
        sys.exit(f"error: a copied block differs in {names}; make the change at its origin, and run `make sync`")
    for path, text in stale.items():
        path.write_text(text, encoding="utf-8")
        print(f"Rewrote {path.name}")


if __name__ == "__main__":
    main()
