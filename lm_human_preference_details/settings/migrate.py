"""The flags of lmhp-migrate."""

from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from .parsing import parse


@dataclass
class Args:
    folder: tyro.conf.Positional[str]  # a run's --save_path, or any folder with runs' models and checkpoints under it


def parse_args(argv: Sequence[str] | None = None) -> Args:
    summary = "Convert the checkpoints and the records of models that an earlier release stored. Weights do not change."
    return parse(Args, argv, summary)
