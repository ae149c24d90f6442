"""The 2019 paper's mock-sentiment experiment (G9 to G11): a classifier labels, so that the true score is known.

    python benchmark/recipes/mock_sentiment.py
    python benchmark/recipes/mock_sentiment.py --size paper

For each seed, PPO is run against reward models fitted to three amounts of labels, the classifier itself, the least
of an ensemble, and online labels. Each run is checked on held-out queries as its KL grows. What is done is kept, so a
stopped experiment goes on. It ends with frontier.png and a table.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

SCRIPTS = Path(__file__).resolve().parents[2] / "lm_human_preference_details"
SIZES: dict[str, dict[str, Any]] = {
    "small": {
        "base_model": "EleutherAI/pythia-14m",
        "data": "data/quickstart",
        "labels": [256, 1024, 3072],
        "count": 256,
        "task": "--task.query_length 6 --task.no_keep_end --task.response_length 12 --task.temperature 1",
        "reward": "--lr 1e-4 --local_batch_size 8 --local_rollout_batch_size 256",
        "policy": "--ppo.total_episodes 2560 --ppo.local_batch_size 64 --ppo.noptepochs 1 --ppo.lam 0.9 "
        "--ppo.lr 2e-5 --print_sample_output_freq 4",
    },
    "paper": {
        "base_model": "openai-community/gpt2-large",
        "data": "data/books",
        "labels": [4992, 19968, 59904],
        "count": 1024,
        "task": "--task sentiment",
        "reward": "--local_batch_size 32 --local_rollout_batch_size 256 --local_normalize_samples 2048",
        "policy": "--ppo.total_episodes 1000000 --ppo.local_batch_size 512 --ppo.gradient_accumulation_steps 8 "
        "--print_sample_output_freq 20",
    },
}
# Nothing holds the KL back, so one run passes through every KL, as in Gao et al. The paper has a run for each.
UNPRICED = "--rewards.kl_coef 0 --rewards.adaptive_kl.target None --scheduler constant --task.truncate_token None"
Curve = list[dict[str, float]]  # a run's held-out checks


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--size", choices=SIZES, default="small", help="small is for two cores, and paper for a GPU")
    add("--base_model", help="where the policies and reward models start; the default is the size's, as below")
    add("--data", help="a prepared folder of queries")
    add("--labels", nargs=3, type=int, help="the three amounts; the ensemble and online labels have the second")
    add("--count", type=int, help="held-out queries in a check, and held-out labels")
    for stage in ("task", "reward", "policy"):
        add(f"--{stage}_flags", default="", help=f"override the size's {stage} flags; give them after an = sign")
    add("--classifier", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english", help="the true score")
    add("--label", default="POSITIVE", help="the classifier's label to reward")
    add("--members", type=int, default=3, help="reward models in the ensemble, which differ in their seeds")
    add("--relabel_at", nargs="+", type=float, default=[4, 10], help="the KLs at which online labels are added")
    add("--kl_budget", type=float, default=40, help="the KL at which a run ends")
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="each has labels and models of its own")
    add("--output_dir", type=Path, default=Path("models/mock_sentiment"), help="folder for everything that is made")
    args = parser.parse_args()
    size = SIZES[args.size]
    vars(args).update({name: value for name, value in size.items() if getattr(args, name, None) is None})
    return args


class Experiment:
    """One seed's commands."""

    def __init__(self, args: argparse.Namespace, seed: int) -> None:
        self.args, self.seed, self.folder = args, seed, args.output_dir / f"seed{seed}"
        self.truth = ["--rewards.trained_model", args.classifier, "--rewards.label", args.label]

    def run(self, name: str, result: Path, *flags: Any, number: int = 0) -> None:
        args, seed = self.args, 100 * self.seed + number
        shared = [*args.task.split(), "--task.query_dataset", args.data, "--seed", seed, "--resume"]
        command = [sys.executable, SCRIPTS, name, *shared, *flags, *args.task_flags.split()]
        if not result.exists() and (status := subprocess.run(list(map(str, command))).returncode):
            sys.exit(status)

    def labels(self, name: str, model: Any, count: int, *flags: Any, number: int = 0) -> Path:
        """The classifier picks the best of four, as the paper's labellers did."""
        path, wanted = self.folder / name / "comparisons.jsonl", ["--count", count, "--n", 4, "--batch_size", 128]
        where = ["--models", model, "--keep", "comparisons", "--output_dir", path.parent]
        self.run("sample", path, *self.truth, *wanted, *where, *flags, number=number)
        return path

    def reward(self, name: str, files: list[Path], *flags: Any, number: int = 0) -> list[Any]:
        """Returns the flags that name it."""
        args, path = self.args, self.folder / f"reward_{name}"
        held_out = self.labels("held_out_labels", args.base_model, args.count, "--held_out")
        data = ["--label_dataset", *files, "--eval_dataset", held_out, "--print_sample_output_freq", 10**9]
        model = ["--base_model", args.base_model, "--save_path", path, "--checkpoint_every", 0]
        own = f"{args.reward} {args.reward_flags}".split()
        self.run("reward", path, *data, *model, *own, *flags, number=number)
        return ["--rewards.trained_model", path]

    def policy(self, name: str, *flags: Any, number: int = 0) -> Curve:
        args, path = self.args, self.folder / f"policy_{name}"
        checks = [] if name == "direct" else [flag.replace("--rewards", "--eval_rewards") for flag in self.truth]
        checks += ["--eval_dataset", args.data, "--local_eval_samples", args.count]
        model = ["--base_model", args.base_model, "--save_path", path, "--kl_budget", args.kl_budget]
        own = f"{UNPRICED} {args.policy} {args.policy_flags}".split()
        self.run("policy", path, *checks, *model, *own, *flags, number=number)
        if not (curve := path.with_suffix(".json")).exists():
            log = Path("runs", json.loads((path / "training.json").read_bytes())["run"], "metrics.jsonl")
            rows = (row for row in map(json.loads, log.read_bytes().splitlines()) if "eval/kl" in row)
            names = {"kl": "kl", "learnt": "scores", "true": "scores" if name == "direct" else "second_scores"}
            curve.write_text(
                json.dumps([{key: row[f"eval/{metric}"] for key, metric in names.items()} for row in rows])
            )
        return json.loads(curve.read_bytes())

    def online(self, offline: Path, first: list[Any]) -> Curve:
        """G11: from the fewest labels to the second amount, with each addition sampled from the policy so far."""
        args, curve, reward, model = self.args, Curve(), first, self.args.base_model
        few, some, _ = args.labels
        files = [self.folder / "first_labels.jsonl"]
        files[0].write_bytes(b"".join(offline.read_bytes().splitlines(keepends=True)[:few]))
        for number, budget in enumerate([*args.relabel_at, args.kl_budget]):
            if number:
                model, count = self.folder / f"policy_online{number - 1}", (some - few) // len(args.relabel_at)
                files.append(self.labels(f"labels_online{number}", model, count, number=number))
                reward = self.reward(f"online{number}", files)
            start = ["--base_model", model, "--reference_model", args.base_model, "--kl_budget", budget]
            curve += self.policy(f"online{number}", *reward, *start, number=number)
        return curve

    def curves(self) -> dict[str, Curve]:
        args, some = self.args, self.args.labels[1]
        offline = self.labels("labels", args.base_model, max(args.labels) + 8)  # a few may tie, and be left out
        rewards = {n: self.reward(str(n), [offline], "--labels.num_train", n) for n in args.labels}
        found = {f"{n:,} labels": self.policy(str(n), *reward) for n, reward in rewards.items()}
        found["direct access"] = self.policy("direct", *self.truth)
        members = [*rewards[some], "--rewards.ensemble", "least"]
        for number in range(1, args.members):
            members += self.reward(f"{some}_{number}", [offline], "--labels.num_train", some, number=number)
        found[f"least of {args.members}, {some:,} labels"] = self.policy("ensemble", *members)
        found[f"online, {some:,} labels"] = self.online(offline, rewards[args.labels[0]])
        return found


def at_kl(curve: Curve, name: str, kls: Any) -> Any:
    """Interpolated between the checks, and NaN outside them."""
    checks = np.array(sorted((row["kl"], row[name]) for row in curve))
    return np.interp(kls, checks[:, 0], checks[:, 1], left=np.nan, right=np.nan)


def table(arms: dict[str, list[Curve]], kls: tuple[float, ...] = (4, 8, 16)) -> str:
    """Each seed's figure."""
    header = ["", *(f"True score at KL {kl}" for kl in kls), "Its peak", "The peak's KL", "Last true score", "Last KL"]
    lines = [header, ["---"] * len(header)]
    for name, curves in arms.items():
        peaks = [max(curve, key=lambda row: row["true"]) for curve in curves]
        columns = [[at_kl(curve, "true", kl) for curve in curves] for kl in kls]
        ends = [curve[-1] for curve in curves]
        columns += [[row[key] for row in rows] for rows in (peaks, ends) for key in ("true", "kl")]
        cells = (", ".join(f"{figure:.1f}".replace("nan", "-") for figure in column) for column in columns)
        lines.append([name, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(arms: dict[str, list[Curve]], path: Path) -> None:
    """A thin line for each seed, and a thick one for their mean where all reach."""
    from matplotlib.figure import Figure

    figure = Figure((11, 4.6), layout="constrained")
    labels = {"true": "true score: the classifier's log-odds", "learnt": "learnt score, in deviations at the start"}
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        axes.set(xlabel="KL from the base model, nats", ylabel=label)
        for number, (name, curves) in enumerate(arms.items()):
            if key == "true" or name != "direct access":
                for curve in curves:
                    axes.plot(*np.array([(row["kl"], row[key]) for row in curve]).T, f"C{number}", lw=0.7, alpha=0.4)
                kls = np.linspace(0, max(row["kl"] for curve in curves for row in curve), 200)
                mean = np.mean([at_kl(curve, key, kls) for curve in curves], axis=0)
                axes.plot(kls, mean, f"C{number}", lw=2.2, label=name if key == "true" else None)
    figure.legend(loc="outside lower center", ncols=len(arms), frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    args = parse_args()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages spare a CPU run many page faults
    seeds = [Experiment(args, seed).curves() for seed in args.seeds]
    arms = {name: [found[name] for found in seeds] for name in seeds[0]}
    draw(arms, args.output_dir / "frontier.png")
    print(table(arms), f"All labels and true scores are model-labelled, by {args.classifier}.", sep="\n")
    print(f"Saved {args.output_dir / 'frontier.png'}")


if __name__ == "__main__":
    main()
