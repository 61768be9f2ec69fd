"""From the command line, on machines that lack one kernel feature after another."""

import ctypes
import errno
import json
import os
import platform
import struct
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="The numbers below are x86's.")

SECCOMP, UNSHARE, LANDLOCK = 317, 272, 444
JOB = """
import os, torch
os.system("echo overwritten > results.txt")
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.randn(8, 4)).pow(2).mean().backward()
optimizer.step()
"""


@pytest.fixture(autouse=True)
def project(empty_folder):
    Path("job.py").write_text(JOB)
    Path("results.txt").write_text("a week of results")


def refuse(numbers, error):
    """As a container's own filter does."""
    steps = [(0x20, 0, 0, 0)]
    for number in numbers:
        steps += [(0x15, 0, 1, number), (6, 0, 0, 0x50000 | error)]
    steps.append((6, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc = ctypes.CDLL(None)
    libc.prctl(38, 1, 0, 0, 0)
    assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0


def check(*arguments, without=(), error=errno.ENOSYS, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "shardgate_matrix", "check", "--only=optimizer", "--json=-", *arguments],
        preexec_fn=partial(refuse, without, error),
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    return done.returncode, json.loads(done.stdout)["results"][0]


def test_neither_landlock_nor_namespaces_are_needed():
    assert check("job.py", without=[LANDLOCK, UNSHARE])[0] == 0
    assert Path("results.txt").read_text() == "a week of results"


@pytest.mark.parametrize("error", [errno.ENOSYS, 0], ids=["refused", "accepted and not enforced"])
def test_without_seccomp_the_job_is_not_started(error):
    status, result = check("job.py", without=[SECCOMP], error=error)
    assert status == 3
    assert "--unprotected" in result["reason"]
    assert Path("results.txt").read_text() == "a week of results"


def test_unprotected_runs_it_there_and_says_so():
    status, result = check("--unprotected", "job.py", without=[SECCOMP])
    assert status == 0
    assert "protection" in [adjustment["key"] for adjustment in result["adjustments"]]
    assert Path("results.txt").read_text() == "overwritten\n"


def test_a_script_downloads_before_the_job_and_never_reaches_the_lines_after_it(tmp_path):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(f"{self.command} {self.path}")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        Path("go.sh").write_text(f"curl -s {url}/job.py -o copy.py\npython copy.py\ncurl {url}/after\n")
        try:
            status, _ = check("go.sh", SHARDGATE_CACHE=str(tmp_path / "cache"))
        finally:
            server.shutdown()
    assert (status, asked) == (0, ["HEAD /job.py", "GET /job.py"])
    assert not Path("copy.py").exists()
