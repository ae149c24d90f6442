"""QLoRA (Dettmers et al., 2023): the frozen matrices in 4 bits, through bitsandbytes."""

import importlib.util
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D

from ..train_policy_accelerate import without
from .precision import as_autocast
from .products import FastConv1D, FastLinear


def import_bitsandbytes() -> Any:
    """It is an extra. As it is first imported, it would fetch a kernel from the Hub and run it, or else complain."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with without("kernels"), torch.device("cpu"):
        return importlib.util.find_spec("bitsandbytes") and importlib.import_module("bitsandbytes")


class FourBit(nn.Module):
    """A frozen linear layer in NF4: each 64 weights share a scale, and each is one of 16 values.

    Not bitsandbytes' Linear4bit. On some CPUs its first pass in eval mode repacks the weights, for inference alone.
    """

    def __init__(self, layer: Any, device: torch.device) -> None:
        super().__init__()
        bitsandbytes = import_bitsandbytes()
        self.matmul, self.dequantize = bitsandbytes.matmul_4bit, bitsandbytes.functional.dequantize_4bit
        self.is_transposed, self.bias = isinstance(layer, Conv1D), layer.bias
        matrix = (layer.weight.T if self.is_transposed else layer.weight).to(device).contiguous()
        codes, self.scales = bitsandbytes.functional.quantize_4bit(matrix, blocksize=64, quant_type="nf4")
        self.codes = nn.Parameter(codes, requires_grad=False)  # DDP would broadcast a buffer at every pass

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = as_autocast(hidden)
        return self.matmul(hidden, self.codes, self.scales, bias=None if self.bias is None else self.bias.to(hidden))

    @property
    def weight(self) -> Tensor:
        """The numbers that it multiplies by, laid out as in the layer that it replaced."""
        matrix = self.dequantize(self.codes, self.scales)
        return matrix.T.contiguous() if self.is_transposed else matrix

    def as_plain(self) -> nn.Module:
        """On the CPU."""
        outputs, inputs = self.scales.shape
        with torch.device("meta"):
            layer = Conv1D(outputs, inputs) if self.is_transposed else nn.Linear(inputs, outputs)
        layer.weight, layer.bias = nn.Parameter(self.weight.cpu(), requires_grad=False), self.bias
        return layer


def frozen_layers(trunk: nn.Module) -> Iterator[str]:
    """Only those that are a bare product, and so not Pythia's q, k and v, nor a mixture's routers and experts."""
    for name, layer in trunk.named_modules():
        is_bare = type(layer) in (nn.Linear, Conv1D, FastLinear, FastConv1D) or type(layer).__name__ == "FalconLinear"
        if is_bare and not trunk.get_parameter(f"{name}.weight").requires_grad:
            yield name


def quantise(trunk: nn.Module, device: torch.device) -> None:
    """A layer at a time, so that the device never holds the whole trunk in full."""
    for name in list(frozen_layers(trunk)):
        trunk.set_submodule(name, FourBit(trunk.get_submodule(name), device))


def dequantise(model: nn.Module) -> None:
    """What the adapters were trained on, and so what they are merged into."""
    for name in [name for name, layer in model.named_modules() if isinstance(layer, FourBit)]:
        layer: Any = model.get_submodule(name)
        model.set_submodule(name, layer.as_plain())
