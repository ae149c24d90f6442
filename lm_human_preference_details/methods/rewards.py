"""A reward: one or more models and functions, and how their scores combine."""

import contextlib
import functools
import itertools
import json
import math
import re
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ..engine.placing import in_use
from ..engine.pretrained import Pretrained
from ..settings.common import RewardSource, Task
from ..settings.errors import InputError, explained, require, warn_later
from ..text.chat import response_texts
from ..text.codec import Query
from ..text.queries import CutQuery, QueryStream, Row
from ..text.rows import checked, read_rows
from ..train_policy_accelerate import unpadded
from .reward_functions import RewardFunction
from .reward_models import ScoringModel

Source = RewardFunction | ScoringModel
Parts = dict[str, Tensor]  # of one source's scores, by name: each [B]


class RewardError(InputError):
    """A reward function has failed. All ranks raise it together, so they can still save."""


def listed_sources(first: RewardSource) -> list[RewardSource]:
    sources, pairs = [first], {"True": True, "False": False, "None": None}
    with explained("read the rewards after the first", "give --rewards.weight a number, --rewards.pair True or False"):
        for flags in json.loads(first.others or "[]"):
            typed = {"weight": float(flags.get("weight", 1)), "pair": pairs[str(flags.get("pair"))]}
            sources.append(RewardSource(**flags | typed))
    return sources


class Reward:
    """Opening it loads no weights."""

    def __init__(
        self,
        flags: RewardSource,
        flag: str,
        task: Task,
        trust_remote_code: bool = False,
        base: Pretrained | None = None,
    ) -> None:
        self.sources: list[Source] = []
        for source in listed_sources(flags):
            require(math.isfinite(source.weight), f"--rewards.weight is {source.weight}; give a finite number")
            if source.function:
                self.sources.append(RewardFunction(source))
            else:
                self.sources.append(ScoringModel(source, flag, task, trust_remote_code, base))
        self.functions = [source for source in self.sources if isinstance(source, RewardFunction)]
        self.models = [source for source in self.sources if isinstance(source, ScoringModel)]
        self.members = [model for model in self.models if not model.source.label]  # of the ensemble
        self.name, self.ensemble = ", ".join(source.name for source in self.sources), flags.ensemble
        self.parts: Parts = {}  # of the latest scores
        is_apt = self.members[1:] or self.ensemble == "sum"
        require(is_apt, "--rewards.ensemble needs two reward models; repeat --rewards.trained_model, or drop it")
        if self.sources[1:] and self.ensemble == "sum" and all(source.source.weight == 1 for source in self.sources):
            warn_later("sum", f"the score is the sum of {' and '.join(source.name for source in self.sources)}")

    @property
    def saved(self) -> dict[str, Any]:
        """What the reward trainer recorded of the first source, if it made that."""
        return self.sources[0].saved if isinstance(self.sources[0], ScoringModel) else {}

    def load(self, place: Callable[[Any], Any], batch_size: int, dtype: torch.dtype, hollow: bool = False) -> None:
        for model in self.models:
            model.load(place, batch_size, dtype, hollow)

    def score_texts(self, queries: Sequence[Query], responses: list[str], rows: Sequence[Row] = ()) -> Tensor:
        """Bare queries, and responses without their closing EOS -> scores [B]. A function reads the `rows`."""
        rows = rows or [Row(query.text) for query in queries]
        return self.combine([text_parts(source, queries, responses, rows) for source in self.sources])

    def scorer(self, writer: Pretrained, device: torch.device) -> Callable[[Sequence[CutQuery], Tensor], Tensor]:
        """Of queries, and the responses [B, T] that this model has written to them."""
        codec = writer.codec

        @functools.cache
        def reads_its_ids(model: ScoringModel) -> bool:
            """If not, they would be nonsense to it, or lack its template's ending."""
            is_alike = not model.reads_exchange and (model.codec.has_template or not codec.in_turns)
            return model.is_ours and is_alike and model.pretrained.reads_ids_of(writer)

        def parts_of(source: Source, queries: Sequence[CutQuery], responses: Tensor) -> Parts:
            with calling_together(device) if isinstance(source, RewardFunction) else in_use(source.model, device):
                if isinstance(source, ScoringModel) and reads_its_ids(source):
                    bare = ([token for token in ids if token not in codec.ends] for ids in unpadded(responses))
                    pairs = zip(queries, bare, strict=True)
                    return {"": source.score([(source.join(cut.query, cut.ids, ids), None) for cut, ids in pairs])}
                asked, rows = [cut.query for cut in queries], [cut.row for cut in queries]
                return text_parts(source, asked, response_texts(codec, responses), rows)

        return lambda *batch: self.combine([parts_of(source, *batch) for source in self.sources])

    def combine(self, results: list[Parts]) -> Tensor:
        """Each source's parts -> their weighted sum [B], or G10's mean or least of the reward models."""
        self.parts, added, pooled = {}, list[Tensor](), list[Tensor]()
        for number, (source, parts) in enumerate(zip(self.sources, results, strict=True), 1):
            for name, scores in parts.items():
                scores = source.source.weight * scores.cpu()
                (pooled if source in self.members else added).append(scores)
                if name or self.sources[1:]:
                    name = name or re.split("[:/]", source.name.rstrip("/"))[-1]
                    self.parts[f"{name}_{number}" if name in self.parts else name] = scores
        if pooled[1:]:
            self.parts["disagreement"] = torch.stack(pooled).std(0)
            pool: Any = {"sum": torch.sum, "mean": torch.mean, "least": torch.amin}[self.ensemble]
            pooled = [pool(torch.stack(pooled), 0)]
        return torch.stack(added + pooled).sum(0)

    def metrics(self, group: str) -> dict[str, float]:
        """The mean of each part over all ranks, where one that a rank lacks counts as 0."""
        ranks = gather_object([{name: scores.mean().item() for name, scores in self.parts.items()}])
        return {f"{group}/{name}": sum(means.get(name, 0) for means in ranks) / len(ranks) for name in ChainMap(*ranks)}


def text_parts(source: Source, queries: Sequence[Query], responses: list[str], rows: Sequence[Row]) -> Parts:
    if isinstance(source, RewardFunction):
        return source.score(rows, responses)
    return {"": source.score_texts(queries, responses)}


def named_in(row: dict[str, Any], place: str, functions: Sequence[RewardFunction]) -> dict[str, Any]:
    """The columns of a row that the functions name."""
    named = [column for function in functions for column in function.columns.items()]
    for key, is_needed in named:
        if is_needed and key not in row:
            fix = "add that column, or give the argument a default"
            raise InputError(f"the reward function names `{key}`, but {place} has only {list(row)}; {fix}")
    return {key: row[key] for key, _ in named if key in row}


def bring_columns(stream: QueryStream, functions: Sequence[RewardFunction], held_out: bool, rehearse: bool) -> None:
    """Have the stream bring the columns that the functions name, and perhaps call them on its first rows."""
    if not stream.has_rows:
        named_in({"query": ""}, stream.name, functions)
    elif any(function.columns for function in functions):
        rows = read_rows(stream.name, "queries", "--task.query_dataset", held_out)
        stream.columns = checked(lambda place, row: named_in(row, place, functions), rows)
    if rehearse:
        firsts = [query.row for query in itertools.islice(stream.cut_forever(Counter()), 8)]
        for function in functions:
            function.score(firsts, ["A stand-in for 1 response."] * len(firsts))


@contextlib.contextmanager
def calling_together(device: torch.device) -> Iterator[None]:
    """A function of the user's keeps its own precision. If it fails on any rank, all stop."""
    failure = None
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    except InputError as error:
        failure = error
    if messages := gather_object([str(failure)] if failure else []):
        raise RewardError(f"{messages[0]}, and pass --resume --allow_changes") from failure and failure.__cause__
