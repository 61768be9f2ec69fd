"""What a hunt among jobs varies. A knob is a key of the job script's `SETTINGS`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Knob:
    name: str
    values: tuple[Any, ...]
    #: The values that other knobs must have. None stands for a knob that is left out.
    needs: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    #: How often it is turned.
    chance: float = 0.12


def _of(job: str, chance: float = 0.25, **arguments: tuple[Any, ...]) -> list[Knob]:
    needs = {"job": tuple(None if name == "trainer" else name for name in job.split())}
    return [Knob(f"args.{name}", values, needs, chance) for name, values in arguments.items()]


def _under(knob: str, having: tuple[Any, ...], **options: tuple[Any, ...]) -> list[Knob]:
    return [Knob(f"{knob}.{name}", values, {knob: having}, 0.25) for name, values in options.items()]


_ON, _OFF = (True,), (False,)
_FOUR = {"num_experts_per_tok": 2}
#: What an architecture needs besides the script's own sizes.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("qwen3", "gemma2", "gemma3_text", "phi3", "gpt2", "gpt_neox", "olmo2")},
    "mistral": {"sliding_window": 4},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "granite": {"logits_scaling": 4.0},
    "cohere": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mixtral": {"num_local_experts": 4, **_FOUR},
    "gpt_oss": {"num_local_experts": 4, **_FOUR},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, **_FOUR},
}
_EXPERTS = ("mixtral", "gpt_oss", "qwen3_moe")
_CPU = ({"device": "cpu"},)
_ALONE = {"fsdp": (None,), "zero": (None,)}
_MESHES = (
    {"fsdp_size": 2},
    {"tp_size": 2},
    {"fsdp_size": 2, "tp_size": 2},
    {"dp_replicate_size": 2, "fsdp_size": 2},
)
_DPO = ("hinge", "ipo", "robust", "bco_pair", "aot", "apo_zero", "discopop", "sft", "sigmoid_norm", "udpo")
#: What an adapter needs besides its task.
ADAPTERS: dict[str, dict[str, Any]] = {
    "Lora": {"r": 2, "target_modules": "all-linear"},
    "LoHa": {"r": 2, "target_modules": "all-linear"},
    "Vera": {"r": 2, "target_modules": ["q_proj", "v_proj"]},
    "IA3": {},
    "PromptTuning": {"num_virtual_tokens": 3},
}
_SHORT = {"max_completion_length": 12}
#: What a job needs besides the script's own arguments.
JOBS: dict[str, dict[str, Any]] = {
    "sft": {"max_length": 32},
    **{name: {} for name in ("dpo", "kto", "reward", "cpo", "orpo")},
    **{name: {"num_generations": 2} for name in ("grpo", "rloo", "gmpo")},
    "gkd": {"lmbda": 0.0},
    "gold": {"lmbda": 0.0, **_SHORT},
    "iw_opd": _SHORT,
    "distillation": _SHORT,
    "online_dpo": {"max_new_tokens": 12},
    "sdft": {"num_generations": 2, "distillation_topk": 4, **_SHORT},
    "sdpo": {"num_generations": 2, **_SHORT},
}

#: A knob comes after those that it needs.
KNOBS = (
    Knob("job", ("sft", "sft", "sft", "dpo", *JOBS), chance=0.8),
    Knob("accumulate", (2, 3), chance=0.8),
    Knob("micro_batch", (1,), {"job": (None, "sft", "dpo", "reward", "gkd")}),
    Knob("precision", ("bf16", "bf16", "fp16")),
    Knob("model", tuple(ARCHITECTURES), chance=0.4),
    Knob("model.tie_word_embeddings", _ON),
    Knob("model.output_router_logits", _ON, {"model": _EXPERTS}, 0.4),
    Knob("load.attn_implementation", ("eager",)),
    Knob("fsdp", (2, 2, 1), chance=0.3),
    *_under("fsdp", (1, 2), activation_checkpointing=_ON, cpu_offload=_ON, auto_wrap_policy=("NO_WRAP",)),
    *_under("fsdp", (1, 2), state_dict_type=("SHARDED_STATE_DICT",)),
    *_under("fsdp", (2,), reshard_after_forward=_OFF, cpu_ram_efficient_loading=_ON),
    *_under("fsdp", (1,), use_orig_params=_OFF, forward_prefetch=_ON, backward_prefetch=("BACKWARD_PRE",)),
    Knob("zero", (1, 2, 3, 3), {"fsdp": (None,)}, 0.35),
    *_under("zero", (1, 2, 3), offload_optimizer=_CPU, reduce_bucket_size=(256,), overlap_comm=_ON),
    *_under("zero", (3,), stage3_param_persistence_threshold=(0,), offload_param=_CPU),
    Knob("mesh", _MESHES, _ALONE, 0.25),
    Knob("world", (2, 2, 2, 2, 2, 3), {"mesh": (None,)}, 0.85),
    Knob("peft", ("Lora",) * 7 + tuple(ADAPTERS), chance=0.35),
    *_under("peft", ("Lora",), use_dora=_ON, use_rslora=_ON, bias=("all", "lora_only")),
    *_under("peft", ("Lora",), modules_to_save=(["lm_head"], ["embed_tokens"], ["norm"])),
    *_under("peft", ("Lora",), init_lora_weights=("pissa", "olora"), trainable_token_indices=([2, 3, 4],)),
    Knob("optimizer", ("Muon", "Adafactor", "RAdam")),
    Knob("args.optim", ("adafactor", "adafactor", "sgd", "adagrad", "rmsprop"), {"optimizer": (None,)}, 0.2),
    Knob("args.weight_decay", (0.1,), chance=0.3),
    Knob("args.max_grad_norm", (0.0, 0.01)),
    Knob("args.lr_scheduler_type", ("cosine", "constant_with_warmup", "inverse_sqrt")),
    Knob("args.gradient_checkpointing", _ON, chance=0.25),
    Knob(
        "args.gradient_checkpointing_kwargs",
        ({"use_reentrant": True},),
        {"args.gradient_checkpointing": _ON},
        0.4,
    ),
    Knob("args.save_strategy", ("epoch",)),
    Knob("args.dataloader_drop_last", _ON),
    Knob("args.data_seed", (7,)),
    Knob("args.ddp_static_graph", _ON, _ALONE),
    Knob("args.accelerator_config", ({"use_seedable_sampler": False}, {"dispatch_batches": False})),
    Knob("flatten", _ON, {"job": (None,)}, 0.25),
    *_of("trainer sft", 0.12, label_smoothing_factor=(0.1,), neftune_noise_alpha=(5,)),
    *_of("trainer sft", 0.12, average_tokens_across_devices=_OFF),
    *_of("trainer sft", train_sampling_strategy=("sequential", "group_by_length", "batch_rebalance")),
    *_of("sft", packing=_ON, padding_free=_ON, loss_type=("dft",), completion_only_loss=_OFF),
    Knob("args.packing_strategy", ("wrapped",), {"args.packing": _ON}, 0.3),
    *_of("sft dpo reward", 0.12, pad_to_multiple_of=(8,)),
    *_of("dpo", loss_type=tuple([name] for name in _DPO), ld_alpha=(0.5,), use_weighting=_ON),
    *_of("dpo kto", precompute_ref_log_probs=_ON),
    *_of("dpo kto grpo rloo", 0.12, sync_ref_model=_ON),
    *_of("kto", loss_type=("apo_zero_unpaired",), desirable_weight=(2.0,)),
    *_of("reward", center_rewards_coefficient=(0.1,)),
    *_of("grpo", loss_type=("grpo", "bnpo", "dr_grpo"), importance_sampling_level=("sequence",)),
    *_of("grpo rloo", beta=(0.1,), num_iterations=(2,), steps_per_generation=(1, 8), temperature=(0.7,)),
    *_of("grpo rloo", mask_truncated_completions=_ON),
    *_of("gkd gold", beta=(0.0, 1.0), lmbda=(1.0,), seq_kd=_ON),
    *_of("cpo", loss_type=("simpo", "ipo"), cpo_alpha=(0.0,)),
)
