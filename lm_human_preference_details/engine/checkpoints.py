"""The one checkpoint store: the last two of <save_path>.checkpoints/step_N/, until the model is saved."""

import contextlib
import errno
import fcntl
import json
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from ..settings.errors import require
from ..settings.records import check_version
from ..train_policy_accelerate import flush
from .files import drafting, file_checksum, write_json

FILES = frozenset({"model.safetensors", "optimizer.safetensors", "state.json"})
STEP = "step_" + "[0-9]" * 9


def checksums(path: Path, state: dict[str, Any], with_tensors: bool = True) -> list[int]:
    files = [path / "model.safetensors", path / "optimizer.safetensors"] if with_tensors else []
    return [zlib.crc32(json.dumps(state).encode()), *map(file_checksum, files)]


def read_state(path: Path, check_tensors: bool = True) -> dict[str, Any]:
    """A checkpoint's, or nothing if any part of it is not as it was written."""
    with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        state = json.loads((path / "state.json").read_bytes())
        check_version(state, path)
        written, found = state.pop("checksums"), checksums(path, state, check_tensors)
        return state if found == written[: len(found)] else {}
    return {}


def write_checkpoint(path: Path, weights: dict[str, Tensor], moments: dict[str, Tensor], state: dict[str, Any]) -> None:
    with drafting(draft := path.with_suffix(".partial")):
        save_file(weights, draft / "model.safetensors")
        save_file(moments, draft / "optimizer.safetensors")
        (draft / "state.json").write_text(json.dumps(state | {"checksums": checksums(draft, state)}))
    draft.rename(path)
    flush(path.parent)


def rewrite_state(path: Path, state: dict[str, Any]) -> None:
    write_json(path / "state.json", state | {"checksums": checksums(path, state)})


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.note = folder / "run.json"  # names the run, even before its first checkpoint
        self.attachment = folder / "attached.jsonl"  # rows that a run makes once, and all its checkpoints need

    def stored(self) -> list[Path]:
        """Oldest first."""
        return sorted({path.parent for path in self.folder.glob(f"{STEP}/*") if path.name in FILES})

    def lock(self) -> None:
        """Two runs would prune each other's checkpoints. The lock ends with the process, however that ends."""
        try:
            self.held = (self.folder / "lock").open("a")
            fcntl.lockf(self.held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other number means that this file system has no locks
            is_held = error.errno in (errno.EACCES, errno.EAGAIN)
            require(not is_held, f"another run is using {self.folder}; wait for it, or choose another --save_path")

    def attach(self, rows: Iterable[dict[str, Any]]) -> int:
        """Returns their checksum."""
        with self.attachment.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        flush(self.attachment)
        return file_checksum(self.attachment)

    def prune(self, keep: Path | None) -> None:
        for path in self.folder.glob(f"{STEP}.partial"):
            shutil.rmtree(path)
        for path in set(self.stored()) - {keep}:
            if {entry.name for entry in path.iterdir()} <= FILES:
                shutil.rmtree(path.rename(path.with_suffix(".partial")))  # half of one must not pass for a checkpoint
            for name in FILES:  # or else the user has put something beside them, which stays
                (path / name).unlink(missing_ok=True)

    def remove(self) -> None:
        self.prune(keep=None)
        for path in (self.note, self.note.with_suffix(".partial"), self.attachment, self.folder / "lock"):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # the user has put something else there
            self.folder.rmdir()
