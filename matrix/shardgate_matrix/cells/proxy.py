"""The proxy through which a command reaches the network: it fetches downloads, and drops everything else.

To tell the two apart it must read the requests, so it ends TLS itself, with an authority that only the
command trusts and whose key is never written. It checks the real server's certificate in the command's place.
"""

from __future__ import annotations

import contextlib
import functools
import io
import re
import socket
import ssl
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import trustme

from shardgate_compat.protocol.proxy import ProxyFolder

#: Requests that only read, although they are POSTs: the Hub's list of files, and git's fetch.
_READING_POST = re.compile(r"/paths-info(/|$)|/git-upload-pack$")
_OF_ONE_CONNECTION = (
    *("connection", "keep-alive", "proxy-connection", "proxy-authorization"),
    *("te", "transfer-encoding", "upgrade", "expect"),
)
_TLS_HANDSHAKE = b"\x16"
_BLOCK_BYTES = 1 << 20
#: A client of another protocol may wait for the server to speak first.
_FIRST_BYTE_SECONDS = 10
_STOP_POLL_SECONDS = 0.01


@contextlib.contextmanager
def download_proxy(folder: ProxyFolder, cache: Path) -> Iterator[None]:
    folder.path.mkdir()
    with _Server(folder, cache) as server:
        server.authority.cert_pem.write_to_path(folder.authority)
        folder.port_file.write_text(str(server.server_address[1]))
        threading.Thread(target=server.serve_forever, args=(_STOP_POLL_SECONDS,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _Server(ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN

    def __init__(self, folder: ProxyFolder, cache: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.cache, self.authority = folder, cache, trustme.CA()
        self.context_for = functools.cache(self._context_for)

    def server_bind(self) -> None:
        self.socket.bind(self.server_address)  # HTTPServer's own looks up the host's name, which can be slow.
        self.server_address = self.socket.getsockname()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """The client sees its connection end."""

    def _context_for(self, host: str) -> ssl.SSLContext:
        def choose(connection: Any, name: str | None, _: Any) -> None:
            connection.context = self.context_for(name or host)

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.authority.issue_cert(host).configure_cert(context)
        context.sni_callback = choose
        return context


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def setup(self) -> None:
        self._accept("127.0.0.1")

    def do_CONNECT(self) -> None:
        self.send_response_only(200)
        self.end_headers()
        self._accept(urlsplit(f"//{self.path}").hostname or "")
        self.close_connection = False

    def _accept(self, host: str) -> None:
        """Read what follows on this connection, through TLS if it starts with a handshake."""
        self.request.settimeout(_FIRST_BYTE_SECONDS)
        first = self.request.recv(1, socket.MSG_PEEK)
        self.request.settimeout(None)
        self._scheme = "https" if first == _TLS_HANDSHAKE else "http"
        if first == _TLS_HANDSHAKE:
            self.request = self.server.context_for(host).wrap_socket(self.request, server_side=True)
        elif not first.isupper():
            raise ConnectionError("This is not HTTP.")
        super().setup()

    def finish(self) -> None:
        super().finish()
        self.request.close()

    def _answer(self) -> None:
        url = self.path
        if url.startswith("/"):
            url = f"{self._scheme}://{self.headers['Host']}{url}"
        if self.command == "POST" and _READING_POST.search(urlsplit(url).path):
            self._forward(url, b"".join(self._body()))
            return
        for _ in self._body():
            pass
        if self.command in ("GET", "HEAD", "OPTIONS"):
            self._forward(url, None)
        else:
            self.server.folder.dropped.touch()
            self._reply(
                200, [("Content-Type", "application/json"), ("Content-Length", "2")], io.BytesIO(b"{}")
            )

    do_GET = do_HEAD = do_OPTIONS = do_POST = do_PUT = do_PATCH = do_DELETE = _answer

    def _body(self) -> Iterator[bytes]:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            yield from self._blocks(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            yield from self._blocks(size)
            self.rfile.readline()
        while self.rfile.readline().strip():
            pass

    def _blocks(self, size: int) -> Iterator[bytes]:
        while size and (block := self.rfile.read(min(size, _BLOCK_BYTES))):
            size -= len(block)
            yield block

    def _forward(self, url: str, body: bytes | None) -> None:
        from shardgate_matrix.cells.downloads import Unreachable, fetch  # requests is slow to import.

        headers = {}
        for name, value in self.headers.items():
            if name.lower() not in (*_OF_ONE_CONNECTION, "content-length"):
                headers[name] = value
        try:
            with fetch(self.command, url, headers, body, self.server.cache) as answer:
                self._reply(answer.status, answer.headers, answer.body)
        except Unreachable as error:
            self.send_error(502, f"shardgate could not fetch this ({error})")

    def _reply(self, status: int, headers: list[tuple[str, str]], body: Any) -> None:
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in _OF_ONE_CONNECTION:
                self.send_header(name, value)
        has_body = self.command != "HEAD" and status not in (204, 304)
        is_chunked = has_body and not any(name.lower() == "content-length" for name, _ in headers)
        if is_chunked:  # So that a download which breaks off does not look whole.
            self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        while has_body and (block := body.read(_BLOCK_BYTES)):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(block), block) if is_chunked else block)
        if is_chunked:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, format: str, *args: Any) -> None:
        """An address may hold a secret."""
