"""Keeps a user's command from changing their files or publishing anything. Imports no torch.

This guards against accidents, not against hostile code. docs/safety.md says what it covers.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from shardgate_compat.command.guard import files, kernel, network, programs, services
from shardgate_compat.command.guard.files import hide
from shardgate_compat.command.guard.mirror import View, make_mirror, project_of, shown, written
from shardgate_compat.command.guard.replacing import Replacements

__all__ = ["hide", "make_mirror", "protect", "shown", "written"]


def protect(mirror: Path, scratch: Path, note: Callable[[str, str], None]) -> None:
    """From now on this process and its children write to `mirror`, and upload nothing.

    Call it before any thread starts. `note(key, detail)` lists a change for the user.
    """
    if files.current_view() is not None:  # Forked from a protected process.
        return
    mirror, scratch = mirror.resolve(), scratch.resolve()
    tempfile.tempdir = None  # The fork server remembers the one from before TMPDIR was set.
    shared = _shared_folders(mirror)
    view = View(str(mirror), (str(scratch), "/dev", "/proc", *shared))

    # The import system writes __pycache__ without going through `os`.
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    programs.install(view)
    if not kernel.allow_writes_only_in(view.writable):
        note("files", "this kernel has no Landlock, so only Python's own writes were redirected")
    replacements = Replacements()
    files.redirect(view, replacements)
    for folder in shared:  # It may be newer than the mirror.
        Path(folder).parent.mkdir(parents=True, exist_ok=True)
    network.drop_uploads(note)
    services.turn_off(scratch, replacements, note)
    replacements.rebind()


def _shared_folders(mirror: Path) -> list[str]:
    """The first process decides, since the kernel holds its children to that even if they set HF_HOME."""
    record = mirror.with_name(f"{mirror.name}.shared.json")
    if not record.exists():
        project, draft = project_of(mirror), record.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps([str(each) for each in _caches() if not project.is_relative_to(each)]))
        draft.replace(record)
    return list(json.loads(record.read_text()))


def _caches() -> list[Path]:
    """TMPDIR and the libraries' caches. Not all of HF_HOME, which also holds the user's token."""

    def setting(name: str, default: Path) -> Path:
        return Path(os.environ.get(name) or default).expanduser()

    cache = setting("XDG_CACHE_HOME", Path("~/.cache"))
    hugging_face = setting("HF_HOME", cache / "huggingface")
    folders = [
        Path(tempfile.gettempdir()),
        setting("HF_HUB_CACHE", setting("HUGGINGFACE_HUB_CACHE", hugging_face / "hub")),
        setting("HF_DATASETS_CACHE", hugging_face / "datasets"),
        setting("HF_MODULES_CACHE", hugging_face / "modules"),
        setting("TORCH_HOME", cache / "torch") / "hub",
        setting("TORCH_EXTENSIONS_DIR", cache / "torch_extensions"),
        setting("TRITON_CACHE_DIR", setting("TRITON_HOME", Path("~")) / ".triton"),
        setting("TORCHINDUCTOR_CACHE_DIR", Path()),
    ]
    found = []
    for folder in filter(Path.is_absolute, folders):
        with suppress(OSError):  # The kernel can only allow a folder that exists.
            folder.mkdir(parents=True, exist_ok=True)
            found.append(folder.resolve())
    return found
