"""Finds the bound that would fix a crash, by running the crashed check on other releases."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from packaging.utils import canonicalize_name
from packaging.version import Version

from shardgate_compat.protocol import BadInput, Result
from shardgate_compat.protocol.wording import listed
from shardgate_matrix.cells import Cell, CellUnavailable
from shardgate_matrix.cells.companions import requirements_of
from shardgate_matrix.cells.environments import environment_of, packages_of
from shardgate_matrix.check.identity import same_fault, stopped
from shardgate_matrix.check.request import Request, narrowed
from shardgate_matrix.check.run import check_in
from shardgate_matrix.compare.boundaries import Side, narrow
from shardgate_matrix.index.catalogue import known_releases
from shardgate_matrix.matrix.evidence import Bound, Evidence
from shardgate_matrix.matrix.spec import CellSpec
from shardgate_matrix.matrix.tasks import cell_of
from shardgate_matrix.project import Project
from shardgate_matrix.project.choices import is_release

#: How many releases are tried for one crash before the search gives up.
_MOST_TRIES = 24
#: How much further each try reaches, until one fixes it.
_STRIDE = 4
#: A word hints at a package if they start with this many letters alike.
_STEM = 7


def crashes_in(evidence: Evidence) -> list[Result]:
    """One result for each crash. A hang would cost a deadline for each try, and is not followed."""
    if not evidence.is_finished:
        return []
    crashes: list[Result] = []
    for result in evidence.results:
        is_steady = stopped(result) and result.cause != "hang" and not result.intermittent
        if is_steady and not any(same_fault(result, other) for other in crashes):
            crashes.append(result)
    return crashes


@dataclass(frozen=True)
class BoundFinder:
    project: Project
    specs: Sequence[CellSpec]
    progress: Callable[[str], None]
    #: Each crash that was followed, the versions that its bound rests on, and the bound.
    _found: list[tuple[Result, dict[str, str], Bound]] = field(default_factory=list)

    def bound(self, spec: CellSpec, request: Request, crash: Result) -> Bound | None:
        """None if the search could not be finished, so that a later run takes it up again."""
        try:
            search = _Search(
                self, spec, narrowed(request, [crash]), crash, cell_of(spec, self.project, _quiet)
            )
        except CellUnavailable:
            return None
        for other, versions, bound in self._found:
            if same_fault(other, crash) and versions.items() <= search.cell.versions.items():
                return replace(bound, crash=crash.reason)
        if found := search.run():
            self._found.append((crash, *found))
        return found[1] if found else None


@dataclass(frozen=True)
class _Search:
    finder: BoundFinder
    spec: CellSpec
    request: Request
    fault: Result
    cell: Cell
    #: As `narrow` has it: "good" is the side of the cell, which crashes, and "bad" the side that does not.
    sides: dict[tuple[str, str], Side] = field(default_factory=dict)
    #: What went wrong that may not go wrong next time.
    mishaps: list[str] = field(default_factory=list)

    def run(self) -> tuple[dict[str, str], Bound] | None:
        versions, suspects = self.cell.versions, self._suspects()
        # A floor is tried for every package before any ceiling: upgrading is the better advice.
        for upward, name in itertools.product((True, False), suspects):
            line = [versions[name], *self._releases(name, upward)]
            if edge := self._edge(name, line):
                requirement = f"{name}>={edge[1]}" if upward else f"{name}<{edge[0]}"
                # Cells that differ only in what the stack does not mention share the finding.
                rests_on = {package: versions[package] for package in (name, *self._on_stack()[:1])}
                return rests_on, Bound(
                    self.fault.reason, requirement, self._explain(name, requirement, *edge)
                )
        if self.mishaps:
            return None
        tried = listed((name for name, _ in self.sides), "or")
        words = (
            f"{len(self.sides)} other releases of {tried} were tried" if tried else "No other release exists"
        )
        return versions, Bound(self.fault.reason, "", f"No bound was found. {words}.")

    def _on_stack(self) -> list[str]:
        """The packages in the traceback, the one that raised first."""
        names = map(canonicalize_name, self.fault.crash.libraries if self.fault.crash else ())
        return [name for name in names if name in self.cell.versions]

    def _suspects(self) -> list[str]:
        """Those that the message hints at come first, as "Accelerator" does at accelerate."""
        message = self.fault.crash.message if self.fault.crash else ""
        words = {canonicalize_name(word) for word in re.findall(r"\w+", message)}
        pins = dict(self.spec.pins)
        names = dict.fromkeys([*pins, *self._on_stack(), *sorted(words & self.cell.versions.keys())])
        released = (name for name in names if is_release(pins.get(name, self.cell.versions[name])))
        hints = {word[:_STEM] for word in words}
        return sorted(released, key=lambda name: (name == "torch", name[:_STEM] not in hints))

    def _releases(self, name: str, upward: bool) -> list[str]:
        """The nearest first."""
        if name == "torch":
            # Each one is a download of gigabytes, so only those that the matrix has anyway.
            pins = {dict(spec.pins).get(name, "") for spec in self.finder.specs}
            versions = sorted(map(Version, filter(is_release, pins)))
        else:
            known = known_releases(name, environment_of(self.cell.python).version)
            self.mishaps.extend(filter(None, [known.gap]))
            versions = [r.version for r in known.releases if not r.unusable and not r.version.is_prerelease]
        now = Version(Version(self.cell.versions[name]).public)
        found = [v for v in versions if v > now] if upward else [v for v in reversed(versions) if v < now]
        return list(map(str, found))

    def _edge(self, name: str, line: list[str]) -> tuple[str, str] | None:
        """The last release of `line` that is seen to crash, and the first that is seen not to."""
        crashing = 0
        for position in _strides(len(line) - 1):
            side = self._side(name, line[position])
            if side == "bad":
                span = line[crashing : position + 1]
                last, first = narrow(len(span), lambda index, span=span: self._side(name, span[index]))  # type: ignore[misc]
                return span[last], span[first]
            if side == "good":
                crashing = position
        return None

    def _side(self, name: str, version: str) -> Side:
        if (name, version) not in self.sides and len(self.sides) < _MOST_TRIES:
            self.finder.progress(f"{self.spec.name}: looking for a bound, with {name} {version}")
            self.sides[name, version] = self._try(name, version)
        return self.sides.get((name, version), "unknown")

    def _try(self, name: str, version: str) -> Side:
        pins = {**dict(self.spec.pins), name: version}
        try:
            cell = cell_of(replace(self.spec, pins=tuple(pins.items())), self.finder.project, _quiet)
            results = [result for result in check_in(cell, self.request, _quiet).results if result.subject]
        except BadInput:
            return "unknown"
        except CellUnavailable as error:
            if "No solution found" not in str(error):
                self.mishaps.append(str(error))
            return "unknown"
        if any(same_fault(self.fault, result) for result in results):
            return "good"
        is_hidden = any(stopped(result) or result.status == "unchecked" for result in results)
        return "bad" if results and not is_hidden else "unknown"

    def _explain(self, name: str, requirement: str, crashing: str, fixed: str) -> str:
        seen = f"{requirement} would fix it: {crashing} crashes and {fixed} does not, in {self.spec.name}."
        packages = packages_of(self.cell)
        for owner in self._on_stack():
            required = (*requirements_of(packages[owner]), *requirements_of(packages[owner], optional=True))
            for declared in required:
                if declared.name == name and declared.specifier.contains(crashing):
                    return f"{seen} {owner} {packages[owner].version} declares {name}{declared.specifier}."
        return f"{seen} Add that to your own requirements."


def _quiet(_: str) -> None:
    """The search has a line of its own for each try."""


def _strides(last: int) -> Iterator[int]:
    position = 1
    while position < last:
        yield position
        position *= _STRIDE
    if last:
        yield last
