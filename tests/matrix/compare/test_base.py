"""``upgrade --base`` in a real repository, over tiny libraries with a known fault."""

import json
import subprocess
from pathlib import Path

import pytest

from shardgate_matrix.cli import main
from tests.matrix.cells.helpers import wheel
from tests.matrix.matrix.helpers import SCRIPT, declare

BASE = {"accelerate": "1.3.0", "transformers": "4.50.0", "ruff": "1.0", "nvidia-nccl": "1.0"}


def write_lock(**moved):
    pins = BASE | {name.replace("_", "-"): version for name, version in moved.items()}
    Path("requirements.txt").write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))


@pytest.fixture
def upgrade(stack):
    Path("train.py").write_text(SCRIPT)
    write_lock()
    for words in ("init", "add .", "-c user.name=a -c user.email=a@example.invalid commit -m base"):
        subprocess.run(["git", *words.split()], check=True, capture_output=True)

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


def test_nothing_runs_if_nothing_that_matters_moved(upgrade, stack):
    Path("requirements-docs.txt").write_text("sphinx==8\n")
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
