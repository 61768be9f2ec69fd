"""Decides which of our changes a job runs with: those that it needs, and none that break it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from shardgate_compat.command.events import Sized, Stopped, Undoable
from shardgate_compat.command.recording import Recording
from shardgate_compat.command.sizes import roles
from shardgate_compat.command.spec import NARROW, TOO_LARGE, Fit
from shardgate_compat.protocol import Adjustment

_SHAPES = re.compile(r"shapes cannot be multiplied|must match the size|normalized_shape|is invalid for input")
#: Failures that none of our changes brings about, or that take a whole deadline to see again.
_NOT_OURS = re.compile(
    r"(ModuleNotFound|Import|Name|Syntax)Error|The command (was|waits) |shardgate failed|CUDA graph"
)
_LACKS_DATA = "The command lacks a file"
#: Once a step has been taken, these have worked.
_OF_A_STEP = (*roles.MODEL, roles.IMAGE, roles.LENGTH)
#: A trial may be expected to take this part of the deadline.
_TRIAL_SHARE = 12


def without_culprit(
    failed: Recording, fit: Fit, run: Callable[[Fit], Recording]
) -> tuple[Fit, Recording, list[Adjustment]]:
    """Runs a job that has failed again, until it is known whether one of our changes broke it.

    If one did, the last run is the one that is returned, so its files are there.
    """
    suspects = _suspects(failed)
    if not suspects:
        return fit, failed, []
    # A job that was too large cannot be tried with none of the changes.
    unforced = frozenset(suspects) - (fit.caps - roles.LATE) - {roles.SHORT}
    latest, *others = (frozenset([suspect]) for suspect in suspects)
    trials = dict.fromkeys([latest, unforced, *others])
    remedy = None
    #: The first trial that has failed in another place, as one does if two of our changes break the job.
    moved: tuple[frozenset[str], Recording] | None = None
    for changes in filter(None, trials):
        trial = replace(fit, without=fit.without | changes, seconds=fit.seconds / _TRIAL_SHARE)
        recording = run(trial)
        if recording.failure == failed.failure and changes == set(suspects):
            return fit, failed, []
        if not recording.failure:
            remedy = changes
            if len(changes) == 1:
                break
        elif not moved and recording.place != failed.place and _suspects(recording):
            moved = changes, recording
    if remedy:
        trial = replace(fit, without=fit.without | remedy)
        return trial, recording if len(remedy) == 1 else run(trial), _undone(remedy, failed)
    if roles.BATCH in suspects and not failed.steps:
        # The script may insist on more than our batch, although its real one is too large for a trial.
        changes = frozenset({roles.SMALL_BATCH})
        trial = replace(fit, without=fit.without | changes)
        if not (recording := run(trial)).failure:
            return trial, recording, _undone(changes, failed)
    if moved and not fit.without:
        changes, recording = moved
        trial, recording, undone = without_culprit(recording, replace(fit, without=changes), run)
        if undone:
            return trial, recording, _undone(changes, failed) + undone
    if any(size.capped != size.real for size in failed.of(Sized)) and not failed.of(Stopped):
        doubt = "It was scaled down, which may be the cause. If so, pass it the arguments of a small job."
        failed = replace(failed, failure=f"{failed.failure.rstrip('.')}. {doubt}")
    return fit, failed, []


def _undone(changes: frozenset[str], failed: Recording) -> list[Adjustment]:
    detail = f"left as the job has it, because the run failed otherwise. {failed.failure}"
    return [Adjustment(change, "changed", detail) for change in sorted(changes)]


def _suspects(failed: Recording) -> list[str]:
    """The latest change first, after those that the failure points to."""
    if not failed.failure or _NOT_OURS.search(failed.failure):
        return []
    if not failed.steps and failed.failure.startswith((TOO_LARGE, _LACKS_DATA)):
        return []
    changes = dict.fromkeys(event.change for event in failed.of(Undoable))
    named = _named_in_failure(failed)
    cleared: set[str] = set()
    if not _SHAPES.search(failed.failure):
        if failed.steps:
            cleared = {NARROW, *_OF_A_STEP}
        elif "AssertionError" not in failed.failure:
            cleared = {NARROW}
    suspects = [change for change in reversed(changes) if change not in cleared - named]
    suspects.sort(key=lambda change: change not in named)
    if not failed.steps or failed.of(Stopped):  # Real samples so often exceed the shortest length.
        suspects.sort(key=lambda change: change != roles.SHORT)
    return suspects


def _named_in_failure(failed: Recording) -> set[str]:
    """The roles of the numbers that it quotes as we capped them. A 2 or a 4 may be anything."""
    quoted = {int(number) for number in re.findall(r"\b\d\d+\b", failed.failure)}
    return {size.role for size in failed.of(Sized) if size.capped in quoted and size.capped != size.real}


def scaled_sizes(recording: Recording) -> Iterator[Adjustment]:
    """A project may give a name several values, of which we cannot tell the one that is used."""
    by_name: dict[str, set[Sized]] = {}
    for size in recording.of(Sized):
        if size.capped != size.real:
            by_name.setdefault(size.name, set()).add(size)
    for name, sizes in by_name.items():
        capped, real = max(size.capped for size in sizes), {size.real for size in sizes}
        detail = f"{capped}, from {real.pop()}" if len(real) == 1 else f"at most {capped}"
        yield Adjustment(name, "capped", detail)
