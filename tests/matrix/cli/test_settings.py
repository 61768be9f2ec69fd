"""What editors, shells and pre-commit get."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from shardgate_matrix.cli import main
from shardgate_matrix.project.toml import parse_toml
from tests.matrix.support import EXAMPLES

pytestmark = pytest.mark.usefixtures("empty_folder")

ROOT = EXAMPLES.parent


def verdicts(text, capsys):
    """Whether the schema takes the file, and whether shardgate does."""
    assert main(["schema"]) == 0
    schema = json.loads(capsys.readouterr().out)
    jsonschema.Draft7Validator.check_schema(schema)
    Path("pyproject.toml").write_text(text)
    return jsonschema.Draft7Validator(schema).is_valid(parse_toml(text, "").data), main(["validate"]) == 0


def test_the_schema_takes_every_key(capsys):
    assert verdicts((ROOT / "tests/released/every_key.toml").read_text(), capsys) == (True, True)


@pytest.mark.parametrize(
    "line",
    [
        "world = 2",
        "worlds = [2, 17]",
        'via = "trainers"',
        'seed = "1"',
        "bump.skip = ['tag']",
        "gate.same-commit = 'yes'",
        "gate.waivers = [{check = 'loss'}]",
        "audit.jobs = [{profile = 'cpu', pytests = 'x'}]",
    ],
)
def test_the_schema_refuses_what_shardgate_does(line, capsys):
    assert verdicts(f"[tool.shardgate]\n{line}", capsys) == (False, False)


def test_a_hook_reports_every_file(capsys):
    hook = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())[1]
    files = {"ds_config.json": '{"zero_optimization": {"stage": 4}}', "zero2.json": '{"fp16": {}, "amp": {}}'}
    for name, text in files.items():
        assert re.search(hook["files"], name)
        Path(name).write_text(text)
    command = hook["entry"].split()[1:]
    assert main([*command, *files]) == 2
    said = capsys.readouterr().err
    assert "ds_config.json:1: zero_optimization.stage is 4" in said and "warning: zero2.json:1: amp" in said
    assert main([*command, "zero2.json"]) == 0 and not re.search(hook["files"], "config.json")


@pytest.mark.parametrize(("typed", "offered"), [("bu", "bump"), ("bump apply --dr", "--dry-run")])
def test_bash_completes_commands_and_flags(typed, offered):
    asking = {"_SHARDGATE_COMPLETE": "complete_bash", "COMP_WORDS": f"shardgate {typed}"}
    variables = {**os.environ, **asking, "COMP_CWORD": str(len(typed.split()))}
    command = [sys.executable, "-m", "shardgate_matrix"]
    assert subprocess.check_output(command, env=variables, text=True).split() == [offered]
