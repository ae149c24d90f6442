"""Write a model of a given shape with random weights, for measuring speed and memory with no download.

    python benchmark/random_model.py facebook/opt-1.3b models/random-1.3b

The weights are in fp16, as OPT's are, and are made a part at a time, so they need not fit in memory. The tokenizer is
made on the spot: a space and a small letter are one token.
"""

import argparse
import json
import shutil
import string
import sys
import tempfile
from pathlib import Path


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", help="a name in shapes.json, a config.json, a model's folder or a Hub id")
    parser.add_argument("folder", type=Path, help="where to write the model")
    return parser


if __name__ == "__main__" and {"-h", "--help"} & set(sys.argv):  # it need not wait seconds for the libraries below
    make_parser().parse_args(["--help"])

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from lm_human_preference_details.engine.shapes import open_config

PART = 2**28  # weights in one file
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write_tokenizer(folder: Path) -> None:
    merges = [("Ġ", letter) for letter in string.ascii_lowercase]
    tokens = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)


def write_weights(skeleton: torch.nn.Module, folder: Path) -> None:
    parts: dict[str, dict[str, torch.Size]] = {}
    count = 0
    for name, weight in skeleton.named_parameters():
        parts.setdefault(f"model-{count // PART:05d}.safetensors", {})[name] = weight.shape
        count += weight.numel()

    def draw(name: str, shape: torch.Size) -> torch.Tensor:
        is_scale = len(shape) == 1 and name.endswith("weight")
        return torch.empty(shape, device=DEVICE).normal_(float(is_scale), 0.02).half().cpu()

    for file, shapes in parts.items():
        save_file({name: draw(name, shape) for name, shape in shapes.items()}, folder / file)
    index = {"metadata": {}, "weight_map": {name: file for file, shapes in parts.items() for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    if args.folder.exists():
        parser.exit(2, f"error: {args.folder} already exists; choose another folder\n")
    try:
        config = open_config(args.shape)
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(config)
        args.folder.parent.mkdir(parents=True, exist_ok=True)
        if 2 * skeleton.num_parameters() > shutil.disk_usage(args.folder.parent).free:
            raise OSError(f"the disk has no room for {2e-9 * skeleton.num_parameters():.1f} GB")
        with tempfile.TemporaryDirectory(dir=args.folder.parent) as place:  # the folder appears whole or not at all
            draft = Path(place, "model")
            config.update({"dtype": torch.float16, "bos_token_id": 0, "eos_token_id": 0})
            config.save_pretrained(draft)
            write_tokenizer(draft)
            torch.manual_seed(1)
            write_weights(skeleton, draft)
            draft.rename(args.folder)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {str(error).splitlines()[0]}; check the shape and the folder\n")


if __name__ == "__main__":
    main()
