"""The fp16 loss scale, which moves exactly as DeepSpeed's does."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .config import Scaling


@dataclass(frozen=True)
class LossScale:
    value: float
    patience: int  # overflows to go until the scale is halved
    clean_steps: int = 0

    def after_step(self, rule: Scaling, *, overflow: bool) -> LossScale:
        if not rule.dynamic:
            return self
        if overflow and self.patience > 1:
            return LossScale(self.value, self.patience - 1)
        if overflow:
            if self.value == rule.minimum:
                raise FloatingPointError(
                    f"Gradients overflow even at fp16.min_loss_scale ({rule.minimum:g}). "
                    "The model has diverged, or needs bf16."
                )
            return LossScale(max(self.value / 2, rule.minimum), self.patience)
        if self.clean_steps and self.clean_steps % rule.window == 0:
            return LossScale(self.value * 2, rule.hysteresis, self.clean_steps + 1)
        patience = rule.hysteresis if rule.consecutive_hysteresis else self.patience
        return replace(self, patience=patience, clean_steps=self.clean_steps + 1)
