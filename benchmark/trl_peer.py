"""TRL's side of speed.py: train in a folder that speed.py has filled, and log each step as our trainers do.

    python benchmark/trl_peer.py SETTINGS_AS_JSON

Whatever would slow TRL down for no like cost on our side is off: gradient checkpointing, clipping, samples and saving.
"""

import argparse
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", type=json.loads, help="one JSON object, as speed.py writes it")
    return parser


if __name__ == "__main__" and {"-h", "--help"} & set(sys.argv):  # it need not wait seconds for the libraries below
    make_parser().parse_args(["--help"])

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from benchmark.sides import StepLog, as_shuffled, count_words


class ShortWarmUp(TrainerCallback):
    """One epoch is enough to warm up, and saves minutes."""

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self.epochs, args.num_ppo_epochs = args.num_ppo_epochs, 1

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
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
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer  # which TRL 1.20.0 lacks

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
        prompts = arguments[1]  # a response may hold the pad's id by chance
        log.tokens = ids.numel() - int((prompts == tokenizer.pad_token_id).sum())
        log.enter("score")
        return ids, logits

    ppo_trainer.batch_generation = sample
    reward_model, critic = open_scorer(settings), open_scorer(settings)
    callbacks = [ShortWarmUp(), log]
    trainer = PPOTrainer(config, tokenizer, policy, reference, reward_model, queries, critic, callbacks=callbacks)
    trainer.model.register_forward_pre_hook(lambda *_: log.enter("train"))
    trainer.train()


def count_tokens(model: Any, log: StepLog) -> None:
    """Those of each pass that trains."""

    def count(_: Any, __: Any, inputs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            log.enter("train")
            log.tokens += int(inputs["attention_mask"].sum())

    model.register_forward_pre_hook(count, with_kwargs=True)


def fit_reward(settings: SimpleNamespace, rows: list[dict[str, Any]]) -> None:
    config = trl.RewardConfig(**common_options(settings), num_train_epochs=1, train_sampling_strategy="sequential")
    log, tokenizer, model = StepLog(["train"]), AutoTokenizer.from_pretrained(settings.scorer), open_scorer(settings)
    count_tokens(model, log)
    pairs = Dataset.from_list(as_shuffled(rows))
    trl.RewardTrainer(model, config, train_dataset=pairs, processing_class=tokenizer, callbacks=[log]).train()


def method_options(settings: SimpleNamespace) -> dict[str, Any]:
    return common_options(settings) | {
        "max_steps": settings.steps,
        "beta": settings.beta,
        "disable_dropout": True,
        "pad_to_multiple_of": None,  # it would pad to 128
        "logging_steps": 1,
        "model_init_kwargs": {"dtype": torch.float32},
        **settings.options,
    }


def train_method(trainer: Any, log: StepLog) -> None:
    trainer.add_callback(log)
    count_tokens(trainer.model, log)
    trainer.train()
    log.finish([row["loss"] for row in trainer.state.log_history if "loss" in row])


def fit_dpo(settings: SimpleNamespace, rows: list[dict[str, Any]]) -> None:
    kind, log = trl.DPOTrainer, StepLog(["train"])

    class Trainer(kind):  # type: ignore[misc, valid-type]
        compute_ref_log_probs = log.timed_ahead(kind.compute_ref_log_probs, settings.steps)

    config = trl.DPOConfig(**method_options(settings), max_length=None, train_sampling_strategy="sequential")
    train_method(Trainer(settings.model, args=config, train_dataset=Dataset.from_list(as_shuffled(rows))), log)


def fit_grpo(settings: SimpleNamespace, rows: list[dict[str, Any]]) -> None:
    """It samples as usual, but each draw is made to land on the token that our side drew."""
    kind, log = trl.GRPOTrainer, StepLog(["sample", "score", "train"])
    drawn = iter(json.loads(Path(settings.drawn).read_text()))
    config = trl.GRPOConfig(
        **method_options(settings),
        num_generations=settings.group_size,
        max_completion_length=settings.response_length,
        loss_type="grpo",
        use_bias_correction_kl=False,
        shuffle_dataset=False,
    )
    queries = Dataset.from_list([{"prompt": row["query"]} for row in as_shuffled(rows)])
    trainer = kind(settings.model, lambda prompts, completions, **_: count_words(prompts, completions), config, queries)
    generate = trainer.model.generate

    def replay(**inputs: Any) -> Any:
        tokens, start = inputs["input_ids"].new_tensor(next(drawn)).clamp(min=0), inputs["input_ids"].shape[1]

        def force(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            return logits.scatter(1, tokens[:, ids.shape[1] - start, None], 1e4)

        ids = generate(**inputs, logits_processor=[force])
        log.enter("score")
        return ids

    def with_positions(_: Any, arguments: Any, inputs: dict[str, Any]) -> None:
        """TRL gives none when it scores, so its pads on the left would move GPT-2's."""
        if inputs.get("position_ids") is None:
            inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)

    trainer.model.generate = replay
    for model in (trainer.model, trainer.ref_model):
        model.base_model.register_forward_pre_hook(with_positions, with_kwargs=True)
    train_method(trainer, log)


def main() -> None:
    settings = SimpleNamespace(**make_parser().parse_args().settings)
    rows = [json.loads(line) for line in Path(settings.data).read_bytes().splitlines()]
    method = getattr(settings, "method", None) or ("ppo" if settings.epochs else "reward")
    {"ppo": fit_policy, "reward": fit_reward, "dpo": fit_dpo, "grpo": fit_grpo}[method](settings, rows)


if __name__ == "__main__":
    main()
