"""The learning rate that each schedule's documentation promises."""

from __future__ import annotations

import math
from typing import Any

from shardgate_compat.oracle.recipe import Recipe
from shardgate_compat.protocol.verdict import Unchecked


def true_lr(recipe: Recipe, base: float, done: int) -> float:
    """The rate of a group that was given `base`, after `done` optimizer steps."""
    options = recipe.schedule_options
    if recipe.schedule_in_config:
        # DeepSpeed's schedules start counting after the first step, so two steps run at the starting rate.
        return _deepspeed(recipe.schedule, options, base, max(done - 1, 0))
    warmup, total = options.get("warmup_num_steps", 0), options.get("total_num_steps", 1)
    after_warmup = {
        "constant": 1.0,
        "constant_with_warmup": 1.0,
        "linear": (total - done) / (total - warmup),
        "cosine": (1 + math.cos(math.pi * (done - warmup) / (total - warmup))) / 2,
    }
    if recipe.schedule not in after_warmup or options.keys() - {"warmup_num_steps", "total_num_steps"}:
        raise Unchecked(f"shardgate has no reference for the schedule {recipe.schedule} as it is set.")
    warming = done < warmup and recipe.schedule != "constant"
    return base * float(done / warmup if warming else after_warmup[recipe.schedule])


def _deepspeed(name: str, options: dict[str, Any], base: float, tick: int) -> float:
    warmup: int = options["warmup_num_steps"]
    linear = options.get("warmup_type") == "linear"
    rise = tick / warmup if linear else math.log(tick + 1) / math.log(warmup)
    if name == "WarmupCosineLR":
        start, end = options.get("warmup_min_ratio", 0.0), options.get("cos_min_ratio", 1e-4)
        angle = math.pi * (tick - warmup + 1) / (options["total_num_steps"] - warmup)
        ratio = start + (1 - start) * rise if tick < warmup else end + (1 - end) * (1 + math.cos(angle)) / 2
        return base * float(ratio)
    if tick >= warmup:
        rise = 1.0 if name == "WarmupLR" else 1 - (tick - warmup) / (options["total_num_steps"] - warmup)
    low, high = (
        options.get("warmup_min_lr", 0.0),
        options.get("warmup_max_lr", base if name == "WarmupLR" else 1e-3),
    )
    return float(low + (high - low) * rise)
