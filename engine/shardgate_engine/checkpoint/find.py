"""Which checkpoint a path means. Only a path that holds none may mean a first run."""

from __future__ import annotations

import difflib
import os
from pathlib import Path

from .store import MANIFEST, SHARDS, CheckpointError, PathLike, folder_of, latest_tag, reported

# What DeepSpeed and torch.distributed.checkpoint leave in a checkpoint's folder.
_FOREIGN = ("*_model_states.pt", "*.distcp")
_MOST_NAMED = 8


def find_checkpoint(directory: PathLike, tag: str | None) -> Path | None:
    """Its folder, or None if nothing has been saved there. Raises if there is any doubt."""
    if tag is not None:
        return folder_of(directory, tag)
    folder = Path(directory)
    with reported(f"{folder} cannot be read"):
        if not os.path.lexists(folder):
            _refuse_mistyped_tag(folder)
            return None
        next(folder.iterdir(), None)  # raises for a file or a broken link, where glob would find nothing
        if (latest := latest_tag(folder)) is not None:
            return folder_of(folder, latest)
        if any(folder.glob(SHARDS)):
            return folder
        if folder.match(SHARDS):
            return folder.parent
        return _only_checkpoint_in(folder)


def _only_checkpoint_in(folder: Path) -> Path | None:
    """For a folder without `latest`, such as one whose first save was killed just before it wrote that."""
    inside = _checkpoints(folder, "*")
    if len(inside) == 1:
        return inside[0]
    if inside:
        raise CheckpointError(
            f"{folder} has no file called latest to choose among {_listed(inside, folder)}. Name one as tag."
        )
    if deeper := _checkpoints(folder, "*/*"):
        raise CheckpointError(
            f"{folder} holds checkpoints only in its subfolders: {_listed(deeper, folder)}. "
            "Load one of those, or start the new run in a folder of its own."
        )
    for pattern in _FOREIGN:
        for file in (*folder.glob(pattern), *folder.glob(f"*/{pattern}")):
            raise CheckpointError(f"{file} is of another library's checkpoint, which cannot be read.")
    return None


def _refuse_mistyped_tag(missing: Path) -> None:
    tags = [checkpoint.name for checkpoint in _checkpoints(missing.parent, "*")]
    if similar := difflib.get_close_matches(missing.name, tags, n=1):
        raise CheckpointError(f"{missing} does not exist. Did you mean {missing.with_name(similar[0])}?")


def _checkpoints(folder: Path, pattern: str) -> list[Path]:
    """Shards without a manifest are of a save that was killed. A manifest without shards is not ours."""
    candidates = (manifest.parent for manifest in folder.glob(f"{pattern}/{MANIFEST}"))
    return sorted(candidate for candidate in candidates if any(candidate.glob(SHARDS)))


def _listed(checkpoints: list[Path], folder: Path) -> str:
    names = ", ".join(str(checkpoint.relative_to(folder)) for checkpoint in checkpoints[:_MOST_NAMED])
    if len(checkpoints) > _MOST_NAMED:
        return f"{names} and {len(checkpoints) - _MOST_NAMED} more"
    return names
