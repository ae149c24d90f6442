"""The sizes of a model that decide its memory, from its config alone."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from ..settings.errors import explained

KEPT_WHOLE = 10**4  # C7: a tensor of so many weights is not worth gathering for each use


class Shape(NamedTuple):
    trunk: int  # weights, without an output layer that is not tied to the embedding
    total: int
    exact: int  # those that stay in fp32 when frozen: norms, biases, Pythia's qkv, and tables with their own arithmetic
    small: int  # those in tensors that stage 3 keeps whole
    linears: dict[str, tuple[int, ...]]  # the inputs and outputs of each linear layer of the trunk
    layers: int
    width: int
    heads: int
    key_width: int  # of the keys of one layer, and of its values
    mlp_width: int
    mlp_copies: int  # tensors of that width which a layer keeps for the backward pass
    norm_copies: int  # an RMSNorm keeps its input and its result
    vocabulary: int
    output_layer: int  # weights
    is_packed: bool  # whether the trainers' fast path serves it
    is_plain: bool  # whether their blockwise softmax does
    has_flash: bool  # whether its attention does without a [heads, L, L] tensor
    has_exact_attention: bool  # whether that, and so its cache, is always in fp32

    def attention_size(self, size: int) -> int:
        return 4 if self.has_exact_attention else size

    def is_fused(self, size: int) -> bool:
        """In fp32 the trainers keep fused attention only for the families whose keys they can centre."""
        return self.has_flash and (self.is_plain or size == 2)


def open_config(name: str, trust_remote_code: bool = False) -> Any:
    """A folder, a config.json or a Hub id. The names in shapes.json need no connection."""
    from transformers import AutoConfig

    shapes = json.loads(Path(__file__).with_name("shapes.json").read_bytes())
    if name in shapes and not Path(name).exists():
        return AutoConfig.for_model(**shapes[name])
    return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def read_shape(name: str, flag: str, trust_remote_code: bool) -> Shape:
    import torch  # slow to import, and a wrong flag should not wait for that
    import transformers
    from transformers.pytorch_utils import Conv1D

    transformers.logging.set_verbosity_error()
    with explained(f"read the config of {name}", f"check {flag}"):
        config = open_config(name, trust_remote_code)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or flag == "--base_model"
        with torch.device("meta"):
            kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
            model = kind.from_config(config, trust_remote_code=trust_remote_code)
        trunk, text = model.base_model, config.get_text_config()
        width, heads, layers = text.hidden_size, text.num_attention_heads, text.num_hidden_layers
    linears = {
        f"{trunk.base_model_prefix}.{path}": tuple(module.weight.shape)[:: 1 if isinstance(module, Conv1D) else -1]
        for path, module in trunk.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
    }
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    if getattr(text, "multi_query", False):  # Falcon
        key_heads = text.num_kv_heads if text.new_decoder_architecture else 1
    is_plain = text.model_type in ("gpt2", "opt", "gpt_neox", "bloom", "falcon", "llama", "mistral", "qwen2", "qwen3")
    is_gated, is_relu = any("gate" in path for path in linears), getattr(text, "activation_function", "") == "relu"
    tables = (module for module in model.modules() if isinstance(module, torch.nn.Embedding))
    exact = {table.weight for table in tables if type(table) is not torch.nn.Embedding}
    if has_exact_attention := text.model_type == "gpt_neox":
        exact |= {layer.attention.query_key_value.weight for layer in trunk.layers}
    return Shape(
        trunk=trunk.num_parameters(),
        total=model.num_parameters(),
        exact=sum(weight.numel() for weight in model.parameters() if weight.ndim < 2 or weight in exact),
        small=sum(weight.numel() for weight in model.parameters() if weight.numel() <= KEPT_WHOLE),
        linears=linears,
        layers=layers,
        width=width,
        heads=heads,
        key_width=key_heads * (getattr(text, "head_dim", None) or width // heads),
        mlp_width=max(inputs for inputs, _ in linears.values()),
        mlp_copies=4 if is_gated else 1 if is_relu else 2,
        norm_copies=1 if any(isinstance(module, torch.nn.LayerNorm) for module in trunk.modules()) else 2,
        vocabulary=text.vocab_size,
        output_layer=model.get_input_embeddings().weight.numel(),
        is_packed=is_plain and model.is_backend_compatible() and not getattr(text, "sliding_window", None),
        is_plain=is_plain,
        has_flash=text.model_type not in ("bloom", "gptj", "gpt_neo"),
        has_exact_attention=has_exact_attention,
    )
