"""Starts the user's pytest: to collect as a profile would, or to run a job."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardgate_compat.audit.record import SUFFIX, Order, Profile, Record, decode
from shardgate_compat.protocol import BadInput, to_data
from shardgate_matrix.audit.reports import record_options
from shardgate_matrix.audit.settings import Job, Place
from shardgate_matrix.cells import Cell, CellUnavailable, prepare_cell, run_python
from shardgate_matrix.cells.sources import has_gpu
from shardgate_matrix.common.wording import listed, shortened, suggestion
from shardgate_matrix.matrix.cell_list import list_cells
from shardgate_matrix.matrix.machine import gpus_of, mismatch
from shardgate_matrix.matrix.suite import plugin_options, run_suite
from shardgate_matrix.matrix.tasks import needs_in
from shardgate_matrix.project import Project

__all__ = ["Collector"]

_BAD_ARGUMENTS = re.compile(
    r"(unrecognized arguments|file or directory not found|not found|Wrong expression).*"
)


@dataclass(frozen=True)
class Collector:
    project: Project | None
    deadline: float
    progress: Callable[[str], None]
    _cells: dict[Place, Cell | str] = field(default_factory=dict)

    def predict_jobs(self, jobs: Sequence[Job]) -> dict[str, Record | str]:
        """By name, each one's prediction or why there is none. Jobs share what work they can."""
        alike: dict[object, list[Job]] = {}
        for job in jobs:
            alike.setdefault((job.cell, job.arguments, job.variables), []).append(job)
        found: dict[str, Record | str] = {}
        for group in alike.values():
            self.progress(f"Collecting as {listed(job.name for job in group)}")
            records = self.predict(group[0], [job.profile for job in group])
            found |= {job.name: record for job, record in zip(group, records, strict=True)}
        return found

    def predict(
        self,
        job: Job,
        profiles: Sequence[Profile],
        *,
        deselected: bool = False,
        preload: Sequence[str] = (),
        seconds: float | None = None,
    ) -> list[Record | str]:
        """As `job` would, on each of these profiles. With `seconds`, there is one attempt of that length."""
        if isinstance(cell := self._cell(job.cell), str):
            return [cell] * len(profiles)
        found: dict[int, Record | str] = {}
        waiting, size = list(range(len(profiles))), len(profiles)
        while waiting:
            asked = waiting[:size]
            with tempfile.TemporaryDirectory(prefix="shardgate-") as folder:
                order = Order(
                    tuple(profiles[i] for i in asked), job.arguments, folder, deselected, tuple(preload)
                )
                records, failure = self._attempt(cell, job, order, seconds or self.deadline)
            found |= {asked[index]: record for index, record in records.items()}
            if seconds or size == 1:
                found |= {index: failure for index in asked if index not in found}
            # What a fork did not give is asked of a fresh process.
            waiting, size = [index for index in waiting if index not in found], 1
        return [found[index] for index in range(len(profiles))]

    def _attempt(self, cell: Cell, job: Job, order: Order, deadline: float) -> tuple[dict[int, Record], str]:
        file = Path(order.folder, "order.json")
        data = {**to_data(order), "arguments": [*plugin_options(cell), *order.arguments]}
        file.write_text(json.dumps(data), encoding="utf-8")
        # Ids that come from a set must be the same in every process, and real GPUs must stay out of it.
        hidden = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "") if has_gpu() else {}
        variables = {"PYTHONHASHSEED": "0", **hidden, **dict(job.variables)}
        command = ["-m", "shardgate_compat.audit.worker", str(file)]
        status, log = run_python(cell, command, deadline=deadline, variables=variables)
        texts = {int(each.stem): each.read_text(encoding="utf-8") for each in file.parent.glob(f"*{SUFFIX}")}
        records = {text: decode(text) for text in set(texts.values())}
        if not texts and (
            wrong := _BAD_ARGUMENTS.search("".join(re.findall(r"(?:ERROR|error): .*\n?", log)))
        ):
            raise BadInput(f"pytest refuses the arguments of the job {job.name}: {shortened(wrong[0], 300)}")
        if status is None:
            failure = f"pytest was stopped after {deadline:g} seconds. pytest-deadline sets the limit."
        else:
            last = " ".join(line.strip() for line in log.splitlines()[-3:])
            failure = (
                f"pytest stopped before it had collected the suite. Its last output: {shortened(last, 400)}"
            )
        return {index: records[text] for index, text in texts.items()}, failure

    def run(self, job: Job) -> str:
        """Run the job here, and leave its record in the evidence folder. Returns what stood in the way."""
        assert self.project
        if isinstance(cell := self._cell(job.cell), str):
            return cell
        if job.profile.count and (why := mismatch(job.profile.name, gpus_of(cell) if has_gpu() else ())):
            return why
        self.progress(f"Running the job {job.name}")
        arguments = [*job.arguments, *record_options(self.project, job.name, str(job.cell))]
        result = run_suite(cell, arguments, self.deadline, job.profile.name, dict(job.variables))
        return result.reason

    def _cell(self, place: Place) -> Cell | str:
        if place not in self._cells:
            try:
                cell = self._prepare(place)
                self._cells[place] = (
                    cell if "pytest" in cell.versions else "pytest is not installed in its environment."
                )
            except CellUnavailable as error:
                self._cells[place] = str(error)
        return self._cells[place]

    def _prepare(self, place: Place) -> Cell:
        project, requirements, python, as_of = self.project, place.requirements, place.python, ""
        needs: Sequence[str] = ("torch", "pytest", "cloudpickle")
        if place.name and project:
            listing = list_cells(project)
            specs = {spec.name: spec for spec in listing.cells}
            if not (spec := specs.get(place.name)):
                if listing.gaps:
                    raise CellUnavailable(" ".join(listing.gaps))
                missing = f"`shardgate matrix list` has no cell {shortened(place.name, 200)}."
                raise BadInput(f"{project.document.source}: {missing}{suggestion(place.name, specs)}")
            requirements, python, as_of = spec.requirements, spec.python, spec.as_of
            needs = tuple(dict.fromkeys([*needs_in(spec, project), *needs]))
        shared = project.requirements if project and (requirements or place.name) else ()
        return prepare_cell(
            [*requirements, *shared], python=python, needs=needs, progress=self.progress, as_of=as_of
        )
