"""What each of several ranks would do, checked in one process."""

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from support import as_rank, open_model, ppo, rm, run, series, spy, unpadded, write_rows


def test_ranks_share_out_each_batch_of_labels():
    whole = np.array(rm.deal_batches(24, 6, seed=3, rank=0, ranks=1))
    assert sorted(whole.flatten()) == list(range(24))
    for rank in range(3):
        assert rm.deal_batches(24, 2, 3, rank, 3) == whole[:, rank::3].tolist()


def test_ranks_share_out_one_endless_stream_of_queries():
    write_rows("numbers.jsonl", [{"query": str(number)} for number in range(12)])
    config, tokenizer = open_model()

    def take(count, rank, ranks):
        stream = ppo.QueryStream(ppo.Task("numbers.jsonl"), tokenizer, config, 1, as_rank(rank, ranks))
        return unpadded(stream.take(count)[0]) + unpadded(stream.take(count)[0])

    whole = take(12, 0, 1)
    assert whole[:12] != whole[12:]
    assert sorted(whole[:12]) == sorted(whole[12:])
    for rank in range(3):
        assert take(4, rank, 3) == whole[rank::3]


def test_each_rank_has_its_own_seed():
    ppo.seed_rank(5, 2)
    assert torch.initial_seed() == 200011


def test_statistics_and_the_kl_coefficient_are_global(monkeypatch):
    """A second rank, whose every number is 3 more than the first's."""

    def gather(_, data):
        return recursively_apply(lambda tensor: torch.cat([tensor, tensor + 3 * tensor.is_floating_point()]), data)

    monkeypatch.setattr(Accelerator, "gather", gather)
    calls = spy(monkeypatch, ppo, "collect_rollout")
    result = run(ppo, "--rewards.adaptive_kl.target 1.4 --rewards.adaptive_kl.horizon 160")
    first = result.metrics[0]
    assert first["objective/scores"] == pytest.approx(calls[0][1].scores.mean().item() + 1.5)
    assert first["objective/kl"] == 1.5
    assert first["ppo/val/advantage_var"] == pytest.approx(1 + 1.5**2)
    assert series(result, "objective/kl_coef") == pytest.approx([0.15, 0.15 * (1 + (1.5 / 1.4 - 1) * 16 / 160)])
