"""The tuned path gives the losses and gradients of a plain, slow one, and does the less work that it claims."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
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
    write_function,
)
from transformers import AutoModelForCausalLM
from watching import always_sample, spy_everywhere

from lm_human_preference_details.engine.logprobs import BlockwiseSoftmax
from lm_human_preference_details.engine.models import BarePolicy, Policy, RewardModel
from lm_human_preference_details.engine.packing import has_plain_attention, hidden_states, is_plain
from lm_human_preference_details.engine.placing import place_trained
from lm_human_preference_details.engine.precision import mix_precision
from lm_human_preference_details.engine.sampling import sample
from lm_human_preference_details.methods.advantages import grpo, rloo
from lm_human_preference_details.methods.dpo import response_logprobs
from lm_human_preference_details.methods.policy import run_epochs
from lm_human_preference_details.methods.reward import train_step
from lm_human_preference_details.methods.sft import summed_loss
from lm_human_preference_details.settings.common import Placement
from lm_human_preference_details.text.comparisons import Choice
from lm_human_preference_details.train_policy_accelerate import left_pad

OTHERS = {
    "qwen3": {"family": "qwen3", "head_dim": 8},
    "mistral": {"family": "mistral", "sliding_window": None},
    "a sliding window": {"family": "mistral", "sliding_window": 3},
    "capped logits": {"family": "gemma2", "head_dim": 8, "final_logit_softcapping": 1.0},
}


@pytest.fixture(params=[*FAMILIES, *OTHERS])
def model(request, monkeypatch):
    """Families that take each shortcut, and families that must not."""
    monkeypatch.setattr(BlockwiseSoftmax, "BLOCK", 128)
    if request.param in FAMILIES:
        return save_model("model", request.param)
    settings = LLAMA | {"num_key_value_heads": 1} | OTHERS[request.param]
    return save_model("model", **settings)


def stock_lm(name):
    """As transformers builds it, with none of our changes, and in eval mode for no dropout."""
    return AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager").eval()


def plain_outputs(scorer, ids):
    states = scorer.trunk(torch.tensor([ids])).last_hidden_state[0]
    return scorer.gain * scorer.head(states) + scorer.bias


def plain_logprobs(lm, prompt, response, temperature=0.7):
    logits = lm(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(response)), response]


def assert_same_gradient(ours, plain):
    """Each is a model and its loss."""
    close(ours[1], plain[1], 1e-5)
    for _, loss in (ours, plain):
        loss.backward()
    close(gradient(ours[0].parameters()), gradient(plain[0].parameters()), 1e-5)


def plain_ppo_loss(policy, rollout, rewards):
    """A row at a time, with whole logits, in Python loops."""
    rows = []
    for n, (prompt, response) in enumerate(zip(unpadded(rollout.prompts), unpadded(rollout.responses), strict=True)):
        ids, start, slots = torch.tensor([prompt + response]), len(prompt) - 1, min(len(response) + 1, 6)
        logprobs = plain_logprobs(policy.lm, prompt, response)
        if policy.critic:
            values = plain_outputs(policy.critic, prompt + response)
        else:
            values = policy.value_head(policy.lm.base_model(ids).last_hidden_state[0])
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
    always_sample(monkeypatch, responses)
    weights, gradients = record_weights(monkeypatch), record_gradients(monkeypatch)
    updates = spy_everywhere(monkeypatch, run_epochs)
    flags = "--task.stop_at_eos --ppo.no_whiten_rewards --ppo.gradient_accumulation_steps 4 --ppo.lr 3e-3"
    result = run(ppo, f"{flags} {critic} --base_model {model} --rewards.trained_model=")
    assert result.metrics[1]["ppo/policy/clipfrac_avg"] > 0
    _, rollout, rewards, *_ = updates[1][0]  # the second update, which has a KL and values
    plain, losses = Policy(stock_lm(model), RewardModel(stock_lm(model)) if critic else None), []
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
    weights, gradients = record_weights(monkeypatch), record_gradients(monkeypatch)
    steps = spy_everywhere(monkeypatch, train_step)
    result = run(rm, f"--base_model {model} --gradient_accumulation_steps 2 --print_sample_output_freq 0")
    plain = RewardModel(stock_lm(model))
    plain.load_state_dict(weights[-1])
    loss = 0
    for item in itertools.chain(*steps[-1][0][1]):
        scores = torch.stack([plain_outputs(plain, ids)[-1] for ids in item.sequences])
        loss -= scores.log_softmax(0)[int(item.label)] / 4
    loss.backward()
    close(result.metrics[-1]["train/loss"], loss, 1e-5)
    close(gradients[-1], gradient(plain.parameters()), 2e-5)


def check_group_update(monkeypatch, model, method, beta):
    """The second update, in which the policy has left its reference. The first of its four groups scores alike."""
    weights, gradients = record_weights(monkeypatch), record_gradients(monkeypatch)
    updates, reward = (
        spy_everywhere(monkeypatch, run_epochs),
        write_function("return [0.1] * 4 + [1, 2, 0, 5, 3, 3] * 2"),
    )
    flags = f"--ppo.advantage {method} --ppo.group_size 4 --ppo.noptepochs 1 --ppo.gradient_accumulation_steps 2"
    result = run(ppo, f"{flags} --rewards.kl_coef {beta} --ppo.lr 1e-3 --base_model {model} {reward}")
    rollout, plain, reference = updates[1][0][1], BarePolicy(stock_lm(model)), stock_lm(model)
    plain.load_state_dict(weights[1])
    rows = list(zip(unpadded(rollout.prompts), unpadded(rollout.responses), strict=True))
    new, start = (torch.stack([plain_logprobs(lm, *row) for row in rows]) for lm in (plain.lm, reference))
    kl = new - start.detach()
    if method == "grpo":
        losses = beta * (torch.expm1(-kl) + kl).mean(1) - grpo(rollout.scores.view(4, 4)).flatten() * new.mean(1)
    else:
        losses = -rloo((rollout.scores - beta * kl.detach().sum(1)).view(4, 4)).flatten() * new.sum(1)
    losses.mean().backward()
    close(gradients[1], gradient(plain.parameters()), 1e-5)
    close(result.metrics[1]["objective/entropy"], -new.sum(1).mean(), 1e-5)
    if beta:
        assert result.metrics[0]["objective/kl"] == 0
        close(result.metrics[1]["objective/kl"], kl.sum(1).mean(), 1e-5)


@pytest.mark.parametrize("method", ["grpo", pytest.param("rloo", marks=pytest.mark.full)])
@pytest.mark.parametrize("beta", [0.3, pytest.param(0, marks=pytest.mark.full)])
def test_a_group_update_equals_the_plain_one(model, monkeypatch, unchecked, method, beta):
    check_group_update(monkeypatch, model, method, beta)


@pytest.mark.parametrize(("method", "beta"), [("grpo", 0), ("rloo", 0), ("rloo", 0.3)])
def test_samplings_logprobs_leave_it_so(monkeypatch, method, beta):
    check_group_update(monkeypatch, "base", method, beta)


@pytest.mark.parametrize(
    ("flags", "scores", "readers"),
    [("", [0, 0, 1, 1], 2), ("--rewards.kl_coef 0", [0, 0, 0, 1], 1), ("--rewards.kl_coef 0", [0, 0, 1, 1], 1)],
)
def test_a_groups_query_is_read_once_a_pass_and_none_is_spent_on_old_logprobs(
    monkeypatch, unchecked, rollouts, flags, scores, readers
):
    passes = spy(monkeypatch, type(load_lm().transformer.h[0]), "forward")
    flags += " --ppo.advantage grpo --ppo.group_size 2 --ppo.noptepochs 1 --ppo.local_batch_size 4"
    run(ppo, f"{flags} --ppo.total_episodes 4 {write_function(f'return {scores}')}")
    first, *later = (tuple(inputs[1].shape[:2]) for inputs, _ in passes[::2])
    (rollout,) = rollouts()
    rows = unpadded(torch.cat([rollout.prompts, rollout.responses[:, :-1]], dim=1))
    starts = {tuple(ids[:n]) for ids in rows for n in range(1, 20)}
    queries = {tuple(ids[:n]) for ids in unpadded(rollout.prompts) for n in range(1, 20)}
    assert first == (1, len(queries)) and later == [(4, 1)] * 5 + [(1, len(starts))] * readers


def test_a_group_is_sampled_as_its_rows_are_alone(model):
    lm, prompts = load_lm(model), random_ids([4, 2, 5])[[0, 0, 0, 1, 2, 2]]
    responses, logprobs = sample(lm, prompts, 5, 0.7, list(range(60)))
    rows = zip(unpadded(prompts), unpadded(responses), strict=True)
    close(logprobs[responses != PAD], torch.cat([plain_logprobs(lm, *row) for row in rows]), 1e-5)
    assert (responses == PAD).any() and not logprobs[responses == PAD].any()


def test_dpos_pass_equals_the_plain_one_and_reads_a_query_once(model, monkeypatch):
    ours, plain = place_trained(load_lm(model), Placement(), Accelerator()), stock_lm(model)
    items = [Choice([4, 5, 6, 7], [[8, 9], [8], [3, 2, 1]]), Choice([4], [[5, 6, 7], [9]])]
    reads, scales = spy(monkeypatch, ours.get_input_embeddings(), "forward"), torch.randn(5) / 5
    found = torch.cat(response_logprobs(BarePolicy(ours), items))
    expected = torch.stack([plain_logprobs(plain, prompt, it, 1).sum() for prompt, each, _ in items for it in each])
    assert_same_gradient((ours, found @ scales), (plain, expected @ scales))
    # The first row, and then only what departs from the row above: 3 and 2, and 9.
    assert reads[0][1].shape[:2] == ((1, 6 + 2 + 1) if has_plain_attention(plain) else (5, 6))


def test_sfts_loss_equals_the_plain_one_without_whole_logits(model, monkeypatch):
    ours, plain, ids = load_lm(model), stock_lm(model), random_ids([6, 1, 3])
    mix_precision(ours, "fp32", Accelerator())
    logits = spy(monkeypatch, ours.get_output_embeddings(), "forward")
    loss = -sum(plain_logprobs(plain, row[:1], row[1:], 1).sum() for row in unpadded(ids))
    assert_same_gradient((ours, summed_loss(ours, ids, ids) / 7), (plain, loss / 7))
    assert logits[0][1].shape == ((7,) if is_plain(plain) else (3, 6, 300))


@pytest.mark.parametrize("flags", ["--pretraining.dataset data", "--critic.separate --lora_rank 2"])
def test_a_critics_warm_up_has_its_gradient_and_none_of_the_policys(monkeypatch, flags):
    gradients = record_gradients(monkeypatch)
    for updates in (1, 0):
        run(ppo, f"{flags} --ppo.noptepochs 1 --critic.warmup_updates {updates}")
    warming, later, both, _ = gradients
    assert 0 < len(warming) < len(later) == len(both)
    close(warming, both[-len(warming) :], 1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_rows_that_share_any_starts_read_as_they_do_alone(seed):
    rng, trunk = random.Random(seed), load_lm().base_model
    rows = [rng.choices([1, 2], k=rng.randint(1, 5)) for _ in range(rng.randint(1, 8))]
    ids = torch.full((len(rows), 7), PAD)
    for row, tokens in zip(ids, rows, strict=True):
        row[sorted(rng.sample(range(7), len(tokens)))] = torch.tensor(tokens)
    states = hidden_states(trunk, ids, torch.arange(7).expand_as(ids))
    plain = load_lm().base_model
    alone = torch.cat([plain(torch.tensor([row])).last_hidden_state[0] for row in rows])
    scales = torch.randn_like(alone)
    close(states[ids != PAD], alone)
    assert_same_gradient((trunk, (states[ids != PAD] * scales).mean()), (plain, (alone * scales).mean()))


def test_no_pad_is_read_and_a_shared_query_is_read_once(monkeypatch):
    scorer = RewardModel(load_lm())
    first, last = (spy(monkeypatch, layer.mlp.c_fc, "forward") for layer in scorer.trunk.h)
    scorer(left_pad([[1, 2, 3, 4, 5], [1, 2, 3, 6], [7]], CPU))
    assert [calls[0][1].shape[:2] for calls in (first, last)] == [(1, 3 + 2 + 1 + 1), (1, 3)]


def test_a_finished_row_leaves_the_sampling_batch(monkeypatch):
    lm = load_lm()
    lm.lm_head.bias = torch.nn.Parameter(5.0 * (torch.arange(300) == EOS))
    passes = spy(monkeypatch, lm.lm_head, "forward")
    responses = sample(lm, random_ids([3] * 12), 30, 1, [EOS]).ids
    assert [len(logits) for _, logits in passes] == [count for count in (responses != PAD).sum(0).tolist() if count]
    assert len(passes[-1][1]) < 12


@pytest.mark.parametrize("vocabulary", [1, 7, 8, 9, 16, 30])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-4), (torch.bfloat16, 0.05)])
def test_the_blockwise_softmax_is_the_softmax_and_keeps_few_logits(monkeypatch, vocabulary, dtype, tolerance):
    monkeypatch.setattr(BlockwiseSoftmax, "BLOCK", 8)
    monkeypatch.setattr(BlockwiseSoftmax, "KEEP", 5 * 9)
    hidden, weight, scale = (torch.randn(size).bfloat16().float() for size in ((5, 3), (vocabulary, 3), 5))
    inputs, tokens = [hidden.requires_grad_(), weight.requires_grad_()], torch.randint(vocabulary, (5,))
    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        logprobs, entropy = BlockwiseSoftmax.apply(hidden, weight, tokens, 0.7)
    choice = torch.distributions.Categorical(logits=hidden @ weight.T / 0.7)
    kept = sum(saved.numel() for saved in logprobs.grad_fn.saved_tensors[4:])
    assert kept == (5 * vocabulary if vocabulary <= 9 else 0)
    weight.grad = torch.ones_like(weight)  # an earlier micro-batch's, which only autograd may add to
    close(torch.stack([logprobs, entropy]), torch.stack([choice.log_prob(tokens), choice.entropy()]))
    ours, plain = (logprobs, entropy), (choice.log_prob(tokens), choice.entropy())
    for used in ([0], [1], [0, 1]):
        losses = (sum(outputs[index] @ scale for index in used) for outputs in (ours, plain))
        found, expected = (torch.autograd.grad(loss, inputs, retain_graph=True) for loss in losses)
        close(torch.cat(found), torch.cat(expected), tolerance)
    assert (weight.grad == 1).all()
