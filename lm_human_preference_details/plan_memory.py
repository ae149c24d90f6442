"""Say how much memory a run needs, and the cheapest settings that fit. It reads a model's config, and no weights.

    lmhp-plan --gpus 8 --gpu_gib 80 --task summarize --base_model facebook/opt-6.7b

Any flag that is not listed below is the trainer's. docs/memory.md gives the method, and how close it comes.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
from rich.console import Console
from rich.table import Column, Table

if not __package__:  # run as a file, perhaps from a clone that is not installed
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from lm_human_preference_details.tool_basics import flatten, printable

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


SCRIPTS = Path(__file__).resolve().parent
GIB = 2**30
IMPORTS = 0.55 * GIB  # Python, torch and transformers, in main memory
CUDA = 0.8 * GIB  # a GPU's context and workspaces
HEADROOM = 0.9  # advice fills this share of the memory, since an allocator wastes some
KEPT_WHOLE = 10**4  # C7: a tensor of so many weights is not worth gathering for each use
Flags = dict[str, Any]  # a trainer's settings, by their dotted names
Parts = dict[str, float]  # bytes, by what holds them


class Shape(NamedTuple):
    trunk: int  # weights, without an output layer that is not tied to the embedding
    total: int
    exact: int  # those that stay in fp32 when frozen: norms, biases, and tables with arithmetic of their own
    small: int  # those in tensors that stage 3 keeps whole
    linears: dict[str, tuple[int, ...]]  # the inputs and outputs of each linear layer of the trunk
    layers: int
    width: int
    heads: int
    key_width: int  # of the keys of one layer, and of its values
    mlp_width: int
    mlp_copies: int  # tensors of that width which a layer keeps for the backward pass
    norm_copies: int  # an RMSNorm keeps its input and its result
    vocabulary: int
    output_layer: int  # weights
    is_packed: bool  # whether the trainers' fast path serves it
    is_plain: bool  # whether their blockwise softmax does
    has_flash: bool  # whether its attention does without a [heads, L, L] tensor

    def is_fused(self, size: int) -> bool:
        """In fp32 the trainers keep fused attention only for the families whose keys they can centre."""
        return self.has_flash and (self.is_plain or size == 2)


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


# ---- Counting bytes


def adapt(shape: Shape, weights: int, flags: Flags, choice: Choice, prefix: str = "") -> Network:
    def own(name: str, otherwise: Any) -> Any:
        return otherwise if not prefix or flags[prefix + name] is None else flags[prefix + name]

    rank, checkpointing = own("lora_rank", choice.lora_rank), own("gradient_checkpointing", choice.checkpointing)
    linear = sum(map(math.prod, shape.linears.values()))
    if not rank:
        return Network(shape, 0, weights, linear, False, False, checkpointing)
    parts = own("lora_targets", flags["lora_targets"]).replace(",", " ").split() or [""]
    for part in parts:
        if not any(part in name for name in shape.linears):
            raise ValueError(f"the LoRA target {part!r} is in no layer; name one such as {next(iter(shape.linears))}")
    targets = [sizes for name, sizes in shape.linears.items() if any(part in name for part in parts)]
    adapters, adapted = rank * sum(map(sum, targets)), sum(map(math.prod, targets))
    small = sum(rank * size for sizes in targets for size in sizes if rank * size <= KEPT_WHOLE)
    if own("lora_train_rest", flags["lora_train_rest"]):
        cast = linear - adapted + adapters
        return Network(shape, adapted, weights - adapted + adapters, cast, True, False, checkpointing, small)
    return Network(shape, weights, adapters, adapters, True, True, checkpointing, small)


def layer_bytes(network: Network, size: int, length: int, spread: float) -> float:
    """What one layer keeps of one token for the backward pass. Attention reads `spread` cells for each token."""
    shape = network.shape
    readers = len(shape.linears) // shape.layers - 2 if size == 2 else 2  # under autocast, each casts its own input
    norms = 2 * 4 * shape.width * shape.norm_copies + readers * size * shape.width
    attention = size * (spread * 2 * (shape.width + shape.key_width) + shape.width)
    scores = 0 if shape.is_fused(size) else (4 + size) * shape.heads * length
    return norms + attention + scores + size * shape.mlp_width * (shape.mlp_copies + (network.is_adapted and size == 2))


def kept_bytes(network: Network, size: int, tokens: float, length: int, spread: float = 1) -> float:
    """The activations of a pass with gradients. Checkpointing keeps each layer's input, and one layer in full."""
    layer, layers = layer_bytes(network, size, length, spread), network.shape.layers
    return tokens * (4 * network.shape.width * layers + layer if network.checkpointing else layer * layers)


def passing_bytes(shape: Shape, size: int, tokens: float, length: int) -> float:
    """What a layer holds for a moment, in a pass with no gradients."""
    scores = 0 if shape.is_fused(size) else 8 * shape.heads * length
    return tokens * (12 * shape.width + size * (shape.width + min(shape.mlp_copies + 1, 3) * shape.mlp_width) + scores)


def sampling_parts(shape: Shape, size: int, rows: int, query: int, response: int) -> Parts:
    cache = 2 * shape.layers * shape.key_width * size * rows * (query + response)
    work = max(passing_bytes(shape, size, rows * query, query), 16 * rows * shape.vocabulary)
    return {"cache": cache, "activations": work}


class Job:
    """A trainer with its flags and models, on a machine."""

    def __init__(self, trainer: str, flags: Flags, shapes: dict[str, Shape], machine: Machine) -> None:
        self.trainer, self.flags, self.shapes, self.machine = trainer, flags, shapes, machine
        self.prefix = "ppo." * (trainer == "policy")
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
            stage = own(f"{name.split()[0]}_zero_stage", 3 * (stage == 3))
            return Placement(stage, False, choice.offload_reward if is_reward else choice.offload_reference)
        return Placement(stage, optimiser, weights and stage == 3)

    def share(self, place: Placement, stage: int) -> float:
        """A rank's share of what ZeRO splits from a stage on: the optimiser (1), gradients (2) or weights (3)."""
        return 1 / self.ranks if place.stage >= stage else 1

    def training_parts(self, networks: dict[str, Network], choice: Choice, size: int) -> Parts:
        """The activations of one micro-batch, in which every row is as long as it may be."""
        base, rows = self.shapes["base"], self.minibatch // choice.accumulation
        length = self.flags.get("max_length") or self.query + self.response
        tokens, spread, logits = float(rows * length), 1.0, 0.0
        if self.trainer == "reward":
            count = self.flags["labels.num_labels"]
            shared = min(self.query, max(length - self.response, 0)) * base.is_packed
            tokens = rows * (shared + count * (length - shared))
            spread = rows * (1 if 2 * shared > length else count) * length / tokens  # see the trainers' `divide`
        else:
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
            add(name, count * self.share(place, 3), place.offloads_weights)
        for name, part in networks.items():
            place, exact = self.placement(name, choice), part.trained + part.shape.exact * part.only_adapters
            weights = size * (part.frozen + part.trained) + (exact_size - size) * exact
            add(name, weights * self.share(place, 3), place.offloads_weights)
            held[name] += size * (part.shape.small + part.small_adapters) * (place.stage == 3)
            shard = part.trained * self.share(place, 1)
            add("optimiser", (12 if place.stage else 8) * shard, place.offloads_optimiser)
            if name == "policy" and self.flags.get("ema_decay"):
                add("moving average", 4 * shard, place.offloads_optimiser or choice.offload_reference)
            if place.stage:  # two buckets and, at stage 3 (C7), the output layer and the weights gathered ahead
                gathered = min(part.shape.total, part.shape.output_layer + 6e7) * (place.stage == 3)
                held["ranks' buffers"] += size * (2 * min(part.trained, 5e8) + gathered)
            elif self.ranks > 1:
                held["ranks' buffers"] += 4 * part.trained
        return held | {"libraries": CUDA if self.machine.gpus else IMPORTS}, away

    def gradient_bytes(self, networks: dict[str, Network], choice: Choice) -> float:
        """ZeRO sums them in the run's dtype at stage 1 and else in fp32, and copies its share to fp32 for a step."""
        count = 4.0 * self.shapes["base"].output_layer * (not next(iter(networks.values())).only_adapters)
        for name, part in networks.items():
            place = self.placement(name, choice)
            share = 4 * self.share(place, 1) * (not place.offloads_optimiser)
            count += part.trained * {0: 4, 1: choice.size + share}.get(place.stage, 2 * share)
        return count

    def plan(self, choice: Choice) -> tuple[dict[str, Parts], float]:
        """One device's bytes in each phase, and the main memory that a machine with GPUs needs besides."""
        networks, base, size = self.networks(choice), self.shapes["base"], choice.size
        held, away = self.resident_parts(networks, choice)
        whole = (name for name in self.frozen_bytes(networks, size) if not self.placement(name, choice).stage)
        visitor = {"visiting model": max((away[name] for name in whole), default=0)}
        casts = {name: 2 * part.cast * (size == 2 and not choice.zero_stage) for name, part in networks.items()}

        gradients = {"gradients": self.gradient_bytes(networks, choice)}
        # After a lone micro-batch, gradients appear only as fast as the activations go.
        accumulates = choice.accumulation > 1 or choice.zero_stage or self.flags.get("pretraining.dataset")
        step = self.training_parts(networks, choice, size) | (gradients if accumulates else {})
        step["half copies"] = sum(casts[name] for name, part in networks.items() if not part.checkpointing)
        phases = {"training": held | step, "stepping": held | gradients}
        rolling = held | {"half copies": sum(casts.values())}
        if self.trainer != "reward" or self.samples():
            at_once = {"policy": min(choice.rollout, self.batch), "reward": choice.rollout, "sft": self.batch}
            work = sampling_parts(base, size, at_once[self.trainer], self.query, self.response)
            samplers = ["policy"] + ["reference"] * (self.trainer == "reward")
            is_split = any(self.placement(name, choice).stage == 3 for name in samplers)
            work["gathered model"] = size * base.total * (is_split and not self.flags["stay_sharded"])
            phases["sampling"] = rolling | work | (visitor if self.trainer == "reward" else {})
        if self.trainer == "policy":
            rows, length = min(self.minibatch // choice.accumulation, choice.rollout), self.query + self.response
            phases["scoring"] = rolling | visitor | {"activations": passing_bytes(base, size, rows * length, length)}

        saved = networks.values() if self.flags["save_path"] else []
        if not self.machine.gpus:  # adapters are merged in fp32
            merging = max((part.frozen * (4 - size) for part in saved), default=0)
            return phases | {"saving": held | {"merged model": merging}}, 0
        trained_size = size if choice.zero_stage or next(iter(networks.values())).only_adapters else 4
        loading = base.total * (trained_size + size) * (1 if choice.zero_stage == 3 else self.ranks)
        # The main rank collects whole tensors in fp32: a checkpoint's weights and two moments, or the saved models.
        kept = sum(part.frozen + part.trained for part in saved)
        trained = sum(part.trained for part in saved) * bool(self.flags["checkpoint_every"])
        average = networks["policy"].trained if saved and self.flags.get("ema_decay") else 0
        saving = 4 * (max(kept, 3 * trained) + average)
        staying = self.ranks * (sum(away.values()) + away["optimiser"] * 2 / 3)  # with its gradients, twice
        return phases, self.ranks * 4 * IMPORTS + max(loading, staying + saving)

    def peak(self, choice: Choice) -> float:
        return max(sum(parts.values()) for parts in self.plan(choice)[0].values())

    def fits(self, choice: Choice) -> bool:
        room = self.machine.gpu_gib if self.machine.gpus else self.machine.host_gib
        return self.peak(choice) <= HEADROOM * room * GIB and self.plan(choice)[1] <= self.machine.host_gib * GIB


# ---- Advice


def slowness(job: Job, choice: Choice) -> float:
    """A rough guess at the time of a step, which only serves to rank the choices."""
    tokens = job.minibatch // choice.accumulation * (job.query + job.response)
    factors = [
        1 + 512 / tokens,
        1 + 4 * (job.trainer == "policy") / choice.rollout + 0.01 / choice.rollout,
        4 if job.machine.gpus and choice.dtype == "fp32" else 1,
        4 / 3 if choice.checkpointing else 1,
        1.05 ** (choice.offload_reference + choice.offload_reward),
        (1, 1.02, 1.04, 1.4)[choice.zero_stage],
        2 if choice.offload_optimizer else 1,
    ]
    return math.prod(factors)


def choices(job: Job, given: Choice, dtypes: list[str], lora_rank: int) -> Iterator[Choice]:
    accumulations = [count for count in range(1, job.minibatch + 1) if job.minibatch % count == 0]
    # The reward trainer rounds its samples up to whole rollouts, so a smaller one may normalise on fewer.
    most = min(given.rollout, job.batch) if job.trainer == "policy" else given.rollout
    rollouts = [given.rollout, *(most >> shift for shift in range(1, most.bit_length()))]
    launches = [(0, False)] + [(stage, False) for stage in (1, 2, 3) if job.machine.gpus > 1]
    launches += [(stage, True) for stage in (2, 3)[: job.machine.gpus]]
    apart = job.frozen_bytes(job.networks(replace(given, lora_rank=lora_rank)), 4) if job.machine.gpus else {}
    offloads = itertools.product(*((False, True)[: 1 + (name in apart)] for name in ("reference", "reward model")))
    for dtype, accumulation, rollout, checkpointing, offload, launch in itertools.product(
        dtypes, accumulations, rollouts, (False, True), offloads, launches
    ):
        if launch[0] >= job.least_stage:
            yield Choice(dtype, lora_rank, accumulation, rollout, checkpointing, *offload, *launch)


def advise(job: Job, given: Choice) -> Choice | None:
    """What changes the result comes last: half precision, unless a GPU's dtype was left open, and then LoRA."""
    same = [given.dtype, "bf16"] if job.machine.gpus and not job.flags["dtype"] else [given.dtype]
    half = [given.dtype.replace("fp32", "bf16")]
    for dtypes, rank in ((same, given.lora_rank), (half, given.lora_rank), (half, given.lora_rank or 16)):
        by_cost = sorted(choices(job, given, dtypes, rank), key=lambda choice: slowness(job, choice))
        if best := next(filter(job.fits, by_cost), None):
            return best
    return None


def as_command(job: Job, choice: Choice, words: list[str]) -> str:
    """The user's own words, less those that the choice sets."""
    values = {"dtype": choice.dtype, f"{job.prefix}gradient_accumulation_steps": choice.accumulation}
    values |= {f"{job.prefix}local_rollout_batch_size": choice.rollout} if job.trainer != "sft" else {}
    values |= {"lora_rank": choice.lora_rank} if choice.lora_rank else {}
    switches = {
        "gradient_checkpointing": choice.checkpointing,
        "offload_reference": choice.offload_reference,
        "offload_reward": choice.offload_reward,
        "deepspeed": choice.zero_stage and job.flags.get("deepspeed"),
    }
    kept, rest = [], iter(words)
    for word in rest:
        name = word.partition("=")[0].replace("-", "_").removeprefix("__") if word.startswith("--") else ""
        if name in values and "=" not in word:
            next(rest)
        elif name not in values and name.removeprefix("no_") not in switches:
            kept.append(word)
    kept += [word for name, value in values.items() for word in (f"--{name}", str(value))]
    kept += [f"--{name}" for name, is_on in switches.items() if is_on]
    launcher = "python"
    if choice.zero_stage or job.ranks > 1:
        how = f"--use_deepspeed --zero_stage {choice.zero_stage}" if choice.zero_stage else "--multi_gpu"
        how += " --offload_optimizer_device cpu" * choice.offload_optimizer
        launcher = f"accelerate launch {how} --num_processes {job.ranks}"
    return f"{launcher} {shlex.join([os.path.relpath(SCRIPTS / f'train_{job.trainer}_accelerate.py'), *kept])}"


# ---- Reading the flags and the configs


def open_config(name: str, trust_remote_code: bool = False) -> PreTrainedConfig:
    """A folder, a config.json or a Hub id. The names in shapes.json need no connection."""
    from transformers import AutoConfig

    shapes = json.loads(Path(__file__).with_name("shapes.json").read_bytes())
    if name in shapes and not Path(name).exists():
        return AutoConfig.for_model(**shapes[name])
    return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def read_shape(name: str, flag: str, trust_remote_code: bool) -> Shape:
    import torch  # slow to import, and a wrong flag should not wait for that
    import transformers
    from transformers.pytorch_utils import Conv1D

    transformers.logging.set_verbosity_error()
    try:
        config = open_config(name, trust_remote_code)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or flag == "--base_model"
        with torch.device("meta"):
            kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
            model = kind.from_config(config, trust_remote_code=trust_remote_code)
        trunk, text = model.base_model, config.get_text_config()
        width, heads, layers = text.hidden_size, text.num_attention_heads, text.num_hidden_layers
    except Exception as error:  # a wrong name or a damaged file fails in many ways
        cause = str(error).strip().partition("\n")[0][:200]
        raise ValueError(f"cannot read the config of {name} ({cause}); check {flag}") from error
    linears = {
        f"{trunk.base_model_prefix}.{path}": tuple(module.weight.shape)[:: 1 if isinstance(module, Conv1D) else -1]
        for path, module in trunk.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
    }
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    if getattr(text, "multi_query", False):  # Falcon
        key_heads = text.num_kv_heads if text.new_decoder_architecture else 1
    is_plain = text.model_type in ("gpt2", "opt", "gpt_neox", "bloom", "falcon", "llama", "mistral", "qwen2", "qwen3")
    is_gated, is_relu = any("gate" in path for path in linears), getattr(text, "activation_function", "") == "relu"
    tables = (module for module in model.modules() if isinstance(module, torch.nn.Embedding))
    own_tables = {table.weight for table in tables if type(table) is not torch.nn.Embedding}
    return Shape(
        trunk=trunk.num_parameters(),
        total=model.num_parameters(),
        exact=sum(weight.numel() for weight in model.parameters() if weight.ndim < 2 or weight in own_tables),
        small=sum(weight.numel() for weight in model.parameters() if weight.numel() <= KEPT_WHOLE),
        linears=linears,
        layers=layers,
        width=width,
        heads=heads,
        key_width=key_heads * (getattr(text, "head_dim", None) or width // heads),
        mlp_width=max(inputs for inputs, _ in linears.values()),
        mlp_copies=4 if is_gated else 1 if is_relu else 2,
        norm_copies=1 if any(isinstance(module, torch.nn.LayerNorm) for module in trunk.modules()) else 2,
        vocabulary=text.vocab_size,
        output_layer=model.get_input_embeddings().weight.numel(),
        is_packed=is_plain and model.is_backend_compatible() and not getattr(text, "sliding_window", None),
        is_plain=is_plain,
        has_flash=text.model_type not in ("bloom", "gptj", "gpt_neo"),
    )


def read_shapes(trainer: str, flags: Flags) -> tuple[dict[str, Shape], list[str]]:
    """The models' shapes by their role, and what had to be assumed."""
    trust = flags["trust_remote_code"]
    notes: list[str] = []
    shapes = {"base": read_shape(flags["base_model"], "--base_model", trust)}
    if trainer != "policy":
        return shapes, notes

    def scorer(flag: str) -> Shape:
        name = flags[flag].removesuffix("/pytorch_model.bin")
        is_to_come = not Path(name).exists() and not re.fullmatch(r"(?!models/)\w[\w.-]*(/\w[\w.-]*)?(?<!\.pt)", name)
        if name and is_to_come:
            notes.append(f"There is no {name} yet, so it is taken to have the shape of --base_model.")
        return shapes["base"] if is_to_come or not name else read_shape(name, f"--{flag}", trust)

    if flags["rewards.others"]:
        notes.append("Only the first source of reward is counted; add the weights of the other models.")
    if flags["rewards.function"]:
        notes.append("Whatever the reward function holds is not counted.")
    else:
        shapes["reward"] = scorer("rewards.trained_model")
    if flags["critic.separate"] or flags["critic.model"]:
        shapes["critic"] = scorer("critic.model") if flags["critic.model"] else shapes.get("reward", shapes["base"])
    return shapes, notes


def read_flags(trainer: str, words: list[str]) -> Flags:
    """The trainer parses them itself, so its defaults, its presets and its complaints are the plan's too."""
    command = [sys.executable, str(SCRIPTS / "commands.py"), f"train_{trainer}_accelerate", *words, "--print_flags"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise ValueError(result.stderr.strip().rpartition("\n")[2].removeprefix("error: "))
    flags = dict(flatten(json.loads(result.stdout)))
    if (
        flags["task.lengths_from_data"]
        and len(set(re.findall(r"--task\.(query|response).length", " ".join(words)))) < 2
    ):
        raise ValueError("a plan reads no data; give the --task.query_length and --task.response_length of a --dry_run")
    for name, value in flags.items():
        if re.search("_batch_size|_length|_accumulation_steps|nminibatches", name) and value is not None and value < 1:
            raise ValueError(f"--{name} is {value}; give a number at least 1")
    is_published = re.fullmatch(r"\w+/(offline|online)_\d+k\.json", str(flags.get("label_dataset")))
    if trainer == "reward" and not is_published and not any(re.match("--labels.num.labels", word) for word in words):
        flags["labels.num_labels"] = 2
    return flags


def given_choice(job: Job, zero_stage: int, offload_optimizer: bool) -> Choice:
    flags = job.flags
    accumulation = flags[f"{job.prefix}gradient_accumulation_steps"]
    parts = accumulation * flags.get("ppo.nminibatches", 1)
    if job.batch % parts:
        raise ValueError(f"{parts} micro-batches do not divide a batch of {job.batch}; change one of them")
    return Choice(
        dtype=flags["dtype"] or ("bf16" if zero_stage else "fp32"),
        lora_rank=flags["lora_rank"],
        accumulation=accumulation,
        rollout=flags.get(f"{job.prefix}local_rollout_batch_size", 1),
        checkpointing=flags["gradient_checkpointing"],
        offload_reference=flags.get("offload_reference", False),
        offload_reward=flags.get("offload_reward", False),
        zero_stage=zero_stage,
        offload_optimizer=offload_optimizer,
    )


# ---- Reporting


def describe(job: Job, choice: Choice) -> dict[str, Any]:
    phases, host = job.plan(choice)
    return {
        "settings": asdict(choice),
        "phases_gib": {phase: {name: size / GIB for name, size in parts.items()} for phase, parts in phases.items()},
        "peak_gib": job.peak(choice) / GIB,
        "host_gib": host / GIB,
        "fits": job.fits(choice),
    }


def show_plan(title: str, plan: dict[str, Any], machine: Machine) -> None:
    phases = plan["phases_gib"]
    columns = (Column(phase, justify="right") for phase in phases)
    table = Table("GiB on each GPU" if machine.gpus else "GiB", *columns, title=title, title_justify="left")
    for name in dict.fromkeys(name for parts in phases.values() for name, size in parts.items() if size):
        table.add_row(name, *(f"{parts[name]:.2f}" if parts.get(name) else "" for parts in phases.values()))
    table.add_section()
    table.add_row("total", *(f"{sum(parts.values()):.2f}" for parts in phases.values()))
    Console().print(table)
    room = f"{HEADROOM:.0%} of {machine.gpu_gib if machine.gpus else machine.host_gib:.3g} GiB"
    host = f", and {plan['host_gib']:.0f} GiB of main memory" * bool(machine.gpus)
    print(f"Peak: {plan['peak_gib']:.1f} GiB{host}. It {'fits' if plan['fits'] else 'does not fit'} in {room}.\n")


def make_report(options: argparse.Namespace, words: list[str], machine: Machine) -> dict[str, Any]:
    flags = read_flags(options.trainer, words)
    if flags.get("deepspeed") and not options.zero_stage:
        raise ValueError("--deepspeed needs a DeepSpeed launch; give its --zero_stage")
    shapes, notes = read_shapes(options.trainer, flags)
    job = Job(options.trainer, flags, shapes, machine)
    if options.zero_stage < job.least_stage:
        raise ValueError(f"these flags need a DeepSpeed launch; give a --zero_stage of at least {job.least_stage}")
    given = given_choice(job, options.zero_stage, options.offload_optimizer)
    best = advise(job, given)
    if best and best.lora_rank != given.lora_rank:
        notes.append("Only LoRA fits. It trains fewer weights, at --lora_lr, so expect another result.")
    advice = best and describe(job, best) | {"command": as_command(job, best, words)}
    return {"given": describe(job, given), "advice": advice, "notes": notes}


def make_parser() -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=formatter, allow_abbrev=False, exit_on_error=False
    )

    def add(name: str, **settings: Any) -> None:
        parser.add_argument(*dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")), **settings)

    add("trainer", choices=("policy", "reward", "sft"), default="policy", help="whose flags these are")
    add("gpus", type=int, default=1, help="how many; 0 plans for the CPU")
    add("gpu_gib", type=float, default=80, help="the memory of each")
    add("host_gib", type=float, help="main memory; by default no limit beside GPUs, and this machine's without")
    add("zero_stage", type=int, choices=range(4), default=0, help="of the launch that you plan; 0 is no DeepSpeed")
    add("offload_optimizer", action="store_true", help="that launch keeps the optimiser on the CPU")
    add("json", action="store_true", help="print the plan as JSON")
    return parser


def main() -> None:
    parser = make_parser()
    try:
        options, words = parser.parse_known_args()
        own = math.inf if options.gpus else psutil.virtual_memory().total / GIB
        machine = Machine(options.gpus, options.gpu_gib, own if options.host_gib is None else options.host_gib)
        if not (machine.gpus >= 0 and machine.gpu_gib > 0 and machine.host_gib > 0):
            raise ValueError("no machine is like that; give --gpus from 0, and --gpu_gib and --host_gib above 0")
        if (options.offload_optimizer and not options.zero_stage) or (options.zero_stage and not machine.gpus):
            raise ValueError("DeepSpeed is planned for GPUs; give --offload_optimizer a --zero_stage, and that --gpus")
        report = make_report(options, words, machine)
    except argparse.ArgumentError as error:
        parser.exit(2, f"error: {printable(str(error))}; see --help\n")
    except ValueError as error:
        parser.exit(2, f"error: {printable(str(error))}\n")
    if options.json:
        return print(json.dumps(report))
    show_plan("As given (computed, not measured)", report["given"], machine)
    if not report["advice"]:
        print("Nothing fits. Shorten the queries and responses, or use a smaller model or more memory.")
    elif report["advice"]["settings"] != report["given"]["settings"]:
        show_plan("The cheapest settings that fit", report["advice"], machine)
    for line in [*report["notes"], *([report["advice"]["command"]] if report["advice"] else [])]:
        print(printable(line))


if __name__ == "__main__":
    main()
