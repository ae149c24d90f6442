"""Show what the quickstart's policy learnt, on held-out queries and by a judge that took no part in training.

    python benchmark/recipes/quickstart_report.py models/quickstart data/quickstart/test/queries.jsonl

The measurements are kept in report.json beside the models, and are made again only when the models, the queries or
the count change.
"""

import argparse
import hashlib
import json
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, help="folder that holds reward/ and policy/")
    parser.add_argument("queries", type=Path, help="held-out queries, as lmhp-prepare wrote them")
    parser.add_argument("--count", type=int, default=512, help="how many of the queries to use")
    return parser


if __name__ == "__main__" and {"-h", "--help"} & set(sys.argv):  # it need not wait seconds for the libraries below
    make_parser().parse_args(["--help"])

import torch
import transformers
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from lm_human_preference_details.evaluation.measures import distinct_word_pairs
from lm_human_preference_details.settings.errors import printable
from lm_human_preference_details.train_policy_accelerate import left_pad, peak_memory_gib, pick, read_slots, sample

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def commonest_phrase(texts: Sequence[str]) -> tuple[str, float]:
    """The run of three words that most texts hold, whatever its case and punctuation, and their share."""
    words = (re.findall(r"\w+(?:['’]\w+)?", text.lower()) for text in texts)
    counts = Counter(phrase for row in words for phrase in set(map(" ".join, zip(row, row[1:], row[2:], strict=False))))
    phrase = max(sorted(counts), key=counts.__getitem__, default="")
    return phrase, counts[phrase] / len(texts)


@torch.no_grad()
def continue_queries(base: str, tuned: Path, queries: list[str], length: int) -> tuple[dict[str, list[str]], float]:
    """Both models' whole continuations at temperature 1, and the tuned model's mean KL from the base."""
    tokenizer = AutoTokenizer.from_pretrained(tuned)
    before, after = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (base, tuned))
    texts: dict[str, list[str]] = {"before": [], "after": []}
    kls = []
    torch.manual_seed(0)
    for start in tqdm(range(0, len(queries), 64), desc="sampling held-out queries", unit="batch"):
        rows = tokenizer(queries[start : start + 64], add_special_tokens=getattr(after.config, "reads_bos", False))
        prompts = left_pad(rows.input_ids, after.device)
        responses = {"before": sample(before, prompts, length, 1.0), "after": sample(after, prompts, length, 1.0)}
        for name, ids in responses.items():
            texts[name] += tokenizer.batch_decode(ids, clean_up_tokenization_spaces=False)
        for prompt, response in zip(prompts.split(16), responses["after"].split(16), strict=True):
            own, original = (pick(read_slots(lm, prompt, response, 1.0)[0], response) for lm in (after, before))
            kls += (own - original).sum(1).tolist()
    return texts, fmean(kls)


def measure(policy: Path, run: dict[str, Any], queries: list[str]) -> dict[str, Any]:
    started = time.time()
    texts, kl = continue_queries(run["base_model"], policy, queries, run["task"]["response_length"])
    judge = pipeline("text-classification", JUDGE, device="cpu", batch_size=32)

    def positive(texts: list[str]) -> float:
        return fmean(verdict["label"] == "POSITIVE" for verdict in judge(sorted(texts, key=len)))

    figures = {
        name: {
            "positive": positive(continuations),
            "positive_with_query": positive([query + text for query, text in zip(queries, continuations, strict=True)]),
            "distinct_word_pairs": distinct_word_pairs(continuations),
        }
        for name, continuations in tqdm(texts.items(), desc="judging", unit="model")
    }
    cost = {"seconds": time.time() - started, "peak_memory_gib": peak_memory_gib()}
    return {**figures, "kl": kl, **cost, "samples": list(zip(queries, texts["before"], texts["after"], strict=True))}


def show(report: dict[str, Any], reward_run: dict[str, Any], policy_run: dict[str, Any]) -> None:
    headers = (Column(name, overflow="fold") for name in ("query", "before", "after"))
    samples = Table(*headers, title="The first held-out queries, at temperature 1", show_lines=True)
    for row in report["samples"][:6]:
        samples.add_row(*(Text(printable(cell)) for cell in row))
    figures = Table("", "before", "after", title=f"{len(report['samples'])} held-out queries")
    for label, name, style in [
        ("positive continuations (model-labelled)", "positive", ".1%"),
        ("positive when read with the query (model-labelled)", "positive_with_query", ".1%"),
        ("distinct word pairs", "distinct_word_pairs", ".3f"),
    ]:
        figures.add_row(label, *(format(report[model][name], style) for model in ("before", "after")))
    _, *sides = zip(*report["samples"], strict=True)
    phrases = (f"{share:.1%}: {printable(text)}" for text, share in map(commonest_phrase, sides))
    figures.add_row("responses with the commonest three words", *phrases)
    # Blank responses would pass every other figure, and the judge calls them positive.
    figures.add_row("words a response", *(f"{fmean(len(text.split()) for text in side):.1f}" for side in sides))
    figures.add_row("KL from the starting model, nats a response", "", f"{report['kl']:.1f}")
    costs = Table("stage", "minutes", "peak memory, GiB")
    for stage, run in {"reward model": reward_run, "PPO": policy_run, "this report": report}.items():
        costs.add_row(stage, f"{run['seconds'] / 60:.1f}", f"{run['peak_memory_gib']:.1f}")
    Console().print(samples, figures, costs)
    accuracy = reward_run["last_metrics"]["test/accuracy"]
    print(f"The reward model agrees with people on {accuracy:.1%} of held-out pairs.")
    print(f"Judge: {JUDGE}. Ratings: Hutto and Gilbert, ICWSM 2014.")


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        runs = [json.loads((args.models / stage / "training.json").read_bytes()) for stage in ("reward", "policy")]
        queries = [json.loads(line)["query"] for line in args.queries.read_bytes().splitlines()[: max(args.count, 0)]]
    except (OSError, ValueError, KeyError) as error:
        parser.exit(2, f"error: cannot read the models or the queries ({error}); run `make quickstart`\n")
    if not queries:
        parser.exit(2, "error: there are no queries to use; check the file and --count\n")
    path, inputs = args.models / "report.json", hashlib.sha256(json.dumps([runs, queries]).encode()).hexdigest()
    if path.exists() and not re.match(rb'{\s+"inputs": "\w{64}"', path.read_bytes()):
        parser.exit(2, f"error: {path} already exists, and is no report of the quickstart; move it\n")
    report = json.loads(path.read_bytes()) if path.exists() else {}
    if report.get("inputs") != inputs:
        report = {"inputs": inputs, **measure(args.models / "policy", runs[1], queries)}
        with tempfile.TemporaryDirectory(dir=args.models) as drafts:
            Path(drafts, path.name).write_text(json.dumps(report, indent=2))
            Path(drafts, path.name).replace(path)
    show(report, *runs)


if __name__ == "__main__":
    main()
