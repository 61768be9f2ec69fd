"""Whole fp32 tensors from sharded state. Every call is collective, and works at every stage."""

from __future__ import annotations

from torch import Tensor

from .unit import slot_of

__all__ = ["safe_get_full_fp32_param", "safe_set_full_fp32_param"]


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    """A copy of the master weights, or None for a parameter that is not trained."""
    slot = slot_of(param)
    return slot.join(slot.piece(slot.unit.master)) if slot and slot.unit.kind.trained else None


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Set the master weights and the running weights. Every rank passes the same value."""
    slot = slot_of(param)
    if slot is None:
        raise ValueError("This parameter belongs to no engine. Call initialize first.")
    slot.write(value)
