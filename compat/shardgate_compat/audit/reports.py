"""Entries from pytest's own reports, with paths relative to the folder that it was started in."""

from __future__ import annotations

import re
from typing import Any

import pytest

from shardgate_compat.audit.record import ERROR, Entry
from shardgate_compat.audit.source import relative


class Paths:
    """A node id is relative to pytest's root, which differs from job to job. Ours are not."""

    def __init__(self, config: pytest.Config) -> None:
        self._root, self.folder = config.rootpath, str(config.invocation_params.dir)
        self._files: dict[str, str] = {}

    def file(self, path: object) -> str:
        """`path` is absolute, or relative to the root."""
        text = str(path)
        if text not in self._files:
            self._files[text] = relative(str(self._root / text), self.folder)
        return self._files[text]

    def test(self, nodeid: str) -> str:
        file, separator, rest = nodeid.partition("::")
        return self.file(file) + separator + rest


def skip_entry(report: Any, paths: Paths) -> Entry:
    file, line, reason = report.longrepr if isinstance(report.longrepr, tuple | list) else ("", 0, "")
    test = paths.test(report.nodeid)
    return Entry(
        test, "skipped", reason.removeprefix("Skipped: "), paths.file(file) if file else "", line or 0
    )


def collector_entry(report: pytest.CollectReport, paths: Paths) -> Entry:
    """Of a module or folder that was skipped, or that failed, before it gave any test."""
    if report.skipped:
        return skip_entry(report, paths)._replace(cause="module-skipped")
    test, text = paths.test(report.nodeid), report.longreprtext
    errors = re.findall(r"^E\s+(\S.*)", text, re.MULTILINE) or text.strip().splitlines()[:1] or [""]
    named = [error for error in errors if re.match(r"[\w.]+(Error|Exception)\b", error)]
    file = test.partition("::")[0]
    line = re.search(rf"{re.escape(file.rpartition('/')[2])}(?::|\", line )(\d+)", text)
    reason = f"it cannot be collected: {(named or errors)[-1]}"
    return Entry(test, "unknown", reason, file, int(line[1]) if line else 1, ERROR)
