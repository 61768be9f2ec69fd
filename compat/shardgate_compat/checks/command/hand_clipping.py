"""Judges clipping that a script does by its own code, from what it did to the gradient in each step.

Clipping leaves every gradient that it changes with one and the same size, the limit, and none with more.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from shardgate_compat.checks.command.reduction import EDITED, StepComparison, joined
from shardgate_compat.checks.command.verdicts import fault
from shardgate_compat.observe.sketches import Summaries
from shardgate_compat.protocol.verdict import Verdict

#: A limit may have been applied in 16 bits.
_ALIKE = 0.02


def _norms(gradient: Summaries, order: float) -> dict[str, float]:
    return {name: summary.norms[order] for name, summary in gradient.items()}


#: What may be limited: a norm of the whole, each element, or the norm of each tensor.
_SIZES: tuple[Callable[[Summaries], float], ...] = (
    lambda gradient: joined(_norms(gradient, 2)),
    lambda gradient: joined(_norms(gradient, 1), 1),
    lambda gradient: max(_norms(gradient, math.inf).values()),
    lambda gradient: max(_norms(gradient, 2).values()),
)


def by_hand(comparisons: list[StepComparison]) -> Iterator[Verdict]:
    """Nothing for an optimizer whose gradient the script leaves alone, or only multiplies by a constant."""
    for optimizer in dict.fromkeys(comparison.step.optimizer for comparison in comparisons):
        steps = [comparison for comparison in comparisons if comparison.step.optimizer == optimizer]
        edits = [comparison.edit for comparison in steps]
        is_constant = all(edit and math.isclose(edit, edits[0] or 0, rel_tol=1e-3) for edit in edits)
        if not is_constant:
            yield _judge(steps)


def _judge(steps: list[StepComparison]) -> Verdict:
    edited = [comparison for comparison in steps if comparison.edit != 1]
    for size_of in _SIZES:
        limit = size_of(edited[0].step.gradient)
        at_limit = all(
            math.isclose(size_of(comparison.step.gradient), limit, rel_tol=_ALIKE) for comparison in edited
        )
        if at_limit and len(edited) > 1 and (grown := next(filter(_grew, edited), None)):
            reason = (
                f"The script's own clipping also scales small gradients up to its limit of {limit:.3g}: "
                f"one grew {grown.edit:.3g} times."
            )
            fix = "Clamp the factor to at most 1, or use torch.nn.utils.clip_grad_norm_."
            return fault(reason, "scaled-up", fix, grown.step.place, grown.edit)
        if at_limit and all(
            size_of(comparison.step.gradient) <= limit * (1 + _ALIKE) for comparison in steps
        ):
            return Verdict("pass", notes=(f"The script clips by its own code, to a limit of {limit:.3g}.",))
    reason = (
        f"{EDITED} It is not clipping to a fixed limit. If it should be, use torch.nn.utils.clip_grad_norm_. "
        "Otherwise pass --accept clipping:unchecked."
    )
    return Verdict("unchecked", reason, "by-hand", place=edited[0].step.place)


def _grew(comparison: StepComparison) -> bool:
    """A script that also reduces the gradient by itself may sum it over the ranks."""
    if comparison.edit is None:
        return False
    run = comparison.circumstances
    was_reduced = math.isclose(comparison.step.factor * run.loss_scale, comparison.edit, rel_tol=_ALIKE)
    return comparison.edit > (1 if was_reduced else run.world) * (1 + _ALIKE)
