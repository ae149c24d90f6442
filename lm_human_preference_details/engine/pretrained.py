"""Opening a model's config and tokenizer, which are enough to check the flags, and later loading its weights."""

import contextlib
import copy
import functools
import json
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from transformers import PreTrainedConfig, PreTrainedModel

from ..settings.errors import explained, require, tell, warn_later
from ..settings.origins import flatten
from ..settings.records import Conventions, training_record
from ..text.basics import encode, is_hub_id
from ..text.chat import closing_text
from ..text.codec import Codec
from ..train_policy_accelerate import bos_ids, fuse_gelu, transformers_is_new, with_exact_attention
from .experts import without_router_outputs
from .files import weight_files
from .models import replace_weights

UNRELATED = "is no language model with the tokens of --base_model; give --reference_model the one that it came from"


def context_length(config: PreTrainedConfig) -> int:
    """Sparse attention picks some of a longer text's tokens, and picks others in a batch, so its budget counts too."""
    sizes = vars(text := config.get_text_config())
    limits = [sizes.get(name) for name in ("index_topk", "indexer_budget", "keep_window_size")]
    limits += [sizes.get("index_topk_blocks", 0) * sizes.get("index_block_size", 0)]
    limits += [getattr(text, "max_position_embeddings", None)]
    return min((limit for limit in limits if limit and limit > 0), default=sys.maxsize)


def as_we_run_it(model: PreTrainedModel) -> PreTrainedModel:
    return without_router_outputs(fuse_gelu(with_exact_attention(model)))


@dataclass(frozen=True)
class Pretrained:
    config: PreTrainedConfig
    codec: Codec
    trust_remote_code: bool = False

    @property
    def name(self) -> str:
        return self.config.name_or_path

    @property
    def is_classifier(self) -> bool:
        return "ForSequenceClassification" in str(self.config.architectures)

    @property
    def context(self) -> int:
        return context_length(self.config)

    def require_fit(self, length: int, what: str, fix: str) -> None:
        require(length <= self.context, f"{what} takes {length} tokens, but {self.name} allows {self.context}; {fix}")

    def length_limit(self, max_length: int | None) -> int:
        self.require_fit(max_length or 0, "--max_length", "lower it")
        return max_length or self.context

    def reads_ids_of(self, writer: "Pretrained") -> bool:
        """Whether every id that the writer can give means the same to this model."""
        is_shared = writer.codec.tokenizer.get_vocab().items() <= self.codec.tokenizer.get_vocab().items()
        return is_shared and writer.config.get_text_config().vocab_size <= self.config.get_text_config().vocab_size

    def build(self, auto_class: Any, **options: Any) -> Any:
        """With new weights, on the current device."""
        return auto_class.from_config(copy.deepcopy(self.config), trust_remote_code=self.trust_remote_code, **options)

    def load(self, auto_class: Any, dtype: torch.dtype = torch.float32, hollow: bool = False) -> PreTrainedModel:
        """On the CPU and in this dtype. Nothing is written to a `hollow` model's weights, so they take up no memory."""
        if hollow:
            with init_empty_weights():
                model = self.build(auto_class, dtype=dtype)
            replace_weights(model, lambda weight: torch.empty_like(weight, device="cpu"))
            model.tie_weights()
            return as_we_run_it(model)
        # A .bin file can give tensors, and run no code. Left on, kernels from the Hub would run unasked on a GPU, and
        # round the policy otherwise than its reference.
        safely = {"weights_only": True, "use_kernels": False, "trust_remote_code": self.trust_remote_code}
        with explained(f"load the weights of {self.name}", "check that it is a whole model of the right kind"):
            model, report = auto_class.from_pretrained(
                self.name, config=self.config, dtype=dtype, output_loading_info=True, **safely
            )
        require(
            not report["missing_keys"], f"{self.name} lacks {sorted(report['missing_keys'])[:3]}; use a whole model"
        )
        return as_we_run_it(model)


def trained_with_bos(name: str, config: PreTrainedConfig) -> bool:
    """Our models say so. One of ours that does not say was trained without; if it is an upload, it has our card."""
    if hasattr(config, "reads_bos"):
        return config.reads_bos
    folder, card = Path(name).resolve(), b""
    with contextlib.suppress(OSError):
        card = Path(transformers.utils.cached_file(name, "README.md")).read_bytes()
    record = training_record(folder.parent if folder.name == "ema" else folder)
    is_ours = hasattr(config, "reward_model") or "world_size" in record
    return not is_ours and b"with `lm_human_preference_details`" not in card


def set_dropout(config: PreTrainedConfig, rate: float) -> None:
    """A8: some families apply dropout as a function, so only the config can switch it off in train mode."""
    for key, value in flatten(config.to_dict()):
        *parts, key = key.split(".")
        part = functools.reduce(lambda outer, name: getattr(outer, name, None), parts, config)
        is_rate = re.search("dropout|pdrop|layerdrop", key) and type(value) in (int, float) and hasattr(part, key)
        if is_rate and value != (wanted := 0 if "layerdrop" in key else rate):
            with explained(f"set {key} of {config.name_or_path}", "pass --dropout None"):
                setattr(part, key, float(wanted))


def open_pretrained(
    name: str,
    flag: str,
    trust_remote_code: bool = False,
    chat_template: bool = True,
    dropout: float | None = 0,
    bos: bool = True,
) -> Pretrained:
    require(*transformers_is_new())
    if not is_hub_id(name):
        require(name and Path(name).is_dir(), f"there is no model folder {name}; check {flag}")
        require(weight_files(name), f"{name} has no weights; put its .safetensors or pytorch_model.bin files there")
        is_whole = Path(name, "config.json").exists() or not Path(name, "adapter_config.json").exists()
        require(is_whole, f"{name} holds only an adapter; give {flag} the merged model, which we save one folder up")
    with explained(f"open the model {name}", f"check {flag}; code that comes with a model needs --trust_remote_code"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    require(encode(tokenizer, "a"), f"{name} has no tokenizer; save one in the same folder")
    unused = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}  # text yields none
    needed = max({*tokenizer.get_vocab().values()} - unused | {tokenizer.eos_token_id or 0}) + 1
    size = getattr(config.get_text_config(), "vocab_size", needed)
    require(needed <= size, f"{name} has a tokenizer of {needed} ids but embeds {size}; save the model's own with it")
    if not chat_template:
        tokenizer.chat_template = None  # and so in the saved model, which makes the later stages do alike
    has_bos = bool(bos_ids(tokenizer))
    config.reads_bos = has_bos and bos and trained_with_bos(name, config)
    config.get_text_config().reads_bos = config.reads_bos  # some families train and save their text model alone
    if has_bos and not config.reads_bos:
        tokenizer.add_bos_token = False  # in the saved model too, so that its stock ids are those that it trained on
        if not tokenizer.chat_template:  # which has its own way
            warn_later(name, f"{name} is read without BOS, as it or this run began without; to have BOS, train anew")
    if dropout is not None:
        set_dropout(config, dropout)
    return Pretrained(config, Codec(tokenizer), trust_remote_code)


def open_base(args: Any, conventions: Conventions, stops: bool, keeps_head: bool = False) -> Pretrained:
    """A trainer's --base_model. `stops` is whether a response ends with a token of its own."""
    name, task = args.base_model, args.task
    base = open_pretrained(
        name, "--base_model", args.trust_remote_code, task.chat_template, args.dropout, conventions.bos
    )
    kept = {name: getattr(conventions, name) for name in ("in_context", "parts_transcripts", "reads_tools")}
    codec = replace(base.codec, **kept)
    base = with_task(replace(base, codec=codec), task, stops)
    is_apt = keeps_head or not base.is_classifier or args.goes_on()
    require(is_apt, f"{name} is a classifier, and writes no text; give --base_model a language model")
    if base.is_classifier and base.config.num_labels > 1:
        tell(f"{name} has {base.config.num_labels} outputs, so its trunk gets a new head.")
    return base


def with_task(model: Pretrained, task: Any, stops: bool) -> Pretrained:
    """Reading text as the task does."""
    tokenizer, flag = model.codec.tokenizer, "--task.chat_template_kwargs"
    with explained(f"read {flag}", """write JSON such as '{"enable_thinking": false}'"""):
        arguments = json.loads(task.chat_template_kwargs or "{}").items()
    for name, value in arguments:  # as defaults in the template itself, so that a saved model has them in stock use
        template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        is_known = name.isidentifier() and name in re.findall(r"\w+", template)
        require(is_known, f"{model.name} has no chat template that reads `{name}`; check {flag}")
        default = f"{{% set {name} = {name} if {name} is defined and {name} is not none else {value!a} %}}\n"
        tokenizer.chat_template = template if template.startswith(default) else default + template
    codec = replace(model.codec, trusts_text=task.trust_special_tokens, added_tokens=task.added_tokens)
    if stops:
        codec = replace(codec, ends=find_ends(model.config, codec))
    return replace(model, codec=codec)


def generation_config(config: PreTrainedConfig) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(config.name_or_path)
    except OSError:  # as stock loading does
        return transformers.GenerationConfig.from_model_config(config)


def find_ends(config: PreTrainedConfig, codec: Codec) -> tuple[int, ...]:
    """Where stock's `generate` stops. If no finished response would stop it, then also at the token that closes one."""
    if not codec.in_context:
        return (codec.eos,)
    with explained(f"read the generation config of {config.name_or_path}", "mend its generation_config.json"):
        listed = generation_config(config).eos_token_id
    ends = [] if listed is None else np.atleast_1d(listed).tolist()
    closing = codec.seamed_ids(closing_text(codec)) if codec.has_template else []
    marks = [token for token in closing if codec.marks.get(codec.decode([token]))] or [codec.eos]
    if not set(marks) & set(ends):
        found = f"stock `generate` runs past {codec.decode(marks[:1])}, which closes a response"
        warn_later(found, f"{found} of {config.name_or_path}; this run stops there, and so will a model that it saves")
        ends += marks[:1]
    return tuple(ends)
