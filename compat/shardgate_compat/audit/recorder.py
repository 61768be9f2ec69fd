"""Writes the record of a real run, for ``pytest --audit-record``."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from shardgate_compat.audit.prediction import function_of
from shardgate_compat.audit.reach import Reach
from shardgate_compat.audit.record import CHECKED, FAILED, SUFFIX, TRACED, XFAIL, Entry, Record, encode, skips
from shardgate_compat.audit.reports import Paths, collector_entry, skip_entry
from shardgate_compat.audit.source import asserts_beside_subtests, definition, unwrapped
from shardgate_compat.audit.watcher import Watcher
from shardgate_compat.stamp import Stamp

_ENDING, _ASSERTS = pytest.StashKey[list[Any]](), pytest.StashKey[bool]()


class RunRecorder:
    """A pytest plugin. Under xdist the workers watch the tests, and the controller writes."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._paths = config, Paths(config)
        self._entries: dict[str, Entry] = {}
        self._failed: set[str] = set()
        self._reach = Reach(self._paths.folder, ())
        #: For each subtest of a test that is under way, its skip or None.
        self._subtests: dict[str, list[Entry | None]] = {}
        self._file: Path = config.invocation_params.dir / config.getoption("audit_record")
        self._writes = not hasattr(config, "workerinput") and not config.getoption("collectonly")
        if self._writes:
            if self._file.suffix != SUFFIX:
                self._file /= f"{os.urandom(6).hex()}{SUFFIX}"
            try:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._draft.touch()
                self._draft.unlink()
                # If this run dies, an earlier run's record must not speak for it.
                self._file.unlink(missing_ok=True)
            except OSError as error:
                raise pytest.UsageError(
                    f"--audit-record: {self._file} cannot be written: {error.strerror}."
                ) from None

    @property
    def _draft(self) -> Path:
        return self._file.with_name(f".{self._file.name}.{os.getpid()}.tmp")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._add(collector_entry(report, self._paths))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._reach = Reach(self._paths.folder, {str(item.path) for item in session.items})
        self._expect([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._expect(ids)

    def _expect(self, nodeids: Sequence[str]) -> None:
        for test in map(self._paths.test, nodeids):
            self._entries.setdefault(test, Entry(test, "unknown", "the run ended before it did"))

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        chain = unwrapped(function_of(item))
        item.stash[_ENDING] = []
        node = definition(chain[-1].__code__) if chain else None
        item.stash[_ASSERTS] = bool(node and asserts_beside_subtests(node))
        if not node:
            yield
            return
        with Watcher(chain, self._reach) as watcher:
            yield
        item.stash[_ENDING] = self._ending(watcher)

    def _ending(self, watcher: Watcher) -> list[Any]:
        """An entry without its name. Empty if no more was seen than that the test passed."""
        verdict = watcher.trace.verdict()
        if watcher.trace.is_checked:
            return ["runs", "", "", 0, CHECKED]
        if watcher.is_blind:
            return []
        if verdict:
            return list(verdict._replace(file=self._paths.file(verdict.file))[1:])
        return ["runs", "", "", 0, TRACED] if watcher.trace.is_in_body else []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        # xdist sends a report's attributes along.
        report = (yield).get_result()
        report.shardgate_ending = item.stash.get(_ENDING, [])
        report.shardgate_asserts = item.stash.get(_ASSERTS, False)

    def pytest_runtest_logreport(self, report: Any) -> None:
        test = self._paths.test(report.nodeid)
        if report.failed and not hasattr(report, "wasxfail"):
            self._failed.add(test)
        if (
            report.when == "teardown"
            or report.outcome == "rerun"
            or (report.when == "setup" and report.passed)
        ):
            return
        entry = self._entry(test, report)
        if hasattr(report, "context"):  # A subtest. The test's own report follows.
            skip = entry._replace(state="skipped", cause="") if report.skipped else None
            self._subtests.setdefault(test, []).append(skip)
            return
        subtests = self._subtests.pop(test, [])
        if (
            report.passed
            and None not in subtests
            and (skipped := list(filter(None, subtests)))
            and not getattr(report, "shardgate_asserts", False)
        ):
            entry = skipped[-1]._replace(reason=skips(skipped[-1].reason, len(skipped)))
        self._add(entry)

    def _entry(self, test: str, report: Any) -> Entry:
        if report.skipped and hasattr(report, "wasxfail"):
            reason = report.wasxfail.removeprefix("reason: ").removeprefix("[NOTRUN]").strip()
            return Entry(test, "runs" if report.when == "call" else "skipped", reason, cause=XFAIL)
        if report.skipped:
            return skip_entry(report, self._paths)
        if report.passed:
            return Entry(test, *(getattr(report, "shardgate_ending", None) or ["runs"]))
        return (
            Entry(test, "unknown", "it failed in its set-up")
            if report.when == "setup"
            else Entry(test, "runs")
        )

    def _add(self, entry: Entry) -> None:
        """A test that is run again has run, whatever it does the next time."""
        if (held := self._entries.get(entry.test)) is None or held.state != "runs":
            self._entries[entry.test] = entry

    def write(self, exit_status: int, stamp: Stamp | None) -> None:
        if self._writes:
            job, code = self._config.getoption("audit_job") or "", self._config.getoption("audit_code") or ""
            entries = (
                e._replace(cause=FAILED) if e.test in self._failed else e for e in self._entries.values()
            )
            record = Record(tuple(entries), job=job, code=code, exit_status=exit_status)
            if stamp:
                record = replace(record, commit=stamp.commit, dirty=stamp.dirty, stamp=stamp)
            self._draft.write_text(encode(record), encoding="utf-8")
            self._draft.replace(self._file)
