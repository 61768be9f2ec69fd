"""Reads what stands before the program in a command line: variables, ``env``, and ``uv run`` or its like."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

#: ``NAME run`` only picks an environment, and a check has its own. They need not be installed.
RUNNERS = ("uv", "poetry", "pdm", "pipenv")
#: Their options that take a value.
_WITH_VALUE = re.compile(
    r"-[pwCP]|--(python|project|directory|package|env-file|config-file|cache-dir|link-mode|with[\w-]*"
    r"|(no-|only-)?(extra|group)|(default-|extra-)?index[\w-]*|find-links|prerelease|resolution)"
)


@dataclass
class Prefixed:
    #: The program and its arguments.
    words: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    unset: list[str] = field(default_factory=list)
    runner: str = ""
    #: Where the runner is told to work.
    directory: str = "."


def read_prefixes(command: Sequence[str]) -> Prefixed:
    """With an option of ``env`` other than ``-u``, that is the program."""
    found = Prefixed(list(command))
    words = found.words
    while words:
        name = Path(words[0]).name
        if re.match(r"[A-Za-z_]\w*=", words[0]):
            variable, _, value = words.pop(0).partition("=")
            found.variables[variable] = value
        elif name == "env" and words[1:] and not re.match(r"-(?!u|-unset)", words[1]):
            words.pop(0)
            while words[1:] and (option := re.fullmatch(r"(?:-u|--unset=?)(\w*)", words[0])):
                words.pop(0)
                found.unset.append(option[1] or words.pop(0))
        elif name in RUNNERS and words[1:2] == ["run"]:
            found.runner = name
            del words[:2]
            _read_options(found)
        else:
            break
    return found


def _read_options(found: Prefixed) -> None:
    words = found.words
    while words and words[0].startswith("-") and words[0] not in ("-m", "--module"):
        option, _, value = words.pop(0).partition("=")
        if words and not value and _WITH_VALUE.fullmatch(option):
            value = words.pop(0)
        if option == "--directory":
            found.directory = value
    if words and words[0].startswith("-"):
        words[0] = "-m"
    if words and (words[0] == "-m" or words[0].endswith(".py")):
        words.insert(0, "python")
