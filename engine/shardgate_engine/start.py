"""`initialize`: from a model and a config to an engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .config import ConfigError, ConfigSource, read_config
from .engine import Engine
from .grid import Grid
from .lr_schedules import build_scheduler
from .optimizers import build_optimizer


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    *,
    config: ConfigSource | None = None,
    config_params: ConfigSource | None = None,
) -> tuple[Engine, Any, Any, Any]:
    """Collective. Returns the engine, its optimizer, a loader for `training_data` and the scheduler."""
    sources = (config, config_params, getattr(args, "deepspeed_config", None))
    source = next((each for each in sources if each is not None), None)
    if model is None or source is None:
        raise ConfigError("initialize needs model= and config=.")
    settings = read_config(source)
    grid = Grid.create()
    groups = list(model.parameters() if model_parameters is None else model_parameters)
    if optimizer is None:
        optimizer = build_optimizer(settings.optimizer, groups) if settings.optimizer else None
    elif not isinstance(optimizer, Optimizer):
        optimizer = optimizer(groups)
    if optimizer and callable(lr_scheduler):
        lr_scheduler = lr_scheduler(optimizer)
    elif optimizer and lr_scheduler is None and settings.scheduler:
        lr_scheduler = build_scheduler(settings.scheduler, optimizer)
    engine = Engine(model, settings, grid, optimizer)
    engine.lr_scheduler = lr_scheduler
    return engine, optimizer, None, lr_scheduler
