"""Runs a command line in this process if it is Python, so that nothing is imported twice."""

from __future__ import annotations

import os
import re
import runpy
import select
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from pathlib import Path

from shardgate_compat.command import cluster
from shardgate_compat.command.spec import Program
from shardgate_compat.protocol.prefixes import read_prefixes

_PYTHON = re.compile(r"python[\d.]*")
#: The interpreter's options that change nothing that matters here.
_HARMLESS = ("-u", "-B", "-s", "-q")
#: Long enough for a job to import its libraries and be handed over. A daemon must not hold us for ever.
_BACKGROUND_SECONDS = 60


def parse_command(words: Sequence[str], directory: str) -> Program:
    """Takes variables and ``uv run`` off the front, and then Slurm's or MPI's launcher."""
    typed = read_prefixes(words)
    variables = typed.variables
    # Whoever sets a world size by hand runs the same command for each rank.
    size = variables.get("WORLD_SIZE", "")
    is_one_of_several = "RANK" in variables and size.isdigit() and int(size) > 1
    ranks = int(size) if is_one_of_several else 0
    return cluster.unwrap(
        Program(tuple(typed.words), os.path.normpath(Path(directory, typed.directory)), variables, ranks)
    )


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


def started_packages(words: Sequence[str]) -> set[str]:
    """The installed package whose module, console script or file the command runs, if there is one."""
    first, *rest = python_arguments(words) or words
    if first == "-m":
        return {module.partition(".")[0] for module in rest[:1]}
    scripts = entry_points(group="console_scripts", name=Path(first).name)
    return {script.module.partition(".")[0] for script in scripts} | set(
        re.findall(r"-packages/(\w+)/", first)
    )


def run_program(words: Sequence[str], scaled: Callable[[Sequence[str]], list[str]]) -> None:
    """Raises if it fails. A Python script gets its arguments `scaled`."""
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
            sys.argv, sys.path[:0] = scaled(arguments[1:]), [str(Path.cwd()), *extra]
            # Run anew, a launcher that we have imported would lose our patches.
            if main := getattr(sys.modules.get(arguments[1]), "main", None):
                main()
            else:
                runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            script = Path(arguments[0]).absolute()
            sys.argv, sys.path[:0] = scaled(arguments), [str(script.parent), *extra]
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        if ending.code and isinstance(ending.__context__, Exception):  # As Hydra does, it had caught this.
            raise ending.__context__ from None
        if ending.code:
            raise RuntimeError(f"it exited with {ending.code!r}") from ending


def _run_to_the_end(words: Sequence[str]) -> None:
    """Waits also for what it leaves in the background, as ``nohup torchrun ... &`` does."""
    reading, held = os.pipe()
    subprocess.run(words, check=True, stdin=subprocess.DEVNULL, pass_fds=[held])
    os.close(held)
    select.select([reading], [], [], _BACKGROUND_SECONDS)
