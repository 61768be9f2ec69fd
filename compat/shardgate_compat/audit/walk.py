"""Follows a test through its source, to see whether it meets a skip or an early return. It runs no test.

Only the conditions of guards are evaluated, in the suite's live modules. One that cannot be decided
leaves a doubt, and both of its branches are followed.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any, Literal

import pytest

from shardgate_compat.audit.bindings import arguments_of, assign, bind, forget, merge, parameters, run_import
from shardgate_compat.audit.flow import (
    conditional_calls,
    gives_up,
    is_import_attempt,
    is_skip_exit,
    jumps,
    mentions_skip,
    passes_on_skip,
    statements_after,
)
from shardgate_compat.audit.reach import Reach, closure_of
from shardgate_compat.audit.record import ELSEWHERE, SUBTESTS, Entry, State, skips
from shardgate_compat.audit.source import (
    Function,
    asserts_beside_subtests,
    calls_in,
    definition,
    executed,
    has_check,
    is_about_machine,
    is_failure,
    is_idle,
    is_subtest,
    is_work,
    name_of,
    quoted,
    unwrapped,
)
from shardgate_compat.audit.values import UNKNOWN, Scope, Value, World, known
from shardgate_compat.audit.versions import is_outgrown, stale_reason

_MOST_CALLS_DEEP, _MOST_TURNS = 12, 32

_Named = Mapping[str, Value]
#: How a block ends. "raise" includes a skip that is in doubt.
_Flow = Literal["next", "return", "raise", "break", "continue"]


class Decided(Exception):
    """The test ends here. The entry lacks its name, and has an absolute path."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry


@dataclass
class _Frame:
    function: Any
    node: Function
    scope: Scope
    role: Literal["test", "wrapper", "helper", "fixture"]
    result: Value = UNKNOWN
    #: The conditions that lead here, each with its outcome.
    guards: list[tuple[ast.expr, bool]] = field(default_factory=list)

    def entry(self, state: State, reason: str, node: Any, cause: str = "") -> Entry:
        return Entry("", state, reason, self.function.__code__.co_filename, node.lineno, cause)


def hollow_reason(guard: ast.AST) -> str:
    text = quoted(guard.test if isinstance(guard, ast.If) else guard)
    return f"`{text}` ends it before anything is checked"


class Walk:
    """Of one test. Its methods raise `Decided` when they meet a certain end."""

    def __init__(
        self, world: World, reach: Reach, owner: type | None, fixture: Callable[[str], Value]
    ) -> None:
        self._world, self._reach, self._owner, self._fixture = world, reach, owner, fixture
        #: The first end that may or may not be met.
        self.doubt: Entry | None = None
        #: The undecided condition under which the present statement runs.
        self._unless: Entry | None = None
        self._stack: list[Any] = []
        self._chain: list[Any] = []
        self._given: dict[str, Value] = {}
        self._entered: set[Any] = set()
        #: True from the start of the test's body until it does some work.
        self._is_idle = False
        self._has_called = False
        #: The guard by which the test passed over its work, or may have.
        self._bypass: Entry | None = None
        #: For each subtest so far, its skip or None.
        self._subtests: list[Entry | None] = []

    def prepare(self, function: Any, positional: Sequence[Value], named: _Named) -> Value:
        """Follow a fixture, a hook or a setUp. Returns what it gives."""
        return self._enter(function, positional, named, True, "fixture")

    def test(self, function: Any, positional: Sequence[Value], named: _Named) -> None:
        """Follow the wrappers, and then the body."""
        self._chain, self._given = unwrapped(function), dict(named)
        if self._chain and positional and (node := definition(self._chain[-1].__code__)):
            self._given |= {each.arg: positional[0] for each in (*node.args.posonlyargs, *node.args.args)[:1]}
        for each in self._chain:
            # A wrapper can hand the test to something that cannot be followed, such as a process.
            if each not in self._entered:
                self._world.patched.update(
                    getattr(p, "attribute", "") for p in getattr(each, "patchings", ())
                )
                self._enter(each, positional, named, each is self._chain[0], "wrapper")
                if self._bypass and self._chain[-1] not in self._entered:
                    self._end(self._bypass)
        if (skipped := list(filter(None, self._subtests))) and not self.doubt:
            node = definition(self._chain[-1].__code__)
            runs = None in self._subtests or (node and asserts_beside_subtests(node))
            entry = skipped[-1]._replace(reason=skips(skipped[-1].reason, len(skipped)))
            raise Decided(entry._replace(state="runs", cause=SUBTESTS) if runs else entry)

    def _end(self, entry: Entry) -> None:
        if entry.state == "unknown":
            self.doubt = self.doubt or entry
        elif self._unless:
            self.doubt = self.doubt or self._unless
        else:
            raise Decided(entry)

    def _enter(
        self, function: Any, positional: Sequence[Value], named: _Named, is_whole: bool, role: Any
    ) -> Value:
        node = definition(function.__code__)
        if node is None or function in self._stack or len(self._stack) > _MOST_CALLS_DEEP:
            return UNKNOWN
        names = {name: known(value) for name, value in closure_of(function).items()}
        names |= parameters(function, node, positional, named, is_whole)
        if self._chain and function is self._chain[-1]:
            role, self._is_idle, self._has_called, self._bypass = "test", True, False, None
            names |= {name: value for name, value in self._given.items() if names.get(name) is UNKNOWN}
            names[""] = next((names[each.arg] for each in node.args.args), UNKNOWN)
        frame = _Frame(function, node, Scope(self._world, function.__globals__, names), role)
        unless = self._unless
        self._entered.add(function)
        self._stack.append(function)
        self._block(node.body, frame)
        self._stack.pop()
        self._unless = unless
        if role == "test":
            bypass, self._bypass = self._bypass if self._is_idle else None, None
            self._is_idle = False
            if bypass:
                self._end(bypass)
        return frame.result

    def _block(self, statements: Sequence[ast.stmt], frame: _Frame) -> _Flow:
        for statement in statements:
            if not (self._is_idle or frame.role in ("wrapper", "fixture") or self._may_skip(frame.function)):
                return "raise"  # Nothing that follows can change the answer.
            if (flow := self._statement(statement, frame)) != "next":
                return flow
        return "next"

    def _statement(self, statement: ast.stmt, frame: _Frame) -> _Flow:
        if isinstance(statement, ast.If):
            return self._if(statement, frame)
        if isinstance(statement, ast.For | ast.AsyncFor):
            return self._for(statement, frame)
        if isinstance(statement, ast.With | ast.AsyncWith):
            return self._with(statement, frame)
        if isinstance(statement, ast.Try):
            return self._try(statement, frame)
        if isinstance(statement, Function):
            return self._define(statement, frame)
        if isinstance(statement, ast.Break | ast.Continue):
            return "break" if isinstance(statement, ast.Break) else "continue"
        if hasattr(statement, "body") or isinstance(statement, ast.Match):
            return self._opaque(statement, frame)
        return self._simple(statement, frame)

    def _simple(self, statement: ast.stmt, frame: _Frame) -> _Flow:
        bypass, scope = self._bypass, frame.scope
        if isinstance(statement, ast.Raise):
            if (error := statement.exc) and "skip" in ast.unparse(error).partition("(")[0].lower():
                self._skip(error, frame)
            self._is_idle = False
            return "raise"
        if self._calls(statement, frame):
            return "raise"
        if is_work(statement) and self._bypass is bypass:
            self._is_idle = False
        given: ast.AST | None = statement.value if isinstance(statement, ast.Expr | ast.Assign) else statement
        if isinstance(given, ast.Return | ast.Yield):
            value = scope.later(given.value) if given.value else known(None)
            frame.result = UNKNOWN if self._unless else value
            return "return"
        bind(statement, scope)
        return "next"

    def _calls(self, node: ast.AST, frame: _Frame) -> bool:
        """Follow the calls in it. Returns whether one of them is a skip that is in doubt."""
        for call in calls_in(node):
            self._has_called |= not is_idle(call)
            if call in conditional_calls(node):
                with self._doubting(node, frame):
                    self._call(call, frame)
            elif self._call(call, frame):
                return True
        return False

    def _call(self, call: ast.Call, frame: _Frame) -> bool:
        name, scope = name_of(call), frame.scope
        callee = self._callee(call, scope)
        if name == "skipTest" or callee is pytest.skip or callee is pytest.xfail or is_skip_exit(call):
            self._skip(call, frame)
            return True
        if callee is pytest.importorskip:
            self._import_or_skip(call, frame)
        elif name == "getfixturevalue" and call.args:
            if isinstance(wanted := scope.later(call.args[0]).otherwise(None), str):
                self._fixture(wanted)
        elif chain := unwrapped(callee) if isinstance(callee, FunctionType | MethodType) else []:
            is_wrapped = chain[0] in self._chain
            function = chain[0] if is_wrapped else chain[-1]
            if is_wrapped or self._may_skip(function) or (self._is_idle and self._reach.is_suite(function)):
                positional, named, is_whole = arguments_of(call, scope)
                own = [known(callee.__self__)] if isinstance(callee, MethodType) else []
                self._enter(
                    function, own + positional, named, is_whole, "wrapper" if is_wrapped else "helper"
                )
        return False

    def _callee(self, call: ast.Call, scope: Scope) -> Any:
        found, name = scope.peek(call.func), name_of(call).lower()
        if found is None and ("skip" in name or "require" in name or name == "xfail"):
            return scope.later(call.func).otherwise(None)
        return found

    def _may_skip(self, function: Any) -> bool:
        return self._reach.may_skip(function, self._owner)

    def _can_skip(self, node: ast.AST, scope: Scope) -> bool:
        if mentions_skip(node):
            return True
        callees = (scope.peek(call.func) for call in calls_in(node))
        chains = (unwrapped(each) for each in callees if isinstance(each, FunctionType | MethodType))
        return any(
            function in self._chain or self._may_skip(function) for chain in chains for function in chain
        )

    def _matters(self, node: ast.stmt, frame: _Frame) -> bool:
        return jumps(node) or (self._is_idle and is_work(node)) or self._can_skip(node, frame.scope)

    def _skip(self, call: ast.expr, frame: _Frame) -> None:
        reason = cause = ""
        if not self._unless:
            if isinstance(call, ast.Call) and (given := [*call.args, *(k.value for k in call.keywords)]):
                # torch exits with the code of a skip that also holds its message.
                text = given[0]
                if is_skip_exit(call) and isinstance(text, ast.Attribute):
                    text = ast.Attribute(text.value, "message", ast.Load())
                reason = Value(lambda: str(frame.scope.later(text).get())).otherwise(quoted(given[0]))
            for test, outcome in frame.guards:
                if is_outgrown(test, frame.scope, outcome):
                    reason, cause = stale_reason(test), "stale-version"
        self._end(frame.entry("skipped", reason or "it skips with no reason", call, cause))

    def _import_or_skip(self, call: ast.Call, frame: _Frame) -> None:
        def attempt() -> str:
            positional, named, _ = arguments_of(call, frame.scope)
            try:
                pytest.importorskip(
                    *(each.get() for each in positional), **{k: v.get() for k, v in named.items()}
                )
            except pytest.skip.Exception as skipped:
                return str(skipped.msg)
            return ""

        if (reason := Value(attempt).otherwise(None)) is None:
            self._end(_undecided(call, frame))
        elif reason:
            self._end(frame.entry("skipped", reason, call))

    @contextlib.contextmanager
    def _doubting(self, node: ast.AST, frame: _Frame) -> Iterator[None]:
        before = self._unless
        self._unless = before or _undecided(node, frame)
        with self._world.perhaps():
            yield
        self._unless = before

    def _if(self, node: ast.If, frame: _Frame) -> _Flow:
        self._calls(node.test, frame)
        if is_failure(node):
            self._is_idle = False
            return "next"
        if not self._matters(node, frame):
            bind(node, frame.scope)
            return "next"
        outcome = frame.scope.truth(node.test)
        forget(node.test, frame.scope)
        if outcome is None:
            return self._either(node, [node.body, node.orelse], frame)
        frame.guards.append((node.test, outcome))
        flow = self._take(
            node, node.body if outcome else node.orelse, node.orelse if outcome else node.body, frame
        )
        frame.guards.pop()
        return flow

    def _take(self, node: ast.stmt, taken: list[ast.stmt], others: list[ast.stmt], frame: _Frame) -> _Flow:
        flow = self._block(taken, frame)
        if not self._bypass and self._passes_over(node, others, flow, frame):
            is_visible = frame.role == "test" and node in frame.node.body and isinstance(node, ast.If)
            self._bypass = frame.entry("hollow", hollow_reason(node), node, "" if is_visible else ELSEWHERE)
        return flow

    def _passes_over(self, node: ast.stmt, others: list[ast.stmt], flow: _Flow, frame: _Frame) -> bool:
        """Whether this way through the guard leaves out the test's work, with none done so far."""
        left = [*others, *(statements_after(frame.node, node) if flow == "return" else ())]
        if flow == "raise" or not left:
            return False
        if frame.role == "wrapper":
            callees = (frame.scope.peek(call.func) for each in left for call in calls_in(each))
            is_left_out = any(callee is each for callee in callees for each in self._chain)
            return (
                is_left_out and flow == "return" and frame.result.peek() is None and not self._is_called(node)
            )
        # After a real call, a guard that is about the test's data picks what to check.
        is_guard = not self._has_called or is_about_machine(node.test if isinstance(node, ast.If) else node)
        return self._is_idle and is_guard and any(map(is_work if frame.role == "test" else has_check, left))

    def _is_called(self, node: ast.stmt) -> bool:
        """Whether the wrapper's other way runs the test too, perhaps by other means."""
        returns = [each for each in executed(node) if isinstance(each, ast.Return)]
        return self._chain[-1] in self._entered or all(map(calls_in, returns))

    def _either(self, node: ast.stmt, blocks: list[list[ast.stmt]], frame: _Frame) -> _Flow:
        """One of the blocks runs, and there is no telling which."""
        guard = node.test if isinstance(node, ast.If) else node
        scope, was_idle, ways = frame.scope, self._is_idle, []
        for block in blocks:
            frame.scope, self._is_idle = scope.copy(), was_idle
            with self._doubting(guard, frame):
                flow = self._block(block, frame)
            others = [each for other in blocks if other is not block for each in other]
            is_hollow = "rank" not in quoted(guard).lower() and self._passes_over(node, others, flow, frame)
            ways.append((flow, frame.scope, self._is_idle, is_hollow and isinstance(node, ast.If)))
        frame.scope = scope
        going_on = [way for way in ways if way[0] == "next"]
        merge(scope, [way[1] for way in going_on])
        self._is_idle = any(way[3] for way in going_on) or all(way[2] for way in ways if way[0] != "raise")
        self._is_idle &= was_idle
        for flow, _, _, is_hollow in ways:
            if is_hollow and flow == "return" and frame.role != "helper":
                self._end(_undecided(guard, frame))
            elif is_hollow:
                self._bypass = self._bypass or _undecided(guard, frame)
        if any(way[0] in ("return", "break", "continue") for way in ways):
            # The rest of this function may not be reached.
            self._unless = self._unless or _undecided(guard, frame)
        return "next" if going_on else next((way[0] for way in ways if way[0] != "raise"), "raise")

    def _for(self, node: ast.For | ast.AsyncFor, frame: _Frame) -> _Flow:
        self._calls(node.iter, frame)
        is_guard = self._can_skip(node, frame.scope) or (self._is_idle and is_about_machine(node.iter))
        items: Any = frame.scope.later(node.iter).otherwise(None) if is_guard else None
        if type(items).__name__.partition("_")[0] not in ("list", "tuple", "range", "dict", "set"):
            return self._opaque(node, frame)
        if not hasattr(items, "__len__") or len(items) > _MOST_TURNS:
            return self._opaque(node, frame)
        for item in items:
            assign(node.target, known(item), frame.scope)
            if (flow := self._block(node.body, frame)) not in ("next", "continue"):
                return "next" if flow == "break" else flow
        return self._take(node, node.orelse, [] if items else node.body, frame)

    def _with(self, node: ast.With | ast.AsyncWith, frame: _Frame) -> _Flow:
        for item in node.items:
            if self._calls(item, frame):
                return "raise"
            forget(item, frame.scope)
        names = [name_of(item.context_expr).lower() for item in node.items]
        if "suppress" in names and has_check(node):
            self._doubt_swallowed(node, frame)
        self._is_idle &= not any(map(has_check, node.items))
        if any("raises" in name for name in names):
            forget(node, frame.scope)  # A skip in there is what is being tested.
            return "next"
        return self._subtest(node, frame) if is_subtest(node) else self._block(node.body, frame)

    def _subtest(self, node: ast.With | ast.AsyncWith, frame: _Frame) -> _Flow:
        """A skip in a subtest skips only that."""
        doubt, calls, guards = self.doubt, len(self._stack), len(frame.guards)
        try:
            flow = self._block(node.body, frame)
            self._subtests.append(None)
        except Decided as decided:
            flow = "next"
            self._subtests.append(decided.entry)
            del self._stack[calls:], frame.guards[guards:]
        if self.doubt and not doubt:
            self.doubt = self.doubt._replace(cause=SUBTESTS)
        return "next" if flow == "raise" else flow

    def _try(self, node: ast.Try, frame: _Frame) -> _Flow:
        if not is_import_attempt(node) and any(gives_up(handler, node) for handler in node.handlers):
            self._doubt_swallowed(node, frame)
        if not self._matters(node, frame) and not is_import_attempt(node):
            return self._opaque(node, frame)
        has_failed = Value(lambda: _import_fails(node, frame.scope)) if is_import_attempt(node) else UNKNOWN
        if (failed := has_failed.otherwise(None)) is not None:
            good, bad = [*node.body, *node.orelse], node.handlers[0].body
            flow = self._take(node, bad if failed else good, good if failed else bad, frame)
        else:
            flow = self._block([*node.body, *node.orelse], frame)
            is_idle, result = self._is_idle, frame.result
            for handler in node.handlers:
                if self._can_skip(handler, frame.scope) and not passes_on_skip(handler):
                    self._either(node, [handler.body, []], frame)
                forget(handler, frame.scope)
            self._is_idle, frame.result = is_idle, result
        # What a fixture does after its yield comes after the test.
        return flow if flow != "next" else self._block(node.finalbody, frame)

    def _doubt_swallowed(self, node: ast.Try | ast.With | ast.AsyncWith, frame: _Frame) -> None:
        """A test that starts by trying the machine, and passes if that fails, may test nothing."""
        if self._is_idle and frame.role == "test" and (tries := list(filter(is_about_machine, node.body))):
            self._end(_undecided(tries[0], frame))

    def _define(self, node: Function, frame: _Frame) -> _Flow:
        """There is no telling whether an inner function will be called."""
        frame.scope.names[node.name] = UNKNOWN
        for decorator in node.decorator_list:
            if self._can_skip(
                decorator if isinstance(decorator, ast.Call) else ast.Call(decorator, [], []), frame.scope
            ):
                self._end(_undecided(decorator, frame))
        if any(self._can_skip(each, frame.scope) for each in node.body):
            inner = _Frame(frame.function, node, frame.scope.copy(), "fixture")
            inner.scope.names.update(
                {each.arg: UNKNOWN for each in ast.walk(node.args) if isinstance(each, ast.arg)}
            )
            is_idle, self._is_idle = self._is_idle, False
            with self._doubting(node, frame):
                self._block(node.body, inner)
            self._is_idle = is_idle
        return "next"

    def _opaque(self, node: ast.stmt, frame: _Frame) -> _Flow:
        """A statement whose blocks may run any number of times."""
        if isinstance(node, ast.ClassDef):
            frame.scope.names[node.name] = UNKNOWN
            return "next"
        forget(node, frame.scope)
        self._is_idle &= not is_work(node)
        self._has_called |= bool(calls_in(node))
        if self._matters(node, frame):
            parts = [node, *getattr(node, "cases", ()), *getattr(node, "handlers", ())]
            blocks = [*(getattr(part, "body", []) for part in parts), getattr(node, "orelse", [])]
            unless = self._unless
            self._either(node, [*filter(None, blocks), []], frame)
            if not any(isinstance(each, ast.Return) for each in executed(node)):
                self._unless = unless
        return "next"


def _undecided(node: ast.AST, frame: _Frame) -> Entry:
    return frame.entry("unknown", f"`{quoted(node)}` cannot be decided without running the test", node)


def _import_fails(node: ast.Try, scope: Scope) -> bool:
    try:
        for statement in node.body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                run_import(statement, scope)
    except ImportError:
        return True
    return False
