"""``python -m shardgate_compat.watch.judge PLAN EVENTS``: asks the checks about each span as it arrives.

The plan's one job has the launch's folder as its model. Tallies are left beside the plan.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import sys
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from shardgate_compat.checks.command.case import Case
from shardgate_compat.checks.command.judging import judge
from shardgate_compat.checks.command.reduction import StepComparison, read_steps
from shardgate_compat.checks.findings import internal_error
from shardgate_compat.command.events import Stopped
from shardgate_compat.command.recording import Recording
from shardgate_compat.observe.events import Overflow, Resumed, Step
from shardgate_compat.observe.fingerprints import differing
from shardgate_compat.protocol import BadInput, Plan, Result, Skipped, from_data
from shardgate_compat.protocol.catalog import COMMAND
from shardgate_compat.protocol.verdict import INTERNAL, Unchecked, Verdict
from shardgate_compat.watch.folder import (
    CHECKS,
    LAST_CALL,
    SHARES,
    STALLED,
    Run,
    Tally,
    runs_of,
    write_record,
)
from shardgate_compat.watch.spans import read_span

_POLL_SECONDS = 0.25
#: How many of the first spans, and of the latest, a tally lists.
_LISTED = 100
_OWN_SPLIT = (
    "The ranks hold different weights and get different gradients. Either they split the model by means that "
    "shardgate does not know, or they are not kept together at all. shardgate check can tell which."
)
_OUT_OF_STEP = (
    "Some ranks have stepped an optimizer that others have not. From there on they count their steps "
    "differently, and so record different ones."
)


class WatchedCase(Case):
    @cached_property
    def comparisons(self) -> list[StepComparison]:
        if kinds := [kind for kind in self.run.kinds if kind not in ("tensor", "pipeline")]:
            raise Unchecked(f"Under {kinds[0]} parallelism this takes a second run. Use shardgate check.")
        comparisons = read_steps(self.run, is_local=self.run.is_local)
        if self.run.first_step == 1:
            return comparisons
        # A later span may begin amid an optimizer's passes, so its first step only explains the next.
        firsts = {window.step.optimizer: window.step for window in reversed(self.run.ranks[0].windows)}
        return [
            comparison
            for comparison in comparisons
            if comparison.step is not firsts[comparison.step.optimizer]
        ]

    @property
    def splits_by_itself(self) -> bool:
        first, *others = (window.step.before for window in self.run.steps[0])
        if self.run.dimensions or self.run.first_step > 1:
            return False
        shapes = [{name: weight.shape for name, weight in own.items()} for own in (first, *others)]
        if any(own != shapes[0] for own in shapes):
            return True
        is_unequal = any(differing(first, other) for other in others)
        return is_unequal and any(comparison.verdict.status == "fault" for comparison in self.comparisons)


def judged(run: Run, tally: Tally) -> Tally:
    """With the spans that have come since."""
    about = run.about
    for first in run.waiting(tally) if about else ():
        assert about is not None
        tally = replace(tally, seen=first)
        try:
            ranks = [read_span(run.span(first) / str(rank)) for rank in range(about.world)]
            if len({event for events in ranks for event in events if isinstance(event, Resumed)}) > 1:
                return replace(tally, declined=_OUT_OF_STEP)
            recording = replace(Recording.read([*ranks, [Stopped()]]), first_step=first)
            if len(recording.ranks) == about.world and recording.steps and not tally.declined:
                tally = _with_span(tally, WatchedCase(recording))
            if first > 1:
                tally = _with_progress(tally, recording, about.world)
        except FileNotFoundError:  # Its ranks have removed it for newer ones.
            continue
        except BadInput as error:
            return replace(tally, declined=str(error))
        except Exception as error:
            verdict = (
                Verdict("unchecked", str(error), INTERNAL)
                if type(error) is ValueError
                else internal_error(error)
            )
            tally = _with_results(
                tally, [Result(check, COMMAND, "", about.world, **vars(verdict)) for check in CHECKS]
            )
    return tally


def _with_span(tally: Tally, case: WatchedCase) -> Tally:
    run = case.run
    if case.splits_by_itself:
        return replace(tally, declined=_OWN_SPLIT)
    first, last = run.first_step + (run.first_step > 1), run.first_step + len(run.steps) - 1
    if last < first:
        return tally
    results, skipped, gaps = [], {one.check: one for one in tally.skipped}, dict(tally.gaps)
    for check in CHECKS:
        verdicts, why_not = judge(case, check, wider_too=False)
        if not verdicts:
            skipped[check] = Skipped(0, check, why_not)
        if any(verdict.status == "unchecked" for verdict in verdicts):
            gaps[check] = gaps.get(check, 0) + 1
        for verdict in verdicts:
            if verdict.status != "pass" or verdict.impact:
                reason = f"In steps {first} to {last}: {verdict.reason}"
                verdict = replace(verdict, reason=reason, starts_at=max(verdict.starts_at, first))
            results.append(
                Result(check, COMMAND, "", len(run.ranks), **vars(verdict), engagement=run.summary)
            )
    spans = (*tally.spans, (first, last))
    tally = replace(
        tally,
        steps=tally.steps + last - first + 1,
        spans=spans[:_LISTED] + spans[_LISTED:][-_LISTED:],
        skipped=tuple(skipped.values()),
        gaps=gaps,
    )
    return _with_results(tally, results)


def _with_progress(tally: Tally, run: Recording, world: int) -> Tally:
    """A job may pause, as in a warm-up. But earlier spans must not pass one that has stopped training."""
    steps = run.of(Step)
    if any(differing(steps[0].before, step.after) for step in steps):
        return replace(tally, results=tuple(result for result in tally.results if result.cause != STALLED))
    if not steps and not run.of(Overflow):
        return tally
    why = "no weight moves. Is the rate 0?" if steps else "the loss scaler drops every step as an overflow."
    reason = f"By step {run.first_step} the job has stopped training: {why}"
    return _with_results(tally, [Result("optimizer", COMMAND, "", world, "unchecked", reason, STALLED)])


def _with_results(tally: Tally, results: list[Result]) -> Tally:
    by_cause: dict[tuple[str, str, str], Result] = {}
    for result in (*tally.results, *results):
        by_cause.setdefault((result.check, result.status, result.cause), result)
    return replace(tally, results=tuple(by_cause.values()))


def main(plan_path: str) -> None:
    own = Path(plan_path).parent
    job = from_data(Plan, json.loads(Path(plan_path).read_text(encoding="utf-8"))).jobs[0]
    launch, is_last = Path(job.model), False
    os.nice(5)
    gc.freeze()
    while not is_last:
        is_last = (own / LAST_CALL).exists()
        for run in runs_of(launch):
            is_ours = job.subject == SHARES and run.is_judged_by(launch)
            before = run.tally(own)
            if (is_ours or is_last) and (tally := judged(run, before)) is not before:
                write_record(own / run.path.name, tally)
                with contextlib.suppress(OSError):
                    if is_ours:
                        write_record(run.path / "tally.json", tally)
        time.sleep(0 if is_last else _POLL_SECONDS)


if __name__ == "__main__":
    main(sys.argv[1])
    os._exit(0)  # Tearing down torch takes a second.
