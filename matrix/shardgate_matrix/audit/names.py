"""Gives a report's tests the names that the collection gave them.

JUnit writes ``tests/test_a.py::TestB`` as ``tests.test_a.TestB``, and a runner may have started pytest in
another folder.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from os.path import isdir  # pathlib's raises for a name that is too long.
from pathlib import Path

from shardgate_compat.audit.record import ERROR, Entry
from shardgate_compat.protocol.secrets import without_known

#: What xdist adds under ``--dist loadgroup``.
_GROUP = re.compile(r"@[^\]]*$")


def file_of(test: str) -> str:
    return test.partition("::")[0]


def holders_of(test: str) -> Iterator[str]:
    """The function, classes, file and folders that hold it, the nearest first."""
    file, separator, rest = test.partition("::")
    names = rest.partition("[")[0].split("::") if separator else []
    for depth in range(len(names), -1, -1):
        if (holder := "::".join([file, *names[:depth]])) != test:
            yield holder
    while file := file.rpartition("/")[0]:
        yield file


class Names:
    def __init__(self, tests: Iterable[str]) -> None:
        #: Each file, folder or class, by its dotted name, and by each shorter end of that.
        self._whole: dict[str, str] = {}
        self._ends: dict[str, set[str]] = {}
        self._found: dict[str, str] = {}
        for holder in {_holder(test) for test in tests}:
            file, *classes = holder.split("::")
            folders = file.removesuffix(".py").split("/")
            for depth in range(len(classes) + 1):
                name = "::".join([file, *classes[:depth]])
                self._whole[".".join(folders + classes[:depth])] = name
                for start in range(1, len(folders)):
                    self._ends.setdefault(".".join(folders[start:] + classes[:depth]), set()).add(name)

    def of_case(self, entry: Entry) -> str:
        # A record holds the name of a test without the secrets among its parameters.
        classname, _, name = without_known(entry.test).partition("::")
        if not classname or entry.cause in (ERROR, "module-skipped"):
            return self._resolve(".".join(filter(None, [classname, name])))
        return f"{self._resolve(classname)}::{_GROUP.sub('', name) if '@' in name else name}"

    def of_entry(self, entry: Entry) -> str:
        file, separator, rest = entry.test.partition("::")
        known = self._match(file.removesuffix(".py").replace("/", "."))
        return (known or file) + separator + _GROUP.sub("", rest)

    def _resolve(self, dotted: str) -> str:
        if dotted not in self._found:
            self._found[dotted] = self._match(dotted) or self._guess(dotted.split("."))
        return self._found[dotted]

    def _match(self, dotted: str) -> str:
        """One name must end with the other, and no second one may fit."""
        if dotted in self._whole:
            return self._whole[dotted]
        if ends := self._ends.get(dotted):
            return next(iter(ends)) if len(ends) == 1 else ""
        parts = dotted.split(".")
        for start in range(1, len(parts)):
            # The runner started further up, unless those are folders of ours.
            if found := self._whole.get(".".join(parts[start:])):
                return "" if isdir(Path(*parts[:start])) else found  # noqa: PTH112
        return ""

    def _guess(self, parts: list[str]) -> str:
        """For a test that no collection here gave."""
        for depth in range(len(parts) - 1, 0, -1):
            if (found := self._match(".".join(parts[:depth]))).endswith(".py"):
                return "::".join([found, *parts[depth:]])
        if isdir(Path(*parts)):  # noqa: PTH112
            return "/".join(parts)
        depth = max((index for index, part in enumerate(parts, 1) if not part[:1].isupper()), default=1)
        return "::".join(["/".join(parts[:depth]) + ".py", *parts[depth:]])


def _holder(test: str) -> str:
    file, separator, rest = test.partition("::")
    return "::".join([file, *rest.partition("[")[0].split("::")[:-1]]) if separator else file
