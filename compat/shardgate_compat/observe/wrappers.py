"""Tells what a model is wrapped in, and what the recorder must know of each wrapper."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from shardgate_compat.observe.events import Dimension
from shardgate_compat.observe.holdings import Holdings, engine_holdings, torch_holdings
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


@dataclass(frozen=True, kw_only=True)
class Wrapping:
    """Its first two functions take the wrapper, and the others the model in it."""

    holdings: Callable[[Any], Holdings] = torch_holdings
    #: Collective, so only for a run that is not the real job.
    reader: Callable[[Any], WeightAccess] = TorchWeights
    #: Whether the model is the wrapper's ``module``.
    has_inner: bool = False
    #: Where ranks use one name for different parameters: the starts of such names, and what replaces them.
    renames: Callable[[Any], Mapping[str, str]] = lambda model: {}
    dimensions: Callable[[Any], Iterable[Dimension]] = lambda model: ()


def _engine_reader(engine: Any) -> WeightAccess:
    from shardgate_compat.observe.engine_weights import EngineWeights

    return EngineWeights(engine.module)


#: A library with a wrapper of its own adds to a copy of this.
WRAPPINGS: Mapping[Wrapper | None, Wrapping] = {
    **dict.fromkeys((None, "FSDP1", "FSDP2"), Wrapping()),
    "DDP": Wrapping(holdings=lambda wrapper: torch_holdings(wrapper.module), has_inner=True),
    "reference": Wrapping(holdings=engine_holdings, reader=_engine_reader, has_inner=True),
}


def wrapper_of(model: Any) -> Wrapper | None:
    """None for a plain module."""
    bases = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(eager(model)).__mro__)
    return next((_WRAPPERS[base] for base in bases if base in _WRAPPERS), None)


def eager(model: Any) -> Any:
    """What ``torch.compile`` was given. Not by `getattr`, which an engine passes on to its module."""
    return child(model, "_orig_mod", model)


def child(module: Any, name: str, default: Any = None) -> Any:
    """TorchScript's table of children is no dict."""
    return module._modules[name] if name in module._modules else default  # noqa: SIM401


def title_of(model: Any) -> str:
    """The class that the user knows it by."""
    for wrapped in ("_orig_mod", "_fsdp_wrapped_module"):
        if wrapped in model._modules:
            return title_of(model._modules[wrapped])
    return type(model).__name__


def sum_dtypes(top: Any) -> tuple[torch.dtype, ...]:
    """In which a wrapper sums gradients. Only those that may be coarser than the layers' own."""
    named = [getattr(top, "communication_data_type", None)]
    named.append(getattr(getattr(top, "mixed_precision", None), "reduce_dtype", None))
    named += {getattr(weight, "comm_dtype", None) for weight in top.parameters()}  # DeepSpeed's autocast
    if hasattr(top, "_get_fsdp_state"):
        named.append(top._get_fsdp_state()._mp_policy.reduce_dtype)
    if any("16_compress" in getattr(hook, "__name__", "") for hook, _ in getattr(top, "_comm_hooks", ())):
        named.append(torch.bfloat16)
    return tuple(dtype for dtype in named if isinstance(dtype, torch.dtype))


def hook_of(top: Any) -> str:
    for hook, _ in getattr(top, "_comm_hooks", ()):
        if getattr(hook, "__module__", "").startswith("torch.distributed.algorithms"):
            return str(hook.__name__)
    return ""
