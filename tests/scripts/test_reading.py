"""The minimal files are short, read from top to bottom, work with the rest, and take the manual's edits."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from forks import GRPO_FILE, PPO_FILE, PPO_FLAGS, REWARD_FILE, REWARD_FLAGS, fork, train
from support import (
    CHAT,
    ROOT,
    close,
    evaluate,
    load_reward_model,
    ppo,
    random_ids,
    read_rows,
    run,
    snapshot,
    spy,
    write_function,
    write_rows,
)
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lm_human_preference_details.minimal import grpo as short_grpo
from lm_human_preference_details.minimal import ppo as short_ppo
from lm_human_preference_details.minimal import reward as short_rm


@pytest.mark.parametrize(("path", "limit"), [(PPO_FILE, 400), (GRPO_FILE, 300), (REWARD_FILE, 220)])
def test_a_file_is_short_and_defines_each_name_before_its_use(path, limit):
    text = path.read_text(encoding="utf-8")
    assert text.count("\n") <= limit and "fmt: " not in text
    tree = ast.parse(text)
    defined = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    uses = (node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id in defined)
    assert [use.id for use in uses if use.lineno < defined[use.id].lineno] == []
    assert defined["train"].end_lineno - defined["train"].lineno < 40


def test_models_pass_both_ways():
    subprocess.run([sys.executable, shutil.copy(REWARD_FILE, "alone.py"), *REWARD_FLAGS.split()], check=True)
    stock, ids = AutoModelForSequenceClassification.from_pretrained("models/reward"), random_ids([5])
    close(stock(ids).logits[0] + stock.config.reward_model["offset"], load_reward_model("models/reward")(ids))
    default = f"--rewards.trained_model {short_ppo.Rewards.trained_model}"
    run(ppo, f"{default} --critic.separate --save_path full")
    train(short_ppo, f"{PPO_FLAGS} {default} --base_model full --save_path short")
    run(ppo, "--base_model short")
    assert evaluate("--models full short")["models"]["short"]["kl"]["mean"] > 0


def edits():
    """Each diff of the page, as (old, new)."""
    diffs = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/edits.md").read_text(encoding="utf-8"), re.S)
    sides = ([line[1:] for line in diff.splitlines(True) if line[0] != other] for diff in diffs for other in "+-")
    texts = list(map("".join, sides))
    return list(zip(texts[::2], texts[1::2], strict=True))


def last_metrics(module, flags=""):
    return read_rows(train(module, f"{PPO_FLAGS} --save_path= {flags}") / "metrics.jsonl")[-1]


def test_the_manuals_entropy_bonus_raises_the_entropy():
    plain, edited = (last_metrics(module) for module in (short_ppo, fork(PPO_FILE, edits()[0])))
    assert edited["ppo/policy/entropy_avg"] > plain["ppo/policy/entropy_avg"]


def test_the_manuals_statistic_is_logged_and_changes_nothing_else():
    plain, edited = (last_metrics(module) for module in (short_ppo, fork(PPO_FILE, edits()[1])))
    assert 0 < edited.pop("ppo/policy/clipped_avg") < 1
    assert edited == plain


def test_the_manuals_advantage_is_the_return_less_the_others_and_learns(monkeypatch):
    module = fork(PPO_FILE, edits()[2])
    losses = spy(monkeypatch, module, "ppo_loss")
    reward = write_function("return [float('e' in text) for text in responses]")
    rows = read_rows(train(module, f"{PPO_FLAGS} {reward} --ppo.total_episodes 320 --save_path=") / "metrics.jsonl")
    advantages = losses[0][0][2]
    assert (advantages == advantages[:, :1]).all() and len(advantages.unique()) == 2  # no KL yet, and two scores
    assert rows[0]["objective/scores"] < 0.8 < rows[-1]["objective/scores"]


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (short_ppo, "--save_path reward", "already exists"),
        (short_ppo, "--task.query_dataset absent", "--task.query_dataset"),
        (short_ppo, "--task.query_dataset odd.jsonl", "empty query"),
        (short_ppo, "--task.response_length 200", "outgrow"),
        (short_ppo, "--task.temperature 0", "0 or less"),
        (short_ppo, "--ppo.nminibatches 3", "equal parts"),
        (short_ppo, "--task.truncate_token 13", "--task.truncate_after"),
        (short_ppo, "--rewards.trained_model base", "no reward model of ours"),
        (short_ppo, "--rewards.function reward.py:score", "two rewards"),
        (short_ppo, "--rewards.trained_model= --rewards.function reward.py:score", "one finite number"),
        (short_ppo, "--base_model chat --task.query_dataset talk.jsonl", "conversations"),
        (short_grpo, "--ppo.group_size 3", "no equal groups"),
        (short_grpo, "--task.response_length 200", "outgrow"),
        (short_grpo, "--rewards.trained_model= --rewards.function reward.py:score", "return a number"),
        (short_rm, "--save_path reward", "already exists"),
        (short_rm, "--label_dataset odd.jsonl", "picks none"),
        (short_rm, "--local_batch_size 64", "too few"),
        (short_rm, "--base_model chat --label_dataset talk.jsonl", "conversations"),
    ],
)
def test_bad_input_ends_in_one_line_and_saves_nothing(capsys, script, flags, message):
    write_function("return [float('nan')] * len(responses)")
    write_rows("odd.jsonl", [{"query": "", "responses": ["a", "b"], "best": 2}])
    write_rows("talk.jsonl", [{"query": "a", "messages": [{"role": "user", "content": "a"}]}])
    AutoTokenizer.from_pretrained("base", chat_template=CHAT).save_pretrained(shutil.copytree("base", "chat"))
    before = snapshot("reward")
    with pytest.raises(SystemExit, match="2"):
        train(script, f"{REWARD_FLAGS if script is short_rm else PPO_FLAGS} --save_path out {flags}")
    assert re.fullmatch(f"error: .*{message}.*", error := capsys.readouterr().err.splitlines()[-1]) and ";" in error
    assert snapshot("reward") == before and not Path("out").exists()
