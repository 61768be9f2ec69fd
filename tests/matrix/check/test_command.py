"""A command, from the words that were typed to the plan and the report."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from shardgate_compat.protocol.catalog import COMMAND_CHECKS
from shardgate_matrix.check.command import is_command
from shardgate_matrix.cli import main
from tests.matrix.matrix.helpers import SCRIPT
from tests.matrix.support import planned_for, request_for

pytestmark = pytest.mark.usefixtures("script")


@pytest.fixture
def script(empty_folder):
    Path("train.py").write_text(SCRIPT)


def run(stack, words, transformers="4.52.0"):
    name, *rest = shlex.split(words)
    versions = ["--with", f"transformers=={transformers}"] if name != "bisect" else []
    status = main([name, "--python", str(stack.python), *versions, "--with=accelerate", "--json=o", *rest])
    return status, json.loads(Path("o").read_text())


def test_a_command_is_one_job_with_all_of_its_checks():
    (job,) = planned_for(
        command=("X=1", "train.py", "a b"), resume=("--from", "out"), only=("all",)
    ).plan.jobs
    assert (job.subject, job.model, job.world) == ("command", "X=1 python train.py 'a b'", 0)
    assert (job.checks, job.resume) == (tuple(COMMAND_CHECKS), ("--from", "out"))
    jobs = planned_for(command=("train.py",), worlds=("1,2",), only=("packing",)).plan.jobs
    assert [(job.world, job.checks) for job in jobs] == [(1, ("packing",)), (2, ("packing",))]


def test_a_path_to_a_program_selects_its_environment(stack):
    stack.python.with_name("torchrun").touch()
    for program, expected in (("python3", "python"), ("torchrun", "torchrun")):
        options = request_for(command=(str(stack.python.with_name(program)), "train.py")).options
        assert (options.command[0], Path(options.python).parent) == (expected, stack.python.parent)
    assert request_for(command=(str(stack.python), "train.py"), python="3.12").options.python == "3.12"
    for other in (sys.executable, "/bin/sh"):
        assert request_for(command=(other, "train.py")).options.python is None


def test_a_runner_selects_the_environment_of_its_project():
    command = ("env", "-u", "X", "uv", "run", "--extra", "gpu", "train.py")
    assert request_for(command=command).options.python is None
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/python").symlink_to(sys.executable)
    options = request_for(command=command).options
    assert (options.command, options.python) == (command, str(Path(".venv/bin/python").absolute()))


def test_pipenv_is_asked_for_an_environment_that_it_keeps_elsewhere(monkeypatch):
    programs = Path("elsewhere/bin").absolute()
    programs.mkdir(parents=True)
    (programs / "python").symlink_to(sys.executable)
    (programs / "pipenv").write_text(f'#!/bin/sh\n[ "$1" = --venv ] && echo {programs.parent}\n')
    (programs / "pipenv").chmod(0o755)
    Path(".venv").write_text(str(programs.parent))  # As Pipenv leaves it.
    monkeypatch.setenv("PATH", str(programs), prepend=":")
    assert request_for(command=("pipenv", "run", "train.py")).options.python == str(programs / "python")


def test_the_total_deadline_stops_a_check_with_no_pass():
    Path("train.py").write_text("import time\ntime.sleep(600)\n")
    assert main(["check", "--total-deadline=1", "--json=o", "train.py"]) == 3
    results = json.loads(Path("o").read_text())["results"]
    assert results and all("--total-deadline" in result["reason"] for result in results)


@pytest.mark.parametrize("words", ["ds.json", "-odd.yaml", "trl==1.7.0 'peft>=0.2'", "deepspeed ds.json"])
def test_plain_arguments_may_still_follow_the_dashes(words):
    assert not is_command(shlex.split(words))
    assert is_command(["python", *shlex.split(words)])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--", "after --: is empty"),
        ("-- A=1", "names no program"),
        ("trian.py", "trian.py: there is no such script. Did you mean train.py?"),
        ("-- torchrun --standalone jobs/run.py", "jobs/run.py: there is no such script"),
        ("-- ./absent train.py", "./absent: does not exist"),
        ("-- pyhton train.py", "pyhton: there is no such program"),
        ("-- 'python -m train'", "Leave out the quotes"),
        ("ds.json -- python train.py", "a config or a command, not both"),
        ("train.py --via ddp", "--via: is for a config"),
        ("train.py --accumulate 2", "--accumulate: is for a config"),
        ("train.py --only reduce-scatter", "a check of a config"),
        ("--only packing", "packing is a check of a command"),
        ("--resume-args=-r", "--resume-args: is for a command"),
        ('train.py --resume-args "\'"', "--resume-args: No closing quotation"),
        ("--json train.py -- python train.py", "train.py: is a part of what is checked"),
    ],
)
def test_bad_input(words, message, capsys):
    assert main(["check", *shlex.split(words)]) == 2
    assert message in capsys.readouterr().err


def test_a_check_that_does_not_apply_is_unchecked_only_if_it_was_named(stack, capsys):
    status, data = run(stack, "check train.py")
    assert (status, data["command"], data["config"]) == (0, ["python", "train.py"], None)
    assert data["not_applicable"] == [{"check": "resume", "world": 0, "reason": "It saves nothing."}]
    assert "Does not apply: resume.\n" in capsys.readouterr().out
    status, data = run(stack, "check --only resume,loss train.py")
    assert (status, data["results"][-1]["reason"], data["not_applicable"]) == (3, "It saves nothing.", [])


def test_the_repeat_command_repeats_the_fault(stack):
    status, data = run(stack, "check --resume-args '-r \"a b\"' -- python train.py --json 'x y'", "4.51.0")
    repeat = shlex.split(data["results"][0]["repeat"])
    assert (status, repeat[-7:-5]) == (1, ["--resume-args", "-r 'a b'"])
    assert main([repeat[1], "--json=o", *repeat[2:]]) == 1
    again = json.loads(Path("o").read_text())
    assert (again["results"], again["command"]) == (data["results"][:1], data["command"])


def test_upgrade_and_bisect_take_a_command(stack):
    status, data = run(stack, "upgrade transformers==4.51.0 -- python train.py")
    assert (status, {result["change"] for result in data["results"]}) == (1, {"new"})
    status, data = run(stack, "bisect transformers --good 4.53.0 --bad 4.51.0 -- python train.py")
    assert (status, data["last_good"], data["first_bad"]) == (1, "4.52.0", "4.51.0")


def test_a_command_that_did_not_start_is_compared_with_one_that_did(stack):
    status, data = run(stack, "upgrade transformers==9 --only loss -- python train.py")
    (result,) = data["results"]
    assert (status, result["world"], result["before"]["world"]) == (3, 0, 2)


@pytest.mark.parametrize(
    "words",
    ["diff train.py", "upgrade transformers==4.53.0", "bisect transformers --good 4.52.0 --bad 4.51.0"],
)
def test_the_runs_of_a_comparison_share_the_total_deadline(stack, words):
    Path("hold-4.52.0").touch()
    status, data = run(stack, f"{words} --total-deadline=1 -- python train.py")
    assert (status, stack.ran()) == (3, ["4.52.0"])
    assert all("--total-deadline" in result["reason"] for result in data["results"])


def test_a_bisection_that_runs_out_of_time_names_no_first_bad_release(stack):
    Path("hold-4.52.0").touch()
    words = "bisect transformers --good 4.53.0 --bad 4.51.0 --total-deadline=5 -- python train.py"
    status, data = run(stack, words)
    assert (status, data["first_bad"]) == (3, None)
    assert "pass --good 4.53.0 --bad 4.51.0" in data["reason"]
