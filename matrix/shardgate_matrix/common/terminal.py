"""Everything that reaches the terminal goes through here, so that users' text stays text."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, TextIO

from shardgate_compat.protocol import BadInput

__all__ = ["Line", "Style", "emit", "progress_line", "safe", "say", "show", "width_of"]

Style = Literal["", "heading", "quiet", "pass", "fault", "unchecked"]
#: Pieces of text, each with its style.
Line = list[tuple[str, Style]]

_COLOURS = {"heading": "1", "quiet": "2", "pass": "32", "fault": "1;31", "unchecked": "33"}


def safe(text: str) -> str:
    """`text` on one line, with whatever a terminal would obey or hide written as an escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def width_of(stream: TextIO) -> int:
    """The columns to fill: a log gets 100, and a wide terminal no more than can be read."""
    return max(40, min(shutil.get_terminal_size().columns, 120)) if stream.isatty() else 100


def show(lines: Iterable[Line], stream: TextIO) -> None:
    """Print lines, in colour only on a terminal."""
    colour = _is_capable(stream) and not os.environ.get("NO_COLOR")

    def paint(text: str, style: Style) -> str:
        return f"\x1b[{_COLOURS[style]}m{safe(text)}\x1b[0m" if colour and style else safe(text)

    emit("".join("".join(paint(*piece) for piece in line).rstrip() + "\n" for line in lines), stream)


def emit(text: str, stream: TextIO) -> None:
    """Print text that is already safe. Only results that are lost on their way to a file are an error."""
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        # Otherwise the flush when Python exits fails too, and changes the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise BadInput(f"The output cannot be written: {error.strerror}.") from None


def say(message: str) -> None:
    """Print a message of one or more lines on stderr."""
    show(([(line, "")] for line in message.split("\n")), sys.stderr)


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """A function that shows what is being done: one live line on a terminal, and a line a step in a log."""
    if not _is_capable(sys.stderr):
        yield say
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn("line"), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as live:
        task = live.add_task("Starting", total=None)
        yield lambda doing: live.update(task, description=safe(doing))


def _is_capable(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"
