"""DeepSpeed's warm-up schedules. Its count starts at -1, so the first two steps share the lowest rate."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from .config import ConfigError, Recipe

Rates = float | Sequence[float]


class WarmupSchedule:
    def __init__(self, optimizer: Optimizer, warmup: int, shape: str, last_batch_iteration: int) -> None:
        if not isinstance(warmup, int) or warmup <= 0:
            raise ValueError(f"warmup_num_steps must be a positive integer, not {warmup!r}")
        self.optimizer, self.warmup, self.linear = optimizer, max(2, warmup), shape == "linear"
        self.last_batch_iteration = last_batch_iteration
        if last_batch_iteration == -1:
            self.step(-1)

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self, last_batch_iteration: int | None = None) -> None:
        following = self.last_batch_iteration + 1
        self.last_batch_iteration = following if last_batch_iteration is None else last_batch_iteration
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.step(state["last_batch_iteration"])

    def _warmth(self) -> float:
        step = max(self.last_batch_iteration, 0)
        return min(1.0, step / self.warmup if self.linear else math.log(step + 1) / math.log(self.warmup))


class WarmupLR(WarmupSchedule):
    """From the lowest rate to the highest, which is each group's own unless it is given."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        own = [group["lr"] for group in optimizer.param_groups]
        self.lows = _per_group(warmup_min_lr, len(own))
        self.highs = _per_group(own if warmup_max_lr is None else warmup_max_lr, len(own))
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float]:
        return [low + (high - low) * self._warmth() for low, high in zip(self.lows, self.highs, strict=True)]


class WarmupDecayLR(WarmupLR):
    """The same, then in a straight line back to the lowest rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates = 0.001,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.total = float(total_num_steps)
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, *args, **kwargs)

    def _warmth(self) -> float:
        if self.last_batch_iteration < self.warmup:
            return super()._warmth()
        return max(0.0, (self.total - self.last_batch_iteration) / max(1, self.total - self.warmup))


class WarmupCosineLR(WarmupSchedule):
    """A fraction of each group's own rate: up, then down half a cosine wave."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total, self.first, self.last = float(total_num_steps), warmup_min_ratio, cos_min_ratio
        self.peaks = [group["lr"] for group in optimizer.param_groups]
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float]:
        step = self.last_batch_iteration
        if step < self.warmup:
            ratio = 0.0 if step < 0 else self.first + (1 - self.first) * self._warmth()
        else:
            progress = min(1.0, (step - self.warmup + 1) / max(1, self.total - self.warmup))
            ratio = max(0.0, self.last + (1 - self.last) * (1 + math.cos(math.pi * progress)) / 2)
        return [peak * ratio for peak in self.peaks]


def _per_group(rates: Rates, groups: int) -> list[float]:
    listed = list(rates) if isinstance(rates, Sequence) else [rates] * groups
    if len(listed) != groups:
        raise ValueError(f"{len(listed)} rates were given for {groups} parameter groups")
    return listed


def build_scheduler(recipe: Recipe, optimizer: Optimizer) -> Any:
    """One of the above or, as in DeepSpeed, any class of torch.optim.lr_scheduler."""
    from torch.optim import lr_scheduler

    ours = {kind.__name__: kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR)}
    kind: Any = ours.get(recipe.type) or getattr(lr_scheduler, recipe.type, None)
    if not isinstance(kind, type):
        raise ConfigError(
            f"scheduler.type {recipe.type!r} is not implemented. "
            f"Use {', '.join(ours)} or a class of torch.optim.lr_scheduler."
        )
    try:
        return kind(optimizer, **recipe.params)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"scheduler.params do not fit {recipe.type}: {error}") from None
