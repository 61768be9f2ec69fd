"""Follows a test through its source, to see whether it meets a skip or an early return. It runs no test.

Only the conditions of guards are evaluated, in the suite's live modules. One that cannot be decided
leaves a doubt, and both of its branches are followed. The statements on the way go into a `Trace`.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any, Literal

import pytest

from shardgate_compat.audit.bindings import arguments_of, assign, bind, forget, merge, parameters, run_import
from shardgate_compat.audit.flow import (
    blocks_of,
    conditional_calls,
    gives_up,
    head_of,
    is_import_attempt,
    is_skip_exit,
    jumps,
    mentions_skip,
    names_shared,
    passes_on_skip,
)
from shardgate_compat.audit.reach import Reach, closure_of
from shardgate_compat.audit.record import ELSEWHERE, MAY_BE_HOLLOW, SUBTESTS, Entry, State, skips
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
from shardgate_compat.audit.trace import Trace
from shardgate_compat.audit.values import UNKNOWN, Scope, SideEffects, Value, known
from shardgate_compat.audit.versions import is_outgrown, stale_reason

_MOST_CALLS_DEEP, _MOST_TURNS = 12, 32
_UNCHANGING = (int, float, str, tuple, range, type, ModuleType, FunctionType)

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


class Walk:
    """Of one test. Its methods raise `Decided` when they meet a certain end."""

    def __init__(
        self, effects: SideEffects, reach: Reach, owner: type | None, fixture: Callable[[str], Value]
    ) -> None:
        self._effects, self._reach, self._owner, self._fixture = effects, reach, owner, fixture
        #: The first end that may or may not be met.
        self.doubt: Entry | None = None
        #: The undecided condition under which the present statement runs.
        self._unless: Entry | None = None
        self._stack: list[Any] = []
        self._chain: list[Any] = []
        self._given: dict[str, Value] = {}
        self._entered: set[Any] = set()
        self._trace = Trace()
        #: False outside the test, and under an undecided guard that may leave out its checks.
        self._is_tracing = False
        #: The names that calls so far have been given, and may have changed.
        self._shared: set[str] = set()
        #: For each subtest so far, its skip or None.
        self._subtests: list[Entry | None] = []

    def prepare(self, function: Any, positional: Sequence[Value], named: _Named) -> Value:
        """Follow a fixture, a hook or a setUp. Returns what it gives."""
        with self._tracing(False):
            return self._enter(function, positional, named, True, "fixture")

    def test(self, function: Any, positional: Sequence[Value], named: _Named) -> None:
        """Follow the wrappers, and then the body."""
        self._chain, self._given = unwrapped(function), dict(named)
        if self._chain and positional and (node := definition(self._chain[-1].__code__)):
            self._given |= {
                argument.arg: positional[0] for argument in (*node.args.posonlyargs, *node.args.args)[:1]
            }
        body = definition(self._chain[-1].__code__)
        # A wrapper can claim the test's own place in the source, as that of hypothesis does.
        wrappers = [wrapper for wrapper in self._chain[:-1] if definition(wrapper.__code__) is not body]
        for layer in (*wrappers, self._chain[-1]):
            # A wrapper can hand the test to something that cannot be followed, such as a process.
            if layer not in self._entered:
                self._effects.patched.update(
                    getattr(p, "attribute", "") for p in getattr(layer, "patchings", ())
                )
                with self._tracing(True):
                    self._enter(layer, positional, named, layer is self._chain[0], "wrapper")
                if not self._trace.is_in_body:
                    self._judge()
        if None in self._subtests or not self._subtests:
            self._judge()
        if (skipped := list(filter(None, self._subtests))) and not self.doubt:
            runs = None in self._subtests or (body and asserts_beside_subtests(body))
            entry = skipped[-1]._replace(reason=skips(skipped[-1].reason, len(skipped)))
            raise Decided(entry._replace(state="runs", cause=SUBTESTS) if runs else entry)

    def _judge(self) -> None:
        if entry := self._trace.verdict():
            raise Decided(entry)

    @property
    def _seeks_check(self) -> bool:
        return self._is_tracing and not self._trace.is_checked

    @contextlib.contextmanager
    def _tracing(self, is_on: bool) -> Iterator[None]:
        before, self._is_tracing = self._is_tracing, is_on
        try:
            yield
        finally:
            self._is_tracing = before

    def _is_traced(self, function: Any) -> bool:
        if not self._seeks_check:
            return False
        return function in self._chain or self._reach.is_own(function.__code__.co_filename)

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
            role = "test"
            self._trace.start_body()
            names |= {name: value for name, value in self._given.items() if names.get(name) is UNKNOWN}
            names[""] = next((names[argument.arg] for argument in node.args.args), UNKNOWN)
        frame = _Frame(function, node, Scope(self._effects, function.__globals__, names), role)
        unless = self._unless
        self._entered.add(function)
        self._stack.append(function)
        with self._tracing(self._is_tracing):
            self._block(node.body, frame)
        self._stack.pop()
        self._unless = unless
        if role == "test":
            self._is_tracing = False  # What a decorator does afterwards is no part of the test.
        return frame.result

    def _block(self, statements: Sequence[ast.stmt], frame: _Frame) -> _Flow:
        for statement in statements:
            if self._is_traced(frame.function):
                self._trace.add(statement, frame.node, frame.function.__code__)
            elif frame.role in ("test", "helper") and not self._may_skip(frame.function):
                return "next"  # Nothing that follows can change the answer.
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
        scope = frame.scope
        if isinstance(statement, ast.Raise):
            if (error := statement.exc) and "skip" in ast.unparse(error).partition("(")[0].lower():
                self._skip(error, frame)
            return "raise"
        if self._calls(statement, frame):
            return "raise"
        self._share(statement)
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
            if call in conditional_calls(node):
                with self._doubting(node, frame), self._tracing(False):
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
        elif not self._follow(callee, call, scope):
            for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
                given = scope.peek(argument)
                if isinstance(given, FunctionType | MethodType) and self._is_traced(unwrapped(given)[-1]):
                    self._hand_over(unwrapped(given)[-1], call, frame)
        return False

    def _follow(self, callee: Any, call: ast.Call, scope: Scope) -> bool:
        """Returns whether the callee was worth following."""
        if not isinstance(callee, FunctionType | MethodType) or not (chain := unwrapped(callee)):
            return False
        is_wrapped = chain[0] in self._chain
        function = chain[0] if is_wrapped or self._is_traced(chain[0]) else chain[-1]
        if not (is_wrapped or self._may_skip(function) or self._is_traced(function)):
            return False
        positional, named, is_whole = arguments_of(call, scope)
        own = [known(callee.__self__)] if isinstance(callee, MethodType) else []
        self._enter(function, own + positional, named, is_whole, "wrapper" if is_wrapped else "helper")
        return True

    def _hand_over(self, function: Any, call: ast.Call, frame: _Frame) -> None:
        if function not in self._chain and not is_idle(call):
            with self._aside(call, frame):
                self._enter(function, [], {}, False, "helper")

    @contextlib.contextmanager
    def _aside(self, node: ast.AST, frame: _Frame) -> Iterator[None]:
        """For a function that other code may call, in any process. It can raise a doubt, and settles none."""
        outer, self._trace = self._trace, Trace()
        self._trace.start_body()
        with self._doubting(node, frame), self._tracing(not outer.is_checked):
            yield
        if not outer.doubt and (entry := self._trace.verdict()):
            outer.doubt = entry._replace(state="unknown", cause=ELSEWHERE)
        self._trace = outer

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
        chains = (unwrapped(callee) for callee in callees if isinstance(callee, FunctionType | MethodType))
        return any(
            function in self._chain or self._may_skip(function) for chain in chains for function in chain
        )

    def _matters(self, node: ast.stmt, frame: _Frame) -> bool:
        if self._is_traced(frame.function) and (is_work(node) or calls_in(node)):
            return True
        return jumps(node) or self._can_skip(node, frame.scope)

    def _share(self, node: ast.stmt) -> None:
        self._shared |= names_shared(node)

    def _reads_results(self, guard: ast.stmt, scope: Scope) -> bool:
        """Whether it asks about what the test's own calls have made, which only running them can tell."""
        if is_about_machine(head_of(guard)) or self._can_skip(guard, scope):
            return False
        names = [name for name in ast.walk(head_of(guard)) if isinstance(name, ast.Name)]
        return any(
            name.id in self._shared and not isinstance(scope.peek(name), _UNCHANGING) for name in names
        )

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
                    *(value.get() for value in positional), **{k: v.get() for k, v in named.items()}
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
        with self._effects.perhaps():
            yield
        self._unless = before

    def _if(self, node: ast.If, frame: _Frame) -> _Flow:
        self._calls(node.test, frame)
        if is_failure(node):
            return "next"
        if not self._matters(node, frame):
            bind(node, frame.scope)
            return "next"
        is_open = self._is_traced(frame.function) and not self._may_skip(frame.function)
        outcome = None if is_open and self._reads_results(node, frame.scope) else frame.scope.truth(node.test)
        forget(node.test, frame.scope)
        if outcome is None:
            return self._either(node, [node.body, node.orelse], frame)
        frame.guards.append((node.test, outcome))
        flow = self._block(node.body if outcome else node.orelse, frame)
        frame.guards.pop()
        return flow

    def _either(self, node: ast.stmt, blocks: list[list[ast.stmt]], frame: _Frame) -> _Flow:
        """One of the blocks runs, and there is no telling which."""
        guard = node.test if isinstance(node, ast.If) else node
        is_risky = self._is_traced(frame.function) and self._trace.may_leave_out(node, blocks, frame.node)
        if is_risky:
            self._trace.doubt = self._trace.doubt or _undecided(guard, frame)._replace(cause=MAY_BE_HOLLOW)
        scope, flows, going_on = frame.scope, [], []
        for block in blocks:
            frame.scope = scope.copy()
            with self._doubting(guard, frame), self._tracing(self._is_tracing and not is_risky):
                flows.append(self._block(block, frame))
            if flows[-1] == "next":
                going_on.append(frame.scope)
        frame.scope = scope
        merge(scope, going_on)
        if jumped := [flow for flow in flows if flow not in ("next", "raise")]:
            # The rest of this function may not be reached.
            self._unless = self._unless or _undecided(guard, frame)
        if is_risky and jumps(node):
            self._is_tracing = False
        return "next" if going_on else next(iter(jumped), "raise")

    def _for(self, node: ast.For | ast.AsyncFor, frame: _Frame) -> _Flow:
        self._calls(node.iter, frame)
        scope = frame.scope
        is_guard = self._is_traced(frame.function) and is_work(node) and not self._reads_results(node, scope)
        if not is_guard and not self._can_skip(node, scope):
            return self._opaque(node, frame)
        items = Value(lambda: self._first_items(scope.later(node.iter).get(), node.iter)).otherwise(None)
        if items is None or len(items) > _MOST_TURNS:
            return self._opaque(node, frame)
        for item in items:
            assign(node.target, known(item), scope)
            if (flow := self._block(node.body, frame)) not in ("next", "continue"):
                return "next" if flow == "break" else flow
        return self._block(node.orelse, frame)

    def _first_items(self, iterable: Any, written: ast.expr) -> list[Any] | None:
        if isinstance(iterable, Iterator) and not isinstance(written, ast.Call | ast.GeneratorExp):
            return None  # Reading it would use it up for the next test.
        return list(
            self._effects.sandbox.call("list", lambda: [*itertools.islice(iterable, _MOST_TURNS + 1)])
        )

    def _with(self, node: ast.With | ast.AsyncWith, frame: _Frame) -> _Flow:
        for item in node.items:
            if self._calls(item, frame):
                return "raise"
            forget(item, frame.scope)
        names = [name_of(item.context_expr).lower() for item in node.items]
        if "suppress" in names and has_check(node):
            self._doubt_swallowed(node, frame)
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
            flow = self._block(bad if failed else good, frame)
        else:
            flow = self._block([*node.body, *node.orelse], frame)
            result = frame.result
            for handler in node.handlers:
                if self._can_skip(handler, frame.scope) and not passes_on_skip(handler):
                    with self._tracing(False):
                        self._either(node, [handler.body, []], frame)
                forget(handler, frame.scope)
            frame.result = result
        # What a fixture does after its yield comes after the test.
        return flow if flow != "next" else self._block(node.finalbody, frame)

    def _doubt_swallowed(self, node: ast.Try | ast.With | ast.AsyncWith, frame: _Frame) -> None:
        """A test that starts by trying the machine, and passes if that fails, may test nothing."""
        if self._is_traced(frame.function) and (tries := list(filter(is_about_machine, node.body))):
            self._trace.doubt = self._trace.doubt or _undecided(tries[0], frame)._replace(cause=MAY_BE_HOLLOW)
            self._is_tracing = False

    def _define(self, node: Function, frame: _Frame) -> _Flow:
        """There is no telling whether an inner function will be called."""
        frame.scope.names[node.name] = UNKNOWN
        self._share(node)
        for decorator in node.decorator_list:
            if self._can_skip(
                decorator if isinstance(decorator, ast.Call) else ast.Call(decorator, [], []), frame.scope
            ):
                self._end(_undecided(decorator, frame))
        # A fixture may give it to the test.
        is_own = self._reach.is_own(frame.function.__code__.co_filename) and not self._trace.is_checked
        if is_own or any(self._can_skip(statement, frame.scope) for statement in node.body):
            inner = _Frame(frame.function, node, frame.scope.copy(), "fixture")
            inner.scope.names.update(
                {argument.arg: UNKNOWN for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
            )
            with self._aside(node, frame):
                self._block(node.body, inner)
        return "next"

    def _opaque(self, node: ast.stmt, frame: _Frame) -> _Flow:
        """A statement whose blocks may run any number of times."""
        if isinstance(node, ast.ClassDef):
            frame.scope.names[node.name] = UNKNOWN
            return "next"
        forget(node, frame.scope)
        if self._matters(node, frame):
            unless = self._unless
            self._either(node, [*blocks_of(node), []], frame)
            if not any(isinstance(inner, ast.Return) for inner in executed(node)):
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
