"""What a run rested on, so that any checkout can tell whether its result still holds. Imports no torch.

- `reads` logs the paths that a run reads, lists or looks for, and `inputs` picks those that are the user's.
- `snapshot` turns those paths into `Files`, the state of each, and `tree` later says which have changed.
- `installed` does the same for the folders of installed packages.

A `Stamp` holds all that, with the time, the versions and the GPUs. Every kind of evidence has one.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, Literal, get_args

from shardgate_compat.protocol import from_data

__all__ = ["XML_COMMENT", "Files", "Kind", "PathState", "Stamp", "stamp_from", "time_now"]

#: Starts the comment of a JUnit report that holds its stamp.
XML_COMMENT = "shardgate stamp "

#: What was asked of a path: its content, a folder's names, the modules that can be imported from a folder,
#: or the many files that a pattern such as ``data/*.png`` stands for.
Kind = Literal["file", "listing", "modules", "pattern"]


@dataclass(frozen=True, kw_only=True)
class PathState:
    kind: Kind
    #: Relative to the project, unless it lies outside the repository.
    path: str
    #: The same in every checkout. Empty if nothing is there.
    content: str
    #: What else must stay the same in the checkout that the run was in, such as a large file's ctime.
    detail: str = ""
    #: Whether it belongs to one machine: git ignores it, or it lies outside the repository.
    is_local: bool = False


@dataclass(frozen=True)
class Files:
    seen: tuple[PathState, ...] = ()
    #: The top-level modules that the run looked for, found or not.
    modules: tuple[str, ...] = ()
    #: The content of all of the project's files, if the run could have read some without being seen.
    project: dict[str, str] | None = None


@dataclass(frozen=True, kw_only=True)
class Stamp:
    #: When the run ended, in UTC.
    time: str
    python: str
    #: All that was installed.
    versions: dict[str, str]
    #: Those that the run could use.
    gpus: tuple[str, ...]
    #: Empty outside git. `dirty` says that tracked files differed from it.
    commit: str
    dirty: bool
    #: Tells the checkout that the run was in from every other, on any machine.
    checkout: str = ""
    #: A digest for each folder of installed packages, which means something only in that checkout.
    installed: dict[str, str] = field(default_factory=dict)
    files: Files = Files()


def time_now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def stamp_from(data: Any) -> Stamp:
    """From a file with no checksum. Raises `ValueError` if it is damaged."""
    try:
        stamp = from_data(Stamp, data)
        files = stamp.files
        texts = [stamp.python, stamp.commit, stamp.checkout, *stamp.gpus, *files.modules]
        texts += (text for state in files.seen for text in (state.path, state.content, state.detail))
        for table in (stamp.versions, stamp.installed, {} if files.project is None else files.project):
            texts += table.values()
        is_typed = all(isinstance(text, str) for text in texts)
        is_known = all(state.kind in get_args(Kind) for state in files.seen)
        if is_typed and is_known and datetime.fromisoformat(stamp.time).tzinfo:
            return stamp
    except (AttributeError, TypeError):
        pass
    raise ValueError("the stamp is damaged")
