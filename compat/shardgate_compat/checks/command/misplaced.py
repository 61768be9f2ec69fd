"""For a wrong gradient in a script's own loop: which of its lines is at fault, and what to do there."""

from __future__ import annotations

from dataclasses import replace

import torch

from shardgate_compat.command.recording import Window
from shardgate_compat.observe.events import Backward, Cleared
from shardgate_compat.protocol.verdict import Verdict


def with_advice(verdict: Verdict, window: Window, passes: list[Backward], *, still_scaled: bool) -> Verdict:
    """`passes` are those of `window` that should have counted."""
    backward = passes[-1].place
    first = next((index for index, event in enumerate(window.events) if event is passes[0]), 0)
    cleared = [event.place for event in window.events[first:] if isinstance(event, Cleared)]
    if still_scaled:
        place, fix = window.step.place, "Call scaler.step(optimizer) in the place of optimizer.step()."
    elif verdict.cause == "no-update":
        verdict = replace(
            verdict, cause="cleared", reason="The gradient is cleared before the optimizer gets it."
        )
        place, fix = (*cleared, window.step.place)[0], "Call zero_grad after step, and not before it."
    elif verdict.cause == "stale":
        place, fix = window.step.place, "Call optimizer.zero_grad() after each step."
    elif verdict.cause == "missing-micro-batch" and cleared:
        place, fix = cleared[0], "Call zero_grad once a step, and not for every micro-batch."
    elif verdict.cause == "missing-rank":
        verdict = replace(verdict, reason=f"{verdict.reason} The gradients are not reduced over the ranks.")
        place = backward
        fix = (
            "Call the wrapped model, not its .module, and run a step's last backward pass outside no_sync()."
        )
    elif verdict.cause == "weights" and (late := _unreduced(verdict)):
        place = backward
        verdict = replace(verdict, reason=f"From micro-batch {late} on, nothing is reduced over the ranks.")
        fix = "Leave no_sync(), or set require_backward_grad_sync, before the step's last forward pass."
    else:
        return replace(verdict, place=backward)
    return replace(verdict, place=place, fix=fix)


def _unreduced(verdict: Verdict) -> int:
    """The micro-batch from which only one rank's gradients count, or 0."""
    weights = torch.tensor(verdict.weights).abs()
    ranks = (weights > 0.05 * weights.max()).sum(0).tolist()
    reduced = ranks.count(len(weights))
    return reduced + 1 if reduced < len(ranks) and set(ranks[reduced:]) == {1} else 0
