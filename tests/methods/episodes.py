"""Ways to fix what a policy samples, to change a model as it loads, and to see what a run's loss is given."""

from typing import NamedTuple

import torch
from support import spy

from lm_human_preference_details.engine.pretrained import Pretrained
from lm_human_preference_details.engine.sampling import Samples
from lm_human_preference_details.methods import policy, rollouts
from lm_human_preference_details.train_policy_accelerate import Rollout


class MicroBatch(NamedTuple):
    rollout: Rollout
    advantages: torch.Tensor
    returns: torch.Tensor
    stats: dict[str, torch.Tensor]


def record_micro_batches(monkeypatch):
    """A function that gives those that the policy has learnt from. The logs keep only their means."""
    calls = spy(monkeypatch, policy, "ppo_loss")
    return lambda: [MicroBatch(*given[1:4], stats) for given, (_, stats) in calls]


def ratios_of(micro_batches):
    return torch.cat([batch.stats["ratios"] for batch in micro_batches])


def always_sample(monkeypatch, responses):
    monkeypatch.setattr(rollouts, "sample", lambda *_: Samples(responses, torch.zeros(responses.shape)))


def change_on_load(monkeypatch, change):
    """`change(lm)` acts on each language model that a run loads."""
    original = Pretrained.load

    def load(*given):
        model = original(*given)
        if model.can_generate():
            change(model)
        return model

    monkeypatch.setattr(Pretrained, "load", load)


def record_loads(monkeypatch):
    """A function that gives the name of each model whose weights have been loaded."""
    calls = spy(monkeypatch, Pretrained, "load")
    return lambda: [source.name for (source, *_), _ in calls]
