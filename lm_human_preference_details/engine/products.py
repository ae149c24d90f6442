"""Matrix products in fp32 on AMD's processors, where oneDNN is about twice as fast as MKL, which torch would use."""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Conv1D

PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
LARGE = 2**17  # numbers in a matrix; a smaller one does not repay oneDNN's copies
if PREFERS_ONEDNN:  # it keeps code for each shape, which packs seldom repeat; it reads these once, so they stay
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")


def takes_onednn(left: Tensor, right: Tensor) -> bool:
    if not PREFERS_ONEDNN or not left.is_cpu or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    smaller, larger = sorted((left.numel(), right.numel()))
    return left.dtype == right.dtype == torch.float32 and smaller > 0 and larger >= LARGE


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """[M, K] @ [K, N], with no gradient. oneDNN has an operation for each layout of `right`, which is not copied."""
    if not takes_onednn(left, right):
        return left @ right
    left = left.contiguous().to_mkldnn()
    if right.T.is_contiguous():
        return torch.ops.aten.mkldnn_linear(left, right.T).to_dense()  # not F.linear, which ZeRO 3 replaces
    shape = len(left), right.shape[1]
    return torch.ops.aten.mkldnn_linear_backward_input(shape, left, right.contiguous()).to_dense()


class Affine(torch.autograd.Function):
    """[N, inputs] @ [inputs, outputs] + bias."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden if ctx.needs_input_grad[1] else None, matrix)
        product = multiply(hidden, matrix)
        return product if bias is None else product.add_(bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, matrix), (gradient,), wanted = ctx.saved_tensors, gradients, ctx.needs_input_grad
        to_matrix = None
        if wanted[1]:  # in the matrix's own layout, or autograd would copy it
            to_matrix = multiply(hidden.T, gradient) if matrix.is_contiguous() else multiply(gradient.T, hidden).T
        return multiply(gradient, matrix.T) if wanted[0] else None, to_matrix, gradient.sum(0) if wanted[2] else None


def affine(hidden: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    if not takes_onednn(hidden, matrix):
        return F.linear(hidden, matrix.T, bias)
    return Affine.apply(hidden.flatten(0, -2), matrix, bias).unflatten(0, hidden.shape[:-1])


class FastLinear(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        return affine(hidden, self.weight.T, self.bias)


class FastConv1D(Conv1D):
    def forward(self, hidden: Tensor) -> Tensor:
        return affine(hidden, self.weight, self.bias)


def use_fast_products(model: nn.Module, device: torch.device) -> None:
    faster = {nn.Linear: FastLinear, Conv1D: FastConv1D} if PREFERS_ONEDNN and device.type == "cpu" else {}
    layers: list[Any] = [layer for layer in model.modules() if type(layer) in faster]
    for layer in layers:
        if layer.weight.dtype == torch.float32 and layer.weight.numel() >= LARGE:
            layer.__class__ = faster[type(layer)]
