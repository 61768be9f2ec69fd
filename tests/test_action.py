"""The GitHub actions' scripts, on a pull request that moves nothing while main moves on."""

import pytest

from tests.github import ROOT, Runner, git

EXAMPLE = (ROOT / "examples/github/dependencies.yml").read_text()
INPUTS = {"command": "python train.py"}


def commit(runner, files):
    for name, text in files.items():
        (runner.origin / name).parent.mkdir(parents=True, exist_ok=True)
        (runner.origin / name).write_text(text)
    git(runner.origin, "add", ".")
    git(runner.origin, "commit", "--message=change")


@pytest.fixture
def runner(tmp_path):
    runner = Runner(tmp_path)
    git(tmp_path, "init", "--initial-branch=main", "origin")
    files = {"train.py": "import torch", "requirements.txt": "flash-attn==2.8.2"}
    commit(runner, files | {".github/workflows/training.yml": EXAMPLE})
    git(runner.origin, "branch", "pull")
    commit(runner, {"requirements.txt": "flash-attn==2.8.3"})
    git(runner.origin, "checkout", "pull")
    commit(runner, {"README": "Read me."})
    runner.merge("pull")
    return runner


def test_what_main_moved_is_not_the_pull_requests_and_each_job_of_a_matrix_is_in_the_comment(runner):
    status, said = runner.run("action.yml", INPUTS, {"python": "3.11"})
    assert status == 0 and "Nothing moved" in said
    assert runner.run("action.yml", INPUTS | {"base": "absent"}, {"python": "3.12"})[0] != 0
    assert runner.run("comment/action.yml")[0] == 0
    assert "- Job `shardgate python: 3.11`: **PASS**" in runner.comment
    assert "- Job `shardgate python: 3.12`: **UNCHECKED**" in runner.comment


def test_a_checkout_of_the_branch_itself_is_compared_with_where_it_left_main(runner):
    git(runner.origin, "checkout", "pull")
    assert runner.run("action.yml", INPUTS, depth=0)[0] == 0
    status, said = runner.run("action.yml", INPUTS)
    assert status == 2 and "fetch-depth: 0" in said


@pytest.mark.parametrize("granted", ["\n  pull-requests: write", " write-all"])
def test_the_check_does_not_run_in_a_job_that_can_comment(runner, granted):
    git(runner.origin, "checkout", "pull")
    commit(runner, {".github/workflows/training.yml": EXAMPLE.replace("\n  contents: read", granted)})
    runner.merge("pull")
    status, said = runner.run("action.yml", INPUTS)
    assert status == 2 and "must not be able to comment" in said and "Nothing moved" not in said
    assert "github.token" not in (ROOT / "action.yml").read_text()


def test_a_report_is_only_text(runner):
    (runner.artifacts / "a.md").write_text(
        "@dependabot merge\n/approve\n&#64;team git+x@abc\n" + "x" * 99_999
    )
    (runner.home / "private").write_text("of this job")
    (runner.artifacts / "b.md").symlink_to(runner.home / "private")
    runner.run("comment/action.yml")
    assert "dependabot merge" in runner.comment and "git+x@abc" in runner.comment
    assert not [text for text in ("@dep", "/approve", "&#64", "of this job") if text in runner.comment]
    assert len(runner.comment) < 65_536
