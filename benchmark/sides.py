"""One side of a race in speed.py: how its process is started, and how it logs each step as our trainers do."""

import functools
import importlib.metadata
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import TrainerCallback

ROOT = Path(__file__).resolve().parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Figures = dict[str, float]

# ---- In the benchmark's process


@functools.cache
def fetch_trl(release: str) -> tempfile.TemporaryDirectory[str]:
    """A folder from which Python imports this release. It stays empty if that is the one installed."""
    folder = tempfile.TemporaryDirectory()
    if release not in (found.version for found in importlib.metadata.distributions(name="trl")):
        print(f"Fetching TRL {release} into a temporary folder.", file=sys.stderr)
        command = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder.name, f"trl=={release}"]
        if subprocess.run(command, capture_output=True).returncode:
            raise ModuleNotFoundError(
                f"pip cannot fetch trl=={release}; install it, or set PIP_FIND_LINKS to its wheel"
            )
    return folder


def as_shuffled(rows: list[Any]) -> list[Any]:
    """In the order in which our trainers take them."""
    return [rows[index] for index in np.random.default_rng(1).permutation(len(rows))]


def unshuffled(rows: list[Any]) -> list[Any]:
    """The file from which our trainers take them in this order."""
    return [rows[index] for index in np.argsort(as_shuffled(list(range(len(rows)))))]


def step_figures(rows: list[dict[str, Any]]) -> Figures:
    """Means over the steps after the warm-up, from either side's metrics.jsonl."""
    rows = rows[1:] or rows
    figures = {name[5:]: fmean(row[name] for row in rows) for name in rows[0] if name.startswith("time/")}
    tokens = fmean(
        row.get("speed/tokens_per_second", 0)
        * sum(row.get(f"time/{phase}", 0) for phase in ("sample", "score", "train"))
        for row in rows
    )
    peak = rows[-1].get("memory/gpu_peak_gib", rows[-1]["memory/peak_gib"])
    return figures | {"seconds": sum(figures.values()), "tokens": round(tokens, 1), "gib": peak}


def run_side(label: str, command: list[str], rows: list[Any], folder: Path, imports: str = "") -> Figures:
    """A fresh process, in a fresh folder that holds the rows as data.jsonl. It looks in `imports` first."""
    with tempfile.TemporaryDirectory(dir=folder) as place:
        Path(place, "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        paths = os.pathsep.join(filter(None, [imports, str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"ACCELERATE_MIXED_PRECISION": "no", "USE_HUB_KERNELS": "0", "PYTHONPATH": paths}
        result = subprocess.run([sys.executable, *command], cwd=place, env=environment, capture_output=True)
        if result.returncode:
            cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ChildProcessError(f"{label} ended with status {result.returncode} ({cause[-200:]!r})")
        lines = next(Path(place).rglob("metrics.jsonl")).read_text().splitlines()
        figures = step_figures(list(map(json.loads, lines)))
        for path in Path(place).glob("facts.json"):
            figures |= json.loads(path.read_text())
    print(f"{label}: " + ", ".join(f"{name} {value:.4g}" for name, value in figures.items()), file=sys.stderr)
    return figures


# ---- In the side's own


def peak_memory_gib() -> float:
    """The most main memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def count_words(queries: list[str], responses: list[str]) -> list[float]:
    """GRPO's reward, which costs neither side anything."""
    return [float(len(text.split())) for text in responses]


class StepLog(TrainerCallback):
    """Writes a line of metrics.jsonl a step. Time counts towards the phase that was last entered."""

    def __init__(self, phases: list[str]) -> None:
        self.phases, self.ahead = phases, 0.0  # a step's share of the scoring that was done before the first
        self.facts = {"library_gib": psutil.Process().memory_info().rss / 2**30 if DEVICE == "cpu" else 0.0}
        register_optimizer_step_pre_hook(self.note_gradient)
        self.on_train_begin()

    def note_gradient(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Its norm, from parts, since one long sum in fp32 would drift."""
        if "first_gradient" not in self.facts:
            grads = [
                weight.grad for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None
            ]
            norms = [part.norm().item() for grad in grads for part in grad.flatten().split(2**16)]
            self.facts["first_gradient"] = float(np.linalg.norm(norms))

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.seconds, self.tokens = dict.fromkeys(self.phases, 0.0), 0
        self.phase, self.since = self.phases[0], time.perf_counter()

    def enter(self, phase: str) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.seconds[self.phase] += now - self.since
        self.phase, self.since = phase, now

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.enter(self.phase)
        if self.ahead:
            self.seconds["score"] = self.ahead
        row = {f"time/{phase}": seconds for phase, seconds in self.seconds.items()}
        row |= {
            "speed/tokens_per_second": self.tokens / sum(self.seconds.values()),
            "memory/peak_gib": peak_memory_gib(),
        }
        if torch.cuda.is_available():
            row["memory/gpu_peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        with open("metrics.jsonl", "a") as file:
            file.write(json.dumps(row) + "\n")
        self.on_train_begin()

    def timed_ahead(self, function: Any, steps: int) -> Any:
        """`function`, whose time is shared out among the steps."""

        def timed(*arguments: Any) -> Any:
            self.on_train_begin()
            result = function(*arguments)
            self.enter(self.phase)
            self.ahead += sum(self.seconds.values()) / steps
            self.on_train_begin()
            return result

        return timed

    def finish(self, losses: list[float], **more: float) -> None:
        facts = self.facts | more | dict(zip(("first_loss", "second_loss"), losses, strict=False))
        Path("facts.json").write_text(json.dumps(facts))
