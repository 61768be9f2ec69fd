"""Rewrites a module's syntax tree, so that the sizes which are written in it pass through `entries.Caps`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from shardgate_compat.command.sizes import roles

#: The builtin under which rewritten code finds the `Caps`.
CAPS = "__shardgate_caps__"
SAVES = re.compile(r"(save|state_dict|dump|ckpt|checkpoint)\w*\(", re.IGNORECASE)
_EVALUATES = re.compile(r"(eval|valid|test)\w*\(|val_loss", re.IGNORECASE)
_TRAINS = re.compile(r"\b(step|zero_grad|backward)\(")
_COUNTER = re.compile(r"step|iter|epoch|update|\b(i|it)\b")
_LAST = re.compile(r"(last|final)_(step|iter)")
#: Calls that hand on the number which they are given.
_WRAPS = ("int", "field", "Field", "max", "min", "list", "tuple")
_VOCABULARY = re.compile(r"vocab|classes", re.IGNORECASE)
_STACKS = ("ModuleList", "Sequential")
_JOINS = re.compile(r"Linear|Conv\w*\dd|Embedding|LSTM|GRU")


def rewritten(tree: ast.Module, file: str) -> ast.Module:
    return ast.fix_missing_locations(_Rewriter(tree, file).visit(tree))  # type: ignore[no-any-return]


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, file: str) -> None:
        self._file, self._class = file, ""
        self._widths = _hidden_widths(tree)

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        outer, self._class = self._class, node.name
        self.generic_visit(node)
        self._class = outer
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        """One model's vocabulary may be as large as another is wide."""
        outer = self._widths
        self._widths = outer - {number for name, number in _named_numbers(node) if _VOCABULARY.search(name)}
        self.generic_visit(node)
        self._widths = outer
        return node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """Each place in which a name is given a value."""
        super().generic_visit(node)
        if isinstance(node, ast.Assign):
            node.value = self._assigned(node.targets[0], node.value)
        elif isinstance(node, ast.AnnAssign) and node.value:
            node.value = self._assigned(node.target, node.value)
        elif isinstance(node, ast.Dict):
            node.values = [
                _named(_name(key), value) for key, value in zip(node.keys, node.values, strict=True)
            ]
        elif isinstance(node, ast.arguments):
            last = zip([*node.posonlyargs, *node.args][::-1], node.defaults[::-1], strict=False)
            node.defaults = [_named(argument.arg, value) for argument, value in last][::-1]
            keywords = zip(node.kwonlyargs, node.kw_defaults, strict=True)
            node.kw_defaults = [value and _named(argument.arg, value) for argument, value in keywords]
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Eq, ast.NotEq)):
            node.comparators[0] = _named(_name(node.left), node.comparators[0])
        return node

    def _assigned(self, target: ast.expr, value: ast.expr) -> ast.expr:
        if (
            isinstance(target, ast.Tuple)
            and isinstance(value, ast.Tuple)
            and len(target.elts) == len(value.elts)
        ):
            value.elts = list(map(self._assigned, target.elts, value.elts))
            return value
        name = f"{self._class}.{_name(target)}"
        size = roles.size_of(name)
        if _LAST.search(name):
            _end_early(value)
        if size and size.role in (roles.ACCUMULATION, roles.EVALUATION) and "/" in ast.unparse(value):
            return _call("quotient", value, ast.Constant(name))
        return _named(name, value)

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        callee, first = _name(node.func), node.args[0] if node.args else None
        if callee == "exec" and first and isinstance(node.func, ast.Name):
            node.args[0] = _call("code", first)
        # As in add_argument("-b", "--batch-size", default=64) and options.get("batch_size", 64).
        names = [_name(argument) for argument in node.args[:2] if isinstance(argument, ast.Constant)]
        option = next(filter(roles.size_of, names), "")
        for keyword in node.keywords:
            name = option if keyword.arg in ("default", "choices") else f"{callee}.{keyword.arg}"
            keyword.value = _named(name, keyword.value)
            if name.endswith(("features", "channels", "shape")):
                keyword.value = self._tied(keyword.value)
        for index, argument in enumerate(node.args):
            if isinstance(argument, ast.Starred):
                break
            if option:
                node.args[index] = _named(option, argument)
            elif (
                callee[:1].isupper()
                and _number(argument) not in (None, *self._widths)
                and _is_path(node.func)
            ):
                node.args[index] = _call("argument", argument, node.func, ast.Constant(index))
            elif callee[:1].isupper() or "torch" in ast.unparse(node.func) or callee in ("view", "reshape"):
                node.args[index] = self._tied(argument)
        if callee in _STACKS:
            _fewer_layers(node)
        return node

    def _tied(self, value: ast.expr) -> ast.expr:
        """A number with no name is a width if it equals one."""
        if _number(value) in self._widths:
            return _named("width", value)
        if isinstance(value, (ast.Tuple, ast.List)):
            value.elts = list(map(self._tied, value.elts))
        elif isinstance(value, ast.BinOp):
            value.left, value.right = self._tied(value.left), self._tied(value.right)
        return value

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        if not _COUNTER.search(ast.unparse(node.test)):
            return node
        body = "\n".join(map(ast.unparse, node.body))
        if _TRAINS.search(body):
            return node
        if SAVES.search(body):
            _more_often(node.test, "save_interval")
            _end_early(node.test)
        elif _EVALUATES.search(body):
            _more_often(node.test, "eval_interval")
        return node

    def visit_For(self, node: ast.For | ast.While) -> Any:
        """Any loop may turn out to be the one that trains."""
        self.generic_visit(node)
        if node.orelse or any(isinstance(inner, (ast.Yield, ast.YieldFrom)) for inner in ast.walk(node)):
            return node
        loop = ast.Constant(f"{self._file}:{node.lineno}")
        node.body.insert(0, ast.If(_call("is_over", loop), [ast.Break()], []))
        return [ast.copy_location(ast.Expr(_call("begin", loop)), node), node]

    def visit_While(self, node: ast.While) -> Any:
        return self.visit_For(node)


def _call(method: str, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(CAPS, ast.Load()), method, ast.Load())
    return ast.Call(function, list(arguments), [])


def _name(node: ast.expr | None) -> str:
    """The last part of ``args.depth``, ``config["depth"]`` and their like."""
    if isinstance(node, ast.Subscript):
        return _name(node.slice) if isinstance(node.slice, ast.Constant) else ""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else ""
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _is_path(node: ast.expr) -> bool:
    """Whether it can be evaluated twice."""
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_path(node.value))


def _number(node: ast.expr) -> int | None:
    return node.value if isinstance(node, ast.Constant) and type(node.value) is int else None


def _is_literal(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return _is_literal(node.left) and _is_literal(node.right)
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def _named(name: str, value: ast.expr) -> ast.expr:
    """Caps the numbers that are written out in `value`. One that is computed follows its sources."""
    if not roles.size_of(name):
        return value
    if _is_literal(value):
        return _call("named", value, ast.Constant(name))
    if isinstance(value, (ast.Tuple, ast.List)):
        value.elts = [_named(name, item) for item in value.elts]
    elif isinstance(value, ast.IfExp):
        value.body, value.orelse = _named(name, value.body), _named(name, value.orelse)
    elif isinstance(value, ast.BoolOp):
        value.values = [_named(name, item) for item in value.values]
    elif isinstance(value, ast.Call) and _name(value.func) in _WRAPS:
        value.args = [_named(name, item) for item in value.args]
        for keyword in value.keywords:
            if keyword.arg == "default":
                keyword.value = _named(name, keyword.value)
    return value


def _named_numbers(tree: ast.AST) -> Iterator[tuple[str, int | None]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            yield _name(node.targets[0]), _number(node.value)
        elif isinstance(node, ast.keyword):
            yield node.arg or "", _number(node.value)


def _hidden_widths(tree: ast.Module) -> set[int | None]:
    """The numbers that are named as widths, and those that one layer gives out and another takes in."""
    named = {number for name, number in _named_numbers(tree) if roles.size_of(name) is roles.HIDDEN}
    taken, given = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and _JOINS.fullmatch(_name(node.func)) and len(node.args) > 1:
            given.add(_number(node.args[1]))
            if _name(node.func) != "Embedding":
                taken.add(_number(node.args[0]))
    return {width for width in named | (taken & given) if width and width > roles.HIDDEN.most}


def _fewer_layers(stack: ast.Call) -> None:
    """For ``ModuleList(Block() for _ in range(24))``."""
    for node in ast.walk(stack):
        if isinstance(node, ast.Call) and _name(node.func) == "range" and len(node.args) == 1:
            node.args[0] = _named("layers", node.args[0])


def _counted(test: ast.expr) -> Iterator[ast.Compare]:
    for node in list(ast.walk(test)):
        if isinstance(node, ast.Compare) and len(node.ops) == 1 and _COUNTER.search(ast.unparse(node.left)):
            yield node


def _more_often(test: ast.expr, name: str) -> None:
    """For ``step % 500 == 0``, whatever 500 is called, and for ``step % 500 == 499``."""
    for comparison in _counted(test):
        left = comparison.left
        if isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mod):
            left.right = _call("named", left.right, ast.Constant(name))
            comparison.comparators[0] = ast.BinOp(comparison.comparators[0], ast.Mod(), left.right)


def _end_early(test: ast.expr) -> None:
    """For ``step == last``."""
    for comparison in _counted(test):
        if isinstance(comparison.ops[0], (ast.Eq, ast.GtE)) and "%" not in ast.unparse(comparison.left):
            comparison.comparators[0] = _call("last_step", comparison.comparators[0])
