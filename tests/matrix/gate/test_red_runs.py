"""A red pytest run never gives a green gate, whichever way its result reaches the gate."""

import random
import shutil
import subprocess
from pathlib import Path

import pytest

from shardgate_matrix.cells import prepare_cell
from shardgate_matrix.cli import main
from shardgate_matrix.common.git import head_commit
from shardgate_matrix.matrix.suite import run_suite
from tests.matrix.audit.helpers import load_only_our_plugin, run_pytest, write

EVIDENCE = Path(".shardgate/evidence")
PROJECT = """
[tool.shardgate.audit]
jobs = [{ profile = "cpu", pytest = "tests" }]
[tool.shardgate.gate]
require = "audit"
"""
HEAD = "import atexit, os, unittest, pytest\n"
SUBTESTS = """
class TestCases(unittest.TestCase):
    def test_each(self):
        for n in range(3):
            with self.subTest(n=n):
                if n == {skipped}:
                    self.skipTest("not this one")
                self.assertNotEqual(n, {failed})
"""
FIXTURE = (
    "@pytest.fixture(scope={!r})\ndef thing():\n    {}\n    yield\n    {}\ndef test_thing(thing): assert 1"
)

#: Modules that leave pytest green, and in which every test runs.
GREEN = {
    "pass": "def test_one(): assert 1",
    "xfail": "@pytest.mark.xfail(reason='known')\ndef test_one(): assert 0",
    "expected": "class TestA(unittest.TestCase):\n @unittest.expectedFailure\n def test_a(self): assert 0",
    "subtests": SUBTESTS.format(skipped=9, failed=9),
    "first subtest skips": SUBTESTS.format(skipped=0, failed=9),
    "last subtest skips": SUBTESTS.format(skipped=2, failed=9),
    "fixture": FIXTURE.format("module", "pass", "pass"),
}
RED = {
    "failure": "def test_one(): assert 0",
    "subtest": SUBTESTS.format(skipped=9, failed=1),
    "subtest before a skip": SUBTESTS.format(skipped=2, failed=0),
    "set-up": FIXTURE.format("function", "1 / 0", "pass"),
    "teardown": FIXTURE.format("function", "pass", "1 / 0"),
    "session teardown": FIXTURE.format("session", "pass", "1 / 0"),
    "strict xfail": "@pytest.mark.xfail(strict=True)\ndef test_one(): assert 1",
    "import": "import no_such_module",
    "exit": "def test_one(): pytest.exit('enough', 1)",
    "crash": "def test_one(): os._exit(1)",
    # Coverage's lower limit fails a run in the first way, and other plugins in the second.
    "counter": "def test_one(request): request.session.testsfailed += 1",
    "status": "class Plugin:\n def pytest_sessionfinish(self, session): session.exitstatus = 1\n"
    "def test_one(pytestconfig): pytestconfig.pluginmanager.register(Plugin())",
}


@pytest.fixture(autouse=True)
def project(empty_folder, monkeypatch):
    load_only_our_plugin(monkeypatch)
    write({"pyproject.toml": PROJECT})


def commit(modules):
    write({f"tests/test_{index}.py": HEAD + text for index, text in enumerate(modules)})
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Tests"]):
        subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)
    return f"cpu.{head_commit()}.xml"


def gate_on(*reports):
    shutil.rmtree(EVIDENCE, ignore_errors=True)
    EVIDENCE.mkdir(parents=True)
    for report in filter(Path.exists, map(Path, reports)):
        shutil.copy(report, EVIDENCE)
    return main(["gate", "--no-run"])


def said(capsys):
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("seed", [*RED, "green 1", "green 2"])
def test_the_gate_is_green_exactly_if_pytest_is(seed):
    draw = random.Random(seed)
    modules = [*draw.sample(list(GREEN.values()), 2), RED[seed]] if seed in RED else list(GREEN.values())
    junit = commit(draw.sample(modules, len(modules)))
    is_green = run_pytest("tests", f"--junitxml={junit}", "--audit-record=cpu.audit") == 0
    assert is_green == (seed not in RED)
    suite, _ = run_suite(prepare_cell([], python=None, needs=[], progress=print), ["tests"], 120, "cpu")
    if seed == "crash":
        assert (gate_on("cpu.audit"), gate_on(junit), suite.status) == (3, 3, "unchecked")
    else:
        expected = (0, 0, "pass") if is_green else (1, 1, "fault")
        assert (gate_on("cpu.audit"), gate_on(junit), suite.status) == expected


@pytest.mark.parametrize("name", ["subtest before a skip", "teardown", "exit"])
def test_junit_from_a_runner_without_the_plugin(name):
    Path("pytest.ini").unlink()
    junit = commit([GREEN["pass"], RED[name]])
    assert run_pytest("tests", f"--junitxml={junit}") == gate_on(junit) == 1


def test_too_little_coverage_blocks(capsys):
    pytest.importorskip("pytest_cov")
    junit = commit([GREEN["pass"] + "\ndef unused():\n    return 1"])
    coverage = ["-p", "pytest_cov.plugin", "--cov=tests", "--cov-fail-under=100"]
    assert run_pytest("tests", *coverage, f"--junitxml={junit}", "--audit-record=cpu.audit") == 1
    assert gate_on(junit) == gate_on("cpu.audit") == 1
    assert "pytest exited with status 1 in the job cpu, though no test failed" in said(capsys)


def test_a_process_that_fails_after_pytest_has_finished_blocks():
    commit(["def test_one(): atexit.register(os._exit, 1)"])
    assert main(["gate"]) == main(["gate", "--no-run"]) == 1


def test_a_run_that_dies_leaves_no_earlier_record_in_its_place():
    commit(["def test_one():\n    assert not os.environ.get('DIE') or os._exit(1)"])
    assert [run_pytest("--audit-record=cpu.audit", DIE=die) for die in ("", "1")] == [0, 1]
    assert gate_on("cpu.audit") == 3


def test_a_suite_whose_only_test_skips_one_subtest_has_run():
    write({"test_a.py": HEAD + GREEN["last subtest skips"]})
    suite, _ = run_suite(prepare_cell([], python=None, needs=[], progress=print), [], 120, "cpu")
    assert suite.status == "pass"


def test_same_commit_takes_only_a_record_of_a_clean_checkout(capsys):
    write({"pyproject.toml": PROJECT + "same-commit = true", "README.md": "One"})
    junit = commit(["def test_one(): assert not os.environ.get('FAIL')"])
    assert run_pytest(f"--junitxml={junit}", "--audit-record=cpu.audit") == 0
    assert gate_on(junit) == gate_on("cpu.audit") == 0
    assert run_pytest(f"--junitxml={junit}", FAIL="1") == gate_on(junit, "cpu.audit") == 1
    write({"README.md": "Changed"})
    assert gate_on("cpu.audit") == 3 and "as same-commit demands" in said(capsys)
    assert gate_on(junit, "cpu.audit") == 1


def test_a_record_is_not_clean_because_git_failed():
    commit([GREEN["pass"]])
    write({"damaged": "no index"})
    assert run_pytest("--audit-record=cpu.audit", GIT_INDEX_FILE=str(Path("damaged").absolute())) == 0
    assert gate_on("cpu.audit") == 3
