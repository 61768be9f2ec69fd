"""Chooses what the server imports, so that no rank pays for the imports of a test's module."""

import sys
from collections.abc import Collection, Iterable
from types import FunctionType, ModuleType

ALWAYS = (
    "torch",
    "torch.distributed",
    "torch._dynamo",  # Making any optimizer imports it, which takes as long as importing torch.
    "shardgate_compat.plugin.body",
    "shardgate_compat.plugin.packing",
)


def imports_of(modules: Iterable[ModuleType], local: Collection[str]) -> list[str]:
    """Where the globals of `modules` come from, apart from the `local` modules, which ranks import."""
    names = set()
    for module in modules:
        for value in vars(module).values():
            if issubclass(type(value), ModuleType):
                names.add(value.__name__)
            elif issubclass(type(value), type | FunctionType):
                names.add(value.__module__)
    # In the order in which this process imported them: some libraries depend on it.
    return [
        name
        for name, module in list(sys.modules.items())
        if name in names
        and name != "__main__"
        and name not in local
        and getattr(getattr(module, "__spec__", None), "has_location", False)
    ]
