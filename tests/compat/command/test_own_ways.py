"""What well-known repositories do in ways of their own, and must get a verdict for."""

import subprocess
import sys
import time

import pytest
import torch

from shardgate_compat.libraries.torch.kernels import _convolve_in_fp32
from tests.compat.command.running import TWO, alarms, findings

REDUCES = "                dist.all_reduce(weight.grad)\n"
UNDER_DDP = [
    (REDUCES, ""),
    ("[self.rank] / self.world_size", "[self.rank]"),
    ("optimizer = Sharded", "model = nn.parallel.DistributedDataParallel(model)\noptimizer = Sharded"),
]


@pytest.mark.parametrize(
    ("edits", "found"),
    [
        ([], ""),
        (UNDER_DDP, ""),
        ([("all_reduce(weight.grad)", "all_reduce(weight.grad.clone())")], "fault optimizer:values"),
        ([("    optimizer.zero_grad()\n", "")], "fault gradients:stale"),
    ],
)
def test_an_optimizer_that_communicates_is_held_to_one_process(check_command, edits, found):
    results = check_command(f"{TWO} own_optimizer.py", edits=edits)
    assert findings(results).startswith(found) and bool(found) == bool(alarms(results)), alarms(results)


def test_a_module_of_the_project_may_have_a_librarys_name(tmp_path):
    (tmp_path / "datasets.py").write_text("")
    patches = "from shardgate_compat.patches import when_imported\n"
    patches += (
        "for name in ('datasets', 'yaml'): when_imported(name, lambda module: print(module.__name__))\n"
    )
    printed = subprocess.check_output([sys.executable, "-c", f"{patches}import datasets, yaml"], cwd=tmp_path)
    assert printed.split() == [b"yaml"]


WRAPPED = """
import torch
from torch import nn

class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
        self.inner.scale = nn.Parameter(torch.ones(()))

    def forward(self, rows):
        return (self.inner.scale * self.inner(rows) - rows).square().mean()

task = Task()
optimizer = torch.optim.SGD(task.parameters(), 0.1)
for _ in range(4):
    task(torch.randn(3, 4)).backward()
    optimizer.step()
    optimizer.zero_grad()
state = task.inner.state_dict()
{edit}
torch.save({{"state_dict": state}}, "last.pt")
"""


@pytest.mark.parametrize(("edit", "found"), [("", ""), ("del state['scale']", "fault saved-weights:missing")])
def test_a_model_may_be_saved_without_the_scripts_own_wrapper(check_command, tmp_path, edit, found):
    (tmp_path / "job.py").write_text(WRAPPED.format(edit=edit))
    assert findings(check_command("python job.py", only=["saved-weights"])) == found


COUNTS_OPERATIONS = """from torch.utils.flop_counter import FlopCounterMode
with torch.device("meta"), FlopCounterMode(display=False):
    toys.entropy(toys.Model()(ids := torch.zeros(2, 10).long()), ids).backward()
first_epoch = 0
"""


def test_a_script_may_count_operations_on_the_meta_device(check_command):
    assert not alarms(check_command("python loop.py", edits=[("first_epoch = 0\n", COUNTS_OPERATIONS)]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["trainer", "fabric"])
def test_lightning_shards_with_fsdp_on_a_cpu(check_command, kind):
    edits = [
        ('"accelerator": "gpu"', '"strategy": "fsdp", "accelerator": "gpu"'),
        (" gradient_clip_val=0.5,", ""),
    ]
    results = check_command(f"python lit.py {kind} 2 32-true", only=["gradients", "optimizer"], edits=edits)
    assert not alarms(results) and "FSDP1" in results["gradients"].engagement


def test_a_convolution_in_fp16_is_summed_in_fp32():
    layer, images = torch.nn.Conv2d(8, 8, 3), torch.randn(2, 8, 8, 8)
    with torch.autocast("cpu", torch.float16):
        ours = _convolve_in_fp32(torch.nn.Conv2d._conv_forward, layer, images, layer.weight, layer.bias)
        torch.testing.assert_close(ours, layer(images), atol=2e-3, rtol=2e-3)


def test_an_optimizer_that_holds_others_leaves_the_rate_to_them(check_command):
    holder = """class Holder(torch.optim.Optimizer):
    def __init__(self, *optimizers):
        self.optimizers = list(optimizers)
        super().__init__(model.parameters(), {})

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


optimizer = Holder(optimizer)
scaler ="""
    edits = [("scaler =", holder), ('{"optimizer": optimizer.state_dict()}', "{}")]
    results = check_command("python loop.py", only=["lr", "optimizer", "gradients"], edits=edits)
    assert not alarms(results) and len(results) == 3


def test_a_checkpoint_may_have_any_suffix_the_key_state_and_an_adapter_that_is_not_pefts(
    check_command, tmp_path
):
    job = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
model[0].lora_A = torch.nn.Parameter(torch.randn(4, 4))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.randn(2, 4) @ model[0].lora_A).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
torch.save({"step": 3, "state": model.state_dict()}, "policy.pth.lora")
"""
    (tmp_path / "job.py").write_text(job)
    assert check_command("python job.py", only=["saved-weights"])["saved-weights"].status == "pass"


def test_a_spawned_rank_that_we_end_takes_its_workers_along(check_command, tmp_path):
    job = """
import torch

def train(rank):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    # Too much for a pipe, so that a worker waits for a reader.
    rows = [(torch.ones(2), "x" * 100_000)] * 1000
    batches = iter(torch.utils.data.DataLoader(rows, num_workers=1))
    next(batches)
    while True:
        model(torch.randn(2, 2)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

torch.multiprocessing.spawn(train)
"""
    (tmp_path / "job.py").write_text(job)
    started = time.monotonic()
    assert check_command("python job.py", only=["optimizer"], deadline=100)["optimizer"].status == "pass"
    assert time.monotonic() - started < 100, "It ended only at the deadline."


@pytest.mark.parametrize(("counter", "found"), [("count", ""), ("index", "warning last-window:dropped")])
def test_a_window_of_the_usual_size_may_span_two_epochs(check_command, tmp_path, counter, found):
    job = f"""
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
count = 0
for _ in range(3):
    for index, batch in enumerate(torch.utils.data.DataLoader(torch.randn(5, 2)), 1):
        (model(batch).square().mean() / 2).backward()
        count += 1
        if {counter} % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
"""
    (tmp_path / "job.py").write_text(job)
    assert findings(check_command("python job.py", only=["last-window"])) == found


def test_data_that_saves_its_position_is_resumed_in_an_epoch_that_we_did_not_cut(check_command, tmp_path):
    job = """
import os, torch

class Stream(torch.utils.data.IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 10_000:
            self.position += 1
            yield torch.full([2], self.position / 100)
        self.position = 0

    def load_state_dict(self, position):
        self.position = position

def endless(loader):
    while True:
        yield from loader

model, stream, first = torch.nn.Linear(2, 2), Stream(), 0
optimizer = torch.optim.SGD(model.parameters(), 0.01)
if os.path.exists("last.pt"):
    weights, first, position = torch.load("last.pt")
    model.load_state_dict(weights)
    stream.load_state_dict(position)
for step, batch in zip(range(first, 10_000), endless(torch.utils.data.DataLoader(stream))):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 49:
        torch.save((model.state_dict(), step + 1, stream.position), "last.pt")
"""
    (tmp_path / "job.py").write_text(job)
    results = check_command("python job.py", only=["resume"])
    assert list(results) == ["resume"] and not findings(results)


@pytest.mark.parametrize(
    ("method", "found"),
    [
        ("skips_nan", ""),
        ("clips_in_its_step", ""),
        ("complex_weights", ""),
        ("holds_two", ""),
        ("two_stages", ""),
        ("lazy_layers", ""),
        ("scripted", ""),
        ("exports", ""),
        ("sets_gradients", "unchecked gradients:"),
        ("wrong_two_optimizers", "fault ownership:twice"),
        ("wrong_discarded_scale", "fault gradients:scale"),
        ("wrong_old_scheduler", "fault lr:detached"),
        ("wrong_optimizer_each_epoch", "warning optimizer:rebuilt"),
    ],
)
def test_a_departure_from_the_plain_loop_is_a_fault_only_if_it_is_a_mistake(check_command, method, found):
    checks = ["gradients", "clipping", "optimizer", "lr", "ownership", "randomness"]
    results = check_command(f"python methods.py {method}", only=checks)
    assert findings(results) == found, alarms(results)


def test_the_saved_model_may_be_the_second_that_was_trained(check_command):
    assert not alarms(check_command("python methods.py two_folds", only=["saved-weights"]))


def test_a_job_with_no_module_is_told_so(check_command):
    assert "no torch.nn.Module" in check_command("python methods.py no_module", only=["lr"])["lr"].reason


def test_ranks_that_share_their_noise_do_not_share_their_samples(check_command):
    noise = "    cross_entropy(model(torch.randn_like(x)) + net(x), y).backward()\n"
    edits = [("    cross_entropy(model(x), y).backward()\n", noise), ("1 + rank", "1")]
    results = check_command(f"{TWO} plain.py", only=["samples", "randomness"], edits=edits)
    assert findings(results) == "warning randomness:ranks"
