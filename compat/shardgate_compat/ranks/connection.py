"""The caller's hold on one server process."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from shardgate_compat.ranks import server, system
from shardgate_compat.ranks.folder import Folder
from shardgate_compat.ranks.outcomes import Outcome

# How long the server gets to clean up when told to. It needs milliseconds.
PATIENCE_SECONDS = 10.0
# How long importing the libraries may take: minutes on a cold network disk, forever on a stale build lock.
IMPORT_SECONDS = 600.0


class LauncherError(RuntimeError):
    """The launcher itself could not work. This says nothing about the function that it was to run."""


class Connection:
    """Starts a server without waiting for its imports."""

    def __init__(self, preload: Sequence[str], *, fork: bool, spawn: bool) -> None:
        self.closed = False
        self._preload = preload
        self._owner = os.getpid()
        self._greeting: dict[str, str] = {}
        self._greeting_lock = threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives until close)
        self._process: subprocess.Popen[bytes] | None = None
        self._control, theirs = socket.socketpair()
        with theirs:
            self._pid = self._fork(theirs.fileno()) if fork else self._execute(theirs.fileno(), spawn)

    def _fork(self, control: int) -> int:
        system.flush_output()
        if pid := os.fork():
            return pid
        try:
            os.setsid()
            os.dup2(self._log.fileno(), 1)
            os.dup2(self._log.fileno(), 2)
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
            system.let_go_of_pipes(keep={control})
            server.serve(control, self._owner, self._preload, spawn=False)
        finally:
            os._exit(1)

    def _execute(self, control: int, spawn: bool) -> int:
        argument = {"control": control, "caller": self._owner, "preload": self._preload, "spawn": spawn}
        self._process = subprocess.Popen(
            server.python_command("spawned_server", argument),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[control],
            env={**os.environ, **system.ONE_THREAD},
            start_new_session=True,
        )
        return self._process.pid

    def greeting(self) -> dict[str, str]:
        """The server's `root` folder, `method` and `obstacle` to forking. Waits for its imports."""
        with self._greeting_lock:
            if not self._greeting:
                self._control.settimeout(IMPORT_SECONDS)
                importing = f"importing {', '.join(self._preload) or 'nothing'}"
                try:
                    with self._control.makefile("rb") as lines:
                        line = lines.readline()
                except TimeoutError:
                    self._fail(f"The rank server was still {importing} after {IMPORT_SECONDS:g} s.")
                if not line:
                    self._fail(f"The rank server failed while {importing}.")
                self._greeting = json.loads(line)
        return self._greeting

    def launch(self, folder: Folder, world: int) -> list[Outcome]:
        """Run the job in `folder`. However this ends, Ctrl-C included, its ranks are gone."""
        news = {}
        ours, theirs = socket.socketpair()
        with ours, theirs, ours.makefile("rb") as lines:
            ours.settimeout(None)
            try:
                name = folder.path.name.encode().ljust(server.NAME_BYTES)
                with theirs, contextlib.suppress(ConnectionError):
                    socket.send_fds(self._control, [name], [theirs.fileno()])
                for line in lines:
                    news.update(json.loads(line))
                    if "endings" in news:
                        break
            except BaseException:
                _hang_up(ours)
                raise
        if len(news.get("endings", ())) != world:
            if "endings" not in news:
                for pid in news.get("pids", ()):
                    system.kill_group(pid)
            self._fail("The rank server ended during a launch. Was it killed, or out of memory?")
        return [Outcome(**ending) for ending in news["endings"]]

    def _fail(self, message: str) -> NoReturn:
        raise LauncherError(f"{message}\n{self.close()}".rstrip())

    def close(self) -> str:
        """End the server. Returns the last of what it printed."""
        if self.closed or os.getpid() != self._owner:
            return ""
        self.closed = True
        # Terminated during its imports, a server has nothing to clean up; after them, it cleans up first.
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGTERM)
        _hang_up(self._control)
        system.kill_group(self._pid)
        if self._process:
            self._process.wait()
        else:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)
        if self._greeting:
            shutil.rmtree(Path(self._greeting["root"]), ignore_errors=True)
        self._control.close()
        with self._log as log:
            log.seek(0)
            return log.read()[-4000:].decode(errors="replace")


def _hang_up(channel: socket.socket) -> None:
    """Tell the server to stop, and wait until it has: it closes its end last."""
    with contextlib.suppress(OSError):
        channel.shutdown(socket.SHUT_WR)
        channel.settimeout(PATIENCE_SECONDS)
        while channel.recv(65536):
            pass
