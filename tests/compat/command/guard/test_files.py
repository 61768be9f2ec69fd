import os
import subprocess
import sys
import textwrap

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


@pytest.mark.usefixtures("any_kernel")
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


@pytest.mark.usefixtures("any_kernel")
def test_hard_links_and_imports_leave_no_trace(home):
    home.run("""
        Path("hard").write_text("new")
        sys.path.insert(0, str(HOME / "project"))
        import helper
    """)


def test_the_kernel_refuses_what_was_not_redirected(home):
    output = home.run("""
        if guard.kernel.allow_writes_only_in(["/"]):
            os.system("echo new > ~/data/rows; echo new > train.log; /bin/rm -r ~/runs")
    """)
    if "no Landlock" in output:
        pytest.skip("This kernel has no Landlock.")
    assert output.count("Permission denied") >= 3


def test_a_kernel_without_landlock_is_mentioned(home):
    home.landlock = False
    assert "note files: this kernel has no Landlock" in home.run("")


def test_caches_are_written_but_not_the_token_or_a_cache_that_holds_the_project(home):
    code = """
        Path(os.environ["HF_HOME"], "hub/blob").write_text("new")
        Path(os.environ["HF_HOME"], "token").write_text("new")
        (HOME / "data/rows").write_text("new")
    """
    home.run(code, environment={"HF_DATASETS_CACHE": str(home.path), "TMPDIR": str(home.path.parent)})
    assert (home.cache / "hub/blob").exists()
    assert not (home.cache / "token").exists()


def test_a_later_mirror_starts_from_an_earlier_one_and_lists_only_its_own_files(home):
    home.run("os.system('echo new > train.log; echo new > absolute/made; rm -r out')", copy_small=True)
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


@pytest.mark.parametrize("copy_small", [False, True])
def test_hide_empties_a_folder_of_the_users_files_only(home, copy_small):
    code = """
        for folder in (Path("out"), HOME / "runs"):
            (folder / "mine").write_text("new")
            guard.hide(folder)
            assert os.listdir(folder) == ["mine"]
        guard.hide("missing")
    """
    home.run(code, copy_small=copy_small)
    with pytest.raises(RuntimeError, match="protect"):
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
    ranks = [home.start(code) for _ in range(3)]
    assert [(rank.communicate()[0], rank.returncode)[1] for rank in ranks] == [0, 0, 0]
    assert [path.read_text() for path in written(home.mirror)] == ["old+++"] * 60


def test_a_large_data_folder_is_not_walked(home):
    for index in range(3100):
        (home.project / f"out/{index}").touch()
    assert (make_mirror(home.mirror, home.project) / "out").is_symlink()


def test_a_child_that_moves_its_cache_can_still_write_there(home):
    home.run(f"""
        import subprocess
        child = '''
        from pathlib import Path
        from shardgate_compat.command.guard import protect
        protect(Path("{home.mirror}"), Path("{home.scratch}"), print)
        Path("{home.path}/data/rows").write_text("new")
        '''
        os.environ["HF_HUB_CACHE"] = str(HOME / "data")
        subprocess.run([sys.executable, "-c", child], check=True)
        assert (HOME / "data/rows").read_text() == "new"
    """)


def test_a_change_to_an_installed_file_is_read_back(home):
    (home.path / "site-packages").mkdir()
    (home.path / "site-packages/a.py").write_text("old")
    home.run("""
        path = HOME / "site-packages/a.py"
        path.write_text(path.read_text() + "er")
        assert path.read_text() == "older"
    """)
