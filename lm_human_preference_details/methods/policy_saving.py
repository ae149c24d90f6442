"""Saving a policy with its critic and its average, and opening all that again to extend a finished run."""

import contextlib
import itertools
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from ..engine.files import read_tensors
from ..engine.learner import Learner
from ..engine.lora import merged, peft_name, save_adapter
from ..engine.models import Policy, RewardModel
from ..engine.pretrained import open_pretrained
from ..engine.process import seed_rank
from ..engine.run import Run
from ..engine.saving import as_classifier, require_own, save_lm
from ..settings.errors import explained, require, warn
from ..settings.policy import Args
from ..settings.records import FORMAT_VERSION, load_record, training_record
from ..text.codec import Codec
from ..train_policy_accelerate import save_value_head
from .reward_functions import CALLING, NoAnswer
from .reward_models import ScoringModel
from .rewards import RewardError

PATIENCE = 10  # seconds that a reward function has to return after a signal


def save_critic(critic: RewardModel, source: ScoringModel, folder: Path) -> None:
    """In the form of a reward model, so that --critic.model can start from it."""
    classifier, offset = as_classifier(critic, source.pretrained)
    classifier.config.reward_model = {**source.saved, "format_version": FORMAT_VERSION, "offset": offset}
    save_adapter(classifier, source.codec.tokenizer, folder / "adapter", offset)
    with merged(classifier):
        classifier.save_pretrained(folder)
    source.codec.tokenizer.save_pretrained(folder)


def save_policy(learner: Learner, codec: Codec, critic: ScoringModel | None, folder: Path) -> None:
    policy: Any = learner.model
    save_lm(policy.lm, codec, folder)
    if critic:
        save_critic(policy.critic, critic, folder / "critic")
    elif isinstance(policy, Policy):
        for place in filter(Path.is_dir, (folder, folder / "adapter")):
            save_value_head(policy, place)
    if learner.average:  # the policy is saved, so its weights may give way
        policy.lm.load_state_dict(learner.average, strict=False)
        save_lm(policy.lm, codec, folder / "ema")


def saved_weights(folder: Path, auto_class: Any, trust_remote_code: bool) -> Callable[[str], Tensor]:
    """The trained weights of a model that we saved, by the names that they had."""
    if (adapter := folder / "adapter" / "adapter_model.safetensors").exists():
        return lambda name: next(read_tensors(adapter, [peft_name(name)]))[1]
    return open_pretrained(str(folder), "--save_path", trust_remote_code).load(auto_class).state_dict().__getitem__


def reopen_policy(
    folder: Path, learner: Learner, names: Iterable[str], trust_remote_code: bool
) -> Iterator[tuple[str, Tensor]]:
    """The reverse of `save_policy`: the values of these weights, which are named as in a checkpoint."""
    policy: Any = learner.model
    for part, group in itertools.groupby(names, lambda name: name.partition(".")[0]):
        if part == "value_head":
            path = folder / "value_head" / "value_head.safetensors"
            stored = path if path.exists() else folder / path.name  # where earlier releases put it
            yield from ((f"{part}.{name}", value) for name, value in read_tensors(stored))
            continue
        kind = AutoModelForSequenceClassification if part == "critic" else AutoModelForCausalLM
        read = saved_weights(folder / part.replace("lm", ""), kind, trust_remote_code)
        for name in group:
            if name == "critic.head.bias":
                offset = load_record(folder / "critic" / "config.json")["reward_model"]["offset"]
                yield name, offset - learner.read(policy.critic.bias).cpu()
            elif part == "critic":
                own = name.replace("critic.trunk", policy.critic.trunk.base_model_prefix)
                yield name, read(own.replace("critic.head", "score"))
            else:
                yield name, read(name.partition(".")[2])


def is_spent(metrics: dict[str, Any], kl_budget: float | None) -> bool:
    return kl_budget is not None and bool(metrics.get("objective/kl", 0) > kl_budget)


class PolicyRun(Run):
    """A reward function's failure costs no finished update, and a finished run can be extended."""

    args: Args
    failure: RewardError | None = None

    def find_place(self) -> None:
        """The saved model serves as a checkpoint that lacks Adam's moments."""
        args, path, result = self.args, self.path, training_record(self.path)
        is_open = "state" in result and not self.checkpoints.stored() and not args.overwrite
        changed = self.settings.changes(result) if is_open else []
        if not {"ppo.total_episodes", "kl_budget"} & set(changed):
            return super().find_place()
        last = result["last_metrics"]
        has_room = args.ppo.total_episodes > last["ppo/episode"] and not is_spent(last, args.kl_budget)
        done = f"the run in {path} ended after {last['ppo/episode']:.0f} episodes"
        require(has_room, f"{done}; to extend it, give more --ppo.total_episodes, and any --kl_budget above its KL")
        require_own(path, self.trainer, "move that out to extend the run")
        self.identity, self.changed = result, self.settings.accept(result, path, args.allow_changes)
        self.saved = result["state"] | {"history": [result["first_metrics"]]}
        self.last_good = path

    def restore(self, path: Path) -> None:
        if "random" in self.saved:
            return super().restore(path)
        with explained(f"reopen {path}", "give it as --base_model of a new run"):
            for name, tensor in reopen_policy(path, self.learner, self.weights, self.args.trust_remote_code):
                weight, moment = self.weights[name]
                self.learner.write(weight, tensor, moment)
        seed_rank(self.args.seed + 1009 * self.log.step, self.accelerator.process_index)
        self.log.write(f"Extending {path} after update {self.log.step}; Adam's moments start anew.")

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        with super().guarding():
            self.is_over = threading.Event()
            try:
                yield
            except RewardError as error:  # no weight has moved since the last step ended
                self.keep()
                if number := max(gather_object([self.signal])):
                    warn(str(error))
                    self.stop(number)
                raise
            finally:
                self.is_over.set()

    def on_signal(self, number: int, frame: Any) -> None:
        """A reward function may never return. So the signal is repeated, and after a while it interrupts one."""
        if not self.signal:  # not a daemon: one that frees the run's tensors while Python shuts down aborts the process
            threading.Thread(target=self.repeat_signal).start()
        elif CALLING.is_set() and time.monotonic() > self.signalled_at + PATIENCE:
            raise NoAnswer(f"no answer {PATIENCE} s after the signal")
        super().on_signal(number, frame)

    def repeat_signal(self) -> None:
        while not self.is_over.wait(PATIENCE / 10):
            if CALLING.is_set():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    @contextlib.contextmanager
    def after_the_step(self) -> Iterator[None]:
        """The weights have moved, so a failure waits until the step is `reached`, and can be saved."""
        try:
            yield
        except RewardError as error:
            self.failure = error

    def reached(self, step: int, **extra: Any) -> None:
        super().reached(step, **extra)
        if self.failure:
            raise self.failure
