"""Turn rated texts into comparisons for the reward model and queries for the policy.

The source is a table with a rating and a text in each row. The texts are split into train and test first, and paired
afterwards, so no text is on both sides. Each text is compared with one other, drawn from those rated clearly higher
or lower. A query is a text's first few words.

    python lm_human_preference_details/prepare_data.py data/movie_reviews.tsv --output_dir data/example
"""

import bisect
import codecs
import contextlib
import csv
import io
import itertools
import json
import math
import random
import re
import shutil
import statistics
import sys
import unicodedata
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro


@dataclass
class Args:
    source: tyro.conf.Positional[str]  # a table of ratings and texts, separated by tabs, semicolons or commas
    output_dir: str  # receives {train,test}/{comparisons,queries}.jsonl
    test_fraction: float = 0.1  # share of the texts to hold out; 0 keeps them all in train, in order
    min_gap: float = 1.0  # the least difference in rating between two texts that are compared
    query_words: int = 4  # words of a text that make its query
    seed: int = 1  # seeds the split and the pairing
    overwrite: bool = False  # replace data that this script wrote to output_dir before


# ---- From ratings to comparisons and queries

Ratings = dict[str, float]  # by text


def opening(text: str, words: int) -> str:
    return " ".join(text.split()[:words])


def split(ratings: Ratings, test_fraction: float, words: int, rng: random.Random) -> dict[str, Ratings]:
    """Texts that open alike stay together, so that no query is on both sides either."""
    if not test_fraction:
        return {"train": ratings}
    by_opening = defaultdict(list)
    for text in ratings:
        by_opening[opening(text, words).casefold()].append(text)
    train: list[str] = []
    test: list[str] = []
    for group in rng.sample(list(by_opening.values()), len(by_opening)):
        (test if len(test) < test_fraction * len(ratings) else train).extend(group)
    parts = {"train": train, "test": test}
    return {name: {text: ratings[text] for text in rng.sample(texts, len(texts))} for name, texts in parts.items()}


def make_comparisons(ratings: Ratings, min_gap: float, rng: random.Random) -> list[dict[str, Any]]:
    """One pair for each text that has a partner far enough away. The texts stand alone, so the query is empty."""
    ranked = sorted(ratings, key=ratings.__getitem__)
    values = [ratings[text] for text in ranked]
    gap = min_gap * (1 - 1e-9)  # in floating point, 1.4 - 0.4 falls short of 1
    comparisons = []
    for text, rating in ratings.items():
        below = bisect.bisect_right(values, rating - gap)
        above = len(values) - bisect.bisect_left(values, rating + gap)
        if below + above:
            pair = rng.sample([text, ranked[rng.randrange(-above, below)]], 2)  # a negative index counts from the top
            comparisons.append({"query": "", "responses": pair, "best": int(ratings[pair[1]] > ratings[pair[0]])})
    return comparisons


def make_queries(ratings: Ratings, words: int) -> list[dict[str, Any]]:
    queries = ((opening(text, words), " ".join(text.split())) for text in ratings)
    return [{"query": query, "reference": text.removeprefix(query)} for query, text in queries]


def prepare(args: Args) -> None:
    check_args(args)
    rng = random.Random(args.seed)
    files = {}
    for name, ratings in split(read_ratings(Path(args.source)), args.test_fraction, args.query_words, rng).items():
        comparisons = make_comparisons(ratings, args.min_gap, rng)
        require(
            comparisons,
            f"no two of the {len(ratings)} {name} texts differ by {args.min_gap} in rating; "
            "lower --min_gap, or change --test_fraction",
        )
        files[f"{name}/comparisons.jsonl"] = comparisons
        files[f"{name}/queries.jsonl"] = make_queries(ratings, args.query_words)
        print(
            f"{name}: {len(ratings)} queries and {len(comparisons)} comparisons; "
            f"{len(ratings) - len(comparisons)} texts have no partner at --min_gap {args.min_gap}"
        )
    with explained(f"write {args.output_dir}", "choose another --output_dir"):
        write_files(files, Path(args.output_dir).resolve())
    print(f"Saved {printable(args.output_dir)}")


# ---- Plumbing: reading the table

MAX_FILE_BYTES = 2**30  # a local file is read whole
RATING_NAMES = ("rating", "score", "label", "stars", "sentiment")
TEXT_NAMES = ("text", "sentence", "review", "snippet")
LAYOUT = (
    "give each row a rating and then a text, with or without an id before them, or name columns `rating` and `text`"
)

Row = tuple[int, list[str]]  # line number, cells


def read_text(path: Path) -> str:
    require(path.is_file(), f"there is no file {path}; check SOURCE")
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is over the limit of 1 GiB; use a part of it")
    with explained(f"read {path}", "save it as text in UTF-8"):
        data = path.read_bytes()
        try:
            text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252")
            print("Not UTF-8, so read as Windows-1252.")
    require("\0" not in text, f"{path} is not plain text; save it as CSV or TSV in UTF-8")
    require(text.strip(), f"{path} is empty; {LAYOUT}")
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")  # what looks alike must tokenise alike


def to_number(cell: str) -> float | None:
    """A rating, with a decimal point or a decimal comma."""
    cell = cell.replace("\N{MINUS SIGN}", "-").replace(",", ".")
    return float(cell) if re.fullmatch(r"[+-]?(\d{1,15}\.?\d*|\.\d+)([eE][+-]?\d\d?)?", cell) else None


def split_cells(text: str, delimiter: str) -> Iterator[Row]:
    """Spreadsheets quote their cells, while plain tab-separated files use quotes as ordinary characters."""
    lines = io.StringIO(text, newline=None).readlines()
    is_plain = delimiter == "\t" and not is_quoted(lines)
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL, strict=True
    )
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield reader.line_num, [cell.strip() for cell in cells]


def is_quoted(lines: list[str]) -> bool:
    """Whether the quotes of a tab-separated file all follow CSV's rules. One that opens in mid-row would merge rows."""
    try:
        rows = list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error:
        return False
    return not any("\t" in cell and "\n" in cell for row in rows for cell in row)


def find_columns(cells: list[str]) -> tuple[int, int, bool] | None:
    """If the table starts at this row: the columns of the rating and the text, and whether the row is a header."""
    names = [cell.casefold() for cell in cells]
    rating, text = ([names.index(name) for name in known if name in names] for known in (RATING_NAMES, TEXT_NAMES))
    if rating and text:
        return rating[0], text[0], True
    last = max(index for index, cell in enumerate(cells) if cell)
    if last in (1, 2) and to_number(cells[last - 1]) is not None and to_number(cells[last]) is None:
        return last - 1, last, False
    return None


def find_table(text: str, path: Path) -> tuple[list[Row], int, int]:
    """The rows of data, and the columns of the rating and the text. A few lines of title may come first."""
    lines = [line for line in text[:20000].splitlines() if line.strip()]
    has_tabs = 2 * sum("\t" in line for line in lines) > len(lines)  # then a comma is in a text or a number
    for delimiter in "\t" if has_tabs else "\t;,|":
        rows = split_cells(text, delimiter)
        title = []
        with contextlib.suppress(csv.Error):
            for first in itertools.islice(rows, 10):
                line, cells = first
                if columns := find_columns(cells):
                    break
                title.append(cells)
            else:
                continue
            rating, words, is_header = columns
            # Without a header, a full row that was passed over may be damaged data, or name the columns otherwise.
            if is_header or all(sum(map(bool, row)) == 1 for row in title):
                if title:
                    print(f"Passed over {len(title)} title row(s) before line {line}.")
                with explained(f"read {path} as a table", "check its quotes"):
                    data = [*([] if is_header else [first]), *rows]
                for line, row in data:
                    require(
                        not any(row[len(cells) :]), f"{path} line {line} has too many cells; put its text in quotes"
                    )
                return data, rating, words
    raise InputError(f"{path} has an unknown layout, starting {text.strip().splitlines()[0][:60]!r}; {LAYOUT}")


def read_ratings(path: Path) -> Ratings:
    rows, rating_column, text_column = find_table(read_text(path), path)
    require(rows, f"{path} is empty below its header; {LAYOUT}")
    by_text = defaultdict(list)
    for line, cells in rows:
        place = f"{path} line {line}"
        require(len(cells) > max(rating_column, text_column), f"{place} has too few cells; fill it in, or remove it")
        rating = to_number(cells[rating_column])
        if rating is None:
            raise InputError(f"{place} has {cells[rating_column][:40]!r} for a rating; write a number")
        require(cells[text_column], f"{place} has no text; fill it in, or remove it")
        by_text[cells[text_column]].append(rating)
    print(f"Read {len(rows)} rated texts; {len(rows) - len(by_text)} repeats were merged, at their mean rating.")
    return {text: statistics.fmean(values) for text, values in by_text.items()}


# ---- Plumbing: checking and writing


class InputError(Exception):
    """A fault in the flags or the files. Its message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


@contextlib.contextmanager
def explained(what: str, fix: str) -> Iterator[None]:
    """Libraries fail in many ways on a wrong name or a damaged file. Each becomes one line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().split("\n")[0][:200] or type(error).__name__
        raise InputError(f"cannot {what} ({cause}); {fix}") from error


def printable(text: str) -> str:
    """Text for one line of a terminal. Newlines, control codes and what its encoding lacks are spelt out."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def check_args(args: Args) -> None:
    require(0 <= args.test_fraction < 1, f"--test_fraction is {args.test_fraction}; give a share from 0 to below 1")
    require(1e-6 <= args.min_gap < math.inf, f"--min_gap is {args.min_gap}; give a number above 0")
    require(args.query_words > 0, f"--query_words is {args.query_words}; give a number above 0")
    path, fix = Path(args.output_dir), "choose another --output_dir"
    require(path.resolve() != Path.cwd() and not path.is_file(), f"{path} is a file or the working folder; {fix}")
    for entry in path.rglob("*"):
        is_ours = re.fullmatch(r"(train|test)(/(comparisons|queries)\.jsonl)?", entry.relative_to(path).as_posix())
        require(is_ours, f"{path} already exists and holds {entry.name}; {fix}")
    require(args.overwrite or not any(path.glob("*")), f"{path} already exists; {fix}, or pass --overwrite")


def write_files(files: dict[str, list[dict[str, Any]]], path: Path) -> None:
    """The folder appears whole, or not at all."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.new")
    for name, rows in files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    old = path.rename(draft.with_suffix(".old")) if path.exists() else None
    draft.rename(path)
    if old:
        shutil.rmtree(old)


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Parse the command line, with tyro's boxed complaints cut down to one line."""
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            config = (tyro.conf.AvoidSubcommands,)
            return tyro.cli(Args, args=argv, description=__doc__.split("\n")[0], use_underscores=True, config=config)
    except SystemExit as stop:
        if not stop.code:
            raise
        below_title = re.sub(r"\x1b\[[\d;]*m|│", "", complaint.getvalue()).partition("\n")[2]
        first_part = next(filter(str.strip, re.split(r"[╰─-]{4,}", below_title)), "the flags are wrong")
        raise InputError(" ".join(first_part.split()) + "; see --help") from None


def main() -> None:
    try:
        prepare(parse_args())
    except InputError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
