"""torch, and so what is done for every job."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from shardgate_compat.libraries.library import Library
from shardgate_compat.libraries.torch.shims import SHIMS

if TYPE_CHECKING:
    from shardgate_compat.command.harness import Harness
    from shardgate_compat.command.process import Process


def _intercept(process: Process) -> None:
    @process.patch("torch.distributed.launcher.api:launch_agent")
    def launch(original: Any, config: Any, entrypoint: Any, arguments: Any, *rest: Any, **more: Any) -> Any:
        if not isinstance(entrypoint, str):
            return original(config, entrypoint, arguments, *rest, **more)
        ranks = config.nproc_per_node * config.max_nodes
        return process.hand_over([entrypoint, *arguments], ranks, launcher="torchrun")

    @process.patch("torch.distributed.run:determine_local_world_size")
    def count(original: Any, asked: str) -> Any:
        return process.spec.gpus if asked in ("gpu", "auto") else original(asked)


def _fit(harness: Harness) -> None:
    from shardgate_compat.libraries.torch import collectives, data, devices, kernels, pipelines, ranks
    from shardgate_compat.patches import around_aliases

    process = harness.process
    ranks.fit_ranks(process)
    if harness.spec.device == "cpu":
        devices.fit_devices(process)
        collectives.fit_collectives()
        kernels.fit_kernels(process)
    else:
        devices.fit_gpus(process)
    kernels.keep_compiled_names(process)
    data.fit_data(process)
    around_aliases("torch.distributed", "init_device_mesh")(harness.meshes.build)
    pipelines.fit_pipelines(harness)


LIBRARY = Library(
    preloads={
        "torch": ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.run"),
        **dict.fromkeys(("torchvision", "torchmetrics", "numpy", "pandas", "sklearn", "scipy"), ()),
        **dict.fromkeys(("diffusers", "gymnasium", "wandb"), ()),
    },
    shims=SHIMS,
    intercept=_intercept,
    fit=_fit,
)
