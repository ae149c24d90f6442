"""Compare models on held-out queries, and write report.json and one self-contained page, report.html.

  1. Each model answers the same queries. The reference responses, where there are any, count as one more model.
  2. Measure each response: its score, its length, its ROUGE against the reference, and its model's KL from the base.
  3. A judge compares each response with the reference, or with another model's. A language model sees both orders.
  4. Report means with 95% intervals, and win rates by length too, since judges tend to favour the longer response.

    python lm_human_preference_details/evaluate_policy.py --models distilbert/distilgpt2 models/quickstart/policy \\
        --rewards.trained_model models/quickstart/reward --count 64 --output_dir runs/quickstart

The --task. flags default to those that the last model was trained with. Shapes: B responses, Q query tokens, T response
tokens, L tokens in all, V vocabulary. Numbers such as B16 are the details listed in docs/details.md.
"""

import contextlib
import importlib.util
import itertools
import math
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

if not __package__:  # run as a file, perhaps from a clone that is not installed
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from lm_human_preference_details import tool_basics
from lm_human_preference_details.evaluation import flags


def without_print_flags() -> list[str]:
    """The task's defaults depend on --models, so nothing is printed until those have been read."""
    return [word for word in sys.argv[1:] if not re.fullmatch("--print.flags", word)]


if __name__ == "__main__":  # --help and a wrong flag need not wait seconds for the libraries below
    with tool_basics.as_command():
        flags.parse_args(without_print_flags())

import transformers

from lm_human_preference_details import train_policy_accelerate as trainer
from lm_human_preference_details.evaluation.flags import Args, Judge, Task
from lm_human_preference_details.evaluation.judges import judge_pairs, open_judge
from lm_human_preference_details.evaluation.measures import REFERENCES, add_measures, summarise, win_rates
from lm_human_preference_details.evaluation.models import (
    Model,
    find_device,
    load_queries,
    measured,
    respond,
    trained_task,
)
from lm_human_preference_details.evaluation.report import publish
from lm_human_preference_details.train_policy_accelerate import (
    FORMAT_VERSION,
    InputError,
    Reward,
    Row,
    as_prompt,
    avoid_cudnn_attention,
    check_task,
    encode,
    leaving_no_trace,
    printable,
    require,
    require_fit,
    require_range,
    require_writable,
)


@leaving_no_trace()
def compare(args: Args) -> dict[str, Any]:
    check_flags(args)
    avoid_cudnn_attention()
    args = replace(args, task=measured(args))
    models = {name: Model(name, args) for name in dict.fromkeys((*args.models, args.base_model or args.models[0]))}
    base = models[args.base_model or args.models[0]]
    whole: list[Row] = []
    queries, references = load_queries(args, base.tokenizer, whole)
    opponents = args.against or ((REFERENCES,) if references else args.models[:1])
    require(references or REFERENCES not in opponents, "the queries have no `reference`; give --against a model")
    has_reward = args.rewards.trained_model or args.rewards.function
    reward = Reward(args.rewards, "--rewards.trained_model", args) if has_reward else None  # type: ignore[arg-type]
    whole = [Row(row.query, row.place, reward.columns(row.place, row.columns)) for row in whole] if reward else []
    judge = open_judge(args) or reward
    require(judge or not args.against, "--against needs a judge; give a --judge. flag or a reward")
    require(
        judge is reward or opponents != args.models or len(opponents) > 1, "the judge has no pair; give two --models"
    )
    scorers = [source for source in dict.fromkeys((reward, judge)) if isinstance(source, Reward)]
    sources = [source for scorer in scorers for source in scorer.sources]
    check_references(sources, [queries[index] + text for index, text in references.items()])
    trainer.say_doubts()

    responses = {}
    for name in args.models:
        responses[name] = respond(models[name], base, queries, args)
        models[name].unload()
    base.unload()
    if references:
        responses[REFERENCES] = {index: {"text": text} for index, text in references.items()}
    for source in scorers:
        source.load(lambda model: model.eval().to(find_device(args)), args.batch_size)
    for name, rows in responses.items():
        add_measures(rows, queries, {} if name == REFERENCES else references, reward, whole)

    matches = []
    for name, opponent in itertools.product(args.models, opponents):
        if judge and name != opponent:
            pairs = [(queries[i], responses[name][i]["text"], row["text"]) for i, row in responses[opponent].items()]
            verdicts = judge_pairs(judge, pairs, args, [whole[i] for i in responses[opponent] if whole])
            matches.append({"model": name, "against": opponent, **win_rates(verdicts, pairs)})
    for source in filter(attrgetter("shortened"), sources):
        print(printable(f"{source.shortened} texts were shortened to fit {source.name}, from the query's start."))
    report = {
        "format_version": FORMAT_VERSION,
        "args": asdict(args),
        "judge": judge and judge.name + " (the reward itself, which favours a model tuned on it)" * (judge is reward),
        "models": {name: summarise(rows, responses[args.models[0]]) for name, rows in responses.items()},
        "matches": matches,
        "samples": [
            {"query": query, "responses": {name: rows[index] for name, rows in responses.items() if index in rows}}
            for index, query in enumerate(queries)
        ],
    }
    publish(report, Path(args.output_dir))
    return report


REPORT_MARKS = {"report.json": b'\n  "matches": [', "report.html": b"<title>Held-out comparison</title>"}


def check_flags(args: Args) -> None:
    judge = args.judge
    check_task(args)  # type: ignore[arg-type]
    require_range(args, 1, math.inf, "count batch_size judge.workers")
    require_range(args, 0, 2**31, "seed judge.retries")
    require_range(args, 0, math.inf, "sample_temperature", open_below=True)
    distinct = args.models and len({*args.models, REFERENCES}) > len(args.models)
    require(distinct, f"--models is empty, repeats a name or holds `{REFERENCES}`; name each model once")
    for name in args.against:
        require(
            name in (*args.models, REFERENCES), f"--against {name} is unknown; give one of --models or {REFERENCES}"
        )
    require(
        not judge.reward_model or not judge.model, "there are two judges; drop --judge.reward_model or --judge.model"
    )
    require(judge.model or not judge.url, "--judge.url needs the name of a model there; give --judge.model")
    require(re.match("https?://.|$", judge.url), "--judge.url is no address; start it with http:// or https://")
    for names, needed, given in (
        (("label",), "reward_model", judge.reward_model),
        (("criteria", "cache"), "model", judge.model),
        (("key_variable", "retries", "workers"), "url", judge.url),
    ):
        for flag in names:
            unset = getattr(judge, flag) == getattr(Judge, flag)
            require(given or unset, f"--judge.{flag} does nothing alone; give --judge.{needed}, or drop it")
    require_writable(Path(args.output_dir), "choose another --output_dir")
    for name, mark in REPORT_MARKS.items():
        path = Path(args.output_dir, name)
        require(path.resolve() != Path(judge.cache).resolve(), f"{path} is the report; choose another --judge.cache")
        is_ours = not os.path.lexists(path) or (path.is_file() and mark in path.read_bytes())
        require(is_ours, f"{path} already exists, and is no report of ours; move it, or change --output_dir")
        require(args.overwrite or not path.exists(), f"{path} already exists; change --output_dir, or pass --overwrite")
    require(importlib.util.find_spec("matplotlib"), "the plots need matplotlib; run `pip install matplotlib`")


def check_references(scorers: list["Reward"], texts: list[str]) -> None:
    """A reference is never cut, so it may be longer than T."""
    for scorer, text in itertools.product(scorers, texts):
        if not scorer.function:
            length = len(as_prompt(scorer.tokenizer, encode(scorer.tokenizer, text))) + 1
            require_fit(scorer.config, length, f"the reference that ends {text[-40:]!r}", "shorten it or its query")


@contextlib.contextmanager
def as_trainers_error() -> Iterator[None]:
    """The flags are read without the trainer, but a program should have one InputError to catch."""
    try:
        yield
    except tool_basics.InputError as error:
        raise InputError(*error.args) from None


parse_flags, parse_args = as_trainers_error()(flags.parse_flags), as_trainers_error()(flags.parse_args)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with trainer.as_command("a judge's verdicts so far are kept"):
        models = parse_args(without_print_flags()).models
        compare(parse_args(default=Args(task=trained_task(models[-1]) if models else Task())))


PARTS = [part for name, part in sys.modules.items() if name.startswith("lm_human_preference_details.evaluation.")]
tool_basics.offer_names(globals(), flags, *PARTS, trainer)

if __name__ == "__main__":
    main()
