"""From one seed, a script and its command give the same samples, losses and weights, so the script specifies both."""

import shutil
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import pytest
from forks import both_scripts, fork
from launching import assert_same_weights, in_full
from support import (
    FAMILIES,
    call,
    close,
    definitions,
    evaluate,
    make_likely,
    open_model,
    ppo,
    ppo_script,
    rm,
    rm_script,
    run,
    save_model,
    series,
    write_function,
)
from transformers import AutoTokenizer

from lm_human_preference_details.methods import advantages, losses, normalizing, reward, rollouts
from lm_human_preference_details.settings.origins import flatten

COMMANDS = {ppo_script: ppo, rm_script: rm}
# A larger eps than the published one, under which Adam would magnify rounding in gradients that are nearly 0.
PPO = "--ppo.total_episodes 48 --ppo.eps 1e-4 --ppo.gradient_accumulation_steps 2 --print_sample_output_freq 1"
REWARD = (
    "--lr 1e-2 --eps 1e-3 --local_normalize_samples 12 --gradient_accumulation_steps 2 --print_sample_output_freq 2"
)
TEXT = "--task.query_prefix a: --task.query_suffix \\nb:"
FLAGS = {
    (ppo_script, 2019): f"{PPO} {TEXT} --task.truncate_text e --task.truncate_after 2 --ppo.nminibatches 2 "
    "--ppo.gamma 0.9 --rewards.adaptive_kl.horizon 20 --rewards.adaptive_kl.target 0.5",
    (ppo_script, 2020): f"{PPO} --task summarize --critic.lr 3e-3",
    (rm_script, 2019): f"{REWARD} {TEXT} --task.no_keep_end --task.query_length 3",
    (rm_script, 2020): f"{REWARD} --task summarize --local_batch_size 4",
}


@pytest.fixture
def ends_vary(held_out):
    """Some responses hold EOS, or the truncation token, and some do not."""
    for token in (0, *open_model().codec.encode("e")):
        make_likely(token)


def assert_same_runs(script, flags, edited=None):
    ours, theirs = (
        run(trainer, f"{flags} --save_path {name} --overwrite")
        for trainer, name in ((edited or script, "by_script"), (COMMANDS[script], "by_command"))
    )
    assert ours.samples and len(ours.samples) == len(theirs.samples)
    for own, other in zip(ours.samples, theirs.samples, strict=True):
        assert own == pytest.approx(other, abs=1e-4)
    # The plain twin of an average is the last micro-batch's, and the command sorts a minibatch by length.
    for name in [name for name in ours.metrics[-1] if f"{name}_avg" not in ours.metrics[-1]]:
        close(*([row[name] for row in result.metrics if name in row] for result in (ours, theirs)), 2e-4)
    assert_same_weights("by_script", "by_command", 2e-5)
    return ours


@pytest.mark.parametrize(("script", "year"), FLAGS, ids=lambda case: getattr(case, "COMMAND", case))
def test_a_script_equals_its_command(script, year, ends_vary):
    result = assert_same_runs(script, FLAGS[script, year])
    if script is ppo_script:  # or the masks, the penalty and the clips would not be tested
        assert 0 < series(result, "objective/ended")[0] < 1
        assert max(series(result, "ppo/policy/clipfrac_avg")) > 0 < max(series(result, "ppo/val/clipfrac_avg"))


@in_full("family", [*FAMILIES, "qwen3"], ["opt", "falcon"])
def test_they_are_equal_on_each_family_with_its_bos(family):
    shutil.rmtree("base")
    save_model("base", family, **FAMILIES["llama"] if family == "qwen3" else {})
    tokenizer = AutoTokenizer.from_pretrained("base", bos_token="<|endoftext|>")
    tokenizer.add_bos_token = family in ("opt", "llama")
    tokenizer.save_pretrained("base")
    assert_same_runs(rm_script, f"{REWARD} --task.stop_at_eos --weight_decay 0.1")
    shutil.rmtree("reward")
    Path("by_script").rename("reward")
    shutil.rmtree("by_command")
    assert_same_runs(ppo_script, f"{PPO} --critic.separate --gradient_checkpointing --ppo.total_episodes 32")


@pytest.mark.parametrize("reward", ["function", "untrained"])
def test_they_are_equal_with_new_heads(reward):
    source = write_function("return [len(a) / 9 + b.count('e') for a, b in zip(queries, responses)]")
    source = source if reward == "function" else "--rewards.trained_model="
    assert_same_runs(ppo_script, f"{PPO} {source} --critic.separate --task.query_length 2")


@pytest.mark.parametrize(
    ("script", "year", "old", "new"),
    [
        (ppo_script, 2019, "advantages = whiten(advantages, has_action)", "pass"),
        (ppo_script, 2019, "keep_mean=True) if", "keep_mean=False) if"),
        (ppo_script, 2019, "hidden) / temperature  # A6", "hidden)  # A6"),
        (ppo_script, 2019, "models.score(queries, scored)", "models.score(queries, responses)"),
        (ppo_script, 2019, "if args.use_tensorflow_adam:", "if False:"),
        (ppo_script, 2019, "kl_coef = adapt_kl_coef(", "adapt_kl_coef("),
        (ppo_script, 2020, "actions.sum() / usual_counts[0],", "1,"),
        (ppo_script, 2020, "values.where(has_value, 0)", "values"),
        (ppo_script, 2020, "is_eos[:, 0], task.penalty_reward_value)", "is_eos[:, 0], None)"),
        (rm_script, 2019, "std_mean(scores, correction=0)", "std_mean(scores)"),
        (rm_script, 2019, "learner.scale_rates(rate)", "learner.scale_rates(1)"),
        (rm_script, 2020, 'model.gain.requires_grad_(args.normalize_to == "samples")', "pass"),
    ],
    ids=lambda case: getattr(case, "COMMAND", case),
)
def test_a_detail_that_is_taken_out_of_a_script_shows(script, year, old, new, ends_vary):
    edited = fork(script, (old, new))
    with pytest.raises(AssertionError):
        assert_same_runs(script, FLAGS[script, year], edited)


@pytest.mark.parametrize(
    ("script", "year", "module", "name", "stand_in"),
    [
        (ppo_script, 2019, advantages, "whiten", lambda values, mask, keep_mean=False: values * mask),
        (ppo_script, 2019, rollouts, "truncate", lambda ids, *_: ppo_script.truncate(ids, None, 0)),
        (ppo_script, 2020, losses, "value_loss", lambda *given: ppo_script.value_loss(*given[:3], 1e9)),
        (ppo_script, 2020, losses, "masks", lambda ids: (ids != ppo_script.PAD,) * 2),
        (rm_script, 2019, normalizing, "gain_and_bias", lambda scores: (1, -scores.mean().item())),
        (rm_script, 2020, reward, "center", lambda *_: ""),
    ],
    ids=lambda case: case if isinstance(case, str | int) else "",
)
def test_a_detail_that_is_taken_out_of_a_command_shows(script, year, module, name, stand_in, ends_vary, monkeypatch):
    monkeypatch.setattr(module, name, stand_in)
    with pytest.raises(AssertionError):
        assert_same_runs(script, FLAGS[script, year])


@both_scripts
def test_bf16_is_near_the_commands_and_its_first_kl_is_0(script):
    flags = "--dtype bf16 --print_sample_output_freq 1 --ppo.lr 1e-4" if script is ppo_script else "--dtype bf16"
    ours, theirs = (run(trainer, flags) for trainer in (script, COMMANDS[script]))
    name = "ppo/loss/value_avg" if script is ppo_script else "train/loss"
    close(series(ours, name)[0], series(theirs, name)[0], 0.1)
    assert series(ours, name) != series(run(script, flags.replace("bf16", "fp32")), name)
    if script is ppo_script:
        assert series(ours, "objective/kl")[0] == 0 == series(ours, "ppo/val/first_ratio_error")[0]


def test_models_pass_both_ways():
    call(rm_script, "--save_path scripts_reward --task.stop_at_eos")
    call(ppo, "--rewards.trained_model scripts_reward --critic.separate --save_path commands_policy")
    call(ppo_script, "--base_model commands_policy --critic.separate --save_path scripts_policy")  # against reward/
    call(ppo, "--base_model scripts_policy --critic.model scripts_policy/critic --save_path=")
    call(rm, "--base_model scripts_reward --task.stop_at_eos --save_path=")
    report = evaluate("--models base scripts_policy --rewards.trained_model scripts_reward")
    assert report["models"]["scripts_policy"]["kl"]["mean"] > 0
    call(ppo, "--save_path scripts_policy --overwrite")  # each knows the other's files
    call(ppo_script, "--save_path commands_policy --overwrite")


@both_scripts
def test_a_scripts_flags_are_its_commands_with_the_same_defaults(script):
    for words in ([], *(["--task", name] for name in script.PRESETS)):
        ours, theirs = dict(flatten(asdict(script.parse_args(words)))), COMMANDS[script].parse_args(words).values()
        del ours["argv"]
        assert ours == {flag: theirs[flag] for flag in ours}
    assert {*script.PRESETS, "chat"} == set(import_module(COMMANDS[script].parse_args([]).__module__).PRESETS)


def test_what_both_scripts_need_has_the_same_text_in_each():
    first, second = (dict(definitions(Path(script.__file__))) for script in COMMANDS)
    differing = {name for name in first.keys() & second.keys() if first[name] != second[name]}
    assert differing == {"Args", "PRESETS", "train", "COMMAND", "MARK", "ON_BAR", "Inputs", "open_inputs"}
    texts = (Path(script.__file__).read_text(encoding="utf-8") for script in COMMANDS)
    first, second = (text[text.index("# ---- Plumbing from here on") :] for text in texts)
    assert first == second
