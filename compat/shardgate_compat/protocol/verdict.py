"""What a check concludes from one run, before it is labelled with the job. Imports no torch."""

from __future__ import annotations

from dataclasses import dataclass

from shardgate_compat.protocol import Impact, Status, TensorError


class Unchecked(Exception):
    """No verdict can be had. The message says why, and is shown to the user."""


@dataclass(frozen=True)
class Verdict:
    """The fields mean what they do in `protocol.Result`."""

    status: Status
    reason: str = ""
    cause: str = ""
    error: float | None = None
    tolerance: float | None = None
    scale: float | None = None
    effect: str = ""
    notes: tuple[str, ...] = ()
    stacks: str = ""
    tensors: tuple[TensorError, ...] = ()
    weights: tuple[tuple[float, ...], ...] = ()
    expected_weights: tuple[tuple[float, ...], ...] = ()
    impact: Impact | None = None
    fix: str | None = None
    links: tuple[str, ...] = ()
    place: str = ""


def percent(fraction: float) -> str:
    """Two significant digits, so that 0.003% does not read as 0%."""
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"
