"""Every stage of a pipeline gets the true gradient, and train_batch returns the true loss."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterator

import torch

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.engine.scenarios.pipeline_steps import judge
from shardgate_compat.checks.engine.scenarios.pipeline_trial import PipelineTrial, pipeline_trial, stage_of
from shardgate_compat.checks.expected.case import ComparedStep
from shardgate_compat.checks.expected.gradient import judge_steps
from shardgate_compat.checks.expected.loss import allowed_error
from shardgate_compat.checks.expected.steps import ExpectedStep
from shardgate_compat.oracle.diagnosis import describe_scale, fit_weights
from shardgate_compat.oracle.tolerance import Comparison
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Verdict


def check(bench: Bench) -> Iterator[Result]:
    separate = gradients(bench, tied=False)
    yield from separate
    worst, *others = gradients(bench, tied=True)
    yield follow(worst, separate[0])
    yield from others


def gradients(bench: Bench, *, tied: bool) -> list[Result]:
    return judge(bench, "pipeline", pipeline_trial(bench.job, tied=tied), decide)


def follow(result: Result, simpler: Result) -> Result:
    """A fault that a simpler run shows too is given that run's cause, which is the clearer."""
    if result.status != "fault" or simpler.status != "fault" or result.reason == simpler.reason:
        return result
    reason = f"It follows from the gradient with {simpler.variant}. {simpler.reason}"
    return dataclasses.replace(
        result, cause=simpler.cause, scale=simpler.scale, starts_at=simpler.starts_at, reason=reason
    )


def by_stage(trial: PipelineTrial, seen: Comparison) -> torch.Tensor:
    """A row for each stage: its part of truth, and zeros elsewhere."""
    stages = seen.layout.spread(torch.tensor([stage_of(name) for name in seen.layout.names]))
    return seen.truth * (stages == torch.arange(trial.stages).view(-1, 1))


def decide(trial: PipelineTrial, steps: list[ComparedStep], losses: list[float]) -> Iterator[Verdict]:
    for step, verdict in zip(steps, judge_steps(trial, steps), strict=True):
        if verdict.status == "fault" and (reason := _stage_scales(trial, step.seen)):
            if verdict.starts_at > 1:
                reason += f" It starts at step {verdict.starts_at}."
            verdict = dataclasses.replace(verdict, cause="stage-scale", reason=reason)
        yield verdict
    if wrong_loss := _wrong_loss([step.expected for step in steps], losses):
        yield wrong_loss


def _wrong_loss(steps: list[ExpectedStep], losses: list[float]) -> Verdict | None:
    observed = torch.tensor([losses[step.number - 1] for step in steps], dtype=torch.float64)
    allowed = allowed_error(steps, observed)
    for step, seen in zip(steps, observed.tolist(), strict=True):
        true = statistics.fmean(part.loss for part in step.exact)
        if not abs(seen - true) <= allowed:
            reason = (
                f"The loss is not the mean over the batch. It reads {seen:.5g} where truth is {true:.5g}."
            )
            return Verdict("fault", reason, "loss", error=abs(seen / true - 1), tolerance=allowed / true)
    return None


def _stage_scales(trial: PipelineTrial, seen: Comparison) -> str:
    """Stages that are each right but for a factor, and not all by the same one."""
    if not seen.observed.isfinite().all() or seen.is_multiple:
        return ""
    parts = by_stage(trial, seen)
    scales = fit_weights(parts, seen.observed)
    if not seen.fits(scales @ parts):
        return ""
    # A stage is wrong if the fit is lost without its factor.
    without = torch.where(torch.eye(trial.stages, dtype=torch.bool), 1.0, scales) @ parts
    run = trial.circumstances
    sentences = [
        f"Stage {stage}'s gradient is {describe_scale(scale, run) if abs(scale) > 1e-9 else 'zero'}."
        for stage, scale in enumerate(scales.tolist())
        if not seen.fits(without[stage])
    ]
    return " ".join(sentences)
