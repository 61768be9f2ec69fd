"""What stopped a run, as fields, so that nothing has to read it out of a sentence."""

from __future__ import annotations

import re
from dataclasses import dataclass

_FRAME = re.compile(r'File "([^"]+)", line (\d+),? in (\S+)(?:\n {4}(.*))?')
#: The calls in which a library reads its config, before anything is trained.
_SET_UP = ("initialize", "prepare", "__post_init__")


@dataclass(frozen=True)
class Crash:
    #: The exception's class, the signal's name, or "exit". Empty for a hang.
    exception: str
    #: Its first line.
    message: str
    #: The installed packages on the stack, by import name, the innermost first.
    libraries: tuple[str, ...] = ()
    #: The innermost frame: its function, and its ``file:line``.
    function: str = ""
    place: str = ""
    #: Whether a ``raise`` or ``assert`` statement did it while a library was reading its config.
    in_set_up: bool = False


def read_crash(exception: str, message: str, traceback: str) -> Crash:
    message = message.strip().partition("\n")[0]
    if not (frames := _FRAME.findall(traceback)):
        return Crash(exception, message)
    file, line, function, statement = frames[-1]
    libraries = (name for frame in reversed(frames) for name in re.findall(r"-packages/(\w+)", frame[0]))
    return Crash(
        exception,
        message,
        tuple(dict.fromkeys(libraries)),
        function,
        f"{file.rpartition('-packages/')[2]}:{line}",
        statement.startswith(("raise ", "assert "))
        and any(name in _SET_UP and "shardgate_compat" not in path for path, _, name, _ in frames),
    )
