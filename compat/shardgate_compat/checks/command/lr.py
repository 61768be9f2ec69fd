"""The schedule advances once a step, after the optimizer, alike on all ranks, and fits the job's length."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from shardgate_compat.checks.command.case import Case
from shardgate_compat.checks.command.epochs import trained_numbers
from shardgate_compat.checks.command.schedules import judge_schedules
from shardgate_compat.checks.command.verdicts import fault
from shardgate_compat.command.recording import Events, Rank
from shardgate_compat.observe.controls import Metric
from shardgate_compat.observe.events import Backward, Epoch, Overflow, Scheduler, Step
from shardgate_compat.observe.steps import RECORDED
from shardgate_compat.protocol.verdict import Verdict

_ONCE = "Call scheduler.step() once, right after optimizer.step()."


def check(case: Case) -> Iterator[Verdict]:
    rank = case.run.ranks[0]
    for number, windows in enumerate(case.run.steps[: case.run.even_steps], case.run.first_step):
        first, *others = (_rates(window.step) for window in windows)
        if any(first.get(name, rate) != rate for rates in others for name, rate in rates.items()):
            reason = f"The ranks take step {number} at different learning rates."
            yield fault(reason, "ranks", "Step the scheduler on every rank.", windows[0].step.place)
    rates = [min(_rates(step).values(), key=lambda rate: rate or 0, default=0) for step in rank.of(Step)]
    for number, latest in enumerate(zip(rates, rates[1:], rates[2:], strict=False), case.run.first_step):
        if all(rate and rate < 0 for rate in latest):
            reason = f"The rate is below zero in step {number}, at {latest[0]:.3g}, and stays so."
            yield fault(reason, "negative", "Stop the schedule at zero.", rank.windows[0].step.place)
    if detached := [event for event in rank.of(Scheduler) if not event.attached] or _left_behind(rank):
        reason = (
            "The scheduler belongs to another optimizer than the one that steps, whose rate never changes."
        )
        yield fault(
            reason, "detached", "Build the scheduler from the optimizer that steps.", detached[0].place
        )
    if not case.framework:
        yield from _never_stepped(case)
    yield from _other_metrics(case.run.ranks)
    out_of_turn = list(_out_of_turn(rank))
    yield from out_of_turn
    for verdict in judge_schedules(case.run):
        # A scheduler that runs too fast ends early too, and that is one mistake.
        yield Verdict("pass", schedule=verdict.schedule) if out_of_turn else verdict
    yield Verdict("pass")


def _left_behind(rank: Rank) -> list[Scheduler]:
    """Those that go on advancing after a new optimizer, with no schedule, has taken over from theirs."""
    steps = rank.of(Step)
    held = {step.identity: step.options.keys() for step in steps}
    scheduled = {event.target for event in rank.of(Scheduler)}
    found = []
    since: list[Step] = []
    for event in rank.events:
        if isinstance(event, Step):
            since = [] if event.identity in scheduled else [*since, event]
        elif isinstance(event, Scheduler) and event.advanced and len(since) >= RECORDED:
            names, is_constant = held.get(event.target), _rates(since[0]) == _rates(steps[-1])
            has_ended = steps[-1].identity == since[-1].identity
            if names and names <= since[-1].options.keys() and is_constant and has_ended:
                found.append(event)
    return found


def _other_metrics(ranks: Sequence[Rank]) -> Iterator[Verdict]:
    for first, *others in zip(*(rank.of(Metric) for rank in ranks), strict=False):
        if values := [other.value for other in others if abs(other.value - first.value) > 0]:
            reason = (
                f"The ranks give the scheduler different metrics, {first.value:.6g} and {values[0]:.6g}, so "
                "they will lower their rates at different steps."
            )
            fix = "Average the metric over the ranks first. Under Lightning, log it with sync_dist=True."
            yield fault(reason, "metric", fix, first.place)


def _rates(step: Step) -> dict[str, float]:
    return {name: group["lr"] for name, group in step.options.items()}


def _never_stepped(case: Case) -> Iterator[Verdict]:
    rank = case.run.ranks[0]
    advanced = {event.target for event in rank.of(Scheduler) if event.advanced}
    idle = {event.target: event for event in rank.of(Scheduler) if event.target not in advanced}
    for target, scheduler in idle.items():
        steps = [step for step in rank.of(Step) if step.identity == target]
        if not steps and not advanced:  # An engine may step another optimizer than it was given.
            steps = rank.of(Step)
        if not steps or any(_rates(step) != _rates(steps[0]) for step in steps):
            continue
        # One that is stepped once an epoch has had no turn yet, unless a second epoch began or the run ended.
        if len(trained_numbers(rank)) > 1 or not case.stopped or not any(_rates(steps[0]).values()):
            reason = "The scheduler is never stepped, so the rate never changes."
            yield fault(reason, "never", _ONCE, scheduler.place)
        else:
            reason = (
                f"The scheduler was not stepped in the {len(steps)} steps that ran. If it is stepped once an "
                "epoch, give the job less data, so that one ends."
            )
            yield Verdict("unchecked", reason, place=scheduler.place)


def _out_of_turn(rank: Rank) -> Iterator[Verdict]:
    events = [
        event
        for event in rank.events
        if isinstance(event, (Backward, Step, Overflow, Epoch))
        or (isinstance(event, Scheduler) and event.advanced)
    ]
    runs = groupby(events, lambda event: isinstance(event, (Step, Overflow)))
    gaps = [Events(list(group)) for is_step, group in runs if not is_step]
    inner = [gap for gap in gaps[1:] if gap.of(Backward)]
    # Later on, a scheduler may rightly advance once more where an epoch ends.
    later = [pair for pair in pairwise(inner) if not any(gap.of(Epoch) for gap in pair)]
    for pair in (inner[:2], *later):
        if pair and all(_advances(gap) > 1 for gap in pair):
            reason = (
                f"The scheduler advances {_advances(pair[0])} times for each step, so the schedule runs "
                "that much too fast."
            )
            yield fault(reason, "too-fast", _ONCE, pair[0].of(Scheduler)[0].place)
    if inner and _advances(inner[0]) > 1:
        return  # It advances for each micro-batch, and that is why some of its turns come early.
    if not gaps:
        return
    after_backward = False
    for event in gaps[0].events:
        after_backward |= isinstance(event, Backward)
        if after_backward and isinstance(event, Scheduler):
            reason = (
                "The scheduler advances before the optimizer steps, so each step runs at the next one's rate."
            )
            yield fault(reason, "early", _ONCE, event.place)


def _advances(gap: Events) -> int:
    """The most of any one scheduler. accelerate advances one once for each rank, and documents that."""
    counts = Counter(event.number for event in gap.of(Scheduler) if not event.by_accelerate)
    return max(counts.values(), default=0)
