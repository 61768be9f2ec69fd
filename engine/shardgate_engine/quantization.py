"""Weights kept at 4 or 8 bits for inference, in asymmetric groups, and restored for each use."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor

from .comm import Wait
from .config import Quantization
from .unit import Slot, Unit


def encode(weight: Tensor, rule: Quantization) -> Tensor:
    """Bytes: each group's lowest value and step in fp32, then each element's count of steps."""
    rows = weight.float().movedim(rule.group_dim, -1)
    # A short last group is filled with its own last value, which does not widen its range.
    filler = rows[..., -1:].expand(*rows.shape[:-1], -rows.shape[-1] % rule.group_size)
    groups = torch.cat([rows, filler], -1).reshape(-1, rule.group_size)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = (high - low) / (2**rule.bits - 1)
    codes = ((groups - low) / step).nan_to_num(0).round().clamp(0, 2**rule.bits - 1).to(torch.uint8).flatten()
    if rule.bits == 4:
        pairs = torch.nn.functional.pad(codes, (0, len(codes) % 2)).view(-1, 2)
        codes = pairs[:, 0] << 4 | pairs[:, 1]
    return torch.cat([torch.cat([low, step]).flatten().view(torch.uint8), codes])


def decode(data: Tensor, shape: torch.Size, rule: Quantization) -> Tensor:
    outer = list(shape)
    length = outer.pop(rule.group_dim)
    count = shape.numel() // length * -(-length // rule.group_size)
    low, step = data[: 8 * count].clone().view(torch.float32).view(2, count, 1)
    codes = data[8 * count :]
    if rule.bits == 4:
        codes = torch.stack([codes >> 4, codes & 15], 1).flatten()[: count * rule.group_size]
    groups = codes.view(count, -1).float().mul_(step).add_(low)
    return groups.view(*outer, -1)[..., :length].movedim(-1, rule.group_dim)


class QuantizedUnit(Unit):
    """Its shard is a part of the encoded bytes, so gathers move few of them too."""

    def _store(self, full: Tensor) -> None:
        assert self.kind.quantization
        self.rule = self.kind.quantization
        encoded = [encode(slot.view(full), self.rule) for slot in self.slots]
        self.sizes = [len(each) for each in encoded]
        data = torch.cat([*encoded, encoded[0].new_zeros(-sum(self.sizes) % self.owners.size)])
        self.full = None
        self.shard = self.master = self._keep(data.chunk(self.owners.size)[self.owners.rank])

    def gather(self) -> Wait:
        data = self.shard.new_empty((self.owners.size, len(self.shard)), device=self.kind.placement.compute)
        data[self.owners.rank] = self.shard
        gathered = self.owners.all_gather(data.view(-1))

        def restore() -> Tensor:
            full = self.new_full()
            for slot, each in zip(self.slots, gathered()[: sum(self.sizes)].split(self.sizes), strict=True):
                slot.view(full).copy_(decode(each, slot.shape, self.rule))
            return full

        return restore

    def read(self, slot: Slot) -> Tensor:
        return slot.view(self.gather()()).clone()

    def write(self, slot: Slot, whole: Tensor) -> NoReturn:
        raise RuntimeError("Quantised weights cannot be changed. Set them before initialize.")
