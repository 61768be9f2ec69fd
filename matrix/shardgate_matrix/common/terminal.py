"""All that reaches the terminal goes through here, so that users' text stays text and holds no secret."""

from __future__ import annotations

import io
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console
from rich.text import Text
from rich.theme import Theme

from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.secrets import masked

#: "heading", "quiet", a status, "warning", or any style of rich's.
Style = str
#: Pieces of text, each with its style. They are never read as markup.
Line = list[tuple[str, Style]]

THEME = Theme(
    {
        "heading": "bold",
        "quiet": "dim",
        "pass": "green",
        "fault": "bold red",
        "unchecked": "yellow",
        "warning": "yellow",
        "accepted": "blue",
    }
)


def safe(text: str) -> str:
    """`text` on one line and without secrets, with whatever a terminal would obey or hide as an escape.

    Markdown, pages and JUnit take their text from here too.
    """
    text = masked(text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def safe_lines(text: str) -> str:
    """As `safe`, but with its line breaks."""
    return "\n".join(map(safe, masked(text).split("\n")))


def text_of(line: Line) -> Text:
    return Text.assemble(*((safe(text), style) for text, style in line))


def width_of(stream: TextIO) -> int:
    """The columns to fill: a log gets 100, and a wide terminal no more than can be read."""
    return max(40, min(shutil.get_terminal_size().columns, 120)) if stream.isatty() else 100


def show(lines: Iterable[Line], stream: TextIO) -> None:
    """Print lines, in colour only on a terminal."""
    colour = _is_capable(stream) and not os.environ.get("NO_COLOR")
    console = Console(
        file=io.StringIO(), theme=THEME, color_system="standard" if colour else None, force_terminal=colour
    )
    texts = list(map(text_of, lines))
    for text in texts:
        text.rstrip()
    with console.capture() as captured:
        console.print(*texts, sep="\n", end="\n" if texts else "", soft_wrap=True)
    emit(captured.get(), stream)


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
    show(([(line, "")] for line in masked(message).split("\n")), sys.stderr)


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """A function that shows what is being done: one live line on a terminal, and a line a step in a log."""
    if not _is_capable(sys.stderr):
        yield say
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn("line"), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as live:
        task = live.add_task("Starting", total=None)
        yield lambda doing: live.update(task, description=safe(doing))


def _is_capable(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"
