"""Linux's seccomp: a filter that pauses a process in chosen system calls until another process answers.

It needs Linux 5.5 and no privilege, so it works where namespaces or Landlock do not.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import struct
from dataclasses import dataclass

from shardgate_compat.command.guard.syscalls import FIRST_NEW, HARMLESS_NEW, SYSCALLS, Syscall

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH, _AT_FDCWD = 0x100, 0x1000, -100
_PATH_MAX = 4096

#: By machine: the architecture as a filter sees it, and the number of the call ``seccomp``.
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
_NO_NEW_PRIVILEGES, _SET_MODE_FILTER = 38, 1
#: Without the first flag, older kernels slow a filtered process down with speculation barriers.
_SPEC_ALLOW, _NEW_LISTENER = 4, 8

# The filter's instructions, the offsets of what it can load, and its answers.
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_ALLOW, _ASK, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000

# The listener's ioctls and their records.
_RECEIVE, _SEND, _ADD_FILE, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_REQUEST, _RESPONSE, _FILE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI"), struct.Struct("=QIIII")
_CONTINUE = _SYNC_WAKE_UP = 1

_BY_NUMBER = {getattr(syscall, platform.machine(), None): syscall for syscall in SYSCALLS}


def install_filter(records_reads: bool) -> int:
    """Binds this thread and all that it starts, for good. Returns the listener, or raises `OSError`."""
    if platform.machine() not in _MACHINES:
        raise OSError(errno.ENOSYS, f"No filter is written for {platform.machine()}")
    architecture, seccomp = _MACHINES[platform.machine()]
    steps = _program(architecture, records_reads)
    code = ctypes.create_string_buffer(b"".join(steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    numbers = map(ctypes.c_long, (seccomp, _SET_MODE_FILTER, _SPEC_ALLOW | _NEW_LISTENER))
    listener: int = libc.syscall(*numbers, program)
    if listener < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return listener


def _program(architecture: int, records_reads: bool) -> list[bytes]:
    missing, allow = _step(_RETURN, _FAIL | errno.ENOSYS), _step(_RETURN, _ALLOW)
    steps = [_step(_LOAD, _ARCHITECTURE), _step(_JUMP_IF_EQUAL, architecture, if_so=1), missing]
    steps.append(_step(_LOAD, _NUMBER))
    for number, syscall in _BY_NUMBER.items():
        if number is not None:
            rule = _rule(syscall, records_reads)
            steps += [_step(_JUMP_IF_EQUAL, number, if_not=len(rule)), *rule]
    for number in HARMLESS_NEW:
        steps += [_step(_JUMP_IF_EQUAL, number, if_not=1), allow]
    return [*steps, _step(_JUMP_IF_AT_LEAST, FIRST_NEW, if_not=1), missing, allow]


def _rule(syscall: Syscall, records_reads: bool) -> list[bytes]:
    """Asking takes a fraction of a millisecond, so what is plainly harmless goes through at once."""
    if syscall.kind == "forbidden":
        return [_step(_RETURN, _FAIL | errno.EPERM)]
    if syscall.kind == "look" and not records_reads:
        return [_step(_RETURN, _ALLOW)]
    if syscall.kind == "look" and syscall.flags is not None:
        return _by_bits(syscall.flags, AT_SYMLINK_NOFOLLOW | _AT_EMPTY_PATH, if_any=_ALLOW, if_none=_ASK)
    if syscall.kind == "open" and syscall.flags is not None and not records_reads:
        return _by_bits(syscall.flags, WRITING_FLAGS, if_any=_ASK, if_none=_ALLOW)
    if syscall.name == "sendto":  # With an address of no length, it sends where it is connected.
        return _by_bits(5, 0xFFFFFFFF, if_any=_ASK, if_none=_ALLOW)
    return [_step(_RETURN, _ASK)]


def _by_bits(argument: int, bits: int, *, if_any: int, if_none: int) -> list[bytes]:
    load = _step(_LOAD, _ARGUMENTS + 8 * argument)
    return [load, _step(_JUMP_IF_ANY_BIT, bits, if_not=1), _step(_RETURN, if_any), _step(_RETURN, if_none)]


def _step(code: int, value: int, *, if_so: int = 0, if_not: int = 0) -> bytes:
    """A jump skips `if_so` or `if_not` instructions."""
    return struct.pack("=HBBI", code, if_so, if_not, value)


def hand_over_the_core(listener: int) -> None:
    """From Linux 6.6, the caller and the answerer take turns on one core, which is several times faster."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)


@dataclass(frozen=True, kw_only=True)
class Call:
    """A system call that waits for one of `allow`, `pretend`, `fail` and `give_file`."""

    listener: int
    id: int
    #: The thread that made it.
    pid: int
    syscall: Syscall
    arguments: tuple[int, ...]

    @classmethod
    def receive(cls, listener: int) -> Call:
        """Raises `OSError` if the caller has been interrupted since it asked."""
        request = bytearray(_REQUEST.size)
        fcntl.ioctl(listener, _RECEIVE, request)
        id, pid, _, number, _, _, *arguments = _REQUEST.unpack(request)
        return cls(listener=listener, id=id, pid=pid, syscall=_BY_NUMBER[number], arguments=tuple(arguments))

    def integer(self, position: int) -> int:
        return ctypes.c_int(self.arguments[position]).value

    @property
    def flags(self) -> int:
        return 0 if self.syscall.flags is None else self.integer(self.syscall.flags)

    def memory(self, address: int, size: int) -> bytes:
        handle = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            return os.pread(handle, size, address)
        finally:
            os.close(handle)

    def path(self, position: int | None, folder: int | None) -> str:
        """The absolute path that the arguments at these positions name, with its links unresolved."""
        name = b""
        if position is not None and self.arguments[position]:
            name = self.memory(self.arguments[position], _PATH_MAX).partition(b"\0")[0]
        return self.absolute(os.fsdecode(name), _AT_FDCWD if folder is None else self.integer(folder))

    def absolute(self, name: str, descriptor: int = _AT_FDCWD) -> str:
        if name.startswith("/"):
            return name
        link = f"/proc/{self.pid}/cwd" if descriptor == _AT_FDCWD else f"/proc/{self.pid}/fd/{descriptor}"
        return f"{os.readlink(link)}/{name}" if name else link  # noqa: PTH115

    def allow(self) -> None:
        self._answer(flags=_CONTINUE)

    def pretend(self, result: int = 0) -> None:
        """The call is not made, and seems to succeed."""
        self._answer(result=result)

    def fail(self, error: int) -> None:
        self._answer(error=error)

    def give_file(self, descriptor: int, close_on_exec: bool) -> None:
        """The call returns this open file. Raises `OSError` before Linux 5.9."""
        record = _FILE.pack(self.id, 0, descriptor, 0, os.O_CLOEXEC if close_on_exec else 0)
        self.pretend(fcntl.ioctl(self.listener, _ADD_FILE, bytearray(record)))

    def _answer(self, *, result: int = 0, error: int = 0, flags: int = 0) -> None:
        with contextlib.suppress(FileNotFoundError):  # It has been interrupted or killed.
            fcntl.ioctl(self.listener, _SEND, _RESPONSE.pack(self.id, result, -error, flags))
