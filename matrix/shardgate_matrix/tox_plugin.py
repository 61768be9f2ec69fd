"""A tox environment for each cell, labelled ``cells``. Idle unless ``[tox]`` has ``shardgate = true``."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from tox.config.loader.memory import MemoryLoader
    from tox.config.sets import ConfigSet
    from tox.session.state import State

__all__ = ["plugin"]

# Every tox that is installed beside shardgate loads this file, and one that lacks a hook must still start.
_hook = pluggy.HookimplMarker("tox")(optionalhook=True)


class _Plugin:
    """tox asks for the names in a hook that cannot see its configuration, so they are kept in between."""

    def __init__(self) -> None:
        self._names: list[str] = []

    @_hook
    def tox_extend_envs(self) -> Iterator[str]:
        # A generator, which tox reads only after the hook below has run.
        yield from self._names

    @_hook
    def tox_add_core_config(self, core_conf: ConfigSet, state: State) -> None:
        core_conf.add_config("shardgate", bool, False, "add the environments of [tool.shardgate]")
        self._names = []
        if not core_conf["shardgate"]:
            return
        from tox.plugin import spec
        from tox.report import HandledError

        from shardgate_matrix.matrix.runners import commands

        if not hasattr(spec, "tox_extend_envs"):
            raise HandledError("shardgate = true needs tox 4.29 or later.")
        for name, command in commands(core_conf["tox_root"]).items():
            self._names.append(f"cell-{name}")
            loader = _environment([*command, *(state.conf.pos_args(None) or ())])
            state.conf.memory_seed_loaders[f"cell-{name}"].append(loader)


def _environment(command: list[str]) -> MemoryLoader:
    """shardgate builds the cell, so cells share torch. Nothing in ``[testenv]`` can skip or excuse it."""
    from tox.config.loader.memory import MemoryLoader
    from tox.config.types import Command

    return MemoryLoader(
        # Nothing is inherited from [testenv]. A runner that is not installed would skip the cell and exit 0.
        base=[],
        description="shardgate's checks in this environment",
        labels=["cells"],
        # tox never looks for the cell's Python, and so cannot skip the cell for want of it.
        base_python=[sys.executable],
        platform="",
        ignore_outcome=False,
        # Unlike `package = skip`, this holds against --develop and --installpkg.
        skip_install=True,
        deps="",
        dependency_groups=[],
        commands_pre=[],
        commands=[Command(command)],
        commands_post=[],
        allowlist_externals=[sys.executable],
        pass_env=["*"],
        # A variable set for tox's sake would reach the project's own tests.
        set_env={},
        # On a CI runner tox would list its own empty environment, as if that were the cell.
        list_dependencies_command=Command([sys.executable, "-c", ""]),
    )


plugin = _Plugin()
