"""Finds the models that a script trains, and takes each backward pass's own gradient from autograd."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from shardgate_compat.observe.holdings import Holdings, own_holding
from shardgate_compat.observe.parts import Part, Piece, piece_of
from shardgate_compat.observe.sketches import Sketcher
from shardgate_compat.observe.torch_weights import plain_name, summoned
from shardgate_compat.observe.weights import Snapshot, WeightAccess, Weights, gathered, local, part_of
from shardgate_compat.observe.wrappers import Wrapping, eager, wrapper_of


@dataclass(frozen=True, kw_only=True)
class Found:
    #: With its wrapper, and without.
    top: nn.Module
    inner: nn.Module
    wrapping: Wrapping
    #: From a parameter's name in `inner` to one that no other model or rank has for another parameter.
    name: Callable[[str], str]
    #: For each one that trains, from the first name to the second. An earlier model may have named it.
    names: dict[str, str]
    #: Whether its parameters are the tensors that an optimizer steps, as they are under DDP and FSDP2.
    is_direct: bool

    @property
    def trainable(self) -> tuple[str, ...]:
        return tuple(self.names.values())

    @cached_property
    def reader(self) -> WeightAccess:
        return self.wrapping.reader(eager(self.top))


@dataclass
class Taken:
    """The sketches of one backward pass, still on their devices."""

    sketches: Weights = field(default_factory=dict)
    #: Of those tensors of which this rank got only a part.
    parts: dict[str, Part] = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)
    #: By the `id` of the tensor.
    hooks: dict[int, Any] = field(default_factory=dict)


class Models:
    def __init__(self, wrapping_of: Callable[[nn.Module], Wrapping], guard: Callable[[Any], Any]) -> None:
        """`guard` makes a function fit to be a hook."""
        self._wrapping_of, self._guard = wrapping_of, guard
        self.sketcher = Sketcher()
        #: If not, a pass is taken to reach every parameter that trains, and its sketches are empty.
        self.takes_gradients = True
        #: Of the backward pass that is running.
        self.taken: Taken | None = None
        self.forget()

    def forget(self) -> None:
        """Let go of every module and tensor."""
        self.found: list[Found] = []
        self.size = 0
        self._met: set[nn.Module] = set()
        self._names: dict[Tensor, str] = {}
        #: Tensors that an optimizer holds and no module does.
        self._loose: Weights = {}
        #: The names of all that have had a gradient.
        self.reached: set[str] = set()

    def meet(self, module: nn.Module, stage: int | None = None, *, is_top: bool = False) -> Found | None:
        """The model that `module` is a part of, if it is new and has something to train.

        A stage of a pipeline counts as a model.
        """
        if module in self._met or not _can_train(module):
            return None
        top = module if is_top or stage is not None else _top_of(module)
        wrapping = self._wrapping_of(top)
        inner: Any = eager(top).module if wrapping.has_inner else top
        self._met |= {module, *top.modules()}
        for index, known in enumerate(self.found):
            if known.inner is inner:  # It has run once before it was wrapped.
                self.found[index] = replace(known, top=top, wrapping=wrapping, is_direct=_is_direct(top))
                return None
        prefix = f"{type(inner).__name__}#{len(self.found) + 1}." if self.found else ""
        rename = _renaming(prefix if stage is None else f"stage#{stage}.", wrapping.renames(inner))
        names = {}
        for own_name, holding in wrapping.holdings(eager(top)).items():
            if holding.trains:
                names[own_name] = self._names.get(holding.parameter, rename(own_name))  # type: ignore[arg-type]
                self.size += holding.leaf_part.size
        found = Found(
            top=top, inner=inner, wrapping=wrapping, name=rename, names=names, is_direct=_is_direct(top)
        )
        self.found.append(found)
        self.holdings()
        return found

    def tops(self) -> dict[Tensor | None, nn.Module]:
        """For each tensor that an optimizer may step or autograd may reach, its outermost module."""
        tops: dict[Tensor | None, nn.Module] = {}
        # A model may lie both in its wrapper and in some helper, such as one that averages its weights.
        for top in sorted(_tops(), key=lambda top: wrapper_of(top) is not None):
            for holding in self._wrapping_of(top).holdings(eager(top)).values():
                tops |= dict.fromkeys((holding.owner, holding.leaf), top)
        return tops

    def holdings(self) -> Holdings:
        """Of all that trains, as it is laid out right now."""
        found = {name: own_holding(tensor) for name, tensor in self._loose.items() if name in self.reached}
        for model in self.found:
            for own_name, holding in model.wrapping.holdings(eager(model.top)).items():
                if name := model.names.get(own_name):
                    found[name] = holding
                    if holding.parameter is not None:
                        self._names[holding.parameter] = name
        return found

    def names_of(self, tensors: Iterable[Tensor]) -> tuple[str, ...]:
        """FSDP1's flat parameters have none."""
        return tuple(self._names[tensor] for tensor in tensors if tensor in self._names)

    @contextlib.contextmanager
    def taking(self, held: Iterable[Tensor]) -> Iterator[Taken]:
        """Around a backward pass. No hook outlasts it. `held` are the optimizers' tensors."""
        taken = self.taken = Taken()
        if not self.takes_gradients:
            taken.sketches = {name: torch.empty(0) for model in self.found for name in model.trainable}
        try:
            self.hook(held)
            yield taken
        finally:
            self.taken = None
            for handle in taken.hooks.values():
                handle.remove()

    def hook(self, held: Iterable[Tensor] = ()) -> None:
        """Whatever has no hook yet in this pass."""
        if not self.takes_gradients:
            return
        holdings = self.holdings()
        for tensor in held:
            is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_leaf and tensor.requires_grad
            if is_plain and tensor not in self._names and not hasattr(tensor, "_fqns"):
                self._names[tensor] = f"(tensor {len(self._loose) + 1} of the optimizer)"
                self._loose[self._names[tensor]] = tensor
        holdings |= {name: own_holding(tensor) for name, tensor in self._loose.items()}
        by_leaf: dict[Tensor, dict[str, Callable[[Tensor], Piece]]] = {}
        for name, holding in holdings.items():
            if holding.leaf is not None and holding.leaf.requires_grad:
                by_leaf.setdefault(holding.leaf, {})[name] = holding.cut_leaf
        for leaf, members in by_leaf.items():
            if self.taken and id(leaf) not in self.taken.hooks:
                self.taken.hooks[id(leaf)] = leaf.register_hook(self._guard(partial(self._take, members)))

    def hook_stand_in(self, parameter: Tensor, stand_in: Tensor) -> None:
        def take(gradient: Tensor | None) -> None:
            self._take(dict.fromkeys(self.names_of([parameter]), piece_of), gradient)

        if self.takes_gradients and stand_in.requires_grad and not hasattr(stand_in, "_shardgate_hook"):
            vars(stand_in)["_shardgate_hook"] = stand_in.register_hook(self._guard(take))

    def _take(self, members: Mapping[str, Callable[[Tensor], Piece]], gradient: Tensor | None) -> None:
        """`members` cuts each parameter's gradient out of the tensor's."""
        if self.taken is None or gradient is None:
            return
        self.taken.dtypes.add(gradient.dtype.to_real())
        sketches = self.taken.sketches
        for name, cut in members.items():
            self.reached.add(name)
            piece = cut(gradient)
            sketch = self.sketcher.sketch(name, piece)
            sketches[name] = sketches[name] + sketch if name in sketches else sketch
            if not piece.part.is_whole:
                self.taken.parts[name] = piece.part

    def read(self, frozen: bool = False) -> Snapshot:
        """Collective. The tensors may be the model's own, so use them before it changes."""
        running = {name: tensor.detach() for name, tensor in self._loose.items() if name in self.reached}
        master = dict(running)
        for model in self.found:
            if model.is_direct:
                parameters = {plain_name(name): gathered(p) for name, p in model.inner.named_parameters()}
                read = Snapshot(parameters, parameters)
            else:
                read = model.reader.read(fp32_masters=True)
            kept = [name for name in read.running if frozen or model.name(name) in model.trainable]
            running |= {model.name(name): read.running[name] for name in kept}
            master |= {model.name(name): read.master[name] for name in kept}
        return Snapshot(running, master)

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


def _can_train(module: nn.Module) -> bool:
    """Not before its lazy layers have their parameters."""
    trains = any(parameter.requires_grad for parameter in module.parameters())
    return trains and not any(map(nn.parameter.is_lazy, module.parameters()))


def _is_direct(top: nn.Module) -> bool:
    return all(wrapper_of(module) in (None, "DDP", "FSDP2") for module in top.modules())


def _renaming(prefix: str, starts: Mapping[str, str]) -> Callable[[str], str]:
    def rename(name: str) -> str:
        start = next((start for start in starts if name.startswith(start)), "")
        return prefix + starts.get(start, "") + name.removeprefix(start)

    return rename


def _modules_and_parents() -> tuple[list[nn.Module], dict[int, nn.Module]]:
    """A script may call a part of its model, or go round its wrapper, so look at every module there is."""
    found = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]
    modules = [module for module in found if "_modules" in vars(module)]
    parents = {id(child): module for module in modules for child in module._modules.values()}
    return modules, parents


def _tops() -> list[nn.Module]:
    modules, parents = _modules_and_parents()
    roots = (module for module in modules if id(module) not in parents)
    return [_wrapper_in(root) for root in roots if _can_train(root)]


def _top_of(module: nn.Module) -> nn.Module:
    _, parents = _modules_and_parents()
    while id(module) in parents:
        module = parents.pop(id(module))
    return _wrapper_in(module)


def _wrapper_in(root: nn.Module) -> nn.Module:
    everything = len(list(root.parameters()))
    # FSDP2 wraps in place, so the names of the parameters must not depend on it.
    wrappers = (module for module in root.modules() if wrapper_of(module) not in (None, "FSDP2"))
    wrappers = (module for module in wrappers if "_orig_mod" not in module._modules)
    return next((module for module in wrappers if len(list(module.parameters())) == everything), root)
