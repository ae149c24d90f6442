"""Checkpointing, offload and chunks: each does its job, and leaves the gradient as it was."""

import pytest
import torch
from accelerate import Accelerator
from launching import in_full
from support import (
    DEVICE,
    all_trainers,
    at_each_step,
    close,
    last_learner,
    needs_gpu,
    ppo,
    record_gradients,
    rm,
    run,
    sft,
    spy,
)
from watching import live_numbers, replace_everywhere, spy_everywhere

from lm_human_preference_details.engine.packing import hidden_states
from lm_human_preference_details.engine.placing import in_use, place_frozen
from lm_human_preference_details.engine.process import return_freed_memory
from lm_human_preference_details.engine.run import Run
from lm_human_preference_details.engine.sampling import sample


def recomputed(monkeypatch, script, flags):
    """Run, and return the gradients, and the trunks whose first layer ran again during a backward pass."""
    original, trunks, in_backward = Accelerator.backward, set(), []

    def backward(*args):
        in_backward.append(True)
        original(*args)
        in_backward.clear()

    def note(module, _):
        if in_backward:
            trunks.add(module)

    with monkeypatch.context() as patch, torch.nn.modules.module.register_module_forward_pre_hook(note):
        patch.setattr(Accelerator, "backward", backward)
        gradients, learner = record_gradients(patch), last_learner(patch)
        run(script, flags)
    names = {name for name, module in learner().model.named_modules() if module in trunks}
    return torch.stack(gradients), {name.split(".")[0] for name in names if ".0." in name}


@all_trainers
@in_full("lora", ["", "--lora_rank 2"], quick=["--lora_rank 2"])
def test_checkpointing_recomputes_and_changes_no_gradient(family, monkeypatch, script, lora):
    own = {ppo: "--critic.separate --rewards.trained_model= --ppo.lr 1e-4 --ppo.total_episodes 16", sft: "--lr 1e-4"}
    flags = f"--base_model {family} --print_sample_output_freq 0 {lora} {own.get(script, '')}"
    plain, none = recomputed(monkeypatch, script, flags)
    again, parts = recomputed(monkeypatch, script, f"{flags} --gradient_checkpointing")
    assert (none, len(parts)) == (set(), 2 if script is ppo else 1)
    assert (plain[-1] != 0).float().mean() > 0.05
    close(again, plain, 2e-5)  # the checkpoint's dropout of 0.5 would show here


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--gradient_checkpointing --critic.gradient_checkpointing False", {"lm"}),
        ("--critic.gradient_checkpointing True", {"critic"}),
    ],
)
def test_either_model_can_be_checkpointed_alone(monkeypatch, flags, expected):
    assert recomputed(monkeypatch, ppo, f"--critic.separate {flags}")[1] == expected


@pytest.mark.parametrize(
    ("flags", "expected"), [("", False), ("--lora_rank 2", True), ("--gradient_checkpointing", True)]
)
def test_only_a_run_that_saves_memory_pays_for_returning_it(monkeypatch, flags, expected):
    calls = spy_everywhere(monkeypatch, return_freed_memory)
    run(sft, flags)
    assert bool(calls) == expected


@pytest.mark.parametrize("more", ["--dtype bf16", "--dtype fp16", "--dropout 0.3"])
def test_the_recomputation_has_the_same_precision_and_dropout(monkeypatch, more):
    plain, again = (recomputed(monkeypatch, sft, f"{more} {flag}")[0] for flag in ("", "--gradient_checkpointing"))
    close(again, plain, 1e-6)


@pytest.mark.parametrize(
    ("script", "flags"), [(rm, "--offload_reference"), (ppo, "--offload_reference"), (ppo, "--offload_reward")]
)
def test_an_offloaded_model_is_sent_to_the_device_only_for_its_work(monkeypatch, capsys, script, flags):
    """With no GPU every move is to the CPU, so this follows the requests."""
    gradients = record_gradients(monkeypatch)
    run(script)
    plain, left_behind = torch.stack(gradients), []
    gradients.clear()
    moves = spy(monkeypatch, torch.nn.Module, "to")

    def place(model, *args, **options):
        moves.clear()
        place_frozen(model, *args, **options)
        if not moves:
            left_behind.append(model)
        return model

    replace_everywhere(monkeypatch, place_frozen, place)
    visits = spy_everywhere(monkeypatch, in_use)
    result = run(script, flags)
    assert len(left_behind) == 1
    trips = [args for args, _ in moves if args[0] is left_behind[0]]
    assert len(trips) == 2 * sum(args[0] is left_behind[0] for args, _ in visits) >= 4
    close(torch.stack(gradients), plain, 0 if DEVICE == "cpu" else 1e-4)
    assert ("on the CPU already" in capsys.readouterr().err) == ("memory/gpu_peak_gib" not in result.rows[0])


def test_a_visit_ends_where_it_began(monkeypatch):
    model, moves = torch.nn.Linear(1, 1), []
    monkeypatch.setattr(model, "to", moves.append)
    with in_use(model, torch.device("meta")):
        assert moves == [torch.device("meta")]
    assert moves[1:] == [torch.device("cpu")]


@needs_gpu
def test_offloaded_models_are_off_the_gpu_during_the_steps(monkeypatch):
    frozen, learner = spy_everywhere(monkeypatch, place_frozen), last_learner(monkeypatch)

    def places(_):
        held = [*(weight for _, model in frozen for weight in model.parameters()), *learner().average.values()]
        return {tensor.device.type for tensor in held}

    seen = at_each_step(monkeypatch, places)
    result = run(ppo, "--offload_reference --offload_reward --ema_decay 0.9 --dtype bf16")
    assert (set().union(*seen), result.metrics[0]["objective/kl"]) == ({"cpu"}, 0)


def rows_at_once(monkeypatch, script, flags):
    """The sizes of the batches that are sampled, and of those that are read."""
    samples, passes = spy_everywhere(monkeypatch, sample), spy_everywhere(monkeypatch, hidden_states)
    run(script, flags)
    passes = [call for call in passes if len(call[0]) == 3]  # the sampler's own brings its attention
    return [{len(args[1]) for args, _ in calls} for calls in (samples, passes)]


def test_rollouts_and_scoring_go_in_chunks(monkeypatch):
    flags = "--critic.separate --ppo.local_rollout_batch_size 4 --ppo.gradient_accumulation_steps 8"
    assert rows_at_once(monkeypatch, ppo, flags) == [{4}, {2}]


def test_normalisation_goes_in_chunks(monkeypatch):
    flags = "--local_rollout_batch_size 2 --local_batch_size 1 --print_sample_output_freq 0"
    assert rows_at_once(monkeypatch, rm, flags) == [{2}, {2}]


def test_live_tensors_do_not_pile_up(monkeypatch):
    counts = live_numbers(monkeypatch, Run, "reached", steps=(3, 20))
    flags = "--dtype bf16 --lora_rank 2 --gradient_checkpointing --ema_decay 0.9 --task.query_dataset dummy"
    run(ppo, f"{flags} --ppo.total_episodes 320 --ppo.noptepochs 1")
    assert counts[0] == counts[1] > 0
