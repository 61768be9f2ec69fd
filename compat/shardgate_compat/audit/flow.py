"""What a statement's syntax alone says of the ways in which a test can leave it."""

from __future__ import annotations

import ast
import functools

from shardgate_compat.audit.reach import SKIP_WORDS
from shardgate_compat.audit.source import Function, calls_in, executed, has_check, is_idle, name_of, quoted

_JUMPS = (ast.Return, ast.Raise, ast.Break, ast.Continue, ast.Yield)
_MAYBE = (ast.BoolOp, ast.IfExp, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@functools.cache
def jumps(node: ast.stmt) -> bool:
    return any(isinstance(inner, _JUMPS) for inner in executed(node))


@functools.cache
def mentions_skip(node: ast.AST) -> bool:
    names = {name_of(inner) for inner in ast.walk(node)}
    calls = (name_of(call).lower() for call in calls_in(node))
    return not SKIP_WORDS.isdisjoint(names) or any(
        "skip" in name or name == "getfixturevalue" for name in calls
    )


@functools.cache
def conditional_calls(node: ast.AST) -> frozenset[ast.Call]:
    return frozenset(
        call for inner in executed(node) if isinstance(inner, _MAYBE) for call in calls_in(inner)
    )


@functools.cache
def names_shared(node: ast.stmt) -> frozenset[str]:
    """Those that it hands to a call or to an inner function, which may change what they stand for."""
    if not isinstance(node, Function) and all(map(is_idle, calls_in(node))):
        return frozenset()
    names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
    return frozenset(name.id for name in names if isinstance(name.ctx, ast.Load))


@functools.cache
def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    """Those that running it can run. Empty for a simple statement."""
    if isinstance(statement, Function | ast.ClassDef):
        return []
    parts = [statement, *getattr(statement, "cases", ()), *getattr(statement, "handlers", ())]
    blocks = [getattr(part, name, []) for part in parts for name in ("body", "orelse", "finalbody")]
    return [block for block in blocks if block]


def head_of(guard: ast.stmt) -> ast.AST:
    """What decides which of its blocks run."""
    if isinstance(guard, ast.If | ast.While):
        return guard.test
    return guard.iter if isinstance(guard, ast.For | ast.AsyncFor) else guard


@functools.cache
def statements_after(function: Function, node: ast.stmt) -> tuple[ast.stmt, ...]:
    statements = (inner for top in function.body for inner in executed(top) if isinstance(inner, ast.stmt))
    return tuple(statement for statement in statements if statement.lineno > (node.end_lineno or 0))


def is_skip_exit(call: ast.Call) -> bool:
    """How a rank of torch's multi-process tests skips."""
    return (
        name_of(call) == "exit"
        and [name_of(argument) for argument in call.args] == ["exit_code"]
        and "skip" in quoted(call).lower()
    )


def passes_on_skip(handler: ast.ExceptHandler) -> bool:
    return handler.type is not None and "skip" in quoted(handler.type).lower()


def gives_up(handler: ast.ExceptHandler, attempt: ast.Try) -> bool:
    """Whether it ends the test as a pass, or drops the test's checks without a word."""
    if has_check(handler) or mentions_skip(handler):
        return False
    last = handler.body[-1]
    return isinstance(last, ast.Return) or (isinstance(last, ast.Pass) and any(map(has_check, attempt.body)))


def is_import_attempt(node: ast.Try) -> bool:
    has_import = any(isinstance(statement, ast.Import | ast.ImportFrom) for statement in node.body)
    return has_import and bool(node.handlers) and not any(map(calls_in, node.body))
