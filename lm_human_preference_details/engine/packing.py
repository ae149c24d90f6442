"""A trunk's output with less work: one row with no pads, in which a start that rows share stands once.

Shapes: B rows, L tokens a row, K columns that are read, N tokens in the pack, d hidden size.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ..train_policy_accelerate import PAD, centred_attention, model_inputs

Attention = Callable[..., Any]  # takes a layer, its q, k and v, and more
HOST = torch.device("cpu")  # where ids stay, so that every shape is known without a wait for the device
# MPS corrupts a copy that does not wait (PyTorch's report 189690).
send = functools.partial(send_to_device, non_blocking=not torch.mps.is_available())  # from the host, with no wait


def is_plain(model: PreTrainedModel) -> bool:
    """Whether this is one of the families whose tokens meet only in attention, and whose logits are a bare product."""
    families = "gpt2|opt|gpt_neox|bloom|falcon|llama|mistral|qwen2|qwen3"
    return bool(re.match(rf"transformers\.models\.({families})\.", type(model).__module__))


def has_plain_attention(model: PreTrainedModel) -> bool:
    """Whether, besides, its attention spans the whole row and goes through transformers' common interface."""
    return is_plain(model) and model.is_backend_compatible() and not getattr(model.config, "sliding_window", None)


class Pack(NamedTuple):
    """How one row of N tokens stands for B rows that are padded on the right."""

    places: Tensor  # [B, L], where in the pack each token of the rows is
    cells: Tensor  # [N], the other way round: where each token of the pack is in the flattened rows
    columns: Tensor  # [B, K], those of the rows whose output is read
    wanted: Tensor  # [B, K], their places
    parts: Sequence[tuple[Tensor, Tensor | None]] = ()  # see `divide`


def attend(module: Any, places: Tensor, columns: Tensor | None, *inputs: Tensor, **rest: Any) -> tuple[Tensor, Tensor]:
    """In rows [B, L] of a pack, for K columns of each or for all. -> their places [B K], and [B K, heads, size]."""
    askers, mask = places, None  # no mask: the pads are on the right, where no token looks
    if columns is not None:
        askers = places.gather(1, columns)
        mask = torch.arange(places.shape[1], device=places.device) <= columns[:, None, :, None]
    layouts = zip(inputs, (askers, places, places), strict=False)
    query, key, value = (take(x[0].transpose(0, 1), at).transpose(1, 2) for x, at in layouts)
    return askers.flatten(), centred_attention(module, query, key, value, mask, **rest)[0].flatten(0, 1)


def packed_attention(module: Any, *inputs: Tensor, pack: Pack, **rest: Any) -> Any:
    """Attention alone needs rows, so it lays a pack of N tokens out in them. Its q, k and v are [1, heads, N, size]."""
    parts = pack.parts or [(pack.places, None)]
    if module.layer_idx == module.config.num_hidden_layers - 1:  # no later layer reads the other tokens' output
        parts = [(pack.places, pack.columns)]
    # Where few tokens ask, doing it again costs less than keeping each row's copy of the keys.
    again = functools.partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=bool(rest.get("dropout")))
    results = ((attend if columns is None else again)(module, at, columns, *inputs, **rest) for at, columns in parts)
    askers, outputs = map(torch.cat, zip(*results, strict=True))
    numbers = torch.arange(len(askers), dtype=torch.float32, device=askers.device)  # before macOS 15, MPS needs floats
    firsts = numbers.new_zeros(len(pack.cells)).scatter_reduce(0, askers, numbers, "amin", include_self=False)
    return take(outputs, firsts.long()[None]), None


def given_attention(*inputs: Any, attention: Attention = centred_attention, **rest: Any) -> Any:
    """Whichever the trunk is called with."""
    return attention(*inputs, **rest)


transformers.AttentionInterface.register("given", given_attention)
transformers.AttentionMaskInterface.register("given", transformers.AttentionMaskInterface()["sdpa"])


def take(table: Tensor, index: Tensor) -> Tensor:
    """table[index], with a backward pass that is faster and, on a CPU, adds in a fixed order."""
    return table.index_select(0, index.flatten()).unflatten(0, index.shape)


@contextlib.contextmanager
def last_mlp_only_at(wanted: Tensor, count: int, trunk: PreTrainedModel) -> Iterator[None]:
    """No attention follows the last MLP, so it can skip the tokens whose output is not read, such as a query's."""
    mlps = [module for name, module in trunk.named_modules() if name.endswith(".mlp")]
    if not mlps or trunk.is_activation_checkpointing:  # a recomputation would come after the hooks have gone
        yield
        return

    def spread(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros(1, count, output.shape[2]).index_copy(1, wanted, output)

    narrow = mlps[-1].register_forward_pre_hook(lambda _, inputs: inputs[0].index_select(1, wanted))
    with narrow, mlps[-1].register_forward_hook(spread):
        yield


def divide(places: Tensor, lengths: Tensor, shared: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Rows and columns for `attend`. In a row that is mostly a `shared` start [B], only the tokens after that ask."""
    leads = 2 * shared <= lengths
    yield places[leads, : lengths[leads].max()], None
    if (follows := ~leads & (shared < lengths)).any():
        columns = shared[follows, None] + torch.arange(int((lengths - shared)[follows].max()))
        yield places[follows, : lengths[follows].max()], columns.minimum(lengths[follows, None] - 1)


def read_packed(trunk: PreTrainedModel, rows: Tensor, columns: Tensor, attention: Attention) -> Tensor:
    """`hidden_states` from one pack of N tokens: no pads, and one copy of a start that neighbouring rows share."""
    rows, columns = rows.cpu(), columns.cpu()
    real, as_above = rows != PAD, F.pad((rows[1:] == rows[:-1]).cummin(1).values, (0, 0, 1, 0))
    is_new = real & ~as_above
    cells = is_new.flatten().nonzero()[:, 0]
    places = ((is_new.flatten().cumsum(0).view_as(rows) - 1) * is_new).cummax(0).values * real  # a repeat looks above
    inputs = {name: tensor.flatten()[cells][None] for name, tensor in model_inputs(rows).items()}
    inputs["attention_mask"] = torch.ones(1, 1, 1, 1)  # unused, but transformers would wait to look into any other
    parts = list(divide(places, real.sum(1), (real & as_above).sum(1)))
    pack = Pack(places, cells, columns, places.gather(1, columns), parts)
    inputs, pack, wanted = send((inputs, pack, pack.wanted.unique()), trunk.device)
    trunk.set_attn_implementation("given")
    with last_mlp_only_at(wanted, len(cells), trunk):
        return take(trunk(**inputs, attention=attention, pack=pack, use_cache=False).last_hidden_state[0], pack.wanted)


def hidden_states(
    trunk: PreTrainedModel, ids: Tensor, columns: Tensor, attention: Attention = packed_attention
) -> Tensor:
    """The trunk's output in K columns, meaningless at a pad. [B, L] padded anywhere, [B, K] -> [B, K, d]."""
    real = (ids := ids.cpu()) != PAD
    rows = ids.gather(1, real.argsort(descending=True, stable=True))[:, : real.sum(1).max()]  # pads last, and fewest
    columns = (real.cumsum(1) - 1).clamp(min=0).gather(1, columns.cpu())
    if has_plain_attention(trunk):
        return read_packed(trunk, rows, columns, attention)
    inputs, columns = send((model_inputs(rows), columns[..., None]), trunk.device)
    return trunk(**inputs, use_cache=False).last_hidden_state.take_along_dim(columns, 1)
