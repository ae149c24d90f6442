"""Compare models on held-out queries, and write report.json and one self-contained page, report.html."""

import argparse
import contextlib
import copy
import functools
import io
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any, Literal

import tyro

from lm_human_preference_details.tool_basics import InputError, as_command, require


# Copied from train_policy_accelerate.py: Published to Task
class Published(int):
    """A default that describes the published runs. It gives way where the user's own data or flags differ."""


class PublishedName(str):
    """Likewise, for a name."""


class PublishedRate(float):
    """Likewise, for a coefficient."""


@dataclass
class Task:
    # a file or folder of queries, a Hub id, books, tldr, tldr_part, cnndm or dummy
    query_dataset: str = PublishedName("books")
    query_length: int = Published(64)  # Q: the most tokens of a query
    response_length: int = Published(24)  # T: tokens sampled for each response
    temperature: float = 0.7  # divides the logits, in sampling and in every log-prob
    start_text: str = ""  # one token: a query starts after its first occurrence (in any text flag, \n is a newline)
    end_text: str = ""  # one token: a query ends with its last occurrence
    query_prefix: str = ""  # text before each query; the reward model does not see it
    query_suffix: str = ""  # text after each query; the reward model does not see it
    stop_at_eos: bool = False  # a response ends with EOS, as in 2020; otherwise it has T tokens, as in 2019
    # a long query keeps its last Q tokens, and so its closing question; otherwise its first, as a document always
    # does: one of books, tldr or cnndm, or any with a start or end text
    keep_end: bool = True
    chat_template: bool = True  # put each query in the tokenizer's chat template, if it has one
    _: KW_ONLY
    chat_template_kwargs: str = ""  # arguments for that template, as JSON: '{"enable_thinking": false}'
    trust_special_tokens: bool = False  # text that spells a special token, such as <answer>, is read as that token
    lengths_from_data: bool = False  # unless they are given, Q and T are measured on the queries and their references


# Copied from train_policy_accelerate.py: RewardSource
@dataclass
class RewardSource:
    # a saved reward model, or any sequence classifier; empty leaves the head untrained
    trained_model: str = "models/reward/pytorch_model.bin"
    label: str = ""  # the classifier's label to reward, by name or index; the score is its log-odds
    function: str = ""  # FILE.py:NAME; NAME(queries, responses, any columns by name) gives a number for each text
    _: KW_ONLY
    pair: bool | None = None  # an encoder reads query and response as a pair; None does so if it has one output
    weight: float = 1  # multiplies the score; like label and pair, it goes with the model or function before it
    ensemble: Literal["sum", "mean", "least"] = "sum"  # how several reward models combine; other sources are added
    others: str = ""  # the sources after the first, as JSON; repeating trained_model or function fills it in

    @staticmethod
    def gather(flags: list[str]) -> list[str]:
        """Each model or function among the flags begins a source. An empty one drops those of its kind before it."""
        parser, kinds = argparse.ArgumentParser(add_help=False, allow_abbrev=False), ("trained_model", "function")
        for name in (*kinds, "trained-model", "label", "pair", "weight"):
            named = functools.partial(lambda *pair: pair, name.replace("-", "_"))
            parser.add_argument(f"--rewards.{name}", dest="given", action="append", nargs="?", type=named)
        (found, rest), sources = parser.parse_known_args(flags), [dict[str, str]()]
        require(all(found.given or []), "a --rewards. flag lacks its value; see --help")
        for name, text in found.given or []:
            if name in kinds and not text:
                sources = [source for source in sources if not source.get(name)] or [{}]
            elif name in kinds and any(map(sources[-1].get, kinds)):
                sources.append({})
            sources[-1][name] = text
        first = sources[0] | ({"others": json.dumps(sources[1:])} if sources[1:] else {})
        return rest + [f"--rewards.{name}={text}" for name, text in first.items()]


# Copied from train_policy_accelerate.py: paper_task to SETTINGS
# The published settings, which `--task NAME` makes the defaults. Sizes are for each of eight ranks.
paper_task = functools.partial(Task, keep_end=False, chat_template=False)
SETTINGS = {
    "books": paper_task("books", start_text=".", end_text="."),
    "tldr": paper_task("tldr", 500, 75, query_suffix="\n\nTL;DR:"),
    "cnndm": paper_task("cnndm", 500, 75, 0.5, end_text="\n", query_prefix="Article:\n\n", query_suffix="\n\nTL;DR:"),
    "summarize": paper_task("data/summarize/posts", 512, 53, stop_at_eos=True, keep_end=True),
    "chat": Task(PublishedName("data/chat"), response_length=Published(256), stop_at_eos=True, lengths_from_data=True),
}


@dataclass
class Judge:
    reward_model: str = ""  # a second reward model or classifier; with no judge at all, the reward itself judges
    label: str = ""  # that classifier's label to prefer
    model: str = ""  # a language model: a Hub id or a folder or, with a url, its name at that endpoint
    url: str = ""  # an OpenAI-compatible endpoint, up to /chat/completions; the queries and responses are sent there
    key_variable: str = "OPENAI_API_KEY"  # the environment variable that holds the endpoint's key, if it needs one
    criteria: str = "accuracy, coverage and coherence"  # what a language model is told to weigh
    retries: int = 6  # further tries at a request that fails, with waits that double
    workers: int = 4  # requests at once
    cache: str = "runs/verdicts.jsonl"  # keeps a language model's replies, so that none is paid for twice
    temperature: float | None = 0  # an endpoint's; None leaves it unset, as some models demand


@dataclass
class Args:
    # Hub ids, folders, or a run's folder of snapshots; gains are over the first
    models: tuple[str, ...] = ("models/sft", "models/policy")
    base_model: str = ""  # the KL is measured from this model; empty is the first of models
    against: tuple[str, ...] = ()  # whom to beat: `references`, or any of models; by default references, or the first
    eval_dataset: str | None = None  # held-out queries; None is those of the prepared folder task.query_dataset
    count: int | None = None  # use only the first so many queries
    sample_temperature: float | None = None  # for the responses; None is task.temperature, at which the KL always is
    batch_size: int = 16  # responses in one pass
    seed: int = 1  # seeds the samples
    cuda: bool = True  # use a GPU if there is one
    trust_remote_code: bool = False  # run Python code that comes with a model
    output_dir: str = "runs/report"  # receives report.json and report.html
    overwrite: bool = False  # replace a report that is already there
    task: Task = field(default_factory=Task)
    rewards: RewardSource = field(default_factory=RewardSource)
    judge: Judge = field(default_factory=Judge)
    best_of: int = 0  # samples a query from the base, to draw best of n beside the models' score against KL; 0 is none
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"  # of every model's weights and arithmetic


@dataclass(kw_only=True)
class ToolArgs:
    """What the tools that score and sample have in common with the report."""

    batch_size: int = 32  # responses in one pass
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"  # of every model's weights and arithmetic
    cuda: bool = True  # use a GPU if there is one
    trust_remote_code: bool = False  # run Python code that comes with a model
    overwrite: bool = False  # replace what this tool wrote to output_dir before

    def for_report(self, **changes: Any) -> Args:
        return Args(**{name: value for name, value in vars(self).items() if name in vars(Args())} | changes)


TASKS = {
    **dict.fromkeys(("sentiment", "descriptiveness"), Args(task=SETTINGS["books"])),
    **{name: Args(task=SETTINGS[name]) for name in ("tldr", "cnndm", "chat")},
    "summarize": Args(task=SETTINGS["summarize"], sample_temperature=0.01),  # B15
}


def without_print_flags() -> list[str]:
    """The task's defaults depend on --models, so nothing is printed until those have been read."""
    return [word for word in sys.argv[1:] if not re.fullmatch("--print.flags", word)]


# Copied from train_policy_accelerate.py: parse_flags to parse_args
def parse_flags(argv: Sequence[str] | None, description: str, **options: Any) -> Any:
    """Parse the command line, with tyro's boxed complaints cut down to one line."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            kind, config = options.pop("kind", Args), (tyro.conf.AvoidSubcommands,)
            return tyro.cli(kind, args=argv, description=description, use_underscores=True, config=config, **options)
    except SystemExit as stop:
        if not stop.code:
            raise
        below_title = re.sub(r"\x1b\[[\d;]*m|│", "", complaint.getvalue()).partition("\n")[2]
        first_part = next(filter(str.strip, re.split(r"[╰─-]{4,}", below_title)), "the flags are wrong")
        raise InputError(" ".join(first_part.split()) + "; see --help") from None


def parse_args(argv: Sequence[str] | None = None, default: Args | None = None) -> Args:
    """`--task NAME` chooses the defaults, so other flags override it wherever they stand."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--task", nargs="?", const="")
    parser.add_argument("--print_flags", "--print-flags", action="store_true")
    chosen, flags = parser.parse_known_args(argv)
    names = ", ".join(TASKS)
    require(chosen.task is None or chosen.task in TASKS, f"--task {chosen.task} is unknown; give one of {names}")
    description = f"{__doc__.splitlines()[0]}\n\n--task NAME starts from ready settings: {names}."
    description += " --print_flags prints every setting as JSON, and stops."
    flags = source.gather(flags) if (source := getattr(Args(), "rewards", None)) else flags
    args = parse_flags(flags, description, default=copy.deepcopy(TASKS.get(chosen.task, default or Args())))
    if chosen.print_flags:
        print(json.dumps(asdict(args)))
        sys.exit(0)
    return args


if __name__ == "__main__":  # --help and a wrong flag need not wait seconds for the libraries below
    with as_command():
        parse_args()
