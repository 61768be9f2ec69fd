"""Tensors between stages. Each message describes itself, so shapes may change at any time."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..comm import Group, Wait, as_bytes
from ..dtypes import BY_NAME

_HEADER = 128  # whole numbers of 8 bytes
_DTYPES = list(BY_NAME.values())


def as_tuple(value: Any) -> tuple[Tensor, ...]:
    tensors = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(each, Tensor) for each in tensors):
        kinds = ", ".join(type(each).__name__ for each in tensors)
        raise TypeError(f"Only a tensor or a tuple of tensors can pass between stages, not ({kinds}).")
    return tensors


class Wire:
    """A header and its tensors go as one frame, as long as the longest so far between those two stages.

    So the receiver knows what to wait for. Only tensors that do not fit follow in a message of their own.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self.device = group, device
        self.room_to: dict[int, int] = defaultdict(int)
        self.room_from: dict[int, int] = defaultdict(int)
        self.expected: dict[int, Wait] = {}

    def send(self, peer: int, value: Any) -> list[Wait]:
        tensors = as_tuple(value)
        data = [as_bytes(tensor.to(self.device).contiguous()) for tensor in tensors]
        size, room = sum(map(len, data)), self.room_to[peer]
        header = [size, not isinstance(value, Tensor), len(tensors)]
        for tensor in tensors:
            header += [_DTYPES.index(tensor.dtype), tensor.requires_grad, tensor.dim(), *tensor.shape]
        if len(header) > _HEADER:
            raise ValueError(
                f"{len(tensors)} tensors are too many to pass between stages. Stack some of them."
            )
        head = torch.tensor(header + [0] * (_HEADER - len(header)), device=self.device).view(torch.uint8)
        if size <= room:
            return [self.group.send(torch.cat([head, *data, head.new_zeros(room - size)]), peer)]
        self.room_to[peer] = size
        return [self.group.send(torch.cat(parts), peer) for parts in ([head, head.new_zeros(room)], data)]

    def expect(self, peer: int) -> None:
        """Let the next frame arrive while this stage computes. On NCCL that would hold up our own sends."""
        if self.device.type == "cpu":
            self.expected[peer] = self._frame(peer)

    def receive(self, peer: int) -> Any:
        frame = self.expected.pop(peer, None) or self._frame(peer)
        head, data = frame().tensor_split([8 * _HEADER])
        header = iter(head.view(torch.int64).tolist())
        if (size := next(header)) > len(data):
            self.room_from[peer], data = size, self._bytes(peer, size)()
        is_tuple, tensors = next(header), []
        for _ in range(next(header)):
            dtype, tracked = _DTYPES[next(header)], bool(next(header))
            shape = [next(header) for _ in range(next(header))]
            own, data = data.tensor_split([math.prod(shape) * dtype.itemsize])
            tensor = torch.empty(shape, dtype=dtype, device=self.device)
            as_bytes(tensor).copy_(own)
            tensors.append(tensor.requires_grad_(tracked))
        return tuple(tensors) if is_tuple else tensors[0]

    def _frame(self, peer: int) -> Wait:
        return self._bytes(peer, 8 * _HEADER + self.room_from[peer])

    def _bytes(self, peer: int, count: int) -> Wait:
        return self.group.receive(torch.empty(count, dtype=torch.uint8, device=self.device), peer)
