"""What one step should have produced, from the samples that the ranks were seen to be fed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shardgate_compat.models.tasks import Batch, select
from shardgate_compat.oracle import contract
from shardgate_compat.oracle.truth import Arithmetic, Evaluation, Truth
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.subjects.deepspeed_config import loss_scale
from shardgate_compat.subjects.trial import DTYPES, Observation, Step, Trial

_DTYPE_NAMES = DTYPES | {"bfp16": torch.bfloat16}
_HEADROOM = 4


@dataclass(frozen=True)
class Expectation:
    """Truth and its twin for one step. Lists run over the ranks, and within each over the micro-batches."""

    #: Counted from 1, as a training log counts.
    number: int
    #: The step as each rank saw it.
    ranks: tuple[Step, ...]
    exact: list[Evaluation]
    rounded: list[Evaluation]
    #: The number of labels by [rank, micro-batch].
    counts: Tensor
    promise: str
    #: What the weights add up to.
    share: float
    arithmetic: Arithmetic

    def under(self, promise: str) -> Expectation:
        return dataclasses.replace(self, promise=promise)

    @cached_property
    def weights(self) -> Tensor:
        return self.share * contract.weighting(self.promise, self.counts)

    @cached_property
    def parts(self) -> Tensor:
        """The true gradient of each micro-batch's mean loss, one in a row."""
        return torch.stack([evaluation.gradient for evaluation in self.exact])

    @cached_property
    def terms(self) -> Tensor:
        return self.weights.view(-1, 1) * self.parts

    @cached_property
    def twin_terms(self) -> Tensor:
        return self.weights.view(-1, 1) * torch.stack([evaluation.gradient for evaluation in self.rounded])

    @cached_property
    def gradient(self) -> Tensor:
        return self.terms.sum(0)

    @cached_property
    def twin(self) -> Tensor:
        """The twin's terms, added up in the subject's dtypes."""
        scale = self.arithmetic.loss_scale
        total = torch.zeros_like(self.gradient)
        for term in self.twin_terms * scale:
            total += term
            for dtype in self.arithmetic.sums:
                total = total.to(dtype).double()
        return total / scale

    @property
    def used(self) -> frozenset[str]:
        return frozenset().union(*(evaluation.used for evaluation in self.exact))


def arithmetic_of(trial: Trial) -> Arithmetic:
    autocast = trial.backend == "ddp" and trial.dtype != torch.float32
    sums = [torch.float32 if autocast else trial.dtype]
    if trial.backend == "deepspeed":
        config = trial.job.setup.deepspeed
        named = (config.get("communication_data_type"), config.get("data_types", {}).get("grad_accum_dtype"))
        sums += [_DTYPE_NAMES[name] for name in named if name in _DTYPE_NAMES]
    return Arithmetic(trial.dtype, autocast, tuple(sums), loss_scale(trial), trial.job.device)


def rehearse(truth: Truth, trial: Trial) -> None:
    """Raises `Unchecked` if the model cannot take a step in one process, in the trial's precision."""
    batch = select(trial.samples(), tuple(range(trial.job.setup.micro_batch)))
    truth.evaluate(truth.initial, [batch], 0, arithmetic_of(trial))


def expectations(truth: Truth, trial: Trial, ranks: Sequence[Observation]) -> list[Expectation]:
    """One for each step that was taken, each from the subject's own weights, so that noise does not compound.

    A step that fp16 skipped is left out only if it came near to overflowing.
    """
    samples, arithmetic, promise = trial.samples(), arithmetic_of(trial), contract.promises(trial)[0]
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
        share = contract.share(trial, len(steps[0].rows))
        exact = truth.evaluate(weights, batches, index)
        rounded = truth.evaluate(weights, batches, index, arithmetic)
        found.append(
            Expectation(
                index + 1, steps, exact, rounded, counts.view(len(steps), -1), promise, share, arithmetic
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
    largest = torch.stack([twin.gradient for twin in twins]).abs().sum(0).max()
    return not largest * scale < torch.finfo(torch.float16).max
