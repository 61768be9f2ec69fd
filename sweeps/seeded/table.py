"""Every seeded fault, with the setup of a user whom it bites."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import cooperating, holding, libraries, reducing, updating


@dataclass(frozen=True)
class Fault:
    patch: Callable[[], None]
    #: The user's DeepSpeed config, or None for a subject that runs without one.
    config: dict[str, Any] | None
    #: What else the user's script does for the fault to bite.
    when: str = ""
    subject: str = "reference"
    model: str = "miniature"
    world: int = 2
    accumulate: int = 2
    #: Whether a crash or hang is the fault itself. For any other, one means that the patch is broken.
    crashes: bool = False

    @property
    def name(self) -> str:
        return self.patch.__name__


def zero(stage: int, *sections: dict[str, Any], **keys: Any) -> dict[str, Any]:
    """A config with these top-level sections, and these keys under zero_optimization."""
    merged = {key: value for section in sections for key, value in section.items()}
    return {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage, **keys}, **merged}


def scheduler(kind: str, **params: Any) -> dict[str, Any]:
    return {"scheduler": {"type": kind, "params": params}}


def quantised(bits: int) -> dict[str, Any]:
    return {"weight_quantization": {"quantized_initialization": {"num_bits": bits, "group_size": 64}}}


BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 12, "loss_scale_window": 1000, "hysteresis": 2}}
CLIP = {"gradient_clipping": 1.0}
ADAMW = {"optimizer": {"type": "AdamW", "params": {"lr": 3e-4, "betas": [0.9, 0.95], "weight_decay": 0.1}}}
LAMB = {"optimizer": {"type": "Lamb", "params": {"lr": 2e-3, "weight_decay": 0.01}}}
WARMUP = scheduler("WarmupLR", warmup_num_steps=100)
DECAY = scheduler("WarmupDecayLR", warmup_max_lr=3e-4, warmup_num_steps=500, total_num_steps=10_000)
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
SHARD_ALL = {"stage3_param_persistence_threshold": 0}

OVERFLOW = "a step overflows"
PIPELINE = "a PipelineModule of two stages"
RESUME = "training resumes from a checkpoint"

FAULTS = (
    # Reduction and averaging
    Fault(reducing.predivide_not_undone, zero(2, {"gradient_predivide_factor": 2.0})),
    Fault(reducing.third_rank_left_out_of_the_sum, zero(2), world=3),
    Fault(reducing.all_reduce_hands_out_the_first_shard, zero(2, reduce_scatter=False)),
    Fault(reducing.fp32_gradients_sent_as_bf16, zero(1)),
    Fault(reducing.last_reduction_lands_a_pass_late, zero(2, overlap_comm=True)),
    # Accumulation
    Fault(reducing.offload_keeps_only_the_last_micro_batch, zero(2, offload_optimizer={"device": "cpu"})),
    Fault(reducing.loose_gradients_overwritten, zero(1, contiguous_gradients=False)),
    Fault(reducing.window_one_short_after_the_first, zero(1), accumulate=4),
    Fault(reducing.scale_wrt_gas_ignored, zero(2), "backward is called as Trainer calls it"),
    Fault(reducing.declared_boundary_ignored, zero(2), "boundaries are set as accelerate sets them"),
    Fault(reducing.last_rank_never_clears_its_gradient, zero(2)),
    Fault(reducing.accumulation_dtype_ignored, zero(1, BF16, FP32_SUMS), accumulate=16),
    # Buckets, padding and shard offsets
    Fault(reducing.full_bucket_loses_its_last_gradient, zero(2, reduce_bucket_size=5e8), "a bucket is full"),
    Fault(reducing.oversized_parameter_not_averaged, zero(2, reduce_bucket_size=2e7), "a larger embedding"),
    Fault(reducing.padding_counts_in_the_norm, zero(2, CLIP), "the ranks do not divide the model", world=3),
    Fault(reducing.remainder_of_an_uneven_split_never_trains, zero(1, BF16), "the same", world=3),
    Fault(reducing.first_element_of_later_shards_skipped, zero(2, BF16)),
    # Tied, frozen and unused parameters
    Fault(reducing.idle_parameter_reuses_its_last_gradient, zero(2), "a layer runs on some steps only"),
    Fault(reducing.gradient_dropped_unless_every_rank_has_it, zero(2), "a layer runs on some ranks only"),
    Fault(reducing.frozen_weights_decay, zero(2, ADAMW), "a layer is frozen"),
    Fault(reducing.tied_gradient_averaged_over_its_uses, zero(2), "the embedding is tied"),
    Fault(reducing.frozen_group_crashes, zero(2, ADAMW), "a parameter group is frozen", crashes=True),
    Fault(reducing.first_weights_not_broadcast, zero(0), "each rank builds the model from its own seed"),
    # Precision and master weights
    Fault(updating.master_weights_rounded_each_step, zero(2, BF16, ADAMW)),
    Fault(updating.running_weights_truncated_not_rounded, zero(2, BF16, ADAMW)),
    Fault(updating.moments_kept_in_bf16, zero(2, BF16, ADAMW)),
    # Loss scaling and overflow
    Fault(updating.unscaled_by_the_next_loss_scale, zero(2, FP16), "the scale grows"),
    Fault(updating.overflow_seen_only_by_its_own_rank, zero(2, FP16, ADAMW), "one shard overflows"),
    Fault(updating.overflow_step_still_moves_the_optimizer, zero(2, FP16, ADAMW), OVERFLOW),
    Fault(updating.overflow_test_misses_nan, zero(2, FP16, ADAMW), "a gradient is NaN"),
    Fault(updating.loss_scale_never_grows, zero(2, FP16), "a window passes without overflow"),
    Fault(updating.loss_scale_never_backs_off, zero(2, FP16), OVERFLOW),
    Fault(updating.schedule_advances_on_overflow, zero(2, FP16, ADAMW, WARMUP), OVERFLOW),
    # Clipping
    Fault(updating.clipped_by_the_scaled_norm, zero(2, FP16, CLIP)),
    Fault(updating.each_shard_clipped_by_its_own_norm, zero(3, CLIP, **SHARD_ALL)),
    Fault(updating.norm_counts_every_replica, zero(0, CLIP)),
    Fault(updating.small_gradients_scaled_up_to_the_limit, zero(2, CLIP), "the norm is below the limit"),
    Fault(updating.clipped_by_the_previous_norm, zero(2, CLIP)),
    Fault(updating.norm_reported_after_clipping, zero(2, CLIP), "the norm is logged"),
    # Optimizers and schedules
    Fault(updating.adamw_decay_added_to_the_gradient, zero(2, ADAMW)),
    Fault(updating.second_beta_ignored, zero(2, ADAMW)),
    Fault(updating.no_decay_group_decays, zero(2, ADAMW), "biases are in a group without decay"),
    Fault(updating.trust_ratio_taken_per_shard, zero(1, LAMB)),
    Fault(updating.schedule_advances_each_micro_batch, zero(2, ADAMW, WARMUP)),
    Fault(updating.decay_forgets_the_warm_up, zero(2, ADAMW, DECAY), "the warm-up is over"),
    Fault(
        updating.every_group_warms_to_the_first_rate, zero(2, ADAMW, WARMUP), "groups have their own rates"
    ),
    # All-gather and stale weights
    Fault(updating.last_bucket_not_gathered, zero(1, reduce_bucket_size=2e8), "there are several buckets"),
    Fault(updating.weights_gathered_before_the_copy, zero(2, BF16, ADAMW)),
    # Stage 3
    Fault(holding.gathered_copy_outlives_the_update, zero(3, **SHARD_ALL)),
    Fault(holding.persistent_parameters_not_refreshed, zero(3, stage3_param_persistence_threshold=1e4)),
    Fault(holding.persistence_threshold_is_exclusive, zero(3), "a parameter has just that size"),
    Fault(holding.model_persistence_not_divided_by_ranks, zero(3, stage3_model_persistence_threshold=1e6)),
    Fault(holding.init_ignores_persistence, zero(3), "the model is built under zero.Init"),
    Fault(holding.edit_under_gathered_parameters_lost, zero(3, **SHARD_ALL), "rank 0 edits a weight"),
    # Pipeline
    Fault(cooperating.tied_stages_do_not_share_gradients, zero(0), PIPELINE),
    Fault(cooperating.each_stage_clipped_by_its_own_norm, zero(0, CLIP), PIPELINE),
    Fault(cooperating.earlier_stages_divide_by_accumulation_again, zero(1), PIPELINE, accumulate=4),
    Fault(cooperating.pipeline_reports_its_last_loss, zero(0), PIPELINE),
    Fault(cooperating.activations_sent_in_half_precision, zero(0), PIPELINE),
    # Checkpoints and resume
    Fault(holding.moments_restored_on_rank_0_only, zero(2, ADAMW), RESUME),
    Fault(holding.schedule_restarts_on_resume, zero(2, ADAMW, WARMUP), RESUME),
    Fault(holding.loss_scale_restarts_on_resume, zero(2, FP16, ADAMW), f"{RESUME} after the scale moved"),
    Fault(holding.checkpoint_holds_rounded_weights, zero(2, BF16, ADAMW), RESUME),
    # Quantisation and inference
    Fault(holding.dequantised_with_a_neighbours_scale, zero(3, quantised(4)), "48 groups, say"),
    Fault(holding.quantised_by_rounding_down, zero(3, quantised(8))),
    Fault(
        cooperating.finished_rank_stops_serving_weights,
        zero(3, **SHARD_ALL),
        "ranks generate unequal lengths",
        model="llama",
        crashes=True,
    ),
    Fault(libraries.boolean_mask_added_as_a_number, zero(3), "a batch is padded", model="llama"),
    # Process groups and launchers
    Fault(cooperating.process_group_made_again, zero(2), "the script makes the group first, with a timeout"),
    Fault(cooperating.timeout_not_passed_on, zero(2), "init_distributed is given a timeout"),
    Fault(libraries.launcher_splits_arguments_at_spaces, zero(2), "an argument holds a space", "deepspeed"),
    # State that grows
    Fault(cooperating.later_stages_keep_every_timing, zero(0), PIPELINE),
    Fault(holding.every_loss_is_kept, zero(2)),
    # accelerate and Trainer
    Fault(libraries.every_rank_reads_the_first_shard, None, subject="accelerate"),
    Fault(libraries.every_epoch_has_the_same_order, None, "there is a second epoch", "trainer"),
    Fault(libraries.resume_repeats_a_batch, None, RESUME, "trainer"),
    Fault(libraries.token_count_guessed_from_one_rank, None, "label counts are ragged", "trainer", "llama"),
)
