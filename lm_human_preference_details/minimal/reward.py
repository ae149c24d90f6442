"""Fit a reward model to human comparisons, as in Ziegler et al. (2019). Copy this file, and change it.

    python reward.py --base_model distilbert/distilgpt2 --label_dataset data/mine --task.query_dataset data/mine

From one seed it does what train_reward_accelerate.py does, within rounding. That file is faster, and has more flags.
Shapes: B items, N responses an item, L tokens, T in a response, V vocabulary. A13 and so on are in docs/details.md.
"""

import copy
import itertools
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, set_seed

PAD = -1  # A4: outside every vocabulary
Rows = list[list[int]]
Item = tuple[Rows, int]  # one judgement: N times a prompt with a response, and the index of the best


@dataclass
class Task:
    query_dataset: str = "books"  # give a folder from lmhp-prepare, or JSON lines that each hold a `query`
    query_length: int = 64  # the most tokens of a query to sample on
    keep_end: bool = True  # a long query keeps its last tokens; otherwise its first
    response_length: int = 24  # tokens sampled for each response
    temperature: float = 0.7  # divides the logits in sampling


@dataclass
class Args:
    base_model: str = "gpt2"  # pretrained model and tokenizer: a Hub id or a folder
    save_path: str = "models/reward"  # a new folder for the reward model; empty saves nothing
    seed: int = 1  # seeds the new head, the order of the data and the samples
    cuda: bool = True  # use a GPU if there is one
    label_dataset: str = "sentiment/offline_5k.json"  # give a folder from lmhp-prepare, or a comparisons.jsonl
    local_batch_size: int = 4  # items a step
    lr: float = 5e-5  # Adam's starting rate
    eps: float = 1e-5  # Adam's epsilon
    local_rollout_batch_size: int = 512  # responses that are sampled at once
    local_normalize_samples: int = 256  # samples to normalise on, rounded up to whole rollout batches
    task: Task = field(default_factory=Task)


def left_pad(rows: Rows, device: torch.device) -> Tensor:
    """B lists of ids -> [B, the longest], so that every row ends in the last column."""
    width = max(map(len, rows))
    return torch.tensor([[PAD] * (width - len(row)) + row for row in rows], device=device)


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


def as_ids(tokenizer: Any, *turns: list[int]) -> list[int]:
    """A3: a query and any response, in the model's chat template if it has one, or else after any BOS."""
    if not tokenizer.chat_template:
        return sum(turns, [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id])
    chat = [{"role": ("user", "assistant")[n], "content": tokenizer.decode(ids)} for n, ids in enumerate(turns)]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=len(turns) == 1).input_ids


def model_inputs(ids: Tensor, start: int = 0) -> dict[str, Tensor]:
    """A4: pads are hidden from attention and take up no position. ids [B, L]; columns before `start` are cached."""
    real = (ids != PAD).long()
    positions = real.cumsum(1) - real
    return {"input_ids": ids.clamp(min=0)[:, start:], "position_ids": positions[:, start:], "attention_mask": real}


class RewardModel(nn.Module):
    """A9: a language model's trunk, a linear head on the last token, and a trainable gain and bias."""

    def __init__(self, lm: Any) -> None:
        super().__init__()
        self.trunk, self.head = lm.base_model, nn.Linear(lm.get_input_embeddings().embedding_dim, 1)
        nn.init.normal_(self.head.weight, std=1 / math.sqrt(self.head.in_features + 1))
        nn.init.zeros_(self.head.bias)
        self.gain, self.bias = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))

    def forward(self, ids: Tensor) -> Tensor:
        """[B, L] -> scores [B]."""
        hidden = self.trunk(**model_inputs(ids), use_cache=False).last_hidden_state[:, -1]
        return self.gain * self.head(hidden)[:, 0] + self.bias


def judge(model: RewardModel, items: list[Item]) -> tuple[Tensor, Tensor]:
    """A11: the scores of an item's responses are the logits of which one people chose. -> loss, accuracy [B]."""
    flat = model(left_pad([row for rows, _ in items for row in rows], model.gain.device))
    by_item = list(flat.split([len(rows) for rows, _ in items]))
    scores = nn.utils.rnn.pad_sequence(by_item, batch_first=True, padding_value=-math.inf)  # [B, N]; N may vary
    best = torch.tensor([index for _, index in items], device=scores.device)
    return F.cross_entropy(scores, best, reduction="none"), (scores >= scores.gather(1, best[:, None])).sum(1) == 1


def sample(lm: Any, ids: Tensor, task: Task) -> Tensor:
    """A5: continue each row from the whole of softmax(logits / τ), with no top-k. [B, L] -> responses [B, T]."""
    cache, cached = None, 0
    for _ in range(task.response_length):
        output = lm(**model_inputs(ids, cached), cache=cache, use_cache=True, logits_to_keep=1)
        cache, cached = output.cache, ids.shape[1]
        cdf = (output.logits[:, -1] / task.temperature).softmax(-1).cumsum(-1)  # [B, V]
        draw = (1 - torch.rand(len(ids), 1, device=ids.device)) * cdf[:, -1:]
        ids = torch.cat([ids, torch.searchsorted(cdf, draw)], dim=1)
    return ids[:, -task.response_length :]


@torch.no_grad()
def normalize(model: RewardModel, reference: Any, queries: Iterator[list[int]], tokenizer: Any, args: Args) -> None:
    """A13: the reference's own samples get mean 0 and deviation 1, so that PPO starts on a known scale."""
    size, device, batches = args.local_rollout_batch_size, reference.device, []
    for _ in range(0, args.local_normalize_samples, size):
        asked = list(itertools.islice(queries, size))
        said = sample(reference, left_pad([as_ids(tokenizer, query) for query in asked], device), args.task).tolist()
        batches.append(model(left_pad([as_ids(tokenizer, *pair) for pair in zip(asked, said, strict=True)], device)))
    deviation, mean = torch.std_mean((torch.cat(batches) - model.bias) / model.gain, correction=0)
    model.gain[0], model.bias[0] = 1 / deviation, -mean / deviation


def fit(model: RewardModel, items: list[Item], args: Args) -> None:
    """A12: one shuffled epoch, with a rate that falls to 0."""
    batches = np.random.default_rng(args.seed).permutation(len(items)).reshape(-1, args.local_batch_size)
    adam = torch.optim.Adam(model.parameters())
    for step, batch in enumerate(batches):
        loss = judge(model, [items[index] for index in batch])[0].mean()
        loss.backward()
        # A27: TensorFlow's Adam adds eps before it corrects the bias. That is a larger eps at first, so gentler steps.
        eps = args.eps / math.sqrt(1 - 0.999 ** (step + 1))
        adam.param_groups[0].update(lr=args.lr * (1 - step / len(batches)), eps=eps)
        adam.step()
        adam.zero_grad()
        print(f"{step + 1}/{len(batches)} loss {loss.item():.4f}", flush=True)


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def read_rows(path: Path, in_folder: str) -> list[dict[str, Any]]:
    lines = (path / in_folder if path.is_dir() else path).read_text("utf-8-sig").split("\n")
    return [json.loads(line) for line in lines if line.strip()]


def read_item(row: dict[str, Any], tokenizer: Any) -> Item:
    require(not (tokenizer.chat_template and "messages" in row), "conversations need the full trainer")
    texts = [text.removeprefix(" ") if tokenizer.chat_template else text for text in row["responses"]]
    require(len(texts) > 1 and row["best"] in range(len(texts)), f"`best` picks none of two or more in {row}")
    rows = [as_ids(tokenizer, encode(tokenizer, row["query"]), encode(tokenizer, text)) for text in texts]
    require(all(0 < len(ids) <= tokenizer.model_max_length for ids in rows), f"a text is empty or too long in {row}")
    return rows, int(row["best"])


def load_items(path: Path, tokenizer: Any, batch_size: int) -> tuple[list[Item], list[Item]]:
    """A10: those to train on, in whole batches, and those held out: a folder's own, or else the last tenth."""
    items = [read_item(row, tokenizer) for row in read_rows(path, "train/comparisons.jsonl")]
    side = next((path / name for name in ("valid", "test") if (path / name).is_dir()), None)
    count = (len(items) if side else len(items) * 9 // 10) // batch_size * batch_size
    held_out = [read_item(row, tokenizer) for row in read_rows(side, "comparisons.jsonl")] if side else items[count:]
    print(f"Of {len(items)} comparisons, the first {count} train. {len(held_out)} are held out.")
    return items[:count], held_out


def load_queries(task: Task, tokenizer: Any, seed: int) -> Iterator[list[int]]:
    """A1, A28: cut to length, and shuffled anew for each pass, without end."""
    whole = [encode(tokenizer, row["query"]) for row in read_rows(Path(task.query_dataset), "train/queries.jsonl")]
    cut = [ids[-task.query_length :] if task.keep_end else ids[: task.query_length] for ids in whole]
    require(cut and all(cut) and task.temperature > 0, "a query is empty, or the temperature is not above 0")
    return (cut[index] for rng in itertools.repeat(np.random.default_rng(seed)) for index in rng.permutation(len(cut)))


def save(model: RewardModel, tokenizer: Any, args: Args) -> None:
    """As a stock sequence classifier. Its head has no bias, so the config holds the constant that its scores lack."""
    classifier = AutoModelForSequenceClassification.from_pretrained(args.base_model, num_labels=1, dtype=torch.float32)
    classifier.base_model.load_state_dict(model.trunk.state_dict())
    classifier.score.weight.data = (model.gain * model.head.weight).detach().cpu()
    offset, chat = (model.gain * model.head.bias + model.bias).item(), bool(tokenizer.chat_template)
    classifier.config.reward_model = {"format_version": 2, "offset": offset, "eos": False, "chat_template": chat}
    classifier.config.reward_model["whole_exchange"], classifier.config.reads_bos = chat, True  # BOS, if it has one
    classifier.save_pretrained(args.save_path)
    tokenizer.save_pretrained(args.save_path)


def train(args: Args) -> None:
    try:
        require(not args.save_path or not Path(args.save_path).exists(), "--save_path already exists")
        Path(args.save_path).parent.mkdir(parents=True, exist_ok=True)
        tokenizer = AutoTokenizer.from_pretrained(args.base_model, sanitize_control_tokens=True)  # text stays text
        items, held_out = load_items(Path(args.label_dataset), tokenizer, args.local_batch_size)
        queries = load_queries(args.task, tokenizer, args.seed)
        require(items and held_out, "there are too few comparisons for one batch and a held-out check")
    except Exception as error:
        print(f"error: {error!a:.300}; check the flags, and give data as lmhp-prepare writes it", file=sys.stderr)
        sys.exit(2)
    device = "cuda" if args.cuda and torch.cuda.is_available() else "cpu"
    # Fused attention would give Pythia a false gradient. A8: it loads in eval mode, and so has no dropout.
    lm = AutoModelForCausalLM.from_pretrained(args.base_model, dtype=torch.float32, attn_implementation="eager")
    set_seed(args.seed)
    model, reference = RewardModel(lm).to(device), copy.deepcopy(lm).to(device)
    set_seed(args.seed)
    normalize(model, reference, queries, tokenizer, args)
    fit(model, items, args)
    normalize(model, reference, queries, tokenizer, args)
    with torch.no_grad():
        print(f"Held-out accuracy: {np.mean([judge(model, [item])[1].item() for item in held_out]):.1%}")
    if args.save_path:
        save(model, tokenizer, args)


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__.splitlines()[0], use_underscores=True))
