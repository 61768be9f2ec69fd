"""Reading [tool.shardgate], and writing a first one."""

from pathlib import Path

import pytest

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cli import main
from shardgate_matrix.project import open_project
from shardgate_matrix.project.dependencies import declared_range
from shardgate_matrix.project.toml import parse_toml
from tests.matrix.matrix.helpers import declare
from tests.matrix.support import EXAMPLES

pytestmark = pytest.mark.usefixtures("empty_folder")


def read():
    with open_project() as project:
        return project


def errors():
    with pytest.raises(BadInput) as caught:
        read()
    return str(caught.value).split("\n")


def test_every_error_is_reported_at_once_with_its_line_and_key():
    Path("bad.json").write_text('{"zero_optimization": {"stage": 7}}')
    declare(
        """pythons = [3.10]
        worlds = [
            2,  # a comment with ] and "
            99,
        ]
        modles = ["llama"]
        via = []
        configs = ["missing.json", "bad.json"]
        cells = [{torch = "2.5"},
                 {as-of = "June", accelerate = "./nowhere"}]
        [tool.shardgate.packages]
        transformers = "project"
        torch = 2.3
        seed = 1
        [[tool.shardgate.exclude]]
        torhc = "<2"
        """
    )
    assert [line.split(" ")[:2] for line in errors()] == [
        *(
            [f"pyproject.toml:{line}:", f"tool.shardgate.{key}"]
            for line, key in [
                (2, "pythons.0"),
                (5, "worlds.1"),
                (7, "modles"),
                (8, "via"),
                (9, "configs"),
                (11, "cells.1.as-of"),
                (11, "cells.1.accelerate"),
                (13, "packages.transformers"),
                (14, "packages.torch"),
                (15, "packages.seed"),
                (17, "exclude.0.torhc"),
            ]
        ),
        ["bad.json:1:", "zero_optimization.stage"],
    ]


def test_lines_are_found_through_every_form_of_toml():
    text = '''a = """
[not.a.table]
x = \\""""
"b.c" . 'd' = 1979-05-27 07:32:00
[[e]]
[[e]]
[e.f]
g = [[1], {h = \'\'\'
]\'\'\'}, "#",
  2]
'''
    places = {key: place.line for key, place in parse_toml(text, "t").places.items()}
    assert places["b.c", "d"] == 4 and places["e", "0"] == 5
    assert places["e", "1", "f", "g", "1", "h"] == 8 and places["e", "1", "f", "g", "3"] == 10
    assert ("not",) not in places


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tool.shardgate]\nvia = [\n", "pyproject.toml:2: is not valid TOML"),
        ("[tool.shardgate]\nseed = 1\nseed = 2\n", "pyproject.toml:3: is not valid TOML"),
        ("a = " + "[" * 5000 + "]" * 5000, "nested more than 32"),
        ("tool = 1", "`shardgate init` writes one"),
        ("[tool.shardgate]\npackages = ['torch']", "must be a section"),
        ("[tool.shardgate]\ninputs = ['../x']", "inputs.0"),
    ],
    ids=range(6),
)
def test_a_broken_file_is_a_clear_error(text, words):
    Path("pyproject.toml").write_text(text)
    assert words in errors()[0]


def test_the_nearest_file_is_read_as_windows_saves_it(monkeypatch):
    Path("pyproject.toml").write_bytes(
        b"\xef\xbb\xbf[tool.shardgate]\r\nworlds = 3\r\ncells = {as-of = 2025-06-30}\r\n"
    )
    Path("src").mkdir()
    monkeypatch.chdir("src")
    project = read()
    assert project.requests[0].worlds == (3,) and project.cells[0].as_of == "2025-06-30"
    assert Path.cwd().name == "src"


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pyproject.toml", '[project]\ndependencies = ["Transformers[torch]>=4.50,<5"]\n'),
        ("pyproject.toml", '[project.optional-dependencies]\ntrain = ["transformers>=4.50,<5"]\n'),
        ("requirements.txt", "-r other.txt\ntransformers>=4.50,<5 \\\n  --hash=sha256:0  # why\n"),
        ("requirements.txt", "transformers>=4.50,<5\ntransformers>=9; python_version < '3.11'\n"),
        ("setup.cfg", "[options]\ninstall_requires =\n    six\n    transformers>=4.50,<5\n"),
        ("setup.py", "raise SystemExit\nsetup(install_requires=['transformers>=4.50,<5'])"),
    ],
)
def test_ranges_default_to_the_projects_own(file, text):
    Path(file).write_text(text)
    declare("", before=text if file == "pyproject.toml" else "")
    project = read()
    assert list(project.packages) == ["transformers"]
    assert declared_range(project.dependencies["transformers"], "3.11") == ">=4.50,<5"


def test_init_declares_what_it_finds_and_keeps_the_file_as_it_was(capsys):
    before = b'\xef\xbb\xbf# mine\r\n[project]\r\ndependencies = ["torch>=2.4"]'
    Path("pyproject.toml").write_bytes(before)
    for folder in ("conf", "env"):
        Path(folder).mkdir()
        Path(folder, "ds é.json").write_text((EXAMPLES / "ds_config.json").read_text())
    Path("env/pyvenv.cfg").touch()
    Path("broken.json").write_text('{"zero_optimization": {"stage": 7}}')
    Path("train.py").write_text("from transformers import (\n AutoModelForCausalLM,\n BertForMaskedLM)\n")
    assert main(["init", "--dry-run"]) == 0 and Path("pyproject.toml").read_bytes() == before
    assert "# Not a valid config: broken.json:1" in capsys.readouterr().out

    assert main(["init"]) == 0
    after = Path("pyproject.toml").read_bytes()
    assert after.startswith(before) and after.count(b"\n") == after.count(b"\r\n")
    project = read()
    assert [(str(r.options.config), r.models) for r in project.requests] == [
        ("conf/ds é.json", ("BertForMaskedLM",))
    ]
    assert {name: own[0].kind for name, own in project.packages.items()} == {
        "torch": "project",
        "transformers": "range",
    }
    assert main(["init"]) == 2 and Path("pyproject.toml").read_bytes() == after


def test_init_makes_the_file_and_never_breaks_one():
    assert main(["init"]) == 0 and list(read().packages) == ["torch"]
    Path("pyproject.toml").write_text("tool = {ruff = {}}\n")
    assert main(["init"]) == 2 and Path("pyproject.toml").read_text() == "tool = {ruff = {}}\n"


def test_init_takes_one_config_of_each_kind_and_none_that_cannot_pass(capsys):
    configs = {
        "a_fp8": "FSDP\nfsdp_config: {fsdp_version: 2}\nmixed_precision: fp8",
        "a_ulysses": "FSDP\nfsdp_config: {fsdp_version: 2}\nparallelism_config: {sp_size: 2}",
        "b_single": "'NO'",
        "c_zero1": "DEEPSPEED\ndeepspeed_config: {zero_stage: 1}",
        "examples/zero3": "DEEPSPEED\ndeepspeed_config: {zero_stage: 3}",
        "fsdp2": "FSDP\nfsdp_config: {fsdp_version: 2}",
        "lib/zero3": "DEEPSPEED\ndeepspeed_config: {zero_stage: 3}",
    }
    for name, text in configs.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(f"{name}.yaml").write_text(f"distributed_type: {text}")
    Path("setup.py").write_text(
        'def f(): return ["torch>=2.4"]\nimport deepspeed\nsetup(install_requires=f())'
    )
    assert main(["init"]) == 0
    project, said = read(), capsys.readouterr().out
    assert [str(r.options.config) for r in project.requests] == [
        "lib/zero3.yaml",
        "fsdp2.yaml",
        "c_zero1.yaml",
    ]
    assert "cannot be checked: a_fp8.yaml" in said and 'deepspeed = "*"  # you declare no range' in said
    assert declared_range(project.dependencies["torch"], "3.11") == ">=2.4"


def test_init_proposes_no_model_that_the_project_only_loads():
    Path("requirements.txt").write_text("torch>=2\ntransformers>=4")
    Path("score.py").write_text(
        "from transformers import CLIPModel\nCLIPModel.from_pretrained('openai/clip')"
    )
    assert main(["init"]) == 0
    assert list(read().packages) == ["torch"] and "clip" not in Path("pyproject.toml").read_text()
