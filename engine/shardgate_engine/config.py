"""What a DeepSpeed config means to this engine. docs/engine/usage.md goes through it key by key."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .config_reader import ConfigError as ConfigError
from .config_reader import Reader, load_file

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

_DTYPES = {
    **dict.fromkeys(("fp32", "float32", "float", "torch.float32"), torch.float32),
    **dict.fromkeys(("fp16", "float16", "half", "torch.float16"), torch.float16),
    **dict.fromkeys(("bf16", "bfp16", "bfloat16", "torch.bfloat16"), torch.bfloat16),
}

# Keys that change the arithmetic or the calling convention, with the value at which they do nothing.
_UNSUPPORTED: Mapping[str, object] = {
    "amp.enabled": False,
    "bf16.bf16_master_weights_and_grads": False,
    "bf16.bf16_optimizer_states": False,
    "compression_training": {},
    "curriculum_learning.enabled": False,
    "data_efficiency.enabled": False,
    "elasticity.enabled": False,
    "expert_parallel.enabled": False,
    "fp16.fp16_master_weights_and_grads": False,
    "managed_gradient_accumulation": True,
    "progressive_layer_drop.enabled": False,
    "quantization.subchannel.enabled": False,
    "quantize_training.enabled": False,
    "sequence_parallel_size": 1,
    "sparse_attention": {},
    "torch_autocast.enabled": False,
    "zero_optimization.zenflow": None,
    "zero_optimization.zero_quantized_gradients": False,
    "zero_optimization.zero_quantized_nontrainable_weights": False,
    "zero_optimization.zero_quantized_weights": False,
}

# DeepSpeed refuses an unknown key in these three sections.
_FP16_KEYS = """
    auto_cast consecutive_hysteresis enabled fp16_master_weights_and_grads hysteresis initial_scale_power
    loss_scale loss_scale_window min_loss_scale
"""
_BF16_KEYS = """
    bf16_master_weights_and_grads bf16_optimizer_states check_grad_overflow check_overflow enabled
    immediate_grad_update
"""
_ZERO_KEYS = """
    allgather_bucket_size allgather_partitions compute_grad_norm contiguous_gradients cpu_offload
    cpu_offload_param cpu_offload_use_pin_memory elastic_checkpoint enable_sanity_checks
    ignore_unused_parameters leaf_module legacy_stage1 load_from_fp32_weights log_trace_cache_warnings
    memory_efficient_linear mics_hierarchical_params_gather mics_shard_size offload_optimizer offload_param
    overlap_comm override_module_apply parameter_alignment pipeline_loading_checkpoint reduce_bucket_size
    reduce_scatter reflow retain_gpu_grad_partition_until_step round_robin_gradients
    save_muon_momentum_buffer_in_memory stage sub_group_size use_multi_rank_bucket_allreduce zenflow
    zero_hpz_partition_size zero_quantized_gradients zero_quantized_nontrainable_weights
    zero_quantized_weights zeropp_loco_param
"""
# These too, with or without "stage3_" in front.
_STAGE3_KEYS = """
    allgather_sequential gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save
    max_live_parameters max_reuse_distance model_persistence_threshold module_granularity_threshold
    param_persistence_threshold prefetch_bucket_size use_all_reduce_for_fetch_params
"""


@dataclass(frozen=True)
class Zero:
    """What stays sharded, and where. Sizes count elements."""

    stage: int
    reduce_bucket_size: int
    reduce_scatter: bool
    contiguous_gradients: bool
    offload_optimizer: bool
    offload_param: bool
    pin_memory: bool
    prefetch_bucket_size: int
    param_persistence_threshold: int
    model_persistence_threshold: int
    max_live_parameters: int
    max_reuse_distance: int
    #: `max_reuse_distance` in a pass that trains, where what is kept adds to the peak of the activations.
    kept_for_backward: int = 0


@dataclass(frozen=True)
class Scaling:
    """Loss scaling. Outside fp16 it is a fixed scale of 1."""

    initial: float = 1.0
    dynamic: bool = False
    window: int = 1000
    hysteresis: int = 2
    consecutive_hysteresis: bool = False
    minimum: float = 1.0


@dataclass(frozen=True)
class Recipe:
    """An `optimizer` or `scheduler` section."""

    type: str
    params: Mapping[str, Any]


@dataclass(frozen=True)
class Quantization:
    bits: int
    group_size: int
    group_dim: int


@dataclass(frozen=True)
class Config:
    raw: Mapping[str, Any]
    zero: Zero
    dtype: torch.dtype | None  # None leaves the model as it is; in the next two, None follows the model
    communication_dtype: torch.dtype | None
    accumulation_dtype: torch.dtype | None
    buffer_dtype: torch.dtype | None
    cast_inputs: bool
    scaling: Scaling
    skip_overflow: bool
    clipping: float
    average: bool
    prescale: bool
    predivide: float
    optimizer: Recipe | None
    scheduler: Recipe | None
    quantization: Mapping[str, Quantization]  # by a part of the layer's name
    drop_last: bool
    tensor_parallel: int
    pipeline_schedule: str
    batch: tuple[int, int, int]  # total, micro-batch, accumulation; 0 where the config is silent

    def batch_sizes(self, ranks: int) -> tuple[int, int]:
        """Micro-batch size and accumulation count, from total = micro-batch x accumulation x ranks."""
        total, micro, accumulation = self.batch
        if not total and not micro:
            raise ConfigError("Give train_batch_size or train_micro_batch_size_per_gpu.")
        accumulation = accumulation or (total // (micro * ranks) if total and micro else 1) or 1
        micro = micro or total // (accumulation * ranks)
        if total and total != micro * accumulation * ranks:
            raise ConfigError(
                f"train_batch_size is {total}, which is not micro-batch {micro} x accumulation "
                f"{accumulation} x {ranks} data-parallel ranks."
            )
        return micro, accumulation


def read_config(source: ConfigSource) -> Config:
    """Read a dict, or a JSON or Hjson file."""
    read = Reader(source if isinstance(source, Mapping) else load_file(Path(source)))
    if isinstance(old_form := read.raw.get("zero_optimization"), bool):
        read.raw = {**read.raw, "zero_optimization": {"stage": int(old_form)}}
    if "bfloat16" in read.raw and read.get("bf16") is None:
        read.raw = {**read.raw, "bf16": read.section("bfloat16")}
    _refuse_unknown_keys(read)
    for path, neutral in _UNSUPPORTED.items():
        if read.get(path) not in (None, neutral):
            read.errors.append(f"{path} changes the training in a way that this engine does not implement.")
    fp16, bf16 = read.flag("fp16.enabled"), read.flag("bf16.enabled")
    if fp16 and bf16:
        read.errors.append("fp16.enabled and bf16.enabled are both true. Choose one.")
    dtype = torch.float16 if fp16 else torch.bfloat16 if bf16 else None
    if read.choice("data_types.param_dtype", _DTYPES) not in (None, dtype or torch.float32):
        read.errors.append("data_types.param_dtype disagrees with fp16.enabled and bf16.enabled.")
    if read.get("data_types.keep_in_fp32_modules") not in (None, "auto", []):
        read.errors.append("data_types.keep_in_fp32_modules is not implemented by this engine.")
    config = Config(
        raw=read.raw,
        zero=_zero(read),
        dtype=dtype,
        communication_dtype=read.choice("communication_data_type", _DTYPES, any_case=True),
        accumulation_dtype=read.choice("data_types.grad_accum_dtype", _DTYPES),
        buffer_dtype=read.choice("data_types.buffer_dtype", _DTYPES),
        cast_inputs=fp16 and read.flag("fp16.auto_cast"),
        scaling=_scaling(read) if fp16 else Scaling(),
        skip_overflow=fp16 or (bf16 and read.flag("bf16.check_grad_overflow", True)),
        clipping=read.number("gradient_clipping", 1.0),
        average=read.choice("gradient_allreduce_op", {"mean": True, "sum": False}, True, any_case=True),
        prescale=read.flag("prescale_gradients"),
        predivide=read.number("gradient_predivide_factor", 1.0, least=1e-9),
        optimizer=_recipe(read, "optimizer"),
        scheduler=_recipe(read, "scheduler"),
        quantization=_quantization(read),
        drop_last=read.flag("dataloader_drop_last"),
        tensor_parallel=read.count("tensor_parallel.autotp_size", 1) or 1,
        pipeline_schedule=read.choice("pipeline.schedule", {"1f1b": "1f1b", "gpipe": "gpipe"}, "1f1b"),
        batch=(
            read.count("train_batch_size", 0, least=1),
            read.count("train_micro_batch_size_per_gpu", 0, least=1),
            read.count("gradient_accumulation_steps", 0, least=1),
        ),
    )
    if read.errors:
        place = "" if isinstance(source, Mapping) else f"{source}: "
        raise ConfigError("\n".join(place + error for error in dict.fromkeys(read.errors)))
    return config


def _refuse_unknown_keys(read: Reader) -> None:
    zero = [*_ZERO_KEYS.split(), *(at + key for key in _STAGE3_KEYS.split() for at in ("", "stage3_"))]
    for path, known in (
        ("fp16", _FP16_KEYS.split()),
        ("bf16", _BF16_KEYS.split()),
        ("zero_optimization", zero),
    ):
        unknown = [key for key in read.section(path) if key not in known]
        read.errors += [f"{path}.{key} is not a key of DeepSpeed's." for key in unknown]


def _recipe(read: Reader, path: str) -> Recipe | None:
    kind = read.checked(f"{path}.type", None, isinstance(read.get(f"{path}.type"), str), "a name")
    params = read.section(f"{path}.params")
    for key, value in params.items():
        read.checked(f"{path}.params.{key}", None, not isinstance(value, str) or value != "auto", "")
    return Recipe(kind, params) if kind else None


def _zero(read: Reader) -> Zero:
    at = "zero_optimization."
    stage = read.choice(at + "stage", {n: n for n in range(4)}, 0)

    def offloaded(key: str, old_key: str) -> bool:
        return read.choice(f"{at}{key}.device", {"none": False, "cpu": True}) or read.flag(at + old_key)

    return Zero(
        stage=stage,
        reduce_bucket_size=read.count(at + "reduce_bucket_size", 500_000_000, least=1),
        reduce_scatter=read.flag(at + "reduce_scatter", True),
        contiguous_gradients=read.flag(at + "contiguous_gradients", True),
        offload_optimizer=stage > 0 and offloaded("offload_optimizer", "cpu_offload"),
        offload_param=stage == 3 and offloaded("offload_param", "cpu_offload_param"),
        pin_memory=read.flag(at + "offload_param.pin_memory", True),
        prefetch_bucket_size=read.count(at + "stage3_prefetch_bucket_size", 50_000_000),
        param_persistence_threshold=read.count(at + "stage3_param_persistence_threshold", 100_000),
        model_persistence_threshold=read.count(at + "stage3_model_persistence_threshold", sys.maxsize),
        max_live_parameters=read.count(at + "stage3_max_live_parameters", 1_000_000_000),
        max_reuse_distance=read.count(at + "stage3_max_reuse_distance", 1_000_000_000),
        kept_for_backward=read.count(at + "stage3_max_reuse_distance", 0),
    )


def _quantization(read: Reader) -> dict[str, Quantization]:
    sections = dict(read.section("weight_quantization.post_init_quant"))
    if everywhere := read.section("weight_quantization.quantized_initialization"):
        sections[""] = everywhere
    rules = {}
    for key, section in sections.items():
        inner = Reader({"rule": section})  # the key may hold dots
        inner.choice("rule.symmetric", {False: False})
        rules[key] = Quantization(
            bits=inner.choice("rule.num_bits", {4: 4, 8: 8}, 8),
            group_size=inner.count("rule.group_size", 64, least=1),
            group_dim=inner.choice("rule.group_dim", {0: 0, 1: 1, -1: -1}, 1),
        )
        read.errors += [error.replace("rule", f"weight_quantization[{key!r}]", 1) for error in inner.errors]
    return rules


def _scaling(read: Reader) -> Scaling:
    if fixed := read.number("fp16.loss_scale", 0):
        return Scaling(initial=fixed)
    return Scaling(
        initial=2.0 ** min(read.count("fp16.initial_scale_power", 16), 127),
        dynamic=True,
        window=read.count("fp16.loss_scale_window", 1000, least=1),
        hysteresis=read.count("fp16.hysteresis", 2),
        consecutive_hysteresis=read.flag("fp16.consecutive_hysteresis"),
        minimum=read.number("fp16.min_loss_scale", 1, least=1e-30),
    )
