"""From the losses of micro-batches to optimiser steps."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import patch_environment
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

from ..settings.common import Rates, Stepping
from ..settings.errors import require
from ..train_policy_accelerate import anneal, as_in_tensorflow
from .experts import asks_for_it, router_losses
from .lora import adapter_weights
from .precision import autocast
from .zero import shape_of

DIVERGED = "so nothing is saved from it; lower the learning rate, which --resume accepts under --allow_changes"
Groups = list[dict[str, Any]]  # of weights, each with its settings for Adam
LOSS_SCALE_WINDOW = 100  # C8: fp16's loss scale halves at an overflow, and doubles after so many steps without one


def weight_groups(model: nn.Module, rates: Rates, prefix: str = "") -> Groups:
    """C3: adapters have their own rate. C4: biases and norms, whatever their names, have no decay."""
    adapters, groups = adapter_weights(model), defaultdict(list)
    norms = (module for module in model.modules() if isinstance(module, nn.LayerNorm | nn.RMSNorm | nn.GroupNorm))
    spared = {weight for norm in norms for weight in norm.parameters()}
    for weight in filter(attrgetter("requires_grad"), model.parameters()):
        decays = rates.decay_all or (len(shape_of(weight)) > 1 and weight not in spared)  # others' norms are vectors
        name, rate = ("lora_lr", rates.lora_lr) if weight in adapters else ("lr", rates.lr)
        groups[prefix + name, rate, rates.weight_decay if decays else 0].append(weight)
    return [
        {"name": name, "peak_lr": rate, "weight_decay": decay, "network": prefix, "params": weights}
        for (name, rate, decay), weights in groups.items()
    ]


def make_adam(groups: Groups, stepping: Stepping) -> torch.optim.Optimizer:
    adam = torch.optim.AdamW(groups, groups[0]["peak_lr"], stepping.betas, stepping.eps, fused=True)
    if stepping.like_tensorflow:
        adam.register_step_pre_hook(as_in_tensorflow)
    return adam


def rate_share(step: int, steps: int, warmup: int, scheduler: str, per_update: int = 1) -> float:
    """The share of its rate at an optimiser step, from 0. A12, A25: it falls between updates. C5: after a warm-up."""
    if step < warmup:
        return step / warmup
    return anneal(max(step - step % per_update - warmup, 0) / (steps - warmup), scheduler)


class Learner:
    """Turns the losses of micro-batches into optimiser steps, with the schedule, clipping and fp16's loss scale."""

    average_name = ""  # the moment under which `read` finds a moving average; here it is a tensor of its own

    def __init__(
        self, model: nn.Module, groups: Groups, stepping: Stepping, dtype: str, accelerator: Accelerator
    ) -> None:
        self.model, self.accelerator = model.eval().to(accelerator.device), accelerator
        self.stepping, self.dtype, is_on = stepping, dtype, dtype == "fp16"
        self.scaler = torch.GradScaler(accelerator.device.type, 2**12, growth_interval=LOSS_SCALE_WINDOW, enabled=is_on)
        self.steps = self.skipped = 0  # so far; a skipped step counts in both
        self.rate_of = {weight: group["name"] for group in groups for weight in group["params"]}
        self.average: dict[str, Tensor] = {}  # see `keep_average`
        self.mixtures = list(filter(asks_for_it, model.modules())) if stepping.router_loss else []
        self.prepare(groups)

    def prepare(self, groups: Groups) -> None:
        """A29: from here on, gradients are averaged over the ranks."""
        if self.accelerator.distributed_type == DistributedType.NO and self.accelerator.device.type == "cpu":
            for table in (module for module in self.model.modules() if isinstance(module, nn.Embedding)):
                table.sparse = True  # or each micro-batch clears a fresh [V, d] to fill a few rows
        self.adam = make_adam(groups, self.stepping)
        with patch_environment(ACCELERATE_BYPASS_DEVICE_MAP="true"):  # or DDP would move the host's ids to its GPU
            self.forward, self.optimizer = self.accelerator.prepare(self.model, self.adam)
        self.groups = self.optimizer.param_groups

    def autocast(self) -> torch.autocast:
        """For passes without gradients."""
        return autocast(self.dtype, self.accelerator)

    def begin(self, update: int, updates: int, per_update: int = 1, resting: Sequence[str] = ()) -> None:
        """Start an update of so many steps. The weights at the `resting` rates get no gradient and take no step."""
        self.steps, self.resting = (update - 1) * per_update, resting
        self.resting_weights = [weight for weight, rate in self.rate_of.items() if rate in resting]
        self.schedule = updates * per_update, self.stepping.warmup_steps, self.stepping.scheduler, per_update
        self.norms: dict[str, Any] = {}
        self.router_terms: list[Tensor] = []

    def learn(self, compute: Callable[..., tuple[Tensor, Any]], *inputs: Any) -> Any:
        """One micro-batch: `compute(*inputs)` gives its loss and what to return. A minibatch's last takes the step."""
        share = rate_share(self.steps, *self.schedule)
        for group in self.groups:
            group["lr"] = 0.0 if group["name"] in self.resting else group["peak_lr"] * share
        self.model.train()  # only here: sampling, scoring and checks never have dropout
        with contextlib.ExitStack() as stack:
            for weight in self.resting_weights:
                stack.callback(weight.requires_grad_(False).requires_grad_)
            result, is_last = self.accumulate(self.with_router_loss, compute, *inputs)
        self.model.eval()
        if is_last:
            self.steps += 1
            self.step()
        return result

    def with_router_loss(self, compute: Callable[..., tuple[Tensor, Any]], *inputs: Any) -> tuple[Tensor, Any]:
        with router_losses(self.mixtures) as terms:
            loss, result = compute(*inputs)
        self.router_terms += [term.detach() for term in terms]
        return sum(terms, loss), result

    def accumulate(self, compute: Callable[..., tuple[Tensor, Any]], *inputs: Any) -> tuple[Any, bool]:
        """Add a micro-batch's share to the gradients. Returns its result, and whether it is the minibatch's last."""
        with self.accelerator.accumulate(self.forward):
            with autocast(self.dtype, self.accelerator, keep_casts=False):
                loss, result = compute(*inputs)
            self.accelerator.backward(self.scaler.scale(loss.requires_grad_()))  # all of its weights may be resting
        return result, self.accelerator.sync_gradients

    def step(self) -> None:
        """C5: each network's gradient is clipped by itself. C8: if any overflows, all skip the step."""
        networks, limit = defaultdict(list), self.stepping.max_grad_norm
        for group in self.adam.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight.grad = weight.grad.to_dense()
                networks[group["network"]].append(weight)
        self.scaler.unscale_(self.adam)
        norms = {}
        if limit or self.scaler.is_enabled():
            norms = {name: clip_grad_norm_(weights, limit or math.inf) for name, weights in networks.items()}
        if self.scaler.is_enabled() and not math.isfinite(sum(norms.values())):
            self.skip()
        else:
            self.optimizer.step()
            self.norms = norms
        self.scaler.update()
        self.optimizer.zero_grad()

    def skip(self) -> None:
        self.skipped += 1
        hopeless = "fp16 gradients are not finite even at a loss scale of 1, so nothing is saved from them"
        require(self.scaler.get_scale() > 1, f"{hopeless}; pass --dtype bf16, which --allow_changes accepts")

    def keep_average(self, weights: dict[str, Tensor], decay: float, offload: bool) -> None:
        """C1: a copy of these weights, which follows them after each step. In fp32, such small moves are not lost."""

        def start(weight: Tensor) -> Tensor:
            return weight.detach().to("cpu" if offload else weight.device, torch.float32, copy=True)

        def follow(adam: torch.optim.Optimizer, *_: Any) -> None:
            for weight in (weight for group in adam.param_groups for weight in group["params"] if weight in averages):
                averages[weight].lerp_(weight.detach().to(averages[weight]), 1 - decay)

        averages = self.start_averages(weights.values(), start)
        self.adam.register_step_post_hook(follow)
        self.average = {name: averages.get(weight, weight) for name, weight in weights.items()}  # see `average_name`

    def start_averages(self, weights: Iterable[Tensor], start: Callable[[Tensor], Tensor]) -> dict[Tensor, Tensor]:
        """By the tensor that Adam moves."""
        return {weight: start(weight) for weight in weights}

    def metrics(self, stage: str) -> dict[str, float]:
        """Those of the update's last step. A network that trains only adapters gives their rate as its own."""
        found = {group["name"].replace("lora_", ""): group["lr"] for group in self.groups}
        found |= {group["name"]: group["lr"] for group in self.groups}
        found |= {f"{network}grad_norm": float(norm) for network, norm in self.norms.items()}
        if self.router_terms:
            found["router_loss"] = float(self.accelerator.reduce(torch.stack(self.router_terms).mean(), "mean"))
        if self.scaler.is_enabled():
            found |= {"loss_scale": self.scaler.get_scale(), "skipped_steps": self.skipped}
        return {f"{stage}/{name}": value for name, value in found.items()}

    def warnings(self) -> Iterator[tuple[str, str]]:
        """At the end of a run: why it may have learnt less than was meant."""
        if 2 * self.skipped > self.steps:
            fix = "train longer, or try --dtype bf16"
            yield "skipped", f"fp16 overflowed in {self.skipped} of {self.steps} steps; {fix}"
        if self.stepping.warmup_steps >= self.steps:
            yield "warm-up", f"the run's {self.steps} steps ended before the full rate; try fewer --warmup_steps"

    # The rest reaches the weights and Adam's state, wherever they are held. All ranks must make the same calls.

    def is_finite(self, weights: Iterable[Tensor]) -> bool:
        return all(weight.isfinite().all() for weight in weights)

    def moments(self, weight: Tensor) -> list[str]:
        """The names of what Adam keeps for it."""
        return list(self.adam.state.get(weight, {}))

    def read(self, weight: Tensor, moment: str = "") -> Tensor:
        """The whole of a weight, or of one of its moments."""
        return self.adam.state[weight][moment] if moment else weight.detach()

    def write(self, weight: Tensor, value: Tensor, moment: str = "") -> None:
        if moment:
            self.adam.state[weight][moment] = value.to(weight.device, copy=True)
        else:
            weight.detach().copy_(value)

    def collect(self, wanted: dict[Any, tuple[Any, str]]) -> dict[Any, Tensor]:
        """`read` of each, on the main rank's CPU. The other ranks keep nothing."""
        each = ((key, self.read(*source)) for key, source in wanted.items())
        return {key: tensor.cpu().contiguous() for key, tensor in each if self.accelerator.is_main_process}

    def make_whole(self) -> None:
        """End the training, and leave the main rank an ordinary model, and `average`, to save."""
