"""Fetches for the proxy, and keeps what it fetched, so that a download is paid for once.

A kept copy is used only after the server has confirmed it, with the command's own credentials. The command
cannot write here, so nothing that it computed outlives a check.
"""

from __future__ import annotations

import contextlib
import os
import re
import ssl
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import requests
from requests.adapters import HTTPAdapter

from shardgate_matrix.cells.cache import digest

#: For connecting. Reading may take as long as the command's own deadline allows.
_CONNECT_SECONDS = 10
_HASH = re.compile(r"[0-9a-fA-F]{32}")
#: It keeps connections open between requests, and adds no cookie or login of its own.
_ADAPTER = HTTPAdapter(pool_maxsize=32)


class Unreachable(Exception):
    """The message names only the kind of failure, for an address may hold a secret."""


@dataclass(frozen=True)
class Answer:
    status: int
    headers: list[tuple[str, str]]
    #: Has ``read(size)``, which gives the bytes as the server encoded them.
    body: Any


@contextlib.contextmanager
def fetch(
    method: str, url: str, headers: Mapping[str, str], body: bytes | None, cache: Path
) -> Iterator[Answer]:
    is_whole_file = method == "GET" and "range" not in map(str.lower, headers)
    announced, kept = None, None
    if is_whole_file:
        with contextlib.suppress(Unreachable), _send("HEAD", url, headers, None) as announced:
            kept = _kept_copy(cache, url, announced)
        if announced is not None and kept and kept.exists():
            yield from _from_file(kept, announced)
            return
    with _send(method, url, headers, body) as response, contextlib.ExitStack() as stack:
        # Some servers name the content only in the answer to a HEAD, and others refuse a HEAD.
        is_as_announced = announced is not None and _shape(announced) == _shape(response)
        if is_whole_file and not (kept and is_as_announced):
            kept = _kept_copy(cache, url, response)
        if kept and kept.exists():
            yield from _from_file(kept, response)
            return
        source: Any = response.raw
        if kept:
            with contextlib.suppress(OSError):  # A cache that cannot be written costs only time.
                cache.mkdir(mode=0o700, parents=True, exist_ok=True)
                draft = stack.enter_context(tempfile.NamedTemporaryFile(dir=cache, buffering=0))
                source = _Keeping(response, draft, kept)
        yield Answer(response.status_code, list(response.raw.headers.items()), source)


def _send(method: str, url: str, headers: Mapping[str, str], body: bytes | None) -> requests.Response:
    try:
        request = requests.Request(method, url, headers=dict(headers), data=body).prepare()
        request.url = url  # Quoting it anew would break a signature.
        with requests.Session() as session:
            settings = session.merge_environment_settings(url, {}, True, None, None)
        if settings["verify"] is True:
            settings["verify"] = ssl.get_default_verify_paths().cafile or True
        return _ADAPTER.send(request, timeout=(_CONNECT_SECONDS, None), **settings)
    except requests.RequestException as error:
        raise Unreachable(type(error).__name__) from None


def _shape(response: requests.Response) -> tuple[int, str | None, str | None]:
    headers = response.headers
    return response.status_code, headers.get("Content-Length"), headers.get("Content-Encoding")


def _kept_copy(cache: Path, url: str, response: requests.Response) -> Path | None:
    """Where this very content is kept. None if the server does not say enough to know it again."""
    tag, time = response.headers.get("ETag"), response.headers.get("Last-Modified")
    status, length, encoding = _shape(response)
    if status != 200 or not length or not (tag or time):
        return None
    # A signed address has another query each time. But a query may also choose the file, and only a tag
    # that is a hash tells two files apart: nginx makes its tags from the time and the size.
    if tag and _HASH.search(tag):
        url = url.partition("?")[0]
    return cache / digest([url, tag or [url, time], length, encoding])


def _from_file(kept: Path, response: requests.Response) -> Iterator[Answer]:
    with contextlib.suppress(OSError):
        os.utime(kept)  # For pruning.
    with kept.open("rb") as file:
        yield Answer(200, list(response.raw.headers.items()), file)


@dataclass
class _Keeping:
    """Reads a response, and keeps it once it is whole."""

    response: requests.Response
    draft: IO[bytes]
    place: Path
    _is_intact: bool = True

    def read(self, size: int) -> bytes:
        block: bytes = self.response.raw.read(size)
        try:
            self._is_intact = self._is_intact and self.draft.write(block) == len(block)
            if (
                block
                and self._is_intact
                and self.draft.tell() == int(self.response.headers["Content-Length"])
            ):
                self.place.hardlink_to(self.draft.name)
        except OSError:  # The disk is full, or another rank was faster.
            self._is_intact = False
        return block
