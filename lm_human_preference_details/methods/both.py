"""Train a reward model, then a policy against it, by running lmhp-reward and lmhp-policy.

    lmhp-both --seed 2 --reward.lr 1e-5 --policy.ppo.lr 2e-5

Any flag of lmhp-reward goes under --reward. and any of lmhp-policy under --policy.
The models are saved to models/<run>/reward and models/<run>/policy.
"""

import argparse
import itertools
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

from ..settings import reward
from ..settings.errors import as_command
from ..settings.inheriting import layout_file
from ..settings.origins import as_flag

STAGES = ("reward", "policy")
PACKAGE = Path(__file__).parent.parent  # Python runs its __main__.py


class Meeting:
    """Under `accelerate launch` each rank runs this command, and they must agree on a few things."""

    def __init__(self) -> None:
        self.store, self.rank, self.turns = None, 0, itertools.count()
        if "LOCAL_RANK" in os.environ:
            from torch.distributed import rendezvous

            self.store, self.rank, _ = next(rendezvous("env://", timeout=timedelta(hours=2)))

    def agree(self, proposal: object) -> str:
        """The main rank's."""
        if self.store is None:
            return str(proposal)
        key = f"both/{next(self.turns)}"
        if self.rank == 0:
            self.store.set(key, os.fsencode(str(proposal)))
        return os.fsdecode(self.store.get(key))

    def stage_variables(self) -> dict[str, str]:
        """Each stage's ranks meet at a new port, since the launcher's still holds the last stage's addresses."""
        if self.store is None:
            return {}
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        return {"MASTER_PORT": self.agree(port), "TORCHELASTIC_USE_AGENT_STORE": "False"}


def foreseen(words: list[str]) -> list[str]:
    """As flags, what the policy will take from the record of a reward model that is trained with these."""
    args = reward.parse_args(words)
    values = {flag: value for flag, value in args.values().items() if args.is_given(flag)}
    labels = values.get("label_dataset") or [""]
    if (name := labels if isinstance(labels, str) else labels[0]) and Path(name).exists():
        values.setdefault("task.query_dataset", name if layout_file(name, "queries") else "dummy")
    inherited = (flag for flag in values if flag == "base_model" or flag.startswith("task."))
    return [word for flag in inherited for word in shlex.split(as_flag(flag, values[flag]))]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, exit_on_error=False
    )
    parser.add_argument("--exp_name", "--exp-name", default="train_both_accelerate", help="names the run")
    parser.add_argument("--seed", default="1", help="seeds both stages")
    parser.add_argument("--task", help="published settings for both stages, such as sentiment or tldr")
    parser.add_argument("--resume", action="store_true", help="go on with the latest run of this name and seed")
    flags: dict[str, list[str]] = {stage: [] for stage in STAGES}
    try:
        args, words = parser.parse_known_args()
        stage = ""
        for word in words:  # a value goes where its flag went
            if word.startswith("--"):
                stage, _, flag = word[2:].partition(".")
                word = f"--{flag}"
            if stage not in STAGES:
                raise ValueError(f"{stage or word!r} belongs to no stage; put --reward. or --policy. before a flag")
            flags[stage].append(word)
        stem = f"{args.exp_name}__{args.seed}__"
        earlier = [path for path in Path("models").glob("*") if args.resume and path.name.startswith(stem)]
        meeting = Meeting()
        folder = Path(meeting.agree(max(earlier, default=Path("models", f"{stem}{int(time.time())}"))))
        paths = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        paths.add_argument("--save_path", "--save-path")
        reward_path, policy_path = (paths.parse_known_args(flags[stage])[0].save_path for stage in STAGES)
        reward_path = str(folder / "reward") if reward_path is None else reward_path
        if not reward_path:
            raise ValueError("the policy needs the saved reward model; give --reward.save_path a folder")
        if policy_path != "" and Path(reward_path).resolve().is_relative_to(
            Path(policy_path or folder / "policy").resolve()
        ):
            raise ValueError("the policy would replace the reward model; give each stage a save_path of its own")
    except (argparse.ArgumentError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")

    def run(stage: str, *defaults: str) -> None:
        shared = [f"--exp_name={args.exp_name}", f"--seed={args.seed}", f"--save_path={folder / stage}"]
        shared += [f"--task={args.task}"] if args.task is not None else []
        variables = os.environ | meeting.stage_variables()
        child = subprocess.Popen([sys.executable, PACKAGE, stage, *shared, *defaults, *flags[stage]], env=variables)
        for number in (signal.SIGINT, signal.SIGTERM):  # the stage saves a checkpoint before it stops
            signal.signal(number, lambda number, _: child.send_signal(number))
        if status := child.wait():
            sys.exit(status if status > 0 else 128 - status)

    # A wrong flag must not wait for the first stage to end. A dry run replaces nothing, even under --overwrite.
    resume, overwrite = (["--resume"], ["--overwrite"]) if args.resume else ([], [])
    if not (args.resume and Path(reward_path).exists()):
        with as_command():
            inherited = [] if args.task else foreseen(flags["reward"])  # a preset beats the record
        run("policy", "--rewards.trained_model=", "--dry_run", *overwrite, *inherited)
    run("reward", *resume)
    run("policy", f"--rewards.trained_model={reward_path}", *resume)
