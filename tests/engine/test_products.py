"""oneDNN's products, which AMD's processors take, are the plain ones on any processor."""

import pytest
import torch
from support import close, ppo, record_gradients, run, series, spy
from watching import prefer_onednn, with_dpo_too

from lm_human_preference_details.engine import products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.mark.parametrize("seed", range(24))
def test_a_product_and_its_gradients_are_the_plain_ones_in_any_layout(monkeypatch, seed):
    prefer_onednn(monkeypatch)
    torch.manual_seed(seed)
    rows, inputs, outputs = torch.randint(1, 5, (3,)).tolist()
    layouts = torch.randn(inputs, outputs), torch.randn(outputs, inputs).T, torch.randn(inputs, 2 * outputs)[:, ::2]
    given = [torch.randn(2, rows, inputs), layouts[seed % 3], torch.randn(outputs)]
    hidden, matrix, bias = (tensor.requires_grad_() for tensor in given)
    ours, plain = products.affine(hidden, matrix, bias).relu_(), (hidden.double() @ matrix.double() + bias).relu()
    close(ours, plain, 1e-5)
    for found, expected in zip(*(torch.autograd.grad(y.square().sum(), given) for y in (ours, plain)), strict=True):
        close(found, expected, 1e-5)


@with_dpo_too
@pytest.mark.parametrize("flags", ["", "--lora_rank 2 --gradient_checkpointing"])
def test_a_trainers_first_step_is_the_same(monkeypatch, script, flags):
    gradients = record_gradients(monkeypatch)
    run(script, flags)
    plain, calls = gradients[0], spy(monkeypatch, products, "multiply")
    gradients.clear()
    prefer_onednn(monkeypatch)
    result = run(script, flags)
    assert calls and (gradients[0] - plain).norm() < 1e-4 * plain.norm()
    assert script is not ppo or series(result, "objective/kl")[0] == 0
