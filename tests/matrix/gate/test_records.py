"""An audit's records and JUnit reports count by the same rule as the matrix's evidence."""

import json
import shutil
from pathlib import Path

import pytest

from shardgate_matrix.cli import main
from shardgate_matrix.project import inside
from tests.matrix.audit.helpers import load_only_our_plugin, run_pytest, write
from tests.matrix.cells.helpers import wheel
from tests.matrix.matrix.helpers import git

EVIDENCE = Path(".shardgate/evidence")
RECORD = EVIDENCE / "cpu.audit"
PROJECT = '[tool.shardgate.audit]\njobs = [{}]\n[tool.shardgate.gate]\nrequire = "audit"\n'
TEST = """
import os, sample_dependency
def test_it():
    assert sample_dependency.__version__ < "2" and not os.path.exists("local.cfg")
"""


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    """Makes a project, and gives the function that upgrades its dependency."""
    site = tmp_path / "site-packages"
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.syspath_prepend(site)

    def install(version):
        shutil.rmtree(site, ignore_errors=True)
        shutil.unpack_archive(wheel(tmp_path, "sample_dependency", version), site, "zip")

    install("1.0")
    git("init", "-q", tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    load_only_our_plugin(monkeypatch)
    write({"pyproject.toml": PROJECT.format('{ profile = "cpu" }'), "test_a.py": TEST})
    write({".gitignore": ".*\n*.cfg\n__pycache__\n"})
    git("add", "."), git("commit", "-qm", "Tests")
    return install


@pytest.fixture
def gate(capsys):
    def run(*arguments):
        return main(["gate", *arguments]), " ".join(capsys.readouterr().out.split())

    return run


def test_a_record_does_not_outlive_an_upgrade(install, gate):
    assert run_pytest(f"--audit-record={RECORD}") == gate("--no-run")[0] == 0
    install("2.0")
    status, text = gate("--no-run")
    assert status == 3 and "a change to the installed packages" in text
    assert gate()[0] == 1


@pytest.mark.parametrize("option", ["--audit-record={}.audit", "--junitxml={}.xml"])
def test_a_run_on_a_cpu_does_not_count_for_gpus(option, gate):
    write({"pyproject.toml": PROJECT.format('{ profile = "8xH100" }')})
    assert run_pytest(option.format(EVIDENCE / "8xH100")) == 0
    status, text = gate()
    assert status == 3 and "is from other hardware than 8xH100: it had no GPU" in text


def test_a_record_counts_only_for_its_jobs_versions_and_while_it_is_young_and_whole(gate):
    assert run_pytest(f"--audit-record={RECORD}") == 0
    data = json.loads(RECORD.read_text())
    stamp = data.pop("stamp")
    for changed, words in [
        ({"stamp": {**stamp, "time": "2020-01-01T00:00:00+00:00"}}, "max-age-days allows 30 days"),
        ({"stamp": {**stamp, "gpus": ["Tesla T4"]}}, "other hardware than cpu"),
        ({"stamp": {**stamp, "versions": []}}, "is cut short"),
        ({"format": 1}, "does not say which code, versions and hardware"),
    ]:
        RECORD.write_text(json.dumps(data | changed))
        status, text = gate("--no-run")
        assert status == 3 and words in text
    RECORD.write_text(json.dumps({**data, "stamp": stamp}))
    write({"pyproject.toml": PROJECT.format('{ profile = "cpu", cell = { sample-dependency = "1.5" } }')})
    status, text = gate("--no-run")
    assert status == 3 and "is of sample-dependency 1.0" in text


def test_junit_from_a_pytest_without_the_plugin_proves_no_pass(gate):
    report = EVIDENCE / f"cpu.{git('rev-parse', 'HEAD')}.xml"
    assert run_pytest("-o", "addopts=", f"--junitxml={report}") == 0
    assert gate("--no-run")[0] == 3


def test_an_ignored_file_that_an_xdist_worker_looked_for_counts(gate):
    assert run_pytest("-p", "xdist.plugin", "-n1", f"--audit-record={RECORD}") == 0
    write({"local.cfg": ""})
    status, text = gate("--no-run")
    assert status == 3 and "a change to local.cfg" in text


def test_a_runners_pass_carries_but_is_run_again_where_versions_differ(install, gate):
    assert main(["audit", "--run", "--no-advise"]) == 0
    git("clone", "-q", ".", "../clone")
    shutil.copytree(EVIDENCE, "../clone" / EVIDENCE)
    install("2.0")
    with inside(Path("../clone")):
        assert (gate("--no-run")[0], gate()[0]) == (0, 1)
    install("1.0")
    shutil.copytree("../clone" / EVIDENCE, EVIDENCE, dirs_exist_ok=True)
    assert gate()[0] == 1


def test_a_matrixs_suite_rests_on_what_it_looked_for_too(install, gate):
    write({"pyproject.toml": '[tool.shardgate]\npytest = []\n[tool.shardgate.gate]\nrequire = "matrix"'})
    assert gate()[0] == 0
    write({"local.cfg": ""})
    assert (gate("--no-run")[0], gate()[0]) == (3, 1)
    Path("local.cfg").unlink()
    assert gate()[0] == 0
    install("2.0")
    assert (gate("--no-run")[0], gate()[0]) == (3, 1)
