"""Two ranks, in data parallel and at each ZeRO stage, train the weights that one process trains."""

from pathlib import Path

import pytest
import torch
from launching import MODES, STAGES
from safetensors.torch import load_file
from support import PAD, all_trainers, close, ppo, read_rows, rm, run, sft, write_function

all_modes = pytest.mark.parametrize("stage", MODES, ids=lambda stage: f"zero{stage}" if stage else "ddp")
# One batch of 16 in all. Whitening spans one rank's minibatch (A20), so it is off.
BATCH = {
    sft: "--local_batch_size {size} --dataset sixteen.jsonl",
    rm: "--local_batch_size {size} --labels.num_train 16 --local_normalize_samples {size}",
    ppo: "--ppo.local_batch_size {size} --ppo.total_episodes 16 --ppo.noptepochs 1 --task.stop_at_eos "
    "--ppo.no_whiten_rewards --ppo.no_whiten_advantages",
}


def plain_sgd(patch, script):
    """At a rate of 1, a step is the gradient itself. Adam would hide an error in its scale."""
    patch.setattr(script, "make_adam", lambda groups, *_: torch.optim.SGD(groups, 1))


def fixed_responses(patch, script):
    """Each depends on its prompt alone, whichever rank draws it. They end at different slots."""

    def sample(lm, prompts, length, temperature, eos=None):
        sums, slots = prompts.clamp(min=0).sum(1, keepdim=True), torch.arange(length)
        ids, last = 1 + (sums * (slots + 3)) % 299, sums % length
        return ids if eos is None else ids.masked_fill(slots == last, eos).masked_fill(slots > last, PAD)

    patch.setattr(script, "sample", sample)


def saved(folder):
    files = sorted(Path(folder).rglob("*.safetensors"))
    return {(str(path.relative_to(folder)), name): it for path in files for name, it in load_file(path).items()}


@pytest.fixture
def compare(ranks, monkeypatch):
    """Train on two ranks and in one process. Everything saved must agree. Returns the metrics of each."""
    Path("sixteen.jsonl").write_text("".join(Path("more/demonstrations.jsonl").read_text().splitlines(True)[:16]))

    def check(stage, script, flags, accumulation=1, own="", changes=(plain_sgd,), tolerance=1e-5):
        prefix = "ppo." * (script is ppo)
        flags = f"--{prefix}lr 1 --weight_decay 0 --scheduler constant {BATCH[script]} {flags}"
        two = f"{flags.format(size=8)} --{prefix}gradient_accumulation_steps {accumulation} {own}"
        ranks.train(stage, script, f"{two} --save_path two", fixed_responses, *changes)
        (folder,) = Path("runs").iterdir()
        for change in (fixed_responses, *changes):
            change(monkeypatch, script)
        alone = run(script, f"{flags.format(size=16)} --save_path one")
        one, two, base = saved("one"), saved("two"), saved("base")
        assert one.keys() == two.keys()
        assert max((one[key] - base[key]).abs().max() for key in base.keys() & one.keys()) > 100 * tolerance
        for key in one:
            torch.testing.assert_close(
                two[key], one[key], atol=tolerance, rtol=0, msg=lambda text, k=key: f"{k} {text}"
            )
        return alone.rows, read_rows(folder / "metrics.jsonl")

    return check


@pytest.mark.parametrize("accumulation", [1, 4])
@all_modes
@all_trainers
def test_two_ranks_have_the_gradient_of_one_process(compare, script, stage, accumulation):
    (one,), (two,) = compare(stage, script, "", accumulation)
    names = {sft: "train/loss", rm: "train/loss train/accuracy test/accuracy"}.get(script)
    for name in (names or "objective/scores objective/length ppo/loss/policy_avg ppo/loss/value_avg").split():
        close(two[name], one[name], 1e-5)
    close(two.get("objective/kl", 0), 0, 1e-5)
