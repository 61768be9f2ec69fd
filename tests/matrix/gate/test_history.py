"""Whatever has happened to a project, the gate passes only if running everything afresh would."""

import contextlib
import io
import itertools
import json
import shutil
import venv
from dataclasses import replace
from datetime import date, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from shardgate_matrix.cli import main
from shardgate_matrix.matrix.evidence import read_folder, save
from shardgate_matrix.project import inside
from tests.matrix.cells.helpers import wheel
from tests.matrix.matrix.helpers import PASSES, TORCH, declare, git
from tests.matrix.support import seeded

EVIDENCE = Path(".shardgate/evidence")
#: Each of the ways in which it finds the word "bad" is one that reading its source would not show.
TRAIN = """
import glob, importlib.util, json, os, sys
import transformers
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "l" + "ib"))
words = [__import__("lay" + "ers").WORD, open(os.path.join("configs", "train.txt")).read()]
words += [open(name).read() for name in glob.glob("data/*")]
words += ["bad"] * os.path.exists("local.txt") + ["bad"] * bool(importlib.util.find_spec("speedups"))
words += [transformers.WORD, os.environ["REMOTE"]]
fault = dict(status="fault", cause="stale", reason="It is wrong.")
print(json.dumps(fault if "bad" in words else dict(status="pass")))
"""
#: For each file, what makes the job right and what makes it wrong. None is no file.
EDITS = {
    "configs/train.txt": ("good", "bad"),
    "lib/layers.py": ("WORD = 'good'", "WORD = 'bad'"),
    "data/more.txt": (None, "bad"),
    "local.txt": (None, ""),
    "speedups.py": (None, ""),
    "notes.py": (None, "unused = True"),
}
TABLE = """
pythons = "./.venv/bin/python"
commands = "python train.py"
only = "gradients"
[tool.shardgate.gate]
require = "matrix"
"""
WAIVER = """
[[tool.shardgate.gate.waivers]]
check = "gradients"
subject = "command"
model = "python train.py"
cause = "stale"
versions = "transformers<3"
reason = "Known."
expires = {}
"""
#: Whether each release of the library is faulty. The waiver covers only the first of those that are.
RELEASES = {"1.0": False, "2.0": True, "3.0": True, "4.0": False}


def shardgate(folder, *arguments):
    with inside(folder), contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        status = main(list(arguments))
    assert status in (0, 1, 3)
    return status == 0


def install(folder, name, version, code="", **options):
    """As pip would, without its second of start-up."""
    (site,) = folder.glob(".venv/lib/*/site-packages")
    for old in site.glob(f"{name}-*.dist-info"):
        shutil.rmtree(old)
    shutil.rmtree(site / name, ignore_errors=True)
    shutil.unpack_archive(wheel(folder.parent / "wheels", name, version, code=code, **options), site, "zip")


class Project:
    """Two checkouts, each with an environment of its own. The runner sends its evidence to the laptop."""

    def __init__(self, root, monkeypatch, runners_release="1.0"):
        self.laptop, self.runner = self.machines = root / "laptop", root / "deeper" / "runner"
        self.monkeypatch, self.waiver_days = monkeypatch, None
        monkeypatch.setenv("RUNS", str(root / "runs"))
        monkeypatch.setenv("REMOTE", "good")
        for folder, release in zip(self.machines, ("1.0", runners_release), strict=True):
            venv.create(folder / ".venv", symlinks=True)
            install(folder, "torch", "2.5.0", TORCH, files={"torch.pth": "import torch\n"})
            install(folder, "accelerate", "1.4.0")
            self.upgrade(release, folder)
            git("init", "-q", folder)
        for name, text in {"train.py": TRAIN, ".gitignore": ".*\n", "data/first.txt": "good"}.items():
            self.write(name, text)
        for name in EDITS:
            self.edit(name, wrong=False)
        self.declare()

    def write(self, name, text):
        for folder in self.machines:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).unlink(missing_ok=True)
            if text is not None:
                (folder / name).write_text(text)

    def edit(self, name, wrong):
        self.write(name, EDITS[name][wrong])

    def upgrade(self, release, folder=None):
        code = PASSES.format("pass") + f"WORD = {'bad' if RELEASES[release] else 'good'!r}"
        install(folder or self.laptop, "transformers", release, code)

    def declare(self):
        waiver = "" if self.waiver_days is None else WAIVER.format(date.today() + timedelta(self.waiver_days))
        for folder in self.machines:
            with inside(folder):
                declare(TABLE + waiver)

    def merge(self):
        if (self.runner / EVIDENCE).exists():
            shutil.copytree(self.runner / EVIDENCE, self.laptop / EVIDENCE, dirs_exist_ok=True)

    def wait(self, days):
        for folder in self.machines:
            for file, evidence in read_folder(folder / EVIDENCE).files.items():
                file.unlink()
                earlier = datetime.fromisoformat(evidence.time) - timedelta(days)
                save(folder / "aged", replace(evidence, time=earlier.isoformat(timespec="milliseconds")))
                for aged in (folder / "aged").iterdir():
                    aged.rename(folder / EVIDENCE / aged.name)
        if self.waiver_days is not None:
            self.waiver_days -= days
            self.declare()

    def passes_afresh(self, folder):
        (folder / EVIDENCE).mkdir(parents=True, exist_ok=True)
        kept = (folder / EVIDENCE).rename(folder / ".kept")
        passes = shardgate(folder, "gate")
        shutil.rmtree(folder / EVIDENCE)
        kept.rename(folder / EVIDENCE)
        return passes


def test_whenever_the_gate_passes_a_fresh_run_does(tmp_path, monkeypatch):
    numbers, passed = itertools.count(), []

    class History(RuleBasedStateMachine):
        @initialize(release=st.sampled_from(list(RELEASES)))
        def start(self, release):
            self.project = Project(tmp_path / str(next(numbers)), monkeypatch, release)
            #: Whether the laptop has ever had the runner's evidence, and whether it has that of today.
            self.has_merged = self.is_merged = False
            self.wrong = set()
            self.gate()

        @rule(name=st.sampled_from(list(EDITS)))
        def edit(self, name):
            """Breaks one thing and mends the last, so that the project is often right."""
            self.wrong = set() if self.wrong else {name}
            for other in EDITS:
                self.project.edit(other, other in self.wrong)
            self.is_merged = False
            self.judge()

        @rule(release=st.sampled_from(list(RELEASES)))
        def upgrade(self, release):
            self.project.upgrade(release)
            self.judge()

        @rule(force=st.booleans())
        def run(self, force):
            shardgate(self.project.laptop, "matrix", "run", *["--force"] * force)
            self.judge()

        @rule()
        def merge(self):
            shardgate(self.project.runner, "matrix", "run")
            self.project.merge()
            self.has_merged = self.is_merged = True
            self.judge()

        @rule(days=st.sampled_from([None, 5, 90]))
        def waive(self, days):
            self.project.waiver_days = days
            self.project.declare()
            self.judge()

        @rule(days=st.sampled_from([9, 31]), remote=st.sampled_from(["good", "bad"]))
        def wait(self, days, remote):
            """What no run can record, such as a server's answer, may change once evidence is too old."""
            self.project.wait(days)
            if days > 30:
                monkeypatch.setenv("REMOTE", remote)
            self.is_merged = False
            self.judge()

        @rule()
        def gate(self):
            project = self.project
            if shardgate(project.laptop, "gate"):
                passed.append(True)
                assert project.passes_afresh(project.laptop)
                assert not self.is_merged or project.passes_afresh(project.runner)

        def judge(self):
            project = self.project
            if shardgate(project.laptop, "gate", "--no-run"):
                passed.append(True)
                if self.is_merged:
                    assert project.passes_afresh(project.runner)
                else:
                    vouching = project.machines if self.has_merged else [project.laptop]
                    assert any(map(project.passes_afresh, vouching))

    run_state_machine_as_test(History, settings=settings(seeded, max_examples=4, stateful_step_count=8))
    assert len(passed) > 8


@pytest.fixture
def project(tmp_path, monkeypatch):
    return Project(tmp_path, monkeypatch, runners_release="3.0")


def test_each_thing_that_the_job_used_makes_its_evidence_stale_and_nothing_else(project):
    laptop = project.laptop
    assert shardgate(laptop, "gate")
    for name in EDITS:
        project.edit(name, wrong=True)
        assert shardgate(laptop, "gate", "--no-run") == (name == "notes.py"), name
        project.edit(name, wrong=False)
    for name in ("build/lib.py", "README.md", "report.html"):
        project.write(name, "new")
    assert shardgate(laptop, "gate", "--no-run")
    project.write("requirements.txt", "toolz<1")
    assert not shardgate(laptop, "gate", "--no-run")


def test_a_mended_config_or_library_loses_its_fault(project):
    for spoil, mend in [
        (lambda: project.edit("configs/train.txt", True), lambda: project.edit("configs/train.txt", False)),
        (lambda: project.upgrade("3.0"), lambda: project.upgrade("4.0")),
    ]:
        spoil()
        assert not shardgate(project.laptop, "gate", "--no-run") and not shardgate(project.laptop, "gate")
        mend()
        assert shardgate(project.laptop, "gate")


def test_only_the_runner_that_found_a_fault_clears_it(project):
    laptop, runner = project.machines
    assert not shardgate(runner, "matrix", "run")
    project.merge()
    (file,) = (laptop / EVIDENCE).iterdir()
    assert not shardgate(laptop, "matrix", "run", "--force") and not shardgate(laptop, "gate")
    file.write_text(json.dumps({"cut": "short"}))
    assert shardgate(laptop, "matrix", "run", "--force") and not shardgate(laptop, "gate")
    project.upgrade("4.0", runner)
    assert shardgate(runner, "matrix", "run")
    shutil.rmtree(laptop / EVIDENCE)
    project.merge()
    assert shardgate(laptop, "gate", "--no-run")


def test_a_run_of_an_installed_copy_counts_only_while_that_is_the_checkouts_code(project):
    laptop, runner = project.machines
    project.upgrade("1.0", runner)
    project.write("train.py", f"import mine\n{TRAIN}")
    for folder in project.machines:
        install(folder, "mine", "1.0")
        shutil.copytree(next(folder.glob(".venv/lib/*/site-packages/mine")), folder / "src/mine")
        with inside(folder):
            declare(TABLE, before='[project]\nname = "mine"\n')
    assert shardgate(runner, "matrix", "run")
    project.merge()
    assert shardgate(laptop, "gate", "--no-run")
    (laptop / "src/mine/__init__.py").write_text("raise RuntimeError")
    assert not any(shardgate(laptop, *words.split()) for words in ("gate --no-run", "gate", "matrix run"))
