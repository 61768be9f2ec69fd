"""transformers, and TRL, whose trainers are subclasses of its Trainer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from shardgate_compat.libraries.library import Library

if TYPE_CHECKING:
    from shardgate_compat.command.harness import Harness

#: The sizes in its mesh's config, with the kind of parallelism. Data dimensions have none.
_DIMENSIONS = {"dp_replicate_size": "", "fsdp_size": "", "tp_size": "tensor"}


def _fit(harness: Harness) -> None:
    from shardgate_compat.libraries.transformers import attention, models, tracing, trainer

    if harness.spec.device == "cpu":
        attention.fit_flash_attention(harness.process)
    if harness.tracer:
        tracing.trace_loading(harness, harness.tracer)
    models.fit_pretrained(harness)
    _fit_mesh(harness)
    trainer.fit_trainer(harness)


def _fit_mesh(harness: Harness) -> None:
    import torch.distributed as dist

    @harness.process.patch("transformers.distributed.configuration_utils:DistributedConfig.__post_init__")
    def resize(original: Any, config: Any) -> None:
        original(config)
        harness.meshes.resize(config, _DIMENSIONS, "fsdp_size")
        experts = getattr(config, "ep_size", None) or (config.tp_size if config.enable_expert_parallel else 1)
        config.ep_size = harness.meshes.size("expert", experts)
        config.enable_expert_parallel = config.ep_size > 1
        if harness.spec.program.ranks and harness.spec.alone and not dist.is_initialized():
            dist.init_process_group()  # The library would have, for more than one rank.


LIBRARY = Library(
    preloads={
        "transformers": ("transformers.modeling_utils", "transformers.models.llama.modeling_llama"),
        "trl": ("trl.trainer.sft_trainer", "deepspeed"),
    },
    versioned=("trl",),
    fit=_fit,
)
