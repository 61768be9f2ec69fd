"""Safetensors files, written atomically and one tensor at a time. The library would need them all at once."""

from __future__ import annotations

import ctypes
import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ..dtypes import BY_NAME

MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """The file appears whole and on disk, or not at all."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write_tensors(
    path: Path, like: Mapping[str, Tensor], metadata: Mapping[str, str], get: Callable[[str], Tensor]
) -> None:
    """Write what `get` returns for each name. `like` gives only the shapes and types."""
    names = {dtype: name for name, dtype in BY_NAME.items()}
    order = sorted(like, key=lambda key: -like[key].element_size())  # keeps every tensor aligned
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for key in order:
        start, end = end, end + like[key].nbytes
        header[key] = {
            "dtype": names[like[key].dtype],
            "shape": like[key].shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with atomically(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in order:
            tensor = get(key).detach().cpu().contiguous()
            file.write(_memory(tensor))


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > MAX_HEADER_BYTES:
                raise ValueError(f"the header of {path.name} is damaged")
            text = file.read(length)
        self.header, self.header_checksum = json.loads(text), zlib.crc32(text)
        self.start = 8 + length

    def like(self, key: str) -> Tensor:
        return torch.empty(self.header[key]["shape"], dtype=BY_NAME[self.header[key]["dtype"]], device="meta")

    def read(self, key: str) -> Tensor:
        tensor = torch.empty_like(self.like(key), device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.start + self.header[key]["data_offsets"][0])
            file.readinto(_memory(tensor))
        return tensor


def checksum(tensor: Tensor) -> int:
    dense = tensor.detach().cpu().contiguous()
    return zlib.crc32(_memory(dense))


def _memory(tensor: Tensor) -> Any:
    """A host tensor's bytes, without a copy. The caller keeps the tensor alive."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()) if tensor.numel() else bytearray()
