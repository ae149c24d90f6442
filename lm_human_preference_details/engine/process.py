"""What belongs to the whole process: its memory, its random numbers, and the changes that a run must take back."""

import contextlib
import ctypes
import errno
import random
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

from ..settings.errors import PENDING_WARNINGS, InputError, show_warnings

UNDO = contextlib.ExitStack()  # takes back what a run changes in the whole process


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    PENDING_WARNINGS.clear()
    with UNDO, warnings.catch_warnings():
        yield
        show_warnings()


@contextlib.contextmanager
def if_room_runs_out(less_memory: str, then: str) -> Iterator[None]:
    """In memory or on the disk. torch has an exception for a GPU's memory, but only a message for a CPU's."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, InputError) else error
        is_full = isinstance(cause, MemoryError | torch.OutOfMemoryError)
        if is_full or re.search("out of memory|(can't|cannot) allocate memory", str(cause), re.I):
            raise InputError(f"out of memory; {less_memory}") from None
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise InputError(f"cannot write ({error}); make room on the disk, and {then}") from None
        raise


def return_freed_memory() -> None:
    """Short-lived tensors leave holes in glibc's heap, which can undo all that LoRA saves. This costs page faults."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-3, 2**20)  # M_MMAP_THRESHOLD: from this size on, a block bypasses the heap
        UNDO.callback(mallopt, -3, 2**25)  # where glibc's own adjustment of it ends


def seed_rank(seed: int, rank: int) -> None:
    """A28: each rank samples and shuffles in its own way. New heads are drawn under rank 0's seed on every rank."""
    set_seed(seed + 100003 * rank)


def random_state(device: torch.device) -> dict[str, Any]:
    """As plain JSON. A reward function may draw from Python's generator or numpy's."""
    modules = {"cpu": torch} | ({} if device.type == "cpu" else {device.type: torch.get_device_module(device)})
    return {
        **{name: module.get_rng_state().numpy().tobytes().hex() for name, module in modules.items()},
        "numpy": [part.tolist() if isinstance(part, np.ndarray) else part for part in np.random.get_state()],
        "python": random.getstate(),
    }


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    for name, module in ({device.type: torch.get_device_module(device)} | {"cpu": torch}).items():
        if name in state:
            module.set_rng_state(torch.frombuffer(bytearray.fromhex(state[name]), dtype=torch.uint8))
    np.random.set_state(tuple(state["numpy"]))
    random.setstate((state["python"][0], tuple(state["python"][1]), state["python"][2]))


@contextlib.contextmanager
def own_randomness(seed: int, accelerator: Accelerator) -> Iterator[None]:
    """Every held-out check draws the same random numbers, and leaves training's as they were."""
    with contextlib.ExitStack() as stack:
        stack.callback(set_random_state, random_state(accelerator.device), accelerator.device)
        set_seed(seed + 1 + accelerator.process_index)
        yield
