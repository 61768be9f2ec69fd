"""Real git repositories for the tests of bump, with a folder as the index."""

import os
import subprocess
from pathlib import Path

from shardgate_matrix.bump.check import check_version
from shardgate_matrix.bump.next import choose
from shardgate_matrix.bump.survey import survey_project
from tests.matrix.cells.helpers import wheel


def pyproject(version="1.2.0", project="", rest=""):
    stated = f'version = "{version}"' if version else 'dynamic = ["version"]'
    return f'[project]\nname = "my-lib"\n{stated}\n{project}\n{rest}\n'


class Repository:
    """The working directory. Nothing of the machine's settings for git or pip reaches it."""

    def __init__(self, root, monkeypatch):
        self.folder, self.index = root / "project", root / "index"
        self.folder.mkdir()
        self.index.mkdir()
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_", "GIT_"))]:
            monkeypatch.delenv(name)
        for name in ("PIP_CONFIG_FILE", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"):
            monkeypatch.setenv(name, os.devnull)
        for role in ("AUTHOR", "COMMITTER"):
            monkeypatch.setenv(f"GIT_{role}_NAME", "test")
            monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.invalid")
        monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(root))
        monkeypatch.setenv("PIP_INDEX_URL", self.index.as_uri())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(self.folder)
        self.git("init", "--initial-branch=main", "--template=")

    def git(self, *arguments):
        subprocess.run(["git", "-C", self.folder, *arguments], check=True, capture_output=True)

    def write(self, files):
        """None removes a file."""
        for name, content in files.items():
            file = self.folder / name
            file.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                file.unlink()
            else:
                file.write_bytes(content if isinstance(content, bytes) else content.encode())

    def commit(self, files=None, tag=None):
        self.write(files or {})
        self.git("add", "--all")
        # Two empty commits made in the same second would otherwise be one.
        self.git("commit", "--allow-empty", "--message", os.urandom(8).hex())
        if tag:
            self.git("tag", "--annotate", "--message", tag, tag)

    def state(self, version):
        self.commit({"pyproject.toml": pyproject(version)})

    def release(self, version, prefix="v"):
        self.commit({"pyproject.toml": pyproject(version)}, prefix + version)

    def publish(self, version):
        wheel(self.index / "my-lib", "my_lib", version)

    def check(self, version=None, within=".", **options):
        return check_version(self.folder / within, version, **options)

    def next(self, within="."):
        return str(choose(survey_project(self.folder / within)).version)

    def files(self):
        files = (file for file in Path().rglob("*") if file.is_file() and ".git" not in file.parts)
        return {str(file): file.read_bytes() for file in files}


def problems(report):
    return {result.check: result.status for result in report.results if result.status != "pass"}


def result(report, check):
    [found] = [each for each in report.results if each.check == check]
    return found
