"""Asks the loss's own graph how much a step's samples count. It needs no DataLoader, and ignores noise.

A term's *total* is its factor, added up over the micro-batches and averaged over the ranks like the gradient.
For a sum it is also multiplied by the number of elements. A mean over the whole step has a total of 1.
"""

from __future__ import annotations

import math

import torch

from shardgate_compat.checks.command.reduction import StepComparison, read_steps
from shardgate_compat.command.spec import Experiment
from shardgate_compat.observe.events import Backward, Term
from shardgate_compat.oracle.diagnosis import describe_scale
from shardgate_compat.oracle.tolerance import MARGIN
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent
from shardgate_compat.run.runs import Runs

MEAN_OF_MEANS_FIX = (
    "Sum the loss over tokens, and divide by the step's token count over all ranks and micro-batches. "
    "Where ranks are averaged, as in DDP and FSDP, multiply by their number."
)
AVERAGED_FIX = (
    "DDP and FSDP average over the ranks. If the loss is divided by a count over all ranks, "
    "multiply by their number."
)
IS_A_SUM = "The loss is a sum, so its size depends on the size of a micro-batch."
_DIVIDE = "Divide each micro-batch's loss by the number of micro-batches in a step."
#: A factor may have been rounded to 16 bits.
_ROUNDED = 0.01
#: How far a total may move because another run has other samples, with other numbers of labels.
_OTHER_SAMPLES = 0.2


def totals(comparison: StepComparison, passes: list[Backward] | None = None) -> list[float]:
    """Of each term of the loss, over the step or over some of its passes."""
    weight = float(comparison.expected.weights[0, 0])
    columns = zip(*(backward.terms for backward in passes or comparison.all_passes), strict=False)
    return [weight * sum(term.coefficient * term.elements for term in column) for column in columns]


def wrong_mean(comparison: StepComparison) -> Verdict | None:
    """A fault if the total of a mean is the accumulation count, the number of ranks or the like."""
    passes = comparison.all_passes
    if not _are_alike(passes) or _is_one(totals(comparison)):
        return None
    term, total = _main_term(comparison)
    if term.kind != "mean":
        return None
    count, world = comparison.circumstances.accumulate, comparison.circumstances.world
    is_entropy = len(passes[0].terms) == 1 and term.labels is not None
    fixes: dict[float, str] = {
        count * world: f"{_DIVIDE} Divide the summed gradients by the number of ranks.",
        count: _DIVIDE,
    }
    if not math.isclose(comparison.expected.weights[0, 0] * world, 1, rel_tol=_ROUNDED):
        fixes[world] = "Average the gradients over the ranks, and do not just sum them."
    if not passes[0].direct or is_entropy:
        fixes[1 / count] = "Do not divide the loss by the number of micro-batches: that is done already."
    if (scale := comparison.circumstances.loss_scale) > count * world:
        fixes[1 / scale] = "Call backward on what scaler.scale(loss) returns."
    if is_entropy:
        fixes.setdefault(
            1 / world, "Do not divide by the number of ranks: the gradients are averaged already."
        )
    for factor, fix in fixes.items():
        if math.isclose(total, factor, rel_tol=_ROUNDED):
            return _wrong_scale(comparison, factor, fix)
    return None


def mean_of_means(comparison: StepComparison) -> Verdict | None:
    """A warning if a cross entropy's labels count for more in some micro-batches than in others."""
    passes, expected = comparison.all_passes, comparison.expected
    if not _are_alike(passes) or len(passes[0].terms) > 1 or len(passes) != len(expected.parts):
        return None
    terms = [backward.terms[0] for backward in passes]
    if not all(term.labels and term.coefficient for term in terms):
        return None
    labels = torch.tensor([term.labels for term in terms]).double()
    by_label = torch.tensor([term.coefficient * term.elements for term in terms]).double() / labels
    even = (expected.weights.flatten() * (by_label @ labels / labels.sum()) / by_label) @ expected.parts
    error = float((expected.gradient - even).norm() / even.norm())
    if error < max(1e-3, MARGIN * expected.arithmetic.roundoff / 2):
        return None
    reason = (
        "The gradient is a mean of means: micro-batches are weighted equally, not by token count. "
        f"The mean over all tokens is {percent(error)} different."
    )
    return Verdict("pass", reason, "mean-of-means", error, impact="design", fix=MEAN_OF_MEANS_FIX)


def by_totals(runs: Runs, comparison: StepComparison, number: int) -> Verdict | None:
    """For a step that cannot be run again with its samples regrouped. None if its graph does not tell.

    It is step `number` of the run.
    """
    passes, run = comparison.all_passes, comparison.circumstances
    # Whether a gather passes gradients back does not show in a total.
    is_global = passes[0].gathers and len({rank[0].loss for rank in comparison.passes}) == 1
    if not all(backward.terms for backward in passes) or (is_global and run.world > 1):
        return None
    by_place = [
        [backward for backward in passes if backward.place == place]
        for place in {backward.place for backward in passes}
    ]
    if _is_one(totals(comparison)) or all(_is_one(totals(comparison, group)) for group in by_place):
        return Verdict("pass")
    term, total = _main_term(comparison)
    is_sum = term.kind == "sum"
    if is_sum and term.labels and run.accumulate > 1 and math.isclose(total, run.accumulate, rel_tol=1e-4):
        return _wrong_scale(comparison, total, _DIVIDE)
    # Elements that all count alike may be dealt out to micro-batches in any way.
    adds_up = is_sum and len({_main(backward).coefficient for backward in comparison.passes[0]}) == 1
    accumulates_rightly = adds_up or len(comparison.passes[0]) == len(by_place)
    if run.world == 1 and accumulates_rightly:
        return Verdict("pass")
    alone = _in_one_process(runs, comparison, number)
    if alone is None:
        return None
    term_alone, total_alone = _main_term(alone)
    ratio = total / total_alone
    if math.isclose(ratio, 1, rel_tol=_OTHER_SAMPLES):
        tested = accumulates_rightly or len(alone.passes[0]) != len(comparison.passes[0])
        return Verdict("pass") if tested else None
    if adds_up and term.coefficient == term_alone.coefficient:
        return Verdict("pass", notes=(IS_A_SUM,))
    for factor in (1 / run.world, run.world):
        if math.isclose(ratio, factor, rel_tol=_OTHER_SAMPLES):
            return _wrong_scale(comparison, factor, AVERAGED_FIX)
    return None


def _in_one_process(runs: Runs, comparison: StepComparison, number: int) -> StepComparison | None:
    """A step like it, on whatever samples the script picks there."""
    # One process needs more steps to get as far through the data.
    steps = number * comparison.circumstances.world + 1
    run = runs.again("reference", Experiment(weights=((),) * steps))
    if run.failure:
        raise Unchecked(f"The job could not be run in one process, to compare with. {run.failure}")
    alike = [
        alone
        for alone in read_steps(run)
        if alone.step.optimizer == comparison.step.optimizer
        and alone.all_passes[-1].place == comparison.all_passes[-1].place
        and any(totals(alone))
    ]
    return max(alike, key=lambda alone: len(alone.passes[0]), default=None)


def _are_alike(passes: list[Backward]) -> bool:
    shapes = {(backward.place, *(term.kind for term in backward.terms)) for backward in passes}
    return len(shapes) == 1 and bool(passes[0].terms) and not any(backward.is_shared for backward in passes)


def _is_one(found: list[float]) -> bool:
    """Whether any term has a total of 1, or all do together."""
    sizes = [abs(total) for total in found]
    return any(math.isclose(size, 1, rel_tol=_ROUNDED) for size in (*sizes, sum(sizes)))


def _main(backward: Backward) -> Term:
    return max(backward.terms, key=lambda term: abs(term.coefficient * term.elements))


def _main_term(comparison: StepComparison) -> tuple[Term, float]:
    """The term that counts most, and its total."""
    return _main(comparison.passes[0][0]), max(map(abs, totals(comparison)))


def _wrong_scale(comparison: StepComparison, factor: float, fix: str) -> Verdict:
    assert comparison.seen is not None
    reason = f"The gradient is {describe_scale(factor, comparison.circumstances)}."
    return Verdict(
        "fault", reason, "scale", abs(factor - 1), comparison.seen.tolerance, scale=factor, fix=fix
    )
