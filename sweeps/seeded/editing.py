"""Seeding a fault as what it would be in a real release: a wrong line in a function."""

import inspect
from pathlib import Path
from types import CodeType


class BrokenPatch(Exception):
    """The code has changed, and a patch no longer fits it. That is never a catch."""


def edit(function, old: str, new: str) -> None:
    """In this process, make `function` run as if its one occurrence of `old` read `new`."""
    function = inspect.unwrap(function)
    code = function.__code__
    lines, first = vars(function).setdefault("as_written", inspect.getsourcelines(code))
    source = vars(function).get("as_edited", "".join(lines))
    if source.count(old) != 1:
        raise BrokenPatch(f"{function.__qualname__} holds {old!r} {source.count(old)} times, not once.")
    # The whole file is compiled, so that closures and super() stay as they were.
    file = Path(code.co_filename).read_text(encoding="utf-8").splitlines(keepends=True)
    function.as_edited = source.replace(old, new)
    file[first - 1 : first - 1 + len(lines)] = [function.as_edited]
    module = compile("".join(file), code.co_filename, "exec")
    place = (code.co_name, code.co_firstlineno)
    function.__code__ = next(each for each in _within(module) if (each.co_name, each.co_firstlineno) == place)


def _within(code: CodeType):
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _within(constant)
