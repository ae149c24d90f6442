"""The language model as it was during a run: every so many updates, and at its best held-out check."""

import contextlib
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ..engine.files import require_writable
from ..engine.learner import DIVERGED
from ..engine.lora import add_adapters
from ..engine.models import replace_weights
from ..engine.placing import trained_dtype
from ..engine.pretrained import Pretrained
from ..engine.quantising import dequantise, quantise
from ..engine.run import Run
from ..engine.saving import check_apart, check_save_path, require_own, save_lm, saving
from ..settings.common import RewardSource
from ..settings.errors import require
from ..settings.policy import Args
from ..settings.records import load_record, stored_snapshots, training_record


def snapshot_folder(args: Args) -> Path | None:
    """If the run takes any."""
    is_wanted = args.save_every or args.eval_rewards != RewardSource("")
    return beside(args.save_path) if args.save_path and is_wanted else None


def beside(save_path: str) -> Path:
    return Path(f"{Path(save_path).resolve()}.snapshots")


def check_snapshots(run: Run, args: Args) -> None:
    """An earlier run's would pass for this one's, even if this one takes none."""
    if snapshot_folder(args):
        require_writable(beside(args.save_path), "choose another --save_path")
    if args.save_path:
        check_apart(args.values(), str(beside(args.save_path)))
        notes = run.checkpoints.note, run.path / "training.json"
        own = [load_record(note).get("id") for note in notes if args.resume and note.exists()]
        for path in stored_snapshots(beside(args.save_path)):
            if training_record(path).get("id", "") not in own or snapshot_folder(args):
                check_save_path(path, run.trainer, args.overwrite or training_record(path).get("id", "") in own)


def remove_earlier_snapshots(run: Run, args: Args) -> None:
    """Under --overwrite, once this run has a model of its own to show."""
    if not (args.overwrite and args.save_path and run.is_main):
        return
    for path in stored_snapshots(folder := beside(args.save_path)):
        if training_record(path).get("id") != run.identity["id"]:
            require_own(path, run.trainer, "move that out, and pass --resume")
            shutil.rmtree(path)
    with contextlib.suppress(OSError):  # unless it is empty
        folder.rmdir()


def is_due(update: int, updates: int, every: int) -> bool:
    return every > 0 and (update % every == 0 or update == updates)


def take_snapshots(run: Run, base: Pretrained, args: Args) -> None:
    """One by the update's number if that is due, and `best` if no held-out check has scored as well."""
    log, learner, folder = run.log, run.learner, snapshot_folder(args)
    score = log.last.get("eval/second_scores", log.last.get("eval/scores"))
    is_numbered = is_due(log.step, log.steps, args.save_every)
    if not folder or (score is None and not is_numbered):
        return
    yardstick = [
        args.eval_dataset,
        args.local_eval_samples,
        asdict(args.eval_rewards),
        *filter(None, [args.eval_temperature]),
    ]

    def choose_names() -> list[str]:
        remove_earlier_snapshots(run, args)
        names, best = [], training_record(folder / "best")
        if is_numbered:
            names.append(str(log.step))
        if score is not None and (best.get("yardstick") != yardstick or score > best["held_out_score"]):
            names.append("best")
        return names

    if not (names := run.from_main(choose_names)):
        return
    policy: Any = learner.model
    trained = {name: weight for name, weight in policy.lm.named_parameters() if weight.requires_grad}
    weights = learner.collect({name: (weight, "") for name, weight in trained.items()})
    require(learner.is_finite(trained.values()), f"update {log.step} left weights not finite, {DIVERGED}")
    summary = {"step": log.step, "last_metrics": log.last, "held_out_score": score, "yardstick": yardstick}
    for name in names if run.is_main else []:
        with torch.random.fork_rng([]), saving(str(folder / name), True, log.record | summary) as draft:
            # A copy, since the trained model may be split among ranks, and merging its adapters would round it.
            lm = base.load(AutoModelForCausalLM, trained_dtype(args.placement()))
            if args.lora_rank:
                add_adapters(lm, args.placement().lora)
            if args.load_in_4bit:
                quantise(lm.base_model, run.accelerator.device)
                dequantise(lm)
            replace_weights(lm, torch.Tensor.float)
            lm.load_state_dict(weights, strict=False)
            save_lm(lm, base.codec, draft)
