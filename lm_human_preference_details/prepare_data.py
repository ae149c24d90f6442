"""Turn people's ratings, or OpenAI's summarisation data, into the files that the trainers read.

A table with a rating and a text in each row gives comparisons and queries. The texts are split into train and test
first, and paired afterwards, so no text is on both sides. Each text is compared with one other, drawn from those rated
clearly higher or lower. A query is a text's first few words.

OpenAI's demonstrations and comparisons of summaries are split by post. A query is a post in its template, shortened
by paragraphs. Numbers such as B3 are the details listed in docs/details.md.

    python lm_human_preference_details/prepare_data.py data/movie_reviews.tsv --output_dir data/example
"""

from __future__ import annotations

import bisect
import codecs
import contextlib
import csv
import functools
import gzip
import hashlib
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
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import tyro

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer


@dataclass
class Args:
    # a table of ratings and texts; or OpenAI's summarisation data as a JSON file, a folder of them or a Hub id
    source: tyro.conf.Positional[str]
    output_dir: str  # receives {train,test}/{comparisons,demonstrations,queries}.jsonl
    test_fraction: float | None = None  # share to hold out; 0 keeps all in train; None is the source's split, or 0.1
    min_gap: float = 1.0  # ratings: the least difference between two texts that are compared
    query_words: int = 4  # ratings: words of a text that make its query
    seed: int = 1  # seeds the split and the pairing
    overwrite: bool = False  # replace data that this script wrote to output_dir before
    tokenizer: str = "openai-community/gpt2"  # summaries: the model whose tokens measure a query; a Hub id or a folder
    query_length: int = 512  # summaries: the most tokens of a Reddit post in its template
    article_length: int = 1919  # summaries: the most tokens of a news article in its template


TEST_FRACTION = 0.1
Files = dict[str, list[dict[str, Any]]]  # rows, by path in the output folder


def prepare(args: Args) -> None:
    check_args(args)
    if holds_json(args.source):
        require_unused(args, "min_gap query_words", "rated texts")
        files = from_summaries(args)
    else:
        require_unused(args, "tokenizer query_length article_length", "summaries")
        files = from_ratings(args)
    with explained(f"write {args.output_dir}", "choose another --output_dir"):
        write_files(files, Path(args.output_dir).resolve())
    print(f"Saved {printable(args.output_dir)}")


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


def from_ratings(args: Args) -> Files:
    test_fraction = TEST_FRACTION if args.test_fraction is None else args.test_fraction
    rng = random.Random(args.seed)
    files = {}
    for name, ratings in split(read_ratings(Path(args.source)), test_fraction, args.query_words, rng).items():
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
    return files


# ---- From OpenAI's summaries to demonstrations, comparisons and queries

# B2: what comes before and after the text.
POST_TEMPLATE = ("SUBREDDIT: r/{subreddit}\n\nTITLE: {title}\n\nPOST: ", "\n\nTL;DR:")
NEWS_TEMPLATE = ("Article:\n", "\n\nTL;DR:\n")


class Record(NamedTuple):
    """B1: a demonstration, which has one summary, or a comparison, which has two."""

    post: str  # its id or, without one, its whole text
    query: str
    is_news: bool
    responses: list[str]
    best: int
    human: str  # the response that the post's author wrote, if it is here
    groups: dict[str, str]  # batch, split and confidence, where they are known


def shorten(text: str, excess: Callable[[str], int]) -> str:
    """B3: drop last paragraphs, then last characters, until the query's `excess` of tokens is 0 or less."""
    while "\n" in text and excess(text) > 0:
        text = text.rpartition("\n")[0]
    if excess(text) > 0:
        # Half a word can take more tokens than the whole, but only a few. So a search may skip the far longer cuts.
        text = text[: bisect.bisect(range(len(text)), 16, key=lambda length: excess(text[:length]))]
    while text and excess(text) > 0:
        text = text[:-1]
    return text


def as_response(summary: str) -> str:
    """B4: one leading space. The trainers add EOS."""
    return f" {summary.strip()}".rstrip()


def name_posts(records: list[Record]) -> list[str]:
    """One name for all the records that an id or a query links, since neither may be on both sides."""
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while name in leaders:
            name = leaders[name]
        return name

    first_post: dict[str, str] = {}  # by query
    for record in records:
        own, earlier = leader(record.post), leader(first_post.setdefault(record.query, record.post))
        if own != earlier:
            leaders[own] = earlier
    return [leader(record.post) for record in records]


def draw_sides(posts: list[str], test_fraction: float, seed: int) -> dict[str, str]:
    """A post's side comes from its own name, so files that are prepared apart still agree on it."""
    draws = {post: int.from_bytes(hashlib.sha256(f"{seed} {post!a}".encode()).digest()) / 2**256 for post in posts}
    require(len(draws) > 1, "there is only one post to split; pass --test_fraction 0")
    ranked = sorted(draws.values())
    limit = min(max(test_fraction, ranked[1]), ranked[-1])  # neither side is empty
    return {post: "test" if draw < limit else "train" for post, draw in draws.items()}


def split_posts(records: list[Record], args: Args) -> list[str]:
    """Each record's side. B1: news beside Reddit posts is a validation set of its own."""
    if args.test_fraction == 0:
        return ["train"] * len(records)
    posts, only_news = name_posts(records), all(record.is_news for record in records)
    sides = {post: "news" for post, record in zip(posts, records, strict=True) if record.is_news and not only_news}
    given = defaultdict(set)
    for post, record in zip(posts, records, strict=True):
        if post not in sides:
            given[post].add(side_of(record.groups.get("split", "")))
    known = set().union(*given.values())
    if args.test_fraction is not None or "train" not in known or len(known) < 2 or "" in known:
        sides |= draw_sides(list(given), args.test_fraction or TEST_FRACTION, args.seed)
    else:
        torn = sum(len(named) > 1 for named in given.values())
        print(f"Kept the source's own split; {torn} posts that it has on two sides are held out.")
        for post, named in given.items():
            side = min(named, key=["test", "valid", "train"].index)
            sides[post] = "test" if side == "valid" and "test" not in known else side
    return [sides[post] for post in posts]


def side_of(split: str) -> str:
    return next((side for side in ("train", "valid", "test") if split.casefold().startswith(side)), "")


def pick_references(records: list[Record]) -> list[tuple[str, str, bool]]:
    """Queries, their references, and whether a person wrote each: the author's summary, or else the most chosen."""
    by_query = defaultdict(list)
    for record in records:
        by_query[record.query].append(record)
    references = []
    for query, group in by_query.items():
        written = dict.fromkeys(record.human for record in group if record.human)
        chosen = Counter(filter(None, (record.responses[record.best] for record in group)))
        texts = written or [text for text, _ in chosen.most_common(1)]
        references += [(query, text, bool(written)) for text in texts] or [(query, "", False)]
    return references


def from_summaries(args: Args) -> Files:
    records = read_records(args)
    by_side = defaultdict(list)
    for record, side in zip(records, split_posts(records, args), strict=True):
        by_side[side].append(record)
    files: Files = {}
    for side, members in sorted(by_side.items(), reverse=True):
        references = pick_references(members)
        layouts: Files = {
            "comparisons": [
                {"query": record.query, "responses": record.responses, "best": record.best, "groups": record.groups}
                for record in members
                if len(record.responses) > 1
            ],
            "demonstrations": [{"query": query, "response": text} for query, text, _ in references if text],
            "queries": [{"query": query} | ({"reference": text} if text else {}) for query, text, _ in references],
        }
        files |= {f"{side}/{layout}.jsonl": rows for layout, rows in layouts.items() if rows}
        written, missing = sum(row[2] for row in references), sum(not row[1] for row in references)
        print(f"{side}: " + ", ".join(f"{len(rows)} {layout}" for layout, rows in layouts.items() if rows))
        print(
            f"  References: {written} by the author; {len(references) - written - missing} chosen in comparisons, "
            f"and so mostly written by models; {missing} missing."
        )
    return files


# ---- Plumbing: reading summaries

JSON_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
SUMMARY_LAYOUT = "give each row `subreddit`, `title`, `post` and `summary`, or `info`, `summaries` and `choice`"
# This set was published as a loading script, so it is read from the Hub's Parquet copy of it.
HUB_OPTIONS = {"openai/summarize_from_feedback": {"revision": "refs/convert/parquet", "data_dir": "comparisons"}}
DATA_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", ".tsv", ".gz", ".parquet")


def is_hub_id(name: str) -> bool:
    """Whether a name is worth asking the Hub for, rather than a path or a mistyped one."""
    shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not name.endswith((*DATA_SUFFIXES, ".pt", ".bin"))
    return bool(shaped) and not Path(name).exists() and Path(name).parts[0] not in ("data", "models")


def holds_json(source: str) -> bool:
    """Whether the source is for the reader of summaries, whatever its suffix."""
    if not Path(source).is_file():
        return Path(source).is_dir() or ("/" in source and is_hub_id(source))
    with explained(f"read {source}", "check that it is whole, and its permissions"), Path(source).open("rb") as file:
        start = (gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file).read(4096)
    return bool(re.match(rb"[\0\s\xef\xbb\xbf\xfe\xff]*(\[[\0\s]*)?{", start))


def json_rows(source: str) -> Iterator[tuple[str, str, Any]]:
    """Each row, after the place that an error should name and the name of its file or split."""
    if is_hub_id(source):
        import datasets  # slow to import, and local files do without it

        with explained(f"find {source} on disk or on the Hub", "check SOURCE and the connection"):
            splits = datasets.load_dataset(source, **HUB_OPTIONS.get(source, {}))
        for name, rows in splits.items():
            yield from ((f"{source} {name} row {number}", name, row) for number, row in enumerate(rows, 1))
        return
    paths = [Path(source)]
    if paths[0].is_dir():
        entries = sorted(paths[0].iterdir())
        paths = [path for path in entries if path.name.casefold().endswith(JSON_SUFFIXES) and path.name[0] != "."]
        require(paths, f"{source} holds no JSON files; name a file as SOURCE")
        print(f"Reading {len(paths)} JSON files, and passing over {len(entries) - len(paths)} other entries.")
    for path in paths:
        text = read_text(path)
        is_array = text.lstrip().startswith("[")
        for number, line in enumerate([text] if is_array else io.StringIO(text, newline=None), 1):
            if line.strip():
                with explained(f"read {path} line {number} as JSON", "write one JSON object a line"):
                    value = json.loads(line)
                for index, row in enumerate(value if is_array else [value], 1):
                    yield f"{path} item {index}" if is_array else f"{path} line {number}", path.name, row


def field_text(row: Any, name: str, place: str) -> str:
    require(isinstance(row, dict) and name in row, f"{place} has no `{name}`; {SUMMARY_LAYOUT}")
    return require_text(row[name], f"`{name}` in {place}")


def require_text(value: Any, place: str) -> str:
    require(isinstance(value, str), f"{place} has {json.dumps(value)[:40]} where text belongs; write a string")
    require(not re.search("[\ud800-\udfff]", value), f"{place} has half of a Unicode surrogate pair; remove it")
    return value


def read_record(
    row: Any, place: str, file_name: str, make_query: Callable[[str, str, str, int], str], args: Args
) -> Record:
    fields = list(row) if isinstance(row, dict) else []
    is_comparison = "summaries" in fields
    require(
        is_comparison or "summary" in fields, f"{place} has an unknown layout, with fields {fields}; {SUMMARY_LAYOUT}"
    )
    info = row.get("info") if is_comparison else row
    is_news = isinstance(info, dict) and info.get("article") is not None  # Parquet holds every field, some as null
    text = field_text(info, "article" if is_news else "post", place)
    (head, tail), limit = (NEWS_TEMPLATE, args.article_length) if is_news else (POST_TEMPLATE, args.query_length)
    if not is_news:
        subreddit = field_text(info, "subreddit", place).removeprefix("r/")
        head = head.format(subreddit=subreddit, title=field_text(info, "title", place))
    query = make_query(head, text, tail, limit)
    flag = "--article_length" if is_news else "--query_length"
    require(query, f"{place} takes over {limit} tokens even with an empty text; raise {flag}")

    summaries = row["summaries"] if is_comparison else [{"text": field_text(row, "summary", place), "policy": "ref"}]
    require(
        not is_comparison or (isinstance(summaries, list) and len(summaries) == 2),
        f"{place} does not have two `summaries`; mend that row",
    )
    responses = [as_response(field_text(summary, "text", place)) for summary in summaries]
    choice = str(row.get("choice")).strip() if is_comparison else "0"
    require(choice in ("0", "1", "0.0", "1.0"), f"{place} has {choice[:40]} for its `choice`; give 0 or 1")
    human = [text for text, summary in zip(responses, summaries, strict=True) if summary.get("policy") == "ref"]
    extra = row["extra"] if isinstance(row.get("extra"), dict) else {}
    split = row.get("split") or side_of(file_name) or None
    groups = known_groups({"batch": row.get("batch"), "split": split, "confidence": extra.get("confidence")})
    post = str(info.get("id") or head + text)
    return Record(post, query, is_news, responses, int(choice[0]), human[0] if human else "", groups)


def known_groups(groups: dict[str, Any]) -> dict[str, str]:
    """As text. A table with gaps, once saved, has 7.0 for 7 and NaN for null."""
    names = {kind: f"{name:.15g}" if isinstance(name, float) else name for kind, name in groups.items()}
    return {kind: str(name).strip() for kind, name in names.items() if name not in (None, "nan")}


def open_tokenizer(name: str) -> Tokenizer:
    from transformers import AutoTokenizer  # slow to import, and ratings do without it

    require(is_hub_id(name) or (name and Path(name).is_dir()), f"there is no model folder {name}; check --tokenizer")
    with explained(f"open the tokenizer {name}", "check --tokenizer and the connection"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    require(encode(tokenizer, "a"), f"{name} has no tokenizer; check --tokenizer")
    return tokenizer


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """No BOS or EOS is added (A1), and text that spells a special token stays text."""
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


def read_records(args: Args) -> list[Record]:
    tokenizer = functools.cache(open_tokenizer)  # opened at the first post, so that a wrong file is refused at once
    shortened = []

    @functools.cache
    def make_query(head: str, text: str, tail: str, limit: int) -> str:
        """The filled template, or nothing if no part of the text is short enough."""
        excess = functools.cache(lambda part: len(encode(tokenizer(args.tokenizer), head + part + tail)) - limit)
        kept = shorten(text, excess)
        shortened.append(kept != text)
        return head + kept + tail if excess(kept) <= 0 else ""

    records = [read_record(row, place, name, make_query, args) for place, name, row in json_rows(args.source)]
    require(records, f"{args.source} is empty; {SUMMARY_LAYOUT}")
    print(f"Read {len(records)} rows on {len(shortened)} posts, of which {sum(shortened)} were shortened.")
    return records


# ---- Plumbing: reading text and tables

MAX_FILE_BYTES = 2**30  # of a file that is read whole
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
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
            require(len(data) <= MAX_FILE_BYTES, f"{path} unpacks to over the limit of 1 GiB; use a part of it")
        try:
            text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252")
            print("Not UTF-8, so read as Windows-1252.")
    require("\0" not in text, f"{path} is not plain text; save it as CSV or TSV in UTF-8")
    require(text.strip(), f"{path} is empty; check SOURCE")
    return text


def plain(text: str) -> str:
    """What looks alike must tokenise alike."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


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
    rows, rating_column, text_column = find_table(plain(read_text(path)), path)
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


def first_line(error: BaseException) -> str:
    return str(error).strip().split("\n")[0][:200] or type(error).__name__


@contextlib.contextmanager
def explained(what: str, fix: str) -> Iterator[None]:
    """Libraries fail in many ways on a wrong name or a damaged file. Each becomes one line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot {what} ({first_line(error)}); {fix}") from error


def printable(text: str) -> str:
    """Text for one line of a terminal. Newlines, control codes and what its encoding lacks are spelt out."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def check_args(args: Args) -> None:
    share = args.test_fraction or 0
    require(0 <= share < 1, f"--test_fraction is {share}; give a share from 0 to below 1")
    require(1e-6 <= args.min_gap < math.inf, f"--min_gap is {args.min_gap}; give a number above 0")
    require(args.query_words > 0, f"--query_words is {args.query_words}; give a number above 0")
    path, fix = Path(args.output_dir), "choose another --output_dir"
    require(path.resolve() != Path.cwd() and not path.is_file(), f"{path} is a file or the working folder; {fix}")
    for entry in path.rglob("*"):
        ours = r"(train|valid|test|news)(/(comparisons|demonstrations|queries)\.jsonl)?"
        require(
            re.fullmatch(ours, entry.relative_to(path).as_posix()),
            f"{path} already exists and holds {entry.name}; {fix}",
        )
    require(args.overwrite or not any(path.glob("*")), f"{path} already exists; {fix}, or pass --overwrite")


def require_unused(args: Args, flags: str, kind: str) -> None:
    for flag in flags.split():
        require(
            getattr(args, flag) == getattr(Args, flag), f"--{flag} is for {kind}, and this source has none; drop it"
        )


def write_files(files: Files, path: Path) -> None:
    """The folder appears whole, or not at all."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.new")
    for name, rows in files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    old = path.rename(draft.with_suffix(".old")) if path.exists() else None
    draft.rename(path)
    if old:
        shutil.rmtree(old)


def parse_flags(argv: Sequence[str] | None, description: str, **options: Any) -> Args:
    """Parse the command line, with tyro's boxed complaints cut down to one line."""
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            config = (tyro.conf.AvoidSubcommands,)
            return tyro.cli(Args, args=argv, description=description, use_underscores=True, config=config, **options)
    except SystemExit as stop:
        if not stop.code:
            raise
        below_title = re.sub(r"\x1b\[[\d;]*m|│", "", complaint.getvalue()).partition("\n")[2]
        first_part = next(filter(str.strip, re.split(r"[╰─-]{4,}", below_title)), "the flags are wrong")
        raise InputError(" ".join(first_part.split()) + "; see --help") from None


def main() -> None:
    try:
        prepare(parse_flags(None, __doc__.splitlines()[0]))
    except InputError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
