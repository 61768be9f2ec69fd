"""Runs one job's trials, each once, and turns what a check makes of them into results."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar, cast

from shardgate_compat.checks.advice import advised
from shardgate_compat.checks.blame import blame
from shardgate_compat.checks.expected.case import TrialCase
from shardgate_compat.checks.expected.engagement import prove_engagement
from shardgate_compat.checks.expected.steps import rehearse
from shardgate_compat.checks.findings import Verdicts, confirm
from shardgate_compat.command.recording import Recording
from shardgate_compat.libraries import install_shims
from shardgate_compat.models import load_specimen
from shardgate_compat.models.specimen import Specimen
from shardgate_compat.models.truth import Truth
from shardgate_compat.observe.products import TF32_EPS
from shardgate_compat.protocol import BadInput, Job, Plan, Result
from shardgate_compat.protocol.catalog import SUBJECTS, SubjectEntry
from shardgate_compat.protocol.verdict import DROPPED, Unchecked, Verdict
from shardgate_compat.ranks import RanksFailed
from shardgate_compat.run.trials import record_trial
from shardgate_compat.templates.trial import Trial, trainer_arguments, with_setup

Question = Callable[[TrialCase], Iterator[Verdict]]
T = TypeVar("T")


class Launches(Protocol):
    """What the checks need of a launcher. `ranks.Launcher` says what the arguments mean."""

    def run(
        self, fn: Callable[..., T], *args: Any, world: int, deadline: float, device: str, join: bool = True
    ) -> list[T]: ...


class Bench:
    def __init__(
        self, job: Job, plan: Plan, launcher: Launches, truths: dict[tuple[str, int, float], Truth]
    ) -> None:
        """`truths` is shared between the benches of a plan, so that subjects share the work."""
        self.job, self.plan, self._launcher, self._truths = job, plan, launcher, truths
        #: What results are labelled with.
        self._planned = job
        #: By the trials that are alike but for their variant, and then by variant and attempt.
        self._runs: dict[str, dict[tuple[str, int], TrialCase | RanksFailed | Unchecked]] = {}

    @property
    def subject(self) -> SubjectEntry:
        return SUBJECTS[self.job.subject]

    @property
    def specimen(self) -> Specimen:
        return load_specimen(self.job.model, self.job.seed, self.plan.directory)

    @property
    def truth(self) -> Truth:
        return self.truth_of(self.job)

    def truth_of(self, job: Job) -> Truth:
        trainer = trainer_arguments(job)
        if trainer.get("neftune_noise_alpha"):
            raise Unchecked("There is no float64 reference for NEFTune, which adds random noise.")
        key = (job.model, job.seed, float(trainer.get("label_smoothing_factor", 0.0)))
        if key not in self._truths:
            self._truths[key] = Truth(
                load_specimen(job.model, job.seed, self.plan.directory), smoothing=key[2]
            )
        return self._truths[key]

    def with_setup(self, **changes: Any) -> Bench:
        """This job with some fields of its setup changed, for a check that needs a precision of its own."""
        bench = Bench(with_setup(self.job, **changes), self.plan, self._launcher, self._truths)
        bench._planned = self._planned
        return bench

    def judge(self, check: str, trial: Trial, question: Question) -> list[Result]:
        """A result for each cause that `question` finds in this trial, the worst first."""
        verdicts = confirm(lambda attempt: question(self.observe(trial, attempt)))
        return [self._result(check, trial, verdict) for verdict in verdicts]

    def _result(self, check: str, trial: Trial, verdict: Verdict) -> Result:
        if (
            verdict.status == "pass"
            and trial.recipe.optimizer_in_config
            and self.job.setup.optimizer_replaced
        ):
            reason = (
                f"{trial.recipe.title} ran in place of the config's optimizer, which shardgate cannot run."
            )
            verdict = Verdict("unchecked", reason)
        result = label(self._planned, check, advised(check, verdict), trial.variant)
        if trial.thresholds:
            result = dataclasses.replace(result, variant_kind="bucket")
        case = self._runs_like(trial).get((trial.variant, 0))
        if not isinstance(case, TrialCase):
            return result
        account, notes = case.accounts[0], result.notes + case.accounts[0].notes
        if case.product_eps and trial.job.setup.precision == "fp32":
            kind = "TF32" if case.product_eps == TF32_EPS else "bf16"
            notes += (f"Matrix products ran in {kind}. The tolerance allows for it.",)
        return dataclasses.replace(
            result,
            notes=notes,
            adjustments=tuple(dict.fromkeys(trial.recipe.adjustments + account.adjustments)),
            shims=account.shims,
            engagement=prove_engagement(case),
        )

    def scenario(
        self,
        check: str,
        variant: str,
        body: Callable[..., T],
        *arguments: Any,
        decide: Callable[[list[T]], Verdict],
        world: int | None = None,
        join: bool = True,
        **fields: Any,
    ) -> Result:
        """`scenario_all`, for a `decide` that returns one verdict."""
        results = self.scenario_all(
            check, variant, body, *arguments, decide=decide, world=world, join=join, **fields
        )
        return results[0]

    def scenario_all(
        self,
        check: str,
        variant: str,
        body: Callable[..., T],
        *arguments: Any,
        decide: Callable[[list[T]], Verdicts],
        world: int | None = None,
        join: bool = True,
        **fields: Any,
    ) -> list[Result]:
        """For what is no training run: `decide` on each rank's value of ``body(job, *arguments)``.

        The subject's shims are in place, and `body` may raise `Unchecked`. `fields` are set in the result.
        """
        shims: set[str] = set()

        def attempt(_: int) -> Verdicts:
            returned = self._on_ranks(_shimmed, body, self.job, *arguments, world=world, join=join)
            shims.update(*(used for _, used in returned))
            return decide([value for value, _ in returned])

        results = [label(self._planned, check, verdict, variant) for verdict in confirm(attempt)]
        fields.setdefault("precision", self.job.setup.precision)
        return [dataclasses.replace(result, shims=tuple(sorted(shims)), **fields) for result in results]

    def observe(self, trial: Trial, attempt: int = 0) -> TrialCase:
        """Raises `RanksFailed` or `Unchecked`, the same each time it is asked."""
        runs, key = self._runs_like(trial), (trial.variant, attempt)
        if key not in runs:
            try:
                runs[key] = self._launch(trial)
            except (RanksFailed, Unchecked) as failure:
                runs[key] = failure
        if isinstance(run := runs[key], Exception):
            raise run
        return run

    def _runs_like(self, trial: Trial) -> dict[tuple[str, int], TrialCase | RanksFailed | Unchecked]:
        return self._runs.setdefault(repr((trial.job, trial.idle_group)), {})

    def _launch(self, trial: Trial) -> TrialCase:
        earliest = list(self._runs_like(trial).values())[:2]
        if len(earliest) == 2 and all(isinstance(run, RanksFailed) for run in earliest):
            # Every further run would fail alike, and a hang costs a whole deadline each time.
            raise Unchecked(
                f"Not run, because {self.job.subject} did not get through its first run.", DROPPED
            )
        # A model that fails in one process must not be blamed on the subject.
        truth = self.truth_of(trial.job)
        rehearse(truth, trial)
        try:
            events = self._on_ranks(record_trial, trial)
        except RanksFailed as failed:
            self._rule_out_arguments(trial, failed)
            raise
        case = TrialCase(trial, truth, Recording.read([pickle.loads(own) for own in events]))
        prove_engagement(case)
        return case

    def _rule_out_arguments(self, trial: Trial, failed: RanksFailed) -> None:
        """Nothing has validated the user's Trainer arguments, so an error that they cause is no fault."""
        given = self._planned.setup.trainer.keys() & trainer_arguments(trial.job).keys()
        if not given or failed.worst.kind != "raised" or blame(failed).status != "fault":
            return
        ours = {name: value for name, value in trial.job.setup.trainer.items() if name not in given}
        with contextlib.suppress(RanksFailed):
            self._on_ranks(record_trial, dataclasses.replace(trial, job=with_setup(trial.job, trainer=ours)))
            names = ", ".join(f"trainer.{name}" for name in sorted(given))
            raise Unchecked(
                f"The run fails with {names}, and works without: {failed.worst.summary.rstrip('.')}. "
                "Check what was given to --set against this release's TrainingArguments."
            )

    def _on_ranks(
        self, body: Callable[..., T], *arguments: Any, world: int | None = None, join: bool = True
    ) -> list[T]:
        returned = self._launcher.run(
            _or_declined,
            body,
            *arguments,
            world=world or self.job.world,
            deadline=self.plan.deadline,
            device=self.job.device,
            join=join,
        )
        for value in returned:
            if isinstance(value, (Unchecked, BadInput)):
                raise value
        return cast(list[T], returned)


def _or_declined(body: Callable[..., T], *arguments: Any) -> T | Unchecked | BadInput:
    """What a rank declines is returned, so that it is not taken for a crash."""
    try:
        return body(*arguments)
    except (Unchecked, BadInput) as declined:
        return declined


def _shimmed(body: Callable[..., T], job: Job, *arguments: Any) -> tuple[T, set[str]]:
    used: set[str] = set()
    if job.device == "cpu":
        install_shims(used)
    return body(job, *arguments), used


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
