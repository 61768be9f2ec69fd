"""Breaks a template's run off inside its second epoch and resumes it, for the check `resume` to compare."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import replace

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.command import resume
from shardgate_compat.checks.command.resuming import Resume
from shardgate_compat.checks.expected.case import TrialCase
from shardgate_compat.command.recording import Recording
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.catalog import MINIATURES
from shardgate_compat.protocol.verdict import Unchecked, Verdict
from shardgate_compat.templates.trial import Break, Trial, own_training

#: Of six steps in two epochs.
_SAVED_AFTER = 4


def check(bench: Bench) -> Iterator[Result]:
    job, on = bench.job, ""
    if bench.subject.is_trainer and job.model in MINIATURES:
        # By design, Trainer saves tied weights only for transformers' own models.
        job, on = replace(job, model="llama"), ", on llama"
    run = replace(own_training(job, bench.plan.directory), epochs=2)

    def saving(folder: str) -> Trial:
        return replace(run, variant=f"saving{on}", checkpoint=Break(folder, _SAVED_AFTER, resume=False))

    def repeat() -> Recording:
        """It saves too, so that a save which changes the run cannot pass for noise."""
        with tempfile.TemporaryDirectory() as other:
            return bench.observe(saving(other), attempt=1).run

    def compare(resumed: TrialCase) -> Iterator[Verdict]:
        unbroken = bench.observe(saving(folder))
        if (steps := len(resumed.accounts[0].logged)) != run.steps - _SAVED_AFTER:
            reason = (
                f"The resumed run took {steps} more steps, and the unbroken one {run.steps - _SAVED_AFTER}."
            )
            yield Verdict("fault", reason, "data")
            return
        for verdict in resume.compare(Resume(unbroken=unbroken.run, resumed=resumed.run, repeat=repeat)):
            # A template draws no random numbers, and so saves no random state.
            yield Verdict("pass") if (verdict.status, verdict.cause) == ("pass", "random") else verdict

    with tempfile.TemporaryDirectory() as folder:
        saved = bench.judge("resume", saving(folder), _reached_the_end)[0]
        if saved.status != "pass":
            yield saved
            return
        resuming = replace(run, variant=f"resuming{on}", checkpoint=Break(folder, _SAVED_AFTER, resume=True))
        yield from bench.judge("resume", resuming, compare)


def _reached_the_end(case: TrialCase) -> Iterator[Verdict]:
    if (steps := len(case.run.steps)) != case.trial.steps:
        raise Unchecked(f"The unbroken run took {steps} steps, not {case.trial.steps}.")
    yield Verdict("pass")
