"""Reads JUnit XML as a stream, so that the memory it takes is that of the tests' names."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from pathlib import Path
from xml.parsers import expat

from shardgate_compat.audit.record import ERROR, FAILED, XFAIL, Entry, Record, skips
from shardgate_compat.protocol import BadInput
from shardgate_compat.stamp import XML_COMMENT, Stamp, stamp_from
from shardgate_matrix.common.files import require_at_most

MAX_BYTES, MAX_DEPTH = 1 << 30, 64
#: Of a skip's text, which holds its place.
_MOST_TEXT = 2000
_INTERRUPTED = 2

_PASSED, _FAILED = Entry("", "runs"), Entry("", "runs", cause=FAILED)
_PLACE = re.compile(r"(.+?):(\d+): ")
_COLLECTOR_SKIP = re.compile(r"""\(['"](.+?)['"], (\d+), ['"](?:Skipped: )?(.*?)(?:['"]\))?$""", re.DOTALL)


def read_junit(path: Path) -> Record:
    """Each test is named CLASSNAME::NAME. The exit status is pytest's, as far as the file shows it."""
    reader = _Reader(path)
    try:
        with path.open("rb") as file:
            require_at_most(MAX_BYTES, path.stat().st_size, path)
            if not file.peek(1):
                raise BadInput(f"{path}: is empty. The run that should have written it did not finish.")
            reader.parser.ParseFile(file)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {str(error.strerror).lower()}.") from None
    except expat.ExpatError as error:
        problem = expat.ErrorString(error.code)
        raise BadInput(
            f"{path}:{error.lineno}: is cut short or is not XML: {problem}. Copy it again."
        ) from None
    except (LookupError, ValueError) as error:
        raise BadInput(f"{path}: cannot be read: {error}. Save it as UTF-8.") from None
    return Record(tuple(reader.cases), exit_status=reader.exit_status, stamp=reader.stamp)


class _Reader:
    def __init__(self, path: Path) -> None:
        self.cases: list[Entry] = []
        self.exit_status = 0
        self.stamp: Stamp | None = None
        self._path, self._depth = path, 0
        self._case: dict[str, str] | None = None
        self._entry, self._text, self._skips, self._has_failed = _PASSED, "", 0, False
        self.parser = expat.ParserCreate()
        self.parser.buffer_text = True
        self.parser.StartElementHandler, self.parser.EndElementHandler = self._start, self._end
        self.parser.StartDoctypeDeclHandler = self._refuse_doctype
        self.parser.CommentHandler = self._comment

    def _refuse(self, problem: str) -> BadInput:
        return BadInput(f"{self._path}:{self.parser.CurrentLineNumber}: {problem}")

    def _refuse_doctype(self, *_: object) -> None:
        raise self._refuse("has a DOCTYPE, which can declare entities. No test runner writes one.")

    def _comment(self, text: str) -> None:
        if found := re.fullmatch(r" pytest exit status (-?[0-9]{1,9}) ", text):
            self.exit_status = int(found[1]) or self.exit_status
        elif text.startswith(f" {XML_COMMENT}"):
            with contextlib.suppress(RecursionError, ValueError):  # Without it, the report is no evidence.
                self.stamp = stamp_from(json.loads(text.removeprefix(f" {XML_COMMENT}")))

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth == 1 and tag not in ("testsuites", "testsuite"):
            raise self._refuse("is no JUnit report. It starts with neither <testsuites> nor <testsuite>.")
        if self._depth > MAX_DEPTH:
            raise self._refuse(f"is nested more than {MAX_DEPTH} levels deep.")
        message = attributes.get("message", "")
        if tag == "error" and message == "internal error":
            raise self._refuse("is of a run in which pytest itself crashed. Run it again.")
        counts = (attributes.get(name, "") for name in ("failures", "errors") if tag.startswith("testsuite"))
        if tag in ("failure", "error") or any(count.strip("0 ") for count in counts):
            self.exit_status, self._has_failed = self.exit_status or 1, True
        if tag == "testcase":
            self._case, self._entry, self._skips, self._has_failed = attributes, _PASSED, 0, False
            if attributes.get("status", "").lower() in ("notrun", "skipped", "disabled"):
                self._entry = Entry("", "skipped", f"its status is {attributes['status']}")
        elif tag == "skipped" and not self._has_failed:
            self._entry, self._text, self._skips = _skipped(attributes), "", self._skips + 1
            self.parser.CharacterDataHandler = self._gather
        elif tag == "error" and message == "collection failure":
            self._entry = Entry("", "unknown", "it could not be collected", cause=ERROR)
        elif tag == "error" and message.startswith("failed on setup"):
            self._entry = Entry("", "unknown", "it failed in its set-up", cause=FAILED)
        elif tag == "error" and message.startswith("failed on teardown"):
            self._entry = self._entry._replace(cause=FAILED)
        elif tag in ("failure", "error"):
            self._entry = _FAILED

    def _gather(self, text: str) -> None:
        if len(self._text) < _MOST_TEXT:
            self._text += text[:_MOST_TEXT]

    def _end(self, tag: str) -> None:
        self._depth -= 1
        if tag == "skipped" and self.parser.CharacterDataHandler:
            self.parser.CharacterDataHandler = None
            entry = _placed(self._entry, self._text.strip())
            self._entry = entry._replace(reason=sys.intern(skips(entry.reason, self._skips)))
        elif tag == "testcase" and self._case is not None:
            # pytest leaves a case with no name for the test that it was in when it was interrupted.
            if name := self._case.get("name"):
                self.cases.append(self._entry._replace(test=f"{self._case.get('classname', '')}::{name}"))
            else:
                self.exit_status = _INTERRUPTED
            self._case = None


def _skipped(attributes: dict[str, str]) -> Entry:
    message = attributes.get("message", "")
    if message == "xfail-marked test passes unexpectedly":
        return _PASSED
    if attributes.get("type") != "pytest.xfail":
        return Entry("", "skipped", message)
    if message.startswith("[NOTRUN]"):
        return Entry("", "skipped", message.removeprefix("[NOTRUN]").strip(), cause=XFAIL)
    return Entry("", "runs", message, cause=XFAIL)


def _placed(entry: Entry, text: str) -> Entry:
    if entry.state != "skipped":
        return entry
    if entry.reason == "collection skipped":
        found = _COLLECTOR_SKIP.match(text)
        file, line, reason = found.groups() if found else ("", "0", text)
        return Entry("", "skipped", reason, file, int(line[:9]), "module-skipped")
    if found := _PLACE.match(text):
        return entry._replace(file=found[1], line=int(found[2][:9]))
    return entry._replace(reason=entry.reason or text)
