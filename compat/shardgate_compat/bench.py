"""Runs one job's trials, each once, and turns what a check makes of them into results."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from shardgate_compat.models import load_specimen
from shardgate_compat.models.specimen import Specimen
from shardgate_compat.oracle.expectation import rehearse
from shardgate_compat.oracle.truth import Truth
from shardgate_compat.protocol import BadInput, Job, Plan, Result
from shardgate_compat.ranks import Launcher, RanksFailed
from shardgate_compat.trials.engagement import prove_engagement
from shardgate_compat.trials.recorder import run_trial
from shardgate_compat.trials.trial import Observation, Trial
from shardgate_compat.verdict import Unchecked, Verdict

Ranks = Sequence[Observation]

#: Errors that say what this machine lacks, not what a library got wrong.
_LACKS = re.compile(
    r"No module named|Ninja is required|Unable to JIT load|CUDA_HOME|not compiled with CUDA|no NVIDIA driver"
    r"|not implemented for '(Half|BFloat16)'|Unsupported (Half|BFloat16)|This op had not been implemented on CPU"
    r"|needs a non-CPU accelerator|No space left on device|[Cc]annot allocate memory|out of memory"
)


class Bench:
    def __init__(
        self, job: Job, plan: Plan, launcher: Launcher, truths: dict[tuple[str, int, float], Truth]
    ) -> None:
        """`truths` is shared between the benches of a plan, so that subjects share the work."""
        self.job, self.plan, self._launcher, self._truths = job, plan, launcher, truths
        self._runs: dict[tuple[str, int], Ranks | RanksFailed | Unchecked] = {}

    @property
    def specimen(self) -> Specimen:
        return load_specimen(self.job.model, self.job.seed, self.plan.directory)

    @cached_property
    def truth(self) -> Truth:
        trainer = self.job.setup.trainer if self.job.subject == "trainer" else {}
        if trainer.get("neftune_noise_alpha"):
            raise Unchecked("There is no truth for NEFTune, which adds random noise.")
        key = (self.job.model, self.job.seed, float(trainer.get("label_smoothing_factor", 0.0)))
        if key not in self._truths:
            self._truths[key] = Truth(self.specimen, smoothing=key[2])
        return self._truths[key]

    def judge(self, check: str, trial: Trial, decide: Callable[[Bench, Trial, Ranks], Verdict]) -> Result:
        """The result of `decide` on the trial. A fault is run again, in fresh processes, before it is reported."""
        verdict = self._verdict(trial, decide, attempt=0)
        if verdict.status == "fault" and self._verdict(trial, decide, attempt=1).status == "pass":
            verdict = dataclasses.replace(
                verdict, reason=f"{verdict.reason} It is intermittent: a second run passed."
            )
        result = label(self.job, check, verdict, trial.variant)
        ranks = self._runs.get((trial.variant, 0))
        if not isinstance(ranks, Sequence):
            return result
        return dataclasses.replace(
            result,
            notes=result.notes + ranks[0].notes,
            adjustments=tuple(dict.fromkeys(trial.recipe.adjustments + ranks[0].adjustments)),
            shims=ranks[0].shims,
            engagement=prove_engagement(trial, ranks),
        )

    def observe(self, trial: Trial, attempt: int = 0) -> Ranks:
        """What the ranks saw. Raises `RanksFailed` or `Unchecked`, the same each time it is asked."""
        key = (trial.variant, attempt)
        if key not in self._runs:
            try:
                self._runs[key] = self._launch(trial)
            except (RanksFailed, Unchecked) as failure:
                self._runs[key] = failure
        run = self._runs[key]
        if isinstance(run, Exception):
            raise run
        return run

    def _launch(self, trial: Trial) -> Ranks:
        first, again = ([run for (_, attempt), run in self._runs.items() if attempt == n] for n in (0, 1))
        if again and all(isinstance(run, RanksFailed) for run in (first[0], again[0])):
            # Every further run would fail alike, and a hang costs a whole deadline each time.
            raise Unchecked(f"Not run, because {self.job.subject} did not get through its first run.")
        # A model that fails in one process must not be blamed on the subject.
        rehearse(self.truth, trial)
        job = self.job
        returned = self._launcher.run(
            run_trial, trial, world=job.world, deadline=self.plan.deadline, device=job.device
        )
        for value in returned:
            if isinstance(value, (Unchecked, BadInput)):
                raise value
        ranks = [value for value in returned if isinstance(value, Observation)]
        prove_engagement(trial, ranks)
        return ranks

    def _verdict(
        self, trial: Trial, decide: Callable[[Bench, Trial, Ranks], Verdict], attempt: int
    ) -> Verdict:
        try:
            return decide(self, trial, self.observe(trial, attempt))
        except Unchecked as unchecked:
            return Verdict("unchecked", str(unchecked))
        except RanksFailed as failed:
            return blame(failed)


def label(job: Job, check: str, verdict: Verdict, variant: str = "") -> Result:
    return Result(
        check,
        job.subject,
        job.model,
        job.world,
        variant=variant,
        precision=job.setup.precision,
        device=job.device,
        **vars(verdict),
    )


def blame(failed: RanksFailed) -> Verdict:
    """A library's crash or hang on valid input is a fault. Ours, or this machine's, leaves it unchecked."""
    worst, stacks = failed.worst, str(failed)
    summary = worst.summary[0].upper() + worst.summary[1:].rstrip(".")
    files = re.findall(r'File "([^"]+)"', worst.traceback)
    if worst.signal == "SIGKILL" or _LACKS.search(worst.message):
        return Verdict("unchecked", f"This machine lacks something. {summary}.", stacks=stacks)
    if worst.kind == "raised" and (not files or Path(__file__).parent in Path(files[-1]).parents):
        return Verdict("unchecked", f"shardgate could not drive this release. {summary}.", stacks=stacks)
    return Verdict("fault", f"{summary}.", cause="hang" if worst.kind == "hung" else "crash", stacks=stacks)
