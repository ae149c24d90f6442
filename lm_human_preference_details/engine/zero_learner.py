"""The learner under DeepSpeed."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn

from ..settings.common import Placement, Stepping
from ..settings.errors import require
from .learner import DIVERGED, Groups, Learner, make_adam
from .models import replace_weights
from .precision import DTYPES
from .zero import engine_settings, is_split, start_engine

Networks = dict[str, tuple[Sequence[nn.Module], Placement]]  # by the prefix of their groups: each engine's modules


@contextlib.contextmanager
def holding_still(adam: torch.optim.Optimizer, rates: Sequence[str] | None = None) -> Iterator[None]:
    """For this while, each of its steps finds no weights to move, or none at these `rates`."""
    groups = adam.param_groups

    def moving() -> Groups:
        return [group for group in adam.param_groups if rates is not None and group["name"] not in rates]

    hide = adam.register_step_pre_hook(lambda *_: setattr(adam, "param_groups", moving()))
    with hide, adam.register_step_post_hook(lambda *_: setattr(adam, "param_groups", groups)):
        yield


class Network(nn.ModuleList):
    """An engine's modules. Its pass is whatever computation with them it is given."""

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class ZeroLearner(Learner):
    """Under DeepSpeed, each network has an engine and an Adam. Its weights are in the run's dtype, and Adam steps this
    rank's flat share of their master copy in fp32.

    Not through `accelerator.prepare`, which holds one engine, and whose backward pass also steps.
    """

    average_name = "average"

    def __init__(self, *usual: Any, networks: Networks) -> None:
        self.networks, self.passes = networks, 0
        self.cuts: list[tuple[str, Tensor, Any]] = []  # from `second_pass`, in the micro-batch under way
        super().__init__(*usual)

    def prepare(self, groups: Groups) -> None:
        self.engines, self.members, self.groups, self.forward = {}, {}, [], self.model
        for name, (parts, placement) in self.networks.items():
            own, root = [group for group in groups if group["network"] == name], Network(parts)
            self.members[name] = [list(group["params"]) for group in own]  # DeepSpeed puts its shares in their place
            trained = set(itertools.chain(*self.members[name]))
            for weight in root.parameters():
                weight.requires_grad_(weight in trained)
                weight.data = weight.data.to(DTYPES[placement.dtype])
            adam = make_adam(own, self.stepping)
            settings = engine_settings(root, placement, self.accelerator, self.stepping.max_grad_norm)
            self.engines[name] = start_engine(root, settings, adam)
            self.groups += adam.param_groups
            # Adam would make these at its first step, too late for a checkpoint to fill them.
            self.add_state(name, "step", lambda master: master.new_zeros(()))
            for moment in ("exp_avg", "exp_avg_sq"):
                self.add_state(name, moment, torch.zeros_like)
        self.adam = self.engines[""].basic_optimizer

    def masters(self, network: str) -> list[Tensor]:
        """This rank's shares."""
        engine = self.engines[network]
        if engine.zero_optimization_stage() == 3:
            return engine.optimizer.fp32_partitioned_groups_flat
        return [group["params"][0] for group in engine.basic_optimizer.param_groups]

    def add_state(self, network: str, name: str, start: Callable[[Tensor], Tensor]) -> None:
        """Give each share a tensor in Adam's state, where `read` and `write` find any weight's part of it."""
        from deepspeed.utils import lazy_init_hp_params_optimizer_state as link

        engine = self.engines[network]
        for index, master in enumerate(self.masters(network)):
            engine.basic_optimizer.state[master][name] = start(master)
            if engine.zero_optimization_stage() < 3:
                link(self.members[network][index], master, engine.basic_optimizer.state)

    def start_averages(self, weights: Iterable[Tensor], start: Callable[[Tensor], Tensor]) -> dict[Tensor, Tensor]:
        """Beside Adam's moments, they are split as those are."""
        self.add_state("", self.average_name, start)
        return {master: state[self.average_name] for master, state in self.adam.state.items()}

    def through(self, network: str, compute: Callable[..., Any], *inputs: Any) -> Any:
        engine = self.engines[network]
        engine.set_gradient_accumulation_boundary(self.passes == 0)
        if self.scaler.is_enabled():
            engine.optimizer.loss_scale = self.scaler.get_scale()
        return engine(lambda: compute(*inputs))

    def second_pass(self, network: str, compute: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """A pass of a second network. It is cut from the loss, since each engine must run its own backward pass."""
        if not torch.is_grad_enabled():
            return compute(*inputs)
        output = self.through(network, compute, *inputs)
        self.cuts.append((network, output, stand_in := output.detach().requires_grad_()))
        return stand_in

    def accumulate(self, compute: Callable[..., tuple[Tensor, Any]], *inputs: Any) -> tuple[Any, bool]:
        self.passes = (self.passes + 1) % self.accelerator.gradient_accumulation_steps
        results: list[Any] = []

        def loss_alone() -> Tensor:  # DeepSpeed's hooks look into whatever passes through them
            results.extend(compute(*inputs))
            return results[0]

        with contextlib.ExitStack() as stack:
            for weight in self.resting_weights[-1:]:  # an engine fails if it finds no gradient, so the last gets zeros
                stack.enter_context(weight.requires_grad_().register_hook(torch.zeros_like))
            self.engines[""].backward(self.through("", loss_alone))
        while self.cuts:
            network, output, stand_in = self.cuts.pop()
            loss = (output * stand_in.grad).sum() / self.scaler.get_scale()  # the gradient that the cut held back
            self.engines[network].backward(loss, scale_wrt_gas=False)
        return results[1], self.passes == 0

    def step(self) -> None:
        """C5: each engine clips by itself. C8: if any overflows, all skip the step."""
        optimizers = [engine.optimizer for engine in self.engines.values()]
        overflows = self.scaler.is_enabled() and sum(optimizer.has_overflow() for optimizer in optimizers) > 0
        for engine in self.engines.values():
            with holding_still(engine.basic_optimizer, None if overflows else self.resting):
                engine.step()  # which also clears the gradients
            is_fine = overflows or engine.was_step_applied()
            require(is_fine, f"a gradient is not finite at step {self.steps}, {DIVERGED}")
        if overflows:
            self.skip()
        elif self.stepping.max_grad_norm or self.scaler.is_enabled():
            self.norms = {name: float(engine.get_global_grad_norm()) for name, engine in self.engines.items()}
        # The scaler learns of an overflow only by finding one in a gradient.
        probe = nn.Parameter(self.scaler.scale(torch.zeros(1, device=self.accelerator.device)))
        probe.grad = torch.full_like(probe, math.inf if overflows else 0)
        self.scaler.unscale_(torch.optim.SGD([probe]))
        self.scaler.update()

    def is_finite(self, weights: Iterable[Tensor]) -> bool:
        mine = all(master.isfinite().all() for network in self.engines for master in self.masters(network))
        return all(gather_object([mine]))

    def states(self, weight: Tensor | None = None) -> list[dict[str, Tensor]]:
        """Of this rank's shares: all, or those of one weight's group, since a group that has rested is steps behind."""
        return [
            engine.basic_optimizer.state[master]
            for name, engine in self.engines.items()
            for n, master in enumerate(self.masters(name))
            if weight is None
            or weight in set(self.members[name][getattr(engine.optimizer, "sub_group_to_group_id", {}).get(n, n)])
        ]

    def moments(self, weight: Tensor) -> list[str]:
        return ["step", "exp_avg", "exp_avg_sq"] if weight.requires_grad else []

    def read(self, weight: Tensor, moment: str = "") -> Tensor:
        import deepspeed

        if moment == "step":
            return self.states(weight)[0]["step"].clone()
        if moment:
            return deepspeed.utils.safe_get_full_optimizer_state(weight, moment)
        if weight.requires_grad:
            return deepspeed.utils.safe_get_full_fp32_param(weight)
        with deepspeed.zero.GatheredParameters([weight]):
            return weight.detach().to(torch.float32, copy=True)

    def write(self, weight: Tensor, value: Tensor, moment: str = "") -> None:
        from deepspeed import utils, zero

        if moment == "step":
            for state in self.states(weight):
                state["step"].copy_(value)
            return
        if is_split(weight):  # DeepSpeed's own way fails for a size that the ranks do not divide
            ranks, rank = self.accelerator.num_processes, self.accelerator.process_index
            share = F.pad(value.flatten(), (0, -value.numel() % ranks)).chunk(ranks)[rank]
            utils.safe_set_local_optimizer_state(weight, share, moment or None)
        else:
            utils.safe_set_full_optimizer_state(weight, value, moment or None)
        if not moment:  # that was the master copy
            with zero.GatheredParameters([weight], modifier_rank=0):
                weight.data.copy_(value)

    def make_whole(self) -> None:
        self.average = self.collect({name: (weight, self.average_name) for name, weight in self.average.items()})
        weights = self.collect({weight: (weight, "") for weight in self.model.parameters()})
        for engine in self.engines.values():
            engine.destroy()
        if self.accelerator.is_main_process:
            replace_weights(self.model, weights.__getitem__)
            self.model.cpu()


def make_learner(
    model: nn.Module, groups: Groups, stepping: Stepping, networks: Networks, accelerator: Accelerator
) -> Learner:
    _, placement = networks[""]
    if not placement.zero_stage:
        return Learner(model, groups, stepping, placement.dtype, accelerator)
    return ZeroLearner(model, groups, stepping, placement.dtype, accelerator, networks=networks)
