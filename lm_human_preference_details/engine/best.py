"""Keeping the epoch that does best on held-out data, since a second pass over comparisons often overfits."""

import functools
from typing import Any

from .run import Run


class BestEpoch:
    """The main rank holds its weights on the CPU, and checkpoints hold them too. Every rank makes the same calls."""

    def __init__(self, run: Run, epochs: int, is_wanted: bool, held_out: int = 0) -> None:
        """`held_out` is the checksum of that data, if a resumed run may change it: losses on others do not compare."""
        self.run, self.epochs, self.is_wanted = run, epochs, is_wanted and epochs > 1
        self.held_out, saved = held_out, run.saved.get("best", {})
        self.kept: dict[str, Any] = saved if saved.get("held_out") == held_out else {}  # the loop checkpoints this

    def is_due(self, step: int) -> bool:
        return self.is_wanted and step % (self.run.log.steps // self.epochs) == 0

    def consider(self, step: int, loss: float | None, report: dict[str, Any]) -> None:
        """The held-out check after this step, which has no loss if nothing is held out."""
        if self.is_due(step) and loss is not None and (not self.kept or loss < self.kept["loss"]):
            epoch = step * self.epochs // self.run.log.steps
            self.kept = {"epoch": epoch, "loss": loss, "report": report, "held_out": self.held_out}
            weights = self.run.learner.collect(self.run.weights)  # on a CPU, these are the weights themselves
            self.run.best = {name: weight.clone() for name, weight in weights.items()}

    def restore(self) -> dict[str, Any]:
        """Put its weights back, and return its report. Nothing, if no epoch was kept."""
        if not self.kept:
            return {}
        run = self.run
        for name, (weight, _) in run.weights.items():
            value = run.from_main(functools.partial(run.best.pop, name))
            run.learner.write(weight, value.to(weight.device))
        run.log.write("Keeping epoch {epoch}, whose held-out loss of {loss:.4f} is the lowest.".format(**self.kept))
        return self.kept["report"]
