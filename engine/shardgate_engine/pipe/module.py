"""A model as a list of layers, of which each rank builds only its own."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ..checkpointing import checkpoint
from ..comm import Group
from ..grid import Grid
from .partition import partition


class LayerSpec:
    """A layer that is built only on the stage that runs it."""

    def __init__(self, typename: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> None:
        self.typename = typename
        self.build = partial(typename, *args, **kwargs)


class TiedLayerSpec(LayerSpec):
    """Specs with one key are one layer. If their classes differ, they share only `tied_weight_attr`."""

    def __init__(
        self,
        key: str,
        typename: Callable[..., nn.Module],
        *args: Any,
        forward_fn: Callable[[Any, Any], Any] | None = None,
        tied_weight_attr: str | Sequence[str] = "weight",
        **kwargs: Any,
    ) -> None:
        super().__init__(typename, *args, **kwargs)
        self.key, self.forward_fn = key, forward_fn
        self.attributes = [tied_weight_attr] if isinstance(tied_weight_attr, str) else list(tied_weight_attr)


class PipelineModule(nn.Module):
    """Collective. Each layer takes one value, a tensor or a tuple of them, and returns the next."""

    def __init__(
        self,
        layers: Iterable[Any],
        num_stages: int,
        *,
        loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
        seed_layers: bool = False,
        base_seed: int = 1234,
        partition_method: str = "parameters",
        activation_checkpoint_interval: int = 0,
        activation_checkpoint_func: Callable[..., Any] = checkpoint,
        chunks: int = 1,
        tensor_parallel: int = 1,
    ) -> None:
        super().__init__()
        specs = list(layers)
        self._grid = grid = Grid.create(num_stages, tensor_parallel)
        self.num_stages, self.stage_id, self.chunks = num_stages, grid.pipe.rank, chunks
        self.loss_fn = loss_fn
        self.interval, self.checkpoint = activation_checkpoint_interval, activation_checkpoint_func
        self.parts = partition([_weight(spec, partition_method) for spec in specs], num_stages * chunks)
        stages = [part % num_stages for part in range(num_stages * chunks) for _ in self._layers_of(part)]
        _refuse_hidden_ties(specs, stages)

        self.tied_modules = nn.ModuleDict()
        self.ties: dict[str, Group] = {}  # the stages that share each tied layer of this one
        self.calls: dict[int, Callable[[Any], Any]] = {}
        built: dict[int, nn.Module] = {}
        for index, spec in enumerate(specs):
            if stages[index] == self.stage_id:
                if seed_layers:
                    torch.manual_seed(base_seed + index)
                self.calls[index] = built[index] = self._build(specs, index)
                if forward_fn := getattr(spec, "forward_fn", None):
                    self.calls[index] = partial(forward_fn, built[index])
        self.to(grid.device)
        for key in dict.fromkeys(spec.key for spec in specs if isinstance(spec, TiedLayerSpec)):
            uses = _uses(specs, key)
            sharing = sorted({stages[index] for index in uses})
            self._tie(key, list(uses.values()), [built[i] for i in uses if i in built], sharing)

    def forward(self, value: Any, part: int | None = None) -> Any:
        """Run one of this stage's parts, by default its first."""
        calls = [self.calls[index] for index in self._layers_of(self.stage_id if part is None else part)]
        if not self.interval or not torch.is_grad_enabled():
            return _chain(calls, value)
        for first in range(0, len(calls), self.interval):
            run = partial(_chain, calls[first : first + self.interval])
            values = value if isinstance(value, tuple) else (value,)
            # A reentrant checkpoint would lose the gradients of layers whose inputs need none.
            if self.checkpoint is checkpoint or any(each.requires_grad for each in values):
                value = self.checkpoint(run, *values)
            else:
                value = run(value)
        return value

    def _layers_of(self, part: int) -> range:
        return range(self.parts[part], self.parts[part + 1])

    def _build(self, specs: Sequence[Any], index: int) -> Any:
        """A layer's name does not depend on the partition, so checkpoints fit any other."""
        spec = specs[index]
        if isinstance(spec, TiedLayerSpec) and _one_class(_uses(specs, spec.key).values()):
            if spec.key not in self.tied_modules:
                self.tied_modules[spec.key] = spec.build()
            return self.tied_modules[spec.key]
        layer = spec.build() if isinstance(spec, LayerSpec) else spec
        if isinstance(layer, nn.Module):
            self.add_module(str(index), layer)
        return layer

    def _tie(self, key: str, specs: list[TiedLayerSpec], mine: list[nn.Module], sharing: list[int]) -> None:
        width = self._grid.world.size // self.num_stages
        group = Group.among([[stage * width + offset for stage in sharing] for offset in range(width)])
        if not mine:
            return
        self.ties[key] = group
        for name in dict(mine[0].named_parameters()) if _one_class(specs) else specs[0].attributes:
            param = mine[0].get_parameter(name)
            group.broadcast(param.data)
            vars(param)["_tie"] = (key, group.size)
            owner, _, attribute = name.rpartition(".")
            for layer in mine[1:]:
                setattr(layer.get_submodule(owner), attribute, param)


def _uses(specs: Sequence[Any], key: str) -> dict[int, TiedLayerSpec]:
    return {i: spec for i, spec in enumerate(specs) if isinstance(spec, TiedLayerSpec) and spec.key == key}


def _one_class(specs: Iterable[LayerSpec]) -> bool:
    return len({spec.typename for spec in specs}) == 1


def _chain(calls: Sequence[Callable[[Any], Any]], *values: Any) -> Any:
    value = values[0] if len(values) == 1 else values
    for call in calls:
        value = call(value)
    return value


def _weight(spec: Any, method: str) -> int:
    if method.lower() == "uniform":
        return 1
    if method.lower().startswith("type:"):
        named = spec.typename if isinstance(spec, LayerSpec) else spec
        name = getattr(named, "__name__", type(named).__name__)
        return bool(re.search(method[len("type:") :], name, re.IGNORECASE))
    if method.lower() != "parameters":
        raise ValueError(f"partition_method is {method!r}. Write parameters, uniform or type:REGEX.")
    with torch.device("meta"):
        layer = spec.build() if isinstance(spec, LayerSpec) else spec
    params = layer.parameters() if isinstance(layer, nn.Module) else ()
    return sum(param.numel() for param in params if param.requires_grad)


def _refuse_hidden_ties(specs: Sequence[Any], stages: Sequence[int]) -> None:
    seen: dict[nn.Parameter, int] = {}
    for index, layer in enumerate(specs):
        for param in layer.parameters() if isinstance(layer, nn.Module) else ():
            if stages[first := seen.setdefault(param, index)] != stages[index]:
                raise ValueError(
                    f"Layers {first} and {index} share a parameter but fall on different stages, where it "
                    "would train as two. Declare them with TiedLayerSpec."
                )
