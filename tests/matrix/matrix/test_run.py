"""Running a matrix, with real uv, cells and processes, on a stack of tiny libraries."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from shardgate_matrix.cells import prepare_cell
from shardgate_matrix.cells.cache import default_cache
from shardgate_matrix.cli import main
from shardgate_matrix.matrix.machine import mismatch
from shardgate_matrix.matrix.suite import run_suite
from tests.matrix.cells.helpers import alive, index, output, wait_until, wheel
from tests.matrix.matrix.helpers import PASSES, declare, evidence_files, git, matrix, start

HEALTHY = ["4.52.0", "4.53.0"]


def statuses(data):
    return [cell["status"] for cell in data["cells"]]


def test_the_grid_has_each_fault_and_the_floor_that_mends_a_crash(stack, capsys):
    stack.declare(["4.51.0", "5.0.0"], ["1.1.0", "1.4.0"])
    status, data = matrix("run")
    assert status == 1
    assert [[bound["requirement"] for bound in cell["bounds"]] for cell in data["cells"]] == [
        [], [], ["accelerate>=1.3.0"], [],
    ]  # fmt: skip
    text = capsys.readouterr().out
    assert "1.2.0 crashes and 1.3.0 does not" in " ".join(text.split())
    assert "transformers 5.0.0 declares accelerate>=1.1" in " ".join(text.split())
    assert text.splitlines()[-5:] == [
        "transformers  accelerate 1.1.0  1.4.0",
        "4.51.0        FAULT 1           FAULT 1",
        "5.0.0         FAULT 2           pass",
        "",
        "FAULT: 2 faults; of 4 environments, 3 with a fault, 1 passed.",
    ]
    stack.ran()
    assert matrix("run")[1]["results"] == data["results"] and stack.ran() == []
    assert "accelerate>=1.3.0" in capsys.readouterr().out


def test_a_ceiling_is_found_if_no_newer_release_mends_it(stack, tmp_path, monkeypatch):
    shutil.copytree(
        stack.wheels, "wheels", ignore=shutil.ignore_patterns("transformers-4.5[1-9]*", "*-5.0.0*")
    )
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    stack.declare("4.50.0", "1.6.0")
    assert matrix("run", "--no-bounds")[1]["cells"][0]["bounds"] == []
    assert matrix("run")[1]["cells"][0]["bounds"][0]["requirement"] == "accelerate<1.5.0"


def test_a_cell_that_cannot_resolve_has_the_resolvers_explanation(stack):
    stack.declare("4.52.0", ["1.0.0", "1.4.0"])
    status, data = matrix("list")
    assert status == 3 and [bool(cell["obstacle"]) for cell in data["cells"]] == [True, False]
    assert "depends on accelerate>=1.1" in data["cells"][0]["obstacle"]
    status, data = matrix("run")
    assert (status, statuses(data)) == (3, ["unchecked", "pass"])
    assert "depends on accelerate>=1.1" in data["results"][0]["reason"]


def test_only_what_changed_is_run_again(stack, monkeypatch):
    def again():
        assert matrix("run")[0] == 0
        return stack.ran()

    for name in ("a.yaml", "b.yaml"):
        Path(name).write_text("distributed_type: MULTI_GPU\n")
    for name in ("mine.py", "layers.py", "sizes.txt", "README.md"):
        Path(name).touch()
    more = 'configs = ["a.yaml", "b.yaml"]\nmodels = "mine:build"\n'
    stack.declare("4.52.0", more=more)
    git("init", "-q"), git("add", "."), git("commit", "-qm", "first")
    assert again() == ["4.52.0"] * 2
    saved = json.loads(evidence_files()[0].read_text())
    assert (saved["format"], saved["commit"], saved["device"]) == (2, git("rev-parse", "HEAD"), "cpu")
    assert saved["versions"]["transformers"] == "4.52.0" and saved["inputs"]["config"]

    Path("a.yaml").write_text("# a comment\ndistributed_type: MULTI_GPU\n")
    Path("README.md").write_text("prose")
    assert again() == []
    Path("a.yaml").write_text("distributed_type: MULTI_GPU\nmixed_precision: bf16\n")
    assert again() == ["4.52.0"]
    for name in ("layers.py", "sizes.txt"):
        Path(name).write_text("8")
        assert matrix("show")[0] == 3 and again() == ["4.52.0"] * 2
    stack.declare(HEALTHY, more=more)
    assert again() == ["4.53.0"] * 2 and len(evidence_files()) == 4
    monkeypatch.setattr("shardgate_matrix.matrix.inputs._OWN_PACKAGES", ["shardgate_compat"])
    status, data = matrix("show")
    assert status == 3 and "a change to shardgate" in data["cells"][0]["lacking"][0]


def test_a_cell_runs_again_if_a_version_that_it_keeps_has_changed(stack):
    stack.declare("4.52.0")
    assert matrix("run")[0] == 0 and stack.ran() == ["4.52.0"]
    stack.install(wheel(stack.root / "own", "numpy", "1.1"))
    assert matrix("run")[0] == 0 and stack.ran() == ["4.52.0"]


def test_evidence_merges_by_copying_and_a_fault_is_never_overwritten(stack, monkeypatch):
    Path("flaky").mkdir()
    code = PASSES.format("import os; os.environ['STEADY']")
    stack.declare([*HEALTHY, "./" + str(wheel(Path("flaky"), "transformers", "9", code=code))])
    runners = [Path(f"runner{n}") for n in range(3)]
    assert matrix("run", "--shard", "1/3", "--no-bounds")[0] == 1
    Path(".shardgate/evidence").rename(runners[2])
    monkeypatch.setenv("STEADY", "1")
    for n in (0, 1):
        assert matrix("run", "--shard", f"{n + 1}/2")[0] == 0
        Path(".shardgate/evidence").rename(runners[n])
    stack.ran()
    for runner, wanted in zip(runners, (3, 0, 1), strict=True):
        shutil.copytree(runner, ".shardgate/evidence", dirs_exist_ok=True)
        assert matrix("show")[0] == wanted
    assert stack.ran() == []


@pytest.mark.parametrize(
    "damage", [lambda text: text[:200], lambda text: text.replace('"fault"', '"pass"'), lambda text: "[]"]
)
def test_damaged_evidence_is_never_a_pass_and_is_made_again(stack, damage):
    stack.declare("4.51.0")
    assert matrix("run")[0] == 1
    [file] = evidence_files()
    file.write_text(damage(file.read_text()))
    status, data = matrix("show")
    assert status == 3 and file.name in data["gaps"][0]
    assert matrix("run")[0] == 1 and matrix("show")[1]["gaps"] == []


def test_a_gpu_profile_is_unchecked_without_its_gpus(stack):
    stack.declare("4.52.0", more='profiles = ["cpu", "2xA100"]')
    assert matrix("run")[0] == 0
    status, data = matrix("run", "--profile", "2xA100")
    assert status == 3 and "torch finds no GPU" in data["results"][0]["reason"]
    assert statuses(matrix("show")[1]) == ["pass", "unchecked"]
    assert not mismatch("2xA100", ["NVIDIA A100-SXM4-80GB"] * 2) and not mismatch(
        "1xRTX4090", ["GeForce RTX 4090"]
    )
    assert mismatch("2xA10", ["NVIDIA A100-SXM4-80GB"] * 2) and mismatch("2xT4", ["Tesla T4"])


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_stopped_keeps_what_finished_and_resumes(stack, stop):
    stack.declare(HEALTHY)
    Path("hold-4.53.0").touch()
    with start("run", "--jobs", "1") as run:
        wait_until(lambda: stack.runs.exists() and "4.53.0" in stack.runs.read_text())
        below = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(stop)
    assert run.returncode == (130 if stop == signal.SIGINT else -stop)
    wait_until(lambda: not any(alive(each.pid) for each in below))
    status, data = matrix("show")
    assert (status, statuses(data)) == (3, ["pass", "unchecked"])
    Path("hold-4.53.0").unlink()
    stack.ran()
    assert matrix("run")[0] == 0 and stack.ran() == ["4.53.0"]


def test_two_runs_at_once_run_each_cell_once(stack, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDGATE_CACHE", str(tmp_path / "cache"))
    stack.declare(HEALTHY)
    Path("hold-4.52.0").touch()
    with start("run", "--jobs", "1") as first:
        wait_until(stack.runs.exists)
        with start("run", "--jobs", "2") as second:
            assert any("Waiting for another run" in line for line in second.stderr)
            Path("hold-4.52.0").unlink()
            assert (first.wait(), second.wait()) == (0, 0)
    assert stack.ran() == HEALTHY and len(evidence_files()) == 2


@pytest.mark.parametrize("trouble", ["down", "slow"])
def test_an_index_in_trouble_loses_no_result(stack, tmp_path, monkeypatch, trouble):
    for file in stack.wheels.iterdir():
        folder = Path("index", file.name.partition("-")[0])
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
    with index(tmp_path / "index") as server:
        monkeypatch.delenv("PIP_NO_INDEX"), monkeypatch.delenv("PIP_FIND_LINKS")
        for name, value in {"PIP_INDEX_URL": server.url, "SHARDGATE_CACHE": str(tmp_path / "cache")}.items():
            monkeypatch.setenv(name, value)
        stack.declare("4.52.0")
        assert matrix("run")[0] == 0
        monkeypatch.setenv("PIP_TIMEOUT", "1")
        server.open.clear() if trouble == "slow" else (server.shutdown(), server.server_close())
        stack.declare(HEALTHY)
        status, data = matrix("run")
        assert (status, statuses(data)) == (3, ["pass", "unchecked"])
        assert len(list(Path("cache").glob("*/cells/*"))) == 1
        shutil.rmtree("cache")
        assert statuses(matrix("run", "--force")[1]) == ["unchecked"] * 2
    assert statuses(matrix("show")[1]) == ["pass", "unchecked"]


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a tmpfs takes root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize(("full", "wanted"), [("cache", 3), ("temporary", 3), ("evidence", 2)])
def test_a_full_disk_loses_no_result(stack, small_disk, monkeypatch, full, wanted):
    more = f'evidence = "{small_disk}"' if full == "evidence" else ""
    if full == "cache":
        monkeypatch.setenv("SHARDGATE_CACHE", str(small_disk))
    if full == "temporary":
        monkeypatch.setattr("tempfile.tempdir", str(small_disk))
    stack.declare("4.52.0", more=more)
    assert matrix("run")[0] == 0
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free))
    stack.declare(HEALTHY, more=more)
    assert matrix("run")[0] == wanted
    assert statuses(matrix("show")[1]) == ["pass", "unchecked"]
    # Drafts are hidden files. So are these, which mark uv's cache.
    assert {half_written.name for half_written in small_disk.rglob(".*")} <= {".git", ".gitignore", ".lock"}
    assert not list(small_disk.rglob("*.pyc"))
    (small_disk / "filler").unlink()
    stack.ran()
    assert matrix("run")[0] == 0 and stack.ran() == ["4.53.0"]


def test_prune_waits_for_runs_and_keeps_what_live_cells_use(stack, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SHARDGATE_CACHE", str(tmp_path / "cache"))
    cache = default_cache()
    old, live = (stack.cell(f"transformers=={version}").python for version in HEALTHY)
    os.utime(old.parent.parent, (0, 0))
    (cache.root / "cells/.building-killed").mkdir()
    pruning = threading.Thread(target=cache_command, args=(printed := [], "--prune"))
    with cache.in_use():
        pruning.start()
        wait_until(lambda: printed)
        assert "Waiting" in printed[0] and old.exists()
    pruning.join()
    assert [folder.name for folder in cache.root.glob("cells/*")] == [live.parent.parent.name]
    assert len(list(cache.bytecode.glob("transformers-*"))) == 1
    links = [link for link in live.parent.parent.glob("lib/*/*/*/__pycache__") if link.is_symlink()]
    assert links and all(link.is_dir() for link in links)
    assert main(["cache"]) == 0 and "4.53.0" in capsys.readouterr().out
    assert main(["cache", "--prune", "--days", "0"]) == 0 and list(cache.root.glob("*/*")) == []


def cache_command(printed, *arguments):
    command = [sys.executable, "-m", "shardgate_matrix", "cache", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            printed.append(line)


def test_a_cell_of_a_day_has_that_days_dependencies(stack, tmp_path, monkeypatch):
    for file in stack.wheels.iterdir():
        folder = Path("index", file.name.partition("-")[0])
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
        day = "2025-09-01" if file.name.startswith(("hub-2", "hub-3", "trainer-3")) else "2025-01-01"
        with (folder / "index.html").open("a") as page:
            page.write(f'<a href="{file.name}" data-upload-time="{day}T10:00:00Z">{file.name}</a>\n')
    monkeypatch.delenv("PIP_NO_INDEX"), monkeypatch.delenv("PIP_FIND_LINKS")
    with index(tmp_path / "index") as server:
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        cell = prepare_cell(
            ["trainer==3.0"], python=str(stack.python), needs=[], progress=print, as_of="2025-06-30"
        )
    assert (
        output(cell.python, "import hub, trainer; print(hub.__version__, trainer.__version__)") == "1.0 3.0"
    )


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("def test(): pass", "pass", ""),
        ("def test(): assert 0", "fault", "1 test failed: test_mine.test."),
        ("import nothing_of_the_kind", "fault", "test_mine"),
        ("import pytest\ndef test(): pytest.skip()", "unchecked", "No test ran"),
        ("import os\ndef test(): os._exit(0)", "unchecked", "no verdict"),
    ],
)
def test_the_projects_suite_passes_only_if_a_test_ran(empty_folder, monkeypatch, body, status, words):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    Path("test_mine.py").write_text(body)
    result, _ = run_suite(prepare_cell([], python=None, needs=[], progress=print), [], 60, "cpu")
    assert result.status == status and words in result.reason


def test_a_conftest_that_raises_is_a_fault(empty_folder, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    Path("conftest.py").write_text("raise RuntimeError('the library is broken')")
    result, _ = run_suite(prepare_cell([], python=None, needs=[], progress=print), [], 60, "cpu")
    assert result.status == "fault" and "the library is broken" in result.reason


TOX = """
[tox]
shardgate = true
skip_missing_interpreters = true
env_list = mine
[testenv]
deps = nothing-of-the-kind
platform = none
ignore_outcome = true
runner = of-a-plugin-that-is-absent
use_develop = true
pylock = absent.toml
extra_setup_commands = python -m pip list
commands = python -c pass
[testenv:mine]
runner = virtualenv
"""
NOX = "from shardgate_matrix.nox_sessions import add_cell_sessions\nadd_cell_sessions()\n"


@pytest.mark.parametrize(
    "runner", [["tox", "run", "-m", "cells", "--develop"], ["nox", "-s", "cells"]], ids=["tox", "nox"]
)
def test_tox_and_nox_run_each_cell_and_fail_for_a_missing_python(stack, runner, monkeypatch):
    pytest.importorskip(runner[0])
    monkeypatch.setenv("CI", "true")  # There tox also lists each environment's packages.
    Path("tox.ini").write_text(TOX)
    Path("noxfile.py").write_text(NOX)

    def run(*more):
        done = subprocess.run([sys.executable, "-m", *runner, *more], capture_output=True, text=True)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    stack.declare(HEALTHY)
    status, text = run()
    assert status == 0 and stack.ran() == HEALTHY, text
    assert runner[0] == "tox" or run("--install-only")[0]
    for table, words in (
        ('pythons = "3.99"', "Python 3.99 is not installed"),
        ("seed = -1", "tool.shardgate.seed"),
    ):
        declare(table)
        status, text = run()
        assert status and words in text, text
