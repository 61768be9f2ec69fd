"""Lock files as their tools write them, and environments that are built for a user's own code."""

from pathlib import Path

import pytest

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cells import CellUnavailable, prepare_cell
from shardgate_matrix.cells.locks import read_lock
from tests.matrix.cells.helpers import Shop, output, wheel

pytestmark = pytest.mark.usefixtures("empty_folder")

GIT = "https://example.invalid/peft"
COMMIT = "abcd" * 10
PYPI = 'source = { registry = "https://pypi.org/simple" }'
UV_HEAD = 'version = 1\nrequires-python = ">=3.10"\n'
LOCKS = {
    "requirements.txt": f"""\ufeff--extra-index-url https://example.invalid/cu128\r
-e .\r
-r more/base.txt  # again\r
Torch==2.9.1+cu128 \\\r
    --hash=sha256:00\r
numpy==1.26.4 ; python_version < "3.11"\r
numpy==2.3.0 ; python_version >= "3.11"\r
    # via\r
    #   torch \r
pywin32==311 ; sys_platform == "win32"\r
-e git+{GIT}@{COMMIT}#egg=peft\r
""",
    "uv.lock": f"""version = 1
requires-python = ">=3.10"
[[package]]
name = "torch"
version = "2.9.1+cu128"
source = {{ registry = "https://example.invalid/cu128" }}
dependencies = [
    {{ name = "numpy", version = "2.3.0", {PYPI}, marker = "python_full_version >= '3.11'" }},
    {{ name = "numpy", version = "1.26.4", {PYPI}, marker = "python_full_version < '3.11'" }},
    {{ name = "pywin32", marker = "sys_platform == 'win32'" }},
]
[[package]]
name = "numpy"
version = "2.3.0"
{PYPI}
[[package]]
name = "numpy"
version = "1.26.4"
{PYPI}
[[package]]
name = "pywin32"
version = "311"
{PYPI}
[[package]]
name = "peft"
version = "0.1"
source = {{ git = "{GIT}?rev=main#{COMMIT}" }}
[[package]]
name = "mine"
source = {{ editable = "." }}
dependencies = [{{ name = "torch" }}, {{ name = "peft" }}]
""",
    "poetry.lock": f"""
[[package]]
name = "torch"
version = "2.9.1+cu128"
dependencies = {{ NumPy = "*" }}
source = {{ type = "legacy", url = "https://example.invalid/cu128", reference = "gpu" }}
[[package]]
name = "numpy"
version = "2.3.0"
markers = {{ main = 'python_version >= "3.11"', dev = 'python_version < "3"' }}
[[package]]
name = "pywin32"
version = "311"
markers = 'sys_platform == "win32"'
[[package]]
name = "peft"
version = "0.1"
source = {{ type = "git", url = "{GIT}", reference = "main", resolved_reference = "{COMMIT}" }}
[[package]]
name = "mine"
version = "1"
source = {{ type = "directory", url = "." }}
[metadata]
""",
    "pylock.toml": f"""lock-version = "1.0"
[[packages]]
name = "torch"
version = "2.9.1+cu128"
dependencies = [{{ name = "numpy" }}]
[[packages]]
name = "numpy"
version = "2.3.0"
marker = "'train' in dependency_groups"
[[packages]]
name = "pywin32"
version = "311"
marker = "sys_platform == 'win32'"
[[packages]]
name = "peft"
vcs = {{ type = "git", url = "{GIT}", commit-id = "{COMMIT}" }}
[[packages]]
name = "mine"
directory = {{ path = "." }}
""",
}


def lock_of(text, name="requirements.txt"):
    Path(name).write_bytes(text.encode())
    return read_lock(Path(name), "3.12.1")


@pytest.mark.parametrize("name", LOCKS)
def test_every_format_says_the_same(name):
    Path("more").mkdir()
    Path("more/base.txt").write_text("torch>=2\n-r ../requirements.txt\n")
    lock = lock_of(LOCKS[name], name)
    lines = {each.want.line.replace(" ", "") for each in lock.packages.values()}
    assert (lines, len(lock.local)) == ({"torch==2.9.1", "numpy==2.3.0", f"peft@git+{GIT}@{COMMIT}"}, 1)
    torch, numpy = lock.packages["torch"], lock.packages["numpy"]
    assert torch.version in LOCKS[name].splitlines()[torch.line - 1]
    assert "numpy" in torch.requires or numpy.required_by == ("torch",)


def test_a_constraint_narrows_a_range_and_a_marker_may_stand_on_the_next_line():
    Path("constraints.txt").write_text("trl<2\n")
    lock = lock_of("# C:\\\ntrl>=1\n-c constraints.txt\npeft==1 \\\n  ; python_version < '3'\nnumpy==2\n")
    found = {name: (entry.version, entry.line) for name, entry in lock.packages.items()}
    assert found == {"trl": ("<2,>=1", 1), "numpy": ("2", 6)}


@pytest.mark.parametrize(
    "url",
    [
        f"git+{GIT}",
        f"git+{GIT}.git@a/b",
        "git+ssh://git@host/a/b#egg=peft",
        f"{GIT}/peft-1.0-py3-none-any.whl",
    ],
)
def test_a_url_says_which_package_it_is(url):
    assert list(lock_of(url).packages) == ["peft"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("requirements.txt", "torch\n<<<<<<< HEAD", "requirements.txt:2: <<<<<<< HEAD is not a requirement"),
        ("requirements.txt", "-r absent.txt", "absent.txt: cannot be read"),
        ("uv.lock", "[[package]", "uv.lock: is not valid TOML"),
        ("uv.lock", f"{UV_HEAD}[[package]]\nname = 'torch'", "uv.lock: has a package that cannot be read"),
        ("uv.lock", f"{UV_HEAD}package = 3", "uv.lock: has a package that cannot be read"),
        ("uv.lock", UV_HEAD.replace("1", "99", 1), "uv.lock: uv cannot read it"),
        ("uv.lock", f"{UV_HEAD}[[package]]\nname = 'a'\nversion = '1'\n{PYPI}", "uv would install none"),
        ("poetry.lock", "package = [{}]\n[metadata]", "poetry.lock: has a package that cannot be read"),
        ("ruff.toml", "line-length = 1", "ruff.toml: is not a uv.lock"),
        ("pyproject.toml", "[tool.poetry.dependencies]", "pyproject.toml: has no list of dependencies"),
    ],
)
def test_a_broken_lock_file_is_bad_input(name, text, message):
    with pytest.raises(BadInput, match=message):
        lock_of(text, name)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        shop = Shop(tmp_path_factory.mktemp("shop"), monkeypatch)
        own = shop.root / "own"
        shop.install(
            wheel(own, "modern", "1.0", "hub>=2"),
            wheel(own, "kernels", "1.0"),
            wheel(own, "plugin", "1.0", "modern"),
            wheel(shop.wheels, "sets", "2.0", "hub>=2", files={"oddly_named.py": ""}),
        )
        wheel(shop.wheels, "sets", "1.0", "hub", files={"oddly_named.py": ""})
        wheel(
            shop.wheels,
            "forgetful",
            "1.0",
            "hub<2",
            'kernels<1; extra == "fast"',
            'unrelated<1; extra == "dev"',
            code="import unrelated",
        )
        wheel(shop.wheels, "nvidia_nccl", "1.0")
        wheel(shop.wheels, "extra", "1.0")
        yield shop


def cell_of(shop, *requirements, **more):
    return prepare_cell(requirements, python=str(shop.python), needs=["torch"], progress=print, **more)


def test_what_fits_comes_along_and_what_is_imported_moves_to_fit(shop):
    cell = cell_of(shop, "forgetful==1.0", modules=["oddly_named", "absent"])
    assert output(cell.python, "import forgetful, oddly_named, sets; print(sets.__version__)") == "1.0"
    assert not {"kernels", "modern", "plugin", "trainer"} & cell.versions.keys()
    assert "unrelated" not in cell_of(shop, "forgetful==1.0").versions


def test_a_lock_for_gpus_runs_here_and_says_what_differs(shop, monkeypatch):
    monkeypatch.setattr("shardgate_matrix.cells.versions.has_gpu", lambda: False)
    lock = lock_of("torch==2.9.0+cu128\nnvidia-nccl==1.0\ntrainer==1.0\nhub==1.0\nextra==1.0\nabsent==1.0\n")
    cell = cell_of(shop, modules=["trainer"], lock=lock)
    assert [cell.versions[name] for name in ("trainer", "hub", "extra", "unrelated")] == ["1.0"] * 4
    assert [note.partition("requirements.txt")[2] for note in cell.notes] == [
        ": torch 2.9.0 for 2.9.0+cu128.",
        ", since they are for GPUs: nvidia-nccl.",
        ", since they cannot be installed here: absent.",
    ]


def test_a_range_keeps_the_torch_that_is_here(shop):
    assert cell_of(shop, lock=lock_of("torch>=2\n")).versions["torch"] == "2.5.0a0+git1"


def test_what_is_needed_never_gives_way(shop):
    with pytest.raises(CellUnavailable, match="trainer"):
        cell_of(shop, modules=["trainer"], lock=lock_of("trainer==9\n"))
