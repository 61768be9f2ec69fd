"""How much of a wrong gradient would reach the weights under the user's own optimizer and clipping."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from shardgate_compat.oracle.expectation import clip_factor
from shardgate_compat.oracle.optimizers import OptimizerFactory, Stepper
from shardgate_compat.oracle.tolerance import MARGIN, Comparison
from shardgate_compat.protocol import Impact
from shardgate_compat.protocol.verdict import percent

CHANGES_THE_MODEL = "It changes the model that you get."
#: An update that is further off than this is never called masked.
MASKED_BELOW = 0.1


def effect_of(
    steps: Sequence[Comparison], weights: Tensor, build: OptimizerFactory, title: str, clip: float = 0.0
) -> tuple[Impact, str]:
    """The impact and the sentences, from stepping an optimizer on the true and on the observed gradients.

    `steps` are unclipped gradients, `weights` is flat, and `title` names the optimizer. Give several steps
    if there are: Adam's first update keeps only the gradient's signs, and so hides more than later ones.
    """
    if not all(step.observed.isfinite().all() for step in steps):
        return "result", f"{CHANGES_THE_MODEL} Nothing hides it: the weights would become NaN."
    hidden = min(MASKED_BELOW, max(step.error for step in steps) / 4)

    def hides(left: float) -> str:
        return "hides it" if left < hidden else "does not hide it"

    alone = clipped = _update_error(steps, weights, build, clip=0.0)
    clipping = "Clipping is off."
    if clip:
        # Whether the limit is reached depends on the real model, so take the case in which it always is.
        least = min(float(vector.norm()) for step in steps for vector in (step.truth, step.observed))
        clipped = _update_error(steps, weights, build, clip=least / 2)
        clipping = f"Clipping {hides(clipped)} on steps whose norm is above {clip:g}: {percent(clipped)} off."
    said = f"{title} {hides(alone)}: its update is {percent(alone)} off. {clipping}"
    if alone < hidden and clipped < hidden:
        return "masked", f"It barely changes the model that you get. {said}"
    return "result", f"{CHANGES_THE_MODEL} {said}"


def _update_error(
    steps: Sequence[Comparison], weights: Tensor, build: OptimizerFactory, clip: float
) -> float:
    layout = steps[0].layout

    def updates(gradients: list[Tensor]) -> Tensor:
        stepper = Stepper(build, layout)
        # Decay is the same on both sides, and would make any error look smaller. A warm-up starts at 0.
        for group in stepper.optimizer.param_groups:
            group["weight_decay"] = 0.0
        lrs = [1.0] * len(stepper.optimizer.param_groups)
        return torch.stack([stepper.update(weights, clip_factor(g, clip) * g, lrs) for g in gradients])

    # Adam turns mere noise on a tiny gradient into a full step, which is not the fault's doing.
    sizes = torch.tensor(layout.sizes).sqrt()
    noise = torch.stack([layout.spread(MARGIN * step.noise.floors / sizes) for step in steps])
    clear = torch.stack([torch.maximum(step.truth.abs(), step.observed.abs()) for step in steps]) > noise
    right, wrong = updates([step.truth for step in steps]), updates([step.observed for step in steps])
    return round(float(((wrong - right) * clear).norm() / (right * clear).norm()), 4)
