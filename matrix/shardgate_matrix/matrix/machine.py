"""What this machine can take: how many cells at once, and whether it is the profile that was asked for."""

from __future__ import annotations

import contextlib
import json
import math
import os
import queue
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

from shardgate_compat.protocol.wording import listed
from shardgate_matrix.cells import Cell, run_python

T = TypeVar("T")
R = TypeVar("R")

#: What a worker with all four libraries may take, and each rank that is forked from it.
_WORKER_BYTES, _RANK_BYTES = 1 << 30, 1 << 29
_CGROUP = Path("/sys/fs/cgroup")
_ASK_TORCH = (
    "import json, torch;"
    "print('\\nGPUS', json.dumps([torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]))"
)


def cells_at_once(world: int) -> int:
    """Most of a cell's time is imports, on one core, so two ranks count as one."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = psutil.virtual_memory().available
    # A container sees the whole host's cores and memory.
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    with contextlib.suppress(OSError, ValueError):
        memory = min(memory, int((_CGROUP / "memory.max").read_text()))
    return max(1, min(2 * cores // max(2, world), memory // (_WORKER_BYTES + world * _RANK_BYTES)))


def gpus_of(cell: Cell) -> tuple[str, ...]:
    """The names of the GPUs that the cell's torch finds."""
    try:
        _, log = run_python(cell, ["-I", "-c", _ASK_TORCH], deadline=300, variables={})
    except OSError:
        return ()
    found = re.search(r"^GPUS (.*)", log, re.MULTILINE)
    return tuple(json.loads(found[1])) if found else ()


def mismatch(profile: str, gpus: Sequence[str], exact_name: str = "") -> str:
    """Why these GPUs are not the profile `profile`, or nothing if they are."""
    count, _, model = profile.partition("x") if profile != "cpu" else ("0", "", "")
    # An A10 is no A100, an RTX4090 calls itself "GeForce RTX 4090", and an A100-80GB "A100-SXM4-80GB".
    words = (
        r"(?<![a-z0-9])" + "[ -]?".join(map(re.escape, word)) + "(?![a-z0-9])" for word in model.split("-")
    )
    pattern = ".*".join(words)
    fitting = [name for name in gpus if name == exact_name or re.search(pattern, name, re.IGNORECASE)]
    if len(gpus) == len(fitting) == int(count):
        return ""
    found = f"{len(gpus)} x {listed(gpus)}" if gpus else "no GPU"
    return f"The profile is {profile}, but torch finds {found}. CUDA_VISIBLE_DEVICES picks among GPUs."


class _Stopped(BaseException):
    """Ends a thread whose caller has been interrupted."""


def side_by_side(
    work: Callable[[T, Callable[[str], None]], R],
    items: Sequence[T],
    jobs: int,
    progress: Callable[[str], None],
) -> list[R]:
    """`work` on each item, in `jobs` threads. `progress` is called, and errors are raised, in this thread."""
    waiting = list(enumerate(items))[::-1]
    messages: queue.SimpleQueue[str | BaseException | None] = queue.SimpleQueue()
    results: dict[int, R] = {}
    stop = threading.Event()

    def tell(doing: str) -> None:
        if stop.is_set():
            raise _Stopped
        messages.put(doing)

    def serve() -> None:
        try:
            while not stop.is_set():
                try:
                    index, item = waiting.pop()
                except IndexError:
                    return
                results[index] = work(item, tell)
                messages.put(None)
        except BaseException as error:
            messages.put(error)

    # Ctrl-C must not wait for a build or a hang. What a thread started ends with this process.
    for _ in range(min(jobs, len(items))):
        threading.Thread(target=serve, daemon=True).start()
    try:
        for _ in items:
            while (message := messages.get()) is not None:
                if isinstance(message, BaseException):
                    raise message
                progress(message)
    finally:
        stop.set()
    return [results[index] for index in range(len(items))]
