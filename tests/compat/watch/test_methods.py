"""A method that departs from the plain loop on purpose is no fault, and a job that stops training no pass."""

import pytest


@pytest.mark.parametrize(
    ("method", "alarms"),
    [
        ("skips_nan", ""),
        ("logs_the_norm", ""),
        ("edits_and_clips", ""),
        ("holds_two", ""),
        ("complex_weights", ""),
        ("idle_discriminator", ""),
        ("resets_its_state", ""),
        ("scripted", ""),
        ("three_tasks", ""),
        ("pauses", ""),
        ("clips_in_its_step", "unchecked optimizer:"),
        ("lbfgs", "unchecked optimizer:"),
        ("surgery", "unchecked gradients:assembled, unchecked clipping:by-hand"),
        ("master_copies", "unchecked gradients:, unchecked optimizer:, unchecked ownership:own-update"),
        ("late_zero_rate", "unchecked optimizer:stalled"),
        ("late_overflow", "unchecked optimizer:stalled"),
        ("late_fused_overflow", "unchecked optimizer:stalled"),
        ("late_negative_rate", "fault lr:negative"),
        ("late_lost_state", "fault optimizer:values"),
        ("late_second_step", "fault optimizer:twice"),
        ("late_undivided", "fault gradients:scale"),
        ("late_copy", "unchecked optimizer:stalled, fault ownership:stale"),
    ],
)
def test_each_method_gets_its_verdict(watch, method, alarms):
    outcome = watch(f"methods.py {method}", world=1)
    found = [f"{text.partition(':')[0]} {check}:{cause}" for (check, cause), text in outcome.alarms.items()]
    assert ", ".join(found) == alarms, outcome.alarms
    assert outcome.printed == [("", "")]


def test_an_optimizer_with_a_list_of_its_own_weights_does_not_step_them_in_our_copy(watch):
    watched, plain = (watch("methods.py lbfgs_once", world=1, watched=flag) for flag in (True, False))
    assert watched.printed == plain.printed


def test_a_rank_is_not_held_to_optimizer_state_that_another_has(watch):
    outcome = watch("methods.py shards_its_state")
    assert not outcome.alarms and outcome.spans == [(1, 3), (18, 19), (34, 35)]


def test_ranks_that_count_their_steps_differently_are_not_compared(watch):
    outcome = watch("methods.py probes_on_one_rank")
    assert (
        outcome.report.status == "unchecked" and "count their steps" in outcome.alarms["agreement", "watch"]
    )


def test_the_watching_ends_if_an_optimizer_steps_in_the_backward_pass(watch):
    outcome = watch("methods.py steps_in_backward", world=1)
    assert outcome.report.status == "unchecked"
    assert "inside the backward pass" in outcome.alarms["gradients", "watch"]
