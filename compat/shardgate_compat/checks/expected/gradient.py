"""The optimizer gets the gradient of the float64 reference, clipped to the limit that was asked for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from shardgate_compat.checks.advice import by_design
from shardgate_compat.checks.expected.case import ComparedStep, TrialCase
from shardgate_compat.checks.expected.steps import ExpectedStep
from shardgate_compat.checks.findings import gradient_faults
from shardgate_compat.models.specimen import parts_outside
from shardgate_compat.models.tasks import LENGTH
from shardgate_compat.oracle.diagnosis import judge_gradient
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL, effect_of
from shardgate_compat.oracle.locate import locate
from shardgate_compat.oracle.optimizers import true_optimizer
from shardgate_compat.oracle.recipe import ParameterGroup
from shardgate_compat.oracle.weighting import MEAN_OF_MEANS, TOKEN_MEAN
from shardgate_compat.protocol import Impact, shapes
from shardgate_compat.protocol.catalog import MINIATURES
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent
from shardgate_compat.templates.trial import Trial, own_training

#: The variants of a run whose clipping must act, and must not.
BITES, SPARES = "limit below the norm", "limit above the norm"
_NAMED = 5


def unclipped(case: TrialCase) -> Iterator[Verdict]:
    notes, worst = _notes(case), worst_step(case.steps).seen
    if worst.excess > 1:
        impact, effect = _effect(case)
        for fault in gradient_faults(judge_steps(case.trial, case.steps)):
            yield replace(fault, impact=impact, effect=effect, notes=notes)
    elif case.trial.subject.token_mean:
        yield _weighted_by_design(replace(worst.verdict(), notes=notes), case.steps[0].expected)
    else:
        yield replace(worst.verdict(), notes=notes)


def clipped(case: TrialCase) -> Iterator[Verdict]:
    trial, limit = case.trial, case.trial.recipe.clip
    bites = any(step.expected.gradient.norm() > limit for step in case.steps)
    if trial.variant == (SPARES if bites else BITES):
        raise Unchecked(f"The gradient's norm varies too much to put a {trial.variant}.")
    yield judge_clipping(trial, worst_step(case.steps))


def judge_clipping(trial: Trial, step: ComparedStep) -> Verdict:
    seen, limit = step.seen, trial.recipe.clip
    if seen.excess <= 1:
        return seen.verdict()
    norm, left = float(step.expected.gradient.norm()), float(seen.observed.norm())
    if seen.fits(step.expected.gradient) and norm > limit:
        cause = "not-clipped"
        reason = f"The gradient was not clipped: its norm is {norm:.3g} and the limit {limit:.3g}."
    elif seen.is_multiple:
        cause = "clip-factor"
        reason = (
            f"A gradient of norm {norm:.3g} under a limit of {limit:.3g} came out with a norm of {left:.3g}."
        )
    else:
        cause, reason = locate(trial.circumstances, seen, "clipped gradient")
        reason += " Every element must shrink by one factor, from the norm over all ranks."
    return replace(seen.verdict(), cause=cause, reason=reason)


def of_own_run(case: TrialCase) -> Iterator[Verdict]:
    """With the config's optimizer and limit, and weights that have moved further."""
    trial = case.trial
    verdicts = clipped(case) if trial.recipe.clip else gradient_faults(judge_steps(trial, case.steps))
    yield from (verdict for verdict in verdicts if verdict.status == "fault")


def of_short_window(case: TrialCase) -> Iterator[Verdict]:
    trial, verdict = case.trial, next(unclipped(case))
    if verdict.status != "pass" or not trial.subject.underweights_last_window:
        yield verdict
        return
    share = 1 - trial.shortfall / trial.job.setup.accumulate
    reason = (
        "By design accelerate divides by the whole accumulation count in a short window too, so the "
        f"gradient of {trial.variant} is {share:.2f} times their mean."
    )
    effect = "It barely changes the model that you get: one step in each epoch has a smaller gradient."
    fix = "Make an epoch's number of micro-batches a multiple of the accumulation count."
    yield by_design(verdict, "short-window", 1 - share, reason, effect, fix)


def with_first_label(case: TrialCase) -> Iterator[Verdict]:
    verdict, share = next(unclipped(case)), (LENGTH - 1) / LENGTH
    if verdict.cause == "scale" and abs((verdict.scale or 0) - share) <= 0.01:
        reason = (
            f"The first label of each row is counted but never predicted: on rows of {LENGTH} tokens the "
            f"gradient is {verdict.scale:.3f} times the true one. Set that label to -100."
        )
        verdict = replace(verdict, reason=reason, cause="first-label")
    yield verdict


def reported_norm(case: TrialCase) -> Iterator[Verdict]:
    for step in case.steps:
        # A norm errs by no more than its vector does.
        tolerance = step.seen.tolerance
        number, true = step.expected.number, float(step.expected.gradient.norm())
        for rank, account in enumerate(case.accounts):
            _, norm = account.logged[number - 1]
            if norm is None:
                raise Unchecked(f"{case.trial.job.subject} reports no gradient norm with this config.")
            if (error := abs(norm / true - 1)) <= tolerance:
                yield Verdict("pass", error=error, tolerance=tolerance)
                continue
            reason = (
                f"At step {number}, rank {rank} reports a gradient norm of {norm:.4g}. "
                f"It is {true:.4g} before clipping to {case.trial.recipe.clip:.4g}."
            )
            yield Verdict("fault", reason, "norm", error=error, tolerance=tolerance, scale=norm / true)


def worst_step(steps: list[ComparedStep]) -> ComparedStep:
    return max(steps, key=lambda step: step.seen.excess)


def judge_steps(trial: Trial, steps: list[ComparedStep]) -> Iterator[Verdict]:
    previous = None
    for step in steps:
        number = step.expected.number
        verdict = judge_gradient(
            trial.circumstances, step.expected, step.seen, previous, skipped=step.skipped
        )
        if previous and verdict.status == "fault":
            verdict = replace(
                verdict, reason=f"{verdict.reason} It starts at step {number}.", starts_at=number
            )
        yield verdict
        previous = step.seen


def _effect(case: TrialCase) -> tuple[Impact, str]:
    job, truth = case.trial.job, case.truth
    recipe = own_training(job, case.trial.directory).recipe
    if not (recipe.optimizer_in_config and job.setup.optimizer_replaced):
        with contextlib.suppress(Unchecked):
            build = true_optimizer(recipe, [ParameterGroup(truth.layout.names, 1.0, 0.0)])
            steps = [step.seen for step in case.steps]
            return effect_of(steps, truth.initial, build, recipe.title, recipe.clip)
    return "result", "It changes the model that you get, unless your optimizer hides it, which is not known."


def _weighted_by_design(passed: Verdict, expected: ExpectedStep) -> Verdict:
    """For a subject that takes the mean over all tokens where the model and the arguments let it."""
    tokens = expected.under(TOKEN_MEAN)
    if torch.allclose(expected.weights, tokens.weights):
        return passed
    gap = float((expected.gradient - tokens.gradient).norm() / tokens.gradient.norm())
    fix = "Have the model's forward take num_items_in_batch, and divide its summed loss by that."
    return by_design(
        passed,
        expected.promise,
        gap,
        f"By design this is a mean of means. Its gradient is {percent(gap)} from the mean over all tokens.",
        f"{CHANGES_THE_MODEL} Tokens count for more in micro-batches that have few labels.",
        fix if expected.promise == MEAN_OF_MEANS else "Set average_tokens_across_devices=True.",
    )


def _notes(case: TrialCase) -> tuple[str, ...]:
    notes = [case.truth.own_loss] if case.truth.own_loss else []
    # Our own models have an unused layer on purpose.
    if case.trial.job.model not in MINIATURES and not case.trial.job.model.startswith(shapes.PREFIX):
        used = {name for step in case.steps for part in step.expected.exact for name in part.used}
        if idle := parts_outside(case.truth.specimen.template, used):
            named = ", ".join(idle[:_NAMED])
            if len(idle) > _NAMED:
                named += f" and {len(idle) - _NAMED} more"
            notes.append(f"Not checked, because these samples give them no gradient: {named}.")
    return tuple(notes)
