"""What moved between two locks, and which of that can change training. Nothing is installed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from shardgate_compat.protocol.imports import footprint
from shardgate_matrix.cells.companions import providers, requirements_of
from shardgate_matrix.cells.environments import local_environment
from shardgate_matrix.cells.locks import Lock, Locked, is_for_gpus
from shardgate_matrix.cells.sources import TORCH_FAMILY
from shardgate_matrix.check.needs import FRAMEWORKS
from shardgate_matrix.check.request import Request
from shardgate_matrix.check.run import needs_for

#: The libraries rest on these, even where neither the lock file nor this environment says so.
_UNDERNEATH = ("numpy", "tokenizers", "safetensors", "huggingface-hub")
#: The frameworks load these by themselves, when they are installed or an argument asks.
_PLUGINS = ("bitsandbytes", "kernels", "liger-kernel", "pyarrow", "sentencepiece", "timm", "torchao")


@dataclass(frozen=True)
class Move:
    name: str
    #: None where the lock file does not have it.
    before: Locked | None
    after: Locked | None

    @property
    def versions(self) -> tuple[str, str]:
        return self.before.version if self.before else "none", self.after.version if self.after else "none"

    @property
    def is_for_gpus(self) -> bool:
        """Whether a CPU would run the same code on both sides, as it does for another CUDA build of torch."""
        is_same = bool(self.before and self.after and self.before.want == self.after.want)
        return is_for_gpus(self.name) or (is_same and self.is_other_version)

    @property
    def is_other_version(self) -> bool:
        if self.before is None or self.after is None:
            return True
        # The two sides keep one archive in two folders, and its version holds its digest.
        if self.before.want.kind == "local":
            return self.before.version != self.after.version
        return (self.before.version, self.before.want) != (self.after.version, self.after.want)

    @property
    def other_index(self) -> str:
        """Where it comes from now, if that changed. We install from the user's own indexes on both sides."""
        if self.before is None or self.after is None or self.before.index == self.after.index:
            return ""
        # Each CUDA build of torch has an index of its own.
        is_other_build = self.name in TORCH_FAMILY and self.is_other_version
        if is_other_build or self.after.want.kind != "exact" or self.before.want.kind != "exact":
            return ""
        return self.after.index or "the default index"


def moves_between(before: Lock, after: Lock) -> list[Move]:
    """The libraries that are most likely to change training come first."""
    names = sorted({*before.packages, *after.packages}, key=lambda n: (n not in FRAMEWORKS, n == "torch", n))
    moves = (Move(name, before.packages.get(name), after.packages.get(name)) for name in names)
    return [move for move in moves if move.is_other_version or move.other_index]


def moved_elsewhere(before: Lock, after: Lock) -> set[str]:
    """The training libraries that moved for another platform or Python."""
    old, new = (
        {(entry.want.name, entry.version) for entry in (*lock.packages.values(), *lock.elsewhere)}
        for lock in (before, after)
    )
    others = {entry.want.name for entry in (*before.elsewhere, *after.elsewhere)}
    return {name for name, _ in old ^ new} & others & {*FRAMEWORKS, *_UNDERNEATH}


def used_by(request: Request, *locks: Lock) -> set[str]:
    """The packages that the request needs or imports, and all that they are known to require."""
    installed = local_environment().packages
    entries = [(name, entry) for lock in locks for name, entry in lock.packages.items()]
    locked = {name for name, _ in entries}
    used = {*needs_for(request), *_UNDERNEATH, *filter(is_for_gpus, locked)}
    if request.modules and not footprint(request.options.command, ".").complete:
        return used | locked
    for module in request.modules:
        # Any package might be the one that holds a module which we cannot place.
        found = providers([module], installed) or {canonicalize_name(module)} & {*locked, *FRAMEWORKS}
        used |= {*(found or locked), *FRAMEWORKS, *_PLUGINS}

    def requirements(name: str) -> Iterator[str]:
        for other, entry in entries:
            if other == name:
                yield from entry.requires
            elif name in entry.required_by:
                yield other
        if name in installed:
            yield from (requirement.name for requirement in requirements_of(installed[name]))

    # What a library that is neither needed nor locked requires is no concern.
    fresh = used & {*locked, *needs_for(request)}
    while fresh := {other for name in fresh for other in requirements(name)} - used:
        used |= fresh
    return used
