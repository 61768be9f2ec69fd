"""No failure of git reads as a clean tree or an empty answer."""

import subprocess
from pathlib import Path

import pytest

from shardgate_compat.protocol import BadInput
from shardgate_compat.stamp.git import Git
from shardgate_matrix.common.git import GitFailed, ask, head_commit, is_dirty


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.txt").write_text("1")
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "First"]):
        subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def test_only_a_change_to_a_tracked_file_makes_a_tree_dirty(repository):
    Path("new.txt").write_text("1")
    assert (len(head_commit()), is_dirty(), list(Git(Path.cwd()).tracked)) == (40, False, ["data.txt"])
    Path("data.txt").write_text("22")
    assert is_dirty()


@pytest.mark.parametrize("damaged", [".git/index", ".git/HEAD", ".git/config", None])
def test_a_repository_that_git_cannot_read_is_neither_clean_nor_empty(repository, monkeypatch, damaged):
    if damaged:
        Path(damaged).write_text("[damaged")
    else:
        monkeypatch.setenv("PATH", "")
    assert is_dirty()
    with pytest.raises(BadInput, match="git cannot list the tracked files"):
        list(Git(Path.cwd()).tracked)


def test_finding_nothing_is_an_answer_only_where_the_caller_expects_it(repository):
    assert ask(Path(), "check-ignore", "data.txt", none=1) == []
    with pytest.raises(GitFailed, match="exited with 1"):
        ask(Path(), "check-ignore", "data.txt")


def test_a_folder_outside_git_has_no_commit_and_no_tracked_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (head_commit(), is_dirty(), Git(Path.cwd()).tracked) == ("", False, {})
