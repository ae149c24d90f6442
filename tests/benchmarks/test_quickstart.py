"""The quickstart's own parts: the download's check, the report, and skipping what is done."""

import hashlib
import io
import json
import re
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from support import ROOT, call, ppo, ppo_script, rm_script, run, spy

from benchmark.recipes import fetch_ratings, quickstart_report


def archive_of(name, data):
    buffer, entry = io.BytesIO(), tarfile.TarInfo(f"folder/{name}")
    entry.size = len(data)
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        tar.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def test_ratings_come_only_from_the_expected_archive(monkeypatch, refused):
    archive = archive_of("hutto_ICWSM_2014.tar.gz", archive_of("movieReviewSnippets_GroundTruth.txt", b"rows"))
    monkeypatch.setattr(fetch_ratings, "download", lambda: archive)
    refused(fetch_ratings, "ratings.tsv", "wrong SHA-256")
    monkeypatch.setattr(fetch_ratings, "SHA256", hashlib.sha256(archive).hexdigest())
    call(fetch_ratings, "ratings.tsv")
    assert Path("ratings.tsv").read_bytes() == b"rows"
    refused(fetch_ratings, "ratings.tsv", "already exists")


@pytest.mark.parametrize(("texts", "share"), [(["a b c", "A b"], 2 / 3), (["a a a a a"], 1 / 4), (["\n\n"], 0)])
def test_distinct_word_pairs(texts, share):
    assert quickstart_report.distinct_word_pairs(texts) == share


def test_the_commonest_phrase_counts_once_a_text_whatever_its_punctuation():
    texts = ['Good," he said. It was', "he said it, he said it", "she said it", ""]
    assert quickstart_report.commonest_phrase(texts) == ("he said it", 0.5)


def test_the_report_counts_verdicts_once(monkeypatch, capsys):
    def judge(texts):
        return [{"label": "POSITIVE" if "e" in text else "NEGATIVE"} for text in texts]

    monkeypatch.setattr(quickstart_report, "pipeline", lambda *_, **__: judge)
    measured = spy(monkeypatch, quickstart_report, "measure")
    run(ppo, "--save_path policy")
    for _ in range(2):
        call(quickstart_report, ". data/train/queries.jsonl --count 20")
    report = json.loads(Path("report.json").read_text())
    assert len(measured) == 1
    assert report["kl"] > 0
    for column, model in enumerate(["before", "after"], 1):
        assert report[model]["positive"] == sum("e" in row[column] for row in report["samples"]) / 20
    output, words = capsys.readouterr().out, sum(len(row[2].split()) for row in report["samples"]) / 20
    assert output.count("20 held-out queries") == 2
    assert re.search(rf"words a response .* {words:.1f} ", output)


def planned(*variables):
    """The flags of each program that `make quickstart` would run."""
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, name)
    plan = subprocess.check_output(["make", "-n", "quickstart", *variables], text=True).replace("\\\n", "")
    return {name: shlex.split(flags) for name, flags in re.findall(r"(\w+(?=\.py )|lmhp-\w+)\S* (.*)", plan)}


def test_the_recipes_flags_train_a_tiny_model():
    plan = planned("DATA=data", "FLAGS=--base_model base")
    call(rm_script, "", *plan["train_reward_accelerate"], "--labels.num_train", "16")
    call(ppo_script, "", *plan["train_policy_accelerate"], "--ppo.total_episodes", "32")
    assert Path("models/quickstart/policy/critic/config.json").exists()


def test_make_skips_what_is_done():
    stages = [
        "fetch_ratings",
        "lmhp-prepare",
        "train_reward_accelerate",
        "train_policy_accelerate",
        "quickstart_report",
    ]
    results = ["data/movie_reviews.tsv", "data/quickstart", "models/quickstart/reward", "models/quickstart/policy"]
    assert list(planned()) == stages
    for done, result in enumerate(results, 1):
        Path(result).mkdir(parents=True)
        assert list(planned()) == stages[done:]
