"""Fills a `Trace` from a real call of a test. It stops at the first check, and is idle from then on."""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

from shardgate_compat.audit.flow import blocks_of
from shardgate_compat.audit.reach import Reach
from shardgate_compat.audit.source import Function, definition, executed
from shardgate_compat.audit.trace import Trace

_Tracer = Callable[[FrameType, Any, Any], Any]


class Watcher:
    """A context manager. Every event is passed on to the tracer that was there, such as coverage's."""

    def __init__(self, chain: Sequence[Any], reach: Reach) -> None:
        """`chain` goes from the outermost decorator to the test's body."""
        self.trace = Trace()
        #: Whether the test ran something whose lines do not show what it did.
        self.is_blind = False
        self._codes, self._reach = [function.__code__ for function in chain], reach
        self._previous = sys.gettrace()
        self._is_on = False
        #: How many calls of the body are under way.
        self._depth = 0

    def __enter__(self) -> Watcher:
        self._is_on = True
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._is_on and sys.gettrace() == self._on_call:
            sys.settrace(self._previous)
        elif self._is_on:  # The test has set a tracer of its own.
            self.is_blind = True
        self._is_on = False

    def _on_call(self, frame: FrameType, event: Any, value: Any) -> Any:
        theirs = None
        if self._previous:
            theirs = self._previous(frame, event, value)
            # coverage puts itself back whenever it is called.
            sys.settrace(self._on_call if self._is_on else self._previous)
        code = frame.f_code
        if code.co_name == "compile_wrapper":  # torch.compile rewrites what it runs, tracers included.
            self.is_blind = True
            self._stop()
        if not self._is_on or not self._follows(code) or not (function := definition(code)):
            return theirs
        if code is self._codes[-1]:
            self._depth += 1
            self.trace.start_body()
        return self._line_tracer(function, theirs)

    def _follows(self, code: CodeType) -> bool:
        if self._reach.is_own(code.co_filename) and (self._depth or not self.trace.is_in_body):
            return True
        return any(code is wrapper for wrapper in self._codes)

    def _line_tracer(self, function: Function, theirs: _Tracer | None) -> _Tracer:
        def on_event(frame: FrameType, event: str, value: Any) -> _Tracer:
            if theirs:
                theirs(frame, event, value)
            if self._is_on and (self._depth or not self.trace.is_in_body):
                self._note(frame, event, function)
            return on_event

        return on_event

    def _note(self, frame: FrameType, event: str, function: Function) -> None:
        statements = _statements_by_line(function).get(frame.f_lineno, [])
        if event == "return":
            statements = [statement for statement in statements if isinstance(statement, ast.Return)]
            self._depth -= frame.f_code is self._codes[-1]
        elif statements[1:] and isinstance(statements[0], ast.If | ast.For | ast.While):
            # A guard with its block on the same line. Only a return shows whether that ran.
            self.is_blind |= not isinstance(statements[1], ast.Return)
            statements = statements[:1]
        for statement in statements:
            self.trace.add(statement, function, frame.f_code)
        if self.trace.is_checked or self.is_blind:
            self._stop()


@functools.cache
def _statements_by_line(function: Function) -> dict[int, list[ast.stmt]]:
    """The outer ones first. A statement with blocks has the lines above its first block."""
    found: dict[int, list[ast.stmt]] = {}
    statements = [node for top in function.body for node in executed(top) if isinstance(node, ast.stmt)]
    for statement in sorted(statements, key=lambda node: (node.lineno, node.col_offset)):
        last = statement.end_lineno or statement.lineno
        if blocks := blocks_of(statement):
            last = max(statement.lineno, blocks[0][0].lineno - 1)
        for line in range(statement.lineno, last + 1):
            found.setdefault(line, []).append(statement)
    return found
