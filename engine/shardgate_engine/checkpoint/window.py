"""The gradients of an accumulation window that a save interrupts.

    reduced   a unit's `grad`: averaged over ranks already, and sharded like its master weights
    held      what a bucket holds: one data-parallel rank's own gradient, whole

Under the same layout each goes back to where it was. Under any other, all are added to the reduced one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..gradients import averaging_factors
from ..lockstep import Phase
from ..unit import Slot, slot_of, split_of
from .saved import Saved
from .store import GRADIENT, Piece, Stored

_WAY_OUT = "Pass load_optimizer_states=False to load the rest"


@dataclass(frozen=True, kw_only=True)
class Window:
    """What the saved gradients mean."""

    accumulation: int
    loss_scale: float
    has_gradients: bool
    #: A backward pass had ended, and its `step` had not been called.
    awaits_step: bool


def has_gradients(engine: Saved) -> bool:
    return any(bucket.held or unit.grad is not None for unit, bucket in engine.lockstep.buckets.items())


def gradient_pieces(engine: Saved, slot: Slot, names: list[str]) -> Iterator[tuple[Piece, Tensor]]:
    unit, data, split = slot.unit, engine.grid.data, split_of(slot.param)
    if not unit.kind.trained or split.rank != engine.grid.tensor.rank:
        return
    if unit.grad is not None and unit.owners.rank == data.rank:
        start = slot.span(data.rank).start
        yield Piece(names, GRADIENT, slot.shape, start, split), slot.piece(unit.grad)
    if (held := engine.lockstep.buckets[unit].held.get(slot)) is not None:
        yield Piece(names, _held_by(data.rank), slot.shape, 0, split), held


def position_in(window: Window, engine: Saved, micro_steps: int, *, same_grid: bool) -> int:
    """The count of micro-batches at which this engine has done the same share of its own window."""
    accumulation = engine.gradient_accumulation_steps()
    done = micro_steps % window.accumulation
    if not window.has_gradients:
        return (
            micro_steps if accumulation == window.accumulation else micro_steps - micro_steps % accumulation
        )
    if engine.takes_whole_batches:
        raise ValueError(f"it was saved between two updates, where a pipeline cannot go on. {_WAY_OUT}")
    if window.awaits_step and not (same_grid and accumulation == window.accumulation):
        raise ValueError(
            "it was saved between backward and step, so it needs the ranks and the "
            f"gradient_accumulation_steps that it was saved with. {_WAY_OUT}"
        )
    if done * accumulation % window.accumulation:
        needed = window.accumulation // math.gcd(done, window.accumulation)
        raise ValueError(
            f"it was saved after {done} of an update's {window.accumulation} micro-batches, so "
            f"gradient_accumulation_steps must be a multiple of {needed}, not {accumulation}. {_WAY_OUT}"
        )
    return micro_steps - micro_steps % accumulation + done * accumulation // window.accumulation


def restore_gradients(
    engine: Saved, stored: Stored, found: Mapping[Tensor, str], window: Window, *, same_grid: bool
) -> None:
    replicas = stored.state(0, "grid")[1]
    keeps_held = same_grid and engine.settings.zero.stage < 2
    rescale = engine.scale.value / window.loss_scale
    share = math.prod(averaging_factors(engine.settings, replicas))
    for tensor, name in found.items():
        slot = slot_of(tensor)
        if slot is None or not slot.unit.kind.trained:
            continue
        factors = {GRADIENT: rescale}
        if not keeps_held:
            factors |= {_held_by(rank): rescale * share for rank in range(replicas)}
        unit, bucket = slot.unit, engine.lockstep.buckets[slot.unit]
        unit.grad_scale = engine.scale.value
        for field in sorted(factors.keys() & stored.pieces[name].keys()):
            if unit.grad is None:
                unit.grad = torch.zeros_like(unit.master, dtype=bucket.dtype)
            piece = slot.cut(split_of(tensor).cut(stored.whole(name, field)))
            slot.piece(unit.grad).add_(piece.to(unit.grad.device), alpha=factors[field])
        if keeps_held and (field := _held_by(engine.grid.data.rank)) in stored.pieces[name]:
            bucket.add(slot, split_of(tensor).cut(stored.whole(name, field)).to(engine.grid.device) * rescale)
    engine.lockstep.unreduced = keeps_held
    if window.awaits_step:
        engine.lockstep.phase = Phase.LOADED_BEFORE_STEP


def _held_by(rank: int) -> str:
    return f"{GRADIENT} of rank {rank}"
