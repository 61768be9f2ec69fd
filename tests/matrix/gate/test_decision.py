"""What satisfies the gate, what a waiver covers, and that less evidence is never better."""

import itertools
import re
from dataclasses import replace

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from shardgate_compat.protocol import BadInput, Crash, Result
from shardgate_matrix.audit.outcome import Audit, AuditRow, Finding
from shardgate_matrix.bump.results import BumpResult
from tests.matrix.gate.helpers import (
    AUDIT,
    BUMP,
    CHECKOUT,
    CRASH,
    FAULT,
    FOUR_TIMES,
    INPUTS,
    PASS,
    PREDICTED,
    UNCHECKED,
    demand,
    evidence,
    policy,
    verdict,
    waiver,
)
from tests.matrix.support import seeded

CELL, GPU = demand(), demand(profile="2xA100")
EIGHT_TIMES = replace(
    FAULT, reason="The gradient is 8.00 times too large, the accumulation count.", scale=8.0
)
EARLIER, OLD, FUTURE = (f"2026-{day}T00:00:00.000+00:00" for day in ("05-30", "04-30", "06-03"))


def said(found):
    return " ".join(f"{each.title} {each.reason} {each.remedy}" for each in found.blockers)


def test_it_passes_when_all_three_parts_do():
    found = verdict([CELL, GPU], [evidence(CELL, PASS), evidence(GPU, PASS)])
    assert [found.status, *(part.status for part in found.parts)] == ["pass"] * 4


@pytest.mark.parametrize(
    ("found", "words"),
    [
        ([], "There is no evidence. `shardgate matrix run`"),
        ([evidence(CELL, PASS, inputs=replace(INPUTS, config="other"))], "a change to the config"),
        ([evidence(CELL, PASS, inputs=replace(INPUTS, code="other"))], "requirements or inputs"),
        ([evidence(CELL, PASS, inputs=replace(INPUTS, shardgate="other"))], "a change to shardgate"),
        ([evidence(CELL, PASS, time=OLD)], "allows 30 days"),
        ([evidence(CELL, PASS, time=FUTURE)], "in the future"),
        (
            [evidence(demand("5.0.1"), PASS), evidence(GPU, PASS), evidence(demand(task="b"), PASS)],
            "no evidence",
        ),
        ([evidence(CELL, PASS, versions={"transformers": "5.0.1"})], "is of transformers 5.0.1"),
        ([evidence(CELL, PASS, versions={})], "without transformers"),
        ([evidence(CELL, PASS, python="3.110.0")], "is of Python 3.110.0"),
        ([evidence(CELL, PASS, device="cuda")], "other hardware"),
        ([evidence(CELL)], "lacks a result of gradients"),
        ([evidence(CELL, replace(PASS, world=1))], "lacks a result of gradients"),
        ([evidence(CELL, PASS, UNCHECKED)], "lacks something"),
        ([evidence(CELL, PASS, replace(PASS, status="skipped"))], "No reason was given"),
        ([evidence(CELL, PASS, UNCHECKED), evidence(CELL, UNCHECKED, PASS)], "lacks something"),
        ([evidence(CELL, PASS), evidence(CELL, FAULT, time=FUTURE)], "no later run clears it"),
    ],
)
def test_evidence_that_satisfies_nothing(found, words):
    judged = verdict([CELL], found)
    assert (judged.status, judged.cells[0].status) == ("unchecked", "unchecked") and words in said(judged)


@pytest.mark.parametrize("gpus", [(), ("NVIDIA A100",), ("NVIDIA A10",) * 2])
def test_a_gpu_profile_takes_that_very_hardware(gpus):
    judged = verdict([GPU], [evidence(GPU, PASS, gpus=gpus), evidence(CELL, PASS)])
    assert judged.status == "unchecked" and "matrix run --profile 2xA100" in said(judged)


def test_another_commit_counts_unless_the_policy_says_otherwise():
    found = [evidence(CELL, PASS, commit="abc")]
    assert verdict([CELL], found).status == "pass" and "commit abc" in verdict([CELL], found).notes[0]
    strict = "same-commit = true"
    assert verdict([CELL], [evidence(CELL, PASS)], strict).status == "pass"
    assert verdict([CELL], found, strict).status == "unchecked"
    assert verdict([CELL], [evidence(CELL, PASS, dirty=True)], strict).status == "unchecked"
    assert verdict([CELL], [evidence(CELL, PASS)], strict, checkout=replace(CHECKOUT, dirty=True)).blockers


def test_one_runners_pass_hides_no_other_runners_fault():
    assert verdict([CELL], [evidence(CELL, FAULT, time=EARLIER), evidence(CELL, PASS)]).status == "fault"
    both = [evidence(CELL, EIGHT_TIMES, time=EARLIER), evidence(CELL, FAULT)]
    assert verdict([CELL], both, waiver()).status == "fault"
    assert verdict([CELL], [evidence(CELL, FAULT, time=OLD), evidence(CELL, PASS)]).status == "pass"
    assert verdict([CELL], [evidence(CELL, UNCHECKED), evidence(CELL, PASS, time=EARLIER)]).status == "pass"


FINDING = Finding("t.py::test", "skipped-everywhere", "It needs a GPU.", "t.py", 3, "observed")


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"unreadable": ["x.json: is cut short."]}, "unchecked", "x.json"),
        ({"unlisted": ("The index is down.",)}, "unchecked", "The index is down."),
        ({"audit": None}, "unchecked", "take audit out of require"),
        ({"audit": replace(AUDIT, gaps=("No report of 1xT4.",))}, "unchecked", "No report of 1xT4."),
        ({"audit": replace(AUDIT, rows=(AuditRow("t", (PREDICTED,)),))}, "unchecked", "only predicted"),
        (
            {"audit": replace(AUDIT, findings=(replace(FINDING, smallest_profile="1xT4"),))},
            "fault",
            "job on 1xT4",
        ),
        ({"audit": replace(AUDIT, findings=(replace(FINDING, standing="accepted"),))}, "pass", ""),
        ({"bump": None}, "unchecked", "No version was checked"),
        ({"bump": replace(BUMP, results=(BumpResult("step", "fault", "A jump."),))}, "fault", "A jump."),
        ({"bump": replace(BUMP, results=(BumpResult("index", "unchecked", "Down."),))}, "unchecked", "Down."),
    ],
)
def test_what_else_blocks(changes, status, words):
    judged = verdict([CELL], [evidence(CELL, PASS)], **changes)
    assert judged.status == status and words in said(judged)


def test_no_cell_is_no_pass_and_a_part_that_is_not_required_is_not_green():
    assert verdict([], [evidence(CELL, PASS)]).status == "unchecked"
    judged = verdict([], [], 'require = "bump"', audit=None)
    assert [part.status for part in judged.parts] == ["not required", "not required", "pass"]


@pytest.mark.parametrize("scale", [4.0, 4.02])
def test_a_waiver_covers_its_fault(scale):
    found = replace(FAULT, reason="Any words.", scale=scale)
    judged = verdict([CELL], [evidence(CELL, found)], waiver(expires="2026-06-01"))
    assert (judged.status, judged.cells[0].status, judged.waivers[0].state) == ("pass", "waived", "in use")
    assert "1 fault is waived" in judged.summary and "expires soon" in judged.waivers[0].remark


@pytest.mark.parametrize(
    ("other", "changes"),
    [
        (EIGHT_TIMES, {}),
        (replace(FAULT, cause="values"), {}),
        (replace(FAULT, reason=FOUR_TIMES.replace("large", "small"), scale=0.25), {}),
        (CRASH, {}),
        (replace(FAULT, check="optimizer"), {}),
        (replace(FAULT, subject="accelerate"), {}),
        (replace(FAULT, model="gpt2"), {}),
        (FAULT, {"versions": '"transformers<5"'}),
        (FAULT, {"versions": '["transformers>=5", "deepspeed>=0"]'}),
        (FAULT, {"expires": "2026-05-31"}),
        (FAULT, {"config": '"zero3.json"'}),
        (FAULT, {"profile": '"2xA100"'}),
        (FAULT, {"max_error": 2.9}),
        (replace(FAULT, error=None), {"max_error": 9}),
    ],
)
def test_a_waiver_covers_no_other(other, changes):
    judged = verdict([CELL], [evidence(CELL, PASS, other)], waiver(**changes))
    assert judged.status == "fault" and judged.waivers[0].state != "in use"


RAISED = replace(CRASH, reason="New words.", crash=Crash("TypeError", "no /a/b.py"))


@pytest.mark.parametrize(
    ("found", "changes", "is_covered"),
    [
        (replace(FAULT, scale=1.09), {"scale": 1.01}, False),
        (replace(FAULT, cause="stale"), {"cause": '"stale"', "scale": None}, True),
        (FAULT, {"cause": '"stale"', "scale": None}, False),
        *(
            (RAISED, {"scale": None, "cause": '"crash"', "exception": f'"{text}"'}, is_covered)
            for text, is_covered in [
                ("TypeError", True),
                ("TypeError: no /c/d.py", True),
                ("TypeError: other words", False),
                ("KeyError", False),
            ]
        ),
    ],
)
def test_a_waiver_does_not_depend_on_todays_wording(found, changes, is_covered):
    assert (verdict([CELL], [evidence(CELL, found)], waiver(**changes)).status == "pass") == is_covered


def test_a_waiver_for_what_is_now_a_warning_blocks_nothing():
    warning = replace(PASS, impact="cost", cause="offloaded", reason="It is offloaded.")
    judged = verdict([CELL], [evidence(CELL, warning)], waiver(cause='"offloaded"'))
    assert judged.status == "pass" and "only warns" in judged.waivers[0].remark


def test_one_cause_in_many_runs_is_one_fault_whose_draft_covers_them_all():
    runs = [FAULT, replace(FAULT, check="loss", reason="The loss."), replace(FAULT, model="gpt2")]
    runs += [replace(FAULT, world=4, scale=8.0, reason="8.")]
    found = [evidence(CELL, *runs)]
    (fault,) = verdict([CELL], found).faults
    assert verdict([CELL], found, fault.draft.replace('reason = ""', 'reason = "Known."')).status == "pass"


def test_a_waiver_excuses_the_runs_that_its_crash_stopped_and_nothing_else():
    dropped = replace(
        UNCHECKED, reason="Not run, because trainer did not get through its first run.", cause="dropped"
    )
    crash = waiver(cause='"crash"', scale=None, exception='"Rank 0 raised TypeError: no /elsewhere/b.py"')
    assert verdict([CELL], [evidence(CELL, CRASH, dropped)], crash).status == "pass"
    for results in ([CRASH, UNCHECKED], [CRASH, replace(dropped, model="gpt2")], [FAULT, dropped], []):
        assert verdict([CELL], [evidence(CELL, *results)], crash + waiver()).status == "unchecked"


@pytest.mark.parametrize(
    ("results", "changes", "state", "words"),
    [
        ([PASS], {}, "not needed", "passes in every environment in its range"),
        ([PASS], {"expires": "2020-01-01"}, "not needed", "Remove it"),
        ([PASS], {"versions": '"transformers<5"'}, "not needed", "No environment is in its range"),
        ([PASS], {"model": '"gpt2"'}, "not needed", "no such run"),
        ([UNCHECKED], {}, "unused", "may still be needed"),
        ([CRASH], {}, "unused", "may hide its own"),
        ([FAULT], {"expires": "2020-01-01"}, "expired", "still there"),
    ],
)
def test_a_waiver_is_called_needless_only_on_evidence(results, changes, state, words):
    (use,) = verdict([CELL], [evidence(CELL, *results)], waiver(**changes)).waivers
    assert use.state == state and words in use.remark


def test_a_fault_says_where_it_passes_and_why_a_waiver_misses_it():
    cells = [demand("4.0.0"), demand("6.0.0")]
    judged = verdict(cells, [evidence(cells[0], PASS), evidence(cells[1], FAULT)], waiver())
    assert "The waiver at pyproject.toml:2 is only for transformers>=5,<6." in said(judged)
    assert "It passes with transformers 4.0.0." in said(judged)


@settings(seeded, max_examples=60)
@given(
    st.text().map(lambda text: f"Wrong {text}."),
    st.sampled_from(["values", "crash", "scale", ""]),
    st.sampled_from([4.0, -1.0, None]),
)
def test_the_drafted_waiver_covers_its_fault_once_it_has_a_reason(reason, cause, scale):
    cells = [demand(version, task="a b/ds.json") for version in ("5.0.0rc1", "5.10.0", "5.9.0+local")]
    found = [evidence(each, replace(FAULT, reason=reason, cause=cause, scale=scale)) for each in cells]
    (fault,) = verdict(cells, found).faults
    with pytest.raises(BadInput, match="reason"):
        policy(fault.draft)
    table = re.sub('(?m)^reason = ""$', 'reason = "Known."', fault.draft)
    assert verdict(cells, found, table).status == "pass"
    newer = demand("5.10.1", task="a b/ds.json")
    assert verdict([newer], [evidence(newer, *found[0].results)], table).status == "fault"


def test_the_projects_own_tests_cannot_be_waived():
    suite = replace(demand(task="pytest"), runs=frozenset([("pytest", "", "", 0)]))
    judged = verdict([suite], [evidence(suite, Result("pytest", "", "", 0, "fault", "1 test failed: a."))])
    assert judged.status == "fault" and not judged.faults[0].draft and "xfail" in said(judged)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("require = []", ":2: tool.shardgate.gate.require is []"),
        ('require = ["tests"]', "matrix, audit or bump"),
        ("max_age_days = 3", "Did you mean max-age-days?"),
        ("[tool.shardgate.gate.waivers]", "each under [[tool.shardgate.gate.waivers]]"),
        *(
            (waiver(**{key: None}), f":2: tool.shardgate.gate.waivers.0.{key} is missing")
            for key in ("cause", "versions", "reason", "expires", "model")
        ),
        (waiver() + waiver(reason='" "'), ":18: tool.shardgate.gate.waivers.1.reason"),
        (waiver(scale=None), "waivers.0.scale is missing"),
        (
            waiver(cause=None, fault=f'"{FOUR_TIMES}"'),
            ":2: tool.shardgate.gate.waivers.0 names its fault by a",
        ),
        (waiver(cause='"crash"'), "waivers.0.exception is missing"),
        (waiver(versions='"transformers"'), "a package and a range"),
        (waiver(versions='">=5"'), "a package and a range"),
        (waiver(versions="[]"), "a package and a range"),
        (waiver(check='"all"'), "one of shardgate's checks"),
        (waiver(check='"pytest"'), "one of shardgate's checks"),
        (waiver(expires='"01/02/2027"'), "a date such as"),
        (waiver(configs='"a.json"'), "Did you mean config?"),
    ],
)
def test_a_wrong_policy_is_refused_with_its_line(table, words):
    with pytest.raises(BadInput) as caught:
        policy(table)
    assert words in str(caught.value)


DEMANDS = [CELL, GPU, demand("4.0.0")]
FLAWS = [
    {"inputs": replace(INPUTS, code="x")},
    {"time": OLD},
    {"time": FUTURE},
    {"versions": {}},
    {"dirty": True},
]
TABLES = st.sampled_from([waiver(), "", waiver(expires="2020-01-01"), "same-commit = true\n" + waiver()])


def records(wanted, most):
    results = st.lists(
        st.sampled_from([PASS] * 8 + [FAULT] * 3 + [EIGHT_TIMES, CRASH, UNCHECKED]), min_size=1, max_size=2
    )
    one = st.builds(lambda r, flaw: evidence(wanted, *r, **flaw), results, st.sampled_from([{}] * 20 + FLAWS))
    return st.lists(one, min_size=1, max_size=most)


def folders(most):
    """For each requirement, its files."""
    return st.tuples(*(records(each, most) for each in DEMANDS))


def passes(groups, table, **changes):
    return verdict(DEMANDS, [each for group in groups for each in group], table, **changes).status == "pass"


@settings(seeded, max_examples=150)
@given(folders(3), TABLES)
def test_taking_away_the_evidence_of_any_requirement_blocks(groups, table):
    for count in range(len(groups)):
        assert not any(passes(kept, table) for kept in itertools.combinations(groups, count))
    assert not passes(groups, table, audit=Audit()) and not passes(groups, table, bump=None)


@settings(seeded, max_examples=150)
@given(folders(3), TABLES, st.randoms(use_true_random=False))
def test_taking_files_away_never_opens_the_gate_unless_a_fault_goes_and_its_rival_stays(
    groups, table, random
):
    """Two runs of one requirement may disagree. Without the faulty one, no trace of it is left to judge."""
    kept = [[each for each in group if random.random() < 0.7] for group in groups]
    faults = [
        each
        for group, left in zip(groups, kept, strict=True)
        if left
        for each in group
        if each.status == "fault"
    ]
    assert passes(groups, table) or not passes([*kept, faults], table)


@settings(seeded, max_examples=60)
@given(folders(2), TABLES)
def test_the_order_of_files_and_copies_of_them_change_nothing(groups, table):
    assert passes(groups, table) == passes([(group * 2)[::-1] for group in groups[::-1]], table)


def test_the_properties_are_tried_on_gates_that_pass_and_on_waived_faults():
    def is_waived(groups):
        return passes(groups, waiver()) and any(each.status == "fault" for each in groups[0])

    assert find(folders(3), is_waived, settings=settings(seeded, max_examples=150, phases=[Phase.generate]))


@pytest.mark.parametrize(("expires", "is_far"), [("2207-03-31", True), ("2027-03-31", False)])
def test_a_waiver_that_expires_absurdly_far_away_holds_with_a_warning(expires, is_far):
    judged = verdict([demand()], [evidence(demand(), FAULT)], waiver(expires=expires))
    assert judged.status == "pass"
    assert any(f"expires on {expires}, more than two years" in note for note in judged.notes) == is_far
