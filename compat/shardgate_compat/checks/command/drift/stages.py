"""Compares two traces in the order in which things happen, and tells the first difference of each stage."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from shardgate_compat.checks.command.drift import numbers, updates
from shardgate_compat.checks.command.drift.data import compare_data, first_difference, is_split_alike
from shardgate_compat.checks.command.drift.findings import change, warning
from shardgate_compat.checks.command.drift.numbers import Sides
from shardgate_compat.checks.command.drift.start import (
    Pairing,
    changed_settings,
    compare_settings,
    compare_weights,
    pair,
)
from shardgate_compat.checks.command.drift.trace import Trace
from shardgate_compat.oracle.tolerance import MARGIN
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent, some
from shardgate_compat.protocol.wording import counted

#: Frameworks may round what they log to four decimals.
_LOGGED_ROUNDING = 1e-4
_MOST_HINTS = 8


def compare(before: Trace, after: Trace, jittered: Trace) -> Iterator[Verdict]:
    """`jittered` is `after` again, from weights that were moved by one rounding."""
    pairing = pair(before.start, after.start)
    early = [*compare_settings(before, after), *compare_weights(before, after, pairing)]
    early += compare_data(before, after)
    yield from early
    steps = [
        Sides(before=old, after=new, jittered=other, pairing=pairing)
        for old, new, other in zip(before.steps, after.steps, jittered.steps, strict=False)
    ]
    # Parameters with no partner do not get the lead's weights, so the sides part after one step.
    if pairing.only_after and not after.is_converted:
        steps = steps[:1]
    options: list[Verdict] = []
    for sides in steps:
        if sides.after.number == 1:  # The first step of each optimizer.
            options += updates.compare_options(sides)
    yield from options
    if obstacle := _obstacle(before, after, pairing, early):
        yield obstacle
        return
    worst, hints = 0.0, tuple(changed_settings(before, after, hidden=False)[:_MOST_HINTS])
    for index, sides in enumerate(steps):
        if unlike := _unlike_inputs(sides, after, early):
            yield unlike
            return
        gradient = numbers.compare_gradients(sides, clipped=False)
        if gradient and gradient.excess > 1:
            found = numbers.with_effect(numbers.locate(sides, gradient), sides, updates.update_error(sides))
            yield replace(found, notes=hints, starts_at=sides.after.number)
            steps = steps[:index]  # The updates from here on follow from it.
            break
        worst = max(worst, gradient.error if gradient else 0.0)
    else:
        yield from _compare_logged(before, after, steps[0].eps)
        yield _sameness(steps, worst)
    if not options:
        yield from (replace(found, notes=hints) for found in updates.compare_updates(steps))
    if before.steps[0].eps != after.steps[0].eps:
        coarser = "coarser" if after.steps[0].eps > before.steps[0].eps else "finer"
        effect = "Differences within the coarser one's rounding cannot be seen."
        yield warning("precision", f"The job now computes in a {coarser} precision.", effect)


def _obstacle(before: Trace, after: Trace, pairing: Pairing, early: list[Verdict]) -> Verdict | None:
    """Why the numbers of the two sides would differ even if nothing else had changed."""
    is_redrawn = any(found.cause in ("draws", "weights") for found in early)
    if is_redrawn and after.has_bystander:
        return _not_compared("A model that is not trained, such as a teacher, starts from other weights too")
    if pairing.only_before or pairing.only_after:
        if any(found.cause == "weights" for found in early):
            return _not_compared("The two models have different parameters")
        if not after.is_converted and (is_redrawn or not _hold_the_same(before, after, pairing)):
            return _not_compared(
                f"{some(pairing.only_after)} cannot be matched with the earlier parameters, and starts from "
                "other values. Load the model from one checkpoint on both sides"
            )
    return None


def _hold_the_same(before: Trace, after: Trace, pairing: Pairing) -> bool:
    old = math.hypot(*(before.norms.get(name, 0.0) for name in pairing.only_before))
    new = math.hypot(*(after.norms.get(name, 0.0) for name in pairing.only_after))
    return math.isclose(old, new, rel_tol=1e-7)


def _unlike_inputs(sides: Sides, after: Trace, early: list[Verdict]) -> Verdict | None:
    old, new = sides.before, sides.after
    has_changed = any(found.cause in ("data", "settings") for found in early)
    if old.samples != new.samples and old.samples and new.samples:
        reason = f"Step {new.number} has {new.samples} samples, and had {old.samples}"
    elif old.split != new.split and not (old.samples and new.samples):
        return _not_compared("The sides split a step differently, and no DataLoader deals out its samples")
    elif old.split == new.split and old.forward and new.forward:
        difference = first_difference(old.forward.inputs, new.forward.inputs)
        reason = difference and f"In what the model is given in step {new.number}, {difference}"
    else:
        reason = ""
    if not reason:
        return None
    if after.generates:
        return _not_compared(f"The model generated other text in step {new.number}")
    return _not_compared(reason) if has_changed else change("data", f"{reason}.")


def _not_compared(why: str) -> Verdict:
    return Verdict(
        "unchecked", f"{why}. So outputs, losses, gradients and updates were not compared.", "unlike"
    )


def _compare_logged(before: Trace, after: Trace, eps: float) -> Iterator[Verdict]:
    for old, new in zip(before.logged[:1], after.logged, strict=False):
        if is_split_alike(before, after) and abs(new - old) > MARGIN * eps * abs(old) + _LOGGED_ROUNDING:
            reason = f"The first loss is logged as {new:.5g}, and was as {old:.5g}. The gradient is the same."
            yield warning("logged-loss", reason, "Your loss curves move, and the model does not.")


def _sameness(steps: list[Sides], worst: float) -> Verdict:
    if not any(part.any() for sides in steps for part in sides.before.gradient.values()):
        raise Unchecked("No step had a gradient other than zero, so there was nothing to compare.")
    how = f"to within {percent(worst)}" if worst else "bit for bit"
    count = len({name for sides in steps for name in sides.after.gradient})
    reason = f"The gradients of {count} tensors are the same in {counted(len(steps), 'step')}, {how}."
    return Verdict("pass", reason, error=worst)
