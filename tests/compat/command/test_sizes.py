"""A job that sets its own sizes is scaled down, and a change of ours that breaks a job is taken back."""

import ast
import builtins
import json

import pytest

from shardgate_compat.command.process import Process
from shardgate_compat.command.sizes import roles
from shardgate_compat.command.sizes.entries import Caps
from shardgate_compat.command.sizes.source import CAPS, rewritten
from shardgate_compat.command.spec import Fit, Program, RunSpec
from tests.compat.command.running import TWO, alarms

JOB = """
import argparse, dataclasses, json, torch, yaml
from torch import nn

@dataclasses.dataclass
class Config:
    n_layer: int = 48

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=512)
parser.add_argument("--cells", type=int, default=4)
parser.add_argument("--hidden-size", type=int)
args = parser.parse_args()
accumulation_steps = yaml.safe_load(open("job.yaml"))["train"]["accumulation_steps"]
width = args.hidden_size or json.load(open("job.json"))["d_model"]
layers = [nn.Linear(width, width) for _ in range(Config().n_layer)]
model = nn.Sequential(nn.Linear(args.cells, width), *layers, nn.Linear(width, 1))
# load
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(100_000):
    for _ in range(accumulation_steps):
        (model(torch.randn(args.batch_size, args.cells)).square().mean() / accumulation_steps).backward()
    optimizer.step()
    optimizer.zero_grad()
torch.save(model.state_dict(), "model.pt")
"""
LATE = """
import torch
from torch.distributed.fsdp import fully_shard

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(1000):
    model(torch.randn(2, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 500 == 499:
        torch.save({name: weight.to_local() for name, weight in model.state_dict().items()}, f"{step}.pt")
"""


@pytest.fixture
def check_job(check_command, tmp_path):
    def check(*edits, arguments="", only=("gradients",)):
        source = JOB
        for old, new in edits:
            assert source.count(old) == 1
            source = source.replace(old, new)
        (tmp_path / "job.py").write_text(source)
        (tmp_path / "job.yaml").write_text("train:\n  accumulation_steps: 8\n")
        (tmp_path / "job.json").write_text(json.dumps({"d_model": 8192}))
        return check_command(f"python job.py {arguments}", only=only)

    return check


def changes(result):
    return {change.key: change.detail for change in result.adjustments}


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("n_embd = x = 768", 64),
        ("B, T = 64, 2**10\nx = B, T", (4, 32)),
        ("def f(a, dim=512, *, depth=6): return dim, depth\nx = f(0)", (64, 2)),
        (
            "x = dict(n_heads=32, n_kv_heads=8, vocab_size=32000)",
            {"n_heads": 4, "n_kv_heads": 2, "vocab_size": 32000},
        ),
        ("x = {'n_heads': 6, 'n_kv_heads': 6}", {"n_heads": 4, "n_kv_heads": 4}),
        ("x = {}.get('batch_size', 128)", 4),
        ("x = dict(timesteps=1000, sampling_timesteps=250)", {"timesteps": 1000, "sampling_timesteps": 4}),
        (
            "class Net:\n  def __init__(self, classes, d_model): self.x = classes, d_model\n"
            "x = Net(100, 512).x",
            (100, 64),
        ),
        ("Linear = lambda *sizes: sizes\nx = Linear(784, 4096), Linear(4096, 100)", ((784, 64), (64, 100))),
        ("exec('max_seq_len = 2048')\nx = max_seq_len", 32),
        ("grad_accum_steps = x = 2**19 // 256", 4),
        ("class CenterCrop:\n  def __init__(self, size): self.x = size\nx = CenterCrop(224).x", 32),
        (
            "x = dict(input_size=(3, 224, 224)), dict(input_size=784)",
            ({"input_size": (3, 32, 32)}, {"input_size": 784}),
        ),
        (
            "dim = 2048\ndef f(): return dict(vocab_size=2048, out_features=2048)\nx = f()['out_features']",
            2048,
        ),
        # What is computed follows its sources, and other numbers stay.
        ("dim = 512\nhidden_dim = x = 4 * dim", 256),
        ("batch_size = x = len('a' * 100)", 100),
        ("total_batch_size = x = 524288", 524288),
        (
            "def f(): accumulated_steps = 100; max_depth = 9; return accumulated_steps, max_depth\nx = f()",
            (100, 9),
        ),
        ("x = []\nsave = x.append\nfor step in range(9):\n  if step % 500 == 499: save(step)", [3, 7]),
    ],
)
def test_a_number_is_capped_where_it_is_written(source, value, tmp_path, monkeypatch):
    every = {roles.BATCH, roles.ACCUMULATION, roles.LENGTH, roles.IMAGE, roles.EVALUATION}
    spec = RunSpec(
        program=Program((), "."),
        folder=tmp_path,
        scratch=tmp_path,
        device="cpu",
        seed=0,
        gpus=1,
        fit=Fit(roles.MODEL | roles.LATE | every),
    )
    monkeypatch.setattr("os.putenv", __import__("os").putenv)  # A process wraps it.
    monkeypatch.setattr(builtins, CAPS, Caps(Process(spec)), raising=False)
    names = {}
    exec(compile(rewritten(ast.parse(source), "job.py"), "job.py", "exec"), names)
    assert names["x"] == value


def test_sizes_from_every_source_are_capped_and_the_last_save_is_reached(check_job):
    results = check_job(only=["gradients", "saved-weights"])
    assert not alarms(results) and len(results) == 2
    expected = {"n_layer": "2, from 48", "d_model": "64, from 8192", "batch-size": "4, from 512"}
    assert changes(results["gradients"]).items() >= (expected | {"accumulation_steps": "4, from 8"}).items()


def test_a_scaled_job_loads_the_real_checkpoint_and_shows_its_mistake(check_job, tmp_path):
    import torch

    shapes = [(1024, 4), *[(1024, 1024)] * 48]
    weights = {f"{n}.weight": torch.full((1,), 0.01).expand(shape) for n, shape in enumerate(shapes)}
    weights |= {f"{n}.bias": torch.zeros(1024) for n in range(49)}
    weights["old"] = weights.pop("0.weight")
    torch.save(weights, tmp_path / "base.pt")
    # A model may rename what it loads, as litgpt's LoRA does.
    renames = "lambda _, weights, *rest: weights.update({'0.weight': weights.pop('old')})"
    hooked = f"(body := model[:-1]).register_load_state_dict_pre_hook({renames})"
    loads = ("# load", f"{hooked}; body.load_state_dict(torch.load('base.pt'))")
    found = check_job(loads, ("    optimizer.zero_grad()\n", ""), arguments="--hidden-size 1024")["gradients"]
    assert found.status == "fault" and "zero_grad" in found.fix
    assert changes(found).keys() >= {"checkpoints", "hidden-size"}


def test_a_cap_that_breaks_the_job_is_taken_back(check_job):
    found = check_job(("# load", "assert len(range(args.batch_size)) > 100"))["gradients"]
    assert found.status == "pass" and "AssertionError" in changes(found)["batch"]
    assert "batch-size" not in changes(found)


def test_a_job_that_insists_on_a_batch_and_is_too_large_with_its_own_gets_one_between(check_job):
    insists = ("# load", "assert len(range(args.batch_size)) >= 16")
    found = check_job(insists, arguments="--batch-size 16000 --cells 10000")["gradients"]
    assert found.status == "pass" and changes(found)["batch-size"] == "at most 16"


def test_a_fault_that_only_a_cap_causes_is_not_reported(check_job):
    assert not alarms(check_job(("mean() / accumulation_steps", "mean() / 8")))
    found = check_job(("mean() / accumulation_steps", "mean() / 64"))["gradients"]
    assert found.cause == "scale" and found.place.startswith("job.py:")


def test_what_cannot_be_scaled_is_refused_with_its_sizes_and_flags(check_job):
    found = check_job(arguments="--cells 9000000")["gradients"]
    assert found.status == "unchecked"
    assert "too large" in found.reason and "576,0" in found.reason and "--cells 9000000" in found.reason


def test_a_save_at_step_500_is_reached(check_command, tmp_path):
    (tmp_path / "job.py").write_text(LATE)
    found = check_command(f"{TWO} job.py", only=["saved-weights"])["saved-weights"]
    assert (found.status, found.cause) == ("fault", "partial")


def test_two_caps_that_break_the_job_are_both_taken_back(check_job):
    asserts = "assert len(range(args.batch_size)) > 100\nassert len(range(accumulation_steps)) > 4"
    found = check_job(("# load", asserts))["gradients"]
    assert found.status == "pass" and changes(found).keys() >= {"batch", "accumulation"}


def test_a_configs_count_of_ranks_follows_ours(check_command, tmp_path):
    counts = "dp_size = 8\nassert torch.distributed.get_world_size() == dp_size\ntorch.manual_seed(0)"
    (tmp_path / "job.py").write_text(LATE.replace("torch.manual_seed(0)", counts))
    found = check_command("torchrun --nproc-per-node 8 job.py", only=["agreement"])["agreement"]
    assert (found.status, found.world, changes(found)["dp_size"]) == ("pass", 2, "2, from 8")


def test_a_hub_model_is_copied_into_the_scripts_own_of_the_same_sizes(check_job, tmp_path):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/config.json").write_text(json.dumps({"model_type": "gpt2", "n_embd": 1200}))
    copies = (
        "import transformers\n"
        "theirs = transformers.GPT2Model.from_pretrained('hub').h[1].attn.c_proj.weight\n"
        "assert theirs.shape == layers[0].weight.shape"
    )
    assert not alarms(check_job(("# load", copies), arguments="--hidden-size 1200"))


@pytest.mark.slow
def test_memory_that_no_layer_accounts_for_scales_the_job_down(check_job):
    # 2.5 GiB at the real length.
    fills = "import time\nseq_len = 12_950\nscores = torch.ones(4, seq_len, seq_len)\ntime.sleep(1)"
    edits = [("# load", fills), ("n_layer: int = 48", "n_layer: int = 1"), ("100_000", "3")]
    found = check_job(*edits, arguments="--hidden-size 8 --batch-size 2")["gradients"]
    assert found.status == "pass" and changes(found)["seq_len"] == "32, from 12950"


def test_a_cap_that_a_late_failure_quotes_is_taken_back(check_job):
    late = "    assert step < 3 or len(range(image_size)) > 32, f'Images of {image_size} are too small.'\n"
    edits = [("# load", "image_size = 224"), ("    optimizer.step()\n", f"    optimizer.step()\n{late}")]
    found = check_job(*edits)["gradients"]
    assert found.status == "pass" and "too small" in changes(found)["image size"]
