import os
import ssl
import subprocess
import sys
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from shardgate_compat.command.guard import make_mirror

START = """
import os, sys
from pathlib import Path
from shardgate_compat.command import guard
if not {landlock}:
    guard.kernel.allow_writes_only_in = lambda folders: False
guard.protect(Path({mirror!r}), Path({scratch!r}), lambda key, detail: print(f"note {{key}}: {{detail}}"))
HOME = Path.home()
"""


class Home:
    """A user's home folder with a project in it, and a way to run protected code there."""

    def __init__(self, root):
        self.path, self.scratch, self.cache = root / "home", root / "scratch", root / "cache"
        self.project, self.mirror = self.path / "project", self.scratch / "mirror"
        self.landlock = True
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

    def start(self, code, *, imports="", environment=None, **options):
        if not self.mirror.exists():
            self.directory = make_mirror(self.mirror, self.project, **options)
        start = START.format(landlock=self.landlock, mirror=str(self.mirror), scratch=str(self.scratch))
        caches = dict.fromkeys(("XDG_CACHE_HOME", "HF_HOME", "TRITON_HOME"), str(self.cache))
        folders = {"HOME": str(self.path), "TMPDIR": str(self.scratch / "tmp"), **caches}
        return subprocess.Popen(
            [sys.executable, "-c", imports + start + textwrap.dedent(code)],
            cwd=self.directory,
            env={"PATH": os.defpath, **folders, **(environment or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, code, **options):
        """Returns the output, once the code has succeeded and left the home folder as it was."""
        before = self.snapshot()
        process = self.start(code, **options)
        output = process.communicate()[0]
        assert self.snapshot() == before
        assert process.returncode == 0, output
        return output


@pytest.fixture
def home(tmp_path: Path):
    return Home(tmp_path)


@pytest.fixture(params=[True, False], ids=["landlock", "no-landlock"])
def any_kernel(home, request):
    home.landlock = request.param


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(f"{self.command} {self.path}")
        self.send_response(200 if self.path.startswith(("/file", "/api/paths-info")) else 404)
        self.send_header("Content-Length", "4")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(b"real")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(request, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        scheme, pem = getattr(request, "param", "http"), str(tmp_path / "server.pem")
        server.seen = []
        server.environment = {"URL": f"{scheme}://127.0.0.1:{server.server_port}"}
        if scheme == "https":
            options = "-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
            subprocess.run(["openssl", "req", *options.split(), "-keyout", pem, "-out", pem], check=True)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            server.socket = context.wrap_socket(server.socket, server_side=True)
            server.environment |= {"SSL_CERT_FILE": pem, "REQUESTS_CA_BUNDLE": pem}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
