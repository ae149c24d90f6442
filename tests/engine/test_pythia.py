"""Pythia's attention logits reach 1e5, which half precision cannot hold. `pytest -m '' -s` prints the errors."""

import pytest
import torch
from launching import in_full
from stages import recorded
from support import ROOT, at_each_step, call, ppo_script, save_model, sft, write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = (ROOT / "LICENSE").read_text().split("Permission")[1]


@in_full("size, dtype", [("14m", "bf16"), ("410m", "bf16"), ("14m", "fp16"), ("70m", "fp16")], slice(1))
def test_in_half_precision_the_gradient_is_within_a_tenth_of_fp64s(size, dtype, monkeypatch):
    name, words = f"EleutherAI/pythia-{size}", TEXT.split()
    texts = [" ".join(words[start : start + 50]) for start in (0, 50, 100)]
    write_rows("rows.jsonl", [{"query": "The", "response": f" {text}"} for text in texts])
    steps = at_each_step(monkeypatch, lambda lm: [weight.grad.cpu().clone() for weight in lm.parameters()])
    call(sft, f"--base_model {name} --dataset rows.jsonl --local_batch_size 3 --dtype {dtype} --save_path=")

    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64, attn_implementation="sdpa")
    rows = [[*AutoTokenizer.from_pretrained(name).encode(f"The {text}"), 0] for text in texts]
    for row in map(torch.tensor, rows):
        loss = torch.nn.functional.cross_entropy(stock(row[None]).logits[0, :-1], row[1:], reduction="sum")
        (loss / sum(len(row) - 1 for row in rows)).backward()
    pairs = zip(steps[0], (weight.grad for weight in stock.parameters()), strict=True)
    gap, whole = torch.tensor([[(ours - exact).norm(), exact.norm()] for ours, exact in pairs]).norm(dim=0)
    print(f"{name} in {dtype}: {gap / whole:.1%}")
    assert gap < 0.1 * whole


@pytest.mark.parametrize("script", [sft, ppo_script], ids=["command", "script"])
def test_the_sizes_for_which_that_is_not_enough_train_in_fp32_or_not_at_all(script, monkeypatch, refused):
    flags = f"--base_model {save_model('wide', 'gpt_neox', hidden_size=512)} --save_path out"
    refused(script, f"{flags} --dtype bf16", "give --dtype fp32")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    call(script, flags)
    assert recorded("out")["dtype"] == "fp32"
