"""A model's whole weights, however they are sharded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Snapshot:
    """The whole model as one rank sees it."""

    #: What the forward pass uses.
    running: Weights
    #: What the optimizer updates: the fp32 copy where there is one, else the same as `running`.
    master: Weights


class WeightAccess(Protocol):
    """Reads a wrapped model's weights. Every rank must make each call."""

    def read(self, fp32_masters: bool = False) -> Snapshot:
        """An engine keeps masters beside fp32 weights too. They cost time, and are read on request."""

    def restore(self, snapshot: Snapshot) -> None:
        """Put back whatever copies of the weights the optimizer does not hold itself."""

    def held(self) -> int:
        """The elements in this rank's parameter shards."""


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be a DTensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def gathered(tensor: Tensor) -> Tensor:
    """All of it, dense, and not copied if it is that already. Collective for a DTensor."""
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.wait() if hasattr(tensor, "wait") else tensor.to_dense()


def whole(tensor: Tensor) -> Tensor:
    """A copy on the CPU. Collective for a DTensor."""
    return gathered(tensor).to("cpu", copy=True)


def part_of(weight: Tensor, like: Any) -> Tensor:
    """This rank's part of a whole tensor, if it were laid out as `like` is."""
    if not hasattr(like, "placements"):
        return weight
    from torch.distributed.tensor import distribute_tensor

    return local(distribute_tensor(weight.to(like.device), like.device_mesh, like.placements))
