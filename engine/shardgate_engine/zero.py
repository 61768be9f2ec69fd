"""Working with sharded parameters outside a forward pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .comm import Group, local_device
from .construction import Init
from .placement import Placement
from .unit import slot_of

__all__ = ["GatheredParameters", "Init", "placement_of"]


def placement_of(param: Tensor) -> Placement | None:
    """Where `Init` or an engine keeps this parameter: whether it is `persistent`, and whether `offloaded`."""
    slot = slot_of(param)
    return slot.unit.kind.placement if slot else vars(param).get("_placement")


@contextmanager
def GatheredParameters(
    params: Tensor | Iterable[Tensor] | None,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """Collective: make parameters whole. With `modifier_rank`, what that rank writes into them is kept."""
    listed = list(dict.fromkeys([params] if isinstance(params, Tensor) else params or ())) if enabled else []
    views = [param.data for param in listed]  # inside Init, this alone makes them whole and keeps them so
    slots = [slot for param in listed if (slot := slot_of(param))]
    opened = [slot for slot in slots if slot.param.shape != slot.shape]
    for slot in opened:
        slot.param.data = slot.unit.read(slot)
    try:
        yield
        if modifier_rank is not None:
            for param in listed:
                _keep_changes(param, modifier_rank)
    finally:
        del views
        for slot in opened:
            slot.param.data = slot.param.new_empty(0)


def follow_loaded_weights(model: nn.Module) -> None:
    """Pass what `load_state_dict` loads on to the master weights, or the next update would undo it."""
    for module in model.modules():
        slots = [slot for param in module.parameters(recurse=False) if (slot := slot_of(param))]
        if apart := [slot for slot in slots if slot.unit.master is not slot.unit.shard]:
            hook = module.register_load_state_dict_post_hook(_update_masters)
            apart[0].unit.hooks.append(hook.remove)


def _update_masters(module: nn.Module, incompatible_keys: object) -> None:
    for param in module.parameters(recurse=False):
        if (slot := slot_of(param)) and slot.unit.full is not None:
            master = slot.piece(slot.unit.master)
            master.copy_(_updated(master, slot.piece(slot.unit.shard).to(master.device)))


def _updated(master: Tensor, running: Tensor) -> Tensor:
    """A weight that was left alone keeps the extra digits of its master copy."""
    return torch.where(master.to(running.dtype) == running, master, running)


def _keep_changes(param: Tensor, source: int) -> None:
    if slot := slot_of(param):
        value = slot.unit.replicas.broadcast(param.data, source)
        master = slot.join(slot.piece(slot.unit.master)) if slot.unit.kind.trained else value
        slot.unit.write(slot, _updated(master, value))
        if slot.unit.full is not None:  # the caller may have assigned to .data
            param.data = slot.view(slot.unit.full)
    elif hasattr(param, "_placement"):  # made under Init
        param.data.copy_(Group.world().broadcast(param.data.to(local_device()), source))
