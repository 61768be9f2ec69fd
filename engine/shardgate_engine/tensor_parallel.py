"""Tensor parallelism: linear layers split by columns or by rows, according to a plan.

Parameters are cut in place and stay plain tensors, so ZeRO shards them like any other, and an optimizer
that was built earlier still holds what runs, in the same groups.
"""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .comm import Group
from .grid import Grid
from .unit import Split, make_whole, shape_of, slot_of

__all__ = ["parallelize"]


class ColumnParallelLinear(nn.Module):
    """Each rank computes its own slice of the output features."""

    def __init__(self, layer: nn.Linear, group: Group, *, whole: bool) -> None:
        super().__init__()
        self.group, self.gather_output = group, whole
        self.weight = _cut(layer.weight, 0, group)
        self.bias = None if layer.bias is None else _cut(layer.bias, 0, group)

    def forward(self, value: Tensor) -> Tensor:
        output = linear(_sum(value, self.group, in_backward=True), self.weight, self.bias)
        if not self.gather_output:
            return output
        before, width = self.group.rank, output.shape[-1]
        padded = nn.functional.pad(output, (before * width, (self.group.size - 1 - before) * width))
        return _sum(padded, self.group)


class RowParallelLinear(nn.Module):
    """Each rank multiplies its own slice of the input features, and the products are summed."""

    def __init__(self, layer: nn.Linear, group: Group, *, whole: bool) -> None:
        super().__init__()
        self.group, self.split_input = group, whole
        self.weight = _cut(layer.weight, 1, group)
        self.bias: Tensor | None = layer.bias

    def forward(self, value: Tensor) -> Tensor:
        if self.split_input:
            value = _sum(value, self.group, in_backward=True).chunk(self.group.size, -1)[self.group.rank]
        output = _sum(linear(value, self.weight), self.group)
        return output if self.bias is None else output + self.bias


# transformers' names. The flag says that the side which would be a slice is whole.
_STYLES: Mapping[str, tuple[Any, bool]] = {
    "colwise": (ColumnParallelLinear, False),
    "colwise_gather_output": (ColumnParallelLinear, True),
    "rowwise": (RowParallelLinear, False),
    "rowwise_split_input": (RowParallelLinear, True),
}


def parallelize(module: nn.Module, plan: Mapping[str, str], size: int | None = None) -> nn.Module:
    """Collective: split the layers whose names end in a pattern of `plan` over `size` ranks, in place.

    A `PipelineModule` already knows its size. The ranks of one tensor group must be fed the same samples.
    """
    grid: Grid = getattr(module, "_grid", None) or Grid.create(tensor=size or 1)
    group = grid.tensor
    if size not in (None, group.size):
        raise ValueError(f"size is {size}, but the model is already laid out for {group.size} tensor ranks.")
    chosen = _choose(module, plan, grid)
    vars(module)["_grid"] = grid
    # What stays whole must start alike on these ranks, and meet the same dropout, or they drift apart.
    for tensor in (*module.parameters(), *module.buffers()):
        if slot_of(tensor) is None:
            tensor.data.copy_(group.broadcast(tensor.data.to(grid.device)))
    grid.set_random_state([group.broadcast(state.to(grid.device)).cpu() for state in grid.random_state()])
    for name, (layer, style) in chosen.items():
        parent, _, key = name.rpartition(".")
        kind, whole = _STYLES[style]
        setattr(module.get_submodule(parent), key, kind(layer, group, whole=whole))
    return module


def _choose(module: nn.Module, plan: Mapping[str, str], grid: Grid) -> dict[str, tuple[nn.Linear, str]]:
    uses = [id(param) for _, param in module.named_parameters(remove_duplicate=False)]
    chosen, errors = {}, []
    for pattern, style in plan.items():
        found = {name: m for name, m in module.named_modules() if fnmatchcase(f".{name}", f"*.{pattern}")}
        if style not in _STYLES:
            errors.append(f"{pattern} has the style {style!r}. Write one of {', '.join(_STYLES)}.")
            continue
        if not any(grid.pipe.gather_json(bool(found), grid.device)):
            errors.append(f"{pattern} matches no layer.")
        for name, layer in found.items():
            if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
                errors.append(f"{name} is a {type(layer).__name__}. Only a plain nn.Linear can be split.")
            elif uses.count(id(layer.weight)) > 1 or hasattr(layer.weight, "_tie"):
                errors.append(f"{name} has a tied weight, which must stay whole.")
            elif (width := shape_of(layer.weight)[style.startswith("row")]) % grid.tensor.size:
                errors.append(f"{name} has {width} features, which {grid.tensor.size} ranks cannot share.")
            else:
                chosen[name] = (layer, style)
    if errors:
        raise ValueError("The tensor-parallel plan does not fit the model:\n" + "\n".join(errors))
    return chosen


def _cut(param: Tensor, dim: int, group: Group) -> Tensor:
    split = Split(dim, group.rank, group.size)
    make_whole(param)
    param.data = split.cut(param.data).clone(memory_format=torch.contiguous_format)
    vars(param)["_split"] = split
    return param


def _sum(value: Tensor, group: Group, *, in_backward: bool = False) -> Tensor:
    result: Tensor = _Sum.apply(value, group, in_backward)  # type: ignore[no-untyped-call]
    return result


class _Sum(torch.autograd.Function):
    """A sum over the group in one direction of autograd, and nothing in the other."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, group: Group, in_backward: bool) -> Tensor:
        ctx.group = group if in_backward else None
        return value if in_backward else _summed(value, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _summed(grad, ctx.group) if ctx.group else grad, None, None


def _summed(value: Tensor, group: Group) -> Tensor:
    return group.all_reduce(value.clone(memory_format=torch.contiguous_format))()
