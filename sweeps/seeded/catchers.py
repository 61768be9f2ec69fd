"""The check that is known to catch each fault. It is tried first, which saves time and decides nothing."""

_NAMES = {
    "gradients": """
        predivide_not_undone third_rank_left_out_of_the_sum all_reduce_hands_out_the_first_shard
        fp32_gradients_sent_as_bf16 last_reduction_lands_a_pass_late offload_keeps_only_the_last_micro_batch
        loose_gradients_overwritten window_one_short_after_the_first scale_wrt_gas_ignored
        declared_boundary_ignored last_rank_never_clears_its_gradient full_bucket_loses_its_last_gradient
        oversized_parameter_not_averaged tied_gradient_averaged_over_its_uses
        token_count_guessed_from_one_rank
    """,
    "clipping": """
        padding_counts_in_the_norm clipped_by_the_scaled_norm each_shard_clipped_by_its_own_norm
        norm_counts_every_replica small_gradients_scaled_up_to_the_limit clipped_by_the_previous_norm
    """,
    "optimizer": """
        adamw_decay_added_to_the_gradient second_beta_ignored no_decay_group_decays
        trust_ratio_taken_per_shard frozen_weights_decay gathered_copy_outlives_the_update
    """,
    "fp32-state": "master_weights_rounded_each_step moments_kept_in_bf16 accumulation_dtype_ignored",
    "overflow": """
        unscaled_by_the_next_loss_scale overflow_seen_only_by_its_own_rank overflow_test_misses_nan
        overflow_step_still_moves_the_optimizer loss_scale_never_grows loss_scale_never_backs_off
        schedule_advances_on_overflow loss_scale_restarts_on_resume
    """,
    "reported-norm": "norm_reported_after_clipping",
    "broadcast": "first_weights_not_broadcast",
    "uneven-ranks": "gradient_dropped_unless_every_rank_has_it",
    "weight-edits": "edit_under_gathered_parameters_lost",
    "shuffling": "every_epoch_has_the_same_order",
    "lr": "schedule_advances_each_micro_batch decay_forgets_the_warm_up every_group_warms_to_the_first_rate",
    "agreement": """
        running_weights_truncated_not_rounded last_bucket_not_gathered weights_gathered_before_the_copy
        persistent_parameters_not_refreshed
    """,
    "samples": "every_rank_reads_the_first_shard",
    "model-shapes": "idle_parameter_reuses_its_last_gradient",
    "groups": "frozen_group_crashes",
    "resume": """
        moments_restored_on_rank_0_only schedule_restarts_on_resume checkpoint_holds_rounded_weights
        resume_repeats_a_batch
    """,
    "pipeline": """
        tied_stages_do_not_share_gradients earlier_stages_divide_by_accumulation_again
        pipeline_reports_its_last_loss activations_sent_in_half_precision
    """,
    "pipeline-clipping": "each_stage_clipped_by_its_own_norm",
    "reduce-scatter": "remainder_of_an_uneven_split_never_trains first_element_of_later_shards_skipped",
    "persistence": """
        persistence_threshold_is_exclusive model_persistence_not_divided_by_ranks init_ignores_persistence
    """,
    "growth": "later_stages_keep_every_timing every_loss_is_kept",
    "process-group": "process_group_made_again timeout_not_passed_on",
    "inference": "finished_rank_stops_serving_weights",
    "quantisation": "dequantised_with_a_neighbours_scale quantised_by_rounding_down",
    "attention-masks": "boolean_mask_added_as_a_number",
    "launcher-arguments": "launcher_splits_arguments_at_spaces",
}
CATCHERS = {check: names.split() for check, names in _NAMES.items()}
