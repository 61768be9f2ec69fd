"""Calls and values travel by pickle, through files.

A tensor's bytes go straight from its storage to a second file, and from there into a new storage. Left to
itself, torch makes several copies of them, and sends a whole flat buffer again for each view of it.
"""

import ctypes
import functools
import importlib
import importlib.util
import io
import os
import pickle
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import IO, Any

# The name under which a rank imports the caller's script, so that its `__main__` block does not run again.
_MAIN_ALIAS = "__shardgate_main__"
_IMPORTING_MAIN = "SHARDGATE_IMPORTING_MAIN"


def dump(value: object, path: Path) -> None:
    with path.open("wb") as file, path.with_suffix(".storages").open("wb") as storages:
        _Pickler(file, storages).dump(value)


def load(path: Path, main: str | None = None) -> Any:
    """Read a value. A rank passes `main`, the caller's answer to `locate_main`."""
    with path.open("rb") as file, path.with_suffix(".storages").open("rb") as storages:
        return _Unpickler(file, storages, main).load()


def locate_main() -> str | None:
    """The module name or the absolute path by which another process can import this one's `__main__`."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    file = getattr(main, "__file__", None)
    return str(Path(file).absolute()) if file and Path(file).is_file() else None


def importing_main() -> bool:
    return _IMPORTING_MAIN in os.environ


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], storages: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._storages = storages

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.TypedStorage and value._untyped_storage.device.type == "cpu":
            return _retype, (value._untyped_storage, value.dtype)
        if torch and type(value) is torch.UntypedStorage and value.device.type == "cpu":
            offset = self._storages.tell()
            self._storages.write(_memory(value))
            return _read_storage, (offset, value.nbytes())
        return NotImplemented


def _memory(storage: Any) -> memoryview:
    size = storage.nbytes()
    return memoryview((ctypes.c_char * size).from_address(storage.data_ptr()) if size else bytearray())


def _read_storage(storages: io.BufferedReader, offset: int, size: int) -> object:
    import torch

    storage = torch.UntypedStorage(size)
    storages.seek(offset)
    if storages.readinto(_memory(storage)) != size:
        raise pickle.UnpicklingError(f"{storages.name} ends in the middle of a tensor.")
    # Typed, as torch's own loader gives it and as the functions that rebuild tensors expect it.
    return torch.TypedStorage(wrap_storage=storage, dtype=torch.uint8, _internal=True)


def _retype(storage: Any, dtype: Any) -> object:
    import torch

    return torch.TypedStorage(wrap_storage=storage._untyped_storage, dtype=dtype, _internal=True)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: io.BufferedReader, main: str | None) -> None:
        super().__init__(file)
        self._storages = storages
        self._main = main

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _read_storage.__name__):
            return functools.partial(_read_storage, self._storages)
        if module == _MAIN_ALIAS and module not in sys.modules:
            module = "__main__"
        elif module == "__main__" and self._main:
            inherited = locate_main() == self._main and hasattr(sys.modules[module], name.partition(".")[0])
            module = module if inherited else _import_main(self._main).__name__
        return super().find_class(module, name)


def _import_main(main: str) -> ModuleType:
    if _MAIN_ALIAS in sys.modules:
        return sys.modules[_MAIN_ALIAS]
    found = None if Path(main).is_absolute() else importlib.util.find_spec(main)
    loader = SourceFileLoader(_MAIN_ALIAS, str(found.origin) if found else main)
    module = sys.modules[_MAIN_ALIAS] = ModuleType(_MAIN_ALIAS)
    module.__file__, module.__package__ = loader.path, found.parent if found else None
    os.environ[_IMPORTING_MAIN] = "1"
    try:
        exec(loader.source_to_code(loader.get_data(loader.path), loader.path), module.__dict__)
    finally:
        del os.environ[_IMPORTING_MAIN]
    return module
