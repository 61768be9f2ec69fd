"""Each step moves the weights as a float64 copy of the script's own optimizer does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise

from shardgate_compat.checks.command.case import Case, CommandCase
from shardgate_compat.checks.command.verdicts import fault, warning
from shardgate_compat.command.recording import Rank
from shardgate_compat.observe.events import Step
from shardgate_compat.observe.fingerprints import differing
from shardgate_compat.observe.sketches import sketches
from shardgate_compat.observe.steps import RECORDED
from shardgate_compat.protocol.verdict import Unchecked, Verdict


def check(case: Case) -> Iterator[Verdict]:
    steps = [window.step for window in case.run.ranks[0].windows]
    yield from _built_anew(steps)
    for earlier, window in pairwise(case.run.ranks[0].windows):
        if not window.passes and _has_same_gradient(earlier.step, window.step):
            reason = "The optimizer steps twice on one gradient."
            fix = "Step once. A loss scaler's or an engine's step calls the optimizer's."
            yield fault(reason, "twice", fix, window.step.place)
    if not any(step.options for step in steps):
        raise Unchecked("No optimizer holds a parameter of the model, so no update could be judged.")
    if not any(differing(step.before, step.after) for step in steps):
        raise Unchecked(f"No weight moved in {len(steps)} steps, so nothing was trained. Is the rate 0?")
    is_late = case.run.first_step > 1
    judged = [step for rank in case.run.ranks for step in _comparable(rank, is_late) if step.updates]
    left_out = [step for step in steps if step.optimizer not in {other.optimizer for other in judged}]
    if left_out and not isinstance(case, CommandCase):
        reason = f"A copy of {left_out[0].kind} cannot be stepped inside a real job. shardgate check can."
        yield Verdict("unchecked", reason)
    elif not judged:
        raise Unchecked(
            "This optimizer cannot be copied and stepped by itself, on the part of the model that fits. "
            "Give the job a smaller model, or pass --accept optimizer:unchecked."
        )
    # Only the first fault: a copy keeps its own state, so one wrong step may set it apart for good.
    faults = [(step, verdict) for step in judged for verdict in step.updates if verdict.status == "fault"]
    for step, verdict in faults[:1]:
        yield replace(verdict, place=step.place)
    for step in judged:
        for verdict in step.updates:
            if verdict.status != "fault":
                yield replace(verdict, place=step.place if verdict.impact else "")
    if any(differing(earlier.after, later.before) for earlier, later in pairwise(steps)):
        yield Verdict("pass", notes=("The script changes weights between steps by its own means.",))


def _built_anew(steps: list[Step]) -> Iterator[Verdict]:
    """Three optimizers of one kind in a row, on the same parameters, are no stages of a plan."""
    turns = [list(own) for _, own in groupby(steps, lambda step: step.optimizer)]
    for before, turn, after in zip(turns, turns[1:], turns[2:], strict=False):
        first, second, third = before[0], turn[0], after[0]
        is_anew = len({first.optimizer, second.optimizer, third.optimizer}) == 3
        holds_the_same = first.options.keys() == second.options.keys() == third.options.keys()
        if not (is_anew and holds_the_same and _keeps_state(first.kind, first.options)):
            continue
        fix = "Build the optimizer once, before the loop."
        if len(turn) == 1:
            reason = "Each step is taken by a new optimizer, so its moments start from nothing every time."
            yield fault(reason, "state-lost", fix, second.place)
        elif first.kind == second.kind == third.kind:
            reason = (
                f"A new optimizer takes over after {len(turn)} steps, and its moments start from nothing."
            )
            yield warning(reason, "rebuilt", fix, second.place)


def _comparable(rank: Rank, is_late: bool) -> Iterator[Step]:
    """Late in a run, a script may reset an optimizer's state, and the rate may sink into the rounding."""
    by_optimizer: dict[int, list[Step]] = {}
    for step in rank.of(Step):
        by_optimizer.setdefault(step.optimizer, []).append(step)
    for steps in by_optimizer.values():
        breaks = [earlier.state_after != step.state for earlier, step in pairwise(steps[:RECORDED])]
        if is_late and sum(breaks) == 1:
            yield from steps[: breaks.index(True) + 1]
            continue
        yield from steps[:RECORDED]
        for earlier, step in pairwise(steps[RECORDED - 1 :]):
            if step.state != earlier.state_after:
                break
            yield replace(
                step, updates=tuple(update for update in step.updates if update.status != "unchecked")
            )


def _has_same_gradient(earlier: Step, later: Step) -> bool:
    first, second = sketches(earlier.gradient), sketches(later.gradient)
    if earlier.optimizer != later.optimizer or first.keys() != second.keys():
        return False
    is_zero = not any(sketch.any() for sketch in first.values())
    return not is_zero and all(sketch.equal(second[name]) for name, sketch in first.items())


def _keeps_state(kind: str, options: dict[str, dict[str, object]]) -> bool:
    return not kind.endswith(".SGD") or any(group.get("momentum") for group in options.values())
