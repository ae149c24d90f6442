"""DeepSpeed-Chat's additions, each against a calculation by hand."""

import gzip
import json
import math
from pathlib import Path
from unittest import mock

import datasets
import pytest
import torch
import transformers
from support import (
    EOS,
    all_trainers,
    at_each_step,
    call,
    close,
    gradient,
    last_learner,
    load_lm,
    open_model,
    ppo,
    record_gradients,
    record_weights,
    rm,
    run,
    series,
    sft,
    weights_of,
    write_function,
    write_rows,
)

from lm_human_preference_details.engine.launch import start
from lm_human_preference_details.engine.learner import Learner, rate_share, weight_groups
from lm_human_preference_details.settings.policy import Args
from lm_human_preference_details.text.pretraining import TextStream, read_passages

TEXT = "the film was long\n\nthe plot is new and the cast is good\n"
ONE_STEP = "--ppo.total_episodes 16 --ppo.noptepochs 1"


def test_the_average_by_hand(monkeypatch):
    starts = record_weights(monkeypatch)
    call(ppo, "--ema_decay 0.9 --dtype bf16 --save_path out")
    final, saved = weights_of("out"), weights_of("out/ema")
    for name in final:
        first, *later = (*(weights[f"lm.{name}"].cpu().double() for weights in starts), final[name].double())
        assert len(later) == 4
        close(saved[name], 0.9**4 * first + sum(0.1 * 0.9 ** (3 - n) * weight for n, weight in enumerate(later)), 1e-6)
    assert not torch.equal(load_lm("out/ema").lm_head.weight, load_lm("out").lm_head.weight)


def test_the_average_keeps_a_move_that_16_bits_would_lose():
    args, accelerator = start(Args(), 1)
    model = torch.nn.ParameterList([torch.ones(1, dtype=torch.bfloat16)])
    learner = Learner(model, weight_groups(model, args.rates(0)), args.stepping(1e-5), "bf16", accelerator)
    learner.keep_average({"weight": model[0]}, 0.992, offload=False)
    learner.write(model[0], torch.tensor([1.0625]))
    learner.step()
    close(learner.average["weight"], [1.0005], 1e-7)


def test_the_average_of_adapters_is_merged_too_and_changes_no_sample():
    flags = "--lora_rank 2 --lora_lr 0.03"
    assert run(ppo, f"{flags} --ema_decay 1e-9 --save_path out").metrics == run(ppo, flags).metrics
    for name, weight in weights_of("out").items():
        close(weights_of("out/ema")[name], weight, 1e-6)


@pytest.mark.parametrize("parts", [1, 4])
def test_the_pretraining_mix_by_hand(monkeypatch, parts):
    Path("text.txt").write_text(TEXT)
    gradients = record_gradients(monkeypatch)
    run(ppo, ONE_STEP)
    result = run(ppo, f"{ONE_STEP} --pretraining.dataset text.txt --ppo.gradient_accumulation_steps {parts}")
    tokens = (open_model().codec.tokenizer.encode(TEXT.strip()) + [EOS]) * 99
    blocks, lm = torch.tensor(tokens[: 16 * 14]).view(16, 8 + 6), load_lm()
    loss = lm(blocks, labels=blocks).loss
    loss.backward()
    close(series(result, "ppo/loss/pretraining"), [loss.item()])
    language = torch.nn.functional.pad(gradient(lm.parameters()), (0, 33))  # the value head has no part in it
    close(gradients[1], (gradients[0] + 27.8 * language) / 2)


def test_the_mix_has_a_weight_and_keeps_the_policy_a_language_model():
    Path("text.txt").write_text(TEXT)
    flags = "--pretraining.dataset text.txt --ppo.total_episodes 64 --pretraining.coef"
    without, mixed = (series(run(ppo, flags, coef), "ppo/loss/pretraining")[-1] for coef in ("0", "1"))
    assert mixed < without - 1


def blocks_of(source, count=3, rank=0, ranks=1, config=""):
    return TextStream(source, config, open_model().codec, length=7, seed=1).take(count, rank, ranks)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("windows.TXT", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("packed.md.gz", gzip.compress(TEXT.encode(), mtime=0)),
        ("folder/a.txt", TEXT.encode()),
        ("rows.jsonl", b'{"text": " "}\n' + json.dumps({"query": "no", "text": TEXT.strip()}).encode()),
    ],
)
def test_text_reads_alike_however_it_was_saved(name, data):
    Path("folder").mkdir()
    Path("clean.txt").write_text(TEXT)
    Path(name).write_bytes(data)
    assert blocks_of(name.split("/")[0]) == blocks_of("clean.txt")


@pytest.mark.parametrize("text", [TEXT * 999, "word " * 9999, "字" * 20000], ids=["lines", "words", "no spaces"])
def test_a_long_file_is_parted_with_nothing_lost(text):
    Path("long.txt").write_text(text, encoding="utf-8")
    passages = read_passages(Path("long.txt"))
    assert "".join(passages) == text.strip()
    assert 2 < len(passages) < 20


def test_ranks_take_blocks_in_turn_from_a_hub_dataset(local_hub, monkeypatch):
    local_hub([{"text": text} for text in ("the film", "", "was long and new")])
    hub = mock.Mock(wraps=datasets.load_dataset)
    monkeypatch.setattr(datasets, "load_dataset", hub)
    whole = blocks_of("some/text", 6, config="raw")
    assert [(asked.kwargs["path"], asked.kwargs["name"]) for asked in hub.call_args_list] == [("some/text", "raw")]
    assert [blocks_of("some/text", 3, rank, 2) for rank in (0, 1)] == [whole[::2], whole[1::2]]
    assert set(open_model().codec.decode(sum(whole, [])).split("<|endoftext|>")[:-1]) == {
        "the film",
        "was long and new",
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pretraining.coef 1", "give a --pretraining.dataset"),
        ("--pretraining.dataset none.txt", "there is no file none.txt"),
        ("--pretraining.dataset blank.txt", "holds no text"),
        ("--pretraining.dataset latin.txt", "save it as text in UTF-8"),
        ("--pretraining.dataset wide.txt", "holds zero bytes"),
        ("--pretraining.dataset numbers.jsonl", "line 1 has 7 where text belongs"),
        ("--pretraining.dataset data --pretraining.config raw", "is for a Hub dataset"),
        ("--ema_decay 1", "--ema_decay is 1"),
        ("--rewards.clip 0", "--rewards.clip is 0"),
        ("--adam_beta2 1", "--adam_beta2 is 1"),
        ("--dropout 1", "--dropout is 1"),
        ("--max_grad_norm -1", "--max_grad_norm is -1"),
        ("--warmup_steps -1", "--warmup_steps is -1"),
    ],
)
def test_bad_options_are_refused(refused, flags, message):
    for name, data in {"blank": b" \n", "latin": "café".encode("latin-1"), "wide": "ab".encode("utf-16-le")}.items():
        Path(f"{name}.txt").write_bytes(data)
    write_rows("numbers.jsonl", [{"text": 7}])
    refused(ppo, flags, message)


@all_trainers
@pytest.mark.parametrize(
    ("family", "decay_all"), [("gpt2", False), ("llama", False), ("gpt2", True)], indirect=["family"]
)
def test_decay_spares_biases_and_norms_whatever_their_names(family, monkeypatch, script, decay_all):
    """With a huge epsilon, only the decay moves a weight."""
    starts = record_weights(monkeypatch)
    own = "--ppo.lr 0.1 --ppo.eps 1e30 --rewards.trained_model=" if script is ppo else "--lr 0.1 --eps 1e30"
    flags = f"--base_model {family} {own} --weight_decay 2 --print_sample_output_freq 0"
    run(script, flags, "--decay_all" if decay_all else "--no_decay_all")
    for name, weight in starts[0].items():
        is_matrix = weight.ndim == 2
        close(starts[1][name], weight * (0.8 if is_matrix or decay_all else 1), 1e-6)


def test_groups_go_by_type():
    model = torch.nn.ModuleDict({"norm_bias": torch.nn.Linear(2, 2, bias=False), "dense": torch.nn.LayerNorm([2, 2])})
    groups = weight_groups(model, Args(weight_decay=0.5).rates(1))
    assert [(len(group["params"]), group["weight_decay"]) for group in groups] == [(1, 0.5), (2, 0)]


def test_adapters_decay_and_the_critic_has_its_own_decay(monkeypatch):
    learner = last_learner(monkeypatch)
    run(ppo, f"{ONE_STEP} --lora_rank 2 --critic.separate --weight_decay 0.1 --critic.weight_decay 0.2")
    found = {(group["name"], group["weight_decay"]) for group in learner().adam.param_groups}
    assert found == {("lora_lr", 0.1), ("critic_lora_lr", 0.2), ("critic_lr", 0.2), ("critic_lr", 0)}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("linear", "linear"),
        ("linear", "polynomial"),
        ("cosine", "cosine"),
        ("cosine", "cosine_with_restarts"),
        ("constant", "constant_with_warmup"),
    ],
)
@pytest.mark.parametrize("warmup", [0, 3])
def test_schedules_equal_those_of_transformers(ours, theirs, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = transformers.get_scheduler(theirs, optimizer, warmup, 10)
    for step in range(10):
        close(rate_share(step, 10, warmup, ours), scheduler.get_last_lr()[0], 1e-6)
        optimizer.step()
        scheduler.step()


def test_warm_up_counts_optimiser_steps_and_the_fall_counts_updates(monkeypatch):
    learner = last_learner(monkeypatch)
    rates = at_each_step(monkeypatch, lambda _: learner().adam.param_groups[0]["lr"])
    run(ppo, "--ppo.total_episodes 64 --ppo.gradient_accumulation_steps 2 --warmup_steps 3 --ppo.lr 1e-3")
    close([1000 * rate for rate in rates], [0, 1 / 3, 2 / 3, 1, 0.8, 0.8, 0.4, 0.4])


@pytest.mark.parametrize("script", [sft, rm], ids=["sft", "reward"])
def test_a_warm_up_that_outlasts_the_run_brings_a_warning(script, capsys):
    assert series(run(script, "--warmup_steps 10 --lr 1e-3"), "train/lr")[:3] == pytest.approx([0, 1e-4, 2e-4])
    assert "try fewer --warmup_steps" in capsys.readouterr().err


@all_trainers
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_clipping_shortens_the_true_gradient(monkeypatch, script, dtype):
    gradients = record_gradients(monkeypatch)
    flags = f"--dtype {dtype} {ONE_STEP if script is ppo else ''}"
    run(script, flags)
    whole = gradients[0]
    gradients.clear()
    row = run(script, f"{flags} --max_grad_norm 0.01").metrics[0]
    close(100 * gradients[0], whole / whole.norm())
    close(row["ppo/grad_norm" if script is ppo else "train/grad_norm"], whole.norm())


def test_a_separate_critic_is_clipped_by_itself(monkeypatch):
    norms = at_each_step(monkeypatch, lambda model: [gradient(part.parameters()).norm() for part in model.children()])
    run(ppo, f"{ONE_STEP} --critic.separate --max_grad_norm 0.01")
    close(norms, [[0.01, 0.01]], 1e-6)


def test_scores_are_clipped_before_the_penalty(rollouts):
    reward = write_function("return [(-9, 0.25, 9, 9)[n % 4] for n in range(len(queries))]")
    run(ppo, f"{reward} {ONE_STEP} --rewards.clip 0.5")
    run(ppo, f"{reward} {ONE_STEP} --rewards.clip 0.5 --task.stop_at_eos --task.penalty_reward_value -1")
    run(ppo, f"{reward} {ONE_STEP} --task.stop_at_eos --task.penalty_reward_value None")
    clipped, penalised, neither = rollouts()
    assert clipped.scores.tolist() == [-0.5, 0.25, 0.5, 0.5] * 4
    assert set(penalised.scores[~penalised.ended].tolist()) == {-1}
    assert neither.scores.tolist() == [-9, 0.25, 9, 9] * 4


def test_advantages_may_stay_unwhitened():
    reward = write_function("return [2] * len(queries)")
    (row,) = run(ppo, f"{reward} {ONE_STEP} --ppo.no_whiten_rewards --ppo.no_whiten_advantages").metrics
    assert math.isclose(row["ppo/val/advantage"], sum(2 * 0.95**t for t in range(6)) / 6, rel_tol=1e-5)


@pytest.mark.parametrize("rate", ["0.3", "None"])
def test_dropout_acts_in_the_steps_and_never_in_the_rollout(family, capsys, rate):
    flags = f"--base_model {family} --rewards.trained_model= --critic.separate --ppo.lr 0 {ONE_STEP}"
    plain, dropping = run(ppo, flags), run(ppo, f"{flags} --dropout {rate}")
    assert dropping.samples == plain.samples
    assert dropping.metrics[0]["ppo/val/first_ratio_error"] > 0.01
    assert abs(dropping.metrics[0]["ppo/val/vpred"] - plain.metrics[0]["ppo/val/vpred"]) > 1e-4
    assert "the ratio is off" not in capsys.readouterr().err


@pytest.mark.parametrize("script", [sft, rm], ids=["sft", "reward"])
def test_dropout_acts_in_training_and_never_in_a_check(held_out, script):
    plain, dropping = (run(script, f"--lr 0 --dropout {rate}").metrics[-1] for rate in (0, 0.3))
    assert dropping["train/loss"] != plain["train/loss"]
    assert dropping["test/loss"] == plain["test/loss"]
