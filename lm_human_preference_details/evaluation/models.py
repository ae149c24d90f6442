"""The models that are compared, the queries that they answer, and their responses."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from lm_human_preference_details.evaluation.flags import Args, Task
from lm_human_preference_details.evaluation.measures import Responses, token_kl
from lm_human_preference_details.evaluation.running import find_device
from lm_human_preference_details.train_policy_accelerate import (
    DTYPES,
    SHORTEN,
    Query,
    Row,
    Vocabulary,
    adopt_task,
    as_prompt,
    check_logprobs,
    cut_text,
    end_ids,
    explained,
    held_out_name,
    is_classifier,
    left_pad,
    load_weights,
    open_pretrained,
    pick,
    printable,
    query_text,
    read_rows,
    require,
    require_fit,
    require_text,
    response_texts,
    sample,
    sampled_logprobs,
    single_token,
    stored_snapshots,
    text_of,
    training_record,
    unpadded,
    vocabulary_logprobs,
    with_lengths,
)


def load_queries(args: Args, tokenizer: Tokenizer, whole: list[Row] | None = None) -> tuple[list[str], dict[int, str]]:
    """Queries, cut once as in training so that all models read the same words, and the references of some or all.

    Their rows are added to `whole`.
    """
    task, name = args.task, held_out_name(args.eval_dataset, args.task.query_dataset, "queries")
    require(name, f"{task.query_dataset} is no folder with held-out queries; give them to --eval_dataset")
    start = single_token(tokenizer, task.start_text, "--task.start_text")
    end = single_token(tokenizer, task.end_text, "--task.end_text")
    rows, references, shortened = read_rows(name, "queries", "--eval_dataset", True), {}, 0
    queries: list[str] = []
    for place, row in rows[: args.count]:
        query = query_text(row, place, tokenizer)
        ids, is_cut = cut_text(tokenizer, query, task, start, end)  # type: ignore[arg-type]
        if ids:
            if (reference := row.get("reference", row.get("response"))) is not None:
                text = require_text(reference, place)  # a template does the work of the first space
                references[len(queries)] = text.removeprefix(" ") if tokenizer.chat_template else text
            queries.append(text_of(tokenizer, ids))
            shortened += is_cut
            if whole is not None:
                whole.append(Row(query, place, row))
    require(
        queries, f"the queries of {name} are empty or lack --task.start_text or --task.end_text; change one of them"
    )
    print(
        f"Using {len(queries)} of {len(rows)} queries: {len(references)} with a reference, {shortened} shortened; "
        f"{len(rows[: args.count]) - len(queries)} skipped (empty, or without the start or end text)."
    )
    return queries, references


def measured(args: Args) -> Task:
    """With lengths from the data, as training has them, where no saved model or flag has given them."""
    if not (task := args.task).lengths_from_data:
        return task
    config, tokenizer = open_pretrained(args.models[0], "--models", args.trust_remote_code, task.chat_template)
    adopt_task(config, tokenizer, task)
    name = args.eval_dataset or task.query_dataset
    return with_lengths(task, name, "queries", config, tokenizer, held_out=bool(args.eval_dataset))


def with_snapshots(names: Sequence[str]) -> tuple[str, ...]:
    """A run's folder of snapshots stands for them all. If it comes first, the model that they were held to leads."""
    found: list[str] = []
    for name in names:
        inside = stored_snapshots(Path(name)) if Path(name).suffix == ".snapshots" else []
        if inside and not found:
            run = training_record(inside[0])
            found += filter(None, [run.get("reference_model") or run.get("base_model")])
        found += list(map(str, inside)) or [name]
    return tuple(found)


class Model:
    """A language model. Its weights load when they are first used, after every check."""

    def __init__(self, name: str, args: Args, flag: str = "--models") -> None:
        self.name, self.args, task = name, args, args.task
        is_judge = flag != "--models"
        self.config, self.tokenizer = open_pretrained(
            name, flag, args.trust_remote_code, is_judge or task.chat_template
        )
        unfit = f"{name} is a reward model, and writes no text; give {flag} a language model"
        require(not is_classifier(self.config), unfit)
        own = Task(stop_at_eos=self.tokenizer.eos_token is not None)  # a judge has no part in the task
        adopt_task(self.config, self.tokenizer, own if is_judge else task)
        self.vocabulary = self.config.get_text_config().vocab_size, self.tokenizer.get_vocab()
        frame = as_prompt(self.tokenizer, [], task.query_prefix, task.query_suffix)
        longest = len(frame) + task.query_length + task.response_length
        require_fit(self.config, longest, "a prompt with its response", SHORTEN)

    @functools.cached_property
    def lm(self) -> PreTrainedModel:
        lm = load_weights(AutoModelForCausalLM, self.config, self.args.trust_remote_code, DTYPES[self.args.dtype])
        check_logprobs(
            lm,
            sampling=sampled_logprobs,
            measuring=lambda lm, prompts, ids: pick(vocabulary_logprobs(lm, prompts, ids, 1), ids),
        )
        if self.args.dtype != "fp32" and type(head := lm.get_output_embeddings()) is torch.nn.Linear:
            lm.set_output_embeddings(Vocabulary(head, True))  # rounded logits would pass for KL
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
def respond(model: "Model", base: "Model", queries: list[str], args: Args, quiet: bool = False) -> Responses:
    """B15: a response to each query. Every model draws the same random numbers, which steadies their differences."""
    task, tokenizer, device = args.task, model.tokenizer, model.lm.device
    eos = end_ids(tokenizer) if task.stop_at_eos else None
    # A conversation is as long as each model's own template makes it.
    cut = functools.partial(cut_text, tokenizer, task=task, start=None, end=None)  # type: ignore[arg-type]
    asked = (cut(query)[0] if isinstance(query, Query) else query for query in queries)
    prompts = [as_prompt(tokenizer, query, task.query_prefix, task.query_suffix) for query in asked]
    by_length = sorted(range(len(prompts)), key=lambda index: len(queries[index]))  # neighbours need little padding
    has_kl = model is not base and model.vocabulary == base.vocabulary
    responses: Responses = {}
    for start in tqdm(range(0, len(prompts), args.batch_size), desc=printable(model.name), unit="batch", disable=quiet):
        torch.manual_seed(args.seed * 100003 + start)
        indices = by_length[start : start + args.batch_size]
        batch = left_pad([prompts[index] for index in indices], device)
        ids = sample(model.lm, batch, task.response_length, args.sample_temperature or task.temperature, eos)
        for index, row, text in zip(indices, unpadded(ids), response_texts(tokenizer, ids, eos), strict=True):
            responses[index] = {"text": text, "tokens": len(row)} | ({"ended": row[-1] in eos} if eos else {})
        if has_kl:
            if args.sample_temperature not in (None, task.temperature):  # a KL is a mean over the policy's own samples
                ids = sample(model.lm, batch, task.response_length, task.temperature, eos)
            own, original = (vocabulary_logprobs(one.lm, batch, ids, task.temperature) for one in (model, base))
            for index, kl in zip(indices, token_kl(own, original, ids).tolist(), strict=True):
                responses[index]["kl"] = kl
    return dict(sorted(responses.items()))
