"""The speed benchmark's arithmetic and fairness. Nothing here depends on how long a run takes."""

import gzip
import json
from pathlib import Path
from statistics import fmean

import pytest
from support import close, rm_script

from benchmark import method_bench, speed
from benchmark.experiments import within_band

TINY = {"ppo": speed.Workload([2, 9], 5, 2, 1), "reward": speed.Workload([2, 9], 5, 0, 1)}


def test_the_short_workload_is_the_stated_one():
    workload = speed.WORKLOADS["short"]
    assert (round(fmean(workload.query_lengths)), max(workload.query_lengths)) == (25, 64)
    distilgpt2 = 6 * 12 * 768**2, 50257 * 768
    assert speed.useful_flop(workload, *distilgpt2) == pytest.approx(4.6e12, rel=0.02)


def test_every_reward_step_gets_the_same_lengths():
    rows = speed.make_rows(speed.WORKLOADS["reward"], ["a"], steps=3)
    batches = rm_script.deal_batches(len(rows), 8, seed=rm_script.Args.seed, rank=0, ranks=1)
    assert [[len(rows[index]["prompt"]) for index in batch] for batch in batches] == [speed.POSTS] * 3


def result(trl_seconds, our_seconds, our_gib):
    runs = {"TRL": [{"seconds": n, "gib": 8} for n in trl_seconds], "ours": [{"seconds": our_seconds, "gib": our_gib}]}
    return {"runs": runs, "useful_flop": 100, "peak_flops": 50, "trl_micro_batch": 2}


def test_headlines_take_medians_and_the_worse_workload(capsys):
    results = {"short": result([9, 12, 90], 4, 6), "summaries": result([20], 8, 2), "reward": result([6], 4, 1)}
    expected = {"ppo_speedup": 2.5, "ppo_memory_ratio": 0.75, "reward_speedup": 1.5, "peak_share": 0.25}
    assert speed.headlines(results) == expected
    assert speed.headlines({"reward": results["reward"]})["ppo_speedup"] is None
    speed.print_results(results)
    assert "12 (9 to 90)" in capsys.readouterr().out


def test_the_warm_up_is_left_out():
    rows = [
        {"time/train": n, "time/other": 1, "speed/tokens_per_second": 12 / n, "memory/peak_gib": n} for n in (9, 2, 4)
    ]
    assert speed.step_figures(rows) == {"train": 3, "other": 1, "seconds": 4, "tokens": 12, "gib": 4}


def test_trl_gets_its_fastest_size_that_fits_and_the_sides_take_turns(monkeypatch):
    bench, order = speed.Bench(speed.WORKLOADS["short"], "base", [], Path()), []

    def trl(size, _):
        order.append(size)
        if size == 32:
            raise ChildProcessError("out of memory")
        return {"train": abs(size - 9), "tokens": 1}

    monkeypatch.setattr(speed, "matrix_peak", lambda _: 1)
    monkeypatch.setattr(bench, "trl", trl)
    monkeypatch.setattr(bench, "ours", lambda label: order.append(label) or {"tokens": 1})
    speed.race(bench, [], 3)
    assert order == [4, 8, 16, 32, *[8, "ours"] * 3]
    monkeypatch.setattr(bench, "ours", lambda _: {"tokens": 2})
    with pytest.raises(ChildProcessError, match="different numbers of tokens"):
        speed.race(bench, [], 3)


@pytest.mark.parametrize("side", ["ours", pytest.param("TRL", marks=pytest.mark.full)])  # pip fetches it
@pytest.mark.parametrize(("kind", "tokens"), [("ppo", 11 + 2 * 5), ("reward", 2 * (11 + 2 * 6))])
def test_each_side_reads_the_workloads_tokens(side, kind, tokens):
    words = speed.prepare_model("base", Path.cwd())["words"]
    bench = speed.Bench(TINY[kind], str(Path("base").resolve()), words, Path.cwd())
    bench.steps = 1
    close((bench.trl(1, 1) if side == "TRL" else bench.ours(side))["tokens"], tokens)


def method_race(method):
    workload = method_bench.Workload(method, range(1, 30), 20, 4, 2, 2 if method == "grpo" else 1)
    weights = method_bench.prepare_policy("base", Path.cwd())
    return method_bench.MethodBench(workload, method_bench.made_up_pairs(), weights, Path.cwd())


@pytest.mark.full
@pytest.mark.parametrize("method", ["grpo", "dpo"])
def test_trl_has_our_tokens_losses_and_gradient(early_ends, method):
    bench = method_race(method)
    ours, theirs = bench.ours("ours"), bench.trl(2, 2)
    names = "tokens", "first_loss", "second_loss", "first_gradient"
    close([ours[name] for name in names], [theirs[name] for name in names])
    assert ours["first_gradient"] > 0 and ours["score"] > 0 < theirs["score"]  # the reference is counted


def test_trl_gets_its_fastest_settings_and_must_agree_with_us(monkeypatch):
    bench, tried = method_race("dpo"), []

    def run(label, *_, micro_batch, options=None, **__):
        tried.append(micro_batch)
        return {"seconds": abs(micro_batch - 2) + 1 + bool(options), "first_loss": 0.69, "first_gradient": 3.0}

    monkeypatch.setattr(bench, "run", run)
    assert (bench.best_for_trl(), bench.options, tried[1:]) == (2, {}, [1, 2, 4, 2])
    bench.own["first_gradient"] = 3.1
    with pytest.raises(method_bench.Unfit, match="TRL's first_gradient is 3, and ours 3.1"):
        bench.trl(2, 2)


def test_a_methods_headlines_and_its_dialogues():
    race = result([12], 4, 6)
    for (run,), above in zip(race["runs"].values(), (4, 1), strict=True):
        run["above_floor_gib"] = above
    found = {name: value for name, value in speed.headlines({"dpo": race}).items() if value}
    assert found == {"dpo_speedup": 3, "dpo_memory_ratio": 0.25, "dpo_whole_memory_ratio": 0.75, "dpo_peak_share": 0.5}
    rows = [{"chosen": "a\n\nAssistant: b", "rejected": f"{start}\n\nAssistant: c"} for start in "az"]
    Path("hh.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    assert method_bench.read_pairs("hh.gz") == [{"prompt": "a\n\nAssistant:", "chosen": " b", "rejected": " c"}]
    with pytest.raises(method_bench.Unfit, match="give --dialogues"):
        method_bench.read_pairs("absent.gz")


def test_a_mean_outside_the_band_gets_a_star():
    band = [[0.0] * 10 + [1.0] * 2, [1.0] * 10 + [2.0] * 2]
    rows = within_band.band_table(band, {"edge": [-0.0001] * 10 + [2.0] * 2, "out": [3.0, -2.0] * 5 + [2.1] * 2}, 10)
    assert rows[0][1:3] == ["1 to 10", "11 to 12"]
    assert rows[2:] == [
        ["The band", "0.00 to 1.00", "1.00 to 2.00", ""],
        ["edge", "-0.00", "2.00", "1"],
        ["out", "0.50", r"2.10 \*", "3"],
    ]
