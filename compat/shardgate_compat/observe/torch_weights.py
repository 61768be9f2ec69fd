"""Reads the weights of a model under DDP, FSDP2 or FSDP1, where the optimizer holds the only copy."""

from __future__ import annotations

import contextlib
import re
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from shardgate_compat.observe.weights import Snapshot, local, whole

_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod|_forward_module)\.")


class TorchWeights:
    def __init__(self, model: nn.Module) -> None:
        self._model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model

    def read(self, fp32_masters: bool = False) -> Snapshot:
        with summoned(self._model):
            weights = {plain_name(name): whole(p) for name, p in self._model.named_parameters()}
        return Snapshot(weights, weights)

    def restore(self, snapshot: Snapshot) -> None:
        """The optimizer's tensors are the weights, and the recorder has put those back."""

    def held(self) -> int:
        return sum(local(p).numel() for p in self._model.parameters())


def summoned(model: nn.Module, writeback: bool = False) -> AbstractContextManager[Any]:
    """Under FSDP1, a model has its own parameters only inside this."""
    summons = (getattr(type(each), "summon_full_params", None) for each in model.modules())
    summon = next(filter(None, summons), None)
    return summon(model, writeback=writeback) if summon else contextlib.nullcontext()


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)
