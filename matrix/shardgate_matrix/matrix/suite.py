"""Runs the project's own pytest suite in a cell."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from shardgate_compat.plugin import READS_VARIABLE
from shardgate_compat.protocol import Reads, Result, from_data
from shardgate_compat.protocol.wording import counted, listed, shortened
from shardgate_matrix.cells import Cell, run_python
from shardgate_matrix.matrix.spec import device_of
from shardgate_matrix.matrix.tasks import PYTEST

_TESTS_FAILED, _INTERRUPTED, _NONE_COLLECTED = 1, 2, 5


def suite_not_run(reason: str, profile: str) -> Result:
    return Result(PYTEST, "", "", 0, "unchecked", reason, device=device_of(profile))


def plugin_options(cell: Cell) -> list[str]:
    """Only a cell that holds shardgate finds the plugin by itself."""
    return [] if "shardgate" in cell.versions else ["-p", "shardgate_compat.plugin.hooks"]


def run_pytest(
    cell: Cell, arguments: Sequence[str], deadline: float, profile: str, extra: Mapping[str, str]
) -> tuple[int | None, str]:
    """Its exit status (None if it was stopped) and last output. `extra` is more environment variables."""
    variables = {**({"CUDA_VISIBLE_DEVICES": ""} if profile == "cpu" else {}), **extra}
    # Environments run side by side, and must not share pytest's memory of what failed last.
    with tempfile.TemporaryDirectory(prefix="shardgate-") as cache:
        command = ["-m", "pytest", *plugin_options(cell), *arguments, "-o", f"cache_dir={cache}"]
        return run_python(cell, command, deadline=deadline, variables=variables)


def no_verdict(status: int | None, log: str, deadline: float) -> str:
    if status is None:
        return f"pytest was stopped after {deadline:g} seconds. pytest-deadline sets the limit."
    return f"pytest exited with status {status} and no verdict. Its last output: {_last(log)}"


def run_suite(
    cell: Cell, arguments: Sequence[str], deadline: float, profile: str
) -> tuple[Result, Reads | None]:
    """Its result, and what it read if that is known."""
    if "pytest" not in cell.versions:
        return suite_not_run("pytest is not installed in this environment.", profile), None
    try:
        with tempfile.TemporaryDirectory(prefix="shardgate-") as folder:
            report, reads_file = Path(folder, "junit.xml"), Path(folder, "reads.json")
            # Not an option, which pytest would refuse where the project has turned the plugin off.
            extra = {READS_VARIABLE: str(reads_file)}
            status, log = run_pytest(cell, [*arguments, f"--junitxml={report}"], deadline, profile, extra)
            return _result(report, status, log, deadline, profile), _reads_in(reads_file)
    except OSError as error:
        return suite_not_run(f"pytest could not use its temporary folder ({error}).", profile), None


def _reads_in(file: Path) -> Reads | None:
    try:
        return from_data(Reads, json.loads(file.read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def _result(report: Path, status: int | None, log: str, deadline: float, profile: str) -> Result:
    """It passes only if pytest both exits with 0 and reports a test that ran."""
    failed, passed, skipped = _outcomes(report)
    blank = replace(suite_not_run("", profile), stacks=log)
    if failed and status in (0, _TESTS_FAILED, _INTERRUPTED):
        names = listed([*map(shortened, failed[:3]), *([f"{len(failed) - 3} more"] if failed[3:] else [])])
        reason = f"{counted(len(failed), 'test')} failed: {names}."
    elif status == _TESTS_FAILED and passed + skipped:
        reason = f"pytest exited with status 1, though no test failed. Its last output: {_last(log)}"
    elif status and "while loading conftest" in log:
        reason = f"The tests cannot start, because a conftest.py raises. Its last output: {_last(log)}"
    elif status == 0 and passed:
        return replace(blank, status="pass", stacks="", engagement=f"{passed} passed, {skipped} skipped")
    elif status == _NONE_COLLECTED or (status == 0 and skipped):
        return replace(blank, reason=f"No test ran: {skipped} collected, {skipped} skipped.")
    else:
        return replace(blank, reason=no_verdict(status, log, deadline))
    return replace(blank, status="fault", cause="tests", reason=reason)


def _last(log: str) -> str:
    return shortened(" ".join(line.strip() for line in log.splitlines()[-3:]), 400)


def _outcomes(report: Path) -> tuple[list[str], int, int]:
    """The tests that failed, and how many passed and skipped. Nothing if pytest wrote no report."""
    try:
        suite = next(ElementTree.parse(report).iter("testsuite"))
    except (FileNotFoundError, ElementTree.ParseError):
        return [], 0, 0
    failed = (case for case in suite.iter("testcase") if {child.tag for child in case} & {"failure", "error"})
    names = (".".join(filter(None, [case.get("classname"), case.get("name")])) for case in failed)
    # Only the totals count a subtest that passed beside one that skipped.
    total, skipped = int(suite.attrib["tests"]), int(suite.attrib["skipped"])
    return list(dict.fromkeys(names)), total - skipped, skipped
