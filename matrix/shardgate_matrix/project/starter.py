"""Writes a first ``[tool.shardgate]`` from what a repository holds. None of its code is run."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from shardgate_compat.protocol import BadInput
from shardgate_matrix.check.needs import frameworks_in, modules_of
from shardgate_matrix.common.files import read_text, write_atomic
from shardgate_matrix.common.git import source_files
from shardgate_matrix.common.wording import shortened
from shardgate_matrix.config import TrainingConfig, load_config
from shardgate_matrix.config.document import Document
from shardgate_matrix.project.declaration import LIBRARIES, read_project
from shardgate_matrix.project.dependencies import project_requirements
from shardgate_matrix.project.keys import TABLE
from shardgate_matrix.project.manifest import read_manifest
from shardgate_matrix.project.scripts import commands_in, remoteness
from shardgate_matrix.project.toml import parse_toml, read_toml

__all__ = ["add_table", "first_table"]

_FILE = Path("pyproject.toml")
#: Each config multiplies the time that an environment takes, so the rest are only named in comments.
_MOST = 3
#: Each backend with its stage or version, the most telling first. The last ones run in one process.
_KINDS = (
    *("deepspeed3", "fsdp2", "deepspeed2", "fsdp1", "deepspeed1", "ddp0", "deepspeed0"),
    "deepspeed",
    "ddp",
)
_LLAMA = "LlamaForCausalLM"
_TRAINS = re.compile(r"Trainer\b|\.backward\(")
_IMPORT = re.compile(r"^\s*(?:import|from) (\w+)", re.MULTILINE)
_MAX_BYTES = 256 * 1024
_CONFIG_MARK = re.compile(r"zero_optimization|train_micro_batch_size_per_gpu|distributed_type")
_IMPORTED = re.compile(
    r"^\s*from\s+transformers[\w.]*\s+import\s+(\([^)]*\)|.*)|\btransformers\.(\w+)", re.MULTILINE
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
    configs, remarks = _configs()
    code = [text for _, text in _texts(".py")]
    # A library may load a model for some other end, as a metric does. Only what trains one counts.
    training = code if configs else [text for text in code if _TRAINS.search(text)]
    models, depended = _models(training), project_requirements(document)
    libraries = _libraries(
        training, configs.values(), depended.keys() if configs or models or not code else ()
    )
    commands, others = _commands()
    modules = [name for text in commands for name in modules_of(shlex.split(text))]
    libraries += (name for name in frameworks_in(modules) if name in depended and name not in libraries)
    # A project's own job is checked in place of shardgate's loops, and on its own number of ranks.
    unless_own = "# " * bool(commands and not configs)
    if unless_own:
        libraries = [name for name in libraries if name in depended] or libraries
    lines = [
        "[tool.shardgate]",
        f'pythons = ["{sys.version_info.major}.{sys.version_info.minor}"]',
        'select = ["lowest", "highest"]  # also "minors", "pairwise", "product"',
        f"commands = {_as_toml(commands)}"
        if commands
        else '# commands = ["torchrun --nproc-per-node 2 train.py"]',
        *(
            f"# Also trains, perhaps with data or arguments: {shortened(other, 160)}"
            for other in others[: 2 * _MOST]
        ),
        f"configs = {_as_toml(configs)}" if configs else '# configs = ["ds_config.json"]',
        *(f"# {shortened(remark, 160)}" for remark in remarks if remark.isprintable()),
        f"{unless_own}models = {_as_toml(models[:1])}" if models else '# models = ["my_module:build_model"]',
        *([f"# Also used here: {', '.join(models[1:6])}"] if models[1:] else []),
    ]
    if libraries == ["torch"] and not (configs or commands):
        lines.append(
            'via = ["ddp", "fsdp2"]  # nothing here trains with transformers, accelerate or DeepSpeed'
        )
    lines += ["# " * bool(commands) + "worlds = [2]", 'profiles = ["cpu"]  # and GPUs, such as "2xA100"']
    if suite := next((name for name in ("tests", "test") if Path(name).is_dir()), None):
        project = '["."]' if document.get("project") or Path("setup.py").exists() else "[]"
        lines += [
            "# To run your own tests in every environment:",
            f'# pytest = ["{suite}"]',
            f"# with = {project}",
        ]
    lines += ["", "[tool.shardgate.packages]"]
    own = ""
    with contextlib.suppress(BadInput):
        own = canonicalize_name(read_manifest(Path()).name)
    for name in dict.fromkeys([*libraries, *({own} & {*LIBRARIES})]):
        spans = dict.fromkeys(str(each.specifier) for each in depended.get(name, ()) if each.specifier)
        if name == own:
            lines.append(f'{name} = "./"  # this project, as it is in the working tree')
        elif span := ",".join(spans):
            lines.append(f'{name} = "project"  # the range in your own dependencies: {span}')
        else:
            lines.append(
                f'{name} = "*"  # you declare no range, so this is all that shardgate supports. Narrow it.'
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


def _as_toml(names: Iterable[str]) -> str:
    return json.dumps(list(names), ensure_ascii=False)


def _texts(*suffixes: str) -> Iterator[tuple[Path, str]]:
    """Of equals, those nearest the top first."""
    files = source_files(Path(), *suffixes)
    for file in sorted(files, key=lambda file: (remoteness(file), len(file.parts))):
        with contextlib.suppress(BadInput):
            if str(file).isprintable() and file.is_file():
                yield file, read_text(file, limit=_MAX_BYTES)


def _configs() -> tuple[dict[str, TrainingConfig], list[str]]:
    """One of each kind of sharding, among those that a check can pass, and remarks on the others."""
    usable, refused, partly = {}, [], []
    for file, text in _texts(".json", ".hjson", ".yaml", ".yml"):
        if not _CONFIG_MARK.search(text):
            continue
        try:
            config = load_config(file)
        except BadInput as error:
            refused.append("Not a valid config: " + str(error).partition("\n")[0])
            continue
        if gaps := (*config.gaps, *config.accelerate_gaps):
            partly.append(f"Left out, since its {gaps[0].key} cannot be checked: {file}")
        else:
            usable[file.as_posix()] = config
    kinds: dict[int, str] = {}
    # What needs a launch of its own takes longer to check.
    for name in sorted(usable, key=lambda name: (bool(usable[name].warnings), bool(usable[name].for_launch))):
        kinds.setdefault(_rank(usable[name]), name)
    chosen = {kinds[rank]: usable[kinds[rank]] for rank in sorted(kinds)[:_MOST]}
    others = [f"Also found: {name}" for name in usable if name not in chosen]
    more = [f"... and {len(others) - _MOST} more."] if others[_MOST:] else []
    return chosen, [*others[:_MOST], *more, *partly[:_MOST], *refused[:_MOST]]


def _commands() -> tuple[list[str], list[str]]:
    """The project's own jobs that should run as they are, and the other commands that train."""
    found = commands_in(dict(_texts(".py", ".sh")))
    ready = [text for text, is_ready in found.items() if is_ready]
    return ready[:_MOST], [text for text in found if text not in ready[:_MOST]]


def _rank(config: TrainingConfig) -> int:
    version = config.fsdp.get("fsdp_version") or config.deepspeed.get("zero_optimization", {}).get("stage", 0)
    return _KINDS.index(f"{config.backend}{'' if config.batch.ranks == 1 and not version else version}")


def _libraries(training: list[str], configs: Iterable[TrainingConfig], depended: Iterable[str]) -> list[str]:
    """DeepSpeed is often an extra that nothing needs, so a config or an import must call for it."""
    needless = {"deepspeed"} - {config.backend for config in configs}
    used = {
        "torch",
        *(set(depended) - needless),
        *(name for text in training for name in _IMPORT.findall(text)),
    }
    return [name for name in LIBRARIES if name in used]


def _models(code: Iterable[str]) -> list[str]:
    """Text models first, by how many files name them. Classes come before hub ids, which need the network."""
    classes: Counter[str] = Counter()
    hub_ids: Counter[str] = Counter()
    for text in code:
        classes.update(sorted(set(_MODEL_CLASS.findall(" ".join(map("".join, _IMPORTED.findall(text)))))))
        hub_ids.update(_HUB_ID.findall(text))
    names = [name for name, _ in classes.most_common() or hub_ids.most_common()]
    names.sort(key=lambda name: not name.endswith(("LM", "LMHeadModel", "SequenceClassification")))
    # The oldest release in range may lack a recent architecture, and every release has Llama.
    if names and 0 < classes[names[0]] <= 2 * classes[_LLAMA]:
        names.sort(key=lambda name: name != _LLAMA)
    return names
