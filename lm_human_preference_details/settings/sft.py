"""The flags of lmhp-sft."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from .common import (
    CHAT_MODEL,
    RunArgs,
    check_run,
    check_steps,
    check_task,
    task_values,
    with_adapters_rate,
    with_qlora_rank,
)
from .origins import Values
from .parsing import parse, require_range


@dataclass
class DemonstrationTask:
    query_length: int = 512  # Q: a longer query keeps its last so many tokens, and so its closing question
    response_length: int = 53  # T: the most tokens sampled in a held-out check; it cuts no demonstration
    temperature: float = 0.01  # divides the logits in a held-out check
    query_prefix: str = ""  # text before each query (in any text flag, \n is a newline)
    query_suffix: str = ""  # text after each query
    chat_template: bool = True  # put each query in the tokenizer's chat template, if it has one
    chat_template_kwargs: str = ""  # arguments for that template, as JSON: '{"enable_thinking": false}'
    trust_special_tokens: bool = False  # text may also spell the tokens that part turns, or EOS
    added_tokens: bool = True  # a token such as <answer> is read as that token, and only an assistant writes <think>
    lengths_from_data: bool = False  # measure Q and T unless they are given; the default on your own data


@dataclass
class Args(RunArgs):
    exp_name: str = "train_sft_accelerate"  # the run is named <exp_name>__<seed>__<unix time>
    print_sample_output_freq: int = 200  # updates between samples and held-out checks; 0 checks only at the end
    use_tensorflow_adam: bool = False  # TensorFlow's Adam, whose first steps are gentler; otherwise torch's
    weight_decay: float = 0.01  # AdamW's decay, which spares biases and norms
    scheduler: Literal["linear", "cosine", "constant"] = "cosine"  # how the rate falls after any warm-up
    save_path: str = "models/sft"  # folder for the tuned model; empty saves nothing
    dataset: str = "data/summarize/posts"  # demonstrations: a Hub id, or a file or folder
    eval_dataset: str | None = None  # held-out demonstrations; None is those of a prepared folder, and empty is none
    local_eval_samples: int = 64  # held-out responses that a rank samples for ROUGE; the loss reads all
    max_length: int | None = None  # a query with its response is cut to so many tokens; None is the model's limit
    epochs: int = 1  # passes over the demonstrations
    local_batch_size: int = 16  # demonstrations a rank a step
    gradient_accumulation_steps: int = 1  # micro-batches that a batch is split into; must divide it
    lr: float = 3e-6  # Adam's starting rate
    eps: float = 1e-5  # Adam's epsilon
    task: DemonstrationTask = field(default_factory=DemonstrationTask)
    # the tokens in the loss: all, as in 2020; every assistant's turn, a chat model's default; or the last alone
    learn_from: Literal["all", "assistant", "response"] = "all"


# Sizes are for each of eight ranks.
CHAT = {"dataset": "data/chat", "learn_from": "assistant", "gradient_accumulation_steps": 8, "lr": 2e-5}
PRESETS: dict[str, Values] = {
    "summarize": task_values(**vars(DemonstrationTask(chat_template=False))) | {"decay_all": True, "learn_from": "all"},
    "chat": CHAT_MODEL | CHAT | {"task.lengths_from_data": True},
}
del PRESETS["summarize"]["task.added_tokens"]


def parse_args(argv: Sequence[str] | None = None) -> Args:
    return parse(Args, argv, "Fine-tune a language model on demonstrations.", PRESETS)


def settle(args: Args) -> Args:
    args = with_qlora_rank(args)
    check_task(args)
    check_steps(args)
    check_run(args)
    require_range(args, 1, math.inf, "max_length epochs local_eval_samples")
    return with_adapters_rate(args, "lr")
