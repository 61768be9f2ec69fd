"""Keeps the kernels that ranks compile out of the user's cache.

torch guards a build with a lock file. A rank that is killed leaves it behind, and whoever builds that kernel
next waits on it for ever.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

from shardgate_compat.ranks import Launcher

T = TypeVar("T")


class PrivateKernels(Launcher):
    """A launcher whose ranks share a build folder that is removed when it closes."""

    def run(self, fn: Callable[..., T], *args: Any, **options: Any) -> list[T]:
        folder = self.root / "kernels"
        # Launches run one at a time, so any lock is a dead rank's.
        for lock in folder.glob("*/lock"):
            lock.unlink()
        options["env"] = {"TORCH_EXTENSIONS_DIR": os.fspath(folder), **(options.get("env") or {})}
        return super().run(fn, *args, **options)
