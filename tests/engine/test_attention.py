"""Attention: its gradient is true, and it uses no back end that is known to be faulty."""

import pytest
import torch
from support import (
    call,
    command_line,
    gradient,
    open_model,
    record_gradients,
    report,
    save_model,
    sft,
    write_rows,
)
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import AutoModel, AutoModelForCausalLM
from watching import TRAINERS

from lm_human_preference_details.engine.packing import hidden_states
from lm_human_preference_details.engine.pretrained import open_base
from lm_human_preference_details.methods.sft import load_demonstrations
from lm_human_preference_details.settings.errors import InputError
from lm_human_preference_details.settings.records import Conventions

TEXTS = [
    "The rain had not stopped since noon, and the harbour lights came on early.",
    "She read the letter twice before she put it back in the drawer with the others.",
    "Nobody in the village could remember when the bridge had last been painted.",
    "If the train is late again, we will miss the start of the second act.",
]


def error(actual, exact):
    return (actual - exact).norm() / exact.norm()


def first_sft_step(name, flags, monkeypatch):
    """Its gradient, and a function that gives stock transformers' for the same rows, unfused and in any dtype."""
    write_rows("rows.jsonl", [{"query": text[:3], "response": text[3:]} for text in TEXTS])
    flags = f"--base_model {name} --dataset rows.jsonl --local_batch_size 4 --save_path= {flags}"
    steps, args = record_gradients(monkeypatch), sft.parse_args(command_line(sft, flags))
    call(sft, flags)
    batch, _ = load_demonstrations(open_base(args, Conventions(), stops=True), len(TEXTS), args)

    def stock_gradient(dtype):
        stock = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager")
        rows = (torch.tensor(row.ids) for row in batch)
        losses = [-stock(row[None]).logits[0, :-1].log_softmax(-1).gather(1, row[1:, None]) for row in rows]
        torch.cat(losses).mean().backward()
        return gradient(stock.parameters())

    return steps[0], stock_gradient


def test_an_sft_step_of_pythia_14m_has_the_fp64_gradient(monkeypatch):
    try:
        open_model("EleutherAI/pythia-14m")
    except InputError as failure:
        pytest.skip(str(failure))
    ours, stock = first_sft_step("EleutherAI/pythia-14m", "", monkeypatch)
    assert error(ours, stock("float64")) < 0.01


def save_with_large_logits(family, **settings):
    """As in Pythia, large biases lie where positions turn nothing, and the scale is no power of two."""
    name = save_model(family, family, hidden_size=64, **settings)
    model = AutoModelForCausalLM.from_pretrained(name)
    for path, bias in model.named_parameters():
        if path.endswith(("q_proj.bias", "k_proj.bias")):
            bias.data.view(2, 32)[:, 16:] = 100
        if path.endswith("query_key_value.bias"):
            bias.data.view(2, 3, 32)[:, :2, 16:] = 100
    model.save_pretrained(name)
    return name


@pytest.mark.parametrize(
    ("family", "flags"), [("gpt_neox", ""), ("gpt_neox", "--gradient_checkpointing"), ("phi", "")], ids=str
)
def test_with_large_logits_the_gradient_is_as_true_as_unfused_attentions(family, flags, monkeypatch):
    name = save_with_large_logits(family, intermediate_size=64)
    ours, stock = first_sft_step(name, flags, monkeypatch)
    assert error(ours, stock("float64")) < 2 * error(stock("float32"), stock("float64"))


def test_the_packed_path_has_that_gradient_too():
    name, ids = save_with_large_logits("gpt_neox"), torch.randint(300, (3, 12))
    trunks = [
        AutoModel.from_pretrained(name, dtype=f"float{bits}", attn_implementation="eager") for bits in (32, 32, 64)
    ]
    hidden_states(trunks[0], ids, torch.full((3, 1), 11))[..., 0].sum().backward()
    for trunk in trunks[1:]:
        trunk(ids).last_hidden_state[:, -1, 0].sum().backward()
    ours, unfused, exact = (gradient(trunk.parameters()) for trunk in trunks)
    assert error(ours, exact) < 2 * error(unfused, exact)


@pytest.mark.parametrize("script", [*TRAINERS, report], ids=lambda script: script.name)
def test_cudnn_attention_is_off_while_weights_are_in_use_and_only_then(script):
    torch.backends.cuda.enable_cudnn_sdp(True)
    seen = set()
    with register_module_forward_pre_hook(lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled())):
        call(script)
    assert (seen, torch.backends.cuda.cudnn_sdp_enabled()) == ({False}, True)
