"""A change that a researcher makes to a trainer takes effect, and a run leaves the process as it found it."""

import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from launching import assert_same_weights
from support import (
    FAMILIES,
    PAD,
    SCRIPTS,
    all_trainers,
    call,
    close,
    command_line,
    gradient,
    load_lm,
    ppo,
    random_ids,
    run,
    save_model,
    spy,
    unpadded,
    weights_of,
    write_function,
)

from lm_human_preference_details.engine import process, resuming
from lm_human_preference_details.engine.logprobs import read_responses
from lm_human_preference_details.engine.models import Policy
from lm_human_preference_details.methods import policy as method
from lm_human_preference_details.methods.losses import ppo_loss


@pytest.mark.parametrize("family", [*FAMILIES, "phi"])  # Phi's logits have a bias, and so take the general path
def test_the_entropy_has_the_gradient_of_a_categorical(family):
    policy = Policy(load_lm(save_model(family, family)))
    prompts, responses = random_ids([2, 5, 3]), random_ids([4, 4, 2]).flip(1)
    policy(prompts, responses, 0.7)[1][responses != PAD].sum().backward()
    ours = gradient(policy.lm.parameters())
    policy.zero_grad()
    for prompt, response in zip(*map(unpadded, (prompts, responses)), strict=True):
        logits = policy.lm(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        torch.distributions.Categorical(logits=logits / 0.7).entropy().sum().backward()
    expected = gradient(policy.lm.parameters())
    assert (ours - expected).norm() < 1e-4 * expected.norm()


def test_an_unused_entropy_keeps_no_more_than_the_log_probs_do():
    lm, kept = load_lm(save_model("phi", "phi")), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        read_responses(lm, random_ids([2, 2]), random_ids([4, 4]), 0.7)
    assert len({tensor.data_ptr() for tensor in kept if tensor.shape == (2, 4, 300)}) == 1


def edit_the_loss(monkeypatch, edit):
    """`edit(loss, stats, entropy)` gives the new loss and statistics."""

    def edited(policy, batch, advantages, returns, usual_counts, objective):
        outputs = policy(batch.prompts, batch.responses, objective.temperature)
        loss, stats = ppo_loss(lambda *_: outputs, batch, advantages, returns, usual_counts, objective)
        return edit(loss, stats, outputs[1])

    monkeypatch.setattr(method, "ppo_loss", edited)


def test_an_entropy_bonus_raises_the_entropy(monkeypatch):
    plain = run(ppo)
    edit_the_loss(monkeypatch, lambda loss, stats, entropy: (loss - 10 * entropy.mean(), stats))
    assert run(ppo).metrics[-1]["ppo/policy/entropy"] > plain.metrics[-1]["ppo/policy/entropy"] + 0.2


def test_a_term_written_into_the_loss_trains_though_every_score_is_equal():
    reward = write_function("return [0.7] * len(responses)")
    flags = f"{reward} --ppo.advantage grpo --ppo.noptepochs 1 --rewards.kl_coef 0"
    call(ppo, f"{flags} --save_path plain")
    assert_same_weights("plain", "base")

    package = shutil.copytree(SCRIPTS, Path("clone", SCRIPTS.name))
    losses, line = package / "methods" / "losses.py", "    token_terms = policy_term\n"
    source = losses.read_text(encoding="utf-8")
    assert source.count(line) == 1
    bonus = "    token_terms = policy_term - 0.1 * entropy[actions].mean()\n"
    losses.write_text(source.replace(line, bonus), encoding="utf-8")
    subprocess.run([sys.executable, package, "policy", *command_line(ppo, f"{flags} --save_path edited")], check=True)
    before, after = weights_of("base"), weights_of("edited")
    assert min((after[name] - before[name]).abs().max() for name in before) > 1e-3


def test_whatever_the_loss_reports_is_logged(monkeypatch):
    def report(loss, stats, entropy):
        entropy = entropy.detach()
        return loss, stats | {"one": entropy.mean(), "rows": entropy.mean(1), "slots": entropy}

    edit_the_loss(monkeypatch, report)
    row = run(ppo, "--ppo.gradient_accumulation_steps 2").metrics[-1]
    for end in ("", "_avg"):
        close([row[f"ppo/{name}{end}"] for name in ("one", "rows", "slots")], [row[f"ppo/policy/entropy{end}"]] * 3)


@all_trainers
def test_a_run_gives_glibc_its_heap_back(monkeypatch, script):
    thresholds, library = [], SimpleNamespace(mallopt=lambda _, size: thresholds.append(size))
    monkeypatch.setattr(process, "ctypes", SimpleNamespace(CDLL=lambda _: library))
    run(script, "--gradient_checkpointing")
    assert (thresholds[0], thresholds[-1]) == (2**20, 2**25)


def test_a_run_that_fails_leaves_the_import_path_and_the_warnings_alone():
    before = list(sys.path), list(warnings.filters)
    with pytest.raises(SystemExit):
        call(ppo, write_function("import warnings; warnings.simplefilter('ignore'); return []"))
    assert (sys.path, warnings.filters) == before


@all_trainers
@pytest.mark.parametrize(("flags", "reads"), [("", True), ("--dry_run", False)])
def test_a_dry_run_reads_no_weights_to_checksum_them(monkeypatch, script, flags, reads):
    calls = spy(monkeypatch, resuming, "file_checksum")
    call(script, f"--save_path out {flags}")
    assert bool(calls) == reads


def test_a_dry_run_still_knows_a_finished_run_by_its_other_settings(refused):
    call(ppo, "--save_path out")
    call(ppo, "--save_path out --resume --dry_run")
    refused(ppo, "--save_path out --resume --dry_run --seed 2", "--seed was 1, not 2")
