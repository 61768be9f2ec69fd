"""Adds up in float64 what every backward pass on every rank gave, and compares what the optimizer got.

This needs no knowledge of the loss or the loop. It is linear, so it works on the sketches of large tensors.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import takewhile

import torch
from torch import Tensor

from shardgate_compat.checks.command.misplaced import with_advice
from shardgate_compat.command.recording import Events, Recording, Window
from shardgate_compat.observe.events import Backward, Clipped, Step
from shardgate_compat.observe.sketches import Summaries, sketches
from shardgate_compat.observe.steps import RECORDED
from shardgate_compat.oracle.diagnosis import judge_gradient
from shardgate_compat.oracle.expectation import Arithmetic, Expectation
from shardgate_compat.oracle.layout import Layout
from shardgate_compat.oracle.locate import Circumstances
from shardgate_compat.oracle.tolerance import Comparison
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent

_PASS = Verdict("pass")
EDITED = "The script changes the gradient between the last backward pass and the step, in a way of its own."
LOCAL = Verdict(
    "pass",
    "Each rank steps on its own gradient, and the ranks' weights are averaged now and then, as in local SGD.",
    "local-sgd",
    impact="design",
    fix="Nothing, if that is meant.",
)
_ASSEMBLED = Verdict(
    "unchecked",
    "The script clears the gradient between backward passes, and then puts one together by a rule of its "
    "own, as gradient surgery does. If that is meant, pass --accept gradients:unchecked.",
    "assembled",
)
#: torch's hooks that send less than the gradient, on purpose.
_LOSSY = ("powerSGD_hook", "quantization_pertensor_hook", "quantization_perchannel_hook")
#: Below this, the squares in a norm underflow in fp32. A toy job that has converged gets there.
_LEAST_NORM = 1e-15
#: The distance between fp16's smallest numbers.
_FP16_STEP = 2.0**-24
Passes = tuple[list[Backward], ...]


@dataclass(frozen=True, kw_only=True)
class StepComparison:
    """One step. `expected` weighs the passes as the script does: by a mean over ranks, and any factor."""

    windows: tuple[Window, ...]
    passes: Passes
    expected: Expectation
    circumstances: Circumstances
    #: None if the true gradient is zero or not finite.
    seen: Comparison | None = None
    verdict: Verdict = _PASS
    #: What the script's own code multiplied the gradient by, other than a count. None for any other edit.
    edit: float | None = 1.0

    @property
    def step(self) -> Step:
        return self.windows[0].step

    @property
    def eps(self) -> float:
        return self.passes[0][0].eps

    @property
    def all_passes(self) -> list[Backward]:
        """Rank 0's, then rank 1's."""
        return [backward for own in self.passes for backward in own]

    @property
    def clips(self) -> list[Clipped]:
        """Not those of a gradient that was then thrown away."""
        window, held = self.windows[0], self.step.options.keys()
        start = 0
        if any(later is self.passes[0][0] for later in window.passes[1:]):
            start = position(self.passes[0][0], window.events)
        clips = Events(window.events[start:]).of(Clipped)
        return [clip for clip in clips if not clip.names or held & set(clip.names)]

    def norms(self, flat: Tensor, order: float = 2) -> dict[str, float]:
        """Of each tensor. A sketch must be a multiple of the recorded one, whose norm is known."""
        recorded = self.step.gradient
        if self.step.unedited and (self.edit is None or _clips_by_value(self)):
            recorded = self.step.unedited
        norms = {}
        for name, part in self.expected.layout.split(flat).items():
            summary = recorded[name]
            if summary.is_whole or not summary.sketch.any():
                norms[name] = float(part.norm(order)) if part.numel() else 0.0
            else:
                norms[name] = summary.norms[order] * float(part.norm() / summary.sketch.norm())
        return norms


def position(item: object, items: Iterable[object]) -> int:
    """Like `list.index`, but by identity: records that hold tensors cannot be compared with ==."""
    return [other is item for other in items].index(True)


def joined(norms: dict[str, float], order: float = 2) -> float:
    """The norm of several tensors together."""
    return float(torch.tensor(list(norms.values()), dtype=torch.float64).norm(order))


def read_steps(run: Recording, *, is_local: bool = False) -> list[StepComparison]:
    """Of the steps in which every rank had a backward pass. `is_local` lets a rank step on its own."""
    comparisons: list[StepComparison] = []
    latest: dict[int, StepComparison] = {}
    for windows in run.steps:
        step = windows[0].step
        if not step.gradient or not all(window.passes for window in windows):
            continue
        try:
            latest[step.optimizer] = _read(run, windows, latest.get(step.optimizer), is_local=is_local)
        except Unchecked:
            # Once training has converged, what is left of a gradient may be mostly rounding.
            if len(comparisons) < RECORDED:
                raise
        else:
            comparisons.append(latest[step.optimizer])
    return comparisons


def _read(
    run: Recording, windows: tuple[Window, ...], earlier: StepComparison | None, *, is_local: bool
) -> StepComparison:
    """A step that is not the plain mean of its passes may follow a method of its own."""
    passes = tuple(window.passes for window in windows)
    previous = earlier.seen if earlier else None
    comparison = judge_step(_expect(run, windows, passes), previous)
    # A script may give up a step whose gradient is not finite.
    is_spoiled = not comparison.expected.gradient.isfinite().all()
    if comparison.verdict.status != "fault" and not is_spoiled:
        return comparison
    for count in range(1, len(passes[0])):
        is_meant = is_spoiled or _may_be_cleared(passes[0][:count], passes[0][count:], earlier)
        if not is_meant and comparison.step.unedited is None:
            continue  # Only an edited gradient can be one that the script has put together.
        fewer = judge_step(_expect(run, windows, tuple(own[count:] for own in passes)), previous)
        if fewer.verdict.status != "pass" or (is_spoiled and fewer.seen is None):
            continue
        if is_meant:
            return fewer
        if fewer.edit is None:
            return replace(fewer, verdict=_ASSEMBLED)
    if is_spoiled:
        return comparison
    if is_local:
        alone = judge_step(_expect(run, windows[:1], passes[:1]), previous)
        return replace(alone, verdict=LOCAL) if alone.verdict.status == "pass" else alone
    return _compressed(run, comparison) or _clipped_apart(comparison) or comparison


def _may_be_cleared(first: list[Backward], rest: list[Backward], earlier: StepComparison | None) -> bool:
    """Whether a script may mean to drop the `first` of a step's passes."""
    # A generator's pass reaches the discriminator too.
    if not {backward.place for backward in first} & {backward.place for backward in rest}:
        return True
    # Sharpness-aware minimisation runs the same samples again, at other weights.
    if [backward.inputs for backward in first] == [backward.inputs for backward in rest]:
        return first[0].loss != rest[0].loss
    # An epoch's last batches may be left over. That is for last-window to say.
    if first[-1].batch and rest[0].batch and first[-1].batch[0] != rest[0].batch[0]:
        return True
    # A step may be given up, as after a spike of the loss. A whole one then follows, like the one before.
    if earlier is None or earlier.verdict is _ASSEMBLED:
        return False
    return [backward.place for backward in rest] == [backward.place for backward in earlier.passes[0]]


def _compressed(run: Recording, comparison: StepComparison) -> StepComparison | None:
    seen, hook = comparison.seen, run.model.hook
    if seen is None or not hook.endswith(_LOSSY) or comparison.verdict.weights or not seen.observed.any():
        return None
    wrong = (seen.tensor_excess(seen.truth) > 1).tolist()
    vectors = [len(summary.shape) <= 1 for summary in comparison.step.gradient.values()]
    if hook == "powerSGD_hook" and any(map(all, zip(wrong, vectors, strict=True))):
        return None  # It sends vectors as they are.
    reason = f"DDP's {hook} compresses the gradient, which is then {percent(seen.error)} from the true one."
    warning = Verdict("pass", reason, "compressed", seen.error, impact="design", fix=LOCAL.fix)
    return replace(comparison, verdict=warning)


def _clipped_apart(comparison: StepComparison) -> StepComparison | None:
    """Each rank may have clipped its own gradient before they were reduced. That is for clipping to say."""
    factors = []
    for window in comparison.windows:
        clips = [clip for clip in clips_in_time(window) if clip.norm is not None]
        factors.append(math.prod(min(1.0, clip.limit / ((clip.norm or 0) + 1e-6)) for clip in clips))
    if len(set(factors)) == 1 or comparison.circumstances.stage:
        return None
    expected = comparison.expected
    by_rank = torch.tensor(factors, dtype=torch.float64)[:, None]
    clipped = replace(expected, weights=expected.weights * by_rank)
    seen = clipped.compare(_flat(comparison, comparison.step.gradient))
    return replace(comparison, verdict=_PASS) if seen.fits(seen.truth) else None


def _expect(run: Recording, windows: tuple[Window, ...], passes: Passes) -> StepComparison:
    got = windows[0].step.gradient
    layout = Layout.like(sketches(got))
    world, accumulate = len(passes), max(map(len, passes))
    parts = torch.zeros(world, accumulate, sum(layout.sizes), dtype=torch.float64)
    dtypes = {summary.sample.dtype for summary in got.values()}
    dtypes |= {dtype for model in run.ranks[0].models for dtype in model.sums}
    for rank, own in enumerate(passes):
        for index, backward in enumerate(own):
            gradient = layout.flatten({name: backward.gradient.get(name) for name in got})
            parts[rank, index] = gradient / backward.scale
            dtypes |= backward.gradient_dtypes
    # Each parameter of a pipeline is averaged over only those ranks that hold its stage.
    parts *= math.prod(len(along.ranks) for along in run.dimensions if along.kind == "pipeline")
    scale, rows = passes[0][-1].scale, parts.flatten(0, 1)
    weights = torch.full((world, accumulate), 1 / world, dtype=torch.float64)
    arithmetic = Arithmetic(torch.float32, sums=tuple(dtypes), loss_scale=scale)
    sketched = frozenset(name for name, summary in got.items() if not summary.is_whole)
    if sketched and torch.float16 in dtypes and (norm := float(rows.mean(0).norm())) > 0:
        # fp16 loses the last bits of small elements, which a sketch of many of them does not show.
        elements = sum(math.prod(summary.shape) for summary in got.values())
        arithmetic = replace(arithmetic, product_eps=_FP16_STEP * math.sqrt(elements) / (norm * scale))
    return StepComparison(
        windows=windows,
        passes=passes,
        expected=Expectation(layout, rows, rows, weights, arithmetic),
        circumstances=Circumstances(world, accumulate, scale, run.model.stage, condensed=sketched),
    )


def judge_step(comparison: StepComparison, previous: Comparison | None) -> StepComparison:
    expected, step, run = comparison.expected, comparison.step, comparison.circumstances
    if not _LEAST_NORM < expected.gradient.norm() < math.inf:
        return comparison
    # The engine's limit, in the units of the sketches.
    norm = joined(comparison.norms(expected.gradient))
    limit = (step.engine_clip or 0.0) * float(expected.gradient.norm()) / norm
    seen = expected.compare(unclipped(comparison), limit)
    if seen.excess <= 1:
        return replace(comparison, seen=seen, verdict=seen.verdict())
    is_multiple = seen.scale > 0 and seen.is_multiple
    still_scaled = run.loss_scale > 1 and math.isclose(seen.scale, run.loss_scale, rel_tol=0.01)
    # A script may sum over the ranks, or divide by its own count. Whether it should is the split's question.
    by_choice = step.unedited is not None or math.isclose(seen.scale, run.world, rel_tol=0.01)
    if is_multiple and by_choice and not still_scaled and step.engine_clip is None:
        scaled = replace(expected, weights=expected.weights * seen.scale)
        fitted = scaled.compare(seen.observed)
        if _is_count(seen, run.world):
            return replace(comparison, expected=scaled, seen=fitted, verdict=fitted.verdict())
        # Any other factor is clipping of the script's own, which must not hide the gradient's size.
        return replace(comparison, seen=fitted, verdict=fitted.verdict(), edit=seen.scale)
    if step.unedited is not None and seen.observed.any() and not still_scaled:
        before = expected.compare(_flat(comparison, step.unedited) / run.loss_scale)
        if before.excess <= 1:
            return replace(comparison, seen=before, verdict=before.verdict(), edit=None)
    if previous and previous.layout != seen.layout:
        previous = None
    verdict = judge_gradient(run, expected, seen, previous)
    verdict = with_advice(verdict, comparison.windows[0], comparison.passes[0], still_scaled=still_scaled)
    return replace(comparison, seen=seen, verdict=verdict)


def _is_count(seen: Comparison, world: int) -> bool:
    count = world / seen.scale
    return count > 0.5 and math.isclose(count, round(count), rel_tol=2 * seen.noise.scale)


def _flat(comparison: StepComparison, summaries: Summaries) -> Tensor:
    return comparison.expected.layout.flatten(sketches(summaries))


def _clips_by_value(comparison: StepComparison) -> bool:
    return any(clip.norm is None for clip in clips_in_time(comparison.windows[0]))


def unclipped(comparison: StepComparison) -> Tensor:
    """What the optimizer got, with the script's calls to clip undone. They have a check of their own."""
    flat = _flat(comparison, comparison.step.gradient)
    if _clips_by_value(comparison) and comparison.step.unedited and flat.any():
        flat = _flat(comparison, comparison.step.unedited)  # That is what went into the call.
    got = comparison.expected.layout.split(flat)
    left = set(got)
    for window in comparison.windows:
        clips = list(takewhile(lambda clip: clip.norm is not None, clips_in_time(window)))
        for clip in clips:
            if clip.norm and clip.norm > clip.limit:
                for name in left.intersection(clip.names):
                    got[name].mul_((clip.norm + 1e-6) / clip.limit)
        left -= {name for clip in clips for name in clip.names}
    return flat


def clips_in_time(window: Window) -> list[Clipped]:
    """Those after the step's last backward pass."""
    last = max(index for index, event in enumerate(window.events) if event is window.passes[-1])
    return [event for event in window.events[last:] if isinstance(event, Clipped)]
