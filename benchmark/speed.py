"""Time our trainers against TRL's, on the GPU if there is one. docs/speed.md gives the method.

    python benchmark/speed.py --workloads grpo dpo --json speed.json

GRPO and DPO race TRL 1.20.0, and PPO and the reward model 1.12.0, its last release with PPO. pip fetches either into
a temporary folder, unless it is installed. Each measurement is a fresh process, whose first step is a warm-up. The
two sides take turns.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np


class Workload(NamedTuple):
    query_lengths: list[int]  # of one batch, which every step repeats
    response_length: int  # sampled in PPO; the mean of a comparison's
    epochs: int  # of PPO; 0 is reward training
    micro_batch: int  # ours on a CPU; on a GPU we take the batch whole


POSTS = [196, 252, 286, 330, 369, 405, 433, 512]  # TL;DR's posts at even quantiles, with the longest at the limit
WORKLOADS = {
    "short": Workload([round(n) for n in np.interp(range(32), [0, 16, 27, 31], [4, 22, 41, 64])], 24, 4, 8),
    "summaries": Workload(POSTS, 53, 4, 2),
    "reward": Workload(POSTS, 32, 0, 2),
}
ONE_QUERY = Workload([25], 8, 1, 1)  # for bf16 on a processor that only emulates it
METHODS = "grpo", "dpo", "grpo_short", "dpo_short"  # see method_bench.py


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base_model", default="distilbert/distilgpt2", help="a Hub id or a folder")
    names = [*WORKLOADS, *METHODS]
    parser.add_argument("--workloads", nargs="+", choices=names, default=list(WORKLOADS), help="which to time")
    parser.add_argument("--dialogues", default="", help="for GRPO and DPO: hh's helpful-base/test.jsonl.gz, or made-up")
    parser.add_argument("--repeats", type=int, default=3, help="fresh processes a side")
    parser.add_argument("--whole_batch", action="store_true", help="give TRL that, with no search; it suits a GPU")
    parser.add_argument("--json", type=Path, help="file for the headline ratios and every run's figures")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    return parser


if __name__ == "__main__" and {"-h", "--help"} & set(sys.argv):  # it need not wait seconds for the libraries below
    make_parser().parse_args(["--help"])

import torch
import transformers
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForSequenceClassification, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from benchmark import method_bench
from benchmark.sides import DEVICE, ROOT, Figures, fetch_trl, run_side, unshuffled
from benchmark.sides import step_figures as step_figures

SCRIPTS = ROOT / "lm_human_preference_details"
PEER = ROOT / "benchmark/trl_peer.py"
PPO_PEER = "1.12.0"


# ---- Measuring


def matrix_peak(dtype: torch.dtype) -> float:
    """FLOP/s: the best in four seconds of square products, whose size doubles for as long as they are quick."""
    size, best, deadline = 256, 0.0, time.perf_counter() + 4
    while time.perf_counter() < deadline:
        left, right, product = torch.rand(3, size, size, dtype=dtype, device=DEVICE)
        product[0, 0].item()  # reading a number waits for a GPU
        started = time.perf_counter()
        torch.mm(left, right.T, out=product)[0, 0].item()
        seconds = time.perf_counter() - started
        best, size = max(best, 2 * size**3 / seconds), min(size * (2 if seconds < 0.05 else 1), 8192)
    return best


def prepare_model(name: str, folder: Path) -> dict[str, Any]:
    """Save the scorer that both sides use as reward model and critic. Returns its sizes, and words of one token."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(1)
    tokenizer = AutoTokenizer.from_pretrained(name)
    scorer = AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, use_safetensors=True)
    scorer.config.reward_model = {"format_version": 1}  # which every release reads
    scorer.config.reads_bos = bool(tokenizer.encode(""))
    scorer.save_pretrained(folder / "scorer")
    tokenizer.save_pretrained(folder / "scorer")
    texts = (tokenizer.decode([token]) for token in range(len(tokenizer)))
    words = [text for text in texts if re.fullmatch(" [a-z]+", text) and len(tokenizer.tokenize(text)) == 1]
    tables = sum(module.weight.numel() for module in scorer.modules() if isinstance(module, torch.nn.Embedding))
    return {
        "words": words,
        "trunk": scorer.num_parameters() - tables,
        "head": scorer.get_input_embeddings().weight.numel(),
    }


def make_rows(workload: Workload, words: list[str], steps: int) -> list[dict[str, str]]:
    """Random words, since only lengths decide the cost."""
    rng, lengths, size = random.Random(1), workload.query_lengths, workload.response_length

    def text(length: int) -> str:
        return "".join(rng.choices(words, k=length))

    if workload.epochs:
        return [{"query": text(length)} for length in lengths]
    return unshuffled(
        [{"prompt": text(n), "chosen": text(size + 4), "rejected": text(size - 4)} for n in lengths * steps]
    )


def useful_flop(workload: Workload, trunk: int, head: int) -> float:
    """A step's products with weights: real tokens only, a shared query once, and a backward pass as two forward."""
    queries, responses = sum(workload.query_lengths), len(workload.query_lengths) * workload.response_length
    if not workload.epochs:
        return 2 * trunk * 3 * (queries + 2 * responses)
    passes = 3 * workload.epochs + 2  # for the policy with its reference; and as many for the critic with the reward
    return 2 * passes * (2 * trunk * (queries + responses) + head * responses)


class Bench:
    """Runs either side on one workload, in a folder that holds the scorer."""

    def __init__(self, workload: Workload, model: str, words: list[str], folder: Path) -> None:
        self.workload, self.model, self.words, self.folder = workload, model, words, folder
        self.batch = len(workload.query_lengths)
        self.steps = 10 if DEVICE == "cuda" else 2 if workload.epochs else 3

    def run(self, label: str, command: list[str], steps: int, imports: str) -> Figures:
        return run_side(label, command, make_rows(self.workload, self.words, steps), self.folder, imports)

    def ours(self, label: str, clone: Path = SCRIPTS.parent) -> Figures:
        """The clone's command or, if the label says so, its named script."""
        lengths, response_length, epochs, micro_batch = self.workload
        parts = 1 if DEVICE == "cuda" else self.batch // micro_batch
        if epochs:
            stage = "policy"
            flags = (
                f"--task.query_dataset data.jsonl --task.query_length {max(lengths)} --task.truncate_token None "
                f"--task.response_length {response_length} --rewards.trained_model ../scorer --ppo.lr 3e-6 "
                f"--ppo.local_batch_size {self.batch} --ppo.total_episodes {self.batch * self.steps} "
                f"--ppo.noptepochs {epochs} --ppo.gradient_accumulation_steps {parts} --ppo.no_whiten_rewards"
            )
            if "shared" not in label:
                flags += " --critic.separate"
        else:
            stage = "reward"
            flags = (
                f"--label_dataset data.jsonl --labels.num_train {self.batch * self.steps} --lr 3e-6 "
                f"--local_batch_size {self.batch} --gradient_accumulation_steps {parts} --task.stop_at_eos "
                "--no_normalize_before --no_normalize_after"
            )
        flags += " --task.no_chat_template --print_sample_output_freq 0 --save_path="
        if "bf16" in label:
            flags += " --dtype bf16"
        program = ["-c", f"from {SCRIPTS.name}.commands import lmhp_{stage}; lmhp_{stage}()"]
        if "script" in label:
            program = [str(clone / SCRIPTS.name / f"train_{stage}_accelerate.py")]
        return self.run(label, [*program, *flags.split(), "--base_model", self.model], self.steps, str(clone))

    def trl(self, micro_batch: int, steps: int) -> Figures:
        settings = {
            "model": self.model,
            "scorer": "../scorer",
            "data": "data.jsonl",
            "lr": 3e-6,
            "steps": steps,
            "batch": self.batch,
            "micro_batch": micro_batch,
            "response_length": self.workload.response_length,
            "epochs": self.workload.epochs,
        }
        command = [str(PEER), json.dumps(settings)]
        return self.run(f"TRL, micro-batch {micro_batch}", command, steps, fetch_trl(PPO_PEER).name)

    def best_for_trl(self, whole: bool = False) -> int:
        """The micro-batch size with its fastest epoch, of those that fit in memory."""
        if whole:
            return self.batch
        steps = 2 if DEVICE == "cuda" else 1  # a GPU's first step is mostly start-up
        seconds: dict[int, float] = {}
        for size in sorted({max(self.batch // parts, 1) for parts in (1, 2, 4, 8)}):
            try:
                seconds[size] = self.trl(size, steps)["train"]
            except ChildProcessError as error:
                if not seconds:
                    raise
                print(error, file=sys.stderr)
                break
        return min(seconds, key=seconds.__getitem__)


def race(
    bench: "Bench | method_bench.MethodBench",
    extras: list[str],
    repeats: int,
    with_trl: bool = True,
    whole: bool = False,
) -> dict[str, Any]:
    size: Any = bench.best_for_trl(whole) if with_trl else None
    runs: dict[str, list[Figures]] = {}
    peak = 0.0
    for _ in range(repeats):
        peak = max(peak, matrix_peak(torch.float32))  # a shared machine's speed drifts
        if size:
            runs.setdefault("TRL", []).append(bench.trl(size, bench.steps))
        for label in ("ours", *extras):
            runs.setdefault(label, []).append(bench.ours(label))
    if len(counts := {run["tokens"] for side in runs.values() for run in side}) > 1:
        raise ChildProcessError(f"the runs read different numbers of tokens, {sorted(counts)}")
    return {"trl_micro_batch": size, "peak_flops": peak, "runs": runs}


# ---- Reporting


def middle(result: dict[str, Any], side: str, name: str) -> float:
    return median(run.get(name, 0) for run in result["runs"][side])


def ratio(result: dict[str, Any], name: str, top: str, bottom: str) -> float:
    return middle(result, top, name) / middle(result, bottom, name)


def peak_share(result: dict[str, Any], side: str) -> float:
    return result["useful_flop"] / middle(result, side, "seconds") / result["peak_flops"]


def headlines(results: dict[str, dict[str, Any]]) -> dict[str, float | None]:
    """A PPO figure is that of the workload where we do worse. None is a figure whose workload was not run."""
    ppo = [results[name] for name in ("short", "summaries") if name in results]
    found: dict[str, float | None] = {
        "ppo_speedup": min((ratio(result, "seconds", "TRL", "ours") for result in ppo), default=None),
        "ppo_memory_ratio": max((ratio(result, "gib", "ours", "TRL") for result in ppo), default=None),
        "reward_speedup": ratio(results["reward"], "seconds", "TRL", "ours") if "reward" in results else None,
        "peak_share": min((peak_share(result, "ours") for result in ppo), default=None),
    }
    for name, result in ((name, results[name]) for name in METHODS if name in results):
        found[f"{name}_speedup"] = ratio(result, "seconds", "TRL", "ours")
        found[f"{name}_memory_ratio"] = ratio(result, "above_floor_gib", "ours", "TRL")
        found[f"{name}_whole_memory_ratio"] = ratio(result, "gib", "ours", "TRL")
        found[f"{name}_peak_share"] = peak_share(result, "ours")
    return found


def print_results(results: dict[str, dict[str, Any]]) -> None:
    table = Table("workload", "side", "seconds a step", "sample, score, train", "GiB", "of peak", "speed", "memory")
    for name, result in results.items():
        for side, runs in result["runs"].items():
            seconds = [run["seconds"] for run in runs]
            base = {"TRL": "", "ours": "TRL"}.get(side, "ours")
            ratios = ["", ""]
            if base in result["runs"]:
                pairs = ratio(result, "seconds", base, side), ratio(result, "gib", side, base)
                ratios = [f"{value:.2f}x {base}" for value in pairs]
            table.add_row(
                name,
                f"TRL, micro-batch {result['trl_micro_batch']}" if side == "TRL" else side,
                f"{median(seconds):.3g} ({min(seconds):.3g} to {max(seconds):.3g})",
                ", ".join(f"{middle(result, side, phase):.3g}" for phase in ("sample", "score", "train")),
                f"{middle(result, side, 'gib'):.2f}"
                + (f" ({middle(result, side, 'above_floor_gib'):.2f} above the floor)" if name in METHODS else ""),
                f"{peak_share(result, side):.0%} of {result['peak_flops'] / 1e9:.0f} GFLOP/s" if base != "ours" else "",
                *ratios,
            )
        table.add_section()
    Console(width=180).print(table)


def run_workloads(
    model: str, names: list[str], repeats: int, folder: Path, dialogues: str = "", whole: bool = False
) -> dict[str, dict[str, Any]]:
    methods, has_bf16 = (
        [name for name in METHODS if name in names],
        matrix_peak(torch.bfloat16) > matrix_peak(torch.float32),
    )
    pairs = method_bench.read_pairs(dialogues) if methods else []
    for name in names:
        fetch_trl(method_bench.PEER_RELEASE if name in methods else PPO_PEER)
    # On Linux a child's peak memory starts at its parent's, so this process loads no model.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        facts = pool.submit(prepare_model, model, folder).result()
        weights = pool.submit(method_bench.prepare_policy, model, folder).result() if methods else 0
    benches = {name: method_bench.MethodBench(method_bench.WORKLOADS[name], pairs, weights, folder) for name in methods}
    plans: dict[str, tuple[Workload, list[str]]] = {name: (WORKLOADS[name], []) for name in names if name in WORKLOADS}
    if "short" in plans:
        plans["short"][1].append("ours, shared value head")
    if "short" in plans and has_bf16:
        plans["short"][1].append("ours, bf16")
    elif "short" in plans:
        plans["one query"] = ONE_QUERY, ["ours, bf16"]
    results = {}
    for name, (workload, extras) in plans.items():
        print(f"---- {name}", file=sys.stderr)
        results[name] = race(Bench(workload, model, facts["words"], folder), extras, repeats, name in WORKLOADS, whole)
        results[name]["useful_flop"] = useful_flop(workload, facts["trunk"], facts["head"])
    for name, bench in benches.items():
        print(f"---- {name}", file=sys.stderr)
        results[name] = race(bench, ["ours, bf16"] if has_bf16 and "short" not in name else [], repeats, whole=whole)
        results[name] |= bench.summary(facts["trunk"], facts["head"])
    return results


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    for is_wrong, message in [
        (args.repeats < 1, f"--repeats is {args.repeats}; give at least 1"),
        (args.json and args.json.is_dir(), f"{args.json} is a folder; give --json a file"),
        (args.json and not os.access(args.json.parent, os.W_OK), f"cannot write {args.json}; choose another --json"),
        (
            args.json and args.json.is_file() and b'\n  "workloads": {' not in args.json.read_bytes(),
            f"{args.json} already exists, and holds no results of this benchmark; choose another --json",
        ),
        (args.json and args.json.exists() and not args.overwrite, f"{args.json} already exists; pass --overwrite"),
    ]:
        if is_wrong:
            parser.exit(2, f"error: {message}\n")
    model = str(Path(args.base_model).resolve()) if Path(args.base_model).exists() else args.base_model
    try:
        with tempfile.TemporaryDirectory() as folder:
            results = run_workloads(model, args.workloads, args.repeats, Path(folder), args.dialogues, args.whole_batch)
    except (ModuleNotFoundError, method_bench.Unfit) as error:
        parser.exit(2, f"error: {error}\n")
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {str(error).strip().splitlines()[0]}; check --base_model and the free memory\n")
    print_results(results)
    machine = torch.cuda.get_device_name() if DEVICE == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{machine}. {json.dumps(headlines(results))}")
    if args.json:
        record = {**headlines(results), "machine": machine, "workloads": results}
        args.json.write_text(json.dumps(record | {"dialogues": Path(args.dialogues).name or "hh-rlhf"}, indent=2))


if __name__ == "__main__":
    main()
