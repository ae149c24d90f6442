"""Show what the quickstart's policy learnt, on held-out queries and by a judge that took no part in training.

    python benchmark/recipes/quickstart_report.py models/quickstart data/quickstart/test/queries.jsonl

The measurements are kept in report.json beside the models, and are made again only when the models, the queries or
the count change. Shapes: B responses, Q query tokens, T response tokens, L tokens in all, V vocabulary.
"""

import argparse
import hashlib
import itertools
import json
import re
import resource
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
    parser.add_argument("queries", type=Path, help="held-out queries, as prepare_data.py wrote them")
    parser.add_argument("--count", type=int, default=512, help="how many of the queries to use")
    return parser


if __name__ == "__main__" and {"-h", "--help"} & set(sys.argv):  # it need not wait seconds for the libraries below
    make_parser().parse_args(["--help"])

import torch
import torch.nn.functional as F
import transformers
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, StaticCache, pipeline

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PAD = -1  # A4, B5: outside every vocabulary, so it is never EOS and no model can sample it


def distinct_word_pairs(texts: Sequence[str]) -> float:
    """Different pairs of neighbouring words, as a share of all pairs in all the texts. Repetition lowers it."""
    pairs = [pair for text in texts for pair in itertools.pairwise(text.lower().split())]
    return len(set(pairs)) / max(len(pairs), 1)


def commonest_phrase(texts: Sequence[str]) -> tuple[str, float]:
    """The run of three words that most texts hold, whatever its case and punctuation, and their share."""
    words = (re.findall(r"\w+(?:['’]\w+)?", text.lower()) for text in texts)
    counts = Counter(phrase for row in words for phrase in set(map(" ".join, zip(row, row[1:], row[2:], strict=False))))
    phrase = max(sorted(counts), key=counts.__getitem__, default="")
    return phrase, counts[phrase] / len(texts)


def left_pad(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """B lists of ids -> [B, the longest], with PAD on the left so that every row ends in the last column."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=PAD, padding_side="left").to(device)


def model_inputs(ids: Tensor, start: int = 0) -> dict[str, Tensor]:
    """A4: pads are hidden from attention and take up no position. ids [B, L]; columns before `start` are cached."""
    real = ids != PAD
    positions = real.cumsum(1) - real.long()
    return {
        "input_ids": ids.masked_fill(~real, 0)[:, start:],
        "position_ids": positions[:, start:],
        "attention_mask": real.long(),
    }


def is_plain(model: PreTrainedModel) -> bool:
    """Whether this is one of the families whose tokens meet only in attention, and whose logits are a bare product."""
    families = "gpt2|opt|gpt_neox|bloom|falcon|llama|mistral|qwen2|qwen3"
    return bool(re.match(rf"transformers\.models\.({families})\.", type(model).__module__))


def has_plain_attention(model: PreTrainedModel) -> bool:
    """Whether, besides, its attention spans the whole row and goes through transformers' common interface."""
    return is_plain(model) and model.is_backend_compatible() and not getattr(model.config, "sliding_window", None)


@torch.no_grad()
def sample(lm: PreTrainedModel, prompts: Tensor, length: int, temperature: float, eos: int | None = None) -> Tensor:
    """A5: T tokens from the whole of softmax(logits / τ). B11: given an `eos`, PAD follows it. [B, Q] -> [B, T].

    Not `lm.generate`, which would inherit top-k, penalties and stopping rules from the checkpoint.
    """
    ids, cached = F.pad(prompts, (0, length), value=PAD), 0
    cache = StaticCache(lm.config, ids.shape[1]) if has_plain_attention(lm) else None  # the default is copied to grow
    going = torch.arange(len(ids), device=ids.device)  # the rows that have not ended
    for column in range(prompts.shape[1], ids.shape[1]):
        output = lm(**model_inputs(ids[going, :column], cached), cache=cache, use_cache=True, logits_to_keep=1)
        cache, cached = output.cache, column
        cdf = (output.logits[:, -1].float() / temperature).softmax(-1).cumsum_(-1)  # [rows going, V]
        # Inverting the CDF takes one random number a row, where torch.multinomial draws V of them.
        draw = (1 - torch.rand(len(ids), 1, device=ids.device)[going]) * cdf[:, -1:]
        ids[going, column] = tokens = torch.searchsorted(cdf, draw).clamp(max=cdf.shape[1] - 1)[:, 0]
        if eos is not None and len(kept := (tokens != eos).nonzero()[:, 0]) < len(going):
            if not len(kept):
                break
            going = going[kept]
            cache.reorder_cache(kept)
    return ids[:, prompts.shape[1] :]


def vocabulary_logprobs(lm: PreTrainedModel, prompts: Tensor, responses: Tensor, temperature: float) -> Tensor:
    """The log-prob of every token that could fill each response slot. [B, Q], [B, T] -> [B, T, V]."""
    # A7: slot t is predicted at the position just before it, so the last token is never read.
    ids = torch.cat([prompts, responses[:, :-1]], dim=1)
    logits = lm(**model_inputs(ids), use_cache=False, logits_to_keep=responses.shape[1]).logits
    return logits.float().div_(temperature).log_softmax(-1)  # A6: the distribution that `sample` draws from


def pick(logprobs: Tensor, responses: Tensor) -> Tensor:
    """The log-probs of the tokens that were sampled, and 0 at the pads. [B, T, V], [B, T] -> [B, T]."""
    return logprobs.gather(-1, responses.clamp(min=0).unsqueeze(-1)).squeeze(-1).masked_fill(responses == PAD, 0)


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
            own, original = (pick(vocabulary_logprobs(lm, prompt, response, 1.0), response) for lm in (after, before))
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


def peak_memory_gib() -> float:
    """The most main memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def printable(text: str) -> str:
    """Text for one line of a terminal. Newlines, control codes and what its encoding lacks are spelt out."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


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
