"""Where one rank's elements of a tensor lie in the whole of it. To find that out takes no collective."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: How many evenly spread elements of a tensor are its sample.
SAMPLE = 1024
#: How many scattered elements are put in their places at a time.
_SCATTERED = 1 << 18
#: The indices along one dimension, as ranges in ascending order.
Ranges = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Part:
    """Tensor parallelism cuts a *box* out of a tensor. ZeRO then cuts a range out of the box's elements."""

    #: Of the whole tensor.
    shape: tuple[int, ...]
    start: int
    stop: int
    #: For each dimension. Empty if the box is the whole tensor.
    box: tuple[Ranges, ...] = ()
    #: If the elements are one term of a sum over ranks: which one, and of how many.
    term: int = 0
    terms: int = 1

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Part:
        return cls(tuple(shape), 0, math.prod(shape))

    @classmethod
    def boxed(cls, shape: tuple[int, ...], indices: list[Tensor]) -> Part:
        """`indices` has those of each dimension."""
        size = math.prod(map(len, indices))
        if not size or not shape:
            return cls(tuple(shape), 0, size)
        box = tuple(map(_ranges, indices))
        row = math.prod(shape[1:])
        if len(box[0]) == 1 and size == row * len(indices[0]):
            return cls(tuple(shape), box[0][0][0] * row, box[0][0][1] * row)
        return cls(tuple(shape), 0, size, box)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def is_whole(self) -> bool:
        return self.size == math.prod(self.shape) and self.terms == 1

    def narrowed(self, first: int, count: int) -> Part:
        """Up to `count` of its elements. `first` may lie outside it."""
        low, high = (min(max(edge, 0), self.size) for edge in (first, first + count))
        return replace(self, start=self.start + low, stop=self.start + high)

    def in_whole(self, positions: Tensor) -> Tensor:
        """From positions among its own elements to those in the flattened whole."""
        positions = positions + self.start
        if not self.box:
            return positions
        found, stride = torch.zeros_like(positions), 1
        for length, ranges in zip(reversed(self.shape), reversed(self.box), strict=True):
            indices = _indices(ranges, positions.device)
            found += indices[positions % len(indices)] * stride
            positions, stride = positions // len(indices), stride * length
        return found


class Piece(NamedTuple):
    """A part, with its elements."""

    part: Part
    tensor: Tensor

    def stretches(self) -> Iterator[tuple[int, Tensor]]:
        """Runs of the flattened whole, each with its start, and with zeros for other ranks' elements."""
        flat = self.tensor.reshape(-1)
        if not self.part.box:
            yield self.part.start, flat
            return
        for first in range(0, len(flat), _SCATTERED):
            values = flat[first : first + _SCATTERED]
            ends = torch.tensor([first, first + len(values) - 1], device="cpu")
            low, high = self.part.in_whole(ends).tolist()
            places = self.part.in_whole(torch.arange(first, first + len(values), device=flat.device))
            yield low, flat.new_zeros(high + 1 - low).index_copy_(0, places - low, values)

    def padded(self) -> Tensor:
        """In the shape of the whole, so that the ranks' pieces add up to it."""
        if self.part.size == math.prod(self.part.shape):
            return self.tensor.reshape(self.part.shape)
        whole = self.tensor.new_zeros(math.prod(self.part.shape))
        for start, values in self.stretches():
            whole[start : start + len(values)] = values
        return whole.view(self.part.shape)

    def sample(self) -> Tensor:
        """Those elements of the whole tensor's sample that it has. Not copied, if that is all of them."""
        flat = self.tensor.reshape(-1)
        return flat if math.prod(self.part.shape) <= SAMPLE else flat[sampled(self.part, flat.device)[1]]


def real(tensor: Tensor) -> Tensor:
    """A complex tensor counts as pairs of real numbers, which is how torch's optimizers treat it."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def piece_of(tensor: Any) -> Piece:
    """Of a plain tensor, or of a DTensor."""
    if not hasattr(tensor, "placements"):
        dense = real(tensor.detach().to_dense())
        return Piece(Part.whole(dense.shape), dense)
    mesh, own = tensor.device_mesh, tensor._local_tensor.detach()
    part = _placed(tuple(tensor.shape), tensor.placements, mesh.shape, tuple(mesh.get_coordinate()))
    for placement, ranks in zip(tensor.placements, mesh.shape, strict=True):
        if getattr(placement, "reduce_op", "") == "avg":
            own = own / ranks
    return Piece(part, own.wait() if hasattr(own, "wait") else own)


@functools.lru_cache(maxsize=4096)
def _placed(shape: tuple[int, ...], placements: Any, mesh: tuple[int, ...], at: tuple[int, ...]) -> Part:
    """It lets torch split the indices as it would split the tensor."""
    indices = [torch.arange(length, device="cpu") for length in shape]
    term, terms = 0, 1
    for placement, ranks, rank in zip(placements, mesh, at, strict=True):
        if placement.is_partial():
            term, terms = term * ranks + rank, terms * ranks
        elif not placement.is_replicate():
            along = indices[placement.dim].view([1] * placement.dim + [-1])
            indices[placement.dim] = placement._split_tensor(along, ranks, with_padding=False)[0][
                rank
            ].flatten()
    return replace(Part.boxed(shape, indices), term=term, terms=terms)


@functools.lru_cache(maxsize=4096)
def sampled(part: Part, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """Which elements of the whole tensor's sample a part has, and where among its own they are."""
    size = math.prod(part.shape)
    places = torch.linspace(0, size - 1, min(size, SAMPLE), dtype=torch.float64, device="cpu")
    places = places.round().long() if size <= SAMPLE else places.long()
    is_held = torch.ones_like(places, dtype=torch.bool)
    if part.box:
        rest, places, stride = places, torch.zeros_like(places), 1
        for length, ranges in zip(reversed(part.shape), reversed(part.box), strict=True):
            indices = _indices(ranges, places.device)
            nearest = torch.searchsorted(indices, rest % length).clamp(max=len(indices) - 1)
            is_held &= indices[nearest] == rest % length
            places, rest, stride = places + nearest * stride, rest // length, stride * len(indices)
    is_held &= (places >= part.start) & (places < part.stop)
    return is_held.nonzero().flatten(), (places[is_held] - part.start).to(device, non_blocking=True)


def replicas(parts: Mapping[int, Part]) -> dict[int, tuple[int, ...]]:
    """For each rank, the ranks whose parts make one whole with its own. Empty if some part is missing.

    Where several ranks have the same part, the first holders of all parts make one whole, and so on.
    """
    holders: dict[Part, list[int]] = {}
    for rank, part in parts.items():
        if part.size:
            holders.setdefault(part, []).append(rank)
    shape = next(iter(parts.values())).shape
    if not math.isclose(sum(part.size / part.terms for part in holders), math.prod(shape), rel_tol=1e-12):
        return {}
    wholes = list(zip(*holders.values(), strict=False))
    found = dict.fromkeys(parts, wholes[0]) if wholes else {rank: (rank,) for rank in parts}
    return found | {rank: whole for whole in wholes for rank in whole}


def _ranges(indices: Tensor) -> Ranges:
    breaks = ((indices.diff() != 1).nonzero().flatten() + 1).tolist()
    return tuple((int(run[0]), int(run[-1]) + 1) for run in indices.tensor_split(breaks))


@functools.lru_cache(maxsize=256)
def _indices(ranges: Ranges, device: torch.device) -> Tensor:
    return torch.cat([torch.arange(start, stop, device=device) for start, stop in ranges])
