"""`gate` and `report` with real cells and processes, on the stack of tiny libraries."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from shardgate_matrix.cli import main
from shardgate_matrix.matrix.evidence import read_folder, save
from tests.manual import blocks
from tests.matrix.matrix.helpers import evidence_files

HEALTHY, FAULTY = ["4.52.0", "4.53.0"], "4.51.0"
MATRIX_ONLY = '[tool.shardgate.gate]\nrequire = "matrix"\n'
EVIDENCE = Path(".shardgate/evidence")


@pytest.fixture
def gate(capsys):
    """Gives the exit status, and the output on one line."""

    def run(*arguments):
        status = main(["gate", *arguments])
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


def rewrite(**changes):
    """Each file of evidence, as another runner or an earlier day would have left it."""
    for file, each in read_folder(EVIDENCE).files.items():
        file.unlink()
        save(EVIDENCE, replace(each, **changes))


def test_it_runs_what_is_missing_and_with_no_run_only_judges(stack, gate):
    stack.declare(HEALTHY, more=MATRIX_ONLY)
    assert gate("--no-run")[0] == 3 and stack.ran() == []
    assert gate()[0] == 0 and stack.ran() == HEALTHY
    assert gate()[0] == gate("--no-run")[0] == 0 and stack.ran() == []
    evidence_files()[0].unlink()
    status, text = gate("--no-run")
    assert status == 3 and "transformers4.52.0" in text and "`shardgate matrix run` makes" in text
    assert gate()[0] == 0 and stack.ran() == ["4.52.0"]
    file = evidence_files()[1]
    file.write_text(file.read_text()[:-40])
    status, text = gate("--no-run")
    assert status == 3 and f"{file}: is cut short" in text
    assert gate()[0] == 0 and stack.ran() == ["4.53.0"]
    stack.declare(HEALTHY, more=f"seed = 1\n{MATRIX_ONLY}")
    assert "stale" in gate("--no-run")[1]


def test_old_evidence_and_that_of_another_environment_are_made_again(stack, gate):
    stack.declare("4.52.0", more=MATRIX_ONLY)
    assert gate()[0] == 0 and stack.ran()
    rewrite(time="2020-01-01T00:00:00.000+00:00")
    assert gate("--no-run")[0] == 3
    assert gate()[0] == 0 and stack.ran()
    rewrite(environment="a runner's")
    assert gate("--no-run")[0] == 0
    assert gate()[0] == 0 and stack.ran()


def test_trying_again_never_clears_a_runners_fault(stack, gate):
    stack.declare("4.52.0", more=MATRIX_ONLY)
    assert gate()[0] == 0 and stack.ran()
    (found,) = read_folder(EVIDENCE).files.values()
    rewrite(environment="a runner's", results=(replace(found.results[0], status="fault", reason="Wrong."),))
    status, text = gate()
    assert status == 1 and stack.ran() == [] and "is not run again" in text


def test_a_profile_that_this_machine_lacks_blocks(stack, gate):
    stack.declare("4.52.0", more=f'profiles = ["cpu", "7xV100"]\n{MATRIX_ONLY}')
    status, text = gate()
    assert status == 3 and "--profile 7xV100" in text and stack.ran() == ["4.52.0"]


def test_a_fault_is_waived_with_its_draft_until_the_waiver_is_needless(stack, gate):
    stack.declare([FAULTY, "4.52.0"], more=MATRIX_ONLY)
    status, text = gate("--json", "gate.json")
    data = json.loads(Path("gate.json").read_text())
    assert (status, data["status"]) == (1, "fault") and "It passes with transformers 4.52.0." in text
    assert [cell["status"] for cell in data["cells"]] == ["fault", "pass"]
    assert data["cells"][0]["evidence"][0]["versions"]["transformers"] == FAULTY
    table = MATRIX_ONLY + data["drafts"][0].replace('reason = ""', 'reason = "Known."')
    stack.declare([FAULTY, "4.52.0"], more=table)
    status, text = gate("--no-run")
    assert status == 0 and "1 fault is waived" in text
    stack.declare("4.52.0", more=table)
    status, text = gate("--no-run")
    assert status == 0 and "not needed" in text


def test_report_runs_nothing_and_writes_where_it_was_called(stack, capsys, monkeypatch):
    Path("project").mkdir()
    stack.declare(HEALTHY, more=MATRIX_ONLY)
    shutil.move("pyproject.toml", "project")
    assert main(["report", "--project", "project"]) == 0 and stack.ran() == []
    assert re.search("<h1>BLOCKED", Path("shardgate-report.html").read_text())
    assert main(["gate", "--project", "project", "--markdown", "-", "--junit", "gate.xml"]) == 0
    assert capsys.readouterr().out.startswith("## shardgate: PASS\n")
    assert 'failures="0" errors="0"' in Path("gate.xml").read_text()


@pytest.mark.parametrize(
    "runner",
    [
        # The example's requirements would install shardgate, which is here already.
        "tox run -e gate -x testenv:gate.allowlist_externals=shardgate -x testenv:gate.package=skip",
        "tox run -m cells",
        "nox -s gate",
        "nox -s cells",
    ],
)
def test_the_manuals_files_for_tox_and_nox_pass_on_the_verdict(stack, runner, monkeypatch):
    pytest.importorskip(runner.split()[0])
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    page = "gate.md" if "gate" in runner else "matrix.md"
    Path("tox.ini").write_text(blocks(page, "ini")[0])
    Path("noxfile.py").write_text("import nox\n" + blocks(page)[0])
    Path("requirements-ci.txt").touch()
    stack.declare([FAULTY], more=MATRIX_ONLY)
    done = subprocess.run([sys.executable, "-m", *runner.split()], capture_output=True, text=True)
    assert (done.returncode, stack.ran()) == (1, [FAULTY]), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--html", "nowhere/page.html"], "there is no folder nowhere"),
        (["--html", "a", "--junit", "./a"], "both name"),
        (["--json", "-", "--markdown", "-"], "both name"),
        (["--html", "pyproject.toml"], "Name another"),
        (["--until", "soon"], "--until"),
        (["1.0.0"], "bump is not in require"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(stack, gate, arguments, words):
    stack.declare(HEALTHY, more=MATRIX_ONLY)
    status, text = gate(*arguments)
    assert status == 2 and words in text and stack.ran() == []


def test_evidence_that_ran_nothing_of_the_project_is_none_for_it(stack, gate):
    stack.declare("4.52.0", more=MATRIX_ONLY)
    assert gate()[0] == 0
    Path("mine.py").write_text("build = None")
    status, text = gate()
    assert status == 3 and "None of the project's code or configs ran" in text
    assert main(["matrix", "run"]) == main(["matrix", "show"]) == 3
    Path("ddp.yaml").write_text("distributed_type: MULTI_GPU\n")
    for key in ('models = "mine:build"', 'configs = "ddp.yaml"'):
        stack.declare("4.52.0", more=f"{key}\n{MATRIX_ONLY}")
        assert gate()[0] == 0
