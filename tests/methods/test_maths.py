"""The algorithm's functions, against worked examples and naive versions."""

import math
import statistics

import pytest
import torch
from support import PAD, close

from lm_human_preference_details.engine.learner import make_adam, weight_groups
from lm_human_preference_details.settings.common import RunArgs
from lm_human_preference_details.train_policy_accelerate import (
    adapt_kl_coef,
    gae,
    masks,
    policy_loss,
    shape_rewards,
    truncate,
    value_loss,
    whiten,
)
from lm_human_preference_details.train_reward_accelerate import gain_and_bias, label_loss, wilson

seeds = pytest.mark.parametrize("seed", range(5))


def random_batches(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 1 + seed, 7 - seed, generator=generator, dtype=torch.float64)


def test_whitening_example():
    values = torch.linspace(1.2, 2.0, 9).view(3, 3)
    close(whiten(values, values > 0, keep_mean=True).flatten()[[0, 1, 4, 8]], [0.0508, 0.4381, 1.6, 3.1492])


@seeds
@pytest.mark.parametrize("keep_mean", [False, True])
def test_whitening_spans_all_the_masks_elements(seed, keep_mean):
    values, draws = 3 * random_batches(seed, 2) + 5
    mask = draws > draws.min()
    inside = values[mask].tolist()
    mean, deviation = statistics.fmean(inside), statistics.pstdev(inside)
    centre = mean if keep_mean else 0
    white = whiten(values, mask, keep_mean)
    close(white[mask], [(x - mean) / deviation + centre for x in inside])
    assert white[~mask].tolist() == [0]


def test_whitening_a_constant_is_finite():
    close(whiten(torch.ones(2, 3), torch.ones(2, 3).bool()), torch.zeros(2, 3))


def test_gae_example():
    advantages, returns = gae(torch.tensor([[0.0, 0, 1]]), torch.tensor([[0.5, 0.2, 0.4]]), 1, 0.95)
    close(advantages, [[0.4315, 0.77, 0.6]])
    close(returns, [[0.9315, 0.97, 1]])


@seeds
@pytest.mark.parametrize(("gamma", "lam"), [(1, 0.95), (0.9, 0.5), (1, 1), (0.7, 0)])
def test_gae_is_a_discounted_sum_of_surprises(seed, gamma, lam):
    rewards, values = random_batches(seed, 2)
    expected = []
    for r, v in zip(rewards.tolist(), values.tolist(), strict=True):
        surprises = [r[t] + gamma * [*v, 0][t + 1] - v[t] for t in range(len(r))]
        expected.append([sum((gamma * lam) ** k * s for k, s in enumerate(surprises[t:])) for t in range(len(r))])
    advantages, returns = gae(rewards, values, gamma, lam)
    close(advantages, expected)
    close(returns - values, expected)


def naive_policy_losses(new, old, advantage):
    ratio = math.exp(new - old)
    return -advantage * ratio, -advantage * min(max(ratio, 0.8), 1.2)


def naive_value_losses(new, old, target):
    return 0.5 * (new - target) ** 2, 0.5 * (min(max(new, old - 0.2), old + 0.2) - target) ** 2


def loss_of_logprobs(new, old, advantages, cliprange):
    return policy_loss((new - old).exp(), advantages, 1 - cliprange, 1 + cliprange)


@seeds
@pytest.mark.parametrize(("loss", "naive"), [(loss_of_logprobs, naive_policy_losses), (value_loss, naive_value_losses)])
def test_losses_match_naive_versions(seed, loss, naive):
    batches = 0.3 * random_batches(seed, 3)
    pairs = [naive(*token) for token in batches.flatten(1).T.tolist()]
    expected = statistics.fmean(map(max, pairs)), statistics.fmean(clipped > plain for plain, clipped in pairs)
    close(loss(*batches, 0.2), expected)


def test_only_a_ratio_that_has_gained_enough_loses_its_gradient():
    logprobs = torch.tensor([[1.5, 1.5, 0.5, 0.5, 1.0]]).log().requires_grad_()
    loss_of_logprobs(logprobs, torch.zeros(1, 5), torch.tensor([[1.0, -1, 1, -1, 1]]), 0.2)[0].backward()
    close(5 * logprobs.grad, [[0, 1.5, -0.5, 0, -1]])


@pytest.mark.parametrize(("kl", "expected"), [(9, 0.151536), (6, 0.15), (6.6, 0.150768), (0, 0.148464)])
def test_adaptive_kl_example(kl, expected):
    assert adapt_kl_coef(0.15, kl, 6, 512, 10000) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("beta1, beta2", [(0.9, 0.999), (0.5, 0.95)])
@pytest.mark.parametrize(("tensorflow_style", "decay"), [(True, 0), (False, 0), (False, 0.01)])
def test_adam_follows_its_formula(tensorflow_style, decay, beta1, beta2):
    weight = torch.nn.Parameter(torch.zeros(6, dtype=torch.float64))
    args = RunArgs(use_tensorflow_adam=tensorflow_style, weight_decay=decay, adam_beta1=beta1, adam_beta2=beta2)
    args.decay_all = True
    optimizer = make_adam(weight_groups(torch.nn.ParameterList([weight]), args.rates(0.1)), args.stepping(1e-5))
    expected = m = v = torch.zeros(6, dtype=torch.float64)
    for k in range(1, 30):
        lr = optimizer.param_groups[0]["lr"] = 0.1 * (1 - k / 40)
        expected = expected * (1 - lr * decay)
        weight.grad = torch.randn(6, dtype=torch.float64) * torch.logspace(-7, 0, 6)  # on both sides of eps
        m, v = beta1 * m + (1 - beta1) * weight.grad, beta2 * v + (1 - beta2) * weight.grad**2
        if tensorflow_style:
            expected = expected - lr * math.sqrt(1 - beta2**k) / (1 - beta1**k) * m / (v.sqrt() + 1e-5)
        else:
            expected = expected - lr * m / (1 - beta1**k) / ((v / (1 - beta2**k)).sqrt() + 1e-5)
        optimizer.step()
        close(weight, expected, 1e-9)


def test_truncation_keeps_the_first_late_enough_token():
    responses = torch.tensor([[9, 1, 9, 2, 9], [1, 9, 2, 3, 4], [1, 2, 3, 4, 9]])
    cut, ended = truncate(responses, 9, 2)
    assert cut.tolist() == [[9, 1, 9, PAD, PAD], [1, 9, 2, 3, 4], [1, 2, 3, 4, 9]]
    assert ended.tolist() == [True, False, True]


def test_the_masks_and_the_slot_of_the_score():
    responses = torch.tensor([[0, PAD, PAD, PAD], [5, 5, 0, PAD], [5, 5, 5, 0], [5, 5, 5, 5]])
    has_action, has_value = masks(responses)
    assert has_action.tolist() == [[slot <= end for slot in range(4)] for end in (0, 2, 3, 3)]
    assert has_value.tolist() == [[slot <= end + 1 for slot in range(4)] for end in (0, 2, 3, 3)]
    kl = torch.tensor([1.0, -2, 3, 1]).where(has_action, 0)
    rewards = shape_rewards(torch.full([4], 2.0), kl, 0.1, has_value)
    close(rewards, [[-0.1, 2, 0, 0], [-0.1, 0.2, -0.3, 2], *[[-0.1, 0.2, -0.3, 1.9]] * 2])


@pytest.mark.parametrize(
    ("share", "count", "expected"),
    [(0.5, 100, (0.4038, 0.5962)), (1, 10, (0.7225, 1)), (81 / 263, 263, (0.2553, 0.3662))],
)
def test_wilson_examples(share, count, expected):
    close(wilson(share, count), expected)


@pytest.mark.parametrize(
    ("label_type", "scores", "label", "loss", "accuracy"),
    [
        (None, [0, 0, 0, 0], 2, math.log(4), 0),
        (None, [1, 3], 1, math.log(1 + math.exp(-2)), 1),
        ("best_of_3", [1, 2, 3], 0, math.log(1 + math.e + math.e**2), 0),
        ("scalar_compare", [1, 3], 0.5, 2.25, 1),
        ("scalar_rating", [1], 4, 9, None),
    ],
)
def test_label_loss_examples(label_type, scores, label, loss, accuracy):
    result = label_loss(torch.tensor([scores]).float(), torch.tensor([label]).float(), label_type)
    close(result["loss"], [loss])
    assert result.get("accuracy") == accuracy


def test_normalisation_uses_the_population_deviation():
    close(gain_and_bias(torch.tensor([1.0, 5.0])), [0.5, -1.5])
