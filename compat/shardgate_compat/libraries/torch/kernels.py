"""Plain torch in the place of the kernels that need a GPU."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch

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


def use_plain_adam(process: Process, module_name: str, *, always_decoupled: bool) -> None:
    """Each Adam of that module builds torch's. Unless `always_decoupled`, only an AdamW decays as AdamW."""

    def build(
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
            if inspect.isclass(kind) and "Adam" in name and kind.__module__.startswith(module_name):
                decoupled = always_decoupled or "AdamW" in name
                setattr(kind, "__new__", functools.partial(build, adam_w_mode=decoupled))  # noqa: B010

    when_imported(module_name, replace)


def keep_compiled_names(process: Process) -> None:
    """Nothing is compiled, but a module still gets the wrapper that puts ``_orig_mod`` into saved names."""

    @process.patch("torch._dynamo.eval_frame:_NullDecorator.__call__")
    def wrap(_: Any, decorator: Any, target: Any) -> Any:
        if not isinstance(target, torch.nn.Module):
            return target
        process.changed("torch.compile", "the model runs uncompiled", "not exercised")
        return torch._dynamo.disable(target)
