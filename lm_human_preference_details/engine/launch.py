"""Joining the other ranks, and completing the flags from the launch."""

import os
from dataclasses import replace
from typing import Any, TypeVar

import torch
import transformers
from accelerate import Accelerator, DistributedType

from ..settings.common import RunArgs, check_engine
from ..settings.errors import explained, require, warn_later
from ..settings.origins import flatten
from ..train_policy_accelerate import launched_dtype, make_accelerator
from .precision import DTYPES, prepare_device
from .quantising import import_bitsandbytes
from .zero import launch_settings

Args = TypeVar("Args", bound=RunArgs)
NEEDS_LAUNCH = "needs a DeepSpeed launch; start with `accelerate launch --config_file deepspeed.yaml`, or drop it"


def start(args: Args, accumulation_steps: int) -> tuple[Args, Accelerator]:
    """With the arguments, whose dtype and stage are now settled. `autocast` or DeepSpeed applies the dtype."""
    accelerator = join_ranks(args.cuda, accumulation_steps)
    dtype = args.dtype or launched_dtype(accelerator)
    require(dtype in DTYPES, f"the precision {dtype} is not supported; give --dtype fp32, bf16 or fp16")
    prepare_device(dtype, accelerator.device)
    args = args if args.dtype else args.with_values({"dtype": dtype}, "launch")
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        args = adopt_launch(args, accelerator)
        check_zero_flags(args, args.zero_stage)
    else:
        check_zero_flags(args, None)
    check_engine(args, args.zero_stage)
    has_extra = not args.load_in_4bit or import_bitsandbytes()
    require(has_extra, "--load_in_4bit needs bitsandbytes; run `pip install bitsandbytes`")
    return args, accelerator


def join_ranks(use_gpu: bool, accumulation_steps: int) -> Accelerator:
    def is_set(name: str) -> bool:
        return os.environ.get(f"ACCELERATE_USE_{name}", "").lower() in ("true", "1")

    for name in ("FSDP", "MEGATRON_LM"):
        require(not is_set(name), f"a launch with {name} is not supported; use DeepSpeed or plain data parallel")
    if is_set("DEEPSPEED"):
        is_launched = "LOCAL_RANK" in os.environ
        require(is_launched, "DeepSpeed is switched on, but this is no launched rank; start with `accelerate launch`")
        wants_cpu = is_set("CPU") or (not use_gpu and torch.accelerator.is_available())
        fix = "drop --no_cuda and use_cpu, and hide any GPU with CUDA_VISIBLE_DEVICES="
        require(not wants_cpu, f"asking for the CPU turns DeepSpeed off; {fix}")
    with explained("join the other ranks", "check the launch's config"):
        accelerator = make_accelerator(use_gpu, accumulation_steps)
    launched = max(int(os.environ.get(name) or 1) for name in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))
    found = f"{launched} ranks were launched, but this one sees {accelerator.num_processes}"
    require(launched <= accelerator.num_processes, f"{found}; start them with `accelerate launch`")
    return accelerator


def check_zero_flags(flags: Any, stage: int | None, prefix: str = "") -> None:
    """`stage` is that of their model, or None without DeepSpeed."""
    for name in ("zero_stage", "offload_optimizer", "offload_param", "stay_sharded"):
        require(stage or not getattr(flags, name, None), f"--{prefix}{name} {NEEDS_LAUNCH}")
    fix = f"pass --{prefix}zero_stage 3, or drop --{prefix}offload_param and the launch's offload_param_device"
    require(stage == 3 or not flags.offload_param, f"DeepSpeed offloads weights only at stage 3, not {stage}; {fix}")


def adopt_launch(args: Args, accelerator: Accelerator) -> Args:
    """The flags, completed from the launch's DeepSpeed settings. What cannot be served is refused."""
    import deepspeed

    transformers.integrations.unset_hf_deepspeed_config()  # `to_device` splits each model, at a stage of its own
    given = dict(flatten(launch_settings(accelerator)))
    stage = args.zero_stage or given.get("zero_optimization.stage", 0)
    require(stage in (1, 2, 3), f"ZeRO stage {stage} splits nothing; pass --zero_stage 1, or launch without DeepSpeed")
    places = {name: given.get(f"zero_optimization.{name}.device") for name in ("offload_optimizer", "offload_param")}
    require("nvme" not in places.values(), "checkpoints cannot read what DeepSpeed keeps on NVMe; offload to cpu")
    own = [name for name in ("optimizer", "scheduler") if f"{name}.type" in given]
    require(not own, f"the flags set the {' and '.join(own)}; remove that from the DeepSpeed config")
    has_fp16 = args.dtype != "fp16" or deepspeed.get_accelerator().is_fp16_supported()
    require(has_fp16, f"DeepSpeed has no fp16 on this {accelerator.device.type}; give --dtype bf16 or fp32")
    if args.stay_sharded and 3 not in (stage, getattr(args, "reference_zero_stage", None)):
        warn_later("stay_sharded", f"--stay_sharded has nothing to do: stage {stage} splits no weights")
    steps = accelerator.gradient_accumulation_steps
    for name, ours, unset in (("gradient_clipping", args.max_grad_norm, 0), ("gradient_accumulation_steps", steps, 1)):
        if given.get(name, unset) not in (ours, unset):
            warn_later(name, f"the launch's {name} gives way to the flags, which make it {ours}")
    offloads: dict[str, Any] = {name: getattr(args, name) or place == "cpu" for name, place in places.items()}
    return replace(args, zero_stage=stage, **offloads)


def check_frozen(role: str, is_held: bool, args: Any, accelerator: Accelerator) -> None:
    """The flags that place the reference or the reward model, which `is_held` apart from the trained ones or not."""
    stage, offload = getattr(args, f"{role}_zero_stage"), getattr(args, f"offload_{role}")
    require(args.zero_stage or not args.deepspeed, f"--deepspeed {NEEDS_LAUNCH}")
    require(args.zero_stage or stage is None, f"--{role}_zero_stage {NEEDS_LAUNCH}")
    if args.deepspeed and args.dtype == "fp32":
        rounded = "--deepspeed rounds the frozen models to bf16, so in fp32 the first KL is not 0"
        warn_later("rounded", f"{rounded}; drop it to keep them exact")
    if stage is not None and not is_held:
        warn_later(f"{role} stage", f"--{role}_zero_stage has no model to place: no such model is held apart")
    if offload and accelerator.device.type == "cpu":
        warn_later(f"{role} offload", f"--offload_{role} has no model to move: the run is on the CPU already")
    elif offload and not is_held:
        warn_later(f"{role} offload", f"--offload_{role} has no model to move: no such model is held apart")
