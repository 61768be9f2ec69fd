"""Tells the user's own code from the libraries' and ours. Imports no torch."""

from __future__ import annotations

import functools
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType

_NOT_THEIRS = ("site-packages", "dist-packages", "shardgate_compat", "shardgate_engine")
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), "<")


@functools.cache
def is_users(file: str) -> bool:
    parts = Path(file).parts
    ours = parts[-1:] in (("shardgate_worker.py",), ("sitecustomize.py",))
    return not (ours or file.startswith(_INSTALLED) or any(name in parts for name in _NOT_THEIRS))


def users_line() -> str:
    """The innermost line of the user's own that is running, as ``/path/train.py:31``. Empty if none is."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def users_files() -> set[str]:
    """Those that are running, and those that have been imported."""
    files: set[object] = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)}
    files |= {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    return {file for file in files if isinstance(file, str) and is_users(file) and Path(file).is_file()}


def caller(beyond: str = "shardgate_compat") -> str:
    """The file that called the function which one of ours stands in for, or the first not under `beyond`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and any(
        each in frame.f_code.co_filename for each in ("shardgate_compat", beyond)
    ):
        frame = frame.f_back
    return frame.f_code.co_filename if frame else "<unknown>"
