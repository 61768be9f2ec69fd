"""Changes a library from outside: when it is imported, and around one of its functions. Imports no torch."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

Patch = Callable[[Any], object]


def when_imported(name: str, patch: Patch) -> None:
    """Call ``patch(module)`` as soon as the module `name` has been imported: now, if it already is."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Waiting(name, patch))


class _Waiting:
    """Lets the other finders find the module, and adds the patch to what their loader does."""

    def __init__(self, name: str, patch: Patch) -> None:
        self._name, self._patch, self._asking = name, patch, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._asking:
            return None
        self._asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_patch(module: Any) -> None:
                load(module)
                self._patch(sys.modules[name])

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates ``wrapper(original, *args, **kwargs)``, which then stands in for ``owner.name``.

    Releases differ, so a name that `owner` lacks is passed over.
    """

    def install(wrapper: Callable[..., Any]) -> None:
        found = inspect.getattr_static(owner, name, None)
        if found is None:
            return
        kind = type(found) if isinstance(found, (classmethod, staticmethod)) else None
        original = found.__func__ if kind else found

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, kind(wrapped) if kind else wrapped)

    return install


def around_aliases(package: str, name: str) -> Callable[[Callable[..., Any]], None]:
    """`around`, in each module of `package` that has been imported and has the name."""

    def install(wrapper: Callable[..., Any]) -> None:
        for module, owner in list(sys.modules.items()):
            if f"{module}.".startswith(f"{package}.") and name in getattr(owner, "__dict__", ()):
                around(owner, name)(wrapper)

    return install
