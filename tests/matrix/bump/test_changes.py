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


REQUIRED = "my_lib.C.__init__: parameter was added as required (b)"
DEFAULT = "my_lib.f: parameter default was changed (a)"
METHOD = "class C:\n def m(s, a): ..."
ATTRIBUTE = "class C:\n def __init__(self):\n  self.a = 1"
BUFFER = "class C:\n def __init__(self):\n  self.register_buffer('a', 1)"
PROPERTY = "class C:\n @property\n def a(s): ...\n"
ENUM = "from enum import *\nclass E(Enum):\n X = auto()\n Y = auto()\n"
#: The module before and after, and the break if there is one.
EDITS = [
    ("class C: ...", "class C:\n def __init__(s, b, *c, d=1, **e): ...", REQUIRED),
    ("class C: ...", "class _B:\n def __init__(s, b): ...\nclass C(_B): ...", REQUIRED),
    ("class C(dict): ...", "class C(dict):\n def __init__(s, a, b): super().__init__(a)", REQUIRED),
    ("class C: ...", "from dataclasses import dataclass\n@dataclass\nclass C:\n b: int", REQUIRED),
    ("class C:\n def __init__(s): ...", "class C: ...", None),
    ("def f(): ...", "async def f(): ...", "my_lib.f: function became async"),
    ("class C:\n async def m(s, a): ...", METHOD, "my_lib.C.m: function is no longer async"),
    (METHOD, "class C:\n @staticmethod\n def m(a): ...", None),
    (METHOD, "class C:\n @classmethod\n def m(cls, a): ...", None),
    ("class C:\n @classmethod\n def m(s, a): ...", METHOD, "my_lib.C.m: method now needs an instance"),
    ("class C:\n def __repr__(s): ...", "class C: ...", None),
    (PROPERTY + " @a.setter\n def a(s, v): ...", PROPERTY, "my_lib.C.a: property can no longer be set"),
    (METHOD, "class C:\n def n(s, a): ...\n m = n", None),
    (METHOD, "class C:\n def n(s): ...\n m = n", "my_lib.C.n: parameter was removed (a)"),
    (METHOD, "class C:\n def n(s, a): ...\n m = deprecated(n)", None),
    (METHOD, "class C:\n m = None", "my_lib.C.m: public object points to a different kind of object"),
    ("class C:\n def n(s, a): ...\n m = n", METHOD + "\n n = m", None),
    ("class B: ...\nclass C(B): ...", "class N: ...\nB = N\nclass C(N): ...", None),
    (METHOD, "class N: ...\nC = N", "my_lib.C.m: public object was removed"),
    ("class C(object): ...", "class C: ...", None),
    ("def f(a=0.001): ...", "LR = 1e-3\ndef f(a=LR): ...", None),
    ("def f(a=0.001): ...", "LR = 1e-2\ndef f(a=LR): ...", DEFAULT),
    ("LR = 1\ndef f(a=LR): ...", "LR = 2\ndef f(a=LR): ...", DEFAULT),
    ("def f(a=(0.9, -1)): ...", "class D:\n B = 0.9\n_N = -1\ndef f(a=(D.B, _N)): ...", None),
    ("import torch\ndef f(a=torch.half): ...", "from torch import half\ndef f(a=half): ...", None),
    ("import torch\ndef f(a=torch.half): ...", "import torch\ndef f(a=torch.float): ...", DEFAULT),
    (ENUM + "def f(a=E.X): ...", ENUM + "def f(a=E.Y): ...", DEFAULT),
    (ATTRIBUTE, BUFFER, None),
    (BUFFER, ATTRIBUTE, None),
    (BUFFER, "class C: ...", "my_lib.C.a: public object was removed"),
    (ATTRIBUTE, "class C:\n def reset(self):\n  self.a, self.b = 1, 2", None),
    (ATTRIBUTE, "class C:\n def __init__(self):\n  for n in ('a', 'b'): self.register_buffer(n, 1)", None),
    (ATTRIBUTE, BUFFER.replace("'a'", "'b'"), "my_lib.C.a: public object was removed"),
    ("logger = make()\nLOG = logging.getLogger()\nT = TypeVar('T')", "", None),
    ("__all__ = ['logger']\nlogger = get_logger()", "", "my_lib.logger: public object was removed"),
    ("if __name__ == '__main__':\n model = 1", "", None),
]


def test_names_and_defaults_are_judged_by_what_they_stand_for(repo):
    before = {f"my_lib/m{number}.py": edit[0] for number, edit in enumerate(EDITS)}
    after = {f"my_lib/m{number}.py": edit[1] for number, edit in enumerate(EDITS)}
    report = changed(repo, {"my_lib/__init__.py": "", **before}, after)
    right = [edit[2].replace("my_lib", f"my_lib.m{number}") for number, edit in enumerate(EDITS) if edit[2]]
    assert set(result(report, "api").details) == set(right)


def test_a_class_may_inherit_from_the_one_whose_name_it_takes(repo):
    shim = "from .new import C\nclass C(C): ..."
    circle = "class A: ...\nclass B(A): ...\nclass A(B): ..."
    files = {"my_lib/__init__.py": "", "my_lib/old.py": METHOD, "my_lib/circle.py": circle}
    assert problems(changed(repo, files, {"my_lib/new.py": METHOD, "my_lib/old.py": shim})) == {}
    repo.write({"my_lib/new.py": "class C: ..."})
    assert result(repo.check(), "api").details == ("my_lib.old.C.m: public object was removed",)


def test_a_folder_with_no_init_is_compared(repo):
    files = [
        "ops/a.py",
        "ops/deep/b.py",
        "ops/inner/__init__.py",
        "examples/a.py",
        "_own/a.py",
        "no-name/a.py",
    ]
    before = {f"my_lib/{file}": "def f(): ...\ndef g(a=1): ..." for file in files}
    after = dict.fromkeys(before, "from my_lib.data.values import A\ndef g(a=A): ...")
    after["my_lib/data/values.py"] = "A = 1"
    report = changed(repo, {"my_lib/__init__.py": "", "my_lib/data/template.py": "{% x %}", **before}, after)
    removed = [line.partition(":")[0] for line in result(report, "api").details]
    assert removed == ["my_lib.ops.a.f", "my_lib.ops.deep.b.f", "my_lib.ops.inner.f"]


@pytest.mark.parametrize(("imported", "found"), [("*", {}), ("logger", {"api": "fault"})])
def test_a_logger_is_public_only_if_the_package_imports_it_by_name(repo, imported, found):
    before = {"my_lib/__init__.py": f"from .a import {imported}", "my_lib/a.py": "logger = get_logger()"}
    assert problems(changed(repo, before, dict.fromkeys(before, ""))) == found


COMMANDS = [
    {"pyproject.toml": '[project.scripts]\nNAME = "a:main"'},
    {"pyproject.toml": '[tool.poetry.scripts]\nNAME = { reference = "a:main", type = "console" }'},
    {"setup.cfg": "[options.entry_points]\nconsole_scripts =\n  NAME = a:main [extra]"},
    {"setup.py": 'setup(entry_points={"console_scripts": ["NAME=a:main"]})'},
    {"setup.py": 'setup(entry_points="[console_scripts]\\nNAME = a:main")'},
    {"setup.py": 'setup(scripts=["bin/NAME"])'},
]


@pytest.mark.parametrize("files", COMMANDS)
def test_a_command_may_move_to_another_file_and_may_not_go(repo, files):
    old, new = (
        {file: text.replace("NAME", name) for file, text in files.items()} for name in ("go", "other")
    )
    assert result(changed(repo, {"my_lib.py": "", **old}, new), "api").details == ("go: command was removed",)
    repo.write({**dict.fromkeys(files), "pyproject.toml": '[project.scripts]\ngo = "b:main"'})
    assert problems(repo.check()) == {}
    repo.write({"pyproject.toml": "", "setup.py": "setup(entry_points=compute())"})
    assert problems(repo.check()) == {"api": "unchecked"}


@pytest.mark.parametrize(
    ("poetry", "standard"),
    [
        (
            '[{ version = ">=2", python = "^3.10" }, { version = "^1.#", python = "<3.10" }]',
            """'a>=2; python_version >= "3.10"', 'a>=1.#,<2; python_version < "3.10"'""",
        ),
        (
            '[{ version = "~2.#", platform = "darwin" }, { version = "1.*", markers = "os_name == \'nt\'" }]',
            """'a~=2.#.0; sys_platform == "darwin"', 'a==1.*; os_name == "nt"'""",
        ),
        ('"^2 || >=0.# <1"', "'a>=0.#'"),
    ],
)
def test_poetrys_constraints_mean_the_same_in_the_project_table(repo, poetry, standard):
    old = f'[tool.poetry.dependencies]\npython = ">=3.9,<3.13"\na = {poetry}'
    new = f'[project]\nrequires-python = ">=3.9,<3.13"\ndependencies = [{standard}]'
    before, after = ({"pyproject.toml": text.replace("#", "4")} for text in (old, new))
    assert problems(changed(repo, before, after)) == {}
    repo.write({"pyproject.toml": new.replace("#", "5").replace("3.13", "3.12")})
    assert problems(repo.check()) == {"dependencies": "fault", "python": "fault"}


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
