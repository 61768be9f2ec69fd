"""Finds the models that a script trains, and takes each backward pass's own gradient from autograd."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardgate_compat.observe.dimensions import expert_names
from shardgate_compat.observe.readers import reader_of, wrapper_of
from shardgate_compat.observe.sketches import Sketcher
from shardgate_compat.observe.torch_weights import plain_name, summoned
from shardgate_compat.observe.weights import Snapshot, WeightAccess, Weights, gathered, local, part_of

_HOLDERS = ("DDP", "DeepSpeed", "reference")


@dataclass(frozen=True)
class Found:
    #: With its wrapper, and without.
    top: nn.Module
    inner: nn.Module
    #: From a parameter's name in `inner` to one that no other model or rank has for another parameter.
    name: Callable[[str], str]
    reader: WeightAccess
    trainable: tuple[str, ...]
    #: Whether its parameters are the tensors that an optimizer steps, as they are under DDP and FSDP2.
    is_direct: bool


class Models:
    def __init__(self) -> None:
        self.found: list[Found] = []
        self.sketcher = Sketcher()
        #: The sketches of the backward pass that is running, and the dtypes of its gradients.
        self.gradient: Weights | None = None
        self.dtypes: set[torch.dtype] = set()
        self.size = 0
        #: For each module, where the parameters at or below it stand: (name, owner, attribute).
        self._slots: dict[nn.Module, list[tuple[str, nn.Module, str]]] = {}
        #: Tensors that an optimizer holds and no module does, and those of them that got a gradient.
        self._loose: Weights = {}
        self._used: set[str] = set()

    def meet(self, module: nn.Module, stage: int | None = None) -> Found | None:
        """Collective. The model that `module` is a part of, if it is new and has something to train.

        A stage of a pipeline counts as a model.
        """
        if module in self._slots or not any(p.requires_grad for p in module.parameters()):
            return None
        top = _top_of(module) if stage is None else module
        inner: Any = top.module if wrapper_of(top) in _HOLDERS else top
        prefix = f"{type(inner).__name__}#{len(self.found) + 1}." if self.found else ""
        rename = _renaming(prefix if stage is None else f"stage#{stage}.", expert_names(inner))
        self._slots.setdefault(module, [])
        for index, known in enumerate(self.found):
            if known.inner is inner:  # It has run once before it was wrapped.
                self.found[index] = replace(known, top=top, reader=reader_of(top), is_direct=_is_direct(top))
                return None
        with summoned(inner):
            trained = {p: rename(plain_name(name)) for name, p in inner.named_parameters() if p.requires_grad}
            trained = {p: getattr(p, "_shardgate_name", name) for p, name in trained.items()}
            self.size += sum(getattr(p, "ds_numel", p.numel()) for p in trained)
            for each in top.modules():
                self._slots[each] = [
                    (trained[p], owner, attribute)
                    for owner in each.modules()
                    for attribute, p in dict.items(owner._parameters)
                    if p in trained
                ]
        self.found.append(Found(top, inner, rename, reader_of(top), tuple(trained.values()), _is_direct(top)))
        self.hook(top)
        return self.found[-1]

    def hook(self, module: nn.Module) -> None:
        """FSDP lends a module other tensors while it runs, so look at what it holds right now."""
        for name, owner, attribute in self._slots.get(module, ()):
            # Not by indexing, on which ZeRO-3 would gather the parameter.
            self._hook(name, vars(owner).get(attribute, dict.get(owner._parameters, attribute)))

    def hook_stand_in(self, parameter: Tensor, stand_in: Tensor) -> None:
        for name in self.names_of([parameter]):
            self._hook(name, stand_in)

    def hook_loose(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if type(tensor) in (Tensor, nn.Parameter) and tensor.is_leaf and not hasattr(tensor, "_fqns"):
                name = f"(tensor {len(self._loose) + 1} of the optimizer)"
                if self._hook(name, tensor):
                    self._loose[name] = tensor

    def _hook(self, name: str, tensor: Tensor | None) -> bool:
        if tensor is None or not tensor.requires_grad or hasattr(tensor, "_shardgate_name"):
            return False

        def keep(gradient: Tensor | None) -> None:
            if self.gradient is not None and gradient is not None:
                self._used.add(name)
                self.dtypes.add(gradient.dtype)
                gradient = self.sketcher.sketch(name, gathered(gradient))
                self.gradient[name] = self.gradient[name] + gradient if name in self.gradient else gradient

        vars(tensor)["_shardgate_name"] = name
        tensor.register_hook(keep)
        return True

    def names_of(self, tensors: Iterable[Tensor]) -> tuple[str, ...]:
        """FSDP1's flat parameters have none."""
        return tuple(name for tensor in tensors if (name := getattr(tensor, "_shardgate_name", "")))

    def _parameters(self, frozen: bool = False) -> Weights | None:
        """By name. None if a wrapper keeps any of them in flat buffers or master copies."""
        if not all(model.is_direct for model in self.found):
            return None
        found = {name: tensor for name, tensor in self._loose.items() if name in self._used}
        for model in self.found:
            trainable = set(model.trainable)
            for own_name, parameter in model.inner.named_parameters():
                if (name := model.name(plain_name(own_name))) in trainable or frozen:
                    found[name] = parameter
        return found

    def read(self, frozen: bool = False) -> Snapshot:
        """Collective. The tensors may be the model's own, so use them before it changes."""
        if (parameters := self._parameters(frozen)) is not None:
            weights = {name: gathered(parameter) for name, parameter in parameters.items()}
            return Snapshot(weights, weights)
        running = {
            name: tensor.detach().clone() for name, tensor in self._loose.items() if name in self._used
        }
        master = dict(running)
        for model in self.found:
            read = model.reader.read(fp32_masters=True)
            kept = [name for name in read.running if frozen or model.name(name) in model.trainable]
            running |= {model.name(name): read.running[name] for name in kept}
            master |= {model.name(name): read.master[name] for name in kept}
        return Snapshot(running, master)

    def gather(self, values: Mapping[Tensor, Tensor | None], names: Iterable[str]) -> Weights:
        """Collective. From a value for each of an optimizer's tensors to a whole one for each of `names`.

        None counts as zeros.
        """
        if (parameters := self._parameters()) is None:
            found = self._as_weights({key: 0.0 if value is None else value for key, value in values.items()})
            return {name: found[name] for name in names}
        wholes = {}
        for name in names:
            parameter = parameters[name]
            value = values.get(parameter)
            wholes[name] = local(parameter).new_zeros(parameter.shape) if value is None else gathered(value)
        return wholes

    def groups_of(self, numbers: Mapping[Tensor, int]) -> dict[str, int]:
        """Collective. From a number for each of an optimizer's tensors to one for each parameter in them."""
        if (parameters := self._parameters()) is not None:
            return {
                name: numbers[parameter] for name, parameter in parameters.items() if parameter in numbers
            }

        def read(values: Mapping[Tensor, float]) -> dict[str, tuple[float, float]]:
            found = self._as_weights(values).items()
            return {name: (float(got.min()), float(got.max())) for name, got in found if got.numel()}

        # What does not follow the values is not held.
        marked = read({tensor: number + 1.0 for tensor, number in numbers.items()})
        blank = read(dict.fromkeys(numbers, 0.0))
        held = [name for name in marked if marked[name] != blank[name] and math.isfinite(sum(marked[name]))]
        return {name: int(marked[name][1]) - 1 for name in held}

    def _as_weights(self, values: Mapping[Tensor, Tensor | float]) -> Weights:
        """An optimizer's tensors may be shards of flat buffers.

        Rather than know each layout, put the values in the place of the weights, and read them as weights.
        A parameter that none of them covers comes back as it is.
        """
        with torch.no_grad():
            kept = {tensor: local(tensor).clone() for tensor in values}
            for tensor, value in values.items():
                local(tensor).data.copy_(_like(tensor, value))
            try:
                return self.read().master
            finally:
                for tensor, weight in kept.items():
                    local(tensor).data.copy_(weight)

    def write(self, weights: Weights) -> None:
        """Collective. Master weights stay as they are, so this holds until the next step."""
        with torch.no_grad():
            for model in self.found:
                given = {
                    name: weights.get(model.name(name), w) for name, w in model.reader.read().running.items()
                }
                model.reader.restore(Snapshot(given, given))
                with summoned(model.inner, writeback=True):
                    for name, parameter in model.inner.named_parameters():
                        if parameter.shape == (weight := given[plain_name(name)]).shape:
                            local(parameter).data.copy_(part_of(weight, parameter))


def _is_direct(top: nn.Module) -> bool:
    return all(wrapper_of(module) in (None, "DDP", "FSDP2") for module in top.modules())


def _renaming(prefix: str, starts: Mapping[str, str]) -> Callable[[str], str]:
    def rename(name: str) -> str:
        start = next((start for start in starts if name.startswith(start)), "")
        return prefix + starts.get(start, "") + name.removeprefix(start)

    return rename


def _like(tensor: Any, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(value)
    if hasattr(tensor, "placements") and hasattr(value, "placements"):
        placed: Any = value
        value = placed.redistribute(tensor.device_mesh, tensor.placements)
    return local(value).to_dense()


def _top_of(module: nn.Module) -> nn.Module:
    """A script may call a part of its model, or go round its wrapper, so look at every module there is."""
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    parents = {id(child): each for each in modules for child in vars(each).get("_modules", {}).values()}
    while id(module) in parents:
        module = parents.pop(id(module))
    everything = len(list(module.parameters()))
    # FSDP2 wraps in place, so the names of the parameters must not depend on it.
    wrappers = (each for each in module.modules() if wrapper_of(each) not in (None, "FSDP2"))
    wrappers = (each for each in wrappers if "_orig_mod" not in each._modules)
    return next((each for each in wrappers if len(list(each.parameters())) == everything), module)
