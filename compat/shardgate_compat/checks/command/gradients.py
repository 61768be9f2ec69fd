"""The optimizer gets the gradient of the step's samples, however they are split."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import mode
from typing import Any

import torch

from shardgate_compat.checks.command import verdicts, weighting
from shardgate_compat.checks.command.case import Case, CommandCase
from shardgate_compat.checks.command.float64 import against_float64
from shardgate_compat.checks.command.reduction import EDITED, StepComparison, position, read_steps
from shardgate_compat.checks.findings import collect, gradient_faults
from shardgate_compat.command.recording import Window
from shardgate_compat.command.spec import Experiment
from shardgate_compat.observe.events import Backward
from shardgate_compat.observe.steps import RECORDED
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL, effect_of
from shardgate_compat.oracle.tolerance import Comparison
from shardgate_compat.protocol.verdict import Unchecked, Verdict, some

#: The most elements that are kept whole, over all backward passes of a run, to say where a fault lies.
_WHOLE_ELEMENTS = 30_000_000
#: The optimizers of torch that can be stepped on a sketch, to see whether they hide a fault.
_ELEMENTWISE = ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adamax")
_NOT_WEIGHED = (
    "Whether the micro-batches and ranks are weighted rightly was not tested: the step could not be run "
    "again with its samples regrouped, and the loss is no plain mean. Take the samples from a DataLoader, "
    "or compute the loss as a mean times 1 / the accumulation count."
)
_NOT_READ = (
    "The optimizer's gradient could not be read: it is finished inside the step, or the optimizer holds none "
    "of the model's own parameters."
)
_NO_BACKWARD = (
    "The script sets the gradient itself, as from torch.autograd.grad. With no call of backward(), there is "
    "nothing to compare it with."
)
_NOT_RERUN = (
    "Whether other micro-batches would give the same gradient takes a rerun. shardgate check tests it."
)


def check(case: Case) -> Iterator[Verdict]:
    if spoiled := _not_finite(case):
        yield spoiled
    if isinstance(case, CommandCase):
        yield from against_float64(case.run)
    by_optimizer: dict[int, list[StepComparison]] = {}
    for comparison in case.comparisons:
        if comparison.seen is not None:
            by_optimizer.setdefault(comparison.step.optimizer, []).append(comparison)
    if case.run.steps and not any(windows[0].step.gradient for windows in case.run.steps):
        raise Unchecked(_NOT_READ)
    if not by_optimizer and not spoiled:
        if any(_has_own_gradient(windows[0]) for windows in case.run.steps):
            raise Unchecked(_NO_BACKWARD)
        raise Unchecked(
            "No optimizer got a gradient other than zero from a backward pass, so nothing was trained."
        )
    for comparisons in by_optimizer.values():
        yield from _reduced(case, comparisons)
    if case.run.even_steps < len(case.run.steps):
        yield Verdict("pass", notes=("Under join(), the steps that only some ranks take are not judged.",))
    for comparison in _kinds_of_step(case.weighed):
        yield from collect(partial(_weighted, case, comparison))
    untested = case.split.failures if isinstance(case, CommandCase) else [_NOT_RERUN]
    yield Verdict("pass", notes=(*_idle(case), *untested))


def _has_own_gradient(window: Window) -> bool:
    return not window.passes and any(summary.sketch.any() for summary in window.step.gradient.values())


def _reduced(case: Case, comparisons: list[StepComparison]) -> Iterator[Verdict]:
    """Whether one optimizer got what the backward passes made."""
    by_step = [
        replace(comparison.verdict, starts_at=number) for number, comparison in enumerate(comparisons, 1)
    ]
    yield from (replace(verdict, starts_at=1) for verdict in by_step if verdict.status != "fault")
    for fault in gradient_faults(by_step):
        comparison = comparisons[fault.starts_at - 1]
        around = comparisons[max(0, fault.starts_at - 2) :][:3]
        steps = [near.seen for near in around if near.seen and near.seen.layout == comparison.expected.layout]
        if not fault.weights and isinstance(case, CommandCase):
            fault = _on_whole_tensors(case, comparison, fault)
        if fault.starts_at > RECORDED and isinstance(case, CommandCase):
            fault = replace(fault, reason=f"{fault.reason} It starts at step {fault.starts_at}.")
        yield _with_effect(fault, comparison, steps)
    if any(comparison.edit != 1 for comparison in comparisons):
        yield Verdict("pass", notes=(EDITED,))


def _on_whole_tensors(case: CommandCase, comparison: StepComparison, fault: Verdict) -> Verdict:
    """A sketch shows that a tensor is wrong. To say where takes a run that keeps it whole."""
    wrong = [tensor.name for tensor in fault.tensors if tensor.error > tensor.tolerance]
    sizes = {name: math.prod(comparison.step.gradient[name].shape) for name in wrong}
    names = frozenset(name for name in wrong if name in comparison.circumstances.condensed)
    kept = sum(sizes[name] for name in names) * len(case.run.of(Backward))
    if not names or kept > _WHOLE_ELEMENTS or case.run.dimensions:
        return fault
    index = position(comparison, case.comparisons)
    run = case.runs.again("train", Experiment(weights=(), whole=names, steps=max(index + 2, RECORDED)))
    again = read_steps(run, is_local=case.run.is_local)
    if index < len(again) and again[index].verdict.status == "fault":
        return replace(again[index].verdict, starts_at=fault.starts_at)
    return fault


def _kinds_of_step(comparisons: list[StepComparison]) -> list[StepComparison]:
    """A step of the usual length for each loss: each optimizer's, and that of any later stage of training."""
    kinds: list[list[StepComparison]] = []
    for comparison in comparisons:
        if comparison.seen is None:
            continue
        if kind := next((kind for kind in kinds if _same_loss(kind[0], comparison)), None):
            kind.append(comparison)
        else:
            kinds.append([comparison])
    usual = []
    for kind in kinds:
        length = mode(len(comparison.passes[0]) for comparison in kind)
        usual.append(next(comparison for comparison in kind if len(comparison.passes[0]) == length))
    return usual


def _same_loss(one: StepComparison, other: StepComparison) -> bool:
    places = {backward.place for backward in one.passes[0]}
    shares_line = any(backward.place in places for backward in other.passes[0])
    return shares_line and one.step.options.keys() == other.step.options.keys()


def _weighted(case: Case, comparison: StepComparison) -> Iterator[Verdict]:
    """Whether it matters how the step's samples are split into ranks and micro-batches."""
    place = comparison.passes[0][-1].place
    reads_graph = not case.promises.counts_labels
    if reads_graph and (fault := weighting.wrong_mean(comparison)):
        yield _scaled(replace(fault, place=place), comparison)
        return
    if reads_graph and (warning := weighting.mean_of_means(comparison)):
        yield replace(warning, place=place)
    if not isinstance(case, CommandCase):
        return
    is_first = _same_loss(comparison, case.weighed[0]) and len(comparison.passes) == len(case.run.ranks)
    if is_first and (split := case.split.verdict):
        if split.status == "fault" and case.split.compared:
            split = replace(split, fix=split.fix or _advice(case, split))
            split = _with_effect(split, comparison, [case.split.compared])
        yield replace(split, place=place) if split.impact or split.status == "fault" else split
    elif min(len(case.run.loaders), len(comparison.passes)) * len(comparison.passes[0]) > 1:
        number = position(comparison, case.weighed) + 1
        verdict = weighting.by_totals(case.runs, comparison, number)
        if verdict is None:
            yield Verdict("unchecked", _NOT_WEIGHED, "weighting", place=place)
        elif verdict.status == "fault":
            yield _scaled(replace(verdict, place=place), comparison)
        else:
            yield verdict


def _scaled(fault: Verdict, comparison: StepComparison) -> Verdict:
    assert comparison.seen is not None and fault.scale is not None
    return _with_effect(
        fault, comparison, [replace(comparison.seen, truth=comparison.seen.truth / fault.scale)]
    )


def _not_finite(case: Case) -> Verdict | None:
    for number, windows in enumerate(case.run.steps, case.run.first_step):
        if all(weight.sample.isfinite().all() for weight in windows[0].step.after.values()):
            continue
        terms = [term for window in windows for backward in window.passes for term in backward.terms]
        if not any(term.labels == 0 or not math.isfinite(term.coefficient) for term in terms):
            reason = f"The weights are NaN after step {number}, and no batch without labels explains it."
            return Verdict("unchecked", f"{reason} Try a lower learning rate.", "not-finite")
        reason = (
            f"A micro-batch of step {number} has no labels. Its loss divides by zero, and the "
            "weights become NaN."
        )
        fix = "Divide by the number of labels or by 1, whichever is larger."
        found = verdicts.fault(reason, "not-finite", fix, windows[0].passes[-1].place)
        return replace(found, starts_at=number)
    return None


def _advice(case: Case, verdict: Verdict) -> str | None:
    if verdict.cause == "extra-term":
        return "Divide that term by the number of micro-batches, and keep it out of any factor for the ranks."
    if verdict.cause != "scale" or (case.framework and case.framework.documented):
        return None
    return case.promises.scale_fix or weighting.AVERAGED_FIX


def _idle(case: Case) -> list[str]:
    reached: set[str] = set()
    held: set[str] = set()
    for windows in case.run.steps:
        held.update(windows[0].step.options)
        for window in windows:
            reached.update(*(backward.reached for backward in window.passes))
    missed = held - reached
    idle = [name for model in case.run.ranks[0].models for name in model.trainable if name in missed]
    return [f"{some(idle)} got no gradient in these steps, and so went unchecked."] if idle else []


def _with_effect(verdict: Verdict, comparison: StepComparison, steps: Sequence[Comparison]) -> Verdict:
    module, _, name = comparison.step.kind.rpartition(".")
    if not module.startswith("torch.optim") or name not in _ELEMENTWISE:
        return replace(verdict, effect=CHANGES_THE_MODEL)
    kind: Any = getattr(torch.optim, name)
    group = next(iter(comparison.step.options.values()))
    options = {
        key: group[key] for key in inspect.signature(kind).parameters.keys() & {"betas", "eps", "momentum"}
    }
    clip = comparison.step.engine_clip or max(
        (call.limit for call in comparison.clips if call.norm), default=0.0
    )
    weights = torch.zeros_like(steps[0].truth)  # Without decay, no update depends on them.
    impact, effect = effect_of(
        steps, weights, lambda given: kind(given.values(), lr=1.0, **options), name, clip
    )
    return replace(verdict, impact=impact, effect=effect)
