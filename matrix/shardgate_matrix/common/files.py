"""Reading the files that users give us, and writing ours so that nobody sees half of one."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.secrets import masked_data


def nearest_project(start: Path) -> Path | None:
    """The first folder from `start` up that has a ``pyproject.toml``."""
    return next((folder for folder in (start, *start.parents) if (folder / "pyproject.toml").is_file()), None)


def read_text(path: Path, *, limit: int) -> str:
    """A user's text file of at most `limit` bytes, with no byte-order mark and Unix line endings."""
    raw = bytearray()
    try:
        with path.open("rb") as file:
            require_at_most(limit, os.fstat(file.fileno()).st_size, path)
            # A pipe has no size, and one read of the whole limit would reserve that much.
            while chunk := file.read(1 << 20):
                raw += chunk
                require_at_most(limit, len(raw), path)
    except (OSError, ValueError) as error:
        raise BadInput(f"{path}: cannot be read: {_why(error)}.") from None
    return decoded(bytes(raw), path)


def decoded(raw: bytes, path: Path) -> str:
    # A Windows editor's accent in a comment is no reason to refuse a file.
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    if "\0" in text:
        raise BadInput(f"{path}: is not a text file. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def require_at_most(limit: int, size: int, path: Path) -> None:
    if size > limit:
        power = min((limit.bit_length() - 1) // 10, 3)
        amount = f"{limit / 1024**power:g} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"
        raise BadInput(f"{path}: is larger than the limit of {amount}. Is it the right file?")


def require_writable(path: Path) -> None:
    """Raise `BadInput` now if `write_atomic` would fail after a long run. Changes nothing."""
    try:
        if path.is_dir():
            raise BadInput(f"{path}: is a folder. Name a file.")
        if not _is_stream(path):
            draft = _draft_for(_real(path))
            draft.touch(exist_ok=False)
            draft.unlink()
    except FileNotFoundError:
        raise BadInput(f"{path}: cannot be written: there is no folder {path.parent}.") from None
    except (OSError, ValueError) as error:
        raise BadInput(f"{path}: cannot be written: {_why(error)}.") from None


def json_text(data: object) -> str:
    """What ``--json`` writes, without secrets."""
    return json.dumps(masked_data(data), indent=2, allow_nan=False) + "\n"


def write_atomic(path: Path, text: str) -> None:
    """Replace the file whole or leave it as it was. Its permissions, and links to it, are kept."""
    data = text.encode()
    try:
        if _is_stream(path):
            path.write_bytes(data)
        else:
            replace_file(_real(path), data)
    except OSError as error:
        raise BadInput(f"{path}: cannot be written: {_why(error)}.") from None


def replace_file(target: Path, data: bytes) -> None:
    """For a file of our own, where a failure is no bad input but an `OSError`."""
    draft = _draft_for(target)
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A pipe or device is written to. Renaming a file over it would destroy it."""
    return path.exists() and not path.is_file()


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _draft_for(target: Path) -> Path:
    return target.with_name(f".shardgate-{os.urandom(6).hex()}.tmp")


def _why(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).lower()
