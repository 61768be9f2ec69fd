"""What goes into a cell, and the cache, with real uv on tiny wheels."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cells import CellUnavailable, local_versions, prepare_cell
from shardgate_matrix.cells.interpreters import find_version, has_version
from tests.matrix.cells.helpers import Shop, alive, index, output, wait_until, wheel


@pytest.fixture
def shop(tmp_path, monkeypatch):
    return Shop(tmp_path / "a café", monkeypatch)


def site(python):
    return next(python.parent.parent.glob("lib/*/site-packages"))


@pytest.mark.parametrize("python", [None, "{}.{}".format(*sys.version_info)])
def test_asking_for_nothing_gives_the_local_environment(python, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDGATE_CACHE", str(tmp_path / "cache"))
    cell = prepare_cell([], python=python, needs=["torch"], progress=pytest.fail)
    assert cell.python == Path(sys.executable)
    assert cell.versions == local_versions()
    assert cell.versions["pyyaml"] == importlib.metadata.version("PyYAML")
    assert not (tmp_path / "cache").exists()


def test_a_path_alone_gives_that_environment_as_it_is(shop):
    cell = prepare_cell([], python=str(shop.python.parent.parent), needs=["absent"], progress=pytest.fail)
    assert cell.python == shop.python
    assert cell.versions["unrelated"] == "1.0"
    assert not {"absent", "pytest"} & cell.versions.keys()


def test_local_versions_are_kept_though_newer_ones_are_offered(shop):
    cell = shop.cell("trainer==3.0")
    code = "import trainer, hub, torch; print(trainer.__version__, hub.__version__, torch.__version__)"
    assert output(cell.python, code) == "3.0 2.0 2.5.0a0+git1"
    assert "unrelated" not in cell.versions
    assert cell.notes == ()
    assert output(cell.python, "import importlib.util as u; print(u.find_spec('unrelated'))") == "None"
    prefix = subprocess.check_output([cell.python.with_name("torchrun")], text=True).strip()
    assert prefix == str(cell.python.parent.parent)


@pytest.mark.parametrize("requirement", ["trainer==1.0", "Trainer < 2"])
def test_what_is_kept_gives_way_to_what_is_named(shop, requirement):
    cell = shop.cell(requirement)
    assert (cell.versions["trainer"], cell.versions["hub"]) == ("1.0", "1.0")
    assert "had to move: hub from 2.0 to 1.0." in cell.notes[0]
    assert output(shop.python, "import hub; print(hub.__version__)") == "2.0"


def test_a_bare_name_means_the_newest_release(shop):
    assert shop.cell("trainer").versions["trainer"] == "3.0"


def test_a_named_release_is_never_the_patched_local_copy(shop):
    source = site(shop.python) / "trainer/__init__.py"
    source.unlink()
    source.write_text("__version__ = 'patched'")
    assert output(shop.cell("trainer==2.0").python, "import trainer; print(trainer.__version__)") == "2.0"


def test_torch_moves_when_it_must(shop):
    wheel(shop.wheels, "trainer", "4.0", "torch>=2.8")
    assert "torch from 2.5.0a0+git1 to 2.9.0" in shop.cell("trainer==4.0").notes[0]


def test_conda_packages_are_fetched_again_in_the_same_version(shop):
    (site(shop.python) / "hub-2.0.dist-info/INSTALLER").write_text("conda\n")
    (site(shop.python) / "hub/__init__.py").unlink()
    assert output(shop.cell("trainer==3.0").python, "import hub; print(hub.__version__)") == "2.0"
    assert shop.cell("trainer==1.0").versions["hub"] == "1.0"


def test_setuptools_has_pkg_resources_unless_something_forbids_it(shop):
    shop.install(wheel(shop.wheels, "setuptools", "82.0"))
    assert shop.cell("trainer==3.0").versions["setuptools"] == "1.0"
    wheel(shop.wheels, "modern", "1.0", "setuptools>=82")
    assert shop.cell("modern==1.0").versions["setuptools"] == "82.0"


def test_a_requirement_for_another_python_is_left_out(shop):
    assert shop.cell("trainer==1.0; python_version < '3'", "trainer==3.0").versions["trainer"] == "3.0"


def test_a_conflict_comes_with_the_resolvers_explanation(shop):
    with pytest.raises(CellUnavailable, match=r"(?s)trainer==1.0, hub==3.0.*depends on hub<2"):
        shop.cell("trainer==1.0", "hub==3.0")
    assert shop.folders() == []


def test_a_version_that_uv_was_told_to_override_is_refused(shop, monkeypatch, tmp_path):
    (tmp_path / "overrides.txt").write_text("trainer==3.0")
    monkeypatch.setenv("UV_OVERRIDE", str(tmp_path / "overrides.txt"))
    with pytest.raises(CellUnavailable, match=r"uv installed trainer 3\.0"):
        shop.cell("trainer==1.0")


def test_a_cached_cell_starts_no_uv_until_a_package_that_it_kept_changes(shop):
    first = shop.cell("trainer==3.0")
    shop.install(wheel(shop.wheels, "unrelated", "2.0"))
    shop.said.clear()
    assert shop.cell("trainer==3.0") == first
    assert shop.said == []
    shop.install(shop.wheels / "hub-1.0-py3-none-any.whl")
    assert shop.cell("trainer==3.0").versions["hub"] == "1.0"


def test_requests_with_the_same_content_share_a_cell(shop):
    assert shop.cell("trainer==3.0").python == shop.cell("trainer>2", needs=["torch", "hub"]).python
    assert len(shop.folders()) == 1


@pytest.mark.parametrize(("by_path", "offline"), [(False, "0"), (False, "1"), (True, "0")])
def test_a_wheel_built_again_under_the_same_version_is_installed_again(shop, monkeypatch, by_path, offline):
    monkeypatch.setenv("UV_OFFLINE", offline)
    for answer in ("1", "22"):
        path = wheel(shop.wheels, "mine", "1.0", code=f"answer = {answer}")
        cell = shop.cell(str(path) if by_path else "mine==1.0")
        assert output(cell.python, "import mine; print(mine.answer)") == answer


def test_a_local_project_is_live_in_its_cell(shop, monkeypatch):
    monkeypatch.setenv("UV_NO_EDITABLE", "1")
    project = shop.root / "project"
    built = wheel(
        project, "shim", "1.0", files={"mine.pth": f"import sys; sys.path.append({str(project)!a})\n"}
    )
    (project / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (project / "backend.py").write_text(
        "import shutil\n"
        "def build_editable(folder, *_, **__):\n"
        f"    shutil.copy({built.name!r}, folder)\n"
        f"    return {built.name!r}\n"
    )
    monkeypatch.chdir(shop.root)
    for answer in ("1", "22"):
        (project / "mine.py").write_text(f"answer = {answer}")
        assert output(shop.cell("./project").python, "import mine; print(mine.answer)") == answer


@pytest.mark.parametrize(
    "setting",
    [
        "UV_COMPILE_BYTECODE=1",
        "UV_CONFIG_FILE=uv.toml",
        "UV_PROJECT=own",
        "UV_RESOLUTION=lowest-direct",
        "UV_WORKING_DIR=/",
    ],
)
def test_uvs_settings_for_the_users_own_project_leave_a_cell_as_it_is(shop, monkeypatch, setting):
    monkeypatch.chdir(shop.root)
    Path("uv.toml").touch()
    monkeypatch.setenv(*setting.split("="))
    assert shop.cell("trainer<4").versions["trainer"] == "3.0"


def test_cells_share_files_and_bytecode(shop):
    one, other = (shop.cell("torch==2.9.0", f"trainer=={version}").python for version in ("1.0", "3.0"))
    assert (site(one) / "torch/__init__.py").samefile(site(other) / "torch/__init__.py")
    output(one, "import torch")
    [compiled] = (site(other) / "torch/__pycache__").iterdir()
    before = compiled.stat().st_mtime_ns
    output(other, "import torch")
    assert compiled.stat().st_mtime_ns == before


def test_the_real_local_torch_works_in_a_cell(shop):
    cell = prepare_cell(["trainer==3.0"], python=None, needs=["torch"], progress=shop.said.append)
    code = "import torch; print(torch.ones(3).numpy().sum(), torch.__file__)"
    assert output(cell.python, code) == f"3.0 {site(cell.python)}/torch/__init__.py"
    assert cell.versions["torch"] == local_versions()["torch"]


@pytest.mark.parametrize("damage", ["package", "interpreter", "record"])
def test_a_damaged_cache_is_mended(shop, damage):
    cell = shop.cell("trainer==3.0")
    if damage == "package":
        shutil.rmtree(site(cell.python) / "trainer-3.0.dist-info")
    elif damage == "interpreter":
        cell.python.unlink()
    else:
        next(shop.cache.glob("*/requests/*.json")).write_text('{"cell": ')
    assert shop.cell("trainer==3.0") == cell
    assert output(cell.python, "import importlib.metadata as m; print(m.version('trainer'))") == "3.0"
    assert len(shop.folders()) == 1


def test_a_range_is_looked_up_again_later_and_outlasts_an_index_that_is_down(shop, monkeypatch):
    folder = shop.root / "index"
    monkeypatch.delenv("PIP_NO_INDEX")

    def age():
        [file] = shop.cache.glob("*/requests/*.json")
        file.write_text(json.dumps({**json.loads(file.read_text()), "time": 1e9}))

    wheel(folder / "lib", "lib", "1.0")
    with index(folder) as server:
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        assert shop.cell("lib>=1").versions["lib"] == "1.0"
        wheel(folder / "lib", "lib", "2.0")
        assert shop.cell("lib>=1").versions["lib"] == "1.0"
        age()
        assert shop.cell("lib>=1").versions["lib"] == "2.0"
        age()
        server.login = "no:entry"
        cell = shop.cell("lib>=1")
    assert cell.versions["lib"] == "2.0"
    assert "could not be looked up" in cell.notes[0]


def test_a_cache_that_cannot_be_written_is_named(shop):
    shop.cache.write_text("a file")
    with pytest.raises(CellUnavailable, match="SHARDGATE_CACHE"):
        shop.cell("trainer==3.0")


@pytest.fixture
def stalled(shop, monkeypatch):
    """An index with lib 1.0 that answers nothing until it is opened."""
    wheel(shop.root / "index/lib", "lib", "1.0")
    with index(shop.root / "index") as server:
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        server.open.clear()
        yield server


def test_a_release_is_fetched_once_for_all_cells(shop, stalled):
    stalled.open.set()
    one = shop.cell("lib==1.0", "trainer==1.0").python
    shutil.rmtree(shop.root / "index/lib")
    other = shop.cell("lib==1.0", "trainer==3.0").python
    shutil.rmtree(one.parent.parent)
    assert output(other, "import lib; print(lib.__version__)") == "1.0"
    assert list((site(other) / "lib/__pycache__").iterdir())


def test_two_runs_at_once_build_once(shop, stalled):
    with shop.start("lib==1.0") as first:
        assert stalled.asked.wait(60)
        with shop.start("lib==1.0") as second:
            waiting = second.stdout.readline()
            stalled.open.set()
            python, rest = first.stdout.readlines()[-1], second.stdout.read()
    assert waiting.startswith("Waiting for another run")
    assert rest == python
    assert output(python.strip(), "import lib; print(lib.__version__)") == "1.0"


def test_a_build_that_is_killed_leaves_no_process_and_no_cell(shop, stalled):
    with shop.start("lib==1.0") as run:
        assert stalled.asked.wait(60)
        below = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    assert len(below) >= 2
    wait_until(lambda: not any(alive(process.pid) for process in below))
    assert [name[:9] for name in shop.folders()] == [".building"]
    stalled.open.set()
    cell = shop.cell("lib==1.0")
    assert shop.folders() == [cell.python.parent.parent.name]


def test_all_malformed_requirements_are_reported_at_once(tmp_path):
    bad = ["transformers=4.45", "", "--index-url=x", "a==1\n-e .", "a@4.45", str(tmp_path), "./absent.whl"]
    with pytest.raises(BadInput) as caught:
        prepare_cell([*bad, "good==1"], python=None, needs=[], progress=pytest.fail)
    lines = str(caught.value).splitlines()
    assert [line.startswith(f"--with {text!r}: ") for line, text in zip(lines, bad, strict=True)] == [
        True
    ] * 7


@pytest.mark.parametrize(
    "python",
    ["3.9", "2.7", "three", "", "/absent/python", pytest.param("x" * 5000, id="long"), os.devnull, "true"],
)
def test_a_bad_python_is_bad_input(python):
    with pytest.raises(BadInput, match="--python"):
        prepare_cell([], python=python, needs=[], progress=pytest.fail)


def test_a_python_that_is_not_installed_is_unavailable(shop):
    with pytest.raises(CellUnavailable, match=r"Python 3\.99 is not installed"):
        prepare_cell([], python="3.99", needs=[], progress=shop.said.append)


def test_a_python_is_found_in_a_project_that_wants_another_uv(shop, monkeypatch):
    monkeypatch.chdir(shop.root)
    monkeypatch.delenv("UV_NO_CONFIG")
    monkeypatch.setenv("PATH", str(Path(sys.executable).resolve().parent), prepend=os.pathsep)
    Path("pyproject.toml").write_text('[tool.uv]\nrequired-version = "==0.1.0"\n')
    version = "{}.{}".format(*sys.version_info)
    assert has_version(find_version(version), version)
