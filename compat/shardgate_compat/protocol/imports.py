"""What a user's command rests on, found by reading its files. Nothing is run or imported."""

from __future__ import annotations

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from itertools import pairwise, takewhile
from pathlib import Path

MAX_FILES = 2000
#: A larger file is listed, but not read.
MAX_BYTES = 2**20

SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_CONFIG = (".json", ".yaml", ".yml", ".toml")
#: Programs whose package is known even where it is not installed.
PROGRAMS = {
    "accelerate": "accelerate",
    "axolotl": "axolotl",
    "deepspeed": "deepspeed",
    "fabric": "lightning",
    "llamafactory-cli": "llamafactory",
    "torchrun": "torch",
    "trl": "trl",
}
#: Launchers that need not be installed, because a check stands in for them.
CLUSTER_PROGRAMS = ("mpiexec", "mpirun", "sbatch", "srun")
_LOADERS = ("importlib.import_module", "importlib.util.spec_from_file_location", "runpy", "hydra")
#: Frameworks import DeepSpeed themselves when a flag, an argument or a config asks for it.
_ASKS_FOR_DEEPSPEED = re.compile(r"-*(use[_-])?deepspeed([_-]\w*|strategy|plugin)?|zero_optimization", re.I)
#: A variable or a substitution at the start of a path, as in ``$(dirname "$0")/train.py``.
_COMPUTED_FOLDER = re.compile(r"""(\$\(.{1,80}?\)|\$\{[^}\n]{1,80}\}|\$\w+)["']?/""")


@dataclass(frozen=True)
class Footprint:
    #: The scripts, configs and other files that the command names, and the local modules that they import.
    files: tuple[Path, ...]
    #: What comes from outside, as dotted names. ``from trl import SFTTrainer`` gives "trl.SFTTrainer", which
    #: need not be a module. Imports that are conditional or inside a function count too.
    imports: tuple[str, ...]
    #: The top-level names of the local modules.
    local: tuple[str, ...]
    #: False if there were too many files, or a module could not be parsed or loads code by a computed name.
    complete: bool


def footprint(command: Sequence[str], directory: Path | str) -> Footprint:
    """Files that cannot be read or parsed are listed, and add nothing else."""
    reader = _Reader(Path(directory).absolute())
    reader.command(command, reader.directory)
    done = 0
    while done < min(len(reader.files), MAX_FILES):
        batch = list(reader.files)[done:MAX_FILES]
        done += len(batch)
        for path in batch:
            reader.read(path)
    files = tuple(reader.files)
    complete = reader.complete and len(files) <= MAX_FILES
    return Footprint(files[:MAX_FILES], tuple(reader.imports), tuple(reader.local), complete)


def _imported_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Dotted names, with a leading dot for each level of a relative import."""
    modules = {}
    attributes = []
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                modules[alias.asname or top] = alias.name if alias.asname else top
                yield alias.name
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield "." * node.level + ".".join(filter(None, (node.module, alias.name.strip("*"))))
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            attributes.append((node.value.id, node.attr))
    # A lazy package such as transformers does its importing when ``transformers.Trainer`` is first used.
    yield from (f"{modules[name]}.{attribute}" for name, attribute in attributes if name in modules)


class _Reader:
    """Its dicts are sets that keep their order."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.files: dict[Path, None] = {}
        self.imports: dict[str, None] = {}
        self.local: dict[str, None] = {}
        self.complete = True
        #: Where a relative path may start, and where a module may lie.
        self._folders = {directory: None}
        self._roots = {directory: None, directory / "src": None}
        self._programs = PROGRAMS | {
            entry.name: entry.value.replace(":", ".").partition(".")[0]
            for entry in entry_points(group="console_scripts")
        }

    def command(self, words: Sequence[str], beside: Path) -> None:
        for word in takewhile(lambda word: not word.startswith("-"), words):
            if package := self._programs.get(word.rpartition("/")[2]):
                self._module(package)
            elif word.endswith(".py"):
                break
        for before, word in pairwise(["", *words]):
            key, _, value = word.rpartition("=")
            if re.fullmatch("-[a-z]*c", before):
                self._shell(word, beside)
            elif before == "cd":
                self._folders[self.directory / word] = self._roots[self.directory / word] = None
            elif key == "PYTHONPATH":
                self._roots |= {self.directory / folder: None for folder in value.split(":")}
            elif before in ("-m", "--module") and not word.startswith("-"):
                self._module(word, main=True)
            else:
                self._setting(key)
                self._setting(value)
                self._named(value, beside)

    def read(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError:
            return
        if len(content) > MAX_BYTES:
            self.complete &= path.suffix != ".py"
            return
        text = content.decode("utf-8-sig", "replace")
        if path.suffix == ".py" or re.match("#!.*python", text):
            self._python(content, path)
        elif path.suffix in SHELL_SUFFIXES or text.startswith("#!"):
            self._shell(text, path.parent)
        elif path.suffix in _CONFIG:
            # A key that is set to nothing asks for nothing.
            text = re.sub(r"""#.*|\b\w+"?\s*[:=]\s*(null|false|\{\})""", "", text)
            self._strings(re.findall(r"[\w./-]+", text), path.parent)

    def _shell(self, text: str, beside: Path) -> None:
        text = re.sub(r"\\\r?\n", " ", re.sub(r"(?m)(^|\s)#.*", "", text))
        for line in re.split(r"[\n;&|]", _COMPUTED_FOLDER.sub("", text)):
            self.command(re.findall(r"""[^\s"'()<>{}]+""", line.replace('="', "=")), beside)

    def _python(self, content: bytes, path: Path) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(content)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            self.complete = False
            return
        nodes = list(ast.walk(tree))
        for name in dict.fromkeys(_imported_names(nodes)):
            if level := len(name) - len(name.lstrip(".")):
                for root in path.parents[level - 1 : level]:
                    self._add([root / "__init__.py", *_module_files(root, name[level:])])
            else:
                self.complete &= not name.startswith(_LOADERS)
                self._module(name)
                self._setting(name.rpartition(".")[2])
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._strings([node.value], path.parent)
            elif isinstance(node, ast.keyword) and getattr(node.value, "value", True) is not None:
                self._setting(node.arg or "")

    def _module(self, name: str, main: bool = False) -> None:
        top = name.partition(".")[0]
        for root in self._roots:
            if found := _module_files(root, f"{name}.__main__" if main else name):
                self.local[top] = None
                self._add(found)
                return
        if top.isidentifier() and top not in sys.stdlib_module_names:
            self.imports[name] = None

    def _strings(self, strings: Iterable[str], beside: Path) -> None:
        for string in strings:
            self._setting(string)
            if string.endswith(_CONFIG):
                self._named(string, beside)

    def _setting(self, word: str) -> None:
        if _ASKS_FOR_DEEPSPEED.fullmatch(word):
            self.imports["deepspeed"] = None

    def _named(self, word: str, beside: Path) -> None:
        for path in (Path(os.path.normpath(folder / word)) for folder in (*self._folders, beside)):
            # An interpreter or a launcher that is typed as a path is a part of the environment.
            if _is_file(path) and not _is_file(path.with_name("python3")):
                self.files[path] = None
                if path.suffix in (".py", ""):
                    self._roots = {path.parent: None} | self._roots

    def _add(self, paths: Iterable[Path]) -> None:
        self.files |= {path: None for path in paths if _is_file(path)}


def _module_files(root: Path, name: str) -> list[Path]:
    """The files under `root` that importing `name` runs. A folder of data called "datasets" has none."""
    found: list[Path] = []
    for part in filter(None, name.split(".")):
        found += filter(_is_file, (root / part / "__init__.py", root / f"{part}.py"))
        root /= part
        if not os.path.isdir(root):  # noqa: PTH112 - as in `_is_file`
            break
    return found


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises on a word that is too long for a name.
