"""The stages optimizer and update: what is trained with which options, the rates, and each step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardgate_compat.checks.command.drift.findings import change
from shardgate_compat.checks.command.drift.numbers import Sides, compare_gradients
from shardgate_compat.checks.command.drift.start import Pairing
from shardgate_compat.checks.command.drift.trace import TracedStep
from shardgate_compat.oracle.tolerance import MARGIN, Comparison
from shardgate_compat.protocol.verdict import Verdict, percent, some

#: Other options choose a kernel, or show in the update.
OPTIONS = (
    "weight_decay",
    "betas",
    "eps",
    "momentum",
    "dampening",
    "nesterov",
    "amsgrad",
    "maximize",
    "alpha",
)
#: Adam gives the sign of a tiny gradient a full step. So an element's update is compared only while its
#: gradient and its weight are this close on both sides, and may then differ by a few times as much.
_CLOSE = 1e-3
#: If this share of the weights moves on one side alone, their precision has changed the training.
_LOST = 0.25
_RATE_ROUNDING = 1e-6
#: For each step: its optimizer, and the rate of each parameter.
Rates = list[tuple[int, dict[str, float | None]]]


def compare_options(sides: Sides) -> Iterator[Verdict]:
    old, new = sides.before.step.options, sides.after.step.options
    by_change: dict[str, list[str]] = {}
    for name, own_name in sides.pairing.names.items():
        if (name in old) != (own_name in new):
            by_change.setdefault("no longer trained" if name in old else "now trained", []).append(own_name)
        elif name in old:
            for what in _changed_options(old[name], new[own_name]):
                by_change.setdefault(what, []).append(own_name)
    fused = [name for name in sides.pairing.only_after if name in new]
    split = [name for name in sides.pairing.only_before if name in old]
    if split:
        for name in fused:
            # It is a change if none of the parameters that it may stand for had these options.
            for what in min((list(_changed_options(old[part], new[name])) for part in split), key=len):
                by_change.setdefault(what, []).append(name)
    if by_change:
        yield change("optimizer", " ".join(f"{some(names)}: {what}." for what, names in by_change.items()))


def _changed_options(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for key in OPTIONS:
        if key in old and key in new and old[key] != new[key]:
            yield f"{key} went from {old[key]} to {new[key]}"


def compare_rates(before: Rates, after: Rates, pairing: Pairing) -> Iterator[Verdict]:
    for index, ((optimizer, old), (_, new)) in enumerate(zip(before, after, strict=False)):
        pairs = {
            own: (old[name] or 0, new[own] or 0)
            for name, own in pairing.names.items()
            if name in old and own in new
        }
        moved = [
            name for name, (was, now) in pairs.items() if not math.isclose(was, now, rel_tol=_RATE_ROUNDING)
        ]
        if moved:
            number = sum(earlier == optimizer for earlier, _ in before[: index + 1])
            was, now = pairs[moved[0]]
            whose = "" if len(moved) == len(pairs) else f" of {some(moved)}"
            yield change(
                "update", f"In step {number} the learning rate{whose} is {now:.4g}, and was {was:.4g}."
            )
            return


def compare_schedules(
    before: Sequence[Sequence[float]], after: Sequence[Sequence[float]]
) -> Iterator[Verdict]:
    """Each optimizer's highest rate in every step of the job, as it was played without training."""
    for old, new in zip(before, after, strict=True):
        # A loop is played from amid its first step, which it may count twice.
        if abs(len(old) - len(new)) > 1:
            yield change("update", f"The job takes {len(new):,} steps, and took {len(old):,}.")
            return
        reasons = [_other_rate(old, new), _other_rate(old[1:], new), _other_rate(old, new[1:])]
        if all(reasons):
            yield change("update", reasons[0])
            return


def _other_rate(old: Sequence[float], new: Sequence[float]) -> str:
    nothing = _RATE_ROUNDING * max(old, default=0.0)
    for number, (was, now) in enumerate(zip(old, new, strict=False), 1):
        if not math.isclose(was, now, rel_tol=_RATE_ROUNDING, abs_tol=nothing):
            return f"In step {number:,} the learning rate is {now:.4g}, and was {was:.4g}."
    return ""


def compare_updates(steps: Sequence[Sides]) -> Iterator[Verdict]:
    """For steps with the same gradients, options and rates."""
    for index, sides in enumerate(steps):
        where = f"In step {sides.after.number}"
        got = compare_gradients(sides, clipped=True)
        if got and got.excess > 1:
            yield _handed_on_otherwise(sides, got)
            return
        if sides.trained and (lost := _lost_to_rounding(sides)):
            yield change("update", f"{where} {lost}")
            return
        history = [
            earlier
            for earlier in steps[: index + 1]
            if earlier.after.step.optimizer == sides.after.step.optimizer
        ]
        wrong = {name: error for name, error in _excesses(history) if error}
        if wrong:
            worst = max(wrong, key=wrong.__getitem__)
            kinds = [step.step.kind.rpartition(".")[2] for step in (sides.before, sides.after)]
            reason = f"{where} the same gradient moves {worst} differently, by {percent(wrong[worst])}."
            if kinds[0] != kinds[1]:
                reason += f" The optimizer is {kinds[1]}, and was {kinds[0]}."
            yield change("update", reason)
            return


def _handed_on_otherwise(sides: Sides, got: Comparison) -> Verdict:
    reason = (
        f"In step {sides.after.number} the backward passes give the same gradient, and the optimizer gets "
        f"one that differs by {percent(got.error)}."
    )
    if fault := sides.after.fault:
        found = change("gradient", f"{reason} {fault.reason}", got.verdict())
        return replace(found, place=fault.place, fix=fault.fix or found.fix)
    if fault := sides.before.fault:
        return change("gradient", f"{reason} The earlier side was wrong: {fault.reason}", got.verdict())
    return change("update", f"{reason} It is clipped or reduced in another way.", got.verdict())


def _lost_to_rounding(sides: Sides) -> str:
    """Mixed precision keeps fp32 weights. Where one side does not, small updates may change nothing."""
    dtypes, shares = [], []
    for step, names in ((sides.before, list(sides.trained)), (sides.after, list(sides.trained.values()))):
        dtypes.append({str(step.step.after[name].sample.dtype).removeprefix("torch.") for name in names})
        shares.append(float((torch.cat([_update(step, name) for name in names]) != 0).double().mean()))
    if dtypes[0] == dtypes[1] or abs(shares[0] - shares[1]) < _LOST:
        return ""
    old, new = (" and ".join(sorted(own)) for own in dtypes)
    return (
        f"{percent(shares[1])} of the weights move, and {percent(shares[0])} did. The optimizer holds them "
        f"in {new}, and held them in {old}, and 16 bits round a small update away."
    )


def update_error(sides: Sides) -> float | None:
    """How far the two updates are apart, relative to the lead's. None if that is zero."""
    gaps, sizes = [], []
    for name, own_name in sides.trained.items():
        old = _update(sides.before, name)
        gaps.append(float((_update(sides.after, own_name) - old).norm()))
        sizes.append(float(old.norm()))
    return math.hypot(*gaps) / math.hypot(*sizes) if any(sizes) else None


def _excesses(history: Sequence[Sides]) -> Iterator[tuple[str, float]]:
    """Of the last step: each parameter's relative error, or 0 where rounding explains it."""
    sides = history[-1]
    for name, own_name in sides.trained.items():
        weights = sides.before.step.before[name].sample, sides.after.step.before[own_name].sample
        steady = _is_close(*weights)
        for earlier in history:
            if name in earlier.trained:
                old_got, new_got = earlier.before.step.gradient[name], earlier.after.step.gradient[own_name]
                steady &= _is_close(old_got.sample, new_got.sample)
        old, new, jittered = (
            _update(step, key)[steady]
            for step, key in ((sides.before, name), (sides.after, own_name), (sides.jittered, own_name))
        )
        rounding = (
            max(torch.finfo(weight.dtype).eps for weight in weights) * weights[0].double()[steady].norm()
        )
        size, gap = float(torch.maximum(old.norm(), new.norm())), float((new - old).norm())
        allowed = MARGIN * max(_CLOSE * size, float((jittered - new).norm())) + 2 * float(rounding)
        yield own_name, gap / size if gap > allowed else 0.0


def _is_close(one: Tensor, other: Tensor) -> Tensor:
    return torch.isclose(one.double(), other.double(), rtol=_CLOSE, atol=0)


def _update(step: TracedStep, name: str) -> Tensor:
    return step.step.after[name].sample.double() - step.step.before[name].sample.double()
