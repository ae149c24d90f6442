"""A reward model's gain and bias, set from samples as in 2019 or from references as in 2020."""

from collections.abc import Sequence

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import PreTrainedModel

from ..engine.learner import Learner
from ..engine.logs import progress
from ..engine.packing import HOST
from ..engine.placing import in_use
from ..engine.pretrained import context_length
from ..engine.sampling import sample
from ..engine.zero import independent_passes
from ..settings.errors import require
from ..settings.reward import Args
from ..text.chat import response_texts
from ..text.comparisons import Exchange, ItemReader
from ..text.cutting import Cuts
from ..text.queries import QueryStream
from ..text.rows import in_batches, shortest_first
from ..train_policy_accelerate import left_pad, unpadded
from ..train_reward_accelerate import gain_and_bias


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
        for batch in progress(in_batches(mine, args.micro_batch_size), "normalising"):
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
