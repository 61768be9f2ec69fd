"""Cuts each parallel dimension of a job to two ranks, and turns off those that a run is to do without.

Such a run keeps its ranks. Where a library's config describes the mesh, a data dimension takes them over.
Where the script builds the mesh, each of them gets a dimension of size 1, and does all of the work.
"""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from shardgate_compat.command.order import MAX_WORLD, Resize
from shardgate_compat.command.process import Process
from shardgate_compat.observe.watcher import rank_and_world
from shardgate_compat.patches import around, around_aliases, when_imported

_ACCELERATE = {
    "dp_replicate_size": "",
    "dp_shard_size": "",
    "tp_size": "tensor",
    "cp_size": "context",
    "sp_size": "sequence",
}
_TRANSFORMERS = {"dp_replicate_size": "", "fsdp_size": "", "tp_size": "tensor"}
_LIGHTNING = {"_data_parallel_size": "", "_tensor_parallel_size": "tensor"}


class _Meshes:
    def __init__(self, process: Process) -> None:
        self._process, self._order = process, process.order
        self._configured = False

    def resize(self, config: Any, kinds: Mapping[str, str], rest: str) -> None:
        """`kinds` names the config's sizes, and is empty for a data dimension. `rest` is one of those."""
        world, written = rank_and_world()[1], {key: getattr(config, key, None) or 1 for key in kinds}
        sizes = {key: min(size, self._order.widest) for key, size in written.items()}
        if math.prod(sizes.values()) == 1 or not self._order.program.ranks:
            return
        if math.prod(sizes.values()) > MAX_WORLD:
            sizes[next(iter(kinds))] = 1
        if self._order.keeps is None:
            # A second config describes a part of the first one's mesh.
            if (ranks := math.prod(sizes.values())) != world and not self._configured:
                self._process.stop(Resize(ranks))
            for key in (key for key in sizes if sizes[key] != written[key]):
                self._process.changed(key.strip("_"), f"{sizes[key]}, from {written[key]}", "capped")
        else:
            sizes |= {key: 1 for key, kind in kinds.items() if world == 1 or not self._keeps(kind)}
            sizes[rest] = world // math.prod(size for key, size in sizes.items() if key != rest)
        self._configured = True
        for key, size in sizes.items():
            setattr(config, key, size)

    def _keeps(self, kind: str) -> bool:
        return self._order.keeps is None or not kind or kind in self._order.keeps

    def size(self, kind: str, written: int) -> int:
        """For a dimension that leaves the other ranks to the data."""
        size = min(written, self._order.widest) if self._keeps(kind) else 1
        if rank_and_world()[1] % size and self._order.program.ranks:
            self._process.stop(Resize(size))
        if 1 < size < written:
            self._process.changed(f"{kind}-parallel ranks", f"{size}, from {written}", "capped")
        return size

    def build(self, original: Any, device_type: str, mesh_shape: Any, **options: Any) -> Any:
        order, shape = self._order, tuple(mesh_shape)
        if order.keeps is None or self._configured:
            return original(device_type, shape, **options)
        if rank_and_world()[1] == 1:
            return original(device_type, (1,) * len(shape), **options)
        names = options.pop("mesh_dim_names", None) or [f"dim{index}" for index in range(len(shape))]
        sizes: dict[str, int] = {}
        for index, (name, size) in enumerate(zip(names, shape, strict=True)):
            stride = math.prod(shape[index + 1 :])
            kinds = [kind for kind, ranks in order.dimensions if {stride, (size - 1) * stride} <= set(ranks)]
            kept = "pipeline" in kinds or (not order.alone and all(map(self._keeps, kinds)))
            sizes |= {name: size} if kept or size == 1 else {f"copies of {name}": size, name: 1}
        mesh = original(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))[tuple(names)]
        mesh._root_mesh = None  # Only a root remembers the dimensions that are flattened out of it.
        return mesh


def fit_meshes(process: Process) -> None:
    meshes = _Meshes(process)
    around_aliases("torch.distributed", "init_device_mesh")(meshes.build)

    def accelerate(module: Any) -> None:
        @around(module.ParallelismConfig, "__post_init__")
        def settle(original: Any, config: Any) -> None:
            original(config)
            flags = (os.environ.get(f"ACCELERATE_USE_{name}", "").lower() for name in ("FSDP", "DEEPSPEED"))
            shards = "true" in flags or config.dp_shard_size > 1 or getattr(config, "cp_size", 1) > 1
            meshes.resize(config, _ACCELERATE, "dp_shard_size" if shards else "dp_replicate_size")
            original(config)

    def transformers(module: Any) -> None:
        @around(module.DistributedConfig, "__post_init__")
        def settle(original: Any, config: Any) -> None:
            original(config)
            meshes.resize(config, _TRANSFORMERS, "fsdp_size")
            experts = getattr(config, "ep_size", None) or (
                config.tp_size if config.enable_expert_parallel else 1
            )
            config.ep_size = meshes.size("expert", experts)
            config.enable_expert_parallel = config.ep_size > 1
            if process.order.program.ranks and process.order.alone and not dist.is_initialized():
                dist.init_process_group()  # The library would have, for more than one rank.

    def lightning(module: Any) -> None:
        @around(module.ModelParallelStrategy, "__init__")
        def build(original: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
            original(strategy, *args, **kwargs)
            for key, auto in zip(_LIGHTNING, (1, 2), strict=True):
                if getattr(strategy, key) == "auto" and process.order.program.ranks:
                    setattr(strategy, key, auto)
            meshes.resize(strategy, _LIGHTNING, "_data_parallel_size")

    def autotp(module: Any) -> None:
        @around(module.DeepSpeedConfig, "__init__")
        def read(original: Any, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
            _fit_autotp(meshes, config)
            original(self, config, *args, **kwargs)

    def trainer_autotp(module: Any) -> None:
        """Trainer and accelerate read the size too, and before DeepSpeed does."""

        @around(module.HfDeepSpeedConfig, "set_stage_and_offload")
        def read(original: Any, self: Any) -> None:
            _fit_autotp(meshes, self.config)
            original(self)

    def experts(module: Any) -> None:
        @around(module.MoE, "__init__")
        def build(original: Any, *args: Any, **kwargs: Any) -> None:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            original(**given | {"ep_size": meshes.size("expert", given.get("ep_size", 1))})

    when_imported("accelerate.parallelism_config", accelerate)
    when_imported("transformers.distributed.configuration_utils", transformers)
    when_imported("deepspeed.runtime.config", autotp)
    when_imported("accelerate.utils.deepspeed", trainer_autotp)
    when_imported("deepspeed.moe.layer", experts)
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        when_imported(f"{package}.strategies.model_parallel", lightning)


def _fit_autotp(meshes: _Meshes, config: Any) -> None:
    if isinstance(config, dict) and (size := config.get("tensor_parallel", {}).get("autotp_size")):
        config["tensor_parallel"]["autotp_size"] = meshes.size("tensor", size)
