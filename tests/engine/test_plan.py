"""The memory plan's counts and advice. How close it comes to a real peak is measured in benchmark/."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from launching import in_full
from support import (
    SCRIPTS,
    call,
    last_learner,
    load_lm,
    open_model,
    ppo,
    recipe,
    rm,
    run,
    save_model,
    sft,
    spy,
    stop_after,
)
from watching import own_flag, spy_everywhere

from benchmark import measure_memory, random_model
from lm_human_preference_details import plan_memory
from lm_human_preference_details.engine.decoding import read_prompts
from lm_human_preference_details.engine.logs import RunLog
from lm_human_preference_details.engine.memory_plan import Network, layer_bytes
from lm_human_preference_details.engine.models import RewardModel
from lm_human_preference_details.engine.placing import place_frozen
from lm_human_preference_details.engine.sampling import sample
from lm_human_preference_details.engine.shapes import read_shape
from lm_human_preference_details.settings.policy import settle
from lm_human_preference_details.settings.reward import settle as check_reward
from lm_human_preference_details.settings.sft import settle as check_sft

TRAINERS = {"policy": ppo, "reward": rm, "sft": sft}
CHECKS = {"policy": settle, "reward": check_reward, "sft": check_sft}
SUMMARIZE = "--task summarize --base_model facebook/opt-6.7b"


@pytest.fixture
def plan(capsys):
    """The planner's report."""

    def make(flags):
        capsys.readouterr()
        call(plan_memory, f"--json {flags}")
        return json.loads(capsys.readouterr().out)

    return make


def in_bytes(report, phase="training"):
    return {name: gib * 2**30 for name, gib in report["given"]["phases_gib"][phase].items()}


def size(tensors):
    return sum(tensor.nbytes for tensor in tensors)


@in_full(
    "more",
    [
        "",
        "--dtype bf16 --ema_decay 0.9",
        "--dtype bf16 --lora_rank 2",
        "--lora_rank 4 --lora_targets .1. --lora_train_rest",
    ],
    quick=slice(1, 3),
)
def test_weights_and_moments_are_those_that_a_run_holds(family, plan, monkeypatch, more):
    flags = f"--base_model {family} --rewards.trained_model= --critic.separate {more}"
    learner, frozen = last_learner(monkeypatch), spy_everywhere(monkeypatch, place_frozen)
    run(ppo, f"{flags} --ppo.total_episodes 16 --ppo.noptepochs 1")
    planned, policy = in_bytes(plan(f"--gpus 0 {flags}")), learner().model
    held = {
        "policy": size(policy.lm.parameters()),
        "critic": size(policy.critic.trunk.parameters()),
        "optimiser": 2 * size(state["exp_avg"] for state in learner().adam.state.values()),
        "moving average": size(learner().average.values()),
    }
    assert {name: planned.get(name, 0) for name in held} == pytest.approx(held, abs=300)  # it leaves out the heads
    apart = size(weight for _, model in frozen for weight in model.parameters())
    assert planned.get("reference", 0) + planned.get("reward model", 0) == pytest.approx(apart, rel=0.01)


@pytest.mark.parametrize("family", ["gpt2", "opt", "gpt_neox", "llama"], indirect=True)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_layers_activations_are_those_that_autograd_keeps(family, dtype):
    def kept(layers):
        save_model("deep", family, num_hidden_layers=layers)
        lm, storages = load_lm("deep").train(), {}

        def note(tensor):
            if 700 in tensor.shape or tensor.shape[0] == 7:  # a weight has no such dimension
                storages[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        half = torch.autocast("cpu", enabled=dtype == "bf16")
        with half, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            RewardModel(lm)(torch.arange(700).view(7, 100) % 299)
        return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())

    per_token = (kept(3) - kept(2)) / 700
    network = Network(read_shape("deep", "--base_model", False), 0, 0, 0, False, False, False)
    assert layer_bytes(network, 4 if dtype == "fp32" else 2, 100, 1) == pytest.approx(per_token, rel=0.15)


def test_the_cache_is_the_one_that_sampling_fills(plan, monkeypatch):
    save_model("grouped", "llama", num_key_value_heads=1)
    starts = spy_everywhere(monkeypatch, read_prompts)
    sample(load_lm("grouped"), torch.ones(64, 64, dtype=torch.long), 24, 1)
    _, cache = starts[0][1]
    held = size([*cache.keys, *cache.values])
    assert in_bytes(plan("--base_model grouped"), "sampling")["cache"] == held


def test_zero_splits_as_its_paper_counts(plan):
    """In half precision: 2 bytes of weight, and 12 of optimiser, for each of OPT-6.7B's 6,658,473,984 weights."""
    flags = "--trainer sft --gpus 8 --base_model facebook/opt-6.7b --zero_stage"
    stages = [in_bytes(plan(f"{flags} {stage}")) for stage in (1, 2, 3)]
    found = [[parts[name] / 6_658_473_984 for name in ("policy", "optimiser")] for parts in stages]
    assert found == [[2, 1.5], [2, 1.5], [pytest.approx(0.25, rel=0.002), 1.5]]
    assert (stages[0]["gradients"] - stages[1]["gradients"]) / 6_658_473_984 == pytest.approx(2 - 4 / 8)


@pytest.mark.parametrize(
    ("flag", "part"),
    [
        ("--gradient_checkpointing", "activations"),
        ("--ppo.gradient_accumulation_steps 8", "activations"),
        ("--offload_reference", "reference"),
        ("--offload_reward", "reward model"),
        ("--critic.lora_rank 8", "optimiser"),
        ("--zero_stage 2 --offload_optimizer", "optimiser"),
    ],
)
def test_each_switch_lowers_its_part(plan, flag, part):
    assert in_bytes(plan(f"{SUMMARIZE} {flag}")).get(part, 0) < 0.6 * in_bytes(plan(SUMMARIZE))[part]


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("machine", ["--gpus 1 --gpu_gib 40 --host_gib 64", "--gpus 8 --gpu_gib 80"])
def test_the_advised_command_parses_and_fits(plan, trainer, machine):
    script = TRAINERS[trainer]
    own = f"{own_flag(script, 'gradient-accumulation-steps')}=1 --no-gradient-checkpointing --seed 7"
    report = plan(f"--trainer {trainer} {machine} {SUMMARIZE} {own}")
    advice = report["advice"]
    assert (report["given"]["fits"], advice["fits"]) == (False, True)
    launch, _, flags = advice["command"].partition(f"lmhp-{trainer}")
    args = script.parse_args(shlex.split(flags))
    CHECKS[trainer](args)
    stage = advice["settings"]["zero_stage"]
    assert (args.seed, f"--zero_stage {stage}" in launch) == (7, stage > 0)
    offload = "--offload_optimizer" if "cpu" in launch else ""
    again = plan(f"--trainer {trainer} {machine} --zero_stage {stage} {flags} {offload}")
    assert again["given"]["peak_gib"] == advice["peak_gib"]


def test_advice_changes_the_result_only_when_it_must(plan):
    def advised(gib, more=""):
        advice = plan(f"--gpus 0 --host_gib {gib} --base_model facebook/opt-1.3b {more}")["advice"]
        return advice and tuple(advice["settings"][name] for name in ("dtype", "lora_rank", "checkpointing"))

    assert [advised(gib) for gib in (200, 3)] == [("fp32", 0, False), None]
    assert [advised(gib)[:2] for gib in (31, 12)] == [("bf16", 0), ("bf16", 16)]
    assert advised(200, "--gradient_checkpointing --lora_rank 4") == ("fp32", 4, False)


def test_advice_keeps_a_given_stage_and_samples_as_many_as_fit(plan):
    flags = f"--gpus 8 {SUMMARIZE} --ppo.local_batch_size 32 --ppo.local_rollout_batch_size 2 --zero_stage"
    advised = [plan(f"{flags} {stage}")["advice"]["settings"] for stage in (2, 3)]
    assert [(one["zero_stage"], one["rollout"]) for one in advised] == [(2, 32), (3, 32)]


def test_grpo_at_7b_fits_a_card_of_24_gb_and_in_4_bits_one_of_12(plan):
    flags = "--base_model Qwen/Qwen2.5-7B --ppo.advantage grpo --rewards.function a.py:f --task.query_length 256"
    advised = [plan(f"{flags} --task.response_length 256 --gpu_gib {gib}")["advice"] for gib in (22, 11)]
    assert [(one["settings"]["lora_rank"], "--load_in_4bit" in one["flags"]) for one in advised] == [(16, 0), (16, 1)]


def test_4_bits_the_samplers_copy_and_the_disk_are_what_a_run_holds(plan, monkeypatch):
    save_model("base", hidden_size=64)
    learner, flags = last_learner(monkeypatch), "--base_model base --rewards.trained_model= --dtype bf16"
    run(ppo, f"{flags} --load_in_4bit")
    lm = learner().model.lm
    scales = [layer.scales.absmax for layer in lm.modules() if hasattr(layer, "codes")]
    assert in_bytes(plan(f"{flags} --load_in_4bit"))["policy"] == size([*lm.parameters(), *scales])
    assert in_bytes(plan(f"{flags} --lora_rank 2 --compile"), "sampling")["sampler's copy"] == 2 * (2 * 12 * 64**2)
    stop_after(1, lambda: call(ppo, f"{flags} --checkpoint_every 1"))
    checkpoint = sum(path.stat().st_size for path in Path("models").rglob("*.safetensors"))
    assert plan(flags)["given"]["disk_gib"] * 2**30 == pytest.approx(2 * checkpoint, rel=0.02)


def test_a_groups_query_counts_once(plan):
    flags = "--base_model facebook/opt-125m --task.query_length 96 --task.response_length 32 --ppo.advantage rloo"
    pairs, eights = (in_bytes(plan(f"{flags} --ppo.group_size {size}"))["activations"] for size in (2, 8))
    assert eights / pairs == pytest.approx((96 / 8 + 32) / (96 / 2 + 32), rel=0.15)  # as the tokens of a pack


def test_the_command_prints_tables_and_quotes_text(capsys):
    call(plan_memory, f"--gpus 1 {SUMMARIZE}", "--task.query_prefix", "a; $(b)")
    *tables, command = capsys.readouterr().out.splitlines()
    assert all(
        word in "".join(tables) for word in ("policy", "critic", "optimiser", "activations", "cache", "computed")
    )
    assert "a; $(b)" in shlex.split(command)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus -1", "give --gpus from 0"),
        ("--gpu_gib lots", "--gpu_gib"),
        ("--offload_optimizer", "a --zero_stage"),
        ("--zero_stage 2 --load_in_4bit", "DeepSpeed cannot hold weights of 4 bits"),
        ("--zero_stage 3 --compile", "which stage 3 splits"),
        ("--task chat --task.query_length 9", "a plan reads no data"),
        ("--base_model base --ppo.gradient_acumulation_steps 2", "gradient_acumulation_steps"),
        ("--base_model base --ppo.local_batch_size 0", "at least 1"),
    ],
)
def test_bad_input_is_refused(refused, flags, message):
    refused(plan_memory, flags, message)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--base_model data", "cannot read the config of data"),
        ("--base_model base --ppo.gradient_accumulation_steps 7", "do not divide"),
        ("--base_model base --lora_rank 2 --lora_targets x_proj", "is in no layer"),
    ],
)
def test_a_run_that_cannot_be_is_refused(refused, flags, message):
    refused(plan_memory, flags, message)


def test_a_random_model_is_whole_and_its_words_are_tokens(monkeypatch, refused):
    monkeypatch.setattr(random_model, "PART", 10000)
    call(random_model, "base/config.json made")
    assert len(list(Path("made").glob("*.safetensors"))) > 2
    assert (
        load_lm("made")(torch.tensor([open_model("made").codec.tokenizer.encode(" a b z")])).logits.isfinite().shape[1]
        == 3
    )
    refused(random_model, "base made", "already exists")


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_measured_setting_has_exactly_its_lengths(monkeypatch, trainer):
    call(random_model, "base made")
    flags = measure_memory.write_inputs(measure_memory.Setting("made", trainer, 2, 9, 5), Path())
    script = TRAINERS[trainer]
    batches = spy(monkeypatch, RunLog, "trained")
    script.train(script.parse_args([*flags, "--base_model", "made", "--save_path="]))
    assert {len(ids) for args, _ in batches for ids in args[1]} == {9 + (4 if trainer == "reward" else 5)}
    assert len(batches) == 2


@pytest.mark.parametrize("model", ["cerebras/Cerebras-GPT-6.7B", "tiiuae/falcon-7b"])
def test_the_7b_recipe_fits_eight_cards_of_40_gb(plan, model):
    commands = recipe("published_7b", PYTHON="echo", BASE_MODEL=model, OUT="models/7b").stdout.splitlines()
    for trainer, command in zip(("reward", "policy"), commands, strict=True):
        launch, _, flags = command.partition(f"{SCRIPTS.name} {trainer} ")
        assert "zero3.yaml --num_processes 8" in launch
        assert plan(f"--trainer {trainer} --gpus 8 --gpu_gib 40 --zero_stage 3 {flags}")["given"]["fits"]


def test_the_planner_runs_as_a_file():
    command = [sys.executable, plan_memory.__file__, "--json", "--base_model", "base", "--gpus", "0"]
    assert json.loads(subprocess.check_output(command))["given"]["fits"]
