"""A mixture of experts: the loss that balances them, and their adapters."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from support import LLAMA, call, close, dpo, ppo, record_gradients, rm, run, save_model, sft, weights_of, write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer
from watching import with_dpo_too

PROBE = torch.tensor([[5, 6, 7, 8]])


def save_mixture(family="mixtral", **settings):
    sizes = {"num_local_experts": 4} if family == "mixtral" else {"num_experts": 4, "moe_intermediate_size": 16}
    settings = LLAMA | sizes | {"num_experts_per_tok": 2, "attention_dropout": 0.0} | settings
    return f"--base_model {save_model('mixture', family, **settings)}"


@pytest.fixture
def balanced():
    return save_mixture(output_router_logits=True, router_aux_loss_coef=0.5)


def test_sfts_loss_and_gradient_are_stocks_with_the_routers_term(balanced, monkeypatch):
    write_rows("rows.jsonl", [{"query": "the film", "response": " was long"}] * 8)
    gradients = record_gradients(monkeypatch)
    (ours,), (without,) = (
        run(sft, f"{balanced} --dataset rows.jsonl {more}").metrics for more in ("", "--no_router_loss")
    )
    stock = AutoModelForCausalLM.from_pretrained("mixture")
    ids = torch.tensor([[*AutoTokenizer.from_pretrained("mixture").encode("the film was long"), 0]])
    output = stock(ids, labels=ids)
    output.loss.backward()
    close([ours["train/loss"], without["train/loss"]], [output.loss, output.loss - 0.5 * output.aux_loss])
    close(gradients[0], torch.cat([weight.grad.flatten() for weight in stock.parameters()]))


@pytest.mark.parametrize(("script", "stage"), [(ppo, "ppo"), (dpo, "train")], ids=["policy", "dpo"])
def test_the_other_methods_balance_the_experts_too(balanced, monkeypatch, script, stage):
    gradients = record_gradients(monkeypatch)
    without = run(script, f"{balanced} --no_router_loss")
    count = len(gradients)
    assert 0.5 < run(script, f"{balanced} --save_path out").metrics[0][f"{stage}/router_loss"] < 2
    assert f"{stage}/router_loss" not in without.metrics[0]
    assert (gradients[0] - gradients[count]).norm() > 0.01
    assert AutoModelForCausalLM.from_pretrained("out").config.output_router_logits


@with_dpo_too
@pytest.mark.parametrize("family", ["mixtral", pytest.param("qwen3_moe", marks=pytest.mark.full)])
def test_lora_adapts_the_experts(script, family):
    flags = f"{save_mixture(family)} --lora_rank 2 --lora_lr 0.03"
    before = weights_of("mixture")
    experts = [name for name in before if ".experts." in name]
    call(script, f"{flags} --save_path out")
    call(script, f"{flags} --save_path linear --no_lora_experts")
    assert experts and all(torch.equal(weights_of("linear")[name], before[name]) for name in experts)
    assert {torch.linalg.matrix_rank(weights_of("out")[name] - before[name], atol=1e-5).item() for name in experts} == {
        2
    }
    if script is not rm:
        adapted = AutoPeftModelForCausalLM.from_pretrained("out/adapter")
        close(adapted(PROBE).logits, AutoModelForCausalLM.from_pretrained("out")(PROBE).logits)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_with_adapted_experts_the_first_kl_is_0_and_the_reference_stays(dtype):
    first, last = run(ppo, f"{save_mixture()} --lora_rank 2 --lora_targets experts --dtype {dtype}").metrics
    assert first["objective/kl"] == 0 != last["objective/kl"]
