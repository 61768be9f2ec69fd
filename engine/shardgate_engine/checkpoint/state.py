"""What of an engine goes into a checkpoint, and how it comes back under another layout."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..config import Config
from ..grid import Grid
from ..lockstep import Lockstep
from ..loss_scale import LossScale
from ..optimizers import is_elementwise
from ..unit import Slot, Unit, shape_of, slot_of, split_of
from .store import (
    WEIGHT,
    CheckpointError,
    PathLike,
    Piece,
    Stored,
    commit,
    folder_of,
    latest_tag,
    together,
    write_shard,
)

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
# Keys of a parameter group that describe this process, not the run.
_NOT_RESTORED = ("params", "param_names", "fused", "foreach", "capturable")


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

    def gradient_accumulation_steps(self) -> int: ...

    def forget_gradients(self) -> None: ...


def save(engine: Saved, directory: PathLike, tag: str, client_state: Any, *, latest: bool) -> None:
    grid = engine.grid
    if any(unit.kind.quantization for unit in engine.units):
        raise CheckpointError("A quantised model cannot be saved. Keep the weights that it was made from.")
    if any(bucket.held or unit.grad is not None for unit, bucket in engine.lockstep.buckets.items()):
        warnings.warn("Saving between updates: the gradients gathered so far are not saved.", stacklevel=3)
    tags, ids = zip(*grid.world.gather_json([tag, uuid.uuid4().hex], grid.device), strict=True)
    if len(set(tags)) > 1:
        raise CheckpointError(f"The ranks disagree on the checkpoint's tag: {', '.join(tags)}.")
    shards = folder_of(directory, tag) / f"shards-{ids[0]}"
    path, problem = shards / f"{grid.world.rank}.safetensors", f"{shards.parent} cannot be saved"

    def write() -> list[int]:
        return write_shard(path, list(_pieces(engine)), _state(engine, client_state))

    def finish() -> None:
        if grid.world.rank == 0:
            if len(list(shards.glob("*.safetensors"))) != len(files):
                raise ValueError(
                    "rank 0 cannot see every rank's shard. Save to a folder that all ranks share"
                )
            commit(shards, files, latest=latest)

    files = together(grid, problem, write)
    together(grid, problem, finish)


def load(
    engine: Saved, directory: PathLike, tag: str | None, *, strict: bool, parts: Mapping[str, bool]
) -> tuple[str | None, Any]:
    grid = engine.grid
    tag = together(grid, f"{directory} cannot be read", lambda: tag or latest_tag(directory))[0]
    if tag is None:
        return None, None
    folder, client_state = folder_of(directory, tag), []
    together(
        grid,
        f"{folder} cannot be loaded",
        lambda: client_state.append(_restore(engine, Stored(folder), strict=strict, **parts)),
    )
    return str(folder), client_state[0]


def _named(engine: Saved) -> dict[Tensor, list[str]]:
    named: dict[Tensor, list[str]] = {}
    for name, tensor in engine.module.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or name.endswith("_extra_state"):
            raise TypeError(f"{name} is neither a parameter nor a buffer. Pass it in client_state")
        named.setdefault(tensor, []).append(name)
    return named


def _optimizer_state(engine: Saved, slot: Slot, *, elementwise: bool) -> dict[str, Any]:
    """The entries that have a number for each weight, or the others, such as a step count."""
    if engine.optimizer is None or (piece := engine.pieces.get(slot)) is None:
        return {}
    state = engine.optimizer.state.get(piece, {})
    return {key: value for key, value in state.items() if is_elementwise(key, value, piece) == elementwise}


def _pieces(engine: Saved) -> Iterator[tuple[Piece, Tensor]]:
    grid = engine.grid
    for tensor, names in _named(engine).items():
        slot, split = slot_of(tensor), split_of(tensor)
        if slot is None:
            yield Piece(names, WEIGHT, tensor.shape), tensor
            continue
        owners, master = slot.unit.owners, slot.piece(slot.unit.master)
        if owners.rank == grid.data.rank and split.rank == grid.tensor.rank:  # or another rank has the same
            for field, value in {WEIGHT: master, **_optimizer_state(engine, slot, elementwise=True)}.items():
                yield Piece(names, field, slot.shape, slot.span(owners.rank).start, split), value


def _state(engine: Saved, client_state: Any) -> dict[str, Any]:
    grid, scalars = engine.grid, {}
    for tensor, names in _named(engine).items():
        if (slot := slot_of(tensor)) and slot.unit.kind.trained:
            scalars.update(dict.fromkeys(names, _optimizer_state(engine, slot, elementwise=False)))
    groups = engine.optimizer.param_groups if engine.optimizer else []
    return {
        "grid": _shape(grid),
        "random": grid.random_state(),
        "counters": {name: getattr(engine, name) for name in _COUNTERS},
        "loss_scale": astuple(engine.scale) if engine.settings.scaling.dynamic else None,
        "optimizer": type(engine.optimizer).__name__ if engine.optimizer else None,
        "scalars": scalars,
        "groups": [{k: v for k, v in group.items() if k not in _NOT_RESTORED} for group in groups],
        "scheduler": None if engine.lr_scheduler is None else engine.lr_scheduler.state_dict(),
        "client_state": client_state,
    }


def _shape(grid: Grid) -> list[Any]:
    return [grid.pipe.size, grid.data.size, grid.tensor.size, grid.device.type]


@torch.no_grad()
def _restore(
    engine: Saved, stored: Stored, *, strict: bool, optimizer: bool, scheduler: bool, progress: bool
) -> Any:
    grid = engine.grid
    same_grid = stored.state(0, "grid") == _shape(grid)
    me = grid.world.rank if same_grid else 0
    found = _match(engine, stored, strict=strict)
    if optimizer and engine.optimizer:
        _restore_optimizer(engine, stored, found, me)
    for tensor, name in found.items():
        value = split_of(tensor).cut(stored.whole(name, prefer=me))
        if slot := slot_of(tensor):
            slot.unit.write(slot, value)
        else:
            tensor.copy_(value)
    engine.forget_gradients()
    if scheduler and engine.lr_scheduler is not None and (state := stored.state(me, "scheduler")) is not None:
        engine.lr_scheduler.load_state_dict(state)
    if progress:
        for name in _COUNTERS:
            setattr(engine, name, stored.state(me, "counters")[name])
        engine.micro_steps -= engine.micro_steps % engine.gradient_accumulation_steps()  # start a new window
        if engine.settings.scaling.dynamic and (scale := stored.state(me, "loss_scale")):
            engine.scale = LossScale(*scale)
        if same_grid:
            grid.set_random_state(stored.state(me, "random"))
    return stored.state(me, "client_state")


def _match(engine: Saved, stored: Stored, *, strict: bool) -> dict[Tensor, str]:
    """The stored name of each of the model's tensors. Raises before anything is changed."""
    found, errors, named = {}, [], _named(engine)
    for tensor, names in named.items():
        name = next((name for name in names if name in stored.pieces), None)
        shape = split_of(tensor).whole_shape(shape_of(tensor))
        if name is None:
            errors += [f"it lacks {names[0]}"] * strict
        elif (saved := list(stored.like(name).shape)) != shape:
            errors.append(f"its {name} has the shape {saved}, and the model's {shape}")
        else:
            found[tensor] = name
    if strict and engine.grid.pipe.size == 1:
        known = {name for names in named.values() for name in names}
        errors += [f"the model lacks {name}" for name in stored.pieces if name not in known]
    if errors:
        raise ValueError("; ".join(errors[:8]) + (f"; and {len(errors) - 8} more" if errors[8:] else ""))
    return found


def _restore_optimizer(engine: Saved, stored: Stored, found: Mapping[Tensor, str], me: int) -> None:
    assert engine.optimizer
    current, groups = engine.optimizer.state_dict(), stored.state(me, "groups")
    kind = type(engine.optimizer).__name__
    if (saved := (stored.state(me, "optimizer"), len(groups))) != (kind, len(current["param_groups"])):
        raise ValueError(
            f"it has the optimizer {saved[0]} with {saved[1]} groups, and the engine {kind} with "
            f"{len(current['param_groups'])}. Pass load_optimizer_states=False to load the rest"
        )
    scalars: dict[str, Any] = {}
    for rank in range(0, len(stored.files), len(stored.files) // stored.state(0, "grid")[0]):  # one a stage
        scalars.update(stored.state(rank, "scalars"))
    for index, slot in enumerate(engine.pieces):  # the order in which the optimizer numbers them
        if (name := found.get(slot.param)) in scalars and name:
            fields = [field for field in stored.pieces[name] if field != WEIGHT]
            pieces = {f: slot.cut(split_of(slot.param).cut(stored.whole(name, f))).clone() for f in fields}
            current["state"][index] = {**scalars[name], **pieces}
    for group, settings in zip(current["param_groups"], groups, strict=True):
        group.update(settings)
    engine.optimizer.load_state_dict(current)
