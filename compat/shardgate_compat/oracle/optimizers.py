"""True optimizers, stepped on flat vectors: torch's own where it has them, else from the papers."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardgate_compat.oracle.layout import Layout
from shardgate_compat.oracle.recipe import ParameterGroup, Recipe
from shardgate_compat.protocol.verdict import Unchecked

#: Builds an optimizer for the parameters that it is given by name. It may leave some out.
OptimizerFactory = Callable[[Mapping[str, nn.Parameter]], torch.optim.Optimizer]


class _Lion(torch.optim.Optimizer):
    def __init__(self, params: Any, lr: float, betas: Any = (0.9, 0.999), weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                direction = p.grad.lerp(momentum, group["betas"][0]).sign()
                p.sub_(direction + group["weight_decay"] * p, alpha=group["lr"])
                momentum.lerp_(p.grad, 1 - group["betas"][1])


class _Lamb(torch.optim.Optimizer):
    """With DeepSpeed's bounds on the trust ratio, and its bias correction of the step size."""

    def __init__(
        self,
        params: Any,
        lr: float,
        betas: Any = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        min_coeff: float = 0.01,
        max_coeff: float = 10.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self._bounds = (min_coeff, max_coeff)

    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                steps = state["steps"] = state.get("steps", 0) + 1
                mean = state.setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 1 - beta1)
                square = state.setdefault("square", torch.zeros_like(p)).lerp_(p.grad.square(), 1 - beta2)
                direction = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * p
                trust = (
                    (p.norm() / direction.norm()).clamp(*self._bounds) if p.any() and direction.any() else 1
                )
                p.sub_(
                    trust * direction, alpha=group["lr"] * math.sqrt(1 - beta2**steps) / (1 - beta1**steps)
                )


_KINDS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "lion": _Lion,
    "lamb": _Lamb,
}
#: Options that choose a kernel, or that are given at the value at which truth has them anyway.
_NO_EFFECT = {
    "fused": (True, False),
    "foreach": (True, False),
    "bias_correction": (True,),
    "amsgrad": (False,),
}


def true_options(recipe: Recipe) -> dict[str, Any]:
    """The recipe's options as truth's optimizer takes them. Raises `Unchecked` if it cannot."""
    if recipe.optimizer not in _KINDS:
        raise Unchecked(f"shardgate has no float64 reference for the optimizer {recipe.optimizer}.")
    options = {key: value for key, value in recipe.options.items() if value not in _NO_EFFECT.get(key, ())}
    if unknown := options.keys() - inspect.signature(_KINDS[recipe.optimizer]).parameters.keys():
        raise Unchecked(
            f"shardgate has no float64 reference for {recipe.title} with {', '.join(sorted(unknown))}."
        )
    return options


def true_optimizer(recipe: Recipe, groups: Sequence[ParameterGroup]) -> OptimizerFactory:
    options = true_options(recipe)

    def build(parameters: Mapping[str, nn.Parameter]) -> torch.optim.Optimizer:
        declared = [
            {"params": [parameters[name] for name in group.names], "weight_decay": group.weight_decay}
            for group in groups
        ]
        optimizer: torch.optim.Optimizer = _KINDS[recipe.optimizer](declared, **options)
        return optimizer

    return build


class Stepper:
    """Keeps the optimizer's state from step to step, but takes the weights anew each time."""

    def __init__(self, build: OptimizerFactory, layout: Layout, dtype: torch.dtype = torch.float64) -> None:
        self._layout = layout
        zeros = layout.split(torch.zeros(sum(layout.sizes)))
        self._parameters = {name: nn.Parameter(zero.to(dtype, copy=True)) for name, zero in zeros.items()}
        self.optimizer = build(self._parameters)

    @torch.no_grad()
    def update(
        self, weights: Tensor, gradient: Tensor, lrs: Sequence[float], idle: frozenset[str] = frozenset()
    ) -> Tensor:
        """The change of `weights`. Parameters in `idle` have no gradient, which is not a gradient of zero."""
        values, gradients = self._layout.split(weights), self._layout.split(gradient)
        for name, parameter in self._parameters.items():
            parameter.copy_(values[name])
            parameter.grad = None if name in idle else gradients[name].to(parameter.dtype, copy=True)
        for group, lr in zip(self.optimizer.param_groups, lrs, strict=True):
            group["lr"] = lr
        self.optimizer.step()
        return self._layout.flatten(self._parameters) - weights
