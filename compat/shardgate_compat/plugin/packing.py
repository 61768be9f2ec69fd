"""Pickles a test with its arguments, including what plain pickle refuses: lambdas, local classes, and those
of pytest's own fixtures that a rank can make for itself."""

import contextlib
import importlib
import io
import logging
import marshal
import pickle
import sys
import warnings
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import pytest
from _pytest.logging import (
    DEFAULT_LOG_FORMAT,
    LogCaptureHandler,
    caplog_handler_key,
    caplog_records_key,
    catching_logs,
)

from shardgate_compat.plugin.deferred import Deferred

_FUNCTION_ATTRIBUTES = ("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


def pack(*values: object) -> bytes:
    """One pickle after another. Read by one unpickler, they keep the objects that they share."""
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    for value in values:
        pickler.dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, pytest.FixtureRequest | pytest.Config | pytest.Item):
            raise pickle.PicklingError(f"pytest's {type(value).__name__} exists only in pytest's own process")
        if (type(value).__name__, type(value).__module__.partition(".")[0]) == ("DataObject", "hypothesis"):
            raise pickle.PicklingError("a rank cannot draw from st.data(); draw in an @st.composite strategy")
        if (stand_in := _stand_in(value)) is not None:
            return stand_in.__reduce__()
        if isinstance(value, CodeType):  # cloudpickle leaves out the file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, FunctionType) and (reduced := _reduce_function(value)):
            return reduced
        return super().reducer_override(value)


def _reduce_function(function: FunctionType) -> tuple[Any, ...] | None:
    """Send a function that has no importable name by its code, to be bound to its module on the rank.

    cloudpickle would give it copies of its globals, and it would not see what the rest of the module sees.
    """
    home = function.__globals__.get("__name__", "")
    if home == "__main__" or getattr(sys.modules.get(home), "__dict__", None) is not function.__globals__:
        return None
    found: object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    if found is function:
        return None
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    attributes |= {name: value for name, value in vars(function).items() if not _is_for_pytest(name)}
    cells = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            cells[index] = cell.cell_contents
    # The closure is filled in afterwards, since it may hold the function itself.
    return _new_function, (function.__code__, home), (attributes, cells), None, None, _fill_function


def _is_for_pytest(attribute: str) -> bool:
    return attribute == "pytestmark" or attribute.startswith(("hypothesis", "_hypothesis"))


def _new_function(code: Any, home: str) -> FunctionType:
    closure = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(importlib.import_module(home)), closure=closure)


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    attributes, cells = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, cell in enumerate(function.__closure__ or ()):
        if index in cells:
            cell.cell_contents = cells[index]


def _stand_in(value: object) -> Deferred | None:
    """These fixtures act on the process that they are in, so each rank needs its own."""
    if isinstance(value, pytest.MonkeyPatch):
        return Deferred(_monkeypatch)
    if isinstance(value, pytest.CaptureFixture):
        return Deferred(_capture, value.captureclass)
    if isinstance(value, pytest.LogCaptureFixture):
        return Deferred(_caplog)
    if isinstance(value, pytest.WarningsRecorder):
        return Deferred(_recwarn)
    return None


def _monkeypatch() -> Iterator[pytest.MonkeyPatch]:
    with pytest.MonkeyPatch.context() as patch:
        yield patch


def _capture(kind: Any) -> Iterator[object]:
    capture: Any = pytest.CaptureFixture(kind, None, _ispytest=True)  # type: ignore[arg-type]
    capture._start()
    yield capture
    capture.close()


def _caplog() -> Iterator[pytest.LogCaptureFixture]:
    item: Any = SimpleNamespace(stash=pytest.Stash())
    with catching_logs(LogCaptureHandler()) as handler:
        handler.setFormatter(logging.Formatter(DEFAULT_LOG_FORMAT))
        item.stash[caplog_handler_key] = handler
        item.stash[caplog_records_key] = {"call": handler.records}
        yield pytest.LogCaptureFixture(item, _ispytest=True)


def _recwarn() -> Iterator[pytest.WarningsRecorder]:
    with pytest.WarningsRecorder(_ispytest=True) as recorder:
        warnings.simplefilter("default")
        yield recorder
