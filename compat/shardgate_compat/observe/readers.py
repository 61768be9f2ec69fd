"""Tells what a model is wrapped in, and picks the reader of its weights."""

from __future__ import annotations

from typing import Any, Literal

from shardgate_compat.observe.deepspeed_weights import DeepSpeedWeights
from shardgate_compat.observe.torch_weights import TorchWeights
from shardgate_compat.observe.weights import WeightAccess

Wrapper = Literal["DeepSpeed", "reference", "FSDP2", "FSDP1", "DDP"]

#: By package and class name, so that no library is imported to ask.
_WRAPPERS: dict[str, Wrapper] = {
    "deepspeed.DeepSpeedEngine": "DeepSpeed",
    "shardgate_engine.Engine": "reference",
    "torch.FSDPModule": "FSDP2",
    "torch.FullyShardedDataParallel": "FSDP1",
    "torch.DistributedDataParallel": "DDP",
}


def wrapper_of(model: Any) -> Wrapper | None:
    """None for a plain module."""
    bases = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(_eager(model)).__mro__)
    return next((_WRAPPERS[base] for base in bases if base in _WRAPPERS), None)


def reader_of(model: Any, notes: list[str] | None = None) -> WeightAccess:
    """Collective. What is worth knowing about the reading is added to `notes`."""
    model, wrapper = _eager(model), wrapper_of(model)
    if wrapper == "DeepSpeed":
        return DeepSpeedWeights(model, [] if notes is None else notes)
    if wrapper == "reference":
        from shardgate_compat.observe.engine_weights import EngineWeights

        return EngineWeights(model.module)
    return TorchWeights(model)


def _eager(model: Any) -> Any:
    """What ``torch.compile`` was given. Not by `getattr`, which an engine passes on to its module."""
    return model._modules.get("_orig_mod", model)
