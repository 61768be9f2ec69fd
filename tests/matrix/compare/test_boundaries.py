"""The identity of a fault, and the searches that upgrade and bisect build on it."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgate_compat.protocol import Result
from shardgate_matrix.check.identity import compare
from shardgate_matrix.check.plan import make_plan
from shardgate_matrix.check.report import Report
from shardgate_matrix.compare.attempts import Attempt
from shardgate_matrix.compare.boundaries import boundaries, narrow, trails
from shardgate_matrix.compare.display import render_upgrade
from shardgate_matrix.compare.markdown import upgrade_markdown
from shardgate_matrix.compare.upgrade import judge_upgrade, upgrade_data
from tests.matrix.support import request_for, seeded

PASS = Result("gradients", "ddp", "mlp", 2, "pass", variant="as written")
UNCHECKED = replace(PASS, status="unchecked", reason="No truth.")
SCALE = replace(PASS, status="fault", cause="scale", scale=4.0, reason="4 times too large.")
MEANS = replace(PASS, status="fault", cause="mean-of-means", reason="A mean of means.")
CRASH = replace(PASS, status="fault", cause="crash", reason="Rank 0 raised OSError: /tmp/a1/x at 0x7f3a.")
IMPORT = replace(PASS, status="fault", cause="import", reason="Importing raised.", variant="")
STATES = (PASS, UNCHECKED, SCALE, MEANS, CRASH)


def bucket(result, size):
    return replace(result, variant=f"bucket of {size} elements", variant_kind="bucket")


def upgrade(today, candidate):
    request = request_for()
    sides = (Attempt(Report(request, make_plan(request, ()), tuple(side))) for side in (today, candidate))
    return judge_upgrade(*sides, [])


@pytest.mark.parametrize(
    ("before", "after", "change", "status", "is_hidden"),
    [
        (PASS, PASS, "unchanged", "pass", False),
        (PASS, SCALE, "new", "fault", False),
        (SCALE, PASS, "fixed", "pass", False),
        (SCALE, replace(SCALE, scale=4.01, reason="4.01"), "unchanged", "pass", False),
        (SCALE, replace(SCALE, scale=8.0), "new", "fault", True),
        (SCALE, MEANS, "new", "fault", True),
        (SCALE, CRASH, "new", "fault", True),
        (SCALE, IMPORT, "new", "fault", True),
        (SCALE, UNCHECKED, "unchanged", "unchecked", True),
        (UNCHECKED, SCALE, "new", "fault", False),
        (UNCHECKED, PASS, "unchanged", "unchecked", False),
        (CRASH, replace(CRASH, reason="Rank 1 raised OSError: /tmp/b at 0x1."), "unchanged", "pass", False),
        (CRASH, replace(CRASH, reason="Rank 0 raised KeyError: 'step'."), "new", "fault", True),
        (CRASH, SCALE, "new", "fault", False),
        (IMPORT, PASS, "fixed", "pass", False),
        (bucket(SCALE, 377), bucket(SCALE, 512), "unchanged", "pass", False),
    ],
)
def test_what_an_upgrade_changes(before, after, change, status, is_hidden):
    found = upgrade([before], [after])
    data = upgrade_data(found)
    assert ([result["change"] for result in data["results"]], data["status"]) == ([change], status)
    assert found.hidden == [before] * is_hidden
    assert render_upgrade(found, 100)[-1][0][0] == status.upper()


def test_one_cause_in_two_checks_is_one_new_fault_in_the_text_and_the_comment():
    found = upgrade([PASS, replace(PASS, check="loss")], [SCALE, replace(SCALE, check="loss")])
    comment = upgrade_markdown(replace(found, moved={"transformers": ("5.5.3", "5.5.4")}))
    assert render_upgrade(found, 100)[-1][1][0] == ": 1 new fault, 0 fixed, 0 unchanged."
    assert comment.count(SCALE.reason) == 1 and "| transformers | 5.5.3 | 5.5.4 |" in comment
    assert "gradients, loss | pass | **fault** |" in comment


def test_a_model_that_one_side_does_not_know_leaves_the_others_checked():
    young, unknown = replace(PASS, model="young"), replace(UNCHECKED, model="young", cause="unknown-model")
    assert upgrade([PASS, unknown], [PASS, young]).status == "pass"
    assert upgrade([PASS, young], [SCALE, unknown]).status == "fault"
    assert upgrade([PASS, young], [PASS, unknown]).status == "unchecked"


def test_a_fault_that_spreads_to_another_run_is_new():
    compared = compare([bucket(SCALE, 8), bucket(PASS, 7)], [bucket(SCALE, 6), bucket(SCALE, 5)])
    assert [each.change for each in compared] == ["unchanged", "new"]


def test_a_fault_whose_run_is_gone_is_not_fixed():
    found = upgrade([PASS, replace(SCALE, subject="trainer")], [PASS])
    assert found.status == "unchecked" and [result.subject for result in found.hidden] == ["trainer"]


@seeded
@given(st.lists(st.booleans(), max_size=60), st.data())
def test_narrowing_brackets_the_change_as_tightly_as_can_be_known(unknown, data):
    unknown = [False, *unknown, False]
    first_bad = data.draw(st.integers(1, len(unknown) - 1))
    asked = []

    def side_at(position):
        asked.append(position)
        return "unknown" if unknown[position] else "bad" if position >= first_bad else "good"

    good, bad = narrow(len(unknown), side_at)
    known = [position for position, is_unknown in enumerate(unknown) if not is_unknown]
    assert good == max(p for p in known if p < first_bad) and bad == min(p for p in known if p >= first_bad)
    assert len({0, len(unknown) - 1, *asked}) == len(asked) + 2


@seeded
@given(st.lists(st.sampled_from(["good", "bad"]), max_size=300))
def test_narrowing_finds_a_real_boundary_in_logarithmic_time_even_among_several(middle):
    sides, asked = ["good", *middle, "bad"], []
    good, bad = narrow(len(sides), lambda position: asked.append(position) or sides[position])
    assert (sides[good], sides[bad], bad - good) == ("good", "bad", 1)
    assert len(asked) <= math.ceil(math.log2(len(sides) - 1))


@pytest.mark.parametrize(
    ("healthy", "fault", "now", "side"),
    [
        (PASS, SCALE, [SCALE], "bad"),
        (PASS, SCALE, [PASS, replace(MEANS, check="loss")], "good"),
        (PASS, SCALE, [MEANS], "unknown"),
        (PASS, SCALE, [CRASH], "unknown"),
        (PASS, SCALE, [IMPORT], "unknown"),
        (PASS, SCALE, [UNCHECKED], "unknown"),
        (PASS, SCALE, [], "unknown"),
        (MEANS, SCALE, [MEANS], "good"),
        (PASS, CRASH, [SCALE], "good"),
        (PASS, CRASH, [IMPORT], "unknown"),
        (PASS, IMPORT, [PASS], "good"),
    ],
)
def test_a_release_is_bad_only_for_the_fault_that_is_followed(healthy, fault, now, side):
    (trail,) = trails([healthy], [fault])
    assert trail.side_of(now) == side


@pytest.mark.parametrize("at_good", [SCALE, CRASH, IMPORT, UNCHECKED])
def test_a_good_end_must_be_seen_to_lack_the_fault(at_good):
    assert trails([at_good], [SCALE]) == []


@seeded
@given(st.lists(st.sampled_from(STATES), max_size=12))
def test_a_scan_finds_every_change_between_releases_that_have_a_verdict(states):
    judged = [(position, state) for position, state in enumerate(states) if state != UNCHECKED]
    assert [(b.before, b.after, b.ended, b.new) for b in boundaries([[state] for state in states])] == [
        (before, after, (old,) * (old != PASS), (new,) * (new != PASS))
        for (before, old), (after, new) in pairwise(judged)
        if old != new
    ]
