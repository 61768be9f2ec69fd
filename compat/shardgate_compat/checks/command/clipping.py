"""The whole, unscaled gradient is clipped once a step, by its norm over all ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from shardgate_compat.checks.command.case import Case, NotApplicable
from shardgate_compat.checks.command.hand_clipping import by_hand
from shardgate_compat.checks.command.reduction import StepComparison, clips_in_time, joined, position
from shardgate_compat.checks.command.verdicts import fault, warning
from shardgate_compat.observe.events import Backward, Clipped, Step
from shardgate_compat.observe.sketches import ORDERS
from shardgate_compat.oracle.tolerance import MARGIN
from shardgate_compat.protocol.verdict import Verdict, some

#: How many sums a CPU keeps side by side, and the largest share of a norm that is put down to summing.
_LANES, _MOST_DROPPED = 16, 2e-3
#: A call with such a limit is only there to return the norm.
_ONLY_MEASURES = 1e6


def check(case: Case) -> Iterator[Verdict]:
    misplaced = [verdict for comparison in case.comparisons if (verdict := _misplaced(comparison))]
    yield from misplaced
    by_shard = [verdict for comparison in case.comparisons if (verdict := _by_shard(comparison))]
    yield from by_shard
    comparisons = [comparison for comparison in case.comparisons if comparison.seen]
    clipped = [comparison for comparison in comparisons if comparison.clips or comparison.step.engine_clip]
    unclipped = [
        comparison for comparison in comparisons if not (comparison.clips or comparison.step.engine_clip)
    ]
    own = [] if by_shard else list(by_hand(unclipped))
    yield from own
    if not (clipped or own or by_shard):
        raise NotApplicable("No step's gradient is clipped.")
    for comparison in clipped:
        if comparison.verdict.status == "fault":
            if not misplaced:
                yield Verdict("unchecked", "The gradient is wrong already before it is clipped.", "gradient")
            continue
        clips = [] if comparison.step.engine_clip else clips_in_time(comparison.windows[0])
        wrong = [verdict for clip in clips if (verdict := _wrong_norm(comparison, clip, case.run.apart))]
        yield from wrong or [Verdict("pass")]
        if partial := _partial(comparison):
            yield partial


def _partial(comparison: StepComparison) -> Verdict | None:
    """A warning, since a script may mean to clip only a part."""
    step, clipped = comparison.step, {name for clip in comparison.clips for name in clip.names}
    parts = comparison.expected.layout.split(comparison.expected.gradient)
    left = [name for name in step.options if name in parts and name not in clipped and parts[name].any()]
    if step.engine_clip or not left or not clipped & step.options.keys():
        return None
    reason = f"Clipping leaves out {len(left)} of the {len(step.options)} trained tensors: {some(left)}."
    fix = "If that is not meant, pass it model.parameters()."
    return warning(reason, "partial", fix, comparison.clips[0].place)


def _misplaced(comparison: StepComparison) -> Verdict | None:
    window = comparison.windows[0]
    in_time = clips_in_time(window)
    early = [clip for clip in comparison.clips if not any(clip is other for other in in_time)]
    early = [clip for clip in early if clip.limit < _ONLY_MEASURES]
    others_step = any(isinstance(event, Step) for event in window.events)
    if not early or comparison.step.engine_clip or (others_step and in_time):
        return None
    fix = "Clip once, between the step's last backward pass and optimizer.step()."
    before = window.events[: position(early[-1], window.events)]
    if any(isinstance(event, Backward) for event in before):
        return fault(
            "The gradient is clipped while it is still being accumulated.", "early", fix, early[-1].place
        )
    return fault(
        "The script clips when there is no gradient, so nothing is clipped.", "early", fix, early[0].place
    )


def _by_shard(comparison: StepComparison) -> Verdict | None:
    factors = [window.step.factor for window in comparison.windows]
    if (
        comparison.circumstances.stage == 0
        or comparison.clips
        or math.isclose(min(factors), max(factors), rel_tol=0.01)
    ):
        return None
    reason = (
        "Each rank scales its shard of the gradient by a factor of its own, as when it clips by its own norm."
    )
    return fault(reason, "local-norm", "Clip with torch.nn.utils.clip_grad_norm_.", comparison.step.place)


def _summing_error(elements: int) -> float:
    """Of a norm in fp32. A CPU adds the squares one by one, and drops those far below the sum so far."""
    return 2**-24 * math.sqrt(elements) + min(2**-24 * elements / _LANES, _MOST_DROPPED)


def _ends_at_limit(comparison: StepComparison, clip: Clipped, names: Sequence[str], allowed: float) -> bool:
    """If the script edits the gradient before it clips, only what the call leaves tells its norm."""
    got, wanted = comparison.step.gradient, min(clip.norm or 0.0, clip.limit)
    sizes = (joined({name: got[name].norms[order] for name in names}, order) for order in ORDERS)
    return any(math.isclose(size, wanted, rel_tol=allowed + 1e-6 / clip.limit) for size in sizes)


def _wrong_norm(comparison: StepComparison, clip: Clipped, by_stage: bool) -> Verdict | None:
    """`by_stage` says that other ranks hold other parameters, which the norm must cover too."""
    expected, run = comparison.expected, comparison.circumstances
    if not clip.names:
        fix = "Pass it model.parameters() anew each time: not gradients, and not a generator that is spent."
        return fault(
            "The call that clips is given no parameter that trains.", "no-parameters", fix, clip.place
        )
    if clip.norm is None or clip.has_others or not set(clip.names) <= set(expected.layout.names):
        return None
    # The expected gradient of a split model is from another run, which rounds otherwise. Both are right.
    right = [expected.gradient]
    if comparison.seen:
        right.append(comparison.seen.observed)
    names = expected.layout.names if by_stage else clip.names
    known = []
    for gradient, order in itertools.product(right, ORDERS):
        by_tensor = comparison.norms(gradient, order)
        known += [joined({name: by_tensor[name] for name in names}, order), joined(by_tensor, order)]
    true = known[0]
    elements = sum(math.prod(summary.shape) for summary in comparison.step.gradient.values())
    # The script may divide by a count of its own after it has clipped.
    norms = known + [norm / float(expected.weights[0, 0] * run.world) for norm in known]
    allowed = MARGIN * expected.arithmetic.roundoff + _summing_error(elements)
    if not true or any(math.isclose(clip.norm, norm, rel_tol=allowed) for norm in norms):
        return None
    if comparison.edit is None and _ends_at_limit(comparison, clip, names, allowed):
        return None
    ratio = clip.norm / true
    if run.loss_scale > 1 and math.isclose(ratio, run.loss_scale, rel_tol=0.02):
        reason = (
            f"The gradient is clipped while it is still multiplied by the loss scale of {run.loss_scale:g}."
        )
        return fault(reason, "scaled", "Call scaler.unscale_(optimizer) before you clip.", clip.place, ratio)
    reason = (
        f"The gradient is clipped by a norm of {clip.norm:.4g}, and its norm over all ranks is {true:.4g}."
    )
    fix = (
        "Clip after the gradients are reduced. Under FSDP1 call model.clip_grad_norm_; under "
        "DeepSpeed set gradient_clipping."
    )
    if run.stage == 0 and run.world > 1 and comparison.step.unedited:
        fix = "Clip after the all-reduce: until then each rank has only its own gradient."
    if by_stage:
        fix = "Take the norm over all stages, and pass it to torch.nn.utils.clip_grads_with_norm_."
    return fault(reason, "local-norm", fix, clip.place, ratio)
