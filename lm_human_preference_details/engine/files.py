"""Files and folders that are whole or absent."""

import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from ..settings.errors import explained, require
from ..train_policy_accelerate import flush


def require_writable(folder: Path, fix: str) -> None:
    with explained(f"write to {folder}", fix):
        nearest = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"{nearest} is not a folder that you can write to; {fix}")


def write_json(path: Path, value: Any) -> None:
    """The file is the old one or the new one, never a part."""
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps(value, indent=2))
    flush(draft)
    draft.replace(path)


@contextlib.contextmanager
def drafting(draft: Path) -> Iterator[None]:
    """An empty folder, which ends up wholly on the disk or is removed."""
    shutil.rmtree(draft, ignore_errors=True)  # a killed run may have left it
    try:
        draft.mkdir(parents=True)
        yield
        flush(*draft.rglob("*"), draft)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def read_tensors(path: Path, names: Iterable[str] = ()) -> Iterator[tuple[str, Tensor]]:
    """These, or else all. One at a time and unmapped, so that memory never holds the file beside the model."""
    with safe_open(path, "pt", backend="pread") as file:
        yield from ((name, file.get_tensor(name)) for name in names or file.keys())


def weight_files(name: str) -> list[Path]:
    """Those of a local folder that transformers would load."""
    return (sorted(Path(name).glob("*.safetensors")) or sorted(Path(name).glob("pytorch_model*.bin"))) if name else []
