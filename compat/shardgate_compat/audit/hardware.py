"""Makes torch answer questions about devices as a profile's hardware would, once the suite imports it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardgate_compat.audit.record import Profile
from shardgate_compat.patches import when_imported

#: Takes a question about a profile, and gives the answer.
Ask = Callable[[Callable[[Profile], Any]], Any]

#: Of the builds on PyPI and pytorch.org. A real GPU build keeps its own.
_CUDA, _HIP, _NCCL, _CUDNN = "12.8", "6.4.0", (2, 27, 3), 91002

_PROPERTIES: dict[str, Callable[[Profile], Any]] = {
    "name": lambda profile: profile.gpu.name,
    "major": lambda profile: profile.gpu.capability[0],
    "minor": lambda profile: profile.gpu.capability[1],
    "total_memory": lambda profile: int(profile.gpu.memory * 2**30),
    "gcnArchName": lambda profile: profile.gpu.architecture or profile.gpu.name,
    "warp_size": lambda profile: 64 if profile.gpu.architecture.startswith("gfx9") else 32,
    "is_integrated": lambda _: 0,
    # These two size kernels at import, and seldom decide a skip.
    "multi_processor_count": lambda _: 108,
    "max_threads_per_multi_processor": lambda _: 2048,
}


def pretend(ask: Ask) -> None:
    """For one fixed profile, `ask` is ``lambda question: question(profile)``. It imports no torch."""
    when_imported("torch", lambda torch: _patch(torch, ask))


class _Properties:
    """Each is asked for when it is read, so that profiles part ways only over what the suite looks at."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def __getattr__(self, name: str) -> Any:
        if name not in _PROPERTIES:
            raise AttributeError(f"shardgate does not know the device property {name}")
        return self._ask(_PROPERTIES[name])


def _patch(torch: Any, ask: Ask) -> None:
    def answer(owner: Any, name: str, question: Callable[[Profile], Any]) -> None:
        """Only where this release of torch has that function."""

        def query(*_: Any, **__: Any) -> Any:
            return ask(question)

        if hasattr(owner, name):
            query.__name__ = query.__qualname__ = name
            setattr(owner, name, query)

    def has_gpu(profile: Profile) -> bool:
        return profile.count > 0

    cuda, accelerator = torch.cuda, getattr(torch, "accelerator", None)
    _patch_versions(torch.version, ask)
    # cuda._is_compiled stays as it is: where it is true, torch imports what only a CUDA build has.
    for owner, name in (
        (cuda, "is_available"),
        (cuda, "can_device_access_peer"),
        (accelerator, "is_available"),
        (torch.backends.cuda, "is_built"),
        (torch.backends.cudnn, "is_available"),
        (torch.backends.cudnn, "is_acceptable"),
        (torch.distributed, "is_nccl_available"),
        (getattr(torch.distributed, "distributed_c10d", None), "is_nccl_available"),
    ):
        answer(owner, name, has_gpu)
    # The machine that audits may be a Mac.
    for owner in (torch.backends.mps, getattr(torch, "mps", None), getattr(torch, "xpu", None)):
        answer(owner, "is_available", lambda _: False)
    for owner in (cuda, accelerator):
        answer(owner, "device_count", lambda profile: profile.count)
    for owner, name in ((torch._C, "_accelerator_getAccelerator"), (accelerator, "current_accelerator")):
        answer(owner, name, lambda profile: torch.device("cuda") if profile.count else None)
    answer(torch.backends.cudnn, "version", lambda profile: _CUDNN if profile.count else None)
    answer(torch.backends.cuda, "is_flash_attention_available", has_gpu)
    answer(cuda, "is_tf32_supported", lambda profile: profile.gpu.bf16)
    _patch_devices(torch, ask)


def _patch_versions(version: Any, ask: Ask) -> None:
    built = {"cuda": vars(version).pop("cuda", None), "hip": vars(version).pop("hip", None)}

    def read(name: str) -> str | None:
        if name not in built:
            raise AttributeError(name)
        wanted, usual = ("cuda", _CUDA) if name == "cuda" else ("rocm", _HIP)
        return built[name] or usual if ask(lambda profile: profile.gpu.backend) == wanted else None

    version.__getattr__ = read


def _patch_devices(torch: Any, ask: Ask) -> None:
    """The questions that raise without a GPU."""
    cuda = torch.cuda

    def of_device(find: Callable[[], Any]) -> Callable[..., Any]:
        def query(device: Any = None, *_: Any, **__: Any) -> Any:
            index = torch.device(device).index if isinstance(device, (str, torch.device)) else device
            if not ask(lambda profile: (index or 0) < profile.count if profile.count else None):
                raise AssertionError("There is no such CUDA device in this profile")
            return find()

        return query

    def is_bf16_supported(including_emulation: bool = True) -> Any:
        return ask(lambda profile: profile.count > 0 and (profile.gpu.bf16 or including_emulation))

    properties = _Properties(ask)
    cuda.is_bf16_supported = is_bf16_supported
    cuda.get_device_properties = of_device(lambda: properties)
    cuda.get_device_name = of_device(lambda: properties.name)
    cuda.get_device_capability = of_device(lambda: ask(lambda profile: profile.gpu.capability))
    cuda.mem_get_info = of_device(lambda: (properties.total_memory,) * 2)
    cuda.current_device = of_device(lambda: 0)
    # torch._dynamo refuses one function under two names.
    cuda.set_device, cuda.synchronize = of_device(lambda: None), of_device(lambda: None)
    cuda.nccl.version = of_device(lambda: _NCCL)
    cuda.get_arch_list = lambda: list(
        ask(lambda p: (p.gpu.architecture or "sm_{}{}".format(*p.gpu.capability),) if p.count else ())
    )
    if hasattr(torch, "accelerator"):
        torch.accelerator.current_device_index = of_device(lambda: 0)
