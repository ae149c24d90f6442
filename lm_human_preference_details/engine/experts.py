"""The loss that keeps a mixture's experts equally busy, where its config asks for one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

COEFFICIENTS = "router_aux_loss_coef", "aux_loss_coef"  # as the families name its weight


def asks_for_it(model: Any) -> bool:
    """Of a whole language model. Stock's classifiers add no such loss."""
    is_whole = isinstance(model, PreTrainedModel) and model.can_generate()
    return is_whole and bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def set_router_outputs(model: nn.Module, is_on: bool) -> Any:
    """For each of its passes, until the hook that this returns is removed."""
    return model.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"output_router_logits": is_on}), with_kwargs=True
    )


def without_router_outputs(model: PreTrainedModel) -> PreTrainedModel:
    """Stock would work the loss out in every pass, and fails to where there is a cache."""
    if asks_for_it(model):
        set_router_outputs(model, False)
    return model


@contextlib.contextmanager
def router_losses(models: list[Any]) -> Iterator[list[Tensor]]:
    """Gathers stock's term from each pass of these models, with its weight."""
    losses: list[Tensor] = []

    def gather(model: Any, _: Any, output: Any) -> None:
        owners = model, model.config.get_text_config()
        weights = [getattr(owner, name) for owner in owners for name in COEFFICIENTS if hasattr(owner, name)]
        if weights and torch.is_tensor(getattr(output, "aux_loss", None)):
            losses.append(weights[0] * output.aux_loss)

    with contextlib.ExitStack() as hooks:
        for model in models:
            hooks.enter_context(set_router_outputs(model, True))
            hooks.enter_context(model.register_forward_hook(gather))
        yield losses
