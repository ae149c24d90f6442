"""C8: half precision, with logits, norms and trained weights in fp32."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..settings.errors import require
from ..train_policy_accelerate import ExactLinear
from .process import UNDO
from .products import affine, multiply, use_fast_products

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HALVES = torch.bfloat16, torch.float16


def prepare_device(dtype: str, device: torch.device) -> None:
    # torch's choice of attention on H100 and later gives NaN gradients under a mask, and corrupts samples.
    UNDO.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)
    lacks_bf16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    require(dtype != "bf16" or not lacks_bf16, "this GPU has no bf16; give --dtype fp16")
    is_half_on_cpu = device.type == "cpu" and dtype != "fp32"
    if is_half_on_cpu and not any(map(torch.cpu.get_capabilities().get, (f"avx512_{dtype}", dtype))):  # x86, ARM
        widen_products()


def widen_products() -> torch.library.Library:
    """Multiply half-precision matrices as hardware for them does: sum in fp32, and round once.

    On a CPU that lacks such hardware, torch's own way is up to 200 times slower.
    """

    def product(kernel: Any, *tensors: Tensor, **factors: float) -> Tensor:
        is_half = {tensor.dtype for tensor in tensors} in ({torch.bfloat16}, {torch.float16})
        wide = [tensor.float() if is_half else tensor for tensor in tensors]
        return kernel(*wide, **factors, out=wide[0].new_empty(0)).to(tensors[0].dtype)  # `out` is another kernel

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        for name in ("mm", "addmm", "bmm"):
            library.impl(name, functools.partial(product, getattr(torch, name)), "CPU", allow_override=True)
    UNDO.callback(id, library)  # the change lasts for as long as something holds this
    return library


def uses_autocast(dtype: str, accelerator: Accelerator) -> bool:
    """DeepSpeed has no need: it casts a whole model, and keeps the fp32 master copy in its optimiser."""
    return dtype != "fp32" and accelerator.distributed_type != DistributedType.DEEPSPEED


def autocast(dtype: str, accelerator: Accelerator, keep_casts: bool = True) -> torch.autocast:
    """C8: products run in half precision. The trained weights stay in fp32, and are their own master copy."""
    is_on = uses_autocast(dtype, accelerator)
    return torch.autocast(accelerator.device.type, DTYPES[dtype] if is_on else None, is_on, keep_casts)


def as_autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


def mix_precision(model: nn.Module, dtype: str, accelerator: Accelerator) -> None:
    """Hold frozen matrices in half precision and the rest in fp32, so that no result depends on what is frozen.

    Autocast rounds the weights of a product, and a hook those of an embedding. Nothing rounds a norm's, or those of a
    table with arithmetic of its own, so they stay in fp32, as do the sums that pass from layer to layer.
    """
    if isinstance(model, PreTrainedModel) and type(head := model.get_output_embeddings()) is nn.Linear:
        model.set_output_embeddings(Vocabulary(head, dtype != "fp32"))
    if not uses_autocast(dtype, accelerator):
        return use_fast_products(model, accelerator.device)
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    exact = {table.weight for table in tables if type(table) is not nn.Embedding}
    exact |= {layer.weight for layer in model.modules() if isinstance(layer, ExactLinear)}
    for weight in model.parameters():
        is_exact = weight.requires_grad or weight.squeeze().ndim < 2 or weight in exact
        weight.data = weight.data.to(torch.float32 if is_exact else DTYPES[dtype])
    for table in (table for table in tables if table.weight not in exact):
        table.register_forward_hook(lambda _, __, rows: as_autocast(rows).float())


def fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T, with no rounding of the result. Logits reach hundreds, where bf16 has steps of a whole nat."""
    with torch.autocast(left.device.type, enabled=False):
        if left.is_cuda and left.dtype != torch.float32:
            return torch.mm(left, right.T, out_dtype=torch.float32)
        return multiply(left.float(), right.float().T)


class Logits(torch.autograd.Function):
    """`fp32_product` of [N, d] and [V, d] under autocast, with a backward pass in half precision."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden := as_autocast(hidden), weight)
        blocks = weight.split(2**16 if weight.is_cuda else 2048)  # a CPU's copy of one should stay in its cache
        return torch.cat([fp32_product(hidden, block.to(hidden.dtype)) for block in blocks], dim=1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight = ctx.saved_tensors
        gradient = gradients[0].to(hidden.dtype)
        return gradient @ weight.to(hidden.dtype), gradient.T @ hidden if ctx.needs_input_grad[1] else None


def fp32_logits(head: nn.Linear, hidden: Tensor) -> Tensor:
    logits = Logits.apply(hidden.flatten(0, -2), head.weight).unflatten(0, hidden.shape[:-1])
    return logits if head.bias is None else logits + head.bias


class Vocabulary(nn.Linear):
    """Takes over a model's output layer, and gives logits in fp32.

    Stage 3 gathers weights only for a call of their module, so whatever else would `compute` with them is such a call.
    """

    def __init__(self, head: nn.Linear, is_half: bool) -> None:
        super().__init__(head.in_features, head.out_features, device="meta")
        self.weight, self.bias, self.is_half = head.weight, head.bias, is_half

    def forward(self, hidden: Tensor, compute: Callable[[Tensor], Any] | None = None) -> Any:
        if compute:
            return compute(hidden)
        return fp32_logits(self, hidden) if self.is_half else affine(hidden, self.weight.T, self.bias)
