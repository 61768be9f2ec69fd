"""Notes in which mode a model is called, and what an evaluation does to it."""

from __future__ import annotations

import contextlib
import functools
import re
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from shardgate_compat.observe.draws import DrawWatcher, around_operator
from shardgate_compat.observe.fingerprints import digest
from shardgate_compat.observe.journal import Journal
from shardgate_compat.observe.models import Models
from shardgate_compat.observe.places import users_line
from shardgate_compat.observe.wrappers import child

_EVALUATES = re.compile(
    r"(^|_)(eval|evaluate|evaluation|val|valid|validate|validation|test|estimate_loss)(_|$)"
)
_CHANCE = re.compile(r"dropout|drop_prob|drop_rate")


@dataclass(frozen=True, kw_only=True)
class Called:
    """A module was called from outside any other, and otherwise than the last time."""

    module: int
    place: str
    has_gradients: bool
    training: bool
    #: By a data set that has not trained, by eval mode with no gradients, or by the name of the caller.
    may_evaluate: bool
    #: How many of its layers have dropout or running statistics.
    modal: int
    #: Those of them in eval mode, each with a weight that trains next to it. FSDP1's weights have no name.
    resting: tuple[tuple[str, str], ...]
    #: How often dropout was applied.
    drops: int = 0
    #: In the first call of what may be an evaluation: the buffers that changed.
    changed: tuple[str, ...] = ()


class ModeWatcher:
    def __init__(self, journal: Journal, models: Models, draws: DrawWatcher) -> None:
        self._journal, self._models, self._draws = journal, models, draws
        self._layers: weakref.WeakKeyDictionary[nn.Module, list[str]] = weakref.WeakKeyDictionary()
        self._latest: weakref.WeakKeyDictionary[nn.Module, Called] = weakref.WeakKeyDictionary()
        self._drops = 0
        vars(torch._VF).setdefault("dropout", torch.dropout)
        around_operator(torch._VF, "dropout", self._drop)
        around_operator(nn.functional, "scaled_dot_product_attention", self._attend)

    def _drop(self, original: Any, tensor: Any, p: float, training: bool) -> Any:
        if not torch.compiler.is_compiling() and training and p:
            self._drops += 1
        return original(tensor, p, training)

    def _attend(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (args[4] if args[4:] else kwargs.get("dropout_p")):
            self._drops += 1
        return original(*args, **kwargs)

    @contextlib.contextmanager
    def calling(self, module: nn.Module) -> Iterator[None]:
        if next(module.parameters(), None) is None:
            yield
            return
        called, latest, self._drops = self._describe(module), self._latest.get(module), 0
        is_new = latest is None or called != replace(latest, drops=0)
        before = _buffers(module) if called.may_evaluate and is_new else {}
        yield
        self._latest[module] = called = replace(called, drops=self._drops)
        if called != latest:
            after = _buffers(module) if before else {}
            changed = (
                name for name, shape in after.keys() & before if after[name, shape] != before[name, shape]
            )
            self._journal.write(replace(called, changed=tuple(sorted(changed))))

    def _describe(self, module: nn.Module) -> Called:
        if module not in self._layers:
            self._layers[module] = [name for name, layer in module.named_modules() if _is_modal(layer)]
        resting = []
        for name in self._layers[module]:
            if not _layer(module, name).training and (weights := _trained_near(module, name)):
                resting.append(
                    (name or type(module).__name__, next(iter(self._models.names_of(weights)), ""))
                )
        trained, dataset = self._draws.trained, self._draws.dataset
        is_held_out = bool(trained and dataset and dataset not in trained)
        # A wrapper keeps its own flag if the script calls eval() on the model inside it.
        training = getattr(child(module, "module"), "training", module.training)
        return Called(
            module=id(module),
            place=users_line(),
            has_gradients=torch.is_grad_enabled(),
            training=training,
            may_evaluate=is_held_out or not (training or torch.is_grad_enabled()) or _is_called_to_evaluate(),
            modal=len(self._layers[module]),
            resting=tuple(resting),
        )


def _layer(module: nn.Module, name: str) -> nn.Module:
    """TorchScript has no ``get_submodule``."""
    return functools.reduce(child, name.split("."), module) if name else module


def _is_modal(layer: nn.Module) -> bool:
    if isinstance(layer, nn.modules.dropout._DropoutNd):
        return layer.p > 0
    chances = (value for name, value in vars(layer).items() if type(value) is float and _CHANCE.search(name))
    return getattr(layer, "track_running_stats", False) is True or any(chances)


def _trained_near(module: nn.Module, name: str) -> list[nn.Parameter]:
    """What trains in the smallest part of the model that holds this layer and any weight."""
    while name and next(_layer(module, name).parameters(), None) is None:
        name = name.rpartition(".")[0]
    return [weight for weight in _layer(module, name).parameters() if weight.requires_grad]


def _is_called_to_evaluate() -> bool:
    for frame, _ in traceback.walk_stack(None):
        name = frame.f_code.co_name
        if "train" in name or name == "<module>":
            break
        if _EVALUATES.search(name):
            return True
    return False


def _buffers(module: nn.Module) -> dict[tuple[str, torch.Size], str]:
    """Those that are saved with the model. One that changes its shape is a cache."""
    return {
        (f"{path}.{name}".lstrip("."), buffer.shape): digest(buffer)
        for path, layer in module.named_modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if name not in layer._non_persistent_buffers_set
    }
