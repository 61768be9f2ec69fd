import os
import shlex

import pytest

from shardgate_compat.protocol import imports
from shardgate_compat.protocol.imports import footprint


def read(folder, command, **files):
    """The files and the outside imports. In a keyword, __ stands for / and the last _ for a dot."""
    for name, content in files.items():
        path = folder / ".".join(name.replace("__", "/").replace("INIT", "__init__").rsplit("_", 1))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    found = footprint(shlex.split(command), folder)
    return {str(path.relative_to(folder)) for path in found.files}, set(found.imports)


def test_local_modules_are_followed_and_the_rest_is_named(tmp_path):
    files, outside = read(
        tmp_path,
        "torchrun --nproc-per-node 2 jobs/train.py --data=rows.csv --out missing.txt",
        jobs__train_py="import os, trl, helper\nfrom transformers import Trainer\ntrl.SFTTrainer",
        jobs__helper_py="def load():\n    import datasets\n    from lib.model import Net",
        src__lib__INIT_py="",
        src__lib__model_py="from . import layers\nfrom .. import nothing",
        src__lib__layers_py="from peft import *\nimport helper",
        src__lib__unused_py="import scipy",
        datasets__rows_csv="",
        rows_csv="import numpy",
    )
    lib = {f"src/lib/{name}.py" for name in ("__init__", "model", "layers")}
    assert files == {"jobs/train.py", "jobs/helper.py", "rows.csv", *lib}
    assert outside == {"torch", "trl", "trl.SFTTrainer", "transformers.Trainer", "datasets", "peft"}


@pytest.mark.parametrize(
    "command",
    ["bash run.sh", "./run.sh", "python -m jobs.train", "sh -c 'cd jobs && python train.py'"],
)
def test_a_script_is_found_however_it_is_started(tmp_path, command):
    shell = '# python old.py\r\nexec python \\\r\n  "$(dirname "$0")/jobs/train.py" "$@"\r\n'
    files, outside = read(tmp_path, command, run_sh=shell, jobs__train_py="import peft", old_py="import trl")
    assert files - {"run.sh"} == {"jobs/train.py"}
    assert outside == {"peft"}


@pytest.mark.parametrize(
    ("command", "script", "config", "expected"),
    [
        ("deepspeed train.py", "", "", True),
        ("python train.py --deepspeed=ds.json", "", "", True),
        ("python train.py", "Trainer(strategy='deepspeed_stage_2')", "", True),
        ("python train.py", "Arguments(deepspeed=config)", "", True),
        ("accelerate launch --config_file a.yaml train.py", "", "distributed_type: DEEPSPEED", True),
        ("trl sft --config a.yaml", "", "zero: ds.json", True),
        ("trl sft --config a.yaml", "", "deepspeed_config: {}\n# deepspeed: ds.json", False),
        ("python train.py", "'Works with deepspeed too.'\nArguments(deepspeed=None)", "", False),
    ],
)
def test_deepspeed_counts_where_a_framework_is_asked_for_it(tmp_path, command, script, config, expected):
    _, outside = read(tmp_path, command, train_py=script, a_yaml=config, ds_json='{"zero_optimization": 2}')
    assert ("deepspeed" in outside) == expected
    assert command.split()[0] in {*outside, "python"}


@pytest.mark.parametrize("content", [b"def (", b"\0\xff", b"(" * 5000, b"x" + b"+x" * 200_000], ids=len)
def test_an_odd_file_is_listed_and_adds_nothing(tmp_path, content):
    os.mkfifo(tmp_path / "pipe.py")
    command = f"python train.py pipe.py {'x' * 5000} '' / .. -m"
    assert read(tmp_path, command, train_py=content) == ({"train.py"}, set())
    assert not footprint(["train.py"], tmp_path).complete


def test_a_computed_import_cannot_be_followed(tmp_path):
    read(tmp_path, "true", train_py="import importlib\nimportlib.import_module(name)")
    assert not footprint(["train.py"], tmp_path).complete


def test_it_says_when_there_are_too_many_files(tmp_path, monkeypatch):
    read(tmp_path, "true", **{f"m{n}_py": f"\ufeffimport m{n + 1}\r\n" for n in range(4)})
    assert footprint(["python", "m0.py"], tmp_path).complete
    monkeypatch.setattr(imports, "MAX_FILES", 3)
    assert not footprint(["python", "m0.py"], tmp_path).complete
