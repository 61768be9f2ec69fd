"""Finds the training scripts of a repository by reading them, and the commands that would start them."""

from __future__ import annotations

import ast
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from shardgate_compat.protocol import BadInput
from shardgate_matrix.project.manifest import read_source
from shardgate_matrix.project.sources import EXAMPLE, remoteness

_STARTS = re.compile(r"\.(train|fit)\(")
_TRAINS = re.compile(r"(?i)trainer\w*\.(train|fit)$")
#: Lightning starts its own ranks, and a plain loop has one.
_TAKES_RANKS = re.compile(
    r"init_process_group|init_device_mesh|Accelerator\(|TrainingArguments|(import|from) (deepspeed|trl)"
)
_NEEDS_ARGUMENTS = re.compile(
    r"""required=True|add_argument\(\s*["']\w|sys\.argv\[1|HfArgumentParser|TrlParser|LightningCLI"""
    r"""|(import|from) (click|fire|jsonargparse|typer|tyro)\b"""
    r"""|environ\[["'](?!\w*RANK|\w*WORLD_SIZE|MASTER_)\w+["']\](?!\s*=[^=])"""
)
_SHELL_NEEDS = re.compile(r"\$\{?[1-9](?!:?-)|\$\{\w+:?\?|\b(srun|sbatch|SBATCH)\b")
_COMMENT = re.compile(r"(?m)(^|\s)#.*")
_DATA = re.compile(
    r"""(?<![\w./~-])(?:[\w./~-]*\w\.(?:arrow|bin|csv|h5|jsonl?|np[yz]|parquet|tsv|txt)|[\w./-]*path/to[\w./-]*"""
    r"""|/(?:data|home|mnt|scratch)\b[\w./-]*)(?=["'\s]|$)"""
)


@dataclass(frozen=True)
class TrainingScript:
    command: str
    #: The file that the command names, and the scripts that this starts.
    files: tuple[Path, ...]
    #: Whether it seems to need no arguments, and no data that is missing.
    is_ready: bool


def scripts_in(texts: Mapping[Path, str]) -> list[TrainingScript]:
    scripts = {file: text for file, text in texts.items() if file.suffix == ".py" and _is_job(file, text)}
    found = []
    # A shell script knows the launcher and the arguments, so it stands for the scripts that it starts.
    shells = {file: _started(file, text, scripts) for file, text in texts.items() if file.suffix == ".sh"}
    started_by_shells = set().union(*shells.values())
    for file, text in texts.items():
        if started := shells.get(file):
            # Commands run from the top, where a script that expects its own folder finds nothing.
            is_lost = file.parent != Path() and not re.search(rf"\bcd\s|/{re.escape(started[0].name)}", text)
            command, needs = "bash", is_lost or bool(_SHELL_NEEDS.search(text))
        elif file in scripts and file not in started_by_shells:
            command = "torchrun --nproc-per-node 2" if _TAKES_RANKS.search(text) else "python"
            # Started by its path, a module of a package may not find the rest of it.
            in_package = file.parent != Path() and file.with_name("__init__.py") in texts
            in_package &= remoteness(file) != EXAMPLE or "from ." in text
            needs = in_package or bool(_NEEDS_ARGUMENTS.search(text))
        else:
            continue
        files = (file, *(started or ()))
        is_ready = not needs and not any(_lacks_data(script, texts[script]) for script in files)
        found.append(TrainingScript(f"{command} {shlex.quote(str(file))}", files, is_ready))
    return found


def _started(shell: Path, text: str, scripts: Mapping[Path, str]) -> list[Path]:
    """The scripts that it names, from its own folder or from the top."""
    names = re.findall(r"(?<![\w./$-])(?:\$\w+)?([\w./-]+\.py)\b", _COMMENT.sub("", text))
    paths = (Path(os.path.normpath(f"{folder}/{name}")) for name in names for folder in (shell.parent, "."))
    return [path for path in paths if path in scripts]


def _lacks_data(file: Path, text: str) -> bool:
    """Whether it names data that is not here. A file that it only writes counts too, which is safe."""
    return any(
        # Unlike Path.exists, this does not raise for a name that is too long.
        Path(name).is_absolute() or not any(map(os.path.exists, (name, file.parent / name)))
        for name in _DATA.findall(_COMMENT.sub("", text))
    )


def _is_job(file: Path, text: str) -> bool:
    """Whether it trains when it is started. Comments and docstrings do not count."""
    # Only such a file is worth parsing.
    may_train = (".backward(" in text and ".step(" in text) or (
        _STARTS.search(text) and "trainer" in text.lower()
    )
    if file.name.startswith(("test_", "conftest")) or not may_train:
        return False
    try:
        tree = read_source(Path(), str(file)).tree
    except BadInput:
        return False
    called = list(_reached_calls(tree))
    methods = {name.rpartition(".")[2] for name in called}
    # A backward pass with no step is a benchmark or a test of a kernel.
    return {"backward", "step"} <= methods or any(map(_TRAINS.search, called))


def _reached_calls(tree: ast.Module) -> Iterator[str]:
    """The method calls of the top level, and of the functions and classes that it names, directly or not.

    Each has the last word of what it is called on.
    """
    kinds = (ast.FunctionDef, ast.ClassDef)
    defined = {node.name: node for node in tree.body if isinstance(node, kinds)}
    reached: list[ast.AST] = [node for node in tree.body if not isinstance(node, kinds)]
    for statement in reached:  # It grows.
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and node.id in defined:
                reached.append(defined.pop(node.id))
            elif isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
                owner = method.value.func if isinstance(method.value, ast.Call) else method.value
                yield f"{getattr(owner, 'id', '') or getattr(owner, 'attr', '')}.{method.attr}"
