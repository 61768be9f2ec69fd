"""Runs a command line in this process if it is Python, so that nothing is imported twice."""

from __future__ import annotations

import os
import re
import runpy
import select
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from shardgate_compat.command import cluster
from shardgate_compat.command.order import Program

_PYTHON = re.compile(r"python[\d.]*")
#: The interpreter's options that change nothing that matters here.
_HARMLESS = ("-u", "-B", "-s", "-q")
#: Long enough for a job to import its libraries and be handed over. A daemon must not hold us for ever.
_BACKGROUND_SECONDS = 60


def parse_command(words: Sequence[str], directory: str) -> Program:
    """Takes ``NAME=value`` words off the front, as a shell does, and then Slurm's or MPI's launcher."""
    rest = list(words)
    variables: dict[str, str] = {}
    while rest[1:] and (rest[0] == "env" or re.match(r"[A-Za-z_]\w*=", rest[0])):
        name, equals, value = rest.pop(0).partition("=")
        variables |= {name: value} if equals else {}
    # Whoever sets a world size by hand runs the same command for each rank.
    size = variables.get("WORLD_SIZE", "")
    is_one_of_several = "RANK" in variables and size.isdigit() and int(size) > 1
    return cluster.unwrap(Program(tuple(rest), directory, variables, int(size) if is_one_of_several else 0))


def python_arguments(words: Sequence[str]) -> list[str] | None:
    """What follows ``python``, starting with a script or ``-m``. None for any other program."""
    first, *rest = words
    if _PYTHON.fullmatch(Path(first).name):
        while rest and rest[0] in _HARMLESS:
            rest.pop(0)
        return rest if rest and (rest[0] == "-m" or not rest[0].startswith("-")) else None
    if first.endswith(".py"):
        return [first, *rest]
    if (path := shutil.which(first)) is None:
        return None
    with Path(path).open("rb") as file:
        start = file.read(1000)
    # Where the interpreter's path is too long for a first line, a console script starts it through sh.
    is_python = start.startswith(b"#!") and re.search(rb"\A.*python|\A.*\n'''exec' .*python", start)
    return [path, *rest] if is_python else None


def run_program(words: Sequence[str]) -> None:
    """Raises if it fails."""
    if (arguments := python_arguments(words)) is None:
        first = sys.executable if _PYTHON.fullmatch(Path(words[0]).name) else words[0]
        _run_to_the_end([first, *words[1:]])
        return
    sys.orig_argv = [sys.executable, *arguments]
    extra = [
        str(Path(each).absolute()) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each
    ]
    try:
        if arguments[0] == "-m":
            sys.argv, sys.path[:0] = arguments[1:], [str(Path.cwd()), *extra]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            script = Path(arguments[0]).absolute()
            sys.argv, sys.path[:0] = arguments, [str(script.parent), *extra]
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise RuntimeError(f"it exited with {ending.code!r}") from ending


def _run_to_the_end(words: Sequence[str]) -> None:
    """Waits also for what it leaves in the background, as ``nohup torchrun ... &`` does."""
    reading, held = os.pipe()
    subprocess.run(words, check=True, stdin=subprocess.DEVNULL, pass_fds=[held])
    os.close(held)
    select.select([reading], [], [], _BACKGROUND_SECONDS)
