"""Checkpoints and saved models of two real ranks."""

import functools
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from launching import DDP, all_modes, all_stages, allow_fp16, assert_same_weights, at_each_update, in_full
from safetensors.torch import load_file
from support import close, dpo, load_lm, load_reward_model, ppo, random_ids, rm, sft, weights_of, write_function
from watching import replace_everywhere, spy_everywhere

from lm_human_preference_details.engine import checkpoints
from lm_human_preference_details.engine.files import file_checksum
from lm_human_preference_details.engine.models import Policy
from lm_human_preference_details.engine.run import Run
from lm_human_preference_details.engine.saving import save_lm
from lm_human_preference_details.engine.zero_learner import ZeroLearner
from lm_human_preference_details.settings.errors import require

# Four updates each.
FOUR = {
    sft: "--epochs 2 --use_tensorflow_adam",
    rm: "--label_dataset more --labels.num_train 32 --print_sample_output_freq 2 --lr 1e-2",
    dpo: "--label_dataset more --local_batch_size 5",
    ppo: "--ppo.total_episodes 64 --ppo.local_batch_size 8 --ppo.gradient_accumulation_steps 2 "
    "--rewards.adaptive_kl.horizon 20",
}
EVERYTHING = "--critic.separate --ema_decay 0.9 --pretraining.dataset more/queries.jsonl --max_grad_norm 0.5"


def crash(patch):
    """After the third update, before it is saved."""
    at_each_update(patch, lambda learner: require(learner.steps < 3 * learner.schedule[-1], "a; crash"))


def resume_and_compare(ranks, stage, next_stage, script, flags, tolerance=0):
    flags = f"{FOUR[script]} --checkpoint_every 2 {flags} --save_path"
    assert "crash" in ranks.attempt(stage, script, f"{flags} out", allow_fp16, crash)[0].error
    resumed, _ = ranks.train(next_stage, script, f"{flags} out --resume", allow_fp16)
    whole, _ = ranks.train(next_stage, script, f"{flags} whole --exp_name whole", allow_fp16)
    assert (resumed.updates, whole.updates) == ([3, 4], [1, 2, 3, 4])
    assert_same_weights("out", "whole", tolerance)
    for name in {"objective/kl_coef", "objective/scores", "train/loss", "ppo/loss_scale"} & whole.rows[0].keys():
        close(*([row[name] for row in result.rows] for result in (resumed, whole)), tolerance)
    assert not Path("out.checkpoints").exists()


@in_full(
    "script, flags",
    [
        (ppo, f"{EVERYTHING} --dtype bf16 --dropout 0.1"),
        (dpo, "--dtype bf16"),
        (ppo, "--ema_decay 0.9"),
        (ppo, "--critic.warmup_updates 1"),
        (ppo, "--critic.warmup_updates 3 --critic.separate"),
        (ppo, f"{EVERYTHING} --dtype fp16 --lora_rank 2 --gradient_checkpointing"),
        (rm, "--dtype bf16"),
        (rm, "--lora_rank 2 --normalize_to references"),
        (sft, "--lora_rank 2 --lora_train_rest"),
    ],
    quick=slice(2),
)
@all_modes(2, 3)
def test_four_updates_equal_two_a_restart_and_two_more(ranks, stage, script, flags):
    resume_and_compare(ranks, stage, stage, script, flags)


@all_modes(2)
def test_a_reward_function_that_raises_on_one_rank_loses_no_finished_update(ranks, stage):
    count = "import os; calls = score.__dict__.setdefault('calls', []); calls.append(os.environ['RANK'])"
    flags = write_function(f"{count}; return [len(text) / (calls != ['1'] * 3) for text in responses]")
    results = ranks.attempt(stage, ppo, f"{FOUR[ppo]} {flags} --save_path out")
    assert all("ZeroDivisionError" in result.error and result.error.endswith("step_000000002") for result in results)
    assert ranks.train(stage, ppo, f"{FOUR[ppo]} {flags} --save_path out --resume")[0].updates == [3, 4]


def checksummed(patch):
    return spy_everywhere(patch, file_checksum)


def test_only_the_main_rank_reads_weights_to_checksum_them(ranks):
    results = ranks.train(DDP, ppo, f"{FOUR[ppo]} --checkpoint_every 1 --save_path out", checksummed)
    assert [bool(result.seen[0]) for result in results] == [True, False]


def watch_a_slow_disk(patch):
    """What each rank finds on the disk as it leaves a checkpoint, and the saved model, behind."""
    seen, reached, end = [], Run.reached, Accelerator.end_training
    for save in (checkpoints.write_checkpoint, save_lm):
        replace_everywhere(patch, save, lambda *given, save=save: time.sleep(0.2) or save(*given))

    def look():
        seen.append(any(Path().glob("out.checkpoints/*[0-9]")))

    patch.setattr(Run, "reached", lambda *given, **extra: reached(*given, **extra) or look())
    patch.setattr(Accelerator, "end_training", lambda self: seen.append(Path("out").exists()) or end(self))
    return seen


def timeouts(patch):
    """Those of the ranks' own group and of DeepSpeed's."""

    def look(learner):
        groups = torch.distributed.group.WORLD, learner.engines[""].data_parallel_group
        return {group._get_backend(torch.device("cpu")).options._timeout for group in groups}

    return at_each_update(patch, look)


@all_stages(2)
def test_the_ranks_wait_for_a_save_for_up_to_two_hours(ranks, stage):
    for result in ranks.train(stage, sft, "--save_path out --checkpoint_every 1", watch_a_slow_disk, timeouts):
        assert result.seen == [[True] * 3, [{timedelta(hours=2)}] * 2]


@all_stages()
def test_an_offloaded_run_resumes(ranks, stage):
    flags = f"{EVERYTHING} --dtype bf16 --offload_optimizer --offload_reference" + " --offload_param" * (stage == 3)
    resume_and_compare(ranks, stage, stage, ppo, flags)


@in_full("stage, next_stage", [(DDP, 3), (3, 1), (2, DDP)], quick=[])
def test_a_run_goes_on_at_another_stage(ranks, stage, next_stage):
    resume_and_compare(ranks, stage, next_stage, ppo, f"{EVERYTHING} --ppo.eps 0.01", tolerance=1e-4)


def last_outputs(batch, patch):
    """What the model gives as the ranks hold it, just before it is saved."""
    original, seen = ZeroLearner.make_whole, []

    def make_whole(learner, *rest):
        with torch.no_grad():
            seen.append(learner.model(*batch))
        return original(learner, *rest)

    patch.setattr(ZeroLearner, "make_whole", make_whole)
    return seen


@in_full("flags", ["", "--lora_rank 2 --lora_lr 0.1"], quick=[""])
@in_full("critic", ["", "--critic.separate"], quick=[""])
@all_stages(3)
def test_a_saved_policy_gives_the_log_probs_and_values_that_the_ranks_did(ranks, stage, critic, flags):
    batch = random_ids([3, 5]), random_ids([4, 4]), 1
    main, _ = ranks.train(stage, ppo, f"{critic} {flags} --save_path out", functools.partial(last_outputs, batch))
    policy = Policy(load_lm("out"), load_reward_model("out/critic") if critic else None).eval()
    if not critic:
        policy.value_head.load_state_dict(load_file("out/value_head/value_head.safetensors"))
    close(torch.stack(policy(*batch)), torch.stack(main.seen[0][0]))


OPEN = """
import sys
sys.modules["deepspeed"] = None  # so that importing it fails
import pytest
import torch
from transformers import AutoModelForSequenceClassification

model, report = AutoModelForSequenceClassification.from_pretrained("out", output_loading_info=True)
assert not any(report.values()) and all(weight.numel() and weight.isfinite().all() for weight in model.parameters())
print(model(torch.arange(5)[None]).logits.item())
"""


@in_full("flags", ["", "--lora_rank 2 --lora_lr 0.1"], quick=[])
@all_stages()
def test_a_saved_reward_model_opens_in_a_process_without_deepspeed(ranks, stage, flags):
    look = functools.partial(last_outputs, [torch.arange(5)[None]])
    main, _ = ranks.train(stage, rm, f"{flags} --lr 1e-2 --save_path out", look)
    score = subprocess.run([sys.executable, "-c", OPEN], stdout=subprocess.PIPE, check=True).stdout
    close([float(score)], main.seen[0][0])


@pytest.mark.parametrize("flags", ["--critic.separate --ema_decay 0.9", "--lora_rank 2 --dtype bf16"])
@all_modes()
def test_snapshots_change_nothing_and_a_finished_run_is_extended(ranks, stage, flags):
    flags = f"{FOUR[ppo]} {flags} --reference_model base --save_path"
    ranks.train(stage, ppo, f"{flags} plain")
    watched = "--save_every 3 --eval_dataset more --local_eval_samples 4 --eval_rewards.trained_model reward"
    first, _ = ranks.train(stage, ppo, f"{flags} out {watched}")
    assert_same_weights("out", "plain")
    assert abs(first.rows[0]["objective/kl"]) < 0.05
    torch.testing.assert_close(weights_of("out.snapshots/4"), weights_of("out"), atol=0, rtol=0)
    still = "--ppo.lr 0" + " --lora_lr 0" * ("lora" in flags)
    extended, _ = ranks.train(stage, ppo, f"{flags} out --resume --allow_changes --ppo.total_episodes 80 {still}")
    assert extended.updates == [5]
    torch.testing.assert_close(weights_of("out"), weights_of("plain"))


@all_modes()
def test_a_reward_model_as_the_base_keeps_its_head_on_two_ranks(ranks, stage):
    flags = "--base_model reward --label_dataset more --save_path"
    ranks.train(stage, rm, f"{flags} still --lr 0 --no_normalize_before --no_normalize_after")
    ranks.train(stage, rm, f"{flags} moved --lr 1e-2")
    ids = random_ids([3, 6])
    first, still, moved = (load_reward_model(name)(ids) for name in ("reward", "still", "moved"))
    close(still, first)
    assert not torch.allclose(moved, first, atol=0.01)
