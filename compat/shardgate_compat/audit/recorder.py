"""Writes the record of a real run, for ``pytest --audit-record``."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Generator, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import pytest

from shardgate_compat.audit.prediction import function_of
from shardgate_compat.audit.record import FAILED, SUFFIX, WATCHED, XFAIL, Entry, Record, encode
from shardgate_compat.audit.reports import Paths, collector_entry, skip_entry
from shardgate_compat.audit.source import definition, early_exit, unwrapped
from shardgate_compat.audit.walk import hollow_reason

__all__ = ["Recorder"]

#: Events after which a test's body is taken to run in another process or thread.
_PATIENCE = 50_000
_ENDING = pytest.StashKey[list[Any]]()


class Recorder:
    """A pytest plugin. Under xdist the workers watch the tests, and the controller writes."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._paths = config, Paths(config)
        self._entries: dict[str, Entry] = {}
        self._file: Path = config.invocation_params.dir / config.getoption("audit_record")
        self._writes = not hasattr(config, "workerinput") and not config.getoption("collectonly")
        if self._writes:
            if self._file.suffix != SUFFIX:
                self._file /= f"{os.urandom(6).hex()}{SUFFIX}"
            try:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._draft.touch()
                self._draft.unlink()
            except OSError as error:
                raise pytest.UsageError(
                    f"--audit-record: {self._file} cannot be written: {error.strerror}."
                ) from None
            self._commit = self._git("rev-parse", "--verify", "HEAD")
            self._dirty = bool(self._git("--no-optional-locks", "status", "-suno"))

    @property
    def _draft(self) -> Path:
        return self._file.with_name(f".{self._file.name}.{os.getpid()}.tmp")

    def _git(self, *arguments: str) -> str:
        try:
            command = ["git", "-C", self._paths.folder, *arguments]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        except OSError:
            return ""
        return "" if done.returncode else os.fsdecode(done.stdout).strip()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._add(collector_entry(report, self._paths))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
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
        if not chain or sys.getprofile() or not (node := definition(chain[-1].__code__)):
            yield
            return
        frames = _catch(chain[-1].__code__)
        yield
        if not frames:
            sys.setprofile(None)
        elif guard := early_exit(node, frames.pop().f_lineno):
            file = self._paths.file(chain[-1].__code__.co_filename)
            item.stash[_ENDING] = ["hollow", hollow_reason(guard), file, guard.lineno, ""]
        else:
            item.stash[_ENDING] = ["runs", "", "", 0, WATCHED]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        # xdist sends a report's attributes along.
        (yield).get_result().shardgate_ending = item.stash.get(_ENDING, [])

    def pytest_runtest_logreport(self, report: Any) -> None:
        test = self._paths.test(report.nodeid)
        if report.when == "teardown" or (report.when == "setup" and report.passed):
            return
        # A subtest, or an attempt that is repeated. The report that counts follows.
        if hasattr(report, "context") or report.outcome == "rerun":
            return
        if report.skipped and hasattr(report, "wasxfail"):
            reason = report.wasxfail.removeprefix("reason: ").removeprefix("[NOTRUN]").strip()
            self._add(Entry(test, "runs" if report.when == "call" else "skipped", reason, cause=XFAIL))
        elif report.skipped:
            self._add(skip_entry(report, self._paths))
        elif report.passed:
            self._add(Entry(test, *(getattr(report, "shardgate_ending", None) or ["runs"])))
        elif report.when == "setup":
            self._add(Entry(test, "unknown", "it failed in its set-up"))
        else:
            self._add(Entry(test, "runs", cause=FAILED))

    def _add(self, entry: Entry) -> None:
        """A test that is run again has run, whatever it does the next time."""
        if self._entries.get(entry.test, entry).state != "runs" or entry.test not in self._entries:
            self._entries[entry.test] = entry

    def pytest_sessionfinish(self) -> None:
        if self._writes:
            job, code = self._config.getoption("audit_job") or "", self._config.getoption("audit_code") or ""
            record = Record(tuple(self._entries.values()), job, self._commit, self._dirty, code)
            self._draft.write_text(encode(record), encoding="utf-8")
            self._draft.replace(self._file)


def _catch(code: CodeType) -> list[FrameType]:
    """Gains the frame of the next call of `code`, which knows its last line when the call is over.

    The profiler is off from then on, so the test runs at full speed, and coverage tools are left alone.
    """
    frames: list[FrameType] = []
    left = _PATIENCE

    def watch(frame: FrameType, _event: str, _value: object) -> None:
        nonlocal left
        left -= 1
        if frame.f_code is code:
            frames.append(frame)
        if frames or left < 0:
            sys.setprofile(None)

    sys.setprofile(watch)
    return frames
