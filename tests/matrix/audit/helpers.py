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
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", *arguments]
    return subprocess.run(command, env=environment | variables, capture_output=True).returncode
