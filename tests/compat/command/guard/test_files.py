import contextlib
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from shardgate_compat.command.guard import hide, make_mirror, shown, written

# Each runs twice, protected and then for real, and must print the same.
HABITS = {
    "overwrite": """
        for name in ("train.log", HOME / "data/rows", "../runs/latest/weights", "absolute/new", "relative/x"):
            Path(name).write_text("new")
    """,
    "edit": """
        for name in ("train.log", HOME / "runs/step-1/weights"):
            with open(name, mode="a") as file:
                print(file.name, file.write("er"))
            with open(file=name, mode="r+b") as file:
                file.write(b"b")
            os.truncate(name, 4)
    """,
    "delete": """
        shutil.rmtree("out")
        shutil.rmtree(HOME / "runs/step-1")
        os.remove(os.path.expanduser("~/data/rows"))
        os.rmdir(HOME / "data")
        os.unlink(b"absolute")
    """,
    "rename": """
        os.rename(HOME / "runs", HOME / "kept")
        (HOME / "kept/step-1/weights").write_text("new")
        shutil.move("out", HOME / "kept")
        os.replace(HOME / "data/rows", "train.log")
        shutil.copytree(HOME / "kept", HOME / "copy", symlinks=True)
        shutil.rmtree(HOME / "kept")
    """,
    "resolve": """
        out = Path("helper.py").resolve().parent / "out"
        (out / "a/b").mkdir(parents=True)
        (out / "a/b/../c").write_text("new")
        Path("absolute/../beside").write_text("new")
        os.chdir(HOME / "runs")
        Path("here").touch()
    """,
    "links": """
        os.symlink(HOME / "data/rows", "mine")
        os.link(HOME / "runs/step-1/weights", "second")
        Path("second").write_text("new")
        Path("mine").chmod(0o600)
        os.utime(HOME / "runs", (1, 1))
        print(os.stat(HOME / "data/rows").st_mode, os.stat(HOME / "runs").st_mtime)
        print(os.readlink(HOME / "runs/latest"), os.path.islink("train.log"))
    """,
    "descriptors": """
        folder = os.open(HOME / "runs/step-1", os.O_RDONLY)
        os.write(os.open("new", os.O_WRONLY | os.O_CREAT, dir_fd=folder), b"new")
        os.unlink("weights", dir_fd=folder)
        with tempfile.NamedTemporaryFile("w", dir=HOME / "data", delete=False) as file:
            file.write("new")
        os.replace(file.name, HOME / "data/atomic")
    """,
    "listing": """
        (HOME / "runs/step-2").mkdir()
        print(sorted(glob.glob(f"{HOME}/runs/**", recursive=True)), sorted(Path().rglob("weights")))
        print(sorted((e.path, e.is_dir(), e.is_symlink()) for e in os.scandir()))
    """,
    "errors": """
        os.symlink("loop", "loop")
        for function, *arguments in [
            (os.rmdir, HOME / "runs"), (os.remove, HOME / "data"), (os.mkdir, HOME / "runs"), (open, "loop"),
            (open, HOME / "data/rows", "x"), (open, "missing/file", "w"), (open, "train.log/file", "w"),
            (open, HOME / "data", "w"), (os.listdir, "missing"), (open, ""), (shutil.rmtree, "absolute"),
        ]:
            try:
                function(*arguments)
            except OSError as error:
                print(error)
    """,
    "libraries": """
        import logging, sqlite3, tarfile
        logging.FileHandler(HOME / "data/log").emit(logging.makeLogRecord({"msg": "new"}))
        with tarfile.open(HOME / "a.tar", "w") as archive:
            archive.add("out")
        shutil.unpack_archive(HOME / "a.tar", HOME / "data")
        sqlite3.connect(HOME / "db").execute("create table t (x)")
        print(sqlite3.connect(HOME / "db").execute("select * from t").fetchall())
        os.remove(HOME / "db"), os.remove(HOME / "a.tar")
    """,
    "tools": """
        subprocess.run('''set -e
            mkdir -p -m 755 ~/new/deep; echo new | tee -a ~/data/log train.log; echo new > out/step-1/fresh
            cp -r out/. ~/new; cp helper.py ~/runs/step-1/weights; mv ~/new/deep ~/data
            echo new > rows; cp rows ~/data/; cp -r out/step-1 ~/runs
            cp relative/rows ~/runs/latest/weights ~/new; ln -s rows alias; cp alias ~/new
            touch ~/data/rows; chmod +x helper.py; rm -rf ~/project/out/ ~/runs/latest
        ''', shell=True, check=True)
        subprocess.run("echo new > made", shell=True, check=True, cwd=HOME / "data")
    """,
}
IMPORTS = "import glob, os, shutil, subprocess, tarfile, tempfile\nfrom pathlib import Path\n"
TREE = """
for folder, folders, files in sorted(os.walk(HOME)):
    paths = [Path(folder, name) for name in sorted(folders + files)]
    print([(str(path), path.is_symlink(), path.is_file() and path.read_text()) for path in paths])
"""


@pytest.mark.parametrize("habit", HABITS)
def test_a_script_sees_what_it_would_have_done_and_changes_nothing(home, habit):
    (home.project / "hard").unlink()
    code = textwrap.dedent(HABITS[habit]) + TREE
    output = home.run(code, imports=IMPORTS)
    real = subprocess.check_output(
        [sys.executable, "-c", f"{IMPORTS}HOME = Path.home()\n{code}"],
        cwd=home.project,
        env={"HOME": str(home.path), "PATH": os.defpath},
        text=True,
    )
    assert [line for line in output.splitlines() if not line.startswith("note ")] == real.splitlines()


def test_hard_links_and_imports_leave_no_trace(home):
    home.run("""
        Path("hard").write_text("new")
        sys.path.insert(0, str(HOME / "project"))
        import helper
    """)


def test_a_shell_and_native_programs_write_to_the_view(home):
    home.run("""
        os.system('''set -e
            echo new > ~/data/rows; echo er >> train.log; sed -i s/1/2/ helper.py
            cd relative; echo new > made; /bin/mkdir a b; /bin/mv rows b; /bin/mv b a
        ''')
        assert (HOME / "data/a/b/rows").read_text() == (HOME / "data/made").read_text() == "new\\n"
        assert Path("train.log").read_text() == "older\\n" and Path("helper.py").read_text() == "VALUE = 2"
    """)


@pytest.mark.parametrize(
    "command",
    [
        *("/bin/rm -r ~/runs", "/bin/mv ~/data/rows ~/moved", "/bin/mkdir ~/new", "/bin/ln -s a ~/new"),
        *("/bin/chmod 600 ~/data/rows", "/bin/touch -c ~/data", "/bin/ln ~/data/rows $TMPDIR/second"),
        "sed -i s/old/new/ ~/data/rows",
        "find ~/runs -name weights -delete",
    ],
)
def test_the_kernel_refuses_what_cannot_be_redirected(home, command):
    assert "Read-only file system" in home.run(f"assert os.system({command!r})")


def test_without_the_kernel_such_a_write_is_real(home):
    home.confined = False
    with home.start("os.system('echo new > ~/data/rows')") as process:
        process.communicate()
    assert (home.path / "data/rows").read_text() == "new\n"


def test_caches_are_like_any_other_folder_and_native_programs_can_use_them(home):
    code = """
        guard.move_homes(VIEW)
        Path(os.environ["HF_DATASETS_CACHE"], "rows").write_text("new")
        assert not os.system("/bin/mkdir -p ~/.cache/a && /bin/rm $TRITON_CACHE_DIR/latest")
    """
    caches = {"HF_DATASETS_CACHE": str(home.path / "data"), "TRITON_CACHE_DIR": str(home.path / "runs")}
    home.run(code, environment=caches)


def test_shared_memory_works_and_is_left_as_it_was(home):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "rows").write_text("old")
        home.run(f"""
            import multiprocessing, _posixshmem
            multiprocessing.Lock()
            _posixshmem.shm_open("{Path(folder).name}-native", os.O_CREAT | os.O_RDWR)
            Path("{folder}-python").write_text("new")
            Path("{folder}/rows").write_text("new")
            os.system("echo new > {folder}/rows; /bin/mkdir {folder}-shell; /bin/rm -r {folder}")
            assert Path("{folder}/rows").read_text() == "new\\n"
        """)
        assert Path(folder, "rows").read_text() == "old"
        assert not list(Path("/dev/shm").glob(f"{Path(folder).name}-*"))


def test_a_module_that_the_job_writes_can_be_imported(home):
    home.run("""
        (HOME / "modules/remote").mkdir(parents=True)
        (HOME / "modules/remote/__init__.py").touch()
        (HOME / "modules/remote/model.py").write_text("VALUE = 3")
        sys.path.append(str(HOME / "modules"))
        from remote.model import VALUE
        assert VALUE == 3
    """)


def test_what_any_process_reads_lists_or_looks_for_is_recorded(home):
    home.records_reads = True
    home.run("""
        os.system("cat ~/data/rows; test -f local.env; ls ~/runs/step-1")
        Path("helper.py").read_text(), Path("missing.json").exists(), (HOME / "runs/new").write_text("new")
    """)
    touched = {os.path.relpath(path, home.path) for path in home.monitor.touched}
    assert touched >= {"data/rows", "project/local.env", "project/helper.py", "project/missing.json"}
    assert "project/train.log" not in touched
    listed = {folder for _, folder in home.monitor.listed}
    assert str(home.path / "runs/step-1") in listed
    assert str(home.path / "runs") not in listed


def test_a_later_mirror_starts_from_an_earlier_one_and_lists_only_its_own_files(home):
    home.run("os.system('echo new > train.log; echo new > absolute/made; rm -r out')")
    first, home.mirror = home.mirror, home.scratch / "second"
    home.run(
        """
        assert Path("train.log").read_text() == "new\\n" and not Path("out").exists()
        os.system("echo newer > absolute/made")
        """,
        base=first,
    )
    made = str(home.path / "runs/made")
    assert [shown(first, path) for path in written(first)] == [str(home.project / "train.log"), made]
    assert [shown(home.mirror, path) for path in written(home.mirror)] == [made]
    assert [written(mirror)[-1].read_text() for mirror in (first, home.mirror)] == ["new\n", "newer\n"]


def test_hide_empties_a_folder_of_the_users_files_only(home):
    code = """
        for folder in (Path("out"), HOME / "runs"):
            (folder / "mine").write_text("new")
            guard.hide(folder)
            assert os.listdir(folder) == ["mine"]
        guard.hide("missing")
    """
    home.run(code)
    with pytest.raises(RuntimeError, match="redirect"):
        hide(home.project)


def test_ranks_share_a_mirror(home):
    for index in range(60):
        (home.path / f"data/{index}").mkdir()
        (home.path / f"data/{index}/log").write_text("old")
    code = """
        for index in range(60):
            with open(HOME / f"data/{index}/log", "a") as file:
                file.write("+")
            assert (HOME / f"data/{(index + 1) % 60}/log").read_text().startswith("old")
    """
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(home.start(code)) for _ in range(3)]
        assert [(rank.communicate()[0], rank.returncode)[1] for rank in ranks] == [0, 0, 0]
    assert [path.read_text() for path in written(home.mirror)] == ["old+++"] * 60


def test_a_large_data_folder_is_not_walked(home):
    for index in range(3100):
        (home.project / f"out/{index}").touch()
    assert (make_mirror(home.mirror, home.project) / "out").is_symlink()


def test_a_change_to_an_installed_file_is_read_back(home):
    (home.path / "site-packages").mkdir()
    (home.path / "site-packages/a.py").write_text("old")
    home.run("""
        path = HOME / "site-packages/a.py"
        path.write_text(path.read_text() + "er")
        assert path.read_text() == "older"
    """)
