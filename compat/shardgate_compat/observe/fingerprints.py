"""Small stand-ins for tensors, by which two copies can be compared without keeping either."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardgate_compat.observe.weights import Weights, local

SAMPLE = 1024


@dataclass(frozen=True)
class Fingerprint:
    shape: tuple[int, ...]
    #: Evenly spread elements.
    sample: Tensor
    digest: str

    @classmethod
    def of(cls, tensor: Tensor) -> Fingerprint:
        return cls(tuple(tensor.shape), sample_of(tensor), digest(tensor))


Fingerprints = dict[str, Fingerprint]


def fingerprints(weights: Weights) -> Fingerprints:
    return {name: Fingerprint.of(weight) for name, weight in weights.items()}


def differing(left: Fingerprints, right: Fingerprints) -> list[str]:
    return [name for name in left if name in right and left[name].digest != right[name].digest]


def sample_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    if len(flat) <= SAMPLE:
        return flat.to("cpu", copy=True)
    return flat[torch.linspace(0, len(flat) - 1, SAMPLE, dtype=torch.float64).long()].cpu()


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def digest(value: Any) -> str:
    """Of the tensors in `value`. Empty if it has none."""
    hashed, found = hashlib.sha1(usedforsecurity=False), False
    for tensor in tensors_in(value):
        if tensor.layout == torch.strided and not tensor.is_meta:
            plain = local(tensor.detach()).cpu().contiguous()
            hashed.update(
                (ctypes.c_char * plain.nbytes).from_address(plain.data_ptr()) if plain.numel() else b""
            )
            found = True
    return hashed.hexdigest() if found else ""
