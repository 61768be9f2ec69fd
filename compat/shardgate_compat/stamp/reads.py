"""Logs what Python code reads, lists and looks for, in this process and in all that are forked from it.

It cannot see native code or other programs. Where the kernel does not report those, a run that could have
used them rests on the whole project.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from os import fstat, getcwd, write  # A suite may put mocks into `os`, which must not see our calls.
from pathlib import Path
from types import FrameType
from typing import Any

LOG_NAME = "reads.log"

#: Modules that open, list or look at a path for their caller.
_GO_BETWEENS = (
    f"{__name__}.",
    "genericpath.",
    "glob.",
    "os.",
    "pathlib.",
    "posixpath.",
    "shutil.",
    "tempfile.",
    "shardgate_compat.command.guard.files.",
    "shardgate_compat.command.guard.replacing.",
    "shardgate_compat.patches.",
)
#: Modules that go through whole folders in search of code. A new file there matters only if it is code.
_SEARCHERS = (
    "_pytest.",
    "coverage.",
    "importlib._bootstrap_external.",
    "importlib.metadata.",
    "importlib_metadata.",
    "pkg_resources.",
)
#: Ours, which go through the project for ends of their own.
_SILENT = tuple(
    f"shardgate_compat.{name}." for name in ("command", "protocol", "ranks", "run", "stamp", "worker")
)


def start_log(file: Path) -> None:
    """It lasts as long as the process, since an audit hook cannot be removed."""
    log = _Log(file)
    sys.addaudithook(log.audit)
    sys.meta_path.insert(0, log)
    # These raise no audit event, and `os.path.exists` and all of its like go through them.
    abilities = os.supports_dir_fd, os.supports_effective_ids, os.supports_fd, os.supports_follow_symlinks
    for original in (os.stat, os.lstat, os.access):
        logged = functools.update_wrapper(functools.partial(log.look, original), original)
        setattr(os, original.__name__, logged)
        for functions in abilities:
            if original in functions:
                functions.add(logged)


def records_in(files: Iterable[Path]) -> dict[str, set[str]]:
    """The paths that were "read", "listed", "searched" for code or on "sys.path", and each "module"."""
    records: dict[str, set[str]] = {
        word: set() for word in ("read", "listed", "searched", "sys.path", "module")
    }
    for file in files:
        for record in os.fsdecode(file.read_bytes()).split("\0")[:-1]:
            word, _, text = record.partition(" ")
            records[word].add(text)
    return records


class _Log:
    def __init__(self, file: Path) -> None:
        self._descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._status = os.fstat(self._descriptor)
        self._written: set[str] = set()
        for name in list(sys.modules):
            self._write("module", name.partition(".")[0])

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if not flags & (os.O_WRONLY | os.O_TRUNC):
                self._used(path, "read", by_searcher="read")
        elif event in ("os.listdir", "os.scandir"):
            self._used(arguments[0] or ".", "listed", by_searcher="searched")
        elif event == "exec":  # With bytecode at hand, a module's source is never opened.
            if "/" in (source := getattr(arguments[0], "co_filename", "")):
                self._path("read", source)
        elif event == "import":  # Only that of a compiled module names a file.
            self._path("read", arguments[1])
        elif event == "sqlite3.connect":
            self._path("read", arguments[0])

    def look(self, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        if arguments and options.get("dir_fd") is None:
            self._used(arguments[0], "read", by_searcher="")
        return original(*arguments, **options)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """Notes the search, and leaves it to the finders that follow."""
        last = name.rpartition(".")[2]
        if path is None:
            self._write("module", name)
            for folder in sys.path:
                self._path("sys.path", folder or ".")
        for folder in path or ():
            self._path("read", f"{folder}/{last}.py")
            self._path("read", f"{folder}/{last}/__init__.py")

    def _used(self, path: object, word: str, by_searcher: str) -> None:
        caller = _caller()
        if caller.startswith(_SEARCHERS):
            word = by_searcher
        if word and not caller.startswith(_SILENT):
            self._path(word, path)

    def _path(self, word: str, path: object) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        with contextlib.suppress(OSError, TypeError):  # The call itself will say what is wrong.
            text = os.fsdecode(path)
            if "/site-packages" not in text:
                self._write(word, text if text.startswith("/") else f"{getcwd()}/{text}")  # noqa: PTH109

    def _write(self, word: str, text: str) -> None:
        record = f"{word} {text}\0"
        if record in self._written or "\0" in text:
            return
        self._written.add(record)
        # A program that closes every descriptor may have opened a file of its own under this number.
        with contextlib.suppress(OSError, UnicodeError):
            if os.path.samestat(fstat(self._descriptor), self._status):
                write(self._descriptor, os.fsencode(record))


def _caller() -> str:
    """The name of the module that asked, with a dot after it."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not (module := f"{frame.f_globals.get('__name__')}.").startswith(_GO_BETWEENS):
            return module
        frame = frame.f_back
    return ""
