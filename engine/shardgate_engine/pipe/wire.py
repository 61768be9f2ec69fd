"""Tensors between stages. Each message describes itself, so shapes may change at any time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..comm import Group, Wait
from ..dtypes import BY_NAME

_HEADER = 128
_DTYPES = list(BY_NAME.values())


def as_tuple(value: Any) -> tuple[Tensor, ...]:
    tensors = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(each, Tensor) for each in tensors):
        kinds = ", ".join(type(each).__name__ for each in tensors)
        raise TypeError(f"Only a tensor or a tuple of tensors can pass between stages, not ({kinds}).")
    return tensors


def send(group: Group, peer: int, value: Any, device: torch.device) -> list[Wait]:
    tensors = as_tuple(value)
    header = [not isinstance(value, Tensor), len(tensors)]
    for tensor in tensors:
        header += [_DTYPES.index(tensor.dtype), tensor.requires_grad, tensor.dim(), *tensor.shape]
    if len(header) > _HEADER:
        raise ValueError(f"{len(tensors)} tensors are too many to pass between stages. Stack some of them.")
    described = torch.tensor(header + [0] * (_HEADER - len(header)), device=device)
    return [group.send(tensor.detach().to(device).contiguous(), peer) for tensor in (described, *tensors)]


def receive(group: Group, peer: int, device: torch.device) -> Any:
    header = iter(group.receive(torch.empty(_HEADER, dtype=torch.int64, device=device), peer).tolist())
    is_tuple, tensors = next(header), []
    for _ in range(next(header)):
        dtype, tracked = _DTYPES[next(header)], bool(next(header))
        shape = [next(header) for _ in range(next(header))]
        tensors.append(group.receive(torch.empty(shape, dtype=dtype, device=device), peer))
        tensors[-1].requires_grad_(tracked)
    return tuple(tensors) if is_tuple else tensors[0]
