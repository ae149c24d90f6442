"""Adapters: what trains, what is held, and what is saved."""

import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification
from safetensors.torch import load_file, save_file
from support import (
    all_trainers,
    call,
    close,
    last_learner,
    load_lm,
    load_reward_model,
    ppo,
    random_ids,
    rm,
    run,
    series,
    sft,
    spy,
    weights_of,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from lm_human_preference_details.engine.logprobs import vocabulary_logprobs
from lm_human_preference_details.engine.lora import adapter_layers
from lm_human_preference_details.engine.models import Policy
from lm_human_preference_details.engine.pretrained import Pretrained
from lm_human_preference_details.engine.sampling import sample
from lm_human_preference_details.methods import normalizing, reward
from lm_human_preference_details.methods.reward_setup import save_reward_model
from lm_human_preference_details.train_policy_accelerate import Rollout, pick

LORA = "--lora_rank 2 --lora_lr 0.03"
PROBE = torch.tensor([[5, 60, 7, 280]])


def moved(start, saved):
    before, after = weights_of(start), weights_of(saved)
    return {
        name for name in before if name in after and not torch.equal(before[name], after[name][: len(before[name])])
    }


def layers(*kinds):
    return {f"transformer.h.{layer}.{kind}.weight" for layer in (0, 1) for kind in kinds}


@all_trainers
def test_only_the_targets_move_unless_the_rest_trains(script):
    flags = f"{LORA} --lora_targets c_attn,mlp.c_fc"
    call(script, f"{flags} --save_path only")
    call(script, f"{flags} --save_path rest --lora_train_rest")
    folded = {"transformer.ln_f.bias"} if script is rm else set()
    assert moved("base", "only") == layers("attn.c_attn", "mlp.c_fc") | folded
    assert moved("base", "rest") == weights_of("base").keys()
    for folder in ("only", "rest"):  # W itself is frozen either way, so the whole change has the adapter's rank
        name = "transformer.h.0.attn.c_attn.weight"
        assert torch.linalg.matrix_rank(weights_of(folder)[name] - weights_of("base")[name], atol=1e-5) == 2


@pytest.mark.parametrize(("flags", "scale"), [("", 1 / 2), ("--lora_alpha 6", 3)])
def test_an_adapter_adds_its_product_over_the_rank(flags, scale):
    call(sft, f"{LORA} {flags} --save_path out")
    name, adapter = "transformer.h.1.mlp.c_fc", load_file("out/adapter/adapter_model.safetensors")
    a, b = (adapter[f"base_model.model.{name}.lora_{part}.weight"] for part in "AB")
    assert b.any()
    close(weights_of("out")[f"{name}.weight"], weights_of("base")[f"{name}.weight"] + scale * (b @ a).T, 1e-6)


def test_each_part_has_its_own_rate(monkeypatch):
    """Adam's first step moves each weight by its rate."""
    learner = last_learner(monkeypatch)
    rates = "--ppo.lr 1e-3 --lora_lr 2e-3 --critic.lr 3e-3 --critic.lora_lr 4e-3"
    one_step = "--ppo.total_episodes 16 --ppo.noptepochs 1 --ppo.eps 1e-12"
    (row,) = run(ppo, f"--lora_rank 2 --lora_train_rest --critic.separate {rates} {one_step}").metrics
    policy, steps = learner().model, []
    for trunk, start in ((policy.lm.base_model, "base"), (policy.critic.trunk, "reward")):
        steps.append((trunk.ln_f.weight.cpu() - weights_of(start)["transformer.ln_f.weight"]).abs().max().item())
        steps.append(trunk.h[0].mlp.c_fc.lora_B["default"].weight.abs().max().item())
    logged = [row[f"ppo/{name}"] for name in ("lr", "lora_lr", "critic_lr", "critic_lora_lr")]
    close([steps, logged], [[1e-3, 2e-3, 3e-3, 4e-3]] * 2, 1e-6)


@pytest.mark.parametrize(
    ("flags", "ranks", "critic_moves"),
    [
        ("--critic.lora_rank 3 --critic.lora_targets c_fc", [set(), {3}], layers("mlp.c_fc")),
        (f"{LORA} --critic.lora_rank 0", [{2}, set()], None),
        (f"{LORA} --critic.lora_train_rest True", [{2}, {2}], None),
    ],
)
def test_the_critic_has_settings_of_its_own(monkeypatch, flags, ranks, critic_moves):
    learner = last_learner(monkeypatch)
    call(ppo, f"--critic.separate {flags} --save_path out")
    parts = learner().model.lm, learner().model.critic
    assert [{layer.r["default"] for layer in adapter_layers(part).values()} for part in parts] == ranks
    assert moved("reward", "out/critic") - {"score.weight"} == (critic_moves or weights_of("base").keys())


@pytest.mark.parametrize(
    ("script", "flags", "loads"),
    [
        (rm, "", 1),
        (rm, "--lora_train_rest", 2),
        (ppo, "", 2),
        (ppo, "--critic.separate", 2),
        (ppo, "--lora_train_rest", 3),
    ],
)
def test_no_frozen_copy_of_an_adapted_model_is_held(monkeypatch, script, flags, loads):
    loaded = spy(monkeypatch, Pretrained, "load")
    result = run(script, f"{LORA} {flags} --dtype bf16")
    assert len(loaded) == loads
    assert result.metrics[-1]["train/kl" if script is rm else "objective/kl"] != 0
    trunk = loaded[0][1].base_model
    assert trunk.h[0].mlp.c_fc.weight.dtype == torch.bfloat16
    assert {weight.dtype for weight in trunk.parameters() if weight.requires_grad} == {torch.float32}


def test_with_adapters_off_the_models_are_the_reference_and_the_reward(family, rollouts):
    call(rm, f"--base_model {family} --save_path scorer")
    run(ppo, f"{LORA} --base_model {family} --rewards.trained_model scorer --critic.separate")
    last = Rollout(*(tensor.cpu() for tensor in rollouts()[-1]))
    original = pick(vocabulary_logprobs(load_lm(family), last.prompts, last.responses, 0.7), last.responses)
    assert last.kl.abs().max() > 0.01
    close(last.logprobs - last.kl, original)
    close(last.scores, load_reward_model("scorer")(torch.cat([last.prompts, last.responses], dim=1)))


def test_the_reward_model_is_normalised_on_the_references_samples(monkeypatch):
    seen = []

    def probe_and_sample(lm, *rest):
        seen.append(lm(PROBE).logits)
        return sample(lm, *rest)

    monkeypatch.setattr(normalizing, "sample", probe_and_sample)
    run(rm, f"{LORA} --print_sample_output_freq 0")
    close(torch.stack(seen), load_lm()(PROBE).logits.expand(2, -1, -1, -1))


@pytest.mark.parametrize("flags", ["", LORA, f"{LORA} --lora_train_rest"], ids=["plain", "adapters", "and the rest"])
def test_scores_survive_a_save_with_their_head(family, monkeypatch, flags):
    scores = []

    def score_and_save(model, *rest):
        scores.append(model(PROBE))
        save_reward_model(model, *rest)

    monkeypatch.setattr(reward, "save_reward_model", score_and_save)
    call(rm, f"--base_model {family} --lr 1e-2 {flags} --save_path out")
    close(load_reward_model("out")(PROBE), scores[0])
    assert Path("out/adapter").exists() == bool(flags)
    if flags:
        close(adapted_score("out/adapter"), scores[0])


def adapted_score(folder):
    model = AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    return model(PROBE).logits[0] + json.loads(Path(folder, "offset.json").read_text())["offset"]


@pytest.mark.parametrize("flags", ["", LORA, f"{LORA} --lora_train_rest"], ids=["plain", "adapters", "and the rest"])
@pytest.mark.parametrize("critic", ["", "--critic.separate"], ids=["head", "separate"])
def test_logprobs_and_values_survive_a_save(monkeypatch, flags, critic):
    learner, batch = last_learner(monkeypatch), (random_ids([3, 5]), random_ids([4, 4]), 1)
    call(ppo, f"{flags} {critic} --save_path out")
    trained = learner().model
    models = {"out": load_lm("out")}
    if flags:
        models["out/adapter"] = AutoPeftModelForCausalLM.from_pretrained("out/adapter").merge_and_unload()
    for folder, lm in models.items():
        policy = Policy(lm, load_reward_model("out/critic") if critic else None)
        if not critic:
            policy.value_head.load_state_dict(load_file(f"{folder}/value_head/value_head.safetensors"))
        close(torch.stack(policy(*batch)), torch.stack(trained(*batch)))
    if flags and critic:
        close(adapted_score("out/critic/adapter"), trained.critic(PROBE))


def test_a_change_too_small_for_bf16_survives_the_merge():
    call(sft, "--lora_rank 2 --lora_lr 1e-5 --dtype bf16 --save_path out")
    name = "transformer.h.0.mlp.c_fc.weight"
    change = weights_of("out")[name] - weights_of("base")[name].bfloat16()
    assert change.abs().max() < 1e-5 and (change != 0).float().mean() > 0.9


def test_a_missing_head_is_an_error(refused):
    call(rm, f"{LORA} --save_path out")
    refused(
        ppo, "--rewards.trained_model out/adapter", "holds only an adapter; give --rewards.trained_model the merged"
    )
    save_file({name: w for name, w in weights_of("out").items() if name != "score.weight"}, "out/model.safetensors")
    refused(ppo, "--rewards.trained_model out", "lacks ['score.weight']")


def test_a_model_with_adapters_and_an_average_may_be_overwritten():
    call(ppo, f"{LORA} --ema_decay 0.5 --save_path out")
    call(ppo, "--save_path out --overwrite")
    assert [path.name for path in Path("out").iterdir() if path.is_dir()] == ["value_head"]


@all_trainers
@pytest.mark.parametrize("targets", ["decoder.layers.", "c_attn,q_proj", "lm_head"])
def test_a_target_that_matches_nothing_is_an_error_before_loading(monkeypatch, refused, script, targets):
    monkeypatch.setattr(Pretrained, "load", None)
    refused(
        script, f"--lora_rank 2 --lora_targets {targets}", "is in no layer of base; give any of c_attn, c_proj, c_fc"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora_rank -1", "--lora_rank is -1"),
        ("--lora_lr 1", "give a --lora_rank too"),
        ("--lora_train_rest", "give a --lora_rank too"),
        ("--critic.lora_rank 2", "add --critic.separate"),
        ("--critic.separate --critic.lora_targets c_fc", "give a --critic.lora_rank too"),
        ("--critic.separate --critic.lora_rank 2 --critic.lora_targets x", "'x' is in no layer of reward"),
    ],
)
def test_flags_that_could_do_nothing_are_refused(refused, flags, message):
    refused(ppo, flags, message)


def test_a_given_rate_is_the_adapters_if_they_have_none_and_nothing_else_trains():
    rates = [series(run(sft, f"{flags} --scheduler constant"), "train/lr") for flags in ("--lora_rank 2", LORA)]
    assert rates == [[0.01] * 3, [0.03] * 3]


@pytest.mark.parametrize("script", [sft, rm], ids=["sft", "reward"])
def test_an_adapter_with_the_rest_opens_whole_in_transformers_too(family, script):
    call(script, f"--base_model {family} {LORA} --lora_train_rest --lr 1e-2 --save_path out")
    if script is sft:
        close(*(AutoModelForCausalLM.from_pretrained(name)(PROBE).logits for name in ("out/adapter", "out")))
    else:
        adapted = AutoModelForSequenceClassification.from_pretrained("out/adapter", num_labels=1)
        offset = json.loads(Path("out/adapter/offset.json").read_text())["offset"]
        close(adapted(PROBE).logits[0] + offset, load_reward_model("out")(PROBE))
