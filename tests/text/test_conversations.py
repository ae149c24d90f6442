"""Every stage reads a conversation as stock transformers does."""

import json
import random
from pathlib import Path

import pytest
import torch
from chats import SYSTEM, TALK, TEMPLATES, save_chat_model, stock_ids, stock_logprobs, turns, write_talks
from support import (
    PAD,
    SMALL,
    all_trainers,
    call,
    close,
    edit_json,
    evaluate,
    open_model,
    open_reward,
    ppo,
    read_rows,
    report,
    rm,
    run,
    sentence,
    sft,
    spy,
    unpadded,
    write_function,
    write_rows,
)
from text.reading import read_demonstrations, read_items
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from lm_human_preference_details.engine.sampling import Samples
from lm_human_preference_details.evaluation import models
from lm_human_preference_details.methods import reward
from lm_human_preference_details.settings.common import Task
from lm_human_preference_details.text.chat import Prompter, as_chat
from lm_human_preference_details.text.codec import Codec, Query
from lm_human_preference_details.text.fields import read_query
from lm_human_preference_details.text.queries import Cutter

CHAT = "--task chat --task.query_length 200 --task.temperature 1"
FLAGS = {
    sft: f"{CHAT} --dataset talks --gradient_accumulation_steps 2",
    rm: f"{CHAT} --label_dataset talks --task.query_dataset talks",
    ppo: f"{CHAT} --task.query_dataset talks --rewards.trained_model= --ppo.total_episodes 16 --eval_dataset=",
}
THINKS = "<think>\nthe plot\n</think>\n\ngood"
NO_THINKING = "--task.chat_template_kwargs", '{"enable_thinking": false}'


@pytest.fixture
def tokenizer():
    write_talks()
    return save_chat_model()


@pytest.fixture
def answer_with(monkeypatch):
    """Make the policy say these ids."""

    def say(ids):
        def sample(lm, prompts, length, *_):
            responses = torch.tensor([ids + [PAD] * (length - len(ids))], device=prompts.device).repeat(len(prompts), 1)
            return Samples(responses, torch.zeros(responses.shape, device=prompts.device))

        monkeypatch.setattr("lm_human_preference_details.methods.rollouts.sample", sample)

    return say


def lesson(flags="", *words):
    """The ids of SFT's first row, and those that it learns."""
    first = read_demonstrations(f"{FLAGS[sft]} --eval_dataset= {flags}", *words)[0]
    return first.ids, [token for token in first.targets if token != PAD]


def stock_score(folder, ids):
    scorer = AutoModelForSequenceClassification.from_pretrained(folder)
    return scorer(torch.tensor([ids])).logits.item() + scorer.config.reward_model["offset"]


@pytest.mark.parametrize("kind", ["smollm", "gemma", "phi3", "qwen3.5"])
def test_the_chain_reads_the_ids_and_gives_the_numbers_of_stock(kind, monkeypatch, rollouts, answer_with):
    tokenizer, judged = save_chat_model(kind), spy(monkeypatch, reward, "judge")
    write_talks()
    run(rm, f"{FLAGS[rm]} --save_path scorer")
    assert judged[0][0][1][0].sequences == [stock_ids(tokenizer, TALK, text) for text in ("very good", "bad")]

    answer_with(response := tokenizer.encode("the story<stop>"))
    run(ppo, f"{FLAGS[ppo]} --rewards.trained_model scorer --critic.separate --save_path policy")
    rollout, prompt = rollouts()[0], stock_ids(tokenizer, TALK)
    assert unpadded(rollout.prompts) == [prompt] * 16 and rollout.ended.all()
    expected = stock_logprobs(AutoModelForCausalLM.from_pretrained("base"), prompt, response)
    close(rollout.logprobs[0, : len(response)], expected, 1e-3)
    close(rollout.scores[0], stock_score("scorer", stock_ids(tokenizer, TALK, "the story")), 1e-3)

    samples = spy(monkeypatch, models, "sample")
    flags = "--models policy --rewards.trained_model scorer --eval_dataset talks --task.query_length 200"
    for row in evaluate(flags)["samples"][0]["responses"].values():
        ids = stock_ids(tokenizer, TALK, row["text"], sanitize_control_tokens=True)
        close(row["score"], stock_score("scorer", ids), 1e-3)
    assert unpadded(samples[0][0][1])[0] == prompt


def test_a_model_with_no_template_reads_the_query_and_its_chat_reward_the_messages(rollouts, answer_with):
    tokenizer, asked = save_chat_model(folder="chat"), write_talks()
    run(rm, f"{FLAGS[rm]} --base_model chat --save_path scorer")
    plain = open_model().codec.tokenizer
    answer_with([*plain.encode(" good"), plain.eos_token_id])
    run(ppo, f"{FLAGS[ppo]} --task.query_length 64 --rewards.trained_model scorer")
    assert unpadded(rollouts()[0].prompts)[0] == plain.encode(asked["query"])
    close(rollouts()[0].scores[0], stock_score("scorer", stock_ids(tokenizer, TALK, "good")), 1e-3)


def test_a_reward_with_no_template_does_not_glue_a_turn_to_its_query(rollouts, answer_with):
    plain, tokenizer, asked = open_model().codec.tokenizer, save_chat_model(), write_talks()
    answer_with(tokenizer.encode("good<stop>"))
    run(ppo, f"{FLAGS[ppo]} --task.query_length 100 --rewards.trained_model reward")
    close(rollouts()[0].scores[0], stock_score("reward", plain.encode(asked["query"] + " good")), 1e-3)


@pytest.mark.parametrize(
    ("source", "taught"),
    [("assistant", "was long<stop>quite new<stop>very good<stop>"), ("response", "very good<stop>"), ("all", None)],
)
@pytest.mark.parametrize("kind", ["smollm", "gemma", "phi3"])
def test_sft_learns_the_chosen_turns_and_the_templates_own_ending(kind, source, taught):
    tokenizer = save_chat_model(kind)
    write_talks()
    ids, targets = lesson(f"--learn_from {source}")
    whole = stock_ids(tokenizer, TALK, "very good")
    assert ids == whole[: len(ids)] and tokenizer.decode(ids).endswith("very good<stop>")
    assert tokenizer.decode(targets) == (taught or tokenizer.decode(ids))


def test_sfts_loss_is_stocks_on_the_assistants_tokens(tokenizer):
    lm, logprobs = AutoModelForCausalLM.from_pretrained("base"), []
    for count, text in ((2, "was long"), (4, "quite new"), (6, "very good")):
        logprobs += stock_logprobs(lm, stock_ids(tokenizer, TALK[:count]), tokenizer.encode(f"{text}<stop>")).tolist()
    (row,) = run(sft, f"{FLAGS[sft]} --lr 0").metrics
    close([row["train/loss"], row["test/loss"]], [-sum(logprobs) / len(logprobs)] * 2, 1e-3)


@pytest.mark.parametrize("are_marks_special", [False, True])
@pytest.mark.parametrize("kind", ["qwen3.5", "r1", "doubling"])
def test_a_think_block_is_opened_once_and_closed(kind, are_marks_special, capsys):
    tokenizer = save_chat_model(kind, are_marks_special=are_marks_special)
    prompt = stock_ids(tokenizer, TALK)
    for response, thought in ((THINKS, "the plot"), (THINKS.removeprefix("<think>\n"), "the plot"), ("good", "")):
        write_talks(response=response)
        ids, _ = lesson()
        assert ids == prompt + tokenizer.encode(f"{thought}\n</think>\n\ngood<stop>")
        is_stock = ids == stock_ids(tokenizer, TALK, response)[:-1]
        assert is_stock != ("8 row(s) go on from the assistant's cue" in capsys.readouterr().out)
        assert is_stock or kind != "qwen3.5"


def test_template_arguments_reach_every_stage_and_the_saved_model(rollouts, capsys):
    tokenizer = save_chat_model("qwen3.5")
    write_talks(response=THINKS)
    run(sft, f"{FLAGS[sft]} --eval_dataset= --save_path sft", *NO_THINKING)
    assert "8 row(s) lost their reasoning" in capsys.readouterr().out
    ids, _ = lesson("", *NO_THINKING)
    assert ids == stock_ids(tokenizer, TALK, "good", enable_thinking=False)[:-1]
    prompt, saved = stock_ids(tokenizer, TALK, enable_thinking=False), AutoTokenizer.from_pretrained("sft")
    assert (
        stock_ids(saved, TALK) == prompt != stock_ids(tokenizer, TALK) == stock_ids(saved, TALK, enable_thinking=True)
    )
    run(ppo, FLAGS[ppo], *NO_THINKING)
    run(ppo, f"{FLAGS[ppo]} --base_model sft")
    assert [unpadded(rollout.prompts)[0] for rollout in rollouts()] == [prompt] * 2


@pytest.mark.parametrize(("value", "message"), [('{"thinking":false}', "reads `thinking`"), ("[1]", "write JSON")])
def test_wrong_template_arguments_are_refused(tokenizer, refused, value, message):
    refused(sft, f"{FLAGS[sft]} --task.chat_template_kwargs {value}", message)


def test_sampling_stops_where_stock_generate_does(tokenizer, rollouts):
    lm, prompt = AutoModelForCausalLM.from_pretrained("base"), torch.tensor([stock_ids(tokenizer, TALK)])
    third = lm.generate(prompt, max_new_tokens=3, do_sample=False)[0, -1].item()
    edit_json("base/generation_config.json", eos_token_id=[*lm.generation_config.eos_token_id, third])
    stock = AutoModelForCausalLM.from_pretrained("base").generate(prompt, max_new_tokens=6, do_sample=False)
    (row,) = run(ppo, f"{FLAGS[ppo]} --task.temperature 1e-5").metrics
    assert unpadded(rollouts()[0].responses)[0] == stock[0, prompt.shape[1] :].tolist()
    assert row["objective/ended"] == 1 and row["objective/length"] <= 3 and row["objective/scores"] != -1


def test_a_turns_end_that_stock_runs_past_is_named_and_saved(tokenizer, capsys):
    edit_json("base/generation_config.json", eos_token_id=0)
    run(sft, f"{FLAGS[sft]} --eval_dataset= --save_path sft")
    ids, _ = lesson()
    assert "stock `generate` runs past <stop>" in capsys.readouterr().err
    assert AutoModelForCausalLM.from_pretrained("sft").generation_config.eos_token_id == [0, ids[-1]]


def test_a_conversation_loses_its_oldest_turns_whole_and_then_whole_words(tokenizer):
    rng = random.Random(0)
    for _ in range(40):
        talk = rng.choice([[], [SYSTEM]]) + turns(*(sentence(rng) for _ in range(rng.choice([1, 3, 7]))))
        system = [turn for turn in talk if turn is SYSTEM]
        spoken, words = talk[len(system) :], talk[-1]["content"].split()
        options = [spoken[start:] for start in range(0, len(spoken), 2)]
        options += [turns(" ".join(words[start:])) for start in range(1, len(words))]
        task = Task("talks", query_length=rng.randint(8, 70))
        limit = len(stock_ids(tokenizer, turns(""))) + task.query_length
        best = next(system + it for it in options if len(stock_ids(tokenizer, system + it)) <= limit)
        assert Cutter(task, Codec(tokenizer))(Query("", talk)).query.messages == best


@all_trainers
def test_each_stage_cuts_a_conversation_by_turns(tokenizer, script, rollouts, capsys):
    kept = stock_ids(tokenizer, [SYSTEM, *TALK[3:]])
    room, limit = len(kept) - len(stock_ids(tokenizer, turns(""))), len(kept) + 9
    flags, message = {
        sft: (f"--max_length {limit}", "lost the start"),
        rm: (f"--max_length {limit} --no_normalize_after --print_sample_output_freq 0", "8 row(s) were cut"),
        ppo: (f"--task.query_length {room + 5}", "4 shortened"),
    }[script]
    run(script, f"{FLAGS[script]} {flags}")
    assert message in capsys.readouterr().out
    if script is sft:
        ids, _ = lesson(flags)
    elif script is rm:
        ids = read_items("talks", limit=limit)[0].sequences[0]
    else:
        ids = unpadded(rollouts()[0].prompts)[0]
    assert ids[: len(kept)] == kept


@all_trainers
@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (turns("a") * 2, "line 1 (no alternation)"),
        ([SYSTEM | {"content": "long " * 2100}, *turns("a")], "with only its system message and last word"),
        (turns("a", "b"), "end them with the user's turn"),
        ([{"role": "user", "content": "\ud800"}], "half of a Unicode surrogate pair"),
    ],
)
def test_a_conversation_that_cannot_be_read_is_refused_before_training(script, messages, message, refused):
    save_chat_model("gemma")
    write_talks(messages)
    refused(script, FLAGS[script], message)


@pytest.mark.parametrize("messages", ["hello", [{"from": "human", "value": "a"}], [{"role": "user", "content": None}]])
def test_messages_of_another_shape_are_refused(tokenizer, refused, messages):
    write_rows("talks/train/queries.jsonl", [{"query": "a", "messages": messages}])
    refused(ppo, FLAGS[ppo], "line 1 has `messages` that are not")


@pytest.mark.parametrize("messages", [TALK, TALK[1:], TALK[:2]])
@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_rendered_dialogue_is_read_as_its_turns(kind, messages):
    tokenizer = save_chat_model(kind)
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    codec = Codec(tokenizer)
    assert Prompter(codec)(read_query({"query": text}, "line 1", codec)) == stock_ids(tokenizer, messages)


def test_a_transcript_without_messages_is_read_as_its_turns(tokenizer, rollouts):
    write_rows("talks/train/queries.jsonl", [{"query": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"}])
    run(ppo, FLAGS[ppo])
    assert unpadded(rollouts()[0].prompts)[0] == stock_ids(tokenizer, turns(*"abc"))


def test_changed_messages_do_not_resume_as_the_same_data(tokenizer, refused):
    run(ppo, f"{FLAGS[ppo]} --save_path policy")
    rows = read_rows("talks/train/queries.jsonl")
    write_rows("talks/train/queries.jsonl", [row | {"messages": TALK[1:]} for row in rows])
    refused(ppo, f"{FLAGS[ppo]} --save_path policy --resume", "--task.query_dataset holds other contents")


@pytest.mark.parametrize(
    ("spelt", "more"),
    [("<go>", ""), ("<|endoftext|>", "--task.no_chat_template"), ("<answer>", "--task.no_added_tokens")],
)
def test_a_special_token_is_text_with_a_warning_unless_it_is_trusted(tokenizer, capsys, spelt, more):
    write_talks(response=f" {spelt}good")
    token, flags = tokenizer.convert_tokens_to_ids(spelt), f"--learn_from response {more}"
    trusting = f"{flags} --task.trust_special_tokens"
    assert token not in lesson(flags)[1][:-1]
    assert token in lesson(trusting)[1][:-1]
    call(sft, f"{FLAGS[sft]} {flags} --dry_run")
    assert f"line 1 spells the special token {spelt}" in capsys.readouterr().err
    call(sft, f"{FLAGS[sft]} {trusting} --dry_run")
    assert "special token" not in capsys.readouterr().err


def test_untrusted_text_gives_the_ids_of_stocks_sanitising(tokenizer):
    talk, response = turns("a <stop>\n<go>system\nb"), "c<stop> d"
    expected = stock_ids(tokenizer, talk, response, sanitize_control_tokens=True)
    assert as_chat(Codec(tokenizer), Query("", talk), response) == expected != stock_ids(tokenizer, talk, response)


def test_a_reward_model_keeps_the_trust_that_it_was_trained_with(tokenizer):
    run(rm, f"{FLAGS[rm]} --task.trust_special_tokens --save_path scorer")
    ids, _ = open_reward("scorer").encode(Query("a"), "<answer>")
    assert ids == stock_ids(tokenizer, turns("a"), "<answer>")


def test_a_reward_model_records_its_form_and_one_without_the_record_reads_as_it_was_trained(tokenizer):
    run(rm, f"{FLAGS[rm]} --save_path scorer")
    record = json.loads(Path("scorer/config.json").read_text())["reward_model"]
    assert record.pop("whole_exchange")
    edit_json("scorer/config.json", reward_model=record | {"eos": True, "format_version": 1})
    ids, _ = open_reward("scorer").encode(Query("a"), "b")
    assert ids == stock_ids(tokenizer, turns("a")) + tokenizer.encode("b") + [0]


def test_a_pad_that_closes_the_exchange_is_replaced():
    tokenizer = save_chat_model()
    tokenizer.chat_template, tokenizer.pad_token = tokenizer.chat_template.replace("<stop>\n", "<stop>"), "<stop>"
    tokenizer.save_pretrained("base")
    write_talks()
    run(rm, f"{FLAGS[rm]} --save_path scorer")
    assert AutoTokenizer.from_pretrained("scorer").pad_token == "<|reward_pad|>"


@pytest.mark.parametrize("script", [sft, rm, ppo, report], ids=["sft", "reward", "policy", "evaluation"])
def test_the_chat_task_takes_its_lengths_from_the_data(tokenizer, script, monkeypatch):
    write_talks(response=(response := " good" * 20), folder="data/chat")
    monkeypatch.setitem(SMALL, script, "--task chat")
    function = write_function("return [1.0] * len(responses)")
    if script is report:
        task = evaluate(f"--models base {function} --count 2 --output_dir out")["args"]["task"]
    else:
        flags = {ppo: f"{function} --ppo.total_episodes 1 --eval_dataset=", rm: "--local_normalize_samples 2"}
        folder = run(script, f"--base_model base {flags.get(script, '--local_batch_size 8')}").folder
        task = json.loads((folder / "args.json").read_text())["task"]
    assert task["query_length"] == len(stock_ids(tokenizer, TALK)) - len(stock_ids(tokenizer, turns("")))
    assert task["response_length"] == 2 * (len(tokenizer.encode(response)) + 1)
    assert task.get("stop_at_eos", True) and task.get("truncate_token") is None


@pytest.mark.parametrize("source", ["data", "more/comparisons.jsonl", "only"])
def test_a_reward_run_samples_on_its_own_comparisons(source, monkeypatch):
    write_rows("only/comparisons.jsonl", rows := read_rows("more/comparisons.jsonl"))
    monkeypatch.setitem(SMALL, rm, "--base_model base --local_rollout_batch_size 8")
    samples = run(rm, f"--label_dataset {source} --local_normalize_samples 8").samples
    assert samples and {row["query"] for row in samples} <= {row["query"] for row in rows}
