"""The DPO trainer. Its losses are held to TRL's in test_groups.py, and its policy to the optimum in minimal/."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
from chats import save_chat_model
from launching import assert_same_weights
from support import (
    EOS,
    call,
    close,
    comparisons,
    dpo,
    interrupt_dpo,
    ppo,
    read_rows,
    run,
    series,
    sft,
    snapshot,
    spy,
    write_function,
    write_rows,
)
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def stock_logprobs(model, row):
    """Of the chosen response, and then of the other."""
    encode, found = AutoTokenizer.from_pretrained("base").encode, []
    for index in (row["best"], 1 - row["best"]):
        prompt, response = encode(row["query"]), [*encode(row["responses"][index]), EOS]
        logprobs = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        found.append(logprobs[range(len(response)), response].sum())
    return torch.stack(found)


def all_logprobs(name, rows):
    model = AutoModelForCausalLM.from_pretrained(name).eval() if isinstance(name, str) else name
    return torch.stack([stock_logprobs(model, row) for row in rows])


def items_of(monkeypatch, rows, flags=""):
    write_rows("rows.jsonl", rows)
    calls = spy(monkeypatch, dpo, "load_comparisons")
    call(dpo, f"--label_dataset rows.jsonl --dry_run {flags}")
    return calls[-1][1][0]


def test_the_first_loss_is_log_2_and_the_saved_model_prefers_the_chosen_in_stock_use(family, held_out):
    result = run(dpo, f"--base_model {family} --epochs 2 --save_path out")
    assert result.metrics[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-6)
    before, after = (all_logprobs(name, held_out) for name in (family, "out"))
    scores, last = 0.1 * (after - before), result.metrics[-1]
    close([last[f"test/{side}_logprob"] for side in ("chosen", "rejected")], after.mean(0), 1e-3)
    close([last[f"test/{side}_score"] for side in ("chosen", "rejected")], scores.mean(0), 1e-3)
    close(last["test/loss"], -(scores[:, 0] - scores[:, 1]).sigmoid().log().mean(), 1e-3)
    assert last["test/accuracy"] == (scores[:, 0] > scores[:, 1]).double().mean() > 0.8


@pytest.mark.parametrize(
    "flags", ["--dtype bf16", "--dtype fp16 --lora_rank 2", "--lora_rank 2 --lora_train_rest --gradient_checkpointing"]
)
def test_half_precision_and_adapters_start_at_log_2_and_save_what_they_learnt(held_out, flags):
    result = run(dpo, f"{flags} --save_path out")
    assert result.metrics[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert result.metrics[-1]["test/loss"] < math.log(2)
    close(result.metrics[-1]["test/chosen_logprob"], all_logprobs("out", held_out)[:, 0].mean(), 0.01)


def test_an_adapter_opens_in_peft_and_equals_the_merged_model(held_out):
    call(dpo, "--lora_rank 2 --lora_lr 0.05 --lora_targets c_fc --save_path out")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("out/adapter")
    assert {name.split(".")[-4] for name, _ in adapted.named_parameters() if "lora_" in name} == {"c_fc"}
    close(all_logprobs(adapted, held_out), all_logprobs("out", held_out), 1e-3)


def test_the_loss_of_three_responses_is_the_reward_models_with_smoothing():
    ratios, chance = (
        torch.tensor([1.0, 2, -1]),
        [math.exp(it / 10) / sum(map(math.exp, (0.1, 0.2, -0.1))) for it in (1, 2, -1)],
    )
    smooth = -0.8 * math.log(chance[0]) - 0.1 * math.log(chance[1] * chance[2])
    close(dpo.dpo_loss(ratios, torch.ones(3), dpo.Args(label_smoothing=0.2)), smooth)
    close(dpo.dpo_loss(ratios, torch.tensor([1, 4, 2]), dpo.Args(loss="ipo")), (4.5**2 + 3.5**2) / 2)


def test_one_model_trains_on_every_comparison_and_the_reference_is_measured_once(monkeypatch):
    models, passes = spy(monkeypatch, dpo, "load_model"), spy(monkeypatch, dpo, "response_logprobs")
    run(dpo, "--epochs 2 --local_batch_size 8 --print_sample_output_freq 0")
    assert len(models) == 1 and [rows[0].requires_grad for _, rows in passes] == [False] * 4 + [True] * 6
    assert len({id(item) for (_, items, *_), _ in passes[4:7] for item in items}) == 20


def test_micro_batches_and_checkpointing_leave_the_losses_unchanged():
    plain, lean = (
        run(dpo, f"--eps 1e-3 {it}") for it in ("", "--gradient_accumulation_steps 2 --gradient_checkpointing")
    )
    close(series(lean, "train/loss"), series(plain, "train/loss"))


def test_a_conversation_has_its_templates_ids_up_to_one_end_and_loses_its_oldest_turns(monkeypatch):
    save_chat_model(folder="chat")
    roles = ("system", "user", "assistant", "user")
    turns = [{"role": role, "content": f"the film {n} " * 3} for n, role in enumerate(roles)]
    row, tokenizer = (
        {"query": "", "messages": turns, "responses": [" bad", " good"], "best": 1},
        AutoTokenizer.from_pretrained("chat"),
    )
    (whole,), (cut,) = (
        items_of(monkeypatch, [row], f"--base_model chat {it}") for it in ("", "--task.query_length 55")
    )
    for item, kept in ((whole, turns), (cut, [turns[0], turns[3]])):
        assert item.prompt == tokenizer.apply_chat_template(kept, add_generation_prompt=True).input_ids
    stock = tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": "good"}]).input_ids
    assert (
        whole.prompt + whole.responses[0]
        == stock[: len(stock) - stock[::-1].index(tokenizer.convert_tokens_to_ids("<stop>"))]
    )


def test_ppo_goes_on_from_its_chat_model_and_reads_the_same_ids(rollouts, capsys):
    save_chat_model(folder="chat")
    call(dpo, "--base_model chat --save_path out")
    write_rows("rows.jsonl", [{"query": "the <stop>"}])
    reward = write_function("return [0] * 16")
    for name in ("chat", "out"):
        run(
            ppo,
            f"--base_model {name} --task.query_dataset rows.jsonl --critic.separate {reward}",
        )
    assert torch.equal(rollouts()[0].prompts, rollouts()[-1].prompts) and "BOS" not in capsys.readouterr().err


def test_text_stays_text_an_empty_query_starts_a_document_and_a_cut_response_has_no_end(monkeypatch, capsys):
    row = {"prompt": "", "chosen": "the", "rejected": "<|endoftext|>"}
    (item,) = items_of(monkeypatch, [row], "--task.response_length 3")
    assert item.prompt == [EOS] and item.responses[0][1:] == [EOS]
    assert len(item.responses[1]) == 3 and EOS not in item.responses[1]
    assert "1 train, 0 held out, 1 cut" in capsys.readouterr().out


def test_2019s_labels_are_read_as_their_text(monkeypatch, gpt2):
    ids = {
        name: [*gpt2.encode(text), 50259]
        for name, text in {"query": "the", "sample0": " cast", "sample1": " film"}.items()
    }
    text = {"query": "the", "responses": [" cast", " film"], "best": "1"}
    assert items_of(monkeypatch, [ids | {"best": 1}]) == items_of(monkeypatch, [text])


def test_a_hub_set_brings_its_rows(local_hub, capsys):
    local_hub(comparisons(10))
    call(dpo, "--label_dataset someone/pairs-v1.0 --dry_run")
    assert "9 train, 1 held out" in capsys.readouterr().out


@pytest.fixture
def stopped_run(monkeypatch):
    def start(flags=""):
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
            interrupt_dpo(patch, dpo)
            call(dpo, flags := f"--epochs 2 --checkpoint_every 3 --save_path parts {flags}")
        return flags

    return start


@pytest.mark.parametrize("flags", ["--dropout 0.1", "--lora_rank 2 --dtype fp16"])
def test_a_resumed_run_ends_as_an_unbroken_one_and_is_then_known_to_have_finished(stopped_run, capsys, flags):
    flags = stopped_run(flags)
    call(dpo, f"{flags} --resume")
    (folder,) = Path("runs").iterdir()
    assert read_rows(folder / "metrics.jsonl") == run(dpo, f"{flags} --save_path whole").rows
    assert_same_weights("parts", "whole")
    before = snapshot()
    call(dpo, f"{flags} --resume")
    assert "has finished" in capsys.readouterr().out and snapshot() == before and not Path("parts.checkpoints").exists()
    assert any(folder.glob("events.*")) and json.loads((folder / "args.json").read_text())["format_version"] == 2


def test_a_checkpoint_is_neither_lost_nor_misused(stopped_run, refused):
    flags = stopped_run()
    refused(dpo, flags, "is unfinished")
    refused(dpo, f"{flags} --resume --beta 1", "pass --allow_changes")
    refused(dpo, f"{flags} --resume --allow_changes --label_dataset more", "another --label_dataset")
    Path("parts.checkpoints/step_000000003/optimizer.bin").write_bytes(b"")
    refused(dpo, f"{flags} --resume", "is not as DPO saved it")


def test_only_its_own_model_is_replaced_and_only_on_request(refused):
    call(dpo, "--save_path out")
    refused(dpo, "--save_path out --seed 2", "already exists")
    refused(sft, "--save_path out --overwrite", "not as this trainer saved it")
    refused(dpo, "--save_path out --base_model out --overwrite", "would replace --base_model")
    call(dpo, "--save_path out --seed 2 --overwrite")
    assert json.loads(Path("out/training.json").read_text())["seed"] == 2 and not Path("out.checkpoints").exists()
    shutil.copy("more/queries.jsonl", "out")
    refused(dpo, "--save_path out --overwrite", "is not as DPO saved it")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label_dataset absent.jsonl", "cannot read absent.jsonl"),
        ("--label_dataset more/queries.jsonl", "line 1 (a text is not in ['query', 'reference'])"),
        ("--eval_dataset odd.jsonl", "odd.jsonl line 1 (`best` is 2"),
        ("--base_model models/absent", "cannot open the model"),
        ("--task.response_length 200", "at most 126"),
        ("--beta 0", "above 0"),
        ("--loss ipo --label_smoothing 0.1", "needs --loss dpo"),
        ("--lora_alpha 2", "needs a --lora_rank"),
        ("--zero_stage 3", "deepspeed.yaml"),
        ("--gradient_accumulation_steps 3", "that it divides"),
        ("--save_path odd.jsonl/model", "cannot write"),
    ],
)
def test_bad_input_is_refused(refused, flags, message):
    write_rows("odd.jsonl", [{"query": "a", "responses": ["b", "c"], "best": 2}])
    refused(dpo, flags, message)


def test_the_file_is_short():
    assert Path(dpo.__file__).read_text(encoding="utf-8").count("\n") <= 650
