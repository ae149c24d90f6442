"""How many bytes a run holds in each of its phases."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..settings.errors import require
from .shapes import KEPT_WHOLE, Shape

GIB = 2**30
IMPORTS = 0.55 * GIB  # Python, torch and transformers, in main memory
CUDA = 0.8 * GIB  # a GPU's context and workspaces
FOUR_BIT = 0.5 + 4 / 64  # bytes a weight, with its share of a scale
HEADROOM = 0.9  # advice fills this share of the memory, since an allocator wastes some
Flags = dict[str, Any]  # a trainer's settings, by their dotted names
Parts = dict[str, float]  # bytes, by what holds them


class Machine(NamedTuple):
    gpus: int  # 0 is one process on the CPU
    gpu_gib: float
    host_gib: float


@dataclass(frozen=True)
class Choice:
    """The settings that advice may change."""

    dtype: str
    lora_rank: int
    accumulation: int
    rollout: int
    checkpointing: bool
    offload_reference: bool
    offload_reward: bool
    zero_stage: int  # 0 is no DeepSpeed
    offload_optimizer: bool
    four_bit: bool = False

    @property
    def size(self) -> int:
        """The bytes of a number in a product."""
        return 4 if self.dtype == "fp32" else 2


class Placement(NamedTuple):
    """Where a model is held."""

    stage: int  # of ZeRO; 0 splits nothing
    offloads_optimiser: bool
    offloads_weights: bool


class Network(NamedTuple):
    """A model that trains."""

    shape: Shape
    frozen: float  # weights
    trained: float
    cast: float  # those of the trained ones that a product reads, and so autocast copies
    is_adapted: bool
    only_adapters: bool
    checkpointing: bool
    small_adapters: int = 0  # weights
    quantised: int = 0  # those of the frozen ones that are held in 4 bits


def adapt(shape: Shape, weights: int, flags: Flags, choice: Choice, prefix: str = "") -> Network:
    def own(name: str, otherwise: Any) -> Any:
        return otherwise if not prefix or flags[prefix + name] is None else flags[prefix + name]

    rank, checkpointing = own("lora_rank", choice.lora_rank), own("gradient_checkpointing", choice.checkpointing)
    linear = sum(map(math.prod, shape.linears.values()))
    if not rank:
        return Network(shape, 0, weights, linear, False, False, checkpointing)
    parts = own("lora_targets", flags["lora_targets"]).replace(",", " ").split() or [""]
    for part in parts:
        unknown = f"the LoRA target {part!r} is in no layer; name one such as {next(iter(shape.linears))}"
        require(any(part in name for name in shape.linears), unknown)
    targets = [sizes for name, sizes in shape.linears.items() if any(part in name for part in parts)]
    adapters, adapted = rank * sum(map(sum, targets)), sum(map(math.prod, targets))
    small = sum(rank * size for sizes in targets for size in sizes if rank * size <= KEPT_WHOLE)
    if own("lora_train_rest", flags["lora_train_rest"]):
        cast = linear - adapted + adapters
        return Network(shape, adapted, weights - adapted + adapters, cast, True, False, checkpointing, small)
    quantised = quantisable(shape) if choice.four_bit and not prefix else 0
    return Network(shape, weights, adapters, adapters, True, True, checkpointing, small, quantised)


def quantisable(shape: Shape) -> int:
    exact = "query_key_value" if shape.has_exact_attention else ""
    return sum(math.prod(sizes) for name, sizes in shape.linears.items() if name.rpartition(".")[2] != exact)


def layer_bytes(network: Network, size: int, length: int, spread: float) -> float:
    """What one layer keeps of one token for the backward pass. Attention reads `spread` cells for each token."""
    shape = network.shape
    readers = len(shape.linears) // shape.layers - 2 if size == 2 else 2  # under autocast, each casts its own input
    norms = 2 * 4 * shape.width * shape.norm_copies + readers * size * shape.width
    attention = shape.attention_size(size) * (spread * 2 * (shape.width + shape.key_width) + shape.width)
    scores = 0 if shape.is_fused(size) else (4 + size) * shape.heads * length
    mlp_copies = shape.mlp_copies + 1 if network.is_adapted and size == 2 else shape.mlp_copies
    return norms + attention + scores + size * shape.mlp_width * mlp_copies


def kept_bytes(network: Network, size: int, tokens: float, length: int, spread: float = 1) -> float:
    """The activations of a pass with gradients. Checkpointing keeps each layer's input, and one layer in full."""
    layer, layers = layer_bytes(network, size, length, spread), network.shape.layers
    return tokens * (4 * network.shape.width * layers + layer if network.checkpointing else layer * layers)


def passing_bytes(shape: Shape, size: int, tokens: float, length: int) -> float:
    """What a layer holds for a moment, in a pass with no gradients."""
    scores = 0 if shape.is_fused(size) else 8 * shape.heads * length
    return tokens * (12 * shape.width + size * (shape.width + min(shape.mlp_copies + 1, 3) * shape.mlp_width) + scores)


def sampling_parts(shape: Shape, size: int, rows: int, queries: int, query: int, response: int) -> Parts:
    cache = 2 * shape.layers * shape.key_width * shape.attention_size(size) * rows * (query + response)
    work = max(passing_bytes(shape, size, queries * query, query), 16 * rows * shape.vocabulary)
    return {"cache": cache, "activations": work}


class Job:
    """A trainer with its flags and models, on a machine."""

    def __init__(self, trainer: str, flags: Flags, shapes: dict[str, Shape], machine: Machine) -> None:
        self.trainer, self.flags, self.shapes, self.machine = trainer, flags, shapes, machine
        self.prefix = "ppo." if trainer == "policy" else ""
        self.batch = flags[f"{self.prefix}local_batch_size"]
        self.minibatch = self.batch // flags.get("ppo.nminibatches", 1)
        self.query, self.response = flags["task.query_length"], flags["task.response_length"]
        self.ranks = max(machine.gpus, 1)
        given = [name for name, value in flags.items() if value is not None and value is not False]
        needs_launch = any(re.search("zero_stage|critic.offload|stay_sharded", name) for name in given)
        self.least_stage = 3 if flags["offload_param"] else int(needs_launch)

    def networks(self, choice: Choice) -> dict[str, Network]:
        base, critic = self.shapes["base"], self.shapes.get("critic")
        name = "reward model" if self.trainer == "reward" else "policy"
        networks = {name: adapt(base, base.total, self.flags, choice)}
        return networks | ({"critic": adapt(critic, critic.trunk, self.flags, choice, "critic.")} if critic else {})

    def samples(self) -> bool:
        """Whether the reward trainer needs a reference."""
        normalises = self.flags["normalize_before"] or self.flags["normalize_after"]
        return normalises and self.flags["normalize_to"] == "samples" or self.flags["print_sample_output_freq"] > 0

    def frozen_bytes(self, networks: dict[str, Network], size: int, exact_size: int = 4) -> Parts:
        """A frozen model costs nothing if it is a trained one with its adapters off."""
        base, reward = self.shapes["base"], self.shapes.get("reward")
        parts: Parts = {}
        pays_kl = self.trainer == "policy" and (self.flags["ppo.advantage"] == "gae" or self.flags["rewards.kl_coef"])
        has_reference = pays_kl or self.flags.get("kl_budget") or (self.trainer == "reward" and self.samples())
        if self.flags.get("reference_model") or (has_reference and not next(iter(networks.values())).only_adapters):
            parts["reference"] = size * base.total + (exact_size - size) * base.exact
        if reward and not (
            "critic" in networks and networks["critic"].only_adapters and not self.flags["critic.model"]
        ):
            parts["reward model"] = size * reward.trunk + (exact_size - size) * reward.exact
        return parts

    def placement(self, name: str, choice: Choice) -> Placement:
        """C6: unless flags say otherwise, a critic goes as the policy does, and a frozen model splits with its twin."""

        def own(flag: str, otherwise: Any) -> Any:
            return otherwise if self.flags.get(flag) is None or not choice.zero_stage else self.flags[flag]

        stage, optimiser, weights = choice.zero_stage, choice.offload_optimizer, self.flags["offload_param"]
        is_reward = name == "reward model" and self.trainer == "policy"
        if name == "critic" or is_reward:
            stage, optimiser = own("critic.zero_stage", stage), own("critic.offload_optimizer", optimiser)
            weights = own("critic.offload_param", weights)
        if name == "reference" or is_reward:
            stage = own(f"{name.split()[0]}_zero_stage", 3 if stage == 3 else 0)
            return Placement(stage, False, choice.offload_reward if is_reward else choice.offload_reference)
        return Placement(stage, optimiser, weights and stage == 3)

    def share(self, place: Placement, stage: int) -> float:
        """A rank's share of what ZeRO splits from a stage on: the optimiser (1), gradients (2) or weights (3)."""
        return 1 / self.ranks if place.stage >= stage else 1

    def queries_among(self, rows: int) -> int:
        """A pack holds a group's query once. Minibatches part the groups."""
        is_shared = self.shapes["base"].is_packed and self.flags.get("ppo.nminibatches") == 1
        return rows // math.gcd(rows, self.flags["ppo.group_size"]) if is_shared else rows

    def training_parts(self, networks: dict[str, Network], choice: Choice, size: int) -> Parts:
        """The activations of one micro-batch, in which every row is as long as it may be."""
        base, rows = self.shapes["base"], self.minibatch // choice.accumulation
        length = self.flags.get("max_length") or self.query + self.response
        tokens, spread, logits = float(rows * length), 1.0, 0.0
        if self.trainer == "reward":
            count = self.flags["labels.num_labels"]
            shared = min(self.query, max(length - self.response, 0)) if base.is_packed else 0
            tokens = rows * (shared + count * (length - shared))
            spread = rows * (1 if 2 * shared > length else count) * length / tokens  # see the trainers' `divide`
        else:
            if (queries := self.queries_among(rows)) < rows and not self.flags["pretraining.dataset"]:
                tokens = queries * self.query + rows * self.response
                spread = (queries if 2 * self.query > length else rows) * length / tokens
            count = rows * (length if self.trainer == "sft" or self.flags["pretraining.dataset"] else self.response)
            logits = 4 * min(count * base.vocabulary, 2**24) + 16 * 2048 * count
            logits = logits if base.is_plain else 16 * count * base.vocabulary
        kept = sum(kept_bytes(network, size, tokens, length, spread) for network in networks.values())
        return {"activations": kept + max(logits, passing_bytes(base, size, tokens, length))}

    def resident_parts(self, networks: dict[str, Network], choice: Choice) -> tuple[Parts, Parts]:
        """What a rank holds throughout: on its device, and offloaded."""
        held: Parts = defaultdict(float)
        away: Parts = defaultdict(float)

        def add(name: str, count: float, is_offloaded: bool) -> None:
            (away if is_offloaded and self.machine.gpus else held)[name] += count

        # DeepSpeed holds all weights in the run's dtype, and counts the trained ones' master copy as the optimiser's.
        size, exact_size = choice.size, choice.size if choice.zero_stage else 4
        frozen_sizes = (2, 2) if choice.zero_stage and self.flags.get("deepspeed") else (size, exact_size)
        for name, count in self.frozen_bytes(networks, *frozen_sizes).items():
            place = self.placement(name, choice)
            if choice.four_bit and name == "reference":
                count -= (size - FOUR_BIT) * quantisable(self.shapes["base"])
            add(name, count * self.share(place, 3), place.offloads_weights)
        for name, part in networks.items():
            place = self.placement(name, choice)
            exact = part.trained + part.shape.exact if part.only_adapters else part.trained
            weights = size * (part.frozen + part.trained) + (exact_size - size) * exact
            weights -= (size - FOUR_BIT) * part.quantised
            add(name, weights * self.share(place, 3), place.offloads_weights)
            if place.stage == 3:
                held[name] += size * (part.shape.small + part.small_adapters)
            shard = part.trained * self.share(place, 1)
            add("optimiser", (12 if place.stage else 8) * shard, place.offloads_optimiser)
            if name == "policy" and self.flags.get("ema_decay"):
                add("moving average", 4 * shard, place.offloads_optimiser or choice.offload_reference)
            if place.stage:  # two buckets and, at stage 3 (C7), the output layer and the weights gathered ahead
                gathered = min(part.shape.total, part.shape.output_layer + 6e7) if place.stage == 3 else 0
                held["ranks' buffers"] += size * (2 * min(part.trained, 5e8) + gathered)
            elif self.ranks > 1:
                held["ranks' buffers"] += 4 * part.trained
        return held | {"libraries": CUDA if self.machine.gpus else IMPORTS}, away

    def gradient_bytes(self, networks: dict[str, Network], choice: Choice) -> float:
        """ZeRO sums them in the run's dtype at stage 1 and else in fp32, and copies its share to fp32 for a step."""
        count = 0.0 if next(iter(networks.values())).only_adapters else 4.0 * self.shapes["base"].output_layer
        for name, part in networks.items():
            place = self.placement(name, choice)
            share = 0 if place.offloads_optimiser else 4 * self.share(place, 1)
            count += part.trained * {0: 4, 1: choice.size + share}.get(place.stage, 2 * share)
        return count

    def copy_bytes(self, network: Network, size: int, uses_autocast: bool) -> float:
        """Of the matrices that are merged or rounded before a compiled step reads them."""
        linear = sum(map(math.prod, network.shape.linears.values()))
        if network.is_adapted:
            return 0 if network.quantised else size * linear
        return size * (linear + network.shape.output_layer) if uses_autocast else 0

    def disk(self, choice: Choice) -> float:
        """The most at once: two checkpoints, or one and the saved models. Snapshots are not counted."""
        networks = self.networks(choice).values() if self.flags["save_path"] else []
        checkpoint = 12 * sum(part.trained for part in networks) if self.flags["checkpoint_every"] else 0
        average = 4 * self.shapes["base"].total if networks and self.flags.get("ema_decay") else 0
        return checkpoint + max(checkpoint, 4 * sum(part.frozen + part.trained for part in networks)) + 2 * average

    def plan(self, choice: Choice) -> tuple[dict[str, Parts], float]:
        """One device's bytes in each phase, and the main memory that a machine with GPUs needs besides."""
        networks, base, size = self.networks(choice), self.shapes["base"], choice.size
        held, away = self.resident_parts(networks, choice)
        whole = (name for name in self.frozen_bytes(networks, size) if not self.placement(name, choice).stage)
        visitor = {"visiting model": max((away[name] for name in whole), default=0)}
        uses_autocast = size == 2 and not choice.zero_stage
        casts = {name: 2 * part.cast if uses_autocast else 0 for name, part in networks.items()}

        gradients = {"gradients": self.gradient_bytes(networks, choice)}
        # After a lone micro-batch, gradients appear only as fast as the activations go.
        accumulates = choice.accumulation > 1 or choice.zero_stage or self.flags.get("pretraining.dataset")
        step = self.training_parts(networks, choice, size) | (gradients if accumulates else {})
        step["half copies"] = sum(casts[name] for name, part in networks.items() if not part.checkpointing)
        phases = {"training": held | step, "stepping": held | gradients}
        rolling = held | {"half copies": sum(casts.values())}
        if self.trainer != "reward" or self.samples():
            at_once = {"policy": min(choice.rollout, self.batch), "reward": choice.rollout, "sft": self.batch}
            rows = at_once[self.trainer]
            work = sampling_parts(base, size, rows, self.queries_among(rows), self.query, self.response)
            samplers = ["policy", "reference"] if self.trainer == "reward" else ["policy"]
            is_split = any(self.placement(name, choice).stage == 3 for name in samplers)
            work["gathered model"] = size * base.total if is_split and not self.flags["stay_sharded"] else 0
            if self.flags["compile"]:  # see `ready_weights`
                work["sampler's copy"] = self.copy_bytes(next(iter(networks.values())), size, uses_autocast)
                work["half copies"] = 0
            phases["sampling"] = rolling | work | (visitor if self.trainer == "reward" else {})
        if self.trainer == "policy":
            rows, length = min(self.minibatch // choice.accumulation, choice.rollout), self.query + self.response
            phases["scoring"] = rolling | visitor | {"activations": passing_bytes(base, size, rows * length, length)}

        saved = networks.values() if self.flags["save_path"] else []
        if not self.machine.gpus:  # adapters are merged in fp32
            unrounded = sum((size - FOUR_BIT) * part.quantised for part in networks.values())
            merging = max((part.frozen * (4 - size) + unrounded for part in saved), default=0)
            if unrounded:
                phases = {"loading": held | {"unrounded weights": unrounded}} | phases
            return phases | {"saving": held | {"merged model": merging}}, 0
        trained_size = size if choice.zero_stage or next(iter(networks.values())).only_adapters else 4
        loading = base.total * (trained_size + size) * (1 if choice.zero_stage == 3 else self.ranks)
        # The main rank collects whole tensors in fp32: a checkpoint's weights and two moments, or the saved models.
        kept = sum(part.frozen + part.trained for part in saved)
        trained = sum(part.trained for part in saved) if self.flags["checkpoint_every"] else 0
        average = networks["policy"].trained if saved and self.flags.get("ema_decay") else 0
        saving = 4 * (max(kept, 3 * trained) + average)
        staying = self.ranks * (sum(away.values()) + away["optimiser"] * 2 / 3)  # with its gradients, twice
        return phases, self.ranks * 4 * IMPORTS + max(loading, staying + saving)

    def peak(self, choice: Choice) -> float:
        return max(sum(parts.values()) for parts in self.plan(choice)[0].values())

    def fits(self, choice: Choice) -> bool:
        room = self.machine.gpu_gib if self.machine.gpus else self.machine.host_gib
        return self.peak(choice) <= HEADROOM * room * GIB and self.plan(choice)[1] <= self.machine.host_gib * GIB
