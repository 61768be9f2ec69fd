"""Reads the weights of a model under DDP, FSDP2 or FSDP1, where the optimizer holds the only copy."""

from __future__ import annotations

import contextlib
import re

from torch import Tensor, nn

from shardgate_compat.observe.weights import Snapshot, local

_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


class TorchWeights:
    def __init__(self, model: nn.Module) -> None:
        self._model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model

    def read(self) -> Snapshot:
        summon = getattr(type(self._model), "summon_full_params", None)
        with summon(self._model, writeback=False) if summon else contextlib.nullcontext():
            weights = {_WRAPPERS.sub("", name): _whole(p) for name, p in self._model.named_parameters()}
        return Snapshot(weights, weights)

    def restore(self, snapshot: Snapshot) -> None:
        """The optimizer's tensors are the weights, and the recorder has put those back."""

    def held(self) -> int:
        return sum(local(p).numel() for p in self._model.parameters())


def _whole(parameter: Tensor) -> Tensor:
    tensor = parameter.detach()
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole.to("cpu", copy=True)
