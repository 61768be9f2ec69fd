"""Reads the weights of a model under shardgate's own engine."""

from __future__ import annotations

import torch
from torch import nn

from shardgate_compat.observe.weights import Snapshot
from shardgate_engine.unit import slot_of
from shardgate_engine.utils import safe_get_full_fp32_param, safe_set_full_fp32_param
from shardgate_engine.zero import GatheredParameters


class EngineWeights:
    def __init__(self, model: nn.Module) -> None:
        self._parameters = dict(model.named_parameters())

    def read(self, fp32_masters: bool = False) -> Snapshot:
        with GatheredParameters(list(self._parameters.values())):
            running = {name: p.detach().to("cpu", copy=True) for name, p in self._parameters.items()}
        if not fp32_masters and all(weight.dtype == torch.float32 for weight in running.values()):
            return Snapshot(running, running)
        found = {name: safe_get_full_fp32_param(p) for name, p in self._parameters.items()}
        masters = {name: master.to("cpu", copy=True) for name, master in found.items() if master is not None}
        return Snapshot(running, running | masters)

    def restore(self, snapshot: Snapshot) -> None:
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                safe_set_full_fp32_param(parameter, snapshot.master[name])

    def held(self) -> int:
        slots = filter(None, map(slot_of, self._parameters.values()))
        return sum(slot.param.numel() or slot.piece(slot.unit.shard).numel() for slot in slots)
