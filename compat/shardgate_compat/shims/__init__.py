"""What lets a library run on a CPU, one file a library. A shim touches device plumbing, never arithmetic.

Importing this package imports no library, not even torch.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from shardgate_compat.patches import when_imported
from shardgate_compat.shims import accelerate, deepspeed, torch

SHIMS = deepspeed.SHIMS | accelerate.SHIMS | torch.SHIMS


def install_shims(used: set[str], names: Iterable[str] = SHIMS) -> None:
    """Apply each shim as soon as its library is imported. Call it once, in a process that trains on a CPU.

    A shim adds its name to `used` when it changes an outcome.
    """
    for name in names:
        shim = SHIMS[name]
        when_imported(shim.module, functools.partial(shim.apply, used=functools.partial(used.add, name)))
