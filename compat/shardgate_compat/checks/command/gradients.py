"""The optimizer gets the gradient of the step's samples, however they are split."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from shardgate_compat.checks.command.case import Case
from shardgate_compat.checks.command.reduction import Reading
from shardgate_compat.checks.command.split import MEAN_OF_MEANS_FIX, totals
from shardgate_compat.observe.events import Model
from shardgate_compat.oracle.diagnosis import describe_scale
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL, effect_of
from shardgate_compat.oracle.tolerance import MARGIN, Comparison
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent

_NO_SPLIT = "The step could not be run again with its samples in one batch, as when no DataLoader gives them."


def check(case: Case) -> Verdict:
    if spoiled := _not_finite(case):
        return spoiled
    readings = [each for each in case.readings if each.seen is not None]
    if not readings:
        raise Unchecked(
            "No optimizer got a gradient other than zero from a backward pass, so nothing was trained."
        )
    if faulty := [each for each in readings if each.verdict.status == "fault"]:
        steps = [
            each.seen for each in readings if each.seen and each.step.optimizer == faulty[0].step.optimizer
        ]
        return _with_effect(
            replace(faulty[0].verdict, starts_at=readings.index(faulty[0]) + 1), faulty[0], steps
        )
    first, place = readings[0], readings[0].passes[0][-1].place
    by_terms = _by_terms(case, first)
    if by_terms and by_terms.status == "fault":
        return replace(by_terms, place=place)
    split = case.split.verdict
    if split and split.status == "fault" and case.split.compared:
        fix = split.fix or _advice(case, split)
        return _with_effect(replace(split, place=place, fix=fix), first, [case.split.compared])
    found = next((each for each in (by_terms, split) if each and each.impact), None)
    verdict = found or max((each.verdict for each in readings), key=lambda each: each.error or 0)
    notes = [note for each in (*(it.verdict for it in readings), split) if each for note in each.notes]
    notes += [_NO_SPLIT] * (split is None and len(case.run.loaders) * len(first.passes[0]) > 1) + _idle(case)
    return replace(verdict, notes=tuple(dict.fromkeys(notes)), place=place if found else "")


def _not_finite(case: Case) -> Verdict | None:
    for number, windows in enumerate(case.run.steps, 1):
        if all(each.sample.isfinite().all() for each in windows[0].step.after.values()):
            continue
        terms = [term for window in windows for each in window.passes for term in each.terms]
        if not any(term.labels == 0 or not math.isfinite(term.coefficient) for term in terms):
            raise Unchecked(
                f"The weights are NaN after step {number}, and no batch without labels explains it."
            )
        return Verdict(
            "fault",
            f"A micro-batch of step {number} has no labels. Its loss divides by zero, and the "
            "weights become NaN.",
            "not-finite",
            effect=CHANGES_THE_MODEL,
            fix="Divide by the number of labels or by 1, whichever is larger.",
            place=windows[0].passes[-1].place,
            starts_at=number,
        )
    return None


def _by_terms(case: Case, reading: Reading) -> Verdict | None:
    """What the loss's own graph says: how much its means count, and each of its labels."""
    passes, run = [each for rank in reading.passes for each in rank], reading.circumstances
    if (case.framework and case.framework.name != "Lightning") or len({each.place for each in passes}) > 1:
        return None
    kinds = {tuple(term.kind for term in each.terms) for each in passes}
    if len(kinds) > 1 or not passes[0].terms or reading.seen is None:
        return None
    weights = [abs(total) for total in totals(reading)]
    is_entropy = len(weights) == 1 and passes[0].terms[0].labels is not None
    count, world = run.accumulate, run.world
    wrong: dict[float, str] = {
        count: "Divide each micro-batch's loss by the number of micro-batches in a step.",
        count
        * world: "Divide the loss by the number of micro-batches, and the summed gradients by that of ranks.",
    }
    if not math.isclose(reading.expected.weights[0, 0] * world, 1, rel_tol=0.01):
        wrong[world] = "Average the gradients over the ranks, and do not just sum them."
    if not passes[0].direct or is_entropy:
        wrong[1 / count] = "Do not divide the loss by the number of micro-batches: that is done already."
    if is_entropy:
        wrong.setdefault(
            1 / world, "Do not divide by the number of ranks: the gradients are averaged already."
        )
    right = any(math.isclose(each, 1, rel_tol=0.01) for each in (*weights, sum(weights)))
    if "mean" in passes[0].terms[weights.index(max(weights))].kind and not right:
        for factor, fix in wrong.items():
            if math.isclose(max(weights), factor, rel_tol=0.01):
                seen = replace(reading.seen, truth=reading.seen.truth / factor)
                reason = f"The gradient is {describe_scale(factor, run)}."
                figures = (abs(factor - 1), reading.seen.tolerance, factor)
                return _with_effect(Verdict("fault", reason, "scale", *figures, fix=fix), reading, [seen])
    return _mean_of_means(reading) if is_entropy and len(passes) == world * count else None


def _mean_of_means(reading: Reading) -> Verdict | None:
    terms = [each.terms[0] for rank in reading.passes for each in rank]
    if not all(term.labels and term.coefficient for term in terms):
        return None
    by_label = torch.tensor(
        [t.coefficient / ((t.labels or 1) if t.kind == "mean" else 1) for t in terms]
    ).double()
    labels = torch.tensor([term.labels for term in terms]).double()
    expected = reading.expected
    even = (expected.weights.flatten() * (by_label @ labels / labels.sum()) / by_label) @ expected.parts
    error = float((expected.gradient - even).norm() / even.norm())
    if error < max(1e-3, MARGIN * expected.arithmetic.roundoff / 2):
        return None
    reason = (
        "The gradient is a mean of means: micro-batches are weighted equally, not by token count. "
        f"The mean over all tokens is {percent(error)} different."
    )
    return Verdict("pass", reason, "mean-of-means", error, impact="design", fix=MEAN_OF_MEANS_FIX)


def _advice(case: Case, verdict: Verdict) -> str | None:
    if verdict.cause == "extra-term":
        return "Divide that term by the number of micro-batches, and keep it out of any factor for the ranks."
    if verdict.cause != "scale" or (case.framework and case.framework.documented):
        return None
    if case.framework and case.framework.name != "Lightning":
        return (
            "Trainer expects a loss that is divided by num_items_in_batch. For one that is a plain mean, set "
            "trainer.model_accepts_loss_kwargs = False."
        )
    return (
        "DDP and FSDP average over the ranks. If the loss is divided by a count over all ranks, "
        "multiply by their number."
    )


def _idle(case: Case) -> list[str]:
    reached = frozenset().union(*(each.reached for step in case.run.steps for w in step for each in w.passes))
    held = {name for step in case.run.steps for name in step[0].step.options}
    idle = [
        name for model in case.run.ranks[0].of(Model) for name in model.trainable if name in held - reached
    ]
    more = f" and {len(idle) - 1} more" if idle[1:] else ""
    return [f"{idle[0]}{more} got no gradient in these steps, and so went unchecked."] if idle else []


def _with_effect(verdict: Verdict, reading: Reading, steps: Sequence[Comparison]) -> Verdict:
    module, _, name = reading.step.kind.rpartition(".")
    if not module.startswith("torch.optim") or name not in (
        "Adam",
        "AdamW",
        "SGD",
        "RMSprop",
        "Adagrad",
        "Adamax",
    ):
        return replace(verdict, effect=CHANGES_THE_MODEL)
    kind: Any = getattr(torch.optim, name)
    group = next(iter(reading.step.options.values()))
    options = {
        key: group[key] for key in inspect.signature(kind).parameters.keys() & {"betas", "eps", "momentum"}
    }
    clip = reading.step.engine_clip or max((each.limit for each in reading.clips if each.norm), default=0.0)
    weights = reading.expected.layout.flatten(reading.step.weights)
    impact, effect = effect_of(
        steps, weights, lambda given: kind(given.values(), lr=1.0, **options), name, clip
    )
    return replace(verdict, impact=impact, effect=effect)
