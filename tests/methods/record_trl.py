"""Record what TRL's own trainers compute, in trl.json: `pip install trl==1.20.0; PYTHONPATH=tests python THIS_FILE`.

Each trains a tiny model for four steps. The last has moved from both its sampler and its reference, so clips bite.
"""

import contextlib
import json
import tempfile
from pathlib import Path

import torch
import trl
from datasets import Dataset
from support import EOS, comparisons, make_likely, save_model
from transformers import AutoModelForCausalLM, AutoTokenizer

COMMON = {"max_steps": 4, "learning_rate": 3e-3, "beta": 0.3, "use_cpu": True, "bf16": False, "report_to": "none"}
COMMON |= {"per_device_train_batch_size": 8, "gradient_checkpointing": False, "disable_dropout": True}
ONLINE = {"num_generations": 4, "num_iterations": 2, "max_completion_length": 6, "epsilon": 0.1, "epsilon_high": 0.15}
CASES = {  # by our flags
    "grpo": {"loss_type": "grpo", "use_bias_correction_kl": False},
    "grpo --ppo.token_weights token --ppo.kl_estimator k3_ratio": {},  # TRL's defaults
    "grpo --ppo.token_weights constant --ppo.kl_estimator k3_ratio --ppo.no_whiten_advantages": {
        "loss_type": "dr_grpo",
        "scale_rewards": "none",
    },
    "rloo": {},
    "dpo": {},
    "dpo --loss ipo": {"loss_type": "ipo"},
    "dpo --label_smoothing 0.2": {"loss_type": "robust", "label_smoothing": 0.2},
}


def score(completion_ids, **_):
    return [sum(ids) % 7 / 2 for ids in completion_ids]


@torch.no_grad()
def logprobs(model, rows):
    """By stock transformers, a row at a time."""
    each = (model(torch.tensor([p + r])).logits[0, len(p) - 1 : -1].log_softmax(-1)[range(len(r)), r] for p, r in rows)
    return [row.tolist() for row in each]


def rows_of(inputs):
    if "prompt_ids" not in inputs:
        masks = inputs["attention_mask"] - inputs["completion_mask"], inputs["completion_mask"]
        parts = [(inputs["input_ids"], mask) for mask in masks]
    else:
        parts = [(inputs[f"{name}_ids"], inputs[f"{name}_mask"]) for name in ("prompt", "completion")]
    return list(
        zip(*([row[real > 0].tolist() for row, real in zip(*part, strict=True)] for part in parts), strict=True)
    )


def record(method, settings):
    steps, reference = [], AutoModelForCausalLM.from_pretrained("base").eval()

    class Trainer(getattr(trl, f"{method}Trainer")):
        def compute_loss(self, model, inputs, **options):
            loss, rows = super().compute_loss(model, inputs, **options), rows_of(inputs)
            order = sorted(range(len(rows)), key=lambda n: n if method == "DPO" else rows[n])  # it shuffles the groups
            rows, advantages = [rows[n] for n in order], inputs.get("advantages", torch.zeros(len(rows)))[order]
            step = {"new": logprobs(model, rows), "reference": logprobs(reference, rows), "loss": loss.item()}
            if method != "DPO":
                step |= {"scores": score([ids for _, ids in rows]), "advantages": advantages.tolist()}
            steps.append(step)
            return loss

    rows = [
        {"prompt": f"{n} {row['query']}"} | dict(zip(("chosen", "rejected"), row["responses"], strict=True))
        for n, row in enumerate(comparisons(32))
    ]
    args = getattr(trl, f"{method}Config")("out", **COMMON, **settings, **({} if method == "DPO" else ONLINE))
    more = {} if method == "DPO" else {"reward_funcs": score}
    tokenizer = AutoTokenizer.from_pretrained("base", pad_token="<|endoftext|>", padding_side="left")
    Trainer("base", args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **more).train()
    return steps[-1] | ({} if method == "DPO" else {"old": steps[-2]["new"]})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        save_model("base", resid_pdrop=0.0, attn_pdrop=0.0, embd_pdrop=0.0)
        make_likely(EOS)
        found = {flags: record(flags.split()[0].upper(), settings) for flags, settings in CASES.items()}
    rounded = json.loads(json.dumps(found), parse_float=lambda text: round(float(text), 7))
    Path(__file__).with_name("trl.json").write_text(json.dumps({"version": trl.__version__, "cases": rounded}) + "\n")
