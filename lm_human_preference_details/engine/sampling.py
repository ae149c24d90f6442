"""The PPO script's `sample`, for any family and with less work. Shapes: B rows, Q prompt and T response tokens."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Conv1D, PreTrainedModel

from ..settings.errors import require
from ..train_policy_accelerate import PAD, ExactLinear, draw
from .decoding import has_fixed_step, start_decoding
from .packing import send
from .precision import as_autocast
from .pretrained import Pretrained


class Samples(NamedTuple):
    ids: Tensor  # [B, T], with PAD after an end token
    logprobs: Tensor  # [B, T], as sampling rounded them


@torch.no_grad()
def sample(
    lm: PreTrainedModel,
    prompts: Tensor,
    length: int,
    temperature: float,
    ends: Sequence[int] = (),
    compiled: tuple[int, int] | None = None,
) -> Samples:
    """A5: T tokens from the whole of softmax(logits / τ). B11: a row leaves the batch at any of the `ends`.

    `compiled` is the largest [B, Q] of the run. Every call is padded to it, so the step is compiled once.
    """
    count, device = len(prompts), prompts.device
    responses, logprobs = prompts.new_full((count, length), PAD), torch.zeros(count, length, device=device)
    going = torch.arange(count, device=device)  # the rows that are not known to have ended
    with ready_weights(lm) if compiled else contextlib.nullcontext():
        decoder = start_decoding(lm, prompts, length, compiled)
        for slot in range(length):
            if slot:
                decoder.read(responses[going, slot - 1, None])
            chances = (decoder.logits / temperature).softmax(-1)  # [rows going, V]
            tokens = draw(chances, torch.rand(count, 1, device=device)[going])
            responses[going, slot], logprobs[going, slot] = tokens[:, 0], chances.gather(1, tokens)[:, 0].log()
            if ends and (prompts.is_cpu or slot % 8 == 7):  # to see which rows have ended is to wait for the device
                kept = close_ranks(is_end(responses[going], ends).any(1).cpu())
                if not len(kept):
                    break
                if len(kept) < len(going):
                    going = going[send(kept, device)]
                    decoder.keep(kept)
    is_past = F.pad(is_end(responses, ends), (1, -1)).cumsum(1) > 0
    return Samples(responses.masked_fill(is_past, PAD), logprobs.masked_fill(is_past, 0))


def check_compile(args: Any, source: Pretrained, takes_samples: bool) -> None:
    if not args.compile:
        return
    require(takes_samples, "--compile is for sampling, and this run has none to speed up; drop it")
    with torch.device("meta"):
        is_served = has_fixed_step(source.build(AutoModelForCausalLM))
    served = "GPT-2, OPT, GPT-NeoX, Llama, Mistral and Qwen, with no sliding window or dynamic RoPE"
    require(is_served, f"--compile serves {served}, and so not {source.name}; drop it")


def is_end(ids: Tensor, ends: Sequence[int]) -> Tensor:
    return torch.isin(ids, send(torch.tensor(ends, dtype=ids.dtype), ids.device))


def close_ranks(has_ended: Tensor) -> Tensor:
    """The other rows, of which the last fill the gaps, so that few have to move."""
    (going,) = (~has_ended).nonzero(as_tuple=True)
    return torch.arange(len(going)).masked_scatter(has_ended[: len(going)], going[going >= len(going)])


@contextlib.contextmanager
def ready_weights(model: nn.Module) -> Iterator[None]:
    """For this while, copies stand in for the linear layers: with any adapter merged, and rounded as autocast would.

    A compiled step would round each weight again for each token. The layers themselves do not change.
    """
    with contextlib.ExitStack() as stack:
        for name, layer in list(model.named_children()):
            base = getattr(layer, "base_layer", layer)
            if isinstance(base, nn.Linear | Conv1D):
                stack.callback(setattr, model, name, layer)
                setattr(model, name, ready_copy(layer, base))
            else:
                stack.enter_context(ready_weights(layer))
        yield


def ready_copy(layer: Any, base: Any) -> nn.Module:
    weight = base.weight.detach()
    if layer is not base and not layer.disable_adapters:
        with torch.autocast(weight.device.type, enabled=False):
            weight = (weight.float() + layer.get_delta_weight("default")).to(weight.dtype)
    weight = weight if isinstance(base, ExactLinear) else as_autocast(weight)
    return copy.deepcopy(base, {id(base.weight): nn.Parameter(weight, False), id(base.bias): base.bias})
