"""What a library's file or folder declares."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardgate_compat.command.harness import Harness
    from shardgate_compat.command.process import Process
    from shardgate_compat.observe.watcher import Watcher

Used = Callable[[], None]


@dataclass(frozen=True)
class Shim:
    summary: str
    module: str
    #: Called as ``apply(module, used=...)``. What it installs calls `used` whenever it changes an outcome.
    apply: Callable[..., None]


@dataclass(frozen=True, kw_only=True)
class Library:
    #: The packages that the worker imports once for all ranks, each with the modules that it loads when it is
    #: used. They must be slow to import, and do nothing by being imported.
    preloads: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The packages whose versions a report gives, besides those of `protocol.catalog.LIBRARIES`.
    versioned: tuple[str, ...] = ()
    shims: Mapping[str, Shim] = field(default_factory=dict)
    intercept: Callable[[Process], None] | None = None
    #: These two are called once torch is imported. The first is for a live job too, and must change nothing.
    observe: Callable[[Watcher], None] | None = None
    fit: Callable[[Harness], None] | None = None
