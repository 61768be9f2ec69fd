"""``upgrade --base`` in a real repository, over tiny libraries with a known fault."""

import json
import subprocess
from pathlib import Path

import pytest

from shardgate_matrix.cli import main
from shardgate_matrix.compare import culprits
from tests.matrix.cells.helpers import run_uv, wheel
from tests.matrix.matrix.helpers import SCRIPT, TRANSFORMERS, declare

BASE = {"accelerate": "1.3.0", "transformers": "4.50.0", "ruff": "1.0", "nvidia-nccl": "1.0"}


def write_lock(**moved):
    pins = BASE | {name.replace("_", "-"): version for name, version in moved.items()}
    Path("requirements.txt").write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))


def commit():
    for words in ("init", "add .", "-c user.name=a -c user.email=a@example.invalid commit -m base"):
        subprocess.run(["git", *words.split()], check=True, capture_output=True)


@pytest.fixture
def upgrade(stack):
    Path("train.py").write_text(SCRIPT)
    for name in ("ruff", "sphinx"):
        for version in ("1.0", "2.0"):
            wheel(stack.wheels, name, version)
    write_lock()
    commit()

    def run(*words, **moved):
        write_lock(**moved)
        files = ["--json=o", "--markdown=o.md", "--github"]
        status = main(["upgrade", "--base=HEAD", f"--python={stack.python}", *files, *words])
        return status, json.loads(Path("o").read_text())

    return run


def test_it_finds_the_package_and_its_last_good_release(upgrade, stack, capsys):
    bad = 'def train(): return dict(status="fault", cause="scale", scale=4, reason="100% wrong,\\nall.")'
    wheel(stack.wheels, "transformers", "4.50.1", code='def train(): return dict(status="pass")')
    wheel(stack.wheels, "transformers", "4.50.2", code=bad)
    declare('commands = "python train.py"\nonly = "loss"')
    status, data = upgrade(accelerate="1.4.0", transformers="4.51.0", ruff="2.0")
    (culprit,) = data["culprits"]
    found = [culprit[key] for key in ("package", "last_good", "first_bad", "file", "line")]
    assert (status, found) == (1, ["transformers", "4.50.1", "4.50.2", "requirements.txt", 2])
    assert (data["unrelated"], data["command"]) == ({"ruff": ["1.0", "2.0"]}, ["python", "train.py"])
    assert "The last good release is" in Path("o.md").read_text().partition("###")[0]
    assert "::error title=transformers 4.51.0,file=requirements.txt,line=2::" in capsys.readouterr().out


def test_the_verdict_is_written_before_the_search_which_has_a_limit(upgrade, monkeypatch, capsys):
    def attempt(*arguments):
        written.append((json.loads(Path("o").read_text())["status"], "FAULT" in capsys.readouterr().out))
        return real(*arguments)

    written, real = [], culprits.attempt
    monkeypatch.setattr(culprits, "attempt", attempt)
    monkeypatch.setattr(culprits, "_MOST_TRIES", 1)
    status, data = upgrade(
        "--only=loss", "--", "python", "train.py", transformers="4.51.0", accelerate="1.4.0"
    )
    (culprit,) = data["culprits"]
    assert (status, written, culprit["is_cut_short"], culprit["first_bad"]) == (
        1,
        [("fault", True)],
        True,
        "",
    )
    assert "reached its limit" in Path("o.md").read_text()


def test_the_total_deadline_cuts_the_search_short(upgrade, monkeypatch):
    def attempt(request, *arguments):
        request.options.total_deadline.used = 600
        return real(request, *arguments)

    real = culprits.attempt
    monkeypatch.setattr(culprits, "attempt", attempt)
    words = ["--only=loss", "--total-deadline=600", "--", "python", "train.py"]
    status, data = upgrade(*words, transformers="4.51.0", accelerate="1.4.0")
    assert (status, [culprit["is_cut_short"] for culprit in data["culprits"]]) == (1, [True])


def test_nothing_runs_if_nothing_that_matters_moved(upgrade, stack):
    Path("requirements-docs.txt").write_text("sphinx==2.0\n")
    status, data = upgrade("--", "python", "train.py", ruff="2.0")
    assert (status, list(data["unrelated"]), data["results"]) == (0, ["sphinx", "ruff"], [])
    assert "Nothing that the checks use moved" in Path("o.md").read_text()
    status, data = upgrade("--", "python", "train.py", nvidia_nccl="2.0")
    assert (status, list(data["for_gpus"]), stack.ran()) == (3, ["nvidia-nccl"], [])


def test_a_local_wheel_that_changed_does_not_pass(upgrade):
    with Path("requirements.txt").open("a") as file:
        file.write("./wheels/trl-1.7.0-py3-none-any.whl\n")
    assert main(["upgrade", "--base=HEAD", "--", "python", "train.py"]) == 3


def test_a_version_that_did_not_run_does_not_pass(upgrade):
    status, data = upgrade("--only=loss", "--", "python", "train.py", tokenizers="9.0")
    assert (status, [result["status"] for result in data["results"]]) == (3, ["pass", "unchecked"])


def test_a_package_matters_if_it_may_hold_an_import(upgrade, stack):
    Path("train.py").write_text(f"{SCRIPT}def later():\n    import sklearn\n")
    wheel(stack.wheels, "scikit_learn", "1.0")
    assert upgrade("--only=loss", "--", "python", "train.py", scikit_learn="1.0")[0] == 0
    assert len(stack.ran()) == 2


PROJECT = '[project]\nname = "p"\nversion = "0"\nrequires-python = ">=3.10"\n'
PINNED = PROJECT + 'dependencies = ["accelerate==1.3.0", "transformers==VERSION"]\n'
#: Ways to move transformers, where VERSION stands. A uv.lock with no text is made by uv.
MOVES = {
    "a range in a constraints file": {
        "requirements.txt": "accelerate==1.3.0\ntransformers>=4\n-c more/limits",
        "more/limits": "transformers<=VERSION",
    },
    "a pin that is only in pyproject.toml": {"pyproject.toml": PINNED, "requirements-docs.txt": "ruff"},
    "a member of a workspace": {
        "pyproject.toml": '[tool.uv.workspace]\nmembers = ["j*"]',
        "job/pyproject.toml": PINNED,
    },
    "a project that a requirements file names": {
        "requirements.txt": "./job",
        "job/pyproject.toml": PINNED,
    },
    "the requirement of a package that the job does not import": {"requirements.txt": "launcher==VERSION"},
    "extras that exclude each other": {
        "pyproject.toml": PROJECT + 'dependencies = ["accelerate==1.3.0"]\n[project.optional-dependencies]\n'
        'a = ["transformers==VERSION"]\nb = ["transformers==4.53.0"]\n'
    },
    "conflicting extras in uv.lock": {
        "pyproject.toml": PROJECT + 'dependencies = ["accelerate==1.3.0"]\n[project.optional-dependencies]\n'
        'a = ["transformers==VERSION"]\nb = ["transformers==4.53.0"]\n'
        '[tool.uv]\nconflicts = [[{ extra = "a" }, { extra = "b" }]]\n',
        "uv.lock": "",
    },
    "this platform's fork of uv.lock": {
        "pyproject.toml": PROJECT + 'dependencies = ["accelerate==1.3.0",'
        """"transformers==VERSION; os_name == 'posix'", "transformers==4.53.0; os_name != 'posix'"]\n""",
        "uv.lock": "",
    },
}


@pytest.fixture
def pull_request(stack):
    """Commits the files with transformers 4.50.0, and reviews them with the faulty 4.51.0."""
    for version in ("4.50.0", "4.51.0"):
        wheel(stack.wheels, "launcher", version, f"transformers=={version}", "accelerate==1.3.0")
    wheel(stack.wheels, "ruff", "1.0")

    def write(files, version):
        for name, text in files.items():
            Path(name).parent.mkdir(exist_ok=True)
            if text:
                Path(name).write_text(text.replace("VERSION", version))
            else:
                run_uv("lock", "--no-index", f"--find-links={stack.wheels}", f"--python={stack.python}")

    def run(before, after=None, meanwhile=lambda: None):
        Path("train.py").write_text(SCRIPT)
        write(before, "4.50.0")
        commit()
        write(before if after is None else after, "4.51.0")
        meanwhile()
        files = set(Path().rglob("*"))
        status = main(
            [
                "upgrade",
                "--base=HEAD",
                f"--python={stack.python}",
                "--only=loss",
                "--json=o",
                "--",
                "python",
                "train.py",
            ]
        )
        assert set(Path().rglob("*")) - files == {Path("o")}
        return status, json.loads(Path("o").read_text())

    return run


@pytest.mark.parametrize("way", MOVES)
def test_however_transformers_moves_it_is_compared(pull_request, way):
    status, data = pull_request(MOVES[way])
    assert (status, data["moved"].get("transformers"), data["gaps"]) == (1, ["4.50.0", "4.51.0"], [])


def test_a_pin_that_the_lock_file_has_not_caught_up_with_is_compared(pull_request):
    status, data = pull_request({"pyproject.toml": PINNED, "uv.lock": ""}, {"pyproject.toml": PINNED})
    assert (status, data["culprits"][0]["file"], data["culprits"][0]["line"]) == (1, "pyproject.toml", 5)


def test_a_vendored_wheel_is_compared_even_under_the_same_name(pull_request):
    def vendor(version):
        return wheel(Path("vendor"), "transformers", "4.50.0", "accelerate", code=TRANSFORMERS[version])

    files = {"requirements.txt": f"accelerate==1.3.0\n./{vendor('4.50.0')}"}
    status, data = pull_request(files, meanwhile=lambda: vendor("4.51.0"))
    assert (status, data["culprits"][0]["package"]) == (1, "transformers")


ELSEWHERE = """dependencies = [
    "transformers==4.53.0; os_name == 'posix'",
    "transformers==VERSION; os_name == 'nt'",
]"""
LOCKED = '[[packages]]\nname = "transformers"\nversion = "4.50.0"\nindex = "https://example.invalid/VERSION"'


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"pyproject.toml": PROJECT + ELSEWHERE, "uv.lock": ""}, "only for another platform"),
        ({"pylock.toml": f'lock-version = "1.0"\n{LOCKED}'}, "now takes transformers from https"),
        ({"requirements.txt": "-i https://example.invalid/VERSION\ntransformers==4.50.0"}, "other places"),
        ({"requirements.txt": "transformers==4.50.0\nprivate>=VERSION"}, "private was not found"),
        ({"requirements.txt": "ruff", "environment.yml": "- transformers=VERSION"}, "cannot read it"),
    ],
)
def test_what_cannot_be_tried_is_unchecked(pull_request, files, words):
    status, data = pull_request(files)
    assert status == 3 and words in " ".join(data["gaps"])


def test_a_lock_file_that_is_gone_is_unchecked(pull_request):
    files = {"requirements.txt": "transformers==VERSION", "requirements-docs.txt": "ruff"}
    status, data = pull_request(files, meanwhile=Path("requirements.txt").unlink)
    assert status == 3 and "requirements.txt is gone" in data["gaps"][0]


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "private>=1", "README.md": "VERSION"},
        {"requirements.txt": "torch==2.5.0\naccelerate==1.3.0\ntransformers==4.50.0\nprivate==VERSION"},
        {"requirements.txt": "torch==2.9.0+cu128\nflash-attn\ntransformers<4.51\n# VERSION"},
        {"pyproject.toml": PROJECT + 'description = "VERSION"\ndependencies = ["private"]'},
    ],
)
def test_what_cannot_move_training_passes_although_it_cannot_be_installed(pull_request, stack, files):
    assert (pull_request(files)[0], stack.ran()) == (0, [])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--base=--help", "git knows no commit '--help'"),
        ("--base=HEAD --lock=uv.lock", "uv.lock: cannot be read"),
        ("--base=HEAD trl==1", "Name either"),
        ("-- python train.py", "Name either"),
    ],
)
def test_bad_input(upgrade, capsys, words, message):
    assert main(["upgrade", *words.split()]) == 2
    assert message in capsys.readouterr().err
