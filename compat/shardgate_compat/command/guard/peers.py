"""The monitor's rule for sockets and signals: the job reaches its own processes, and the download proxy."""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from shardgate_compat.command.guard.seccomp import Call
from shardgate_compat.command.guard.writes import Writes, resolved

#: The sockets through which the C library looks up hosts and users.
_NAME_SERVICES = ("/nscd/", "/sss/pipes/nss", "/nslcd/", "/systemd/resolve/", "/systemd/userdb/")
_DNS_PORT = 53
_LISTENING = "0A"
_ADDRESS_BYTES = 128
#: The start of a ``struct msghdr``, and the size of a ``struct mmsghdr``.
_MESSAGE, _MESSAGE_BYTES = struct.Struct("PI"), 64


class Peers:
    def __init__(self, writes: Writes, proxy_port: int, note: Callable[[str, str], None]) -> None:
        self._writes, self._proxy_port, self._note = writes, proxy_port, note
        #: The inodes of the sockets that the job has bound.
        self._sockets: set[str] = set()
        #: The process that starts the ranks and adopts their orphans. Its descendants are the job.
        self.server = 0

    def signal(self, call: Call) -> None:
        target = call.integer(0)
        number = call.integer(2 if "tg" in call.syscall.name else 1)
        # 0 is the sender's own group, a negative number another group, and -1 everything.
        is_own_group = target in (0, -os.getpgid(call.pid))
        if is_own_group or self._is_in_job(abs(target)) or (number == 0 and target == self.server):
            call.allow()
        elif number == 0 or not Path(f"/proc/{abs(target)}").exists():
            call.fail(errno.ESRCH)  # So a script that waits for the process to end goes on.
        else:
            self._note("signals", "none was sent to a process outside the job")
            call.pretend()

    def bind(self, call: Call) -> None:
        if call.syscall.name == "bind":
            path = _unix_name(_address(call, call.arguments[1], call.integer(2)))
            if path and not path.startswith("@") and not self._writes.is_ours(_real(call, path)):
                call.fail(errno.EROFS)
                return
        self._sockets.add(str(Path(_descriptor(call)).stat().st_ino))
        call.allow()

    def connect(self, call: Call) -> None:
        error = self._obstacle(call, _address(call, call.arguments[1], call.integer(2)))
        if not error:
            call.allow()
        elif _protocol(call).startswith("udp"):
            call.pretend()  # It sends nothing yet. Scripts do it to learn their own address.
        else:
            call.fail(error)

    def send(self, call: Call) -> None:
        if not any(self._obstacle(call, address) for address in _destinations(call)):
            call.allow()
        elif call.syscall.name == "sendto":
            call.pretend(call.arguments[2])
        else:
            call.fail(errno.EACCES)

    def _is_in_job(self, pid: int) -> bool:
        while pid > 1:
            try:
                pid = parent_of(pid)
            except OSError:
                return False
            if pid == self.server:
                return True
        return False

    def _obstacle(self, call: Call, address: bytes) -> int:
        """The error for sending to `address`, or 0."""
        family = _family(address)
        if family in (socket.AF_UNSPEC, socket.AF_NETLINK):
            return 0
        if family in (socket.AF_INET, socket.AF_INET6):
            return self._internet_obstacle(call, address)
        name = _unix_name(address)
        if name.startswith("@"):
            rows = [row for row in _table("unix") if row[7:] == [name]]
            is_allowed = any(row[6] in self._sockets for row in rows)
        else:
            real = _real(call, name)
            is_allowed = bool(name) and self._writes.is_ours(real)
            is_allowed = is_allowed or any(service in real for service in _NAME_SERVICES)
        return 0 if is_allowed else errno.ECONNREFUSED

    def _internet_obstacle(self, call: Call, address: bytes) -> int:
        port, protocol = int.from_bytes(address[2:4], "big"), _protocol(call)[:3]
        if protocol not in ("tcp", "udp"):
            return errno.EACCES
        if port == _DNS_PORT:
            return 0
        if not _is_this_machine(address):
            return errno.EACCES
        if protocol == "tcp" and port == self._proxy_port:
            return 0
        owners = set(_listeners(protocol, port))
        if not owners:  # A rank that comes before rank 0 listens tries again.
            return errno.ECONNREFUSED
        return 0 if owners <= self._sockets else errno.EACCES


def parent_of(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _descriptor(call: Call) -> str:
    return f"/proc/{call.pid}/fd/{call.integer(0)}"


def _protocol(call: Call) -> str:
    """Such as "tcp", "udpv6" or "unix"."""
    return os.getxattr(_descriptor(call), "system.sockprotoname").decode().lower()


def _real(call: Call, path: str) -> str:
    return resolved(call, call.absolute(path), follows=True)


def _address(call: Call, pointer: int, size: int) -> bytes:
    return call.memory(pointer, min(size, _ADDRESS_BYTES)) if pointer else b""


def _family(address: bytes) -> int:
    return int.from_bytes(address[:2], "little")


def _unix_name(address: bytes) -> str:
    """A path, or an abstract name with @ for each zero byte, as /proc shows it. Empty for other families."""
    if _family(address) != socket.AF_UNIX:
        return ""
    name = address[2:]
    return os.fsdecode(name.replace(b"\0", b"@") if name.startswith(b"\0") else name.partition(b"\0")[0])


def _destinations(call: Call) -> Iterator[bytes]:
    if call.syscall.name == "sendto":
        yield _address(call, call.arguments[4], call.integer(5))
        return
    for index in range(call.integer(2) if call.syscall.name == "sendmmsg" else 1):
        header = call.memory(call.arguments[1] + index * _MESSAGE_BYTES, _MESSAGE.size)
        yield _address(call, *_MESSAGE.unpack(header))


def _is_this_machine(address: bytes) -> bool:
    host = ipaddress.ip_address(address[4:8] if _family(address) == socket.AF_INET else address[8:24])
    host = getattr(host, "ipv4_mapped", None) or host
    if host.is_loopback or host.is_unspecified:
        return True
    # The route to an address of our own starts at that address. Connecting over UDP sends nothing.
    try:
        with socket.socket(
            socket.AF_INET if host.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM
        ) as probe:
            probe.connect((str(host), 1))
            return bool(probe.getsockname()[0] == str(host))
    except OSError:
        return False


def _listeners(protocol: str, port: int) -> Iterator[str]:
    """The inodes of the sockets that receive on a port of this machine."""
    for name in (protocol, f"{protocol}6"):
        for row in _table(name):
            if protocol == "tcp" and row[3] != _LISTENING:
                break  # Those that listen come first.
            if int(row[1].rpartition(":")[2], 16) == port:
                yield row[9]


def _table(name: str) -> Iterator[list[str]]:
    path = Path("/proc/net", name)
    if path.exists():  # A kernel may lack IPv6.
        with path.open(errors="surrogateescape") as rows:
            next(rows)
            yield from map(str.split, rows)
