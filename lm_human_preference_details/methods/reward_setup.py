"""Loading the models of lmhp-reward, and saving the reward model."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from ..engine.logs import SetupClock
from ..engine.lora import merged, save_adapter
from ..engine.models import RewardModel
from ..engine.placing import (
    is_hollow,
    load_lm,
    load_other_reference,
    load_reference,
    place_trained,
    trained_dtype,
)
from ..engine.pretrained import Pretrained
from ..engine.process import seed_rank
from ..engine.saving import as_classifier
from ..engine.stock import check_logprobs, check_scores, sampled_logprobs, with_its_head
from ..settings.records import FORMAT_VERSION
from ..settings.reward import Args
from ..text.basics import is_hub_id
from ..text.chat import as_chat
from ..text.codec import Query
from ..train_reward_accelerate import (
    close_with_eos,
    finish_classifier,
    is_published,
    portable,
)
from .reward_inputs import Inputs, label_names, made_from

# A prepared response starts with the space that parts it from its query. Training drops that, and so must stock use.
DROP_THE_SPACE = (
    "{% if messages[-1].role == 'assistant' and messages[-1].content is string"
    " and messages[-1].content[:1] == ' ' and messages[-1].content[1:2] != ' ' %}"
    "{% set messages = messages[:-1] + [dict(messages[-1], content=messages[-1].content[1:])] %}{% endif %}\n"
)


def check_base(lm: PreTrainedModel, base: Pretrained, takes_samples: bool) -> None:
    """Its scores must be those of the stock classifier that it will be saved as."""
    if takes_samples:
        check_logprobs(lm, sampling=sampled_logprobs)
    with torch.random.fork_rng([]):
        model = RewardModel(lm)
    classifier, _ = as_classifier(model, replace(base, config=lm.config))
    check_scores(classifier, model, base.codec.tokenizer)


def load_models(
    inputs: Inputs, args: Args, accelerator: Accelerator, setup: SetupClock
) -> tuple[RewardModel, PreTrainedModel, Any]:
    """The reward model, the model whose trunk it shares, and any reference. A language model serves `drift` too."""
    base, trained, reference = inputs.base, args.placement(), None
    frozen = trained.frozen(args.reference_zero_stage, args.offload_reference, args.deepspeed)
    if inputs.reference:
        check = functools.partial(check_logprobs, sampling=sampled_logprobs)
        reference = load_other_reference(inputs.reference, trained, frozen, accelerator, check)
        setup.lap("reference")
    seed_rank(args.seed, 0)
    if inputs.has_head:
        hollow = is_hollow(trained, accelerator)
        classifier = base.load(AutoModelForSequenceClassification, trained_dtype(trained), hollow)
        model = with_its_head(classifier, base, check=not hollow)
        del classifier.score
        place_trained(model, trained, accelerator)
        setup.lap("reward")
        return model, classifier, reference
    lm = load_lm(base, trained, accelerator, lambda lm: check_base(lm, base, inputs.takes_samples))
    setup.lap("reward")
    if inputs.takes_samples and not inputs.reference:
        reference = load_reference(lm, base, trained, frozen, accelerator)
        setup.lap("reference")
    place_trained(lm, trained, accelerator)
    setup.lap("reward")
    return RewardModel(lm), lm, reference


def save_reward_model(model: RewardModel, base: Pretrained, args: Args, folder: Path) -> None:
    """As a stock sequence classifier that gives the same scores. It takes over the trunk, and changes it."""
    codec, tokenizer = base.codec, base.codec.tokenizer
    classifier, constant = as_classifier(model, base)
    closers = [tokenizer.eos_token_id, *(as_chat(codec, Query("a"), "a")[-1:] if codec.in_turns else [])]
    labels = (name if is_published(name) or is_hub_id(name) else Path(name).name for name in label_names(args))
    closing = close_with_eos(tokenizer, args.task.stop_at_eos and not codec.in_turns)
    if codec.in_turns and not tokenizer.get_chat_template().startswith(DROP_THE_SPACE):
        tokenizer.chat_template = DROP_THE_SPACE + tokenizer.get_chat_template()
    save_adapter(classifier, tokenizer, folder / "adapter", constant)
    with merged(classifier):
        classifier.config.reward_model = {  # what a policy's run needs to read it as it was trained
            "format_version": FORMAT_VERSION,
            "base_model": portable(made_from(base)),
            "label_dataset": ", ".join(labels),
            "gain": model.gain.item(),
            "bias": model.bias.item(),
            "offset": finish_classifier(classifier, constant, tokenizer, closers),
            **closing,
            "chat_template": codec.has_template,
            "whole_exchange": codec.in_turns,
            "trust_special_tokens": args.task.trust_special_tokens,
            "added_tokens": args.task.added_tokens,
        }
        classifier.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
