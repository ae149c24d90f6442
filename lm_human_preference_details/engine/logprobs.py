"""The log-probs of given tokens, where possible without the logits of a whole vocabulary.

Shapes: B rows, Q prompt and T response tokens, L tokens in all, N tokens that are read, V vocabulary, d hidden size.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ..train_policy_accelerate import PAD, model_inputs, pick
from .packing import hidden_states, is_plain, send
from .precision import Vocabulary, as_autocast, fp32_product
from .products import multiply
from .zero import is_split


def vocabulary_logprobs(lm: PreTrainedModel, prompts: Tensor, responses: Tensor, temperature: float) -> Tensor:
    """The log-prob of every token that could fill each response slot. [B, Q], [B, T] -> [B, T, V]."""
    # A7: slot t is predicted at the position just before it, so the last token is never read.
    ids = send(torch.cat([prompts, responses[:, :-1]], dim=1), lm.device)
    logits = lm(**model_inputs(ids), use_cache=False, logits_to_keep=responses.shape[1]).logits
    return logits.float().div_(temperature).log_softmax(-1)  # A6: the distribution that `sample` draws from


def before_each_slot(prompts: Tensor, responses: Tensor) -> tuple[Tensor, Tensor]:
    """A7: the ids [B, Q + T - 1], and the column [B, T] from which each slot is predicted."""
    ids = torch.cat([prompts, responses[:, :-1]], dim=1)
    return ids, torch.arange(prompts.shape[1] - 1, ids.shape[1], device=ids.device).expand_as(responses)


def blockwise_weight(lm: PreTrainedModel) -> Tensor | None:
    """The output layer's, if the logits are a bare product with it. Call this before the trunk's pass."""
    head = lm.get_output_embeddings()
    if not (is_plain(lm) and type(head) in (nn.Linear, Vocabulary) and head.bias is None):
        return None
    # An alias made before that pass gets its gradient last, and a tied embedding's is added to it in place.
    return head.weight if is_split(head.weight) else head.weight[...]


def read_responses(lm: PreTrainedModel, prompts: Tensor, responses: Tensor, temperature: float) -> tuple[Tensor, ...]:
    """Each slot's log-prob [B, T], which is 0 at a pad, its entropy [B, T], and the trunk's output [B, T, d]."""
    head = lm.get_output_embeddings()
    if (weight := blockwise_weight(lm)) is not None:  # as below, with less work
        hidden = hidden_states(lm.base_model, *before_each_slot(prompts, responses))
        real, tokens = send(((responses != PAD).nonzero(as_tuple=True), responses[responses != PAD]), hidden.device)

        def blockwise(states: Tensor) -> tuple[Tensor, Tensor]:
            return BlockwiseSoftmax.apply(states, weight, tokens, temperature)

        results = head(hidden[real], blockwise) if isinstance(head, Vocabulary) else blockwise(hidden[real])
        return *(result.new_zeros(responses.shape).index_put(real, result) for result in results), hidden
    states: list[Tensor] = []  # asking the model for its hidden states would keep every layer's
    with head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
        logprobs = vocabulary_logprobs(lm, prompts, responses, temperature)
    entropy = checkpoint(lambda x: -(x.exp() * x.clamp(min=-1e4)).sum(-1), logprobs, use_reentrant=False)
    chosen = pick(logprobs, send(responses, lm.device))
    return chosen, entropy, states[0]  # the checkpoint keeps no [B, T, V] for an unused gradient


def target_logprobs(lm: nn.Module, ids: Tensor, targets: Tensor) -> Tensor:
    """Of the N targets that are not PAD, each predicted from its own column. [B, L], [B, L] -> [N]."""
    model = next(module for module in lm.modules() if isinstance(module, PreTrainedModel))  # DDP wraps it
    real, head, weight = targets != PAD, model.get_output_embeddings(), blockwise_weight(model)
    inputs, wanted, tokens = send((model_inputs(ids), real.nonzero(as_tuple=True), targets[real]), model.device)
    if weight is None or not isinstance(head, Vocabulary):
        return -F.cross_entropy(lm(**inputs, use_cache=False).logits[wanted].float(), tokens, reduction="none")

    def in_place_of_logits(hidden: Tensor) -> Tensor:
        return BlockwiseSoftmax.apply(hidden[wanted], weight, tokens, 1)[0]

    with head.register_forward_pre_hook(lambda _, given: (*given, in_place_of_logits)):
        return lm(**inputs, use_cache=False).logits


class BlockwiseSoftmax(torch.autograd.Function):
    """The log-probs of N tokens and their entropies, a block of the vocabulary at a time, so [N, V] need not fit."""

    BLOCK = 2048  # few enough that a block's logits stay in a CPU's cache
    KEEP = 2**24  # up to so many logits are kept for the backward pass; more are computed again

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """[N, d], [V, d], [N] -> [N], [N]."""
        size, parts, kept = BlockwiseSoftmax.BLOCK, [], []
        if weight.is_cuda:  # where a small block costs more to launch than to compute
            size = min(max(size, BlockwiseSoftmax.KEEP // max(len(tokens), 1)), 8 * size)
        hidden = as_autocast(hidden)
        for block in weight.split(size):
            logits = fp32_product(block.to(hidden.dtype), hidden).div_(temperature)  # [block, N]
            chosen, total = logits.gather(0, (tokens % size).clamp(max=len(block) - 1)[None])[0], logits.logsumexp(0)
            parts.append(torch.stack([chosen, total, (logits - total).exp_().mul_(logits).sum(0)]))
            if len(tokens) * len(weight) <= BlockwiseSoftmax.KEEP:
                kept.append(logits)
        chosen, totals, mean_logits = torch.stack(parts, dim=1)  # each [blocks, N]
        total = totals.logsumexp(0)
        entropy = (totals.softmax(0) * (total - mean_logits)).sum(0)
        ctx.save_for_backward(hidden, weight, tokens, torch.stack([total, entropy]), *kept)
        ctx.set_materialize_grads(False)  # an output that the loss leaves out costs nothing
        ctx.temperature, ctx.size = temperature, size
        return chosen.gather(0, tokens[None] // size)[0] - total, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        """To a logit of probability p, a log-prob's gradient is (1 if chosen) - p. An entropy's is -p (log p + H)."""
        hidden, weight, tokens, (total, entropy), *kept = ctx.saved_tensors
        size, (to_logprobs, to_entropy) = ctx.size, gradients
        scale = torch.zeros_like(total) if to_logprobs is None else to_logprobs / ctx.temperature
        to_hidden = scale[:, None] * weight[tokens]
        to_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        if to_weight is not None and weight.is_cpu and weight.dtype == torch.float32:
            to_weight = torch.from_numpy(np.empty(weight.shape, np.float32))  # in huge pages, so with few page faults
        for start in range(0, len(weight), size):
            block = weight[start : start + size].to(hidden.dtype)
            logprobs = (kept[start // size] if kept else fp32_product(block, hidden).div_(ctx.temperature)) - total
            pull = scale if to_entropy is None else scale + to_entropy / ctx.temperature * (logprobs + entropy)
            to_logits = logprobs.exp_().mul_(-pull).to(block.dtype)
            to_hidden += multiply(to_logits.T, block)
            if to_weight is not None:
                to_weight[start : start + size] = multiply(to_logits, hidden)
        if to_weight is not None:
            to_weight.index_add_(0, tokens, (scale[:, None] * hidden).to(weight.dtype))
        return to_hidden, to_weight, None, None
