"""What saving and loading both know of an engine."""

from __future__ import annotations

from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from ..config import Config
from ..grid import Grid
from ..lockstep import Lockstep
from ..loss_scale import LossScale
from ..lr_schedules import WarmupSchedule
from ..unit import Slot, Unit

COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


class Saved(Protocol):
    """What a checkpoint needs of an engine, besides the counters above."""

    module: nn.Module
    settings: Config
    grid: Grid
    units: list[Unit]
    lockstep: Lockstep
    optimizer: Optimizer | None
    pieces: dict[Slot, Tensor]
    lr_scheduler: Any
    scale: LossScale
    micro_steps: int
    takes_whole_batches: bool

    def gradient_accumulation_steps(self) -> int: ...

    def forget_gradients(self) -> None: ...


def named_tensors(engine: Saved) -> dict[Tensor, list[str]]:
    named: dict[Tensor, list[str]] = {}
    for name, tensor in engine.module.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or name.endswith("_extra_state"):
            raise TypeError(f"{name} is neither a parameter nor a buffer. Pass it in client_state")
        named.setdefault(tensor, []).append(name)
    return named


def layout_of(grid: Grid) -> list[Any]:
    return [grid.pipe.size, grid.data.size, grid.tensor.size, grid.device.type]


def scheduler_kind(scheduler: Any) -> str:
    """Schedulers of one kind can take each other's state."""
    return WarmupSchedule.__name__ if isinstance(scheduler, WarmupSchedule) else type(scheduler).__name__
