"""The GRPO and DPO workloads of speed.py: Anthropic's helpful dialogues, and the same tokens for both sides."""

import gzip
import json
import math
import os
import random
import string
import sys
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmark.sides import DEVICE, ROOT, Figures, fetch_trl, run_side, unshuffled

PEER_RELEASE = "1.20.0"
CUE = "\n\nAssistant:"
Pair = dict[str, str]


class Workload(NamedTuple):
    method: str
    queries: range  # the lengths, in tokens, of those that are used
    response_length: int  # at most
    batch: int  # responses in GRPO, and pairs in DPO
    micro_batch: int  # ours on a CPU; on a GPU we take the batch whole
    group_size: int = 1


WORKLOADS = {
    "grpo": Workload("grpo", range(150, 251), 64, 16, 8, 8),
    "dpo": Workload("dpo", range(1, 600), 400, 8, 1),
    "grpo_short": Workload("grpo", range(1, 31), 64, 16, 8, 8),
    "dpo_short": Workload("dpo", range(1, 31), 400, 8, 2),
}
BETA = {"grpo": 0.04, "dpo": 0.1}
# Besides the micro-batch size, what may make TRL faster. The second is tried at the best size for the first.
TRL_OPTIONS: dict[str, list[dict[str, Any]]] = {
    "grpo": [{}, {"cache_implementation": "static"}],
    "dpo": [{"precompute_ref_log_probs": True}, {}],
}


class Unfit(Exception):
    """The race cannot be run, or is not fair. Its message names the cause and the fix."""


def made_up_pairs() -> list[Pair]:
    """Random letters, each a token for random_model.py, with about the mean lengths of the real dialogues."""
    rng = random.Random(1)

    def text(mean: int) -> str:
        return " " + " ".join(rng.choices(string.ascii_lowercase, k=1 + int(rng.expovariate(1 / mean))))

    return [{"prompt": text(137), "chosen": text(59), "rejected": text(45)} for _ in range(2000)]


def read_pairs(name: str) -> list[Pair]:
    """From that file, or a folder of public data, or the Hub. A pair is used if it differs in just its last turn."""
    if name == "made-up":
        return made_up_pairs()
    local = Path(os.environ.get("PUBLIC_DATA", ROOT.parent / "shared/data"), "hh_rlhf/helpful_base_test.jsonl.gz")
    try:
        if not name and not local.exists():
            name = huggingface_hub.hf_hub_download(
                "Anthropic/hh-rlhf", "helpful-base/test.jsonl.gz", repo_type="dataset"
            )
        with gzip.open(name or local) as file:
            parts = [[json.loads(line)[side].rpartition(CUE) for side in ("chosen", "rejected")] for line in file]
    except Exception as error:
        fix = "give --dialogues the file helpful-base/test.jsonl.gz of Anthropic/hh-rlhf, or made-up"
        raise Unfit(f"cannot read the dialogues ({type(error).__name__}); {fix}") from error
    pairs = [{"prompt": a[0] + CUE, "chosen": a[2], "rejected": b[2]} for a, b in parts if a[0] == b[0]]
    print(f"{len(pairs)} of {len(parts)} pairs differ in just their last turn.", file=sys.stderr)
    return pairs


def prepare_policy(name: str, folder: Path) -> int:
    """Save the model that both sides train, and return its size. A turn ends with its line, so that is an EOS too."""
    transformers.logging.disable_progress_bar()
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    texts = (tokenizer.decode([token]) for token in range(len(tokenizer)))
    ends = [token for token, text in enumerate(texts) if "\n" in text and text.isspace()]
    tokenizer.chat_template, model.config.reads_bos = None, bool(tokenizer.encode(""))
    for method, more in (("dpo", []), ("grpo", ends)):
        model.generation_config = transformers.GenerationConfig(eos_token_id=[tokenizer.eos_token_id, *more])
        model.save_pretrained(folder / method)
        tokenizer.save_pretrained(folder / method)
    return model.num_parameters()


def choose_batches(workload: Workload, pairs: list[Pair], steps: int, model: Path) -> list[list[Pair]]:
    """Each step has the pairs at even quantiles of length, shortest first, which spares TRL the most padding."""
    tokenizer, limit = (
        AutoTokenizer.from_pretrained(model),
        getattr(AutoConfig.from_pretrained(model), "max_position_embeddings", 4096),
    )
    lengths = {}
    for index, pair in enumerate(pairs):
        query, *responses = map(len, tokenizer(list(pair.values()), verbose=False).input_ids)
        longest = max(responses) + 1 if workload.method == "dpo" else workload.response_length
        if query in workload.queries and longest <= workload.response_length and query + longest < limit:
            lengths[index] = query + longest
    count, order = workload.batch // workload.group_size, sorted(lengths, key=lengths.__getitem__)
    if len(order) < count * steps:
        raise Unfit(f"only {len(order)} dialogues fit the workload and the model; choose another --base_model")
    firsts = ((np.arange(count) + 0.5) / count * (len(order) - steps)).astype(int)
    return [[pairs[order[first + step]] for first in firsts] for step in range(steps)]


class MethodBench:
    """Runs either side on one workload, in a folder that `prepare_policy` has filled."""

    def __init__(self, workload: Workload, pairs: list[Pair], weights: int, folder: Path) -> None:
        self.workload, self.weights, self.folder = workload, weights, folder
        self.steps, self.model = 10 if DEVICE == "cuda" else 2, folder / workload.method
        self.batches = choose_batches(workload, pairs, self.steps, self.model)
        self.drawn = folder / f"drawn_{len(list(folder.glob('drawn_*')))}"
        self.drawn.mkdir()
        self.own: Figures = {}  # of our latest run in fp32
        self.options = TRL_OPTIONS[workload.method][0]

    def run(self, label: str, module: str, imports: str, steps: int, **more: Any) -> Figures:
        method, _, response_length, batch, _, group_size = self.workload
        settings = {
            "method": method,
            "model": str(self.model),
            "data": "data.jsonl",
            "drawn": str(self.drawn / "tokens.json"),
            "lr": 3e-6,
            "beta": BETA[method],
            "steps": steps,
            "batch": batch,
            "group_size": group_size,
            "query_length": self.workload.queries[-1],
            "response_length": response_length,
        }
        rows = [row if method == "dpo" else {"query": row["prompt"]} for rows in self.batches[:steps] for row in rows]
        command = ["-m", f"benchmark.{module}", json.dumps(settings | more)]
        figures = run_side(label, command, unshuffled(rows), self.folder, imports)
        copies = 4 + (method == "grpo")  # the weights, their gradient, Adam's two moments, and GRPO's reference
        floor = figures["library_gib"] + copies * 4 * self.weights / 2**30
        return figures | {"floor_gib": floor, "above_floor_gib": figures["gib"] - floor}

    def ours(self, label: str, clone: Path = ROOT) -> Figures:
        size = self.workload.batch if DEVICE == "cuda" else self.workload.micro_batch
        dtype = "bf16" if "bf16" in label else "fp32"
        figures = self.run(label, "own_side", str(clone), self.steps, micro_batch=size, dtype=dtype)
        self.own = figures if dtype == "fp32" else self.own
        return figures

    def trl(self, micro_batch: int, steps: int) -> Figures:
        """A first loss is near 0 in GRPO and log 2 in DPO, whatever the maths, so the first gradient must agree too."""
        label, imports = f"TRL, micro-batch {micro_batch}, {self.options}", fetch_trl(PEER_RELEASE).name
        figures = self.run(label, "trl_peer", imports, steps, micro_batch=micro_batch, options=self.options)
        for name in figures.keys() & {"first_loss", "second_loss", "first_gradient"}:
            if not math.isclose(figures[name], self.own[name], rel_tol=2e-3, abs_tol=1e-5):
                gap = f"TRL's {name} is {figures[name]:.6g}, and ours {self.own[name]:.6g}"
                raise Unfit(f"{gap}, so the two do not do the same work; choose another --base_model")
        return figures

    def best_for_trl(self, whole: bool = False) -> int:
        """Double the micro-batch for as long as that is faster and fits, and then try the other options."""
        self.ours("ours, to compare with")
        steps, best, fastest = 2 if DEVICE == "cuda" else 1, 0, math.inf  # a GPU's first step is mostly start-up

        def seconds(size: int) -> float:
            try:
                return self.trl(size, steps)["seconds"]
            except ChildProcessError as error:
                if not best:
                    raise
                print(error, file=sys.stderr)
                return math.inf

        size = self.workload.batch if whole else max(self.workload.batch // 8, 1)
        while size <= self.workload.batch and (taken := seconds(size)) < 1.05 * fastest:  # a near miss may be noise
            fastest, best = min((fastest, best), (taken, size))
            size *= 2
        usual, self.options = TRL_OPTIONS[self.workload.method]
        self.options = self.options if seconds(best) < fastest else usual
        return best

    def summary(self, trunk: int, head: int) -> dict[str, Any]:
        """Useful products are of real tokens, with a shared query once, and a backward pass as two forward."""
        passes = 3 + 1 + (self.workload.method == "grpo")  # training, the reference, and sampling
        queries, responses = self.own["query_tokens"], self.own["response_tokens"]
        flop = 2 * passes * (trunk * (queries + responses) + head * responses)
        return {"useful_flop": flop, "trl": PEER_RELEASE, "trl_options": self.options, "reference_is_counted": True}
