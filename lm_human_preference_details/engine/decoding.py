"""Reading prompts, and then one token after another. A decoder has the `logits` [B, V] of each row's next token.

Shapes: B rows, Q prompt tokens, L columns of room for those and the response, V vocabulary.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from ..settings.errors import explained
from ..train_policy_accelerate import PAD, model_inputs
from .packing import Pack, has_plain_attention, hidden_states, is_plain, packed_attention, send, take
from .process import UNDO
from .zero import IN_STEP


class Cache(NamedTuple):
    """All that a step reads and changes, in place. Prompts start at column 0, and responses after the longest."""

    tokens: Tensor  # [B, 1], to be read next
    positions: Tensor  # [B, 1], theirs
    column: Tensor  # [1], where their keys and values go
    mask: Tensor  # [B, 1, 1, L], 0 in the columns that are filled, and else -inf
    keys: list[Tensor]  # for each layer, [B, key heads, L, size]
    values: list[Tensor]

    def fill(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *more: Any, pack: Pack, **rest: Any) -> Any:
        """The prompts' attention. Under autocast, rotary keys come in fp32, and are kept as the values are."""
        (count, width), (_, heads, _, size) = pack.places.shape, key.shape
        for layers, packed in ((self.keys, key), (self.values, value)):
            layers.append(value.new_zeros(len(self.mask), heads, self.mask.shape[3], size))
            layers[-1][:count, :, :width] = take(packed[0].transpose(0, 1), pack.places).transpose(1, 2)
        return packed_attention(module, query, key, value, *more, pack=pack, **rest)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **rest: Any) -> Any:
        """One token's. The heads that share keys ask as if they were so many tokens, so no key is repeated."""
        keys, values = self.keys[module.layer_idx], self.values[module.layer_idx]
        count, heads, size = query[:, :, 0].shape
        keys.index_copy_(2, self.column, key.to(keys.dtype))
        values.index_copy_(2, self.column, value)
        askers = query.reshape(count, keys.shape[1], -1, size).to(keys.dtype)
        with torch.autocast(query.device.type, enabled=False):
            output = F.scaled_dot_product_attention(askers, keys, values, self.mask, scale=rest["scaling"])
        dtype = module.dense.weight.dtype if hasattr(module, "is_exact") else output.dtype
        return output.reshape(count, 1, heads, size).to(dtype), None

    def part(self, rows: int, columns: int | None) -> "Cache":
        keys, values = ([layer[:rows, :, :columns] for layer in layers] for layers in (self.keys, self.values))
        mask = self.mask[:rows, ..., :columns]
        return Cache(self.tokens[:rows], self.positions[:rows], self.column, mask, keys, values)


def step(lm: PreTrainedModel, cache: Cache) -> Tensor:
    """Read the cache's tokens. No shape depends on a value, and the host reads none. -> logits [B, V]."""
    cache.mask.index_fill_(3, cache.column, 0)
    inputs = {"input_ids": cache.tokens, "position_ids": cache.positions, "attention_mask": cache.mask}
    hidden = lm.base_model(**inputs, attention=cache.attend, use_cache=False).last_hidden_state
    cache.positions.add_(1)
    cache.column.add_(1)
    return lm.get_output_embeddings()(hidden[:, 0]).float()


def read_prompts(lm: PreTrainedModel, prompts: Tensor, rows: int, room: int) -> tuple[Tensor, Cache]:
    """Logits [B, V], and a cache of so many rows and columns. A start that neighbouring rows share is read once."""
    ids = prompts.cpu()
    lengths = F.pad((ids != PAD).sum(1, keepdim=True), (0, 0, 0, rows - len(ids)))
    mask = torch.where(torch.arange(room) < lengths[:, None, None], 0, -math.inf)
    cache = send(Cache(torch.zeros_like(lengths), lengths, lengths.amax(0), mask, [], []), lm.device)
    hidden = hidden_states(lm.base_model, ids, torch.full((len(ids), 1), ids.shape[1] - 1), cache.fill)
    return lm.get_output_embeddings()(hidden[:, 0]).float(), cache._replace(mask=cache.mask.to(cache.keys[0].dtype))


class ShrinkingDecoder:
    """For a CPU, where every row and column costs its share of the time."""

    def __init__(self, lm: PreTrainedModel, prompts: Tensor, length: int) -> None:
        self.lm, self.width = lm, prompts.shape[1]
        self.logits, self.cache = read_prompts(lm, prompts, len(prompts), self.width + length)

    def read(self, tokens: Tensor) -> None:
        self.width += 1
        cache = self.cache.part(len(tokens), self.width if tokens.is_cpu else None)  # MPS compiles for each shape
        cache.tokens.copy_(tokens)
        self.logits = step(self.lm, cache)

    def keep(self, rows: Tensor) -> None:
        """Only those that change their place are copied."""
        (places,) = (rows != torch.arange(len(rows))).nonzero(as_tuple=True)
        places, sources = send((places, rows[places]), self.lm.device)
        for tensor in (self.cache.positions, self.cache.mask, *self.cache.keys, *self.cache.values):
            tensor[places] = tensor[sources]


class Replay:
    """A GPU finishes a step long before Python has launched its kernels. So they are recorded, as a CUDA graph."""

    latest: list[Any] = []  # each graph takes over the stream and the memory of the one before

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self.function, self.graph = function, torch.cuda.CUDAGraph()
        self.result: Tensor | None = None

    def __call__(self) -> Tensor:
        if self.result is not None:
            self.graph.replay()
            return self.result
        stream, earlier = self.latest or (torch.cuda.Stream(), None)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            first = self.function()  # which sets up the libraries; recording computes nothing
            # Not `torch.cuda.graph`, which first empties the allocator. NCCL's thread may use the device meanwhile.
            self.graph.capture_begin(earlier and earlier.pool(), capture_error_mode="thread_local")
            try:
                self.result = self.function()
            finally:
                self.graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self.latest[:] = stream, self.graph
        return first


class FixedDecoder:
    """Every step has the same shapes and addresses. Rows that have ended go on being computed, and are not read."""

    def __init__(self, lm: PreTrainedModel, prompts: Tensor, length: int, compiled: tuple[int, int] | None) -> None:
        rows, width = map(max, prompts.shape, compiled or (0, 0))
        room = math.ceil((width + length) / 16) * 16  # or CUDA's attention would pad the mask in each layer
        self.logits, self.cache = read_prompts(lm, prompts, rows, room)
        self.rows = torch.arange(len(prompts), device=lm.device)
        self.step: Callable[[], Tensor] = functools.partial(compiled_step() if compiled else step, lm, self.cache)
        if lm.device.type == "cuda":
            self.step = Replay(self.step)

    def read(self, tokens: Tensor) -> None:
        self.cache.tokens.index_copy_(0, self.rows, tokens)
        self.logits = self.step().index_select(0, self.rows)

    def keep(self, rows: Tensor) -> None:
        self.rows = self.rows[send(rows, self.rows.device)]


@functools.cache
def compiled_step() -> Callable[..., Tensor]:
    UNDO.callback(torch.compiler.reset)  # torch allows a function only a few compilations in all
    UNDO.callback(compiled_step.cache_clear)
    return explained("compile the sampling step", "drop --compile")(torch.compile(step, fullgraph=True, dynamic=False))


def has_fixed_step(lm: PreTrainedModel) -> bool:
    """Some rotary embeddings read the length on the host, to choose their frequencies."""
    return has_plain_attention(lm) and not re.search("dynamic|longrope", str(getattr(lm.config, "rope_parameters", "")))


class StockDecoder:
    """For any family, with its own cache."""

    logits: Tensor
    cache: Any

    def __init__(self, lm: PreTrainedModel, prompts: Tensor) -> None:
        self.lm, self.ids, self.cache = lm, prompts, None
        distinct, rows = prompts.cpu().unique_consecutive(dim=0, return_inverse=True)
        if is_shared := len(distinct) < len(prompts) and is_plain(lm):  # each prompt is read once
            self.ids = send(distinct, lm.device)
        self.read_from(0)
        if is_shared:
            self.keep(rows)
            self.logits = self.logits[send(rows, lm.device)]

    def read_from(self, column: int) -> None:
        inputs = model_inputs(self.ids, column)
        if not hasattr(self.lm.config.get_text_config(), "num_attention_heads"):  # Mamba masks only what it is given
            inputs["attention_mask"] = inputs["attention_mask"][:, column:]
        output = self.lm(**inputs, cache=self.cache, use_cache=True, logits_to_keep=1)
        self.logits, self.cache = output.logits[:, -1].float(), output.cache

    def read(self, tokens: Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens], dim=1)
        self.read_from(self.ids.shape[1] - 1)

    def keep(self, rows: Tensor) -> None:
        rows = send(rows, self.lm.device)
        self.ids = self.ids[rows]
        self.cache.reorder_cache(rows)


Decoder = StockDecoder | ShrinkingDecoder | FixedDecoder


def start_decoding(
    lm: PreTrainedModel, prompts: Tensor, length: int, compiled: tuple[int, int] | None = None
) -> Decoder:
    """`read` takes each row's next token [B, 1]. Before that, `keep` may name, on the host, the rows that go on."""
    if lm in IN_STEP or not has_plain_attention(lm):  # ranks count calls of `lm`, which only this one makes
        return StockDecoder(lm, prompts)
    if compiled or (lm.device.type == "cuda" and has_fixed_step(lm)):
        return FixedDecoder(lm, prompts, length, compiled)
    return ShrinkingDecoder(lm, prompts, length)
