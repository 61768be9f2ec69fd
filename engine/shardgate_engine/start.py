"""`initialize`: from a model and a config to an engine."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Any

from torch import Generator, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from .config import ConfigError, ConfigSource, read_config
from .engine import Engine
from .grid import Grid
from .lr_schedules import build_scheduler
from .optimizers import build_optimizer
from .pipe import PipelineEngine, PipelineModule
from .tensor_parallel import parallelize


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    *,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource | None = None,
    config_params: ConfigSource | None = None,
) -> tuple[Any, Any, Any, Any]:
    """Collective. Returns the engine, its optimizer, a loader for `training_data` and the scheduler.

    With no optimizer, here or in the config, the engine is for inference. `dist_init_required` is not
    needed: a process group is made if, and only if, there is none.
    """
    sources = (config, config_params, getattr(args, "deepspeed_config", None))
    source = next((each for each in sources if each is not None), None)
    if model is None or source is None:
        raise ConfigError("initialize needs model= and config=.")
    settings = read_config(source)
    grid = _grid(model, settings.tensor_parallel)
    # A pipeline stage may have no parameters, and torch refuses an empty list but not an empty group.
    groups = list(model.parameters() if model_parameters is None else model_parameters) or [{"params": []}]
    if optimizer is None:
        optimizer = build_optimizer(settings.optimizer, groups) if settings.optimizer else None
    elif not isinstance(optimizer, Optimizer):
        optimizer = optimizer(groups)
    if optimizer and callable(lr_scheduler):
        lr_scheduler = lr_scheduler(optimizer)
    elif optimizer and lr_scheduler is None and settings.scheduler:
        lr_scheduler = build_scheduler(settings.scheduler, optimizer)
    kind: Any = PipelineEngine if isinstance(model, PipelineModule) else Engine
    engine = kind(model, settings, grid, optimizer)
    engine.lr_scheduler = lr_scheduler
    loader = None if training_data is None else _Loader(engine, training_data, collate_fn)
    if loader is not None and isinstance(engine, PipelineEngine):
        engine.set_dataloader(loader.from_position_of(engine))
    return engine, optimizer, loader, lr_scheduler


def add_config_arguments(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("--deepspeed", action="store_true", help="accepted, for DeepSpeed's scripts")
    parser.add_argument("--deepspeed_config", help="the DeepSpeed config file")
    return parser


def _grid(model: nn.Module, tensor_ranks: int) -> Grid:
    """The layout that the model was built for. `autotp_size` applies a transformers model's own plan."""
    grid: Grid | None = getattr(model, "_grid", None)
    if tensor_ranks > 1 and (grid is None or grid.tensor.size != tensor_ranks):
        plan = getattr(getattr(model, "config", None), "base_model_tp_plan", None)
        if not plan:
            raise ConfigError(
                "tensor_parallel.autotp_size needs a model with a base_model_tp_plan in its config. "
                "For any other, call tensor_parallel.parallelize(model, plan, size) first."
            )
        grid = vars(parallelize(model, plan, tensor_ranks))["_grid"]
    return grid or Grid.create()


class _Loader(DataLoader[Any]):
    """This rank's micro-batches on the host, shuffled anew in each epoch."""

    def __init__(self, engine: Engine, dataset: Any, collate_fn: Any) -> None:
        if isinstance(dataset, IterableDataset):
            raise ValueError(
                "training_data must have a length. Give an iterable dataset a loader of its own."
            )
        self.shuffler: Any = DistributedSampler(dataset, engine.grid.data.size, engine.grid.data.rank)
        size, drop_last = engine.train_micro_batch_size_per_gpu(), engine.settings.drop_last
        super().__init__(dataset, size, sampler=self.shuffler, collate_fn=collate_fn, drop_last=drop_last)

    def __iter__(self) -> Any:
        yield from super().__iter__()
        self.shuffler.epoch += 1

    def from_position_of(self, engine: Engine) -> Iterator[Any]:
        """Every epoch, from where the engine stands when the first is asked for: after any checkpoint."""
        if not len(self):
            return
        consumed = engine.global_samples // (engine.train_micro_batch_size_per_gpu() * engine.grid.data.size)
        first_epoch, skipped = divmod(consumed, len(self))
        for epoch in count(first_epoch):
            self.shuffler.set_epoch(epoch)
            batches = list(islice(self.batch_sampler or (), skipped, None))
            # A loader draws a seed as it starts. From torch's own generator, that would shift the dropout.
            yield from DataLoader(
                self.dataset, batch_sampler=batches, collate_fn=self.collate_fn, generator=Generator()
            )
            skipped = 0
