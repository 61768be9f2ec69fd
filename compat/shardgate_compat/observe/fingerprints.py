"""Small stand-ins for tensors, by which two copies can be compared without keeping either."""

from __future__ import annotations

import ctypes
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardgate_compat.observe.copies import Later, to_host
from shardgate_compat.observe.parts import Part, Piece, piece_of
from shardgate_compat.observe.sketches import ROWS, WIDTH, blocks_of, joined_sample
from shardgate_compat.observe.weights import Weights, local

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MODULUS = 2**64


@dataclass(frozen=True)
class Fingerprint:
    #: What the rank had. In a `Recording` that is always the whole.
    part: Part
    #: Evenly spread elements.
    sample: Tensor
    #: The sum of the elements' bits, each times an odd number for its place. So those of shards add up.
    digest: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.part.shape

    @classmethod
    def of(cls, tensor: Tensor) -> Fingerprint:
        tensor = tensor.dequantize() if tensor.is_quantized else tensor
        return fingerprint(piece_of(tensor.cpu()))()

    @classmethod
    def joined(cls, parts: Sequence[Fingerprint]) -> Fingerprint:
        sample = joined_sample([(one.part, one.sample) for one in parts])
        return cls(Part.whole(parts[0].shape), sample, sum(one.digest for one in parts) % _MODULUS)


Fingerprints = dict[str, Fingerprint]


def fingerprint(piece: Piece, dtype: torch.dtype | None = None) -> Later[Fingerprint]:
    """With a `dtype`, of what the piece would be in that."""
    part, tensor = piece
    if dtype:
        tensor = tensor.to(dtype)
    bits = Piece(part, tensor.reshape(-1).view(_INTEGERS[tensor.element_size()]))
    columns = torch.zeros(WIDTH, dtype=torch.int64, device=tensor.device)
    for chunk, rows, blocks in blocks_of(bits, torch.int64):
        columns += (blocks * _odd(chunk + 1, tensor.device)[rows, None]).sum(0)
    total = to_host((columns * _odd(0, tensor.device)[:WIDTH]).sum())
    sample = to_host(Piece(part, tensor).sample())
    return lambda: Fingerprint(part, sample, int(total) % _MODULUS)


@functools.cache
def _odd(seed: int, device: torch.device) -> Tensor:
    drawn = torch.empty(ROWS, dtype=torch.int64, device="cpu")
    return (drawn.random_(generator=torch.Generator().manual_seed(seed)) | 1).to(device, non_blocking=True)


def fingerprints(weights: Weights) -> Fingerprints:
    return {name: Fingerprint.of(weight) for name, weight in weights.items()}


def differing(left: Fingerprints, right: Fingerprints) -> list[str]:
    return [name for name in left if name in right and left[name].digest != right[name].digest]


def sample_of(tensor: Tensor) -> Tensor:
    return piece_of(tensor).sample().to("cpu", copy=True)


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
