"""Telling a row's prompt from its answers, in plain text, transcripts and lists of messages."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..text.basics import known_groups
from .columns import Columns, is_most
from .records import opened
from .rows import (
    MAX_ANSWERS,
    Example,
    Fields,
    as_list,
    as_text,
    by_key,
    expect,
    key_of,
    literal,
    plain,
    readable,
)

Turns = list[tuple[str, str]]  # speaker, text
Contest = tuple[list[int], int]  # the answers that were compared, and the one of them that won
Poll = tuple[list[int], Counter[Any]]  # those answers, and the votes for each; None stands for a tie
HUMAN, ASSISTANT, SYSTEM = "Human", "Assistant", "System"
SPEAKERS = {
    **dict.fromkeys(["user", "human", "prompter"], HUMAN),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], ASSISTANT),
    **dict.fromkeys(["system", "developer"], SYSTEM),
}
CUE = "\n\nAssistant:"
OPENS_MESSAGES = re.compile(r"""\s*+\[?\s*+{\s*+["'](role|from|content|value)["']""")
OPENS_TRANSCRIPT = re.compile(r"\s*+(### ?)?(System|Human|User):")
# The marks of the common chat templates: ChatML, Llama 3, Gemma, and Phi-3 or Zephyr.
ROLE = "(system|user|assistant|model)"
OPENS_TURN = re.compile(
    rf"(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|){ROLE}(?:<\|end_header_id\|>\n|\|>)?\n"
)
CLOSES_TURN = re.compile(r"<\|(?:im_end|eot_id|end|endoftext)\|>|<end_of_turn>|</s>")
NEMO_TURN = re.compile(r"\n?<extra_id_1>(User|Assistant)\n")  # in HelpSteer2's prompts


def leader(votes: Mapping[Any, float]) -> Any:
    """The one with more votes than any other, and than a tie."""
    top = max(votes.values(), default=0)
    leaders = [choice for choice, count in votes.items() if count == top and (choice is not None or count)]
    return leaders[0] if len(leaders) == 1 else None


def as_texts(value: Any) -> list[Any] | None:
    """A list of texts, if the value is one or spells one."""
    value = opened(value)
    return value if isinstance(value, list) and value and all(isinstance(turn, str | None) for turn in value) else None


class Dialogue(str):
    """A query that came from a conversation."""

    messages: list[dict[str, str]]


def as_dialogue(query: str, turns: Turns) -> str:
    if not turns or turns[-1][0] == ASSISTANT:
        return query
    dialogue = Dialogue(query)
    dialogue.messages = [{"role": "user" if who == HUMAN else who.lower(), "content": text} for who, text in turns]
    return dialogue


def transcript_turns(text: str) -> Turns:
    """One who speaks twice in a row has one turn, as templates demand. Other text is the user's."""
    if not (opening := OPENS_TRANSCRIPT.match(text)):
        return [(HUMAN, text)]
    parting = "### ?" if opening[1] else "\n\n" if CUE in text.removesuffix(CUE) else r"\s"
    _, *parts = re.split(rf"(?:\A\s*+|{parting}|\n\n)(System|Human|User|Assistant):", text)
    spoken = [(SPEAKERS[name.lower()], said.strip()) for name, said in zip(parts[::2], parts[1::2], strict=True)]
    runs = itertools.groupby((turn for turn in spoken if turn[1]), key=lambda turn: turn[0])
    return [(speaker, "\n\n".join(said for _, said in run)) for speaker, run in runs]


def rendered_turns(value: Any) -> Turns | None:
    """The turns of a finished dialogue that is already in a chat template."""
    before, *parts = OPENS_TURN.split(value) if isinstance(value, str) else [""]
    turns = [(SPEAKERS[role], CLOSES_TURN.split(text)[0]) for role, text in zip(parts[::2], parts[1::2], strict=True)]
    is_whole = len(turns) > 1 and turns[-1][0] == ASSISTANT and turns[-1][1].strip()
    return turns if is_whole and re.fullmatch(r"\s*(<[^<>]*>)?", before) else None  # only BOS may come first


def as_turns(value: Any) -> Turns | None:
    """The turns of a list of messages, or of one. None if the value is something else."""
    if isinstance(value, str):
        if not OPENS_MESSAGES.match(value):
            return None
        value = literal(value)  # a table holds messages as text
    value = by_key(value).get("messages", value)
    messages = [by_key(message) for message in (value if isinstance(value, list) else [value])]
    roles = [message.get("role") or message.get("from") for message in messages]
    if not roles or not all(isinstance(role, str) for role in roles):
        return None
    speakers = (SPEAKERS.get(key_of(role), as_text(role).capitalize()) for role in roles)
    return list(zip(speakers, map(as_text, messages), strict=True))


def has_more(value: Any) -> bool:
    """Whether messages hold more than turns of text, which alone are kept."""
    messages = map(by_key, value if isinstance(value, list) else [value])
    has_field = any(message.get(key) for message in messages for key in ("toolcalls", "reasoningcontent", "thinking"))
    return has_field or not all(text.strip() for _, text in (as_turns(value) or [])[:-1])


def is_dialogue(value: Any) -> bool:
    """Whether a value holds both a question and the assistant's answer."""
    if turns := as_turns(value) or rendered_turns(value):
        return len(turns) > 1 and turns[-1][0] == ASSISTANT
    return isinstance(value, str) and bool(OPENS_TRANSCRIPT.match(value)) and "Assistant:" in value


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


def report_votes(
    columns: Columns, query: str, texts: list[str], contests: list[Contest], polls: Sequence[Poll]
) -> None:
    """A comparison stands for one vote. The others, and ties, count towards agreement and a majority across rows."""
    winners = {tuple(entrants): winner for entrants, winner in contests}
    for entrants, votes in polls:
        if all(count >= 0 and count % 1 == 0 for count in votes.values()):  # unlike shares, these count people
            for choice, count in votes.items():
                if count := count - (choice is not None and choice == winners.get(tuple(entrants))):
                    columns.vote(query, [texts[i] for i in entrants], None if choice is None else texts[choice], count)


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
        self.system, self.history = (columns.take(columns.find(kind), kind) for kind in ("system", "history"))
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
        said = (itertools.chain(*zip(questions, opened(answer), strict=True)) for answer in answers)
        roles = ("user", "assistant")
        return [[{"role": roles[n % 2], "content": text or ""} for n, text in enumerate(texts)] for texts in said]

    def read_turns(self, row: Fields) -> Turns:
        turns = [(SYSTEM, as_text(row.get(key))) for key in self.system]
        for earlier in (row[key] for key in self.history if row.get(key)):
            exchanges = (
                zip((HUMAN, ASSISTANT), map(as_text, as_list(pair)), strict=False) for pair in as_list(earlier)
            )
            turns += as_turns(earlier) or itertools.chain.from_iterable(exchanges)
        parts = []
        for key in self.keys + self.input:
            value = (key in self.listed and as_texts(row.get(key))) or row.get(key)
            if messages := as_turns(value):
                turns += messages
            elif len(said := NEMO_TURN.split(text := as_text(value, join=True))) > 1:
                turns += zip([HUMAN, *(SPEAKERS[name.lower()] for name in said[1::2])], said[::2], strict=True)
            elif text.strip():
                parts.append(text)
        return [turn for turn in [*turns, (HUMAN, "\n\n".join(parts))] if turn[1].strip()]

    def repeats(self, row: Fields) -> bool:
        turns, answers = self.read_turns(row), self.answers(row)
        prompt = turns[-1][1].strip() if turns else ""
        return bool(prompt and answers) and all(
            isinstance(answer, str) and answer.lstrip().startswith(prompt) for answer in answers
        )

    def render(self, turns: Turns) -> str:
        """For a model with no chat template. A single turn stands as it is, and more make a transcript."""
        if not turns:
            return ""
        expect(turns[-1][0] != ASSISTANT, "a prompt that ends with the assistant's turn")
        (speaker, text), *others = turns
        if not others and OPENS_TRANSCRIPT.match(text):
            if self.args.verbatim:
                return text
            awaits_cue = max(map(text.rfind, ("Human:", "User:"))) > text.rfind("Assistant:")
            text = text.rstrip() + CUE if awaits_cue else text
            return f"\n\n{text.lstrip()}" if text.lstrip().startswith(("Human:", "System:")) else text
        if not others and speaker == HUMAN and not self.args.transcript:
            return text
        return "".join(f"\n\n{speaker}: {text.strip()}" for speaker, text in turns) + CUE

    def separate(self, row: Fields) -> tuple[str, list[str]]:
        turns, answers = self.read_turns(row), self.answers(row)
        dialogues = [as_turns(answer) or rendered_turns(answer) for answer in answers]
        lists = [value for value in (*answers, *map(row.get, self.keys + self.history)) if as_turns(value)]
        self.columns.note("row(s) were taken out of a chat template", any(map(rendered_turns, answers)))
        self.columns.note("row(s) lost tool calls, reasoning or empty turns", any(map(has_more, lists)))
        is_exact = self.args.verbatim
        if any(dialogues):
            turns, texts = self.from_messages(turns, dialogues, answers)
        elif answers and all(map(is_dialogue, answers)):
            histories, texts = map(list, zip(*map(split_last_turn, answers), strict=True))
            expect(len(set(histories)) == 1, "dialogues that differ before their last turn")
            turns = [(HUMAN, histories[0])]
        else:
            texts = list(map(as_text, answers))
            if self.is_repeated and self.repeats(row):
                texts = [text.lstrip().removeprefix(turns[-1][1].strip()) for text in texts]
                turns, is_exact = [*turns[:-1], (turns[-1][0], turns[-1][1].strip())], len(turns) == 1
            elif not self.keys and len(texts) > 1 and (shared := shared_opening(texts)).strip():
                turns, texts = [*turns, (HUMAN, shared)], [text[len(shared) :] for text in texts]
        query = self.render(turns)
        expect(query or self.may_be_empty, "no prompt")
        self.columns.note("row(s) have no prompt", not query)
        is_odd = any(plain(text) != text for text in (query, *texts)) or any(text[-1:] == " " for text in texts)
        self.columns.note("row(s) keep no-break spaces, loose accents or a last space, which a model can see", is_odd)
        if not self.args.verbatim:
            # A space belongs to the word after it, and without one the answer would be glued to the prompt.
            query = query.rstrip(" ")
            if query.endswith("Assistant:"):
                texts, is_exact = [re.sub(r"\A\s*+Assistant:", "", text) for text in texts], False
        if lists or any(dialogues):
            query = as_dialogue(query, turns)
        elif turns and (len(turns) > 1 or OPENS_TRANSCRIPT.match(query)):
            query = as_dialogue(query, turns[:-1] + transcript_turns(turns[-1][1]))
        return query, texts if is_exact else [self.spaced(query, text) for text in texts]

    def query(self, row: Fields) -> str:
        return self.separate(row)[0]

    def spaced(self, query: str, text: str) -> str:
        return f" {text}" if query[-1:].strip() and text[:1].strip() and not self.args.verbatim else text

    def from_messages(self, turns: Turns, dialogues: list[Turns | None], answers: list[Any]) -> tuple[Turns, list[str]]:
        histories = {tuple(dialogue[:-1]) for dialogue in dialogues if dialogue}
        expect(len(histories) == 1, "dialogues that differ before their last turn")
        ends = [
            dialogue[-1] if dialogue else (ASSISTANT, as_text(answer))
            for dialogue, answer in zip(dialogues, answers, strict=True)
        ]
        expect(all(speaker == ASSISTANT for speaker, _ in ends), "a dialogue that does not end with the assistant")
        history = [turn for turn in histories.pop() if turn[1].strip()]
        goes_on = turns and turns[-1][0] == ASSISTANT and history[: len(turns)] != turns
        if history and history[0][0] in (SYSTEM, HUMAN) and not goes_on:  # the prompt is repeated here
            turns = [turn for turn in turns if turn[0] == SYSTEM != history[0][0]]
        return turns + history, [text for _, text in ends]

    def compare(self, row: Fields, contests: list[Contest], polls: Sequence[Poll] = ()) -> list[Example]:
        query, texts = self.separate(row)
        report_votes(self.columns, query, texts, contests, polls)
        reference = self.spaced(query, "".join(readable(as_text, map(row.get, self.reference))))
        groups = known_groups(row["groups"]) if isinstance(row.get("groups"), dict) else None
        examples, reason = [], "a tie"
        for entrants, winner in contests:
            best = texts[winner].strip()
            kept = [index for index in entrants if index == winner or texts[index].strip() not in ("", best)]
            if best and len(kept) > 1:
                responses = [texts[index] for index in kept]
                examples.append(Example(query, responses, kept.index(winner), reference, groups=groups))
            else:
                reason = "identical answers" if all(texts[index].strip() for index in entrants) else "an empty answer"
        expect(examples, reason)
        left_out = sum(len(entrants) for entrants, _ in contests) - sum(len(kept.responses) for kept in examples)
        self.columns.note("row(s) were kept without their empty or repeated answers", bool(left_out))
        return examples
