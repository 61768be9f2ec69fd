"""Finds the training scripts of a repository by reading them, and the commands that would start them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from pathlib import Path

__all__ = ["commands_in"]

_STARTS = re.compile(r"\.backward\(|[tT]rainer\b.*\.(train|fit)\(|\)\.(train|fit)\(")
_STARTS_AT_TOP = re.compile(r"(?m)^(for |main\(|[^\s#].*\.(train|fit)\()")
#: Lightning starts its own ranks, and a plain loop has one.
_TAKES_RANKS = re.compile(
    r"init_process_group|init_device_mesh|Accelerator\(|TrainingArguments|(import|from) (deepspeed|trl)"
)
_NEEDS_ARGUMENTS = re.compile(
    r"""required=True|add_argument\(\s*["']\w|sys\.argv\[1\]|HfArgumentParser|TrlParser"""
)


def commands_in(texts: Mapping[Path, str]) -> dict[str, tuple[Path, bool]]:
    """Each command, its file, and whether it should run with no more arguments."""
    scripts = {file: text for file, text in texts.items() if file.suffix == ".py" and _is_job(file, text)}
    shells = {file: text for file, text in texts.items() if file.suffix == ".sh"}
    # A shell script knows the launcher and the arguments, so it stands for the scripts that it starts.
    found = {
        f"bash {shlex.quote(str(file))}": (file, not re.search(r"\$\{?[1-9](?!:?-)", text))
        for file, text in shells.items()
        if any(_names(text, script) for script in scripts)
    }
    for file, text in scripts.items():
        if not any(_names(shell, file) for shell in shells.values()):
            launcher = "torchrun --nproc-per-node 2" if _TAKES_RANKS.search(text) else "python"
            found[f"{launcher} {shlex.quote(str(file))}"] = file, not _NEEDS_ARGUMENTS.search(text)
    return found


def _names(shell: str, script: Path) -> bool:
    return f" {script.name}" in shell or f"/{script.name}" in shell


def _is_job(file: Path, text: str) -> bool:
    """Whether it trains when it is started, and is not a test or a module of a library."""
    if file.name.startswith(("test_", "conftest")) or {"test", "tests"} & set(file.parts):
        return False
    return bool(_STARTS.search(text) and ("__main__" in text or _STARTS_AT_TOP.search(text)))
