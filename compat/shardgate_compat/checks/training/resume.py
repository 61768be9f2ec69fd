"""A run resumed inside its second epoch trains the same samples to the same weights.

Bit for bit, unless two unbroken runs differ too.
"""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from itertools import zip_longest

from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.training import trials
from shardgate_compat.oracle.identity import difference
from shardgate_compat.oracle.repeats import judge_repeat
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.catalog import MINIATURES
from shardgate_compat.protocol.verdict import Unchecked, Verdict
from shardgate_compat.subjects.trial import Break, Trial

#: Of six steps in two epochs.
_SAVED_AFTER = 4


def check(bench: Bench) -> Iterator[Result]:
    on = ""
    if bench.subject.is_trainer and bench.job.model in MINIATURES:
        # By design, Trainer saves tied weights only for transformers' own models.
        bench, on = bench.beside(model="llama"), ", on llama"
    with tempfile.TemporaryDirectory() as folder:
        run = dataclasses.replace(trials.own_training(bench), epochs=2)
        unbroken = dataclasses.replace(
            run, variant=f"saving{on}", checkpoint=Break(folder, _SAVED_AFTER, resume=False)
        )
        saved = bench.judge("resume", unbroken, _reached_the_end)
        if saved.status != "pass":
            yield saved
            return
        resumed = dataclasses.replace(
            run, variant=f"resuming{on}", checkpoint=Break(folder, _SAVED_AFTER, resume=True)
        )

        reordered = 2 * run.arithmetic.roundoff if bench.job.world > 2 else 0.0

        def again() -> Ranks:
            # It saves too, so that a save which changes the run cannot pass for noise.
            with tempfile.TemporaryDirectory() as other:
                saving = Break(other, _SAVED_AFTER, resume=False)
                return bench.observe(dataclasses.replace(unbroken, checkpoint=saving), attempt=1)

        yield from bench.judge_all(
            "resume", resumed, lambda _, __, got: _compare(bench.observe(unbroken), got, again, reordered)
        )


def _reached_the_end(bench: Bench, trial: Trial, ranks: Ranks) -> Verdict:
    if len(ranks[0].steps) != trial.steps:
        raise Unchecked(f"The unbroken run took {len(ranks[0].steps)} steps, not {trial.steps}.")
    return Verdict("pass")


def _compare(
    unbroken: Ranks, resumed: Ranks, again: Callable[[], Ranks], reordered: float
) -> Iterator[Verdict]:
    # What was lost makes every later update differ, so the updates are asked about last.
    if lost := list(_lost(unbroken, resumed)):
        yield from lost
        return
    yield Verdict("pass", error=0.0, tolerance=0.0)
    for rank, (whole, rest) in enumerate(zip(unbroken, resumed, strict=True)):
        for number, step in enumerate(rest.steps, start=_SAVED_AFTER + 1):
            right = whole.steps[number - 1]
            if not (found := difference(step.after.master, right.after.master)):
                continue
            where = f"At step {number} on rank {rank}, the resumed run"
            fault = found.fault(
                "resume-state", f"{where} made another update from the same weights and samples"
            )
            repeated = again()[rank].steps
            pairs = zip(repeated, whole.steps, strict=True)
            if not reordered and not any(
                difference(one.after.master, two.after.master) for one, two in pairs
            ):
                yield fault
                return
            seen, unchanged, second = (
                (taken.before.master, taken.after.master) for taken in (step, right, repeated[number - 1])
            )
            verdict = judge_repeat(seen, unchanged, second, reordered)
            if verdict.status == "fault":
                yield dataclasses.replace(verdict, reason=fault.reason, cause=fault.cause)
                return
            yield verdict


def _lost(unbroken: Ranks, resumed: Ranks) -> Iterator[Verdict]:
    for rank, (whole, rest) in enumerate(zip(unbroken, resumed, strict=True)):
        wanted = whole.steps[_SAVED_AFTER:]
        if rest.steps and (found := difference(rest.steps[0].before.master, wanted[0].before.master)):
            yield found.fault("resume-weights", f"Rank {rank} loaded other weights than were saved")
        if len(rest.steps) != len(wanted):
            reason = f"The resumed run took {len(rest.steps)} more steps, and the unbroken one {len(wanted)}."
            yield Verdict("fault", reason, "resume-steps")
            continue
        for number, (step, right) in enumerate(zip(rest.steps, wanted, strict=True), start=_SAVED_AFTER + 1):
            where = f"At step {number} on rank {rank}, the resumed run"
            if step.rows != right.rows:
                got, due = next(
                    pair for pair in zip_longest(step.rows, right.rows, fillvalue=()) if pair[0] != pair[1]
                )
                reason = f"{where} trained samples {list(got)} where the unbroken one trained {list(due)}."
                yield Verdict("fault", reason, "resume-samples")
            if step.lrs != right.lrs:
                reason = (
                    f"{where} has learning rates of {list(step.lrs)}, and the unbroken one {list(right.lrs)}."
                )
                yield Verdict("fault", reason, "resume-schedule")
