"""The optimizers that a config can name, and pointing any optimizer at this rank's share of the weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .config import ConfigError, Recipe
from .unit import Slot, slot_of, split_of

# These look at a whole tensor, or at all of them, so a flat piece would silently give another update.
_NEED_WHOLE_TENSORS = ("Adafactor", "LBFGS", "Muon", "SparseAdam")
# State that torch's optimizers keep once for a tensor, even if that tensor is a single number.
_SCALARS = ("step", "mu_product", "eta", "mu")


class Lion(Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group, param, grad, state in _with_gradients(self, "exp_avg"):
            direction = state["exp_avg"].lerp(grad, 1 - group["betas"][0]).sign_()
            param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
            state["exp_avg"].lerp_(grad, 1 - group["betas"][1])


class Lamb(Optimizer):
    """DeepSpeed's FusedLamb, with each trust ratio taken over the whole tensor at every stage."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        limits = {"max_coeff": max_coeff, "min_coeff": min_coeff}
        super().__init__(params, {**defaults, **limits, "bias_correction": bias_correction})
        self.eps_inside_sqrt = eps_inside_sqrt
        # Turns one row of sums for each piece into sums over whole tensors. The engine replaces it.
        self.over_ranks: Callable[[list[Tensor], Tensor], Tensor] = lambda pieces, sums: sums

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        work = list(_with_gradients(self, "exp_avg", "exp_avg_sq"))
        sums = []
        for group, param, grad, state in work:
            state["step"] = state.get("step", 0) + 1
            state["exp_avg"].lerp_(grad, 1 - group["betas"][0])
            state["exp_avg_sq"].lerp_(grad * grad, 1 - group["betas"][1])
            sums.append(torch.stack([t.square().sum() for t in (param, self._update(group, param))]))
        norms = self.over_ranks([item[1] for item in work], torch.stack(sums)).sqrt().tolist() if work else []
        for (group, param, _, state), (weight, update) in zip(work, norms, strict=True):
            rate = group["lr"]
            if group["bias_correction"]:
                first, second = (1 - beta ** state["step"] for beta in group["betas"])
                rate *= second**0.5 / first
            if weight and update:
                rate *= min(max(weight / update, group["min_coeff"]), group["max_coeff"])
            param.sub_(self._update(group, param), alpha=rate)

    def _update(self, group: Mapping[str, Any], param: Tensor) -> Tensor:
        mean, square = self.state[param]["exp_avg"], self.state[param]["exp_avg_sq"]
        root = (square + group["eps"]).sqrt() if self.eps_inside_sqrt else square.sqrt() + group["eps"]
        return torch.add(mean / root, param, alpha=group["weight_decay"])


def _with_gradients(optimizer: Optimizer, *moments: str) -> Iterator[tuple[Any, Tensor, Tensor, Any]]:
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.grad is not None:
                state = optimizer.state[param]
                state.update({name: torch.zeros_like(param) for name in moments if name not in state})
                yield group, param, param.grad, state


def _adam(groups: Any, *, decoupled: bool, torch_adam: bool = False, **params: Any) -> Optimizer:
    if not params.pop("bias_correction", True) or not params.pop("fp32_optimizer_states", True):
        raise ValueError("Adam without bias correction, or without fp32 state, is not implemented")
    if not torch_adam:
        params.setdefault("weight_decay", 0.0)  # torch's AdamW has 0.01, DeepSpeed's own has none
    kind = torch.optim.AdamW if decoupled else torch.optim.Adam
    # torch gave its fused Adam and its fused Adagrad a kernel for the host in the same release.
    if hasattr(torch, "_fused_adagrad_") and not params.get("foreach"):
        params.setdefault("fused", True)
    return kind(groups, **params)


def build_optimizer(recipe: Recipe, groups: Any) -> Optimizer:
    name, params = recipe.type.lower(), dict(recipe.params)
    params.pop("set_grad_none", None)
    if isinstance(params.get("betas"), list):
        params["betas"] = tuple(map(float, params["betas"]))
    if name in ("adam", "adamw"):
        params["decoupled"] = params.pop("adam_w_mode", True) or name == "adamw"
    ours = {"adam": _adam, "adamw": _adam, "adagrad": torch.optim.Adagrad, "lamb": Lamb, "lion": Lion}
    # DeepSpeed's Muon is its own mixture with Adam, not the class of that name in torch.
    kind: Any = ours.get(name) or (name != "muon" and getattr(torch.optim, recipe.type, None))
    if not callable(kind):
        raise ConfigError(
            f"optimizer.type {recipe.type!r} is not implemented. "
            "Use Adam, AdamW, Adagrad, Lamb, Lion or a class of torch.optim, such as SGD."
        )
    try:
        optimizer: Optimizer = kind(groups, **params)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"optimizer {recipe.type} cannot be built: {error}") from None
    return optimizer


def trained_parameters(optimizer: Optimizer, module: nn.Module, *, sharded: bool) -> set[Tensor]:
    """What the optimizer will move. Refuses one that holds parameters which the model does not run."""
    if sharded and any(kind.__name__ in _NEED_WHOLE_TENSORS for kind in type(optimizer).__mro__):
        raise ConfigError(f"{type(optimizer).__name__} needs whole tensors. Use zero_optimization.stage 0.")
    running = {param: name for name, param in module.named_parameters()}
    strays = [
        group["param_names"][index] if "param_names" in group else f"number {index} of group {number}"
        for number, group in enumerate(optimizer.param_groups)
        for index, param in enumerate(group["params"])
        if param not in running
    ]
    if strays:
        held = {param for group in optimizer.param_groups for param in group["params"]}
        idle = [name for param, name in running.items() if param.requires_grad and param not in held]
        raise ValueError(
            f"The optimizer holds parameters that the model does not run: {', '.join(strays)}. "
            + (f"These run in their place and would never move: {', '.join(idle)}. " if idle else "")
            + "Build it from the model as it is after wrapping, and give it to one engine only."
        )
    return {param for group in optimizer.param_groups for param in group["params"] if param.requires_grad}


def rebind(optimizer: Optimizer) -> dict[Slot, Tensor]:
    """Swap each trained parameter for this rank's piece of its master weights, which may be empty.

    The optimizer and its groups stay the same objects, so schedulers and hooks keep working.
    """
    pieces = {}
    for group in optimizer.param_groups:
        slots = [slot_of(param) for param in group["params"]]
        kept = {index: slot for index, slot in enumerate(slots) if slot and slot.unit.kind.trained}
        states = [optimizer.state.pop(param, {}) for param in group["params"]]
        for index, slot in kept.items():
            piece = pieces[slot] = slot.piece(slot.unit.master)
            for key, value in states[index].items():
                optimizer.state[piece][key] = _cut_state(key, value, slot, piece, group)
        group["params"][:] = [pieces[slot] for slot in kept.values()]
        if "param_names" in group:
            group["param_names"] = [group["param_names"][index] for index in kept]
    return pieces


def is_elementwise(key: str, value: Any, weights: Tensor) -> bool:
    """Whether an entry of an optimizer's state has one number for each weight."""
    return isinstance(value, Tensor) and value.shape == weights.shape and key not in _SCALARS


def _cut_state(key: str, value: Any, slot: Slot, piece: Tensor, group: Mapping[str, Any]) -> Any:
    if not isinstance(value, Tensor) or key in _SCALARS:
        return value
    if not value.numel():  # Adagrad made it from a parameter that zero.Init had emptied
        return torch.full_like(piece, group.get("initial_accumulator_value", 0))
    if list(value.shape) == split_of(slot.param).whole_shape(slot.shape):
        value = split_of(slot.param).cut(value)
    return slot.cut(value).to(piece, copy=True) if value.shape == slot.shape else value
