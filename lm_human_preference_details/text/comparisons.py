"""Comparisons: from rows to what a reward model or DPO reads."""

import functools
import hashlib
import itertools
import json
import re
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub

from .. import train_reward_accelerate as script
from ..settings.dpo import Task as ChoiceTask
from ..settings.errors import explained, require
from ..train_reward_accelerate import (
    LABEL_REPOSITORY,
    SCALAR_LABELS,
    from_gpt2_ids,
    is_published,
    longer_wins,
)
from .basics import GPT2_EOS, GPT2_PAD, known_groups
from .chat import Prompter, as_chat, as_turn, render_chat, thought_of
from .codec import Codec, Query, unescape
from .cutting import Cuts, fit_ids, fit_prompt, fit_turns, note_lost_reasoning
from .fields import read_query, read_response, reference_of
from .rows import CONVERT, MAX_FILE_BYTES, Lazy, Rows, checked, find_file, joined, parse_rows, read_rows
from .verdicts import PLAIN, Verdict, as_amount, read_verdict


@dataclass(frozen=True, order=True)
class Item(script.Item):
    verdict: Verdict = PLAIN

    def __repr__(self) -> str:
        """Checkpoints keep its checksum."""
        label = f"label={self.label!r}, longer_wins={longer_wins(self.lengths, self.label)!r}"
        text = f"Item(sequences={self.sequences!r}, {label}, groups={self.groups!r}, query={self.query!r})"
        return text + self.verdict.mark()


class Exchange(NamedTuple):
    """A query with its responses, as text and as ids."""

    query: Query
    texts: list[str]
    query_ids: list[int]
    responses: list[list[int]]

    @classmethod
    def of_text(cls, codec: Codec, query: Query, texts: list[str]) -> "Exchange":
        return cls(query, texts, codec.encode(query.text), [codec.encode_response(text, query.text) for text in texts])


def label_rows(name: str, flag: str) -> Rows:
    with explained(f"download {name}", f"check {flag} and the connection"):
        if is_published(name):
            name = huggingface_hub.hf_hub_download(LABEL_REPOSITORY, name, repo_type="dataset")
        elif name.startswith(("http://", "https://")):
            with urllib.request.urlopen(name, timeout=60) as response:
                data = response.read(MAX_FILE_BYTES + 1)
            require(len(data) <= MAX_FILE_BYTES, f"{name} is over the limit of 1 GiB; use a part of it")
            return parse_rows(data, name, "comparisons", flag)
    held_out = flag in ("--eval_dataset", "--transfer_dataset")
    rows = read_rows(name, "comparisons", flag, held_out)
    if Path(name).is_dir() and find_file(name, "ties", held_out).is_file():
        return with_ties(rows, read_rows(name, "ties", flag, held_out))
    return rows


def with_ties(rows: Rows, ties: Rows) -> Rows:
    """Each where the source had it, so that holding out the last rows holds out their queries' ties too."""
    places = [*range(len(rows)), *((as_amount(row.get("after_comparisons")) or 0) - 0.5 for _, row in ties)]
    return Lazy(joined([rows, ties]).__getitem__, sorted(range(len(places)), key=places.__getitem__))


def with_responses(row: dict[str, Any]) -> dict[str, Any]:
    """In our own layout, if it has `chosen` and `rejected`."""
    if not ({"chosen", "rejected"} <= row.keys() and row.keys() & {"prompt", "query"}):
        return row
    return row | {
        "query": row.get("prompt", row.get("query")),
        "responses": [row["chosen"], row["rejected"]],
        "best": 0,
    }


def read_label(row: dict[str, Any], label_field: str, count: int, place: str) -> float:
    """Of a row with so many responses."""
    label = row[label_field]
    if isinstance(label, str) and re.fullmatch(r"-?[0-9]{1,9}(\.[0-9]+)?", label.strip()):  # exports quote numbers
        label = float(label) if "." in label else int(label)
    is_number = type(label) in (int, float) and abs(label) < 1e9
    shown = f"{place} has `{label_field}` {json.dumps(label)[:40]}"
    if label_field == "best":
        require(count >= 2, f"{place} has {count} response(s); a comparison needs two or more")
        require(
            is_number and label in range(count), f"{shown}, out of range; give a whole number from 0 to {count - 1}"
        )
    require(is_number, f"{shown}; give a number")
    return label


def read_ids(ids: Any, place: str, codec: Codec) -> list[int]:
    """A10: a query or a sample of 2019."""
    is_valid = isinstance(ids, list) and all(type(n) is int and (0 <= n <= GPT2_EOS or n == GPT2_PAD) for n in ids)
    require(is_valid, f"{place} has a query or sample that is not a list of GPT-2 ids; mend that item")
    with explained("fetch GPT-2's tokenizer, to read its ids", "check the connection"):
        return from_gpt2_ids(ids, codec.tokenizer)


def read_comparison(
    row: dict[str, Any], place: str, codec: Codec, cuts: Cuts, label_field: str = "best", with_verdict: bool = True
) -> tuple[Exchange, float, Verdict]:
    """A tie's label is 0."""
    given = row = with_responses(row) if label_field == "best" else row
    if row.get("vote_shares") is not None and row.get("best") is None:
        row = row | {"best": 0}
    numbered = (f"sample{number}" for number in itertools.count())
    samples = ["sample"] if "sample" in row else list(itertools.takewhile(row.__contains__, numbered))
    require(
        {"query", label_field} <= row.keys() and (samples or isinstance(row.get("responses"), list)),
        f"{place} has an unknown layout, with fields {list(row)}; "
        f"give it `query`, a list of `responses` and `{label_field}`, {CONVERT}",
    )
    if samples:
        query_ids, *responses = (read_ids(row[name], place, codec) for name in ("query", *samples))
        exchange = Exchange(Query(codec.decode(query_ids)), list(map(codec.decode, responses)), query_ids, responses)
    else:
        query = read_query(row, place, codec)
        noted = Cuts() if "labelled_by" in row else cuts  # a sample may rightly go on with its query's last word
        texts = [read_response(value, query, place, codec, noted) for value in row["responses"]]
        exchange = Exchange.of_text(codec, query, texts)
    verdict = read_verdict(given, len(exchange.texts), place) if with_verdict else PLAIN
    is_idle = label_field != "best" and (verdict.margin or verdict.shares)
    require(not is_idle, f"{place} has a `margin` or `vote_shares`, which need a choice; drop them, or --labels.type")
    return exchange, read_label(row, label_field, len(exchange.texts), place), verdict


def note_cuts(cuts: Cuts, place: str, before: Sequence[Any], after: Sequence[Any], flag: str) -> None:
    """Of a row's responses."""
    distinct_before, distinct_after = (len(set(map(tuple, responses))) for responses in (before, after))
    cuts.note(
        place, f"row(s) have responses that cutting made identical (raise {flag})", distinct_after < distinct_before
    )
    cuts.note(place, "row(s) have responses that were identical already", distinct_before < len(before))


class ItemReader:
    """Makes what the reward model reads: no prefix or suffix (A3), and a closing EOS (B4) or a template's ending."""

    def __init__(self, codec: Codec, with_eos: bool, limit: int, with_verdicts: bool = True) -> None:
        self.codec, self.limit, self.prompter, self.with_verdicts = codec, limit, Prompter(codec), with_verdicts
        self.closing = [codec.eos] if with_eos and not codec.in_turns else []

    def sequences(self, exchange: Exchange, cuts: Cuts, place: str = "") -> list[list[int]]:
        """B4: what people judged is cut only if it is over the limit, and keeps its EOS even then."""
        cut: Any
        if self.codec.in_turns:
            whole: Any = exchange.query, exchange.texts
            to_ids = functools.partial(as_chat, self.codec)
            cut = fit_turns(exchange.query, exchange.texts, to_ids, self.limit, "raise --max_length")
            sequences = [to_ids(cut[0], text) for text in cut[1]]
            thoughtful = (text for text in exchange.texts if "</think>" in text)
            is_lost = any(thought_of(text) not in render_chat(self.codec, exchange.query, text) for text in thoughtful)
            cuts.note(place, "row(s) lost their reasoning, which the template leaves out of a finished turn", is_lost)
        else:
            whole = exchange.query_ids, exchange.responses
            cut = fit_ids(exchange.query_ids, exchange.responses, self.prompter, self.limit - len(self.closing))
            sequences = [self.prompter.from_ids(cut[0]) + response + self.closing for response in cut[1]]
        cuts.note(place, f"row(s) were cut to {self.limit} tokens", cut != whole)
        note_cuts(cuts, place, whole[1], cut[1], "--max_length")
        return sequences

    def item(self, row: dict[str, Any], place: str, label_type: str | None, cuts: Cuts) -> Item:
        label_field = SCALAR_LABELS[label_type][0] if label_type in SCALAR_LABELS else "best"
        exchange, label, verdict = read_comparison(row, place, self.codec, cuts, label_field, self.with_verdicts)
        has_text = exchange.query_ids or all(exchange.responses)
        require(has_text, f"{place} has an empty query and an empty response; fill in one, or remove it")
        groups, asked = row.get("groups") or {}, exchange.query.text
        fix = 'write them like {"batch": "first"}'
        require(isinstance(groups, dict), f"{place} has `groups` that are no object; {fix}")
        return Item(
            self.sequences(exchange, cuts, place),
            float(label),
            tuple(len(text.strip()) for text in exchange.texts),
            tuple(f"{kind}: {name}" for kind, name in known_groups(groups).items()),
            asked and hashlib.sha256(asked.encode()).hexdigest()[:16],
            verdict,
        )

    def items(self, name: str, flag: str, label_type: str | None, num_labels: int | None) -> Sequence[Item]:
        counts, cuts = {}, Cuts()  # responses an item, by the flag that asks for so many
        if num_labels:
            counts["--labels.num_labels"] = num_labels
        if label_type in SCALAR_LABELS:
            counts["--labels.type"] = SCALAR_LABELS[label_type][1]
        elif label_type:
            counts["--labels.type"] = int(label_type.removeprefix("best_of_"))

        def read(place: str, row: dict[str, Any]) -> Item:
            item = self.item(row, place, label_type, cuts)
            for source, count in counts.items():
                found = len(item.sequences)
                require(
                    found == count, f"{place} has {found} responses, but {source} asks for {count}; change that flag"
                )
            return item

        items = checked(read, label_rows(name, flag))
        cuts.report()
        return items

    def references(self, name: str) -> Sequence[list[int]]:
        """B9: each training query with its reference response, read like a comparison."""
        cuts = Cuts()

        def read(place: str, row: dict[str, Any]) -> list[int]:
            reference = reference_of(row)
            require(reference is not None, f"{place} has no `reference`; add it, or pass --normalize_to samples")
            query = read_query(row, place, self.codec)
            exchange = Exchange.of_text(self.codec, query, [read_response(reference, query, place, self.codec, cuts)])
            has_text = exchange.query_ids or exchange.responses[0]
            require(has_text, f"{place} has an empty query and an empty reference; fill in one, or remove it")
            return self.sequences(exchange, cuts, place)[0]

        references = checked(read, read_rows(name, "queries", "--task.query_dataset"))
        cuts.report()
        return references


class Choice(NamedTuple):
    """What DPO reads."""

    prompt: list[int]
    responses: list[list[int]]  # the chosen one first; each closes with one end token, unless it was cut
    verdict: Verdict = PLAIN

    def __repr__(self) -> str:
        """Checkpoints keep its checksum."""
        return f"Choice(prompt={self.prompt!r}, responses={self.responses!r}){self.verdict.mark()}"


def read_choices(
    rows: Rows, codec: Codec, limit: int, task: ChoiceTask, with_verdicts: bool = True
) -> Sequence[Choice]:
    """A response may take half of the model's `limit`, and its query the rest, unless the lengths say otherwise."""
    prompter, cuts = Prompter(codec, task.query_prefix, task.query_suffix), Cuts()
    length = task.response_length or limit // 2

    def read(place: str, row: dict[str, Any]) -> Choice:
        exchange, best, verdict = read_comparison(row, place, codec, cuts, with_verdict=with_verdicts)
        if codec.in_turns:
            whole = [as_turn(codec, text) for text in exchange.texts]
            note_lost_reasoning(cuts, place, codec, exchange.texts)
        elif task.query_suffix:  # which is what a response then goes on from
            asked = exchange.query.text + unescape(task.query_suffix)
            whole = [[*codec.encode_response(text, asked), codec.eos] for text in exchange.texts]
        else:
            whole = [[*ids, codec.eos] for ids in exchange.responses]
        order = sorted(range(len(whole)), key=lambda index: index != best)
        whole = [whole[index] for index in order]
        verdict = verdict._replace(shares=tuple(verdict.shares[index] for index in order if verdict.shares))
        responses = [ids if len(ids) <= length + 1 else ids[:length] for ids in whole]
        room = min(limit - max(map(len, responses)), prompter.overhead + (task.query_length or limit))
        prompt = uncut = prompter(exchange.query, exchange.query_ids)
        if len(prompt) > room and codec.in_turns:
            prompt = prompter(fit_prompt(exchange.query, prompter, room, "change a --task length"))
        elif len(prompt) > room:
            prompt = prompter.from_ids(exchange.query_ids[len(prompt) - room :])
        cuts.note(place, "row(s) were cut", (prompt, responses) != (uncut, whole))
        note_cuts(cuts, place, whole, responses, "--task.response_length")
        return Choice(prompt or [codec.eos], responses, verdict)  # an empty query is the start of a document

    choices = checked(read, rows)
    cuts.report()
    return choices
