"""C3: LoRA, through peft."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from ..settings.common import Lora
from ..settings.errors import require
from ..settings.records import FORMAT_VERSION
from ..train_reward_accelerate import portable
from .files import write_json
from .quantising import dequantise, import_bitsandbytes


def adapter_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def adapter_weights(model: nn.Module) -> set[Tensor]:
    layers = adapter_layers(model).values()
    return {weight for layer in layers for part in (layer.lora_A, layer.lora_B) for weight in part.parameters()}


def find_targets(trunk: PreTrainedModel, lora: Lora) -> list[str]:
    """The trunk's linear layers and stacks of experts whose full name holds any of the wanted parts.

    GPT-2's linear layers are of the type Conv1D. A router returns its choice too, so it gets no adapter.
    """
    layers = ((name, module) for name, module in trunk.named_modules() if isinstance(module, nn.Linear | Conv1D))
    names = [name for name, layer in layers if "Router" not in type(layer).__name__]
    names += expert_stacks(trunk) if lora.experts else []
    known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
    found: list[str] = []
    for part in lora.targets.replace(",", " ").split() or [""]:
        matches = [name for name in names if part in f"{trunk.base_model_prefix}.{name}"]
        require(matches, f"the LoRA target {part!r} is in no layer of {trunk.name_or_path}; give any of {known}")
        found += matches
    return list(dict.fromkeys(found))


def expert_stacks(trunk: PreTrainedModel) -> list[str]:
    """The weights that hold a matrix for each expert."""
    owners = ((name, module) for name, module in trunk.named_modules() if "Expert" in type(module).__name__)
    weights = (pair for path, module in owners for pair in module.named_parameters(path, recurse=False))
    return [name for name, weight in weights if weight.ndim == 3]


def add_adapters(model: PreTrainedModel, lora: Lora) -> None:
    """C3: an adapted layer gives W x + (alpha / rank) B A x, where W is frozen and B starts at 0."""
    import_bitsandbytes()  # before peft does
    import peft  # slow to import, and most runs do without it

    trunk = model.base_model
    targets = find_targets(trunk, lora)
    stacks = [name for name in expert_stacks(trunk) if name in targets]
    layers = [name for name in targets if name not in stacks]
    adapted = {*map(trunk.get_parameter, stacks), *(trunk.get_submodule(name).weight for name in layers)}
    is_transposed = any(isinstance(trunk.get_submodule(name), Conv1D) for name in layers[:1])
    settings = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, fan_in_fan_out=is_transposed)
    peft.inject_adapter_in_model(replace(settings, target_modules=layers, target_parameters=stacks or None), trunk)
    adapters = adapter_weights(trunk)
    for weight in model.parameters():
        weight.requires_grad_(weight in adapters or (lora.train_rest and weight not in adapted))


def peft_name(name: str) -> str:
    return f"base_model.model.{name}".replace(".default.", ".")


def save_adapter(model: PreTrainedModel, tokenizer: Tokenizer, folder: Path, offset: float | None = None) -> None:
    """If the model has adapters: they and whatever else trained, as peft opens them. Only a scorer has an `offset`."""
    if not adapter_layers(model):
        return
    kind, source = "CAUSAL_LM" if offset is None else "SEQ_CLS", portable(model.base_model.name_or_path)
    own, named = adapter_weights(model), model.named_parameters(remove_duplicate=False)
    trained = {name: weight for name, weight in named if weight.requires_grad}
    rest = [name.rpartition(".")[0] for name, weight in trained.items() if weight not in own and name != "score.weight"]
    # transformers, unlike peft, opens only what the config lists.
    leaves = (name for name in dict.fromkeys(rest) if not list(model.get_submodule(name).children()))
    whole = [name for name in leaves if ".base_layer" not in name]
    listed = {"modules_to_save": whole, "bias": "lora_only"} if rest else {}
    settings = replace(model.base_model.peft_config["default"], task_type=kind, inference_mode=True, **listed)
    replace(settings, base_model_name_or_path=source).save_pretrained(folder)
    copies = {peft_name(name): weight.detach().contiguous().clone() for name, weight in trained.items()}  # if tied
    save_file(copies, folder / "adapter_model.safetensors")
    tokenizer.save_pretrained(folder)
    if offset is not None:
        write_json(folder / "offset.json", {"format_version": FORMAT_VERSION, "offset": offset})


@contextlib.contextmanager
def merged(model: nn.Module) -> Iterator[None]:
    """For this while, any adapters are part of the weights: in fp32, since half precision would round them away."""
    dequantise(model)
    layers, dtypes = adapter_layers(model), {weight: weight.dtype for weight in model.parameters()}
    if layers:
        model.to("cpu", torch.float32)
    outermost = {name: layer for name, layer in layers.items() if not name.endswith(".base_layer")}  # experts' nest
    for layer in layers.values():
        layer.merge()
    for name, layer in outermost.items():
        model.set_submodule(name, layer.get_base_layer())
    yield
    for layer in layers.values():
        layer.unmerge()
    for name, layer in outermost.items():
        model.set_submodule(name, layer)
    for weight, dtype in dtypes.items():
        weight.data = weight.data.to(dtype)
