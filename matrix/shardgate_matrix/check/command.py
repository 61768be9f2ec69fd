"""A user's command as it was typed: what it stands for, and what is wrong with it before it runs."""

# ruff: noqa: PTH110, PTH113 - pathlib raises for a word that is too long to be a name.
from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os.path import exists, isfile
from pathlib import Path

from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.catalog import LIBRARIES
from shardgate_compat.protocol.imports import CLUSTER_PROGRAMS, PROGRAMS, SHELL_SUFFIXES
from shardgate_compat.protocol.prefixes import Prefixed, read_prefixes
from shardgate_compat.protocol.wording import shortened, suggestion
from shardgate_matrix.check.options import Options
from shardgate_matrix.common.files import nearest_project

CONFIG_SUFFIXES = (".json", ".hjson", ".yaml", ".yml")
#: What a command decides for itself.
_OF_A_CONFIG = {
    "via": "--via",
    "models": "--model",
    "lora": "--lora",
    "settings": "--set",
    "precision": "--precision",
    "accumulate": "--accumulate",
}


def is_script(word: str) -> bool:
    return word.endswith((".py", *SHELL_SUFFIXES)) and "=" not in word


def is_config(text: str) -> bool:
    """A command may end with the name of a config too."""
    return text.endswith(CONFIG_SUFFIXES) and (isfile(text) or " " not in text)


def is_command(words: Sequence[str]) -> bool:
    """Of the words after ``--``, which may also be plain arguments: a config, a package or requirements."""

    def is_argument(word: str) -> bool:
        is_data = isfile(word) and not is_script(word) and not os.access(word, os.X_OK)
        is_requirement = re.match(r"[\w.\[\],-]+ ?([=~!]=|[<>@])", word)
        return bool(word.endswith(CONFIG_SUFFIXES) or is_data or is_requirement or word in LIBRARIES)

    return not words or not all(map(is_argument, words))


#: How to ask the runners that keep their environments outside the project.
_WHERE = {"poetry": ("env", "info", "--path"), "pipenv": ("--venv",)}


def words_of(text: str, what: str) -> tuple[str, ...]:
    """Split as a shell does. Nothing is expanded."""
    try:
        words = tuple(shlex.split(text))
    except ValueError as error:
        raise BadInput(f"{what}: {error} in {shortened(text)}") from None
    if not words:
        raise BadInput(f"{what}: is empty.")
    return words


def normalised(options: Options) -> Options:
    """A bare script gets its interpreter. A program that is typed as a path selects its environment."""
    typed = read_prefixes(options.command)
    if typed.runner and options.python is None:
        return replace(options, python=_project_python(typed))
    if typed.runner or not typed.words:
        return options
    at = len(options.command) - len(typed.words)
    word, python = options.command[at], options.python
    path, program = Path(word), [word]
    is_python = re.fullmatch(r"python[\d.]*", path.name)
    if is_script(word):
        program = ["python" if word.endswith(".py") else "bash", word]
    elif path.name in CLUSTER_PROGRAMS:
        program = [path.name]
    elif "/" in word and isfile(word) and (is_python or _is_in_environment(path)):
        # Without its folder it is looked for in whichever environment is checked.
        program = ["python" if is_python else path.name]
        if python is None and path.absolute().parent != Path(sys.executable).parent:
            python = word if is_python else str(path.with_name("python"))
    command = (*options.command[:at], *program, *options.command[at + 1 :])
    return replace(options, command=command, python=python)


def command_errors(options: Options) -> Iterator[str]:
    if not options.command:
        if options.resume:
            yield "--resume-args: is for a command. Put the command after --."
        return
    if options.config is not None:
        yield f"{options.config}: give a config or a command, not both. A command names its own config."
    for name, flag in _OF_A_CONFIG.items():
        if getattr(options, name) != getattr(Options, name):
            yield f"{flag}: is for a config. A command runs with its own model and settings."
    typed = read_prefixes(options.command)
    words = typed.words
    if not words or not words[0]:
        yield "The command names no program. Write, for example: shardgate check -- python train.py"
    elif "/" in words[0] and not shutil.which(words[0]):
        yield f"{shortened(words[0])}: {'is not executable' if exists(words[0]) else 'does not exist'}."
    # After -m or -c, and after the script, a word that ends in .py may be anything.
    script = next((word for word in words if is_script(word) or word in ("-m", "-c")), "")
    if is_script(script) and not isfile(Path(typed.directory, script)) and not shutil.which(script):
        beside = (str(path) for path in Path(script[:200]).parent.glob("*"))
        yield f"{shortened(script)}: there is no such script.{suggestion(script, beside)}"


def require_program(command: Sequence[str], python: Path, installed: Sequence[str]) -> None:
    """`installed` are the distributions in the environment of `python`."""
    program = read_prefixes(command).words[0]
    paths = [word.removeprefix("PATH=") for word in command if word.startswith("PATH=")]
    path = os.pathsep.join([*paths, str(python.parent), os.environ.get("PATH", os.defpath)])
    package = PROGRAMS.get(program)
    if program in CLUSTER_PROGRAMS:
        return
    if package not in installed and not shutil.which(program, path=path):
        advice = f"Add --with {package}." if package else "Check its name, or add its package with --with."
        if " " in program:
            advice = "Leave out the quotes around the command."
        raise BadInput(f"{shortened(program)}: there is no such program here. {advice}")


def _project_python(typed: Prefixed) -> str | None:
    """The environment that the runner would use, if it has been made and is not this one."""
    start = Path(typed.directory).absolute()
    root = nearest_project(start) or start
    environment = root / os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
    question = _WHERE.get(typed.runner)
    if question and not environment.is_dir() and shutil.which(typed.runner):
        answer = subprocess.run([typed.runner, *question], capture_output=True, text=True, check=False)
        environment = Path(answer.stdout.strip() or environment)
    python = environment / "bin" / "python"
    return str(python) if python.exists() and python.parent != Path(sys.executable).parent else None


def _is_in_environment(program: Path) -> bool:
    root = program.absolute().parent.parent
    return (root / "pyvenv.cfg").exists() or (root / "conda-meta").exists()
