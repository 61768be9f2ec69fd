"""Tells a library's fault from a fluke, from our own failure, and from what this machine lacks."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

from shardgate_compat.protocol.crash import read_crash
from shardgate_compat.protocol.verdict import INTERNAL, Unchecked, Verdict
from shardgate_compat.ranks import RanksFailed

#: Errors that say what this machine lacks, not what a library got wrong.
_LACKS = re.compile(
    r"No module named|Ninja is required|Unable to JIT load|CUDA_HOME|not compiled with CUDA|no NVIDIA driver"
    r"|not implemented for '(Half|BFloat16)'|Unsupported (Half|BFloat16)"
    r"|This op had not been implemented on CPU"
    r"|needs a non-CPU accelerator|No space left on device|[Cc]annot allocate memory|out of memory"
)


def confirm(run: Callable[[int], Verdict]) -> Verdict:
    """The verdict of ``run(0)``. A fault is run again, as ``run(1)``, before it is reported."""

    def attempt(number: int) -> Verdict:
        try:
            return run(number)
        except Unchecked as unchecked:
            return unchecked.verdict
        except RanksFailed as failed:
            return blame(failed)

    verdict = attempt(0)
    if verdict.status == "fault" and attempt(1).status == "pass":
        return dataclasses.replace(
            verdict, reason=f"{verdict.reason} It is intermittent: a second run passed.", intermittent=True
        )
    return verdict


def blame(failed: RanksFailed) -> Verdict:
    """A library's crash or hang on valid input is a fault. Ours, or this machine's, leaves it unchecked."""
    worst, stacks = failed.worst, str(failed)
    summary = worst.summary[0].upper() + worst.summary[1:].rstrip(".")
    if worst.signal == "SIGKILL" or _LACKS.search(worst.message):
        return Verdict("unchecked", f"This machine lacks something. {summary}.", stacks=stacks)
    if worst.kind == "raised" and raised_by_us(worst.traceback):
        return Verdict(
            "unchecked", f"shardgate could not drive this release. {summary}.", INTERNAL, stacks=stacks
        )
    hung = worst.kind == "hung"
    crash = read_crash(
        "" if hung else worst.exception or worst.signal or "exit", worst.message, worst.traceback
    )
    return Verdict("fault", f"{summary}.", "hang" if hung else "crash", stacks=stacks, crash=crash)


def raised_by_us(traceback: str) -> bool:
    """Whether the innermost frame is in this package. The engine is a subject, and so is not "us"."""
    files = re.findall(r'File "([^"]+)"', traceback)
    return not files or Path(__file__).parents[1] in Path(files[-1]).parents
