"""What a real process is seen to read, and which changes to that are noticed, here and in a clone."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from shardgate_compat.protocol import to_data
from shardgate_compat.stamp import Stamp, stamp_from, time_now
from shardgate_compat.stamp.digests import LARGE_BYTES
from shardgate_compat.stamp.inputs import reads_from
from shardgate_compat.stamp.reads import records_in
from shardgate_compat.stamp.snapshot import Snapshot
from shardgate_compat.stamp.tree import Tree
from tests.matrix.audit.helpers import write
from tests.matrix.matrix.helpers import git

START = "import glob, os, pathlib, sys, shardgate_compat.stamp.reads as r; r.start_log(sys.argv[1])\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp"))
    git("init", "-q", tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    write({".gitignore": "*.bin\nbuild/\n__pycache__\n", "data/README": "Fetch it."})


#: Mirrors only the project's root, so that every other path that is logged is the user's own.
GUARDED = """
from shardgate_compat.command.guard import files, mirror, replacing
view = mirror.View(os.path.abspath("../temp/mirror"))
os.makedirs(view.root + os.getcwd())
view.fill(view.root + os.getcwd(), os.getcwd())
files.redirect(view, replacing.Replacements())
"""


def run(code, *, whole=False):
    git("add", "-A"), git("commit", "-qm", "step", "--allow-empty")
    snapshot, log = Snapshot(Path.cwd()), Path("../temp/log").resolve()
    log.unlink(missing_ok=True)
    subprocess.run([sys.executable, "-c", START + code, log], check=True)
    files = snapshot.files(reads_from(records_in([log]), Path.cwd()), whole=whole)
    facts = {"python": "3", "versions": {}, "gpus": (), "commit": "", "dirty": False}
    return stamp_from(to_data(Stamp(time=time_now(), checkout=snapshot.tree.identity, files=files, **facts)))


def changes(stamp, folder="."):
    return Tree(Path(folder).resolve()).changes_since(stamp, lambda _: False)


def clone():
    git("clone", "-q", ".", "../clone")
    return Path("../clone")


@pytest.mark.parametrize(
    ("code", "name", "said"),
    [
        ("open('a.json').read()", "a.json", "a.json"),
        ("pathlib.Path('new.json').exists()", "new.json", "new.json"),
        ("glob.glob('data/*')", "data/new.bin", "the names in data"),
        ("import package.inner", "package/inner.py", "package/inner.py"),
        ("try: import package.extra\nexcept ImportError: pass", "package/extra.py", "package/extra.py"),
        ("import csv", "csv.py", "the modules in the project's folder"),
        ("if not os.fork(): open('a.json'); os._exit(0)\nos.wait()", "a.json", "a.json"),
        ("open('../outside.txt')", "../outside.txt", "outside.txt"),
    ],
)
def test_a_change_to_what_was_used_is_seen_and_no_other(code, name, said):
    write({"a.json": "1", "package/__init__.py": "", "package/inner.py": "", "../outside.txt": "1"})
    run(code)  # The second run finds bytecode.
    stamp = run(code)
    write({"other.py": "", "package/other.py": "", "build/lib.py": "", "report.html": ""})
    assert changes(stamp) == changes(stamp, clone()) == []
    write({name: "2"})
    (change,) = changes(stamp)
    assert change.endswith(said)


def test_a_link_that_is_pointed_elsewhere_is_a_change():
    write({"a.json": "1", "b.json": "2"})
    Path("now.json").symlink_to("a.json")
    stamp = run("open('now.json')")
    Path("now.json").unlink()
    Path("now.json").symlink_to("b.json")
    assert changes(stamp) == ["now.json"]


def test_what_is_listed_through_the_guard_is_seen():
    write({"plugins/a.py": ""})
    stamp = run(GUARDED + "os.listdir('plugins')")
    assert changes(stamp) == []
    write({"plugins/b.py": ""})
    assert changes(stamp) == ["the names in plugins"]


@pytest.mark.parametrize("link", ["latest", "build/latest"])
def test_a_link_to_a_folder_counts_though_the_log_has_only_its_target(link):
    write({"one/a.json": "1", "two/a.json": "2", "build/other": ""})
    Path(link).symlink_to(os.path.relpath("one", Path(link).parent))
    Path("unused").symlink_to("two")
    stamp = run("open('one/a.json')")
    Path("unused").unlink()
    assert changes(stamp) == changes(stamp, clone()) == []
    Path(link).unlink()
    Path(link).symlink_to(Path("two").absolute())
    assert changes(stamp) == [link]


def test_the_whole_project_leaves_out_prose_outputs_and_our_own_table():
    pyproject = "[project]\nname = 'a'\n[tool.shardgate]\nseed = 1\n[tool.ruff]\nfix = true\n"
    write({"pyproject.toml": pyproject, "table.csv": "1", "README.md": "1"})
    stamp = run("open('out.txt', 'w').close(); open('out.txt').read()", whole=True)
    waived = pyproject.replace("seed = 1", "seed = 2") + "\n[[tool.shardgate.gate.waivers]]\ncheck = 'lr'\n"
    write({"pyproject.toml": waived, "README.md": "2", "build/a.py": "", "out.txt": "2"})
    write({"env/pyvenv.cfg": "", "env/lib/a.py": ""})
    assert changes(stamp) == []
    write({"pyproject.toml": pyproject.replace("true", "false"), "table.csv": "2", "test_new.py": ""})
    assert changes(stamp) == ["pyproject.toml", "table.csv", "test_new.py"]


def test_a_file_that_is_edited_while_the_run_lasts_leaves_it_stale():
    write({"a.json": "1"})
    assert changes(run("open('a.json').read(); open('a.json', 'w').write('22')")) == ["a.json"]


@pytest.mark.parametrize("count", [1, 300])
def test_ignored_data_need_not_be_in_another_checkout_but_must_agree_if_it_is(count):
    write({f"data/{number}.bin": "1" for number in range(count)})
    stamp = run("[open(name).read() for name in glob.glob('data/*.bin')]")
    other = clone()
    assert len(stamp.files.seen) < 20
    assert changes(stamp, other) == [] and Tree(other.resolve()).uncompared(stamp)
    shutil.copytree("data", other / "data", dirs_exist_ok=True, copy_function=shutil.copy)
    assert changes(stamp, other) == Tree(other.resolve()).uncompared(stamp) == []
    (other / "data/0.bin").write_text("22")
    Path("data/0.bin").unlink()
    assert changes(stamp, other) and changes(stamp)


@pytest.mark.parametrize("count", [1, 300])
def test_data_still_counts_when_the_run_writes_a_cache_beside_it(count):
    write({f"data/{number}.bin": "1" for number in range(count)})
    stamp = run("[open(name) for name in glob.glob('data/*.bin')]; open('data/one.cache', 'w')")
    write({"data/two.cache": ""})
    assert changes(stamp) == changes(stamp, clone()) == []
    write({"data/new.bin": "1"})
    assert changes(stamp) == ["data/*.bin"]


def test_a_huge_file_takes_no_time_and_one_changed_byte_is_seen():
    with Path("data/huge.bin").open("wb") as file:
        file.truncate(100_000 * LARGE_BYTES)
    start = time.process_time()
    stamp = run("open('data/huge.bin', 'rb').read(8)")
    assert changes(stamp) == [] and time.process_time() - start < 2
    with Path("data/huge.bin").open("r+b") as file:
        os.pwrite(file.fileno(), b"1", 123_456_789)
    assert changes(stamp) == ["data/huge.bin"]
    Path("data/huge.bin").unlink()


def test_a_commit_that_changes_one_byte_of_a_large_file_is_seen_in_a_clone():
    content = bytearray(LARGE_BYTES + 1)
    Path("weights.pt").write_bytes(content)
    stamp = run("open('weights.pt')")
    content[100_000] = 1
    Path("weights.pt").write_bytes(content)
    git("commit", "-qam", "One byte")
    assert changes(stamp, clone()) == ["weights.pt"]


def test_neither_a_commit_nor_what_git_is_told_to_overlook_misleads():
    write({"a.json": "1", **{f"images/{number}.png": "" for number in range(1001)}})
    run("")
    write({"a.json": "2"})
    dirty = Tree(Path.cwd()).summary
    stamp = run("open('a.json')", whole=True)
    assert stamp.files.project == dirty and len(dirty) < 9
    git("update-index", "--assume-unchanged", "a.json")
    write({"a.json": "3", "images/7.png": "new"})
    assert changes(stamp) == ["a.json", "images/**.png"]
