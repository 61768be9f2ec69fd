"""A writable view of the file system, made of symbolic links.

The user's ``/a/b`` is ``MIRROR/a/b``. What has not been written is a placeholder: a link to the real
file or folder. Before a write, each placeholder on the way becomes a folder of placeholders, and a file
that is changed in place becomes a copy. Deleting or renaming touches only the placeholder.

This module calls `posix`, because the functions of `os` are redirected through it.
"""

from __future__ import annotations

import enum
import fcntl
import json
import os
import posix
import shutil
import stat
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from io import FileIO
from itertools import islice
from pathlib import Path

#: Starts a placeholder's target. It tells ours from the user's own links, even after a rename.
MARK = "/./././"
#: The modification times of the files that the mirror began with.
_START = ".shardgate-start"
#: Gets the mode or time stamp that is meant for a large file, which is not worth a copy.
_DECOY = ".shardgate-decoy"
_MAX_LINKS = 40
_PREPARED_ENTRIES = 3000
_SMALL_FILE = 1 << 20


class Use(enum.Enum):
    """What is about to be done with a path."""

    READ = enum.auto()
    INSPECT = enum.auto()  # Read, without following a last link.
    CREATE = enum.auto()  # Fails if it exists.
    MOVE = enum.auto()  # Delete, rename, or rename onto.
    OVERWRITE = enum.auto()
    EDIT = enum.auto()
    LABEL = enum.auto()  # Set its mode, owner or times.


def use_of_flags(flags: int) -> Use:
    """For the flags of the system call ``open``."""
    if flags & os.O_EXCL:
        return Use.CREATE
    if flags & os.O_TRUNC:
        return Use.OVERWRITE
    if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        return Use.EDIT
    return Use.INSPECT if flags & os.O_NOFOLLOW else Use.READ


@dataclass(frozen=True)
class View:
    root: str
    #: Folders that are written as they are.
    writable: tuple[str, ...] = ()
    _thread: threading.local = field(default_factory=threading.local, repr=False, compare=False)

    def locate(self, path: str, use: Use) -> str:
        """Where `path` really is. Unless it is only read, that is a place that may be changed."""
        if not path.startswith("/"):
            path = f"{posix.getcwd()}/{path}"
        reading = use in (Use.READ, Use.INSPECT)
        if reading and self._in_untouched_library(path):
            return path
        with self._locked(fcntl.LOCK_SH if reading else fcntl.LOCK_EX):
            if use is Use.CREATE and _mode(found := self._walk(path, Use.INSPECT)):
                return found
            return self._walk(path, use)

    def _in_untouched_library(self, path: str) -> bool:
        """A short cut: importing transformers looks at 40,000 installed files."""
        head, folder, rest = path.partition("/site-packages/")
        if not folder or ".." in rest:
            return False
        try:
            return os.path.samestat(posix.stat(head + folder), posix.stat(self.root + head + folder))
        except OSError:
            return False

    def hide(self, path: str) -> None:
        """Remove what stands for the user's files from a folder. Every rank may call it, at any time."""
        with self._locked(fcntl.LOCK_EX):
            folder = self.locate(path, Use.EDIT)
            if folder.startswith(f"{self.root}/") and stat.S_ISDIR(_mode(folder)):
                self._hide(folder)

    def _hide(self, folder: str) -> None:
        for entry in list(posix.scandir(folder)):
            real = entry.path.removeprefix(self.root)
            if entry.is_dir(follow_symlinks=False):
                had_entries = bool(posix.listdir(entry.path))
                self._hide(entry.path)
                if _mode(real) and not posix.listdir(entry.path) and (had_entries or not posix.listdir(real)):
                    posix.rmdir(entry.path)
            elif _mode(real) and (entry.is_symlink() or entry.stat().st_mtime == posix.lstat(real).st_mtime):
                posix.unlink(entry.path)

    def _walk(self, path: str, use: Use) -> str:
        """Resolve `path` as the kernel would, one name at a time, so that no link leads out of the view."""
        todo, links = self._names(path), 0
        trail = [("", self.root)]  # Each folder on the way: as the user knows it, and where it is.
        while todo:
            name = todo.popleft()
            if name == "..":
                trail = trail[:-1] or trail
                continue
            known, place = f"{trail[-1][0]}/{name}", f"{trail[-1][1]}/{name}"
            if known == "/proc" or known in ("/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr"):
                return "/".join([known, *todo])  # Only the kernel can follow these links.
            if known in self.writable:
                place = known
            elif known == self.root:
                known, place = trail[0]
            elif not _mode(place) and _mode(known) and not posix.access(f"{trail[-1][0]}/", os.R_OK):
                with suppress(OSError):  # Its folder can be entered but not listed, as /home often is.
                    self._stand_for(known, place)
            target = _target(place)
            if target.startswith(MARK):
                real = target.removeprefix(MARK)
                place = real if use in (Use.READ, Use.INSPECT) else self._own(place, real, use, bool(todo))
            elif target and (todo or use not in (Use.INSPECT, Use.CREATE, Use.MOVE)):
                if (links := links + 1) > _MAX_LINKS:
                    return place  # A loop, which the caller's own system call reports.
                trail = trail[:1] if target.startswith("/") else trail
                todo.extendleft(reversed(self._names(target)))
                continue
            trail.append((known, place))
        return trail[-1][1]

    def _names(self, path: str) -> deque[str]:
        path = f"{path}/".removeprefix(f"{self.root}/")
        return deque(name for name in path.split("/") if name not in ("", "."))

    def _own(self, place: str, real: str, use: Use, on_the_way: bool) -> str:
        """Turn the placeholder at `place` into something that can be changed."""
        mode, draft = _mode(real), f"{place.rpartition('/')[0]}/.shardgate-draft"
        if stat.S_ISDIR(mode):
            posix.mkdir(draft)
            self.fill(draft, real)
            posix.unlink(place)
        elif on_the_way or use is Use.MOVE or not stat.S_ISREG(mode):
            return place
        else:
            before = posix.stat(real)
            if use is Use.LABEL and before.st_size > _SMALL_FILE:
                return f"{self.root}/{_DECOY}"
            with FileIO(draft, "w") as copy:
                if use is not Use.OVERWRITE:
                    with FileIO(real) as original:
                        shutil.copyfileobj(original, copy)
            posix.chmod(draft, stat.S_IMODE(mode) | stat.S_IWUSR)
            posix.utime(draft, ns=(before.st_atime_ns, before.st_mtime_ns))
        posix.rename(draft, place)
        return place

    def fill(self, folder: str, real: str) -> None:
        with suppress(PermissionError):
            for name in posix.listdir(MARK + real):
                self._stand_for(f"{real}/{name}", f"{folder}/{name}")

    def _stand_for(self, real: str, place: str) -> None:
        link = _target(real)  # The user's own links stay links, within the view.
        target = self.root + link if link.startswith("/") else link
        posix.symlink(target or MARK + real, place)

    @contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        """Ranks share the mirror. A finalizer or signal handler may come back in while it is held."""
        if getattr(self._thread, "holds", False):
            yield
            return
        handle = posix.open(self.root, os.O_RDONLY)
        try:
            self._thread.holds = True
            fcntl.flock(handle, kind)
            yield
        finally:
            fcntl.flock(handle, fcntl.LOCK_UN)  # Closing would not release it if a thread has forked.
            posix.close(handle)
            self._thread.holds = False


def _mode(path: str) -> int:
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


def _target(path: str) -> str:
    try:
        return posix.readlink(path)
    except OSError:
        return ""


def make_mirror(mirror: Path, directory: Path, *, base: Path | None = None) -> Path:
    """Make the view in `mirror`, as a copy of `base` if given, and return `directory`'s place in it."""
    view = View(str(mirror.resolve()))
    mirror.mkdir(parents=True, exist_ok=True)
    if base is None:
        view.fill(view.root, "")
    else:
        _copy(str(base.resolve()), view.root)
    start = view.locate(str(directory.absolute()), Use.EDIT)
    _prepare(view, start)
    (mirror / _DECOY).touch()
    (mirror / _START).write_text(json.dumps(_times(mirror)))
    return Path(start)


def lay_over(mirror: Path, overlay: Path, absent: Iterable[str]) -> None:
    """Give the view the files below `overlay`, whose paths there are absolute ones, and take others away."""
    view = View(str(mirror))
    files = [entry.path for entry in _entries(str(overlay)) if not entry.is_dir(follow_symlinks=False)]
    for path in (*absent, *(shown(overlay, file) for file in files)):
        place = Path(view.locate(path, Use.MOVE))
        if place.parent.resolve().is_relative_to(mirror):  # No kernel guards this process.
            place.unlink(missing_ok=True)
            if path not in absent:
                place.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(f"{overlay}{path}", place, follow_symlinks=False)
    (mirror / _START).write_text(json.dumps(_times(mirror)))


def keep_downloads(earlier: Path, mirror: Path) -> None:
    """Give `mirror` what an earlier run fetched from the Hub and what `datasets` built from its files."""
    view = View(str(mirror))
    for folder in _downloads(str(earlier)):
        place = view.locate(shown(earlier, folder), Use.EDIT)
        if Path(place).resolve().is_relative_to(mirror):  # No kernel guards this process.
            shutil.rmtree(place, ignore_errors=True)
            shutil.copytree(folder, place, symlinks=True, copy_function=os.link)


def _downloads(folder: str) -> Iterator[str]:
    for entry in list(posix.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            yield from [entry.path] if _is_download(entry.path) else _downloads(entry.path)


def _is_download(folder: str) -> bool:
    """A data set that a script saves has a state.json as well."""
    is_built = _mode(f"{folder}/dataset_info.json") and not _mode(f"{folder}/state.json")
    return bool(is_built or (_mode(f"{folder}/blobs") and _mode(f"{folder}/snapshots")))


def _copy(base: str, root: str) -> None:
    downloads = tuple(f"{folder}/" for folder in _downloads(base))
    for entry in _entries(base):
        place = root + entry.path.removeprefix(base)
        if entry.is_symlink():
            target = posix.readlink(entry)
            inside = target.startswith(f"{base}/")
            posix.symlink(root + target.removeprefix(base) if inside else target, place)
        elif entry.is_dir():
            posix.mkdir(place)
        elif entry.path.startswith(downloads):
            posix.link(entry, place)
        elif entry.is_file() and entry.name != _DECOY:
            shutil.copy2(entry, place)


def _prepare(view: View, start: str) -> None:
    """Make real folders near the working directory, for programs that do not follow links, as ``find``."""
    folders, entries_left, seen = deque([start]), _PREPARED_ENTRIES, {start, view.root}
    while folders:
        for entry in list(os.scandir(folders.popleft())):
            with suppress(OSError):
                if entry.is_dir() and entry.name != ".git" and not Path(entry, "pyvenv.cfg").exists():
                    with os.scandir(entry) as inside:
                        count = len(list(islice(inside, entries_left + 1)))
                    if count <= entries_left and (place := view.locate(entry.path, Use.EDIT)) not in seen:
                        entries_left -= count
                        seen.add(place)
                        folders.append(place)


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in list(posix.scandir(folder)):
        yield entry
        if entry.is_dir(follow_symlinks=False):
            yield from _entries(entry.path)


def _times(mirror: Path) -> dict[str, int]:
    downloads = tuple(f"{folder}/" for folder in _downloads(str(mirror)))
    times = {}
    for entry in _entries(str(mirror)):
        is_ignored = entry.name in (_START, _DECOY) or entry.name.endswith(".lock")
        if entry.is_file(follow_symlinks=False) and not is_ignored and not entry.path.startswith(downloads):
            times[shown(mirror, entry.path)] = entry.stat().st_mtime_ns
    return times


def written(mirror: Path) -> list[Path]:
    """The files that the job has made, downloads and locks aside, as paths inside the mirror."""
    before = json.loads((mirror / _START).read_text())
    return sorted(mirror / name[1:] for name, time in _times(mirror).items() if before.get(name) != time)


def shown(mirror: Path | str, path: Path | str) -> str:
    """The path as the user knows it."""
    return str(path).removeprefix(str(mirror)) if str(path).startswith(f"{mirror}/") else str(path)
