"""Finding what is outdated under a folder, and converting runs of format 1."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from ..engine.checkpoints import Checkpoints, read_state, rewrite_state
from ..engine.files import write_json
from ..engine.resuming import checkpoint_folder
from ..settings.errors import explained, require, tell
from ..settings.records import FORMAT_VERSION, Conventions, is_outdated, load_record, trainer_of
from ..train_policy_accelerate import listing
from . import dpo

FORMAT_1 = Conventions(*[False] * len(Conventions._fields))
# Its models did not list their files, so these count as theirs.
FORMAT_1_FILES = (
    r"((adapter_|generation_|tokenizer_)?config|tokenizer|special_tokens_map|added_tokens|vocab|offset)\.json|merges\.txt|"
    r"(model(-\d+-of-\d+)?|adapter_model|value_head)\.safetensors(\.index\.json)?|tokenizer\.model|\w+\.jinja|"
    r"adapter|critic|ema|additional_chat_templates"
)


def converted(run: dict[str, Any]) -> dict[str, Any]:
    """The record of a run of format 1, as today's would have it."""
    settings = {"dtype": "fp32", "decay_all": bool(run["settings"].get("weight_decay"))} | run["settings"]
    return run | {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "conventions": FORMAT_1._asdict(),
        # It kept these flags as they were given, and not what became of them.
        "unrecorded": ["labels.num_train", "task.truncate_token", "rewards.function"],
    }


def migrate_model(folder: Path) -> bool:
    """Returns whether it had to. Only training.json changes."""
    record = load_record(folder / "training.json")
    if "world_size" not in record or not is_outdated(record):
        return False
    if trainer_of(record) == "beta":
        record |= dpo.identity(record)
    else:
        usual = {name: size for name, size in listing(folder).items() if re.fullmatch(FORMAT_1_FILES, Path(name).name)}
        record = {"files": usual} | converted(record)
    write_json(folder / "training.json", record)
    return True


def migrate_checkpoints(checkpoints: Checkpoints) -> bool:
    """Returns whether it had to. Of format 1, only the JSON changes, and each file is replaced once it is whole."""
    states = {path: read_state(path) for path in checkpoints.stored()}  # a damaged one stays as it is
    outdated = {path: state for path, state in states.items() if state and is_outdated(state["run"])}
    has_dpo = any(checkpoints.folder.glob("step_*/training.json"))
    if not (outdated or has_dpo):
        return False
    checkpoints.lock()
    if has_dpo:
        dpo.migrate(checkpoints)
    for path, state in outdated.items():
        run = converted(state["run"])
        write_json(checkpoints.note, run)
        rewrite_state(path, state | {"format_version": FORMAT_VERSION, "run": run})
    if any(queries_came_from_the_hub(state["run"]["settings"]) for state in outdated.values()):
        tell("If it drew published queries, resume with --task.query_dataset books, cnndm or, for tldr, tldr_part.")
    return True


def queries_came_from_the_hub(settings: dict[str, Any]) -> bool:
    queries = settings.get("task.query_dataset")
    return isinstance(queries, dict) and queries["rows"] > 1 and not queries["checksum"]


def is_record(path: Path) -> bool:
    """Others' programs write a training.json too."""
    with contextlib.suppress(ValueError, TypeError):
        return "world_size" in json.loads(path.read_bytes()) and path.parent.parent.suffix != ".checkpoints"
    return False


def migrate(name: str) -> None:
    folder, beside = Path(name), checkpoint_folder(name)
    require(folder.is_dir() or beside.is_dir(), f"there is no folder {name}; give a run's --save_path")
    count = 0
    with explained(f"migrate {name}", "check its permissions, and the room on the disk"):
        for path in sorted({folder.resolve(), beside, *folder.resolve().rglob("*.checkpoints")}):
            if path.suffix == ".checkpoints" and migrate_checkpoints(Checkpoints(path)):
                count += 1
                tell(f"Converted {path}")
        for path in sorted(filter(is_record, folder.rglob("training.json"))):
            if migrate_model(path.parent):
                count += 1
                tell(f"Converted {path.parent}")
    if not count:
        tell(f"Nothing under {name} is in an older format.")
