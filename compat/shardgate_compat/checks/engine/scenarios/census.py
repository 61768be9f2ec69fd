"""Measures all that a library holds, so that two moments of a run can be compared."""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

#: A size by what it is the size of, such as ``("engine.timers.timers['step'].records", "entries")``.
Census = dict[tuple[str, str], int]


def take_census(engine: Any, package: str) -> Census:
    """What the engine or the package's modules can reach, and all tensors made since `gc.freeze`."""
    gc.collect()
    modules = [(name, vars(m)) for name, m in sys.modules.items() if name.partition(".")[0] == package]
    globals_ = [(f"{name}.{key}", value) for name, names in modules for key, value in names.items()]
    found: Census = {}
    met: set[int] = set()
    for roots in ([("engine", engine)], [pair for pair in globals_ if ".__" not in pair[0]]):
        # Breadth first, so that each thing goes by its shortest name.
        queue = deque(roots)
        while queue:
            path, value = queue.popleft()
            if id(value) not in met:
                met.add(id(value))
                found |= {(path, unit): size for unit, size in _sizes(value)}
                queue.extend((path + step, part) for step, part in _parts(value, package))
    tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
    found["The process", "tensors"] = len(tensors)
    found["The process", "tensor elements"] = sum(tensor.numel() for tensor in tensors)
    if torch.cuda.is_initialized():
        found["The GPU", "bytes"] = torch.cuda.memory_allocated()
    return found


def _sizes(value: Any) -> Iterable[tuple[str, int]]:
    kind = type(value)
    if issubclass(kind, Tensor):
        return [("elements", value.numel()), ("autograd nodes", _graph_size(value))]
    if issubclass(kind, (dict, list, tuple, set, deque, str, bytearray)) and not getattr(
        value, "maxlen", None
    ):
        return [("entries", len(value))]
    return []


def _parts(value: Any, package: str) -> Iterable[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        keys = (repr(key) if isinstance(key, (str, int)) else f"#{n}" for n, key in enumerate(value))
        return [(f"[{key}]", part) for key, part in zip(keys, dict.values(value), strict=True)]
    if issubclass(kind, (list, tuple, deque)):
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    home = str(getattr(value if issubclass(kind, type) else kind, "__module__", ""))
    if home.partition(".")[0] == package or issubclass(
        kind, (torch.nn.Module, torch.optim.Optimizer, Tensor)
    ):
        names = getattr(value, "__dict__", {})
        return [(f".{name}", part) for name, part in names.items() if not name.endswith("__")]
    return []


def _graph_size(tensor: Tensor) -> int:
    nodes, waiting = set(), [tensor.grad_fn if tensor._base is None else None]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    return len(nodes)
