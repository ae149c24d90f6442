"""Text files: their encoding, their lines, and rows from prose."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ..settings.errors import explained, require
from .flags import Args
from .rows import (
    HEAD_CHARACTERS,
    MAX_ROW_CHARACTERS,
    Row,
    check_growth,
    check_length,
)

CONTAINERS = "save it as JSON, CSV, Parquet, xlsx or plain text"


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_packed else path.open("rb")  # type: ignore[return-value]


class TextFile:
    def __init__(self, path: Path, args: Args) -> None:
        self.path, self.encoding = path, "utf-8-sig"
        with self.open() as file:
            start = file.buffer.read(4)
        marks = {
            (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
            (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
        }
        self.encoding = args.encoding or next((marks[mark] for mark in marks if start.startswith(mark)), self.encoding)
        size, wide, undecoded = self.survey()
        # A few bad bytes among good UTF-8 spoil only their own rows.
        if not args.encoding and undecoded > wide:
            require(undecoded < size / 4 + 20, f"{path} is not UTF-8, UTF-16 or Windows-1252; name its --encoding")
            self.encoding = "cp1252"
        with self.open() as file:
            self.head = file.read(HEAD_CHARACTERS).lstrip("\ufeff")
            self.first_lines = self.head.split("\n")
            if file.read(1) and len(self.first_lines) > 1:
                self.first_lines.pop()  # it is not whole
        require(size > HEAD_CHARACTERS or self.head.strip(), f"{path} is empty; check SOURCE")

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        with (
            explained(f"read {self.path}", "check that it is whole, and its --encoding"),
            io.TextIOWrapper(open_bytes(self.path), self.encoding, "surrogateescape") as file,
        ):
            yield file

    def survey(self) -> tuple[int, int, int]:
        """One quick pass, which counts all characters, those beyond ASCII, and the bytes that did not decode."""
        size = beyond_ascii = undecoded = 0
        with self.open() as file:
            while text := file.read(2**20):
                require("\0" not in text, f"{self.path} is not plain text; {CONTAINERS}, or name its --encoding")
                check_growth(self.path, file.buffer.tell())
                size += len(text)
                if not text.isascii():
                    beyond_ascii += len(text) - len(text.encode("ascii", "ignore"))
                    undecoded += len(text.encode(errors="replace")) - len(text.encode(errors="ignore"))
        return size, beyond_ascii - undecoded, undecoded

    def lines(self) -> Iterator[tuple[int, str]]:
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    check_length(len(line), f"{self.path} line {number}")
                yield number, line.lstrip("\ufeff")  # files that were joined have a mark each


GUTENBERG_MARK = re.compile(
    r"\*{3} ?(START|END) OF (THE|THIS) PROJECT GUTENBERG|(End) of (the )?Project Gutenberg", re.I
)
GUTENBERG_MATTER = "Project Gutenberg's header, credits or licence"


def is_wrapped(text: TextFile) -> bool:
    """Whether lines break in mid-sentence and blank lines part the paragraphs, rather than each line being a query."""
    lines = [line.strip() for line in text.first_lines]
    joints = [(line, after) for line, after in itertools.pairwise(lines) if line and after]
    broken = sum(40 <= len(line) <= 160 and line[-1] not in ".?!" and after[0].islower() for line, after in joints)
    return bool(GUTENBERG_MARK.search(text.head)) or (3 * broken > len(joints) and "\n\n" in "\n".join(lines).strip())


def paragraphs(text: TextFile, wrapped: bool) -> Iterator[tuple[str, str]]:
    """Each paragraph as one line, after its place."""
    parts: list[str] = []
    place, size = "", 0
    for number, line in itertools.chain(text.lines(), [(0, "")]):
        if parts and not (wrapped and line.strip()):
            yield place, " ".join(parts)
            parts, size = [], 0
        if line.strip():
            place, size = place if parts else f"line {number}", size + len(line)
            check_length(size, f"the paragraph at {text.path} {place}")
            parts.append(line.strip())


def prose_rows(text: TextFile, in_paragraphs: bool) -> Iterator[Row]:
    marks = {match[1].upper() for match in GUTENBERG_MARK.finditer(text.head) if match[1]}
    in_book, is_book = "START" not in marks, bool(marks)
    for place, paragraph in paragraphs(text, in_paragraphs):
        if is_book and (mark := GUTENBERG_MARK.search(paragraph)):
            in_book = (mark[1] or "").upper() == "START"
            yield Row(place, {}, GUTENBERG_MATTER)
        elif not in_book or (is_book and re.match("(Produced|E-?text prepared|Transcribed) by", paragraph)):
            yield Row(place, {}, GUTENBERG_MATTER)
        elif re.fullmatch(r"```\w*", paragraph):
            yield Row(place, {}, "a Markdown fence")
        elif in_paragraphs and is_heading(paragraph):
            yield Row(place, {}, "a heading")
        else:
            yield Row(place, {"text": paragraph})


def is_heading(paragraph: str) -> bool:
    """Or any other short line that ends as no sentence does."""
    is_chapter = re.match(r"(?i)(chapter|book|part|volume) (\d+|[ivxlc]+)\b", paragraph)
    is_title = paragraph.rstrip(")")[-1:].isalnum() and (paragraph.isupper() or len(paragraph) < 40)
    return bool(is_chapter) or is_title or not any(map(str.isalpha, paragraph))
