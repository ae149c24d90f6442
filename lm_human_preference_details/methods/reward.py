"""lmhp-reward: the loop of train_reward_accelerate.py, for any model, data and option. Read that script first."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..engine.best import BestEpoch
from ..engine.learner import Learner, weight_groups
from ..engine.logprobs import vocabulary_logprobs
from ..engine.logs import SetupClock, progress
from ..engine.packing import HOST, send
from ..engine.placing import count_weights, in_use
from ..engine.process import leaving_no_trace, own_randomness, seed_rank
from ..engine.sampling import sample
from ..engine.zero import independent_passes
from ..engine.zero_learner import make_learner
from ..settings.reward import Args
from ..text.comparisons import Item
from ..text.queries import CutQuery, QueryStream
from ..text.rows import in_batches, shortest_first
from ..train_policy_accelerate import left_pad, pick, unpadded
from ..train_reward_accelerate import (
    PUBLISHED,
    SCALAR_LABELS,
    by_item,
    deal_batches,
    gather_results,
    held_out_report,
    label_loss,
    with_scores,
)
from .length_control import fit_length_coef, log_lengths
from .normalizing import center, normalize
from .preferences import choice_loss, targets, weight_shares, weighted_mean
from .reward_inputs import decide, made_from, open_inputs, sources_read
from .reward_report import show_accuracy, warn_of_length
from .reward_setup import load_models, save_reward_model


def score_items(model: nn.Module, items: Sequence[Item]) -> Tensor:
    """All the responses of B items in one pass. -> [B, N]."""
    return by_item(model(left_pad([sequence for item in items for sequence in item.sequences], HOST)), items)


def judge(scores: Tensor, items: Sequence[Item], label_type: str | None, length_coef: float) -> dict[str, Tensor]:
    """`label_loss`, with all that the labellers said. H4: the length term is in the loss alone. [B, N] -> each [B]."""
    result = label_loss(scores, send(torch.tensor([item.label for item in items]), scores.device), label_type)
    if label_type not in SCALAR_LABELS:
        count = scores.shape[1]
        wanted = targets([int(item.label) for item in items], [item.verdict for item in items], count)
        (shares, margins), lengths = send((wanted, log_lengths([item.lengths for item in items], count)), scores.device)
        result["loss"] = choice_loss(scores + length_coef * lengths, shares, margins)
    return result


def train_step(
    learner: Learner, micro_batches: Sequence[Sequence[Item]], label_type: str | None, length_coef: float
) -> dict[str, float]:
    def loss_of(items: Sequence[Item], weights: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        result = judge(score_items(learner.forward, items), items, label_type, length_coef)
        return (weights * result["loss"]).sum(), result

    verdicts = [[item.verdict for item in items] for items in micro_batches]
    parts = zip(micro_batches, weight_shares(verdicts, learner.accelerator), strict=True)
    results = gather_results([learner.learn(loss_of, *part) for part in parts])
    everyone = gather_object(list(itertools.chain(*verdicts)))
    is_decided = np.array([not verdict.is_tie for verdict in everyone])
    metrics = {f"train/{name}": values[is_decided].mean() for name, values in results.items() if is_decided.any()}
    return metrics | {"train/loss": weighted_mean(results["loss"], everyone)}


@torch.no_grad()
def evaluate(learner: Learner, items: Sequence[Item], length_coef: float, args: Args) -> dict[str, Any]:
    """B15. Every held-out item counts once, however few there are. H1: a tie counts in the loss alone."""
    by_length = shortest_first(items, lambda item: max(map(len, item.sequences)))
    mine, scored, losses = by_length[learner.accelerator.process_index :: learner.accelerator.num_processes], [], []
    with learner.autocast(), independent_passes(learner.model, args.stay_sharded):
        for batch in map(list, progress(in_batches(mine, args.micro_batch_size), "held-out check")):
            scores = score_items(learner.model, batch)
            scored += with_scores(batch, scores)
            losses += judge(scores, batch, args.labels.type, length_coef)["loss"].tolist()
    if not (scored := gather_object(scored)):
        return {}
    report = held_out_report([(item, row) for item, row in scored if not item.verdict.is_tie], args.labels.type)
    return report | {"loss": weighted_mean(gather_object(losses), [item.verdict for item, _ in scored])}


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
    inputs = open_inputs(args, base, accelerator, run.conventions.reads_verdicts)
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

    deal = functools.partial(deal_batches, len(inputs.items), args.local_batch_size, ranks=accelerator.num_processes)
    batches = [batch for epoch in range(args.epochs) for batch in deal(args.seed + 100003 * epoch, rank)]
    length_coef = fit_length_coef(inputs.items) if args.control_length else 0.0
    best = BestEpoch(run, args.epochs, args.keep_best, getattr(inputs.held_out, "checksum", 0))
    log, report = run.begin(learner, len(batches), setup, PUBLISHED.get(args.preset)), run.saved.get("report", {})
    stream.counts.update(run.saved.get("queries", {}))
    if args.normalize_before and not run.saved:
        set_normal_scale()
    log.lap("setup")
    with run.guarding():
        for step, batch in enumerate(batches[log.step :], log.step + 1):
            items = [inputs.items[index] for index in batch]
            learner.begin(step, len(batches))
            metrics = train_step(learner, in_batches(items, args.micro_batch_size), args.labels.type, length_coef)
            metrics |= learner.metrics("train")
            log.trained([sequence for item in items for sequence in item.sequences])
            if log.wants_check(step) or best.is_due(step):
                report = evaluate(learner, inputs.held_out, length_coef, args)
                best.consider(step, report.get("loss"), report)
                metrics |= {f"test/{name}": value for name, value in report.items() if isinstance(value, float)}
            if log.wants_samples(step) and not inputs.has_head:
                table = check_drift()
                metrics["train/kl"] = float(np.mean(gather_object(table["kl"])))
                log.samples(step, table)
            log.metrics(step, metrics, on_bar={"loss": "train/loss"})
            run.reached(step, report=report, queries=stream.counts, best=best.kept)
    report = best.restore() or report
    learnt_gain = learner.read(model.gain).item()  # at which the scores are the logits of the labels
    if args.normalize_after:
        set_normal_scale()

    reports = {"held_out": report, "transfer": evaluate(learner, inputs.transfer, length_coef, args)}
    warn_of_length(report, log)
    if inputs.takes_samples:
        log.write(stream.report())
    results = reports | {"learnt_gain": learnt_gain, "made_from": made_from(base), "length_coef": length_coef}
    results["kept_epoch"] = best.kept.get("epoch", args.epochs)
    run.finish(functools.partial(save_reward_model, model, base, args), **results)
    if run.is_main:
        show_accuracy(reports)
    accelerator.end_training()
