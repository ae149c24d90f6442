"""benchmark/experiments/ablation.sh and its tables, on a tiny model."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import Command, read_rows, recipe, save_classifier, write_data, write_program

from benchmark.experiments import ablation_report, plot
from lm_human_preference_details.settings.origins import flatten
from lm_human_preference_details.settings.records import training_record

CHANGES = {
    "torch_adam": {"use_tensorflow_adam": False},
    "no_reward_whitening": {"ppo.whiten_rewards": False},
    "no_truncation_or_penalty": {"task.truncate_token": None, "task.penalty_reward_value": None},
    "fixed_beta": {"rewards.adaptive_kl.target": None},
    "no_kl_penalty": {"rewards.kl_coef": 0, "rewards.adaptive_kl.target": None},
    "no_reward_normalisation": {"rewards.trained_model": "out/raw_reward"},
}


def run_in_this_process(**variables):
    """The recipe's Python only notes each command. They then run here, which spares a dozen starts."""
    note = "import json, sys; print(json.dumps(sys.argv[1:]), file=open('commands', 'a'))"
    body = f'case $1 in -c | */benchmark.py) exec {sys.executable} "$@";; esac; {sys.executable} -c "{note}" "$@"'
    Path("out").mkdir()
    assert recipe("ablation", PYTHON=write_program("python", body), **variables).returncode == 0
    scripts = {Path(script.__file__).name: script for script in (plot, ablation_report)}
    for words in read_rows("commands"):
        program = scripts.get(Path(words[0]).name) or Command(words.pop(1))
        with mock.patch.object(sys, "argv", words):
            program.main()


def changes(model, baseline):
    own, usual = (dict(flatten(training_record(Path("out", name)))) for name in (model, baseline))
    flags = own.keys() & dict(flatten(json.loads(Path("runs", own["run"], "args.json").read_text()))).keys()
    flags = {flag for flag in flags if not flag.startswith("origins.")}
    return {flag: own[flag] for flag in flags - {"exp_name", "save_path"} if own[flag] != usual[flag]}


@pytest.mark.full
def test_each_setting_changes_only_its_detail_and_the_tables_follow_from_the_runs(held_out, capsys):
    write_data("data/train", held_out * 3)
    save_classifier("judge", "distilbert", ["NEGATIVE", "POSITIVE"])
    short = "--task.response_length 6"
    run_in_this_process(
        **{"SEEDS": "2", "DATA": "data", "BASE_MODEL": "base", "ADAM_MODEL": "base", "JUDGE": "judge"},
        REWARD_FLAGS=f"{short} --local_rollout_batch_size 8 --local_normalize_samples 8",
        PPO_FLAGS=f"{short} --task.truncate_after 2 --ppo.local_batch_size 8 --ppo.total_episodes 16",
        ADAM_FLAGS=f"{short} --task.truncate_token None --ppo.lr 1e-3",
    )
    assert {name: changes(f"{name}/2", "full_method/2") for name in CHANGES} == CHANGES
    assert changes("raw_reward", "reward") == {"normalize_before": False, "normalize_after": False}
    assert {path.name for path in Path("out").glob("*.png")} == {"ablation.png", "kl_penalty.png"}

    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert [row[0] for row in rows[2:9]] == ["full_method", *CHANGES]
    models = json.loads(Path("out/report_on_2_seeds/report.json").read_text())["models"]
    low, high = sorted(models[f"out/full_method/{seed}"]["score"]["mean"] for seed in (1, 2))
    assert rows[2][1] == f"{(low + high) / 2:.2f} ({low:.2f} to {high:.2f})"
    gentle, harsh = (float(row[1].split()[0]) for row in rows[-2:])
    assert 0 < gentle < harsh


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([1, 2, 6], "3 (1 to 6)"),
        ([7, 9], "8 (7 to 9) \\*"),
        ([1, 3], "2 (1 to 3) \\*"),
        ([9], "9"),
        ([5, 9], "7 (5 to 9)"),
        ([1, 5], "3 (1 to 5)"),
    ],
)
def test_a_star_needs_ranges_that_do_not_meet(values, text):
    assert ablation_report.cell(values, ".0f", baseline=[4, 6]) == text


def test_missing_results_are_refused(refused):
    refused(ablation_report, "absent.json", "run `make ablation`")
