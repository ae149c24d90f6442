"""DeepSpeed's engines. ZeRO splits among the ranks the optimiser (stage 1), gradients (2) and weights (3)."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..settings.common import Placement
from .process import UNDO

PATIENCE = timedelta(hours=2)  # how long the others wait while the main rank reads or writes
# C7, in weights: a tensor of up to 10,000 stays whole, and at most 30 million are gathered ahead or kept for reuse.
STAGE_3 = {
    "stage3_param_persistence_threshold": 10**4,
    "stage3_max_live_parameters": 3 * 10**7,
    "stage3_prefetch_bucket_size": 3 * 10**7,
}
ENGINES: dict[nn.Module, Any] = {}  # the one that each module runs under
IN_STEP: set[nn.Module] = set()  # the models whose calls the ranks are counting; see `with_idle_passes`


def launch_settings(accelerator: Accelerator) -> dict[str, Any]:
    """A copy of the launch's DeepSpeed config, less what it leaves to `auto`."""

    def without_auto(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        return {key: without_auto(value) for key, value in part.items() if value != "auto"}

    return without_auto(accelerator.state.deepspeed_plugin.deepspeed_config)


def engine_settings(
    model: nn.Module, placement: Placement, accelerator: Accelerator, max_grad_norm: float = 0
) -> dict[str, Any]:
    """One model's DeepSpeed config: the launch's, with all that the flags decide."""
    settings, stage = launch_settings(accelerator), placement.zero_stage
    bucket = min(sum(shape_of(weight).numel() for weight in model.parameters()), 5 * 10**8)
    zero = {"reduce_bucket_size": bucket, **STAGE_3, **settings.get("zero_optimization", {}), "stage": stage}
    for name, is_on in (
        ("offload_optimizer", placement.offload_optimizer),
        ("offload_param", placement.offload_weights),
    ):
        given = zero.pop(name, {})
        if is_on and (stage == 3 or name == "offload_optimizer"):
            zero[name] = given | {"device": "cpu"}
    if stage > 1:  # bf16 loses small terms in a long sum. At stage 1, fp32 would double what each rank holds.
        settings.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    settings.pop("train_batch_size", None)
    return settings | {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,  # it wants a size, though it only counts with it
        "gradient_accumulation_steps": accelerator.gradient_accumulation_steps,
        "gradient_clipping": max_grad_norm,  # A22: left unsaid, it would clip
        "bf16": {"enabled": placement.dtype == "bf16"},
        "fp16": {"enabled": placement.dtype == "fp16", "loss_scale": 1},  # `ZeroLearner` sets the scale
        "zero_force_ds_cpu_optimizer": False,  # torch's fused Adam serves on the CPU too, and needs no compiler
        "zero_allow_untested_optimizer": True,
    }


def start_engine(model: nn.Module, settings: dict[str, Any], optimizer: Any = None) -> Any:
    import deepspeed

    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    engine.data_parallel_group.set_timeout(PATIENCE)  # DeepSpeed makes a group of its own, which inherits none
    ENGINES.update(dict.fromkeys(model.modules(), engine))
    UNDO.callback(ENGINES.clear)
    return engine


def is_split(weight: Tensor) -> bool:
    return hasattr(weight, "ds_shape")


def shape_of(weight: Tensor) -> torch.Size:
    """A split weight looks empty between its uses."""
    return getattr(weight, "ds_shape", weight.shape)


@contextlib.contextmanager
def independent_passes(model: nn.Module, stay_sharded: bool) -> Iterator[None]:
    """C7: for this while, each rank may call the model as often as it likes, without gradients."""
    if not any(map(is_split, model.parameters())):
        yield
        return
    with with_idle_passes(model) if stay_sharded else gathered(model):
        yield


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Every rank holds the whole model. DeepSpeed's hooks come off, or they would split it again after each layer."""
    import deepspeed

    optimizer = next(filter(None, map(ENGINES.get, model.modules()))).optimizer
    owner = getattr(optimizer, "parameter_offload", optimizer)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        for hooks in ([owner.fwd_pre_hook], owner.forward_hooks, owner.backward_hooks):
            while hooks:
                hooks.pop().remove()
        yield
    owner.setup_zero_stage3_hooks()


@contextlib.contextmanager
def with_idle_passes(model: nn.Module) -> Iterator[None]:
    """A pass needs every rank's share, so one that has finished makes idle passes for as long as another is busy."""
    ids = torch.zeros(1, 1, dtype=torch.long, device=next(model.parameters()).device)

    def any_is_busy(is_busy: bool) -> bool:
        torch.distributed.all_reduce(count := torch.full_like(ids, is_busy))
        return bool(count)

    def announce(*_: Any) -> None:
        any_is_busy(True)

    with model.register_forward_pre_hook(announce, prepend=True), contextlib.ExitStack() as stack:
        IN_STEP.add(model)
        stack.callback(IN_STEP.remove, model)
        yield
    while any_is_busy(False):
        with torch.no_grad():
            model(ids)
