"""What lets a library run on a CPU. A shim touches device plumbing, never arithmetic.

Each is applied inside a rank and calls `used` when it has something to do. Results name those that did.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardgate_compat.protocol import Job
from shardgate_compat.shims import old_deepspeed
from shardgate_compat.subjects.trial import LOSS_SCALE, backend_of

Used = Callable[[], None]


@dataclass(frozen=True)
class Shim:
    summary: str
    wanted: Callable[[Job], bool]
    apply: Callable[[Used], None]


def apply_shims(job: Job, used: set[str]) -> None:
    for name, shim in SHIMS.items():
        if job.device == "cpu" and shim.wanted(job):
            shim.apply(functools.partial(used.add, name))


def _on_deepspeed(job: Job) -> bool:
    return backend_of(job) == "deepspeed" and job.subject != "reference"


def _on_accelerate(job: Job) -> bool:
    return job.subject in ("accelerate", "trainer")


def _deepspeed_fp16(used: Used) -> None:
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    if accelerator.is_fp16_supported():
        return
    accelerator.is_fp16_supported = lambda: True
    accelerator.supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]
    used()


def _deepspeed_shared_memory(used: Used) -> None:
    # Not `from deepspeed.comm import torch`, which is torch itself.
    backend: Any = importlib.import_module("deepspeed.comm.torch")
    if not hasattr(backend, "build_shm_op"):
        return
    backend.build_shm_op = lambda: None
    used()


def _deepspeed_gather(used: Used) -> None:
    backend: Any = importlib.import_module("deepspeed.comm.torch").TorchBackend
    original = backend.all_gather_into_tensor

    def gather(
        self: Any, output_tensor: torch.Tensor, input_tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if output_tensor.requires_grad and torch.is_grad_enabled():
            used()
            output_tensor, input_tensor = output_tensor.detach(), input_tensor.detach()
        return original(self, output_tensor, input_tensor, *args, **kwargs)

    backend.all_gather_into_tensor = gather


def _deepspeed_gathers_in_order(used: Used) -> None:
    backend: Any = importlib.import_module("deepspeed.comm.torch").TorchBackend
    running: list[Any] = []

    def in_order(original: Callable[..., Any]) -> Callable[..., Any]:
        def gather(*args: Any, **kwargs: Any) -> Any:
            while running:
                used()
                running.pop().wait()
            if (work := original(*args, **kwargs)) is not None:
                running.append(work)
            return work

        return gather

    for name in ("all_gather", "all_gather_into_tensor"):
        setattr(backend, name, in_order(getattr(backend, name)))


def _deepspeed_inference_ops(used: Used) -> None:
    class NoKernels:
        def __getattr__(self, name: str) -> Any:
            used()
            raise AttributeError(name)

    with contextlib.suppress(ImportError):
        base: Any = importlib.import_module("deepspeed.ops.transformer.inference.op_binding.base")
        base.BaseOp.inference_module = NoKernels()


def _accelerate_fsdp(used: Used) -> None:
    from accelerate.state import AcceleratorState, PartialState
    from accelerate.utils import DistributedType

    # accelerate would say "cpu:0", which FSDP1 takes for another device than "cpu".
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    original = AcceleratorState.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        # The original turns a GPU world, and no other, into an FSDP one.
        if PartialState._shared_state.get("distributed_type") == DistributedType.MULTI_CPU:
            PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
        original(self, *args, **kwargs)

    AcceleratorState.__init__ = init
    used()


def _accelerate_fp16(used: Used) -> None:
    from accelerate import Accelerator

    original = Accelerator.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.mixed_precision == "fp16" and self.scaler is None:
            scaler: Any = torch.amp.GradScaler
            if self.distributed_type == "FSDP" and not getattr(self, "is_fsdp2", False):
                from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

                scaler = ShardedGradScaler
            self.native_amp, self.scaler = True, scaler("cpu", init_scale=LOSS_SCALE)

    Accelerator.__init__ = init
    used()


def _numbered_cpu(used: Used) -> None:
    def restore(storage: Any, location: str) -> Any:
        if not location.startswith("cpu:"):
            return None
        used()
        return storage

    torch.serialization.register_package(11, lambda _: None, restore)


SHIMS = {
    "deepspeed-old-cpu": Shim(
        "Before 0.14: stand-ins for Intel's extensions, gloo for oneCCL, and gradients sorted by dtype.",
        _on_deepspeed,
        old_deepspeed.shim,
    ),
    "deepspeed-fp16": Shim(
        "Answers yes when DeepSpeed asks whether the CPU has fp16. torch emulates it.",
        lambda job: _on_deepspeed(job) and job.setup.precision == "fp16",
        _deepspeed_fp16,
    ),
    "deepspeed-no-shm": Shim(
        "Leaves out DeepSpeed's shared-memory all-reduce, which compiles for minutes. gloo does the work.",
        _on_deepspeed,
        _deepspeed_shared_memory,
    ),
    "deepspeed-gloo-gather": Shim(
        "Hides a gather's buffer from autograd, which refuses gloo's write to it and never sees NCCL's.",
        _on_deepspeed,
        _deepspeed_gather,
    ),
    "deepspeed-ordered-gathers": Shim(
        "Ends each gather before the next starts, as NCCL does. DeepSpeed may wait only for the last.",
        _on_deepspeed,
        _deepspeed_gathers_in_order,
    ),
    "deepspeed-no-inference-kernels": Shim(
        "Has DeepSpeed's inference layers use their own torch code, as on devices without its CUDA kernels.",
        lambda job: job.subject == "deepspeed" and "attention-masks" in job.checks,
        _deepspeed_inference_ops,
    ),
    "accelerate-fsdp": Shim(
        "Passes accelerate's test for a GPU, without which it turns FSDP into DDP.",
        lambda job: _on_accelerate(job) and backend_of(job) == "fsdp",
        _accelerate_fsdp,
    ),
    "accelerate-fp16": Shim(
        "Gives accelerate the autocast and gradient scaler for fp16 that it sets up only on a GPU.",
        lambda job: _on_accelerate(job) and backend_of(job) != "deepspeed" and job.setup.precision == "fp16",
        _accelerate_fp16,
    ),
    "numbered-cpu": Shim(
        "Lets torch load a checkpoint to `cpu:0`, as accelerate calls the device of a CPU rank.",
        lambda job: _on_accelerate(job) and "resume" in job.checks,
        _numbered_cpu,
    ),
}
