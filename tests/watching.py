"""Ways to see inside a run, for what it leaves in no file."""

import gc
import sys

import pytest
import torch
from support import dpo, ppo, rm, sft

# All are loaded now, or one that a test first imports would keep that test's replacement.
import lm_human_preference_details.methods.dpo
import lm_human_preference_details.methods.policy
import lm_human_preference_details.methods.reward
import lm_human_preference_details.methods.sft
from lm_human_preference_details.engine import products
from lm_human_preference_details.engine.sampling import Samples
from lm_human_preference_details.methods import rollouts

TRAINERS = [sft, rm, ppo, dpo]
with_dpo_too = pytest.mark.parametrize("script", TRAINERS, ids=[script.name for script in TRAINERS])


def own_flag(script, name):
    """A flag of the optimiser or the batch, as this trainer spells it."""
    return f"--ppo.{name}" if script is ppo else f"--{name}"


def replace_everywhere(monkeypatch, function, replacement):
    """In each module of the package that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith(lm_human_preference_details.__name__) and vars(module).get(function.__name__) is function:
            monkeypatch.setattr(module, function.__name__, replacement)


def spy_everywhere(monkeypatch, function):
    """The list that gathers (arguments, result) of its calls, from whichever module."""
    calls = []

    def recorded(*args, **kwargs):
        calls.append((args, function(*args, **kwargs)))
        return calls[-1][1]

    replace_everywhere(monkeypatch, function, recorded)
    return calls


def always_sample(monkeypatch, responses):
    """The policy's responses, whatever its weights."""

    def sample(_, prompts, *__):
        return Samples(responses.to(prompts.device), torch.zeros(responses.shape, device=prompts.device))

    monkeypatch.setattr(rollouts, "sample", sample)


def prefer_onednn(monkeypatch):
    """For a matrix of any size, on any processor."""
    monkeypatch.setattr(products, "PREFERS_ONEDNN", torch.backends.mkldnn.is_available())
    monkeypatch.setattr(products, "LARGE", 1)


def live_numbers(monkeypatch, owner, method, steps):
    """The list that gathers the size of all tensors, as a method whose first argument is a step meets these steps."""
    original, counts = getattr(owner, method), []

    def counted(self, step, *rest, **options):
        if step in steps:
            gc.collect()
            counts.append(sum(thing.numel() for thing in gc.get_objects() if type(thing) is torch.Tensor))
        original(self, step, *rest, **options)

    monkeypatch.setattr(owner, method, counted)
    return counts
