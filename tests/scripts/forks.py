"""Running a copy of a script, alone and perhaps edited."""

import importlib.util
import sys
import uuid
from pathlib import Path

import tyro
from support import DEVICE, SCRIPTS, TASK

PPO_FILE, GRPO_FILE, REWARD_FILE = (SCRIPTS / f"minimal/{name}.py" for name in ("ppo", "grpo", "reward"))
PPO_FLAGS = f"{TASK} --rewards.trained_model reward --task.truncate_token None --ppo.local_batch_size 16"
PPO_FLAGS += " --ppo.total_episodes 48 --ppo.noptepochs 2 --ppo.lr 1e-2"
REWARD_FLAGS = (
    f"{TASK} --label_dataset data --local_rollout_batch_size 8 --local_normalize_samples 12 --lr 1e-2 --eps 1e-3"
)


def fork(path, *edits):
    """The module of a copy in the working folder. Each edit is (old, new), where old stands once in the file."""
    text = Path(path).read_text(encoding="utf-8")
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (copy := Path(f"fork_{uuid.uuid4().hex}.py").resolve()).write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(copy.stem, copy)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def train(module, flags):
    """Returns the folder of its run, if it made one."""
    earlier, words = set(Path("runs").glob("*")), [*flags.split(), "--no_cuda" if DEVICE == "cpu" else "--cuda"]
    module.train(tyro.cli(module.Args, args=words, config=(tyro.conf.AvoidSubcommands,)))
    return next(iter(set(Path("runs").glob("*")) - earlier), None)
