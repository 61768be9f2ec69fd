"""Whether a test that passes has tested anything, judged from the statements that it ran.

A real run and a prediction both fill a `Trace`, so one rule judges both. A *check* is an assertion, or a
call that is named like one. A *guard* is a statement that can leave others out. A test has run if it
reached a check, or if no guard left out any of its work.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

from shardgate_compat.audit.flow import blocks_of, conditional_calls, head_of, mentions_skip, statements_after
from shardgate_compat.audit.record import MAY_BE_HOLLOW, Entry
from shardgate_compat.audit.source import (
    Function,
    calls_in,
    executed,
    fails,
    has_check,
    is_about_machine,
    is_check,
    is_failure,
    is_idle,
    is_work,
    name_of,
    quoted,
)


class _Place(NamedTuple):
    code: CodeType
    function: Function


@dataclass(frozen=True)
class _Gap:
    guard: ast.stmt
    left_out: Sequence[ast.stmt]
    #: What the guard ran in its place.
    taken: Sequence[ast.stmt]
    is_jump: bool = False


class Trace:
    """Of a test's decorators until its body starts, and then of the body and the suite's helpers."""

    def __init__(self) -> None:
        self.is_in_body = False
        self.is_checked = False
        #: A guard that a prediction could not decide. It counts unless a check is sure to be reached.
        self.doubt: Entry | None = None
        #: Whether a prediction has met a loop over the test's data. What is asked next is about that data.
        self._has_data = False
        self._ran: dict[ast.stmt, _Place] = {}
        self._latest: dict[Function, ast.stmt] = {}
        #: The names of the functions whose statements are here. Calling one is no work in itself.
        self._entered: set[str] = set()

    def start_body(self) -> None:
        if not self.is_in_body:
            self.is_in_body = True
            self._ran.clear()
            self._latest.clear()

    def add(self, statement: ast.stmt, function: Function, code: CodeType) -> None:
        previous = self._latest.get(function)
        self._latest[function] = statement
        self._entered.add(function.name)
        self._ran.setdefault(statement, _Place(code, function))
        # Only when a statement is over is it known whether its `check_x()` was a helper of the suite.
        if previous and previous is not statement and self._checks(previous):
            self.is_checked = True

    def end(self) -> None:
        self.is_checked = any(map(self._checks, self._ran))

    @property
    def has_acted(self) -> bool:
        return any(map(self._acts, self._ran))

    def may_leave_out(self, guard: ast.stmt, blocks: list[list[ast.stmt]], function: Function) -> bool:
        """Whether a guard that cannot be decided puts the test in doubt. Most only look at its data."""
        ways = [block for block in blocks if not (block and _ends_test(block[-1]))]
        exits = [block for block in ways if block and _is_bare_exit(block[-1])]
        left_out = [statement for block in ways for statement in block]
        if exits:
            left_out += statements_after(function, guard)
        has_idle_way = any(not any(map(has_check if way in exits else is_work, way)) for way in ways)
        if not has_idle_way or not any(map(is_work, left_out)) or "rank" in quoted(head_of(guard)).lower():
            return False
        if is_about_machine(head_of(guard)):
            return True
        if isinstance(guard, ast.For | ast.AsyncFor):
            self._has_data = True
            return False
        return not (self._has_data or self.has_acted) or any(
            isinstance(block[-1], ast.Return) for block in exits
        )

    def verdict(self) -> Entry | None:
        """None if the test has run. The entry lacks the test's name, and has an absolute path."""
        self.end()
        if self.is_checked:
            return None
        entries = [entry for gap in self._gaps() if (entry := self._judge(gap))]
        hollow = next((entry for entry in entries if entry.state == "hollow"), None)
        return self.doubt or hollow or next(iter(entries), None)

    def _checks(self, statement: ast.stmt) -> bool:
        if not self.is_in_body:
            return False
        calls = [call for call in _calls(statement) if name_of(call) not in self._entered]
        if isinstance(statement, ast.Assert) or is_failure(statement) or any(map(is_check, calls)):
            return not self._is_precondition(statement)
        return False

    def _is_precondition(self, check: ast.stmt) -> bool:
        """Whether it stands in a helper that has yet to call the function that it was given."""
        code, function = self._ran[check]
        if function is next(iter(self._ran.values())).function:
            return False
        given = {*_arguments(function), *code.co_freevars}
        pending = [statement for statement in statements_after(function, check) if statement not in self._ran]
        callees = [call.func for statement in pending for call in _calls(statement)]
        return any(isinstance(callee, ast.Name) and callee.id in given for callee in callees)

    def _acts(self, statement: ast.stmt) -> bool:
        """Whether it makes a call that could be the test's point, if only to prepare a value."""
        if blocks_of(statement) or isinstance(statement, ast.Assert):
            return False
        calls = calls_in(statement)
        if not calls or is_idle(calls[-1]):  # The outermost comes last.
            return False
        return name_of(calls[-1]) not in self._entered

    def _gaps(self) -> Iterator[_Gap]:
        for guard, place in self._ran.items():
            taken = [inner for block in blocks_of(guard) for inner in block if inner in self._ran]
            handlers = [handler.body for handler in getattr(guard, "handlers", ())]
            for block in blocks_of(guard):
                if block not in handlers and not any(inner in self._ran for inner in block):
                    yield _Gap(guard, block, taken)
            if any(isinstance(inner, ast.Return | ast.Continue | ast.Break) for inner in taken):
                later = statements_after(place.function, guard)
                yield _Gap(guard, [inner for inner in later if inner not in self._ran], taken, is_jump=True)
            if isinstance(guard, ast.Expr) and conditional_calls(guard) and not name_of(guard.value):
                yield _Gap(guard, [], [])  # Such as `enough and run()`. Lines do not show what it ran.

    def _judge(self, gap: _Gap) -> Entry | None:
        code, function = self._ran[gap.guard]
        file = code.co_filename
        condition = quoted(head_of(gap.guard))
        reason = f"it reaches no check, and `{condition}` may leave out what it is meant to test"
        unknown = Entry("", "unknown", reason, file, gap.guard.lineno, MAY_BE_HOLLOW)
        if isinstance(gap.guard, ast.Expr):
            return unknown
        work = [statement for statement in gap.left_out if is_work(statement) and not fails(statement)]
        lost_check = any(map(has_check, work))
        has_begun = self.has_acted or any(isinstance(statement, ast.Assert) for statement in self._ran)
        if not work or (has_begun and _picks_by_argument(gap.guard, function)):
            return None
        ran = list(self._ran)
        position = ran.index(gap.guard)
        before, after = ran[:position], ran[position + 1 :]
        if not lost_check and self._has_other_way(gap, after):
            return None
        if any(map(self._acts, after)):
            return unknown
        has_worked = any(self._acts(statement) and is_work(statement) for statement in before)
        if has_worked and not lost_check and not gap.is_jump:
            return unknown
        return Entry("", "hollow", f"`{condition}` ends it before anything is checked", file, unknown.line)

    def _has_other_way(self, gap: _Gap, after: Sequence[ast.stmt]) -> bool:
        """Whether the guard chooses between two ways to do a thing, or to compute a helper's result."""
        if not gap.is_jump and any(map(is_work, gap.taken)):
            return True
        place = self._ran[gap.guard]
        returns = [last for last in after if isinstance(last, ast.Return) and self._ran[last] == place]
        return any(last.value and not isinstance(last.value, ast.Constant) for last in returns)


def _calls(statement: ast.stmt) -> Sequence[ast.Call]:
    """Its own, and not those of its blocks."""
    if isinstance(statement, ast.With | ast.AsyncWith):
        return [call for item in statement.items for call in calls_in(item)]
    return () if blocks_of(statement) else calls_in(statement)


def _ends_test(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Raise) or fails(statement) or mentions_skip(statement)


def _is_bare_exit(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Return):
        return statement.value is None or isinstance(statement.value, ast.Constant)
    return isinstance(statement, ast.Continue | ast.Break)


def _picks_by_argument(guard: ast.stmt, function: Function) -> bool:
    """Whether it reads only its function's arguments, as `if should_raise:` does."""
    condition = head_of(guard)
    if condition is guard or is_about_machine(condition):
        return False
    nodes = list(executed(condition))
    owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    callees = {call.func for call in calls_in(condition)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    values = {name.id for name in names if name not in owners and name not in callees}
    arguments = _arguments(function)
    return values <= arguments and any(name.id in arguments for name in names)


def _arguments(function: Function) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)} - {"self"}
