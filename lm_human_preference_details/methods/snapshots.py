"""The language model as it was during a run: every so many updates, and at its best held-out check."""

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
from ..engine.run import Run
from ..engine.saving import check_apart, check_save_path, require_own, save_lm, saving
from ..settings.common import RewardSource
from ..settings.errors import require
from ..settings.policy import Args
from ..settings.records import load_record, stored_snapshots, training_record


def snapshot_folder(args: Args) -> Path | None:
    """If the run takes any."""
    is_wanted = args.save_every or args.eval_rewards != RewardSource("")
    return Path(f"{Path(args.save_path).resolve()}.snapshots") if args.save_path and is_wanted else None


def check_snapshots(run: Run, args: Args) -> None:
    if folder := snapshot_folder(args):
        require_writable(folder, "choose another --save_path")
        check_apart(args.values(), str(folder))
        notes = run.checkpoints.note, run.path / "training.json"
        own = [load_record(note).get("id") for note in notes if args.resume and note.exists()]
        for path in stored_snapshots(folder):
            check_save_path(path, run.trainer, args.overwrite or training_record(path).get("id", "") in own)


def is_due(update: int, updates: int, every: int) -> bool:
    return every > 0 and (update % every == 0 or update == updates)


def take_snapshots(run: Run, base: Pretrained, args: Args) -> None:
    """One by the update's number if that is due, and `best` if no held-out check has scored as well."""
    log, learner, folder = run.log, run.learner, snapshot_folder(args)
    score = log.last.get("eval/second_scores", log.last.get("eval/scores"))
    is_numbered = is_due(log.step, log.steps, args.save_every)
    if not folder or (score is None and not is_numbered):
        return
    yardstick = [args.eval_dataset, args.local_eval_samples, asdict(args.eval_rewards)]

    def choose_names() -> list[str]:
        for path in stored_snapshots(folder) if args.overwrite else []:
            if training_record(path).get("id") != run.identity["id"]:  # an earlier run's must not pass for this one's
                require_own(path, run.trainer, "move that out, and pass --resume")
                shutil.rmtree(path)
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
            replace_weights(lm, torch.Tensor.float)
            lm.load_state_dict(weights, strict=False)
            save_lm(lm, base.codec, draft)
