"""Answers the system calls that the kernel holds back for the job's processes. It runs in the worker."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import select
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from shardgate_compat.command.guard import seccomp
from shardgate_compat.command.guard.mirror import MARK, View, shown
from shardgate_compat.command.guard.peers import Peers, parent_of
from shardgate_compat.command.guard.seccomp import Call
from shardgate_compat.command.guard.writes import Writes

_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True, kw_only=True)
class Confinement:
    """What a rank needs to confine itself."""

    #: Where it sends the listener of its filter.
    monitor: str
    #: A file of ours outside the check's folder, to prove the confinement on.
    canary: Path
    proxy_port: int
    records_reads: bool


class Monitor:
    """For one run."""

    def __init__(self, view: View, proxy_port: int, note: Callable[[str, str], None]) -> None:
        #: If the filters record reads: the paths that were opened or looked for, and each program that
        #: listed a folder, with the folder.
        self.touched: set[str] = set()
        self.listed: set[tuple[str, str]] = set()
        self._view, self._proxy_port = view, proxy_port
        self._writes = Writes(view)
        self._peers = Peers(self._writes, proxy_port, note)
        # A process may hold the view's lock while it waits for an answer, so no answer waits for that lock.
        self._redirects = ThreadPoolExecutor(1)

    @contextlib.contextmanager
    def running(self, *, records_reads: bool = False) -> Iterator[Confinement]:
        """Leave it when the job's processes have ended."""
        address = f"\0shardgate-{secrets.token_hex(8)}"
        # macOS has a sandbox that needs no monitor.
        serving = self._serving(address) if sys.platform == "linux" else contextlib.nullcontext()
        with serving, tempfile.NamedTemporaryFile(prefix="shardgate-") as canary:
            yield Confinement(
                monitor=address,
                canary=Path(canary.name),
                proxy_port=self._proxy_port,
                records_reads=records_reads,
            )

    @contextlib.contextmanager
    def _serving(self, address: str) -> Iterator[None]:
        ended, end = socket.socketpair()
        with ended, socket.socket(socket.AF_UNIX) as door:
            door.bind(address)
            door.listen()
            thread = threading.Thread(target=self._serve, args=(door, ended), daemon=True)
            thread.start()
            try:
                yield
            finally:
                end.close()
                thread.join()
                self._writes.clean_up()

    def _serve(self, door: socket.socket, ended: socket.socket) -> None:
        poller = select.poll()
        poller.register(door, select.POLLIN)
        poller.register(ended, select.POLLIN)
        # Once a listener is closed, the calls that it would have answered fail.
        with contextlib.ExitStack() as listeners, self._redirects:
            while ended.fileno() not in (ready := dict(poller.poll())):
                for descriptor, event in ready.items():
                    if descriptor == door.fileno():
                        for listener in self._admit(door):
                            listeners.callback(os.close, listener)
                            poller.register(listener, select.POLLIN)
                    elif event & select.POLLIN:
                        with contextlib.suppress(FileNotFoundError):
                            _safely(self._answer, Call.receive(descriptor))
                    else:
                        poller.unregister(descriptor)

    def _admit(self, door: socket.socket) -> list[int]:
        with door.accept()[0] as rank:
            credentials = rank.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid, user, _ = _CREDENTIALS.unpack(credentials)
            if user != os.geteuid():
                return []
            with contextlib.suppress(OSError):  # It has been killed.
                self._peers.server = parent_of(pid)
            listeners = socket.recv_fds(rank, 1, 1)[1]
        for listener in listeners:
            seccomp.hand_over_the_core(listener)
        return listeners

    def _answer(self, call: Call) -> None:
        kind = call.syscall.kind
        if kind == "look" or (kind == "open" and not call.flags & seccomp.WRITING_FLAGS):
            self._record(call)
            call.allow()
        elif kind in ("open", "change", "enter"):
            if self._writes.is_harmless(call):
                call.allow()
            else:
                self._redirects.submit(_safely, self._writes.redirect, call)
        else:
            getattr(self._peers, kind)(call)

    def _record(self, call: Call) -> None:
        (operand,) = call.syscall.operands
        with contextlib.suppress(OSError):  # The call will fail by itself.
            path = call.path(operand.path, operand.folder)
            if path.startswith(MARK):  # The view's own listing.
                return
            path = os.path.normpath(shown(self._view.root, path))
            if call.syscall.kind == "open" and call.flags & os.O_DIRECTORY and not call.flags & os.O_PATH:
                self.listed.add((os.path.realpath(f"/proc/{call.pid}/exe"), path))
            else:
                self.touched.add(path)


def _safely(answer: Callable[[Call], None], call: Call) -> None:
    """What cannot be judged is refused."""
    try:
        answer(call)
    except Exception:
        call.fail(errno.EPERM)
