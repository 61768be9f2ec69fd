"""Each step moves the weights as the config's optimizer should."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from shardgate_compat.checks.advice import by_design
from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.readings import ExpectedStep, allowed_runs, expectations
from shardgate_compat.checks.training import trials
from shardgate_compat.checks.training.gradients import trace_to_gradient
from shardgate_compat.oracle.effect import MASKED_BELOW
from shardgate_compat.oracle.expectation import clip_factor
from shardgate_compat.oracle.layout import Layout
from shardgate_compat.oracle.locate import locate
from shardgate_compat.oracle.optimizers import Stepper, true_optimizer, true_options
from shardgate_compat.oracle.recipe import Recipe
from shardgate_compat.oracle.tolerance import MARGIN, Comparison, measure_noise
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent
from shardgate_compat.subjects.trial import Observation, Trial

#: Kernels take betas in fp32, where 1 - 0.999 is off by about this much.
_HYPERPARAMETER_ROUNDING = 1e-5


@dataclass(frozen=True)
class _Update:
    true: Tensor
    twin: Tensor
    #: The elements whose update does not hang on the gradient's noise.
    steady: Tensor


def check(bench: Bench) -> Iterator[Result]:
    trial = trials.own_training(bench)
    true_options(trial.recipe)
    yield bench.judge("optimizer", trial, decide)


def decide(bench: Bench, trial: Trial, ranks: Ranks) -> Verdict:
    faults = []
    for steps in allowed_runs(trial, expectations(bench.truth, trial, ranks)):
        if (verdict := _against(bench, trial, ranks, steps)).status == "pass":
            return verdict
        faults.append(verdict)
    return min(faults, key=lambda fault: fault.error or 0.0)


def _against(bench: Bench, trial: Trial, ranks: Ranks, steps: list[ExpectedStep]) -> Verdict:
    layout, groups = bench.truth.layout, ranks[0].groups
    if any(len(step.ranks[0].lrs) != len(groups) for step in steps):
        reason = (
            f"The optimizer has {len(steps[0].ranks[0].lrs)} parameter groups, and was given {len(groups)}."
        )
        return Verdict("fault", reason, "groups")
    # torch skips a parameter that took no part, and ZeRO gives it a gradient of zero. Both are right.
    trained = frozenset(name for group in groups for name in group.names)
    conventions = (False, True) if any(trained - step.used for step in steps) else (False,)
    candidates = [_updates(trial, layout, ranks[0], steps, skip_idle) for skip_idle in conventions]
    observed = [
        layout.flatten(s.ranks[0].after.master) - layout.flatten(s.ranks[0].before.master) for s in steps
    ]
    compared = []
    for step, seen, update in zip(steps, observed, _closest(layout, observed, candidates), strict=True):
        if update.true.any():
            compared.append((step.number, _compare(layout, step, seen, update)))
        elif seen.any():
            return Verdict(
                "fault", f"Step {step.number} moved the weights at a learning rate of 0.", "update"
            )
    if not compared:
        raise Unchecked("The learning rate was 0 on every step.")
    number, worst = next((c for c in compared if c[1].excess > 1), max(compared, key=lambda c: c[1].excess))
    if worst.excess <= 1:
        primed = ranks[0].primed and trial.recipe.optimizer in ("adam", "adamw")
        return _primed(worst.verdict(), trial.recipe) if primed else worst.verdict()
    what = f"{trial.recipe.title} update of step {number}"
    cause, reason = "update-scale", f"The {what} is {worst.scale:.4g} times the true one."
    if not worst.fits(worst.scale * worst.truth):
        cause, reason = "update", locate(trial.circumstances, worst, what)[1]
    fault = dataclasses.replace(worst.verdict(), cause=cause, reason=reason)
    return trace_to_gradient(bench, fault, maskable=worst.error < MASKED_BELOW)


def _primed(passed: Verdict, recipe: Recipe) -> Verdict:
    beta1, beta2 = recipe.options.get("betas", (0.9, 0.999))
    first = (1 + beta2) ** 0.5 / (1 + beta1)
    return by_design(
        passed,
        "primed",
        abs(1 - first),
        "By design DeepSpeed steps this optimizer once on zeros during set-up, so Adam's bias correction "
        f"is a step ahead: the first update is {first:.2f} times torch's.",
        "It barely changes the model that you get: the difference fades within the first steps.",
        "Nothing, unless you compare the first steps with a run without DeepSpeed.",
    )


def _updates(
    trial: Trial, layout: Layout, observation: Observation, steps: list[ExpectedStep], skip_idle: bool
) -> list[_Update]:
    """Adam and Lion give the sign of a tiny gradient a full step, so noise there says nothing about them.

    Two more optimizers run on the gradient plus and minus its noise. Where they part, elements are left out.
    """
    groups = observation.groups
    build = true_optimizer(trial.recipe, groups)
    true, above, below = (Stepper(build, layout) for _ in range(3))
    twin = Stepper(build, layout, torch.float32)
    if observation.primed:
        zeros = torch.zeros_like(steps[0].gradient)
        for stepper in (true, above, below, twin):
            stepper.update(zeros, zeros, [0.0] * len(groups), frozenset())
    roots = torch.tensor(layout.sizes).sqrt()
    found = []
    for step in steps:
        seen = step.ranks[0]
        weights = layout.flatten(seen.before.master)
        idle = frozenset(layout.names) - step.used if skip_idle else frozenset()
        exact, rounded = (clip_factor(g, trial.recipe.clip) * g for g in (step.gradient, step.twin))
        slip = layout.spread(layout.norms(rounded - exact) / roots).maximum((rounded - exact).abs() / 2)
        slip = MARGIN / 2 * slip * ((exact != 0) | (rounded != 0))
        update = true.update(weights, exact, seen.lrs, idle)
        swing = above.update(weights, exact + slip, seen.lrs, idle) - below.update(
            weights, exact - slip, seen.lrs, idle
        )
        moved = layout.split(weights + twin.update(weights, rounded, seen.lrs, idle))
        stored = layout.flatten({name: w.to(seen.after.master[name].dtype) for name, w in moved.items()})
        # The cut tightens with the precision, so that what is left errs about as little as the gradient.
        cut = 4 * step.arithmetic.roundoff**0.5
        steady = swing.abs() <= cut * layout.spread(layout.norms(update) / roots)
        found.append(_Update(update, stored - weights, steady))
    return found


def _closest(layout: Layout, observed: list[Tensor], candidates: list[list[_Update]]) -> list[_Update]:
    """For each tensor, the convention that it follows more closely over the whole run."""
    gaps = [
        layout.norms(torch.stack(observed) - torch.stack([u.true for u in updates])) for updates in candidates
    ]
    first = layout.spread(gaps[0] <= gaps[-1])
    return [
        _Update(a.true.where(first, b.true), a.twin.where(first, b.twin), a.steady.where(first, b.steady))
        for a, b in zip(candidates[0], candidates[-1], strict=True)
    ]


def _compare(layout: Layout, step: ExpectedStep, observed: Tensor, update: _Update) -> Comparison:
    if (kept := float(update.steady.double().mean())) < 0.25:
        raise Unchecked(
            f"In this precision only {percent(kept)} of the update stands clear of the gradient's noise."
        )
    true, twin = update.true * update.steady, update.twin * update.steady
    unit = max(_HYPERPARAMETER_ROUNDING, 2 * step.arithmetic.roundoff)
    noise = measure_noise(layout, true, twin, true.view(1, -1), twin.view(1, -1), unit)
    return Comparison(layout, observed * update.steady, true, noise)
