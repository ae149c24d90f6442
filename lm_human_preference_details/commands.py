"""The installed commands. Each runs its script as `python SCRIPT` would, but answers --help and a wrong flag sooner."""

import functools
import importlib.util
import sys
import tempfile
from pathlib import Path

FLAGS_END = "        parse_args()\n"  # where a trainer has read its flags, above its slow imports


def run_file(path: Path) -> None:
    """Not `runpy`, which would put the script's path in place of the command's name in its help."""
    spec = importlib.util.spec_from_file_location("__main__", path)
    assert spec and spec.loader
    sys.modules["__main__"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def run_as_main(script: str) -> None:
    """A trainer's flags run alone first. To find their help, tyro parses their whole file twice for each class."""
    path = Path(__file__).with_name(f"{script}.py")
    flags, end, _ = path.read_text(encoding="utf-8").partition(FLAGS_END)
    if end:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, path.name).write_text(flags + end, encoding="utf-8")
            run_file(Path(folder, path.name))
    run_file(path)


lmhp_prepare = functools.partial(run_as_main, "prepare_data")
lmhp_sft = functools.partial(run_as_main, "train_sft_accelerate")
lmhp_reward = functools.partial(run_as_main, "train_reward_accelerate")
lmhp_policy = functools.partial(run_as_main, "train_policy_accelerate")
lmhp_dpo = functools.partial(run_as_main, "train_dpo_accelerate")
lmhp_both = functools.partial(run_as_main, "train_both_accelerate")
lmhp_evaluate = functools.partial(run_as_main, "evaluate_policy")
lmhp_score = functools.partial(run_as_main, "score_responses")
lmhp_sample = functools.partial(run_as_main, "sample_responses")
lmhp_plan = functools.partial(run_as_main, "plan_memory")

if __name__ == "__main__":
    run_as_main(sys.argv.pop(1))
