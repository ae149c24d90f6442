"""The one way to place a model: a trained one with its adapters, precision and shares, and a frozen one beside it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import broadcast, gather_object
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from ..settings.common import Lora, Placement
from ..settings.errors import explained, require
from .lora import adapter_layers, add_adapters
from .models import replace_weights
from .packing import is_plain
from .precision import DTYPES, mix_precision, uses_autocast
from .pretrained import Pretrained
from .process import return_freed_memory
from .quantising import quantise
from .zero import engine_settings, start_engine

Check = Callable[[PreTrainedModel], None]  # compares a model with stock


def trained_dtype(placement: Placement) -> torch.dtype:
    """The dtype in which to load a model that will train."""
    return DTYPES[placement.dtype] if placement.lora.only_adapters or placement.zero_stage else torch.float32


def is_hollow(placement: Placement, accelerator: Accelerator) -> bool:
    """At stage 3 the main rank alone reads a model. The others get their shares from it, a tensor at a time."""
    return placement.zero_stage == 3 and not accelerator.is_main_process


def load_lm(source: Pretrained, placement: Placement, accelerator: Accelerator, check: Check) -> PreTrainedModel:
    """A language model to train, checked on every rank that holds its weights."""
    hollow = is_hollow(placement, accelerator)
    lm = source.load(AutoModelForCausalLM, trained_dtype(placement), hollow)
    if not hollow:
        check(lm)
    return lm


def choose_attention(model: PreTrainedModel, dtype: str) -> None:
    """One whose gradient is true. Other families act on the name of theirs, so in fp32 they get the unfused kind."""
    if is_plain(model) and model.get_correct_attn_implementation(None) == "sdpa":
        model.set_attn_implementation("centred")
    elif dtype == "fp32":
        model.set_attn_implementation("eager")


def make_trainable(model: PreTrainedModel, placement: Placement, accelerator: Accelerator) -> None:
    """Give a model, loaded in its `trained_dtype`, the adapters, checkpointing and precision that the flags ask for."""
    choose_attention(model, placement.dtype)
    if placement.lora.rank:
        add_adapters(model, placement.lora)
    if model.config.get_text_config() is not model.config:  # ranks would wait for the gradient of an image encoder
        parts = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
        used = {weight for part in parts if part is not None for weight in part.parameters()}
        for weight in set(model.parameters()) - used:
            weight.requires_grad_(False)
    if placement.gradient_checkpointing:  # C8. It is not re-entrant, so frozen embeddings do not cut the adapters off.
        model.activation_checkpointing_enable()
    if placement.lora.rank or placement.gradient_checkpointing:
        return_freed_memory()
    mix_precision(model, placement.dtype, accelerator)


def to_device(model: Any, placement: Placement, accelerator: Accelerator) -> Any:
    """At stage 3, each rank's device gets its share of the main rank's model. A reward model's head stays whole."""
    if accelerator.distributed_type != DistributedType.DEEPSPEED:
        return model.to(accelerator.device)
    import deepspeed

    trunk = getattr(model, "trunk", model)
    if placement.zero_stage == 3:
        counts = set(gather_object([len(list(trunk.parameters()))]))
        fix = "correct tie_word_embeddings in its config.json"
        require(len(counts) == 1, f"the weights of {trunk.name_or_path} are not tied as its config says; {fix}")
        for weight in trunk.parameters():
            weight.data = weight.data.to(DTYPES[placement.dtype])
        deepspeed.zero.Init(trunk, config_dict_or_path=engine_settings(trunk, placement, accelerator))
    model.to(accelerator.device)
    in_trunk = set(trunk.parameters())
    for tensor in (*model.buffers(), *(weight for weight in model.parameters() if weight not in in_trunk)):
        broadcast(tensor.data)  # A28
    return model


def place_trained(model: Any, placement: Placement, accelerator: Accelerator) -> Any:
    """A language model or a reward model."""
    make_trainable(trunk := getattr(model, "trunk", model), placement, accelerator)
    if placement.four_bit:
        quantise(trunk.base_model, accelerator.device)
    return to_device(model, placement, accelerator)


def place_frozen(model: Any, placement: Placement, accelerator: Accelerator) -> Any:
    """C6: an offloaded model stays on the CPU, until it is `in_use`."""
    mix_precision(model.requires_grad_(False).eval(), placement.dtype, accelerator)
    if placement.four_bit:
        quantise(model.base_model, accelerator.device)
    if not placement.has_engine:
        return model if placement.offload_weights else model.to(accelerator.device)
    trunk = getattr(to_device(model, placement, accelerator), "trunk", model)  # a head stays out of it, and so in fp32
    start_engine(trunk, engine_settings(trunk, placement, accelerator))
    return model.cpu() if placement.offload_weights and not placement.zero_stage else model


def load_twin(lm: PreTrainedModel, source: Pretrained, placement: Placement, accelerator: Accelerator) -> Any:
    """The frozen twin of a model that has not yet trained. The two compute alike, so the first KL is exactly 0."""
    # Not a copy, which would be aligned differently in memory, and so round differently.
    twin = source.load(AutoModelForCausalLM, DTYPES[placement.dtype], is_hollow(placement, accelerator))
    choose_attention(twin, placement.dtype)
    if placement.gradient_checkpointing:  # nothing is computed again, but it takes the same shortcuts
        twin.activation_checkpointing_enable()
    twin = place_frozen(twin, placement, accelerator)
    if uses_autocast(placement.dtype, accelerator):  # loading has rounded the few numbers that stay in fp32
        originals = dict(lm.named_parameters())
        exact = [(own, originals[name]) for name, own in twin.named_parameters() if own.dtype == torch.float32]
        for own, original in (*exact, *zip(twin.buffers(), lm.buffers(), strict=True)):
            own.data = original.detach().to(own.device, copy=True)
    return twin


def load_reference(
    lm: PreTrainedModel, source: Pretrained, trained: Placement, frozen: Placement, accelerator: Accelerator
) -> Any:
    """Of a model that is about to be placed for training. If only adapters train, `in_use` switches them off."""
    return lm if trained.lora.only_adapters else load_twin(lm, source, frozen, accelerator)


def load_other_reference(
    source: Pretrained, trained: Placement, frozen: Placement, accelerator: Accelerator, check: Check
) -> Any:
    """G11: a model other than the base, placed just as in a run that started from it."""
    lm = load_lm(source, replace(trained, lora=Lora()), accelerator, check)
    return load_twin(lm, source, replace(frozen, four_bit=trained.four_bit), accelerator)


@contextlib.contextmanager
def in_use(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A frozen model visits the device if it lives elsewhere. Adapters on it are a trained model's, so they go off."""
    home, layers = next(model.parameters()).device, adapter_layers(model).values()
    left = [weight.data for weight in model.parameters() if home.type != device.type]
    for layer in layers:
        layer.enable_adapters(False)
    model.to(device)
    yield
    if left:  # the weights have not changed, so none is copied back
        replace_weights(model, dict(zip(model.parameters(), left, strict=True)).__getitem__)
    model.to(home)
    for layer in layers:
        layer.enable_adapters(True)


def count_weights(source: Pretrained, placement: Placement, accelerator: Accelerator) -> tuple[int, int]:
    """All of a model's weights, and those that train. It is built with none, to find what it cannot do in time."""
    name, fix = source.name, "drop --gradient_checkpointing or --lora_rank, or name other --lora_targets"
    with explained(f"build {name} as a language model", "choose a causal one"), torch.device("meta"):
        model = source.build(AutoModelForCausalLM)
        with explained(f"train {name} so", fix):
            make_trainable(model, placement, accelerator)
    return model.num_parameters(), model.num_parameters(only_trainable=True)
