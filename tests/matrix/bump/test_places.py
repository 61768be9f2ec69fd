"""The places that state a version: reading them, rewriting them, and the commands."""

import io
import json
import tarfile
from pathlib import Path

import pytest

from shardgate_compat.protocol import BadInput
from shardgate_matrix.bump.apply import Edit, write_edits
from shardgate_matrix.cli import main
from tests.matrix.bump.helpers import Repository, problems, pyproject, result
from tests.matrix.cells.helpers import wheel


@pytest.fixture
def repo(tmp_path, monkeypatch):
    return Repository(tmp_path, monkeypatch)


def dynamic(rest):
    return {"pyproject.toml": pyproject(None, rest=rest)}


#: @ is the version. Each 1.2.0 that is written out must stay as it is.
LAYOUTS = {
    "everywhere": {
        "pyproject.toml": "[tool.x]\nversion = '1.2.0'\n[project]\nname='my-lib'\nversion  = '@' # é\n",
        "setup.py": 'x = "é"; setup(name="é 1.2.0"[:0] or "my-lib", version="@")\n',
        "setup.cfg": "[x]\nversion = 1.2.0\n[metadata]\n# version = 1.2.0\nversion: @\n",
        "version.txt": "@\n",
        "src/my_lib/__init__.py": '"""1.2.0"""\n\f\n__version__: str = (\n  "@"\n)\n',
        "src/vendored/__init__.py": '__version__ = "1.2.0"\n',
    },
    "inline table": {"pyproject.toml": 'project = {name = "my-lib", version = """@"""}\n'},
    "poetry": {"pyproject.toml": '[tool.poetry]\nname = "my-lib"\nversion = "@"\n'},
    "attr": {
        **dynamic('[tool.setuptools.dynamic]\nversion = {attr = "my_lib.VERSION"}'),
        "src/my_lib/__init__.py": "from .version import VERSION\n",
        "src/my_lib/version.py": 'VERSION = "@"\n',
    },
    "file": {"setup.cfg": "[metadata]\nversion = file: a/RELEASE\n", "a/RELEASE": "# note\n@\n"},
    "hatch": {**dynamic('[tool.hatch.version]\npath = "a/about.py"'), "a/about.py": '__version__ = "@"\n'},
    "flit": {**dynamic(""), "my_lib.py": 'V = "@"\n__version__ = V\n'},
    "a name in setup.py": {"setup.py": 'VERSION = "@"\nsetuptools.setup(version=VERSION)\n'},
    "read by setup.py": {"setup.py": 'setup(version=open("version.txt").read())\n', "version.txt": "@"},
    "only version.txt": {"version.txt": "v@\n"},
    "named files": {
        **dynamic('[tool.shardgate.bump]\nfiles = ["CITATION.cff", "package.json"]'),
        "CITATION.cff": "cff-version: 1.2.0\nversion: @\n",
        "package.json": '{\n  "version": "@"\n}\n',
    },
}


@pytest.mark.parametrize("windows", [False, True], ids=["plain", "bom-crlf"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_place_is_checked_and_only_the_version_is_rewritten(repo, layout, windows):
    def saying(version):
        files = {name: text.replace("@", version) for name, text in LAYOUTS[layout].items()}
        return {
            name: ("\ufeff" + text.replace("\n", "\r\n") if windows else text).encode()
            for name, text in files.items()
        }

    repo.write(saying("1.2.0"))
    assert problems(repo.check()) == {}
    assert main(["bump", "apply", "1.10.0rc1"]) == 0
    assert repo.files() == saying("1.10.0rc1")
    for name in [name for name, text in LAYOUTS[layout].items() if "@" in text and not windows]:
        repo.write({**saying("1.3.0"), name: saying("1.2.0")[name]})
        places = result(repo.check("1.3.0"), "places")
        assert places.status == "fault" and f"but {name}:" in places.reason


@pytest.mark.parametrize(
    "files",
    [
        dynamic("[tool.setuptools_scm]"),
        dynamic('[tool.hatch.version]\nsource = "vcs"'),
        dynamic('[tool.pdm.version]\nsource = "scm"'),
        {"setup.py": "setup(use_scm_version=True)"},
        {"pyproject.toml": '[tool]\npoetry.version = "0.0.0"\npoetry-dynamic-versioning.enable = true'},
    ],
)
def test_a_version_from_git_is_the_tag_or_the_next_one(repo, files, capsys):
    fallback = 'try:\n from ._version import __version__\nexcept ImportError:\n __version__ = "0.1"\n'
    repo.commit({**files, ".gitignore": "_version.py", "my_lib/__init__.py": fallback}, "v1.2.0")
    repo.write({"my_lib/_version.py": '__version__ = "1.1.1.dev3+gabc"'})
    assert (repo.check().version, repo.check().status) == ("1.2.0", "pass")
    repo.commit()
    assert (repo.check().version, repo.check().status) == ("1.2.1", "pass")
    assert problems(repo.check("1.4.0")) == {"step": "fault"}
    before = repo.files()
    assert main(["bump", "apply"]) == 0
    assert repo.files() == before and "tag v1.2.1" in capsys.readouterr().out


@pytest.mark.parametrize(
    "files",
    [
        {"setup.py": "setup(version=compute())"},
        {**dynamic('[tool.setuptools.dynamic]\nversion.attr = "a.V"'), "a.py": "V = compute()"},
        dynamic(""),
    ],
)
def test_a_computed_version_is_unchecked_and_is_not_applied(repo, files):
    repo.commit(files)
    assert problems(repo.check()) == {"version": "unchecked"}
    assert problems(repo.check("1.0")) == {"places": "unchecked"}
    assert main(["bump", "apply", "1.0"]) == 2


def sdist(named, inside):
    with tarfile.open(f"dist/my_lib-{named}.tar.gz", "w:gz") as archive:
        member, content = tarfile.TarInfo(f"my_lib-{named}/PKG-INFO"), f"Version: {inside}\n".encode()
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))


def test_built_files_agree_by_name_and_inside(repo):
    repo.state("1.2.0")
    assert problems(repo.check(dist=Path("dist"))) == {"built": "unchecked"}
    good = wheel(Path("dist"), "my_lib", "1.2.0")
    wheel(Path("dist"), "other", "3.0")
    sdist("1.2.0", "1.2")
    assert result(repo.check(), "built").reason == "2 files in dist, built as 1.2.0."
    wheel(Path("dist"), "my_lib", "1.1.0").rename(good)
    sdist("1.2.0", "1.1.0")
    sdist("1.1.0", "1.1.0")
    Path("dist/my_lib-1.2.0.zip").write_text("cut short")
    assert problems(repo.check()) == {"built": "fault"}
    assert result(repo.check(), "built").details == (
        "my_lib-1.1.0.tar.gz is named for 1.1.0",
        f"{good.name} says 1.1.0 inside",
        "my_lib-1.2.0.tar.gz says 1.1.0 inside",
        "my_lib-1.2.0.zip is damaged",
    )


@pytest.mark.parametrize(
    ("tag", "stated", "arguments", "expected"),
    [
        ("0.18.0", "0.17.7", [], "0.18.1.dev0"),
        ("1.3.0rc1", "1.3.0rc1", [], "1.3.0rc2.dev0"),
        (None, "1.2.0", [], "1.2.1"),
        (None, "1.2.0", ["--dev"], "1.2.1.dev0"),
        (None, "2.0.0.dev0", [], "2.0.0"),
        (None, "1.3.0", [], "1.3.0"),
        (None, "1.2.0", ["5.0", "--force"], "5.0"),
    ],
)
def test_apply_counts_from_the_tag_and_keeps_the_trees_aim(repo, tag, stated, arguments, expected):
    repo.release("0.17.6" if tag == "0.18.0" else "1.2.0")
    repo.commit({"pyproject.toml": pyproject(stated)}, tag and f"v{tag}")
    assert main(["bump", "apply", *arguments]) == 0
    assert Path("pyproject.toml").read_text() == pyproject(expected)
    assert repo.check().status == ("fault" if "--force" in arguments else "pass")


def test_apply_writes_nothing_on_a_dry_run_a_jump_a_doubt_or_a_place_that_cannot_be_written(repo, capsys):
    repo.release("1.2.0")
    repo.commit({"pyproject.toml": pyproject("1.3.0.dev0"), "my_lib.py": '__version__ = "1.3.0.dev0"'})
    before = repo.files()
    assert main(["bump", "apply", "--dry-run"]) == 0
    assert "my_lib.py:1: 1.3.0.dev0 -> 1.3.0" in capsys.readouterr().out
    assert main(["bump", "apply", "1.5.0"]) == 1
    repo.publish("1.3.0")
    assert main(["bump", "apply"]) == 3
    assert repo.files() == before
    for content in (b'__version__ = "1.3" ".0"', b'__version__ = "1.3.0"  # \xe9'):
        repo.write({"my_lib.py": content})
        assert main(["bump", "apply", "2.0.0"]) == 2
        assert repo.files() == {**before, "my_lib.py": content}


def test_a_write_that_fails_puts_the_earlier_files_back(tmp_path):
    (first := tmp_path / "a").write_text("old")
    with pytest.raises(BadInput, match="cannot be written"):
        write_edits([Edit(first, "old", "new"), Edit(tmp_path / "gone" / "b", "old", "new")])
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a", "old")]


def test_the_commands_give_json_and_an_exit_status_from_any_subfolder(repo, capsys, monkeypatch):
    repo.release("1.2.0")
    repo.commit({"pyproject.toml": pyproject("1.4.0"), "my_lib/__init__.py": '__version__ = "\x1b[2J"'})
    monkeypatch.chdir("my_lib")
    assert main(["bump", "check", "--json", "-"]) == 1
    out, err = capsys.readouterr()
    data = json.loads(out)
    assert (data["schema"], data["status"], data["versions"]) == (1, "fault", {"my-lib": "1.4.0"})
    assert [r["check"] for r in data["results"] if r["status"] == "fault" and r["reason"]] == [
        "places",
        "step",
    ]
    assert "FAULT: 2 failed" in err and "\x1b" not in err
    assert main(["bump", "next"]) == 0
    out, err = capsys.readouterr()
    assert out == "1.2.1\n" and "v1.2.0" in err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            dynamic('[tool.shardgate.bump]\ntag_prefix = "v"'),
            "pyproject.toml:6: tool.shardgate.bump.tag_prefix",
        ),
        (dynamic('[tool.shardgate.bump]\nskip = ["step"]'), "index, api, dependencies or python"),
        (dynamic('[tool.shardgate.bump]\nfiles = ["../a"]'), "inside the project"),
        (dynamic('[tool.shardgate.bump]\nfiles = ["a"]'), "a: is in `files`"),
        (dynamic('[tool.shardgate.bump]\npackages = "a"'), "a: is in `packages`"),
        (dynamic("[tool.shardgate]\nbump = 1"), "must be a section"),
        (
            {"pyproject.toml": "[project]\nversion = 1.2"},
            "pyproject.toml:2: project.version must be a string",
        ),
        ({"setup.py": "setup("}, "setup.py:1: is not valid"),
        ({"setup.cfg": "version"}, "setup.cfg: cannot be read"),
    ],
)
def test_bad_input_names_its_place(repo, files, message, capsys):
    repo.write(files)
    assert main(["bump", "check"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("init", "meta"),
    [
        ("from .meta import VERSION as __version__", "VERSION = '#.2.0'"),
        ("from . import meta\n__version__ = meta.V", "W = '#.2.0'\nV = W"),
        ("import my_lib.meta as m\n__version__ = m.V", "V: str = '#.2.0'"),
        ("try:\n from my_lib.meta import __version__\nexcept ImportError: ...", "__version__ = '#.2.0'"),
        ("from .meta import __version__", "V = (#, 2, 0)\n__version__ = '.'.join(map(str, V))"),
        ("from .meta import __version__", "A = #\n__version__ = f'{A}.2' + '.0'"),
        ("from .meta import __version__", "V = (#, 2, 0)\n__version__ = '%d.%d.%d' % V"),
    ],
)
def test_a_stale_version_is_found_behind_an_import(repo, init, meta):
    repo.commit({"my_lib/__init__.py": init, "my_lib/meta.py": meta.replace("#", "1")})
    repo.state("1.2.0")
    assert problems(repo.check()) == {}
    repo.write({"my_lib/meta.py": meta.replace("#", "0")})
    assert "says 0.2.0" in result(repo.check(), "places").reason
    assert problems(repo.check()) == {"places": "fault"}


@pytest.mark.parametrize(
    "init", ["from torch import __version__", "from . import __version__", "__version__ = f()"]
)
def test_a_version_from_elsewhere_is_no_place(repo, init):
    repo.commit({"my_lib/__init__.py": init})
    repo.state("1.2.0")
    assert problems(repo.check()) == {}
