"""The step in fixed shapes, which a GPU replays and --compile compiles. `TEST_DEVICE=cuda` runs these on a GPU."""

import pytest
import torch
from accelerate import Accelerator
from launching import in_full
from support import (
    DEVICE,
    EOS,
    LLAMA,
    PAD,
    close,
    dpo,
    load_lm,
    needs_gpu,
    ppo,
    random_ids,
    rm,
    run,
    save_model,
    series,
    sft,
    unpadded,
)
from transformers import AutoModelForCausalLM

from lm_human_preference_details.engine import decoding
from lm_human_preference_details.engine.lora import adapter_weights
from lm_human_preference_details.engine.placing import in_use, place_trained
from lm_human_preference_details.engine.process import leaving_no_trace
from lm_human_preference_details.engine.sampling import close_ranks, ready_weights, sample
from lm_human_preference_details.settings.common import Lora, Placement

GROUPED = LLAMA | {"num_key_value_heads": 1}
SERVED = {"gpt2": {}, "opt": {}, "gpt_neox": {}, "llama": GROUPED, "qwen2": GROUPED, "qwen3": GROUPED | {"head_dim": 8}}


@pytest.fixture(params=SERVED)
def served(request):
    return save_model(request.param, request.param, **SERVED[request.param])


@pytest.fixture
def graphs(monkeypatch):
    """Those that torch.compile traces. They run as traced, which saves a C++ compiler half a minute each."""
    traced, compile = [], torch.compile

    def backend(graph, _):
        traced.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
    return traced


def adapted(name, dtype="fp32"):
    lm = place_trained(load_lm(name), Placement(dtype, Lora(2)), Accelerator())
    for weight in adapter_weights(lm):
        torch.nn.init.normal_(weight, std=0.3)
    return lm.eval()


@in_full("how", ["default", "traced", "compiled"], quick=slice(2))
def test_greedy_tokens_are_stocks(request, served, how):
    if how == "traced":
        request.getfixturevalue("graphs")
    lm, stock = load_lm(served).to(DEVICE), AutoModelForCausalLM.from_pretrained(served)
    with leaving_no_trace():
        for prompts in (random_ids([5, 1, 3])[[0, 0, 1, 2]], random_ids([7])):
            drawn = sample(lm, prompts.to(DEVICE), 9, 1e-6, (), None if how == "default" else (4, 7)).ids
            options = {"do_sample": False, "max_new_tokens": 9, "eos_token_id": None, "pad_token_id": 299}
            rows = (torch.tensor([row]) for row in unpadded(prompts))
            expected = [stock.generate(row, attention_mask=torch.ones_like(row), **options)[0, -9:] for row in rows]
            assert torch.equal(drawn.cpu(), torch.stack(expected))


@in_full("flags", ["--dtype bf16 --lora_rank 2 --ppo.advantage grpo", "", "--dtype bf16"], quick=slice(1))
def test_a_whole_run_compiles_one_graph_with_no_break(served, graphs, held_out, flags):
    """Its prompts differ in length, responses end early, and a rollout's last chunk and the check have fewer rows."""
    flags += " --task.stop_at_eos --ppo.local_rollout_batch_size 6 --ppo.total_episodes 48 --rewards.trained_model="
    result = run(ppo, f"--base_model {served} --compile --print_sample_output_freq 1 {flags}")
    assert len(graphs) == 1 and len(series(result, "eval/scores")) == 3
    assert series(result, "objective/kl")[0] == 0
    assert max(series(result, "objective/sampler_gap")) < (0.05 if "bf16" in flags else 1e-4)


@pytest.mark.parametrize(("script", "flags"), [(sft, ""), (rm, "--lora_rank 2")], ids=["sft", "reward"])
def test_the_other_trainers_sample_alike_through_one_graph(graphs, held_out, script, flags):
    plain, compiled = (run(script, f"{flags} {more}") for more in ("", "--compile"))
    assert len(graphs) == 1
    close(list(compiled.metrics[-1].values()), list(plain.metrics[-1].values()), 1e-3)


def test_fixed_shapes_draw_what_a_shrinking_batch_draws(served, graphs, monkeypatch):
    monkeypatch.setattr(decoding, "has_fixed_step", lambda _: False)
    lm, prompts, results = adapted(served), random_ids([4, 2, 6]).repeat_interleave(3, 0).to(DEVICE), []
    for compiled in (None, (12, 9)):
        torch.manual_seed(1)
        with leaving_no_trace():
            results.append(sample(lm, prompts, 20, 0.7, list(range(25)), compiled))
    shrinking, fixed = results
    assert torch.equal(fixed.ids, shrinking.ids) and len(set((fixed.ids == PAD).sum(1).tolist())) > 3
    close(fixed.logprobs, shrinking.logprobs)


def test_a_merged_copy_leaves_every_weight_as_it_was():
    lm, ids = adapted("base", "bf16"), torch.arange(9, device=DEVICE)[None]
    before = {name: weight.clone() for name, weight in lm.named_parameters()}
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        with_adapters = lm(ids).logits
        with ready_weights(lm):
            assert not adapter_weights(lm)
            merged = lm(ids).logits
        with in_use(lm, lm.device):
            without = lm(ids).logits
            with ready_weights(lm):
                assert torch.equal(lm(ids).logits, without)
    assert (merged - with_adapters).norm() < 0.1 * (without - with_adapters).norm()
    torch.testing.assert_close(dict(lm.named_parameters()), before, atol=0, rtol=0)


@pytest.mark.parametrize("flags", ["", "--ppo.advantage grpo --ppo.noptepochs 1"])
def test_the_gap_is_a_tokens_mean_distance_from_the_samplers_logprob(monkeypatch, early_ends, flags):
    def shifted(*arguments):
        drawn = sample(*arguments)
        return drawn._replace(logprobs=drawn.logprobs + 0.25 * (drawn.ids != PAD))

    monkeypatch.setattr("lm_human_preference_details.methods.rollouts.sample", shifted)
    close(series(run(ppo, f"--task.stop_at_eos {flags}"), "objective/sampler_gap"), [0.25, 0.25])


@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.bfloat16), ("gpt_neox", torch.float32)])
def test_under_autocast_only_pythias_cache_is_in_fp32(name, dtype):
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        _, cache = decoding.read_prompts(load_lm(save_model(name, name)).to(DEVICE), random_ids([3, 2]), 2, 8)
    assert {layer.dtype for layer in (*cache.keys, *cache.values)} == {dtype}


@pytest.mark.parametrize("seed", range(20))
def test_only_rows_past_the_new_end_move(seed):
    has_ended = torch.rand(9, generator=torch.Generator().manual_seed(seed)) < seed / 19
    kept = close_ranks(has_ended).tolist()
    assert sorted(kept) == [row for row in range(9) if not has_ended[row]]
    assert all(row == place or row >= len(kept) for place, row in enumerate(kept))


@needs_gpu
def test_a_gpu_calls_the_model_twice_for_any_length_and_keeps_no_more_memory():
    lm, calls, held = load_lm().to(DEVICE), [], []
    lm.base_model.register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(30):
        sample(lm, random_ids([3] * 8).to(DEVICE), 50, 1, [EOS])
        held.append(torch.cuda.memory_reserved())
    assert len(calls) == 30 * (1 + 2) and held[-1] == held[9]  # besides the prompts' pass


@needs_gpu
def test_grouped_heads_get_fused_attention_in_fp32():
    save_model("grouped", "llama", **GROUPED)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(dpo, "--base_model grouped --dtype fp32")
    kernels = {event.name for event in profile.events() if event.name.endswith("attention_backward")}
    assert "aten::_efficient_attention_backward" in kernels
    assert "SafeSoftmaxBackward0" not in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (dpo, "", "has none to speed up"),
        (sft, "", "has none to speed up"),
        (rm, "--no_normalize_before --no_normalize_after", "has none to speed up"),
        (ppo, "--base_model bloom --rewards.trained_model=", "and so not bloom"),
        (ppo, "--base_model stretched --rewards.trained_model=", "or dynamic RoPE"),
    ],
)
def test_a_run_that_cannot_use_it_is_refused(refused, script, flags, message):
    save_model("bloom", "bloom")
    save_model("stretched", "llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    refused(script, f"--compile {flags}", message)
