"""Runs the project's own pytest suite in a cell."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from shardgate_compat.protocol import Result
from shardgate_matrix.cells import Cell, run_python
from shardgate_matrix.common.wording import counted, listed, shortened
from shardgate_matrix.matrix.tasks import PYTEST

__all__ = ["plugin_options", "run_suite", "suite_not_run"]

_TESTS_FAILED, _INTERRUPTED, _NONE_COLLECTED = 1, 2, 5


def suite_not_run(reason: str, profile: str) -> Result:
    return Result(PYTEST, "", "", 0, "unchecked", reason, device="cpu" if profile == "cpu" else "cuda")


def plugin_options(cell: Cell) -> list[str]:
    """Only a cell that holds shardgate finds the plugin by itself."""
    return [] if "shardgate" in cell.versions else ["-p", "shardgate_compat.plugin.hooks"]


def run_suite(
    cell: Cell,
    arguments: Sequence[str],
    deadline: float,
    profile: str,
    extra: Mapping[str, str] | None = None,
) -> Result:
    """It passes only if pytest both exits with 0 and reports a test that ran. `extra` is more variables."""
    if "pytest" not in cell.versions:
        return suite_not_run("pytest is not installed in this environment.", profile)
    plugin = plugin_options(cell)
    variables = {**({"CUDA_VISIBLE_DEVICES": ""} if profile == "cpu" else {}), **(extra or {})}
    try:
        with tempfile.TemporaryDirectory(prefix="shardgate-") as folder:
            report = Path(folder, "junit.xml")
            # Cells run side by side, and must not share pytest's memory of what failed last.
            own = [f"--junitxml={report}", "-o", f"cache_dir={folder}/cache"]
            status, log = run_python(
                cell, ["-m", "pytest", *plugin, *arguments, *own], deadline=deadline, variables=variables
            )
            cases = _cases(report)
    except OSError as error:
        return suite_not_run(f"pytest could not use its temporary folder ({error}).", profile)
    blank = replace(suite_not_run("", profile), stacks=log)
    failed = [name for name, outcome in cases if outcome == "failed"]
    passed, skipped = (sum(outcome == wanted for _, outcome in cases) for wanted in ("passed", "skipped"))
    if failed and status in (0, _TESTS_FAILED, _INTERRUPTED):
        names = listed([*map(shortened, failed[:3]), *([f"{len(failed) - 3} more"] if failed[3:] else [])])
        return replace(
            blank, status="fault", cause="tests", reason=f"{counted(len(failed), 'test')} failed: {names}."
        )
    if status == 0 and passed:
        return replace(blank, status="pass", stacks="", engagement=f"{passed} passed, {skipped} skipped")
    if status is None:
        reason = f"pytest was stopped after {deadline:g} seconds. pytest-deadline sets the limit."
    elif status == _NONE_COLLECTED or (status == 0 and cases):
        reason = f"No test ran: {len(cases)} collected, {skipped} skipped."
    else:
        last = shortened(log.rpartition("\n")[2].strip(), 300)
        reason = f"pytest exited with status {status} and no verdict. Its last output: {last}"
    return replace(blank, reason=reason)


def _cases(report: Path) -> list[tuple[str, str]]:
    """The name and outcome of each test. Nothing if pytest did not get as far as its report."""
    try:
        cases = ElementTree.parse(report).iter("testcase")
    except (FileNotFoundError, ElementTree.ParseError):
        return []
    found = []
    for case in cases:
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        found.append((".".join(filter(None, [case.get("classname"), case.get("name")])), outcome))
    return found
