"""Lets a script's own code see GPUs, and puts what it sends there on the CPU. Libraries see the CPU."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardgate_compat.command.process import Process
from shardgate_compat.libraries.sharing import describe_sharing, share_gpus, use_gloo
from shardgate_compat.observe.places import caller, is_users
from shardgate_compat.patches import around, around_aliases, when_imported

_MEMORY = 80 << 30
_IDLE = (
    *("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "reset_max_memory_allocated"),
    *("set_per_process_memory_fraction", "ipc_collect", "set_rng_state", "set_rng_state_all", "init"),
)
_COUNTERS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


class _Timer:
    """Stands in for CUDA's events and streams."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = time.monotonic()

    def record(self, *_: Any) -> None:
        self._time = time.monotonic()

    def elapsed_time(self, end: _Timer) -> float:
        return 1000 * (end._time - self._time)

    synchronize = wait = wait_stream = wait_event = lambda *_: None


def on_cpu(device: Any) -> Any:
    is_cuda = (
        str(device).startswith("cuda") if isinstance(device, (str, torch.device)) else type(device) is int
    )
    return ("cpu" if isinstance(device, str) else torch.device("cpu")) if is_cuda else device


def _named_on_cpu(value: Any) -> Any:
    return value if type(value) is int else on_cpu(value)


class _OnCpu(TorchFunctionMode):
    def __init__(self, used: Callable[[], None]) -> None:
        super().__init__()
        self._used = used

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.cuda, Tensor.pin_memory, Tensor.record_stream):
            self._used()
            return args[0]
        if "device" in kwargs or "pin_memory" in kwargs:
            kwargs = {key: on_cpu(value) if key == "device" else value for key, value in kwargs.items()}
            kwargs.pop("pin_memory", None)
        if func is Tensor.to and args[1:] and on_cpu(args[1]) is not args[1]:
            self._used()
            args = (args[0], on_cpu(args[1]), *args[2:])
        return func(*args, **kwargs)


def fit_devices(process: Process) -> None:
    def used() -> None:
        process.changed("device", "cuda means the CPU, and NCCL means gloo")

    def mapped(original: Any, *args: Any, **kwargs: Any) -> Any:
        """For calls that name a device anywhere among their arguments."""
        return original(
            *map(_named_on_cpu, args), **{key: _named_on_cpu(value) for key, value in kwargs.items()}
        )

    _OnCpu(used).__enter__()  # type: ignore[no-untyped-call]
    _answer_as_gpus(process.order.gpus, used)
    use_gloo()
    for owner, name in (
        (torch.nn.Module, "to"),
        (torch, "set_default_device"),
        (torch.amp.GradScaler, "__init__"),
        (torch.amp, "custom_fwd"),
    ):
        around(owner, name)(mapped)
    when_imported("torch.distributed.device_mesh", lambda it: around(it.DeviceMesh, "__init__")(mapped))
    around_aliases("torch.distributed", "init_device_mesh")(mapped)
    when_imported(
        "torch.distributed.pipelining.stage", lambda it: around(it._PipelineStageBase, "__init__")(mapped)
    )
    around(torch.nn.Module, "to")(
        lambda to, module, *args, **kwargs: to(module, *map(on_cpu, args), **kwargs)
    )

    @around(torch.autocast, "__init__")
    def autocast(
        original: Any, self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type.startswith("cuda") and is_users(caller(beyond="torch/")):
            device_type, dtype = "cpu", dtype or torch.float16
        original(self, device_type, dtype, *args, **kwargs)

    @around(torch.amp.GradScaler, "__init__")
    def scaler(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *(args or [kwargs.pop("device", "cpu")]), **kwargs)

    @around(torch, "load")
    def load(original: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(file, "cpu", *args, **kwargs)

    @around(torch.nn.parallel.DistributedDataParallel, "__init__")
    def replicate(original: Any, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        if not args:
            kwargs |= {"device_ids": None, "output_device": None}
        original(self, module, *([None] * len(args[:2])), *args[2:], **kwargs)

    def shard(fsdp: Any) -> None:
        @around(fsdp.FullyShardedDataParallel, "__init__")
        def wrap(original: Any, *args: Any, **kwargs: Any) -> None:
            if kwargs.get("sync_module_states"):
                process.changed("sync_module_states", "a plain broadcast: FSDP1's own needs a GPU")
                for tensor in args[1].state_dict().values():
                    if not tensor.is_meta and not hasattr(args[1], "_shardgate_sent"):
                        dist.broadcast(tensor, 0)
                for module in args[1].modules():
                    vars(module)["_shardgate_sent"] = True
            original(*args, **(kwargs | {"device_id": torch.device("cpu"), "sync_module_states": False}))

    when_imported("torch.distributed.fsdp", shard)

    @around(torch.nn.SyncBatchNorm, "convert_sync_batchnorm")
    def unsynchronised(original: Any, kind: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        process.changed("SyncBatchNorm", "each rank normalises by itself: it needs a GPU", "not exercised")
        return module


def _is_asked_by_user() -> bool:
    """A launch script may count its GPUs with ``python -c``, whose code has no file."""
    file = caller()
    return is_users(file) or file == "<stdin>" or (file == "<string>" and sys.argv[:1] == ["-c"])


def _answer_as_gpus(count: int, used: Callable[[], None]) -> None:
    properties = types.SimpleNamespace(
        name="CPU", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=108
    )
    answers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(("is_available", "is_bf16_supported"), lambda *_, **__: True),
        **dict.fromkeys(_IDLE, lambda *_, **__: None),
        **dict.fromkeys(_COUNTERS, lambda *_, **__: 0),
        **dict.fromkeys(("current_stream", "default_stream"), _Timer),
        **dict.fromkeys(
            ("current_device", "current_device_index"), lambda: int(os.environ.get("LOCAL_RANK", 0))
        ),
        "set_device_index": lambda *_: None,
        "device_count": lambda: count,
        "current_accelerator": lambda *_, **__: torch.device("cuda"),
        "get_device_name": lambda *_: properties.name,
        "get_device_capability": lambda *_: (8, 0),
        "get_device_properties": lambda *_: properties,
        "mem_get_info": lambda *_: (_MEMORY, _MEMORY),
        "memory_stats": lambda *_: collections.defaultdict(int),
        "memory_summary": lambda *_, **__: "",
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "stream": lambda *_: contextlib.nullcontext(),
    }

    def answering(answer: Callable[..., Any]) -> Callable[..., Any]:
        def ask(original: Any, *args: Any, **kwargs: Any) -> Any:
            if not _is_asked_by_user():
                return original(*args, **kwargs)
            used()
            return answer(*args, **kwargs)

        return ask

    for name, answer in answers.items():
        for owner in filter(None, (torch.cuda, getattr(torch, "accelerator", None))):
            around(owner, name)(answering(answer))
    around(dist, "is_nccl_available")(answering(lambda: True))
    for kind in (torch.cuda.Event, torch.cuda.Stream):
        around(kind, "__new__")(answering(_Timer))


def fit_gpus(process: Process) -> None:
    """On a machine with GPUs, the script sees as many as it has ranks."""
    found, wanted = torch.cuda.device_count(), process.order.gpus
    around(torch.cuda, "device_count")(lambda count: wanted if _is_asked_by_user() else count())
    if found < wanted:
        share_gpus(found)

        @around(dist, "init_process_group")
        def join(original: Any, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if dist.get_world_size() > found:
                process.changed("device", describe_sharing(found))
