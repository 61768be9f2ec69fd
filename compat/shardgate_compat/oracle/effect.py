"""How much of a wrong gradient would reach the weights under the user's own optimizer and clipping."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from shardgate_compat.oracle.optimizers import Stepper
from shardgate_compat.oracle.probe import clip_factor
from shardgate_compat.oracle.tolerance import MARGIN, Comparison
from shardgate_compat.oracle.truth import Truth
from shardgate_compat.protocol.verdict import Unchecked, percent
from shardgate_compat.subjects.recipe import Recipe
from shardgate_compat.subjects.trial import Group


def describe_effect(truth: Truth, recipe: Recipe, steps: Sequence[Comparison]) -> str:
    if not all(step.observed.isfinite().all() for step in steps):
        return "Nothing hides it: the weights would become NaN."
    error = max(step.error for step in steps)
    try:
        alone = _update_error(truth, recipe, steps, clip=0.0)
    except Unchecked:
        return ""
    said = f"{recipe.title} {_hides(alone, error)}: its update is {percent(alone)} off."
    if not recipe.clip:
        return f"{said} Clipping is off."
    # Whether the limit is reached depends on the real model, so take the case in which it always is.
    least = min(float(vector.norm()) for step in steps for vector in (step.truth, step.observed))
    clipped = _update_error(truth, recipe, steps, clip=least / 2)
    return (
        f"{said} Clipping {_hides(clipped, error)} on steps whose norm is above {recipe.clip:g}: "
        f"{percent(clipped)} off."
    )


def _hides(left: float, error: float) -> str:
    return "hides it" if left < min(0.1, error / 4) else "does not hide it"


def _update_error(truth: Truth, recipe: Recipe, steps: Sequence[Comparison], clip: float) -> float:
    layout = truth.layout

    def updates(gradients: list[Tensor]) -> Tensor:
        stepper = Stepper(recipe, [Group(layout.names, 1.0, 0.0)], layout)
        return torch.stack(
            [stepper.update(truth.initial, clip_factor(g, clip) * g, [1.0], frozenset()) for g in gradients]
        )

    # Adam turns mere noise on a tiny gradient into a full step, which is not the fault's doing.
    sizes = torch.tensor(layout.sizes).sqrt()
    noise = torch.stack([layout.spread(MARGIN * step.noise.floors / sizes) for step in steps])
    clear = torch.stack([torch.maximum(step.truth.abs(), step.observed.abs()) for step in steps]) > noise
    right, wrong = updates([step.truth for step in steps]), updates([step.observed for step in steps])
    return round(float(((wrong - right) * clear).norm() / (right * clear).norm()), 4)
