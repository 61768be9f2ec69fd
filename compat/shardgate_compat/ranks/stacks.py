"""Turns a faulthandler dump into what people are used to reading: a traceback with source lines."""

import itertools
import re
import traceback
from pathlib import Path

_THREAD = re.compile(r"^(?:Current thread|Thread|Stack) .*\(most recent call first\):$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\x[89a-f][0-9a-f]|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")
_RANK_FILE = str(Path(__file__).with_name("rank.py"))


def as_traceback(dump: str) -> str:
    """The main thread first, without the frames of the server from which the rank was forked."""
    threads: list[str] = []
    for block in reversed(_THREAD.split(dump)[1:]):  # faulthandler lists the main thread last
        frames = [
            traceback.FrameSummary(_unescape(file), int(line), _unescape(name))
            for file, line, name in _FRAME.findall(block)
        ]
        own = list(
            itertools.takewhile(lambda frame: (frame.filename, frame.name) != (_RANK_FILE, "_run"), frames)
        )
        if shown := own or frames[:1]:
            title = "Another thread" if threads else "Stack"
            threads.append(f"{title} (most recent call last):\n{''.join(traceback.format_list(shown[::-1]))}")
    return "".join(threads)


def _unescape(text: str) -> str:
    """faulthandler writes only ASCII."""
    return _ESCAPE.sub(lambda match: chr(int(match[0][2:], 16)), text)
