"""Puts what the ranks saw in a trial in the terms of the oracle."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardgate_compat.models.tasks import Batch, select
from shardgate_compat.models.truth import Evaluation, Truth, gradients_of
from shardgate_compat.oracle.expectation import Arithmetic, Expectation
from shardgate_compat.oracle.tolerance import Comparison
from shardgate_compat.oracle.weighting import MEAN_OF_MEANS, RANK_MEANS, TOKEN_MEAN, weighting
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.subjects.recipe import PROBE_LR
from shardgate_compat.subjects.trial import Observation, ObservedStep, Trial

_HEADROOM = 4


@dataclass(frozen=True, kw_only=True)
class ExpectedStep(Expectation):
    """One step of a trial. Lists run over the ranks, and within each over the micro-batches."""

    #: Counted from 1, as a training log counts.
    number: int
    #: The step as each rank saw it.
    ranks: tuple[ObservedStep, ...]
    exact: list[Evaluation]
    rounded: list[Evaluation]
    counts: Tensor
    promise: str

    def under(self, promise: str) -> ExpectedStep:
        weights = self.weights.sum() * weighting(promise, self.counts)
        return (
            self if promise == self.promise else dataclasses.replace(self, promise=promise, weights=weights)
        )

    def readings(self, promises: Sequence[str]) -> list[ExpectedStep]:
        """The step under each promise. None says if a balancing loss is weighted by tokens or equally."""
        found = [self.under(promise) for promise in promises]
        return found + [step._balanced_equally() for step in found if step.balancing is not None]

    def _balanced_equally(self) -> ExpectedStep:
        assert self.balancing is not None
        factors = (self.weights.mean() / self.weights).view(-1, 1)
        more = (factors - 1).flatten().tolist()
        exact, rounded = (
            [
                each.plus(factor, true.balancing)
                for each, factor, true in zip(run, more, self.exact, strict=True)
            ]
            for run in (self.exact, self.rounded)
        )
        return dataclasses.replace(
            self,
            parts=gradients_of(exact),
            rounded_parts=gradients_of(rounded),
            balancing=factors * self.balancing,
            exact=exact,
            rounded=rounded,
        )

    @property
    def used(self) -> frozenset[str]:
        return frozenset().union(*(evaluation.used for evaluation in self.exact))


def promises(trial: Trial) -> tuple[str, ...]:
    """The weightings that are right for this trial. With equal label counts they are all the same."""
    if not trial.subject.token_mean or not trial.ragged:
        return (MEAN_OF_MEANS,)
    specimen = trial.specimen
    if not (specimen.task.causal and specimen.from_transformers):
        # Trainer leaves it to such a model whether it divides by the count that it is offered.
        return (TOKEN_MEAN, MEAN_OF_MEANS, RANK_MEANS)
    if trial.job.setup.trainer.get("average_tokens_across_devices") is False:
        return (RANK_MEANS,)
    return (TOKEN_MEAN,)


def _share(trial: Trial, micro_batches: int) -> float:
    """What a step's weights add up to."""
    return micro_batches / trial.job.setup.accumulate if trial.subject.underweights_last_window else 1.0


def rehearse(truth: Truth, trial: Trial) -> None:
    """Raises `Unchecked` if the model cannot take a step in one process, in the trial's precision."""
    batch = select(trial.samples(), tuple(range(trial.job.setup.micro_batch)))
    truth.evaluate(truth.initial, [batch], 0, trial.arithmetic)


def expectations(truth: Truth, trial: Trial, ranks: Sequence[Observation]) -> list[ExpectedStep]:
    """One for each step that was taken, each from the subject's own weights, so that noise does not compound.

    A step that fp16 skipped is left out only if it came near to overflowing.
    """
    samples, promise = trial.samples(), promises(trial)[0]
    arithmetic = dataclasses.replace(trial.arithmetic, product_eps=max(rank.product_eps for rank in ranks))
    if len({tuple(len(step.rows) for step in rank.steps) for rank in ranks}) > 1:
        raise Unchecked("The ranks were not fed the same number of micro-batches.")
    found = []
    for index, steps in enumerate(zip(*(rank.steps for rank in ranks), strict=True)):
        weights = truth.layout.flatten(steps[0].before.master)
        batches = [select(samples, rows) for step in steps for rows in step.rows]
        skipped = trial.dtype == torch.float16 and not any(step.stepped for step in steps)
        if skipped and _may_overflow(truth, weights, batches, index, arithmetic):
            continue
        counts = torch.tensor([truth.specimen.task.count(batch) for batch in batches], dtype=torch.float64)
        counts = counts.view(len(steps), -1)
        choices = [chosen for step in steps for chosen in step.choices]
        exact = truth.evaluate(weights, batches, index, None, choices)
        rounded = truth.evaluate(weights, batches, index, arithmetic, choices)
        found.append(
            ExpectedStep(
                truth.layout,
                gradients_of(exact),
                gradients_of(rounded),
                _share(trial, counts.shape[1]) * weighting(promise, counts),
                arithmetic,
                balancing=gradients_of([e.balancing for e in exact if e.balancing])
                if truth.balances
                else None,
                number=index + 1,
                ranks=steps,
                exact=exact,
                rounded=rounded,
                counts=counts,
                promise=promise,
            )
        )
    if not found:
        raise Unchecked(
            f"Every step overflowed in fp16 at a loss scale of {arithmetic.loss_scale:g} or less."
        )
    return found


def _may_overflow(truth: Truth, weights: Tensor, batches: list[Batch], step: int, like: Arithmetic) -> bool:
    """Generous: the scale may have doubled at every step, and micro-batches may be summed undivided."""
    scale = _HEADROOM * like.loss_scale * 2**step
    twins = truth.evaluate(weights, batches, step, dataclasses.replace(like, loss_scale=scale))
    largest = gradients_of(twins).abs().sum(0).max()
    return not largest * scale < torch.finfo(torch.float16).max


def allowed_runs(trial: Trial, steps: list[ExpectedStep]) -> list[list[ExpectedStep]]:
    """The whole run, in each of the ways that would be right."""
    return [list(run) for run in zip(*(step.readings(promises(trial)) for step in steps), strict=True)]


def read_probe(
    truth: Truth, trial: Trial, ranks: Sequence[Observation]
) -> list[tuple[ExpectedStep, Comparison]]:
    """Each step's comparison, under whichever of the subject's promises fits the whole run best."""
    expected = expectations(truth, trial, ranks)
    for step in expected:
        if others := step.ranks[0].stepped - {"SGD"}:
            raise Unchecked(f"Reading the gradient needs plain SGD, and {min(others)} stepped in its place.")

    def read(step: ExpectedStep) -> tuple[ExpectedStep, Comparison]:
        seen = step.ranks[0]
        return step, step.compare_update(seen.before.master, seen.after.master, PROBE_LR, trial.recipe.clip)

    readings = [list(map(read, run)) for run in allowed_runs(trial, expected)]
    return min(readings, key=lambda reading: max(1.0, *(comparison.excess for _, comparison in reading)))
