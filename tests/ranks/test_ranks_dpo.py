"""DPO on two ranks, in data parallel and at each ZeRO stage."""

import importlib
import math
from pathlib import Path

import pytest
from launching import all_modes, as_launched, assert_same_weights, plain_sgd, saved
from support import call, close, command_line, dpo, interrupt_dpo, read_rows

LORA = "--lora_rank 2 --lora_lr 1 --lora_alpha 8"


def train(patch, stage, flags, *changes):
    """Returns the mode that it ran in."""
    as_launched(patch, stage)
    patch.setattr(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)  # a minute's compiling
    for change in changes:
        change(patch, dpo)
    prepare, models = dpo.prepare, []
    patch.setattr(dpo, "prepare", lambda *given: models.append(prepare(*given)) or models[0])
    try:
        dpo.train(dpo.parse_args(command_line(dpo, flags)))
    except KeyboardInterrupt:
        return "stopped"
    return getattr(models[0][0], "zero_optimization_stage", lambda: 0)(), dpo.Accelerator().num_processes


@pytest.mark.parametrize(
    "flags", ["", pytest.param(f"{LORA} --gradient_checkpointing --max_grad_norm 0.1", marks=pytest.mark.full)]
)
@all_modes(0, 3)
def test_two_ranks_take_the_steps_of_one_process(ranks, monkeypatch, stage, flags):
    flags += " --lr 0.3 --scheduler constant --beta 0.5"
    two = f"{flags} --local_batch_size 4 --gradient_accumulation_steps 2 --save_path two --exp_name two"
    assert ranks.call(train, stage, two, plain_sgd) == [(stage, 2)] * 2
    plain_sgd(monkeypatch, dpo)
    call(dpo, f"{flags} --local_batch_size 8 --save_path one --exp_name one")
    assert_same_weights("two", "one", 1e-5)
    assert max((saved("one")[key] - weight).abs().max() for key, weight in saved("base").items()) > 1e-3
    one, two = (read_rows(path)[-1] for path in sorted(Path("runs").glob("*/metrics.jsonl")))
    close(list(two.values()), list(one.values()))


@all_modes(2)
def test_a_resumed_run_in_bf16_ends_as_an_unbroken_one(ranks, stage):
    flags = "--epochs 3 --checkpoint_every 3 --dtype bf16 --save_path"
    ranks.call(train, stage, f"{flags} whole")
    assert ranks.call(train, stage, f"{flags} parts", interrupt_dpo) == ["stopped"] * 2
    ranks.call(train, stage, f"{flags} parts --resume")
    assert_same_weights("parts", "whole")
    whole, parts = map(read_rows, Path("runs").glob("*/metrics.jsonl"))
    assert whole == parts and whole[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-6)
