"""Who says which of two responses is better: a reward model, or a language model here or at an endpoint."""

import contextlib
import functools
import hashlib
import json
import math
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock
from typing import Any

import requests
from tqdm import tqdm

from ..engine.files import require_writable, weight_files
from ..engine.sampling import sample
from ..methods.rewards import Reward
from ..settings.common import RewardSource
from ..settings.errors import InputError, explained, require, warn
from ..settings.evaluation import Args, Judge
from ..settings.parsing import require_range
from ..text.chat import Prompter, response_texts
from ..text.codec import Query
from ..train_policy_accelerate import left_pad
from .models import Model

QUESTION = """Here are a query and two responses to it. Decide which response is better, weighing {criteria}.

Query:
{query}

Response A:
{first}

Response B:
{second}

Reply in two lines. On the first, write "Reason:" and one sentence. On the second, write "Preferred:" and one letter."""


def read_verdict(reply: str) -> str | None:
    """A or B, if the reply names exactly one of them in the way that was asked."""
    found = re.findall(r"(?:\A|\bpreferred\W*:)\W*(?:response )?([AB])[^\w\n]*$", reply.strip(), re.I | re.M)
    letters = {letter.upper() for letter in found}
    return letters.pop() if len(letters) == 1 else None


def ask_both_ways(ask: Callable[[str], str], criteria: str, query: str, own: str, other: str) -> list[float | None]:
    """B16: judges favour one position, so each response takes each."""
    if own.strip() == other.strip():
        return [0.5]
    verdicts: list[float | None] = []
    for letter, first, second in (("A", own, other), ("B", other, own)):
        verdict = read_verdict(
            ask(QUESTION.format(criteria=criteria, query=query, first=first.strip(), second=second.strip()))
        )
        verdicts.append(None if verdict is None else float(verdict == letter))
    return verdicts


class Refusal(InputError):
    """An endpoint will not answer this one question, perhaps for its length or its content."""


class Retry(requests.adapters.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """The standard has whole seconds, but some endpoints give fractions."""
        whole, fraction = re.sub(r"(?<=\d)\.\d*\s*$", "", retry_after), re.search(r"\.\d+\s*$", retry_after)
        return super().parse_retry_after(whole) + float(fraction[0] if fraction else 0)


class Replies:
    """A judge's replies. Each is stored as it arrives, under a hash of the judge and the question."""

    def __init__(self, name: str, identity: str, reply: Callable[[str], str], path: Path) -> None:
        self.name, self.identity, self.reply, self.path = name, identity, reply, path
        self.known: dict[str, str] = {}
        self.refusals: list[str] = []  # an endpoint's reasons
        self.lock = Lock()
        require_writable(path.parent, "choose another --judge.cache")
        with explained(f"read the verdicts in {path}", "choose another --judge.cache"):
            lines = path.read_text(encoding="ascii").split("\n") if path.exists() else []
            for line in filter(None, lines):
                ours = line.startswith('{"key": "') or '{"key": "'.startswith(line)
                require(ours, f"{path} holds something other than verdicts; choose another --judge.cache")
                with contextlib.suppress(json.JSONDecodeError):  # a run was killed as it wrote, so it is asked again
                    row = json.loads(line)
                    self.known[row["key"]] = row["reply"]

    def ask(self, question: str) -> str:
        key = hashlib.sha256(json.dumps([self.identity, question]).encode()).hexdigest()
        if not self.known.get(key, "").strip():
            try:
                reply = self.reply(question)
            except Refusal as refusal:
                self.refusals.append(str(refusal))
                return ""
            if not reply.strip():  # it may be a passing fault, so the next run asks again
                return ""
            self.known[key] = reply
            with self.lock, explained(f"write to {self.path}", "choose another --judge.cache"):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with self.path.open("a") as file:  # the newline comes first, to close a line that was cut off
                    file.write("\n" + json.dumps({"key": key, "reply": self.known[key]}))
        return self.known[key]


def ask_endpoint(judge: Judge, question: str) -> str:
    retry = Retry(
        judge.retries, allowed_methods=None, status_forcelist=(408, 429, *range(500, 600)), backoff_factor=1
    ).new(raise_on_status=False)
    key = os.environ.get(judge.key_variable, "").strip()
    require(key.isascii() and key.isprintable(), f"${judge.key_variable} holds odd characters; set it to the key alone")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    body: Any = {"model": judge.model, "messages": [{"role": "user", "content": question}]}
    body |= {} if judge.temperature is None else {"temperature": judge.temperature}
    fix = f"check --judge.url, --judge.model and ${judge.key_variable}; the verdicts so far are kept"
    with explained("get a reply from the judge", fix), requests.Session() as session:
        url = judge.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        session.mount(url.partition("//")[0] + "//", requests.adapters.HTTPAdapter(max_retries=retry))
        response = session.post(url, json=body, headers=headers, timeout=120)
        detail = response.text.replace(key, "...") if key else response.text
        failure = f"the judge answered {response.status_code} ({' '.join(detail.split()):.200})"
        if response.status_code in (400, 403, 413, 422, 451):
            raise Refusal(failure)
        require(response.ok, f"{failure}; {fix}")
        return str(response.json()["choices"][0]["message"]["content"] or "")


def ask_model(model: Model, question: str) -> str:
    """Small models seldom keep to a form, so the two lines are begun for them."""
    codec, reply = model.codec, ""
    prompt = Prompter(codec)(Query(question if codec.has_template else f"{question}\n\n"))
    for cue, length in (("Reason:", 48), ("\nPreferred:", 4)):
        ids = prompt + codec.encode(reply + cue)
        model.pretrained.require_fit(len(ids) + length, "a question to the judge", "choose another --judge.model")
        row = sample(model.lm, left_pad([ids], model.lm.device), length, 1e-6, codec.ends).ids
        reply += cue + response_texts(codec, row)[0].split("\n")[0]
    return reply


def check_judge(args: Args) -> None:
    judge = args.judge
    require_range(args, 1, math.inf, "judge.workers")
    require_range(args, 0, 2**31, "judge.retries judge.temperature")
    require(
        not judge.reward_model or not judge.model, "there are two judges; drop --judge.reward_model or --judge.model"
    )
    require(judge.model or not judge.url, "--judge.url needs the name of a model there; give --judge.model")
    require(re.match("https?://.|$", judge.url), "--judge.url is no address; start it with http:// or https://")
    for names, needed, given in (
        (("label",), "reward_model", judge.reward_model),
        (("criteria", "cache"), "model", judge.model),
        (("key_variable", "retries", "workers", "temperature"), "url", judge.url),
    ):
        for flag in names:
            unset = getattr(judge, flag) == getattr(Judge, flag)
            require(given or unset, f"--judge.{flag} does nothing alone; give --judge.{needed}, or drop it")


def is_a_model(judge: Reward | Replies) -> bool:
    """Whether its verdicts are model-labelled, as a function's are not."""
    return isinstance(judge, Replies) or bool(judge.models)


def say_refusals(judge: Reward | Replies | None) -> int:
    """Returns their number."""
    refusals = judge.refusals if isinstance(judge, Replies) else []
    if refusals:
        warn(f"{len(refusals)} request(s) were refused, so their pairs have no verdict; the first time, {refusals[0]}")
    return len(refusals)


def open_judge(args: Args) -> Reward | Replies | None:
    judge = args.judge
    if judge.reward_model:
        source = RewardSource(judge.reward_model, judge.label)
        return Reward(source, "--judge.reward_model", args.task, args.trust_remote_code)
    if judge.url:
        identity = f"{judge.model} at {judge.url}"
        if judge.temperature != 0:
            identity += f" at {judge.temperature}"
        replies = Replies(judge.model, identity, functools.partial(ask_endpoint, judge), Path(judge.cache))
        replies.ask("Reply with one word: ready.")  # a wrong address or key must not wait for the sampling to end
        fix = f"check --judge.url, --judge.model and ${judge.key_variable}, or try --judge.temperature None"
        require(not replies.refusals, f"{''.join(replies.refusals)}; {fix}")
        return replies
    if not judge.model:
        return None
    model = Model(judge.model, args, "--judge.model")
    longest = len(model.codec.encode(QUESTION)) + args.task.query_length + 2 * args.task.response_length + 60
    model.pretrained.require_fit(longest, "a question to the judge", "choose another --judge.model")
    weights = sorted((path.name, path.stat().st_mtime) for path in weight_files(judge.model))
    return Replies(judge.model, f"{judge.model} {weights}", functools.partial(ask_model, model), Path(judge.cache))


def by_scores(own: dict[str, Any], other: dict[str, Any], measure: str) -> list[float | None]:
    """A reward's verdict on two measured responses. Rounding must not part two equal texts."""
    is_tie = own["text"] == other["text"] or own[measure] == other[measure]
    return [0.5 if is_tie else float(own[measure] > other[measure])]


def judge_pairs(
    judge: Replies, pairs: list[tuple[Query, str, str]], args: Args, quiet: bool = False
) -> list[list[float | None]]:
    with ThreadPoolExecutor(args.judge.workers if args.judge.url else 1) as pool:
        verdicts = pool.map(lambda pair: ask_both_ways(judge.ask, args.judge.criteria, pair[0].text, *pair[1:]), pairs)
        return list(tqdm(verdicts, desc="judging", total=len(pairs), unit="pair", disable=quiet))
