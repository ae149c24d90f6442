"""Put two public samples of the TL;DR set in the 2020 template, for summarize_small.sh.

    python benchmark/recipes/tldr_posts.py SAMPLES OUTPUT_DIR --tokenizer EleutherAI/pythia-70m --query_length 128

SAMPLES holds references.jsonl.gz, with `subreddit`, `title`, `instruction` and the author's `gold_response`; and
prompts.jsonl.gz, with a `prompt` that has one newline between its parts. Each gives a file for lmhp-prepare.
"""

import argparse
import gzip
import json
import re
from pathlib import Path
from typing import Any

from lm_human_preference_details.prepare.published import POST_TEMPLATE, as_response, open_tokenizer, shorten
from lm_human_preference_details.settings.errors import as_command, explained
from lm_human_preference_details.text.basics import encode

PROMPT = re.compile(r"SUBREDDIT: r/(?P<subreddit>.*?)\nTITLE: (?P<title>.*?)\nPOST: (?P<instruction>.*)\nTL;DR:", re.S)


def read(path: Path) -> list[dict[str, Any]]:
    with gzip.open(path) as file:
        return list(map(json.loads, file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("samples", type=Path, help="the folder of the two files")
    parser.add_argument("output_dir", type=Path, help="receives references.jsonl and prompts.jsonl; it must be empty")
    parser.add_argument("--tokenizer", required=True, help="the model whose tokens measure a query")
    parser.add_argument("--query_length", type=int, required=True, help="the most tokens of a post in its template")
    args = parser.parse_args()
    tokenizer = open_tokenizer(args.tokenizer)

    def as_row(post: Any) -> dict[str, str]:
        head, tail = POST_TEMPLATE[0].format(subreddit=post["subreddit"], title=post["title"]), POST_TEMPLATE[1]
        kept = shorten(post["instruction"], lambda text: len(encode(tokenizer, head + text + tail)) - args.query_length)
        return {"query": head + kept + tail}

    with explained(f"convert {args.samples}", "see --help for what it must hold"):
        posts = read(args.samples / "references.jsonl.gz")
        prompts: list[Any] = [PROMPT.match(row["prompt"]) for row in read(args.samples / "prompts.jsonl.gz")]
        titles = {post["title"] for post in posts}  # which the report may hold out
        files = {
            "references": [as_row(post) | {"response": as_response(post["gold_response"])} for post in posts],
            "prompts": [as_row(post) for post in prompts if post["title"] not in titles],
        }
        for name, rows in files.items():
            with (args.output_dir / f"{name}.jsonl").open("x") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
    print(f"Left out {len(prompts) - len(files['prompts'])} prompt(s) whose post also has a reference.")


if __name__ == "__main__":
    with as_command("run the command again"):
        main()
