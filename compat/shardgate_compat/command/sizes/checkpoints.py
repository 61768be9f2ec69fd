"""Lets a scaled model load the real one's weights: the first layers, and a corner of each tensor."""

from __future__ import annotations

import copy
import os
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardgate_compat.command.process import Process
from shardgate_compat.patches import around

#: A smaller file may be the scaled job's own checkpoint. It saves over that, which would break a mapping.
_MAPPED = 1 << 28
_NUMBERS = re.compile(r"\d+")


def follow_model(process: Process) -> None:
    @around(torch, "load")
    def load(original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        """Mapped, only the corners that are used take memory."""
        if isinstance(file, (str, os.PathLike)) and zipfile.is_zipfile(file):
            kwargs["mmap"] = kwargs.get("mmap") or Path(file).stat().st_size > _MAPPED
        return original(file, *args, **kwargs)

    @around(nn.Module, "load_state_dict")
    def load_weights(original: Any, model: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        # Not from its state dict, which a sharded model would gather.
        own = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        layers = {layer for name in own for layer in _layers_of(name)}
        stacks = {stack for stack, _ in layers}
        fitted = copy.copy(state_dict)
        for name in state_dict:
            if any(layer[0] in stacks and layer not in layers for layer in _layers_of(name)):
                del fitted[name]
        return original(model, fitted, *args, **kwargs)

    @around(nn.Module, "_load_from_state_dict")
    def load_layer(
        original: Any, layer: nn.Module, weights: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> Any:
        """By now a model has given old names their new ones. `weights` is torch's own copy."""
        for name, own in (layer._parameters | layer._buffers).items():
            weight = weights.get(prefix + name)
            if own is not None and _is_larger(weight, own):
                process.changed("checkpoints", "cut to the scaled model's size as they are loaded")
                if not isinstance(weight, torch.Tensor):  # Lightning's lazy ones load themselves for this.
                    weight = weight.contiguous()
                weights[prefix + name] = weight[tuple(map(slice, own.shape))].clone()
        return original(layer, weights, prefix, *args, **kwargs)


def _layers_of(name: str) -> list[tuple[str, str]]:
    """For "blocks.3.weight", the stack "blocks." and the index "3"."""
    return [(name[: index.start()], index[0]) for index in _NUMBERS.finditer(name)]


def _is_larger(weight: Any, own: torch.Tensor) -> bool:
    shape = getattr(weight, "shape", own.shape)
    if len(shape) != own.dim() or shape == own.shape or not own.numel():
        return False
    return all(real >= scaled for real, scaled in zip(shape, own.shape, strict=True))
