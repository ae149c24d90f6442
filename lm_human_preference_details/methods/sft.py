"""lmhp-sft: fine-tune a language model on demonstrations, as in Stiennon et al. (2020).

  1. Join each query to its response, and close it with EOS, so that the model learns to stop.
  2. Minimise the cross-entropy of every token given those before it: the query's too, or the assistant's alone.
  3. On held-out queries, measure that loss, and compare the model's likeliest responses with the references by ROUGE.

Shapes: B sequences, Q query tokens, T response tokens, L tokens in all, V vocabulary. Numbers such as B6 are the
details listed in docs/details.md.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import gather_object
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..engine.deciding import both_sides, from_model_and_data, from_records, with_precision
from ..engine.launch import start
from ..engine.learner import Learner, weight_groups
from ..engine.logprobs import target_logprobs
from ..engine.logs import SetupClock, progress
from ..engine.packing import HOST
from ..engine.placing import count_weights, load_lm, place_trained
from ..engine.pretrained import Pretrained, open_base
from ..engine.process import leaving_no_trace, seed_rank
from ..engine.run import Run
from ..engine.sampling import check_compile, sample
from ..engine.saving import rehearse_saving, save_lm
from ..engine.stock import check_logprobs, sampled_logprobs
from ..engine.zero import independent_passes
from ..engine.zero_learner import make_learner
from ..settings.errors import require, tell
from ..settings.sft import Args, settle
from ..text.chat import response_texts
from ..text.codec import Codec
from ..text.demonstrations import Demonstration, DemonstrationReader
from ..text.rows import held_out_name, in_batches, shortest_first
from ..train_policy_accelerate import PAD, left_pad, model_inputs, pick, unpadded
from ..train_reward_accelerate import N_PLUS

ROUGE_L = {"1B": 0.247, "2.8B": 0.258, "6.9B": 0.263}
PUBLISHED = {"summarize": {N_PLUS.format(size): {"test/rougeL": [value]} for size, value in ROUGE_L.items()}}

FILLER = Demonstration([0], [], [0])  # a lone token has no loss


def summed_loss(lm: nn.Module, ids: Tensor, targets: Tensor) -> Tensor:
    """B6: the cross-entropy of each target after the first, summed. B5: EOS is no pad, so it counts. Both [B, L]."""
    following = F.pad(targets[:, 1:], (0, 1), value=PAD)
    return -target_logprobs(lm, ids, following.masked_fill(ids == PAD, PAD)).sum()  # a pad predicts nothing


def batch_loss(lm: nn.Module, batch: Sequence[Demonstration]) -> Tensor:
    return summed_loss(lm, left_pad([row.ids for row in batch], HOST), left_pad([row.targets for row in batch], HOST))


def count_targets(rows: Iterable[Demonstration]) -> int:
    return sum(token != PAD for row in rows for token in row.targets[1:])


def shuffled_batches(count: int, batch_size: int, epochs: int, seed: int) -> list[np.ndarray]:
    """A28: one order on all ranks, new for each epoch. An epoch's last batch may be short, so that none is left out."""
    rng = np.random.default_rng(seed)
    orders = [rng.permutation(count) for _ in range(epochs)]
    return [order[start : start + batch_size] for order in orders for start in range(0, count, batch_size)]


def rouge(references: Sequence[str], responses: Sequence[str]) -> dict[str, list[float]]:
    """B15: each response's F-measure against its reference, without stemming."""
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=DefaultTokenizer())
    scores = list(map(scorer.score, references, responses))
    return {kind: [float(score[kind].fmeasure) for score in scores] for kind in scorer.rouge_types}


def fit_batch(learner: Learner, batch: list[Demonstration], local_batch_size: int, micro_batches: int) -> float:
    """One step on the global batch, of which this rank takes its share. Returns the mean loss of a token."""
    rank, ranks = learner.accelerator.process_index, learner.accelerator.num_processes
    filled = batch + [FILLER] * (local_batch_size * ranks - len(batch))
    mine = sorted(filled, key=lambda row: len(row.ids))[rank::ranks]  # neighbours need little padding
    # B17: every token of the batch weighs the same, whichever rank and micro-batch it falls in.
    usual_count = count_targets(batch) / (ranks * micro_batches)

    def loss_of(micro_batch: Sequence[Demonstration]) -> tuple[Tensor, Tensor]:
        loss = batch_loss(learner.forward, micro_batch) / usual_count
        return loss, loss.detach()

    losses = [learner.learn(loss_of, part) for part in in_batches(mine, local_batch_size // micro_batches)]
    return float(np.mean(gather_object(torch.stack(losses).tolist())))


@torch.no_grad()
def check_held_out(
    learner: Learner, held_out: Sequence[Demonstration], codec: Codec, args: Args
) -> tuple[dict[str, float], dict[str, list[Any]]]:
    """B15: the metrics of all ranks, and this rank's samples."""
    lm, accelerator, task = learner.model, learner.accelerator, args.task
    mine = held_out[accelerator.process_index :: accelerator.num_processes]
    by_length = shortest_first(mine, lambda row: len(row.ids))
    batches = in_batches(by_length, args.local_batch_size // args.gradient_accumulation_steps)
    sampled, responses = list(mine[: args.local_eval_samples]), []
    largest = min(len(sampled), args.local_batch_size), max((len(row.prompt) for row in sampled), default=0)
    with learner.autocast(), independent_passes(lm, args.stay_sharded):
        losses = [batch_loss(lm, list(batch)).item() for batch in progress(batches, "held-out check")]
        for batch in in_batches(sampled, args.local_batch_size):
            prompts = left_pad([row.prompt for row in batch], accelerator.device)
            compiled = largest if args.compile else None
            responses += unpadded(sample(lm, prompts, task.response_length, task.temperature, codec.ends, compiled).ids)

    def texts(rows: list[list[int]]) -> list[str]:
        return response_texts(codec, left_pad(rows, HOST)) if rows else []

    table = {
        "query": [codec.decode(row.prompt) for row in sampled],
        "response": texts(responses),
        "reference": texts([row.response for row in sampled]),
    }
    each = rouge(table["reference"], table["response"]) | {"ended": [float(ids[-1] in codec.ends) for ids in responses]}
    metrics = {f"test/{name}": float(np.mean(gather_object(values))) for name, values in each.items()}
    return {"test/loss": sum(gather_object(losses)) / count_targets(held_out), **metrics}, table


def padded_logprobs(lm: PreTrainedModel, prompts: Tensor, responses: Tensor) -> Tensor:
    """From a pass like that of `summed_loss`. [B, Q], [B, T] -> [B, T]."""
    logits = lm(**model_inputs(torch.cat([prompts, responses], dim=1)), use_cache=False).logits
    return pick(logits[:, prompts.shape[1] - 1 : -1].log_softmax(-1), responses)


def load_demonstrations(
    base: Pretrained, batch_size: int, args: Args
) -> tuple[Sequence[Demonstration], Sequence[Demonstration]]:
    """Those to train on, and those held out."""
    reader = DemonstrationReader(
        base.codec, args.task, args.learn_from, base.length_limit(args.max_length), base.context
    )
    demonstrations = reader.read(args.dataset, "--dataset")
    too_few = f"{args.dataset} has {len(demonstrations)} rows, under a batch of {batch_size}"
    require(len(demonstrations) >= batch_size, f"{too_few}; lower --local_batch_size")
    name = held_out_name(args.eval_dataset, args.dataset, "demonstrations")
    return demonstrations, reader.read(name, "--eval_dataset", held_out=True) if name else []


def decide(args: Args) -> tuple[Args, Run, Pretrained]:
    """The final settings."""
    args, accelerator = start(settle(from_records(args)), args.gradient_accumulation_steps)
    run = Run(args, accelerator)
    base = open_base(args, run.conventions, stops=True)
    is_own = not args.is_open("dataset")  # the default is the published one
    sources = both_sides(args.dataset, "demonstrations", "--dataset", args.eval_dataset) if is_own else []
    args, base = from_model_and_data(with_precision(args, base), base, sources)
    return args, run, base


@leaving_no_trace()
def train(args: Args) -> None:
    args, run, base = decide(args)
    accelerator = run.accelerator
    rank, ranks, placement = accelerator.process_index, accelerator.num_processes, args.placement()
    demonstrations, held_out = load_demonstrations(base, args.local_batch_size * ranks, args)
    sizes = [count_weights(base, placement, accelerator)]
    rehearse_saving(base, bool(args.save_path))
    check_compile(args, base, takes_samples=bool(held_out))
    run.open(args, {"base_model": args.base_model, "dataset": demonstrations}, sizes)
    if not run.has_work():
        return

    seed_rank(args.seed, 0)
    setup, paths = SetupClock(), {"training": padded_logprobs} | ({"sampling": sampled_logprobs} if held_out else {})
    lm = load_lm(base, placement, accelerator, functools.partial(check_logprobs, **paths))
    place_trained(lm, placement, accelerator)
    setup.lap("policy")
    groups = weight_groups(lm, args.rates(args.lr))
    learner = make_learner(lm, groups, args.stepping(args.eps), {"": ([lm], placement)}, accelerator)
    setup.lap("optimiser")
    seed_rank(args.seed, rank)

    batches = shuffled_batches(len(demonstrations), args.local_batch_size * ranks, args.epochs, args.seed)
    log = run.begin(learner, len(batches), setup, PUBLISHED.get(args.preset))
    with run.guarding():
        for step, indices in enumerate(batches[log.step :], log.step + 1):
            learner.begin(step, len(batches))
            batch = [demonstrations[index] for index in indices]
            loss = fit_batch(learner, batch, args.local_batch_size, args.gradient_accumulation_steps)
            log.trained([row.ids for row in batch[rank::ranks]])
            metrics = learner.metrics("train")
            metrics["train/loss"] = loss + metrics.get("train/router_loss", 0)  # as stock reports it
            if held_out and log.wants_check(step):
                figures, table = check_held_out(learner, held_out, base.codec, args)
                metrics |= figures
                if log.wants_samples(step):
                    log.samples(step, table)
            log.metrics(step, metrics, on_bar={"loss": "train/loss"})
            run.reached(step)

    run.finish(functools.partial(save_lm, lm, base.codec))
    tell(", ".join(f"{name} {value:.3f}" for name, value in log.last.items() if re.match("train/loss|test/", name)))
    accelerator.end_training()
