"""Pin a release: write its public surface, and tiny samples of all that users store, with that release's own code.

git worktree add ../release COMMIT
PYTHONPATH=../release:../release/tests python tests/release/pin.py COMMIT
"""

import contextlib
import functools
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import support
import surface
from support import call, ppo, prepare_data, report, rm, sft, stop_after
from transformers import AutoTokenizer

SCRIPTS = {"sft": sft, "reward": rm, "policy": ppo, "report": report}
TEXT = "--task.query_length 8 --task.response_length 4"
QUERIES = f"{TEXT} --task.query_dataset prepared --print_sample_output_freq 2"
SFT = f"--base_model opt {TEXT} --dataset prepared --local_batch_size 8 --lr 1e-2"
REWARD = f"--base_model opt {QUERIES} --label_dataset prepared --labels.num_train 16 --lr 1e-2"
REWARD += " --local_rollout_batch_size 8 --local_normalize_samples 8"
PPO = f"{QUERIES} --ppo.local_batch_size 8 --ppo.total_episodes 32 --ppo.lr 1e-2 --ppo.noptepochs 2"
PPO += " --local_eval_samples 2 --task.truncate_after 1 --task.penalty_reward_value None"
FINISHED = {
    "sft": ["sft", SFT],
    "reward": ["reward", f"{REWARD} --task.stop_at_eos"],
    "chat_reward": ["reward", f"{REWARD} --base_model chat --task.stop_at_eos"],
    "policy": ["policy", f"{PPO} --base_model opt --rewards.trained_model reward --ema_decay 0.5"],
}
STOPPED = {
    "stopped_sft": ["sft", f"{SFT} --use_tensorflow_adam"],
    "stopped_reward": ["reward", REWARD],
    "stopped_untrained": ["policy", f"{PPO} --base_model opt --rewards.trained_model= --task.stop_at_eos"],
    "stopped_function": ["policy", f"{PPO} --base_model gpt --rewards.function reward.py:score"],
    "stopped_chat_sft": ["sft", f"{SFT} --base_model chat"],
    "stopped_chat_reward": ["reward", f"{REWARD} --base_model chat --task.stop_at_eos"],
    "stopped_chat_policy": [
        "policy",
        f"{PPO} --base_model chat --rewards.trained_model chat_reward --task.stop_at_eos",
    ],
    "stopped_lora": [
        "policy",
        f"{PPO} --base_model sft --rewards.trained_model reward --lora_rank 2 --lora_lr 1e-2 --critic.separate",
    ],
}
REPORT = f"--models sft policy policy/ema --rewards.trained_model reward --eval_dataset prepared --count 4 {TEXT}"


def store():
    """`stored/` as its user left it, and `finished/`, where the release has gone on with each stopped run."""
    Path("stored").mkdir()
    with contextlib.chdir("stored"):
        small = {"hidden_size": 8, "num_hidden_layers": 2}
        support.save_model("gpt", **small, n_positions=32)
        support.save_model("opt", "opt", **small, ffn_dim=16, word_embed_proj_dim=8, max_position_embeddings=32)
        AutoTokenizer.from_pretrained("opt", bos_token="<|endoftext|>").save_pretrained("opt")
        tokenizer = AutoTokenizer.from_pretrained("opt")
        tokenizer.add_bos_token = True  # as OPT's does
        tokenizer.save_pretrained("opt")
        support.save_model("chat", **small, n_positions=64)
        Path("chat/chat_template.jinja").write_text(support.CHAT)
        support.write_rows("pairs.jsonl", support.comparisons(44))
        support.write_function("return [len(text) / 10 for text in responses]")
        call(prepare_data, "pairs.jsonl --output_dir prepared --test_fraction 0.2")
        runs = {
            name: [script, f"{flags} --save_path {name} --exp_name {name}"]
            for name, (script, flags) in (FINISHED | STOPPED).items()
        }
        for name, (script, flags) in runs.items():
            train = functools.partial(call, SCRIPTS[script], flags)
            stop_after(2, SCRIPTS[script], train) if name in STOPPED else train()
        runs["report"] = ["report", f"{REPORT} --output_dir report"]
        call(report, runs["report"][1])
    shutil.copytree("stored", "finished")
    with contextlib.chdir("finished"):
        for name in STOPPED:
            call(SCRIPTS[runs[name][0]], f"{runs[name][1]} --resume")
    Path("commands.json").write_text(json.dumps(runs, indent=2))


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    commit = subprocess.check_output(["git", "-C", support.ROOT, "rev-parse", "HEAD"], text=True)
    assert commit.startswith(sys.argv[1]), f"PYTHONPATH leads to {commit}"
    stem = Path(__file__).resolve().with_name(sys.argv[1])
    stem.with_suffix(".jsonl").write_text(surface.snapshot_of(support.SOURCES))
    support.SMALL.clear()  # the stored commands are whole
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with mock.patch("socket.gethostname", lambda: "host"):  # TensorBoard names its files after it
            store()
        with tarfile.open(stem.with_suffix(".tar.xz"), "x:xz") as archive:
            archive.add(".", filter=anonymous)
