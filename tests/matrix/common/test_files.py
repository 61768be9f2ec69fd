"""Atomic writes."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from shardgate_compat.protocol import BadInput
from shardgate_matrix.common.files import require_at_most, require_writable, write_atomic

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_a_file_keeps_its_permissions_and_links():
    real, link = Path("real"), Path("link")
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    require_writable(link)
    write_atomic(link, "new")
    assert (real.read_text(), stat.S_IMODE(real.stat().st_mode), link.is_symlink()) == ("new", 0o640, True)
    assert sorted(Path().iterdir()) == [link, real]


def test_a_write_that_fails_midway_loses_nothing_and_leaves_nothing():
    Path("out").write_text("old")
    script = """
import pathlib, resource
from shardgate_matrix.common.files import write_atomic
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
write_atomic(pathlib.Path("out"), "x" * 1000)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "out: cannot be written: file too large" in done.stderr
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("out", "old")]


def test_a_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_atomic(Path("pipe"), "text")
        assert reader.read() == "text" and Path("pipe").is_fifo()


@pytest.mark.parametrize(
    ("name", "why"), [(".", "is a folder"), ("a/b", "no folder a"), ("x" * 300, "too long")]
)
def test_a_bad_path_is_found_early(name, why):
    with pytest.raises(BadInput, match=why):
        require_writable(Path(name))


@pytest.mark.parametrize(("limit", "words"), [(1 << 16, "64 KiB"), (1 << 28, "256 MiB"), (1 << 30, "1 GiB")])
def test_a_limit_is_given_in_its_largest_unit(limit, words):
    with pytest.raises(BadInput, match=f"limit of {words}"):
        require_at_most(limit, limit + 1, Path("a"))
