"""Shims for DeepSpeed. They expect DS_ACCELERATOR=cpu."""

from __future__ import annotations

import importlib.util
import os
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardgate_compat.libraries.library import Shim, Used
from shardgate_compat.patches import around, when_imported

_INTEL = ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch")


def start_without_intel(accelerators: Any) -> bool:
    """Whether this release expects a CPU to come with Intel's extensions. If so, it gets stand-ins."""
    # Read from the source, because an import that has failed halfway cannot be tried again.
    source = Path(accelerators.__file__).with_name("cpu_accelerator.py")
    if not source.is_file() or f"\nimport {_INTEL[1]}" not in source.read_text(encoding="utf-8"):
        return False
    absent = [name for name in _INTEL if importlib.util.find_spec(name) is None]
    sys.modules.update({name: types.ModuleType(name) for name in absent})
    try:
        accelerators.get_accelerator()._communication_backend_name = "gloo"
    finally:
        # Or another library would take them for the real thing.
        for name in absent:
            del sys.modules[name]
    return True


def _old_cpu(accelerators: Any, used: Used) -> None:
    if not start_without_intel(accelerators):
        return
    accelerator = accelerators.get_accelerator()
    # Or it would run numactl to count its devices.
    accelerator.device_count = lambda: int(os.environ.get("LOCAL_WORLD_SIZE", "1"))

    @around(type(accelerator), "communication_backend_name")
    def backend(original: Any, self: Any) -> Any:
        used()
        return original(self)

    # These sort gradients by names such as "torch.cpu.FloatTensor", which no tensor has, and so lose them.
    def dense(zero: Any) -> None:
        zero.split_half_float_double = _by_dtype

    def sparse(engine: Any) -> None:
        engine.split_half_float_double_sparse = lambda tensors: [
            (same[0].type(), same) for same in _by_dtype(tensors)
        ]

    when_imported("deepspeed.runtime.zero.stage_1_and_2", dense)
    when_imported("deepspeed.runtime.engine", sparse)


def _by_dtype(tensors: Sequence[Any]) -> list[list[Any]]:
    return [[t for t in tensors if t.dtype == dtype] for dtype in dict.fromkeys(t.dtype for t in tensors)]


def _claim_fp16(accelerators: Any, used: Used) -> None:
    import torch

    accelerator = accelerators.get_accelerator()
    if accelerator.is_fp16_supported():
        return

    def supported() -> bool:
        used()
        return True

    accelerator.is_fp16_supported = supported
    accelerator.supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]


def _no_shared_memory(comm: Any, used: Used) -> None:
    @around(comm, "build_shm_op")
    def build(original: Any) -> None:
        used()


def _detached_gathers(comm: Any, used: Used) -> None:
    import torch

    @around(comm.TorchBackend, "all_gather_into_tensor")
    def gather(
        original: Any, self: Any, output_tensor: Any, input_tensor: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if output_tensor.requires_grad and torch.is_grad_enabled():
            used()
            output_tensor, input_tensor = output_tensor.detach(), input_tensor.detach()
        return original(self, output_tensor, input_tensor, *args, **kwargs)


def _ordered_gathers(comm: Any, used: Used) -> None:
    running: list[Any] = []

    def gather(original: Any, *args: Any, **kwargs: Any) -> Any:
        while running:
            used()
            running.pop().wait()
        if (work := original(*args, **kwargs)) is not None:
            running.append(work)
        return work

    for name in ("all_gather", "all_gather_into_tensor"):
        around(comm.TorchBackend, name)(gather)


def _no_inference_kernels(binding: Any, used: Used) -> None:
    class NoKernels:
        def __getattr__(self, name: str) -> Any:
            if not name.startswith("__"):
                used()
            raise AttributeError(name)

    binding.BaseOp.inference_module = NoKernels()


def _ulysses_group(state: Any, used: Used) -> None:
    @around(state, "initialize_sequence_parallel")
    def start(original: Any, *args: Any, **kwargs: Any) -> None:
        if not state.dist.is_initialized():
            used()
            state.dist.init_distributed("gloo")
        original(*args, **kwargs)


SHIMS = {
    "deepspeed-ulysses": Shim(
        "Starts DeepSpeed's communication before Ulysses needs it, which accelerate does only on a GPU.",
        "deepspeed.runtime.sequence_parallel.parallel_state_sp",
        _ulysses_group,
    ),
    "deepspeed-old-cpu": Shim(
        "Before 0.14: stand-ins for Intel's extensions, gloo for oneCCL, and gradients sorted by dtype.",
        "deepspeed.accelerator",
        _old_cpu,
    ),
    "deepspeed-fp16": Shim(
        "Answers yes when DeepSpeed asks whether the CPU has fp16. torch emulates it.",
        "deepspeed.accelerator",
        _claim_fp16,
    ),
    "deepspeed-no-shm": Shim(
        "Leaves out DeepSpeed's shared-memory all-reduce, which compiles for minutes. gloo does the work.",
        "deepspeed.comm.torch",
        _no_shared_memory,
    ),
    "deepspeed-gloo-gather": Shim(
        "Hides a gather's buffer from autograd, which refuses gloo's write to it and never sees NCCL's.",
        "deepspeed.comm.torch",
        _detached_gathers,
    ),
    "deepspeed-ordered-gathers": Shim(
        "Ends each gather before the next starts, as NCCL does. DeepSpeed may wait only for the last.",
        "deepspeed.comm.torch",
        _ordered_gathers,
    ),
    "deepspeed-no-inference-kernels": Shim(
        "Has DeepSpeed's inference layers use their own torch code, as on devices without its CUDA kernels.",
        "deepspeed.ops.transformer.inference.op_binding.base",
        _no_inference_kernels,
    ),
}
