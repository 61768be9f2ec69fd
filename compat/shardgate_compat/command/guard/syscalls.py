"""The Linux system calls through which a process can change something outside itself, or look at a file.

Newer calls than these are answered with ENOSYS, as on an older kernel, and libraries fall back on the ones
here. So a new way to write is closed until it is listed.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from shardgate_compat.command.guard.mirror import Use

#: "forbidden" calls always fail. "look" calls are reported only while reads are recorded.
Kind = Literal["open", "change", "enter", "look", "signal", "bind", "connect", "send", "forbidden"]

#: The calls from 424 on have the same numbers on every architecture.
FIRST_NEW = 424
#: pidfd_open and pidfd_getfd, which asyncio and CUDA's shared memory use with no fallback.
HARMLESS_NEW = (434, 438)


@dataclass(frozen=True)
class Operand:
    """A file that a call names. `path` and `folder` are positions among its arguments."""

    use: Use
    #: None if the descriptor in `folder` is the file itself.
    path: int | None
    #: The descriptor that a relative path starts from. None for the working directory.
    folder: int | None = None


@dataclass(frozen=True)
class Syscall:
    name: str
    x86_64: int
    #: None for the old calls that Arm never had.
    aarch64: int | None
    kind: Kind
    operands: tuple[Operand, ...] = ()
    #: The position of its O_ flags or AT_ flags.
    flags: int | None = None


def _plain(use: Use, path: int = 0) -> tuple[Operand, ...]:
    return (Operand(use, path),)


def _at(use: Use, folder: int = 0) -> tuple[Operand, ...]:
    return (Operand(use, folder + 1, folder),)


_OPEN_FILE = (Operand(Use.LABEL, None, 0),)

SYSCALLS = (
    Syscall("open", 2, None, "open", _plain(Use.EDIT), flags=1),
    Syscall("openat", 257, 56, "open", _at(Use.EDIT), flags=2),
    Syscall("creat", 85, None, "change", _plain(Use.OVERWRITE)),
    Syscall("truncate", 76, 45, "change", _plain(Use.EDIT)),
    Syscall("mkdir", 83, None, "change", _plain(Use.CREATE)),
    Syscall("mkdirat", 258, 34, "change", _at(Use.CREATE)),
    Syscall("mknod", 133, None, "change", _plain(Use.CREATE)),
    Syscall("mknodat", 259, 33, "change", _at(Use.CREATE)),
    Syscall("symlink", 88, None, "change", _plain(Use.CREATE, 1)),
    Syscall("symlinkat", 266, 36, "change", _at(Use.CREATE, 1)),
    # A second name for a real file would let it be written.
    Syscall("link", 86, None, "change", _plain(Use.EDIT) + _plain(Use.CREATE, 1)),
    Syscall("linkat", 265, 37, "change", _at(Use.EDIT) + _at(Use.CREATE, 2)),
    Syscall("rename", 82, None, "change", _plain(Use.MOVE) + _plain(Use.MOVE, 1)),
    Syscall("renameat", 264, 38, "change", _at(Use.MOVE) + _at(Use.MOVE, 2)),
    Syscall("renameat2", 316, 276, "change", _at(Use.MOVE) + _at(Use.MOVE, 2)),
    Syscall("rmdir", 84, None, "change", _plain(Use.MOVE)),
    Syscall("unlink", 87, None, "change", _plain(Use.MOVE)),
    Syscall("unlinkat", 263, 35, "change", _at(Use.MOVE)),
    Syscall("chmod", 90, None, "change", _plain(Use.LABEL)),
    Syscall("fchmod", 91, 52, "change", _OPEN_FILE),
    Syscall("fchmodat", 268, 53, "change", _at(Use.LABEL)),
    Syscall("chown", 92, None, "change", _plain(Use.LABEL)),
    Syscall("fchown", 93, 55, "change", _OPEN_FILE),
    Syscall("lchown", 94, None, "change", _plain(Use.MOVE)),
    Syscall("fchownat", 260, 54, "change", _at(Use.LABEL), flags=4),
    Syscall("utime", 132, None, "change", _plain(Use.LABEL)),
    Syscall("utimes", 235, None, "change", _plain(Use.LABEL)),
    Syscall("futimesat", 261, None, "change", _at(Use.LABEL)),
    Syscall("utimensat", 280, 88, "change", _at(Use.LABEL), flags=3),
    Syscall("setxattr", 188, 5, "change", _plain(Use.LABEL)),
    Syscall("lsetxattr", 189, 6, "change", _plain(Use.MOVE)),
    Syscall("fsetxattr", 190, 7, "change", _OPEN_FILE),
    Syscall("removexattr", 197, 14, "change", _plain(Use.LABEL)),
    Syscall("lremovexattr", 198, 15, "change", _plain(Use.MOVE)),
    Syscall("fremovexattr", 199, 16, "change", _OPEN_FILE),
    Syscall("chdir", 80, 49, "enter", _plain(Use.EDIT)),
    Syscall("stat", 4, None, "look", _plain(Use.READ)),
    Syscall("newfstatat", 262, 79, "look", _at(Use.READ), flags=3),
    Syscall("statx", 332, 291, "look", _at(Use.READ), flags=2),
    Syscall("access", 21, None, "look", _plain(Use.READ)),
    Syscall("faccessat", 269, 48, "look", _at(Use.READ)),
    Syscall("execve", 59, 221, "look", _plain(Use.READ)),
    Syscall("kill", 62, 129, "signal"),
    Syscall("tkill", 200, 130, "signal"),
    Syscall("tgkill", 234, 131, "signal"),
    Syscall("rt_sigqueueinfo", 129, 138, "signal"),
    Syscall("rt_tgsigqueueinfo", 297, 240, "signal"),
    Syscall("bind", 49, 200, "bind"),
    Syscall("listen", 50, 201, "bind"),
    Syscall("connect", 42, 203, "connect"),
    Syscall("sendto", 44, 206, "send"),
    Syscall("sendmsg", 46, 211, "send"),
    Syscall("sendmmsg", 307, 269, "send"),
    Syscall("ptrace", 101, 117, "forbidden"),
    Syscall("mount", 165, 40, "forbidden"),
    Syscall("umount2", 166, 39, "forbidden"),
    Syscall("swapon", 167, 224, "forbidden"),
    Syscall("swapoff", 168, 225, "forbidden"),
    Syscall("reboot", 169, 142, "forbidden"),
    Syscall("sethostname", 170, 161, "forbidden"),
    Syscall("settimeofday", 164, 170, "forbidden"),
    Syscall("clock_settime", 227, 112, "forbidden"),
    Syscall("init_module", 175, 105, "forbidden"),
    Syscall("finit_module", 313, 273, "forbidden"),
    Syscall("delete_module", 176, 106, "forbidden"),
    Syscall("open_by_handle_at", 304, 265, "forbidden"),
)
