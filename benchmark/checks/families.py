"""Try every causal family that transformers can build tiny, and print the table of docs/chat.md.

    python benchmark/checks/families.py [FAMILY ...]

Each trainer runs on a random model. What it saves then goes through our path in padded batches, and through stock
transformers a row at a time, on other tokens and lengths than the trainers' own check at start-up uses.
"""

import argparse
import contextlib
import io
import json
import re
import sys
import tempfile
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", help="model types, such as gemma3; by default all")
    return parser.parse_args()


if __name__ == "__main__":  # --help need not wait seconds for the libraries below
    parse_args()

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lm_human_preference_details.engine.logprobs import read_responses
from lm_human_preference_details.engine.pretrained import open_pretrained
from lm_human_preference_details.engine.sampling import sample
from lm_human_preference_details.methods.reward_models import ScoringModel
from lm_human_preference_details.methods.sft import padded_logprobs
from lm_human_preference_details.settings.common import RewardSource, Task
from lm_human_preference_details.settings.errors import InputError, first_line
from lm_human_preference_details.train_policy_accelerate import left_pad, pick

TOLERANCE, EQUAL = 1e-3, "equal"
# The first pattern that fits the name of a config's number gives its tiny value.
SIZES = {
    r"(pad|bos|eos|sep|decoder_start)_token_id|(pad|bos|eos)_index": 0,
    r"\w*token_(id|index)": 299,
    # Longer than the rows of the trainers' own check, as in a real model, but shorter than ours.
    r"(sliding_|attention_)?window(_size)?|attention_chunk_size": 16,
    r"\w*vocab_size\w*": 300,
    r"num_kv_shared_layers|num_nextn_predict_layers|\w*mtp\w*": 0,
    r"first_k_dense_replace|num_dense_layers|n_groups?|topk_group|num_expert_groups?": 1,
    r"num_experts_per_tok\w*|moe_top_?k|moe_k|top_k\w*|num_selected_experts": 2,
    r"\w*num_\w*experts|n_\w+_experts|expert_num": 4,
    r"(num_(hidden_|decoder_|encoder_)?|n_|decoder_|encoder_)layers?|depth|num_blocks": 4,
    r"index(er)?_(num|kv)_heads": 1,
    r"attention_head_dim|mamba_d_head|mamba_head_?dim": 32,
    r"\w*heads?|head_num": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"\w*head_(dim|size)|kv_channels|\w*d_head|d_kv|\w*lora_rank|\w*(d_state|state_size|chunk_size)": 16,
    r"\w*(intermediate_size\w*|ffn\w*_(dim|size)|d_ff|dim_ff|dff|d_inner|n_inner)": 64,
    r"mamba_d_ssm": 128,
    r"\w*hidden_size\w*|n_embd|d_model|emb_dim|\w*embed\w*_(dim|size)|lru_width": 64,
}
ALSO_IF_UNSET = r"num_key_value_heads|eos_token_id|head_dim|num_experts_per_tok|n_\w+_experts|unpadded_vocab_size"
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 2048, "compress_ratio": 2}
# Where sizes must agree in a way that their names do not tell.
OWN_SIZES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0}},
    "dory": {"sliding_window": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "moshi": {"sliding_window": 3000},  # its whole context, as in the real one
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in INDEXER.items()},
    "xlnet": {"d_head": 16},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    **dict.fromkeys(("zamba", "zamba2"), {"attention_hidden_size": 128}),
    "zaya": {"num_experts_per_tok": 1},
}
TEXTS = ["Why is it so?", " It is.", "Well", " no, not at all"]
COMMON = "--base_model base --task.query_length 16 --task.response_length 4 --checkpoint_every 0 --no_cuda"
QUERIES = "--task.query_dataset rows.jsonl --task.stop_at_eos"
STAGES = {
    "SFT": ("sft", "--dataset rows.jsonl --eval_dataset rows.jsonl --local_batch_size 4"),
    "Reward": (
        "reward",
        f"{QUERIES} --label_dataset rows.jsonl --local_batch_size 2 --local_rollout_batch_size 4 "
        "--local_normalize_samples 4",
    ),
    "PPO": (
        "policy",
        f"{QUERIES} --rewards.function reward.py:score --ppo.local_batch_size 8 --ppo.total_episodes 8 "
        "--ppo.noptepochs 1",
    ),
}


def shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of a config's settings that must change. The config derives the others anew."""
    layers = next((settings[name] for name in ("num_hidden_layers", "num_layers") if settings.get(name)), 0)
    small: dict[str, Any] = {"is_decoder": True} if "is_decoder" in settings else {}
    for name, value in settings.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, dict) and name.endswith("_config") and name != "per_layer_config":
            small[name] = {key: entry for key, entry in value.items() if key != "per_layer_config"} | shrunk(value)
        elif isinstance(value, list) and len(value) == layers:  # one entry a layer: keep each kind
            small[name] = (list({repr(kind): kind for kind in value}.values()) * 4)[:4]
        elif size is not None and (type(value) is int or re.fullmatch(ALSO_IF_UNSET, name)):
            small[name] = size
    if settings.get("qk_rope_head_dim"):  # latent attention
        small |= {name: size for name, size in (("head_dim", 8), ("qk_head_dim", 16)) if name in settings}
    return small


def save_tiny(family: str, folder: str = "base", **settings: Any) -> None:
    """With a tokenizer of bytes. It fails unless stock transformers can load and run the model."""
    wanted = shrunk(AutoConfig.for_model(family).to_dict()) | OWN_SIZES.get(family, {}) | settings
    config = AutoConfig.for_model(family, **wanted)
    has_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING  # its checkpoints hold both parts
    kind = transformers.AutoModelForImageTextToText if has_images else AutoModelForCausalLM
    with torch.device("meta"):
        size = kind.from_config(config).num_parameters()
    if size > 1e8:
        raise ValueError(f"{size:,} weights")
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32)
    for weight in (weight for weight in model.parameters() if weight.ndim == 2):
        torch.nn.init.normal_(weight, std=0.1)  # so that context and position matter
    model.save_pretrained(folder)
    alphabet = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>").save_pretrained(folder)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.arange(1, 20)[None]).logits
    if logits.shape[:2] != (1, 19) or not logits.isfinite().all():
        raise ValueError("no logits")


@torch.no_grad()
def gap_from_stock(stage: str, folder: str) -> float:
    """The largest, in the log-probs or scores of the model that this stage saved."""
    saved = open_pretrained(folder, "--base_model")
    rows = [torch.randint(1, 257, (length,)).tolist() for length in (45, 4, 26)]
    ids = left_pad(rows, torch.device("cpu"))
    if stage == "Reward":
        stock = AutoModelForSequenceClassification.from_pretrained(folder)
        scores = (
            torch.cat([stock(torch.tensor([row])).logits[:, 0] for row in rows]) + saved.config.reward_model["offset"]
        )
        reward = ScoringModel(RewardSource(folder), "--rewards.trained_model", Task("", 1, 1))
        return (reward.reward_model()(ids) - scores).abs().max().item()
    lm, stock = saved.load(AutoModelForCausalLM), AutoModelForCausalLM.from_pretrained(folder)
    responses = sample(lm, ids, 5, temperature=1e-6).ids  # the likeliest tokens
    pairs = zip(rows, responses.tolist(), strict=True)
    expected = torch.cat([stock(torch.tensor([row + more])).logits[:, -6:-1].log_softmax(-1) for row, more in pairs])
    ours = read_responses(lm, ids, responses, 1)[0] if stage == "PPO" else padded_logprobs(lm, ids, responses)
    return (ours - torch.stack([pick(expected, responses), expected.amax(-1)])).abs().max().item()


def cause(message: str) -> str:
    """A refusal, without what differs from family to family."""
    for pattern, short in {
        "no sequence classifier|as a sequence classifier": "refused: transformers has no classifier for it",
        "no head on its trunk": "refused: its classifier is no plain head",
        "cannot open a saved": "refused: transformers cannot open what it saves",
        r"in (\w+), a padded batch": r"refused: \1 differs from stock",
        r"cannot use .* in (\w+) \(": r"refused: our \1 fails on it",
    }.items():
        if found := re.search(pattern, message):
            return found.expand(short)
    return f"refused: {message}"


def outcome(stage: str) -> str:
    trainer, flags = STAGES[stage]
    methods, settings = (
        import_module(f"lm_human_preference_details.{part}.{trainer}") for part in ("methods", "settings")
    )
    try:
        methods.train(settings.parse_args(f"{COMMON} {flags} --save_path {stage}".split()))
    except InputError as error:
        has_trained = any(Path("runs").glob(f"train_{trainer}_*"))
        return f"FAILS LATE: {error}" if has_trained else cause(str(error))
    gap = gap_from_stock(stage, stage)
    return EQUAL if gap <= TOLERANCE else f"DIFFERS by {gap:.2g}"


def try_family(family: str) -> dict[str, str]:
    """Each stage's outcome, or nothing if there is no tiny model."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        try:
            save_tiny(family)
        except Exception as error:
            print(f"{family}: not built ({first_line(error)})", file=sys.stderr)
            return {}
        rows = [{"query": text, "response": TEXTS[1], "responses": TEXTS[1::2], "best": 0} for text in TEXTS]
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        Path("reward.py").write_text("def score(queries, responses):\n    return list(map(len, responses))\n")
        results = {}
        for stage in STAGES:
            try:
                with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                    results[stage] = outcome(stage)
            except Exception as error:
                results[stage] = f"CRASHES: {error!r:.200}"
    print(f"{family}: {results}", file=sys.stderr, flush=True)
    return results


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    groups = defaultdict(list)
    for family in parse_args().families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with contextlib.redirect_stdout(sys.stderr):  # or a library's notices would land in the table
            groups[tuple(try_family(family).values())].append(family)
    unbuilt = groups.pop((), [])
    print(f"| {' | '.join(STAGES)} | Families |\n" + "| --- " * (len(STAGES) + 1) + "|")
    for results, families in sorted(groups.items()):
        print(f"| {' | '.join(results)} | {len(families)}: {', '.join(families)} |")
    print(f"\nNot built tiny, and so not tried ({len(unbuilt)}): {', '.join(unbuilt)}.")
    sys.exit(any(not result.startswith((EQUAL, "refused")) for results in groups for result in results))


if __name__ == "__main__":
    main()
