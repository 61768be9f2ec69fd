"""Replaces a function everywhere, also in modules that have already run ``from x import function``."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

#: The originals stay here, for the import system and for the mirror itself.
_UNTOUCHED = ("posix", "_io", "shardgate_compat.command.guard.mirror")
#: Classes in which Python 3.10 and 3.13 keep functions of `os`.
_HOLDERS = (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber"))


class _Replacement:
    """Like a built-in function, it pickles by name and does not become a method in a class body."""

    def __init__(self, module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
        self._original, self._name, self.wrapper = getattr(module, name), name, wrapper
        functools.update_wrapper(self, self._original, updated=())
        self.__module__ = module.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


class Replacements:
    def __init__(self) -> None:
        self._by_original: dict[int, _Replacement] = {}

    def add(self, module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
        """``wrapper(original, *args, **kwargs)`` stands in for the module's function, if it has it."""
        if name in vars(module):
            original = getattr(module, name)
            self._by_original[id(original)] = replacement = _Replacement(module, name, wrapper)
            setattr(module, name, replacement)

    def rebind(self) -> None:
        owners: list[Any] = [
            module
            for name, module in list(sys.modules.items())
            if name not in _UNTOUCHED and issubclass(type(module), ModuleType)
        ]
        for module in owners:
            names = object.__getattribute__(module, "__dict__")  # Without waking a lazy module.
            for name, value in list(names.items()):
                if id(value) in self._by_original:
                    names[name] = self._by_original[id(value)]
        for holder in filter(None, (getattr(sys.modules.get(m), name, None) for m, name in _HOLDERS)):
            for name in list(vars(holder)):
                if replacement := self._by_original.get(id(getattr(holder, name))):
                    setattr(holder, name, replacement)
