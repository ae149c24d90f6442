"""DPO's checkpoints as accelerate and DeepSpeed stored them, turned into those of the one store."""

import math
import uuid
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import load
from torch import Tensor
from transformers import AutoModelForCausalLM

from ..engine.checkpoints import Checkpoints, read_state, write_checkpoint
from ..engine.files import read_tensors, write_json
from ..engine.lora import add_adapters
from ..engine.pretrained import open_pretrained
from ..engine.resuming import RunSettings, fingerprint
from ..settings.common import Lora
from ..settings.errors import require
from ..settings.origins import flatten
from ..settings.records import FORMAT_VERSION, load_record
from ..train_policy_accelerate import LOG_FILES, listing
from .dpo_rows import comparisons_of

Tensors = dict[str, Tensor]
MOMENTS = "exp_avg", "exp_avg_sq"


def identity(record: dict[str, Any]) -> dict[str, Any]:
    """Of the run that this training.json is from. It knew its data by other ids, and its model by name."""
    flags = {name: record[name] for name in record["settings"]}
    settings = RunSettings(dict(flatten(flags)), {"base_model": fingerprint(record["base_model"])}, {}).values
    unrecorded = ["label_dataset", "eval_dataset"]
    if not isinstance(settings["base_model"], dict):  # it is on the Hub, or cannot be found from here
        unrecorded.append("base_model")
    run = {"run": record["run"], "id": uuid.uuid4().hex, "format_version": FORMAT_VERSION}
    return run | {"settings": settings, "unrecorded": unrecorded}


def new_name(old: str) -> str:
    return "lm." + old.removeprefix("base_model.model.")  # peft's wrapper is gone


def trained_names(record: dict[str, Any]) -> list[str]:
    """In the order in which Adam numbered them: by rate and decay, and then as in the model."""
    lora = Lora(record["lora_rank"], record["lora_targets"], record["lora_alpha"], record["lora_train_rest"], False)
    base = open_pretrained(record["base_model"], "the folder that you run this in", record["trust_remote_code"])
    with torch.device("meta"):
        lm = base.build(AutoModelForCausalLM)
        if lora.rank:
            add_adapters(lm, lora)
    groups = defaultdict(list)
    for name, weight in lm.named_parameters():
        if weight.requires_grad:
            decay = record["weight_decay"] if record["decay_all"] or weight.ndim > 1 else 0
            groups[record["lora_lr" if ".lora_" in name else "lr"], decay].append(new_name(name))
    return [name for names in groups.values() for name in names]


def from_accelerate(path: Path, record: dict[str, Any]) -> tuple[Tensors, Tensors]:
    """The trained weights, and Adam's state."""
    names, stored = trained_names(record), dict(read_tensors(path / "model.safetensors"))
    stored = {new_name(name): weight for name, weight in stored.items()}
    for name in set(names) - stored.keys():  # of two tied weights, it may have kept either
        stored[name] = stored["lm.lm_head.weight"]
    state = load(path / "optimizer.bin", map_location="cpu")["state"]  # which reads tensors, and runs no code
    moments = {f"{names[number]}.{key}": value for number, held in state.items() for key, value in held.items()}
    return {name: stored[name].float() for name in names}, moments


def load_deepspeed(path: Path) -> dict[str, Any]:
    """Tensors and these few types of DeepSpeed's are all that it may hold."""
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils import fragment_address

    with torch.serialization.safe_globals([DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address]):
        return torch.load(path, map_location="cpu", weights_only=True)


def unflatten(shares: list[Tensor], shapes: dict[str, Any], paddings: list[int] | None) -> Iterator[tuple[str, Tensor]]:
    """Each rank has a part of all the weights in a row, with their `paddings`; or at stage 3, a part of each."""
    start, joined = 0, torch.cat(shares)
    for number, (name, shape) in enumerate(shapes.items()):
        size = math.prod(shape)
        if paddings is None:
            share = math.ceil(size / len(shares))
            flat = torch.cat([part[start : start + share] for part in shares])
            start += share
        else:
            flat = joined[start:]
            start += size + (paddings[number] if paddings else 0)
        yield new_name(name), flat[:size].reshape(shape).clone()


def from_deepspeed(path: Path, ranks: int, stage: int) -> tuple[Tensors, Tensors]:
    """Likewise, from each rank's share of the master copy."""
    files = (next(path.glob(f"*zero_pp_rank_{rank}_*optim_states.pt")) for rank in range(ranks))
    parts = [load_deepspeed(file)["optimizer_state_dict"] for file in files]
    groups = load_deepspeed(min(path.glob("*model_states.pt")))["param_shapes"]
    masters = [part["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"] for part in parts]
    states = [part["optimizer_state_dict" if stage == 3 else "base_optimizer_state"]["state"] for part in parts]
    if stage == 3:  # whose flat tensors need not end where a group does
        groups = [{name: shape for group in groups for name, shape in group.items()}]
        masters = [[torch.cat(flats)] for flats in masters]
        states = [
            [rank[0] | {key: torch.cat([held[key] for held in rank.values()]) for key in MOMENTS}] for rank in states
        ]
    weights, moments = Tensors(), Tensors()
    for number, shapes in enumerate(groups):
        paddings = None if stage == 3 else parts[0].get("param_alignment_paddings", [[]] * len(groups))[number]
        weights |= dict(unflatten([flats[number] for flats in masters], shapes, paddings))
        for key in MOMENTS:
            for name, tensor in unflatten([state[number][key] for state in states], shapes, paddings):
                moments |= {f"{name}.{key}": tensor, f"{name}.step": states[0][number]["step"].clone()}
    return weights, moments


def random_state(path: Path) -> dict[str, Any]:
    stored = load(path, map_location="cpu")
    generators = {"cpu": stored["torch_manual_seed"]}
    if cards := stored.get("torch_cuda_manual_seed"):
        generators["cuda"] = cards[int(path.stem.rpartition("_")[2]) % len(cards)]
    return {
        **{name: state.numpy().tobytes().hex() for name, state in generators.items()},
        "numpy": [part.tolist() if isinstance(part, np.ndarray) else part for part in stored["numpy_random_seed"]],
        "python": stored["random_state"],
    }


def convert(original: Path, path: Path, checkpoints: Checkpoints) -> None:
    record = load_record(original / "training.json")
    is_whole = record["files"].items() <= listing(original).items()
    require(is_whole, f"{path} is cut off or damaged; remove it, and start the run again")
    ranks, run = record["world_size"], identity(record)
    if record["zero_stage"]:
        weights, moments = from_deepspeed(original / "pytorch_model", ranks, record["zero_stage"])
    else:
        weights, moments = from_accelerate(original, record)
    train, held_out = comparisons_of(record)
    log = {"step": record["step"], "last": record["last_metrics"], **{name: record["logs"][name] for name in LOG_FILES}}
    state = {"format_version": FORMAT_VERSION, "run": run, "log": log, "scaler": record["scaler"]}
    state["random"] = [random_state(original / f"random_states_{rank}.pkl") for rank in range(ranks)]
    state["comparisons"] = {"checksum": checkpoints.attach(train + held_out), "train": len(train)}
    write_json(checkpoints.note, run)
    write_checkpoint(path, weights, moments, state)


def remove_own(original: Path) -> None:
    """Its training.json goes last, since that marks it as still to be removed."""
    own = load_record(original / "training.json")["files"].keys() & listing(original).keys()
    for path in [*(original / name for name in sorted(own, reverse=True)), original / "training.json", original]:
        if not path.is_dir():
            path.unlink()
        elif not any(path.iterdir()):  # or else it holds a file of the user's
            path.rmdir()


def migrate(checkpoints: Checkpoints) -> None:
    """The original makes way under another name, and goes once the copy is whole. After a stop, this goes on."""
    for path in checkpoints.folder.glob("step_*[0-9]/training.json"):
        path.parent.rename(path.parent.with_suffix(".original"))
    originals = sorted(path.parent for path in checkpoints.folder.glob("step_*.original/training.json"))
    require(originals, f"{checkpoints.folder} holds no whole checkpoint of DPO's; move it away")
    original, copy = originals[-1], originals[-1].with_suffix("")
    if not read_state(copy):
        try:
            convert(original, copy, checkpoints)
        except BaseException:
            original.rename(copy)  # as it was
            raise
    for original in originals:
        remove_own(original)
