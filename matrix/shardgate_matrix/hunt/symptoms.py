"""What kind of failure a result is, for telling one fault from another and a refusal from a fault."""

from __future__ import annotations

import re

from shardgate_compat.protocol import Result

#: In a library's own message.
_SAYS_UNSUPPORTED = re.compile(
    r"unsupported|not (yet |currently )?(support|compatible|allowed|implemented)|incompatible|only supports?",
    re.IGNORECASE,
)

WRONG_VALUES = "wrong values"


def symptom(result: Result) -> str:
    """A crash is known by its exception and the function that raised it.

    All wrong values are one symptom, because one fault reads as a scale, a missing rank or noise as the
    case around it changes. Their smallest cases tell them apart.
    """
    if result.cause != "crash":
        return "hang" if result.cause == "hang" else WRONG_VALUES
    crash = result.crash
    return f"{crash.exception} in {crash.function}" if crash else "exit"


def is_refusal(result: Result) -> bool:
    """Whether the library said during set-up, in a statement of its own, that it does not support this."""
    crash = result.crash
    return bool(
        result.cause == "crash" and crash and crash.in_set_up and _SAYS_UNSUPPORTED.search(crash.message)
    )
