"""Reads the files that an index or a find-links place offers, from a page in JSON or HTML or a folder."""

from __future__ import annotations

import contextlib
import json
import os
import re
import ssl
import warnings
from datetime import datetime
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from pypi_simple import (
    ACCEPT_JSON_PREFERRED,
    DistributionPackage,
    Link,
    UnsupportedRepoVersionError,
    parse_links_stream,
)
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import InsecureRequestWarning

from shardgate_matrix.cells.sources import CPU_INDEX, local_path

_MAX_BYTES = 64 << 20
_ARCHIVES = (".whl", ".tar.gz", ".zip", ".tar.bz2", ".tgz", ".egg")
#: What indexes and file servers put on a page, even if it has no files.
_LISTING = re.compile(
    r"pypi:repository-version|links for|simple index|index of|directory listing", re.IGNORECASE
)
_RETRY = Retry(
    3,
    connect=0,
    other=0,
    status_forcelist=(429, 500, 502, 503, 504),
    backoff_factor=0.25,
    raise_on_status=False,
)

# Whoever names a trusted host has chosen that.
warnings.filterwarnings("ignore", category=InsecureRequestWarning)


class UnreadablePage(Exception):
    """The message says why, and may hold a URL's credentials."""


def read_page(url: str, transport: dict[str, str], seconds: float) -> list[DistributionPackage]:
    """Nothing if there is no such page. `transport` is that of `Sources`."""
    try:
        if (path := local_path(url)) is None:
            body = _download(url, transport, seconds)
        elif path.is_dir() and not (path / "index.html").is_file():
            return [_linked(Link("", file.as_uri(), {})) for file in path.iterdir()]
        else:
            body = (path / "index.html" if path.is_dir() else path).read_bytes() if path.exists() else None
    except (OSError, ValueError) as error:
        cause: BaseException = error
        while inner := cause.__cause__ or cause.__context__:  # The outer ones repeat the URL.
            cause = inner
        raise UnreadablePage(str(cause)) from None
    if body is None:
        return []
    text = body.decode("utf-8-sig", "replace")
    try:
        if not text.lstrip().startswith("{"):
            return _links_in(text)
        files = json.loads(text)["files"]
        return [DistributionPackage.from_json_data({"url": "", "hashes": {}, **file}) for file in files]
    except (KeyError, RecursionError, TypeError, UnsupportedRepoVersionError, ValueError):
        raise UnreadablePage("the answer is not a package's page") from None


def _links_in(page: str) -> list[DistributionPackage]:
    """A proxy or an index may answer with a login page and status 200, which must not read as no releases."""
    files = [_linked(link) for link in parse_links_stream([page])]
    if _LISTING.search(page) or any(file.filename.endswith(_ARCHIVES) for file in files):
        return files
    raise UnreadablePage("the answer is not a package's page, and may be a login page")


def _linked(link: Link) -> DistributionPackage:
    """On a find-links page the link's text may be anything, so the name comes from its address."""
    file = DistributionPackage.from_link(link)
    file.filename = unquote(urlsplit(link.url).path.rpartition("/")[2])
    with contextlib.suppress(ValueError):
        # Always UTC. Python 3.10 reads neither the Z nor every length of fraction.
        file.upload_time = datetime.fromisoformat(f"{link.attrs.get('data-upload-time', '')[:19]}+00:00")
    return file


class _Adapter(HTTPAdapter):
    """Trusts the system's certificates as well as requests' own, as pip does."""

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, pool = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, {**pool, "ssl_context": ssl.create_default_context()} if verify is True else pool


def _download(url: str, transport: dict[str, str], seconds: float) -> bytes | None:
    parts = urlsplit(url)
    is_trusted = {parts.netloc.rpartition("@")[2], parts.hostname} & {
        *transport.get("UV_INSECURE_HOST", "").split()
    }
    proxy = None if requests.utils.should_bypass_proxies(url, None) else transport.get("HTTP_PROXY")
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, _Adapter(max_retries=_RETRY))
        response = session.get(
            url,
            headers={"Accept": ACCEPT_JSON_PREFERRED},
            # Named, since requests would let .netrc overrule the login in the URL.
            auth=(unquote(parts.username), unquote(parts.password or "")) if parts.username else None,
            proxies={"http": proxy, "https": proxy} if proxy else None,
            verify=not is_trusted
            and (transport.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_FILE") or True),
            cert=transport.get("SSL_CLIENT_CERT") or os.environ.get("SSL_CLIENT_CERT"),
            timeout=seconds,
            stream=True,
        )
        # PyTorch's indexes answer 403 for a package that they lack, and uv makes the same exception.
        if response.status_code in ((403, 404) if parts.hostname == urlsplit(CPU_INDEX).hostname else (404,)):
            return None
        if response.status_code != 200:
            raise UnreadablePage(f"HTTP {response.status_code} {response.reason}")
        body = bytearray()
        for block in response.iter_content(1 << 20):
            body += block
            if len(body) > _MAX_BYTES:
                raise UnreadablePage(f"the page is larger than {_MAX_BYTES >> 20} MiB")
    return bytes(body)
