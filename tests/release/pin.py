"""Pin a release: what its user docs show, and tiny samples of all that users store, made by that release's own code.

git worktree add ../release COMMIT
PYTHONPATH=../release:../release/tests python tests/release/pin.py COMMIT

It uses the release's helpers for tests, so fit it to those of the next release before pinning that one.
"""

import contextlib
import dataclasses
import functools
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import launching
import pytest
import support
from support import call, dpo, ppo, prepare_data, report, rm, sampler, scorer, sft

SCRIPTS = {"sft": sft, "reward": rm, "policy": ppo, "dpo": dpo, "evaluate": report, "score": scorer, "sample": sampler}
TEXT = "--task.query_length 8 --task.response_length 4"
QUERIES = f"{TEXT} --task.query_dataset prepared --print_sample_output_freq 2"
CHAT = "--task chat --base_model chat"
SFT = f"--base_model opt {TEXT} --dataset prepared --local_batch_size 8 --lr 1e-2"
REWARD = f"--base_model opt {QUERIES} --label_dataset prepared --labels.num_train 16 --local_batch_size 4 --lr 1e-2"
REWARD += " --local_rollout_batch_size 8 --local_normalize_samples 8"
CHAT_REWARD = f"{REWARD} {CHAT} --label_dataset dialogues --task.query_dataset dialogues"
POLICY = f"--base_model opt {QUERIES} --ppo.local_batch_size 8 --ppo.total_episodes 32 --ppo.lr 1e-2"
POLICY += " --local_eval_samples 2 --task.truncate_after 1 --task.penalty_reward_value None"
PPO = f"{POLICY} --rewards.trained_model reward --ppo.noptepochs 2"
GROUPS = f"{POLICY} --rewards.function reward.py:score --ppo.group_size 4"
DPO = "--base_model gpt --label_dataset prepared --local_batch_size 4 --lr 1e-2 --checkpoint_every 3 --eps 1e-5"
LORA = "--lora_rank 2 --lora_lr 1e-2"
FINISHED = {
    "sft": ["sft", SFT],
    "reward": ["reward", f"{REWARD} --task.stop_at_eos"],
    "chat_reward": ["reward", CHAT_REWARD],
    "policy": ["policy", f"{PPO} --ema_decay 0.5 --save_every 3"],
    "dpo": ["dpo", f"{DPO} {LORA}"],
}
STOPPED = {
    "stopped_sft": ["sft", f"{SFT} {CHAT} --dataset dialogues"],
    "stopped_reward": ["reward", REWARD],
    "stopped_chat_reward": ["reward", CHAT_REWARD],
    "stopped_lora": ["policy", f"{PPO} --base_model sft {LORA} --critic.separate --pretraining.dataset prepared"],
    "stopped_chat_policy": [
        "policy",
        f"{POLICY} {CHAT} --task.query_dataset dialogues --rewards.trained_model chat_reward",
    ],
    "stopped_grpo": ["policy", f"{GROUPS} --ppo.advantage grpo --save_every 2"],
    "stopped_rloo": ["policy", f"{GROUPS} --ppo.advantage rloo --base_model gpt --task.stop_at_eos"],
    "stopped_dpo": ["dpo", f"{DPO} {TEXT} --weight_decay 0.1"],
    "stopped_dpo_lora": ["dpo", f"{DPO} {LORA} --base_model opt --lora_train_rest"],
    "stopped_dpo_chat": ["dpo", f"{DPO} --base_model chat --label_dataset dialogues --loss ipo"],
}
ON_TWO_RANKS = {f"two_ranks_dpo_{stage}": ["dpo", f"{DPO} --epochs 2 --weight_decay 0.1"] for stage in (0, 2, 3)}
TOOLS = {
    "report": [
        "evaluate",
        f"--models sft policy.snapshots policy/ema dpo --rewards.trained_model reward --count 4 {TEXT} "
        "--eval_dataset prepared",
    ],
    "scores": ["score", "dialogues --rewards.trained_model chat_reward"],
    "samples": ["sample", "--models policy --rewards.trained_model reward --keep best --batch_size 4 --count 4"],
    "sheet": ["sample", "--models sft policy --keep pairs --count 4"],
}
MINIMAL = f"--base_model gpt {TEXT} --task.query_dataset prepared --label_dataset prepared --save_path minimal_reward"
MINIMAL += " --local_rollout_batch_size 8 --local_normalize_samples 8"


def shown_in_docs(root):
    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages if page.stem != "contributing")
    text = text.replace("\\\n", "")
    code = "\n".join(re.findall(r"(?s)```(?:sh|python)\n(.*?)```", text))
    defaults = {
        f"{name} {words}".strip(): dict(ppo.flatten(dataclasses.asdict(script.parse_args(words.split()))))
        for name, script in SCRIPTS.items()
        for words in ["", *(f"--task {task}" for task in getattr(script, "TASKS", []))]
        if name != "score"
    }
    for words, flags in defaults.items():  # of a preset, only what it changes
        plain = defaults[words.split()[0]] if " " in words else {}
        defaults[words] = {name: value for name, value in flags.items() if name not in plain or plain[name] != value}
    return {
        "commands": [" ".join(line.split()) for line in re.findall(r"(?m)^lmhp-.*", code)],
        "programs": sorted(set(re.findall(r"lmhp-\w+", text))),
        "targets": sorted(set(re.findall(r"(?m)(?:^|`)make ([\w/-]+)", text))),
        "paths": sorted(set(re.findall(r"\b(?:benchmark|lm_human_preference_details)/[\w/]+\.\w+", text))),
        "flags": sorted(set(re.findall(r"--[a-z][\w.-]*\w(?![\w.])", text))),
        "imports": re.findall(r"from lm_human.*", code),
        "defaults": defaults,
    }


def make_inputs():
    small = {"hidden_size": 8, "num_hidden_layers": 2}
    support.save_model("gpt", **small, n_positions=32)
    support.save_model("opt", "opt", **small, ffn_dim=16, word_embed_proj_dim=8, max_position_embeddings=32)
    ppo.transformers.AutoTokenizer.from_pretrained("opt", bos_token="<|endoftext|>").save_pretrained("opt")
    tokenizer = ppo.transformers.AutoTokenizer.from_pretrained("opt")
    tokenizer.add_bos_token = True  # as OPT's does
    tokenizer.save_pretrained("opt")
    support.save_model("chat", **small, n_positions=128)
    Path("chat/chat_template.jinja").write_text(support.CHAT)
    rows = [row | {"bonus": number % 3} for number, row in enumerate(support.comparisons(44))]
    support.write_rows("pairs.jsonl", rows)
    opening = [{"role": "user", "content": "the film"}, {"role": "assistant", "content": "was long"}]
    talks = [row | {"messages": [*opening, {"role": "user", "content": row["query"]}]} for row in rows]
    for side, part in (("train", talks[:36]), ("test", talks[36:])):
        support.write_rows(f"dialogues/{side}/comparisons.jsonl", part)
        answered = [{"query": row["query"], "messages": row["messages"], "response": " good"} for row in part]
        for layout in ("queries", "demonstrations"):
            support.write_rows(f"dialogues/{side}/{layout}.jsonl", answered)
    support.write_function("return [len(text) / 10 + more for text, more in zip(responses, bonus)]", "bonus")
    call(prepare_data, "pairs.jsonl --output_dir prepared --test_fraction 0.2")


def on_each_rank(patch, stage, flags, is_stopped):
    launching.as_launched(patch, stage)
    if is_stopped:
        support.interrupt_dpo(patch, dpo)
    with contextlib.suppress(KeyboardInterrupt):
        dpo.train(dpo.parse_args(flags.split()))


def stop(script, flags):
    if script is not dpo:
        return support.stop_after(2, script, functools.partial(call, script, flags))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        support.interrupt_dpo(patch, dpo)
        call(dpo, flags)


def store(ranks):
    """`stored/` as its user left it, and `finished/`, where the release has gone on with each stopped run."""
    import pin  # under a name by which the ranks find it

    runs = {
        name: [script, f"{flags} --save_path {name} --exp_name {name}"]
        for name, (script, flags) in (FINISHED | STOPPED | ON_TWO_RANKS).items()
    }
    runs |= {name: [script, f"{flags} --output_dir {name}"] for name, (script, flags) in TOOLS.items()}
    Path("stored").mkdir()
    with contextlib.chdir("stored"):
        make_inputs()
        for name, (script, flags) in runs.items():
            if name in ON_TWO_RANKS:
                ranks.call(pin.on_each_rank, int(name[-1]), flags, True)
            else:
                (stop if name in STOPPED else call)(SCRIPTS[script], flags)
        subprocess.run([sys.executable, support.SCRIPTS / "minimal/reward.py", *MINIMAL.split()], check=True)
        call(scorer, "prepared --rewards.trained_model minimal_reward --output_dir minimal_scores")
        report.Replies("judge", "judge", str.upper, Path("verdicts.jsonl")).ask("which is better?")
        for program in Path().rglob("zero_to_*.py"):  # DeepSpeed's own code, of which only the size is checked
            program.write_text(" " * program.stat().st_size)
    shutil.copytree("stored", "finished")
    with contextlib.chdir("finished"):
        for name in STOPPED:
            call(SCRIPTS[runs[name][0]], f"{runs[name][1]} --resume")
        for name in ON_TWO_RANKS:
            ranks.call(pin.on_each_rank, int(name[-1]), f"{runs[name][1]} --resume", False)
        call(sampler, f"{runs['samples'][1]} --resume --count 8")
    Path("commands.json").write_text(json.dumps(runs, indent=2))


def anonymous(entry):
    """Without its owner, and without TensorBoard's events, which are named after the machine."""
    return None if "tfevents" in entry.name else entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    commit = subprocess.check_output(["git", "-C", support.ROOT, "rev-parse", "HEAD"], text=True)
    assert commit.startswith(sys.argv[1]), f"PYTHONPATH leads to {commit}"
    stem = Path(__file__).resolve().with_name(sys.argv[1])
    stem.with_suffix(".json").write_text(json.dumps(shown_in_docs(support.ROOT), indent=1) + "\n")
    support.SMALL.clear()  # the stored commands are whole
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        paths = {"PYTHONPATH": f"{support.ROOT / 'tests'}:{stem.parent}"}
        with mock.patch.dict("os.environ", paths), contextlib.closing(launching.Ranks()) as ranks:
            store(ranks)
        with tarfile.open(stem.with_suffix(".tar.xz"), "x:xz") as archive:
            archive.add(".", filter=anonymous)
