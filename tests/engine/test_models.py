"""Sampling, log-probs, values and scores, on each architecture."""

import math

import pytest
import torch
from support import PAD, close, load_lm, open_model, random_ids, save_model, spy, unpadded

from lm_human_preference_details.engine.logprobs import vocabulary_logprobs
from lm_human_preference_details.engine.models import Policy, RewardModel
from lm_human_preference_details.engine.sampling import sample


def make_policy(name):
    policy = Policy(load_lm(name))
    torch.nn.init.normal_(policy.value_head.weight)
    return policy


def test_padding_changes_no_logprob_or_value(family):
    policy, prompts, responses = make_policy(family), random_ids([1, 7, 3]), random_ids([4] * 3)
    logprobs, entropy, values = policy(torch.nn.functional.pad(prompts, (2, 0), value=PAD), responses, 0.7)
    for row, prompt in enumerate(unpadded(prompts)):
        for slot in range(4):  # the plain way: no padding, and only the tokens before the slot
            ids = torch.tensor([prompt + responses[row, :slot].tolist()])
            choice = torch.distributions.Categorical(logits=policy.lm(ids).logits[0, -1] / 0.7)
            close(logprobs[row, slot], choice.log_prob(responses[row, slot]))
            close(entropy[row, slot], choice.entropy())
            close(values[row, slot], policy.value_head(policy.lm.base_model(ids).last_hidden_state[0, -1]))


def test_padding_changes_no_score(family):
    model, ids = RewardModel(load_lm(family)), random_ids([5, 9, 2])
    ids[1, -4:] = PAD
    torch.nn.init.constant_(model.gain, 2)
    torch.nn.init.constant_(model.bias, 3)
    alone = [model.trunk(torch.tensor([row])).last_hidden_state[0, -1] for row in unpadded(ids)]
    close(model(ids), 2 * model.head(torch.stack(alone)) + 3)


def test_cached_sampling_follows_the_full_pass(family):
    lm, prompts = load_lm(family), random_ids([2, 6, 4])
    responses = sample(lm, prompts, 8, temperature=1e-5).ids
    assert torch.equal(responses, vocabulary_logprobs(lm, prompts, responses, 1).argmax(-1))


def test_dropout_is_off_in_train_mode(family):
    policy, batch = make_policy(family).train(), (random_ids([3, 5]), random_ids([4, 4]), 1)
    assert torch.equal(policy(*batch)[0], policy(*batch)[0])


@pytest.mark.parametrize("temperature", [0.7, 1.5])
def test_sampled_frequencies_follow_the_softmax(temperature):
    lm, prompt, count = load_lm(), random_ids([2]), 40000
    lm.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, min_new_tokens=5)
    expected = count * (lm(prompt).logits[0, -1] / temperature).softmax(-1)
    seen = sample(lm, prompt.expand(count, -1), 1, temperature).ids.flatten().bincount(minlength=300)
    # With 299 degrees of freedom, chi-squared has mean 299 and deviation 24.
    assert ((seen - expected) ** 2 / expected).sum() < 400


def test_eos_neither_stops_sampling_nor_is_suppressed():
    lm = load_lm()
    eos = torch.tensor([lm.config.eos_token_id])
    lm.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, eos, 100))
    assert sample(lm, random_ids([3]), 5, 1).ids.tolist() == [eos.tolist() * 5]


def test_new_heads_start_as_published():
    lm = load_lm()
    heads = [RewardModel(lm) for _ in range(1000)]
    assert torch.cat([model.head.weight for model in heads]).std().item() == pytest.approx(1 / math.sqrt(33), rel=0.01)
    assert (heads[0].head.bias, heads[0].gain, heads[0].bias) == (0, 1, 0)
    assert not any(weight.any() for weight in Policy(lm).value_head.parameters())


def test_only_what_is_used_is_computed(monkeypatch):
    lm, prompts = load_lm(), random_ids([9, 9])
    vocabulary, trunk = spy(monkeypatch, lm.lm_head, "forward"), spy(monkeypatch, lm.base_model, "forward")
    responses = sample(lm, prompts, 3, 1).ids
    Policy(lm)(prompts, responses, 1)
    RewardModel(lm)(prompts)
    assert [logits.shape for _, logits in vocabulary] == [(2, 300)] * 3
    assert [output.last_hidden_state.shape[1] for _, output in trunk] == [2 * 9, 1, 1, 2 * 11, 2 * 9]
    assert all(output.hidden_states is None for _, output in trunk)


def test_a_half_precision_checkpoint_loads_in_fp32():
    assert load_lm(save_model("half", dtype=torch.bfloat16)).dtype == torch.float32


def test_text_that_spells_eos_stays_text():
    codec = open_model().codec
    assert codec.eos not in codec.encode(codec.tokenizer.eos_token)
