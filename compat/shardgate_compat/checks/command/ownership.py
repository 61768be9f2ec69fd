"""An optimizer holds each parameter that gets a gradient, once, and steps."""

from __future__ import annotations

from collections import Counter

from shardgate_compat.checks.command.case import Case
from shardgate_compat.command.recording import Rank
from shardgate_compat.observe.events import Backward, Model, Optimizer
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL
from shardgate_compat.protocol.verdict import Verdict, some


def check(case: Case) -> Verdict:
    verdicts = [_of_rank(rank) for rank in case.run.ranks[: None if case.run.dimensions else 1]]
    return max(verdicts, key=lambda each: (each.status == "fault", bool(each.impact)))


def _of_rank(rank: Rank) -> Verdict:
    optimizers, steps = rank.of(Optimizer), [window.step for window in rank.windows]
    reached = frozenset().union(*(each.reached for each in rank.of(Backward)))
    stepped = {name for step in steps for name in step.options}
    for optimizer in optimizers:
        if twice := [name for name, count in Counter(optimizer.holds).items() if count > 1]:
            reason = f"The optimizer holds {some(twice)} twice, and so steps it twice."
            return _fault(reason, "twice", "Pass each parameter once.", optimizer.place)
    unused: list[str] = []
    for model in rank.of(Model):
        left = [name for name in model.trainable if name in reached - stepped]
        if left and not model.training and not stepped.intersection(model.trainable) and stepped:
            unused += left
        elif left:
            return _left_out(left, optimizers, everything=not stepped, place=steps[0].place)
    if unused:
        reason = f"Gradients are computed for {some(unused)}, in a model that nothing trains."
        return Verdict(
            "pass", reason, "unused-gradients", impact="cost", fix="Call requires_grad_(False) on it."
        )
    return Verdict("pass")


def _left_out(names: list[str], optimizers: list[Optimizer], everything: bool, place: str) -> Verdict:
    if idle := [each for each in optimizers if names[0] in each.holds]:
        reason = f"The optimizer that holds {some(names)} never steps."
        return _fault(reason, "never-steps", "Call step and zero_grad on each optimizer.", idle[0].place)
    place = optimizers[-1].place if optimizers else place
    if everything:
        reason = "The optimizer holds other tensors than the parameters that run, so nothing is trained."
        return _fault(
            reason, "stale", "Build the optimizer after the model is wrapped, sharded or replaced.", place
        )
    fix = (
        "Build the optimizer from all parameters once the model is complete, or freeze these "
        "with requires_grad_(False)."
    )
    return _fault(f"No optimizer holds {some(names)}, although it gets a gradient.", "missing", fix, place)


def _fault(reason: str, cause: str, fix: str, place: str) -> Verdict:
    return Verdict("fault", reason, cause, effect=CHANGES_THE_MODEL, fix=fix, place=place)
