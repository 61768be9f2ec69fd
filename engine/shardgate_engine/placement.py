"""Where each parameter lives. Pure decisions: they need no process group and no GPU."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .comm import HOST
from .config import Zero


@dataclass(frozen=True)
class Placement:
    compute: torch.device  # where the parameter is used
    persistent: bool  # it stays whole on `compute`; otherwise only a shard is kept between uses
    offloaded: bool  # its shard is kept on the host
    optimizer: torch.device  # its master weights, reduced gradient and optimizer state
    pinned: bool = False
    alignment: int = 1  # in elements: GPU kernels need, or are faster with, weights on 16-byte boundaries

    @property
    def shard(self) -> torch.device:
        """Where this rank's share of the running weights is."""
        return HOST if self.offloaded else self.compute


class Placer:
    """Places parameters one after another, since persistence depends on a running total."""

    def __init__(self, zero: Zero, ranks: int, device: torch.device) -> None:
        self.zero, self.device = zero, device
        self.room = zero.model_persistence_threshold // ranks

    def place(self, numel: int, *, may_persist: bool = True) -> Placement:
        zero = self.zero
        small = numel <= min(zero.param_persistence_threshold, self.room)
        persistent = may_persist and (zero.stage < 3 or small)
        if persistent:
            self.room -= numel
        offload = zero.offload_param and not persistent
        return Placement(
            compute=self.device,
            persistent=persistent,
            offloaded=offload,
            optimizer=HOST if zero.offload_optimizer else self.device,
            pinned=offload and zero.pin_memory and self.device != HOST,
            alignment=1 if self.device == HOST else 8,
        )
