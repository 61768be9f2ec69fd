"""Hypothesis on ranks. It draws and shrinks in pytest's process, and each example gets fresh ranks.

So all ranks see the same example, and one that fails halfway through a collective cannot spoil the next.
"""

import functools
from collections.abc import Callable
from typing import Any

import hypothesis
import pytest

from shardgate_compat.plugin.deferred import Deferred
from shardgate_compat.ranks import RanksFailed


class _Stop(BaseException):
    """Takes an exception past hypothesis, which would otherwise repeat it many times over to shrink it."""


def adapt_settings(item: pytest.Function) -> None:
    """Turn off what would judge the launcher instead of the test. Call once the fixtures are made."""
    function = getattr(item.obj, "__func__", item.obj)
    own = function._hypothesis_internal_use_settings
    # Each world size has its own instance of a test's class.
    suppressed = {*own.suppress_health_check, hypothesis.HealthCheck.differing_executors}
    if not any(_is_shared_by_examples(item, name) for name in item._fixtureinfo.argnames):
        suppressed.add(hypothesis.HealthCheck.function_scoped_fixture)
    function._hypothesis_internal_use_settings = hypothesis.settings(
        own,
        deadline=None,  # It would time the launch.
        # An explanation would point at the launcher's lines.
        phases=[phase for phase in own.phases if phase is not hypothesis.Phase.explain],
        suppress_health_check=list(suppressed),
    )


def _is_shared_by_examples(item: pytest.Function, name: str) -> bool:
    """Whether this argument is a function-scoped fixture that is not made again for each example."""
    if name == "world_size" or isinstance(item.funcargs[name], Deferred):
        return False
    definitions = item._fixtureinfo.name2fixturedefs.get(name)
    is_parameter = name in getattr(getattr(item, "callspec", None), "params", ())
    return bool(definitions and definitions[-1].scope == "function" and not is_parameter)


def search(item: pytest.Function, fixtures: dict[str, Any], launch: Callable[..., None]) -> None:
    """Call a `@given` test. `launch(function, args, kwargs)` runs one example."""
    function = getattr(item.obj, "__func__", item.obj)
    inner = function.hypothesis.inner_test

    @functools.wraps(inner)
    def on_ranks(*args: Any, **kwargs: Any) -> None:
        try:
            launch(inner, args, kwargs)
        except (Exception, pytest.fail.Exception) as error:
            if not _ends_search(error):
                raise
            drawn = ", ".join(f"{name}={value!r}" for name, value in kwargs.items() if name not in fixtures)
            vars(error)["__notes__"] = [f"Example, not shrunk: {drawn}"]
            raise _Stop(error) from None

    # Each world size keeps its own failing examples in hypothesis's database.
    vars(on_ranks)["_hypothesis_internal_add_digest"] = item.nodeid.encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(function.hypothesis, "inner_test", on_ranks)
        try:
            item.obj(**fixtures)
            return
        except _Stop as stop:
            error = stop.args[0]
    raise error


def _ends_search(error: BaseException) -> bool:
    if isinstance(error.__cause__, RanksFailed):
        return error.__cause__.worst.kind == "hung"  # Each try would take the whole deadline.
    # The example never reached its ranks, or they called pytest.xfail.
    return isinstance(error, pytest.fail.Exception)
