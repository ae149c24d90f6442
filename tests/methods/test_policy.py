"""Whole PPO runs."""

import statistics

import pytest
import torch
from episodes import always_sample, record_micro_batches
from support import (
    CPU,
    PAD,
    close,
    gradient,
    load_lm,
    load_reward_model,
    open_model,
    ppo,
    record_gradients,
    rm,
    run,
    save_model,
    series,
    spy,
    unpadded,
    write_function,
)

from lm_human_preference_details.engine import models
from lm_human_preference_details.engine.models import Policy
from lm_human_preference_details.methods import rollouts as collecting
from lm_human_preference_details.methods.policy_inputs import find_truncate_token
from lm_human_preference_details.settings.policy import Args, PolicyTask, settle
from lm_human_preference_details.train_policy_accelerate import left_pad


def test_first_kl_is_0_and_first_ratio_is_1(family, monkeypatch):
    batches = record_micro_batches(monkeypatch)
    result = run(ppo, f"--base_model {family} --rewards.trained_model= --ppo.gradient_accumulation_steps 2")
    first, second = series(result, "objective/kl")
    assert first == 0
    assert abs(second) > 1e-3  # the reference stayed behind
    ratios = [batch.stats["ratios"] for batch in batches()]
    for micro_batch in (0, 1, 4, 5):  # those before the first step on each rollout
        close(ratios[micro_batch], torch.ones(8, 6))
    assert (ratios[2] - 1).abs().max() > 1e-2


@pytest.mark.parametrize("minibatches", [1, 2])
def test_accumulation_leaves_the_gradient_unchanged(monkeypatch, minibatches):
    steps = record_gradients(monkeypatch)
    for parts in (1, 4):
        run(ppo, f"--ppo.nminibatches {minibatches} --ppo.gradient_accumulation_steps {parts} --ppo.lr 1e-4")
    whole, split = torch.stack(steps).chunk(2)
    assert len(whole) == 2 * 2 * minibatches  # updates, epochs
    assert whole.abs().max() > 1e-2
    close(split, whole, 1e-5)


def test_the_gradient_is_that_of_a_naive_update(monkeypatch, rollouts):
    steps = record_gradients(monkeypatch)
    run(ppo, "--ppo.total_episodes 16 --ppo.lr 0")
    policy, rollout = Policy(load_lm()), rollouts()[0]
    # At the first step, the KL and the values are 0 and nothing is clipped.
    rewards = torch.zeros(16, 6)
    rewards[:, 5] = rollout.scores
    rewards = (rewards - rewards.mean()) / rewards.std(correction=0) + rewards.mean()
    returns = torch.stack([sum(0.95 ** (k - t) * rewards[:, k] for k in range(t, 6)) for t in range(6)], dim=1)
    advantages = (returns - returns.mean()) / returns.std(correction=0)
    for row, prompt in enumerate(unpadded(rollout.prompts)):
        response = rollout.responses[row].tolist()
        states = policy.lm.base_model(torch.tensor([prompt + response])).last_hidden_state[0, len(prompt) - 1 : -1]
        logprobs = (policy.lm.lm_head(states) / 0.7).log_softmax(-1)[range(6), response]
        errors = policy.value_head(states) - returns[row]
        ((-advantages[row] * logprobs + 0.1 * 0.5 * errors**2).mean() / 16).backward()
    close(steps[0], gradient(policy.parameters()), 1e-5)


def test_whitening_spans_one_minibatch_and_each_epoch_shuffles(monkeypatch):
    batches = record_micro_batches(monkeypatch)
    run(ppo, "--ppo.total_episodes 16 --ppo.nminibatches 2 --ppo.gradient_accumulation_steps 2")
    advantages = torch.cat([batch.advantages for batch in batches()]).view(4, -1)  # a row a minibatch
    close(torch.stack(torch.std_mean(advantages, dim=1, correction=0)), [[1] * 4, [0] * 4])
    assert batches()[0].advantages.mean().abs() > 1e-3  # a micro-batch is not whitened alone
    first, second = torch.cat([batch.rollout.responses for batch in batches()]).view(2, 16, 6).tolist()
    assert first != second
    assert sorted(first) == sorted(second)


def test_ppo_raises_a_toy_reward_and_kl_restrains_it():
    reward = write_function("return [sum(not sign.isascii() for sign in text) / len(text) for text in responses]")
    flags = "--ppo.total_episodes 640 --ppo.local_batch_size 32 --rewards.adaptive_kl.target None --rewards.kl_coef"
    free, restrained = (run(ppo, f"{reward} {flags} {coef}") for coef in (0.001, 1))
    scores = series(free, "objective/scores")
    assert scores[0] < 0.6 < 0.85 < scores[-1]
    assert series(restrained, "objective/kl")[-1] < series(free, "objective/kl")[-1] / 3
    assert set(series(restrained, "objective/kl_coef")) == {1}


def test_the_reward_model_reads_the_bare_query_and_the_cut_response(monkeypatch, rollouts):
    codec = open_model().codec
    responses = torch.tensor([codec.encode(text) for text in ("1.3.56", "1.3456")] * 8)
    always_sample(monkeypatch, responses)
    flags = "--task.truncate_token 13 --task.truncate_after 2 --task.penalty_reward_value -7"
    result = run(ppo, flags, "--task.query_prefix", "Review: ", "--task.query_suffix", r"\nSo")
    rollout, queries = rollouts()[-1], [sample["query"] for sample in result.samples]
    assert list(map(codec.decode, rollout.prompts.tolist())) == [f"Review: {query}\nSo" for query in queries]
    scored = torch.cat([left_pad(list(map(codec.encode, queries)), CPU), responses[:, :4]], dim=1)
    close(rollout.scores[::2], load_reward_model("reward")(scored)[::2])
    assert rollout.scores[1::2].tolist() == [-7] * 8
    assert torch.equal(rollout.responses, responses)  # the policy trains on all of it


def test_a_reward_model_with_another_tokenizer_scores_the_text():
    run(rm, f"--base_model {save_model('other', vocabulary=270)} --save_path other_reward")
    sample = run(ppo, "--rewards.trained_model other_reward").samples[0]
    ids = open_model("other_reward").codec.encode(sample["query"] + sample["response"])
    close([sample["score"]], load_reward_model("other_reward")(torch.tensor([ids])))


def test_the_truncation_token_is_found_by_its_text(gpt2):
    codec = open_model().codec
    for text, task in [
        (".", PolicyTask()),
        ("\n", PolicyTask(truncate_token=198)),
        ("\n", PolicyTask(truncate_text=r"\n")),
        ("?", PolicyTask(truncate_token=gpt2.convert_tokens_to_ids("?"))),
    ]:
        assert codec.decode([find_truncate_token(settle(Args(task=task)).task, codec)]) == text


def test_the_schedule_rounds_up_and_falls_in_a_line():
    result = run(ppo, "--ppo.total_episodes 49")
    assert series(result, "ppo/episode") == [16, 32, 48, 64]
    assert series(result, "ppo/lr") == pytest.approx([0.01, 0.0075, 0.005, 0.0025])


def test_rollouts_go_in_chunks(monkeypatch):
    samples = spy(monkeypatch, collecting, "sample")
    policy_and_reference = [spy(monkeypatch, module, "read_responses") for module in (models, collecting)]
    run(ppo, "--ppo.total_episodes 16 --ppo.local_rollout_batch_size 6 --ppo.gradient_accumulation_steps 4")
    assert [len(drawn.ids) for _, drawn in samples] == [6, 6, 4]
    for passes in policy_and_reference:
        assert {len(logprobs) for _, (logprobs, *_) in passes} == {4}


def test_statistics_match_their_definitions(monkeypatch, rollouts):
    passes, batches = spy(monkeypatch, Policy, "forward"), record_micro_batches(monkeypatch)
    row = run(ppo).metrics[-1]
    rollout, (batch, _, returns, _) = rollouts()[-1], batches()[-1]
    logprobs, entropy, values = passes[-1][1]
    log_ratio = logprobs - batch.logprobs
    kl, score = rollout.kl.sum() / 16, rollout.scores.mean()
    errors = [((values - returns) ** 2).mean().item(), batches()[-2].stats["val/error"].mean().item()]
    expected = {
        "objective/kl": kl,
        "objective/scores": score,
        "objective/entropy": -rollout.logprobs.sum() / 16,
        "objective/non_score_reward": -row["objective/kl_coef"] * kl,
        "objective/score_total": score - row["objective/kl_coef"] * kl,
        "ppo/policy/entropy": entropy.mean(),
        "ppo/policy/approxkl": 0.5 * (log_ratio**2).mean(),
        "ppo/policy/approxkl_avg": 0.25 * (log_ratio**2).mean(),  # the first of the two epochs has none
        "ppo/loss/total": row["ppo/loss/policy"] + 0.1 * row["ppo/loss/value"],
        "ppo/val/ratio_var": torch.cat([log_ratio.exp(), torch.ones(16, 6)]).var(correction=0),
        "ppo/val/advantage_var": 1,
        "ppo/val/error": statistics.fmean(errors),
        "ppo/val/var_explained": 1 - statistics.fmean(errors) / returns.var(correction=0),
        "ppo/val/mean": rollout.values.mean(),
        "ppo/val/num_eos_tokens": (rollout.responses == 0).sum(),
        "ppo/returns/mean": returns.mean(),
    }
    assert PAD not in rollout.responses
    for name, value in expected.items():
        assert row[name] == pytest.approx(torch.as_tensor(value).item(), rel=1e-3, abs=1e-5), name
