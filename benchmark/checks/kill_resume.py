"""Kill a trainer at random moments, resume it each time, and compare what it leaves with an unbroken run's.

    python benchmark/checks/kill_resume.py --kills 20 sft --base_model EleutherAI/pythia-14m \\
        --dataset data/quickstart/train/queries.jsonl --checkpoint_every 3

Every other SIGKILL waits for a checkpoint to be under way, and the last waits for the model to be. Paths in the flags
are read from the working folder, which also receives the two runs' folders in runs/.
"""

import argparse
import json
import multiprocessing
import os
import random
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

TRAINERS = ["sft", "reward", "policy", "dpo", "train_reward_accelerate.py", "train_policy_accelerate.py"]
LIBRARIES = [
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "accelerate",
    "tyro",
    "transformers.models.gpt2.modeling_gpt2",
    "torch.utils.tensorboard",
    "rouge_score.rouge_scorer",
    "ftfy",
]
COSTS = ("time/", "speed/", "memory/")  # these differ from run to run


def run_trainer(script: str, flags: list[str], output: Path) -> None:
    with output.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv = [script, *flags]
    runpy.run_path(script, run_name="__main__")


class Run:
    """One run, in as many processes as it takes."""

    def __init__(self, trainer: str, flags: list[str], folder: Path) -> None:
        package = Path(__file__).resolve().parents[2] / "lm_human_preference_details"
        self.is_script = trainer.endswith(".py")
        self.script, flags = (str(package / trainer), flags) if self.is_script else (str(package), [trainer, *flags])
        self.folder, self.name = folder, f"kill_resume_{folder.name}"
        self.flags = [*flags, "--resume", f"--save_path={folder / 'model'}", f"--exp_name={self.name}"]

    def start(self) -> None:
        context = multiprocessing.get_context("forkserver")  # the imports, which take seconds, are done once
        context.set_forkserver_preload(LIBRARIES)
        self.process = context.Process(target=run_trainer, args=(self.script, self.flags, self.folder / "output"))
        self.process.start()

    def wait_until(self, condition: Callable[[], object]) -> None:
        while self.process.is_alive() and not condition():
            time.sleep(0.0005)

    def finish(self) -> None:
        self.start()
        self.process.join()
        if self.process.exitcode:
            sys.exit((self.folder / "output").read_text()[-2000:])

    def logs(self, name: str) -> list[bytes]:
        return [line for path in Path("runs").glob(f"{self.name}__*/{name}") for line in path.read_bytes().splitlines()]

    def drafts(self) -> dict[Path, float]:
        """The folders that a save has begun and not ended, with their times."""
        try:
            paths = [*self.folder.glob("model.checkpoints/step_*.partial"), *self.folder.glob("model.*.new")]
            paths += [path for path in self.folder.glob("model.checkpoints/step_*") if not any(path.glob("s*.json"))]
            return {path: path.stat().st_mtime for path in paths}
        except FileNotFoundError:
            return self.drafts()

    def results(self) -> dict[str, Any]:
        rows = map(json.loads, self.logs("metrics.jsonl"))
        return {
            "weights": {path.parts[-2:]: path.read_bytes() for path in self.folder.rglob("*.safetensors")},
            "metrics": [{name: row[name] for name in row if not name.startswith(COSTS)} for row in rows],
            "samples": self.logs("samples.jsonl"),
            "run folders": len(list(Path("runs").glob(f"{self.name}__*/args.json"))),
            "files left": sorted(path.relative_to(self.folder) for path in self.folder.rglob("*")),
        }


def kill(run: Run, step: int, delay: float, draft: str) -> str:
    """Kill the run once it has logged `step`, and then begun a folder with the suffix `draft`. Returns where it was."""
    before = run.drafts().items()
    run.start()
    run.wait_until(lambda: len(run.logs("metrics.jsonl")) >= step)
    if run.is_script:  # killed before its first checkpoint, it would start again with new logs
        run.wait_until(lambda: any(run.folder.glob("model.checkpoints/step_*/script.json")))
    run.wait_until(
        lambda: not draft or any((path.suffix or ".partial") == draft for path, _ in run.drafts().items() - before)
    )
    time.sleep(delay)
    run.process.kill()
    run.process.join()
    if run.process.exitcode != -9:
        return "after the end"
    return "in a save" if run.drafts().items() - before else "elsewhere"


def trial(trainer: str, flags: list[str], kills: int, seed: int) -> tuple[list[str], dict[str, bool]]:
    """Where each kill fell, and which results are identical."""
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        unbroken, broken = Run(trainer, flags, Path(first)), Run(trainer, flags, Path(second))
        unbroken.finish()
        rows = list(map(json.loads, unbroken.logs("metrics.jsonl")))
        seconds = sum(value for row in rows for name, value in row.items() if name.startswith("time/")) / len(rows)
        places = []
        for number, step in enumerate(sorted(rng.choices(range(len(rows) * 5 // 6), k=kills - 1))):
            delay = rng.uniform(0, seconds / 20 if number % 2 else 2 * seconds)
            places.append(kill(broken, step, delay, ".partial" if number % 2 else ""))
        places.append(kill(broken, len(rows), 0, ".new"))
        broken.finish()
        expected = unbroken.results()
        return places, {
            name: value == expected[name] for name, value in broken.results().items() if value or expected[name]
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20, help="how many times to kill it")
    parser.add_argument("--kill_seed", type=int, default=0, help="seeds the moments")
    parser.add_argument("trainer", choices=TRAINERS, help="a command without its lmhp-, or a named script")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the trainer's own")
    args = parser.parse_args()
    places, same = trial(args.trainer, args.flags, args.kills, args.kill_seed)
    print("Kills: " + ", ".join(f"{places.count(place)} {place}" for place in dict.fromkeys(places)))
    print(", ".join(f"{name} {'identical' if is_same else 'DIFFERENT'}" for name, is_same in same.items()))
    sys.exit(not (same.get("weights") and all(same.values())))


if __name__ == "__main__":
    main()
