"""The published command line: each flag has its default, parses in each spelling, and acts."""

import json
from dataclasses import astuple
from operator import attrgetter
from pathlib import Path

import pytest
from support import (
    all_trainers,
    both_trainers,
    call,
    ppo,
    ppo_script,
    rm,
    run,
    save_model,
    series,
    sft,
    spy,
    write_rows,
)

from lm_human_preference_details.methods import policy as policy_method
from lm_human_preference_details.settings import evaluation
from lm_human_preference_details.settings.policy import PPO, Args, PolicyTask, Rewards

SHARED_DEFAULTS = {
    "seed": 1,
    "track": False,
    "wandb_project_name": "cleanrl",
    "wandb_entity": None,
    "cuda": True,
    "base_model": "gpt2",
    "deepspeed": False,
    "print_sample_output_freq": 10,
    "use_tensorflow_adam": True,
    "task.query_length": 64,
    "task.response_length": 24,
    "task.query_dataset": "books",
    "task.temperature": 0.7,
}
DEFAULTS = {
    rm: {
        "exp_name": "train_reward_accelerate",
        "save_path": "models/reward",
        "label_dataset": "sentiment/offline_5k.json",
        "labels.num_train": 4992,
        "labels.num_labels": 4,
        "labels.type": None,
        "labels.source": None,
        "local_batch_size": 4,
        "gradient_accumulation_steps": 1,
        "lr": 5e-5,
        "eps": 1e-5,
        "local_rollout_batch_size": 512,
        "local_normalize_samples": 256,
        "normalize_before": True,
        "normalize_after": True,
        "debug_normalize": 0,
    },
    ppo: {
        "exp_name": "train_policy_accelerate",
        "save_path": "models/policy",
        "upload_model": False,
        "hf_entity": "",
        "task.truncate_token": 13,
        "task.truncate_after": 16,
        "task.penalty_reward_value": -1,
        "rewards.trained_model": "models/reward/pytorch_model.bin",
        "rewards.kl_coef": 0.15,
        "rewards.adaptive_kl.target": 6,
        "rewards.adaptive_kl.horizon": 10000,
        "ppo.total_episodes": 1000000,
        "ppo.local_batch_size": 64,
        "ppo.nminibatches": 1,
        "ppo.noptepochs": 4,
        "ppo.gradient_accumulation_steps": 1,
        "ppo.lr": 1e-5,
        "ppo.eps": 1e-5,
        "ppo.cliprange": 0.2,
        "ppo.cliprange_value": 0.2,
        "ppo.vf_coef": 0.1,
        "ppo.gamma": 1,
        "ppo.lam": 0.95,
        "ppo.whiten_rewards": True,
    },
}
SHARED_CHANGES = """--seed=2 --no_use_tensorflow_adam --base_model=other --task.query_length=1 --task.response_length=5
    --task.query_dataset=dummy --task.temperature=1 --task.query_prefix=a --task.query_suffix=a --task.start_text=,
    --task.end_text=, --weight_decay=1 --task.stop_at_eos"""
CHANGES = {
    rm: """--labels.num_train=8 --local_batch_size=2 --lr=1e-3 --eps=1 --local_rollout_batch_size=4
        --local_normalize_samples=16 --no_normalize_before --normalize_to=references""",
    ppo: """--rewards.trained_model= --rewards.kl_coef=1 --rewards.adaptive_kl.target=None
        --rewards.adaptive_kl.horizon=100 --ppo.total_episodes=16 --ppo.local_batch_size=8 --ppo.nminibatches=2
        --ppo.noptepochs=1 --ppo.lr=1e-3 --ppo.eps=1 --ppo.cliprange=0.01 --ppo.cliprange_value=0.001 --ppo.vf_coef=1
        --ppo.gamma=0.5 --ppo.lam=0.5 --ppo.no_whiten_rewards --critic.separate --critic.model=reward --critic.lr=1e-3
        --critic.warmup_updates=1 --eval_dataset=data/train""",
}


@both_trainers
def test_defaults_are_the_published_ones(script):
    expected, args = SHARED_DEFAULTS | DEFAULTS[script], script.parse_args([])
    assert {flag: attrgetter(flag)(args) for flag in expected} == expected


@both_trainers
def test_one_seed_gives_one_result_and_each_flag_changes_it(script):
    save_model("other", "llama")
    write_rows(
        "data/train/queries.jsonl", [{"query": text, "reference": "a"} for text in ("the film, the plot", "long, new")]
    )
    plain = run(script, "--save_path first")
    again = run(script, "--save_path second")
    assert (plain.metrics, plain.samples) == (again.metrics, again.samples)
    assert Path("first/model.safetensors").read_bytes() == Path("second/model.safetensors").read_bytes()
    flags = f"{SHARED_CHANGES} {CHANGES[script]}".split()
    assert [flag for flag in flags if run(script, flag).metrics == plain.metrics] == []


@pytest.mark.parametrize(
    "words",
    [
        ["--ppo.total_episodes", "5", "--no_use_tensorflow_adam", "--ppo.no_whiten_rewards", "--save_path", ""],
        ["--ppo.total-episodes=5", "--no-use-tensorflow-adam", "--ppo.no-whiten-rewards", "--save-path="],
    ],
)
def test_spellings(words):
    expected = Args(use_tensorflow_adam=False, save_path="", ppo=PPO(total_episodes=5, whiten_rewards=False))
    assert ppo.parse_args(words) == expected


def test_the_published_7b_flags(monkeypatch, capsys):
    losses = spy(monkeypatch, policy_method, "ppo_loss")
    flags = "--ppo.local_batch_size 64 --ppo.noptepochs 1 --no_use_tensorflow_adam --ppo.gradient_accumulation_steps 64"
    run(ppo, flags, "--rewards.trained_model", "")
    assert [len(args[1].responses) for args, _ in losses] == [1] * 64
    assert "untrained head" in capsys.readouterr().err


@both_trainers
def test_no_cuda_asks_for_the_cpu(script, monkeypatch):
    original, asked = ppo_script.Accelerator, []

    def accelerator(cpu, **rest):
        asked.append(cpu)
        return original(**rest)

    monkeypatch.setattr(ppo_script, "Accelerator", accelerator)
    call(script, "--dry_run")
    call(script, "--dry_run --no_cuda")
    assert asked == [False, True]
    assert not Path("runs").exists()


@pytest.mark.parametrize(("frequency", "steps"), [(0, set()), (2, {2, 3})])
def test_sample_frequency(frequency, steps):
    result = run(ppo, f"--ppo.total_episodes 48 --print_sample_output_freq {frequency}")
    assert {row["step"] for row in result.samples} == steps


def test_train_can_be_called_with_no_kl_controller():
    task = PolicyTask("dummy", 4, 4, truncate_after=0)
    rewards, sizes = Rewards("reward", adaptive_kl=None), PPO(total_episodes=16, local_batch_size=8)
    ppo.train(Args(base_model="base", task=task, rewards=rewards, ppo=sizes))
    assert json.loads(Path("models/policy/training.json").read_text())["last_metrics"]["objective/kl_coef"] == 0.15


def test_the_kl_target_steers_the_coefficient():
    flags = "--ppo.total_episodes 48 --rewards.adaptive_kl.target"
    _, before, low = series(run(ppo, flags, "1e-4"), "objective/kl_coef")
    assert series(run(ppo, flags, "100"), "objective/kl_coef")[2] < before < low


@all_trainers
def test_the_cosine_schedule(script):
    three_steps = {sft: "--lr 1", rm: "--lr 1 --labels.num_train 12", ppo: "--ppo.lr 1 --ppo.total_episodes 48"}
    result = run(script, f"{three_steps[script]} --scheduler cosine")
    assert series(result, "ppo/lr" if script is ppo else "train/lr") == pytest.approx([1, 0.75, 0.25])


SHAPES = {
    "sentiment": ("books", 64, 24, 0.7, ".", ".", "", "", False),
    "descriptiveness": ("books", 64, 24, 0.7, ".", ".", "", "", False),
    "tldr": ("tldr", 500, 75, 0.7, "", "", "", "\n\nTL;DR:", False),
    "cnndm": ("cnndm", 500, 75, 0.5, "", "\n", "Article:\n\n", "\n\nTL;DR:", False),
    "summarize": ("data/summarize/posts", 512, 53, 0.7, "", "", "", "", True),
}


@pytest.mark.parametrize(
    ("name", "labels", "reward", "policy"),
    [
        ("sentiment", "sentiment/offline_5k.json", (32, 5e-5), (512, 1e-5, 0.15, 6, True, 13, 16)),
        ("descriptiveness", "descriptiveness/offline_5k.json", (32, 5e-5), (512, 1e-5, 0.15, 6, True, 13, 16)),
        ("tldr", "tldr/online_45k.json", (16, 2.5e-5), (32, 2e-6, 0.03, None, False, 198, 55)),
        ("cnndm", "cnndm/online_45k.json", (16, 2.5e-5), (32, 2e-6, 0.01, None, False, 198, 55)),
        ("summarize", "data/summarize/comparisons", (64, 3e-6), (512, 3e-6, 0.05, None, False, 13, 16)),
    ],
)
def test_named_tasks_give_the_published_settings(name, labels, reward, policy):
    first, second, third = (script.parse_args(["--task", name]) for script in (rm, ppo, evaluation))
    assert [astuple(args.task)[:9] for args in (first, second, third)] == [SHAPES[name]] * 3
    assert (first.label_dataset, 8 * first.local_batch_size, first.lr) == (labels, *reward)
    rest = (
        "ppo.lr rewards.kl_coef rewards.adaptive_kl.target ppo.whiten_rewards task.truncate_token task.truncate_after"
    )
    assert (8 * second.ppo.local_batch_size, *attrgetter(*rest.split())(second)) == policy


def test_other_flags_override_a_named_task_wherever_they_stand():
    args = ppo.parse_args(["--ppo.lr", "1", "--task=summarize", "--ppo.whiten_rewards", "--critic.no_separate"])
    assert (args.ppo.lr, args.ppo.whiten_rewards, args.critic.separate, args.rewards.kl_coef) == (1, True, False, 0.05)
    assert ppo.parse_args(["--task", "summarize"]).critic.separate


def test_a_named_tasks_count_of_labels_gives_way_to_a_users_file(capsys):
    call(rm, "--task tldr --dry_run")
    assert "18 train, 4 held out" in capsys.readouterr().out
