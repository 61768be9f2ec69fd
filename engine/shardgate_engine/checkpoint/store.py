"""A checkpoint on disk. It knows tensors by name, so it can be read under any layout, or with no ranks.

DIR/latest                        the tag of the newest checkpoint
DIR/TAG/manifest.json             written last: a checkpoint exists from the moment that this does
DIR/TAG/shards-ID/N.safetensors   what rank N held. A new ID for each save, so none is overwritten
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..grid import Grid
from ..unit import Split
from .files import TensorFile, atomically, checksum, write_tensors
from .tree import from_json, to_json

FORMAT = 1
MANIFEST = "manifest.json"
SHARDS = "shards-" + "?" * 32
# The fields of a tensor. One that neither is nor starts with these is a key of the optimizer's state.
WEIGHT, GRADIENT = "weight", "accumulated gradient"
PathLike = str | os.PathLike[str]


class CheckpointError(RuntimeError):
    """A checkpoint cannot be written, is damaged, or does not fit the model."""


class Piece(NamedTuple):
    """A run of elements of one flattened tensor, or of one tensor-parallel slice of it."""

    names: Sequence[str]  # several, if it is tied
    field: str
    shape: Sequence[int]
    start: int = 0
    split: Sequence[int] = Split()


@contextmanager
def reported(problem: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (OSError, ValueError, TypeError, LookupError, RuntimeError, MemoryError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{problem}: {detail}.") from None


def together(grid: Grid, problem: str, work: Callable[[], Any]) -> list[Any]:
    """Every rank's result. If one rank fails, all raise, and none is left waiting."""
    try:
        with reported(problem):
            outcome = [work(), None]
    except CheckpointError as error:
        outcome = [None, str(error)]
    results, errors = zip(*grid.world.gather_json(outcome, grid.device), strict=True)
    if any(errors):
        raise CheckpointError("\n".join(dict.fromkeys(filter(None, errors))))
    return list(results)


def folder_of(directory: PathLike, tag: str) -> Path:
    if tag in ("", ".", "..", "latest") or Path(tag).name != tag:
        raise CheckpointError(f"{tag!r} cannot be a checkpoint's tag. Use a plain folder name.")
    return Path(directory, tag)


def latest_tag(directory: PathLike) -> str | None:
    path = Path(directory, "latest")
    with reported(f"{path} cannot be read"):
        if not os.path.lexists(path):
            return None
        if not (tag := path.read_text(encoding="utf-8-sig").strip()):
            raise ValueError("it is empty. Name a checkpoint as tag")
        return tag


def write_shard(path: Path, pieces: Sequence[tuple[Piece, Tensor]], state: dict[str, Any]) -> list[int]:
    """Returns what the manifest records of the file: its size, and its header's checksum."""
    tensors: dict[str, Tensor] = {}

    def store(tensor: Tensor) -> str:
        tensors[key := str(len(tensors))] = tensor
        return key

    index: dict[str, Any] = {"pieces": {}, "gradients": {}}
    for piece, tensor in pieces:
        # Apart, since the first readers of this format take any other piece for the optimizer's.
        index["gradients" if piece.field.startswith(GRADIENT) else "pieces"][store(tensor)] = piece
    index["state"] = {key: to_json(value, store, key) for key, value in state.items()}
    index["checksums"] = {key: checksum(tensor) for key, tensor in tensors.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_tensors(path, tensors, {"index": json.dumps(index)}, tensors.__getitem__)
    return [path.stat().st_size, TensorFile(path).header_checksum]


def commit(shards: Path, files: Sequence[Sequence[int]], *, latest: bool) -> None:
    folder = shards.parent
    with atomically(folder / MANIFEST) as file:
        file.write(json.dumps({"format": FORMAT, "shards": shards.name, "files": files}).encode())
    try:
        if latest:
            with atomically(folder.parent / "latest") as file:
                file.write(folder.name.encode())
    finally:
        for old in folder.glob(SHARDS):
            if old != shards:
                shutil.rmtree(old, ignore_errors=True)


def is_committed(shards: Path) -> bool:
    manifest = shards.with_name(MANIFEST)
    return os.path.lexists(manifest) and shards.name.encode() in manifest.read_bytes()


def discard(shards: Path) -> None:
    shutil.rmtree(shards, ignore_errors=True)
    with suppress(OSError):  # it holds an earlier checkpoint, or another rank was quicker
        shards.parent.rmdir()


class Stored:
    """Opening one checks that every file is there and whole. A tensor is checked whenever it is read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: list[TensorFile] = []
        self.indexes: list[dict[str, Any]] = []
        self.pieces: dict[str, dict[str, list[tuple[int, str, Piece]]]] = {}  # by name, then field
        with reported(f"{folder} is not a whole checkpoint"):
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] != FORMAT:
                raise CheckpointError(f"{folder} has format {manifest['format']!r}. This reads {FORMAT}.")
            self.identity = f"{folder.resolve().name}/{manifest['shards']}"  # of this very save
            for rank, (size, header) in enumerate(manifest["files"]):
                self._open(folder / Path(manifest["shards"]).name / f"{rank}.safetensors", size, header)
            if not self.files:
                raise ValueError("its manifest lists no files")

    def _open(self, path: Path, size: int, header: int) -> None:
        rank = len(self.files)
        if not path.exists():
            raise ValueError(f"rank {rank}'s shard {path} is missing")
        if path.stat().st_size != size:
            raise ValueError(f"rank {rank}'s shard {path} has {path.stat().st_size} bytes, not {size}")
        with reported(f"Rank {rank}'s shard {path} is damaged"):
            self.files.append(file := TensorFile(path))
            if file.header_checksum != header:
                raise ValueError("its header has changed")
        self.indexes.append(index := json.loads(file.header["__metadata__"]["index"]))
        for key, fields in (index["pieces"] | index.get("gradients", {})).items():
            piece = Piece(*fields)
            for name in piece.names:
                self.pieces.setdefault(name, {}).setdefault(piece.field, []).append((rank, key, piece))

    def state(self, rank: int, key: str) -> Any:
        return from_json(self.indexes[rank]["state"][key], lambda name: self._read(rank, name))

    def differs_by_rank(self, key: str) -> bool:
        """Whether the ranks saved different values of this state. Tensors count by their checksums."""
        values = {repr(from_json(index["state"][key], index["checksums"].get)) for index in self.indexes}
        return len(values) > 1

    def verify(self, name: str, field: str, reader: int, readers: int) -> None:
        """Read one reader's share of a tensor's pieces, only to raise if one is damaged."""
        for rank, key, _ in self.pieces[name][field]:
            if (rank + int(key)) % readers == reader:
                self._read(rank, key)

    def like(self, name: str, field: str = WEIGHT) -> Tensor:
        rank, key, piece = self.pieces[name][field][0]
        return self.files[rank].like(key).new_empty(Split(*piece.split).whole_shape(piece.shape))

    def whole(self, name: str, field: str = WEIGHT, prefer: int = 0) -> Tensor:
        """Put a tensor together. Where ranks saved their own versions, as of buffers, `prefer` wins."""
        slices: dict[int, Tensor] = {}
        seen = set()
        for rank, key, piece in sorted(self.pieces[name][field], key=lambda each: each[0] != prefer):
            if (place := (*piece.split, piece.start, self.files[rank].like(key).numel())) in seen:
                continue
            seen.add(place)
            run, split = self._read(rank, key).flatten(), Split(*piece.split)
            if split.rank not in slices:
                slices[split.rank] = run.new_empty(piece.shape)
            slices[split.rank].view(-1)[piece.start : piece.start + len(run)] = run
        return slices[0] if split.size == 1 else torch.cat([slices[i] for i in range(split.size)], split.dim)

    def _read(self, rank: int, key: str) -> Tensor:
        with reported(f"Rank {rank}'s shard {self.files[rank].path} is damaged"):
            tensor = self.files[rank].read(key)
            if checksum(tensor) != self.indexes[rank]["checksums"][key]:
                raise ValueError("a tensor does not match its checksum")
        return tensor
