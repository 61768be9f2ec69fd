"""How large a step the changes take."""

from pathlib import Path

import pytest

from shardgate_matrix.cli import main
from tests.matrix.bump.helpers import Repository, problems, pyproject, result


@pytest.fixture
def repo(tmp_path, monkeypatch):
    return Repository(tmp_path, monkeypatch)


def changed(repo, before, after, last="1.2.0"):
    """Checks a patch release. The change is not committed, since the working tree is what counts."""
    repo.commit({"version.txt": last, **before}, f"v{last}")
    repo.write({"version.txt": last[:-1] + "1", **after})
    return repo.check()


def declaring(project="", rest=""):
    return {"pyproject.toml": pyproject(None, project, rest)}


@pytest.mark.parametrize(
    ("before", "after", "found"),
    [
        ("def f(a): ...", "def f(b): ...", "my_lib.f: parameter was removed (a)"),
        ("def f(a): ...", "def f(a, b): ...", "my_lib.f: parameter was added as required (b)"),
        ("class C:\n def m(s): ...", "class C: ...", "my_lib.C.m: public object was removed"),
        ("from ._core import g", "", "my_lib.g: public object was removed"),
        ("from ._core import *", "", "my_lib.g: public object was removed"),
        ("def f(a): ...", "def f(a, b=1): ...\ndef h(): ...", None),
        ("import os\ndef _f(): ...\nLIMIT = 1", "LIMIT = 2", None),
        ("def g(): ...", "from ._core import g", None),
        ("class C(dict, Exception): ...", "class _B(dict, Exception): ...\nclass C(_B): ...", None),
        ("class C(dict): ...", "class C: ...", "my_lib.C: base class was removed"),
        ("__all__ = ['f']\ndef f(): ...\ndef h(): ...", "__all__ = ['f']\ndef f(): ...", None),
    ],
)
def test_a_break_in_the_api_takes_a_major_release(repo, before, after, found):
    core = {"src/my_lib/_core.py": "def g(): ...\nraise SystemExit('the package was imported')"}
    report = changed(repo, {"src/my_lib/__init__.py": before, **core}, {"src/my_lib/__init__.py": after})
    assert problems(report) == ({"api": "fault"} if found else {})
    assert not found or found in result(report, "api").details
    assert repo.next() == ("2.0.0" if found else "1.2.1")


@pytest.mark.parametrize(
    ("file", "rest"),
    [
        ("my_lib.py", ""),
        ("other/__init__.py", ""),
        ("src/space/inner/__init__.py", ""),
        ("lib/a/__init__.py", '[tool.setuptools.packages.find]\nwhere = ["lib"]'),
        ("x/a/__init__.py", '[tool.hatch.build.targets.wheel]\npackages = ["x/a"]'),
        ("x/a/__init__.py", '[tool.poetry]\npackages = [{include = "a", from = "x"}]'),
        ("x/a/__init__.py", '[tool.shardgate.bump]\npackages = ["x/a"]'),
    ],
)
def test_packages_are_found_and_before_1_0_a_break_takes_a_minor_release(repo, file, rest):
    before = {file: "def f(): ...", ".gitattributes": "* export-ignore", **declaring(rest=rest)}
    assert problems(changed(repo, before, {file: "def g(): ..."}, "0.4.0")) == {"api": "fault"}
    assert repo.next() == "0.5.0"


def test_a_move_to_src_and_changes_to_tests_break_nothing(repo):
    code = {
        "my_lib/__init__.py": "def f(): ...",
        "my_lib/tests/__init__.py": "X = 1",
        "tests/__init__.py": "",
    }
    after = {**dict.fromkeys(code), "src/my_lib/__init__.py": "def f(): ..."}
    assert problems(changed(repo, code, after)) == {}


def test_a_linked_subpackage_is_compared(repo):
    repo.write({"my_lib/__init__.py": "", "shared/__init__.py": "def f(): ...", **declaring()})
    Path("my_lib/inner").symlink_to("../shared")
    report = changed(repo, {}, {"shared/__init__.py": ""})
    assert result(report, "api").details == ("my_lib.inner.f: public object was removed",)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"my_lib/__init__.py": "", "my_lib/a.py": "def f(:"}, {"my_lib/a.py": ""}),
        ({"my_lib/__init__.py": "", "my_lib/a.py": ""}, {"my_lib/a.py": "def f(:"}),
        ({"odd/place/a/__init__.py": "def f(): ..."}, {}),
    ],
)
def test_an_api_that_cannot_be_read_is_unchecked(repo, before, after):
    assert problems(changed(repo, before, after)) == {"api": "unchecked"}


def test_a_candidate_is_held_against_the_last_final_release(repo):
    repo.commit({"my_lib.py": "def f(): ..."})
    repo.release("1.2.0")
    repo.commit({"my_lib.py": ""})
    repo.release("1.3.0rc1")
    repo.state("1.3.0")
    assert problems(repo.check()) == {"api": "fault"}
    assert repo.next() == "2.0.0"


def test_what_is_ignored_takes_no_larger_step(repo):
    before = {"my_lib.py": "class C:\n x = 1", **declaring('dependencies = ["a>=1"]')}
    rest = '[tool.shardgate.bump]\nignore = ["my_lib.C", "a"]'
    after = {"my_lib.py": "class C: ...", **declaring('dependencies = ["a>=2"]', rest)}
    assert problems(changed(repo, before, after)) == {}


@pytest.mark.parametrize(
    ("before", "after", "raised"),
    [
        ('"A_b>=1.9"', '"a-b>=1.10"', True),
        ('"a"', '"a~=1.0"', True),
        ('"a==1.*"', '"a==2.*"', True),
        ('"a>=1"', '"a>=1", "a>=2; os_name == \'nt\'"', True),
        ('"a>=1"', '"a>=1", "a>=2; python_version < \'3.9\'"', False),
        ('"a>=1.0", "b>=2"', '"a>=1,<3", "b>=1", "c>=5"', False),
    ],
)
def test_a_raised_floor_takes_a_minor_release(repo, before, after, raised):
    old, new = (declaring(f'requires-python = ">=3.10"\ndependencies = [{each}]') for each in (before, after))
    assert problems(changed(repo, old, new)) == ({"dependencies": "fault"} if raised else {})
    assert repo.next() == ("1.3.0" if raised else "1.2.1")


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": '[project]\nrequires-python = ">=3.#"\ndependencies = ["a>=#"]'},
        {"pyproject.toml": '[tool.poetry.dependencies]\npython = "^3.#"\na = {version = "^#.0"}'},
        {"setup.cfg": "[options]\npython_requires = >=3.#\ninstall_requires =\n  a>=#\n"},
        {"setup.py": 'NEEDS = ["a>=#"]\nsetup(install_requires=NEEDS, python_requires=">=3.#")'},
        {"setup.py": 'ARGS = dict(install_requires=["a>=#"], python_requires=">=3.#")\nsetup(**ARGS)'},
        {
            "setup.py": 'setup(install_requires=read("r/all.txt"), python_requires=">=3.#")',
            "r/all.txt": "--no-binary a\n-r base.txt",
            "r/base.txt": "a>=#",
        },
    ],
)
def test_floors_and_pythons_are_read_wherever_they_are_declared(repo, files):
    old, new = ({name: text.replace("#", number) for name, text in files.items()} for number in ("9", "10"))
    report = changed(repo, old, new)
    assert problems(report) == {"dependencies": "fault", "python": "fault"}
    assert result(report, "python").details[0].startswith("Python 3.9 is dropped")


def test_computed_dependencies_are_unchecked_once_their_source_changes(repo):
    script = "setup(install_requires=compute({}))"
    assert problems(changed(repo, {"setup.py": script.format(1)}, {})) == {}
    repo.write({"setup.py": script.format(2)})
    assert problems(repo.check()) == {"dependencies": "unchecked"}


def test_breaks_are_grouped_and_an_experimental_package_is_pointed_out(repo, capsys):
    code = "class C:\n def __init__(self, {0}): ...\n def m(self, {0}): ...\ndef f({0}): ..."
    files = ("my_lib/__init__.py", "my_lib/experimental/__init__.py")
    changed(repo, dict.fromkeys(files, code.format("a, b")), dict.fromkeys(files, code.format("a")))
    assert main(["bump", "next"]) == 0
    said = " ".join(capsys.readouterr().err.split())
    assert "6 API breaks since v1.2.0. my_lib.experimental has 3." in said
    assert 'ignore = ["my_lib.experimental"]' in said
    assert (
        "my_lib.C: parameter was removed: b and m(b) my_lib: parameter was removed: f(b) my_lib.exp" in said
    )


def test_a_later_release_with_no_tag_puts_the_tags_in_doubt(repo, capsys):
    changed(repo, {"my_lib.py": "def f(): ...", **declaring()}, {"my_lib.py": ""}, "0.20.0")
    repo.publish("0.21.0")
    assert main(["bump", "next"]) == 3
    printed, said = capsys.readouterr()
    assert printed == "" and "0.21.0 is on the index and has no tag" in said
    assert "has no tag" in result(repo.check(), "api").reason
    assert problems(repo.check("1.0.0"))["step"] == "unchecked"
