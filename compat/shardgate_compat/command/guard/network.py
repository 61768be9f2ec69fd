"""Lets Python download, and drops whatever else it sends.

The common HTTP clients get a made-up success without connecting, so that the script goes on. Anything
else is dropped at the socket. The sockets of gloo, NCCL and torch's stores are native, and so unaffected.
"""

from __future__ import annotations

import io
import re
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from shardgate_compat.patches import around, when_imported

_REQUEST = re.compile(rb"([A-Z]+) (\S+) HTTP/")
_TLS_HANDSHAKE = b"\x16\x03"
_SUCCESS = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n{}"
#: Whether a request, given by its method and address, is dropped.
Drops = Callable[[str, object], bool]


def drop_uploads(note: Callable[[str, str], None]) -> None:
    tell = cache(partial(note, "network", "only downloads were sent, and other requests were dropped"))

    def drops(method: str, url: object) -> bool:
        if method.upper() in ("GET", "HEAD", "OPTIONS", "CONNECT") or "/paths-info/" in str(url):
            return False
        tell()
        return True

    _sockets(drops)
    clients = {"http.client": _http, "urllib3": _urllib3, "httpx": _httpx, "httpx2": _httpx}
    for name, patch in (clients | {"aiohttp": _aiohttp}).items():
        when_imported(name, partial(patch, drops))


def _sockets(drops: Drops) -> None:
    downloading: weakref.WeakSet[Any] = weakref.WeakSet()

    def send(original: Any, self: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "family", socket.AF_INET) not in (socket.AF_INET, socket.AF_INET6):
            return original(self, data, *args, **kwargs)
        if original.__name__ == "sendmsg":
            data = [content := b"".join(data)]
        else:
            content = data.read() if original.__name__ == "sendfile" else bytes(data)
        if request := _REQUEST.match(content):
            (downloading.discard if drops(*map(bytes.decode, request.groups())) else downloading.add)(self)
        elif content.startswith(_TLS_HANDSHAKE):  # asyncio's TLS, whose plain text SSLObject.write sees.
            downloading.add(self)
        if not content or self in downloading or not drops("", ""):
            return original(self, data, *args, **kwargs)
        with suppress(OSError, TypeError):  # No answer will come, so nobody should wait for one.
            socket.socket.shutdown(self, socket.SHUT_RD)
        return None if original.__name__ == "sendall" else len(content)

    def encrypted(ssl: Any) -> None:
        for owner, name in ((ssl.SSLSocket, "send"), (ssl.SSLSocket, "write"), (ssl.SSLObject, "write")):
            around(owner, name)(send)

    for name in ("send", "sendall", "sendto", "sendmsg", "sendfile"):
        around(socket.socket, name)(send)
    when_imported("ssl", encrypted)


def _http(drops: Drops, client: Any) -> None:
    @around(client.HTTPConnection, "putrequest")
    def _(original: Any, self: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
        if drops(method, url):
            self.close()
            nothing = dict.fromkeys(("sendall", "settimeout", "close"), lambda *_: None)
            self.sock = SimpleNamespace(makefile=lambda *_: io.BytesIO(_SUCCESS), **nothing)
        return original(self, method, url, *args, **kwargs)


def _urllib3(drops: Drops, urllib3: Any) -> None:
    @around(urllib3.HTTPConnectionPool, "urlopen")
    def _(original: Any, self: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
        if drops(method, url):
            return urllib3.HTTPResponse(io.BytesIO(b"{}"), status=200, preload_content=False)
        return original(self, method, url, *args, **kwargs)


def _httpx(drops: Drops, httpx: Any) -> None:
    @around(httpx.HTTPTransport, "handle_request")
    def _(original: Any, self: Any, request: Any) -> Any:
        return httpx.Response(200, json={}) if drops(request.method, request.url) else original(self, request)

    @around(httpx.AsyncHTTPTransport, "handle_async_request")
    async def _(original: Any, self: Any, request: Any) -> Any:
        dropped = drops(request.method, request.url)
        return httpx.Response(200, json={}) if dropped else await original(self, request)


def _aiohttp(drops: Drops, aiohttp: Any) -> None:
    from unittest import mock  # Slow to import, and few jobs come here.

    @around(aiohttp.ClientSession, "_request")
    async def _(original: Any, self: Any, method: str, url: Any, *args: Any, **kwargs: Any) -> Any:
        if not drops(method, url):
            return await original(self, method, url, *args, **kwargs)
        response = mock.MagicMock(aiohttp.ClientResponse, status=200, ok=True, headers={})
        response.__aenter__.return_value = response
        response.json.return_value, response.text.return_value, response.read.return_value = {}, "{}", b"{}"
        return response
