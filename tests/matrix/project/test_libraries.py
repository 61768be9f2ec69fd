"""For a library, ``init`` declares its own tests or examples, and what they need."""

import json
import re
import sys
from pathlib import Path

import pytest

from shardgate_matrix.audit.collection import Collector
from shardgate_matrix.audit.settings import JobCell
from shardgate_matrix.cells import prepare
from shardgate_matrix.cells.interpreters import environment_at
from shardgate_matrix.cli import main
from shardgate_matrix.project import open_project
from shardgate_matrix.project.poetry import poetry_lines
from tests.matrix.audit.helpers import load_only_our_plugin
from tests.matrix.cells.helpers import Shop, wheel
from tests.matrix.matrix.helpers import declare

from .test_scripts import LOOP

pytestmark = pytest.mark.usefixtures("empty_folder")

BUILT = "[build-system]\nrequires = []\n"
LIBRARY = {
    "pyproject.toml": f'{BUILT}[project]\nname = "my-lib"\ndependencies = ["torch>=2.4", "einops"]\n',
    "my_lib/__init__.py": "import torch, einops\ndef double(x):\n    return 2 * x\n",
    "examples/hf.py": "from transformers import BertForMaskedLM, Trainer\nTrainer().train()\n",
}
TEST = "from my_lib import double\ndef test_double():\n    assert double(2) == 4\n"


def init(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert main(["init"]) == 0
    with open_project() as project:
        return project


@pytest.mark.parametrize(
    ("files", "suite"),
    [
        (
            {"tests/unit/test_a.py": TEST, "examples/tests/test_b.py": TEST, "study/test_c.py": TEST},
            ("tests",),
        ),
        ({"my_lib/tests/a_test.py": TEST, "research/x/tests/test_b.py": TEST}, ("my_lib/tests",)),
        ({"my_lib/test_a.py": TEST, "my_lib/ops/test_b.py": TEST}, ("my_lib",)),
        ({"test_a.py": TEST, "test_model.py": "evaluate()"}, ("test_a.py",)),
        (
            {"checks/a.py": TEST, "tests/test_b.py": TEST, "tox.ini": "[pytest]\ntestpaths=checks"},
            ("checks",),
        ),
    ],
)
def test_it_runs_its_own_tests_and_no_library_that_only_an_example_uses(files, suite):
    project = init(LIBRARY | files)
    assert (project.pytest, project.requirements, project.requests) == (suite, (".",), ())
    assert list(project.packages) == ["torch"]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pyproject.toml", "[project.optional-dependencies]\ndev = {listed}"),
        ("pyproject.toml", "[dependency-groups]\ndev = {listed}"),
        ("pyproject.toml", "[tool.rye]\ndev-dependencies = {listed}"),
        ("pyproject.toml", "[tool.hatch.envs.default]\ndependencies = {listed}"),
        ("dev_requirements.txt", "{lines}"),
        ("setup.py", "setup(extras_require={{'dev': {listed}}})"),
    ],
)
def test_what_the_tests_need_comes_in_the_projects_own_range(file, text):
    declared = ["black", "flash-attn", "pytest-cov>=5", "scikit-learn<9", "transformers", "x-layers>=2"]
    text = LIBRARY.get(file, "") + text.format(listed=json.dumps(declared), lines="\n".join(declared))
    imports = "import einops, os, sklearn.svm, helpers, hypothesis, nobodys\n"
    inner = "def test_more():\n    from x_layers import Block\n    import flash_attn, maybe\n"
    project = init({**LIBRARY, file: text, "tests/test_a.py": imports + inner, "tests/helpers.py": ""})
    assert project.requirements == (".", "hypothesis", "pytest-cov>=5", "scikit-learn<9", "x-layers>=2")
    assert list(project.packages) == ["torch"]
    assert "`with`: nobodys\n" in Path("pyproject.toml").read_text()


def test_the_frameworks_that_it_requires_are_varied():
    table = '[tool.poetry.dependencies]\npython = "^3.10"\ntorch = "^2.4"\npeft = "~0.17"\n'
    table += 'deepspeed = { version = "*", optional = true }\n'
    table += '[tool.poetry.group.test.dependencies]\nflaky = "3.8.1"\n'
    project = init({**LIBRARY, "pyproject.toml": BUILT + table, "tests/test_a.py": TEST})
    assert {name: choice.kind for name, (choice,) in project.packages.items()} == {
        "torch": "project",
        "peft": "project",
    }
    assert project.requirements == (".", "flaky==3.8.1")


def test_poetrys_ranges_are_read_as_its_manual_gives_them():
    ranges = {
        "^1.2.3": ">=1.2.3,<2",
        "^0.2.3": ">=0.2.3,<0.3",
        "^0.0": ">=0.0,<0.1",
        "~1.2.3": ">=1.2.3,<1.3",
    }
    ranges |= {"~1": ">=1,<2", "1.2.*": "==1.2.*", ">= 1.2, < 1.5": ">=1.2,<1.5", "*": "", "^3 || ^1": ">=1"}
    assert [poetry_lines({"a": text}) for text in ranges] == [[f"a{span}"] for span in ranges.values()]
    by_python = [{"version": "^2", "python": ">=3.10"}, {"version": "1.24", "python": "<3.10"}]
    assert poetry_lines({"a": by_python}) == [
        'a>=2,<3; (python_version >= "3.10")',
        'a==1.24; (python_version < "3.10")',
    ]


@pytest.mark.parametrize(
    ("pyproject", "command", "requirements"),
    [
        (LIBRARY["pyproject.toml"], "python examples/own.py", (".",)),
        (
            '[project]\ndependencies = ["einops>=0.8"]',
            "PYTHONPATH=. python examples/own.py",
            ("einops>=0.8",),
        ),
    ],
)
def test_without_tests_it_runs_the_examples_that_import_it(pyproject, command, requirements):
    project = init({**LIBRARY, "pyproject.toml": pyproject, "examples/own.py": f"import my_lib\n{LOOP}"})
    assert [" ".join(request.options.command) for request in project.requests] == [command]
    assert project.requirements == requirements and list(project.packages) == ["torch"]


def test_it_says_when_nothing_of_the_project_would_run():
    assert list(init(LIBRARY).packages) == ["torch"]
    assert "The gate needs one" in Path("pyproject.toml").read_text()


@pytest.mark.parametrize(("more", "loops"), [("", 0), ("worlds = 2", 1), ("via = 'ddp'", 1)])
def test_beside_a_suite_shardgates_own_loops_must_be_asked_for(more, loops):
    declare(f"pytest = []\n{more}")
    with open_project() as project:
        assert len(project.requests) == loops


def test_the_gate_passes_after_init_and_blocks_once_the_library_breaks(monkeypatch):
    code = Path("my_lib/__init__.py")
    init({str(code): "def double(x):\n    return 2 * x\n", "tests/test_a.py": TEST})
    load_only_our_plugin(monkeypatch)
    # In this very environment, so that none is built.
    table = Path("pyproject.toml").read_text().partition("[tool.shardgate.packages]")[0]
    table = re.sub("pythons = .*", f"pythons = {json.dumps(sys.executable)}", table)
    Path("pyproject.toml").write_text(f'{table}[tool.shardgate.gate]\nrequire = "matrix"\n')
    assert main(["gate"]) == 0
    code.write_text("raise RuntimeError\n")
    assert main(["gate"]) == 1


def test_the_audits_local_job_has_what_every_environment_has(tmp_path, monkeypatch):
    shop = Shop(tmp_path / "shop", monkeypatch)
    shop.install(*(wheel(shop.wheels, name, "1.0") for name in ("pytest", "cloudpickle")))
    wheel(shop.wheels, "layers", "1.0")
    monkeypatch.setattr(prepare, "local_environment", lambda: environment_at(str(shop.python)))
    declare('pytest = []\nwith = ["layers"]')
    with open_project() as project:
        cell = Collector(project, 60, print)._cell(JobCell())
    assert {"layers", "unrelated"} <= cell.versions.keys()
