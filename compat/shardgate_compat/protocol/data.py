"""Dataclasses to JSON's plain data, and back."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")

_hints = functools.cache(typing.get_type_hints)


def to_data(value: Any) -> Any:
    """A dataclass as plain data that is valid JSON: an infinite or NaN figure becomes null."""
    if dataclasses.is_dataclass(value):
        return {f.name: to_data(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: to_data(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_data(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def from_data(kind: type[T], data: Any) -> T:
    """The reverse of `to_data`. Fields that `kind` does not have are passed over."""
    if dataclasses.is_dataclass(kind):
        hints = _hints(kind)
        return kind(**{name: from_data(hints[name], item) for name, item in data.items() if name in hints})
    if isinstance(kind, types.UnionType) and data is not None:
        data = from_data(typing.get_args(kind)[0], data)
    elif typing.get_origin(kind) is tuple:
        data = tuple(from_data(typing.get_args(kind)[0], item) for item in data)
    return typing.cast(T, data)
