"""Sends the paths that Python's file functions and the common native libraries are given to the mirror."""

from __future__ import annotations

import builtins
import io
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from stat import S_IFDIR, S_IFLNK, S_IFMT, S_IFREG
from typing import Any

from shardgate_compat.command.guard.mirror import Use, View, use_of_flags
from shardgate_compat.command.guard.replacing import Replacements
from shardgate_compat.patches import around, when_imported


@dataclass(frozen=True)
class _Argument:
    """A function's argument that is a path."""

    position: int
    name: str
    #: Or the function that tells it from the call's arguments.
    use: Use | Callable[..., Use]
    #: The keyword of the open folder that the path is relative to.
    folder: str = "dir_fd"


def _by_mode(file: Any = None, mode: str = "r", *_: Any, **__: Any) -> Use:
    uses = {"x": Use.CREATE, "w": Use.OVERWRITE, "a": Use.EDIT, "+": Use.EDIT}
    return next((use for letter, use in uses.items() if letter in mode), Use.READ)


def _by_hdf5_mode(_file: Any, name: Any = None, mode: str = "r", *_: Any, **__: Any) -> Use:
    return _by_mode(name, mode.replace("w-", "x"))


def _by_flags(path: Any, flags: int, *_: Any, **__: Any) -> Use:
    return use_of_flags(flags)


def _source_and_target(source: Use, target: Use) -> list[_Argument]:
    return [_Argument(0, "src", source, "src_dir_fd"), _Argument(1, "dst", target, "dst_dir_fd")]


_OS = {
    "stat access listdir statvfs getxattr listxattr": [_Argument(0, "path", Use.READ)],
    "lstat readlink": [_Argument(0, "path", Use.INSPECT)],
    "mkdir mkfifo mknod": [_Argument(0, "path", Use.CREATE)],
    "remove unlink rmdir": [_Argument(0, "path", Use.MOVE)],
    "truncate chdir": [_Argument(0, "path", Use.EDIT)],
    "chmod lchmod chown lchown chflags utime setxattr removexattr": [_Argument(0, "path", Use.LABEL)],
    "rename replace": _source_and_target(Use.MOVE, Use.MOVE),
    "link": _source_and_target(Use.EDIT, Use.CREATE),
    "symlink": [_Argument(1, "dst", Use.CREATE)],
}

#: Functions that open a file without Python's help: module, function or Class.method, and the path.
_NATIVE = [
    ("torch.serialization", "_open_zipfile_writer_file.__init__", _Argument(1, "name", Use.OVERWRITE)),
    ("torch._C", "PyTorchFileReader.__init__", _Argument(1, "", Use.READ)),
    ("torch.storage", "UntypedStorage.from_file", _Argument(0, "filename", Use.READ)),
    ("torch.jit._script", "RecursiveScriptModule.save", _Argument(1, "f", Use.OVERWRITE)),
    ("torch.jit", "load", _Argument(0, "f", Use.READ)),
    ("torch.profiler.profiler", "_KinetoProfile.export_chrome_trace", _Argument(1, "path", Use.OVERWRITE)),
    ("safetensors", "safe_open", _Argument(0, "filename", Use.READ)),
    ("safetensors", "serialize_file", _Argument(1, "filename", Use.OVERWRITE)),
    ("tokenizers", "Tokenizer.save", _Argument(1, "path", Use.OVERWRITE)),
    ("tokenizers", "Tokenizer.from_file", _Argument(0, "path", Use.READ)),
    ("sentencepiece", "SentencePieceProcessor.LoadFromFile", _Argument(1, "arg", Use.READ)),
    ("pyarrow", "memory_map", _Argument(0, "path", _by_mode)),
    ("pyarrow", "input_stream", _Argument(0, "source", Use.READ)),
    ("pyarrow", "output_stream", _Argument(0, "source", Use.OVERWRITE)),
    ("pyarrow.parquet", "ParquetWriter.__init__", _Argument(1, "where", Use.OVERWRITE)),
    ("pyarrow.parquet", "ParquetFile.__init__", _Argument(1, "source", Use.READ)),
    ("pyarrow.parquet", "read_table", _Argument(0, "source", Use.READ)),
    ("h5py", "File.__init__", _Argument(1, "name", _by_hdf5_mode)),
    ("sqlite3", "connect", _Argument(0, "database", Use.EDIT)),
    ("sqlite3.dbapi2", "connect", _Argument(0, "database", Use.EDIT)),
]


@dataclass(frozen=True)
class _Redirect:
    """Calls a function with its paths translated."""

    view: View
    arguments: list[_Argument]
    #: The path that each descriptor was opened by, since a folder may be elsewhere by the time it is used.
    opened: dict[int, str] = field(default_factory=dict)

    def __call__(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        values, asked = dict(enumerate(args)) | kwargs, {}
        for argument in self.arguments:
            key = argument.position if argument.position < len(args) else argument.name
            if path := self.path(values.get(key), kwargs.get(argument.folder)):
                use = argument.use if isinstance(argument.use, Use) else argument.use(*args, **kwargs)
                if kwargs.get("follow_symlinks") is False and (use is Use.READ or Path(path).is_symlink()):
                    use = Use.INSPECT if use is Use.READ else Use.MOVE
                place, given = self.view.locate(path, use), os.fspath(values[key])
                values[key] = os.fsencode(place) if isinstance(given, bytes) else place
                asked[values[key]] = given
        try:
            return original(*(values[i] for i in range(len(args))), **{k: values[k] for k in kwargs})
        except OSError as error:
            if error.filename in asked:
                error.filename = asked[error.filename]
            raise

    def path(self, value: Any, folder: int | None = None) -> str:
        """Empty for what is no path: a descriptor, a buffer, an address or a database in memory."""
        path = os.fsdecode(value) if isinstance(value, (str, bytes, os.PathLike)) else ""
        if path == ":memory:" or path.startswith("file:") or "://" in path:
            return ""
        if path and folder is not None and not path.startswith("/"):
            return f"{self.opened.get(folder) or Path(f'/proc/self/fd/{folder}').readlink()}/{path}"
        return path

    def open(self, original: Callable[..., int], path: Any, *args: Any, **kwargs: Any) -> int:
        handle: int = self(original, path, *args, **kwargs)
        self.opened[handle] = str(Path(self.path(path, kwargs.get("dir_fd"))).absolute())
        return handle

    def scandir(self, original: Callable[..., Any], path: Any = None) -> _Listing:
        folder = path if isinstance(path, int) else None
        prefix = "" if folder is not None else os.fspath("." if path is None else path)
        names = os.listdir(self.path(".", folder) if folder is not None else prefix)  # noqa: PTH208
        return _Listing(iter([_Entry(name, os.path.join(prefix, name), folder) for name in names]))  # noqa: PTH118


@dataclass(frozen=True)
class _Entry:
    """An `os.DirEntry` to which a placeholder is the file or folder that it stands for."""

    name: str
    path: str
    folder: int | None

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self.folder, follow_symlinks=follow_symlinks)

    def _is(self, kind: int, follow_symlinks: bool) -> bool:
        try:
            return S_IFMT(self.stat(follow_symlinks=follow_symlinks).st_mode) == kind
        except OSError:
            return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(S_IFDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(S_IFREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(S_IFLNK, False)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


@dataclass(frozen=True)
class _Listing(Iterator[_Entry], AbstractContextManager["_Listing"]):
    entries: Iterator[_Entry]

    def __next__(self) -> _Entry:
        return next(self.entries)

    def close(self, *_: object) -> None:
        """Nothing is held open."""

    __exit__ = close


@dataclass(frozen=True)
class _WrittenModules:
    """Finds the modules that the job has written itself, as ``trust_remote_code`` does. It is asked last."""

    view: View

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        places = [self.view.locate(os.fspath(folder), Use.READ) for folder in path or sys.path]
        return PathFinder.find_spec(name, [place for place in places if place.startswith(self.view.root)])


def redirect(view: View, replacements: Replacements) -> None:
    to = partial(_Redirect, view, opened={})

    def open_file(original: Callable[..., Any], file: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") or len(args) > 6:  # It calls os.open itself, perhaps for another path.
            return original(file, *args, **kwargs)
        stream = to([_Argument(0, "file", _by_mode)])(original, file, *args, **kwargs)
        if not isinstance(file, int):
            buffer = getattr(stream, "buffer", stream)
            getattr(buffer, "raw", buffer).name = os.fspath(file)
        return stream

    def native(name: str, argument: _Argument, module: Any) -> None:
        owner, _, function = name.rpartition(".")
        if not owner:
            replacements.add(module, function, to([argument]))
        elif hasattr(module, owner):
            around(getattr(module, owner), function)(to([argument]))

    before = dict(vars(os))
    for names, arguments in _OS.items():
        for name in names.split():
            replacements.add(os, name, to(arguments))
    replacements.add(os, "open", to([_Argument(0, "path", _by_flags)]).open)
    replacements.add(os, "scandir", to([]).scandir)
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update([getattr(os, name) for name, old in before.items() if callable(old) and old in able])
    replacements.add(io, "open", open_file)
    builtins.open = io.open
    around(subprocess.Popen, "__init__")(to([_Argument(10, "cwd", Use.EDIT)]))
    for name in ("get_data", "path_stats"):  # The second tells whether cached bytecode is of this source.
        around(SourceFileLoader, name)(to([_Argument(1, "path", Use.READ)]))
    sys.meta_path.append(_WrittenModules(view))
    for module, name, argument in _NATIVE:
        when_imported(module, partial(native, name, argument))


def current_view() -> View | None:
    """The view that this process is redirected to."""
    return getattr(getattr(os.stat, "wrapper", None), "view", None)


def hide(path: Path | str) -> None:
    """Make a folder look as if the user had left it empty. What this run wrote there stays."""
    view = current_view()
    if view is None:
        raise RuntimeError("hide() would delete real files: call redirect() first.")
    view.hide(os.fspath(path))
