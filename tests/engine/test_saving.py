"""Saved models: they open in stock transformers, and never cost the user an earlier one."""

import copy
import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from support import call, close, last_learner, load_reward_model, ppo, rm, run, snapshot
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline
from watching import own_flag, with_dpo_too

from lm_human_preference_details.engine.saving import saving
from lm_human_preference_details.methods import reward
from lm_human_preference_details.methods.reward_setup import save_reward_model
from lm_human_preference_details.settings.errors import InputError
from lm_human_preference_details.settings.policy import Rewards
from lm_human_preference_details.train_policy_accelerate import left_pad, model_inputs


def test_the_policy_opens_in_a_stock_pipeline(monkeypatch):
    learner = last_learner(monkeypatch)
    run(ppo, "--save_path policy")
    policy, generator = learner().model, pipeline("text-generation", "policy", device="cpu")
    assert len(generator("the film", max_new_tokens=5, min_new_tokens=5)[0]["generated_text"]) > len("the film")
    ids = torch.arange(5)[None]
    close(generator.model(ids).logits, policy.lm(ids).logits)
    close(load_file("policy/value_head/value_head.safetensors")["weight"], policy.value_head.weight)


@pytest.mark.parametrize("flags", ["", "--lora_rank 2 --dtype bf16"])
@with_dpo_too
def test_a_plain_run_does_not_depend_on_deepspeed(monkeypatch, script, flags):
    """It is installed, but nothing can be imported from it."""
    monkeypatch.setitem(sys.modules, "deepspeed", SimpleNamespace(__spec__=ModuleSpec("deepspeed", None)))
    run(script, f"{flags} --save_path out --checkpoint_every 1")
    assert load_file("out/model.safetensors")


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_reward_model_scores_alike_in_a_stock_classifier(family, side, monkeypatch):
    trained = []

    def keep_and_save(model, *rest):
        torch.nn.init.constant_(model.head.bias, 0.5)  # only scalar labels move it from 0
        trained.append(copy.deepcopy(model))
        save_reward_model(model, *rest)

    monkeypatch.setattr(reward, "save_reward_model", keep_and_save)
    run(rm, f"--base_model {family} --lr 1e-3 --save_path saved")
    classifier, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained("saved"),
        AutoTokenizer.from_pretrained("saved"),
    )
    texts = ["the film was very good", "bad", "the plot" + tokenizer.eos_token]
    ids = left_pad(tokenizer(texts).input_ids, "cpu")
    expected, offset = trained[0](ids), classifier.config.reward_model["offset"]
    batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    if side == "left":
        batch["position_ids"] = model_inputs(ids)["position_ids"]
    close(classifier(**batch).logits[:, 0] + offset, expected)
    close(load_reward_model("saved")(ids), expected)
    assert (offset != 0) == (family in ("llama", "qwen2"))  # they have no bias to hold it


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [("--save_path=x/reward.pt", "x/reward.pt"), ("", Rewards.trained_model)],
    ids=["a .pt name", "the defaults"],
)
def test_the_stages_chain(saved, loaded):
    call(rm, saved)
    call(ppo, f"--rewards.trained_model={loaded}")
    assert json.loads(Path("models/policy/training.json").read_text())["rewards"]["trained_model"] == loaded


@with_dpo_too
def test_a_result_is_replaced_only_on_request(script, refused):
    run(script, "--save_path out/model")
    before = snapshot("out")
    refused(script, "--save_path out/model", "out/model already exists")
    run(script, "--save_path out/model --seed 2 --overwrite")
    assert snapshot("out").keys() == before.keys()
    assert snapshot("out") != before


def test_a_failed_save_leaves_the_old_model():
    before = snapshot("reward")
    with pytest.raises(InputError, match="make room"), saving("reward", True, {"id": "a run"}) as draft:
        (draft / "config.json").write_text("half")
        raise OSError("disk full")
    assert not draft.exists()
    assert snapshot("reward") == before


def test_a_result_that_appears_during_training_is_kept_beside_the_new_one():
    before = snapshot("reward")
    with pytest.raises(InputError, match="it is whole in"), saving("reward", False, {"id": "a run"}) as draft:
        pass
    assert snapshot("reward") == before
    assert (draft / "training.json").exists()


@with_dpo_too
def test_a_run_that_diverges_saves_nothing(script, capsys):
    with pytest.raises(SystemExit):
        run(script, f"{own_flag(script, 'lr')} 1e30 --save_path out")
    assert "nothing is saved" in capsys.readouterr().err
    assert not Path("out").exists()
