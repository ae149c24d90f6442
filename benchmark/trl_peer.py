"""TRL's side of speed.py: train in a folder that speed.py has filled, and log each step as our trainers do.

    python benchmark/trl_peer.py SETTINGS_AS_JSON

Whatever would slow TRL down for no like cost on our side is off: gradient checkpointing, clipping, samples and saving.
"""

import argparse
import json
import resource
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", type=json.loads, help="one JSON object, as speed.py writes it")
    return parser


if __name__ == "__main__" and {"-h", "--help"} & set(sys.argv):  # it need not wait seconds for the libraries below
    make_parser().parse_args(["--help"])

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from trl import RewardConfig, RewardTrainer
from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer


# Copied from train_policy_accelerate.py: peak_memory_gib
def peak_memory_gib() -> float:
    """The most main memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


class StepLog(TrainerCallback):
    """Writes a line of metrics.jsonl a step. Time counts towards the phase that was last entered."""

    def __init__(self, phases: list[str]) -> None:
        self.phases = phases

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.seconds, self.tokens = dict.fromkeys(self.phases, 0.0), 0
        self.phase, self.since = self.phases[0], time.perf_counter()

    def enter(self, phase: str) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.seconds[self.phase] += now - self.since
        self.phase, self.since = phase, now

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.enter(self.phase)
        row = {f"time/{phase}": seconds for phase, seconds in self.seconds.items()}
        row |= {
            "speed/tokens_per_second": self.tokens / sum(self.seconds.values()),
            "memory/peak_gib": peak_memory_gib(),
        }
        if torch.cuda.is_available():
            row["memory/gpu_peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        with open("metrics.jsonl", "a") as file:
            file.write(json.dumps(row) + "\n")
        self.on_train_begin()


class ShortWarmUp(TrainerCallback):
    """One epoch is enough to warm up, and saves minutes."""

    def on_train_begin(self, args: PPOConfig, *_: Any, **__: Any) -> None:
        self.epochs, args.num_ppo_epochs = args.num_ppo_epochs, 1

    def on_step_end(self, args: PPOConfig, *_: Any, **__: Any) -> None:
        args.num_ppo_epochs = self.epochs


def common_options(settings: SimpleNamespace) -> dict[str, Any]:
    return {
        "output_dir": "trl",
        "per_device_train_batch_size": settings.micro_batch,
        "gradient_accumulation_steps": settings.batch // settings.micro_batch,
        "learning_rate": settings.lr,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "gradient_checkpointing": False,
        "max_grad_norm": 0,
        "save_strategy": "no",
        "report_to": "none",
    }


def open_scorer(settings: SimpleNamespace) -> Any:
    return AutoModelForSequenceClassification.from_pretrained(settings.scorer, dtype=torch.float32)


def fit_policy(settings: SimpleNamespace, rows: list[dict[str, Any]]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(settings.model, padding_side="left")
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})  # as in TRL's own examples
    queries = Dataset.from_dict({"input_ids": [tokenizer.encode(row["query"]) for row in rows]})
    config = PPOConfig(
        **common_options(settings),
        total_episodes=settings.steps * settings.batch,
        response_length=settings.response_length,
        num_ppo_epochs=settings.epochs,
        num_sample_generations=0,
    )
    policy, reference = (AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32) for _ in range(2))
    log, generate = StepLog(["sample", "score", "train"]), ppo_trainer.batch_generation

    def sample(*arguments: Any) -> Any:
        ids, logits = generate(*arguments)
        log.tokens = int((ids != tokenizer.pad_token_id).sum())
        log.enter("score")
        return ids, logits

    ppo_trainer.batch_generation = sample
    reward_model, critic = open_scorer(settings), open_scorer(settings)
    callbacks = [ShortWarmUp(), log]
    trainer = PPOTrainer(config, tokenizer, policy, reference, reward_model, queries, critic, callbacks=callbacks)
    trainer.model.register_forward_pre_hook(lambda *_: log.enter("train"))
    trainer.train()


def fit_reward(settings: SimpleNamespace, rows: list[dict[str, Any]]) -> None:
    order = np.random.default_rng(1).permutation(len(rows))  # our trainer's, so that each step has the same pairs
    pairs = Dataset.from_list([rows[index] for index in order])
    config = RewardConfig(**common_options(settings), num_train_epochs=1, train_sampling_strategy="sequential")
    log, tokenizer = StepLog(["train"]), AutoTokenizer.from_pretrained(settings.scorer)

    def count(_: Any, __: Any, inputs: dict[str, Any]) -> None:
        log.tokens += int(inputs["attention_mask"].sum())

    model = open_scorer(settings)
    model.register_forward_pre_hook(count, with_kwargs=True)
    RewardTrainer(model, config, train_dataset=pairs, processing_class=tokenizer, callbacks=[log]).train()


def main() -> None:
    settings = SimpleNamespace(**make_parser().parse_args().settings)
    rows = [json.loads(line) for line in Path(settings.data).read_bytes().splitlines()]
    (fit_policy if settings.epochs else fit_reward)(settings, rows)


if __name__ == "__main__":
    main()
