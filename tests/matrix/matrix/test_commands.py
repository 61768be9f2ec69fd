"""``commands`` in the declaration, from init to the gate."""

import json
from pathlib import Path

import pytest

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cli import main
from shardgate_matrix.matrix.cell_list import list_cells
from shardgate_matrix.matrix.tasks import cell_of
from shardgate_matrix.project import open_project
from tests.matrix.matrix.helpers import SCRIPT, declare, matrix

pytestmark = pytest.mark.usefixtures("empty_folder")


def test_the_gate_takes_a_command_and_its_waiver_until_its_code_changes(stack, capsys):
    Path("train.py").write_text(f"import helper\n{SCRIPT}")
    Path("helper.py").touch()
    declare(f"""
        pythons = {json.dumps(str(stack.python))}
        commands = "python train.py --tags a,b"
        packages = {{transformers = "4.51.0", accelerate = "1.4.0"}}
        [tool.shardgate.gate]
        require = "matrix"
    """)
    assert matrix("run")[0] == 1
    capsys.readouterr()
    assert main(["gate", "--no-run"]) == 1
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    start = lines.index("[[tool.shardgate.gate.waivers]]")
    end = next(at for at, line in enumerate(lines) if line.startswith("expires"))
    with Path("pyproject.toml").open("a") as file:
        file.write("\n".join(lines[start : end + 1]).replace('reason = ""', 'reason = "Known."'))
    Path("other.py").write_text("unused = 1")
    assert main(["gate", "--no-run"]) == 0, capsys.readouterr()
    Path("helper.py").write_text("changed = 1")
    assert main(["gate", "--no-run"]) != 0
    assert "from before a change to helper.py" in " ".join(capsys.readouterr().out.split())
    assert stack.ran() == ["4.51.0"]


def test_listing_asks_no_resolver_about_an_environment_that_was_built_for_a_command(stack, monkeypatch):
    Path("train.py").write_text(SCRIPT)
    declare(f"""
        pythons = {json.dumps(str(stack.python))}
        commands = "python train.py"
        packages = {{transformers = "4.51.0", accelerate = "1.4.0"}}
    """)
    with open_project() as project:
        (spec,) = list_cells(project).cells
        cell_of(spec, project, print)
    monkeypatch.setattr("shardgate_matrix.cells.prepare.resolve", lambda *_: pytest.fail("It asked uv."))
    assert matrix("list")[0] == 0


def test_commands_and_configs_each_take_their_own_options():
    Path("train.py").touch()
    declare('commands = "train.py"\nvia = "ddp"\nonly = ["packing", "loss"]')
    with open_project() as project:
        found = [(each.options.command, each.subjects, each.checks) for each in project.requests]
    assert found == [((), ("ddp",), ("loss",)), (("python", "train.py"), (), ("loss", "packing"))]
    declare('commands = ["python gone.py", "cd x && python train.py"]')
    with pytest.raises(BadInput, match=r"(?s)toml:2: .*gone.py: there is no such.*&& means"), open_project():
        pass


def test_a_declared_command_may_run_unprotected():
    Path("train.py").touch()
    declare('commands = "train.py"\nunprotected = true')
    with open_project() as project:
        assert [request.options.unprotected for request in project.requests] == [True]


def test_init_proposes_the_scripts_that_train():
    trains = "from trl import SFTTrainer\ntrainer = SFTTrainer()\ntrainer.train()\n"
    files = {
        "sft.py": trains,
        "loop.py": "for x in data:\n    loss(x).backward()\n    optimizer.step()\n",
        "dpo.py": f"parser.add_argument('--model', required=True)\n{trains}",
        "grpo.py": f"parser.add_argument('--model', required=True)\n{trains}",
        "run.sh": "torchrun grpo.py --model m",
        "library.py": "def step(loss):\n    loss.backward()\n",
        "test_it.py": trains,
        "requirements.txt": "trl>=1.7\n",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    assert main(["init"]) == 0
    with open_project() as project:
        commands = [" ".join(request.options.command) for request in project.requests]
        assert commands == ["python loop.py", "bash run.sh", "torchrun --nproc-per-node 2 sft.py"]
        assert list(project.packages) == ["trl"]
    assert "arguments: torchrun --nproc-per-node 2 dpo.py" in Path("pyproject.toml").read_text()
