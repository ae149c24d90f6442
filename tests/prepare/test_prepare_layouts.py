"""prepare_data.py tells what the columns mean, and asks where it cannot."""

import random
from pathlib import Path

import pytest
from support import CHAT, EOS, convert, open_model, queries_of, rm, run, sft, skipped, write_rows
from text.reading import read_items

from lm_human_preference_details import prepare_data

Q, GOOD, BAD = "What is red?", "It is a colour.", "It is a fish."
HISTORY = ["Hello.", "Hi!"]
TRANSCRIPT = f"\n\nHuman: Hello.\n\nAssistant: Hi!\n\nHuman: {Q}\n\nAssistant:"


def chat(*texts, first=0, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[n % 2], text), strict=True)) for n, text in enumerate(texts, first)]


def sharegpt(*texts, first=0):
    return chat(*texts, first=first, keys=("from", "value"), roles=("human", "gpt"))


def pair(form, **fields):
    return fields | {"chosen": form(GOOD), "rejected": form(BAD)}


def rendered(form, *turns):
    return pair(lambda text: "".join(form.format(**turn) for turn in chat(*turns, text)))


def in_messages(*turns):
    return {
        "ChatML": rendered("<|im_start|>{role}\n{content}<|im_end|>\n", *turns),
        "Llama 3": rendered("<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|>", *turns),
        "Phi-3": rendered("<|{role}|>\n{content}<|end|>\n", *turns),
        "messages, prompt apart": pair(lambda text: chat(text, first=1), prompt=chat(*turns)),
        "messages, prompt inside": pair(lambda text: chat(*turns, text)),
        "messages, prompt in both": pair(lambda text: chat(*turns, text), prompt=chat(*turns)),
        "messages, last turn apart too": pair(lambda text: chat(*turns, text), prompt=Q),
        "ShareGPT": pair(lambda text: sharegpt(text, first=1)[0], conversations=sharegpt(*turns)),
        "content in parts": pair(lambda text: chat(*turns, [{"type": "text", "text": text}])),
        "arena": {"conversation_a": chat(*turns, GOOD), "conversation_b": chat(*turns, BAD), "winner": "model_a"},
    }


ONE_TURN = in_messages(Q) | {
    "text": pair(str, prompt=Q),
    "text with its space": pair(" {}".format, prompt=Q),
    "space on the prompt": pair(str, Question=f"{Q} "),
    "prompt repeated": pair(f"{Q} {{}}".format, prompt=Q),
    "prompt inside": pair(f"{Q} {{}}".format),
    "instruction": pair(str, instruction=Q, input="", system=""),
    "our own": {"query": Q, "responses": [f" {GOOD}", f" {BAD}"], "best": 0},
}
DIALOGUE = in_messages(*HISTORY, Q) | {
    "whole dialogues": pair(f"{TRANSCRIPT} {{}}".format),
    "whole, with the prompt too": pair(f"{TRANSCRIPT} {{}}".format, prompt=TRANSCRIPT),
    "prompt with its cue": pair(" {}".format, prompt=TRANSCRIPT),
    "prompt without its cue": pair(str, prompt=TRANSCRIPT.removesuffix("Assistant:").strip()),
    "cue in the answers": pair("Assistant: {}".format, prompt=TRANSCRIPT.removesuffix("Assistant:")),
    "history": pair(str, instruction=Q, history=[HISTORY]),
}


@pytest.mark.parametrize(("rows", "query"), [(ONE_TURN, Q), (DIALOGUE, TRANSCRIPT)], ids=["one turn", "dialogue"])
def test_one_pair_gives_the_same_ids_in_every_layout(rows, query):
    model = open_model()
    tokenizer = model.codec.tokenizer
    expected = [tokenizer.encode(query) + tokenizer.encode(f" {text}") for text in (GOOD, BAD)]
    for name, row in rows.items():
        convert([row])
        (item,) = read_items("out", model, limit=999)
        assert (item.sequences, item.label) == (expected, 0), name


def test_a_single_turn_as_a_transcript_equals_a_whole_dialogue():
    whole = pair(f"\n\nHuman: {Q}\n\nAssistant: {{}}".format)
    assert convert([ONE_TURN["ShareGPT"]], "--test_fraction 0 --transcript") == convert([whole])


@pytest.mark.parametrize(("rows", "turns"), [(ONE_TURN, [Q]), (DIALOGUE, [*HISTORY, Q])], ids=["one turn", "dialogue"])
def test_a_chat_model_gets_the_ids_of_its_own_template_from_every_layout(rows, turns):
    Path("base/chat_template.jinja").write_text(CHAT)
    model = open_model()
    tokenizer = model.codec.tokenizer
    for name, row in rows.items():
        convert([row])
        (item,) = read_items("out", model)
        assert item.sequences == [tokenizer.apply_chat_template(chat(*turns, it)).input_ids for it in (GOOD, BAD)], name


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"system": "Be brief.", "messages": chat(Q, GOOD)}, [{"role": "system", "content": "Be brief."}, *chat(Q)]),
        ({"messages": chat(" a\n\nHuman: b ", "c", Q, GOOD)}, chat(" a\n\nHuman: b ", "c", Q)),
        ({"text": f"\n\nHuman: a\n\nHuman: b\n\nAssistant: {GOOD}"}, chat("a\n\nb")),
        ({"text": f"### Human: a### Assistant: b### Human: c### Assistant: {GOOD}"}, chat(*"abc")),
        ({"text": f"User: a\nAssistant: b\nUser: c\nAssistant: {GOOD}"}, chat(*"abc")),
        ({"messages": chat("User: a\nAssistant: b\nUser: c", GOOD)}, chat("User: a\nAssistant: b\nUser: c")),
        ({"messages": chat(Q, GOOD), "rating": 1}, chat(Q)),
        ({"prompt": Q, "response": GOOD}, None),
    ],
)
def test_every_file_keeps_the_turns_of_a_conversation(row, messages):
    assert [line.get("messages") for rows in convert([row]).values() for line in rows] == [messages] * 2


def without_messages(files):
    return {
        name: [{key: row[key] for key in row.keys() - {"messages"}} for row in rows] for name, rows in files.items()
    }


def test_a_trainer_points_out_a_prompt_that_is_doubled_or_glued(capsys, refused):
    write_rows("in.jsonl", [{"prompt": Q, "completion": f"{Q} {GOOD}"}] * 8)
    run(sft, "--dataset in.jsonl")
    output = capsys.readouterr().out
    assert "8 response(s) repeat their query" in output
    assert "8 response(s) follow their query with no space" in output
    write_rows("in.jsonl", [ONE_TURN["messages, prompt apart"]])
    refused(rm, "--label_dataset in.jsonl", "lmhp-prepare SOURCE --output_dir DIR")


def test_one_answer_that_echoes_its_prompt_is_left_whole():
    rows = [pair(str, prompt=Q), pair(str, prompt="Why?"), pair(str, prompt="It is")]
    assert convert(rows)["train/comparisons"][2]["responses"] == [f" {GOOD}", f" {BAD}"]


def test_verbatim_adds_nothing():
    files = convert([{"prompt": "def f(", "completion": "x):"}], "--test_fraction 0 --verbatim")
    assert files["train/demonstrations"] == [{"query": "def f(", "response": "x):"}]


@pytest.mark.parametrize(
    ("row", "flags", "query"),
    [
        ({"instruction": "Define:", "input": "red", "output": GOOD}, "", "Define:\n\nred"),
        ({"input": Q, "output": GOOD}, "", Q),
        ({"text": Q, "summary": GOOD}, "", Q),
        ({"prompt": Q, "messages": chat(Q, GOOD)}, "", Q),
        ({"conversations": sharegpt(*HISTORY, Q, GOOD)}, "", TRANSCRIPT),
        ({"text": f"{TRANSCRIPT} {GOOD}"}, "", TRANSCRIPT),
        (chat(Q, GOOD), "", Q),
        ({"system": "Be brief.", "messages": chat(Q, GOOD)}, "", f"\n\nSystem: Be brief.\n\nHuman: {Q}\n\nAssistant:"),
        ({"a": [["x", "y"]], "b": Q, "c": GOOD}, "--prompt_column a b --response_column c", f"x\ny\n\n{Q}"),
        ({"prompt": Q, "response": GOOD, "label": "easy"}, "--rating_column=", Q),
    ],
)
def test_demonstrations(row, flags, query):
    asked = {"query": query} | ({"label": "easy"} if "label" in row else {})
    assert without_messages(convert([row, row], f"--test_fraction 0 {flags}")) == {
        "train/demonstrations": [asked | {"response": f" {GOOD}"}] * 2,
        "train/queries": [asked | {"reference": f" {GOOD}"}] * 2,
    }


@pytest.mark.parametrize(
    ("row", "flags"),
    [({"id": 1, "Prompt": Q}, ""), ({"messages": chat(Q)}, ""), ({"ask": Q, "note": "x"}, "--prompt_column ask")],
)
def test_queries(row, flags):
    kept = {name: row[name] for name in row.keys() & {"id", "note"}}
    assert without_messages(convert([row], f"--test_fraction 0 {flags}")) == {"train/queries": [{"query": Q} | kept]}


def wins(files):
    """Such as "z>x y>x", for answers of one letter."""
    rows = [([text.strip() for text in row["responses"]], row["best"]) for row in files["train/comparisons"]]
    return " ".join(f"{texts.pop(best)}>{''.join(texts)}" for texts, best in rows)


LETTERED = {"prompt": Q, "Response A": "x", "Response B": "y"}
NUMBERED = {"prompt": Q, "answer_1": "x", "answer_2": "y", "answer_3": "z"}
LISTED = {"prompt": Q, "responses": ["x", "y", "z"]}
RANKED = "x>y z>x z>y"


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        *((LETTERED | {"winner": name}, "", "y>x") for name in ("B", " b ", "response_b", "Model B", "y", 2, "2,0")),
        (LETTERED | {"winner": 0}, "", "x>y"),
        (LETTERED | {"winner": 1}, "--count_from 0", "y>x"),
        (LETTERED | {"winner": 1}, "--count_from 1", "x>y"),
        (LETTERED | {"votes_a": "999", "votes_b": "12,000"}, "", "y>x"),
        (LETTERED | {"winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0}, "", "y>x"),
        (LETTERED | {"labels": 1, "score_A": 7, "score_B": 3}, "", "x>y"),
        (LETTERED | {"votes": ["B", "A", "B", "tie"]}, "", "y>x"),
        (LETTERED | {"votes": {"B": 3, "A": 1}}, "", "y>x"),
        ({"prompt": Q, "response_0": "x", "response_1": "y", "better_response_id": 1}, "", "y>x"),
        (NUMBERED | {"best": 3}, "", "z>xy"),
        (NUMBERED | {"best": "answer 2"}, "", "y>xz"),
        (NUMBERED | {"best": 3, "answer_2": ""}, "", "z>x"),
        (NUMBERED | {"preference": [1, 0, 2]}, "", "x>y z>y"),
        (NUMBERED | {"preference": [1, 0, 2]}, "--count_from 0", "y>x x>z"),
        (NUMBERED | {"verdicts": ["A", "tie", "B"]}, "", "x>y z>y"),
        (NUMBERED | {"rank_1": 2, "rank_2": 3, "rank_3": 1}, "", RANKED),
        (NUMBERED | {"ranking": "3 > 1 = 2"}, "", "z>x z>y"),
        (LISTED | {"best": 1}, "", "y>xz"),
        (LISTED | {"votes": [1, 0, 4]}, "", "z>xy"),
        (LISTED | {"scores": "[0.2, 0.1, 0.3]"}, "", RANKED),
        (LISTED | {"ranks": [1, 1, 2]}, "", "x>z y>z"),
        (LISTED | {"order": [2, 0, 1]}, "", RANKED),
        (LISTED | {"ranking": ["C", "A", "B"]}, "", RANKED),
        (LISTED | {"ranking": [3, 1, 2]}, "--verdict_kind order", RANKED),
        (LISTED | {"ranking": [2, 3, 1]}, "--verdict_kind ranks", RANKED),
        (LISTED, "--verdict_kind best_first", "x>y x>z y>z"),
        ({"prompt": Q, "ranked_answers": ["y", "x"]}, "", "y>x"),
        ({"prompt": Q, "answers": [{"answer": "x", "rank": 2}, {"answer": "y", "rank": 1}]}, "", "y>x"),
        (
            {"q": Q, "l": "x", "r": "y", "w": "right"},
            "--prompt_column q --answer_columns l r --verdict_column w",
            "y>x",
        ),
        ({"q": Q, "l": "x", "r": "y"}, "--prompt_column q --chosen_column r --rejected_column l", "y>x"),
    ],
)
def test_verdicts(row, flags, expected):
    assert wins(convert([row], f"--test_fraction 0 {flags}")) == expected


def test_the_last_row_may_settle_how_a_winner_is_counted():
    rows = [LETTERED | {"winner": 1}] * 300 + [LETTERED | {"winner": 2}]
    assert wins(convert(rows)) == "x>y " * 300 + "y>x"


def test_rated_answers_are_compared_within_their_prompt(capsys):
    rated = [("a", "x", 5), ("b", "y", 1), ("a", "y", 2), ("c", "z", 5), ("a", "z", 4.5)]
    files = convert([dict(zip(("prompt", "completion", "score"), row, strict=True)) for row in rated])
    assert wins(files) == "x>y z>y"
    assert files["train/demonstrations"] == [{"query": "a", "response": " x"}, {"query": "c", "response": " z"}]
    assert "2 rated answer(s) have no partner" in capsys.readouterr().out


def test_a_long_ranked_list_gives_one_pair_an_answer():
    rows = convert([{"prompt": Q, "ranked": list(range(500))}])["train/comparisons"]
    assert len(rows) == 500
    assert all(int(row["responses"][row["best"]]) < int(row["responses"][1 - row["best"]]) for row in rows)


def test_the_labels_of_2019(gpt2):
    texts = {"query": "He said.", "sample0": "No", "sample1": " Yes.<|endoftext|>Next"}
    row = {name: [*gpt2.encode(text), 50259] for name, text in texts.items()} | {"best": 1}
    assert convert([row])["train/comparisons"] == [{"query": "He said.", "responses": ["No", " Yes."], "best": 1}]


def test_every_skipped_row_is_counted_with_its_line(capsys):
    good = LETTERED | {"winner": "A"}
    faults = {
        "no verdict": {"winner": "skip"},
        "no `winner`": {"winner": None},
        "a winner that is not one of the answers": {"winner": "C"},
        "identical answers": {"Response B": " x"},
        "an empty answer": {"Response B": ""},
        "no prompt": {"prompt": " "},
        "something other than text where text belongs": {"Response B": [1]},
    }
    convert([good, *(good | fault for fault in faults.values()), *[good | faults["no verdict"]] * 11])
    assert skipped() == [f"line {n}: {reason}" for n, reason in enumerate([*faults, *["no verdict"] * 11], 2)]
    output = capsys.readouterr().out
    assert "Read 19 rows: 1 used, 18 skipped" in output
    assert "12 skipped for no verdict: line 2, line 9, line 10," in output


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"Frage": Q, "Gut": "x"}], "", "unknown layout, with the columns `Frage`, `Gut`; name them with --prompt"),
        ([{"prompt": Q, "chosen": "x", "rejcted": "y"}], "", "columns `prompt`, `chosen`, `rejcted`"),
        ([pair(str, prompt=Q, PROMPT="?")], "", "has two columns named"),
        ([pair(str, prompt=Q)], "--prompt_column ask", "has no column `ask`"),
        ([pair(str, prompt=Q)], "--count_from 1", "--count_from has no use"),
        ([LISTED], "", "with --verdict_column"),
        ([LISTED | {"ranking": [3, 1, 2]}], "", "--verdict_kind ranks or --verdict_kind order"),
        ([LISTED | {"best": 3}], "", "--count_from"),
        ([LETTERED | {"label": 0}], "", "--count_from"),
        ([NUMBERED | {"preference": [0, 1, 1]}], "", "--count_from"),
        *(([LETTERED | {"winner": n} for n in seen], "", "--count_from") for seen in ([1], [0, 1], [0, 1, 2])),
        ([LETTERED | {"winner": n} for n in (-1, 0, 1)], "", "--verdict_values 'first<0' tie=0 'second>0'"),
        ([LETTERED | {"winner": "tie"}], "", "no pair in in.jsonl has a majority"),
    ],
)
def test_what_is_unknown_or_ambiguous_is_refused(refused, rows, flags, message):
    write_rows("in.jsonl", rows)
    refused(prepare_data, f"in.jsonl --output_dir out {flags}", message)


@pytest.mark.parametrize("own_split", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_no_query_is_on_both_sides(seed, own_split):
    rng = random.Random(seed)
    rows = [pair(str, prompt=rng.choice(["Why {}?", "why  {}?"]).format(rng.randrange(200))) for _ in range(400)]
    sides = ["train", "test"] if own_split else [""]
    files = convert([row | {"split": rng.choice(sides)} for row in rows], f"--seed {seed}")
    train, test = ({query.split()[1] for query in queries_of(files, side)} for side in ("train", "test"))
    assert train and test and not train & test
    assert len(files["train/comparisons"]) + len(files["test/comparisons"]) == 400


def test_users_text_stays_text(capsys):
    text = "\x1b[2J\x9b31m[bold]<b>{0}%s\N{RIGHT-TO-LEFT OVERRIDE}<|endoftext|>"
    files = convert([{"prompt": text, "chosen": f" a{text}", "rejected": " b", text: 1}])
    assert files["train/demonstrations"] == [{"query": text, "response": f" a{text}", text: 1}]
    output = capsys.readouterr().out
    assert output.replace("\n", "").isprintable()
    assert output.count(r"\x1b[2J\x9b31m[bold]<b>{0}%s\u202e<|endoftext|>") == 3
    (item,) = read_items("out")
    assert EOS not in item.sequences[0]


def test_data_in_a_newer_format_is_refused(refused):
    convert([pair(str, prompt=Q)])
    Path("out/prepared.json").write_text('{"format_version": 2}')
    refused(rm, "--label_dataset out", "is in a newer format (2, not 1)")


@pytest.mark.parametrize(
    ("name", "comparisons", "skips", "longer_wins"),
    [
        ("hh_rlhf/helpful_base_test.jsonl.gz", 2354 - 15, 9 + 4 + 2, 0.599),
        ("qa_feedback", 2616, 0, 0.512),
        ("layouts/trl_plain.jsonl", 100, 0, 0.555),
        ("layouts/trl_chat.jsonl.gz", 100, 0, 0.61),
        ("layouts/sharegpt_dpo_en_demo.json", 100, 0, 0.4),
    ],
)
def test_the_public_comparisons(public_data, capsys, name, comparisons, skips, longer_wins):
    rows = convert(public_data / name)["train/comparisons"]
    assert len(rows) == comparisons
    assert f" used, {skips} skipped" in capsys.readouterr().out
    leads = [
        len(row["responses"][row["best"]].strip()) - len(row["responses"][1 - row["best"]].strip()) for row in rows
    ]
    assert sum((lead > 0) + (lead == 0) / 2 for lead in leads) / len(rows) == pytest.approx(longer_wins, abs=0.002)
