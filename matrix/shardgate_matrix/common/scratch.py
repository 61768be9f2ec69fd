"""Temporary folders that a later run removes if SIGKILL leaves them behind."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None, prefix: str = "shardgate-tmp-") -> Iterator[Path]:
    """A folder is locked while it is in use. The system releases the lock however its holder ends."""
    parent = parent or Path(tempfile.gettempdir())
    for other in parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError), _opened(other) as handle:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(other, ignore_errors=True)
    # It takes its name only once it is locked, so that no other run can find it free.
    draft = Path(tempfile.mkdtemp(dir=parent, prefix=".shardgate_"))
    with _opened(draft) as handle:
        with contextlib.suppress(OSError):  # Where folders cannot be locked, none is removed above either.
            fcntl.flock(handle, fcntl.LOCK_EX)
        folder = draft.rename(parent / f"{prefix}{os.urandom(4).hex()}")
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield handle
    finally:
        os.close(handle)
