"""Run a command once for each seed, on this machine or as a Slurm job array.

    python benchmark/experiments/benchmark.py --command "lmhp-policy --save_path models/try_{seed} --resume" --workers 1

Each run gets `--seed N` at its end, and N wherever the command says {seed}. No shell reads the command. A seed that has
finished is noted in runs/sweeps/ and is skipped the next time. If any fails, the sweep names it and ends with status 1.
"""

import argparse
import hashlib
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # the clone need not be installed

from lm_human_preference_details.settings.errors import printable

TRAINER = r"(^|[ /.])(train_|lmhp-|lm_human_preference_details/? )(sft|reward|policy|dpo)(_accelerate(\.py)?)?( |$)"

# ---- Running the seeds


def run_here(words: list[str], seeds: list[int], workers: int, finished: Path) -> int:
    """Returns the sweep's exit status. A signal stops the runs under way, and starts no more."""
    children: list[subprocess.Popen[bytes]] = []
    signals: list[int] = []

    def stop(number: int, _: Any) -> None:
        signals.append(number)
        for child in children:
            child.send_signal(number)

    def run(seed: int) -> str:
        """What went wrong, if anything did."""
        if signals:
            return "was not started"
        try:
            children.append(child := subprocess.Popen(for_seed(words, seed)))
        except OSError as error:
            return f"could not start ({error.strerror})"
        if status := child.wait():
            return f"ended with status {status}" if status > 0 else f"was killed by signal {-status}"
        (finished / f"seed_{seed}").touch()
        return ""

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    with ThreadPoolExecutor(workers) as pool:
        faults = {seed: fault for seed, fault in zip(seeds, pool.map(run, seeds), strict=True) if fault}
    for seed, fault in faults.items():
        print(printable(f"error: seed {seed} {fault}: {shlex.join(for_seed(words, seed))}"), file=sys.stderr)
    print(f"{len(seeds) - len(faults)} of {len(seeds)} runs finished.")
    return 128 + signals[0] if signals else int(bool(faults))


def for_seed(words: list[str], seed: int) -> list[str]:
    return [*(word.replace("{seed}", str(seed)) for word in words), "--seed", str(seed)]


def slurm_script(words: list[str], seeds: list[int], finished: Path, args: argparse.Namespace) -> str:
    """The template with its fields filled. It is to set $seed, and to give it to the command as --seed."""
    try:
        template = args.slurm_template_path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        refuse(f"cannot read the template ({error}); give --slurm-template-path a text file in UTF-8")
    quoted = ('"$seed"'.join(part and shlex.quote(part) for part in word.split("{seed}")) or "''" for word in words)
    fields = {
        "array": f"0-{len(seeds) - 1}" + (f"%{args.workers}" if args.workers > 0 else ""),
        "seeds": f"({' '.join(map(str, seeds))})",
        "len_seeds": len(seeds),
        "command": " ".join(quoted),
        "gpus_per_task": args.slurm_gpus_per_task,
        "cpus_per_gpu": math.ceil(args.slurm_total_cpus / (args.slurm_gpus_per_task * args.slurm_ntasks)),
        "ntasks": args.slurm_ntasks,
        "nodes": "" if args.slurm_nodes is None else f"#SBATCH --nodes={args.slurm_nodes}",
        "finished": finished,
        "tags": shlex.quote(os.environ.get("WANDB_TAGS", "")),
    }
    field = re.compile(r"\{\{\s*(\w+)\s*\}\}")
    used = set(field.findall(template))
    if unknown := sorted(used - fields.keys()):
        refuse(f"the template has the unknown fields {unknown}; use any of {', '.join(fields)}")
    if "command" not in used:
        refuse("the template has no {{command}}, so it runs nothing; copy benchmark/configs/sweep.slurm_template")
    return field.sub(lambda match: str(fields[match[1]]), template)


def run_on_slurm(script: str, submit: bool) -> int:
    path = Path("slurm", f"{uuid.uuid4()}.slurm")
    (path.parent / "logs").mkdir(parents=True, exist_ok=True)  # Slurm fails a job whose log has no folder
    path.write_text(script, encoding="utf-8")
    print(f"Wrote {path}", flush=True)
    if submit and subprocess.run(["sbatch", str(path)]).returncode:
        print(f"error: sbatch refused {path}; mend the template or the --slurm- flags", file=sys.stderr)
        return 1
    return 0


# ---- Tags


def git(*words: str) -> str:
    """Its output, or nothing: a missing tag must not stop a sweep. With no terminal, it cannot ask for a password."""
    try:
        return subprocess.run(
            ["git", *words], input="", capture_output=True, text=True, timeout=10, start_new_session=True
        ).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


def git_tags() -> list[str]:
    """The commit's tag or hash, and pr-N if it heads a pull request. GitHub lists those as refs of the origin."""
    commit = git("rev-parse", "HEAD")
    if not commit:
        return []
    numbers = re.findall(rf"{commit}\trefs/pull/(\d+)/head", git("ls-remote", "origin", "refs/pull/*/head"))
    return [git("describe", "--tags", "--always")[-64:], *(f"pr-{number}" for number in numbers)]  # wandb's limit


# ---- The command line


def refuse(message: str) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(2)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    vars(parser)["error"] = lambda message: refuse(f"{message}; see --help")
    least = {}

    def add(name: str, **options: Any) -> None:
        parser.add_argument(*dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]), **options)

    add("command", default="", help="what to run, as one quoted string")
    for name, default, least[name], meaning in [
        ("num_seeds", 3, 1, "how many seeds"),
        ("start_seed", 1, 0, "the first seed"),
        ("workers", 0, 0, "runs at once; 0 only prints them, or only writes the Slurm script"),
        ("slurm_gpus_per_task", 1, 1, "GPUs for each of a run's tasks"),
        ("slurm_ntasks", 1, 1, "tasks in a run"),
        ("slurm_total_cpus", 50, 1, "CPUs for a run, which its GPUs share"),
        ("slurm_nodes", None, 1, "nodes for a run; without it, Slurm chooses"),
    ]:
        add(name, type=int, default=default, metavar="N", help=f"{meaning} (default: %(default)s)")
    add("slurm_template_path", type=Path, metavar="FILE", help="make a job array from this template")
    switch = {"nargs": "?", "const": "true", "default": "true", "type": str.lower, "choices": ("true", "false")}
    add("auto_tag", **switch, help="add the git tag and the pull request's number to WANDB_TAGS (default: true)")
    add("no_auto_tag", dest="auto_tag", action="store_const", const="false", help="leave WANDB_TAGS as it is")
    args = parser.parse_args()
    for name, bound in least.items():
        value, flag = getattr(args, name), f"--{name.replace('_', '-')}"
        if value is not None and value < bound:
            refuse(f"{flag} is {value}; give a number of at least {bound}")
        if name.startswith("slurm") and value != parser.get_default(name) and not args.slurm_template_path:
            refuse(f"{flag} is for a job array; give a --slurm-template-path too, or drop it")
    return args


def split_command(args: argparse.Namespace) -> list[str]:
    try:
        words = shlex.split(args.command.replace("\\\n", ""))
    except ValueError as error:
        refuse(f"cannot read --command ({error}); check its quotes")
    if not words:
        refuse("there is nothing to run; give a --command")
    if {"&&", "||", "|", ";", ">", ">>"} & set(words):
        refuse("no shell reads --command; put its steps in a script that takes --seed")
    if any(re.match("--seed(=|$)", word) for word in words):
        refuse("the sweep sets each run's --seed; drop it from --command, and give --start-seed")
    program = "sbatch" if args.slurm_template_path else words[0]
    if args.workers and not shutil.which(program):
        refuse(f"there is no program {program!r}; check the PATH, or pass --workers 0 to run nothing")
    return words


def with_own_save_path(words: list[str], name: str, num_seeds: int) -> tuple[list[str], str]:
    """The command, and where it saves if it is a trainer. Seeds that shared a folder would fail after the first."""
    if not re.search(TRAINER, " ".join(words)):
        return words, ""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--save_path", "--save-path", nargs="?")
    path = parser.parse_known_args(words)[0].save_path
    if path is None:
        path = f"models/sweeps/{name}/seed_{{seed}}"
        words = [*words, "--save_path", path]
    if path and "{seed}" not in path and num_seeds > 1:
        refuse(f"every seed would save to {path!r}; put {{seed}} in --save_path")
    return words, path


def main() -> None:
    args = read_arguments()
    words = split_command(args)
    name = hashlib.sha256(os.fsencode(shlex.join(words))).hexdigest()[:12]
    words, save_path = with_own_save_path(words, name, args.num_seeds)
    finished, seeds = Path("runs", "sweeps", name), []
    for seed in range(args.start_seed, args.start_seed + args.num_seeds):
        note = finished / f"seed_{seed}"  # it counts while its model exists, as the empty path always does
        if note.exists() and Path(save_path.replace("{seed}", str(seed))).exists():
            print(f"Skipping seed {seed}, which has finished; delete {note} to run it again.", flush=True)
        else:
            print(printable(shlex.join(for_seed(words, seed))), flush=True)
            seeds.append(seed)
    if not seeds:
        return
    if not args.workers and not args.slurm_template_path:
        return print("Nothing was run; pass --workers 1 or more.")
    if args.auto_tag == "true":
        os.environ["WANDB_TAGS"] = ",".join(filter(None, [os.environ.get("WANDB_TAGS"), *git_tags()]))
    script = slurm_script(words, seeds, finished, args) if args.slurm_template_path else ""
    try:
        finished.mkdir(parents=True, exist_ok=True)
        (finished / "command.txt").write_bytes(os.fsencode(shlex.join(words) + "\n"))
        status = run_on_slurm(script, args.workers > 0) if script else run_here(words, seeds, args.workers, finished)
    except OSError as error:
        refuse(f"cannot write here ({error}); work from another folder")
    sys.exit(status)


if __name__ == "__main__":
    main()
