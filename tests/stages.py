"""Every stage, given only a model, data and an output, and the ids that its models then read."""

import contextlib
import json
from pathlib import Path
from unittest import mock

import torch
from support import SMALL, call, dpo, ppo, report, rm, sampler, sft, write_function

# The other flags only keep the runs short.
POLICY = "--base_model {model} --task.query_dataset {data} --save_path out {reward} --ppo.total_episodes 8 "
POLICY += "--ppo.local_batch_size 8 --ppo.noptepochs 1 --local_eval_samples 2"
FEW_SAMPLES = "--local_normalize_samples 2 --local_rollout_batch_size 2"
STAGES = {
    "sft": (sft, "--base_model {model} --dataset {data} --save_path out --local_batch_size 8 --local_eval_samples 2"),
    "reward": (rm, "--base_model {model} --label_dataset {data} --save_path out " + FEW_SAMPLES),
    "dpo": (dpo, "--base_model {model} --label_dataset {data} --save_path out"),
    "ppo": (ppo, POLICY),
    "grpo": (ppo, f"{POLICY} --ppo.advantage grpo"),
    "sample": (sampler, "--models {model} --task.query_dataset {data} --output_dir out --count 2"),
    "evaluate": (report, "--models {model} --task.query_dataset {data} --output_dir out --count 2"),
}
TRAINING = "sft", "reward", "dpo", "ppo", "grpo"
READING_RESPONSES = TRAINING[:3]


def without_test_flags():
    """While this lasts, `call` adds no flag of its own."""
    return mock.patch.dict(SMALL, clear=True)


def stage_flags(stage, model="base", data="talks"):
    """The command, and its flags."""
    command, flags = STAGES[stage]
    return command, flags.format(model=model, data=data, reward=write_function("return list(map(len, responses))"))


@contextlib.contextmanager
def reading():
    """The list that gathers what goes into any table of tokens, with each pass's rows end to end."""
    passes = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings >= 300:
            passes.append(inputs[0].flatten().tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield passes


def run_stage(stage, *words, **names):
    """Returns a function that says whether a model read some ids in a row."""
    with without_test_flags(), reading() as passes:
        call(*stage_flags(stage, **names), *words)
    return lambda ids: any(f" {str(ids)[1:-1]}," in f" {str(read)[1:-1]}," for read in passes)


def recorded(folder):
    return json.loads(Path(folder, "training.json").read_text())
