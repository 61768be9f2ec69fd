"""What of an engine goes into a checkpoint."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Iterator
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

from torch import Tensor

from ..grid import Grid
from ..lockstep import Phase
from ..optimizers import is_elementwise
from ..unit import Slot, slot_of, split_of
from .saved import COUNTERS, Saved, layout_of, named_tensors, scheduler_kind
from .store import (
    WEIGHT,
    CheckpointError,
    PathLike,
    Piece,
    commit,
    discard,
    folder_of,
    is_committed,
    together,
    write_shard,
)
from .window import Window, gradient_pieces, has_gradients

# Keys of a parameter group that describe this process, not the run.
_NOT_RESTORED = ("params", "param_names", "fused", "foreach", "capturable")


def save(engine: Saved, directory: PathLike, tag: str, client_state: Any, *, latest: bool) -> None:
    grid = engine.grid
    if any(unit.kind.quantization for unit in engine.units):
        raise CheckpointError("A quantised model cannot be saved. Keep the weights that it was made from.")
    tags, ids = zip(*grid.world.gather_json([tag, uuid.uuid4().hex], grid.device), strict=True)
    if len(set(tags)) > 1:
        raise CheckpointError(f"The ranks disagree on the checkpoint's tag: {', '.join(tags)}.")
    window = _window(engine)
    shards = folder_of(directory, tag) / f"shards-{ids[0]}"
    path, problem = shards / f"{grid.world.rank}.safetensors", f"{shards.parent} cannot be saved"

    def write() -> list[int]:
        return write_shard(path, list(_pieces(engine, window)), _state(engine, window, client_state))

    def finish() -> None:
        if grid.world.rank == 0:
            if len(list(shards.glob("*.safetensors"))) != len(files):
                raise ValueError(
                    "rank 0 cannot see every rank's shard. Save to a folder that all ranks share"
                )
            commit(shards, files, latest=latest)

    try:
        files = together(grid, problem, write)
        together(grid, problem, finish)
    except CheckpointError:
        _clean_up(grid, problem, shards)
        raise


def _clean_up(grid: Grid, problem: str, shards: Path) -> None:
    """A save can fail after its manifest is in place, and then its shards are the checkpoint."""
    if not any(together(grid, problem, lambda: is_committed(shards))):
        together(grid, problem, lambda: discard(shards))


def _window(engine: Saved) -> Window | None:
    """Collective. None if a pass broke off, as when the save is made while an exception is handled."""
    mine = [engine.lockstep.phase.name, has_gradients(engine)]
    names, holding = zip(*engine.grid.world.gather_json(mine, engine.grid.device), strict=True)
    phases = {Phase[name] for name in names}
    if Phase.IN_BACKWARD in phases:
        warnings.warn(
            "A backward pass broke off, so the checkpoint is of the last update, with no gradients.",
            stacklevel=4,
        )
        return None
    return Window(
        accumulation=engine.gradient_accumulation_steps(),
        loss_scale=engine.scale.value,
        has_gradients=any(holding),
        awaits_step=any(holding) and phases != {Phase.BETWEEN_MICRO_BATCHES},
    )


def _optimizer_state(engine: Saved, slot: Slot, *, elementwise: bool) -> dict[str, Any]:
    """The entries that have a number for each weight, or the others, such as a step count."""
    if engine.optimizer is None or (piece := engine.pieces.get(slot)) is None:
        return {}
    state = engine.optimizer.state.get(piece, {})
    return {key: value for key, value in state.items() if is_elementwise(key, value, piece) == elementwise}


def _pieces(engine: Saved, window: Window | None) -> Iterator[tuple[Piece, Tensor]]:
    grid = engine.grid
    for tensor, names in named_tensors(engine).items():
        slot, split = slot_of(tensor), split_of(tensor)
        if slot is None:
            yield Piece(names, WEIGHT, tensor.shape), tensor
            continue
        owners, master = slot.unit.owners, slot.piece(slot.unit.master)
        if owners.rank == grid.data.rank and split.rank == grid.tensor.rank:  # or another rank has the same
            for field, value in {WEIGHT: master, **_optimizer_state(engine, slot, elementwise=True)}.items():
                yield Piece(names, field, slot.shape, slot.span(owners.rank).start, split), value
        if window:
            yield from gradient_pieces(engine, slot, names)


def _state(engine: Saved, window: Window | None, client_state: Any) -> dict[str, Any]:
    grid, scalars = engine.grid, {}
    for tensor, names in named_tensors(engine).items():
        if (slot := slot_of(tensor)) and slot.unit.kind.trained:
            scalars.update(dict.fromkeys(names, _optimizer_state(engine, slot, elementwise=False)))
    groups = engine.optimizer.param_groups if engine.optimizer else []
    return {
        "grid": layout_of(grid),
        "random": grid.random_state(),
        "counters": {name: getattr(engine, name) for name in COUNTERS},
        "window": asdict(window) if window else None,
        "loss_scale": astuple(engine.scale) if engine.settings.scaling.dynamic else None,
        "optimizer": type(engine.optimizer).__name__ if engine.optimizer else None,
        "scalars": scalars,
        "groups": [{k: v for k, v in group.items() if k not in _NOT_RESTORED} for group in groups],
        "scheduler": None if engine.lr_scheduler is None else engine.lr_scheduler.state_dict(),
        "scheduler_kind": scheduler_kind(engine.lr_scheduler),
        "client_state": client_state,
    }
