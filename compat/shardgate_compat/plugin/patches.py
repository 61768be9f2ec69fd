"""Carries to the ranks what fixtures did with `monkeypatch`. Otherwise a test would run unpatched code."""

import importlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import pytest

from shardgate_compat.plugin.deferred import Deferred


@dataclass(frozen=True)
class Patch:
    target: Any
    key: Any
    is_item: bool  # else an attribute
    value: tuple[Any, ...]  # empty if it was deleted


def _look_up(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


def recorded(fixture_values: Iterable[object]) -> list[Patch]:
    patches = []
    for patcher in (value for value in fixture_values if isinstance(value, pytest.MonkeyPatch)):
        for target, name, _ in patcher._setattr:
            patches.append(Patch(_by_name(target), name, False, _attribute(target, name)))
        for mapping, key, _ in patcher._setitem:
            if mapping is not os.environ:  # The launcher passes the environment on.
                patches.append(Patch(_by_name(mapping), key, True, (mapping[key],) if key in mapping else ()))
    return patches


def _attribute(target: object, name: str) -> tuple[Any, ...]:
    if isinstance(target, type):  # From its own dictionary, so that a static method stays one.
        return (vars(target)[name],) if name in vars(target) else ()
    return (getattr(target, name),) if hasattr(target, name) else ()


def _by_name(target: object) -> object:
    """Patching a copy of a module's variable would do nothing, so such a target is sent as its name."""
    if not isinstance(target, type | ModuleType):
        for module_name, module in list(sys.modules.items()):
            if type(module) is ModuleType and module_name != "__main__":
                for name, value in vars(module).items():
                    if value is target:
                        return Deferred(_look_up, module_name, name)
    return target


def apply(patches: Iterable[Patch], patcher: pytest.MonkeyPatch) -> None:
    for patch in patches:
        if patch.is_item and patch.value:
            patcher.setitem(patch.target, patch.key, patch.value[0])
        elif patch.is_item:
            patcher.delitem(patch.target, patch.key, raising=False)
        elif patch.value:
            patcher.setattr(patch.target, patch.key, patch.value[0], raising=False)
        else:
            patcher.delattr(patch.target, patch.key, raising=False)
