"""Where a rank keeps each parameter under torch's own wrappers and shardgate's engine. No collective."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardgate_compat.observe.parts import Part, Piece, piece_of
from shardgate_compat.observe.torch_weights import plain_name
from shardgate_compat.protocol.verdict import Unchecked


@dataclass(frozen=True, kw_only=True)
class Holding:
    """One parameter on this rank."""

    #: None if FSDP1 has dissolved it into a flat one.
    parameter: Tensor | None
    trains: bool
    #: The tensor that an optimizer steps, and where this rank's `part` of the master weights starts in it.
    owner: Tensor
    offset: int = 0
    part: Part
    #: What the forward pass uses, if that is a copy.
    running: Piece | None = None
    #: The tensor that autograd hands the gradient to, where that starts in it, and of what part it is.
    leaf: Tensor | None
    leaf_offset: int = 0
    leaf_part: Part

    def cut(self, value: Tensor) -> Piece:
        """This parameter's elements of the owner, or of its gradient or its state."""
        return _cut(value, self.offset, self.part)

    def cut_leaf(self, gradient: Tensor) -> Piece:
        return _cut(gradient, self.leaf_offset, self.leaf_part)

    @property
    def master(self) -> Piece:
        return self.cut(self.owner)

    @property
    def zeros(self) -> Piece:
        return Piece(self.part, torch.zeros_like(self.master.tensor))


Holdings = dict[str, Holding]


def _cut(value: Tensor, offset: int, part: Part) -> Piece:
    piece = piece_of(value)
    if hasattr(value, "placements") or piece.part == part:
        return piece
    elements = piece.tensor.reshape(-1)[offset : offset + part.size]
    if len(elements) < part.size:
        raise Unchecked("The optimizer's tensors are not in memory where the weights should be, as on NVMe.")
    return Piece(part, elements.view(part.shape) if part.is_whole else elements)


def own_holding(parameter: Tensor) -> Holding:
    """Of a parameter that an optimizer steps as it is."""
    part = piece_of(parameter).part
    return Holding(
        parameter=parameter,
        trains=parameter.requires_grad,
        owner=parameter,
        part=part,
        leaf=parameter,
        leaf_part=Part.whole(part.shape),
    )


def torch_holdings(model: nn.Module) -> Holdings:
    """By name, in the order of the parameters before any wrapper."""
    sharded: dict[nn.Module, Holdings] = {}
    for module in model.modules():
        for layer, attribute, holding in (*_under_fsdp1(module), *_under_fsdp2(module)):
            sharded.setdefault(layer, {})[attribute] = holding
    found, seen = {}, set()
    for prefix, module in model.named_modules():
        own = sharded.get(module, {})
        # Not by indexing, on which ZeRO-3 would gather the parameter.
        table = module._parameters
        parameters = dict(dict.items(table) if isinstance(table, dict) else table.items())  # TorchScript's
        for attribute in {**own, **parameters} if any(map(_is_flat, own.values())) else parameters:
            parameter = parameters.get(attribute)
            if attribute not in own and (parameter is None or _is_fsdp1s(parameter) or id(parameter) in seen):
                continue
            seen.add(id(parameter))
            name = plain_name(f"{prefix}.{attribute}".lstrip("."))
            found[name] = own.get(attribute) or own_holding(parameter)  # type: ignore[arg-type]
    return found


def _is_flat(holding: Holding) -> bool:
    return hasattr(holding.leaf, "_fqns")


def _is_fsdp1s(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fqns") or getattr(parameter, "_fsdp_flattened", False)


def _under_fsdp1(module: Any) -> Iterator[tuple[nn.Module, str, Holding]]:
    flat = getattr(vars(module).get("_handle"), "flat_param", None)
    if flat is None:
        return
    if any(flat._param_extensions):
        raise Unchecked("shardgate cannot follow tensor parallelism under FSDP1. It can under FSDP2.")
    starts = itertools.accumulate(flat._numels_with_padding, initial=0)
    offsets = [
        start for start, is_padding in zip(starts, flat._is_padding_mask, strict=False) if not is_padding
    ]
    for index, (info, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        whole = Part.whole(flat._shapes[index])
        original = flat._params[index] if flat._params else None
        holding = Holding(
            parameter=original,
            trains=(flat if original is None else original).requires_grad,
            owner=flat if original is None else original,
            offset=(shard.offset_in_shard or 0) if original is None else 0,
            part=whole.narrowed(shard.intra_param_start_idx or 0, shard.numel_in_shard or 0),
            leaf=flat,
            leaf_offset=offsets[index],
            leaf_part=whole,
        )
        yield info.module, info.param_name, holding


def _under_fsdp2(module: Any) -> Iterator[tuple[nn.Module, str, Holding]]:
    for group in fsdp2_groups(module):
        for kept in group.fsdp_params:
            holding = replace(own_holding(kept.sharded_param), leaf=getattr(kept, "_unsharded_param", None))
            yield kept._module_info.module, kept._module_info.param_name, holding


def fsdp2_groups(module: Any) -> list[Any]:
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


def engine_holdings(engine: Any) -> Holdings:
    """Under shardgate's own engine."""
    found = torch_holdings(engine.module)
    for name, holding in found.items():
        if slot := getattr(holding.parameter, "_slot", None):
            unit, whole = slot.unit, Part.whole(slot.shape)
            span = slot.span(unit.owners.rank)
            part = Part(whole.shape, span.start, span.stop)
            running = (
                Piece(part, slot.piece(unit.shard)) if unit.full is None else piece_of(slot.view(unit.full))
            )
            owner = engine.pieces.get(slot, slot.piece(unit.master))
            found[name] = replace(holding, owner=owner, part=part, running=running, leaf_part=whole)
    return found
