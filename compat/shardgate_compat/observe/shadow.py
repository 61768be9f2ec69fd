"""Steps copies of the script's own optimizer on tensors of their own: in float64, and as it rounds."""

from __future__ import annotations

import collections
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from shardgate_compat.observe.communicating import alone
from shardgate_compat.observe.fingerprints import tensors_in
from shardgate_compat.observe.weights import Weights

Options = Mapping[str, dict[str, Any]]
State = Mapping[str, Mapping[str, Any]]


class Shadow:
    """It keeps its state from step to step, and takes the weights and options anew each time."""

    def __init__(self, optimizer: Any, state: State, dtype: torch.dtype | None) -> None:
        """A parameter starts with its entry of `state`. With no `dtype`, it has that of its weight."""
        self._start, self._dtype = dict(state), dtype
        self._parameters: dict[str, nn.Parameter] = {}
        self._groups: list[dict[str, Any]] = []
        self._optimizer = _copy_onto(optimizer, self._groups, collections.defaultdict(dict))

    def step(self, weights: Weights, gradient: Weights, options: Options, losses: list[Any]) -> Weights:
        """`losses` holds what the real optimizer's closure returned, if it had one."""
        groups: dict[int, dict[str, Any]] = {}
        defaults = getattr(self._optimizer, "defaults", {})
        for name, weight in weights.items():
            parameter = self._parameters[name] if name in self._parameters else self._add(name, weight)
            parameter.data.copy_(weight)
            parameter.grad = gradient[name].to(parameter.dtype, copy=True) if name in gradient else None
            if name in gradient and "Sparse" in type(self._optimizer).__name__:
                parameter.grad = gradient[name].to(parameter.dtype).to_sparse(1)
            group = groups.setdefault(id(options[name]), {**defaults, **options[name], "params": []})
            if group.get("capturable"):  # That is only for tensors on a GPU.
                group["capturable"] = False
            group["params"].append(parameter)
        self._groups[:] = groups.values()
        with alone(self._optimizer):
            self._optimizer.step(*([lambda: losses[0]] if losses else []))
        return {name: self._parameters[name].detach() for name in weights}

    def _add(self, name: str, weight: Tensor) -> nn.Parameter:
        parameter = self._parameters[name] = nn.Parameter(weight.to(self._dtype or weight.dtype, copy=True))
        self._optimizer.state[parameter] = {
            key: value.to(parameter, copy=True) if is_moment(value) else copy.deepcopy(value)
            for key, value in self._start.pop(name, {}).items()
        }
        state = self._optimizer.state[parameter]
        if type(state.get("step")) is int and type(self._optimizer) in (torch.optim.Adam, torch.optim.AdamW):
            state["step"] = torch.tensor(float(state["step"]))  # It stands in for a library's own Adam.
        return parameter


class InFloat64(TorchFunctionMode):
    """Keeps an optimizer from rounding to 16 bits by itself, as Muon does before it orthogonalises."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        casts = func in (Tensor.bfloat16, Tensor.half, Tensor.to) and args[0].dtype == torch.float64
        return args[0].clone() if casts and result.dtype in (torch.bfloat16, torch.float16) else result


def _copy_onto(optimizer: Any, groups: list[dict[str, Any]], state: dict[Any, Any]) -> Any:
    """Nothing in it may step the real weights: not an inner optimizer, nor what a scheduler has put on it."""
    copied = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if isinstance(value, torch.optim.Optimizer):
            vars(copied)[key] = _copy_onto(value, groups, state)
        elif any(tensor.requires_grad for tensor in tensors_in(value)):
            # As in L-BFGS's list of the weights. A copy that goes by such a list fails.
            vars(copied)[key] = tree_map_only(Tensor, lambda weight: None, value)
        elif not callable(value) and key != "grad_scale":  # The copy gets the gradient without the scale.
            vars(copied)[key] = value
    vars(copied).update(param_groups=groups, state=state)
    return copied


def is_moment(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0 and value.is_floating_point()
