"""The tuned path gives the losses and gradients of a plain, slow one, and does the less work that it claims."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import (
    CPU,
    EOS,
    FAMILIES,
    LLAMA,
    PAD,
    close,
    gradient,
    load_lm,
    ppo,
    random_ids,
    record_gradients,
    record_weights,
    rm,
    run,
    save_model,
    spy,
    unpadded,
)
from transformers import AutoModelForCausalLM

OTHERS = {
    "qwen3": {"family": "qwen3", "head_dim": 8},
    "mistral": {"family": "mistral", "sliding_window": None},
    "a sliding window": {"family": "mistral", "sliding_window": 3},
    "capped logits": {"family": "gemma2", "head_dim": 8, "final_logit_softcapping": 1.0},
}


@pytest.fixture(params=[*FAMILIES, *OTHERS])
def model(request, monkeypatch):
    """Families that take each shortcut, and families that must not."""
    monkeypatch.setattr(ppo.BlockwiseSoftmax, "BLOCK", 128)
    if request.param in FAMILIES:
        return save_model("model", request.param)
    settings = LLAMA | {"num_key_value_heads": 1} | OTHERS[request.param]
    return save_model("model", **settings)


def stock_lm(name):
    """As transformers builds it, with none of our changes, and in eval mode for no dropout."""
    return AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager").eval()


def plain_outputs(scorer, ids):
    states = scorer.trunk(torch.tensor([ids])).last_hidden_state[0]
    return scorer.gain * scorer.head(states)[:, 0] + scorer.bias


def plain_ppo_loss(policy, rollout, rewards):
    """A row at a time, with whole logits, in Python loops."""
    rows = []
    for n, (prompt, response) in enumerate(zip(unpadded(rollout.prompts), unpadded(rollout.responses), strict=True)):
        ids, start, slots = torch.tensor([prompt + response]), len(prompt) - 1, min(len(response) + 1, 6)
        logprobs = (policy.lm(ids).logits[0, start:-1] / 0.7).log_softmax(-1)[range(len(response)), response]
        if policy.critic:
            values = plain_outputs(policy.critic, prompt + response)
        else:
            values = policy.value_head(policy.lm.base_model(ids).last_hidden_state[0])[:, 0]
        old_values, advantages = [*rollout.values[n, :slots].tolist(), 0], [0]
        for t in reversed(range(slots)):
            advantages.insert(0, rewards[n, t].item() + old_values[t + 1] - old_values[t] + 0.95 * advantages[0])
        ratios = (logprobs - rollout.logprobs[n, : len(response)]).exp()
        per_slot = torch.tensor([advantages, old_values])[:, :slots]
        rows.append((ratios, per_slot[0, : len(response)], values[start : start + slots], per_slot[1], per_slot.sum(0)))
    ratios, advantages, values, old_values, returns = map(torch.cat, zip(*rows, strict=True))
    advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
    clipped = old_values + (values - old_values).clamp(-0.2, 0.2)
    policy_term = -torch.minimum(advantages * ratios, advantages * ratios.clamp(0.8, 1.2)).mean()
    return policy_term, 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).mean()


@pytest.mark.parametrize("critic", ["", "--critic.separate"], ids=["head", "separate"])
def test_each_step_of_a_ppo_update_equals_the_plain_one(model, monkeypatch, critic):
    responses = F.pad(random_ids([5] * 16).clamp(min=1), (0, 1), value=EOS)
    for row in range(10):
        responses[row, row % 5], responses[row, row % 5 + 1 :] = EOS, PAD
    monkeypatch.setattr(ppo, "sample", lambda *_: responses)
    weights, gradients = record_weights(monkeypatch, ppo), record_gradients(monkeypatch, ppo)
    updates = spy(monkeypatch, ppo, "run_epochs")
    flags = "--task.stop_at_eos --ppo.no_whiten_rewards --ppo.gradient_accumulation_steps 4 --ppo.lr 3e-3"
    result = run(ppo, f"{flags} {critic} --base_model {model} --rewards.trained_model=")
    assert result.metrics[1]["ppo/policy/clipfrac_avg"] > 0
    _, rollout, rewards, *_ = updates[1][0]  # the second update, which has a KL and values
    plain, losses = ppo.Policy(stock_lm(model), ppo.RewardModel(stock_lm(model)) if critic else None), []
    for step in (2, 3):
        plain.load_state_dict(weights[step])
        plain.zero_grad()
        losses.append(plain_ppo_loss(plain, rollout, rewards))
        (losses[-1][0] + 0.1 * losses[-1][1]).backward()
        trained = (weight for name, weight in plain.named_parameters() if name not in ("critic.gain", "critic.bias"))
        close(gradients[step], gradient(trained), 2e-5)
    logged = [result.metrics[1][f"ppo/loss/{name}_avg"] for name in ("policy", "value")]
    close(logged, torch.stack([torch.stack(pair) for pair in losses]).mean(0), 1e-5)


def test_a_reward_step_equals_the_plain_one(model, monkeypatch):
    weights, gradients = record_weights(monkeypatch, rm), record_gradients(monkeypatch, rm)
    steps = spy(monkeypatch, rm, "train_step")
    result = run(rm, f"--base_model {model} --gradient_accumulation_steps 2 --print_sample_output_freq 0")
    plain = rm.RewardModel(stock_lm(model))
    plain.load_state_dict(weights[-1])
    loss = 0
    for item in steps[-1][0][1]:
        scores = torch.stack([plain_outputs(plain, ids)[-1] for ids in item.sequences])
        loss -= scores.log_softmax(0)[int(item.label)] / 4
    loss.backward()
    close(result.metrics[-1]["train/loss"], loss, 1e-5)
    close(gradients[-1], gradient(plain.parameters()), 2e-5)


@pytest.mark.parametrize("seed", range(20))
def test_rows_that_share_any_starts_read_as_they_do_alone(seed):
    rng, trunk = random.Random(seed), load_lm().base_model
    rows = [rng.choices([1, 2], k=rng.randint(1, 5)) for _ in range(rng.randint(1, 8))]
    ids = torch.full((len(rows), 7), PAD)
    for row, tokens in zip(ids, rows, strict=True):
        row[sorted(rng.sample(range(7), len(tokens)))] = torch.tensor(tokens)
    states = ppo.hidden_states(trunk, ids, torch.arange(7).expand_as(ids))
    close(states[ids != PAD], torch.cat([trunk(torch.tensor([row])).last_hidden_state[0] for row in rows]))


def test_no_pad_is_read_and_a_shared_query_is_read_once(monkeypatch):
    scorer = ppo.RewardModel(load_lm())
    first, last = (spy(monkeypatch, layer.mlp.c_fc, "forward") for layer in scorer.trunk.h)
    scorer(ppo.left_pad([[1, 2, 3, 4, 5], [1, 2, 3, 6], [7]], CPU))
    assert [calls[0][1].shape[:2] for calls in (first, last)] == [(1, 3 + 2 + 1 + 1), (1, 3)]


def test_a_finished_row_leaves_the_sampling_batch(monkeypatch):
    lm = load_lm()
    lm.lm_head.bias = torch.nn.Parameter(5.0 * (torch.arange(300) == EOS))
    passes = spy(monkeypatch, lm.lm_head, "forward")
    responses = ppo.sample(lm, random_ids([3] * 12), 30, 1, EOS)
    assert [len(logits) for _, logits in passes] == [count for count in (responses != PAD).sum(0).tolist() if count]
    assert len(passes[-1][1]) < 12


@pytest.mark.parametrize("vocabulary", [1, 7, 8, 9, 16, 30])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-4), (torch.bfloat16, 0.05)])
def test_the_blockwise_softmax_is_the_softmax_and_keeps_few_logits(monkeypatch, vocabulary, dtype, tolerance):
    monkeypatch.setattr(ppo.BlockwiseSoftmax, "BLOCK", 8)
    monkeypatch.setattr(ppo.BlockwiseSoftmax, "KEEP", 5 * 9)
    hidden, weight, scale = (torch.randn(size).bfloat16().float() for size in ((5, 3), (vocabulary, 3), 5))
    inputs, tokens = [hidden.requires_grad_(), weight.requires_grad_()], torch.randint(vocabulary, (5,))
    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        logprobs, entropy = ppo.BlockwiseSoftmax.apply(hidden, weight, tokens, 0.7)
    choice = torch.distributions.Categorical(logits=hidden @ weight.T / 0.7)
    assert sum(saved.numel() for saved in logprobs.grad_fn.saved_tensors[4:]) == 5 * vocabulary * (vocabulary <= 9)
    weight.grad = torch.ones_like(weight)  # an earlier micro-batch's, which only autograd may add to
    close(torch.stack([logprobs, entropy]), torch.stack([choice.log_prob(tokens), choice.entropy()]))
    ours, plain = (logprobs, entropy), (choice.log_prob(tokens), choice.entropy())
    for used in ([0], [1], [0, 1]):
        losses = (sum(outputs[index] @ scale for index in used) for outputs in (ours, plain))
        found, expected = (torch.autograd.grad(loss, inputs, retain_graph=True) for loss in losses)
        close(torch.cat(found), torch.cat(expected), tolerance)
    assert (weight.grad == 1).all()
