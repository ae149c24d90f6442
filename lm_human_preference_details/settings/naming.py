"""The names of a command's flags, and which of them a wrong one was meant to be."""

import dataclasses
import difflib
import typing
from collections.abc import Collection
from typing import Any

from .origins import Settings, blank

# What the commands, and other libraries, call one thing. The first that a command has is its own name for it.
SYNONYMS = [
    "ppo.lr lr learning_rate",
    "ppo.local_batch_size local_batch_size batch_size per_device_train_batch_size",
    "source dataset label_dataset task.query_dataset data dataset_name query_dataset",
    "save_path output_dir output out",
    "models base_model model model_name_or_path",
    "rewards.trained_model reward_model",
    "rewards.kl_coef beta kl_coef",
    "epochs ppo.total_episodes num_train_epochs",
]


def flag_types(kind: Any, prefix: str = "") -> dict[str, Any]:
    """By dotted name."""
    types: dict[str, Any] = {}
    defaults = blank(kind)
    for name, hint in typing.get_type_hints(kind).items():
        if dataclasses.is_dataclass(group := getattr(defaults, name)):
            types |= flag_types(type(group), f"{prefix}{name}.")
        elif name in vars(defaults) and name not in vars(Settings()):
            types[prefix + name] = hint
    return types


def no_such_flag(name: str, known: Collection[str], where: str = "there is no flag --") -> str:
    last = name.rpartition(".")[2]
    meant = [flag for group in map(str.split, SYNONYMS) if name in group for flag in group if flag in known][:1]
    meant = meant or sorted((flag for flag in known if flag.rpartition(".")[2] == last), key=len)[:3]
    meant = meant or difflib.get_close_matches(name, known, 1, 0.75)
    dashes = "--" if where.endswith("--") else ""
    problem = f"{where}{name}" if dashes else f"{where}{name}, which is no setting of this command"
    names = " or ".join("SOURCE" if flag == "source" and dashes else dashes + flag for flag in meant)
    return f"{problem}; write {names}" if meant else f"{problem}; see --help"
