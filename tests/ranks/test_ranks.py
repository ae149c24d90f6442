"""What each of several ranks does by itself, what is global, and which launches are refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from chats import TALK, stock_ids, write_talks
from launching import DDP, all_modes, allow_fp16, in_full, rollouts_of
from support import (
    CHAT,
    close,
    open_model,
    ppo,
    rm,
    run,
    save_classifier,
    sft,
    unpadded,
    write_function,
    write_rows,
)
from transformers import AutoTokenizer
from watching import with_dpo_too

from benchmark.checks import families
from lm_human_preference_details.engine.process import seed_rank
from lm_human_preference_details.methods import normalizing, policy, reward
from lm_human_preference_details.methods.reward_models import ScoringModel
from lm_human_preference_details.settings.common import Task
from lm_human_preference_details.text.codec import Query
from lm_human_preference_details.text.queries import QueryStream


def test_ranks_share_out_each_batch_of_labels():
    whole = np.array(reward.deal_batches(24, 6, seed=3, rank=0, ranks=1))
    assert sorted(whole.flatten()) == list(range(24))
    for rank in range(3):
        assert reward.deal_batches(24, 2, 3, rank, 3) == whole[:, rank::3].tolist()


def test_ranks_share_out_one_endless_stream_of_queries():
    write_rows("numbers.jsonl", [{"query": str(number)} for number in range(12)])

    def take(count, rank, ranks):
        stream = QueryStream(Task("numbers.jsonl"), open_model().codec, 1, rank, ranks)
        return [query.ids for query in stream.take(count) + stream.take(count)]

    whole = take(12, 0, 1)
    assert whole[:12] != whole[12:]
    assert sorted(whole[:12]) == sorted(whole[12:])
    for rank in range(3):
        assert take(4, rank, 3) == whole[rank::3]


def test_each_rank_has_its_own_seed():
    seed_rank(5, 2)
    assert torch.initial_seed() == 200011


@all_modes(DDP)
def test_ranks_draw_their_own_queries_and_samples(ranks, stage):
    write_rows("numbers.jsonl", [{"query": str(number)} for number in range(32)])

    def drawn(dataset, part):
        results = ranks.train(stage, ppo, f"--task.query_dataset {dataset}", rollouts_of)
        return [{tuple(ids) for ids in unpadded(getattr(result.seen[0][0], part))} for result in results]

    first, second = drawn("numbers.jsonl", "prompts")
    assert len(first | second) == 32
    first, second = drawn("dummy", "responses")  # the same query, so only the seeds set them apart
    assert not first & second


@all_modes()
def test_ranks_read_conversations_and_wait_for_no_image_encoder(ranks, stage):
    families.save_tiny("gemma3", "nested")
    Path("nested/chat_template.jinja").write_text(CHAT)
    write_talks()
    flags = "--task chat --base_model nested --task.query_length 200 --task.query_dataset talks"
    ranks.train(stage, rm, f"{flags} --label_dataset talks --local_batch_size 4 --save_path scorer")
    results = ranks.train(stage, ppo, f"{flags} --rewards.trained_model scorer --ppo.total_episodes 64", rollouts_of)
    prompt = stock_ids(AutoTokenizer.from_pretrained("nested"), TALK)
    assert [unpadded(result.seen[0][0].prompts)[0] for result in results] == [prompt] * 2


def kl_coefs(patch):
    original, seen = policy.shape_rewards, []
    patch.setattr(policy, "shape_rewards", lambda *given: seen.append(given[2]) or original(*given))
    return seen


@all_modes(3)
def test_statistics_and_the_kl_coefficient_are_those_of_all_ranks_and_one_logs(ranks, stage):
    flags = write_function("import os; return [10 * int(os.environ['RANK']) + n for n in range(len(queries))]")
    flags += " --ppo.total_episodes 96 --ppo.no_whiten_rewards --rewards.adaptive_kl.horizon 64 --ppo.lam 1"
    main, other = ranks.train(stage, ppo, f"{flags} --rewards.kl_coef 0.1", rollouts_of)
    kl = [result.seen[0][1].kl.sum(1).mean().item() for result in (main, other)]
    assert abs(kl[0] - kl[1]) > 0.001
    # With the target at the global KL, β stands still at that update. By either rank's own, it would move.
    again = ranks.train(
        stage, ppo, f"{flags} --rewards.kl_coef 0.1 --rewards.adaptive_kl.target {np.mean(kl)}", kl_coefs
    )
    for result in again:
        close(result.seen[0], [0.1, 0.09, 0.09], 1e-6)
    scores = [*range(16), *range(10, 26)]
    close([main.rows[0][name] for name in ("objective/scores", "ppo/returns/var")], [np.mean(scores), np.var(scores)])
    folders = list(Path("runs").iterdir())
    assert (len(folders), other.printed, "Set up (2 ranks" in main.printed) == (2, "", True)
    logged = [json.loads(line)["score"] for line in (folders[0] / "samples.jsonl").read_text().splitlines()]
    assert logged == scores


@pytest.mark.full
def test_shortened_texts_are_counted_over_all_ranks(ranks):
    save_classifier("other", "bert", ["score"], intermediate_size=64, max_position_embeddings=14)
    main, _ = ranks.train(DDP, ppo, "--rewards.trained_model other", always_shortened)
    assert "32 texts were shortened" in main.printed


def always_shortened(patch):
    original = ScoringModel.fitted
    patch.setattr(ScoringModel, "fitted", lambda model, *_: original(model, Query("the film " * 20), "was"))


def raw_scores(patch):
    original, seen = normalizing.gain_and_bias, []
    patch.setattr(normalizing, "gain_and_bias", lambda scores: seen.append(scores) or original(scores))
    return seen


@in_full("dtype", ["fp32", "bf16"], quick=["bf16"])
@all_modes(3)
def test_the_saved_scale_is_exact_for_the_samples_of_all_ranks(ranks, stage, dtype):
    results = ranks.train(stage, rm, f"--save_path out --dtype {dtype}", raw_scores)
    main, other = (result.seen[0][-1] for result in results)
    assert torch.equal(main, other) and len(main.unique()) == 16
    record = json.loads(Path("out/config.json").read_text())["reward_model"]
    close(torch.var_mean(record["gain"] * main + record["bias"], correction=0), [1, 0], 1e-5)


@pytest.mark.parametrize(
    ("script", "flags", "models"),
    [(sft, "", "policy"), (rm, "", "reward reference"), (ppo, "--critic.separate", "policy reference critic reward")],
    ids=["sft", "reward", "policy"],
)
def test_the_time_to_set_up_each_model_is_logged(capsys, script, flags, models):
    first, *_, last = run(script, flags).rows
    printed = capsys.readouterr().out
    times = {name.removeprefix("time/setup_"): first[name] for name in first if name.startswith("time/setup_")}
    assert list(times) == [*models.split(), "optimiser"]
    assert all(seconds > 0 and f"{name} {seconds:.1f} s" in printed for name, seconds in times.items())
    assert "time/setup_optimiser" not in last


# ---- Refusals


@with_dpo_too
@pytest.mark.parametrize("variable", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"])
def test_a_launched_rank_that_is_alone_stops(refused, monkeypatch, script, variable):
    run(sft)  # accelerate has now settled on one process
    monkeypatch.setenv(variable, "2")
    refused(script, "", "2 ranks were launched, but this one sees 1")


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        *(
            ("", flags, "needs a DeepSpeed launch")
            for flags in ("--zero_stage 3", "--offload_optimizer", "--stay_sharded", "--reward_zero_stage 0")
        ),
        ("", "--critic.separate --critic.zero_stage 3", "--critic.zero_stage needs a DeepSpeed launch"),
        ("ACCELERATE_USE_FSDP", "", "FSDP is not supported"),
        ("ACCELERATE_USE_DEEPSPEED", "", "this is no launched rank"),
        ("ACCELERATE_USE_DEEPSPEED ACCELERATE_USE_CPU LOCAL_RANK", "", "turns DeepSpeed off"),
    ],
)
def test_what_needs_another_launch_is_refused(refused, monkeypatch, variables, flags, message):
    for name in variables.split():
        monkeypatch.setenv(name, "0" if name == "LOCAL_RANK" else "true")
    refused(ppo, flags, message)


def without_fp16(patch):
    allow_fp16(patch, is_allowed=False)


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        ("--offload_param", {}, "only at stage 3, not 2"),
        ("", {"zero_optimization": {"offload_param": {"device": "cpu"}}}, "only at stage 3, not 2"),
        ("--critic.separate --critic.offload_param True", {}, "pass --critic.zero_stage 3"),
        ("--critic.zero_stage 3", {}, "is for a separate critic"),
        ("", {"zero_optimization": {"stage": 0}}, "stage 0 splits nothing"),
        ("", {"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "offload to cpu"),
        ("", {"optimizer": {"type": "Adam"}}, "the flags set the optimizer"),
        ("", {"scheduler": {"type": "WarmupLR"}}, "the flags set the scheduler"),
        ("--dtype fp16", {}, "no fp16 on this cpu"),
    ],
)
def test_what_deepspeed_cannot_serve_is_refused_before_any_weights_load(ranks, flags, settings, message):
    Path("base/model.safetensors").write_bytes(b"")
    for result in ranks.attempt(2, ppo, flags, without_fp16, **settings):
        assert message in result.error and "; " in result.error
    assert not Path("runs").exists()


def test_a_deepspeed_file_gives_the_dtype_but_not_the_clipping_or_the_batch(ranks):
    auto = {"train_batch_size": "auto", "zero_optimization": {"reduce_bucket_size": "auto"}}
    main, _ = ranks.train(
        2, sft, "--stay_sharded", bf16={"enabled": True}, gradient_clipping=1, gradient_accumulation_steps=3, **auto
    )
    assert "(2 ranks, bf16, ZeRO stage 2)" in main.printed
    assert main.printed.count("gives way to the flags") == 2
    assert "--stay_sharded has nothing to do" in main.printed
    assert len(main.rows) == 2
