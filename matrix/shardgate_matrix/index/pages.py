"""Reads the files that an index or a find-links place offers, from a page in JSON or HTML or a folder."""

from __future__ import annotations

import base64
import contextlib
import http.client
import json
import netrc
import os
import ssl
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass
from html.parser import HTMLParser
from typing import IO

from shardgate_matrix.cells.sources import CPU_INDEX, local_path

__all__ = ["IndexFile", "UnreadablePage", "read_page"]

_ACCEPT = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"
_MAX_BYTES = 64 << 20


class UnreadablePage(Exception):
    """The message says why, and may hold a URL's credentials."""


@dataclass(frozen=True)
class IndexFile:
    name: str
    requires_python: str = ""
    #: The reason, which may be empty. None if the file is not yanked.
    yanked: str | None = None
    uploaded: str = ""


def read_page(url: str, transport: dict[str, str], seconds: float) -> list[IndexFile]:
    """Nothing if there is no such page. `transport` is that of `Sources`."""
    try:
        path = local_path(url)
        if path is None:
            text = _download(url, transport, seconds)
        elif path.is_dir() and not (path / "index.html").is_file():
            return [IndexFile(file.name) for file in path.iterdir()]
        else:
            text = (path / "index.html" if path.is_dir() else path).read_text("utf-8-sig", "replace")
    except FileNotFoundError as error:
        if path is None:
            raise UnreadablePage(f"a certificate file is missing ({error})") from None
        return []
    except urllib.error.HTTPError as error:
        error.close()
        # PyTorch's indexes answer 403 for a package that they lack, and uv makes the same exception.
        pytorchs = urllib.parse.urlsplit(url).hostname == urllib.parse.urlsplit(CPU_INDEX).hostname
        if error.code == 404 or (error.code == 403 and pytorchs):
            return []
        raise UnreadablePage(f"HTTP {error.code} {error.reason}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UnreadablePage(str(getattr(error, "reason", error))) from None
    return _from_json(text) if text.lstrip().startswith("{") else _from_html(text)


class _Redirects(urllib.request.HTTPRedirectHandler):
    """As in pip, the login follows a redirect within one server. Python 3.10 does not know status 308."""

    http_error_308 = urllib.request.HTTPRedirectHandler.http_error_302

    def redirect_request(
        self,
        req: urllib.request.Request,
        fp: IO[bytes],
        code: int,
        msg: str,
        headers: http.client.HTTPMessage,
        newurl: str,
    ) -> urllib.request.Request | None:
        new = super().redirect_request(req, fp, 307 if code == 308 else code, msg, headers, newurl)
        login = req.get_header("Authorization")
        # Through a proxy, a request's `host` is the proxy's.
        if new and login and urllib.parse.urlsplit(newurl)[:2] == urllib.parse.urlsplit(req.full_url)[:2]:
            new.add_unredirected_header("Authorization", login)
        return new


def _download(url: str, transport: dict[str, str], seconds: float) -> str:
    parts = urllib.parse.urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    request = urllib.request.Request(parts._replace(netloc=host).geturl(), headers={"Accept": _ACCEPT})
    if login := _login(parts):
        # Unredirected, so that the password does not follow a redirect to another host.
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
    context = ssl.create_default_context(cafile=transport.get("SSL_CERT_FILE"))
    if certificate := transport.get("SSL_CLIENT_CERT") or os.environ.get("SSL_CLIENT_CERT"):
        context.load_cert_chain(certificate)
    if {host, parts.hostname} & set(transport.get("UV_INSECURE_HOST", "").split()):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    proxy = transport.get("HTTP_PROXY")
    opener = urllib.request.build_opener(
        _Redirects(),
        urllib.request.HTTPSHandler(context=context),
        urllib.request.ProxyHandler({"http": proxy, "https": proxy} if proxy else None),
    )
    with opener.open(request, timeout=seconds) as response:
        body: bytes = response.read(_MAX_BYTES + 1)
        if len(body) > _MAX_BYTES:
            raise UnreadablePage(f"the page is larger than {_MAX_BYTES >> 20} MB")
        if response.length:
            raise UnreadablePage("the page was cut short")
    return body.decode("utf-8-sig", "replace")


def _login(parts: urllib.parse.SplitResult) -> str:
    if parts.username or parts.password:
        return urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(parts.hostname or ""):
            return f"{entry[0]}:{entry[2]}"
    return ""


def _from_json(text: str) -> list[IndexFile]:
    try:
        return [
            IndexFile(
                str(file["filename"]),
                str(file.get("requires-python") or ""),
                (yanked if isinstance(yanked, str) else "") if (yanked := file.get("yanked")) else None,
                str(file.get("upload-time") or ""),
            )
            for file in json.loads(text)["files"]
        ]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise UnreadablePage("the answer is not a package's page") from None


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.files: list[IndexFile] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        link = {name: value or "" for name, value in attrs}
        if tag == "a" and "href" in link:
            name = urllib.parse.unquote(link["href"].partition("#")[0].partition("?")[0].rpartition("/")[2])
            python, uploaded = link.get("data-requires-python", ""), link.get("data-upload-time", "")
            self.files.append(IndexFile(name, python, link.get("data-yanked"), uploaded))


def _from_html(text: str) -> list[IndexFile]:
    links = _Links()
    links.feed(text)
    return links.files
