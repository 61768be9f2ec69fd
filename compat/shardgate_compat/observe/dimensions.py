"""Finds out from a run which ranks split the model or the sequence between them, and in what way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import nn

from shardgate_compat.observe.events import Dimension, Kind
from shardgate_compat.patches import around, when_imported

#: Where torch has kept its context parallelism.
_RING_MODULES = (
    "torch.distributed.tensor.experimental._context_parallel._attention",
    "torch.distributed.tensor.experimental._attention",
)


def along(kind: Kind, group: Any, apart: bool = False) -> Dimension:
    return Dimension(kind, tuple(dist.get_process_group_ranks(group or dist.group.WORLD)), apart)


def watch_sequences(tell: Callable[[Dimension], None]) -> None:
    """A split sequence leaves no trace in the weights."""

    def ring(original: Any, mesh: Any, *args: Any, **kwargs: Any) -> Any:
        tell(along("context", mesh.get_group()))
        return original(mesh, *args, **kwargs)

    def ulysses(original: Any, attention: Any, *args: Any, **kwargs: Any) -> Any:
        tell(along("sequence", getattr(attention, "process_group", None) or attention.spg))
        return original(attention, *args, **kwargs)

    for name in _RING_MODULES:
        when_imported(name, lambda it: around(it, "_context_parallel_buffers")(ring))
    when_imported("deepspeed.sequence.layer", lambda it: around(it.DistributedAttention, "forward")(ulysses))
    when_imported(
        "deepspeed.runtime.sequence_parallel.ulysses_sp",
        lambda it: around(it.UlyssesSPAttentionHF, "forward")(ulysses),
    )


def dimensions_of(model: nn.Module) -> Iterator[Dimension]:
    """Those that its weights are laid out along, but for FSDP's own."""
    sharded = {along("tensor", group) for mesh in _fsdp_meshes(model) for group in mesh.get_all_groups()}
    placed: dict[Dimension, list[str]] = {}
    for name, parameter in model.named_parameters():
        mesh = getattr(parameter, "device_mesh", None)
        for group in mesh.get_all_groups() if mesh else ():
            placed.setdefault(along("tensor", group), []).append(name)
        if layer := getattr(getattr(parameter, "gather_params", None), "__self__", None):
            yield along("tensor", layer.mp_group)
    for dimension, names in placed.items():
        # Experts may be spread over the very ranks that FSDP shards the other weights over.
        if experts := [name for name in names if "experts." in name and _is_own(model, name, dimension)]:
            yield Dimension("expert", dimension.ranks)
        if dimension not in sharded and len(experts) < len(names):
            yield dimension
    for _, layer in _deepspeed_experts(model):
        yield along("expert", layer.ep_group, apart=True)


def expert_names(model: nn.Module) -> dict[str, str]:
    """DeepSpeed numbers each rank's experts from 0. This gives the starts of their names over all ranks."""
    return {
        f"{start}.{index}.": f"{start}.{index + dist.get_rank(layer.ep_group) * layer.num_local_experts}."
        for name, layer in _deepspeed_experts(model)
        for start in [f"{name}.experts.deepspeed_experts"]
        for index in range(layer.num_local_experts)
    }


def _is_own(model: nn.Module, name: str, dimension: Dimension) -> bool:
    """Whether whole experts are laid out along it, and not by FSDP."""
    parameter: Any = model.get_parameter(name)
    mesh = parameter.device_mesh
    labels = mesh.mesh_dim_names or [""] * mesh.ndim
    return any(
        along("tensor", group) == dimension and label in ("ep", "expert")
        for group, label in zip(mesh.get_all_groups(), labels, strict=True)
    )


def _fsdp_meshes(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            yield from (group.mesh_info.mesh for group in groups if group)


def _deepspeed_experts(model: nn.Module) -> list[tuple[str, Any]]:
    layers = ((name, each) for name, each in model.named_modules() if type(each).__name__ == "MOELayer")
    return [(name, layer) for name, layer in layers if getattr(layer, "ep_group", None)]
