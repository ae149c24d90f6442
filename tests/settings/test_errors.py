"""Bad input ends in one line and status 2, before any weights load, with no file changed."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from support import all_trainers, both_trainers, call, edit_json, ppo, report, rm, sft

from lm_human_preference_details.engine.pretrained import Pretrained
from lm_human_preference_details.text import rows

GOOD = {"query": "a", "responses": ["b", "c"], "best": 0}


@pytest.fixture(autouse=True)
def no_weights(workspace, monkeypatch):
    monkeypatch.setattr(Pretrained, "load", lambda *_, **__: pytest.fail("weights were loaded"))


@both_trainers
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task.query_dataset absent.jsonl", "there is no file absent.jsonl"),
        ("--base_model ./absent", "there is no model folder"),
        ("--task.query_length 125", "takes 131 tokens, but"),
        ("--task.query_length 122 --task.stop_at_eos", "takes 129 tokens, but"),
        ("--task.temperature 0", "--task.temperature is 0"),
        ("--task.temperature nan", "--task.temperature is nan"),
        ("--task.start_text xyzzy", "is 5 tokens"),
        ("--task.end_text ?", "lack --task.start_text or --task.end_text"),
        ("--save_path more", "more already exists"),
        ("--save_path more --overwrite", "not as this trainer saved it"),
        ("--save_path base/config.json", "is not a folder"),
        ("--exp_name ../up", "no slash"),
        ("--deepspeed", "needs a DeepSpeed launch"),
        ("--seed one", "--seed"),
        ("--nonsense", "--nonsense"),
    ],
)
def test_flags_of_both_trainers(refused, script, flags, message):
    refused(script, flags, message)


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (rm, "--label_dataset absent.json", "there is no file absent.json"),
        (rm, "--eval_dataset data/absent", "there is no file data/absent"),
        (rm, "--gradient_accumulation_steps 3", "3 does not divide --local_batch_size 4"),
        (rm, "--labels.num_train 4992", "has 22 items"),
        (rm, "--labels.num_labels 4", "has 2 responses, but --labels.num_labels asks for 4"),
        (rm, "--labels.type best_of_3", "--labels.type asks for 3"),
        (rm, "--labels.type stars", "stars is unknown"),
        (ppo, "--ppo.nminibatches 3", "3 does not divide --ppo.local_batch_size 16"),
        (ppo, "--ppo.gradient_accumulation_steps 5", "5 does not divide the minibatch of 16"),
        (ppo, "--ppo.nminibatches 4", "needs 8 responses a minibatch"),
        (ppo, "--ppo.total_episodes 0", "at least 1"),
        (ppo, "--task.truncate_token 13", "all would be penalised"),
        (ppo, "--rewards.adaptive_kl.horizon 1", "could make the KL coefficient negative"),
        (ppo, "--rewards.trained_model models/absent", "there is no model folder models/absent"),
        (ppo, "--rewards.trained_model base", "is not a reward model"),
        (ppo, "--rewards.label POSITIVE", "--rewards.label is for a classifier"),
        (ppo, "--rewards.function reward.py:score --rewards.label a", "not a function"),
        (ppo, "--rewards.trained_model= --rewards.function absent.py:score", "names no Python file"),
        (ppo, "--critic.warmup_updates 2", "leaves the policy no update"),
        (ppo, "--critic.model base", "give --critic.model a saved reward model"),
        (ppo, "--eval_dataset data", "there is no file data/test/queries.jsonl"),
        (ppo, "--task summarise", "give one of sentiment, descriptiveness, tldr, cnndm, summarize"),
        (rm, "--normalize_to references --debug_normalize 4", "--debug_normalize checks a scale"),
        (rm, "--normalize_to references --task.query_dataset data/train/comparisons.jsonl", "has no `reference`"),
        (sft, "--dataset data/train/comparisons.jsonl", "name one `response`"),
        (sft, "--gradient_accumulation_steps 3", "3 does not divide --local_batch_size 8"),
        (sft, "--eval_dataset data/train --task.response_length 128", "but base allows 128"),
        (sft, "--epochs 0", "--epochs is 0"),
        (sft, "--max_length 129", "--max_length takes 129 tokens, but base allows 128"),
        (rm, "--max_length 3", "leave no room for text"),
        (sft, "--save_path= --resume", "give a --save_path"),
        (rm, "--save_path= --checkpoint_every 3", "give a --save_path"),
        (ppo, "--allow_changes", "add --resume"),
        (ppo, "--checkpoint_every -1", "--checkpoint_every is -1"),
        (sft, "--save_path reward --resume", "reward holds another run's model"),
        (report, "--models base base", "name each model once"),
        (report, "--models reward", "writes no text"),
        (report, "--against other", "--against other is unknown"),
        (report, "--against references --eval_dataset data/train/comparisons.jsonl", "have no `reference`"),
        (report, "--against references --rewards.trained_model=", "needs a judge"),
        (report, "--eval_dataset None --task.query_dataset data", "give them to --eval_dataset"),
        (report, "--judge.url http://127.0.0.1", "give --judge.model"),
        (report, "--judge.model base --judge.reward_model reward", "two judges"),
        (report, "--judge.model base", "a question to the judge takes"),
        (report, "--judge.reward_model reward --against base", "the judge has no pair"),
        (report, "--judge.workers 2", "does nothing alone"),
    ],
)
def test_flags_of_one_script(refused, script, flags, message):
    refused(script, flags, message)


@pytest.mark.parametrize(("script", "flag"), [(rm, "--label_dataset"), (ppo, "--task.query_dataset")])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"[]", "is empty"),
        (b'{"a": 1, "b": 2}', "unknown layout, with fields ['a', 'b']"),
        (b"query,best\n", "line 1 as JSON"),
        (b"[1]", "item 1 is not a JSON object"),
        (b'{"query": "caf\xe9"}', "UTF-8"),
        (json.dumps(GOOD | {"query": None}).encode(), "where text belongs"),
    ],
)
def test_unreadable_files(refused, script, flag, data, message):
    Path("file.jsonl").write_bytes(data)
    refused(script, f"{flag} file.jsonl", message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"best": best}, "out of range; give a whole number from 0 to 1") for best in (2, -1, 0.5, True, "2", None)),
        ({"responses": ["b"]}, "needs two or more"),
        ({"query": "", "responses": ["", "c"]}, "line 2 has an empty query and an empty response"),
        ({"query": [60000], "sample0": [1], "sample1": [2]}, "not a list of GPT-2 ids"),
    ],
)
def test_bad_comparisons(refused, change, message):
    Path("file.jsonl").write_text(f"{json.dumps(GOOD)}\n{json.dumps(GOOD | change)}\n")
    refused(rm, "--label_dataset file.jsonl", message)


def test_a_reference_that_the_reward_cannot_read(refused):
    Path("file.jsonl").write_text(json.dumps({"query": "a", "reference": "1" * 200}))
    refused(report, "--eval_dataset file.jsonl", "takes 202 tokens, but reward allows 128")


@pytest.mark.parametrize(
    ("opening", "message"), [(b"[", "limit of 1 GiB"), (b"{", "line 1 is over the limit of 64 MiB")]
)
def test_a_file_over_the_limit(refused, monkeypatch, opening, message):
    monkeypatch.setattr(rows, "MAX_FILE_BYTES", 10)
    monkeypatch.setattr(rows, "MAX_LINE_BYTES", 10)
    Path("file.json").write_bytes(opening * 11)
    refused(rm, "--label_dataset file.json", message)


@all_trainers
def test_too_little_disk_space(refused, monkeypatch, script):
    model_bytes = sum(weight.nbytes for weight in load_file("base/model.safetensors").values())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=7 * model_bytes - 1))
    refused(script, "", "or pass --checkpoint_every 0")
    call(script, "--checkpoint_every 0 --dry_run")


@all_trainers
def test_a_tokenizer_with_more_ids_than_the_model(refused, script):
    edit_json("base/config.json", vocab_size=280)
    refused(script, "", "has a tokenizer of 300 ids but embeds 280")


def test_a_folder_without_weights(refused):
    Path("reward/model.safetensors").unlink()
    refused(ppo, "", "reward has no weights")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward_model": {"format_version": 3}}, "newer format"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, "needs --trust_remote_code"),
    ],
)
def test_unusable_configs(refused, change, message):
    edit_json("reward/config.json", **change)
    refused(ppo, "", message)
