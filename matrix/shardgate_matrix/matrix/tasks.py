"""What is run in each cell: the checks of each config and command, and the project's own suite."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from shardgate_compat.protocol import to_data
from shardgate_compat.protocol.catalog import COMMAND, SUBJECTS
from shardgate_compat.protocol.secrets import masked_command
from shardgate_compat.stamp.tree import Tree
from shardgate_matrix.cells import Cell, obstacle_to_cell, prepare_cell
from shardgate_matrix.cells.cache import digest
from shardgate_matrix.cells.sources import local_path, redact
from shardgate_matrix.cells.wants import parse_wants
from shardgate_matrix.check.plan import needs_of
from shardgate_matrix.check.request import Request
from shardgate_matrix.matrix.evidence import Evidence, Inputs
from shardgate_matrix.matrix.inputs import changes_since, own_digest, source_digest, unread_digest
from shardgate_matrix.matrix.spec import CellSpec, device_of
from shardgate_matrix.project import Project

PYTEST = "pytest"


@dataclass(frozen=True)
class MatrixTask:
    name: str
    #: None for the project's own suite.
    request: Request | None


def tasks_of(project: Project) -> tuple[MatrixTask, ...]:
    tasks: dict[str, MatrixTask] = {}
    for request in project.requests:
        name = masked_command(request.options.command) or str(request.options.config or "checks")
        if name in tasks:  # The two commands differ only in a secret.
            name += f" #{len(tasks) + 1}"
        tasks[name] = MatrixTask(name, request)
    return (*tasks.values(), *([MatrixTask(PYTEST, None)] if project.pytest is not None else []))


def modules_in(project: Project) -> list[str]:
    """What its commands import."""
    return sorted({module for request in project.requests for module in request.modules})


def cell_of(spec: CellSpec, project: Project, progress: Callable[[str], None]) -> Cell:
    return prepare_cell(**_asked_for(spec, project), progress=progress)


def obstacle_to(spec: CellSpec, project: Project) -> str:
    """Why `cell_of` would find no versions that fit. Empty if it would."""
    return obstacle_to_cell(**_asked_for(spec, project))


def _asked_for(spec: CellSpec, project: Project) -> dict[str, Any]:
    return {
        "requirements": [*spec.requirements, *project.requirements],
        "python": spec.python,
        "needs": needs_in(spec, project),
        "as_of": spec.as_of,
        "modules": modules_in(project),
    }


def request_in(request: Request, spec: CellSpec, project: Project, profile: str) -> Request:
    """The request that ``shardgate check`` would make for this cell."""
    requirements, device = (*spec.requirements, *project.requirements), device_of(profile)
    options = replace(request.options, requirements=requirements, python=spec.python, device=device)
    return replace(request, options=options, device=device)


def needs_in(spec: CellSpec, project: Project) -> tuple[str, ...]:
    """What the cell must hold. The declaration alone decides, so that every runner checks the same."""
    named = {"torch", *dict(spec.pins), *(want.name for want in parse_wants(project.requirements))}
    if "transformers" in named:
        named.update(SUBJECTS["trainer"].packages)
    needs = ["torch", *(["pytest", "cloudpickle"] if project.pytest is not None else [])]
    for request in project.requests:
        needs += needs_of(
            request, named | ({"deepspeed"} if request.config.backend == "deepspeed" else set())
        )
    needs += sorted(project.dependencies.keys() & set(map(canonicalize_name, modules_in(project))))
    return tuple(dict.fromkeys(needs))


@dataclass(frozen=True)
class Digests:
    """Reads each file once, so it is true of the time at which it was first asked."""

    project: Project
    shardgate: str = field(default_factory=own_digest)
    tree: Tree = field(default_factory=lambda: Tree(Path.cwd()))
    _sources: dict[Path, str] = field(default_factory=dict)

    @functools.cached_property
    def has_code(self) -> bool:
        """A project with none only asks which releases of other people's libraries work."""
        return any(name.endswith(".py") and name != "noxfile.py" for name in self.tree.project)

    def inputs(self, spec: CellSpec, task: MatrixTask) -> Inputs:
        project = self.project
        requirements = [*spec.requirements, *project.requirements]
        if request := task.request:
            # A warning holds a line number, which a comment can change.
            asked = [
                to_data(replace(request.config, warnings=())),
                to_data(replace(request.options, config=None)),
            ]
        else:
            asked = [project.pytest, project.pytest_deadline]
        code = [self._unread]
        for want in parse_wants(requirements):
            if want.kind == "local" and (path := local_path(want.line.removeprefix("-e ").partition("[")[0])):
                if path not in self._sources:
                    self._sources[path] = source_digest(path)
                code.append(self._sources[path])
        cell = [spec.python, spec.as_of, sorted(needs_in(spec, project)), *map(redact, requirements)]
        return Inputs(digest([asked, cell]), digest(code), self.shardgate)

    def changes_since(self, inputs: Inputs, evidence: Evidence) -> list[str]:
        """All that `evidence` rests on and that is now different. `inputs` are today's for its task."""
        # Each config has evidence of its own, and a change to one is no reason to run the others again.
        configs = evidence.unit.task == PYTEST or any(
            result.subject == COMMAND for result in evidence.results
        )
        return evidence.inputs.changes_to(inputs) or changes_since(
            evidence, self.project, self.tree, configs=configs
        )

    @functools.cached_property
    def _unread(self) -> str:
        return unread_digest(self.project, self.tree)
