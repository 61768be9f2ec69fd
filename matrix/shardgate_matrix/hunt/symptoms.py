"""What kind of failure a result is, for telling one fault from another and a refusal from a fault."""

from __future__ import annotations

import re

from shardgate_compat.protocol import Result

_FRAME = re.compile(r'File "([^"]+)", line \d+,? in (\S+)(?:\n {4}(.*))?')
_SAYS_UNSUPPORTED = re.compile(
    r"unsupported|not (yet |currently )?(support|compatible|allowed|implemented)|incompatible|only supports?",
    re.IGNORECASE,
)
#: The calls in which a library reads its config, before anything is trained.
_SET_UP = ("initialize", "prepare", "__post_init__")

WRONG_VALUES = "wrong values"


def symptom(result: Result) -> str:
    """A crash is known by its exception and the function that raised it.

    All wrong values are one symptom, because one fault reads as a scale, a missing rank or noise as the
    case around it changes. Their smallest cases tell them apart.
    """
    if result.cause != "crash":
        return "hang" if result.cause == "hang" else WRONG_VALUES
    frames = _frames(result)
    place = f" in {frames[-1][1]}" if frames else ""
    return exception_of(result) + place


def exception_of(result: Result) -> str:
    """The class of the exception, or the signal, of a crash."""
    found = re.search(r"raised (\w+)|killed by (SIG\w+)", result.reason)
    return (found[1] or found[2]) if found else "exit"


def is_refusal(result: Result) -> bool:
    """Whether the library said during set-up, in a statement of its own, that it does not support this."""
    frames = _frames(result)
    return (
        result.cause == "crash"
        and bool(frames and _SAYS_UNSUPPORTED.search(result.reason))
        and frames[-1][2].startswith(("raise ", "assert "))
        and any(function in _SET_UP and "shardgate_compat" not in file for file, function, _ in frames)
    )


def _frames(result: Result) -> list[tuple[str, str, str]]:
    """The file, function and statement of each frame of the rank that failed first."""
    first = re.split(r"\nLast output of rank |\n\nrank \d+ ", result.stacks)[0]
    return _FRAME.findall(first)
