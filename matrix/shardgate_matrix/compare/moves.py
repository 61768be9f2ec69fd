"""What moved in a lock file since a git ref, and which of that can change training. Nothing is installed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.imports import footprint
from shardgate_matrix.cells.companions import providers, requirements_of
from shardgate_matrix.cells.environments import local_environment
from shardgate_matrix.cells.locks import MAX_BYTES, Lock, Locked, is_for_gpus, read_lock
from shardgate_matrix.check.needs import FRAMEWORKS
from shardgate_matrix.check.request import Request
from shardgate_matrix.check.run import needs_for
from shardgate_matrix.common.files import decoded, require_at_most
from shardgate_matrix.common.git import GitFailed, ask, content_at
from shardgate_matrix.common.wording import shortened

__all__ = ["Move", "commit_of", "lock_at", "lock_files", "moves_between", "used_by"]

_LOCK_FILES = ("uv.lock", "pylock*.toml", "poetry.lock", "requirements*.txt", "requirements/*.txt")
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
        return is_for_gpus(self.name) or bool(
            self.before and self.after and self.before.want == self.after.want
        )


def lock_files() -> list[Path]:
    """Those of the working directory."""
    if found := [file for pattern in _LOCK_FILES for file in sorted(Path().glob(pattern))]:
        return found
    raise BadInput(f"--base: {Path.cwd()} has no {', '.join(_LOCK_FILES)}. Name the lock file with --lock.")


def commit_of(ref: str) -> str:
    try:
        found = ask(
            Path(), "rev-parse", "--quiet", "--verify", "--end-of-options", f"{ref}^{{commit}}", none=1
        )
    except GitFailed as error:
        raise BadInput(f"--base: {error}") from None
    if not found:
        raise BadInput(
            f"--base: git knows no commit {shortened(ref)!r}. A shallow clone must fetch it first."
        )
    return found[0]


def lock_at(commit: str, path: Path, python: str) -> Lock:
    """Empty if there was no such file."""

    def text_of(file: Path) -> str:
        content = content_at(commit, Path(os.path.realpath(file)))
        require_at_most(MAX_BYTES, len(content or b""), file)
        return decoded(content or b"", file)

    try:
        is_new = content_at(commit, Path(os.path.realpath(path))) is None
        return Lock(path) if is_new else read_lock(path, python, text_of)
    except BadInput as error:
        raise BadInput(f"--base: in commit {commit[:12]}, {error}") from None


def moves_between(before: Lock, after: Lock) -> list[Move]:
    """The libraries that are most likely to change training come first."""
    names = sorted({*before.packages, *after.packages}, key=lambda n: (n not in FRAMEWORKS, n == "torch", n))
    moves = (Move(name, before.packages.get(name), after.packages.get(name)) for name in names)
    return [
        move
        for move in moves
        if not (move.before and move.after)
        or (move.before.version, move.before.want) != (move.after.version, move.after.want)
    ]


def used_by(request: Request, *locks: Lock) -> set[str]:
    """The packages that the request needs or imports, and all that they are known to require."""
    installed = local_environment().packages
    entries = [(name, each) for lock in locks for name, each in lock.packages.items()]
    locked = {name for name, _ in entries}
    used = {*needs_for(request), *_UNDERNEATH, *filter(is_for_gpus, locked)}
    if request.modules and not footprint(request.options.command, ".").complete:
        return used | locked
    for module in request.modules:
        # Any package might be the one that holds a module which we cannot place.
        found = providers([module], installed) or {canonicalize_name(module)} & {*locked, *FRAMEWORKS}
        used |= {*(found or locked), *FRAMEWORKS, *_PLUGINS}

    def requirements(name: str) -> Iterator[str]:
        for other, each in entries:
            yield from each.requires if other == name else [other] * (name in each.required_by)
        if name in installed:
            yield from (each.name for each in requirements_of(installed[name]))

    # What a library that is neither needed nor locked requires is no concern.
    fresh = used & {*locked, *needs_for(request)}
    while fresh := {other for name in fresh for other in requirements(name)} - used:
        used |= fresh
    return used
