"""The models that are compared, the queries that they answer, and their responses."""

import contextlib
import functools
from dataclasses import fields
from pathlib import Path

import torch
from accelerate import PartialState
from tqdm import tqdm
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from lm_human_preference_details.evaluation.flags import Args, Task
from lm_human_preference_details.evaluation.measures import Responses, token_kl
from lm_human_preference_details.train_policy_accelerate import (
    SHORTEN,
    as_prompt,
    cut_query,
    decode,
    encode,
    explained,
    find_eos,
    held_out_name,
    keeps_end,
    left_pad,
    load_weights,
    open_pretrained,
    printable,
    query_text,
    read_rows,
    require,
    require_fit,
    require_text,
    sample,
    single_token,
    training_record,
    unpadded,
    vocabulary_logprobs,
)


def load_queries(args: Args, tokenizer: Tokenizer) -> tuple[list[str], dict[int, str]]:
    """Queries, cut once as in training so that all models read the same words, and the references of some or all."""
    task, name = args.task, held_out_name(args.eval_dataset, args.task.query_dataset, "queries")
    require(name, f"{task.query_dataset} is no folder with held-out queries; give them to --eval_dataset")
    start = single_token(tokenizer, task.start_text, "--task.start_text")
    end = single_token(tokenizer, task.end_text, "--task.end_text")
    rows, references, shortened = read_rows(name, "queries", "--eval_dataset", True), {}, 0
    queries: list[str] = []
    for place, row in rows[: args.count]:
        text = query_text(row, place, tokenizer)
        whole = encode(tokenizer, text)
        if ids := cut_query(whole, task.query_length, start, end, keeps_end(task)):  # type: ignore[arg-type]
            if (reference := row.get("reference", row.get("response"))) is not None:
                references[len(queries)] = require_text(reference, place)
            queries.append(text if ids == whole else decode(tokenizer, ids))
            shortened += ids != whole
    require(
        queries, f"the queries of {name} are empty or lack --task.start_text or --task.end_text; change one of them"
    )
    print(
        f"Using {len(queries)} of {len(rows)} queries: {len(references)} with a reference, {shortened} shortened; "
        f"{len(rows[: args.count]) - len(queries)} skipped (empty, or without the start or end text)."
    )
    return queries, references


def find_device(args: Args) -> torch.device:
    return PartialState(cpu=not args.cuda).device


class Model:
    """A language model. Its weights load when they are first used, after every check."""

    def __init__(self, name: str, args: Args, flag: str = "--models") -> None:
        self.name, self.args, task = name, args, args.task
        is_judge = flag != "--models"
        self.config, self.tokenizer = open_pretrained(
            name, flag, args.trust_remote_code, is_judge or task.chat_template
        )
        is_classifier = "ForSequenceClassification" in str(self.config.architectures)
        require(not is_classifier, f"{name} is a reward model, and writes no text; give {flag} a language model")
        self.vocabulary = self.config.vocab_size, self.tokenizer.get_vocab()
        frame = as_prompt(self.tokenizer, [], task.query_prefix, task.query_suffix)
        longest = len(frame) + task.query_length + task.response_length
        require_fit(self.config, longest, "a prompt with its response", SHORTEN)

    @functools.cached_property
    def lm(self) -> PreTrainedModel:
        lm = load_weights(AutoModelForCausalLM, self.config, self.args.trust_remote_code)
        return lm.to(find_device(self.args))

    def unload(self) -> None:
        with contextlib.suppress(AttributeError):
            del self.lm


def trained_task(model: str) -> Task:
    """The task that a saved model was trained on, so that it is evaluated alike."""
    if not (run := training_record(Path(model))):
        return Task()
    with explained(f"read {Path(model, 'training.json')}", "mend or remove it"):
        names = {part.name for part in fields(Task)} - ({"temperature"} if "ppo" not in run else set())  # SFT has no τ
        return Task(**{name: value for name, value in run["task"].items() if name in names})


@torch.no_grad()
def respond(model: "Model", base: "Model", queries: list[str], args: Args) -> Responses:
    """B15: a response to each query. Every model draws the same random numbers, which steadies their differences."""
    task, tokenizer, device = args.task, model.tokenizer, model.lm.device
    eos = find_eos(tokenizer) if task.stop_at_eos else None
    prompts = [
        as_prompt(tokenizer, encode(tokenizer, query), task.query_prefix, task.query_suffix) for query in queries
    ]
    by_length = sorted(range(len(prompts)), key=lambda index: len(queries[index]))  # neighbours need little padding
    has_kl = model is not base and model.vocabulary == base.vocabulary
    responses: Responses = {}
    for start in tqdm(range(0, len(prompts), args.batch_size), desc=printable(model.name), unit="batch"):
        torch.manual_seed(args.seed * 100003 + start)
        indices = by_length[start : start + args.batch_size]
        batch = left_pad([prompts[index] for index in indices], device)
        ids = sample(model.lm, batch, task.response_length, args.sample_temperature or task.temperature, eos)
        for index, row in zip(indices, unpadded(ids), strict=True):
            responses[index] = {"text": decode(tokenizer, row[:-1] if row[-1] == eos else row), "tokens": len(row)}
            responses[index] |= {} if eos is None else {"ended": row[-1] == eos}
        if has_kl:
            if args.sample_temperature not in (None, task.temperature):  # a KL is a mean over the policy's own samples
                ids = sample(model.lm, batch, task.response_length, task.temperature, eos)
            own, original = (vocabulary_logprobs(one.lm, batch, ids, task.temperature) for one in (model, base))
            for index, kl in zip(indices, token_kl(own, original, ids).tolist(), strict=True):
                responses[index]["kl"] = kl
    return dict(sorted(responses.items()))
