"""The DeepSpeed keys that a search varies, and when each means something. Imports no torch.

The conditions are what DeepSpeed documents. Nothing here knows which combinations are faulty.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]
STAGE = "zero_optimization.stage"
BUCKET = "zero_optimization.reduce_bucket_size"


@dataclass(frozen=True)
class Setting:
    #: The simplest first. Empty for a size, which is drawn from the model's boundaries.
    values: tuple[Any, ...] = ()
    stages: tuple[int, ...] = (0, 1, 2, 3)
    precisions: tuple[str, ...] = ("fp32", "bf16", "fp16")
    #: What a config that leaves it out gets, where that is one of the values.
    default: Any = None
    #: What a size must be a multiple of.
    multiple: int = 1
    #: Whether the rest of the config, given as a look-up by dotted path, leaves it a meaning.
    given: Callable[[Callable[[str], Any]], bool] = lambda _: True


_SHARDED, _FLAT, _FP16 = (1, 2, 3), (1, 2), ("fp16",)


def _dynamic(value_at: Callable[[str], Any]) -> bool:
    return not value_at("fp16.loss_scale")


#: A key comes after those that its meaning depends on.
SETTINGS = {
    BUCKET: Setting(stages=_SHARDED),
    "zero_optimization.reduce_scatter": Setting((False, True), _SHARDED, default=True),
    "zero_optimization.contiguous_gradients": Setting((False, True), _SHARDED, default=True),
    "zero_optimization.overlap_comm": Setting((True, False), _SHARDED),
    "zero_optimization.offload_optimizer.device": Setting(("cpu", "none"), _SHARDED, default="none"),
    "zero_optimization.allgather_bucket_size": Setting(stages=_FLAT, multiple=2),
    "zero_optimization.round_robin_gradients": Setting((True, False), _FLAT, default=False),
    "zero_optimization.use_multi_rank_bucket_allreduce": Setting((False, True), _FLAT, default=True),
    "zero_optimization.offload_param.device": Setting(("cpu", "none"), (3,), default="none"),
    "zero_optimization.stage3_param_persistence_threshold": Setting(stages=(3,)),
    "zero_optimization.stage3_prefetch_bucket_size": Setting(stages=(3,)),
    "zero_optimization.stage3_max_live_parameters": Setting(stages=(3,)),
    "zero_optimization.stage3_max_reuse_distance": Setting(stages=(3,)),
    "zero_optimization.sub_group_size": Setting(stages=(3,)),
    "fp16.loss_scale": Setting((128, 1, 1024, 0), precisions=_FP16, default=0),
    "fp16.initial_scale_power": Setting((7, 3), precisions=_FP16, given=_dynamic),
    "fp16.loss_scale_window": Setting((1, 2), precisions=_FP16, given=_dynamic),
    "communication_data_type": Setting(("fp32",), precisions=("bf16", "fp16")),
    "data_types.grad_accum_dtype": Setting(("fp32",), _SHARDED, ("bf16", "fp16")),
    "prescale_gradients": Setting((True, False), (0,), default=False),
    "gradient_predivide_factor": Setting((2.0, 1.0), (0,), default=1.0),
}


def value_at(config: Mapping[str, Any], path: str) -> Any:
    """None if the config does not have it."""
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def in_effect(config: Mapping[str, Any], key: str) -> Any:
    written = value_at(config, key)
    return SETTINGS[key].default if written is None else written


def applies(key: str, config: Mapping[str, Any], precision: str) -> bool:
    setting = SETTINGS[key]
    return (
        (value_at(config, STAGE) or 0) in setting.stages
        and precision in setting.precisions
        and setting.given(lambda path: value_at(config, path))
    )


def without_idle_keys(config: Mapping[str, Any], precision: str) -> Config:
    """For a config moved to another stage or precision: a copy without the keys that mean nothing there."""
    result = copy.deepcopy(dict(config))
    for path in SETTINGS:
        parent, _, key = path.removesuffix(".device").rpartition(".")
        section = value_at(result, parent) if parent else result
        if isinstance(section, dict) and not applies(path, config, precision):
            section.pop(key, None)
    return result


def changed(config: Mapping[str, Any], changes: Mapping[str, Any]) -> Config:
    """A copy with each dotted path set."""
    result = copy.deepcopy(dict(config))
    for path, value in changes.items():
        *parents, key = path.split(".")
        section = result
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section.pop(key.removeprefix("stage3_"), None)  # DeepSpeed takes either spelling, but not both.
        section[key] = value
    return result
