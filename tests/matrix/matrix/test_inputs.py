"""What evidence rests on although no run reads it."""

from pathlib import Path

import pytest

from shardgate_compat.stamp.tree import Tree
from shardgate_matrix.matrix.inputs import unread_digest
from shardgate_matrix.project import open_project
from tests.matrix.audit.helpers import write
from tests.matrix.matrix.helpers import git

PYPROJECT = """
[project]
name = "member"
version = "0.1.0"
dependencies = ["torch>=2"]
optional-dependencies = { new = ["torch>=2.5"] }
[tool.uv.sources]
helper = { git = "https://example.invalid/helper", rev = "first" }
[tool.poetry.dependencies]
numpy = [{ version = ">=1.24", python = "<3.10" }]
[tool.shardgate]
pytest = ["tests"]
"""


def digest():
    with open_project(Path("member")) as project:
        return unread_digest(project, Tree(Path.cwd()))


@pytest.mark.usefixtures("empty_folder")
def test_a_requirement_counts_wherever_it_stands_and_the_version_does_not():
    git("init", "-q")
    write({"uv.lock": "1", "member/pyproject.toml": PYPROJECT, "member/tests/test_a.py": ""})
    write({"member/requirements.txt": "-r deps/base.txt", "member/deps/pins.txt": "numpy<3"})
    write({"member/deps/base.txt": "-c pins.txt\n-r ../requirements.txt"})
    git("add", "-A")
    before = digest()
    write({"member/pyproject.toml": PYPROJECT.replace("0.1.0", "0.2.0"), "member/poetry.lock": "untracked"})
    assert digest() == before
    for name, old, new in [
        ("uv.lock", "1", "2"),
        ("member/deps/pins.txt", "3", "2"),
        ("member/pyproject.toml", "2.5", "2.6"),
        ("member/pyproject.toml", "first", "second"),
        ("member/pyproject.toml", "1.24", "1.26"),
    ]:
        Path(name).write_text(Path(name).read_text().replace(old, new))
        assert before != (before := digest()), old
