"""Nested Python values as JSON, so that loading them runs no code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def to_json(value: Any, store: Callable[[Tensor], str], place: str) -> Any:
    """`store` takes each tensor and returns its key. `place` names the value in an error."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return {"tensor": store(value)}
    if isinstance(value, Mapping):
        pairs = [[to_json(each, store, f"{place}[{pair[0]!r}]") for each in pair] for pair in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [to_json(item, store, f"{place}[{index}]") for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    raise TypeError(
        f"{place} is a {type(value).__name__}. A checkpoint holds only numbers, strings, None, tensors, "
        "and lists, tuples and dicts of them"
    )


def from_json(value: Any, load: Callable[[str], Tensor]) -> Any:
    if isinstance(value, list):
        return [from_json(item, load) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return load(content)
    items = from_json(content, load)
    return tuple(items) if kind == "tuple" else Counter(dict(items)) if kind == "counter" else dict(items)
