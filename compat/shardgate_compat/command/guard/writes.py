"""The monitor's rule for files: only the check's own folder changes, and other writes go to the view."""

# ruff: noqa: PTH108, PTH110, PTH114, PTH115, PTH116, PTH118
# Every write of the job waits for this, and pathlib is several times slower.
from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import stat
from pathlib import Path

from shardgate_compat.command.guard.mirror import Use, View, use_of_flags
from shardgate_compat.command.guard.seccomp import AT_SYMLINK_NOFOLLOW, Call

#: Native code must really create its shared memory and semaphores here, so what it creates is removed after.
_SHARED_MEMORY = "/dev/shm/"
#: Paths that lead elsewhere for each process that follows them.
_OWN_PROCESS = re.compile(r"/proc/(self|thread-self)/|/dev/(?=fd/)")
_STREAMS = {"/dev/stdin": "/dev/fd/0", "/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}


class Writes:
    def __init__(self, view: View) -> None:
        self._view = view
        self._shared_memory: set[str] = set()

    def is_harmless(self, call: Call) -> bool:
        return all(self._may_change(call, path, use) for path, use in _operands(call))

    def redirect(self, call: Call) -> None:
        """Answer a call that would change a real file. It may wait for the view's lock."""
        operands = _operands(call)
        for path, use in operands:
            if path.startswith(f"{self._view.root}/"):
                self._view.locate(path, use)  # The placeholders on its way become copies.
        path, use = operands[-1]
        if call.syscall.kind == "enter" or self.is_harmless(call):
            call.allow()
        elif use is Use.CREATE and os.path.lexists(path):
            call.fail(errno.EEXIST)
        elif call.syscall.kind == "open" and self._may_change(
            call, place := self._view.locate(path, use), use
        ):
            _open_for(call, place)
        else:
            call.fail(_refusal(self._view, *operands[0]))

    def is_ours(self, real: str) -> bool:
        return any(f"{real}/".startswith(f"{folder}/") for folder in self._view.writable)

    def clean_up(self) -> None:
        for name in self._shared_memory:
            shutil.rmtree(_SHARED_MEMORY + name, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(_SHARED_MEMORY + name)
            self._marker(name).unlink(missing_ok=True)

    def _may_change(self, call: Call, path: str, use: Use) -> bool:
        real = resolved(call, path, follows=use not in (Use.CREATE, Use.MOVE))
        if self.is_ours(real) or real.startswith((f"/proc/{call.pid}/", "/memfd:")):
            return True
        if real.startswith(_SHARED_MEMORY):
            return self._owns_shared_memory(real.removeprefix(_SHARED_MEMORY))
        if call.syscall.kind != "open" or not real.startswith("/dev/"):
            return False
        return os.path.exists(real) and stat.S_ISCHR(os.stat(real).st_mode)  # A terminal or GPU, not a disk.

    def _owns_shared_memory(self, path: str) -> bool:
        name = path.partition("/")[0]
        if name == path and name not in self._shared_memory and not os.path.lexists(_SHARED_MEMORY + name):
            self._shared_memory.add(name)
            self._marker(name).symlink_to(_SHARED_MEMORY + name)
        return name in self._shared_memory

    def _marker(self, name: str) -> Path:
        """If we are killed, whoever removes the check's folder removes what these link to."""
        return Path(self._view.root).with_name(f"{name[:200]}.leftover")


def resolved(call: Call, path: str, *, follows: bool) -> str:
    """Where the kernel will end up for the caller. `follows` is whether it follows a last link."""
    path = _STREAMS.get(path, path)
    if own := _OWN_PROCESS.match(path):
        path = f"/proc/{call.pid}/{path[own.end() :]}"
    folder, _, name = path.rpartition("/")
    if name in ("", ".", "..") or (follows and os.path.islink(path)):
        return os.path.realpath(path)
    try:  # One call in place of one for each name on the way.
        handle = os.open(f"{folder}/", os.O_PATH)
    except OSError:
        return os.path.realpath(path)
    try:
        return os.path.join(os.readlink(f"/proc/self/fd/{handle}"), name)
    finally:
        os.close(handle)


def _operands(call: Call) -> list[tuple[str, Use]]:
    operands = []
    for operand in call.syscall.operands:
        use = operand.use
        if call.syscall.kind == "open":
            use = use_of_flags(call.flags)
        elif call.flags & AT_SYMLINK_NOFOLLOW:
            use = Use.MOVE
        operands.append((call.path(operand.path, operand.folder), use))
    return operands


def _refusal(view: View, path: str, use: Use) -> int:
    """The error that the call would get on a read-only file system. LMDB then reads without its lock."""
    try:
        if use in (Use.MOVE, Use.LABEL):
            os.lstat(view.locate(path, Use.INSPECT))
        else:
            os.lstat(view.locate(f"{path.rpartition('/')[0]}/", Use.READ) + "/")
    except OSError as error:
        return error.errno or errno.EROFS
    return errno.EROFS


def _open_for(call: Call, place: str) -> None:
    assert call.syscall.flags is not None
    try:
        descriptor = os.open(place, call.flags, call.integer(call.syscall.flags + 1) & 0o777)
    except OSError as error:
        call.fail(error.errno or errno.EROFS)
        return
    try:
        call.give_file(descriptor, close_on_exec=bool(call.flags & os.O_CLOEXEC))
    except OSError:
        call.fail(errno.EROFS)
    finally:
        os.close(descriptor)
