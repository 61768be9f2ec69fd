"""The search on made-up faults, whose smallest cases are known, and the command on real libraries."""

import ast
import itertools
import json
import random
import re
import shlex
import time
from pathlib import Path

import pytest

from shardgate_compat.hunt.messages import HUNTED, Answer, Script
from shardgate_compat.hunt.settings import BUCKET, SETTINGS, STAGE, value_at
from shardgate_compat.protocol import Crash, Job, Result, Setup
from shardgate_compat.protocol.shapes import parse_shape
from shardgate_matrix.check.options import Options
from shardgate_matrix.check.plan import make_plan
from shardgate_matrix.check.report import Report
from shardgate_matrix.check.request import make_request
from shardgate_matrix.cli import main
from shardgate_matrix.hunt.cases import cases
from shardgate_matrix.hunt.jobs import JobSpace, job_request
from shardgate_matrix.hunt.report import hunt_data
from shardgate_matrix.hunt.run import Budget, Hunt
from shardgate_matrix.hunt.scripts import SavedScript, judge_run, save_script
from shardgate_matrix.hunt.search import Failure, FailureGroup, Found, Search
from shardgate_matrix.hunt.session import OutOfTime, WorkerLost
from shardgate_matrix.hunt.space import Space
from tests.matrix.support import EVERYTHING, request_for

pytestmark = pytest.mark.usefixtures("empty_folder")

OFFLOAD = "zero_optimization.offload_optimizer.device"


def space(zero=None, *, worlds=(), pinned=(), checks=()):
    setup = Setup("deepspeed", deepspeed={"zero_optimization": zero or {"stage": 0}})
    return Space(
        Job("deepspeed", "", min(worlds, default=2), checks or tuple(HUNTED.values()), setup),
        zero is not None,
        worlds,
        {},
        frozenset(pinned),
    )


def drawn(where, count, seed=0):
    return [where.example(case) for case in itertools.islice(cases(where, seed), count)]


def answer(status="pass", cause="", reason="Why.", crash=None, **script):
    return Answer(
        Result("gradients", "deepspeed", "m", 2, status, reason, cause=cause, crash=crash), Script(**script)
    )


def test_a_few_examples_take_every_path_and_repeat():
    examples = drawn(space(), 40)
    paths = {
        ("pipeline" in e.job.checks[0], value_at(e.job.setup.deepspeed, STAGE), e.job.setup.precision)
        for e in examples
    }
    assert len(paths) == (4 + 2) * 3
    assert examples[:9] == drawn(space(), 9) != drawn(space(), 9, seed=1)
    assert all(e.job.world > 1 for e in examples if "pipeline" in e.job.checks[0])


def test_what_the_user_named_is_held_still():
    where = space({"stage": 3}, worlds=(3,), pinned=(STAGE, "precision", "accumulate"), checks=("gradients",))
    jobs = [example.job for example in drawn(where, 18)]
    held = {(j.world, j.checks, j.setup.precision, j.setup.accumulate) for j in jobs}
    assert held == {(3, ("gradients",), "fp32", 4)}
    assert {value_at(job.setup.deepspeed, STAGE) for job in jobs} == {3}


def test_a_hunt_around_a_config_starts_with_it_and_stays_near():
    zero = {"stage": 3, "offload_param": {"device": "cpu"}}
    first, *others = (example.job.setup.deepspeed for example in drawn(space(zero), 36))
    assert first == {"zero_optimization": zero}
    moved = [config for config in others if value_at(config, STAGE) != 3]
    assert 0 < len(moved) < 27
    assert not any(value_at(config, "zero_optimization.offload_param") for config in moved)


def made_up(example, until):
    job, config = example.job, example.job.setup.deepspeed
    if value_at(config, OFFLOAD) == "cpu" and value_at(config, STAGE) >= 2 and job.setup.accumulate > 1:
        return answer("fault", "weights")
    if job.setup.precision == "bf16" and parse_shape(job.model).tied and job.world > 1:
        return answer("fault", "values")
    return answer()


def test_failures_are_shrunk_and_grouped():
    found = Search(made_up, 600, print).hunt([space()], 0, 72)
    assert {json.dumps(group.smallest.case) for group in found.groups} == {
        json.dumps({"accumulate": 2, OFFLOAD: "cpu", STAGE: 2}),
        json.dumps({"model.tied": True, "precision": "bf16", "world": 2}),
    }
    failed = sum(each.result.status == "fault" for each in found.drawn)
    assert len(found.drawn) == 72 and failed == sum(group.count for group in found.groups) > 4
    assert found.shrinks < 30 + 5 * failed


@pytest.mark.parametrize(
    ("stop", "lost"),
    [
        (OutOfTime(), ""),
        (WorkerLost("It died."), "It died."),
        (KeyboardInterrupt(), "The search was interrupted."),
    ],
)
def test_a_failure_survives_the_end_of_the_search(stop, lost):
    def run(example, until):
        if until is not None:
            raise stop
        return answer("fault", "scale")

    found = Search(run, 600, print).hunt([space()], 0)
    assert [group.smallest.shrunk for group in found.groups] == [False] and found.lost == lost


def test_a_hang_that_outlasts_the_budget_is_reported():
    def run(example, until):
        if until is not None:
            raise OutOfTime
        time.sleep(0.6)
        return answer("fault", "hang")

    assert len(Search(run, 0.5, print).hunt([space({"stage": 1})], 0).groups) == 1


def hunt_of(*answers, lost="", **options):
    request = request_for(via=("deepspeed",), **options)
    return Hunt(Report(request, make_plan(request, EVERYTHING), ()), Budget(1), Found((), answers, 0, lost))


def test_only_verdicts_make_a_pass():
    refused = answer("unchecked", "refused")
    assert hunt_of(answer(), refused).status == "pass"
    assert hunt_of().status == hunt_of(refused).status == "unchecked"
    assert hunt_of(answer(), lost="It died.").status == "unchecked"
    assert hunt_of(answer(), only=("gradients,clipping",)).gaps == ["No example of clipping got a verdict."]
    assert hunt_of(answer(), answer("unchecked", "internal")).status == "unchecked"


def test_the_repeat_command_is_a_valid_check():
    content = {"train_batch_size": 64, "zero_optimization": {"stage": 3}}
    request = request_for(content)
    case = {STAGE: 2, OFFLOAD: "cpu", BUCKET: 6, "accumulate": 3, "world": 2}
    group = FailureGroup(Failure(space({"stage": 3}), case, answer("fault")), 1)
    report = Report(request, make_plan(request, EVERYTHING), ())
    hunt = Hunt(report, Budget(1), Found((group,), (), 0), (SavedScript(None, False, ""),))
    words = shlex.split(hunt_data(hunt)["results"][0]["repeat"])
    settings = tuple(value for flag, value in itertools.pairwise(words) if flag == "--set")
    config = make_request(Options(Path("ds.json"), settings=settings)).config.deepspeed
    assert [value_at(config, key) for key in (STAGE, OFFLOAD, BUCKET)] == [2, "cpu", 6]


SCALED, CRASH = (
    answer("fault", "scale", error=3, scale=4),
    answer("fault", "crash", crash=Crash("KeyError", "1")),
)


@pytest.mark.parametrize(
    ("described", "status", "output", "confirmed"),
    [
        (SCALED, 1, "rank 0: WRONG: error 3.01, scale 4.01", True),
        (SCALED, 0, "rank 0: right: error 1e-07, scale 1", False),
        (SCALED, 1, "rank 0: WRONG: error 0.2, scale 1.2", False),
        (SCALED, 1, "ModuleNotFoundError: No module named 'x'", False),
        (CRASH, 1, "KeyError: 1", True),
        (CRASH, 1, "NameError: x", False),
        (CRASH, None, "", False),
        (answer("fault", "hang"), 1, "Timeout (0:00:30)!", True),
        (answer("fault", "hang"), 1, "KeyError: 1", False),
    ],
)
def test_a_script_must_fail_as_described(described, status, output, confirmed):
    verdict, sentence = judge_run(described, status, output)
    assert verdict == confirmed != ("NOT" in sentence)


def test_a_script_holds_no_secret_of_the_config():
    request_for({"comet": {"api_key": "FAKE-hunt"}})
    failure = Failure(space(), {}, answer("fault", "crash", "Bad FAKE-hunt.", code="KEYS = ['FAKE-hunt']\n"))
    text = save_script(failure, "nothing", {}, Path()).read_text()
    assert "FAKE" not in text and text.endswith("KEYS = ['****']\n")


def test_a_message_stays_inside_the_docstring():
    failure = Failure(space(), {}, answer("fault", "a/b", '"""\nC:\\new\\x', code="pass\n"))
    path = save_script(failure, "nothing", {}, Path("new/folder"))
    assert path.parent == Path("new/folder")
    assert [type(node) for node in ast.parse(path.read_text()).body] == [ast.Expr, ast.Pass]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--seconds 0", "--seconds: 0 is not from 1"),
        ("--seconds nan", "--seconds: nan"),
        ("--examples 0", "--examples: 0"),
        ("--only loss", "does not run loss"),
        ("--scripts file/below", "file is not a folder"),
    ],
)
def test_bad_input(arguments, words, capsys):
    Path("file").touch()
    assert main(["hunt", *arguments.split()]) == 2
    assert words in capsys.readouterr().err


def test_a_hunt_that_can_run_nothing_is_unchecked(capsys):
    assert main(["hunt", "--via", "ddp", "--only", "pipeline"]) == 3
    assert "UNCHECKED" in capsys.readouterr().out


def test_a_real_fault_is_found_and_its_script_fails(capsys):
    arguments = "--via deepspeed --precision fp16 --world 1 --only gradients --examples 2 --seconds 600"
    assert main(["hunt", *arguments.split(), "--set", f"{STAGE}=0", "--json", "hunt.json"]) == 1
    (cause,) = json.loads(Path("hunt.json").read_text())["results"]
    assert (cause["case"], cause["shrunk"], cause["script_confirmed"]) == ({}, True, True)
    assert "1024 times too small, the loss scale" in capsys.readouterr().out
    assert "shardgate" not in Path(cause["script"]).read_text()


def test_the_page_lists_every_key_that_is_varied():
    page = (Path(__file__).resolve().parents[3] / "docs" / "guides" / "hunt.md").read_text()
    assert {key.removeprefix("zero_optimization.") for key in SETTINGS} <= set(re.findall("`(.*?)`", page))


def test_jobs_are_drawn_within_what_is_pinned_and_what_each_knob_needs():
    request, pins = job_request(Options(settings=("job=dpo", "zero=3")))
    space = JobSpace(
        Job("command", "job", 0, ("gradients",)), False, request.worlds, {}, frozenset(pins), pins
    )
    drawn = [space.example(case).settings for case in itertools.islice(space.draw(random.Random(0)), 200)]
    assert {(each["job"], each["zero"]) for each in drawn} == {("dpo", 3)}
    keys = {key for each in drawn for key in each}
    assert {"args.ld_alpha", "zero.offload_param", "peft"} <= keys and not {
        "args.packing",
        "fsdp",
        "mesh",
    } & keys
    assert main(["hunt", "--jobs", "--set", "job=dop"]) == 2


def test_a_hunt_among_jobs_finds_a_real_fault_and_says_that_it_is_known(tmp_path):
    pins = "--set job=gkd --set zero=null --set fsdp=null --set peft=null --model llama --world 2"
    files = ["--scripts", str(tmp_path), "--json", str(tmp_path / "hunt.json")]
    assert main([*f"hunt --jobs {pins} --only gradients --seconds 1 --seed 3".split(), *files]) == 1
    (found,) = json.loads((tmp_path / "hunt.json").read_text())["results"]
    assert (found["cause"], found["releases"]) == ("scale", "trl 1.7.0 and 1.20.0")
    assert "shardgate" not in Path(found["script"]).read_text().partition("import os")[2]
