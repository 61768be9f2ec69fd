"""``--accept`` and a project's waivers cover what they name, hide nothing else, and pass no check."""

import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from shardgate_compat.protocol import BadInput, Result
from shardgate_matrix.check.acceptance import with_accepted
from shardgate_matrix.check.exports import report_html, report_junit, report_markdown
from shardgate_matrix.check.identity import compare, fixed_faults
from shardgate_matrix.check.report import report_data
from shardgate_matrix.cli import main
from shardgate_matrix.compare.attempts import Attempt
from shardgate_matrix.compare.upgrade import judge_upgrade
from shardgate_matrix.gate.policy import waivers_here
from tests.matrix.check.test_report import report_of, text_of
from tests.matrix.gate.helpers import demand, evidence, verdict, waiver
from tests.matrix.support import request_for

pytestmark = pytest.mark.usefixtures("empty_folder")

PASS = Result("gradients", "trainer", "llama", 2, "pass", engagement="DDP on 2 ranks")
SAVED = replace(PASS, check="saved-weights")
PARTIAL = replace(SAVED, status="fault", cause="partial", reason="It holds only the encoder.")
UNTRAINED = replace(SAVED, status="fault", cause="untrained", reason="It holds the first weights.")
OPEN = replace(SAVED, status="unchecked", reason="The run never reached the save.")
CRASH = replace(SAVED, status="fault", cause="crash", reason="Rank 0 raised KeyError.")
DROPPED = replace(PASS, status="unchecked", cause="dropped", reason="Not run.")
NEVER_RAN = replace(OPEN, engagement="")


def accepting(accept, *results, **options):
    return with_accepted(report_of(*results, accept=(accept,), **options), {"transformers": "5.0.0"})


@pytest.mark.parametrize(
    ("accept", "results", "status"),
    [
        ("saved-weights", [PARTIAL, UNTRAINED], "pass"),
        ("saved-weights:partial", [PASS, PARTIAL], "pass"),
        ("saved-weights:partial", [PARTIAL, UNTRAINED], "fault"),
        ("saved-weights:partial, saved-weights:untrained", [PARTIAL, UNTRAINED], "pass"),
        ("saved-weights:other", [replace(PARTIAL, cause="")], "pass"),
        ("gradients:partial", [PARTIAL], "fault"),
        ("saved-weights", [PARTIAL, OPEN], "unchecked"),
        ("saved-weights:unchecked", [OPEN], "pass"),
        ("saved-weights:unchecked", [PARTIAL, OPEN], "fault"),
        ("saved-weights:unchecked", [NEVER_RAN], "unchecked"),
        ("saved-weights:unchecked", [replace(OPEN, cause="command")], "unchecked"),
        ("saved-weights,saved-weights:unchecked", [PARTIAL, replace(OPEN, cause="command")], "unchecked"),
        ("saved-weights", [CRASH], "fault"),
        ("saved-weights:crash", [CRASH, DROPPED], "pass"),
        ("saved-weights:crash", [CRASH, replace(DROPPED, model="gpt2")], "unchecked"),
    ],
)
def test_what_is_covered(accept, results, status):
    assert accepting(accept, *results).status == status


def test_an_accepted_finding_is_shown_in_every_format_and_passes_no_check():
    report = accepting("saved-weights:partial", PASS, PARTIAL)
    for text in (text_of(report, 200), report_markdown(report), report_html(report), report_junit(report)):
        assert PARTIAL.reason in text and "Accepted by" in text
    assert text_of(report).endswith("PASS: 1 accepted, 1 of 2 checks passed.\n")
    found = [(result["status"], result["accepted"]) for result in report_data(report)["results"]]
    assert found == [("pass", ""), ("fault", "--accept saved-weights:partial")]


def test_each_cause_of_one_check_is_told_apart_and_says_what_to_type():
    report = accepting("saved-weights:partial", PARTIAL, UNTRAINED, OPEN)
    text = text_of(report)
    assert text.endswith("FAULT: 1 fault, 1 thing could not be checked, 1 accepted, 0 of 1 check passed.\n")
    assert "--accept saved-weights:unchecked" in text_of(report_of(PASS, OPEN))
    for shown in (text, report_markdown(report), report_html(report), report_junit(report)):
        assert "--accept saved-weights:untrained" in shown
    cases = list(ElementTree.fromstring(report_junit(report)).iter("testcase"))[1:]
    outcomes = {case.get("name").rpartition(":")[2]: case[0].tag for case in cases}
    assert outcomes == {"partial": "skipped", "untrained": "failure", "unchecked": "error"}


def test_a_typo_in_a_cause_is_pointed_out():
    assert "--accept saved-weights:partal matches nothing" in text_of(
        accepting("saved-weights:partal", PARTIAL)
    )


@pytest.mark.parametrize(
    ("accept", "words"),
    [
        ("gradeints:scale", "Did you mean gradients?"),
        ("all", "is not a check"),
        (":scale", "is not a check"),
        ("gradients:", "is not CHECK, CHECK:CAUSE"),
        ("", "is empty"),
    ],
)
def test_bad_input(accept, words):
    with pytest.raises(BadInput) as caught:
        request_for(accept=(accept,))
    assert words in str(caught.value)


WARNING = replace(SAVED, impact="design", cause="slow", reason="It is slow.")


@pytest.mark.parametrize(
    ("earlier", "later", "new", "fixed"),
    [
        ([PARTIAL], [UNTRAINED, PARTIAL], [UNTRAINED], []),
        ([PARTIAL, UNTRAINED], [UNTRAINED, PARTIAL], [], []),
        ([PARTIAL, UNTRAINED], [UNTRAINED], [], [PARTIAL]),
        ([PARTIAL, UNTRAINED], [SAVED], [], [PARTIAL, UNTRAINED]),
        ([PARTIAL], [WARNING, PARTIAL], [], []),
        ([PARTIAL], [WARNING, OPEN], [], []),
        ([PARTIAL], [UNTRAINED], [UNTRAINED], []),
    ],
)
def test_two_sides_are_compared_cause_by_cause(earlier, later, new, fixed):
    compared = compare(earlier, later)
    assert [pair.result for pair in compared if pair.change == "new"] == new
    assert fixed_faults(earlier, later) == fixed
    assert fixed or all(pair.change != "fixed" for pair in compared)


@pytest.mark.parametrize(("today", "status"), [(OPEN, "pass"), (NEVER_RAN, "unchecked")])
def test_an_upgrade_with_its_only_check_accepted_still_needs_both_sides_to_run(today, status):
    sides = (Attempt(report_of(result, accept=("saved-weights:unchecked",))) for result in (today, OPEN))
    assert judge_upgrade(*sides, []).status == status


FOR_SAVED = {"check": '"saved-weights"', "scale": None, "expires": "2200-01-01"}


@pytest.mark.parametrize(
    ("changes", "results", "status"),
    [
        ({"cause": '"partial"'}, [PARTIAL], "pass"),
        ({"cause": '"partial"'}, [PARTIAL, UNTRAINED], "fault"),
        ({"cause": '"partial"'}, [PARTIAL, OPEN], "unchecked"),
        ({"cause": '"partial"', "expires": "2020-01-01"}, [PARTIAL], "fault"),
        ({"cause": '"partial"', "versions": '"transformers<5"'}, [PARTIAL], "fault"),
        ({"cause": '"partial"', "profile": '"2xA100"'}, [PARTIAL], "fault"),
        ({"cause": '"unchecked"'}, [OPEN], "pass"),
        ({"cause": '"unchecked"'}, [PARTIAL, OPEN], "fault"),
    ],
)
def test_check_and_the_gate_agree_on_a_waiver(changes, results, status):
    table = waiver(**FOR_SAVED | changes)
    Path("pyproject.toml").write_text(table)
    report = with_accepted(report_of(PASS, *results, waivers=waivers_here()), {"transformers": "5.0.0"})
    judged = verdict([demand()], [evidence(demand(), PASS, *results)], table)
    assert (report.status, judged.status) == (status, status)
    if status == "pass":
        assert (judged.cells[0].status, judged.waivers[0].state) == ("waived", "in use")


def test_from_a_folder_below_the_project_a_config_is_the_same_and_a_command_is_not(monkeypatch):
    command = waiver(subject='"command"', model='"python train.py"')
    Path("pyproject.toml").write_text(waiver(config='"below/ds.json"') + command)
    Path("below").mkdir()
    monkeypatch.chdir("below")
    assert [found.configs for found in waivers_here()] == [("ds.json",)]


def test_check_and_upgrade_from_the_command_line(stack, capsys):
    job = ["--python", str(stack.python), "--via", "trainer", "--only", "gradients", "--json", "o"]
    check = ["check", "--with", "transformers==4.51.0", *job]
    upgrade = ["upgrade", "transformers==4.51.0", "--with", "transformers==4.52.0", "--github", *job]
    for command in (check, upgrade):
        assert main(command) == 1
        assert main([*command, "--accept", "gradients:scale"]) == 0
        assert json.loads(Path("o").read_text())["results"][0]["accepted"] == "--accept gradients:scale"
    said = capsys.readouterr().out
    assert "::notice title=Accepted::" in said and said.endswith("0 unchanged, 1 accepted.\n")

    Path("pyproject.toml").write_text(waiver(versions='"transformers<5"', expires="2200-01-01"))
    assert (main(check), main(upgrade)) == (0, 0)
    assert "the waiver at pyproject.toml:1, until 2200-01-01" in " ".join(capsys.readouterr().out.split())
    Path("pyproject.toml").write_text(waiver(versions='"transformers<5"', expires="2020-01-01"))
    assert main(check) == 1 and "expired on 2020-01-01" in capsys.readouterr().out
