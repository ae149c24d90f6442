"""With seven tokens and four slots, all 2,401 responses can be summed over, so PPO is held to the exact answer.

The most E[score] - β KL(π‖ρ) is β log E_ρ[exp(score / β)], at π ∝ ρ exp(score / β).
"""

import itertools
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from forks import PPO_FILE
from support import ppo, write_function, write_rows
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, GPT2Config, PreTrainedTokenizerFast

LETTERS, BETA = "abcdefg", 0.5
RESPONSES = torch.tensor(list(itertools.product(range(7), repeat=4)))
FLAGS = (
    "--base_model letters --task.query_dataset queries.jsonl --task.query_length 1 --task.response_length 4 "
    f"--task.temperature 1 --task.truncate_token None --rewards.kl_coef {BETA} --rewards.adaptive_kl.target None "
    "--ppo.local_batch_size 256 --ppo.total_episodes 51200 --ppo.noptepochs 2 --ppo.lr 3e-3 --save_path tuned"
)


def save_letters():
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("letters")
    sizes = {"vocab_size": 7, "n_positions": 8, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.1}
    AutoModelForCausalLM.from_config(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained("letters")


@torch.no_grad()
def logprobs_of_all(name):
    """After the query "a", by stock transformers."""
    logits = AutoModelForCausalLM.from_pretrained(name)(torch.nn.functional.pad(RESPONSES, (1, 0))).logits[:, :-1]
    return torch.distributions.Categorical(logits=logits.double()).log_prob(RESPONSES).sum(1)


@pytest.mark.parametrize("path", [PPO_FILE, ppo.__file__], ids=["minimal", "full"])
def test_ppo_copied_alone_makes_98_percent_of_the_best_gain(path):
    save_letters()
    write_rows("queries.jsonl", [{"query": "a"}])
    # No slot can be chosen alone: the score pays for a pair, and for ending as the response began.
    reward = write_function(
        "return [text.count('bc') + (text[0] == text[3]) - text.count('g') / 2 for text in responses]"
    )
    subprocess.run([sys.executable, shutil.copy(path, "alone.py"), *FLAGS.split(), *reward.split()], check=True)
    texts = ["".join(LETTERS[token] for token in row) for row in RESPONSES.tolist()]
    scores = torch.tensor(runpy.run_path("reward.py")["score"](None, texts))
    start, tuned = logprobs_of_all("letters"), logprobs_of_all("tuned")
    before, best = start.exp() @ scores.double(), BETA * (start + scores / BETA).logsumexp(0)
    share = (tuned.exp() @ (scores - BETA * (tuned - start)) - before) / (best - before)
    print(f"{share:.2%} of the best gain")
    assert 0.98 <= share <= 1
