"""Asks whether it matters how a step's samples are split into ranks and micro-batches.

The command runs again in one process: with the loss that its library documents, or else with all of the
step's samples in one batch. A loss that couples its samples fails that through no fault, so then it runs with
the same samples in every micro-batch, which must give the gradient of that one micro-batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from shardgate_compat.checks.command.reduction import StepComparison, read_steps
from shardgate_compat.checks.command.reruns import (
    compare,
    is_whole_factor,
    jitter,
    weights_of,
    without_dropout,
)
from shardgate_compat.checks.command.weighting import IS_A_SUM, MEAN_OF_MEANS_FIX, totals
from shardgate_compat.command.events import Dropout, Framework, LossInputs
from shardgate_compat.command.recording import Recording
from shardgate_compat.command.spec import Experiment
from shardgate_compat.models.tasks import IGNORED
from shardgate_compat.observe.events import Epoch
from shardgate_compat.observe.fingerprints import digest
from shardgate_compat.oracle.diagnosis import describe_scale, fit_weights
from shardgate_compat.oracle.locate import locate
from shardgate_compat.oracle.tolerance import MARGIN, Comparison
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent
from shardgate_compat.run.runs import Runs

#: A smaller dependence on the split is not worth a warning.
_NOTEWORTHY = 1e-3
#: Other weights for the micro-batches explain a gradient if they fit this many times better than one factor.
_BETTER_FIT = 4
_NOISY = "The loss draws random numbers, so one large batch was not compared."


@dataclass(frozen=True)
class Answer:
    """How one step compares with its reference run."""

    comparison: StepComparison
    reference: StepComparison
    compared: Comparison
    #: "same", "scale", "weights" (the micro-batches count otherwise), or "other".
    kind: str


class Split:
    def __init__(
        self, runs: Runs, run: Recording, comparisons: Sequence[StepComparison], loaders: list[int]
    ) -> None:
        """`loaders` are the ranks that have samples of their own."""
        self._runs, self._run, self._loaders = runs, run, loaders
        #: What the verdict rests on.
        self.compared: Comparison | None = None
        #: A sentence for each experiment that failed.
        self.failures: list[str] = []
        self._framework = next(iter(run.of(Framework)), None)
        steps_each_batch = self._framework is not None and self._framework.promises.steps_each_batch
        self._generates = self._framework is not None and self._framework.generates
        self._comparisons = _of_first_optimizer(comparisons)[: 3 if steps_each_batch else 1]

    @cached_property
    def documented(self) -> list[Answer]:
        """Empty if no loss is documented, or the job's is not that one."""
        if not (self._framework and self._framework.documented):
            return []
        answers = self._as_documented(self._run, self._compared_steps(self._comparisons))
        if not answers and not self.failures and self._run.of(Dropout):
            # A GPU has a generator of its own, and a trainer may draw in another order than our formula.
            answers = self._as_documented(*self._undropped)
        return answers

    def _compared_steps(self, comparisons: Sequence[StepComparison]) -> Sequence[StepComparison]:
        return comparisons[: 3 if self._generates else 2]

    @cached_property
    def _undropped(self) -> tuple[Recording, Sequence[StepComparison]]:
        comparisons = self._compared_steps(self._comparisons)
        run = without_dropout(self._runs, self._run, len(comparisons))
        if run is not self._run:
            comparisons = _of_first_optimizer(read_steps(run))
        return run, comparisons

    def _as_documented(self, run: Recording, comparisons: Sequence[StepComparison]) -> list[Answer]:
        steps = [_loss_calls(comparison) for comparison in comparisons]
        inputs = tuple(tuple(call.inputs for call in step) for step in steps)
        states = tuple(call.random_state for step in steps for call in step) if run.of(Dropout) else ()
        experiment = Experiment(_weights(run, comparisons), inputs=inputs, random_states=states)
        answers = self._ask(run, comparisons, experiment)
        return answers if all(answer.kind != "other" for answer in answers) else []

    @cached_property
    def one_batch(self) -> list[Answer]:
        """Empty if there is nothing to join."""
        if not self._comparisons or len(self._samples(self._run, self._comparisons[0], joined=True)) < 2:
            return []
        return self._in_one_batch(*self._undropped, steady=False)

    def _in_one_batch(
        self, run: Recording, comparisons: Sequence[StepComparison], *, steady: bool
    ) -> list[Answer]:
        samples = tuple(self._samples(run, comparison, joined=True) for comparison in comparisons)
        if not samples or not all(samples) or len(samples[0]) < 2:
            return []
        experiment = Experiment(_weights(run, comparisons), samples, self._dataset, steady=steady)
        return self._ask(run, comparisons, experiment)

    def _without_noise(self) -> Answer | None:
        """One batch against the job, where every sample gets the same noise in both."""
        run = self._again(Experiment(((),), steady=True), "with the same noise for every sample")
        return next(iter(self._in_one_batch(run, _first(run), steady=True)), None)

    def _again(self, experiment: Experiment, how: str) -> Recording:
        run = self._runs.again("echo", experiment)
        if run.failure:
            self.failures.append(f"The job could not be run {how}. {run.failure}")
        return run

    @property
    def answers(self) -> list[Answer]:
        return self.documented or ([] if self._generates else self.one_batch)

    @cached_property
    def verdict(self) -> Verdict | None:
        """None if no experiment tells."""
        if not self._comparisons or self._comparisons[0].step is not self._run.steps[0][0].step:
            return None
        if self.documented:
            full = [answer for answer in self.documented if _is_full(answer.comparison, self._comparisons)]
            return self.against_promise(
                max(full or self.documented, key=lambda answer: answer.kind != "same")
            )
        if self._generates:
            why = next(iter(self.failures), "This is no loss of TRL's that shardgate knows.")
            raise Unchecked(f"The gradient's weighting was not tested. {why}", "weighting")
        answer = next(iter(self.one_batch), None)
        self.compared = answer.compared if answer else None
        terms = max(len(backward.terms) for backward in self._comparisons[0].passes[0])
        if answer and answer.kind == "same" and terms < 2:
            return answer.compared.verdict()
        if len(self._loaders) * len(self._comparisons[0].passes[0]) == 1:
            return None
        echo = self._echo(answer)
        if echo is not None and echo.status == "fault":
            return echo
        if answer and answer.kind != "same" and self._draws(answer):
            if echo is not None:
                return Verdict("pass", notes=(_NOISY,))
            answer = self._without_noise()
            if answer is None or answer.kind == "other":
                return None
            self.compared = answer.compared
        if answer and answer.kind != "same" and self.failures:
            raise Unchecked(f"One batch gives another gradient, which may be meant. {self.failures[-1]}")
        return echo if answer is None else self._by_design(answer, echoed=echo is not None)

    def _draws(self, answer: Answer) -> bool:
        """An experiment hands out each batch in the random state of its seed."""
        undrawn = torch.Generator().manual_seed(self._runs.job.seed).get_state()
        return answer.reference.passes[0][0].random != digest(undrawn)

    def against_promise(self, answer: Answer) -> Verdict:
        self.compared = answer.compared
        if answer.kind == "same":
            return answer.compared.verdict()
        name = (
            self._framework.documented if self.documented and self._framework else "same samples in one batch"
        )
        if answer.kind == "scale":
            verdict = _differs(answer, f"of the {name}")
            if not counts_first_labels(answer):
                return verdict
            reason = f"{verdict.reason} The first label of each row is counted, but never predicted."
            return replace(verdict, cause="first-label", reason=reason)
        reason = f"The gradient is a mean of means: its micro-batches count otherwise than in the {name}."
        return replace(answer.compared.verdict(), status="fault", cause="mean-of-means", reason=reason)

    def _by_design(self, answer: Answer, echoed: bool) -> Verdict | None:
        """The same samples everywhere give the right gradient, and yet one batch may give another."""
        comparison, seen = answer.comparison, answer.compared
        if answer.kind == "same":
            return seen.verdict()
        if answer.kind == "scale":
            if not echoed and comparison.passes[0][0].gathers and seen.scale < 1:
                fix = (
                    "Gather with torch.distributed.nn.all_gather, which passes gradients back to "
                    "the other ranks."
                )
                return replace(_differs(answer, "of the same samples in one batch"), fix=fix)
            return Verdict("pass", notes=(IS_A_SUM,)) if echoed else None
        error = float((seen.observed / seen.scale - seen.truth).norm() / seen.truth.norm())
        error = seen.error if abs(seen.scale - 1) < 0.25 else error
        if error < _NOTEWORTHY:
            return Verdict("pass", error=error)
        size = f"The same samples in one batch give a gradient that is {percent(error)} different."
        if answer.kind == "weights":
            equal = "micro-batches or ranks are weighted equally, not by size"
            reason = f"The gradient is a mean of means: {equal}. {size}"
            return Verdict("pass", reason, "mean-of-means", error, impact="design", fix=MEAN_OF_MEANS_FIX)
        reason = (
            "The loss of a sample depends on the others in its micro-batch, as with batch norm, in-batch "
            f"negatives, expert balancing, or a term that is a mean over each micro-batch's tokens. {size}"
        )
        fix = "Nothing, if that is meant. Keep the micro-batch size when you change the number of ranks."
        return Verdict("pass", reason, "coupled", error, impact="design", fix=fix)

    def _echo(self, one_batch: Answer | None) -> Verdict | None:
        """None if the micro-batches cannot be made alike."""
        first = self._comparisons[0]
        samples = self._samples(self._run, first, joined=False)
        if not samples or first.passes[0][0].gathers:
            return None
        experiment = Experiment(((),), (samples[:1],), self._dataset)
        run = self._again(experiment, "with the same samples in every micro-batch")
        comparisons = _first(run)
        if not comparisons or comparisons[0].seen is None or not _alike(comparisons[0]):
            return None
        answers = self._ask(run, comparisons, replace(experiment, weights=_weights(run, comparisons)))
        if not answers:
            return None
        answer = answers[0]
        if answer.kind == "same":
            return answer.compared.verdict()
        world, accumulate = comparisons[0].expected.weights.shape
        # A loss that is summed over everything grows with the ranks, and is the same in one batch.
        adds_up = one_batch is not None and _near(one_batch.compared.scale * accumulate, 1)
        if answer.kind == "scale" and _near(answer.compared.scale, world) and adds_up and not self._framework:
            return Verdict("pass")
        self.compared = answer.compared
        return _differs(answer, "of one micro-batch, when all have the same samples")

    @property
    def _dataset(self) -> str:
        batch = self._comparisons[0].passes[0][0].batch
        for epoch in self._run.ranks[0].of(Epoch):
            if batch and epoch.number == batch[0]:
                return epoch.dataset
        return ""

    def _samples(self, run: Recording, comparison: StepComparison, joined: bool) -> tuple[bytes, ...]:
        """Of all ranks and micro-batches. To be `joined` in one batch, all must be known, or none is."""
        samples = []
        for number in self._loaders:
            for backward in comparison.passes[number]:
                batch = run.ranks[number].batches.get(backward.batch)
                if batch and batch.samples and (batch.joinable or not joined):
                    samples.append(batch.samples)
                elif joined:
                    return ()
        return tuple(samples)

    def _ask(
        self, run: Recording, comparisons: Sequence[StepComparison], experiment: Experiment
    ) -> list[Answer]:
        references = self._reference(experiment)
        jittered: list[StepComparison] = []
        answers = []
        for index, (comparison, reference) in enumerate(zip(comparisons, references, strict=False)):
            if (
                not reference.expected.gradient.any()
                or reference.expected.layout != comparison.expected.layout
            ):
                continue
            observed, truth = comparison.expected.gradient, reference.expected.gradient
            compared = compare(comparison, observed, truth, truth)
            if _kind(comparison, compared) in ("other", "scale") and not is_whole_factor(compared):
                jittered = jittered or self._reference(jitter(experiment, comparison))
                try:
                    compared = compare(comparison, observed, truth, jittered[index].expected.gradient)
                except Unchecked:  # As where a norm layer of the scaled model sees only two values.
                    self.failures.append("The gradient hangs too much on rounding to compare two runs by it.")
                    return []
            answers.append(Answer(comparison, reference, compared, _kind(comparison, compared)))
        return answers

    def _reference(self, experiment: Experiment) -> list[StepComparison]:
        run = self._runs.again("reference", experiment)
        if run.failure and experiment.inputs:
            self.failures.append(f"The loss that its library documents could not be computed. {run.failure}")
            return []
        if run.failure:
            reason = (
                f"The job could not be run in one process, to test the gradient's weighting. {run.failure}"
            )
            raise Unchecked(reason, "weighting")
        return _of_first_optimizer(read_steps(run))


def counts_first_labels(answer: Answer) -> bool:
    first = total = 0
    for call in _loss_calls(answer.comparison):
        if "labels" in call.inputs and call.inputs["labels"].ndim == 2:
            is_target = call.inputs["labels"] != IGNORED
            first += int(is_target[:, 0].sum())
            total += int(is_target.sum())
    return first > 0 and math.isclose(1 - answer.compared.scale, first / total, rel_tol=0.05)


def _loss_calls(comparison: StepComparison) -> list[LossInputs]:
    return [call for window in comparison.windows for call in window.of(LossInputs)]


def _of_first_optimizer(comparisons: Sequence[StepComparison]) -> list[StepComparison]:
    return [comparison for comparison in comparisons if comparison.step.optimizer == 0]


def _first(run: Recording) -> list[StepComparison]:
    """The first step of an experiment, if it got through."""
    return [] if run.failure else read_steps(run)[:1]


def _is_full(comparison: StepComparison, comparisons: Sequence[StepComparison]) -> bool:
    return len(comparison.passes[0]) == max(len(other.passes[0]) for other in comparisons)


def _near(value: float, wanted: float) -> bool:
    return math.isclose(value, wanted, rel_tol=0.02)


def _weights(run: Recording, comparisons: Sequence[StepComparison]) -> tuple[tuple[Path, ...], ...]:
    return weights_of(run, (comparison.step for comparison in comparisons))


def _kind(comparison: StepComparison, compared: Comparison) -> str:
    parts = comparison.expected.parts
    if len(parts) > 1 and not _alike(comparison):
        # Noise has no way to line up with the micro-batches, so this shows even where rounding is coarse.
        parts = parts[parts.any(dim=1)]
        weights = fit_weights(parts, compared.truth)
        left = (weights @ parts - compared.truth).norm()
        plain = (compared.observed / compared.scale - compared.truth).norm()
        uneven = weights.max() - weights.min() > (MARGIN * comparison.eps + _NOTEWORTHY) * weights.mean()
        if (
            uneven
            and left < plain / _BETTER_FIT
            and left / compared.truth.norm() < max(compared.tolerance, _NOTEWORTHY / 10)
        ):
            return "weights"
    if compared.excess <= 1:
        return "same"
    return "scale" if compared.is_multiple else "other"


def _alike(comparison: StepComparison) -> bool:
    parts = comparison.expected.parts
    allowed = max(_NOTEWORTHY, MARGIN * comparison.eps / 2)
    return bool(((parts - parts[0]).norm(dim=1) <= allowed * parts[0].norm()).all())


def _differs(answer: Answer, than: str) -> Verdict:
    seen, run = answer.compared, answer.comparison.circumstances
    if answer.kind == "scale":
        cause, reason = "scale", f"The gradient is {describe_scale(seen.scale, run)}."
    else:
        cause, reason = locate(replace(run, stage=0), seen)
    notes = (f"It is compared with the gradient {than}.",)
    mine, theirs = totals(answer.comparison), totals(answer.reference)
    ratios = [total / other for total, other in zip(mine, theirs, strict=False) if other]
    extra = [ratio for ratio in ratios if not _near(ratio, 1)]
    if answer.kind != "scale" and len(mine) == len(theirs) and 0 < len(extra) < len(ratios):
        cause = "extra-term"
        reason += (
            " One term of the loss, such as the balancing loss of the routers, is "
            f"{describe_scale(extra[0], run)}."
        )
    return replace(seen.verdict(), status="fault", cause=cause, reason=reason, notes=notes)
