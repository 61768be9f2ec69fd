"""Finds out whether a finding comes from our caps: a script may have its batch's size in two places."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from shardgate_compat.checks.command.case import CommandCase
from shardgate_compat.checks.command.judging import judge
from shardgate_compat.command.events import Undoable
from shardgate_compat.command.sizes.roles import ACCUMULATION, BATCH
from shardgate_compat.protocol import Plan
from shardgate_compat.protocol.verdict import Verdict
from shardgate_compat.run.runs import Runs

#: Other caps are not undone. Without them a job is too large, or never gets to where its fault shows.
_TRIALS = (frozenset({ACCUMULATION, BATCH}), frozenset({ACCUMULATION}))
#: These are about when the loop clears and reduces, which the size of a batch has no part in.
_OF_TIMING = {"stale", "cleared", "missing-rank", "missing-micro-batch"}
_AFFECTED = ("gradients", "loss", "clipping", "lr", "samples", "last-window")
#: A warning of the other checks says how the loop is built, which no cap changes.
_AFFECTED_WARNINGS = ("lr", "samples")
#: How long such a run may be expected to compute for.
_SECONDS = 5


class SecondOpinion:
    def __init__(self, case: CommandCase, plan: Plan) -> None:
        self._case, self._plan = case, plan
        self._trials: dict[frozenset[str], CommandCase] = {}

    def confirm(self, check: str, verdicts: list[Verdict], *, wider_too: bool) -> list[Verdict]:
        """`verdicts`, unless the check has another answer for the job with its real batches."""
        fails = check in _AFFECTED and any(verdict.status != "pass" for verdict in verdicts)
        warns = check in _AFFECTED_WARNINGS and any(verdict.impact for verdict in verdicts)
        if not (fails or warns) or self._case.run.failure:
            return verdicts
        causes = {verdict.cause for verdict in verdicts if verdict.status != "pass"}
        uncapped = self._uncapped(_TRIALS[1:] if fails and causes <= _OF_TIMING else _TRIALS)
        if uncapped is None:
            return verdicts
        second, _ = judge(uncapped, check, wider_too=wider_too)
        if not second or any(verdict.status == "unchecked" for verdict in second):
            return verdicts
        note = "It is judged on a second run, with less of the job's batches scaled down."
        place = uncapped.runs.place
        return [
            replace(verdict, notes=(*verdict.notes, note), place=place(verdict.place)) for verdict in second
        ]

    def _uncapped(self, trials: Sequence[frozenset[str]]) -> CommandCase | None:
        """The first of these that runs."""
        made = {event.change for event in self._case.run.of(Undoable)}
        for changes in filter(None, (trial & made for trial in trials)):
            if changes not in self._trials:
                self._trials[changes] = self._without(changes)
            if not self._trials[changes].run.failure:
                return self._trials[changes]
        return None

    def _without(self, changes: frozenset[str]) -> CommandCase:
        runs = self._case.runs
        # It is removed with the launcher's folder.
        scratch = runs.scratch.with_name(f"{runs.scratch.name}-{len(self._trials)}")
        scratch.mkdir()
        fit = replace(runs.fit, without=runs.fit.without | changes, seconds=_SECONDS)
        return CommandCase(Runs(runs.job, self._plan, runs.launcher, scratch, fit))
