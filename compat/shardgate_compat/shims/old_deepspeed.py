"""Lets DeepSpeed releases before 0.14 run on a CPU, which they expect to come with Intel's extensions."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

_INTEL = ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch")


def needs_intel() -> bool:
    """Read from the source, because an import that has failed halfway cannot be tried again."""
    spec = importlib.util.find_spec("deepspeed")
    source = Path(spec.origin if spec and spec.origin else "").parent / "accelerator" / "cpu_accelerator.py"
    return source.is_file() and f"\nimport {_INTEL[1]}" in source.read_text(encoding="utf-8")


def import_without_intel() -> None:
    """The stand-ins go again afterwards, so that no other library takes them for the real thing."""
    absent = [name for name in _INTEL if importlib.util.find_spec(name) is None]
    sys.modules.update({name: types.ModuleType(name) for name in absent})
    try:
        importlib.import_module(
            "deepspeed.accelerator"
        ).get_accelerator()._communication_backend_name = "gloo"
    finally:
        for name in absent:
            del sys.modules[name]


def shim(used: Callable[[], None]) -> None:
    if not needs_intel():
        return
    used()
    import_without_intel()
    # Or it would run numactl to count its devices.
    os.environ["LOCAL_SIZE"] = os.environ["LOCAL_WORLD_SIZE"]
    # These sort gradients by names such as "torch.cpu.FloatTensor", which no tensor has, and so lose them.
    engine: Any = importlib.import_module("deepspeed.runtime.engine")
    zero: Any = importlib.import_module("deepspeed.runtime.zero.stage_1_and_2")
    zero.split_half_float_double = _by_dtype
    engine.split_half_float_double_sparse = lambda tensors: [
        (same[0].type(), same) for same in _by_dtype(tensors)
    ]


def _by_dtype(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    return [[t for t in tensors if t.dtype == dtype] for dtype in dict.fromkeys(t.dtype for t in tensors)]
