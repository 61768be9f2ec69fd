"""All ranks start from the same weights, and have the same weights after each step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from shardgate_compat.checks.command.case import Case, NotApplicable
from shardgate_compat.checks.command.reduction import LOCAL
from shardgate_compat.checks.command.verdicts import fault
from shardgate_compat.command.recording import Recording
from shardgate_compat.observe.events import Exchange
from shardgate_compat.observe.fingerprints import Fingerprints, differing
from shardgate_compat.oracle.tolerance import distance
from shardgate_compat.protocol.verdict import Unchecked, Verdict, some

JOINED = Verdict(
    "pass",
    "Under join() some ranks take more steps than others, and join() brings only the weights together again. "
    "The ranks then go on with different moments or learning rates, and drift apart.",
    "joined",
    impact="design",
    fix="Give every rank as many batches, or copy the optimizer's and the scheduler's state after each join.",
)


def check(case: Case) -> Iterator[Verdict]:
    if len(case.run.ranks) == 1 and case.run.steps[0][0].step.engine_clip is None:
        raise NotApplicable("There is one rank, with one copy of the weights.")
    if case.run.is_split_by_hand:
        yield from _split_by_hand(case.run)
        return
    for number, windows in enumerate(case.run.steps, case.run.first_step):
        step = windows[0].step
        if lagging := [name for window in windows for name in window.step.lagging]:
            reason = (
                f"After step {number} the weights that run are not the master weights, in {some(lagging)}."
            )
            yield replace(fault(reason, "master", fix=None, place=step.place), starts_at=number)
        for rank in range(1, len(windows)):
            yield from _against_rank_zero(case.run, number, rank)
    yield Verdict("pass", error=0.0, tolerance=0.0)


def _against_rank_zero(run: Recording, number: int, rank: int) -> Iterator[Verdict]:
    windows = run.steps[number - run.first_step]
    step, other = windows[0].step, windows[rank].step
    at_start = []
    # In a later span, the ranks may have drifted apart in a step that was not recorded.
    if run.first_step == 1:
        at_start = differing(run.steps[0][0].step.before, run.steps[0][rank].step.before)
    if number == 1 and at_start:
        yield _fault(
            f"Rank {rank} starts from other weights than rank 0, in {some(at_start)}.",
            step.before,
            other.before,
            cause="start",
            fix="Build the model from one seed on all ranks, or broadcast rank 0's weights.",
        )
    names = [name for name in differing(step.after, other.after) if name not in at_start]
    if not names:
        return
    if run.is_local:
        yield LOCAL
    elif number >= run.first_step + run.even_steps:
        yield replace(JOINED, place=step.place)
    else:
        verdict = _fault(
            f"After step {number} rank {rank} has other weights than rank 0, in {some(names)}.",
            step.after,
            other.after,
            cause="ranks",
            fix="Reduce the gradients over all ranks, and take the same step on each.",
        )
        yield replace(verdict, place=step.place, starts_at=number)


def _split_by_hand(run: Recording) -> Iterator[Verdict]:
    """Ranks that split the model agree on its replicated weights, and those with the same shard on all."""
    starts = [window.step.before for window in run.steps[0]]
    shards = [sorted(run.partners(rank)).index(rank) for rank in range(len(starts))]
    for rank, other in combinations(range(len(starts)), 2):
        names = set(starts[rank])
        if shards[rank] != shards[other]:
            names = _replicated(run, starts[rank], starts[other])
        for number, windows in enumerate(run.steps, 1):
            mine = {name: windows[rank].step.after[name] for name in sorted(names)}
            theirs = {name: windows[other].step.after[name] for name in sorted(names)}
            if not (unequal := differing(mine, theirs)):
                continue
            if shards[rank] != shards[other] and not differing(starts[rank], starts[other]):
                raise Unchecked(
                    f"All weights start alike, so {some(unequal)} may be shards, which differ later."
                )
            reason = (
                f"After step {number} ranks {rank} and {other} disagree on the replicated {some(unequal)}."
            )
            fix = "Sum its gradient over the ranks that each get a part, and seed their dropout alike."
            verdict = _fault(reason, mine, theirs, cause="replicated", fix=fix)
            yield replace(verdict, place=windows[rank].step.place, starts_at=number)
            break
        if not names:
            raise Unchecked(
                "The ranks split the model, and no weight starts alike on them, so none is compared."
            )
    yield Verdict("pass", notes=("Weights that start alike on two ranks are taken to be replicated.",))


def _replicated(run: Recording, one: Fingerprints, other: Fingerprints) -> set[str]:
    """Shards of a constant, such as a bias of zeros, start alike too. A norm has the activations' width."""
    shards = differing(one, other)
    split_layers = {name.rpartition(".")[0] for name in shards}
    whole = {(exchange.width,) for exchange in run.of(Exchange)}
    names = set()
    for name in one.keys() - set(shards):
        is_norm = one[name].shape in whole and name.rpartition(".")[0] not in split_layers
        if is_norm or len(one[name].sample.unique()) > 1:
            names.add(name)
    return names


def _fault(reason: str, one: Fingerprints, other: Fingerprints, *, cause: str, fix: str) -> Verdict:
    gap = max(distance(one[name].sample, other[name].sample) for name in differing(one, other))
    return replace(fault(reason, cause, fix), error=gap, tolerance=0.0)
