"""What one collected test would do: its marks, then hooks and fixtures, then its launcher and its body."""

from __future__ import annotations

import ast
import dis
import inspect
import unittest
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import pytest
from _pytest.skipping import evaluate_condition, evaluate_skip_marks, evaluate_xfail_marks

from shardgate_compat.audit.branches import Branches
from shardgate_compat.audit.environment import conditions_in, with_variables
from shardgate_compat.audit.reach import Reach
from shardgate_compat.audit.record import ELSEWHERE, MAY_BE_HOLLOW, XFAIL, Entry, expected_to_fail
from shardgate_compat.audit.sandbox import Sandbox
from shardgate_compat.audit.source import (
    SKIPS_AT,
    assigned,
    definition,
    first_lines,
    name_of,
    parsed,
    unwrapped,
)
from shardgate_compat.audit.values import UNKNOWN, Scope, SideEffects, Value, known
from shardgate_compat.audit.versions import is_outgrown, stale_reason
from shardgate_compat.audit.walk import Decided, Walk
from shardgate_compat.ranks_marker import read_marker, world_of

#: A launcher sets these for its ranks.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_SIZE")
_EMPTY_BODY = ("RESUME", "NOP", "LOAD_CONST", "RETURN_CONST", "RETURN_VALUE")


def function_of(item: Any) -> Any:
    """As the class holds it: torch's multi-process tests replace the instance's with a launcher."""
    name = getattr(item, "originalname", item.name)
    if getattr(item, "cls", None) and issubclass(item.cls, unittest.TestCase):
        return getattr(item.cls, name, None)
    return getattr(item, "obj", None) if isinstance(item, pytest.Function) else None


def place_of(item: pytest.Item) -> tuple[str, int]:
    chain = unwrapped(function_of(item))
    if chain and (node := definition(chain[-1].__code__)):
        return chain[-1].__code__.co_filename, node.lineno
    return str(item.path), first_lines(str(item.path)).get(getattr(item, "originalname", ""), 1)


def predict(item: pytest.Item, branches: Branches, sandbox: Sandbox, reach: Reach) -> Entry:
    """The entry has an absolute path, and lacks the test's name."""
    test = _Test(item, SideEffects(sandbox), reach)
    entry = Entry("", "runs", "", *place_of(item))
    try:
        test.check_marks(branches)
        if isinstance(item, pytest.Function):
            test.set_up()
            test.call()
    except Decided as decided:
        entry = decided.entry if decided.entry.state == "runs" else with_variables(decided.entry)
    # A test that does not skip for certain may have skipped before that.
    if entry.state != "skipped" and not (entry.state == "unknown" and entry.cause):
        doubt = test.walk.doubt
        if doubt and entry.state == "hollow":
            doubt = doubt._replace(cause=entry.cause or MAY_BE_HOLLOW)
        entry = doubt or entry
    return _with_xfail(item, entry) if entry.state in ("runs", "unknown") else entry


def _with_xfail(item: pytest.Item, entry: Entry) -> Entry:
    """A failure that is expected under a condition shows no more than a skip under that condition."""
    marks = [] if item.config.option.runxfail else list(item.iter_markers("xfail"))
    is_known = any(
        getattr(holder, "__unittest_expecting_failure__", False)
        for holder in (function_of(item), getattr(item, "cls", None))
    )
    for mark in marks:
        conditions = (mark.kwargs["condition"],) if "condition" in mark.kwargs else mark.args
        is_known |= not conditions
        for holds, reason in (evaluate_condition(item, mark, condition) for condition in conditions):
            if holds:
                return Entry("", "skipped", expected_to_fail(reason), *place_of(item))
    return entry._replace(cause=XFAIL) if is_known else entry


def _is_stand_in(function: Any, item: Any) -> bool:
    """Whether it has another name than the test, and does nothing but return a constant."""
    if function.__code__.co_name.startswith("test") or not item.originalname.startswith("test"):
        return False
    return all(step.opname in _EMPTY_BODY for step in dis.get_instructions(function.__code__))


class _Test:
    def __init__(self, item: Any, effects: SideEffects, reach: Reach) -> None:
        self._item, self._effects, self._reach = item, effects, reach
        self._owner = getattr(item, "cls", None)
        self._is_case = self._owner is not None and issubclass(self._owner, unittest.TestCase)
        self._params = getattr(getattr(item, "callspec", None), "params", {})
        self._fixtures = {"pytestconfig": known(item.config)}
        self.walk = Walk(effects, reach, self._owner, self._fixture)

    def check_marks(self, branches: Branches) -> None:
        item = self._item
        if skip := evaluate_skip_marks(item):
            self._skip(skip.reason)
        if (xfail := evaluate_xfail_marks(item)) and not xfail.run and not item.config.option.runxfail:
            self._skip(xfail.reason or "it is marked xfail(run=False)")
        # pytest heeds a class's unittest decorator only in a TestCase.
        function = function_of(item)
        for holder in (self._owner if self._is_case else None, function):
            if getattr(holder, "__unittest_skip__", False):
                self._skip(str(getattr(holder, "__unittest_skip_why__", "")))
        if (ranks := read_marker(item)) and ranks.device == "cuda" and not ranks.cpu_fallback:
            world = world_of(item)
            if branches.ask(lambda profile: profile.count < world):
                self._skip(f"needs {world} GPU{'s' if world > 1 else ''}")

    def set_up(self) -> None:
        item = self._item
        for hook in reversed(item.ihook.pytest_runtest_setup.get_hookimpls()):
            self._prepare(hook.function, {"item": known(item)})
        for name in ("setUpModule", "setup_module", *(() if self._owner else ("setup_function",))):
            self._prepare(vars(item.module).get(name), {"function": known(item.obj)})
        for name in ("setUpClass", "setup_class") if self._owner else ():
            self._prepare(getattr(self._owner, name, None), {"cls": known(self._owner)})
        for name in item.fixturenames:
            self._fixture(name)
        for name in ("setup_method", "setUp") if self._owner else ():
            self._prepare(getattr(item.instance, name, None), {"method": known(item.obj)})

    def call(self) -> None:
        item, function = self._item, function_of(self._item)
        named = {name: self._fixture(name) for name in item._fixtureinfo.argnames}
        if getattr(self._owner, "is_dist_test", False) and hasattr(self._owner, "_launch_procs"):
            self._launch(item.instance, self._worlds(named))
            self._effects.patched.update(_RANK_VARIABLES)
        else:
            for hook in reversed(item.ihook.pytest_runtest_call.get_hookimpls()):
                self._prepare(hook.function, {"item": known(item)})
            if getattr(self._owner, "is_dist_test", False):
                self._prepare(getattr(item.instance, "__call__", None), {"request": self._request("")})  # noqa: B004
        if isinstance(function, pytest.MarkDecorator):
            reason = (
                f"pytest.mark.{function.name} stands above a decorator that returns nothing, such as "
                "parameterized.expand. So the mark is collected as a test, and the generated tests lack it"
            )
            raise Decided(Entry("", "hollow", reason, *place_of(item), ELSEWHERE))
        if (chain := unwrapped(function)) and _is_stand_in(chain[-1], item):
            reason = "a decorator replaces it with a function that does nothing"
            raise Decided(Entry("", "hollow", reason, *place_of(item), ELSEWHERE))
        if not chain or not definition(chain[-1].__code__):
            if chain and self._reach.may_skip(chain[-1], self._owner):
                raise Decided(Entry("", "unknown", "its source cannot be read", *place_of(item)))
            return
        own = [item.instance] if self._is_case else [function.__self__] if inspect.ismethod(function) else []
        self.walk.test(function, list(map(known, own)), named)

    def _worlds(self, named: dict[str, Value]) -> Sequence[int]:
        """Of a DeepSpeed test: its mark, or else its parameter, or else its class's attribute."""
        marks = [mark for mark in getattr(self._item.function, "pytestmark", ()) if mark.name == "world_size"]
        given = named.get("world_size", UNKNOWN).otherwise(self._item.instance.world_size)
        worlds = marks[0].args[0] if marks else given
        return [worlds] if isinstance(worlds, int) else list(worlds)

    def _launch(self, launcher: Any, worlds: Sequence[int]) -> None:
        """DeepSpeed's launcher skips if there are too few devices. Its other skips are those of the ranks."""
        function = launcher._launch_procs.__func__
        code = function.__code__
        scope = Scope(self._effects, function.__globals__, {})
        if "get_accelerator" not in function.__globals__:
            for world in worlds:
                self.walk.prepare(function, [known(launcher), known(world)], {})
            return
        node = definition(code)
        guard = node and next((statement for statement in node.body if isinstance(statement, ast.If)), node)
        place = code.co_filename, guard.lineno if guard else code.co_firstlineno
        if not scope.later(_IS_AVAILABLE).get():
            if getattr(launcher, "requires_cuda_env", False):
                raise Decided(Entry("", "skipped", "only supported in accelerator environments.", *place))
        elif (count := scope.later(_DEVICE_COUNT).get()) < max(worlds):
            reason = f"its world size is {max(worlds)}, and the launcher finds {count}"
            raise Decided(Entry("", "skipped", reason, *place))

    def _prepare(self, function: Any, named: dict[str, Value]) -> Value:
        chain = unwrapped(function)
        if not chain or not (self._reach.may_skip(chain[-1], self._owner) or self._reach.is_suite(chain[-1])):
            return UNKNOWN
        own = [known(function.__self__)] if inspect.ismethod(function) else []
        return self.walk.prepare(chain[-1], own, named)

    def _fixture(self, name: str) -> Value:
        if name == "request":
            return self._request("")
        if name not in self._fixtures:
            self._fixtures[name] = UNKNOWN
            item = self._item
            found = item._fixtureinfo.name2fixturedefs.get(name)
            self._follow(name, found or item.session._fixturemanager.getfixturedefs(name, item) or ())
        return self._fixtures[name]

    def _follow(self, name: str, definitions: Sequence[Any]) -> None:
        """A fixture that asks for its own name gets the one that it overrides."""
        if not definitions:
            return
        fixture = definitions[-1]
        if name in fixture.argnames:
            self._follow(name, definitions[:-1])
        function = fixture.func
        if name in self._params and getattr(function, "__name__", "") == "get_direct_param_fixture_func":
            self._fixtures[name] = known(self._params[name])
            return
        named = {
            wanted: self._request(name) if wanted == "request" else self._fixture(wanted)
            for wanted in fixture.argnames
        }
        if getattr(function, "is_dist_fixture", False):
            self._launch(function, [function.world_size])
            self._prepare(function.run.__get__(function), named)
            return
        if inspect.ismethod(function) and isinstance(self._item.instance, type(function.__self__)):
            function = function.__func__.__get__(self._item.instance)
        self._fixtures[name] = self._prepare(function, named)

    def _request(self, fixture: str) -> Value:
        item = self._item
        shared = ("config", "session", "module", "cls", "instance", "function", "keywords", "fixturenames")
        request = SimpleNamespace(node=item, **{name: getattr(item, name) for name in shared})
        request.getfixturevalue = lambda name: self._fixtures.get(name, UNKNOWN).get()
        if fixture in self._params:
            request.param = self._params[fixture]
        return known(request)

    def _skip(self, reason: str) -> None:
        entry = Entry("", "skipped", reason or "it skips with no reason", *place_of(self._item))
        if reason.startswith("got empty parameter set"):
            raise Decided(entry._replace(cause="empty-parameters"))
        decorators = list(self._decorators())
        conditions = []
        for decorator, scope in decorators:
            for call in ast.walk(decorator):
                if not (isinstance(call, ast.Call) and name_of(call) in SKIPS_AT and call.args):
                    continue
                condition, skips_at = call.args[0], SKIPS_AT[name_of(call)]
                if is_outgrown(condition, scope, skips_at):
                    raise Decided(entry._replace(reason=stale_reason(condition), cause="stale-version"))
                if scope.truth(condition) is skips_at:
                    conditions.append((condition, scope.globals.get("__file__", "")))
        helpers = [
            scope.peek(node.func if isinstance(node, ast.Call) else node) for node, scope in decorators
        ]
        helpers += (hook.function for hook in self._item.ihook.pytest_collection_modifyitems.get_hookimpls())
        for code in (function.__code__ for helper in helpers for function in unwrapped(helper)[-1:]):
            if node := definition(code):
                conditions += ((test, code.co_filename) for test in conditions_in(node, reason))
        raise Decided(with_variables(entry, conditions))

    def _decorators(self) -> Iterator[tuple[ast.expr, Scope]]:
        """Those on the test, its class and its module, as they are written."""
        if not (chain := unwrapped(function_of(self._item))) or not (node := definition(chain[-1].__code__)):
            return
        space, tree = chain[-1].__globals__, parsed(chain[-1].__code__.co_filename)
        classes = (
            statement for statement in (tree.body if tree else ()) if isinstance(statement, ast.ClassDef)
        )
        written = [*node.decorator_list, ast.Name("pytestmark")]
        written += (mark for owner in classes if node in owner.body for mark in owner.decorator_list)
        for decorator in written:
            found = (isinstance(decorator, ast.Name) and assigned(decorator.id, space)) or (decorator, space)
            yield found[0], Scope(self._effects, found[1], {})


_IS_AVAILABLE = ast.parse("get_accelerator().is_available()", mode="eval").body
_DEVICE_COUNT = ast.parse("get_accelerator().device_count()", mode="eval").body
