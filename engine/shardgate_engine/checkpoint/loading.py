"""How a checkpoint comes back, under any layout. Nothing changes until every rank has found it sound."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..loss_scale import LossScale
from ..lr_schedules import WarmupSchedule
from ..unit import shape_of, slot_of, split_of
from .files import checksum
from .find import find_checkpoint
from .saved import COUNTERS, Saved, layout_of, named_tensors, scheduler_kind
from .store import GRADIENT, WEIGHT, CheckpointError, PathLike, Stored, together
from .window import Window, position_in, restore_gradients

# Keys of a parameter group that belong to the scheduler, if there is one.
_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")
_MOST_ERRORS = 8


@dataclass(frozen=True, kw_only=True)
class Wanted:
    strict: bool
    optimizer: bool
    scheduler: bool
    progress: bool


def load(engine: Saved, directory: PathLike, tag: str | None, wanted: Wanted) -> tuple[str | None, Any]:
    grid, opened = engine.grid, []

    def find() -> str | None:
        if folder := find_checkpoint(directory, tag):
            opened.append(Stored(folder))
            return opened[0].identity
        return None

    identities = together(grid, f"{directory} cannot be read", find)
    if len(set(identities)) > 1:
        other = next(rank for rank, identity in enumerate(identities) if identity != identities[0])
        raise CheckpointError(
            f"In {directory}, rank 0 finds {identities[0] or 'no checkpoint'} and rank {other} "
            f"{identities[other] or 'none'}. Load from a folder that all ranks share."
        )
    if not opened:
        if grid.world.rank == 0:
            warnings.warn(f"{directory} holds no checkpoint, so nothing was loaded.", stacklevel=3)
        return None, None
    (stored,) = opened
    loader, problem = _Loader(engine, stored, wanted), f"{stored.folder} cannot be loaded"
    names = together(grid, problem, loader.names)
    together(grid, problem, lambda: loader.check({name for stage in names for name in stage}))
    for remark in loader.remarks if grid.world.rank == 0 else ():
        warnings.warn(f"{stored.folder} {remark}", stacklevel=3)
    try:
        together(grid, problem, loader.apply)
    except CheckpointError as error:  # such as a disk that fails between the two readings
        raise CheckpointError(f"{error}\nThe engine is half loaded. Load a checkpoint again.") from None
    return str(stored.folder), loader.state["client_state"]


class _Loader:
    """`check` reads all that `apply` will, and raises whatever it would."""

    def __init__(self, engine: Saved, stored: Stored, wanted: Wanted) -> None:
        self.engine, self.stored, self.wanted = engine, stored, wanted
        self.same_grid = stored.state(0, "grid") == layout_of(engine.grid)
        self.source = engine.grid.world.rank if self.same_grid else 0  # whose saved state this rank takes
        self.state: dict[str, Any] = {}
        self.found: dict[Tensor, str] = {}  # the stored name of each of the model's tensors
        self.scalars: dict[str, Any] | None = None  # None if the optimizer is not loaded
        self.loads_scheduler = False
        self.window: Window | None = None  # None if no gradients are loaded
        self.micro_steps = 0
        self.remarks: list[str] = []

    def names(self) -> list[str]:
        """This pipeline stage's, from one of its ranks."""
        grid, named = self.engine.grid, named_tensors(self.engine)
        if grid.data.rank or grid.tensor.rank:
            return []
        return [name for names in named.values() for name in names]

    def check(self, model_names: set[str]) -> None:
        engine, stored = self.engine, self.stored
        self.state = {key: stored.state(self.source, key) for key in stored.indexes[self.source]["state"]}
        self._match(model_names)
        if self.wanted.optimizer and engine.optimizer:
            self._check_optimizer()
        if self.wanted.scheduler and engine.optimizer:
            self._check_scheduler()
        if self.wanted.progress:
            self._check_window()
        if not self.same_grid and stored.differs_by_rank("client_state"):
            self.remarks.append("has a client_state for each rank. Under this layout all get rank 0's.")
        for name in self.found.values():
            for field in self._fields(name):
                stored.verify(name, field, engine.grid.data.rank, engine.grid.data.size)

    @torch.no_grad()
    def apply(self) -> None:
        engine = self.engine
        if self.loads_scheduler:
            self._restore_scheduler()
        if self.scalars is not None:
            self._restore_optimizer(self.scalars)
        for tensor, name in self.found.items():
            value = split_of(tensor).cut(self.stored.whole(name, prefer=self.source))
            if slot := slot_of(tensor):
                slot.unit.write(slot, value)
            else:
                tensor.copy_(value)
        engine.forget_gradients()
        if self.wanted.progress:
            self._restore_progress()
        else:
            engine.micro_steps -= engine.micro_steps % engine.gradient_accumulation_steps()
        if self.window:
            restore_gradients(engine, self.stored, self.found, self.window, same_grid=self.same_grid)

    def _match(self, model_names: set[str]) -> None:
        stored, errors = self.stored, []
        for tensor, names in named_tensors(self.engine).items():
            name = next((name for name in names if name in stored.pieces), None)
            shape, slot = split_of(tensor).whole_shape(shape_of(tensor)), slot_of(tensor)
            if name is None:
                if self.wanted.strict:
                    errors.append(f"it lacks {names[0]}")
            elif (saved := list(stored.like(name).shape)) != shape:
                errors.append(f"its {name} has the shape {saved}, and the model's {shape}")
            elif slot and slot.unit.kind.quantization:
                errors.append(f"the model's {name} is quantised, and cannot be changed")
            else:
                self.found[tensor] = name
        unknown = [name for name in stored.pieces if name not in model_names]
        # Even a lenient load must load something.
        if self.wanted.strict or len(unknown) == len(stored.pieces):
            errors += [f"the model lacks {name}" for name in unknown]
        if len(errors) > _MOST_ERRORS:
            errors[_MOST_ERRORS:] = [f"and {len(errors) - _MOST_ERRORS} more"]
        if errors:
            raise ValueError("; ".join(errors))

    def _check_optimizer(self) -> None:
        assert self.engine.optimizer
        saved = self.state["optimizer"], len(self.state["groups"])
        own = type(self.engine.optimizer).__name__, len(self.engine.optimizer.param_groups)
        if saved != own:
            raise ValueError(
                f"it has the optimizer {saved[0]} with {saved[1]} groups, and the engine {own[0]} with "
                f"{own[1]}. Pass load_optimizer_states=False to load the rest"
            )
        ranks, stages = len(self.stored.files), self.state["grid"][0]
        self.scalars = {}
        for rank in [self.source] if self.same_grid else range(0, ranks, ranks // stages):
            self.scalars.update(self.stored.state(rank, "scalars"))

    def _check_scheduler(self) -> None:
        assert self.engine.optimizer
        scheduler = self.engine.lr_scheduler
        if self.state["scheduler"] is None:
            if scheduler is not None:
                self.remarks.append("has no scheduler, so the engine's schedule stays where it is.")
            return
        if scheduler is None:
            self.remarks.append("has a scheduler and the engine has none, so the rate will not move.")
            return
        own = scheduler_kind(scheduler), len(self.engine.optimizer.param_groups)
        saved = self.state.get("scheduler_kind", own[0]), len(self.state["groups"])
        # The state of a warm-up schedule is only a count, which fits any groups.
        if saved[0] != own[0] or (saved[1] != own[1] and not isinstance(scheduler, WarmupSchedule)):
            raise ValueError(
                f"it has the scheduler {saved[0]} for {saved[1]} groups, and the engine {own[0]} for "
                f"{own[1]}. Pass load_lr_scheduler_states=False to load the rest"
            )
        self.loads_scheduler = True

    def _check_window(self) -> None:
        engine, micro_steps = self.engine, self.state["counters"]["micro_steps"]
        if self.scalars is not None and self.state.get("window"):
            window = Window(**self.state["window"])
            self.micro_steps = position_in(window, engine, micro_steps, same_grid=self.same_grid)
            self.window = window if window.has_gradients else None
            return
        done = micro_steps % engine.gradient_accumulation_steps()
        self.micro_steps = micro_steps - done
        if done and self.scalars is not None:
            self.remarks.append("has no gradients, so the accumulation starts again at its last update.")

    def _fields(self, name: str) -> list[str]:
        """Those that are loaded."""
        fields = [WEIGHT]
        if self.scalars is not None:
            fields += self._moments(name)
        if self.window:
            fields += [field for field in self.stored.pieces[name] if field.startswith(GRADIENT)]
        return fields

    def _moments(self, name: str) -> list[str]:
        return [f for f in self.stored.pieces[name] if f != WEIGHT and not f.startswith(GRADIENT)]

    def _scheduled_keys(self) -> tuple[str, ...]:
        scheduler = self.engine.lr_scheduler
        if scheduler is None:
            return ()
        if getattr(scheduler, "cycle_momentum", False):
            return (*_SCHEDULED, "momentum", "betas")
        return _SCHEDULED

    def _restore_scheduler(self) -> None:
        """torch's schedulers leave the rate in the optimizer's groups, and many derive the next from it."""
        engine = self.engine
        assert engine.optimizer
        for group, saved in zip(engine.optimizer.param_groups, self.state["groups"], strict=False):
            group.update({key: saved[key] for key in self._scheduled_keys() if key in saved})
        engine.lr_scheduler.load_state_dict(self.state["scheduler"])

    def _restore_optimizer(self, scalars: dict[str, Any]) -> None:
        engine = self.engine
        assert engine.optimizer
        current, scheduled = engine.optimizer.state_dict(), self._scheduled_keys()
        for index, slot in enumerate(engine.pieces):  # the order in which the optimizer numbers them
            name = self.found.get(slot.param)
            if name is not None and name in scalars:
                current["state"][index] = dict(scalars[name])
                for field in self._moments(name):
                    piece = slot.cut(split_of(slot.param).cut(self.stored.whole(name, field)))
                    current["state"][index][field] = piece.clone()
        for group, saved in zip(current["param_groups"], self.state["groups"], strict=True):
            group.update({key: value for key, value in saved.items() if key not in scheduled})
        engine.optimizer.load_state_dict(current)

    def _restore_progress(self) -> None:
        engine, state = self.engine, self.state
        for name in COUNTERS:
            setattr(engine, name, state["counters"][name])
        engine.micro_steps = self.micro_steps
        if engine.settings.scaling.dynamic and state["loss_scale"]:
            engine.scale = LossScale(*state["loss_scale"])
        if self.same_grid:
            engine.grid.set_random_state(state["random"])
        else:
            # Left alone, the script's seed would repeat the draws of the first steps. This way, ranks
            # that were seeded alike still agree, and the others still differ.
            torch.manual_seed(checksum(torch.cat([torch.get_rng_state(), state["random"][0]])))
