"""How much memory a check may take, and a watch on what a rank really does."""

from __future__ import annotations

import _thread
import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

#: In this time a process can fill about 400 MB.
_PERIOD_SECONDS = 0.2


def machine_memory() -> float:
    """In bytes. The system and the check's other processes need a share too."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return 0.75 * memory


def watch_memory(tell: Callable[[int], None]) -> None:
    """Another thread keeps telling by how many bytes this process has grown. Only on Linux."""
    if sys.platform != "linux":
        return
    # It stays open, so that the thread goes through none of the guard's code.
    file = os.open("/proc/self/statm", os.O_RDONLY)
    start = _anonymous_bytes(file)

    def watch() -> None:
        with contextlib.suppress(OSError, ValueError):  # The script may close every file.
            while True:
                time.sleep(_PERIOD_SECONDS)
                tell(_anonymous_bytes(file) - start)

    # Not by `threading`, in whose list a script would find it.
    _thread.start_new_thread(watch, ())


def _anonymous_bytes(statm: int) -> int:
    """A mapped file's pages do not count, for the kernel can drop them."""
    _, resident, mapped, *_ = map(int, os.pread(statm, 256, 0).split())
    return (resident - mapped) * os.sysconf("SC_PAGE_SIZE")
