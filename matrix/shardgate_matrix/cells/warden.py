"""Runs a command so that neither it nor anything under it outlives us, even if we are killed.

A small process, the warden, stands between us and the command and reads a pipe that only we hold. The
pipe closes however we end. The warden then kills whatever is under it. It is this file, run as a script.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.02


@contextlib.contextmanager
def guarded(
    command: Sequence[str | Path], *, variables: Mapping[str, str], cwd: Path, log: Path, scratch: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command` with its output going to `log`. All of it has ended when the block is left.

    The process that is yielded exits as the command does, with 128 + N for signal N. If we die inside
    the block, the folder `scratch` is removed.
    """
    order = {
        "command": [str(word) for word in command],
        "variables": dict(variables),
        "cwd": str(cwd),
        "scratch": str(scratch),
        "parent": os.getpid(),
    }
    with log.open("wb") as output:
        # In a session of its own, Ctrl-C at the terminal reaches us alone.
        warden = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            bufsize=0,
            start_new_session=True,
        )
    assert warden.stdin is not None
    try:
        with contextlib.suppress(BrokenPipeError):
            warden.stdin.write(json.dumps(order).encode() + b"\n")
        yield warden
    finally:
        warden.stdin.close()
        warden.wait()


def growing_lines(file: Path, writer: subprocess.Popen[bytes]) -> Iterator[list[str]]:
    """Many times a second until `writer` has ended, the whole lines that `file` has gained, if any."""
    done = 0
    while True:
        # Asked before reading, so that the last lines of a writer that has ended are not missed.
        ended = writer.poll() is not None
        with file.open("rb") as stream:
            stream.seek(done)
            lines = stream.read().split(b"\n")[:-1]
        done += sum(len(line) + 1 for line in lines)
        yield [line.decode(errors="replace") for line in lines]
        if ended:
            return
        time.sleep(_POLL_SECONDS)


def _kill_all_below(group: int) -> None:
    import psutil

    while True:
        below = psutil.Process().children(recursive=True)
        # Where orphans cannot be adopted (macOS), their process group still finds them.
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
        for process in below:
            with contextlib.suppress(psutil.Error):
                process.kill()
        # A process stuck in a driver cannot be killed, and must not hold us for ever.
        if not psutil.wait_procs(below, timeout=10)[0]:
            return


def _main() -> int:
    order = json.loads(sys.stdin.buffer.readline())
    if sys.platform == "linux":
        # Orphans become our children, so that a process cannot escape by starting its own session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        child = subprocess.Popen(
            order["command"],
            env=order["variables"],
            cwd=order["cwd"],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        print(error)
        return 127

    def kill_at_end_of_pipe() -> None:
        os.read(0, 1)
        child.kill()

    signal.signal(signal.SIGTERM, lambda *_: child.kill())
    threading.Thread(target=kill_at_end_of_pipe, daemon=True).start()
    status = child.wait()
    _kill_all_below(child.pid)
    # The guard links to the shared memory that a command has made, in case it is killed before it tidies up.
    for link in Path(order["scratch"]).glob("*/*/*.leftover"):
        with contextlib.suppress(OSError):
            leftover = Path("/dev/shm", link.readlink().name)
            shutil.rmtree(leftover, ignore_errors=True)
            leftover.unlink()
    if os.getppid() != order["parent"]:
        shutil.rmtree(order["scratch"], ignore_errors=True)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_main())
