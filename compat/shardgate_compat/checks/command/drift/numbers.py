"""The stages forward, loss and gradient.

The gradient decides whether anything changed, since releases differ in harmless ways in what a layer returns.
The layers and the loss then say where the change begins.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardgate_compat.checks.command.drift.findings import change
from shardgate_compat.checks.command.drift.start import Pairing
from shardgate_compat.checks.command.drift.trace import TracedStep
from shardgate_compat.oracle.layout import Layout
from shardgate_compat.oracle.tolerance import MARGIN, Comparison
from shardgate_compat.protocol.verdict import TensorError, Verdict, percent, some

#: Stands for the parameters that have no partner, of which only the norm can be compared.
_UNPAIRED = "(the fused or split parameters)"


@dataclass(frozen=True, kw_only=True)
class Sides:
    """One step."""

    before: TracedStep
    after: TracedStep
    #: `after` again, from weights that were moved by one rounding. `after` itself if that was not run.
    jittered: TracedStep
    pairing: Pairing

    @property
    def eps(self) -> float:
        return max(self.before.eps, self.after.eps)

    @property
    def trained(self) -> dict[str, str]:
        """The pairs of names that both sides train."""
        pairs = self.pairing.names.items()
        return {old: new for old, new in pairs if old in self.before.gradient and new in self.after.gradient}


def compare_gradients(sides: Sides, *, clipped: bool) -> Comparison | None:
    """With the lead's as the truth. None if both are zero."""
    old = _gradient(sides.before, list(sides.trained), sides.pairing.only_before, clipped)
    new, jittered = (
        _gradient(step, list(sides.trained.values()), sides.pairing.only_after, clipped)
        for step in (sides.after, sides.jittered)
    )
    layout = Layout.like(new)
    truth = torch.cat([part.flatten().double() for part in old.values()])
    observed = layout.flatten(new)
    rounding = layout.flatten(jittered) - observed
    if not truth.any():
        # No error can be taken relative to zeros, so the sides change places.
        truth, observed = observed, truth
    if not truth.any():
        return None
    return Comparison.of(layout, observed, truth, truth + rounding, sides.eps / 2)


def _gradient(step: TracedStep, paired: list[str], unpaired: list[str], clipped: bool) -> dict[str, Tensor]:
    got = step.step.gradient
    parts = {name: got[name].sketch if clipped else step.gradient[name] for name in paired}
    norms = []
    for name in unpaired:
        if name not in got or not got[name].sketch.any():
            continue
        unclip = 1.0 if clipped else float(step.gradient[name].norm() / got[name].sketch.norm())
        norms.append(got[name].norms[2] * unclip)
    return parts | {_UNPAIRED: torch.tensor([math.hypot(*norms)], dtype=torch.float64)}


def locate(sides: Sides, gradient: Comparison) -> Verdict:
    """For a step whose gradient has changed."""
    figures, where = gradient.verdict(), f"In step {sides.after.number}"
    if gradient.scale > 0 and gradient.is_multiple:
        how = f"is {gradient.scale:.4g} times what it was"
    else:
        wrong = [tensor.name for tensor in figures.tensors if tensor.error > tensor.tolerance]
        how = f"differs by {percent(gradient.error)}" + (f", most in {some(wrong[:1])}" if wrong else "")
    old, new = sides.before.loss, sides.after.loss
    allowed = MARGIN * max(abs(sides.jittered.loss - new), sides.eps * abs(old))
    stages = [
        TensorError(name or "the model", error, most, "forward") for name, error, most in _layer_errors(sides)
    ]
    stages.append(TensorError("loss", abs(new - old) / abs(old or 1), allowed / abs(old or 1), "loss"))
    stages += (replace(tensor, stage="gradient") for tensor in figures.tensors)
    figures = replace(figures, tensors=tuple(stages))
    if moved := _first_moved_layer(sides):
        name, error = moved
        layer = f"the layer {name}" if name else "the model"
        reason = f"{where} the first output that moved is that of {layer}, by {percent(error)}."
        return change("forward", f"{reason} The gradient {how}.", figures)
    if abs(new - old) > allowed:
        same = " on the same outputs" if any(_layer_errors(sides)) else ""
        reason = f"{where} the loss is {new:.6g}, and was {old:.6g}{same}. The gradient {how}."
        return change("loss", reason, figures)
    return change("gradient", f"{where} the loss is the same, and the gradient {how}.", figures)


def with_effect(found: Verdict, sides: Sides, update_error: float | None) -> Verdict:
    """Whether clipping or the optimizer hides it in this step."""
    clipped = compare_gradients(sides, clipped=True)
    if clipped and clipped.excess <= 1:
        effect = "Clipping hides it in this step. It shows in steps whose gradient is below the limit."
    elif update_error is None:
        return found
    elif found.error and update_error < found.error / MARGIN:
        effect = f"The optimizer hides most of it: its update differs by {percent(update_error)}."
    else:
        effect = (
            f"{found.effect} The optimizer does not hide it: its update differs by {percent(update_error)}."
        )
    return replace(found, effect=effect)


def _first_moved_layer(sides: Sides) -> tuple[str, float] | None:
    errors = list(_layer_errors(sides))
    if not errors or errors[-1][1] <= errors[-1][2]:
        return None
    return next((name, error) for name, error, allowed in errors if error > allowed)


def _layer_errors(sides: Sides) -> Iterator[tuple[str, float, float]]:
    """Each layer that both sides have, with its relative error and what rounding explains."""
    before, after, jittered = (step.forward for step in (sides.before, sides.after, sides.jittered))
    if not (before and after and jittered) or sides.before.split != sides.after.split:
        return
    for name, (shape, new) in after.layers.items():
        (old_shape, old), (other_shape, other) = (
            side.layers.get(name, ((), new)) for side in (before, jittered)
        )
        if shape == old_shape == other_shape and old.isfinite().all() and (size := float(old.norm())):
            noise = max(float((other - new).norm()) / size, sides.eps)
            yield name, float((new - old).norm()) / size, MARGIN * noise
