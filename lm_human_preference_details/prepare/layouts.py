"""Telling a table's layout from its columns. A layout turns a row into examples."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lm_human_preference_details.prepare.columns import Columns, find_answers
from lm_human_preference_details.prepare.conversations import Prompts, is_dialogue
from lm_human_preference_details.prepare.flags import flagged
from lm_human_preference_details.prepare.published import labels_2019, summaries_2020
from lm_human_preference_details.prepare.rows import (
    MAX_ANSWERS,
    Example,
    Fields,
    Layout,
    as_list,
    as_number,
    as_text,
    expect,
    key_of,
    opening,
    plain,
    readable,
    to_number,
    value_of,
)
from lm_human_preference_details.prepare.verdicts import Verdicts

if TYPE_CHECKING:
    pass

RATED_TEXTS = "rated texts without prompts"
SHEET, SHEET_MARKS = ["pair", "query", "response_a", "response_b", "better: A, B or tie"], ("“", "”")  # lmhp-sample's


def detect(columns: Columns) -> Layout:
    """The layouts that say most come first, and a flag that names a column rules out those that have no such one."""
    args, has = columns.args, columns.written.keys()
    number, *texts, verdict = map(key_of, SHEET)
    is_sheet = set(texts) <= has and (number in has or verdict in has)
    if is_sheet and columns.mostly(lambda row: str(row.get("responsea")).lstrip().startswith(SHEET_MARKS[0])):
        return filled_sheet(columns)
    if not flagged(args):
        if {"info", "summaries"} <= has or ("summary" in has and ("article" in has or {"subreddit", "post"} <= has)):
            return summaries_2020(columns)
        if {"query", "sample0", "sample1"} <= has and columns.mostly(lambda row: isinstance(row.get("sample0"), list)):
            return labels_2019(columns)
    if not flagged(args, "response_column rating_column"):
        pair = columns.find("chosen", "chosen_column") + columns.find("rejected", "rejected_column")
        if len(pair) == 2 and not flagged(args, "answer_columns verdict_column"):
            return chosen_and_rejected(columns, columns.take(pair))
        if flagged(args, "chosen_column rejected_column"):
            raise columns.unknown("name a pair with both --chosen_column and --rejected_column, and no other answers")
        if answers := find_answers(columns):
            return several_answers(columns, columns.take(answers))
    return one_answer(columns)


def chosen_and_rejected(columns: Columns, pair: list[str]) -> Layout:
    def answers(row: Fields) -> list[Any]:
        return [value_of(row, key) for key in pair]

    prompts = Prompts(columns, answers)

    def read(row: Fields) -> list[Example]:
        return prompts.compare(row, [([0, 1], 0)])

    return Layout(
        f"pairs in {columns.listing(pair)}, {prompts}", read, f"{Prompts.FLAGS} chosen_column rejected_column"
    )


def several_answers(columns: Columns, keys: list[str]) -> Layout:
    def answers(row: Fields) -> list[Any]:
        found = [row.get(key) for key in keys] if len(keys) > 1 else as_list(value_of(row, keys[0]))
        expect(len(found) > 1, "fewer than two answers")
        expect(len(found) <= MAX_ANSWERS, f"over the limit of {MAX_ANSWERS} answers")
        return found

    verdicts, prompts = Verdicts(columns, keys, answers), Prompts(columns, answers)
    return Layout(
        f"answers in {columns.listing(keys)}, {verdicts}, {prompts}",
        lambda row: prompts.compare(row, verdicts.read(row)),
        f"{Prompts.FLAGS} answer_columns verdict_kind {verdicts.flags}",
    )


def unmarked(row: Fields, key: str) -> str:
    text = as_text(value_of(row, key)).strip().replace("\r\n", "\n")
    expect((text[:1], text[1:][-1:]) == SHEET_MARKS, "a text that has lost its quotation marks")
    return text[1:-1]


def filled_sheet(columns: Columns) -> Layout:
    """Its texts are as a model read and wrote them, so nothing is added or trimmed."""
    _, *keys = columns.take(["query", "responsea", "responseb"])
    turns = columns.take(columns.find("messages"))
    verdicts = Verdicts(columns, keys, lambda row: [unmarked(row, key) for key in keys])

    def read(row: Fields) -> list[Example]:
        expect(contests := verdicts.read(row), "a tie")
        messages = [turn for key in turns for turn in as_list(row.get(key) or [])] or None
        query, texts = unmarked(row, "query"), verdicts.answers(row)
        return [Example(query, [texts[i] for i in pair], pair.index(won), messages=messages) for pair, won in contests]

    return Layout(f"pairs from lmhp-sample, {verdicts}", read, f"verdict_kind {verdicts.flags}")


def one_answer(columns: Columns) -> Layout:
    """Rated texts, demonstrations, or bare queries."""
    args, has_prompt = columns.args, bool(columns.find("prompt", "prompt_column"))
    answer = columns.find("response", "response_column")
    if not answer and not args.prompt_column:
        whole = columns.find("messages text")
        is_whole = whole and columns.mostly(lambda row: is_dialogue(value_of(row, whole[0])))
        answer = whole if is_whole else []
    rating = columns.find("rating", "rating_column")
    answer = columns.take(answer or (columns.find("text") if rating else []))
    if not answer:
        return bare_queries(columns)
    key, flags = answer[0], "response_column rating_column"
    better = "lower" if rating == ["rank"] else "higher"

    def rate(row: Fields) -> float:
        return as_number(value_of(row, rating[0]), "a rating") * (-1 if better == "lower" else 1)

    if columns.take(rating) and not any(True for _ in readable(rate, columns.sample)):
        raise columns.unknown(f"put numbers in {columns.listing(rating)}, or pass --rating_column '' or another name")
    rated = f"{columns.listing(answer)} rated in {columns.listing(rating)} ({better} is better)"
    in_dialogue = columns.mostly(lambda row: is_dialogue(value_of(row, key)))
    if rating and not (has_prompt or in_dialogue or columns.find("messages")):

        def read_alone(row: Fields) -> list[Example]:
            text = plain(as_text(value_of(row, key))).strip()
            expect(text, "an empty text")
            return [Example("", [text], rating=rate(row), post=opening(text, args.query_words).casefold())]

        return Layout(f"{RATED_TEXTS}: {rated}", read_alone, f"{flags} min_gap query_words")
    prompts = Prompts(columns, lambda row: [value_of(row, key)], compared=False)
    if not prompts.keys and not in_dialogue:
        raise columns.unknown("name the prompt with --prompt_column, or a rating with --rating_column")

    def read(row: Fields) -> list[Example]:
        query, (response,) = prompts.separate(row)
        expect(response.strip(), "an empty answer")
        return [Example(query, [response], rating=rate(row) if rating else None)]

    columns.kept |= {"answer"} if not rating and not in_dialogue else set()  # a reward function may check against it
    numbers = [key for key in columns.others() if to_number(columns.sample[0].get(key)) is not None]
    hint = f" (--rating_column would compare them by one of {columns.listing(numbers)})" * bool(numbers)
    description = rated if rating else f"demonstrations in {columns.listing(answer)}{hint}"
    return Layout(f"{description}, {prompts}", read, f"{Prompts.FLAGS} {flags}" + " min_gap" * bool(rating))


def bare_queries(columns: Columns) -> Layout:
    prompts = Prompts(columns, lambda _: [], compared=False)
    # An unknown column may hold the answers, and to leave them out unasked would be a wrong guess.
    if not prompts.keys or (columns.others() and not columns.args.prompt_column):
        raise columns.unknown(
            "name them with --prompt_column (alone, for queries) and --chosen_column and --rejected_column, "
            "--answer_columns and --verdict_column, or --response_column and perhaps --rating_column"
        )
    return Layout(f"queries, {prompts}", lambda row: [Example(prompts.separate(row)[0], [])], Prompts.FLAGS)
