"""Shrinks a transformers config to a miniature of the same architecture."""

from __future__ import annotations

from typing import Any

WIDTH = 32
HEADS = 4
LAYERS = 2
EXPERTS = 3
_VOCABULARY = 67
_INNER = 40

#: Each size under the names that the model families give it.
_SIZES = {
    WIDTH: "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim word_embed_proj_dim "
    "pooler_hidden_size pooler_output_size",
    HEADS: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads linear_num_key_heads linear_num_value_heads",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers",
    _INNER: "intermediate_size n_inner d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp dff",
    WIDTH // HEADS: "head_dim d_kv d_head attention_head_size v_head_dim qk_nope_head_dim qk_rope_head_dim "
    "kv_lora_rank q_lora_rank rotary_dim linear_key_head_dim linear_value_head_dim patch_size",
    _VOCABULARY: "vocab_size decoder_vocab_size",
    64: "max_position_embeddings n_positions n_ctx max_seq_len",
    16: "image_size",
    EXPERTS: "num_local_experts num_experts n_routed_experts",
    1: "n_group topk_group first_k_dense_replace",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
_RANDOM = ("dropout", "pdrop", "layerdrop", "drop_path", "jitter")
#: Derived from the sizes, tied to the published weights, or in need of a GPU.
_DROPPED = ("quantization_config", "torch_dtype", "dtype", "id2label", "label2id", "qk_head_dim", "auto_map")


def shrink(config: dict[str, Any]) -> dict[str, Any]:
    depths = {config[name] for name in _SIZES[LAYERS].split() if isinstance(config.get(name), int)}
    small = {key: _shrink(key, value, depths) for key, value in config.items() if key not in _DROPPED}
    if config.get("num_key_value_heads"):
        grouped = config["num_key_value_heads"] != config.get("num_attention_heads")
        small["num_key_value_heads"] = HEADS // 2 if grouped else HEADS
    if "vocab_size" in config:
        small["pad_token_id"] = 0
    if "qk_rope_head_dim" not in config and config.get("head_dim", 0) is None:
        del small["head_dim"]
    return small


def _shrink(key: str, value: Any, depths: set[int]) -> Any:
    if isinstance(value, bool) or value is None:
        return False if key == "use_cache" else value
    if key.endswith("_token_id"):
        return _SPECIAL_TOKENS.get(key, 3)
    if isinstance(value, int) and key in ("num_experts_per_tok", "moe_topk"):
        # Fewer than all: with every token at every expert, a balancing loss is constant and hides its faults.
        return min(value, EXPERTS - 1)
    if isinstance(value, int) and key in _SIZE_OF:
        return _SIZE_OF[key]
    if isinstance(value, (int, float)) and any(word in key for word in _RANDOM):
        return 0.0
    if isinstance(value, dict) and key.endswith("_config"):
        return shrink(value)
    if isinstance(value, list) and key == "hidden_sizes":
        return [WIDTH] * len(value)
    if isinstance(value, list) and key == "depths":
        return [1] * len(value)
    if isinstance(value, list) and len(value) in depths and "layer" in key:
        # A setting for each layer: keep two that differ, if any do.
        return [value[0], next((item for item in value if item != value[0]), value[0])]
    return value
