"""Compare what benchmark/recipes/chat.sh made with stock transformers, on 100 held-out comparisons."""

import argparse
import sys
from pathlib import Path


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the prepared folder")
    parser.add_argument("models", type=Path, help="the folder that holds reward/ and policy/")
    return parser.parse_args()


if __name__ == "__main__":  # --help need not wait seconds for the libraries below
    parse_args()

import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lm_human_preference_details.engine.pretrained import open_pretrained
from lm_human_preference_details.methods.reward_models import ScoringModel
from lm_human_preference_details.settings.common import RewardSource, Task
from lm_human_preference_details.settings.records import training_record
from lm_human_preference_details.text.chat import Prompter
from lm_human_preference_details.text.comparisons import ItemReader
from lm_human_preference_details.text.cutting import Cuts
from lm_human_preference_details.text.fields import read_query
from lm_human_preference_details.text.rows import read_rows


@torch.no_grad()
def main() -> None:
    args = parse_args()
    transformers.logging.disable_progress_bar()
    name = str(args.models / "reward")
    reward = ScoringModel(RewardSource(name), "MODELS", Task(stop_at_eos=True, lengths_from_data=True))
    reward.load(lambda model: model.eval(), 4, torch.float32)
    policy = open_pretrained(str(args.models / "policy"), "MODELS")
    stock, scorer = AutoTokenizer.from_pretrained(name), AutoModelForSequenceClassification.from_pretrained(name)
    rows, offset = read_rows(args.data, "comparisons", "DATA", True)[:100], reward.saved["offset"]

    same, gap = 0, 0.0
    for place, row in rows:
        query, texts = read_query(row, place, policy.codec), [text.removeprefix(" ") for text in row["responses"]]
        turns = row.get("messages") or [{"role": "user", "content": row["query"]}]
        prompt = stock.apply_chat_template(turns, add_generation_prompt=True).input_ids
        whole = [
            stock.apply_chat_template([*turns, {"role": "assistant", "content": text}]).input_ids for text in texts
        ]
        item = ItemReader(policy.codec, True, policy.context).item(row, place, None, Cuts())
        same += Prompter(policy.codec)(query) == prompt and item.sequences == whole
        expected = torch.cat([scorer(torch.tensor([ids])).logits[:, 0] for ids in whole]) + offset
        gap = max(gap, (reward.score_texts([query] * len(texts), texts) - expected).abs().max().item())

    talks = sum(len(row.get("messages", [])) > 1 for _, row in rows)
    print(f"{same} of {len(rows)} rows ({talks} with earlier turns) have the ids of apply_chat_template.")
    print(f"Scores differ by at most {gap:.1e} from stock's, once the saved offset of {offset:.4f} is added.")
    report = training_record(Path(name))["held_out"]
    figures = "{accuracy:.1%} ({accuracy_low:.1%} to {accuracy_high:.1%}) of {items}; longer wins {longer_wins:.1%}"
    print(f"Held-out accuracy: {figures.format(**report)}.")
    sys.exit(same < len(rows) or gap > 1e-3)


if __name__ == "__main__":
    main()
