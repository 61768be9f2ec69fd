"""Digests of files, which take little time however large a file is."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

LENGTH = 20
PYPROJECT = "pyproject.toml"
#: Of a larger file, only the size and some blocks are in the digest.
LARGE_BYTES = 8 << 20
_BLOCKS, _BLOCK_BYTES = 64, 4096
_TABLE_HEADER = re.compile(rb"""\[\[?\s*([\w."' -]+?)\s*\]\]?\s*(#.*)?""")


def digest_of(parts: Iterable[object]) -> str:
    return _hashed(os.fsencode("\0".join(map(str, parts))))


def file_digest(path: Path, status: os.stat_result) -> str:
    try:
        return _file_digest(path, status.st_size, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
    except OSError:
        return "unreadable"


@functools.cache
def _file_digest(path: Path, size: int, _revision: object) -> str:
    """The last argument only keeps the cache from answering for a file that has been written since."""
    if size <= LARGE_BYTES:
        content = path.read_bytes()
        if path.name == PYPROJECT:
            content = _without_our_table(content)
        # As git has it, so that to commit a file is not to change it.
        return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()[:LENGTH]
    with path.open("rb") as file:
        starts = (number * (size - _BLOCK_BYTES) // (_BLOCKS - 1) for number in range(_BLOCKS))
        blocks = b"".join(os.pread(file.fileno(), _BLOCK_BYTES, start) for start in starts)
    return _hashed(b"%d " % size + blocks)


def _without_our_table(toml: bytes) -> bytes:
    """A new waiver must not make the evidence stale that it is for. Python 3.10 has no parser of TOML."""
    kept, is_ours = [], False
    for line in map(bytes.strip, toml.splitlines()):
        if header := _TABLE_HEADER.fullmatch(line):
            is_ours = header[1].split(b".")[:2] == [b"tool", b"shardgate"]
        if line and not is_ours and not line.startswith(b"#"):
            kept.append(line)
    return b"\n".join(kept)


def _hashed(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:LENGTH]
