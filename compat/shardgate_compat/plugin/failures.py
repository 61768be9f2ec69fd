"""Shows a rank's failure as pytest shows a test's own."""

import dataclasses
import re
import sys
from pathlib import Path
from typing import Any

import pytest

from shardgate_compat.ranks import Outcome, RanksFailed

# One entry of a traceback: its location, then the source lines under it.
_FRAME = re.compile(r'^  File "(?P<file>.*)", line (?P<line>\d+), in .*\n(?:    .*\n)*', re.MULTILINE)
_MACHINERY = ("_pytest", "hypothesis", "shardgate_compat/plugin")


def find_class(module: str, name: str) -> type | None:
    """A class that a rank named, if this process has already imported it."""
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) else None


def local_exception(failure: RanksFailed) -> BaseException:
    """An exception of the class that the rank raised, for `xfail(raises=...)` and hypothesis to go by."""
    worst = failure.worst
    kind = find_class(worst.exception_module, worst.exception)
    if worst.exception == "Failed" and kind is None:  # pytest.fail's class claims to be a builtin
        return pytest.fail.Exception(worst.message)
    if kind and issubclass(kind, Exception) and not issubclass(kind, pytest.exit.Exception):
        try:
            # Its constructor may take anything, so it is not called.
            error = kind.__new__(kind)
            error.args = (worst.message,)
            str(error)
        except Exception:
            return RuntimeError(worst.summary)
        return error
    return RuntimeError(worst.summary)


def representation(
    excinfo: pytest.ExceptionInfo[BaseException], failure: RanksFailed, test_file: Path
) -> Any:
    """The ranks' tracebacks in place of this process's, in a form that xdist and JUnit know how to carry."""
    # Each rank's output has its own section of the report.
    tidy = tuple(
        dataclasses.replace(outcome, output="", traceback=_without_machinery(outcome.traceback))
        for outcome in failure.outcomes
    )
    worst = tidy[failure.worst.rank]
    notes = getattr(excinfo.value, "__notes__", [])  # hypothesis's falsifying example
    text = "\n\n".join([str(RanksFailed(tidy, worst)), *notes])

    shown: Any = excinfo.getrepr(style="native")
    shown.reprtraceback.reprentries[0].lines = [text, "\n"]
    shown.reprcrash.message = worst.summary
    shown.reprcrash.path, shown.reprcrash.lineno = _location(worst, test_file)
    return shown


def _without_machinery(traceback: str) -> str:
    def keep(frame: re.Match[str]) -> str:
        return "" if any(f"/{folder}/" in frame["file"] for folder in _MACHINERY) else frame[0]

    kept = _FRAME.sub(keep, traceback)
    return kept if _FRAME.search(kept) else traceback


def _location(outcome: Outcome, test_file: Path) -> tuple[str, int]:
    frames = _FRAME.finditer(outcome.traceback)
    lines = [int(frame["line"]) for frame in frames if Path(frame["file"]) == test_file]
    return str(test_file), lines[-1] if lines else 1
