"""diff from the shell, and what upgrade makes of a change."""

import json
import py_compile
from dataclasses import replace
from pathlib import Path

import pytest

from shardgate_compat.protocol import Result
from shardgate_compat.protocol.catalog import COMMAND_CHECKS
from shardgate_matrix.check.identity import compare, fixed_faults
from shardgate_matrix.cli import main
from shardgate_matrix.compare.drift import explained
from tests.matrix.matrix.helpers import git

pytestmark = pytest.mark.usefixtures("empty_folder")

JOB = """
import sys, torch
sys.path.insert(0, {library!r})  # As an editable install does.
import layers
torch.manual_seed(0)
model = layers.build()
optimizer = torch.optim.SGD(model.parameters(), lr=float(open("untracked.txt").read()))
for _ in range(2):
    model(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LAYERS = "from torch import nn\nimport {}\ndef build(): return nn.Sequential(nn.Linear(3, 5), nn.{}())\n"
SCALE = Result("gradients", "command", "job", 1, "fault", "Too large.", "scale", error=0.03, scale=1.03)
CHANGE = Result("drift", "command", "job", 1, "fault", "Smaller.", "loss", error=0.03)


def test_the_code_at_a_ref_runs_on_todays_data_and_the_checkout_stays_as_it_is():
    library = Path("library").resolve()
    library.mkdir()
    Path("train.py").write_text(JOB.format(library=str(library)))
    (library / "layers.py").write_text(LAYERS.format("gone", "Tanh"))
    (library / "gone.py").touch()
    git("init"), git("add", "."), git("commit", "-m", "first")
    (library / "layers.py").write_text(LAYERS.format("math", "ReLU"))
    (library / "gone.py").unlink()
    py_compile.compile(str(library / "layers.py"))
    Path("untracked.txt").write_text("0.1")
    before = git("status", "--short"), (library / "layers.py").read_text()
    options = ["--base", "HEAD", "--only", "optimizer", "--json", "../o.json"]
    assert main(["diff", *options, "--", "python", "train.py"]) == 1
    judged, found = json.loads(Path("../o.json").read_text())["results"]
    assert (judged["check"], judged["status"]) == ("optimizer", "pass")
    assert (found["check"], found["cause"]) == ("drift", "forward")
    assert (git("status", "--short"), (library / "layers.py").read_text()) == before


@pytest.fixture
def long_job():
    Path("train.py").write_text(JOB.format(library=".").replace("range(2)", "range(6)"))
    Path("layers.py").write_text(LAYERS.format("math", "ReLU"))
    Path("untracked.txt").write_text("0.1")
    return "python train.py"


def test_it_names_the_steps_that_it_compares(long_job, capsys):
    assert main(["diff", long_job, long_job]) == 0
    out = capsys.readouterr().out
    assert "to compare its first 4 steps" in out and "the same in 4 steps" in out
    assert "6 steps" not in out


def test_only_all_adds_every_check_that_applies(long_job):
    assert main(["diff", "--only=all", "--json=o", long_job, long_job]) == 0
    data = json.loads(Path("o").read_text())
    judged, idle = ({entry["check"] for entry in data[key]} for key in ("results", "not_applicable"))
    assert judged >= {"drift", "gradients", "optimizer"}
    assert judged | idle == {"drift", *COMMAND_CHECKS}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["diff", "python a.py"], "two commands"),
        (["diff", "--base", "HEAD", "python a.py", "python a.py"], "two commands"),
        (["diff", "python a.py", "python b.py"], "b.py: there is no such script"),
        (["diff", "python a.py", "ds.json"], "two configs"),
        (["diff", "--base", "HEAD", "ds.json"], "two configs"),
        (["diff", "python a.py", "python a.py --fast", "--json", "a.py"], "is a part of what is checked"),
        (["diff", "other.json", "ds.json", "--json", "ds.json"], "is the config"),
        (["check", "--only", "drift", "a.py"], "compares two runs"),
    ],
)
def test_bad_input(arguments, words, capsys):
    Path("a.py").touch()
    Path("ds.json").touch()
    assert main(arguments) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "status"),
    [(CHANGE, "pass"), (replace(CHANGE, cause="data"), "fault"), (replace(CHANGE, error=0.9), "fault")],
)
def test_a_fix_explains_only_a_change_of_its_own_stage_and_size(change, status):
    assert [result.status for result in explained([change], [SCALE])] == [status]


@pytest.mark.parametrize(("tolerance", "is_fixed"), [(0.01, True), (0.1, False)])
def test_a_coarser_precision_does_not_fix_what_it_cannot_show(tolerance, is_fixed):
    now = Result("gradients", "command", "job", 1, "pass", tolerance=tolerance, precision="bf16")
    assert fixed_faults([SCALE], [now]) == [SCALE] * is_fixed
    assert (compare([SCALE], [now])[0].change == "fixed") == is_fixed
