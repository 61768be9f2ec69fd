"""Tiny real wheels, an index on loopback, and a small environment whose versions cells keep."""

import base64
import contextlib
import functools
import hashlib
import http.server
import os
import subprocess
import sys
import threading
import time
import zipfile

import psutil
import uv

from shardgate_matrix.cells import prepare_cell


def wheel(folder, name, version, *requires, files=None, python=">=3", code=""):
    """Write a wheel whose package knows its version."""
    info = f"{name}-{version}.dist-info"
    headers = [f"Name: {name}", f"Version: {version}", f"Requires-Python: {python}"]
    headers += [f"Requires-Dist: {requirement}" for requirement in requires]
    content = {
        f"{name}/__init__.py": f"__version__ = {version!r}\n{code}",
        f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *headers, ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **{path.format(info=info): text for path, text in (files or {}).items()},
    }
    rows = [f"{path},sha256={_hash(text)},{len(text)}\n" for path, text in content.items()]
    content[f"{info}/RECORD"] = "".join(rows) + f"{info}/RECORD,,\n"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in content.items():
            archive.writestr(member, text)
    return path


def _hash(text):
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=").decode()


def run_uv(*arguments):
    subprocess.run([uv.find_uv_bin(), "--quiet", "--offline", *arguments], check=True)


def output(python, code):
    return subprocess.check_output([python, "-I", "-c", code], text=True).strip()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited a minute"
        time.sleep(0.02)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Shop:
    """A find-links folder, a cache, and a baseline with a torch that no index offers."""

    def __init__(self, root, monkeypatch):
        self.root, self.wheels, self.cache = root, root / "wheels", root / "cache"
        self.python = root / "baseline" / "bin" / "python"
        self.said = []
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            monkeypatch.delenv(name)
        settings = {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": self.wheels.as_uri(),
            "SHARDGATE_CACHE": self.cache,
            "SHARDGATE_TORCH_INDEX": "",
            "UV_CACHE_DIR": root / "uv",
            "UV_HTTP_RETRIES": "0",
            "UV_NO_CONFIG": "1",
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        own = root / "own"
        basics = [wheel(self.wheels, name, "1.0") for name in ("hjson", "numpy", "packaging", "setuptools")]
        script = {"{info}/entry_points.txt": "[console_scripts]\ntorchrun = torch:main\n"}
        run_uv("venv", "--python", sys.executable, root / "baseline")
        self.install(
            *basics,
            wheel(
                own,
                "torch",
                "2.5.0a0+git1",
                files=script,
                code="import sys\nmain = lambda: print(sys.prefix)",
            ),
            wheel(own, "unrelated", "1.0"),
            wheel(self.wheels, "hub", "2.0"),
            wheel(self.wheels, "trainer", "2.0", "hub>=2", "torch"),
        )
        wheel(self.wheels, "hub", "1.0")
        wheel(self.wheels, "hub", "3.0")
        wheel(self.wheels, "torch", "2.9.0")
        wheel(self.wheels, "trainer", "0.5")
        wheel(self.wheels, "trainer", "1.0", "hub<2", "torch")
        wheel(self.wheels, "trainer", "3.0", "hub", "torch")

    def install(self, *wheels):
        run_uv("pip", "install", "--python", self.python, "--no-deps", *wheels)

    def cell(self, *requirements, needs=("torch",)):
        return prepare_cell(requirements, python=str(self.python), needs=needs, progress=self.said.append)

    def start(self, requirement):
        """Ask for a cell in another process, which prints its progress and then the cell's Python."""
        code = (
            "import sys; from shardgate_matrix.cells import prepare_cell;"
            "print(prepare_cell(sys.argv[1:2], python=sys.argv[2], needs=['torch'], progress=print).python)"
        )
        command = [sys.executable, "-u", "-c", code, requirement, self.python]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def folders(self):
        return sorted(folder.name for folder in self.cache.glob("*/cells/*"))


class _Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        self.server.asked.set()
        self.server.open.wait()
        login = self.server.login
        if login and self.headers["Authorization"] != f"Basic {base64.b64encode(login.encode()).decode()}":
            return self.send_error(401)
        if self.server.failures:
            return self.send_error(self.server.failures.pop())
        if self.path in self.server.answers:
            status, location = self.server.answers[self.path]
            self.send_response(status)
            self.send_header("Location", location)
            return self.end_headers()
        return super().send_head()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def index(folder, *, login="", tls=None):
    """Serve a folder of folders of wheels. Clear `.open` to stall it; `.asked` is set by any request.

    `.answers` gives a path another status and location. `.failures` are statuses, each given once.
    """
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, directory=folder))
    server.handle_error = lambda *_: None
    server.login, server.asked, server.open = login, threading.Event(), threading.Event()
    server.answers, server.failures = {}, []
    server.open.set()
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.open.set()
        server.shutdown()
        server.server_close()
