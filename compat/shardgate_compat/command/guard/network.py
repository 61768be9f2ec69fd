"""Sends the job's HTTP through the download proxy, which is all of the network that it may reach."""

from __future__ import annotations

import errno
import os
import socket
from typing import Any

from shardgate_compat.patches import around, when_imported
from shardgate_compat.protocol.proxy import ProxyFolder

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
_BYPASS_VARIABLES = ("no_proxy", "NO_PROXY", "all_proxy", "ALL_PROXY")
_TRUST_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE"),
    *("PIP_CERT", "NODE_EXTRA_CA_CERTS"),
)


def use_proxy(proxy: ProxyFolder) -> None:
    port, authority = proxy.port, str(proxy.authority)
    for name in _BYPASS_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(dict.fromkeys(_PROXY_VARIABLES, f"http://127.0.0.1:{port}"))
    os.environ.update(dict.fromkeys(_TRUST_VARIABLES, authority))

    # Not every Python client reads those variables.
    @around(socket.socket, "connect")
    def connect(original: Any, client: socket.socket, address: Any) -> None:
        try:
            original(client, address)
        except OSError as error:
            if error.errno != errno.EACCES or client.family not in (socket.AF_INET, socket.AF_INET6):
                raise
            original(client, ("127.0.0.1" if client.family == socket.AF_INET else "::ffff:127.0.0.1", port))

    def trust(original: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        context.load_verify_locations(authority)
        return original(context, *args, **kwargs)

    when_imported("ssl", lambda ssl: around(ssl.SSLContext, "wrap_socket")(trust))
    when_imported("ssl", lambda ssl: around(ssl.SSLContext, "wrap_bio")(trust))
