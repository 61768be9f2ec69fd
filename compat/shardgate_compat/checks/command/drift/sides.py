"""Runs one side of a comparison: leaves its trace, or follows the lead's and judges the difference."""

from __future__ import annotations

import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

import torch

from shardgate_compat.checks.command.case import CommandCase
from shardgate_compat.checks.command.drift.saved import SavedFile, compare_saved, saved_files
from shardgate_compat.checks.command.drift.signature import sign
from shardgate_compat.checks.command.drift.stages import compare
from shardgate_compat.checks.command.drift.start import Pairing, changed_settings, pair
from shardgate_compat.checks.command.drift.trace import Trace, first_weights, mean_loss, trace_of
from shardgate_compat.checks.command.drift.updates import Rates, compare_rates, compare_schedules
from shardgate_compat.checks.command.schedules import played
from shardgate_compat.checks.findings import collect
from shardgate_compat.command.spec import MAX_WORLD, Experiment
from shardgate_compat.command.traced import Lead
from shardgate_compat.observe.events import Step
from shardgate_compat.oracle.tolerance import MARGIN
from shardgate_compat.protocol.catalog import COMMAND, STAGES
from shardgate_compat.protocol.verdict import Unchecked, Verdict

_TRACE = "trace"
_MOVED_BY_ROUNDING = ("forward", "loss", "gradient", "update")


@dataclass(frozen=True, kw_only=True)
class _Left:
    """What the lead leaves in the folder."""

    trace: Trace
    #: From the whole run, which is longer than the trace.
    rates: Rates
    #: To the job's end.
    schedules: list[Sequence[float]]
    saved: dict[str, SavedFile]
    history: list[int]
    first_loss: float
    #: How many of the job's ranks each rank that ran stood for.
    shrinkage: float


def check(case: CommandCase) -> list[Verdict]:
    side = case.runs.side
    if side is None or case.run.failure:
        return []
    if not side.folder:
        return [sign(case)]
    job = case.runs.job
    # The two commands of a diff differ, and a config has a job for each subject and model.
    model = 0 if job.subject == COMMAND else zlib.crc32(job.model.encode())
    folder = Path(side.folder, f"{job.subject}-{job.world}-{model}")
    if side.leads:
        return [_lead(case, folder)]
    order = {stage: index for index, stage in enumerate(STAGES)}
    found = collect(partial(_follow, case, folder))
    return sorted(found, key=lambda verdict: order.get(verdict.cause, len(order)))


def _lead(case: CommandCase, folder: Path) -> Verdict:
    trace = trace_of(case, Experiment(weights=()))
    # A step whose weights were not stored cannot be followed.
    trace = replace(
        trace, steps=[trace.steps[0], *takewhile(lambda step: step.step.weights, trace.steps[1:])]
    )
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for file in (*trace.frozen_files, *(file for step in trace.steps for file in step.step.weights)):
        shutil.move(file, folder / file.name)
    if case.runs.miniatures.exists():
        shutil.move(case.runs.miniatures, folder / case.runs.miniatures.name)
    left = _Left(
        trace=trace,
        rates=_all_rates(case),
        schedules=[schedule.rates for schedule in played(case.run)],
        saved=saved_files(case),
        history=_history(case),
        first_loss=mean_loss(case.run.steps[0]),
        shrinkage=case.runs.shrinkage,
    )
    torch.save(left, folder / _TRACE)
    return Verdict("pass", "Its first steps were recorded, to compare with.")


def _follow(case: CommandCase, folder: Path) -> Iterator[Verdict]:
    if not (folder / _TRACE).exists():
        raise Unchecked("The earlier side did not run well, so there is nothing to compare with.")
    left: _Left = torch.load(folder / _TRACE, "cpu", weights_only=False)
    before = left.trace
    pairing = pair(before.start, first_weights(case.run))
    ranks = _ranks(case, left)
    lead = Lead(
        orders=before.orders,
        sizes=before.sizes,
        batches=before.batches if _is_split_alike(case, before, ranks) else (),
        scaled=before.scaled,
        unpaired=frozenset(pairing.only_before),
        miniatures=folder / case.runs.miniatures.name,
    )
    following = Experiment(weights=tuple(_renamed(before, pairing, folder, case.runs.scratch)), lead=lead)
    yield from compare_saved(left.saved, saved_files(case), is_alike=left.history == _history(case))
    after = trace_of(case, following, ranks)
    if lead.batches and before.sizes == after.sizes:
        yield from compare_rates(left.rates, _all_rates(case), pairing)
        schedules = [schedule.rates for schedule in played(case.run)]
        is_scaled_alike = case.runs.shrinkage == left.shrinkage and len(schedules) == len(left.schedules)
        if is_scaled_alike and not changed_settings(before, after, hidden=True):
            yield from compare_schedules(left.schedules, schedules)
    elif before.sizes == after.sizes:
        traced_rates = _rates(traced.step for traced in after.steps)
        yield from compare_rates(_rates(traced.step for traced in before.steps), traced_rates, pairing)
    # Most sides agree to a few roundings, and then one run settles it.
    verdicts = collect(partial(compare, before, after, after))
    if all(verdict.status != "fault" for verdict in verdicts):
        yield from verdicts
        return
    again = trace_of(case, following, ranks)
    between_runs = [
        found for found in collect(partial(compare, after, again, again)) if found.status == "fault"
    ]
    if unsteady := _unsteady(verdicts, between_runs):
        # What comes before the stage that does not repeat still stands.
        earlier = STAGES[: STAGES.index(unsteady.cause)]
        yield from (verdict for verdict in verdicts if verdict.cause in earlier)
        reason = f"The job does not repeat itself. Between two runs of one side: {unsteady.reason}"
        yield Verdict("unchecked", f"{reason} Seed what it draws at random.", "not-repeatable")
        return
    jittered = again
    if any(verdict.cause in _MOVED_BY_ROUNDING for verdict in verdicts):
        eps = max(step.eps for step in (*before.steps, *after.steps))
        jittered = trace_of(case, replace(following, jitter=eps), ranks)
    for verdict in compare(before, after, jittered):
        yield _with_own_loss(verdict, case, left) if verdict.cause == "weights" else verdict


def _with_own_loss(verdict: Verdict, case: CommandCase, left: _Left) -> Verdict:
    """The later stages ran on the lead's weights, so only the job's own run shows what these do."""
    old, new = left.first_loss, mean_loss(case.run.steps[0])
    note = f"From its own weights, the first forward pass gives a loss of {new:.4g}, and gave {old:.4g}."
    return replace(verdict, reason=f"{verdict.reason} {note}")


def _unsteady(verdicts: list[Verdict], between_runs: list[Verdict]) -> Verdict | None:
    """The first way in which one side differs from itself, unless that is far less than the sides differ."""
    largest = max(verdict.error or 0.0 for verdict in verdicts)
    return next((own for own in between_runs if not own.error or own.error > largest / MARGIN), None)


def _ranks(case: CommandCase, left: _Left) -> int:
    """As many as make a step as much smaller than the real one as the lead's is."""
    runs = case.runs
    if runs.shrinkage == left.shrinkage or left.trace.scaled or case.run.dimensions or runs.job.world:
        return runs.world
    ranks = runs.world * runs.shrinkage / left.shrinkage
    if not ranks.is_integer() or ranks > MAX_WORLD:
        raise Unchecked(
            "The two sides ask for different numbers of ranks, which cannot be scaled down alike. "
            "Put the one with fewer ranks first."
        )
    return int(ranks)


def _is_split_alike(case: CommandCase, before: Trace, ranks: int) -> bool:
    return before.steps[0].split == (ranks, len(case.run.steps[0][0].passes))


def _renamed(before: Trace, pairing: Pairing, folder: Path, scratch: Path) -> Iterator[tuple[Path, ...]]:
    """The files of the lead's weights before each step, under our names. The frozen ones come first."""
    is_renamed = any(old != new for old, new in pairing.names.items())
    for index, step in enumerate(before.steps):
        stored = step.step.weights if index else (*before.frozen_files, *step.step.weights)
        if is_renamed:
            for file in stored:
                weights = torch.load(folder / file.name, "cpu", mmap=True, weights_only=False)
                renamed = {pairing.names.get(name, name): weights[name] for name in weights}
                torch.save(renamed, scratch / file.name)
        place = scratch if is_renamed else folder
        yield tuple(place / file.name for file in stored)


def _history(case: CommandCase) -> list[int]:
    """The digests of the first weights and of the last."""
    rank = case.run.ranks[0]
    states = [*(model.start for model in rank.models), rank.windows[-1].step.after]
    return sorted(weight.digest for state in states for weight in state.values())


def _rates(steps: Iterable[Step]) -> Rates:
    return [(step.optimizer, {name: group["lr"] for name, group in step.options.items()}) for step in steps]


def _all_rates(case: CommandCase) -> Rates:
    return _rates(window.step for window in case.run.ranks[0].windows)
