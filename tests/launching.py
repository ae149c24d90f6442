"""Two real ranks that run jobs for the tests, in a network of their own. They start once, since that takes seconds."""

import contextlib
import importlib
import io
import json
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from support import ROOT, command_line, read_rows, spy

LOOPBACK = ROOT / "benchmark" / "loopback.sh"
LIMIT = 180  # seconds, after which a job counts as hung
DDP, STAGES = 0, (1, 2, 3)


def in_full(names, values, quick):
    """Parametrize a test. Only `pytest -m ''` runs it for more than the `quick` values, a list or a slice."""
    quick, several = values[quick] if isinstance(quick, slice) else quick, "," in names
    cases = (
        pytest.param(*(value if several else [value]), marks=[] if value in quick else pytest.mark.full)
        for value in values
    )
    return pytest.mark.parametrize(
        names, list(cases), ids=lambda it: getattr(it, "__name__", str(it)).split(".train_")[-1]
    )


def all_modes(*quick):
    return in_full("stage", [DDP, *STAGES], quick)


def all_stages(*quick):
    return in_full("stage", STAGES, quick)


def saved(folder):
    """Every tensor under it, less the random row that a reward model gains for its pad token."""
    files = {str(path.relative_to(folder)): load_file(path) for path in Path(folder).rglob("*.safetensors")}
    return {f"{file} {name}": it[:300] for file, tensors in files.items() for name, it in tensors.items()}


def assert_same_weights(folder, expected, tolerance=0):
    assert saved(expected)
    torch.testing.assert_close(saved(folder), saved(expected), atol=tolerance, rtol=0)


def launch_variables():
    """The tests' own wish for the CPU would turn DeepSpeed off."""
    return {name: value for name, value in os.environ.items() if name != "ACCELERATE_USE_CPU"}


def end(process):
    """It and its children, by their ids."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Ranks:
    def __init__(self):
        self.process = None

    def start(self):
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/jobs", backlog=2) as listener:
            paths = os.pathsep.join([str(ROOT), str(ROOT / "tests/ranks"), os.environ["PYTHONPATH"]])
            variables = launch_variables() | {"WORLD_SIZE": "2", "MASTER_PORT": "29500", "PYTHONPATH": paths}
            both = 'for rank in 0 1; do RANK=$rank LOCAL_RANK=$rank "$@" & done; wait'
            command = [LOOPBACK, "sh", "-c", both, "sh", sys.executable, __file__, listener.address]
            self.process = subprocess.Popen(command, env=variables)
            listener._listener._socket.settimeout(LIMIT)
            self.links = sorted((listener.accept() for _ in range(2)), key=lambda link: link.recv())

    def close(self):
        if self.process:
            end(self.process)
        self.process = None

    def call(self, function, *arguments):
        """What `function(monkeypatch, *arguments)` returns on each rank, in the test's folder."""
        if not self.process:
            self.start()
        results = {}
        try:
            for link in self.links:
                link.send_bytes(pickle.dumps((os.getcwd(), function, arguments)))  # `send` would share tensors
            while waiting := [link for link in self.links if link not in results]:
                ready = wait(waiting, LIMIT)
                assert ready, "the ranks hang"
                failure, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
                assert not failure, failure
        except BaseException:
            self.close()  # the other may be waiting for it
            raise
        return [results[link] for link in self.links]

    def attempt(self, stage, script, flags="", *changes, **settings):
        """`settings` go in DeepSpeed's config. The metrics come back in `rows`."""
        results = self.call(train, stage, script.__name__, f"--save_path= {flags}", changes, settings)
        for result in results:
            files = sorted(Path("runs").glob("*/metrics.jsonl"), key=lambda path: path.stat().st_mtime_ns)
            result.rows = read_rows(files[-1]) if files else []
        return results

    def train(self, stage, *command, **settings):
        """Train to the end, in the mode asked for."""
        results = self.attempt(stage, *command, **settings)
        for rank, result in enumerate(results):
            assert result.error == ""
            assert (result.rank, result.world_size) == (rank, 2)
            assert result.stages[:1] == [stage] * (stage != DDP)
            assert result.is_ddp == (stage == DDP)
            assert result.share == pytest.approx(0.5 if stage == 3 else 1, abs=0.001)
        return results


def as_launched(patch, stage, **settings):
    """Set what `accelerate launch` would. Tiny weights are split only if the threshold is 0."""
    if stage != DDP:
        importlib.import_module("deepspeed")  # it prints as it loads, which is no part of a job's output
        zero = {"stage": stage, "stage3_param_persistence_threshold": 0} | settings.pop("zero_optimization", {})
        path = Path(f"deepspeed_{os.environ['RANK']}.json")
        path.write_text(json.dumps({"zero_optimization": zero, **settings}))
        patch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
        patch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", str(path))


def held(weights):
    """The tensors that this rank stores for them."""
    return [part for weight in weights for part in (weight.data, getattr(weight, "ds_tensor", weight.new_empty(0)))]


def at_each_update(patch, script, look):
    """The list that gathers `look(learner)` as each update ends."""
    original, seen = script.Checkpoints.reached, []

    def reached(checkpoints, *step, **extra):
        seen.append(look(checkpoints.learner))
        original(checkpoints, *step, **extra)

    patch.setattr(script.Checkpoints, "reached", reached)
    return seen


def plain_sgd(patch, script):
    """At a rate of 1, a step is the gradient itself. Adam would hide an error in its scale."""
    patch.setattr(script, "make_adam", lambda groups, *_: torch.optim.SGD(groups, 1))


def rollouts_of(patch, script):
    original, rollouts = script.collect_rollout, []
    patch.setattr(script, "collect_rollout", lambda *given: rollouts.append(original(*given)) or rollouts[-1])
    return rollouts


def allow_fp16(patch, script, is_allowed=True):
    """DeepSpeed asks a CPU for fp16 instructions. Without them torch computes the same numbers, only slowly."""
    import deepspeed

    patch.setattr(deepspeed.get_accelerator(), "is_fp16_supported", lambda: is_allowed)


def share_held(model):
    weights = list(model.parameters())
    whole = sum(getattr(weight, "ds_numel", weight.numel()) for weight in weights)
    return sum(part.numel() for part in held(weights)) / whole


def train(patch, stage, name, flags, changes, settings):
    """Each of the `changes` is called with (monkeypatch, script). What it returns comes back in `seen`."""
    script, result = importlib.import_module(name), SimpleNamespace()
    as_launched(patch, stage, **settings)
    seen = [change(patch, script) for change in changes]
    begins = spy(patch, script.Learner, "begin")
    guarding = script.Checkpoints.guarding

    def look(checkpoints, learner, *rest):
        engines = getattr(learner, "engines", {}).values()
        result.rank, result.world_size = learner.accelerator.process_index, learner.accelerator.num_processes
        result.stages = [engine.zero_optimization_stage() for engine in engines]
        result.is_ddp = isinstance(learner.forward, torch.nn.parallel.DistributedDataParallel)
        result.share = share_held(getattr(learner.model, "lm", learner.model))
        return guarding(checkpoints, learner, *rest)

    patch.setattr(script.Checkpoints, "guarding", look)
    result.error, printed = "", io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            script.train(script.parse_args(command_line(script, flags)))
    except script.InputError as error:
        result.error = str(error)
    result.updates, result.seen, result.printed = [arguments[1] for arguments, _ in begins], seen, printed.getvalue()
    return result


def serve(address):
    transformers.logging.disable_progress_bar()  # as `main` does
    Accelerator.end_training = lambda _: None  # the next job needs the group
    link = Client(address)
    link.send(int(os.environ["RANK"]))
    with contextlib.suppress(EOFError):
        while job := link.recv():
            folder, function, arguments = job
            try:
                with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
                    reply = pickle.dumps(("", function(patch, *arguments)))
            except BaseException:
                reply = pickle.dumps((traceback.format_exc(), None))
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            link.send_bytes(reply)


if __name__ == "__main__":
    serve(sys.argv[1])
