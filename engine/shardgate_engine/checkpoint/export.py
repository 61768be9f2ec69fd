"""A model's weights as one file."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import nn

from ..grid import Grid
from ..unit import split_of, value_of
from .files import atomically, write_tensors
from .find import find_checkpoint
from .store import CheckpointError, PathLike, Stored, reported, together


def export_safetensors(directory: PathLike, output: PathLike, tag: str | None = None) -> None:
    """Write the model's `state_dict`, from the master weights, as one file. It needs no ranks or model."""
    folder = find_checkpoint(directory, tag or None)
    if folder is None:
        raise CheckpointError(f"{directory} holds no checkpoint.")
    stored = Stored(folder)
    like = {name: stored.like(name) for name in stored.pieces}
    with reported(f"{output} cannot be written"):
        write_tensors(Path(output), like, {"format": "pt"}, stored.whole)


def save_running_weights(module: nn.Module, grid: Grid, path: Path) -> None:
    """Collective. Rank 0 holds the whole model on the host while it writes."""
    if grid.pipe.size > 1:
        raise CheckpointError(
            "No rank has a pipeline's whole model. Use save_checkpoint and export_safetensors."
        )
    weights = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        value, split = value_of(tensor), split_of(tensor)
        if split.size > 1:
            value = torch.cat(grid.tensor.stack(value).unbind(), split.dim)
        if grid.world.rank == 0:
            weights[name] = value.to("cpu", copy=True)

    def write() -> None:
        if grid.world.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".safetensors":
                write_tensors(path, weights, {"format": "pt"}, weights.__getitem__)
            else:
                with atomically(path) as file:
                    torch.save(weights, file)

    together(grid, f"{path} cannot be written", write)
