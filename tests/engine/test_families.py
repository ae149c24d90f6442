"""A model trains as stock transformers runs it, or the run says what differs before it trains."""

import pytest
import torch
from accelerate import Accelerator
from launching import in_full
from support import all_trainers, call, dpo, edit_json, load_lm, open_model, ppo, rm, run, sft
from watching import replace_everywhere

from benchmark.checks import families
from lm_human_preference_details.engine.packing import hidden_states
from lm_human_preference_details.engine.placing import make_trainable
from lm_human_preference_details.methods.policy_models import check_policy
from lm_human_preference_details.settings.common import Placement
from lm_human_preference_details.train_policy_accelerate import model_inputs

OWN_HEAD = {ppo: "--rewards.trained_model=", rm: "", sft: f"--lr {sft.parse_args([]).lr}"}


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "mixtral", "mamba", "jamba", "lfm2", "axk2", "mpt"])
def test_a_family_trains_saves_and_equals_stock(name):
    results = families.try_family(name)
    no_classifier = "refused: transformers has no classifier for it"
    assert results == {
        "SFT": "equal",
        "Reward": no_classifier if name in ("mamba", "lfm2") else "equal",
        "PPO": "equal",
    }


@pytest.mark.parametrize("script", [sft, ppo], ids=["sft", "policy"])
@pytest.mark.parametrize("name", ["recurrent_gemma", "rwkv", "bart"])
def test_a_family_that_padding_shifts_is_refused(name, script, refused):
    families.save_tiny(name, "odd")
    refused(script, f"--base_model odd {OWN_HEAD[script]}", f"odd ({name})")


def test_a_text_past_the_budget_of_sparse_attention_is_refused(refused):
    families.save_tiny("deepseek_v32", "sparse", index_topk=12)
    refused(ppo, f"--base_model sparse {OWN_HEAD[ppo]}", "takes 14 tokens, but sparse allows 12")


@all_trainers
@pytest.mark.parametrize("flags", ["", "--lora_rank 2 --dtype bf16"])
def test_a_path_that_reads_the_pads_is_caught_at_start_up(script, flags, monkeypatch, refused):
    replace_everywhere(monkeypatch, model_inputs, lambda ids, *rest: model_inputs(ids.clamp(min=0), *rest))
    replace_everywhere(monkeypatch, hidden_states, lambda lm, ids, *rest: hidden_states(lm, ids.clamp(min=0), *rest))
    refused(script, f"{flags} {OWN_HEAD[script]}", "from what stock gives each row alone")


def test_the_check_draws_no_random_number_and_changes_no_weight():
    lm = load_lm(dtype=torch.bfloat16)
    before, state = {name: weight.clone() for name, weight in lm.state_dict().items()}, torch.get_rng_state()
    check_policy(lm)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(lm.state_dict(), before, atol=0, rtol=0)


@in_full("script", [rm, ppo], quick=[ppo])  # which runs the other first
@pytest.mark.parametrize("flags", ["", "--lora_rank 2 --gradient_checkpointing"])
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_a_model_with_a_text_config_gives_a_critic_and_adapters(name, flags, script):
    families.save_tiny(name, "nested")
    run(rm, f"--base_model nested --task.query_length 30 --save_path scorer {flags}")
    if script is ppo:
        run(ppo, f"--base_model nested --rewards.trained_model scorer --critic.separate --save_path policy {flags}")
    assert families.gap_from_stock("Reward", "scorer" if script is rm else "policy/critic") < 1e-3


def test_dropout_in_a_text_config_is_off_and_an_image_encoder_does_not_train():
    families.save_tiny("gemma3", "nested")
    text = open_model("nested").config.text_config.to_dict()
    edit_json("nested/config.json", text_config=text | {"attention_dropout": 0.5})
    assert open_model("nested").config.text_config.attention_dropout == 0
    make_trainable(lm := load_lm("nested"), Placement(), Accelerator())
    assert {"language_model" in name for name, weight in lm.named_parameters() if weight.requires_grad} == {True}


@pytest.mark.parametrize(
    ("script", "flags"), [(sft, ""), (ppo, "--task.stop_at_eos"), (dpo, "")], ids=["sft", "policy", "dpo"]
)
def test_a_model_that_could_not_be_saved_is_refused_before_training(script, flags, refused):
    edit_json("base/generation_config.json", temperature=0.5, do_sample=False)
    call(script, f"--save_path saved {flags}")  # stock saves it only as it came
    edit_json("base/generation_config.json", eos_token_id=5)
    refused(script, f"--dry_run {flags}", "cannot save a model made from base")


@pytest.mark.parametrize("name", ["phimoe", "gemma3"])
def test_adapters_in_half_precision_train_and_merge(name, monkeypatch):
    monkeypatch.setattr(families, "COMMON", f"{families.COMMON} --lora_rank 2 --dtype bf16")
    assert set(families.try_family(name).values()) == {"equal"}
