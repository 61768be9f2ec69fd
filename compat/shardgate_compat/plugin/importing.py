"""Gives a rank the modules that pytest imported in its own way: by path, and with rewritten assertions."""

import ast
import functools
import itertools
import marshal
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import pytest
from _pytest.assertion import rewrite, util
from _pytest.config import _prepareconfig
from _pytest.terminal import TerminalReporter

_EXPLANATION_LINES = 40


@dataclass(frozen=True)
class ModuleSources:
    files: Mapping[str, str | None]  # by module name; None for a package that is only a folder
    compiled: Mapping[str, bytes]  # by file: marshalled code, so that no rank rewrites the module again


def local_modules(config: pytest.Config, test_modules: Iterable[ModuleType]) -> dict[str, str | None]:
    """The project's modules that pytest loaded itself: tests, conftests and registered helpers."""
    rewritten = [
        module
        for module in list(sys.modules.values())
        if type(module) is ModuleType
        and isinstance(getattr(vars(module).get("__spec__"), "loader", None), rewrite.AssertionRewritingHook)
        and _is_in_project(module, config.rootpath)
    ]
    conftests = [
        plugin
        for plugin in config.pluginmanager.get_plugins()
        if isinstance(plugin, ModuleType) and plugin.__name__.rpartition(".")[2] == "conftest"
    ]
    files: dict[str, str | None] = {}
    for module in (*rewritten, *conftests, *test_modules):
        if not _is_imported(module):
            continue
        files[module.__name__] = module.__file__
        if config.getoption("importmode") == "importlib":  # Its parents need not be on sys.path, or exist.
            for parent in itertools.accumulate(module.__name__.split(".")[:-1], "{}.{}".format):
                files.setdefault(parent, getattr(sys.modules.get(parent), "__file__", None))
    return files


def _is_in_project(module: ModuleType, root: Path) -> bool:
    """pytest also rewrites every package that has a plugin. Those import in the ordinary way."""
    file = Path(str(module.__file__))
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return file.is_relative_to(root) and not installed and not module.__name__.startswith("shardgate_")


def _is_imported(module: ModuleType) -> bool:
    """False for one that lost its name to another, as all but one of several `conftest` modules do."""
    return sys.modules.get(module.__name__) is module


def compile_rewritten(file: str) -> CodeType:
    source = Path(file).read_bytes()
    tree = ast.parse(source, file)
    rewrite.rewrite_asserts(tree, source, file)
    return compile(tree, file, "exec", dont_inherit=True)


def install(sources: ModuleSources, verbosity: int) -> None:
    """Called on a rank."""
    sys.meta_path.insert(0, _Finder(sources))
    util._reprcompare = functools.partial(_explain_comparison, verbosity)


@dataclass(frozen=True)
class _Finder:
    sources: ModuleSources

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in self.sources.files:
            return None
        if (file := self.sources.files[name]) is None:
            return ModuleSpec(name, None, is_package=True)
        return spec_from_file_location(
            name, file, loader=_Loader(name, file, self.sources.compiled.get(file))
        )


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: str, compiled: bytes | None) -> None:
        super().__init__(name, file)
        self._compiled = compiled

    def get_code(self, fullname: str) -> Any:
        return marshal.loads(self._compiled) if self._compiled else compile_rewritten(self.path)


def _explain_comparison(verbosity: int, op: str, left: object, right: object) -> str | None:
    """The "At index 1 diff" part of a failed assertion, escaped as rewritten code expects it."""
    config = _bare_config()
    config.option.verbose = verbosity
    for explanation in config.hook.pytest_assertrepr_compare(config=config, op=op, left=left, right=right):
        if lines := list(itertools.islice(explanation, _EXPLANATION_LINES if verbosity < 2 else None)):
            return "\n~".join(line.replace("\n", "\\n").replace("%", "%%") for line in lines)
    return None


@functools.cache
def _bare_config() -> pytest.Config:
    """Made only once an assertion has failed, because it takes longer than most tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.delenv("PYTEST_ADDOPTS", raising=False)
        patch.delenv("PYTEST_PLUGINS", raising=False)
        arguments = ["-c", os.devnull, "--noconftest", "--assert=plain", "--capture=no", "--color=no"]
        config = _prepareconfig(arguments)
    # The explanation asks the terminal reporter how to colour itself.
    config.pluginmanager.register(TerminalReporter(config, sys.stdout), "terminalreporter")
    return config
