"""The PYTHONPATH of the user's shell, when the job runs in another environment than shardgate."""

import json
import site
import venv
from pathlib import Path

import pytest

from shardgate_matrix.cells import Cell
from shardgate_matrix.check.exported import with_exported_path
from shardgate_matrix.cli import main
from tests.matrix.support import planned_for

pytestmark = pytest.mark.usefixtures("empty_folder")

JOB = """
import torch, mine
model = torch.nn.Linear(3, mine.WIDTH)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    model(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def test_the_job_imports_its_own_package_and_no_other_torch_or_shardgate(monkeypatch):
    venv.create("env", symlinks=True)
    (packages,) = Path("env").glob("lib/*/site-packages")
    write(packages / "ours.pth", "\n".join(site.getsitepackages()))
    write("train.py", JOB)
    write("src/mine/__init__.py", "WIDTH = 5")
    for name in ("other/torch", "older/shardgate_compat"):
        write(f"{name}/__init__.py", "raise SystemExit('shadowed')")
    monkeypatch.setenv("PYTHONPATH", "other:older:src")
    status = main(["check", "--python=env/bin/python", "--only=optimizer", "--json=o", "train.py"])
    data = json.loads(Path("o").read_text())
    assert (status, data["command"]) == (0, ["python", "train.py"]), data["results"]
    (note,) = data["notes"]
    assert note.startswith("other is left out of PYTHONPATH") and "torch" in note


@pytest.mark.parametrize(
    ("kind", "typed", "added"),
    [
        ({}, (), ("PYTHONPATH=src:checkout:target:.",)),
        ({"is_built": True}, (), ("PYTHONPATH=src:.",)),
        ({"local": True}, (), ()),
        ({}, ("PYTHONPATH=typed",), ()),
        ({}, ("env", "-u", "PYTHONPATH"), ()),
    ],
)
def test_which_folders_reach_the_command(kind, typed, added, monkeypatch):
    for name in ("train.py", "src/datasets/a.csv", "checkout/timm.py", "target/PyYAML-5.dist-info/RECORD"):
        write(name)
    monkeypatch.setenv("PYTHONPATH", "src:checkout:target:")
    cell = Cell(Path(), dict.fromkeys(["torch", "datasets", "timm", "pyyaml"], "1"), **kind)
    command = (*typed, "python", "train.py")
    plan, notes = with_exported_path(planned_for(command=command).plan, cell)
    assert (plan.jobs[0].command, len(notes)) == ((*added, *command), 2 if cell.is_built else 0)
