"""The DPO trainer. Its losses are held to TRL's in test_groups.py, and its policy to the optimum in test_optimum.py."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
from chats import SYSTEM, save_chat_model, stock_ids, stock_logprobs, turns, write_talks
from episodes import record_loads
from launching import assert_same_rows, assert_same_weights
from support import (
    CHAT,
    EOS,
    call,
    close,
    command_line,
    comparisons,
    dpo,
    load_lm,
    ppo,
    read_rows,
    run,
    series,
    sft,
    snapshot,
    spy,
    stopped,
    write_function,
    write_rows,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_human_preference_details.engine.pretrained import open_base
from lm_human_preference_details.engine.run import Run
from lm_human_preference_details.methods import dpo as method
from lm_human_preference_details.methods.dpo import dpo_loss, load_choices
from lm_human_preference_details.settings.records import FORMAT_VERSION, Conventions

COSTS = "time/", "speed/", "memory/"
THINKING = "<think>\nthe plot\n</think>\n\nvery good"


def pair_logprobs(model, row):
    """Of the chosen response, and then of the other."""
    encode, found = AutoTokenizer.from_pretrained("base").encode, []
    for index in (row["best"], 1 - row["best"]):
        prompt, response = encode(row["query"]), [*encode(row["responses"][index]), EOS]
        found.append(stock_logprobs(model, prompt, response).sum())
    return torch.stack(found)


def all_logprobs(name, rows):
    model = AutoModelForCausalLM.from_pretrained(name).eval() if isinstance(name, str) else name
    return torch.stack([pair_logprobs(model, row) for row in rows])


def items_of(rows, flags=""):
    """Those that a run would train on."""
    write_rows("rows.jsonl", rows)
    args = dpo.parse_args(command_line(dpo, f"--label_dataset rows.jsonl {flags}"))
    return list(load_choices(open_base(args, Conventions(), stops=True), args)[0])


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
    ratios = torch.tensor([1.0, 2, -1])
    chance = [math.exp(it / 10) / sum(map(math.exp, (0.1, 0.2, -0.1))) for it in (1, 2, -1)]
    smooth = -0.8 * math.log(chance[0]) - 0.1 * math.log(chance[1] * chance[2])
    close(dpo_loss(ratios, torch.ones(3), beta=0.1, smoothing=0.2), smooth)
    close(dpo_loss(ratios, torch.tensor([1, 4, 2]), beta=0.1, loss="ipo"), (4.5**2 + 3.5**2) / 2)


def test_one_model_trains_on_every_comparison_and_the_reference_is_measured_once(monkeypatch):
    loaded, passes = record_loads(monkeypatch), spy(monkeypatch, method, "response_logprobs")
    run(dpo, "--epochs 2 --local_batch_size 8 --print_sample_output_freq 0 --no_keep_best")
    assert loaded() == ["base"]
    assert [rows[0].requires_grad for _, rows in passes] == [False] * 4 + [True] * 6 + [False]  # the last check
    assert len({repr(item) for (_, items), _ in passes[4:7] for item in items}) == 20


def test_micro_batches_and_checkpointing_leave_the_losses_unchanged():
    plain, lean = (
        run(dpo, f"--eps 1e-3 {it}") for it in ("", "--gradient_accumulation_steps 2 --gradient_checkpointing")
    )
    close(series(lean, "train/loss"), series(plain, "train/loss"))


def test_a_conversation_has_its_templates_ids_up_to_one_end_and_loses_its_oldest_turns():
    tokenizer, roles = save_chat_model(), ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": f"the film {n} " * 3} for n, role in enumerate(roles)]
    row = {"query": "", "messages": messages, "responses": [" bad", " good"], "best": 1}
    (whole,), (cut,) = items_of([row]), items_of([row], "--task.query_length 55")
    assert whole.prompt == stock_ids(tokenizer, messages)
    assert cut.prompt == stock_ids(tokenizer, [messages[0], messages[3]])
    assert whole.prompt + whole.responses[0] + tokenizer.encode("\n") == stock_ids(tokenizer, messages, "good")
    assert whole.responses[0][-1] == tokenizer.convert_tokens_to_ids("<stop>")


def test_a_conversation_past_the_models_limit_loses_no_more_turns_than_it_must():
    tokenizer, talk = save_chat_model(max_position_embeddings=128), turns(*(f"the film {n}" for n in range(21)))
    (item,) = items_of([{"query": "", "messages": [SYSTEM, *talk], "responses": [" good", " bad"], "best": 0}])
    prompts = [stock_ids(tokenizer, [SYSTEM, *talk[start:]]) for start in range(0, 21, 2)]
    fitting = [prompt for prompt in prompts if len(prompt) + max(map(len, item.responses)) <= 128]
    assert 1 < len(fitting) < len(prompts)
    assert item.prompt == fitting[0]


@pytest.mark.parametrize("kind", ["qwen3.5", "r1", "doubling"])
def test_a_response_goes_on_from_a_thinking_templates_cue(kind):
    tokenizer = save_chat_model(kind)
    asked = write_talks(response=THINKING)
    sample = run(dpo, "--label_dataset talks --lr 0").samples[0]
    assert sample["responses"] == ["the plot\n</think>\n\nvery good<stop>", "\n</think>\n\nbad<stop>"]
    lm, prompt = load_lm(), stock_ids(tokenizer, asked["messages"])
    expected = [stock_logprobs(lm, prompt, tokenizer.encode(text)).sum() for text in sample["responses"]]
    close([sample["chosen_logprob"], sample["rejected_logprob"]], expected)


def test_a_response_loses_its_reasoning_where_thinking_is_switched_off():
    tokenizer = save_chat_model("qwen3.5")
    row = {"query": "the film", "responses": [THINKING, " bad"], "best": 0}
    (item,) = items_of([row], '--task.chat_template_kwargs {"enable_thinking":false}')
    assert item.prompt == stock_ids(tokenizer, turns("the film"), enable_thinking=False)
    assert tokenizer.decode(item.responses) == ["very good<stop>", "bad<stop>"]


def test_text_that_spells_a_special_token_stays_text_in_a_chat_unless_it_is_trusted(capsys):
    tokenizer, messages = save_chat_model(), turns("the <answer> film")
    row = {"query": "the <answer> film", "responses": [" is <answer> good", " is <stop> bad"], "best": 0}
    stop = tokenizer.convert_tokens_to_ids("<stop>")
    (plain,), (trusted,) = items_of([row]), items_of([row], "--task.trust_special_tokens")
    assert trusted.prompt == stock_ids(tokenizer, messages)
    assert trusted.responses[0] == tokenizer.encode("is <answer> good<stop>")
    assert tokenizer.decode([plain.prompt, *plain.responses]) == tokenizer.decode([trusted.prompt, *trusted.responses])
    assert (plain.prompt, plain.responses[0]) == (trusted.prompt, trusted.responses[0])
    assert plain.responses[1].index(stop) == len(plain.responses[1]) - 1
    call(dpo, "--label_dataset rows.jsonl --dry_run")
    assert "rows.jsonl line 1 spells the special token <stop>" in capsys.readouterr().err


def test_a_turn_that_its_template_leaves_open_gains_an_end():
    Path("base/chat_template.jinja").write_text(CHAT)
    tokenizer = AutoTokenizer.from_pretrained("base")
    (item,) = items_of([{"query": "the film", "responses": [" good", " bad"], "best": 0}])
    assert item.prompt + item.responses[0] == [*stock_ids(tokenizer, turns("the film"), "good"), EOS]


def test_ppo_goes_on_from_its_chat_model_and_reads_the_same_ids(rollouts, capsys):
    save_chat_model(folder="chat")
    call(dpo, "--base_model chat --save_path out")
    write_rows("rows.jsonl", [{"query": "the <stop>"}])
    reward = write_function("return [0] * 16")
    for name in ("chat", "out"):
        run(ppo, f"--base_model {name} --task.query_dataset rows.jsonl --critic.separate {reward}")
    assert torch.equal(rollouts()[0].prompts, rollouts()[-1].prompts) and "BOS" not in capsys.readouterr().err


def test_text_stays_text_an_empty_query_starts_a_document_and_a_cut_response_has_no_end(capsys):
    row = {"prompt": "", "chosen": "the", "rejected": "<|endoftext|>"}
    (item,) = items_of([row], "--task.response_length 3")
    assert item.prompt == [EOS] and item.responses[0][1:] == [EOS]
    assert len(item.responses[1]) == 3 and EOS not in item.responses[1]
    printed = capsys.readouterr().out
    assert "1 train, 0 held out" in printed
    assert "1 row(s) were cut: rows.jsonl line 1" in printed


def test_2019s_labels_are_read_as_their_text(gpt2):
    ids = {
        name: [*gpt2.encode(text), 50259]
        for name, text in {"query": "the", "sample0": " cast", "sample1": " film"}.items()
    }
    text = {"query": "the", "responses": [" cast", " film"], "best": "1"}
    assert items_of([ids | {"best": 1}]) == items_of([text])


def test_a_hub_set_brings_its_rows(local_hub, capsys):
    local_hub(comparisons(10))
    call(dpo, "--label_dataset someone/pairs-v1.0 --dry_run")
    assert "9 train, 1 held out" in capsys.readouterr().out


@pytest.fixture
def stopped_run(monkeypatch):
    """Ctrl-C stops it at once in its fifth update, two after its checkpoint."""
    reached = Run.reached

    def interrupted(run, step, **extra):
        if step == 5:
            raise KeyboardInterrupt
        reached(run, step, **extra)

    def start(flags=""):
        flags = f"--epochs 2 --checkpoint_every 3 --save_path parts {flags}"
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
            patch.setattr(Run, "reached", interrupted)
            call(dpo, flags)
        return flags

    return start


@pytest.mark.parametrize("flags", ["--dropout 0.1", "--lora_rank 2 --dtype fp16"])
def test_a_resumed_run_ends_as_an_unbroken_one_and_is_then_known_to_have_finished(stopped_run, capsys, flags):
    flags = stopped_run(f"{flags} --eps 1e-4")  # or Adam makes whole steps of a GPU's noise in the keys' bias
    call(dpo, f"{flags} --resume")
    (folder,) = Path("runs").iterdir()
    rows = read_rows(folder / "metrics.jsonl")
    metrics = [{name: row[name] for name in row if not name.startswith(COSTS)} for row in rows]
    assert_same_rows(metrics, run(dpo, f"{flags} --save_path whole").metrics)
    assert_same_weights("parts", "whole")
    before = snapshot()
    call(dpo, f"{flags} --resume")
    assert "has finished" in capsys.readouterr().out
    assert snapshot() == before
    assert not Path("parts.checkpoints").exists()
    assert any(folder.glob("events.*"))
    assert json.loads((folder / "args.json").read_text())["format_version"] == FORMAT_VERSION


def test_a_checkpoint_is_neither_lost_nor_misused(stopped_run, refused):
    flags = stopped_run()
    refused(dpo, flags, "is the checkpoint of an unfinished run")
    refused(dpo, f"{flags} --resume --beta 1", "pass --allow_changes")
    refused(dpo, f"{flags} --resume --allow_changes --label_dataset more", "--label_dataset holds other contents")
    Path("parts.checkpoints/step_000000003/optimizer.safetensors").write_bytes(b"")
    refused(dpo, f"{flags} --resume", "is cut off or damaged")


def test_a_damaged_record_of_the_reference_stops_a_resumed_run(stopped_run, capsys):
    flags, reference = stopped_run(), Path("parts.checkpoints/attached.jsonl")
    write_rows(reference, read_rows(reference)[1:])
    status, message = stopped(dpo, f"{flags} --resume", capsys)
    assert status == 2
    assert "attached.jsonl is damaged" in message


def test_only_its_own_model_is_replaced_and_only_on_request(refused):
    call(dpo, "--save_path out")
    refused(dpo, "--save_path out --seed 2", "already exists")
    refused(sft, "--save_path out --overwrite", "not as this trainer saved it")
    refused(dpo, "--save_path out --base_model out --overwrite", "would replace --base_model")
    call(dpo, "--save_path out --seed 2 --overwrite")
    assert json.loads(Path("out/training.json").read_text())["seed"] == 2 and not Path("out.checkpoints").exists()
    shutil.copy("more/queries.jsonl", "out")
    refused(dpo, "--save_path out --overwrite", "holds queries.jsonl, which is not as this trainer saved it")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label_dataset absent.jsonl", "there is no file absent.jsonl"),
        ("--label_dataset more/queries.jsonl", "line 1 has an unknown layout, with fields ['query', 'reference']"),
        ("--eval_dataset odd.jsonl", "odd.jsonl line 1 has `best` 2, out of range"),
        ("--base_model models/absent", "there is no model folder models/absent"),
        ("--task.response_length 200", "at most 126"),
        ("--beta 0", "above 0"),
        ("--loss ipo --label_smoothing 0.1", "needs --loss dpo"),
        ("--lora_alpha 2", "give a --lora_rank too"),
        ("--zero_stage 3", "deepspeed.yaml"),
        ("--gradient_accumulation_steps 3", "3 does not divide --local_batch_size 4"),
        ("--save_path odd.jsonl/model", "odd.jsonl is not a folder that you can write to"),
    ],
)
def test_bad_input_is_refused(refused, flags, message):
    write_rows("odd.jsonl", [{"query": "a", "responses": ["b", "c"], "best": 2}])
    refused(dpo, flags, message)
