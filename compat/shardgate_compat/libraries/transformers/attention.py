"""Flash attention, computed in plain torch."""

from __future__ import annotations

import sys
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from shardgate_compat.command.process import Process
from shardgate_compat.libraries.transformers.models import MODEL

_FLASH = "transformers.modeling_flash_attention_utils"


def fit_flash_attention(process: Process) -> None:
    """transformers still decides where a sequence starts and ends. Only the kernel that it calls is ours."""

    @process.patch(f"{MODEL}._check_and_adjust_attn_implementation")
    def choose(original: Any, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
        if "flash" not in (attn_implementation or ""):
            return original(model, attn_implementation, *args, **kwargs)
        process.changed("attn_implementation", "flash attention's kernel is computed in plain torch")
        return "flash_attention_2"

    @process.patch(f"{_FLASH}:_lazy_imports")
    def kernel(original: Any, *args: Any, **kwargs: Any) -> Any:
        flash = sys.modules[_FLASH]
        cached = [None] * hasattr(flash, "_flash_with_kvcache_fn")
        return _padded, _packed, *cached, flash._pad_input, flash._unpad_input

    @process.patch(f"{MODEL}._autoset_attn_implementation")
    def choose_before_4_54(original: Any, kind: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        if "flash" in (config._attn_implementation or ""):
            process.changed("attn_implementation", "sdpa, and not flash attention", "not exercised")
            config._attn_implementation = "sdpa"
        return original(kind, config, *args, **kwargs)


def _padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    **_: Any,
) -> Tensor:
    """By [row, position, head, feature]. The last query lines up with the last key."""
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], 2) for each in (k, v))
    with torch.autocast("cpu", enabled=False):
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * (
            softmax_scale or q.shape[-1] ** -0.5
        )
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        behind = torch.arange(k.shape[1] - q.shape[1], k.shape[1]).view(-1, 1) - torch.arange(k.shape[1])
        left, right = (size if size >= 0 else k.shape[1] for size in window_size)
        hidden = (behind > left) | (-behind > (0 if causal else right))
        return torch.einsum(
            "bhqk,bkhd->bqhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v.float()
        ).to(q.dtype)


def _packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
) -> Tensor:
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    options = (softmax_scale, causal, window_size, softcap)
    return torch.cat(
        [_padded(q[None, a:b], k[None, c:d], v[None, c:d], *options)[0] for (a, b), (c, d) in spans]
    )
