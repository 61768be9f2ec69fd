"""Shims for torch."""

from __future__ import annotations

from typing import Any

from shardgate_compat.patches import around
from shardgate_compat.shims.shim import Shim, Used


def _numbered_cpu(serialization: Any, used: Used) -> None:
    @around(serialization, "default_restore_location")
    def restore(original: Any, storage: Any, location: str) -> Any:
        if location.startswith("cpu:"):
            used()
            location = "cpu"
        return original(storage, location)


SHIMS = {
    "numbered-cpu": Shim(
        "Lets torch load a checkpoint to `cpu:0`, as accelerate calls the device of a CPU rank.",
        "torch.serialization",
        _numbered_cpu,
    ),
}
