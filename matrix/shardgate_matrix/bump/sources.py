"""Loads a project's packages with griffe, and adds what griffe does not see. Nothing is imported."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

from shardgate_matrix.bump.layout import NOT_SHIPPED
from shardgate_matrix.common.git import source_files
from shardgate_matrix.project.manifest import called_name, text_of

TESTS = ("test", "tests", "conftest")
_REGISTERS = ("register_buffer", "register_parameter", "register_module", "add_module")
#: Calls whose results a module keeps for its own use, under a name with no underscore.
_PLUMBING = re.compile(r"(get|create|init|setup)\w*logger|LoggerAdapter|getChild|TypeVar\w*|ParamSpec", re.I)
_LOGGERS = ("logger", "log")


def load(packages: dict[str, Path]) -> griffe.ModulesCollection:
    roots = list(dict.fromkeys(path.parent for path in packages.values()))
    extensions = griffe.load_extensions(_Notes())
    loader = griffe.GriffeLoader(
        search_paths=roots, extensions=extensions, allow_inspection=False, store_source=False
    )
    modules = {name: loader.load(name, try_relative_path=False) for name in packages}
    for name, path in packages.items():
        for file in sorted(source_files(path, ".py"), key=_parents_first) if path.is_dir() else ():
            _add_passed_over(loader, modules[name], path, file)
    loader.resolve_aliases(implicit=True, external=False)
    for module in modules.values():
        _mark(module, set(packages))
    return loader.modules_collection


def loaded_files(modules: griffe.ModulesCollection) -> set[Path]:
    """Those that griffe could parse."""
    found: set[Any] = set()
    waiting: list[Any] = list(modules.members.values())
    for module in waiting:  # It grows.
        if not module.is_alias and module.is_module:
            found.add(module.extra["shardgate"].get("file"))
            waiting += module.members.values()
    return found


def ancestry(owner: griffe.Class) -> list[griffe.Class]:
    """The class, and then the bases that the project defines."""
    try:
        return [owner, *owner.mro()]
    except ValueError:  # Names that are bound twice can make a class seem to inherit from itself.
        return [owner]


def set_on_instances(owner: griffe.Class) -> set[str]:
    """The attributes that any of its methods, or those of its bases, may set."""
    return {name for base in ancestry(owner) for name in _attributes_set(_nodes_in(base))}


def is_unedited(old: griffe.Object, new: griffe.Object) -> bool:
    """Whether it stands where it stood, in a file that is as it was."""
    before, now = (side.module.extra["shardgate"].get("code") for side in (old, new))
    return old.path == new.path and before == now


def registered(owner: griffe.Object) -> set[str]:
    """The buffers, parameters and submodules that a class registers by name."""
    code = owner.module.extra["shardgate"].get("code", "")
    if not (owner.is_class and any(name in code for name in _REGISTERS)):
        return set()
    calls = [call for call in _nodes_in(owner) if called_name(call) in _REGISTERS]
    return {name for call in calls for name in _own_name(call)}


def passed_to_base(constructor: griffe.Function) -> set[str]:
    """The names that it hands to the constructor of a base class."""
    calls = [call for call in _nodes_in(constructor) if called_name(call) == "__init__"]
    return {node.id for call in calls for node in ast.walk(call) if isinstance(node, ast.Name)}


def _nodes_in(definition: griffe.Object) -> list[ast.AST]:
    """Its file is parsed again. Few are asked about, and to walk all would take longer than the rest."""
    notes = definition.module.extra["shardgate"]
    if "definitions" not in notes:
        notes["definitions"] = {}
        for node in ast.walk(ast.parse(notes["code"])):
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                notes["definitions"][node.name, node.end_lineno] = node
    # The constructor of a dataclass is not written anywhere.
    written = notes["definitions"].get((definition.name, definition.endlineno))
    return list(ast.walk(written)) if written else []


def _parents_first(file: Path) -> tuple[int, bool]:
    return len(file.parts), file.stem != "__init__"


def _add_passed_over(loader: griffe.GriffeLoader, package: Any, folder: Path, file: Path) -> None:
    """griffe leaves out a subfolder with no ``__init__.py``, which Python imports like any other."""
    parts = file.relative_to(folder).with_suffix("").parts
    names = parts[:-1] if file.stem == "__init__" else parts
    if not all(name.isidentifier() for name in names):
        return
    parent = package
    for depth, name in enumerate(names, 1):
        if name not in parent.members:
            if NOT_SHIPPED.fullmatch(name) and depth < len(parts):
                return
            is_folder = depth < len(names)
            try:
                module = griffe.visit(
                    name,
                    folder.joinpath(*names[:depth], "__init__.py") if is_folder else file,
                    "" if is_folder else text_of(file),
                    extensions=loader.extensions,
                    parent=parent,
                    lines_collection=loader.lines_collection,
                    modules_collection=loader.modules_collection,
                )
            except SyntaxError:  # Such as a template. One that has changed was reported before this.
                return
            parent.set_member(name, module)
        parent = parent.members[name]
        if parent.is_alias or not parent.is_module:
            return


def _mark(module: griffe.Object | griffe.Alias, own: set[str]) -> None:
    """Without ``__all__``, griffe takes what an ``__init__.py`` imports for private. Its users do not."""
    offers = module.is_init_module and not module.exports
    for name, member in module.members.items():
        if isinstance(member, griffe.Alias):
            if offers and not name.startswith("_") and member.target_path.partition(".")[0] in own:
                # A star also brings the other module's logger.
                member.public = (
                    name in module.imports or not member.resolved or member.target.public is not False
                )
        elif member.is_module and name in TESTS:
            member.public = False
        elif member.is_module:
            _mark(member, own)
        elif name in (module.exports or ()):
            member.public = True


class _Notes(griffe.Extension):
    """Keeps what only the source shows."""

    def on_module_instance(self, *, mod: griffe.Module, agent: Any, **_: Any) -> None:
        mod.extra["shardgate"].update(file=agent.filepath, code=agent.code)

    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        """In ``class Old(Old)`` the base is what the module has imported, and not the class itself."""
        imported = cls.parent.imports.get(cls.name) if cls.parent else None
        cls.bases = [imported if imported and str(base) == cls.name else base for base in cls.bases]

    def on_instance(self, *, node: Any, obj: griffe.Object, **_: Any) -> None:
        if _is_in_main_block(node) or (obj.is_attribute and _is_plumbing(node, obj)):
            obj.public = False


def _is_in_main_block(node: Any) -> bool:
    while node := getattr(node, "parent", None):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            return True
    return False


def _is_plumbing(node: Any, attribute: griffe.Object) -> bool:
    if _PLUMBING.fullmatch(called_name(getattr(node, "value", None))):
        return True
    return attribute.name.lower() in _LOGGERS and "module-attribute" in attribute.labels


def _attributes_set(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value) in ("self", "cls"):
                yield node.attr
        elif isinstance(node, ast.Call) and called_name(node) in (*_REGISTERS, "setattr", "__setattr__"):
            # A name that is not written in the call may be any of the class's strings.
            yield from _texts([*node.args[:2], *(word.value for word in node.keywords)]) or _texts(nodes)


def _own_name(call: Any) -> list[str]:
    is_own = (
        ast.unparse(call.func).startswith("self.register_") or ast.unparse(call.func) == "self.add_module"
    )
    return _texts(call.args[:1]) if is_own else []


def _texts(nodes: list[Any]) -> list[str]:
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
