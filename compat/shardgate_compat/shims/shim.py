"""One entry in a library's table of shims."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

Used = Callable[[], None]


@dataclass(frozen=True)
class Shim:
    summary: str
    module: str
    #: Called as ``apply(module, used=...)``. What it installs calls `used` whenever it changes an outcome.
    apply: Callable[..., None]
