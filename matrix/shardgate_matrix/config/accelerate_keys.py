"""The keys of the file that ``accelerate config`` writes, in today's release and earlier ones."""

from __future__ import annotations

from shardgate_matrix.config.deepspeed_keys import ZERO
from shardgate_matrix.config.schema import (
    ANY_SECTION,
    ANYTHING,
    FLAG,
    TEXT,
    Kind,
    Section,
    either,
    number,
    one_of,
    or_auto,
    or_null,
    whole,
)

#: These run as plain data parallelism.
PLAIN_TYPES = ("NO", "MULTI_CPU", "MULTI_GPU")
#: So do these, but their devices and collectives are not ones that we can reach.
OTHER_TYPES = (
    *("XLA", "TPU", "MEGATRON_LM", "MPS", "DATA_PARALLEL", "MODEL_PARALLEL"),
    *(f"MULTI_{device}" for device in ("NPU", "MLU", "SDAA", "MUSA", "XPU", "HPU", "NEURON")),
)

#: Where accelerate puts each key of ``deepspeed_config`` in the DeepSpeed config that it builds.
TO_DEEPSPEED = {
    "gradient_accumulation_steps": ("gradient_accumulation_steps",),
    "gradient_clipping": ("gradient_clipping",),
    "zero_stage": (ZERO, "stage"),
    "offload_optimizer_device": (ZERO, "offload_optimizer", "device"),
    "offload_param_device": (ZERO, "offload_param", "device"),
    "zero3_save_16bit_model": (ZERO, "stage3_gather_16bit_weights_on_model_save"),
}

_DEEPSPEED: dict[str, Kind] = {
    "gradient_accumulation_steps": or_auto(whole(1)),
    "gradient_clipping": or_auto(either(number(), one_of("none", any_case=True))),
    "zero_stage": whole(0, 3),
    **dict.fromkeys(
        ("offload_optimizer_device", "offload_param_device"), one_of("none", "cpu", "nvme", any_case=True)
    ),
    **dict.fromkeys(("offload_optimizer_nvme_path", "offload_param_nvme_path"), TEXT),
    **dict.fromkeys(("zero3_init_flag", "zero3_save_16bit_model"), FLAG),
    **dict.fromkeys(("deepspeed_config_file", "deepspeed_moe_layer_cls_names"), TEXT),
    **dict.fromkeys(("deepspeed_hostfile", "deepspeed_multinode_launcher"), ANYTHING),
    **dict.fromkeys(("deepspeed_exclusion_filter", "deepspeed_inclusion_filter"), ANYTHING),
}

#: In the order of the numbers, from 1, by which earlier releases name them.
STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
_STRATEGY = one_of(*STRATEGIES, any_case=True)
_PREFETCH = one_of("BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH", any_case=True)

_FSDP: dict[str, Kind] = {
    "fsdp_version": whole(1, 2),
    "fsdp_sharding_strategy": either(_STRATEGY, whole(1, len(STRATEGIES))),
    "fsdp_reshard_after_forward": either(FLAG, _STRATEGY),
    "fsdp_auto_wrap_policy": one_of("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP", any_case=True),
    "fsdp_state_dict_type": one_of(*(f"{x}_STATE_DICT" for x in ("FULL", "LOCAL", "SHARDED")), any_case=True),
    "fsdp_min_num_params": whole(),
    **dict.fromkeys(("fsdp_backward_prefetch", "fsdp_backward_prefetch_policy"), _PREFETCH),
    **dict.fromkeys(("fsdp_transformer_layer_cls_to_wrap", "fsdp_ignored_modules"), ANYTHING),
    **dict.fromkeys(("fsdp_offload_params", "fsdp_forward_prefetch", "fsdp_use_orig_params"), FLAG),
    **dict.fromkeys(("fsdp_cpu_ram_efficient_loading", "fsdp_sync_module_states"), FLAG),
    **dict.fromkeys(("fsdp_activation_checkpointing", "fsdp_activation_checkpointing_offload"), FLAG),
}

#: These say where and how processes start, which a check decides for itself.
_LAUNCH = """
    compute_environment use_cpu debug machine_rank num_machines gpu_ids main_process_ip rdzv_backend
    same_network main_training_function enable_cpu_affinity downcast_bf16 tpu_name tpu_zone tpu_use_cluster
    tpu_use_sudo command_file commands tpu_vm tpu_env mpirun_config ipex_config main_process_port
    ec2_instance_type iam_role_name image_uri profile region base_job_name pytorch_version py_version
    transformers_version sagemaker_inputs_file sagemaker_metrics_file additional_args
"""


def _section(kinds: dict[str, Kind]) -> Section:
    keys = {name: or_null(kind) for name, kind in kinds.items()}
    return Section(keys, others="warn", null=True, reader="accelerate")


SCHEMA = Section(
    {
        "distributed_type": one_of(*PLAIN_TYPES, "DEEPSPEED", "FSDP", *OTHER_TYPES),
        "mixed_precision": or_null(one_of("no", "fp16", "bf16", "fp8", any_case=True)),
        "num_processes": or_null(whole(-1)),
        "fp16": FLAG,
        "dynamo_backend": ANYTHING,
        "deepspeed_config": _section(_DEEPSPEED),
        "fsdp_config": _section(_FSDP),
        **dict.fromkeys(("fp8_config", "parallelism_config", "tp_config"), ANY_SECTION),
        **dict.fromkeys(("megatron_lm_config", "dynamo_config"), ANY_SECTION),
        **dict.fromkeys(_LAUNCH.split(), ANYTHING),
    }
)
