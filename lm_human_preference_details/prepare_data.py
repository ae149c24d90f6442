"""Turn a file, a folder or a Hub dataset, as it happens to be, into the files that the trainers read.

1. Each file's container (JSON, a table, prose and so on) is told from its content, and yields rows.
2. The columns and their values tell where the prompt, the responses and the verdict are, and what the verdict means.
   Where a verdict allows two meanings, the run stops and prints a command for each. Unknown columns it shows.
3. Each row gives examples, or a reason to skip it. They wait on disk, where several people's votes are combined.
4. They are split by query, so that none is on both sides, and written as comparisons, demonstrations and queries.

docs/data.md and docs/formats.md list the layouts. Numbers such as B3 are the details listed in docs/details.md.

    python lm_human_preference_details/prepare_data.py data/movie_reviews.tsv --output_dir data/example
"""

import json
import math
import signal
import sys
from pathlib import Path
from typing import Any

if not __package__:  # run as a file, perhaps from a clone that is not installed
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lm_human_preference_details.prepare.agreement import combine
from lm_human_preference_details.prepare.columns import Ambiguous
from lm_human_preference_details.prepare.flags import GENERAL, Args, as_command_line
from lm_human_preference_details.prepare.layouts import RATED_TEXTS, read_table
from lm_human_preference_details.prepare.names import WHO
from lm_human_preference_details.prepare.questions import with_commands
from lm_human_preference_details.prepare.rows import Layout, Table, by_key, expect, side_of
from lm_human_preference_details.prepare.sources import find_tables
from lm_human_preference_details.prepare.splitting import Store, from_examples, from_ratings
from lm_human_preference_details.prepare.terminal import counted, say
from lm_human_preference_details.prepare.writing import FORMAT_VERSION, Tally, new_folder, require_prepared
from lm_human_preference_details.settings.errors import InputError, as_command, explained, require
from lm_human_preference_details.settings.parsing import parse


def prepare(args: Args) -> None:
    check_args(args)
    try:
        convert(args)
    except Ambiguous as ambiguity:
        raise with_commands(ambiguity, args) from None
    say(f"Saved {args.output_dir}")


def convert(args: Args) -> None:
    tally = Tally()
    sources = detect_all(args, tally)
    stand_alone = {layout.description.startswith(RATED_TEXTS) for _, layout in sources}
    require(len(stand_alone) == 1, f"{args.source} mixes {RATED_TEXTS} with other data; choose one kind with --only")
    with new_folder(Path(args.output_dir).resolve(), args.seed) as (output, store):
        tally.vote = store.vote
        for table, layout in sources:
            for row in counted(table.rows(), f"reading {table.name}"):
                store.place = f"{table.name} {row.place}" if len(sources) > 1 else row.place
                with tally.reading(store.place, output):
                    expect(not row.fault, row.fault)
                    fields = by_key(row.fields)
                    side = side_of(str(fields.get("split"))) or table.side
                    store.add(layout.read(fields), side, layout.others(row.fields))
        mappings = [layout.mapping for _, layout in sources]
        agreement = combine(store, tally, mappings)
        require_some(store, tally, args, mappings[0])
        for side, name, line in counted(
            (from_ratings if True in stand_alone else from_examples)(store, args), "writing"
        ):
            output.add(side, name, line)
        record = {"format_version": FORMAT_VERSION, "sources": mappings, "agreement": agreement}
        output.write("mapping.json", json.dumps(record, indent=2))
        output.show()


def require_some(store: Store, tally: Tally, args: Args, mapping: dict[str, Any]) -> None:
    """Where people tied every pair, the prompts alone are still of use."""
    (all_tied,) = store.run("SELECT min(is_tie) FROM examples").fetchone()
    if all_tied and isinstance(mapping.get("prompt"), list):
        judged = tuple(name for role in ("responses", "verdict") for name in mapping.get(role, []))
        kept = {flag: getattr(args, flag) for flag in (*GENERAL, "read_as", "encoding", "hub_config")}
        kept |= {"prompt_column": tuple(mapping["prompt"]), "ignore_columns": args.ignore_columns + judged}
        say("No pair has a winner. If the prompts alone are wanted:")
        say(f"  {as_command_line(Args(**kept))}")
    tally.show(args.source)
    require(not all_tied, f"no pair in {args.source} has a majority; have more people judge them")


def detect_all(args: Args, tally: Tally) -> list[tuple[Table, Layout]]:
    """Every file is judged before any is converted, so that a wrong one is refused early."""
    sources, missing = [], []
    for table in find_tables(args):
        columns, layout = read_table(table, args)
        columns.note, columns.vote = tally.note, lambda *vote: tally.vote(*vote)
        unused = columns.listing(key for key in columns.written if key not in columns.used)
        container = f"{table.container}, from {columns.export.name}" if columns.export.name else table.container
        say(f"{table.name}: {container}; {layout.description}." + (f" Other columns: {unused}." if unused else ""))
        layout.mapping.update(
            {"name": table.name, "container": container, "layout": layout.description},
            **{flag: getattr(columns.args, flag) for flag in ("verdict_values", "skip_rows", "ignore_columns")},
            who=columns.names(filter(WHO.fullmatch, columns.written)),
            combine=columns.args.combine or "each",
        )
        sources.append((columns.table, layout))
        missing.append(columns.missing)
    require(sources, f"{args.source} holds no data that --only {args.only} matches; check SOURCE and that flag")
    for name in set.intersection(*missing):
        raise InputError(f"{args.source} has no column `{name}`; check --ignore_columns and --skip_rows")
    used = " ".join(f"{table.flags} {layout.flags}" for table, layout in sources).split()
    for flag, value in vars(args).items():
        require(
            flag in GENERAL or flag in used or value == getattr(Args, flag),
            f"--{flag} has no use with this source ({sources[0][0].container}; {sources[0][1].description}); drop it",
        )
    return sources


def check_args(args: Args) -> None:
    share = args.test_fraction or 0
    require(0 <= share < 1, f"--test_fraction is {share}; give a share from 0 to below 1")
    require(1e-6 <= args.min_gap < math.inf, f"--min_gap is {args.min_gap}; give a number above 0")
    require(args.query_words > 0, f"--query_words is {args.query_words}; give a number above 0")
    path, fix = Path(args.output_dir), "choose another --output_dir"
    with explained(f"look at {args.source} and {path}", "check both paths"):
        require(path.resolve() != Path.cwd() and not path.is_file(), f"{path} is a file or the working folder; {fix}")
        require(not Path(args.source).resolve().is_relative_to(path.resolve()), f"{path} holds the source; {fix}")
        Path(args.source).exists()  # fails here, in one line, if the name is too long or its folder is closed
        require_prepared(path)
        require(args.overwrite or not any(path.glob("*")), f"{path} already exists; {fix}, or pass --overwrite")


def main() -> None:
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the draft is removed
    try:
        with as_command("run the command again to start anew"):
            prepare(parse(Args, None, __doc__.splitlines()[0]))
    finally:
        signal.signal(signal.SIGTERM, usual)


if __name__ == "__main__":
    main()
