"""Small real suites, and the audit of one as JSON."""

import contextlib
import io
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from shardgate_matrix.cli import main


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")


def load_only_our_plugin(monkeypatch):
    """Loading every installed plugin would take most of a small suite's time."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    write({"pytest.ini": "[pytest]\naddopts = -p shardgate"})


def audit(*arguments):
    """What --json gives, with the exit status and the text beside it."""
    data, text = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(data), contextlib.redirect_stderr(text):
        status = main(["audit", "--no-advise", *arguments, "--json", "-"])
    return {**json.loads(data.getvalue() or "{}"), "exit": status, "text": " ".join(text.getvalue().split())}


def kinds(report):
    return {each["test"]: each["kind"] for each in report["findings"]}


def states(report):
    return {row["test"]: [answer["state"] for answer in row["answers"]] for row in report["rows"]}


def run_pytest(*arguments, **variables):
    outer = {name for name in os.environ if name.startswith("PYTEST_")} - {"PYTEST_DISABLE_PLUGIN_AUTOLOAD"}
    environment = {name: value for name, value in os.environ.items() if name not in outer}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", *arguments]
    return subprocess.run(command, env=environment | variables, capture_output=True).returncode
