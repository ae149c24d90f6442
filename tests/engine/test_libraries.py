"""What we need of other libraries, where they would fail in silence."""

import pytest
import torch
from accelerate import Accelerator
from support import dpo, ppo, ppo_script, report, rm, rm_script, run, sft

from lm_human_preference_details.engine.learner import Learner


@pytest.mark.parametrize("script", [ppo_script, rm_script, sft, rm, ppo, dpo, report])
def test_an_old_transformers_is_named(monkeypatch, refused, script):
    monkeypatch.setattr(ppo_script.transformers, "__version__", "5.17.0")
    refused(script, "", "transformers 5.17.0 is too old")


def test_ddp_is_given_no_device_to_move_the_ids_to(monkeypatch):
    """accelerate is told that it has several GPUs, for as long as it wraps the model."""
    prepare, wrapped = Learner.prepare, []

    def with_gpus(learner, groups):
        with monkeypatch.context() as patch:
            patch.setattr(Accelerator, "multi_device", True)
            patch.setattr(torch.nn.parallel, "DistributedDataParallel", lambda lm, **how: wrapped.append(how) or lm)
            prepare(learner, groups)

    monkeypatch.setattr(Learner, "prepare", with_gpus)
    run(sft)
    assert [how["device_ids"] for how in wrapped] == [None]
