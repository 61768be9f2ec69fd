"""Fixtures that run on each rank. In pytest's process they give a placeholder that unpickles as the value."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, NoReturn

# Set on a rank: where the teardown of such fixtures is kept.
TEARDOWN: ContextVar[ExitStack] = ContextVar("teardown")


def per_rank(fixture: Callable[..., Any]) -> Callable[..., Any]:
    """Put under `@pytest.fixture` to run the fixture on each rank, inside the process group. It may yield."""

    def defer(*args: Any, **kwargs: Any) -> Deferred:
        return Deferred(fixture, *args, **kwargs)

    return functools.wraps(fixture)(defer)


class Deferred:
    """Unpickles as the value of this call."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._call = (function, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _evaluate, self._call

    def __repr__(self) -> str:
        return f"<{self._call[0].__name__}, which has a value only on a rank>"

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            f"The fixture {self._call[0].__name__!r} has a value only on a rank. "
            "Put @per_rank under the @pytest.fixture that uses it, and mark the test with `ranks`."
        )

    def __getattr__(self, name: str) -> NoReturn:
        # Hypothesis asks a test's first argument whether it is a mock, or has hooks to run examples with.
        if name.startswith(("_", "hypothesis_")) or name.endswith("_example"):
            raise AttributeError(name)
        self._refuse()

    # Otherwise `if rank == 0:` in an ordinary fixture would quietly be false.
    __bool__ = __eq__ = __hash__ = __index__ = __str__ = _refuse


def _evaluate(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not inspect.isgeneratorfunction(function):
        return function(*args, **kwargs)
    steps = function(*args, **kwargs)
    value = next(steps)
    # As in pytest, the part after the yield runs whether or not the test failed, and is not told which.
    TEARDOWN.get().callback(next, steps, None)
    return value
