"""The flags of lmhp-reward."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from .common import AFTER_SFT, CHAT_MODEL, TASKS, RunArgs, Task, check_run, check_steps, check_task, with_qlora_rank
from .errors import require
from .parsing import parse, require_range


@dataclass
class Labels:
    num_train: int = 4992  # the first so many items train, and the rest are held out; 90% of your own file
    num_labels: int = 4  # responses an item; in your own file, as many as each item has
    type: str | None = None  # best_of_N, scalar_rating or scalar_compare; None is a choice among the responses
    source: str | None = None  # address or path of a label file, in place of label_dataset


@dataclass
class Args(RunArgs):
    LESS_MEMORY: ClassVar[str] = "raise --gradient_accumulation_steps or lower --local_rollout_batch_size"

    exp_name: str = "train_reward_accelerate"  # the run is named <exp_name>__<seed>__<unix time>
    save_path: str = "models/reward"  # folder for the reward model; empty saves nothing
    deepspeed: bool = False  # run the frozen models under DeepSpeed in bf16, or a run's fp16; needs its launch
    # comparisons: a 2019 label file, a Hub id, a file or a folder; or several, of which each has a part held out
    label_dataset: str | tuple[str, ...] = "sentiment/offline_5k.json"
    eval_dataset: str = ""  # held-out comparisons; without them, a part of label_dataset is held out
    transfer_dataset: str = ""  # comparisons from another domain, such as news, to check once at the end
    max_length: int | None = None  # a query with a response is cut to so many tokens; None is the model's limit
    epochs: int = 1  # passes over the comparisons
    keep_best: bool = True  # save the model of the epoch with the lowest held-out loss; otherwise the last
    control_length: bool = False  # keep the labellers' taste for length out of the score
    local_batch_size: int = 4  # items a rank a step
    gradient_accumulation_steps: int = 1  # micro-batches that a batch is split into; must divide it
    lr: float = 5e-5  # Adam's starting rate
    eps: float = 1e-5  # Adam's epsilon
    local_rollout_batch_size: int = 512  # responses that a rank samples at once
    local_normalize_samples: int = 256  # samples a rank to normalise on, rounded up to whole rollout batches
    normalize_before: bool = True  # normalise the scores before training
    normalize_after: bool = True  # normalise the scores after training
    # samples get mean 0 and deviation 1; or all the references of task.query_dataset get mean 0, with no gain
    normalize_to: Literal["samples", "references"] = "samples"
    debug_normalize: int = 0  # fresh samples a rank on which to report the mean and deviation after normalising
    offload_reference: bool = False  # keep the frozen model that gives the samples on the CPU between uses
    reference_zero_stage: Literal[0, 3] | None = None  # 3 splits the reference; None does if the trained model is
    labels: Labels = field(default_factory=Labels)
    task: Task = field(default_factory=Task)
    # gives the samples to normalise on; empty is base_model or, if that is a reward model, what it was made from
    reference_model: str = ""

    @property
    def micro_batch_size(self) -> int:
        return self.local_batch_size // self.gradient_accumulation_steps


# Sizes are for each of eight ranks.
SUMMARIES_2019 = {"local_batch_size": 2, "lr": 2.5e-5, "local_rollout_batch_size": 128, "labels.num_train": 46000}
PAIRS = {"print_sample_output_freq": 500, "local_batch_size": 8, "normalize_before": False}
SUMMARIES_2020 = {
    "label_dataset": "data/summarize/comparisons",
    "scheduler": "cosine",
    "lr": 3e-6,
    "normalize_to": "references",
}
CHAT = {
    "label_dataset": "data/chat",
    "gradient_accumulation_steps": 4,
    "local_rollout_batch_size": 16,
    "local_normalize_samples": 64,
}
PRESETS = {
    "sentiment": TASKS["sentiment"] | {"label_dataset": "sentiment/offline_5k.json"},
    "descriptiveness": TASKS["descriptiveness"] | {"label_dataset": "descriptiveness/offline_5k.json"},
    "tldr": TASKS["tldr"] | SUMMARIES_2019 | {"label_dataset": "tldr/online_45k.json"},
    "cnndm": TASKS["cnndm"] | SUMMARIES_2019 | {"label_dataset": "cnndm/online_45k.json"},
    "summarize": TASKS["summarize"] | AFTER_SFT | PAIRS | SUMMARIES_2020,
    "chat": TASKS["chat"] | CHAT_MODEL | PAIRS | CHAT,
}


def parse_args(argv: Sequence[str] | None = None) -> Args:
    return parse(Args, argv, "Fit a reward model to comparisons.", PRESETS)


def settle(args: Args) -> Args:
    args = with_qlora_rank(args)
    check_task(args)
    check_steps(args)
    check_run(args)
    require_range(args, 1, math.inf, "epochs max_length labels.num_train labels.num_labels")
    require_range(args, 1, math.inf, "local_rollout_batch_size local_normalize_samples")
    require_range(args, 0, math.inf, "debug_normalize")
    require(
        args.normalize_to == "samples" or not args.debug_normalize,
        "--debug_normalize checks a scale that was set on samples; drop it, or pass --normalize_to samples",
    )
    is_scalar = str(args.labels.type).startswith("scalar")
    require(not (args.control_length and is_scalar), "--control_length is for choices; drop it, or --labels.type")
    require(
        args.labels.type is None or re.fullmatch(r"best_of_[0-9]{1,4}|scalar_(rating|compare)", args.labels.type),
        f"--labels.type {args.labels.type} is unknown; give one like best_of_4, scalar_rating or scalar_compare",
    )
    return args
