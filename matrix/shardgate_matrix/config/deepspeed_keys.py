"""The keys of a DeepSpeed config, in today's release and earlier ones, and which of them a check can run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardgate_matrix.config.schema import (
    ANY_SECTION,
    ANYTHING,
    FLAG,
    POSITIVE,
    TEXT,
    Kind,
    Section,
    either,
    list_of,
    number,
    one_of,
    or_auto,
    or_null,
    whole,
)

ZERO = "zero_optimization"

_Keys = dict[str, Kind | Section]


def _all(kind: Kind | Section, names: str) -> _Keys:
    return dict.fromkeys(names.split(), kind)


def _is_enabled(section: Any) -> bool:
    return bool(section.get("enabled") if isinstance(section, dict) else section)


def _holds_enabled(section: Any) -> bool:
    return isinstance(section, dict) and (_is_enabled(section) or any(map(_holds_enabled, section.values())))


def _is_present(value: Any) -> bool:
    return value is not None


def _above_one(value: Any) -> bool:
    return type(value) is int and value > 1


@dataclass(frozen=True)
class Feature:
    name: str
    #: Whether this value of the key turns it on.
    is_on: Callable[[Any], bool] = bool


#: These show only when the job is really started, which the `launch` subject does.
LAUNCHED = {
    "torch_autocast": Feature("DeepSpeed's autocast mode", _is_enabled),
    "tensor_parallel": Feature(
        "Tensor parallelism", lambda on: _above_one(on.get("autotp_size")) or _above_one(on.get("tp_size"))
    ),
}
#: These change what is computed or where state lives. A config that turns one on never passes.
BEYOND_REACH = {
    "amp": Feature("Apex mixed precision", _is_enabled),
    "compression_training": Feature("Compression", _holds_enabled),
    "quantize_training": Feature("Quantised training", _is_enabled),
    "quantization": Feature("Quantised training", _holds_enabled),
    "weight_quantization": Feature("Weight quantisation"),
    "eigenvalue": Feature("Quantisation by eigenvalue", _is_enabled),
    "sparse_attention": Feature("Sparse attention"),
    "sparse_gradients": Feature("Sparse gradient reduction"),
    "elasticity": Feature("Elastic training", _is_enabled),
    "curriculum_learning": Feature("Curriculum learning", _is_enabled),
    "data_efficiency": Feature("Data sampling and routing", _is_enabled),
    "progressive_layer_drop": Feature("Layer dropping", _is_enabled),
    "hybrid_engine": Feature("The hybrid engine", _is_enabled),
    "compile": Feature("Compilation", lambda on: bool(on.get("deepcompile") or on.get("enabled"))),
    "expert_parallel": Feature("Expert parallelism", _is_enabled),
    "sequence_parallel_size": Feature("Sequence parallelism", _above_one),
    "gradient_allreduce_op": Feature("Summing gradients over ranks", lambda op: op != "mean"),
    "managed_gradient_accumulation": Feature("Accumulation left to the caller", lambda on: not on),
    "data_types.param_dtype": Feature("A separate type for parameters"),
    "data_types.buffer_dtype": Feature("A separate type for buffers"),
    "data_types.keep_in_fp32_modules": Feature("Keeping named modules in fp32"),
    "fp16.fp16_master_weights_and_grads": Feature("Keeping master weights in fp16"),
    "bf16.bf16_master_weights_and_grads": Feature("Keeping master weights in bf16"),
    "bf16.bf16_optimizer_states": Feature("Keeping optimizer state in bf16"),
    "optimizer.params.amsgrad": Feature("AMSGrad"),
    "optimizer.params.maximize": Feature("Maximising the loss"),
    "optimizer.params.fp32_optimizer_states": Feature("16-bit optimizer state", lambda on: not on),
    "scheduler.params.last_batch_iteration": Feature("Starting a schedule midway", lambda step: step != -1),
    f"{ZERO}.compute_grad_norm": Feature("Training without a gradient norm", lambda on: not on),
    f"{ZERO}.zero_hpz_partition_size": Feature("ZeRO++ hierarchical partitioning", _above_one),
    f"{ZERO}.zero_quantized_weights": Feature("ZeRO++ weight quantisation"),
    f"{ZERO}.zero_quantized_nontrainable_weights": Feature("ZeRO++ weight quantisation"),
    f"{ZERO}.zero_quantized_gradients": Feature("ZeRO++ gradient quantisation"),
    f"{ZERO}.zeropp_loco_param": Feature("ZeRO++ error feedback", _is_present),
    f"{ZERO}.mics_shard_size": Feature("MiCS", lambda size: size > 0),
    f"{ZERO}.mics_hierarchical_params_gather": Feature("MiCS"),
    f"{ZERO}.zenflow": Feature("ZenFlow", _is_present),
    f"{ZERO}.reflow": Feature("Reflow", _is_present),
    f"{ZERO}.offload_optimizer.ratio": Feature("Partial offload", lambda ratio: ratio < 1),
    f"{ZERO}.offload_optimizer.super_offload": Feature("SuperOffload"),
}

_LOGS = Feature("only logs", _is_enabled)
_SAVES = Feature("only bears on checkpoints")

#: These would write files, reach a network or need a device, and change no figure that we check.
SET_ASIDE = {
    **dict.fromkeys(("tensorboard", "wandb", "comet", "csv_monitor", "comms_logger"), _LOGS),
    **dict.fromkeys(("flops_profiler", "memory_breakdown", "dump_state"), _LOGS),
    **dict.fromkeys(("checkpoint", "nebula", "datastates"), _SAVES),
    "aio": Feature("only tunes disk access"),
    "autotuning": Feature("only searches for a faster config", _is_enabled),
    "graph_harvesting": Feature("only tunes speed"),
    "deterministic_mode": Feature("only picks CUDA kernels"),
    "activation_checkpointing": Feature("only bears on models that call deepspeed.checkpointing"),
}

#: Earlier releases take these, and DeepSpeed 0.20 refuses a config that so much as names one.
RETIRED = (
    *("amp", "compression_training", "curriculum_learning", "eigenvalue", "elasticity", "graph_harvesting"),
    *("nebula", "progressive_layer_drop", "quantize_training", "sparse_attention", "sparse_gradients"),
    *(f"{ZERO}.mics_shard_size", f"{ZERO}.mics_hierarchical_params_gather", f"{ZERO}.zeropp_loco_param"),
    *("bf16.check_overflow", "bfloat16.check_overflow"),
)

_STAGE3_SIZES = (
    "prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters "
    "max_reuse_distance module_granularity_threshold"
)
_STAGE3_FLAGS = "gather_16bit_weights_on_model_save use_all_reduce_for_fetch_params allgather_sequential"

#: Other spellings inside ``zero_optimization``, and the documented one for each.
ZERO_ALIASES = {name: f"stage3_{name}" for name in f"{_STAGE3_SIZES} {_STAGE3_FLAGS}".split()} | {
    "stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save"
}

_DEVICE = one_of("none", "cpu", "nvme")
_OFFLOAD = {"device": _DEVICE, "nvme_path": or_null(TEXT), "buffer_count": whole(), "pin_memory": FLAG}
_OFFLOAD_PARAM = {**_OFFLOAD, **_all(whole(), "buffer_size max_in_cpu")}
_OFFLOAD_OPTIMIZER = {
    **_OFFLOAD,
    **_all(FLAG, "pipeline_read pipeline_write fast_init super_offload"),
    **_all(number(0, 1), "ratio cpuadam_cores_perc"),
}

_ZERO = {
    "stage": whole(0, 3),
    "reduce_bucket_size": or_auto(whole(1)),
    "mics_shard_size": whole(-1),
    "offload_param": Section(_OFFLOAD_PARAM, auto=True, null=True),
    "offload_optimizer": Section(_OFFLOAD_OPTIMIZER, auto=True, null=True),
    **_all(whole(), f"allgather_bucket_size sub_group_size zero_hpz_partition_size {_STAGE3_SIZES}"),
    **{ZERO_ALIASES[name]: whole() for name in _STAGE3_SIZES.split()},
    **_all(or_auto(whole()), "stage3_prefetch_bucket_size stage3_param_persistence_threshold"),
    **{ZERO_ALIASES[name]: FLAG for name in _STAGE3_FLAGS.split()},
    **_all(or_null(FLAG), "overlap_comm cpu_offload cpu_offload_param cpu_offload_use_pin_memory"),
    **_all(ANY_SECTION, "zenflow reflow zeropp_loco_param leaf_module"),
    **_all(
        FLAG,
        f"""{_STAGE3_FLAGS} stage3_gather_fp16_weights_on_model_save contiguous_gradients reduce_scatter
        use_multi_rank_bucket_allreduce allgather_partitions compute_grad_norm load_from_fp32_weights
        retain_gpu_grad_partition_until_step elastic_checkpoint ignore_unused_parameters legacy_stage1
        round_robin_gradients parameter_alignment zero_quantized_weights zero_quantized_nontrainable_weights
        zero_quantized_gradients mics_hierarchical_params_gather memory_efficient_linear override_module_apply
        pipeline_loading_checkpoint log_trace_cache_warnings enable_sanity_checks
        save_muon_momentum_buffer_in_memory""",
    ),
}

_FP16 = {
    "enabled": or_auto(FLAG),
    "initial_scale_power": whole(0, 127),
    **_all(number(), "loss_scale min_loss_scale"),
    **_all(whole(), "loss_scale_window hysteresis"),
    **_all(FLAG, "auto_cast consecutive_hysteresis fp16_master_weights_and_grads"),
}
_BF16 = {
    "enabled": or_auto(FLAG),
    **_all(FLAG, "immediate_grad_update check_grad_overflow check_overflow"),
    **_all(FLAG, "bf16_master_weights_and_grads bf16_optimizer_states"),
}

#: DeepSpeed's names for a floating-point type, and ours for each.
TYPE_NAMES = {
    **dict.fromkeys(("fp32", "float32", "torch.float32", "float"), "fp32"),
    **dict.fromkeys(("fp16", "float16", "torch.float16", "half"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16", "torch.bfloat16"), "bf16"),
}

_WIRE_TYPE = or_null(one_of("fp32", "fp16", "bf16", any_case=True))
_DATA_TYPES = {
    **_all(or_null(TEXT), "param_dtype buffer_dtype"),
    "grad_accum_dtype": or_null(one_of(*TYPE_NAMES)),
    "keep_in_fp32_modules": or_auto(list_of(TEXT)),
}
_TYPE_AND_PARAMS: _Keys = {"type": TEXT, "params": ANY_SECTION}

SCHEMA = Section(
    {
        **_all(
            or_null(or_auto(whole(1))),
            "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps",
        ),
        "gradient_clipping": or_auto(number()),
        "gradient_predivide_factor": POSITIVE,
        "gradient_allreduce_op": one_of("mean", "sum", any_case=True),
        "optimizer": Section({**_TYPE_AND_PARAMS, "legacy_fusion": FLAG}, others="warn"),
        "scheduler": Section(_TYPE_AND_PARAMS, others="warn"),
        ZERO: Section(_ZERO, auto=True),
        "fp16": Section(_FP16, auto=True),
        **_all(Section(_BF16, auto=True, null=True), "bf16 bfloat16"),
        "data_types": Section(_DATA_TYPES, others="warn"),
        **_all(_WIRE_TYPE, "communication_data_type seq_parallel_communication_data_type"),
        **_all(or_null(whole(1)), "sequence_parallel_size data_parallel_size"),
        **_all(ANYTHING, "steps_per_print log_level vocabulary_size allgather_size"),
        **_all(
            FLAG,
            """zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients disable_allgather
            managed_gradient_accumulation dump_state disable_python_gc wall_clock_breakdown memory_breakdown
            dataloader_drop_last use_data_before_expert_parallelism deterministic_mode sparse_gradients
            graph_harvesting""",
        ),
        **_all(
            ANY_SECTION,
            """amp torch_autocast compression_training quantize_training quantization weight_quantization
            eigenvalue sparse_attention elasticity curriculum_learning data_efficiency progressive_layer_drop
            hybrid_engine compile pipeline tensor_parallel expert_parallel tensorboard wandb comet csv_monitor
            comms_logger flops_profiler checkpoint nebula datastates aio autotuning activation_checkpointing
            timers""",
        ),
    },
    others="warn",
)

_RATE: _Keys = _all(or_auto(number()), "lr weight_decay")
_BETAS: _Keys = {"betas": or_auto(list_of(number(0, 1), 2))}
_EPS: _Keys = {"eps": or_auto(number())}
_TORCH = {**_all(FLAG, "maximize differentiable"), **_all(or_null(FLAG), "foreach fused")}
_ADAM = Section(
    {
        **(_RATE | _BETAS | _EPS | _TORCH),
        **_all(FLAG, "torch_adam adam_w_mode bias_correction amsgrad set_grad_none fp32_optimizer_states"),
        **_all(FLAG, "capturable decoupled_weight_decay"),
    }
)

#: Parameters that only torch's Adam takes, and those that only DeepSpeed's own does.
TORCH_ADAM_ONLY = (*_TORCH, "capturable", "decoupled_weight_decay")
OWN_ADAM_ONLY = ("bias_correction", "set_grad_none")

#: The optimizers that we run, with their parameters.
OPTIMIZERS = {
    "AdamW": _ADAM,
    "Adam": _ADAM,
    "SGD": Section({**_RATE, **_TORCH, **_all(number(), "momentum dampening"), "nesterov": FLAG}),
    "Adagrad": Section(
        {
            **(_RATE | _EPS | _TORCH),
            **_all(number(), "lr_decay initial_accumulator_value"),
            **_all(FLAG, "amsgrad fp32_optimizer_states"),
        }
    ),
    "Lamb": Section(
        {
            **(_RATE | _BETAS | _EPS),
            **_all(number(), "max_coeff min_coeff"),
            **_all(FLAG, "bias_correction eps_inside_sqrt amsgrad"),
        }
    ),
    "Lion": Section({**_RATE, **_BETAS, **_all(FLAG, "set_grad_none fp32_optimizer_states")}),
}

#: Other optimizers that DeepSpeed builds itself or takes from torch.optim, and the nearest that we run.
OTHER_OPTIMIZERS = {
    **dict.fromkeys(("OneBitAdam", "ZeroOneAdam", "MuAdam", "CPUAdam", "DeepSpeedCPUAdam"), "Adam"),
    **dict.fromkeys(("Adamax", "NAdam", "RAdam", "SparseAdam", "FusedAdam"), "Adam"),
    **dict.fromkeys(("MuAdamW", "Muon", "Adadelta", "Adafactor", "LBFGS", "RMSprop", "Rprop"), "AdamW"),
    **dict.fromkeys(("OneBitLamb", "FusedLamb"), "AdamW"),
    **dict.fromkeys(("MuSGD", "ASGD"), "SGD"),
}

_WARMUP = {
    "warmup_num_steps": or_auto(whole()),
    "warmup_type": TEXT,
    "last_batch_iteration": whole(-1),
}
_RATES = _all(or_null(or_auto(either(number(), list_of(number())))), "warmup_min_lr warmup_max_lr")
_TOTAL = {"total_num_steps": or_auto(whole(1))}

#: The schedules that we run, with their parameters.
SCHEDULERS = {
    "WarmupLR": Section({**_WARMUP, **_RATES}),
    "WarmupDecayLR": Section({**_WARMUP, **_RATES, **_TOTAL}),
    "WarmupCosineLR": Section({**_WARMUP, **_TOTAL, **_all(number(), "warmup_min_ratio cos_min_ratio")}),
}

#: DeepSpeed's other two, and those that it takes from torch.optim.lr_scheduler.
OTHER_SCHEDULERS = (
    *("OneCycle", "LRRangeTest", "ChainedScheduler", "ConstantLR", "CosineAnnealingLR", "CyclicLR"),
    *("CosineAnnealingWarmRestarts", "ExponentialLR", "LambdaLR", "LinearLR", "MultiStepLR", "OneCycleLR"),
    *("MultiplicativeLR", "PolynomialLR", "ReduceLROnPlateau", "SequentialLR", "StepLR"),
)
