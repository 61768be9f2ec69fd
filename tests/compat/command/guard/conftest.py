import contextlib
import os
import pickle
import ssl
import subprocess
import sys
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from shardgate_compat.command.guard import make_mirror
from shardgate_compat.command.guard.mirror import View
from shardgate_compat.command.guard.monitor import Monitor
from shardgate_compat.protocol.proxy import PROXY_VARIABLE, ProxyFolder
from shardgate_matrix.cells.proxy import download_proxy

START = """
import os, pickle, sys
from pathlib import Path
from shardgate_compat.command import guard
VIEW, confinement = guard.{view!r}, pickle.loads({given!r})
if confinement:
    guard.kernel.confine(confinement, VIEW.writable)
guard.redirect(VIEW, lambda key, detail: print(f"note {{key}}: {{detail}}"))
HOME = Path.home()
"""


class Home:
    """A user's home folder with a project in it, and a way to run protected code there."""

    def __init__(self, root):
        self.path, self.scratch, self.cache = root / "home", root / "scratch", root / "cache"
        self.project, self.mirror = self.path / "project", self.scratch / "mirror"
        self.confined, self.records_reads, self.notes = True, False, []
        self.proxy = ProxyFolder(root / "proxy")
        for name in ("project/train.log", "project/out/step-1/weights", "runs/step-1/weights", "data/rows"):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text("old")
        (self.project / "helper.py").write_text("VALUE = 1")
        (self.project / "absolute").symlink_to(self.path / "runs")
        (self.project / "relative").symlink_to("../data")
        (self.path / "runs/latest").symlink_to("step-1")
        (self.project / "hard").hardlink_to(self.path / "data/rows")
        (self.scratch / "tmp").mkdir(parents=True)

    def snapshot(self):
        return {
            path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
            for path in (self.path, *self.path.rglob("*"))
        }

    @contextlib.contextmanager
    def start(self, code, *, imports="", environment=None, **options):
        if not self.mirror.exists():
            self.directory = make_mirror(self.mirror, self.project, **options)
        view = View(str(self.mirror), (str(self.scratch),))
        self.monitor = Monitor(view, self.proxy.port, lambda key, _: self.notes.append(key))
        caches = dict.fromkeys(("XDG_CACHE_HOME", "HF_HOME"), str(self.path / "cache"))
        folders = {"HOME": str(self.path), "TMPDIR": str(self.scratch / "tmp"), **caches}
        with self.monitor.running(records_reads=self.records_reads) as confinement:
            start = START.format(view=view, given=pickle.dumps(confinement if self.confined else None))
            # The shell stands where the launcher's server does: the job is what runs under it.
            yield subprocess.Popen(
                [
                    "/bin/sh",
                    "-c",
                    '"$@"; exit',
                    "sh",
                    sys.executable,
                    "-c",
                    imports + start + textwrap.dedent(code),
                ],
                cwd=self.directory,
                env={
                    "PATH": os.defpath,
                    PROXY_VARIABLE: str(self.proxy.path),
                    **folders,
                    **(environment or {}),
                },
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )

    def run(self, code, **options):
        """Returns the output, once the code has succeeded and left the home folder as it was."""
        before = self.snapshot()
        with self.start(code, **options) as process:
            output = process.communicate()[0]
        assert self.snapshot() == before
        assert process.returncode == 0, output
        return output


@pytest.fixture
def home(tmp_path: Path):
    home = Home(tmp_path)
    with download_proxy(home.proxy, home.cache):
        yield home


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(f"{self.command} {self.path}")
        self.send_response(200 if self.path.startswith(("/file", "/api/paths-info")) else 404)
        self.send_header("Content-Length", "4")
        if self.path == f"/file/tagged-in-{self.command}":
            self.send_header("ETag", f'"{self.server.content.hex()}"')
        elif self.path.startswith("/file/with-tag/"):
            self.send_header("ETag", Path(self.path.partition("?")[0]).name)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(self.server.content)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(request, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        scheme, pem = getattr(request, "param", "http"), str(tmp_path / "server.pem")
        server.seen, server.content = [], b"real"
        server.environment = {"URL": f"{scheme}://127.0.0.1:{server.server_port}"}
        if scheme == "https":
            options = "-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
            subprocess.run(["openssl", "req", *options.split(), "-keyout", pem, "-out", pem], check=True)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            server.socket = context.wrap_socket(server.socket, server_side=True)
            monkeypatch.setenv("REQUESTS_CA_BUNDLE", pem)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
