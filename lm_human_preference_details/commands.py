"""The installed commands. Each reads its flags before it imports torch, which takes seconds."""

import contextlib
import importlib
import io
import json
import sys
from collections.abc import Callable
from typing import Any

from .settings import dpo, evaluation, migrate, policy, reward, sft
from .settings.errors import InputError, as_command, warn


def load(name: str) -> Any:
    """A module of ours, with transformers' chatter off."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return importlib.import_module(f".{name}", __package__)


def print_flags(known: Any, decide: Callable[[], Any]) -> None:
    """The final settings. While a model or its data is still to come, those that are `known` without them."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            known = decide()
    except InputError as error:
        warn(f"what the model and the data decide is left at its default, since {error}")
    print(json.dumps(known.record()))


def run_trainer(name: str, settings: Any) -> None:
    with as_command():
        args = settings.parse_args()
        method = load(f"methods.{name}")
        if args.print_flags:
            with contextlib.redirect_stdout(io.StringIO()):
                known = settings.settle(load("engine.deciding").from_records(args))
            with load("engine.process").leaving_no_trace():
                return print_flags(known, lambda: method.decide(args)[0])
        with load("engine.process").if_room_runs_out(load("engine.run").memory_advice(args), "pass --resume"):
            method.train(args)


def lmhp_sft() -> None:
    run_trainer("sft", sft)


def lmhp_reward() -> None:
    run_trainer("reward", reward)


def lmhp_policy() -> None:
    run_trainer("policy", policy)


def lmhp_dpo() -> None:
    run_trainer("dpo", dpo)


def lmhp_evaluate() -> None:
    with as_command("a judge's verdicts so far are kept"):
        args, tool = evaluation.parse_args(), load("evaluation.evaluate")
        if args.print_flags:
            return print_flags(args, lambda: tool.decide(args))
        tool.compare(args)


def lmhp_sample() -> None:
    with as_command("pass --resume to go on"):
        args, tool = evaluation.parse_sample_args(), load("evaluation.sample")
        if args.print_flags:
            return print_flags(args, lambda: tool.decide(args))
        tool.sample(args)


def lmhp_score() -> None:
    with as_command("run it again to start anew"):
        args = evaluation.parse_score_args()
        if args.print_flags:
            return print_flags(args, lambda: args)
        load("evaluation.score").score(args)


def lmhp_migrate() -> None:
    with as_command("run it again, since nothing is lost"):
        folder = migrate.parse_args().folder
        load("migrate.folders").migrate(folder)
