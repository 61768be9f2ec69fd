"""Writes a first ``[tool.shardgate]`` from what a repository holds. None of its code is run."""

from __future__ import annotations

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from shardgate_compat.protocol import BadInput
from shardgate_matrix.common.files import read_text, write_atomic
from shardgate_matrix.common.git import source_files
from shardgate_matrix.common.wording import shortened
from shardgate_matrix.config import load_config
from shardgate_matrix.config.document import Document
from shardgate_matrix.project.declaration import LIBRARIES, read_project
from shardgate_matrix.project.dependencies import project_requirements
from shardgate_matrix.project.keys import TABLE
from shardgate_matrix.project.toml import parse_toml, read_toml

__all__ = ["add_table", "first_table"]

_FILE = Path("pyproject.toml")
#: Each config and model multiplies the time of every cell, so the rest are only named in comments.
_MOST = 3
_MAX_BYTES = 256 * 1024
_CONFIG_MARK = re.compile(r"zero_optimization|train_micro_batch_size_per_gpu|distributed_type")
_IMPORTED = re.compile(
    r"^\s*from\s+transformers\s+import\s+(\([^)]*\)|.*)|\btransformers\.(\w+)", re.MULTILINE
)
_MODEL_CLASS = re.compile(r"\b(?!Auto|DataCollator)[A-Z]\w*(?:[A-Za-z0-9]For[A-Z]\w+|LMHeadModel)\b")
_HUB_ID = re.compile(r"""Model\w*\.from_pretrained\(\s*["']([\w-][\w.-]*(?:/[\w.-]+)?)["']""")


def first_table() -> str:
    """The text of a table for the working directory."""
    document = read_toml(_FILE, str(_FILE)) if _FILE.exists() else Document(str(_FILE), {})
    if document.get(*TABLE) is not None:
        raise BadInput(
            f"{document.place(TABLE)}: there is a [tool.shardgate] already. Edit it, or remove it."
        )
    configs, refused = _configs()
    code = [text for _, text in _texts(".py")]
    imports = {
        name for name in LIBRARIES for text in code if re.search(rf"(?m)^\s*(import|from) {name}\b", text)
    }
    depended = project_requirements(document)
    used = [name for name in LIBRARIES if name in depended or name in imports] or ["torch"]
    project = '["."]' if document.get("project") or Path("setup.py").exists() else "[]"
    lines = [
        "[tool.shardgate]",
        f'pythons = ["{sys.version_info.major}.{sys.version_info.minor}"]',
        'select = ["lowest", "highest"]  # also "minors", "pairwise", "product"',
        *_listing("configs", configs, "ds_config.json"),
        *(
            f"# Not a valid config: {shortened(reason, 160)}"
            for reason in refused[:_MOST]
            if reason.isprintable()
        ),
        *_listing("models", _models(code), "my_module:build_model"),
        "worlds = [2]",
        'profiles = ["cpu"]  # and GPUs, such as "2xA100"',
    ]
    if suite := next((name for name in ("tests", "test") if Path(name).is_dir()), None):
        lines += ["# To run your own tests in every cell:", f'# pytest = ["{suite}"]', f"# with = {project}"]
    lines += ["", "[tool.shardgate.packages]"]
    lines += (
        f'{name} = "project"  # the range in your own dependencies' if name in depended else f'{name} = "*"'
        for name in used
    )
    return "\n".join([*lines, ""])


def add_table(table: str) -> None:
    """Append it to ``pyproject.toml``. The bytes that were there stay as they are."""
    try:
        before = _FILE.read_bytes().decode() if _FILE.exists() else ""
    except UnicodeDecodeError:
        raise BadInput(f"{_FILE}: is not UTF-8, as TOML must be. Save it as UTF-8.") from None
    addition = ("" if not before else "\n" if before.endswith("\n") else "\n\n") + table
    after = before + (addition.replace("\n", "\r\n") if "\r\n" in before else addition)
    try:
        read_project(parse_toml(after.removeprefix("\ufeff"), str(_FILE)))
    except BadInput as error:
        raise BadInput(f"{_FILE} cannot take the table at its end. --dry-run prints it.\n{error}") from None
    write_atomic(_FILE, after)


def _listing(key: str, found: list[str], example: str) -> list[str]:
    def as_toml(names: list[str]) -> str:
        return json.dumps(names, ensure_ascii=False)

    if not found:
        return [f"# {key} = {as_toml([example])}"]
    return [f"{key} = {as_toml(found[:_MOST])}", *(f"# Also found: {name}" for name in found[_MOST:20])]


def _texts(*suffixes: str) -> Iterator[tuple[Path, str]]:
    """Those nearest the top first."""
    for file in sorted(source_files(Path(), *suffixes), key=lambda file: len(file.parts)):
        try:
            if str(file).isprintable() and file.is_file():
                yield file, read_text(file, limit=_MAX_BYTES)
        except BadInput:
            continue


def _configs() -> tuple[list[str], list[str]]:
    """The configs that can be read, and the first error of each that cannot."""
    found, refused = [], []
    for file, text in _texts(".json", ".hjson", ".yaml", ".yml"):
        if _CONFIG_MARK.search(text):
            try:
                load_config(file)
                found.append(file.as_posix())
            except BadInput as error:
                refused.append(str(error).partition("\n")[0])
    return found, refused


def _models(code: Iterable[str]) -> list[str]:
    """The most often named first, and classes before hub ids, which need the network."""
    classes: Counter[str] = Counter()
    hub_ids: Counter[str] = Counter()
    for text in code:
        classes.update(_MODEL_CLASS.findall(" ".join(map("".join, _IMPORTED.findall(text)))))
        hub_ids.update(_HUB_ID.findall(text))
    return [name for name, _ in classes.most_common() or hub_ids.most_common()]
