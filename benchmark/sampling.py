"""Tokens a second of our sampler and of transformers', on the GPU if there is one, and there in bf16.

    python benchmark/sampling.py --base_model distilbert/distilgpt2

Every side draws from the whole distribution, after the same prompts of 32 to 96 tokens, and no response ends early.
Ours holds the model as a trainer does. A side's first call, which may compile, is timed apart. Then the sides take
turns, and each figure is a median.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

OURS, PEERS = ["ours", "eager", "compiled"], ["generate", "generate_compiled", "generate_batch"]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base_model", default="distilbert/distilgpt2", help="a Hub id or a folder")
    parser.add_argument("--batches", nargs="+", type=int, default=[8, 64], help="responses at once")
    parser.add_argument("--length", type=int, default=128, help="tokens of a response")
    parser.add_argument("--lora_rank", type=int, default=0, help="give our model adapters")
    sides = "`eager` is ours without a CUDA graph, and `generate_compiled` has a static cache"
    parser.add_argument("--sides", nargs="+", choices=OURS + PEERS, default=OURS + PEERS, help=sides)
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 10), help="turns")
    return parser


if __name__ == "__main__" and {"-h", "--help"} & set(sys.argv):  # it need not wait seconds for the libraries below
    make_parser().parse_args(["--help"])

import torch
import transformers
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from lm_human_preference_details.engine import decoding
from lm_human_preference_details.engine.placing import place_trained, trained_dtype
from lm_human_preference_details.engine.precision import DTYPES, autocast, prepare_device
from lm_human_preference_details.engine.pretrained import open_pretrained
from lm_human_preference_details.engine.sampling import sample
from lm_human_preference_details.settings.common import Lora, Placement
from lm_human_preference_details.settings.errors import as_command, explained, require
from lm_human_preference_details.train_policy_accelerate import PAD, left_pad, model_inputs

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = "bf16" if DEVICE.type == "cuda" else "fp32"
Side = Callable[[list[list[int]]], int]  # prompts -> the number of tokens that it drew


def our_side(name: str, args: argparse.Namespace) -> Side:
    placement, accelerator = Placement(DTYPE, Lora(args.lora_rank)), Accelerator(cpu=DEVICE.type == "cpu")
    lm = open_pretrained(args.base_model, "--base_model").load(AutoModelForCausalLM, trained_dtype(placement))
    lm = place_trained(lm, placement, accelerator).eval()

    def draw(rows: list[list[int]]) -> int:
        prompts = left_pad(rows, DEVICE)
        compiled = (len(prompts), prompts.shape[1]) if name == "compiled" else None
        with autocast(DTYPE, accelerator), mock.patch.object(decoding, "has_fixed_step", lambda _: name != "eager"):
            return int((sample(lm, prompts, args.length, 1, (), compiled).ids != PAD).sum())

    return draw


def peer_side(name: str, args: argparse.Namespace) -> Side:
    lm = AutoModelForCausalLM.from_pretrained(args.base_model, dtype=DTYPES[DTYPE]).to(DEVICE)
    lm.generation_config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=args.length, pad_token_id=0)
    if name == "generate_compiled":
        lm.generation_config.cache_implementation = "static"
        if DEVICE.type == "cpu":  # on a GPU, `generate` does this itself, with CUDA graphs
            lm.forward = torch.compile(lm.forward, dynamic=False)

    def generate(rows: list[list[int]]) -> int:
        inputs = model_inputs(left_pad(rows, DEVICE))
        ids = lm.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"]).cpu()
        return ids[:, inputs["input_ids"].shape[1] :].numel()

    def generate_batch(rows: list[list[int]]) -> int:
        pages = len(rows) * (1 + (96 + args.length) // 256) + 8  # left alone, it takes most of the memory
        room = ContinuousBatchingConfig(num_blocks=pages, max_batch_tokens=2048, allow_block_sharing=False)
        room.auto_switch_to_flash = False  # which would run a kernel from the Hub
        results = lm.generate_batch(rows, lm.generation_config, room, persistent_manager=True)
        return sum(len(result.generated_tokens) for result in results.values())

    return generate_batch if name == "generate_batch" else generate


def seconds(name: str, side: Side, rows: list[list[int]], length: int) -> float:
    with explained(f"run {name}", "leave that out of --sides"):
        started, count = time.perf_counter(), side(rows)
    require(
        count == len(rows) * length, f"{name} drew {count} tokens, not {len(rows) * length}; leave that out of --sides"
    )
    return time.perf_counter() - started


def race(sides: dict[str, Side], batch: int, args: argparse.Namespace) -> None:
    torch.manual_seed(1)
    rows = [torch.randint(1, 256, (int(size),)).tolist() for size in torch.linspace(32, 96, batch)]
    first, *turns = (
        {name: seconds(name, side, rows, args.length) for name, side in sides.items()} for _ in range(1 + args.repeats)
    )
    speeds: dict[str, Any] = {name: batch * args.length / median(turn[name] for turn in turns) for name in sides}
    bases = {"the best peer": max((speeds[name] for name in PEERS if name in speeds), default=0)}
    bases["eager"] = speeds.get("eager", 0)
    for name, speed in speeds.items():
        ratios = "".join(f", {speed / base:.2f} times {label}" for label, base in bases.items() if base)
        print(
            f"batch {batch}, {name}: {speed:,.0f} tokens a second{ratios}; first call {first[name]:.1f} s", flush=True
        )


def main() -> None:
    args = make_parser().parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with as_command("run it again"):
        require(min(args.length, *args.batches) > 0, "a size is below 1; correct --length or --batches")
        open_pretrained(args.base_model, "--base_model")
        prepare_device(DTYPE, DEVICE)
        names = [name for name in args.sides if name != "eager" or DEVICE.type == "cuda"]  # a CPU has no graphs
        for batch in args.batches:  # with fresh sides, since `generate_batch` sizes itself for its first call
            race({name: (our_side if name in OURS else peer_side)(name, args) for name in names}, batch, args)


if __name__ == "__main__":
    main()
