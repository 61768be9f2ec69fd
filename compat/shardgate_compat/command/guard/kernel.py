"""Has the kernel confine this process and all that it starts, and proves that it did."""

from __future__ import annotations

import ctypes
import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardgate_compat.command.guard import seccomp
from shardgate_compat.command.guard.monitor import Confinement
from shardgate_compat.patches import around


class Unprotected(Exception):
    """The message says why this machine cannot confine a process."""


def confine(confinement: Confinement, writable: Sequence[str]) -> None:
    """Raises `Unprotected`."""
    if sys.platform == "darwin":
        _enter_sandbox(sandbox_profile(writable, _listening_ports() - {confinement.proxy_port}))
    else:
        _enter_filter(confinement.monitor, confinement.records_reads)


def prove(canary: Path, own: Path) -> None:
    """This user may change `canary`, and the job must not. It must be able to make `own`."""
    try:
        canary.chmod(0o600)
    except OSError:
        pass
    else:
        raise Unprotected("a file outside the check's folder could still be changed")
    try:
        own.touch()
    except OSError as error:
        raise Unprotected(f"it does not let shardgate inspect the job's calls ({error.strerror})") from None


def _enter_filter(monitor: str, records_reads: bool) -> None:
    listeners: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
    with socket.socket(socket.AF_UNIX) as channel:
        channel.connect(monitor)
        # Under the filter, sending would wait for the very listener that is sent. An older thread is free.
        sender = threading.Thread(target=lambda: socket.send_fds(channel, [b"."], listeners.get()))
        sender.start()
        try:
            listener = seccomp.install_filter(records_reads)
        except OSError as error:
            listeners.put([])
            raise Unprotected(f"its kernel gives no seccomp listener ({error.strerror})") from None
        else:
            listeners.put([listener])
        finally:
            sender.join()
    os.close(listener)


def restart_interrupted_calls() -> None:
    """A DataLoader handles SIGCHLD, which would make a held-back call, even a mkdir, fail with EINTR."""

    @around(signal, "signal")
    def handle(original: Any, number: int, handler: Any) -> Any:
        previous = original(number, handler)
        if number == signal.SIGCHLD:
            signal.siginterrupt(number, False)
        return previous


def sandbox_profile(writable: Sequence[str], taken_ports: set[int]) -> str:
    """For macOS. A later rule overrules an earlier one."""
    folders = " ".join(f"(subpath {json.dumps(folder, ensure_ascii=False)})" for folder in writable)
    rules = [
        "(version 1)",
        "(allow default)",
        "(deny file-write* signal network-outbound)",
        f"(allow file-write* {folders})",
        '(allow file-write-data (regex #"^/dev/(null|zero|tty|ptmx|fd/)"))',
        "(allow signal (target same-sandbox))",
        f'(allow network-outbound (remote ip "localhost:*") {folders})',
        '(allow network-outbound (literal "/private/var/run/mDNSResponder"))',
    ]
    for port in sorted(taken_ports):
        rules.append(f'(deny network-outbound (remote ip "localhost:{port}"))')
    return "\n".join(rules)


def _listening_ports() -> set[int]:
    table = subprocess.run(["/usr/sbin/netstat", "-anp", "tcp"], capture_output=True, text=True).stdout
    return {int(port) for port in re.findall(r"\.(\d+)\s+\S+\s+LISTEN", table)}


def _enter_sandbox(profile: str) -> None:
    error = ctypes.c_char_p()
    if ctypes.CDLL(None).sandbox_init(profile.encode(), ctypes.c_uint64(0), ctypes.byref(error)):
        raise Unprotected(f"macOS refused the sandbox ({os.fsdecode(error.value or b'')})")
