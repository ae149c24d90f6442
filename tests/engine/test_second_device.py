"""Each trainer runs off the CPU with the CPU's results, and seldom waits. `pytest -s` prints the waits."""

import contextlib
import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import second_device
import torch
from second_device import KIND, WAITS, Making
from support import EOS, PAD, close, dpo, load_lm, ppo, random_ids, rm, run, save_model, sft, write_function

from lm_human_preference_details.engine.placing import in_use
from lm_human_preference_details.engine.sampling import sample


@pytest.fixture(scope="module")
def process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), second_device.install) as pool:
        yield pool


@pytest.fixture
def there(process):
    """Call a function of this file in the process that has the device."""
    return lambda *call: process.submit(with_device, Path.cwd(), *call).result()


def with_device(folder, function, *arguments):
    with contextlib.chdir(folder), Making():
        return function(*arguments)


def count(function, *arguments):
    before = WAITS.total()
    return function(*arguments), WAITS.total() - before


def train(script, flags, part):
    """The metrics, and the waits so far, by kind, before and after each call of that `part` of the package."""
    target, totals = f"lm_human_preference_details.{part}", []
    original = pkgutil.resolve_name(target)

    def counted(*arguments, **options):
        totals.append(WAITS.copy())
        result = original(*arguments, **options)
        totals.append(WAITS.copy())
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, counted)
        return run(script, flags).metrics, totals


def compare(there, script, flags, part):
    metrics, totals = there(train, script, flags, part)
    for ours, theirs in zip(metrics, run(script, flags).metrics, strict=True):
        names = [name for name in theirs if not name.endswith("_hist")]
        close([ours[name] for name in names], [theirs[name] for name in names], 2e-3)
    return totals


UPDATE, MICRO_BATCH = "methods.policy.run_epochs", "engine.learner.Learner.accumulate"
ONE_STEP = "--ppo.noptepochs 1 --ppo.total_episodes 16 --task.stop_at_eos --print_sample_output_freq 0"


@pytest.mark.parametrize(
    "flags",
    [
        "--ppo.ent_coef 0.1 --max_grad_norm 1 --offload_reference",
        "--critic.separate --lora_rank 2 --gradient_checkpointing",
        "--ppo.advantage grpo --base_model llama",
        "--ppo.advantage rloo --ppo.group_size 2 --rewards.kl_coef 0",
    ],
)
def test_a_policys_micro_batch_does_not_wait(there, early_ends, flags):
    save_model("llama", "llama")
    if "rloo" in flags:
        flags += f" {write_function('return [len(text) > 6 for text in responses]')}"
    few, many = (f"{ONE_STEP} {flags} --ppo.gradient_accumulation_steps {parts}" for parts in (1, 2))
    one, two = (end - start for start, end in (there(train, ppo, few, UPDATE)[1], compare(there, ppo, many, UPDATE)))
    print(f"\nAn update of one micro-batch waits {one.total()} times, and one of two {two.total()} times.")
    assert two.total() == one.total() <= 2  # for the ids, and for Adam's count of its steps


@pytest.mark.parametrize(
    ("script", "flags", "most"), [(rm, "--no_normalize_before", 0), (sft, "", 2)], ids=["reward", "sft"]
)
def test_the_other_trainers_seldom_wait(there, script, flags, most):
    start, end, *_ = compare(there, script, f"--print_sample_output_freq 0 {flags}", MICRO_BATCH)
    print(f"\nA micro-batch of lmhp-{script.name} waits {(end - start).total()} times.")
    assert (end - start).total() <= most


def test_a_whole_step_of_dpo_seldom_waits(there):
    _, logged, next_log, *_ = compare(there, dpo, "--print_sample_output_freq 0", "engine.logs.RunLog.metrics")
    waits = next_log - logged
    assert waits.pop("synchronize") == 1  # the log's clock, once the step is over
    print(f"\nA step of lmhp-dpo waits {waits.total()} times, and once more to be timed.")
    assert waits.total() <= 2


def draw(device, length):
    lm = load_lm()
    lm.lm_head.bias = torch.nn.Parameter(3.0 * (torch.arange(300) == EOS))
    torch.manual_seed(0)
    prompts = random_ids([3, 5, 2]).repeat_interleave(8, 0).to(device)
    samples, waits = count(sample, lm.to(device), prompts, length, 1, [EOS])
    return samples.ids.tolist(), waits


def test_sampling_waits_once_in_eight_tokens_and_draws_the_cpus(there):
    (_, few), (responses, many) = (there(draw, KIND, length) for length in (16, 48))
    print(f"\n16 tokens wait {few} times, and 48 tokens {many} times.")
    assert responses == draw("cpu", 48)[0] and len({row.count(PAD) for row in responses}) > 8
    assert many - few == 32 / 8


def visit():
    lm = load_lm()
    with in_use(lm, torch.device(KIND)):
        before = WAITS.total()
    return WAITS.total() - before, lm.device.type, lm.lm_head.weight is lm.transformer.wte.weight


def test_no_frozen_weight_is_copied_back(there):
    assert there(visit) == (0, "cpu", True)


def misuse(code):
    here, ones = torch.ones(3).to(KIND), torch.ones(3)
    return count(eval, code, {"here": here, "ones": ones})[1]


def test_the_device_counts_each_kind_of_wait_and_refuses_to_mix(there):
    reading = "here.sum().item()", "here.tolist()", "here[here > 0]", "here.nonzero()"
    copying = "here[ones.long()]", "ones.to(here.device)", "here.new_tensor([1])"
    assert {there(misuse, code) for code in (*reading, *copying)} == {1}
    assert there(misuse, "here * ones[0]") == 0
    for code in ("here + ones", "ones[here.long()]", "here.to('cpu', non_blocking=True)"):
        with pytest.raises(AssertionError):
            there(misuse, code)
