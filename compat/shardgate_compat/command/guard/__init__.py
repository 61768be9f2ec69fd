"""Keeps a user's command from changing their files, processes or services. Imports no torch.

It guards against accidents, not against hostile code. docs/safety.md says what it covers. Two layers:

- The **kernel** holds back every system call that could do harm (`syscalls`, `seccomp`, `kernel`). The
  **monitor**, a thread of the worker, answers each one, by the rules in `writes` and `peers`. Safety rests
  on this layer alone.
- The rest lets the job carry on inside those walls. It runs in a **view** of the file system, which is stored
  in a **mirror** folder (`mirror`, `files`, `shell`), downloads through a proxy (`network`), and finds that
  uploads seem to succeed (`services`, `programs`).
"""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from shardgate_compat.command.guard import files, kernel, network, programs, services
from shardgate_compat.command.guard.files import hide
from shardgate_compat.command.guard.mirror import View, keep_downloads, lay_over, make_mirror, shown, written
from shardgate_compat.command.guard.replacing import Replacements
from shardgate_compat.protocol.proxy import ProxyFolder

__all__ = ["hide", "keep_downloads", "lay_over", "make_mirror", "move_homes", "redirect", "shown", "written"]

_HOMES = re.compile(r"HOME|XDG_\w+_HOME|\w*CACHE\w*")


def redirect(view: View, note: Callable[[str, str], None]) -> None:
    """From now on this Python process works in `view`. `note(key, detail)` lists a change for the user."""
    if files.current_view() is not None:  # Forked from one that does.
        return
    tempfile.tempdir = None  # The fork server remembers the one from before TMPDIR was set.
    # The import system writes __pycache__ without going through `os`.
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    programs.install(view)
    kernel.restart_interrupted_calls()
    replacements = Replacements()
    files.redirect(view, replacements)
    if proxy := ProxyFolder.find():
        network.use_proxy(proxy)
    services.turn_off(Path(view.root).parent, replacements, note)
    replacements.rebind()


def move_homes(view: View) -> None:
    """Point the variables for home and cache folders into the view, where native programs can write."""
    for name, value in os.environ.items():
        if _HOMES.fullmatch(name) and value.startswith("/") and not value.startswith(view.writable):
            os.environ[name] = view.root + value
