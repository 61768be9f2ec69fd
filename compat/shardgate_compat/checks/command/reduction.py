"""Adds up in float64 what every backward pass on every rank gave, and compares what the optimizer got.

This needs no knowledge of the loss or the loop.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardgate_compat.command.recording import Recording, Window
from shardgate_compat.observe.events import Backward, Cleared, Clipped, Model, Step
from shardgate_compat.oracle.diagnosis import judge_gradient
from shardgate_compat.oracle.expectation import Arithmetic, Expectation
from shardgate_compat.oracle.layout import Layout
from shardgate_compat.oracle.locate import Circumstances
from shardgate_compat.oracle.tolerance import Comparison
from shardgate_compat.protocol.verdict import Verdict

_PASS = Verdict("pass")
EDITED = "The script changes the gradient between the last backward pass and the step, in a way of its own."


@dataclass(frozen=True)
class Reading:
    """One step. `expected` weighs the passes as the script does: by a mean over ranks, and any factor."""

    windows: tuple[Window, ...]
    passes: tuple[list[Backward], ...]
    expected: Expectation
    circumstances: Circumstances
    #: None if the true gradient is zero or not finite.
    seen: Comparison | None = None
    verdict: Verdict = _PASS

    @property
    def step(self) -> Step:
        return self.windows[0].step

    @property
    def clips(self) -> list[Clipped]:
        held = self.step.options.keys()
        return [each for each in self.windows[0].of(Clipped) if not each.names or held & set(each.names)]


def read_steps(run: Recording) -> list[Reading]:
    """Of the steps that were recorded whole."""
    readings: list[Reading] = []
    for windows in run.steps:
        passes = tuple(window.passes for window in windows)
        whole = all(each.gradient is not None for rank in passes for each in rank)
        if windows[0].step.gradient and all(passes) and whole:
            earlier = [each.seen for each in readings if each.step.optimizer == windows[0].step.optimizer]
            readings.append(_read(run, windows, passes, earlier[-1] if earlier else None))
    return readings


def _read(
    run: Recording,
    windows: tuple[Window, ...],
    passes: tuple[list[Backward], ...],
    previous: Comparison | None,
) -> Reading:
    reading = judge_step(_expect(run, windows, passes), previous)
    # A pass from another line may be cleared on purpose, as the generator's is from a discriminator.
    for cleared in reversed(range(1, len(passes[0]))):
        places = [each.place for each in passes[0]]
        if reading.verdict.status == "fault" and not set(places[:cleared]) & set(places[cleared:]):
            fewer = judge_step(_expect(run, windows, tuple(rank[cleared:] for rank in passes)), previous)
            reading = fewer if fewer.verdict.status == "pass" else reading
    return reading


def _expect(run: Recording, windows: tuple[Window, ...], passes: tuple[list[Backward], ...]) -> Reading:
    got = windows[0].step.gradient or {}
    layout = Layout(tuple(got), tuple(each.shape for each in got.values()))
    world, accumulate = len(passes), max(map(len, passes))
    parts = torch.zeros(world, accumulate, sum(layout.sizes), dtype=torch.float64)
    dtypes = {each.dtype for each in got.values()} | {
        dtype for model in run.of(Model) for dtype in model.sums
    }
    for rank, own in enumerate(passes):
        for index, each in enumerate(own):
            gradient = each.gradient or {}
            parts[rank, index] = layout.flatten({name: gradient.get(name) for name in got}) / each.scale
            dtypes |= {tensor.dtype for tensor in gradient.values()}
    # Each parameter of a pipeline is averaged over only those ranks that hold its stage.
    parts *= math.prod(len(each.ranks) for each in run.dimensions if each.kind == "pipeline")
    scale, rows = passes[0][-1].scale, parts.flatten(0, 1)
    weights = torch.full((world, accumulate), 1 / world, dtype=torch.float64)
    arithmetic = Arithmetic(torch.float32, sums=tuple(dtypes), loss_scale=scale)
    circumstances = Circumstances(world, accumulate, scale, run.model.stage)
    return Reading(windows, passes, Expectation(layout, rows, rows, weights, arithmetic), circumstances)


def judge_step(reading: Reading, previous: Comparison | None) -> Reading:
    expected, step, run = reading.expected, reading.step, reading.circumstances
    if not expected.gradient.any() or not expected.gradient.isfinite().all():
        return reading
    seen = expected.compare(unclipped(reading), step.engine_clip or 0.0)
    if seen.excess <= 1:
        return replace(reading, seen=seen, verdict=seen.verdict())
    is_multiple = seen.scale > 0 and seen.fits(seen.scale * seen.truth)
    still_scaled = run.loss_scale > 1 and math.isclose(seen.scale, run.loss_scale, rel_tol=0.01)
    # A script may sum over the ranks, or divide by its own count. Whether it should is the split's question.
    by_choice = step.unedited is not None or math.isclose(seen.scale, run.world, rel_tol=0.01)
    if is_multiple and by_choice and not still_scaled and step.engine_clip is None:
        scaled = replace(expected, weights=expected.weights * seen.scale)
        fitted = scaled.compare(seen.observed)
        if _is_count(seen, run.world):
            return replace(reading, expected=scaled, seen=fitted, verdict=fitted.verdict())
        # Any other factor is clipping of the script's own, which must not hide the gradient's size.
        return replace(reading, seen=fitted, verdict=replace(fitted.verdict(), notes=(EDITED,)))
    if step.unedited is not None and seen.observed.any() and not still_scaled:
        before = expected.compare(expected.layout.flatten(step.unedited) / run.loss_scale)
        if before.excess <= 1:
            notes = () if reading.clips else (EDITED,)
            return replace(reading, seen=before, verdict=replace(before.verdict(), notes=notes))
    verdict = judge_gradient(run, expected, seen, previous)
    return replace(reading, seen=seen, verdict=_with_advice(reading, verdict, still_scaled))


def _is_count(seen: Comparison, world: int) -> bool:
    count = world / seen.scale
    return count > 0.5 and math.isclose(count, round(count), rel_tol=2 * seen.noise.scale)


def unclipped(reading: Reading) -> Tensor:
    """What the optimizer got, with the script's calls to clip undone. They have a check of their own."""
    layout = reading.expected.layout
    flat = layout.flatten(reading.step.gradient or {})
    got, true = layout.split(flat), layout.split(reading.expected.gradient)
    left = set(got)
    for clips in map(clips_in_time, reading.windows):
        for clip, name in [(each, name) for each in clips for name in left.intersection(each.names)]:
            if clip.norm is None:
                got[name].copy_(torch.where(got[name].abs() >= clip.limit * 0.99, true[name], got[name]))
            elif clip.norm > clip.limit:
                got[name].mul_((clip.norm + 1e-6) / clip.limit)
        left -= {name for clip in clips for name in clip.names}
    return flat


def clips_in_time(window: Window) -> list[Clipped]:
    """Those after the step's last backward pass."""
    last = max(index for index, event in enumerate(window.events) if event is window.passes[-1])
    return [event for event in window.events[last:] if isinstance(event, Clipped)]


def _unreduced(verdict: Verdict) -> int:
    """The micro-batch from which only one rank's gradients count, or 0."""
    weights = torch.tensor(verdict.weights).abs()
    ranks = (weights > 0.05 * weights.max()).sum(0).tolist()
    reduced = ranks.count(len(weights))
    return reduced + 1 if reduced < len(ranks) and set(ranks[reduced:]) == {1} else 0


def _with_advice(reading: Reading, verdict: Verdict, still_scaled: bool) -> Verdict:
    window, backward = reading.windows[0], reading.passes[0][-1].place
    first = next((index for index, event in enumerate(window.events) if event is reading.passes[0][0]), 0)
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
