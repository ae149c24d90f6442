"""The PPO script's `sample`, for any family and with less work. Shapes: B rows, Q prompt and T response tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from ..train_policy_accelerate import PAD, draw, model_inputs
from .packing import has_plain_attention, is_plain, send


class Samples(NamedTuple):
    ids: Tensor  # [B, T], with PAD after an end token
    logprobs: Tensor  # [B, T], as sampling rounded them


def is_end(ids: Tensor, ends: Sequence[int]) -> Tensor:
    return torch.isin(ids, send(torch.tensor(ends, dtype=ids.dtype), ids.device))


def next_logits(lm: PreTrainedModel, ids: Tensor, cached: int, cache: Any, room: int) -> tuple[Tensor, Any]:
    """[B, L] -> [B, V], and the cache. It holds the first `cached` columns, and a new one has `room` for so many."""
    if not cached and has_plain_attention(lm):
        cache = transformers.StaticCache(lm.config, room)  # never copied
    inputs = model_inputs(ids, cached)
    if not hasattr(lm.config.get_text_config(), "num_attention_heads"):  # Mamba masks only what it is given now
        inputs["attention_mask"] = inputs["attention_mask"][:, cached:]
    output = lm(**inputs, cache=cache, use_cache=True, logits_to_keep=1)
    return output.logits[:, -1].float(), output.cache


def keep_rows(lm: PreTrainedModel, cache: Any, rows: Tensor) -> None:
    """Those rows of the cache, of which any may be named twice."""
    if not has_plain_attention(lm):
        return cache.reorder_cache(rows)
    for layer in cache.layers:  # a static cache's own way waits for the device in each
        layer.keys, layer.values = layer.keys.index_select(0, rows), layer.values.index_select(0, rows)


def first_logits(lm: PreTrainedModel, prompts: Tensor, room: int) -> tuple[Tensor, Any]:
    """`next_logits` after each prompt. One that neighbouring rows share is read once."""
    distinct, rows = send(prompts.cpu().unique_consecutive(dim=0, return_inverse=True), prompts.device)
    if len(distinct) == len(prompts) or not is_plain(lm):
        return next_logits(lm, prompts, 0, None, room)
    logits, cache = next_logits(lm, distinct, 0, None, room)
    keep_rows(lm, cache, rows)
    return logits[rows], cache


@torch.no_grad()
def sample(lm: PreTrainedModel, prompts: Tensor, length: int, temperature: float, ends: Sequence[int] = ()) -> Samples:
    """A5: T tokens from the whole of softmax(logits / τ). B11: a row leaves the batch at any of the `ends`."""
    ids, start = F.pad(prompts, (0, length), value=PAD), prompts.shape[1]
    responses, logprobs = ids[:, start:], torch.zeros(len(ids), length, device=ids.device)
    going = torch.arange(len(ids), device=ids.device)  # the rows that are not known to have ended
    logits, cache = first_logits(lm, prompts, ids.shape[1])
    for slot in range(length):
        if slot:
            logits, cache = next_logits(lm, ids[going, : start + slot], start + slot - 1, cache, ids.shape[1])
        chances = (logits / temperature).softmax(-1)  # [rows going, V]
        tokens = draw(chances, torch.rand(len(ids), 1, device=ids.device)[going])
        responses[going, slot], logprobs[going, slot] = tokens[:, 0], chances.gather(1, tokens)[:, 0].log()
        if ends and (ids.is_cpu or slot % 8 == 7):  # to see which rows have ended is to wait for the device
            kept = (~is_end(responses[going], ends).any(1)).nonzero()[:, 0]
            if not len(kept):
                break
            if len(kept) < len(going):
                going = going[kept]
                keep_rows(lm, cache, kept)
    is_past = F.pad(is_end(responses, ends), (1, -1)).cumsum(1) > 0
    return Samples(responses.masked_fill(is_past, PAD), logprobs.masked_fill(is_past, 0))
