"""Running a plan: the real worker, and scripted ones that fail in each way that a worker can."""

import dataclasses
import os
import signal
import subprocess
import sys
import textwrap
from datetime import date
from pathlib import Path

import pytest

from shardgate_compat.protocol import BadInput, Job, Judged, Plan, Started
from shardgate_matrix.cells import Cell, prepare_cell, run_plan
from shardgate_matrix.cells import worker as running
from shardgate_matrix.check.waivers import Origin, Waiver, waivers_for
from tests.matrix.cells.helpers import alive, run_uv, wait_until

PLAN = Plan((Job("ddp", "mlp", 2, ("gradients", "loss")), Job("ddp", "mlp", 1, ("gradients",))))
PRELUDE = """
import os, subprocess, sys, time
from shardgate_compat.protocol import *

def write(text):
    with open(sys.argv[-1], "a") as events:
        events.write(text)

def say(event):
    write(encode_event(event))

def judge(job, check, status="pass", reason=""):
    say(Judged(job, Result(check, "ddp", "mlp", 2 - job, status, reason)))

def do_all(versions={"torch": "2.9.1+cu128"}, reason=""):
    say(Started(versions, "3"))
    judge(0, "gradients", reason=reason), judge(0, "loss"), judge(1, "gradients", "fault", "wrong")
    say(Finished())
"""
#: Leaves an orphan in a session of its own, writes down both process ids, and hangs.
HANG = """
orphan = subprocess.check_output(["sh", "-c", "sleep 600 >&- & echo $!"], start_new_session=True, text=True)
with open("draft", "w") as file:
    file.write(f"{os.getpid()} {orphan} {os.environ['TMPDIR']}")
os.rename("draft", "ids")
time.sleep(600)
"""


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Makes a cell, on an empty environment, whose Python runs the given code in place of the worker."""
    run_uv("venv", "--python", sys.executable, tmp_path / "env")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def make(code):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(code))
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\nexec "{tmp_path}/env/bin/python" "{tmp_path}/script.py" "$@"\n')
        python.chmod(0o755)
        return Cell(python, {"torch": "2.9.1"})

    return make


def statuses(cell, plan=PLAN):
    events = []
    outcome = run_plan(cell, plan, events.append)
    told = [event.result for event in events if isinstance(event, Judged)]
    assert sorted(told, key=repr) == sorted(outcome.results, key=repr)
    return [result.status for result in outcome.results], outcome


def test_the_real_worker_is_not_shadowed_by_the_working_directory(tmp_path, monkeypatch):
    for name in ("torch", "packaging", "shardgate_compat", "shardgate_engine"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep)
    cell = prepare_cell([], python=None, needs=["torch"], progress=pytest.fail)
    events = []
    outcome = run_plan(cell, Plan((Job("ddp", "mlp", 1, ("loss",)),)), events.append)
    assert {result.status for result in outcome.results} == {"pass"}, outcome
    assert events[0] == Started(outcome.versions, outcome.python)


def test_results_arrive_and_the_workers_output_does_not(scripted, capfd):
    found, outcome = statuses(scripted("print('noise'); print('noise', file=sys.stderr); do_all()"))
    assert found == ["pass", "pass", "fault"]
    assert outcome.versions == {"torch": "2.9.1+cu128"}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("local", "more"), [(False, ""), (True, " mine")])
def test_the_worker_sees_our_two_packages_and_one_thread(scripted, tmp_path, monkeypatch, local, more):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/mine.py").touch()
    monkeypatch.setenv("PYTHONPATH", "../elsewhere")
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    cell = scripted("""
        from importlib.util import find_spec
        names = "shardgate_engine shardgate_compat shardgate_matrix packaging torch mine".split()
        threads = [os.environ[f"{name}_NUM_THREADS"] for name in ("OMP", "MKL", "OPENBLAS")]
        do_all(reason=" ".join([*threads, *filter(find_spec, names)]))
    """)
    _, outcome = statuses(dataclasses.replace(cell, local=local))
    assert outcome.results[0].reason == f"1 1 1 shardgate_engine shardgate_compat packaging{more}"


@pytest.mark.parametrize("imported", [{"torch": "2.9.0"}, {"torch": "2.9.1", "deepspeed": "0.19.0"}])
def test_no_verdict_stands_if_other_versions_were_imported(scripted, imported):
    found, outcome = statuses(scripted(f"do_all({imported})"))
    assert found == ["unchecked"] * 3
    assert f"{list(imported.values())[-1]} was imported" in outcome.results[0].reason


@pytest.mark.parametrize(
    ("end", "words"),
    [
        ("sys.exit(0)", "exited with status 0"),
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ('write(\'{"event": "Fini\'); sys.exit(1)', "exited with status 1"),
        ("write('[]\\n'); time.sleep(600)", "cannot be read"),
    ],
)
def test_a_worker_that_dies_passes_only_the_jobs_that_it_finished(scripted, end, words):
    code = "say(Started({}, '3')); judge(0, 'gradients'); judge(0, 'loss'); judge(1, 'gradients')"
    found, outcome = statuses(scripted(f"{code}; print('last words'); {end}"))
    assert found == ["pass", "pass", "pass", "unchecked"]
    assert words in outcome.results[-1].reason
    assert "last words" in outcome.results[-1].reason


@pytest.mark.parametrize("status", ["fault", "unchecked"])
def test_a_result_that_may_be_accepted_does_not_hide_that_the_worker_died(scripted, status):
    code = f"say(Started({{}}, '3')); judge(0, 'gradients', {status!r}, 'why'); sys.exit(1)"
    found, outcome = statuses(scripted(code), Plan((Job("ddp", "mlp", 2, ("gradients",)),)))
    assert found == [status, "unchecked"]
    assert "exited with status 1" in outcome.results[-1].reason
    waivers = [Waiver(place="", checks=("gradients",), cause=cause) for cause in ("", "unchecked")]
    assert waivers_for(outcome.results, waivers, Origin("", "", {}), date.min)[-1] is None


def test_a_check_that_the_worker_forgot_is_unchecked(scripted):
    found, _ = statuses(scripted("say(Started({}, '3')); judge(0, 'loss'); say(Finished())"))
    assert found == ["pass", "unchecked", "unchecked"]


def test_an_interpreter_that_is_gone_leaves_all_unchecked(tmp_path):
    found, outcome = statuses(Cell(tmp_path / "python", {}))
    assert found == ["unchecked"] * 3
    assert "No such file" in outcome.results[0].reason


def test_a_refusal_is_bad_input(scripted):
    with pytest.raises(BadInput, match="no such model"):
        statuses(scripted("say(Refused('no such model'))"))


def test_a_silent_worker_is_stopped(scripted, monkeypatch):
    monkeypatch.setattr(running, "IMPORT_SECONDS", 0)
    found, outcome = statuses(scripted("time.sleep(600)"), dataclasses.replace(PLAN, deadline=0.1))
    assert found == ["unchecked"] * 3
    assert "1 s of silence" in outcome.results[0].reason


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_us(scripted, number):
    code = """
        import pathlib, signal, sys
        from shardgate_compat.protocol import Plan
        from shardgate_matrix.cells import Cell, run_plan
        signal.signal(signal.SIGINT, signal.default_int_handler)
        run_plan(Cell(pathlib.Path(sys.argv[1]), {}), Plan(()), print)
    """
    command = [sys.executable, "-c", textwrap.dedent(code), scripted(HANG).python]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as run:
        try:
            wait_until(Path("ids").exists)
            *ids, scratch = Path("ids").read_text().split(maxsplit=2)
            assert all(alive(int(pid)) for pid in ids)
        finally:
            os.killpg(run.pid, number)
    wait_until(lambda: not any(alive(int(pid)) for pid in ids) and not Path(scratch).exists())
