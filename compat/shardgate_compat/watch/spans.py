"""One rank's events of one span as a file, which any torch can read and which can run no code.

After a line with the format come, compressed together, a line of JSON and the bytes of its tensors.
"""

from __future__ import annotations

import ctypes
import dataclasses
import json
import math
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardgate_compat.observe import events
from shardgate_compat.observe.controls import Metric
from shardgate_compat.observe.fingerprints import Fingerprint
from shardgate_compat.observe.parts import Part
from shardgate_compat.observe.sketches import Summary
from shardgate_compat.patches import Patch
from shardgate_compat.protocol.verdict import TensorError, Verdict
from shardgate_compat.watch.folder import FORMAT, require_format

_TITLE = b"shardgate span "
#: Nothing else is written or read. None of them holds anything of a sample.
_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(events.Model, events.Dimension, events.Backward, events.Term, events.Step, events.Optimizer),
        *(events.Overflow, events.Cleared, events.Clipped, events.Scheduler, events.Resumed, Metric),
        *(Fingerprint, Part, Summary, Patch, Verdict, TensorError),
    )
}
_FIELDS = {name: [field.name for field in dataclasses.fields(kind)] for name, kind in _KINDS.items()}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_ALIGNMENT = 8
#: No rank writes so much, so a file that unpacks to more is none of ours.
_MOST_BYTES = 1 << 31


def encoded(written: Iterable[object]) -> bytes:
    numbers = bytearray()

    def plain(value: Any) -> Any:
        if value is None or isinstance(value, (str, int, float)):
            return value
        if isinstance(value, Tensor):
            tensor, start = value.detach().cpu().contiguous(), len(numbers)
            numbers.extend(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
            numbers.extend(bytes(-len(numbers) % _ALIGNMENT))
            return {"is": "tensor", "dtype": str(tensor.dtype), "shape": list(tensor.shape), "at": start}
        if isinstance(value, (tuple, list)):
            return [plain(item) for item in value]
        if isinstance(value, dict):
            return {"is": "dict", "keys": list(value), "values": [plain(item) for item in value.values()]}
        if isinstance(value, frozenset):
            return {"is": "set", "values": [plain(item) for item in value]}
        if isinstance(value, torch.dtype):
            return {"is": "dtype", "dtype": str(value)}
        name = type(value).__name__
        if _KINDS.get(name) is not type(value):
            return None
        return {"is": name, **{field: plain(getattr(value, field)) for field in _FIELDS[name]}}

    text = json.dumps([plain(event) for event in written], separators=(",", ":"))
    return text.encode() + b"\n" + numbers


def packed(content: bytes) -> bytes:
    """It lets other threads run."""
    return b"%s%d\n%s" % (_TITLE, FORMAT, zlib.compress(content, level=1))


def read_span(path: Path) -> list[object]:
    """Raises `ValueError` if the file is damaged."""
    title, _, rest = path.read_bytes().partition(b"\n")
    try:
        require_format(int(title.removeprefix(_TITLE)), path)
        stream = zlib.decompressobj()
        text, _, raw = stream.decompress(rest, _MOST_BYTES).partition(b"\n")
        if not stream.eof:
            raise ValueError("it is cut short")
        numbers = bytearray(raw)
        return [event for event in json.loads(text, object_hook=lambda data: _built(data, numbers)) if event]
    except (zlib.error, ValueError, TypeError, KeyError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _built(data: dict[str, Any], numbers: bytearray) -> Any:
    """Kinds and fields that this release does not have are passed over."""
    name = data["is"]
    if name == "tensor":
        dtype, shape = _DTYPES[data["dtype"]], data["shape"]
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        flat = torch.frombuffer(numbers, dtype=dtype, count=math.prod(shape), offset=data["at"])
        return flat if len(shape) == 1 else flat.view(shape)
    if name == "dict":
        return dict(zip(data["keys"], _frozen(data["values"]), strict=True))
    if name == "set":
        return frozenset(data["values"])
    if name == "dtype":
        return _DTYPES[data["dtype"]]
    if name not in _KINDS:
        return None
    return _KINDS[name](**{field: _frozen(data[field]) for field in _FIELDS[name] if field in data})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if type(value) is list else value
