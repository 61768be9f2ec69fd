"""Describes the public surface of whichever shardgate is imported, using nothing but that surface.

``surface.json`` and ``checkpoint/`` are its output for the release. To take them from another release, put
that one's three packages on ``PYTHONPATH`` and run this file. ``project/`` holds what the release wrote for
``matrix run``, ``pytest --audit-record`` and ``audit --write-baseline``.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import tomlkit
import torch

import shardgate_engine
from shardgate_compat.ranks import Launcher
from shardgate_matrix.cli import main

HERE = Path(__file__).parent

NAMES = {
    "shardgate_compat.api": "assert_step_matches_truth WrongStep Unchecked Verdict Bench.scenario run_loop",
    "shardgate_compat.strategies": """configs models bucket_sizes ModelShape ModelShape.sizes ModelShape.name
        ModelShape.build ModelShape.batch""",
    "shardgate_compat.plugin": "per_rank",
    "shardgate_compat.plugin.hooks": "pytest_addoption",
    "shardgate_compat.ranks": """Launcher Launcher.run Launcher.from_this_process LauncherError RanksFailed
        Outcome.summary""",
    "shardgate_matrix.cli": "main",
    "shardgate_matrix.nox_sessions": "add_cell_sessions",
    "shardgate_engine": """initialize init_distributed add_config_arguments export_safetensors ConfigError
        CheckpointError PipelineModule zero.Init zero.GatheredParameters utils.safe_get_full_fp32_param
        utils.safe_set_full_fp32_param utils.safe_get_full_grad utils.RepeatingLoader checkpointing.checkpoint
        tensor_parallel.parallelize Engine.backward Engine.step Engine.set_gradient_accumulation_boundary
        Engine.save_checkpoint Engine.load_checkpoint Engine.save_16bit_model""",
    "shardgate_engine.pipe": """PipelineModule LayerSpec TiedLayerSpec gpipe one_f_one_b interleaved
        PipelineEngine.train_batch PipelineEngine.eval_batch""",
}
COMMANDS = [
    *("", "check", "upgrade", "bisect", "hunt", "init", "audit", "gate", "report", "cache"),
    *("matrix list", "matrix run", "matrix show", "bump check", "bump next", "bump apply"),
]
#: Each ends at once, for want of packages or of an index, and still writes all its fields.
WRITERS = {
    "check": "check --via ddp --only gradients --set amp.enabled=true --with absent==1",
    "upgrade": "upgrade transformers==1 --via trainer --only gradients --with absent==1",
    "bisect": "bisect absent --good 1 --bad 2 --via ddp --only gradients",
    "hunt": "hunt --via reference --with absent==1",
    "audit": "audit --junit cpu=cpu.audit --baseline baseline.json --no-advise",
    "bump check": "bump check",
    "bump next": "bump next",
    "gate": "gate --no-run",
}


def signatures():
    """For each name, its parameters as [name, kind, default]. The default is null for a required one."""

    def parameters(thing):
        is_error = isinstance(thing, type) and issubclass(thing, Exception)
        if is_error or not callable(thing):
            return []
        return [
            [each.name, each.kind.name, None if each.default is each.empty else _written(each.default)]
            for each in inspect.signature(thing).parameters.values()
        ]

    return {
        f"{module}.{name}": parameters(
            functools.reduce(_member, name.split("."), importlib.import_module(module))
        )
        for module, names in NAMES.items()
        for name in names.split()
    }


def _member(owner, name):
    is_field = dataclasses.is_dataclass(owner) and name in owner.__dataclass_fields__
    return None if is_field else getattr(owner, name)


def _written(default):
    return re.sub(r" at 0x\w+", "", repr(default))


def shardgate(words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(words.split()), output.getvalue()


def flags(command):
    status, text = shardgate(f"{command} --help")
    assert status == 0
    listed = re.findall(r"(?m)^  (-\S+(?:(?:,| /) -\S+)*)", text)
    return sorted(re.findall(r"--?[a-z][a-z-]*", " ".join(listed)))


def checks():
    listed = re.search(r"--only CHECK,\.\.(.*?)\. +Default", " ".join(shardgate("check --help")[1].split()))
    return listed[1].replace(" ", "").split(",")


def entry_points():
    root = Path(shardgate_engine.__file__).parents[2]
    project = tomlkit.parse((root / "pyproject.toml").read_text())["project"]
    groups = {"scripts": project["scripts"], **project["entry-points"]}
    points = [f"{group}: {name} = {value}" for group, some in groups.items() for name, value in some.items()]
    return sorted([*points, *(f"extra: {name}" for name in project["optional-dependencies"])])


@contextlib.contextmanager
def in_project():
    """In a clone of the sample project, with no index to ask."""
    before = Path.cwd()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(shutil.copytree(HERE / "project", Path(scratch, "project")))
        Path("sample.py.txt").rename("test_sample.py")
        for words in ("init", "add .", "-c user.name=a -c user.email=a@b commit --no-gpg-sign -m sample"):
            subprocess.run(["git", *words.split()], check=True, capture_output=True)
        Path(scratch, "links").mkdir()
        for version in "12":
            Path(scratch, "links", f"absent-{version}-py3-none-any.whl").touch()
        offline = {
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": f"{scratch}/links",
            "SHARDGATE_CACHE": f"{scratch}/cache",
        }
        try:
            with mock.patch.dict(os.environ, offline):
                yield
        finally:
            os.chdir(before)


def json_fields(command):
    """The exit status, and the path of every field."""
    with in_project():
        status, text = shardgate(f"{WRITERS[command]} --json -")
    return {"status": status, "fields": " ".join(sorted(set(_paths(json.loads(text), ""))))}


def _paths(value, path):
    if isinstance(value, list):
        yield from (inner for item in value for inner in _paths(item, f"{path}[]"))
    elif isinstance(value, dict) and not path.endswith(("versions", "moved")):
        for name, item in value.items():
            yield f"{path}.{name}"
            yield from _paths(item, f"{path}.{name}")


def train(folder, resume):
    """Returns the weights at step 2, where it saves or resumes, and at step 4, with what else it restored."""
    torch.manual_seed(7 + resume)
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    model.register_buffer("noise", torch.rand(2))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.1}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.1, "warmup_num_steps": 9}},
        "zero_optimization": {"stage": 2},
    }
    engine = shardgate_engine.initialize(model=model, config=config)[0]

    def weights():
        whole = map(shardgate_engine.utils.safe_get_full_fp32_param, model.parameters())
        return torch.cat([*(each.flatten() for each in whole), model.noise]).tolist()

    def steps():
        for _ in range(2):
            engine.backward(engine(torch.rand(1, 3) + engine.global_rank).square().sum())
            engine.step()

    client_state = {"epoch": 3}
    if resume:
        client_state = engine.load_checkpoint(folder)[1]
    else:
        steps()
        engine.save_checkpoint(folder, client_state=client_state)
    saved = weights()
    steps()
    return {
        "saved": saved,
        "later": weights(),
        "client_state": client_state,
        "steps": engine.global_steps,
        "attributes": sorted(name for name in ENGINE_ATTRIBUTES.split() if hasattr(engine, name)),
    }


ENGINE_ATTRIBUTES = """
    is_gradient_accumulation_boundary zero_grad forget_gradients get_global_grad_norm get_lr
    loss_scale was_step_applied global_steps global_samples micro_steps skipped_steps train_batch_size
    train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping zero_optimization_stage
    fp16_enabled bfloat16_enabled device global_rank local_rank world_size optimizer grid"""


def take():
    shutil.rmtree(HERE / "checkpoint", ignore_errors=True)
    with Launcher(preload=["torch"]) as launcher:
        training = launcher.run(train, str(HERE / "checkpoint"), False, world=2)[0]
    surface = {
        "signatures": signatures(),
        "flags": {command: flags(command) for command in COMMANDS},
        "checks": checks(),
        "entry points": entry_points(),
        "json": {command: json_fields(command) for command in WRITERS},
        "training": training,
    }
    # One line for each innermost list.
    text = re.sub(r"\[\n[^][{]*\]", lambda found: " ".join(found[0].split()), json.dumps(surface, indent=1))
    (HERE / "surface.json").write_text(text + "\n")


if __name__ == "__main__":
    importlib.import_module("tests.released.surface").take()  # Ranks find `train` by its module's name.
