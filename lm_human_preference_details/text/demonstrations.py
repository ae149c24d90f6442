"""Demonstrations: from rows to the tokens that SFT reads, and those of them that it learns."""

import functools
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..settings.errors import require, tell
from ..settings.sft import DemonstrationTask
from ..train_policy_accelerate import PAD
from .chat import Prompter, as_chat, as_turn, assistants_tokens
from .codec import Codec, Query, unescape
from .cutting import Cuts, fit_ids, fit_prompt, fit_turns, note_lost_reasoning
from .fields import read_query, read_response
from .rows import CONVERT, checked, read_rows


@dataclass(frozen=True)
class Demonstration:
    prompt: list[int]
    response: list[int]  # B4: it closes with EOS, unless it was cut: the model must not learn to stop there
    learnt: list[int] = field(repr=False)  # the prompt, with PAD for each token that is not to be learnt

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.response

    @property
    def targets(self) -> list[int]:
        return self.learnt + self.response


class DemonstrationReader:
    def __init__(self, codec: Codec, task: DemonstrationTask, learn_from: str, limit: int, context: int) -> None:
        """A demonstration is cut to `limit` tokens, and the model allows `context`."""
        self.codec, self.task, self.learn_from, self.limit, self.context = codec, task, learn_from, limit, context
        self.prompter = Prompter(codec, task.query_prefix, task.query_suffix)

    def in_text(self, query: Query, answer: str, room: int) -> tuple[Demonstration, bool, bool]:
        """With a prompt of at most `room` tokens; and whether the query and the response were cut."""
        codec, prompter = self.codec, self.prompter
        query_ids = codec.encode(query.text)
        response = [*codec.encode_response(answer, query.text + unescape(self.task.query_suffix)), codec.eos]
        kept, (part,) = fit_ids(query_ids[-self.task.query_length :], [response], prompter, self.limit)
        kept = kept[-max(room - prompter.overhead, 1) :]
        prompt = prompter.from_ids(kept)
        learnt = prompt if self.learn_from == "all" else [PAD] * len(prompt)
        return Demonstration(prompt, part, learnt), kept != query_ids, part != response

    def in_chat(self, query: Query, answer: str, room: int) -> tuple[Demonstration, bool, bool]:
        """Likewise, under a chat template."""
        codec, prompter, length, kept = self.codec, self.prompter, self.task.query_length, query
        if query.messages:
            kept = fit_prompt(query, prompter, prompter.overhead + length)
        elif len(query_ids := codec.encode(query.text)) > length:
            kept = Query(codec.decode(query_ids[-length:]))
        turn = functools.cache(functools.partial(as_turn, codec))

        def to_ids(query: Query, text: str) -> list[int]:
            return prompter(query) + turn(text)

        kept, (part,) = fit_turns(kept, [answer], to_ids, self.limit, "raise --max_length")
        kept = fit_prompt(kept, prompter, room, "lower --task.response_length")
        prompt, response = prompter(kept), turn(part)
        if part != answer:  # B4: it must not learn to stop there
            response = response[: len(os.path.commonprefix([response[:-1], turn(answer)]))]
        if self.learn_from == "assistant":
            learnt = assistants_tokens(prompter, kept)
        else:
            learnt = prompt if self.learn_from == "all" else [PAD] * len(prompt)
        return Demonstration(prompt, response, learnt), kept != query, part != answer

    def demonstration(self, place: str, row: dict[str, Any], held_out: bool, cuts: Cuts) -> Demonstration:
        codec, task = self.codec, self.task
        query = read_query(row, place, codec)
        fields = [name for name in ("response", "completion", "reference") if name in row]
        require(fields, f"{place} has an unknown layout, with fields {list(row)}; name one `response`, {CONVERT}")
        is_turned_down = fields[0] == "completion" and row.get("label", row.get("kto_tag")) is False  # as in KTO
        require(not is_turned_down, f"{place} is labelled as a bad answer; leave such rows out, {CONVERT}")
        answer = read_response(row[fields[0]], query, place, codec, cuts)
        room = self.context - task.response_length if held_out else sys.maxsize  # to sample in
        made, lost_start, lost_end = (self.in_chat if codec.in_turns else self.in_text)(query, answer, room)
        allowed = f"{codec.tokenizer.name_or_path} allows {self.context}"
        too_long = f"{place} takes {len(made.prompt) + task.response_length} tokens, but {allowed}"
        require(len(made.prompt) <= room, f"{too_long}; lower --task.response_length")
        require(made.prompt, f"{place} has an empty query; fill it in, or give a --task.query_prefix")
        cuts.note(place, "row(s) lost the start of their query", lost_start)
        cuts.note(place, f"row(s) lost the end of their response, and its EOS, at {self.limit} tokens", lost_end)
        if codec.in_turns:
            is_mute = note_lost_reasoning(cuts, place, codec, [answer])
            if not (is_mute or lost_start or lost_end or task.query_prefix or task.query_suffix):
                kind = "row(s) go on from the assistant's cue, as in use, where the template's finished turn differs"
                cuts.note(place, kind, as_chat(codec, query, answer)[: len(made.ids) - 1] != made.ids[:-1])
        return made

    def read(self, name: str, flag: str, held_out: bool = False) -> Sequence[Demonstration]:
        cuts = Cuts()
        read_row = functools.partial(self.demonstration, held_out=held_out, cuts=cuts)
        demonstrations = checked(read_row, read_rows(name, "demonstrations", flag, held_out))
        tell(f"{len(demonstrations)} demonstrations {'held out' if held_out else 'to train on'}.")
        cuts.report()
        return demonstrations
