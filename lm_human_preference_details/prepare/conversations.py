"""Telling a row's prompt from its answers, in plain text, transcripts and lists of messages."""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..text.basics import known_groups
from ..text.turns import as_tools, spelt_out
from .columns import Columns, is_most
from .messages import (
    CUE,
    OPENS_TRANSCRIPT,
    Turns,
    as_turns,
    is_dialogue,
    is_said,
    rendered_turns,
    said,
    transcript_turns,
)
from .records import opened
from .rows import MAX_ANSWERS, Example, Fields, as_list, as_text, described, expect, plain, readable

Poll = tuple[list[int], Counter[Any]]  # the answers compared, and the votes for each; None stands for a tie
NEMO_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")  # in HelpSteer2's prompts


def leader(votes: Mapping[Any, float]) -> Any:
    """The one with more votes than any other, and than a tie."""
    top = max(votes.values(), default=0)
    leaders = [choice for choice, count in votes.items() if count == top and (choice is not None or count)]
    return leaders[0] if len(leaders) == 1 else None


def vote_shares(votes: Mapping[Any, float], entrants: Sequence[Any]) -> list[float] | None:
    """H1: a vote for a tie is shared by all. None if the votes all went to one, or are no counts."""
    counts = [votes.get(entrant, 0) + votes.get(None, 0) / len(entrants) for entrant in entrants]
    is_split = min(counts) >= 0 and sum(map(bool, counts)) > 1
    return [round(count / sum(counts), 6) for count in counts] if is_split else None


def as_texts(value: Any) -> list[Any] | None:
    """A list of texts, if the value is one or spells one."""
    value = opened(value)
    return value if isinstance(value, list) and value and all(isinstance(turn, str | None) for turn in value) else None


class Sampled(str):
    """An answer as a model wrote it, which counts even if it is blank, or like another but for spaces."""


class Dialogue(str):
    """A query that came from a conversation."""

    messages: Turns
    tools: dict[str, Any]  # the column, if it has any


def as_dialogue(query: str, turns: Turns, tools: list[Any] | None) -> str:
    if not turns or turns[-1]["role"] == "assistant":
        return query
    dialogue = Dialogue(query)
    dialogue.messages, dialogue.tools = turns, {"tools": tools} if tools else {}
    return dialogue


def is_name(value: Any) -> bool:
    return bool(re.fullmatch(r"(?a)[\w./:+-]*\w", str(value)))


def split_last_turn(text: str) -> tuple[str, str]:
    history, cue, answer = text.rpartition(CUE if CUE in text else "Assistant:")
    return history + cue, answer


def shared_opening(texts: list[str]) -> str:
    """Answers often begin alike, so the prompt is taken to end at the last line, sentence or word that all share."""
    shared = os.path.commonprefix([f"{text} " for text in texts])
    for end in (r"\n|[.?!:](?=\s)", r"\S(?=\s)"):
        if length := max((match.end() for match in re.finditer(end, shared)), default=0):
            return shared[:length]
    return ""


def report_votes(columns: Columns, query: str, texts: list[str], polls: Sequence[Poll], votes: Sequence[Poll]) -> None:
    """A comparison stands for one vote. The others, and ties, count towards agreement and a majority across rows."""
    for (entrants, verdict), (_, cast) in zip(polls, votes, strict=True):
        if all(count >= 0 and count % 1 == 0 for count in cast.values()):  # unlike shares, these count people
            for choice, count in cast.items():
                if count := count - (choice is not None and choice == leader(verdict)):
                    columns.vote(query, [texts[i] for i in entrants], None if choice is None else texts[choice], count)


def judged(
    columns: Columns, query: str, texts: list[str], answers: list[Any], polls: Sequence[Poll], votes: Sequence[Poll]
) -> list[Example]:
    """One for each poll that has answers to tell apart. `votes` are those behind each verdict, or the polls again."""
    report_votes(columns, query, texts, polls, votes)
    examples, reason, left_out = [], "no verdict", False
    bare = [repr(text) if isinstance(text, Sampled) else text.strip() for text in texts]
    for (entrants, verdict), (_, cast) in zip(polls, votes, strict=True):
        winner = leader(verdict)
        first = max(entrants, key=verdict.__getitem__)
        kept = [index for index in entrants if bare[first] and (index == first or bare[index] not in ("", bare[first]))]
        shares = vote_shares(cast if leader(cast) == winner else verdict, kept) if kept else None
        left_out |= len(kept) < len(entrants)
        if len(kept) < 2:
            reason = "identical answers" if all(bare[index] for index in entrants) else "an empty answer"
        elif winner is not None or shares:
            best, each = None if winner is None else kept.index(winner), described([answers[index] for index in kept])
            examples.append(Example(query, [texts[index] for index in kept], best, each=each, shares=shares))
        else:
            columns.note("pair(s) had no verdict, and were left out", len(polls) > 1)
    expect(examples, reason)
    columns.note("row(s) were kept without their empty or repeated answers", left_out)
    return examples


class Prompts:
    """Gives a row's query and responses, wherever it keeps its prompt, so that the prompt is there exactly once."""

    FLAGS = "prompt_column transcript verbatim"

    def __init__(self, columns: Columns, answers: Callable[[Fields], list[Any]], compared: bool = True) -> None:
        self.columns, self.answers, self.args = columns, answers, columns.args
        self.keys = columns.take(
            columns.find("prompt messages history" if compared else "prompt messages text", "prompt_column"),
            "prompt",
        )
        self.input = columns.take(columns.find("input") if self.keys and not self.args.prompt_column else [], "prompt")
        # In rated outputs, a `system` of one word names the model that wrote.
        system = [key for key in columns.find("system") if not columns.holds(key, is_name)]
        self.system, self.history = columns.take(system, "system"), columns.take(columns.find("history"), "history")
        self.tools = columns.take(columns.find("tools"), "tools")
        columns.kept |= set(self.tools)
        # Our own rows have their prompt twice: as a text, and as turns.
        self.turns = columns.take(columns.find("messages") if self.keys == ["query"] else [])
        self.reference = columns.take(columns.find("reference") if compared else [], "reference")
        # A demonstration may itself spell a list of several items, such as words to sort.
        self.most_turns = 0 if self.args.verbatim else MAX_ANSWERS if compared else 1
        self.listed = {key for key in self.keys + self.input if self.holds_lists(key)}
        rows = readable(lambda row: (row, answers(row)), columns.sample * bool(self.most_turns))
        fits = [self.fits_turns(row, texts) for row, texts in rows if any(texts)]
        if is_most(fits) and (self.listed or all(fits)):
            self.answers = lambda row: self.with_questions(row, answers(row))
        # One answer may echo its prompt by chance, and one prompt be missing, so these are told from many rows.
        self.is_repeated = columns.mostly(self.repeats)
        self.may_be_empty = compared and not any(readable(self.read_turns, columns.sample))

    def __str__(self) -> str:
        if not self.keys:
            return "with the prompt inside the answers"
        names = self.columns.listing(self.system + self.history + self.keys + self.input)
        return f"with the prompt in {names}" + (", and again in the answers" if self.is_repeated else "")

    def holds_lists(self, key: str) -> bool:
        cells = (row[key] for row in self.columns.sample if row.get(key))
        return is_most(0 < len(as_texts(cell) or []) <= self.most_turns for cell in cells)

    def questions(self, row: Fields) -> list[Any]:
        return (as_texts(row.get(self.keys[0])) if self.listed.intersection(self.keys[:1]) else None) or []

    def fits_turns(self, row: Fields, answers: list[Any]) -> bool:
        """Whether each answer is a list with a reply to each of the prompt's turns, as in Chatbot Arena's tables."""
        return {len(as_texts(answer) or []) for answer in answers} == {len(self.questions(row)) or 1}

    def with_questions(self, row: Fields, answers: list[Any]) -> list[Any]:
        expect(self.fits_turns(row, answers), "not one reply for each turn")
        if len(questions := self.questions(row)) < 2:
            return [opened(answer)[0] for answer in answers]
        spoken = (itertools.chain(*zip(questions, opened(answer), strict=True)) for answer in answers)
        return [[said(("user", "assistant")[n % 2], text or "") for n, text in enumerate(texts)] for texts in spoken]

    def read_turns(self, row: Fields) -> Turns:
        turns = [said("system", as_text(row.get(key))) for key in self.system]
        for earlier in (row[key] for key in self.history if row.get(key)):
            exchanges = (map(said, ("user", "assistant"), map(as_text, as_list(pair))) for pair in as_list(earlier))
            turns += as_turns(earlier) or itertools.chain.from_iterable(exchanges)
        parts = []
        for key in self.keys + self.input:
            value = (key in self.listed and as_texts(row.get(key))) or row.get(key)
            if messages := as_turns(value):
                turns += messages
            elif len(spoken := NEMO_TURN.split(text := as_text(value, join=True))) > 1:
                turns += map(said, ["user", *spoken[1::2]], spoken[::2])
            elif text.strip():
                parts.append(text)
        return list(filter(is_said, [*turns, said("user", "\n\n".join(parts))]))

    def repeats(self, row: Fields) -> bool:
        turns, answers = self.read_turns(row), self.answers(row)
        prompt = turns[-1]["content"].strip() if turns else ""
        return bool(prompt and answers) and all(
            isinstance(answer, str) and answer.lstrip().startswith(prompt) for answer in answers
        )

    def render(self, turns: Turns, tools: list[Any] | None) -> str:
        """For a model with no chat template. A single turn stands as it is, and more make a transcript."""
        if not turns:
            return ""
        expect(turns[-1]["role"] != "assistant", "a prompt that ends with the assistant's turn")
        text, is_single = turns[0]["content"], len(turns) == 1
        if is_single and OPENS_TRANSCRIPT.match(text):
            if self.args.verbatim:
                return text
            awaits_cue = max(map(text.rfind, ("Human:", "User:"))) > text.rfind("Assistant:")
            text = text.rstrip() + CUE if awaits_cue else text
            return f"\n\n{text.lstrip()}" if text.lstrip().startswith(("Human:", "System:")) else text
        if is_single and turns[0]["role"] == "user" and not (self.args.transcript or tools):
            return text
        offer = [said("system", json.dumps(tools, ensure_ascii=False, default=str))] if tools else []
        lines = (("Human" if turn["role"] == "user" else turn["role"], spelt_out(turn)) for turn in offer + turns)
        return as_text("".join(f"\n\n{speaker.capitalize()}: {text.strip()}" for speaker, text in lines) + CUE)

    def separate(self, row: Fields) -> tuple[str, list[str]]:
        turns, answers = self.read_turns(row), self.answers(row)
        dialogues = [as_turns(answer) or rendered_turns(answer) for answer in answers]
        lists = list(filter(None, [*dialogues, *(as_turns(row.get(key)) for key in self.keys + self.history)]))
        tools = as_tools(opened(row.get(self.tools[0]))) if self.tools else None
        self.columns.note("row(s) were taken out of a chat template", any(map(rendered_turns, answers)))
        self.columns.note("row(s) lost empty turns", not all(is_said(turn) for some in lists for turn in some[:-1]))
        is_exact = self.args.verbatim
        if any(dialogues):
            turns, texts = self.from_messages(turns, dialogues, answers)
        elif answers and all(map(is_dialogue, answers)):
            histories, texts = map(list, zip(*map(split_last_turn, answers), strict=True))
            expect(len(set(histories)) == 1, "dialogues that differ before their last turn")
            turns = [said("user", histories[0])]
        else:
            texts = list(map(as_text, answers))
            if self.is_repeated and self.repeats(row):
                texts = [text.lstrip().removeprefix(prompt := turns[-1]["content"].strip()) for text in texts]
                turns, is_exact = [*turns[:-1], turns[-1] | {"content": prompt}], len(turns) == 1
            elif not self.keys and len(texts) > 1 and (shared := shared_opening(texts)).strip():
                turns, texts = [*turns, said("user", shared)], [text[len(shared) :] for text in texts]
        query = self.render(turns, tools)
        expect(query or self.may_be_empty, "no prompt")
        self.columns.note("row(s) have no prompt", not query)
        is_odd = any(plain(text) != text for text in (query, *texts)) or any(text[-1:] == " " for text in texts)
        self.columns.note("row(s) keep no-break spaces, loose accents or a last space, which a model can see", is_odd)
        if not self.args.verbatim:
            # A space belongs to the word after it, and without one the answer would be glued to the prompt.
            query = query.rstrip(" ")
            if query.endswith("Assistant:"):
                texts, is_exact = [re.sub(r"\A\s*+Assistant:", "", text) for text in texts], False
        if own := [turn for key in self.turns for turn in as_turns(row.get(key)) or []]:
            query = as_dialogue(query, own, tools)
        elif lists:
            query = as_dialogue(query, turns, tools)
        elif turns and (len(turns) > 1 or OPENS_TRANSCRIPT.match(query)):
            query = as_dialogue(query, turns[:-1] + transcript_turns(turns[-1]["content"]), tools)
        return query, texts if is_exact else [self.spaced(query, text) for text in texts]

    def query(self, row: Fields) -> str:
        return self.separate(row)[0]

    def spaced(self, query: str, text: str) -> str:
        return f" {text}" if query[-1:].strip() and text[:1].strip() and not self.args.verbatim else text

    def from_messages(self, turns: Turns, dialogues: list[Turns | None], answers: list[Any]) -> tuple[Turns, list[str]]:
        history, *others = (dialogue[:-1] for dialogue in dialogues if dialogue)
        expect(all(other == history for other in others), "dialogues that differ before their last turn")
        ends = [
            dialogue[-1] if dialogue else said("assistant", as_text(answer))
            for dialogue, answer in zip(dialogues, answers, strict=True)
        ]
        expect(all(end["role"] == "assistant" for end in ends), "a dialogue that does not end with the assistant")
        history = list(filter(is_said, history))
        goes_on = turns and turns[-1]["role"] == "assistant" and history[: len(turns)] != turns
        if history and history[0]["role"] in ("system", "user") and not goes_on:  # the prompt is repeated here
            turns = [turn for turn in turns if turn["role"] == "system" != history[0]["role"]]
        return turns + history, [as_text(spelt_out(end)) for end in ends]

    def compare(self, row: Fields, polls: Sequence[Poll], votes: Sequence[Poll] = ()) -> list[Example]:
        query, texts = self.separate(row)
        reference = self.spaced(query, "".join(readable(as_text, map(row.get, self.reference))))
        groups = known_groups(row["groups"]) if isinstance(row.get("groups"), dict) else None
        examples = judged(self.columns, query, texts, self.answers(row), polls, votes or polls)
        return [example._replace(reference=reference, groups=groups) for example in examples]
