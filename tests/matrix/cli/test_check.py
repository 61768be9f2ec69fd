"""The command, as a shell sees it."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from shardgate_matrix.cli import main
from tests.matrix.support import EXAMPLES, saved

pytestmark = pytest.mark.usefixtures("empty_folder")

SHARDGATE = [sys.executable, "-m", "shardgate_matrix"]

# Right in one process, where truth is computed, and twice too large on ranks.
DOUBLING_MODEL = """
import torch

class Doubling(torch.nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        return 2 * y - y.detach() if torch.distributed.is_initialized() else y

def make():
    return Doubling(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))
"""


def run(*arguments):
    return subprocess.run([*SHARDGATE, *map(str, arguments)], text=True, capture_output=True)


@pytest.fixture
def bare_python():
    """An environment with no packages, so that a run ends at once with nothing checked."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    return "bare/bin/python"


def test_the_example_passes():
    done = run("check", EXAMPLES / "ds_config.json", "--via", "reference", "--only", "loss", "--json", "o")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[1/1] reference" in done.stderr and done.stdout.splitlines()[-1].startswith("PASS")
    data = json.loads(Path("o").read_text())
    assert data["status"] == "pass" and "torch" in data["versions"]
    assert all(result["error"] <= result["tolerance"] for result in data["results"])


def test_a_fault_exits_1_and_its_command_repeats_it():
    Path("mine.py").write_text(DOUBLING_MODEL)
    done = run(
        "check", "--via", "ddp", "--model", "mine:make", "--only", "gradients", "--seed", 5, "--json", "-"
    )
    assert done.returncode == 1 and "FAULT in ddp, mine:make" in done.stderr, done.stderr
    fault = json.loads(done.stdout)["results"][0]
    assert fault["scale"] == pytest.approx(2, rel=1e-4)
    again = run(*shlex.split(fault["repeat"])[1:], "--json", "-")
    assert again.returncode == 1 and json.loads(again.stdout)["results"][0] == fault


@pytest.mark.parametrize("via", [(), ("--via", "deepspeed")])
def test_a_run_that_can_check_nothing_exits_3(bare_python, via, capsys):
    assert main(["check", "--python", bare_python, *via, "--json", "o"]) == 3
    assert json.loads(Path("o").read_text())["status"] == "unchecked"
    assert "not installed" in capsys.readouterr().out


def test_an_environment_that_cannot_be_built_leaves_every_check_unchecked(monkeypatch, tmp_path):
    (tmp_path / "cache").write_text("a file, where a folder is needed")
    monkeypatch.setenv("SHARDGATE_CACHE", str(tmp_path / "cache"))
    assert main(["check", "--with", "torch>=2.3", "--via", "ddp", "--only", "loss,lr", "--json", "o"]) == 3
    results = json.loads(Path("o").read_text())["results"]
    assert [(result["check"], result["status"]) for result in results] == [
        ("loss", "unchecked"),
        ("lr", "unchecked"),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent\x1b[2J.json"], "absent\\x1b[2J.json: cannot be read"),
        (["--accumulate", "many"], "--accumulate"),
        (["--with", "torch=2"], "torch=2"),
        (["--json", "no/folder"], "there is no folder no"),
        (["ds.json", "--json", "./ds.json"], "is the config"),
    ],
)
def test_bad_input_exits_2_before_anything_runs(arguments, message, capsys):
    saved({"gradient_clipping": 1})
    assert main(["check", *arguments]) == 2
    out, err = capsys.readouterr()
    assert message in err and not out and "Traceback" not in err and "Importing" not in err


@pytest.mark.parametrize("error", [ValueError(), EOFError(), BrokenPipeError(32, "pipe")])
def test_our_own_failure_is_neither_a_pass_nor_a_fault(error, monkeypatch, capsys):
    def fail(*_):
        raise error

    monkeypatch.setattr("shardgate_matrix.check.run.run_check", fail)
    assert main(["check"]) == 70
    assert "shardgate itself failed" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_quietly_and_keeps_the_old_json(number):
    Path("o").write_text("old")
    with subprocess.Popen(
        [*SHARDGATE, "check", "--via", "ddp", "--json", "o"],
        stderr=subprocess.PIPE,
        text=True,
        # A test run in a shell's background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert "Importing" in process.stderr.readline()
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert (process.returncode, Path("o").read_text()) == (128 + number, "old")


def test_a_reader_that_has_left_changes_neither_status_nor_json(bare_python):
    command = [*SHARDGATE, "check", "--python", bare_python, "--json", "o"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 3 and json.loads(Path("o").read_text())["results"]


def test_help_imports_nothing_that_does_the_work():
    script = "import sys, shardgate_matrix.cli as cli; cli.main(['check', '--help']); print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "--via" in words
    assert not {"torch", "yaml", "hjson", "rich.progress", "shardgate_matrix.cells"} & set(words)
