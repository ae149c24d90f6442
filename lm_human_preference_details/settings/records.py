"""The JSON records that runs, checkpoints and models keep of their settings, and the versions of their format."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from .errors import explained, require

FORMAT_VERSION = 2


class Conventions(NamedTuple):
    """What no flag sets, and a run keeps to its end. Only a run of an earlier release has others than these."""

    bos: bool = True  # a prompt starts with BOS, if the tokenizer has one
    in_context: bool = True  # see `Codec`
    whole_queries: bool = True  # a reward function reads a query whole, however the policy's was cut
    checks_apart: bool = True  # a check uses up none of the queries and random numbers that normalising draws
    inherits: bool = True  # settings come from the earlier stage's record, and passes shrink to fit the data
    parts_transcripts: bool = True  # a chat template gets a transcript's turns, and `messages` must be sound
    reads_tools: bool = True  # a chat template gets a row's `tools`, and a response's calls as calls
    reads_verdicts: bool = True  # a comparison's `margin`, `weight` and `vote_shares` count
    group_baseline: bool = True  # in PPO, a response's score is less the mean of the others in its group


# What a stored run had, where its record has no word of it.
BEFORE_THE_CONVENTION = dict.fromkeys(
    ("inherits", "parts_transcripts", "reads_tools", "reads_verdicts", "group_baseline"), False
)
BEFORE_THE_FLAG = {"lora_experts": False, "router_loss": False, "task.added_tokens": False, "keep_best": False}


def check_version(record: dict[str, Any], place: Path | str, known: int = FORMAT_VERSION) -> None:
    found = record.get("format_version", 1)
    require(found <= known, f"{place} is in a newer format ({found}, not {known}); upgrade the script")


def load_record(path: Path, known: int = FORMAT_VERSION) -> dict[str, Any]:
    with explained(f"read {path}", "restore it from a copy, or delete it"):
        record = json.loads(path.read_bytes())
        check_version(record, path, known)
    return record


def training_record(model: Path) -> dict[str, Any]:
    return load_record(model / "training.json") if (model / "training.json").exists() else {}


def stored_snapshots(folder: Path) -> list[Path]:
    """In the order of their updates, and then the best."""
    found = (path for path in folder.glob("*") if re.fullmatch("[0-9]+|best", path.name))
    return sorted(found, key=lambda path: float(path.name.replace("best", "inf")))


def trainer_of(record: dict[str, Any]) -> str:
    """A flag that tells the trainer from those after it here."""
    return next((flag for flag in ("ppo", "labels", "beta", "epochs") if flag in record), "")


def is_outdated(run: dict[str, Any]) -> bool:
    """Whether a run's record needs lmhp-migrate before the run can go on."""
    return "settings" in run and (run.get("format_version", 1) < FORMAT_VERSION or "id" not in run)
