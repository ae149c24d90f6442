"""The ids that a stopped DPO run was reading. It cut long rows in its own way, and its reference is of those ids."""

import contextlib
import functools
import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from ..engine.pretrained import open_pretrained
from ..settings.errors import require
from ..text.basics import GPT2_PAD
from ..text.comparisons import label_rows, with_responses
from ..train_policy_accelerate import gpt2_tokenizer

Turns = list[dict[str, str]]
Ids = tuple[list[int], list[list[int]]]  # a prompt, and its responses with the chosen one first


class Reader:
    def __init__(self, record: dict[str, Any]) -> None:
        name, self.task, trust = record["base_model"], record["task"], record["trust_remote_code"]
        base = open_pretrained(name, "the folder that you run this in", trust)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, sanitize_control_tokens=True, trust_remote_code=trust
        )
        if not self.task["chat_template"]:
            self.tokenizer.chat_template = None
        if self.tokenizer.bos_token_id in self.tokenizer.encode("")[:1] and not base.config.reads_bos:
            self.tokenizer.add_bos_token = False
        self.ends = [self.tokenizer.eos_token_id]
        with contextlib.suppress(OSError):
            self.ends += np.atleast_1d(transformers.GenerationConfig.from_pretrained(name).eos_token_id).tolist()
        self.limit = getattr(base.config.get_text_config(), "max_position_embeddings", 4096)
        self.overhead = len(self.tokenise("", [{"role": "user", "content": ""}], [])[0])

    def tokenise(self, query: str, turns: Turns, texts: list[str]) -> Ids:
        tokenizer = self.tokenizer
        if tokenizer.chat_template:
            chat = functools.partial(tokenizer.apply_chat_template, **json.loads(self.task["chat_template_kwargs"]))
            prompt = chat(turns, add_generation_prompt=True).input_ids
            rows = [
                chat([*turns, {"role": "assistant", "content": text.removeprefix(" ")}]).input_ids for text in texts
            ]
        else:
            prompt, *rows = tokenizer([query + text for text in ("", *texts)], split_special_tokens=True).input_ids
            opening = [] if os.path.commonprefix([prompt, *rows]) else [tokenizer.eos_token_id]
            prompt, rows = opening + prompt, [[*opening, *row, tokenizer.eos_token_id] for row in rows]
        start = len(os.path.commonprefix([prompt, *rows]))
        ends = (next((n for n in range(start, len(row)) if row[n] in self.ends), len(row)) for row in rows)
        return prompt[:start], [row[start : end + 1] for row, end in zip(rows, ends, strict=True)]

    def read(self, row: dict[str, Any]) -> Ids:
        row = with_responses(row)
        query, texts = row["query" if "query" in row else "prompt"], list(row.get("responses", []))
        if "sample0" in row:
            samples = [query, *(row[f"sample{n}"] for n in range(len(row)) if f"sample{n}" in row)]
            query, *texts = gpt2_tokenizer().batch_decode([[n for n in ids if n != GPT2_PAD] for ids in samples])
        texts.insert(0, texts.pop(int(float(row["best"]))))
        turns = row.get("messages") or [{"role": "user", "content": query}]
        prompt, responses = self.tokenise(query, turns, texts)
        length = self.task["response_length"] or self.limit // 2
        responses = [ids if len(ids) <= length + 1 else ids[:length] for ids in responses]
        room = min(self.limit - max(map(len, responses)), (self.task["query_length"] or self.limit) + self.overhead)
        while len(prompt) > room and (turns[-1]["content"] if self.tokenizer.chat_template else query):
            asks, last = [n for n, turn in enumerate(turns) if turn["role"] == "user"], turns[-1]["content"]
            query, kept = query[len(query) // 32 + 1 :], turns[-1] | {"content": last[len(last) // 32 + 1 :]}
            turns = turns[: asks[0]] + turns[asks[1] :] if asks[1:] else [*turns[:-1], kept]
            prompt, _ = self.tokenise(query, turns, texts)
        return prompt, responses


def comparisons_of(record: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """Those that the run trains on, and those that it holds out, each with the reference's log-probs."""
    name, other, reader = record["label_dataset"], record["eval_dataset"], Reader(record)
    rows = label_rows(name, "the folder that you run this in")
    if other or Path(name, "test").is_dir():
        sides = rows, label_rows(other or name, "--eval_dataset")
    else:
        sides = rows[: len(rows) - len(rows) // 10], rows[len(rows) - len(rows) // 10 :]
    items = [[reader.read(row) for _, row in side] for side in sides]
    is_same = zlib.crc32(json.dumps(items).encode()) == record["settings"]["label_dataset"]
    require(is_same, f"{name} or {record['base_model']} is not what the run read; run this where that was started")
    return [
        [
            {"prompt": prompt, "responses": responses, "reference": logprobs}
            for (prompt, responses), logprobs in zip(side, references, strict=True)
        ]
        for side, references in zip(items, record["reference"], strict=True)
    ]
