"""--load_in_4bit, with the real bitsandbytes. `TEST_DEVICE=cuda` runs these on a GPU."""

import copy
import importlib.util
import subprocess
import sys

import pytest
import torch
from launching import assert_same_weights, in_full
from support import (
    DEVICE,
    call,
    close,
    command_line,
    commands,
    last_learner,
    load_reward_model,
    ppo,
    rm,
    run,
    save_model,
    series,
    sft,
    stop_after,
    weights_of,
)
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Conv1D
from watching import with_dpo_too

from lm_human_preference_details.engine.quantising import FourBit, import_bitsandbytes

bitsandbytes = import_bitsandbytes() or pytest.skip("bitsandbytes is an extra", allow_module_level=True)
FOUR = "--load_in_4bit --lora_alpha 16 --lora_lr 1e-2"


@pytest.fixture(autouse=True)
def wide_enough(workspace):
    """As in real models, a row of a matrix is a whole number of blocks."""
    save_model("base", hidden_size=64)


@pytest.mark.parametrize("make", [lambda: torch.nn.Linear(64, 128), lambda: Conv1D(128, 64)], ids=["linear", "conv1d"])
def test_a_layer_is_the_plain_one_with_each_weight_at_the_nearest_of_16_values(make):
    layer, hidden = make().to(DEVICE), torch.randn(3, 5, 64, device=DEVICE, requires_grad=True)
    torch.nn.init.normal_(layer.bias)
    ours, naive = FourBit(layer, torch.device(DEVICE)).eval(), copy.deepcopy(layer)
    rows = naive.weight.data.T if isinstance(layer, Conv1D) else naive.weight.data
    values = rows.abs().amax(1, keepdim=True) * bitsandbytes.functional.get_4bit_type("nf4", DEVICE)  # [rows, 16]
    rows.copy_(values.gather(1, (rows[..., None] - values[:, None]).abs().argmin(2)))
    with torch.no_grad():  # bitsandbytes' own layer can learn nothing after such a pass
        close(ours(hidden), naive(hidden))
    close(*(torch.autograd.grad(one(hidden).square().sum(), hidden)[0] for one in (ours, naive)))
    close(ours.as_plain().weight, naive.weight, 1e-6)


@with_dpo_too
@pytest.mark.parametrize("flags", ["", "--dtype bf16 --gradient_checkpointing"])
def test_each_trainer_trains_adapters_on_4_bits(monkeypatch, script, flags):
    learner = last_learner(monkeypatch)
    run(script, f"{FOUR} {flags} {'--rewards.trained_model=' * (script is ppo)}")
    weights = dict(learner().model.named_parameters())
    codes = [weight for name, weight in weights.items() if name.endswith("codes")]
    assert sum(weight.numel() for weight in codes) == 2 * 12 * 64**2 / 2 and codes[0].dtype == torch.uint8
    assert all(weight.shape[1] == 16 and weight.any() for name, weight in weights.items() if "lora_B" in name)


@pytest.mark.parametrize("flags", ["--dtype bf16", "--dtype bf16 --ppo.advantage grpo", "--reference_model {}"])
def test_the_first_kl_is_0(family, flags):
    wide = {"intermediate_size": 128} if family in ("llama", "qwen2", "gpt_neox") else {}
    save_model(family, family, hidden_size=64, **wide)
    result = run(ppo, f"{FOUR} --base_model {family} --rewards.trained_model= {flags.format(family)}")
    first, second = series(result, "objective/kl")
    assert first == 0 != second


def test_the_merged_model_is_the_one_that_trained_and_so_is_stocks_4_bits_with_the_adapter():
    import peft

    save_model("llama", "llama", hidden_size=64)
    call(sft, f"{FOUR} --base_model llama --save_path out")
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(
        "llama", quantization_config=nf4, device_map=DEVICE, attention_dropout=0, use_kernels=False
    )
    stock, ids = peft.PeftModel.from_pretrained(base, "out/adapter").train(), torch.arange(20)[None]
    merged, start = (AutoModelForCausalLM.from_pretrained(name)(ids).logits for name in ("out", "llama"))
    close(merged, stock(ids.to(DEVICE)).logits, 1e-3)
    assert (merged - start).abs().max() > 0.1


def test_a_saved_reward_model_scores_as_it_did_in_training(monkeypatch):
    learner, ids = last_learner(monkeypatch), torch.arange(20).view(2, 10)
    run(rm, FOUR)
    trained = learner().model(ids)
    call(rm, f"{FOUR} --save_path out")
    close(load_reward_model("out")(ids), trained, 1e-3)


def test_a_snapshot_is_the_model_and_a_stopped_run_goes_on():
    flags = f"{FOUR} --rewards.trained_model= --ppo.total_episodes 48 --checkpoint_every 1"
    call(ppo, f"{flags} --save_path whole --save_every 3")
    torch.testing.assert_close(weights_of("whole.snapshots/3"), weights_of("whole"))
    stop_after(1, lambda: call(ppo, f"{flags} --save_path parts"))
    call(ppo, f"{flags} --save_path parts --resume")
    assert_same_weights("parts", "whole")


def test_a_critic_and_so_its_reward_model_are_not_rounded():
    call(rm, "--save_path wide")
    flags = "--rewards.trained_model wide --critic.separate"
    call(ppo, f"{FOUR} {flags} --lora_lr 0 --save_path out")
    name = "transformer.h.0.mlp.c_fc.weight"
    assert torch.equal(weights_of("out/critic")[name], weights_of("wide")[name])
    assert len(weights_of("out")[name][:, 0].unique()) <= 16


@pytest.mark.full
def test_the_compiled_step_reads_4_bits():
    result = run(ppo, f"{FOUR} --rewards.trained_model= --compile --dtype bf16")
    assert max(series(result, "objective/sampler_gap")) < 0.05


@pytest.mark.parametrize("flags", ["--lora_rank 0", "--lora_train_rest"])
def test_weights_that_would_train_are_refused(refused, flags):
    refused(sft, f"--load_in_4bit {flags}", "only adapters train")


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="only then does it ask for a kernel")
@in_full("flag", ["--lora_rank=2", "--load_in_4bit"], quick=slice(1))
def test_importing_it_runs_no_kernel_from_the_hub(flag):
    code = "import kernels, sys; kernels.get_kernel = lambda *_, **__: sys.exit('fetched')"
    code += f"; from {commands.__name__} import lmhp_sft; lmhp_sft()"
    result = subprocess.run([sys.executable, "-c", code, *command_line(sft, flag)], capture_output=True)
    assert result.returncode == 0 and b"kernel" not in result.stderr


def test_the_missing_extra_is_named(monkeypatch, refused):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "bitsandbytes" else find(name))
    refused(sft, "--load_in_4bit", "pip install bitsandbytes")
