"""The scripts' reward model and policy, on the engine's faster passes. Ids are on the host, and padded anywhere."""

from collections.abc import Callable
from operator import call

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import train_policy_accelerate as script
from ..train_policy_accelerate import PAD
from .logprobs import before_each_slot, read_responses
from .packing import hidden_states


class RewardModel(script.RewardModel):
    def forward(self, ids: Tensor, columns: Tensor | None = None) -> Tensor:
        """B8: the score at the last real token, [B, L] -> [B]. Or the outputs in some `columns`, [B, K] -> [B, K]."""
        if columns is not None:
            return self.from_hidden(hidden_states(self.trunk, ids, columns))
        last = (ids != PAD).cumsum(1).argmax(1, keepdim=True)  # the count of real tokens first peaks at the last
        return self.from_hidden(hidden_states(self.trunk, ids, last))[:, 0]


class Policy(script.Policy):
    def __init__(self, lm: PreTrainedModel, critic: RewardModel | None = None) -> None:
        super().__init__(lm, critic)
        self.run_critic: Callable[..., Tensor] = call  # under DeepSpeed, in an engine of its own

    def forward(self, prompts: Tensor, responses: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """[B, Q], [B, T] -> log-probs, entropies and values, each [B, T]."""
        logprobs, entropy, hidden = read_responses(self.lm, prompts, responses, temperature)
        if self.critic is None:  # A7: the value head reads what the vocabulary layer reads
            return logprobs, entropy, self.value_head(hidden)
        return logprobs, entropy, self.run_critic(self.critic, *before_each_slot(prompts, responses))


class BarePolicy(nn.Module):
    """A policy whose values are all 0."""

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__()
        self.lm, self.critic = lm, None

    def forward(self, prompts: Tensor, responses: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        logprobs, entropy, _ = read_responses(self.lm, prompts, responses, temperature)
        return logprobs, entropy, torch.zeros_like(logprobs)


def replace_weights(model: nn.Module, make: Callable[..., Tensor]) -> None:
    """With new parameters, which are tied where the old ones were."""
    new = {weight: nn.Parameter(make(weight), weight.requires_grad) for weight in model.parameters()}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, new[weight])
