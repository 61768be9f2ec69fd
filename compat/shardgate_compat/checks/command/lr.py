"""The schedule advances once a step, after the optimizer, alike on all ranks."""

from __future__ import annotations

from collections import Counter
from itertools import groupby

from shardgate_compat.checks.command.case import Case
from shardgate_compat.command.order import Stopped
from shardgate_compat.observe.events import Backward, Epoch, Overflow, Scheduler, Step
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL
from shardgate_compat.protocol.verdict import Verdict

_ONCE = "Call scheduler.step() once, right after optimizer.step()."


def _fault(reason: str, cause: str, fix: str, place: str) -> Verdict:
    return Verdict("fault", reason, cause, effect=CHANGES_THE_MODEL, fix=fix, place=place)


def check(case: Case) -> Verdict:
    rank = case.run.ranks[0]
    rates = [
        [{n: g["lr"] for n, g in window.step.options.items()} for window in step] for step in case.run.steps
    ]
    for number, by_rank in enumerate(rates, 1):
        if any(by_rank[0].get(name, rate) != rate for each in by_rank for name, rate in each.items()):
            reason = f"The ranks take step {number} at different learning rates."
            return _fault(
                reason, "ranks", "Step the scheduler on every rank.", rank.windows[number - 1].step.place
            )
    built = [each for each in rank.of(Scheduler) if not each.advanced]
    advances = [each for each in rank.of(Scheduler) if each.advanced]
    if detached := [each for each in advances if not each.attached]:
        reason = (
            "The scheduler belongs to another optimizer than the one that steps, whose rate never changes."
        )
        return _fault(
            reason, "detached", "Build the scheduler from the optimizer that steps.", detached[0].place
        )
    still = all(each[0] == rates[0][0] for each in rates)
    if built and not advances and still and not case.framework:
        # One that is stepped once an epoch has had no turn yet, unless a second epoch began or the run ended.
        epochs = {each.batch[0] for each in rank.of(Backward) if each.batch}
        if len(epochs) > 1 or not case.run.of(Stopped) or not any(rates[0][0].values()):
            return _fault(
                "The scheduler is never stepped, so the rate never changes.", "never", _ONCE, built[-1].place
            )
    return _order(case) or Verdict("pass")


def _order(case: Case) -> Verdict | None:
    rank = case.run.ranks[0]
    events = [
        each for each in rank.events if isinstance(each, (Backward, Step, Overflow, Epoch)) or _advances(each)
    ]
    gaps = [
        list(group)
        for is_step, group in groupby(events, lambda each: isinstance(each, (Step, Overflow)))
        if not is_step
    ]
    counts = [
        Counter(each.number for each in gap if isinstance(each, Scheduler) and not each.by_accelerate)
        for gap in gaps
    ]
    # accelerate advances a scheduler once for each rank, and documents that.
    inner = [(gap, count) for gap, count in list(zip(gaps, counts, strict=True))[1:] if _of(gap, Backward)]
    if inner and all(max(count.values(), default=0) > 1 for _, count in inner[:2]):
        times = max(inner[0][1].values())
        reason = (
            f"The scheduler advances {times} times for each step, so the schedule runs that much too fast."
        )
        return _fault(reason, "too-fast", _ONCE, _of(inner[0][0], Scheduler)[0].place)  # type: ignore[attr-defined]
    first = gaps[0] if gaps else []
    if early := [
        each
        for index, each in enumerate(first)
        if isinstance(each, Scheduler) and _of(first[:index], Backward)
    ]:
        reason = (
            "The scheduler advances before the optimizer steps, so each step runs at the next one's rate."
        )
        return _fault(reason, "early", _ONCE, early[0].place)
    return None


def _advances(event: object) -> bool:
    return isinstance(event, Scheduler) and event.advanced


def _of(events: list[object], kind: type) -> list[object]:
    return [each for each in events if isinstance(each, kind)]
