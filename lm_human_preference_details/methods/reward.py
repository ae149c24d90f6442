"""lmhp-reward: the loop of train_reward_accelerate.py, for any model, data and option. Read that script first."""

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..engine.learner import Learner, weight_groups
from ..engine.logprobs import vocabulary_logprobs
from ..engine.logs import RunLog, SetupClock, progress
from ..engine.packing import HOST, send
from ..engine.placing import (
    count_weights,
    in_use,
)
from ..engine.pretrained import context_length
from ..engine.process import leaving_no_trace, own_randomness, seed_rank
from ..engine.sampling import sample
from ..engine.zero import independent_passes
from ..engine.zero_learner import make_learner
from ..settings.errors import printable, require
from ..settings.reward import Args
from ..text.chat import response_texts
from ..text.comparisons import Exchange, ItemReader
from ..text.cutting import Cuts
from ..text.queries import CutQuery, QueryStream
from ..text.rows import in_batches, shortest_first
from ..train_policy_accelerate import left_pad, pick, unpadded
from ..train_reward_accelerate import (
    Item,
    by_item,
    deal_batches,
    gain_and_bias,
    gather_results,
    held_out_report,
    label_loss,
)
from .reward_inputs import decide, made_from, open_inputs, sources_read
from .reward_setup import load_models, save_reward_model


def judge(model: nn.Module, items: Sequence[Item], label_type: str | None) -> dict[str, Tensor]:
    """Score all the responses of B items in one pass, and compare the scores with the labels. -> each [B]."""
    scores = by_item(model(left_pad([sequence for item in items for sequence in item.sequences], HOST)), items)
    return label_loss(scores, send(torch.tensor([item.label for item in items]), scores.device), label_type)


def train_step(learner: Learner, micro_batches: Sequence[Sequence[Item]], label_type: str | None) -> dict[str, float]:
    def loss_of(items: Sequence[Item]) -> tuple[Tensor, dict[str, Tensor]]:
        result = judge(learner.forward, items, label_type)
        return result["loss"].mean(), result

    results = [learner.learn(loss_of, items) for items in micro_batches]
    return {f"train/{name}": values.mean() for name, values in gather_results(results).items()}


def in_micro_batches(items: Sequence[Any], args: Args) -> list[Sequence[Any]]:
    return in_batches(items, args.local_batch_size // args.gradient_accumulation_steps)


@torch.no_grad()
def evaluate(learner: Learner, items: Sequence[Item], args: Args) -> dict[str, Any]:
    """B15. Every held-out item counts once, however few there are."""
    by_length = shortest_first(items, lambda item: max(map(len, item.sequences)))
    mine = by_length[learner.accelerator.process_index :: learner.accelerator.num_processes]
    with learner.autocast(), independent_passes(learner.model, args.stay_sharded):
        batches = progress(in_micro_batches(mine, args), "held-out check")
        judged = [judge(learner.model, list(batch), args.labels.type) for batch in batches]
    return held_out_report(mine, judged)


def set_scale(learner: Learner, **values: float) -> None:
    for name, value in values.items():
        learner.write(getattr(learner.model, name), torch.tensor([float(value)]))


@torch.no_grad()
def center(learner: Learner, references: Sequence[list[int]], args: Args) -> str:
    """B9: the reference responses get mean 0, and the scale is left alone. Returns a line that says so."""
    set_scale(learner, bias=0)
    mine = shortest_first(references, len)[learner.accelerator.process_index :: learner.accelerator.num_processes]
    scores = []
    with learner.autocast(), independent_passes(learner.model, args.stay_sharded):
        for batch in progress(in_micro_batches(mine, args), "normalising"):
            scores += learner.model(left_pad(batch, HOST)).tolist()
    bias = -float(np.mean(gather_object(scores)))
    set_scale(learner, bias=bias)
    return f"Normalised to {len(references)} references: bias {bias:.4f}"


@torch.no_grad()
def normalize(learner: Learner, reference: PreTrainedModel, stream: QueryStream, args: Args) -> str:
    """A13: the reference's samples, scored whole, get mean 0 and deviation 1 over all ranks. Returns a line, too."""
    task, codec, accelerator = args.task, stream.codec, learner.accelerator
    reader = ItemReader(codec, task.stop_at_eos, context_length(reference.config))
    compiled = (args.local_rollout_batch_size, stream.width) if args.compile else None

    def sample_rows() -> Tensor:
        queries, rows = stream.take(args.local_rollout_batch_size), []
        prompts = left_pad(stream.prompts(queries), accelerator.device)
        responses = sample(reference, prompts, task.response_length, task.temperature, codec.ends, compiled).ids
        for cut, text, ids in zip(queries, response_texts(codec, responses), unpadded(responses), strict=True):
            bare = [token for token in ids if token not in codec.ends]
            rows += reader.sequences(Exchange(cut.query, [text], cut.ids, [bare]), Cuts())
        return left_pad(rows, HOST)

    def sample_scores(count: int) -> Tensor:
        starts = range(0, count, args.local_rollout_batch_size)
        with learner.autocast():
            with in_use(reference, accelerator.device), independent_passes(reference, args.stay_sharded):
                chunks = [sample_rows() for _ in progress(starts, "sampling to normalise")]
            return torch.cat([learner.model(rows) for rows in progress(chunks, "normalising")])

    set_scale(learner, gain=1, bias=0)
    gain, bias = gain_and_bias(accelerator.gather(sample_scores(args.local_normalize_samples)))
    require(gain < 1e6, "the samples all score alike; raise --local_normalize_samples or --task.temperature")
    set_scale(learner, gain=gain, bias=bias)
    message = f"Normalised: gain {gain:.4f}, bias {bias:.4f}"
    if args.debug_normalize:
        fresh = accelerator.gather(sample_scores(args.debug_normalize)[: args.debug_normalize])
        message += f". On {len(fresh)} fresh samples: mean {fresh.mean():.4f}, deviation {fresh.std(correction=0):.4f}"
    return message


@torch.no_grad()
def drift(
    lm: PreTrainedModel, reference: PreTrainedModel, queries: list[CutQuery], stream: QueryStream, args: Args
) -> dict[str, list[Any]]:
    """Samples from the reward model's trunk, used as a language model, with their KL from the reference."""
    task, codec, prompts = args.task, stream.codec, left_pad(stream.prompts(queries), lm.device)
    with independent_passes(lm, args.stay_sharded):
        responses = sample(lm, prompts, task.response_length, task.temperature, codec.ends).ids
    own = pick(vocabulary_logprobs(lm, prompts, responses, task.temperature), responses)
    with in_use(reference, prompts.device):
        original = pick(vocabulary_logprobs(reference, prompts, responses, task.temperature), responses)
    return {
        "query": [codec.decode(query.ids) for query in queries],
        "response": [codec.decode_response(ids) for ids in unpadded(responses)],
        "kl": (own - original).sum(1).tolist(),
    }


@leaving_no_trace()
def train(args: Args) -> None:
    args, run, base = decide(args)
    accelerator = run.accelerator
    inputs = open_inputs(args, base, accelerator)
    run.open(args, sources_read(inputs, args), [count_weights(base, args.placement(), accelerator)])
    if not run.has_work():
        return

    setup, stream, rank = SetupClock(), inputs.queries, accelerator.process_index
    model, lm, reference = load_models(inputs, args, accelerator, setup)
    model.gain.requires_grad_(not inputs.references)  # B7: 2020 has no gain
    parts = [model, *(part for part in lm.children() if part is not lm.base_model)]
    groups = weight_groups(model, args.rates(args.lr))
    learner = make_learner(model, groups, args.stepping(args.eps), {"": (parts, args.placement())}, accelerator)
    setup.lap("optimiser")
    seed_rank(args.seed, rank)

    def set_normal_scale() -> None:
        if inputs.references:
            log.write(center(learner, inputs.references, args))
        else:
            log.write(normalize(learner, reference, stream, args))

    def check_drift() -> dict[str, list[Any]]:
        count = min(args.local_batch_size, args.local_rollout_batch_size)
        with learner.autocast(), contextlib.ExitStack() as stack:
            source = stream.queries
            if run.conventions.checks_apart:
                source = stream.cut_forever(Counter())
                stack.enter_context(own_randomness(args.seed, accelerator))
            return drift(lm, reference, stream.take(count, queries=source), stream, args)

    batches = deal_batches(len(inputs.items), args.local_batch_size, args.seed, rank, accelerator.num_processes)
    log, report = run.begin(learner, len(batches), setup), run.saved.get("report", {})
    stream.counts.update(run.saved.get("queries", {}))
    if args.normalize_before and not run.saved:
        set_normal_scale()
    log.lap("setup")
    with run.guarding():
        for step, batch in enumerate(batches[log.step :], log.step + 1):
            items = [inputs.items[index] for index in batch]
            learner.begin(step, len(batches))
            metrics = train_step(learner, in_micro_batches(items, args), args.labels.type) | learner.metrics("train")
            log.trained([sequence for item in items for sequence in item.sequences])
            if log.wants_check(step):
                report = evaluate(learner, inputs.held_out, args)
                metrics |= {f"test/{name}": value for name, value in report.items() if isinstance(value, float)}
            if log.wants_samples(step) and not inputs.has_head:
                table = check_drift()
                metrics["train/kl"] = float(np.mean(gather_object(table["kl"])))
                log.samples(step, table)
            log.metrics(step, metrics, on_bar={"loss": "train/loss"})
            run.reached(step, report=report, queries=stream.counts)
    learnt_gain = learner.read(model.gain).item()  # at which the scores are the logits of the labels
    if args.normalize_after:
        set_normal_scale()

    reports = {"held_out": report, "transfer": evaluate(learner, inputs.transfer, args) if inputs.transfer else {}}
    warn_of_length(report, log)
    if inputs.takes_samples:
        log.write(stream.report())
    results = reports | {"learnt_gain": learnt_gain, "made_from": made_from(base)}
    run.finish(functools.partial(save_reward_model, model, base, args), **results)
    if run.is_main:
        show_accuracy(reports)
    accelerator.end_training()


def warn_of_length(report: dict[str, Any], log: RunLog) -> None:
    if "longer_wins" in report and report["accuracy"] <= report["longer_wins"]:
        figures = "{accuracy:.1%} of held-out items right, and choosing the longer response {longer_wins:.1%}"
        fix = "try more data (--labels.num_train), another --lr or a larger --base_model"
        log.warn("longer wins", f"the model gets {figures.format(**report)}, so PPO may learn only length; {fix}")


def show_accuracy(reports: dict[str, dict[str, Any]]) -> None:
    for name, report in reports.items():
        title = name.replace("_", "-").capitalize()
        if "accuracy" in report:
            print(f"{title} accuracy: {report['accuracy']:.1%}")
        if "groups" in report:
            groups = Table("group", "items", "accuracy", "95% interval", "longer wins")
            for group, row in {"all": report, **report["groups"]}.items():
                shares = "{accuracy:.1%}|{accuracy_low:.1%} to {accuracy_high:.1%}|{longer_wins:.1%}".format(**row)
                groups.add_row(Text(printable(group)), str(row["items"]), *shares.split("|"))
            calibration = Table("model's confidence", "items", "accuracy")
            for row in report["calibration"]:
                calibration.add_row(f"{row['confidence']:.1%}", str(row["items"]), f"{row['accuracy']:.1%}")
            Console().print(groups, calibration)
