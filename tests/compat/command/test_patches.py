"""Each patch finds its target in the installed releases, and a check that needs a lost one is unchecked."""

import functools
import importlib
import inspect
import pickle
from pathlib import Path

import pytest

from shardgate_compat.command.harness import Harness
from shardgate_compat.command.process import Process
from shardgate_compat.command.sizes.entries import Caps
from shardgate_compat.command.spec import Program, RunSpec
from shardgate_compat.libraries import LIBRARIES
from shardgate_compat.observe.journal import Journal
from shardgate_compat.patches import Patch, Patcher, around
from shardgate_compat.protocol.catalog import COMMAND_CHECKS
from tests.compat.command import running

FOR_OLDER_RELEASES = {
    "torch.distributed.tensor.experimental._attention:_context_parallel_buffers",
    "transformers.modeling_utils:PreTrainedModel._autoset_attn_implementation",
}


def apply_all(folder):
    spec = RunSpec(
        program=Program(("python",), "."), folder=folder, scratch=folder, device="cpu", seed=0, gpus=2
    )
    (folder / "experiment").write_bytes(pickle.dumps(None))
    process = Process(spec)
    harness = Harness(process, Caps(process))
    for library in LIBRARIES:
        if library.intercept:
            library.intercept(process)
        if library.fit:
            library.fit(harness)
    declared = harness.process.patch.declared
    for patch in declared:
        importlib.import_module(patch.target.partition(":")[0])
    return declared, {event.target for event in Journal(folder).read()[0] if isinstance(event, Patch)}


@pytest.fixture(scope="module")
def applied(frameworks, tmp_path_factory):
    return frameworks.run(apply_all, tmp_path_factory.mktemp("journal"), world=1, join=False, deadline=300)[0]


def test_every_patch_finds_its_target(applied):
    declared, missing = applied
    assert missing == FOR_OLDER_RELEASES
    assert {check for patch in declared for check in patch.needed_by} <= set(COMMAND_CHECKS)


def remove(target):
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    assert inspect.getattr_static(owner, name)
    setattr(owner, name, None)


def missed_without(patches):
    missed = []
    for patch in patches:
        remove(patch.target)
        Patcher(missed.append)(patch.target, needed_by=patch.needed_by)(print)
    return missed


def test_the_loss_of_any_needed_target_is_noticed(frameworks, applied):
    needed = [patch for patch in applied[0] if patch.needed_by]
    assert len(needed) > 10
    assert frameworks.run(missed_without, needed, world=1, join=False, deadline=300) == [needed]


def test_so_is_the_loss_of_its_module():
    missed = []
    for module in ("json.decoder", "json.moved.decoder"):
        importlib.import_module("json")
        Patcher(missed.append)(f"{module}:JSONDecoder.decode", needed_by=("loss",))
    assert missed == [Patch("json.moved.decoder:JSONDecoder.decode", ("loss",))]


def test_a_class_method_that_is_written_in_c_stays_one():
    class Table(dict):
        pass

    around(Table, "fromkeys")(lambda original, kind, keys: original(kind, keys, 1))
    assert Table.fromkeys("a") == {"a": 1}


class Without:
    """A launcher whose ranks have a release that lacks one name."""

    def __init__(self, launcher, target):
        self.launcher, self.target, self.root = launcher, target, launcher.root

    def run(self, function, *arguments, **options):
        return self.launcher.run(run_without, self.target, function, *arguments, **options)


def run_without(target, function, *arguments):
    remove(target)
    return function(*arguments)


def test_the_checks_that_need_it_are_then_unchecked_and_the_others_run(frameworks, tmp_path):
    Path(tmp_path, "job.py").write_text(
        "import torch, transformers\n"
        "model = torch.nn.Linear(4, 3)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "model(torch.randn(5, 4)).square().mean().backward()\n"
        "optimizer.step()\n"
    )
    launcher = Without(frameworks, "transformers.trainer:Trainer.train")
    results = running.check_command(launcher, tmp_path, "python job.py", only=("loss", "optimizer"))
    assert (results["loss"].status, results["optimizer"].status) == ("unchecked", "pass")
    assert "Trainer.train" in results["loss"].reason
