"""Plain torch in the place of the kernels that need a GPU."""

from __future__ import annotations

import functools
import inspect
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from shardgate_compat.command.process import Process
from shardgate_compat.patches import around, when_imported


def fit_kernels(process: Process) -> None:
    @around(torch.optim.Optimizer, "__init__")
    def unfused(original: Any, optimizer: Any, params: Any, defaults: Any, *args: Any, **kwargs: Any) -> None:
        if defaults.get("fused"):
            process.changed("optimizer", "its plain form, and not the fused kernel")
        original(
            optimizer, params, defaults | ({"fused": None} if "fused" in defaults else {}), *args, **kwargs
        )

    # A fused optimizer would take the loss scale off by itself.
    torch.optim.Optimizer._step_supports_amp_scaling = property(lambda _: False, lambda *_: None)  # type: ignore[attr-defined]

    def adam(
        _: Any,
        params: Any = None,
        *args: Any,
        adam_w_mode: bool = True,
        adamw_mode: bool = True,
        **options: Any,
    ) -> Any:
        process.changed("optimizer", "torch's Adam, and not a compiled or 8-bit one")
        known = {key: options[key] for key in ("lr", "betas", "eps", "weight_decay") if key in options}
        kind: Any = torch.optim.AdamW if adam_w_mode and adamw_mode else torch.optim.Adam
        return kind(options.get("model_params", params), *args[:1], **({"weight_decay": 0.0} | known))

    def replace(module: Any) -> None:
        for name, kind in vars(module).items():
            if inspect.isclass(kind) and "Adam" in name and kind.__module__.startswith(module.__name__):
                decoupled = "AdamW" in name or "bitsandbytes" not in module.__name__
                setattr(kind, "__new__", functools.partial(adam, adam_w_mode=decoupled))  # noqa: B010

    for name in ("deepspeed.ops.adam", "bitsandbytes.optim"):
        when_imported(name, replace)
    when_imported("transformers.modeling_utils", lambda module: _fit_flash_attention(process, module))


def keep_compiled_names(process: Process) -> None:
    """Nothing is compiled, but a module still gets the wrapper that puts ``_orig_mod`` into saved names."""

    def wrap(_: Any, decorator: Any, target: Any) -> Any:
        if not isinstance(target, torch.nn.Module):
            return target
        process.changed("torch.compile", "the model runs uncompiled", "not exercised")
        return torch._dynamo.disable(target)

    when_imported("torch._dynamo.eval_frame", lambda module: around(module._NullDecorator, "__call__")(wrap))


def _fit_flash_attention(process: Process, modeling: Any) -> None:
    """transformers still decides where a sequence starts and ends. Only the kernel that it calls is ours."""
    from transformers import modeling_flash_attention_utils as flash

    @around(modeling.PreTrainedModel, "_check_and_adjust_attn_implementation")
    def choose(original: Any, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
        if "flash" not in (attn_implementation or ""):
            return original(model, attn_implementation, *args, **kwargs)
        process.changed("attn_implementation", "flash attention's kernel is computed in plain torch")
        return "flash_attention_2"

    @around(flash, "_lazy_imports")
    def kernel(original: Any, *args: Any, **kwargs: Any) -> Any:
        cached = [None] * hasattr(flash, "_flash_with_kvcache_fn")
        return _padded, _packed, *cached, flash._pad_input, flash._unpad_input

    @around(modeling.PreTrainedModel, "_autoset_attn_implementation")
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
