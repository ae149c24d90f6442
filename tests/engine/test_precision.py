"""Half precision: what is stored how, that the first KL stays 0, and fp16's loss scale."""

import json
from pathlib import Path

import pytest
import torch
from launching import in_full
from safetensors.torch import load_file
from support import (
    CPU,
    DEVICE,
    all_trainers,
    call,
    close,
    last_learner,
    load_lm,
    needs_gpu,
    ppo,
    record_gradients,
    rm,
    run,
    save_classifier,
    save_model,
    series,
    sft,
    stopped,
    weights_of,
    write_function,
)
from transformers import Conv1D
from watching import always_sample, own_flag, spy_everywhere

from lm_human_preference_details.engine.learner import Learner
from lm_human_preference_details.engine.logprobs import BlockwiseSoftmax
from lm_human_preference_details.engine.placing import place_frozen
from lm_human_preference_details.engine.precision import DTYPES, Logits, fp32_logits, prepare_device, widen_products
from lm_human_preference_details.engine.process import leaving_no_trace
from lm_human_preference_details.train_policy_accelerate import Head, value_loss
from lm_human_preference_details.train_reward_accelerate import label_loss

halves = pytest.mark.parametrize("dtype", ["bf16", "fp16"])


def matrix_dtypes(model):
    return {weight.dtype for weight in model.parameters() if weight.squeeze().ndim == 2}


def poison(monkeypatch, pick, steps):
    """Make one weight's gradient infinite in these optimiser steps, counted from 1."""
    original = Learner.step

    def step(learner):
        if learner.steps in steps:
            pick(learner.model).grad.fill_(torch.inf)
        original(learner)

    monkeypatch.setattr(Learner, "step", step)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_our_flag_decides_each_models_dtype_and_never_the_checkpoint(monkeypatch, stored, dtype):
    save_model("stored", dtype=stored)
    save_classifier("scorer", "gpt2", ["score"]).to(stored).save_pretrained("scorer")
    frozen, learner = spy_everywhere(monkeypatch, place_frozen), last_learner(monkeypatch)
    run(ppo, f"--base_model stored --rewards.trained_model scorer --critic.separate --dtype {dtype} --save_path out")
    assert [matrix_dtypes(model) for _, model in frozen] == [{DTYPES[dtype]}] * 2
    moments = (tensor for state in learner().adam.state.values() for tensor in state.values())
    saved = (tensor for path in Path("out").rglob("*.safetensors") for tensor in load_file(path).values())
    assert {tensor.dtype for tensor in (*learner().model.parameters(), *moments, *saved)} == {torch.float32}


@all_trainers
@halves
def test_products_are_in_half_precision_and_the_gradient_is_nearly_the_same(monkeypatch, script, dtype, unchecked):
    always_sample(monkeypatch, torch.randint(300, (16, 6)))
    gradients, flags = record_gradients(monkeypatch), "--no_normalize_before" if script is rm else ""
    run(script, flags)
    exact, seen = gradients[0], set()
    gradients.clear()

    def note(module, _, output):
        if isinstance(module, Conv1D | Head):
            seen.add((type(module).__name__, output.dtype))

    with torch.nn.modules.module.register_module_forward_hook(note):
        run(script, f"{flags} --dtype {dtype}")
    assert seen - {("Head", torch.float32)} == {("Conv1D", DTYPES[dtype])}
    assert 0 < (gradients[0] - exact).norm() / exact.norm() < (0.05 if dtype == "bf16" else 0.01)


def is_widened(dtype):
    square = torch.ones(2, 2, dtype=DTYPES[dtype])
    with torch.profiler.profile() as profile:
        torch.addmm(square, square, square)
    return "aten::_to_copy" in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("has", "dtype", "expected"),
    [("avx2", "fp32", False), ("avx2", "bf16", True), ("avx512_bf16", "bf16", False), ("avx512_bf16", "fp16", True)],
)
def test_products_are_widened_only_on_a_cpu_without_the_instructions(monkeypatch, has, dtype, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {has: True})
    with leaving_no_trace():
        prepare_device(dtype, CPU)
        assert [is_widened("bf16"), is_widened("fp16")] == [expected] * 2


@halves
def test_a_widened_product_is_the_exact_one_rounded_once_and_ends_with_the_run(dtype):
    whole = bias, left, right = [torch.randint(-99, 99, size) for size in ((7,), (5, 4), (4, 7))]
    half = [tensor.to(DTYPES[dtype]) for tensor in whole]
    with leaving_no_trace():
        widen_products()
        ours = torch.addmm(*half, beta=2)
        assert is_widened(dtype)
        with pytest.raises(RuntimeError, match="same dtype"):
            half[1] @ right.float()
    assert not is_widened(dtype)
    assert ours.dtype == DTYPES[dtype] and torch.equal(ours, (2 * bias + left @ right).to(ours.dtype))


@halves
@in_full("more", ["", "--gradient_checkpointing --lora_rank 2 --lora_train_rest", "--lora_rank 2"], quick=slice(2))
def test_the_first_kl_is_0_however_the_two_models_are_stored(family, rollouts, dtype, more):
    lm = load_lm(family)
    for weight in lm.parameters():
        weight.data += 0.01 * torch.randn_like(weight)  # norms start at 1, which nothing rounds
    lm.save_pretrained(family)
    run(ppo, f"--base_model {family} --dtype {dtype} --rewards.trained_model= {more}")
    first, second = rollouts()
    assert not first.kl.any() and second.kl.any()
    assert {tensor.dtype for tensor in (first.logprobs, first.values, first.scores)} == {torch.float32}


def test_the_first_kl_is_0_where_the_embedding_is_scaled(rollouts):
    save_model("gemma", "gemma2", head_dim=8, intermediate_size=64, num_key_value_heads=2)
    run(ppo, "--base_model gemma --dtype bf16 --rewards.trained_model=")
    assert not rollouts()[0].kl.any()


@all_trainers
def test_steps_too_small_for_bf16_add_up_in_the_master_copy(script):
    call(script, f"--dtype bf16 --save_path out {own_flag(script, 'lr')} 1e-6")
    name = "transformer.h.0.mlp.c_fc.weight"
    before, after = (weights_of(folder)[name] for folder in ("base", "out"))
    assert 0 < (after - before).abs().max() < 1e-5


def test_large_logits_keep_their_digits():
    hidden, weight = (torch.randn(rows, 8, device=DEVICE).bfloat16().float() for rows in (5, 3000))
    hidden[:, 0], weight[:, 0], tokens = 100, 4, torch.arange(5, device=DEVICE)  # logits near 400: bf16 has steps of 2
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    expected = (hidden.double() @ weight.double().T).log_softmax(-1)[tokens, tokens]
    with torch.autocast(DEVICE, torch.bfloat16):
        in_blocks, _ = BlockwiseSoftmax.apply(*inputs, tokens, 1)
        whole = Logits.apply(*inputs).log_softmax(-1)[tokens, tokens]
    close(torch.stack([in_blocks, whole]), expected.expand(2, -1))
    for ours, plain in zip(*(torch.autograd.grad(result.sum(), inputs) for result in (whole, expected)), strict=True):
        assert (ours - plain).norm() < 0.02 * plain.norm()


@halves
def test_sampling_reads_logits_that_were_never_rounded(monkeypatch, dtype):
    products = spy_everywhere(monkeypatch, fp32_logits)
    run(ppo, f"--dtype {dtype}")
    assert len(products) == 2 * (6 if DEVICE == "cpu" else 3)  # a GPU replays the other steps
    assert all(not torch.equal(logits, logits.to(DTYPES[dtype]).float()) for _, logits in products)


@pytest.mark.parametrize(("launched", "flags", "expected"), [("bf16", "", "bf16"), ("bf16", "--dtype fp32", "fp32")])
def test_the_default_is_the_accelerate_configs(monkeypatch, launched, flags, expected):
    plain = run(sft, f"--dtype {expected}")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launched)
    result = run(sft, flags)
    close(series(result, "train/loss"), series(plain, "train/loss"), 1e-5)
    assert json.loads((result.folder / "args.json").read_text())["dtype"] == expected


def test_a_precision_that_we_lack_is_refused(monkeypatch, refused):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    refused(sft, "", "give --dtype fp32, bf16 or fp16")


def test_a_users_function_is_not_cast():
    body = "import torch; return [(torch.ones(1, 1) @ torch.full((1, 1), 1.001)).item()] * len(queries)"
    close(run(ppo, f"{write_function(body)} --dtype bf16").metrics[0]["objective/scores"], 1.001, 1e-6)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads Linux's list of maps")
def test_a_file_does_not_stay_mapped_beside_its_converted_weights():
    path, models = str(Path("base/model.safetensors").resolve()), []
    for dtype, is_mapped in ((torch.bfloat16, False), (torch.float32, True)):
        models.append(load_lm("base", dtype))
        assert (path in Path("/proc/self/maps").read_text()) == is_mapped


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_score_gaps_of_100_give_finite_losses_and_gradients(dtype):
    head, hidden = Head(2, 1), torch.tensor([[[50, 0], [-50, 0]]] * 2, dtype=dtype, requires_grad=True)
    head.weight.data, head.bias.data = torch.ones(1, 2), torch.zeros(1)
    with torch.autocast("cpu", dtype):
        scores = head(hidden)
        losses = label_loss(scores, torch.tensor([0, 1]), None)["loss"]
        value_term, _ = value_loss(scores, -scores.detach(), -7 * scores.detach(), 0.2)  # its square is over 65,504
    (losses.sum() + value_term).backward()
    close(torch.cat([losses, value_term[None]]), [0, 100, 80000])
    assert hidden.grad.isfinite().all() and head.weight.grad.isfinite().all()


def test_scores_of_100_train_in_fp16():
    reward = write_function("return [100 * (-1) ** n for n in range(len(queries))]")
    result = run(ppo, f"{reward} --dtype fp16 --ppo.no_whiten_rewards --ppo.total_episodes 160")
    assert series(result, "ppo/skipped_steps")[-1] < 10
    assert series(result, "objective/kl")[-1] != 0


@pytest.mark.parametrize("pick", [lambda model: model.critic.head.weight, lambda model: model.lm.lm_head.weight])
def test_policy_and_critic_skip_a_step_together(monkeypatch, pick):
    poison(monkeypatch, pick, steps={1})
    learner = last_learner(monkeypatch)
    flags = "--dtype fp16 --critic.separate --ppo.noptepochs 1 --ppo.total_episodes 16 --ema_decay 0.5"
    (row,) = run(ppo, f"{flags} --save_path out").metrics
    assert (row["ppo/loss_scale"], row["ppo/skipped_steps"], learner().adam.state) == (2**11, 1, {})
    for start, saved in (("base", "out"), ("base", "out/ema"), ("reward", "out/critic")):
        before, after = (weights_of(folder) for folder in (start, saved))
        assert all(torch.equal(before[name], after[name]) for name in before)
    assert "skipped" in json.loads(Path("out/training.json").read_text())["warnings"]


def test_the_loss_scale_halves_at_an_overflow_and_doubles_after_100_good_steps(monkeypatch):
    poison(monkeypatch, lambda lm: lm.lm_head.weight, steps={2})
    scales = series(run(sft, "--dtype fp16 --epochs 35 --lr 1e-5"), "train/loss_scale")
    assert scales == [4096] + [2048] * 100 + [4096] * 4


def test_a_lasting_nan_stops_the_run_before_anything_is_saved(monkeypatch, capsys):
    poison(monkeypatch, lambda lm: lm.lm_head.weight, steps=range(99))
    status, line = stopped(sft, "--dtype fp16 --epochs 9 --save_path out", capsys)
    assert (status, Path("out").exists()) == (2, False)
    assert "not finite even at a loss scale of 1" in line and "--dtype bf16" in line


@pytest.mark.parametrize("where", ["any device", pytest.param("GPU", marks=needs_gpu)])
def test_in_bf16_nothing_is_clipped_before_any_learning(where):
    flags = "--dtype bf16 --ppo.noptepochs 1 --ppo.gradient_accumulation_steps 4 --ppo.local_rollout_batch_size 2"
    result = run(ppo, flags)
    assert series(result, "ppo/policy/clipfrac_avg") == [0, 0]
    assert ("memory/gpu_peak_gib" in result.rows[0]) or where != "GPU"
