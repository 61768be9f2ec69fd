"""What the launcher needs from the operating system. Linux has all of it; elsewhere it does what it can."""

import contextlib
import ctypes
import os
import signal
import stat
import sys
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

LINUX = sys.platform == "linux"

# Thread pools do not survive a fork, and N ranks with a pool each would only fight for the same cores.
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # pyarrow's allocator starts a thread on import, and datasets, pandas and scikit-learn import pyarrow.
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}

# Asks a rank for its stack. Training code often takes SIGUSR1 and SIGUSR2 for preemption notices.
STACK_SIGNAL = int(getattr(signal, "SIGRTMAX", signal.SIGUSR2))

_THREADS = Path("/proc/self/task")
_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def fork_obstacle() -> str:
    """Why a fork of this process could not go on to use torch. Empty if it could."""
    if not LINUX or not _THREADS.is_dir():
        return "forking is safe only on Linux"
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return "CUDA has been started"
    # Native threads count too: those of OpenMP, of gloo, and the one that the CUDA driver starts.
    known = {str(thread.native_id): thread.name for thread in threading.enumerate()}
    for task in _THREADS.iterdir():
        if int(task.name) != threading.get_native_id():
            with contextlib.suppress(OSError):  # It has just ended.
                name = known.get(task.name) or (task / "comm").read_text(errors="replace").strip()
                return f"the thread {name!r} is running"
    return ""


def signal_when_parent_dies(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own, so that a daemon cannot slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def take_turns() -> None:
    """Keep this thread's new threads from interrupting it when they wake.

    gloo's network thread spins on a lock that the sender holds. If it takes the sender's core, it spins for a
    whole time slice: with fewer cores than threads, that was half of a trial's time.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _prctl(option: int, value: int) -> None:
    if LINUX:
        _LIBC.prctl(option, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_children() -> None:
    """Kill and reap every child of this process, then the orphans that this leaves to it, and so on."""
    while True:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return
        killed = []
        for pid in _children():
            with contextlib.suppress(PermissionError):
                os.kill(pid, signal.SIGKILL)
                killed.append(pid)
        if not killed:
            return
        for pid in killed:
            os.waitpid(pid, 0)


def _children() -> Iterator[int]:
    for path in Path("/proc").glob("[0-9]*"):
        try:
            after_name = (path / "stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            continue
        if after_name and int(after_name[1]) == os.getpid():
            yield int(path.name)


def let_go_of_pipes(keep: Collection[int]) -> None:
    """Release the pipes and sockets that a fork inherited, whose readers wait for every copy to close.

    They are pointed at the null device, not closed: Python objects still hold their numbers.
    """
    null = os.open(os.devnull, os.O_RDWR)
    for fd in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
        with contextlib.suppress(OSError):
            mode = os.fstat(fd).st_mode
            if fd not in keep and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
                os.dup2(null, fd, inheritable=False)
    os.dup2(null, 0)
    os.close(null)


def flush_output() -> None:
    """Empty Python's and C's buffers, which a fork would print twice and a kill never."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    _LIBC.fflush(None)
