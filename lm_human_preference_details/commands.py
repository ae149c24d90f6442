"""The installed commands. Each reads its flags before it imports torch, which takes seconds."""

import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

from .settings import dpo, evaluation, migrate, policy, reward, sft
from .settings.errors import as_command


def load(name: str) -> Any:
    """A module of ours, with transformers' chatter off."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return importlib.import_module(f".{name}", __package__)


def run_trainer(name: str, parse_args: Callable[[], Any]) -> None:
    with as_command():
        args = parse_args()
        with load("engine.process").if_room_runs_out(load("engine.run").memory_advice(args), "pass --resume"):
            load(f"methods.{name}").train(args)


def with_trained_task(parse_args: Callable[..., Any]) -> Any:
    """The --task. flags default to those that the last of the --models was trained with."""
    words = [word for word in sys.argv[1:] if not re.fullmatch("--print.flags", word)]  # not before they are final
    models = evaluation.with_snapshots(parse_args(words).models)
    return parse_args(record=evaluation.trained_task(models[-1]) if models else {})


def lmhp_sft() -> None:
    run_trainer("sft", sft.parse_args)


def lmhp_reward() -> None:
    run_trainer("reward", reward.parse_args)


def lmhp_policy() -> None:
    run_trainer("policy", policy.parse_args)


def lmhp_dpo() -> None:
    run_trainer("dpo", dpo.parse_args)


def lmhp_evaluate() -> None:
    with as_command("a judge's verdicts so far are kept"):
        args = with_trained_task(evaluation.parse_args)
        load("evaluation.evaluate").compare(args)


def lmhp_sample() -> None:
    with as_command("pass --resume to go on"):
        args = with_trained_task(evaluation.parse_sample_args)
        load("evaluation.sample").sample(args)


def lmhp_score() -> None:
    with as_command("run it again to start anew"):
        args = evaluation.parse_score_args()
        load("evaluation.score").score(args)


def lmhp_migrate() -> None:
    with as_command("run it again, since nothing is lost"):
        folder = migrate.parse_args().folder
        load("migrate.folders").migrate(folder)
