"""What every tool that runs models needs: a device, a precision, reward sources, and errors of one line."""

import contextlib
import math
from collections.abc import Iterable, Iterator

import torch
import transformers
from accelerate import PartialState

from lm_human_preference_details import tool_basics
from lm_human_preference_details import train_reward_accelerate as reward_trainer
from lm_human_preference_details.evaluation.flags import Args
from lm_human_preference_details.train_policy_accelerate import (
    DTYPES,
    InputError,
    Reward,
    as_command,
    avoid_cudnn_attention,
    if_room_runs_out,
    leaving_no_trace,
    prepare_precision,
    printable,
    require_range,
)


def find_device(args: Args) -> torch.device:
    return PartialState(cpu=not args.cuda).device


@contextlib.contextmanager
def as_trainers_error() -> Iterator[None]:
    """The flags and each trainer have an InputError of their own, but a program should have one to catch."""
    try:
        yield
    except (tool_basics.InputError, reward_trainer.InputError) as error:
        raise InputError(*error.args) from None


@contextlib.contextmanager
def tool_command(if_interrupted: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with as_command(if_interrupted), as_trainers_error():
        yield


@contextlib.contextmanager
def running(args: Args) -> Iterator[None]:
    """What a tool that runs models needs round its work."""
    require_range(args, 1, math.inf, "batch_size")
    less = "lower --batch_size" + ", or give --dtype bf16" * (args.dtype == "fp32")
    with leaving_no_trace(), reward_trainer.leaving_no_trace(), if_room_runs_out(less, "run it again"):
        avoid_cudnn_attention()
        prepare_precision(args.dtype, find_device(args))
        yield


def load_scorers(scorers: Iterable[Reward], args: Args) -> None:
    for scorer in scorers:
        scorer.load(lambda model: model.eval().to(find_device(args)), args.batch_size, DTYPES[args.dtype])


def open_reward(args: Args) -> Reward | None:
    has_reward = args.rewards.trained_model or args.rewards.function
    return Reward(args.rewards, "--rewards.trained_model", args) if has_reward else None  # type: ignore[arg-type]


def say_shortened(scorers: Iterable[Reward]) -> None:
    for source in (source for scorer in scorers for source in scorer.sources if source.shortened):
        print(printable(f"{source.shortened} texts were shortened to fit {source.name}, from the query's start."))
