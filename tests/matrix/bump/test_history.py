"""Tags, branches and the index."""

import datetime
import shutil

import pytest

from tests.matrix.bump.helpers import Repository, problems, pyproject, result
from tests.matrix.cells.helpers import index


@pytest.fixture
def repo(tmp_path, monkeypatch):
    return Repository(tmp_path, monkeypatch)


def with_settings(version, settings):
    return {"pyproject.toml": pyproject(version, rest=f"[tool.shardgate.bump]\n{settings}")}


def test_a_project_that_was_never_released_passes_even_before_its_first_commit(repo):
    repo.write({"pyproject.toml": pyproject("0.3.0.dev0")})
    assert problems(repo.check()) == {}
    repo.commit()
    report = repo.check()
    assert (report.status, report.version, report.last_release) == ("pass", "0.3.0.dev0", "")
    assert repo.next() == "0.3.0"


@pytest.mark.parametrize(
    ("version", "expected", "words"),
    [
        ("1.2.2", {"step": "fault"}, "more than one step from v1.2.0"),
        ("1.1.9", {"step": "fault"}, "a step back"),
        ("1.2", {"step": "fault", "tag": "fault"}, "repeats"),
    ],
)
def test_a_wrong_step_names_the_right_ones(repo, version, expected, words):
    repo.release("1.2.0")
    repo.state(version)
    report = repo.check()
    assert problems(report) == expected
    assert words in result(report, "step").reason
    assert "1.2.1, 1.3.0 or 2.0.0" in result(report, "step").reason


@pytest.mark.parametrize("version", ["banana", "1.2.0+cpu", "", "1" * 5000])
def test_what_is_no_release_version_is_a_fault(repo, version):
    repo.state("1.0")
    assert problems(repo.check(version)) == {"version": "fault"}


def test_a_tagged_head_is_checked_as_that_release_until_a_file_changes(repo):
    repo.release("1.1.0")
    repo.commit({"notes.txt": "a"})
    repo.release("1.2.0")
    report = repo.check()
    assert (report.status, report.last_release, repo.next()) == ("pass", "1.1.0", "1.2.1")
    repo.write({"notes.txt": "b"})
    assert result(repo.check(), "tag").details == ("notes.txt",)
    assert problems(repo.check()) == {"step": "fault", "tag": "fault"}


def test_a_tag_that_the_files_contradict_is_a_fault_from_either_side(repo):
    repo.release("0.17.6")
    repo.commit({"pyproject.toml": pyproject("0.17.7")}, "v0.18.0")
    assert problems(repo.check()) == {"places": "fault"}
    assert problems(repo.check("0.17.7"))["tag"] == "fault"


def test_a_maintenance_branch_counts_from_its_own_release(repo):
    repo.release("1.2.0")
    repo.commit()
    repo.git("branch", "old")
    repo.release("1.3.0")
    repo.git("checkout", "old")
    repo.commit()
    assert repo.next() == "1.2.1"
    repo.release("1.2.1")
    repo.state("1.2.2")
    assert problems(repo.check()) == {}
    assert "maintenance" in " ".join(repo.check().notes)
    assert problems(repo.check("1.3.0"))["tag"] == "fault"
    assert problems(repo.check("1.3.1"))["step"] == problems(repo.check("1.4.0"))["step"] == "fault"


def test_main_counts_from_the_release_branches_that_left_it(repo):
    repo.release("0.5.0")
    for version in ("1.0.0", "1.1.0"):
        repo.commit()
        repo.git("checkout", "--detach")
        repo.release(version)
        repo.git("checkout", "main")
    repo.state("1.1.0.dev0")
    assert problems(repo.check()) == {"step": "fault"}
    assert repo.next() == "1.1.1"
    repo.state("1.2.0")
    assert (repo.check().status, repo.check().last_release) == ("pass", "1.1.0")
    assert problems(repo.check("1.0.1"))["step"] == "fault"


def test_a_patch_number_that_a_maintenance_branch_took_is_passed_over(repo):
    repo.release("1.2.0")
    repo.git("checkout", "--detach")
    repo.release("1.2.1")
    repo.git("checkout", "main")
    repo.state("1.2.2")
    assert "1.2.1 was released, but not from this line" in result(repo.check(), "step").reason
    assert repo.next() == "1.3.0"


@pytest.mark.parametrize("prefix", ["", "v", "my-lib-", "my_lib/v", "my-lib@"])
def test_usual_prefixes_are_found_and_other_tags_are_passed_over(repo, prefix):
    repo.release("1.2.0", prefix)
    for other in ("v7", "2024-01-05", "nightly", "other-9.0.0"):
        repo.git("tag", other)
    repo.state("1.2.1")
    assert result(repo.check(), "tag").reason == f"{prefix}1.2.1 is free."
    assert repo.check().last_release == "1.2.0"


def test_an_unknown_prefix_is_unchecked_until_it_is_set(repo):
    repo.release("1.2.0", "rel_")
    repo.state("5.0.0")
    assert repo.check().status == "unchecked"
    assert 'tag-prefix = "rel_"' in result(repo.check(), "step").reason
    repo.commit(with_settings("5.0.0", 'tag-prefix = "rel_"'))
    assert problems(repo.check()) == {"step": "fault"}


def test_a_project_in_a_subfolder_has_its_own_tags_and_its_own_past(repo):
    files = {"libs/core/pyproject.toml": pyproject("1.0.0"), "libs/core/my_lib.py": "def f(): ..."}
    repo.commit(files, "core-v1.0.0")
    repo.release("7.0.0")
    repo.commit({"libs/core/my_lib.py": "def g(): ..."})
    assert repo.next("libs/core") == "2.0.0"


def test_calendar_versions(repo):
    today = datetime.date.today()
    repo.commit({"my_lib.py": "def f(): ..."})
    repo.release("2021.3.0")
    repo.commit({"my_lib.py": "", "pyproject.toml": pyproject(f"{today.year}.{today.month}.0")})
    assert problems(repo.check()) == {}
    assert problems(repo.check(f"{today.year + 2}.1.0"))["step"] == "fault"
    repo.git("tag", "--delete", "v2021.3.0")
    repo.release("21.3.0")
    short = f"{today.year % 100}.1.0"
    repo.state(short)
    assert 'scheme = "calendar"' in result(repo.check(), "step").reason
    repo.commit(with_settings(short, 'scheme = "calendar"'))
    assert problems(repo.check()) == {}


def test_a_shallow_clone_and_no_clone_are_unchecked(repo):
    repo.release("1.2.0")
    repo.state("9.0.0")
    repo.git("clone", "--depth=1", repo.folder.as_uri(), "../shallow")
    report = repo.check(within="../shallow")
    assert problems(report) == dict.fromkeys(["step", "tag", "api", "dependencies", "python"], "unchecked")
    assert "git fetch --unshallow --tags" in result(report, "step").reason
    shutil.rmtree(".git")
    assert problems(repo.check()) == problems(report)


def test_a_version_on_the_index_is_a_fault_and_an_index_that_is_down_is_unchecked(repo, monkeypatch):
    repo.release("1.2.0")
    repo.state("1.2.1")
    repo.publish("1.2.0")
    with index(repo.index) as server:
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        assert problems(repo.check()) == {}
        repo.publish("1.2.1")
        assert problems(repo.check()) == {"index": "fault"}
    with index(repo.index, login="me:secret") as server:
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        assert problems(repo.check()) == {"index": "unchecked"}


def test_releases_that_only_the_index_knows_may_be_missing_tags_or_a_strangers(repo):
    repo.state("0.1.0")
    repo.publish("3.0")
    reason = result(repo.check(), "step").reason
    assert repo.check().status == "unchecked"
    assert "git fetch --tags" in reason and 'skip = ["index"]' in reason
    private = {"pyproject.toml": pyproject("0.1.0", 'classifiers = ["Private :: Do Not Upload"]')}
    for files in (with_settings("0.1.0", 'skip = ["index"]'), private):
        repo.commit(files)
        assert repo.check().status == "pass"
        assert any(note.startswith("index was left out") for note in repo.check().notes)
